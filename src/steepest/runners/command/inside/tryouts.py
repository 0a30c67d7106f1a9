"""Tries each contender on the script's own weights and gradients, in a run that is then ended."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from steepest.contenders.recipe import is_only_adamw
from steepest.runners.command.inside.orders import TRYOUT_RATE

STEPS = 2  # some rules only gather statistics in their first
OTHER_RATE = 3.0


def try_out(
    optimizer: Optimizer, rules: Mapping[str, Callable[[Optimizer, float], Callable[..., Any]]], closure: Any
) -> dict[str, Any]:
    """Who cannot step and why, and who is `deaf`: takes the same steps when the script's rate is multiplied."""
    params = [param for group in optimizer.param_groups for param in group["params"] if param.grad is not None]
    weights = [param.detach().to("cpu", copy=True) for param in params]
    is_coarse = all(param.element_size() < 4 for param in params)
    state = dict(optimizer.state)
    vars(optimizer)["grad_scale"] = None  # the step before has unscaled the gradients

    unfit, deaf, only_adamw = {}, [], set()

    def moves(name: str, factor: float) -> list[float]:
        with torch.no_grad():
            for param, weight in zip(params, weights, strict=True):
                param.copy_(weight)
        optimizer.state = defaultdict(dict, {param: copy.deepcopy(own) for param, own in state.items()})
        for group in optimizer.param_groups:
            group.update(lr=TRYOUT_RATE, weight_decay=0.0)
        step: Any = rules[name](optimizer, factor)
        if is_only_adamw(getattr(step.__self__, "contender", None)):
            only_adamw.add(name)
        for _ in range(STEPS):
            step() if closure is None else step(closure)
        return [
            float((param.detach() - weight.to(param.device)).abs().sum())
            for param, weight in zip(params, weights, strict=True)
        ]

    for name in rules:
        try:
            # Small steps may all be lost in the rounding of 16-bit weights.
            if (moved := moves(name, 1)) == moves(name, OTHER_RATE) and (any(moved) or not is_coarse):
                deaf.append(name)
        except Exception as error:  # each rule refuses in its own way, and the reason is shown
            unfit[name] = f"{type(error).__name__}: {error}"
    return {"unfit": unfit, "deaf": deaf, "only_adamw": list(only_adamw)}
