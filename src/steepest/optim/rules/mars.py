"""MARS, AdamW on a gradient whose variance is reduced."""

from typing import Any, ClassVar

from torch import Tensor

from steepest.optim.arguments import NOT_NEGATIVE, Group, Options, Params, Unpack, defaults_from
from steepest.optim.base import BaseOptimizer, plain_arithmetic
from steepest.optim.elementwise import ElementwiseOptimizer
from steepest.optim.ops import Value, maximum, sqrt
from steepest.optim.rules.adam import Adam, adam_step, update_moments


class MARS(BaseOptimizer):
    """MARS-AdamW (Yuan et al., 2024) in its approximate form, where g′ is the previous step's gradient.

    As in the authors' code, only tensors with two axes take this step, unless `optimize_1d` is set. The others take
    AdamW's, at η·adamw_lr_ratio and the group's `weight_decay`: the authors fix those at `lr_1d` and `weight_decay_1d`.

        c = g + γβ₁/(1 − β₁)·(g − g′), shortened to norm 1 in each tensor where it is longer
        θ takes AdamW's step on c

    Args:
        params: The parameters, or parameter groups.
        lr, betas, eps, weight_decay, gamma: The learning rate η, (β₁, β₂), ε, the weight decay λ and γ.
        optimize_1d: Whether all tensors take MARS's step.
        adamw_lr_ratio, adamw_betas: The AdamW part's learning rate as a multiple of `lr`, and its betas.
        **options: Such as `maximize` and `foreach`; see `BaseOptimizer`.
    """

    always_decouples = True
    checkpoint_defaults: ClassVar = {"optimize_1d": True, "adamw_lr_ratio": 1.0, "adamw_betas": (0.9, 0.95)}
    allowed_values: ClassVar = {"gamma": NOT_NEGATIVE}

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 3e-3,
        betas: tuple[float, float] = (0.95, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        gamma: float = 0.025,
        optimize_1d: bool = False,
        adamw_lr_ratio: float = 1.0,
        adamw_betas: tuple[float, float] = (0.9, 0.95),
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, defaults_from(locals()), **options)

    def step_group(self, index: int, params: list[Tensor], group: Group) -> None:
        matrices = [param for param in params if group["optimize_1d"] or param.ndim == 2]
        others = [] if group["optimize_1d"] else [param for param in params if param.ndim != 2]
        adamw = group | {"lr": group["lr"] * group["adamw_lr_ratio"], "betas": group["adamw_betas"]}
        with plain_arithmetic():
            for bundle in self.bundles((index, "adamw"), others):
                bundle.descend(Adam.update, adamw, ElementwiseOptimizer.decay)
            for bundle in self.bundles(index, matrices):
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
