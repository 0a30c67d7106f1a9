"""Nostalgic Adam, which weighs old gradients at least as much as new ones."""

from typing import Any, ClassVar

from torch import Tensor

from steepest.optim.base import Group, Options, Params, Unpack, check_beta, check_range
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

    # Bₜ/t, which unlike the sum keeps its precision in 32 bits.
    counters: ClassVar[dict[str, float]] = {"step": 0.0, "mean_weight": 0.0}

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
        super().__init__(
            params,
            {
                "lr": lr,
                "beta1": beta1,
                "eps": eps,
                "weight_decay": weight_decay,
                "gamma": gamma,
                "sqrt_decay": sqrt_decay,
                "decoupled_weight_decay": decoupled_weight_decay,
            },
            **options,
        )

    def check_group(self, group: Group) -> None:
        super().check_group(group)
        check_range("gamma", group["gamma"])
        check_beta("beta1", group["beta1"])

    @staticmethod
    def update(p: Value, g: Value, s: Any, h: Any) -> Value:
        weight = s.step**-h.gamma
        s.mean_weight = s.mean_weight + (weight - s.mean_weight) / s.step
        update_moments(g, s, (h.beta1, 1 - weight / (s.step * s.mean_weight)))
        rate = h.lr / sqrt(s.step) if h.sqrt_decay else h.lr
        return p - rate / (1 - h.beta1**s.step) * s.exp_avg / (sqrt(s.exp_avg_sq) + h.eps)
