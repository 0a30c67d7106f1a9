"""Adan, adaptive Nesterov momentum."""

from typing import Any

from torch import Tensor

from steepest.optim.arguments import Options, Params, Unpack, defaults_from
from steepest.optim.elementwise import ElementwiseOptimizer
from steepest.optim.ops import Value, average, where
from steepest.optim.rules.adam import corrected_root


class Adan(ElementwiseOptimizer):
    """Adan (Xie et al., 2022). With δ the change in the gradient, 0 at the first step:

        m, d and n average g, δ and (g + β₂δ)², by β₁, β₂ and β₃, each corrected for bias
        θ ← (θ − η(m̂ + β₂d̂)/(√n̂ + ε))/(1 + ηλ)

    Args:
        params: The parameters, or parameter groups.
        lr, betas, eps, weight_decay: The learning rate η, (β₁, β₂, β₃), ε and the weight decay λ.
        **options: Such as `maximize` and `foreach`; see `BaseOptimizer`.
    """

    always_decouples = True

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.98, 0.92, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, defaults_from(locals()), **options)

    @staticmethod
    def decay(p: Value, g: Value, h: Any) -> tuple[Value, Value]:
        return p, g  # `update` has its own form of weight decay.

    @staticmethod
    def update(p: Value, g: Value, s: Any, h: Any) -> Value:
        beta1, beta2, beta3 = h.betas
        change = (g - s.last_grad) * where(s.step > 1, 1, 0)
        s.last_grad = g
        s.exp_avg = average(s.exp_avg, g, beta1)
        s.exp_avg_diff = average(s.exp_avg_diff, change, beta2)
        s.exp_avg_sq = average(s.exp_avg_sq, (g + beta2 * change) ** 2, beta3)
        ahead = s.exp_avg / (1 - beta1**s.step) + beta2 / (1 - beta2**s.step) * s.exp_avg_diff
        shrink = 1 / (1 + h.lr * h.weight_decay)
        return shrink * p - shrink * h.lr * ahead / (corrected_root(s.exp_avg_sq, beta3, s.step) + h.eps)
