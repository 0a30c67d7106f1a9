"""SC-Adagrad and SC-RMSProp (Mukkamala and Hein, 2017), made for strongly convex losses."""

from typing import Any, ClassVar

from torch import Tensor

from steepest.optim.arguments import NOT_NEGATIVE, POSITIVE, Options, Params, Range, Unpack, defaults_from
from steepest.optim.elementwise import ElementwiseOptimizer
from steepest.optim.ops import Value, average, exp


def _descend(p: Value, g: Value, total: Value, h: Any) -> Value:
    return p - h.lr * g / (total + h.xi2 * exp(-h.xi1 * total))


class SCAdagrad(ElementwiseOptimizer):
    """Adagrad without the square root, and with a damping term that fades.

        v ← v + g²
        θ ← θ − ηg/(v + ξ₂·exp(−ξ₁v))

    Args:
        params: The parameters, or parameter groups.
        lr, xi1, xi2, weight_decay: The learning rate η, ξ₁, ξ₂ and the weight decay λ.
        decoupled_weight_decay: True shrinks the weights as AdamW does. False adds λθ to the gradient.
        **options: Such as `maximize` and `foreach`; see `BaseOptimizer`.
    """

    allowed_values: ClassVar = {"xi1": NOT_NEGATIVE, "xi2": POSITIVE}

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        xi1: float = 0.1,
        xi2: float = 0.1,
        weight_decay: float = 0,
        *,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, defaults_from(locals()), **options)

    @staticmethod
    def update(p: Value, g: Value, s: Any, h: Any) -> Value:
        s.sum = s.sum + g * g
        return _descend(p, g, s.sum, h)


class SCRMSprop(ElementwiseOptimizer):
    """SC-Adagrad on a weighted average of squared gradients. γ = 1 gives SC-Adagrad itself.

        v ← (1 − γ/t)v + (γ/t)g²
        θ ← θ − ηg/(tv + ξ₂·exp(−ξ₁tv))

    Args:
        params: The parameters, or parameter groups.
        lr, xi1, xi2, weight_decay, gamma: The learning rate η, ξ₁, ξ₂, the weight decay λ and γ.
        decoupled_weight_decay: True shrinks the weights as AdamW does. False adds λθ to the gradient.
        **options: Such as `maximize` and `foreach`; see `BaseOptimizer`.
    """

    allowed_values: ClassVar = {"xi1": NOT_NEGATIVE, "xi2": POSITIVE, "gamma": Range(0, 1, open_low=True)}

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        xi1: float = 0.1,
        xi2: float = 0.1,
        weight_decay: float = 0,
        *,
        gamma: float = 0.9,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, defaults_from(locals()), **options)

    @staticmethod
    def update(p: Value, g: Value, s: Any, h: Any) -> Value:
        s.square_avg = average(s.square_avg, g * g, 1 - h.gamma / s.step)
        return _descend(p, g, s.step * s.square_avg, h)
