"""The speed-ups for a task, and when each is worth its audit.

Stacks and channels-last round differently from the plain loop, so the choice of them never reads a clock or the
number of workers.
"""

from dataclasses import dataclass

from torch import nn

from steepest.execution.devices import device_bytes
from steepest.execution.site import Site
from steepest.torch_internals import gradient_hooks, is_compiled

STACKS, LANES, CHANNELS_LAST, READ_ONCE = "stacks", "lanes", "channels-last", "reading the data once"

MAX_STACK = 48
MIN_STACK = 6  # fewer gain less than `vmap` costs
# The bytes of weights and activations that one stack may hold. On a CPU, stacking gains only while they stay in cache.
STACK_BYTES = {"cpu": 16 * 2**20, "cuda": 2 * 2**30}
MAX_LANES = 8
LANE_SHARE = 0.5  # of a GPU's memory
TOGETHER_COST = {STACKS: 0.2, LANES: 0.4}  # roughly, of a plain run's forward and backward passes
# An audit costs a plain run and a fast one, which fewer runs than this do not earn back. Stacks count the runs that
# one round can stack, and reading the data once counts only the share of the study's runs that is spent on reading.
FEWEST_RUNS = {STACKS: 24, LANES: 10, CHANNELS_LAST: 12, READ_ONCE: 2}


@dataclass(frozen=True)
class SpeedupFit:
    """The speed-ups that could help this task, each with what stands in its way, or with ""."""

    obstacles: dict[str, str]
    stack: int  # the most runs in one
    lanes: int


@dataclass(frozen=True)
class Footprint:
    """The memory that one run takes."""

    weights: int  # bytes
    activations: int  # that a training batch keeps for the backward pass
    has_pools: bool

    @property
    def run_bytes(self) -> int:
        """With gradients, an optimizer's state and a spare copy for scoring."""
        return 6 * self.weights + 2 * self.activations


def fit(model: nn.Module, footprint: Footprint, site: Site, is_shared: bool, can_gather: bool) -> SpeedupFit:
    """Find the speed-ups that fit this model on the runs' device. If `is_shared`, all runs get the same object."""
    layers, device = list(model.modules()), site.environment["device"]
    size = min(MAX_STACK, STACK_BYTES.get(device, 0) // max(1, footprint.weights + footprint.activations))
    compiled = "the model is compiled" if site.compile or any(map(is_compiled, layers)) else ""
    scaled = "each run has its own loss scale" if site.precision == "fp16" else ""
    hooked = "the parameters have hooks" if any(any(gradient_hooks(each)) for each in model.parameters()) else ""
    if size < MIN_STACK:
        stacks = "the model is too large to gain"
    elif device == "cpu" and any("Conv" in base.__name__ for layer in layers for base in type(layer).__mro__):
        stacks = "convolutions gain nothing on a CPU"
    else:
        stacks = hooked or compiled or scaled  # a hook may act only at rates that the audit does not try
    obstacles = {STACKS: stacks}
    lanes = min(MAX_LANES, int(LANE_SHARE * device_bytes(site.environment)) // max(1, footprint.run_bytes))
    if device == "cuda":  # their audit holds a plain run beside two lanes
        obstacles[LANES] = "a run fills the device" if lanes < 2 else hooked or scaled
    if footprint.has_pools and device == "cpu":
        obstacles[CHANNELS_LAST] = compiled
    if can_gather:
        obstacles[READ_ONCE] = ""
    return SpeedupFit(obstacles, size, 1 if is_shared else lanes)
