"""The speed-ups that suit a task, and when each is worth its audit.

Stacks and channels-last round differently from the plain loop, so the choice of them never reads a clock or the
number of workers.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from steepest.execution.devices import device_bytes
from steepest.execution.site import Site
from steepest.runners.task.speedups.layout import PoolFinder
from steepest.runners.task.workload import Repeat, weights
from steepest.torch_internals import gradient_hooks, is_compiled

STACKS, LANES, CHANNELS_LAST, READ_ONCE = "stacks", "lanes", "channels-last", "reading the data once"

MIN_STACK, MAX_STACK = 6, 48  # A stack of fewer runs gains less than `vmap` costs.
# The bytes of weights and activations that one stack may hold. On a CPU, stacking gains only while they stay in cache.
STACK_BYTES = {"cpu": 16 * 2**20, "cuda": 2 * 2**30}
MAX_LANES = 8
LANE_SHARE = 0.5  # Lanes may take this share of a GPU's memory.
TOGETHER_COST = {STACKS: 0.2, LANES: 0.4}  # Their passes cost about this share of a plain run's.
# An audit costs a plain run and a fast one, which fewer runs than this do not earn back. Stacks count the runs that
# one round can stack, and reading the data once counts only the share of the study's runs that is spent on reading.
FEWEST_RUNS = {STACKS: 24, LANES: 10, CHANNELS_LAST: 12, READ_ONCE: 2}


@dataclass(frozen=True)
class SpeedupFit:
    """The speed-ups that could help a task, and the memory that it needs."""

    obstacles: dict[str, str]  # What stands in the way of each speed-up, or "".
    stack: int  # The most runs in one stack.
    lanes: int  # The most runs side by side on one GPU.
    weight_bytes: int
    job_bytes: int


def fit(repeat: Repeat, site: Site, can_gather: bool) -> SpeedupFit:
    """Put one batch through the model, and find the speed-ups that suit it on the device where runs train."""
    model, device = repeat.new_model(), site.environment["device"]
    with PoolFinder() as pools:
        weight_bytes, activation_bytes = _memory(repeat, model)
    run_bytes = 6 * weight_bytes + 2 * activation_bytes  # It allows for gradients, optimizer state and a spare copy.
    stack = min(MAX_STACK, STACK_BYTES.get(device, 0) // max(1, weight_bytes + activation_bytes))
    lanes = min(MAX_LANES, int(LANE_SHARE * device_bytes(site.environment)) // max(1, run_bytes))

    compiled = "the model is compiled" if site.compile or any(map(is_compiled, model.modules())) else ""
    scaled = "each run has its own loss scale" if site.precision == "fp16" else ""
    # A hook may act only at learning rates that the audit does not try.
    hooked = "the parameters have hooks" if any(any(gradient_hooks(tensor)) for tensor in model.parameters()) else ""
    obstacles = {STACKS: hooked or compiled or scaled}
    if stack < MIN_STACK:
        obstacles[STACKS] = "the model is too large to gain"
    elif device == "cpu" and any("Conv" in base.__name__ for layer in model.modules() for base in type(layer).__mro__):
        obstacles[STACKS] = "convolutions gain nothing on a CPU"
    if device == "cuda":  # The audit of lanes holds a plain run beside two lanes.
        obstacles[LANES] = "a run fills the device" if lanes < 2 else hooked or scaled
    if pools.found and device == "cpu":
        obstacles[CHANNELS_LAST] = compiled
    if can_gather:
        obstacles[READ_ONCE] = ""
    job_bytes = run_bytes if obstacles[STACKS] else stack * run_bytes
    return SpeedupFit(obstacles, stack, 1 if model is repeat.task.model else lanes, weight_bytes, job_bytes)


def _memory(repeat: Repeat, model: nn.Module) -> tuple[int, int]:
    """Return the bytes of the model's weights, and of the activations that a batch keeps for the backward pass."""
    dense = [tensor for tensor in weights(model) if tensor.layout == torch.strided]
    own, saved = {tensor.data_ptr() for tensor in dense}, dict[int, int]()

    def note(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided and tensor.data_ptr() not in own:
            saved[tensor.data_ptr()] = max(tensor.nbytes, saved.get(tensor.data_ptr(), 0))
        return tensor.detach()

    batch = next(repeat.training_batches())
    try:
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            repeat.loss(model, batch)
    except RuntimeError as error:
        if "saved tensor hooks" not in str(error):  # The transforms of torch.func refuse them.
            raise
    return sum(tensor.nbytes for tensor in dense), sum(saved.values())
