"""RAdam, Adam with a built-in warm-up."""

from typing import Any

from torch import Tensor

from steepest.optim.arguments import Params, defaults_from
from steepest.optim.elementwise import ElementwiseOptimizer
from steepest.optim.ops import Value, maximum, sqrt, where
from steepest.optim.rules.adam import update_moments


class RAdam(ElementwiseOptimizer):
    """Rectified Adam (Liu et al., 2020). A drop-in for `torch.optim.RAdam`.

        ρ∞ = 2/(1 − β₂) − 1,  ρ = ρ∞ − 2tβ₂ᵗ/(1 − β₂ᵗ)
        r = √((ρ − 4)(ρ − 2)ρ∞/((ρ∞ − 4)(ρ∞ − 2)ρ))
        θ ← θ − ηm̂·r·√(1 − β₂ᵗ)/(√v + ε) once ρ > 5, and θ − ηm̂ until then

    Args:
        params: The parameters, or parameter groups.
        lr, betas, eps, weight_decay: The learning rate η, (β₁, β₂), ε and the weight decay λ.
        decoupled_weight_decay: True shrinks the weights as AdamW does. False adds λθ to the gradient.
        maximize, foreach, capturable, differentiable, **options: See `BaseOptimizer`.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, defaults_from(locals()), **options)

    @staticmethod
    def update(p: Value, g: Value, s: Any, h: Any) -> Value:
        beta1, beta2 = h.betas
        update_moments(g, s, h.betas)
        correction = 1 - beta2**s.step
        limit = 2 / (1 - beta2) - 1
        length = limit - 2 * s.step * beta2**s.step / correction
        rectified = length > 5
        length, limit = maximum(length, 5), maximum(limit, 5)  # This keeps the root real while it is unused.
        r = sqrt((length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length) * correction)
        scale = where(rectified, r / (sqrt(s.exp_avg_sq) + h.eps), 1)
        return p - h.lr / (1 - beta1**s.step) * s.exp_avg * scale
