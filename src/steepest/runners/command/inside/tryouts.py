"""Tries each contender on the script's own weights and gradients, in a run that is then ended."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer

from steepest.runners.command.inside.orders import TRYOUT_RATE

STEPS = 2  # some rules only gather statistics in their first
OTHER_RATE = 3.0


def try_out(
    optimizer: Optimizer, rules: Mapping[str, Callable[[Optimizer, float], Callable[..., Any]]], closure: Any
) -> dict[str, Any]:
    """Who cannot step and why, and who is `deaf`: takes the same steps when the script's rate is multiplied."""
    params = [param for group in optimizer.param_groups for param in group["params"] if param.grad is not None]
    weights = [param.detach().to("cpu", copy=True) for param in params]
    state = dict(optimizer.state)
    vars(optimizer)["grad_scale"] = None  # the step before has unscaled the gradients

    def moves(rule: Callable[..., Any], factor: float) -> list[float]:
        with torch.no_grad():
            for param, weight in zip(params, weights, strict=True):
                param.copy_(weight)
        optimizer.state = defaultdict(dict, {param: copy.deepcopy(own) for param, own in state.items()})
        for group in optimizer.param_groups:
            group.update(lr=TRYOUT_RATE, weight_decay=0.0)
        step = rule(optimizer, factor)
        for _ in range(STEPS):
            step() if closure is None else step(closure)
        return [
            float((param.detach() - weight.to(param.device)).abs().sum())
            for param, weight in zip(params, weights, strict=True)
        ]

    unfit, deaf = {}, []
    for name, rule in rules.items():
        try:
            if moves(rule, 1) == moves(rule, OTHER_RATE):
                deaf.append(name)
        except Exception as error:
            unfit[name] = f"{type(error).__name__}: {error}"
    return {"unfit": unfit, "deaf": deaf}
