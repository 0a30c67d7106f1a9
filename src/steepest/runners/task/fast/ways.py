"""The fast ways of training a task, and when each is worth its audit.

Stacks and channels-last round differently from the plain loop, so the choice of them never reads a clock or the
number of workers.
"""

from dataclasses import dataclass

import torch
from torch import nn

from steepest.torch_internals import gradient_hooks, is_compiled

STACKS, CHANNELS_LAST, READ_ONCE = "stacks", "channels-last", "reading the data once"

MAX_STACK = 48
MIN_STACK = 6  # fewer gain less than `vmap` costs
# The bytes of weights and activations that one stack may hold. On a CPU, stacking gains only while they stay in cache.
STACK_BYTES = {"cpu": 16 * 2**20, "cuda": 2 * 2**30}
STACKED_COST = 0.2  # roughly, of a plain run's forward and backward passes
# An audit costs a plain run and a fast one, which a study of fewer runs than this does not earn back.
FEWEST_RUNS = {STACKS: 10, CHANNELS_LAST: 8, READ_ONCE: 4}


@dataclass(frozen=True)
class Fit:
    """The ways that could help this task, each with what stands in its way, or with ""."""

    obstacles: dict[str, str]
    stack: int  # the most runs in one


def fit(model: nn.Module, run_bytes: int, device: torch.device, has_pools: bool, can_gather: bool) -> Fit:
    layers = list(model.modules())
    size = min(MAX_STACK, STACK_BYTES.get(device.type, 0) // max(1, run_bytes))
    compiled = "the model is compiled" * any(map(is_compiled, layers))
    if size < MIN_STACK:
        stacks = "the model is too large to gain"
    elif device.type == "cpu" and any("Conv" in base.__name__ for layer in layers for base in type(layer).__mro__):
        stacks = "convolutions gain nothing on a CPU"
    elif any(any(gradient_hooks(parameter)) for parameter in model.parameters()):
        stacks = "the parameters have hooks"  # which may act only at rates that the audit does not try
    else:
        stacks = compiled
    obstacles = {STACKS: stacks}
    if has_pools and device.type == "cpu":
        obstacles[CHANNELS_LAST] = compiled
    if can_gather:
        obstacles[READ_ONCE] = ""
    return Fit(obstacles, size)
