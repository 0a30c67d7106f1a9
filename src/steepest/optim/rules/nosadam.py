"""Nostalgic Adam, which weighs old gradients at least as much as new ones."""

from typing import Any, ClassVar

from torch import Tensor

from steepest.optim.arguments import BELOW_ONE, NOT_NEGATIVE, Options, Params, Unpack, defaults_from
from steepest.optim.elementwise import ElementwiseOptimizer
from steepest.optim.ops import Value, sqrt
from steepest.optim.rules.adam import update_moments


class NosAdam(ElementwiseOptimizer):
    """Nostalgic Adam with hyperharmonic weights (Huang, Wang and Dong, 2019).

        Bₜ = Σ k^(−γ) over k = 1…t,  β₂ = Bₜ₋₁/Bₜ
        θ ← θ − ηm̂/(√v + ε), with Adam's m̂ and an uncorrected v

    Args:
        params: The parameters, or parameter groups.
        lr, beta1, eps, weight_decay, gamma: The learning rate η, β₁, ε, the weight decay λ and γ.
        sqrt_decay: Whether to divide the learning rate by √t.
        decoupled_weight_decay: True shrinks the weights as AdamW does. False adds λθ to the gradient.
        **options: Such as `maximize` and `foreach`; see `BaseOptimizer`.
    """

    # `mean_weight` is Bₜ/t, which unlike the sum keeps its precision in 32 bits.
    counters: ClassVar = {"step": 0.0, "mean_weight": 0.0}
    allowed_values: ClassVar = {"gamma": NOT_NEGATIVE, "beta1": BELOW_ONE}

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        beta1: float = 0.9,
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        gamma: float = 0.0,
        sqrt_decay: bool = False,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, defaults_from(locals()), **options)

    @staticmethod
    def update(p: Value, g: Value, s: Any, h: Any) -> Value:
        weight = s.step**-h.gamma
        s.mean_weight = s.mean_weight + (weight - s.mean_weight) / s.step
        update_moments(g, s, (h.beta1, 1 - weight / (s.step * s.mean_weight)))
        rate = h.lr / sqrt(s.step) if h.sqrt_decay else h.lr
        return p - rate / (1 - h.beta1**s.step) * s.exp_avg / (sqrt(s.exp_avg_sq) + h.eps)
