"""Adadelta, which needs no learning rate."""

from typing import Any, ClassVar

from torch import Tensor

from steepest.optim.arguments import Params, Range, defaults_from
from steepest.optim.elementwise import ElementwiseOptimizer
from steepest.optim.ops import Value, average, sqrt


class Adadelta(ElementwiseOptimizer):
    """Adadelta (Zeiler, 2012). A drop-in for `torch.optim.Adadelta`.

        v ← ρv + (1 − ρ)g²
        Δ = g·√((u + ε)/(v + ε))
        u ← ρu + (1 − ρ)Δ²
        θ ← θ − ηΔ

    Args:
        params: The parameters, or parameter groups.
        lr, rho, eps, weight_decay: The learning rate η, ρ, ε and an L2 penalty.
        maximize, foreach, capturable, differentiable, **options: See `BaseOptimizer`.
    """

    allowed_values: ClassVar = {"rho": Range(0, 1)}

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, defaults_from(locals()), **options)

    @staticmethod
    def update(p: Value, g: Value, s: Any, h: Any) -> Value:
        s.square_avg = average(s.square_avg, g * g, h.rho)
        delta = g * sqrt((s.acc_delta + h.eps) / (s.square_avg + h.eps))
        s.acc_delta = average(s.acc_delta, delta * delta, h.rho)
        return p - h.lr * delta
