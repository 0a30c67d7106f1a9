"""MARS, AdamW on a gradient whose variance is reduced."""

from typing import Any

from torch import Tensor

from steepest.optim.base import Group, Options, Params, Unpack, check_range
from steepest.optim.bundled import BundledOptimizer
from steepest.optim.elementwise import ElementwiseOptimizer
from steepest.optim.engine.bundles import Bundle
from steepest.optim.ops import Value, maximum, sqrt
from steepest.optim.rules.adam import adam_step, update_moments


class MARS(BundledOptimizer):
    """MARS-AdamW (Yuan et al., 2024) in its approximate form, where g′ is the previous step's gradient.

    c = g + γβ₁/(1 − β₁)·(g − g′), shortened to norm 1 in each tensor where it is longer
    θ takes AdamW's step on c
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 3e-3,
        betas: tuple[float, float] = (0.95, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        gamma: float = 0.025,
        **options: Unpack[Options],
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "gamma": gamma}
        super().__init__(params, defaults | {"decoupled_weight_decay": True}, **options)

    def check_group(self, group: Group) -> None:
        super().check_group(group)
        check_range("gamma", group["gamma"])

    def step_bundle(self, bundle: Bundle, group: Group) -> None:
        bundle.run(_measure, group)
        bundle.descend(_descend, group, ElementwiseOptimizer.decay)


def _corrected(g: Value, s: Any, h: Any) -> Value:
    return g + h.gamma * h.betas[0] / (1 - h.betas[0]) * (g - s.last_grad)


def _measure(p: Value, g: Value, s: Any, h: Any) -> None:
    s["corrected"] = _corrected(g, s, h) ** 2


def _descend(p: Value, g: Value, s: Any, h: Any) -> Value:
    update_moments(_corrected(g, s, h) * (1 / maximum(sqrt(s["corrected"]), 1)), s, h.betas)
    s.last_grad = g
    return p - adam_step(h.lr, s.exp_avg, s.exp_avg_sq, s.step, h)
