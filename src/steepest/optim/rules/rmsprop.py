"""RMSprop, which divides by the root of recent squared gradients."""

from typing import Any, ClassVar

from torch import Tensor

from steepest.optim.arguments import NOT_NEGATIVE, Params, defaults_from
from steepest.optim.elementwise import ElementwiseOptimizer
from steepest.optim.ops import Value, average, sqrt


class RMSprop(ElementwiseOptimizer):
    """RMSprop (Tieleman and Hinton, 2012). A drop-in for `torch.optim.RMSprop`.

        v ← αv + (1 − α)g²
        θ ← θ − ηg/(√v + ε)

    Args:
        params: The parameters, or parameter groups.
        lr, alpha, eps, weight_decay: The learning rate η, α, ε and an L2 penalty.
        momentum: The momentum of the steps.
        centered: Whether v estimates the gradient's variance.
        maximize, foreach, capturable, differentiable, **options: See `BaseOptimizer`.
    """

    allowed_values: ClassVar = {"alpha": NOT_NEGATIVE, "momentum": NOT_NEGATIVE}

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, defaults_from(locals()), **options)

    @staticmethod
    def update(p: Value, g: Value, s: Any, h: Any) -> Value:
        variance = s.square_avg = average(s.square_avg, g * g, h.alpha)
        if h.centered:
            s.grad_avg = average(s.grad_avg, g, h.alpha)
            variance = variance - s.grad_avg * s.grad_avg
        direction = g / (sqrt(variance) + h.eps)
        if h.momentum > 0:
            direction = s.momentum_buffer = h.momentum * s.momentum_buffer + direction
        return p - h.lr * direction
