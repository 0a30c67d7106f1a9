"""Adamax, Adam under the infinity norm."""

from typing import Any

from torch import Tensor

from steepest.optim.arguments import Params, defaults_from
from steepest.optim.elementwise import ElementwiseOptimizer
from steepest.optim.ops import Value, average, maximum


class Adamax(ElementwiseOptimizer):
    """Adamax (Kingma and Ba, 2015). A drop-in for `torch.optim.Adamax`.

        u ← max(β₂u, |g| + ε)
        θ ← θ − ηm̂/u, with Adam's m̂

    Args:
        params: The parameters, or parameter groups.
        lr, betas, eps, weight_decay: The learning rate η, (β₁, β₂), ε and an L2 penalty.
        maximize, foreach, capturable, differentiable, **options: See `BaseOptimizer`.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, defaults_from(locals()), **options)

    @staticmethod
    def update(p: Value, g: Value, s: Any, h: Any) -> Value:
        beta1, beta2 = h.betas
        s.exp_avg = average(s.exp_avg, g, beta1)
        s.exp_inf = maximum(beta2 * s.exp_inf, abs(g) + h.eps)
        return p - h.lr / (1 - beta1**s.step) * s.exp_avg / s.exp_inf
