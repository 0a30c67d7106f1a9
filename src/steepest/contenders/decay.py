"""Decoupled weight decay for an optimizer that has none of its own."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from steepest.errors import SteepestError
from steepest.torch_internals import takes_step_hooks

_KEY = "decoupled_decay"


@dataclass(frozen=True)
class Decoupled:
    func: Callable[..., Any]

    @property
    def __signature__(self) -> inspect.Signature:
        own = inspect.signature(self.func)
        others = [each for each in own.parameters.values() if each.name != "weight_decay"]
        decay = inspect.Parameter("weight_decay", inspect.Parameter.KEYWORD_ONLY, default=0.0)
        return own.replace(parameters=sorted([*others, decay], key=lambda each: each.kind))

    def __call__(self, params: Any, *, weight_decay: float = 0.0, **settings: Any) -> Any:
        if not isinstance(params, torch.nn.Module):
            params = [_renamed(each) if isinstance(each, dict) else each for each in params]
        optimizer = self.func(params, **settings)
        if not takes_step_hooks(optimizer):
            raise SteepestError(f"{type(optimizer).__name__} takes no step hooks, so the study cannot give it a decay.")
        for group in optimizer.param_groups:
            group.setdefault(_KEY, weight_decay)
            if "weight_decay" in group:
                group["weight_decay"] = 0.0
        optimizer.register_step_pre_hook(_shrink_groups)
        return optimizer


def decoupled(optimizer: Callable[..., Any]) -> Callable[..., Any]:
    """An optimizer's class with AdamW's kind of `weight_decay` in place of its own: θ ← (1 − ηλ)θ before each step.

    For example, `decoupled(torch.optim.SGD)(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)`.
    """
    return Decoupled(optimizer)


def _renamed(group: dict[str, Any]) -> dict[str, Any]:
    return {_KEY if key == "weight_decay" else key: value for key, value in group.items()}


def _shrink_groups(optimizer: Any, *_: Any) -> None:
    for group in optimizer.param_groups:
        if decay := group.get(_KEY):
            shrink(group["params"], group["lr"] * decay)


@torch.no_grad()
def shrink(params: list[torch.Tensor], share: float) -> None:
    for param in params:
        if param.grad is not None:
            param.mul_(1 - share)
