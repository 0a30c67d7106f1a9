"""AdaBound and AMSBound, which turn from Adam into SGD."""

from typing import Any, ClassVar

from torch import Tensor

from steepest.optim.arguments import NOT_NEGATIVE, Group, Options, Params, Range, Unpack, defaults_from
from steepest.optim.elementwise import ElementwiseOptimizer
from steepest.optim.ops import Value, clip, sqrt
from steepest.optim.rules.adam import second_moment, update_moments


class AdaBound(ElementwiseOptimizer):
    """AdaBound (Luo et al., 2019): Adam's step size for each element, clipped to a band that narrows onto `final_lr`.

        r = η√(1 − β₂ᵗ)/(1 − β₁ᵗ)/(√v + ε),  F = final_lr·η/η₀
        θ ← θ − clip(r, F(1 − 1/(γt + 1)), F(1 + 1/(γt)))·m

    η₀ is the learning rate that the group started with, so a schedule moves the band too.

    Args:
        params: The parameters, or parameter groups.
        lr, betas, gamma, eps, weight_decay: The learning rate η, (β₁, β₂), γ, ε and the weight decay λ.
        final_lr: The learning rate of the SGD that it turns into.
        amsbound: Whether to use the largest v so far.
        decoupled_weight_decay: True shrinks the weights as AdamW does. False adds λθ to the gradient.
        **options: Such as `maximize` and `foreach`; see `BaseOptimizer`.
    """

    allowed_values: ClassVar = {"final_lr": NOT_NEGATIVE, "gamma": Range(0, 1, open_low=True)}

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        final_lr: float = 0.1,
        gamma: float = 1e-3,
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsbound: bool = False,
        *,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, defaults_from(locals()), **options)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        if param_group.setdefault("base_lr", float(param_group["lr"])) <= 0:
            raise ValueError("Invalid learning rate: the band scales with lr over its first value, so start above 0")

    @staticmethod
    def update(p: Value, g: Value, s: Any, h: Any) -> Value:
        beta1, beta2 = h.betas
        update_moments(g, s, h.betas)
        rate = h.lr * sqrt(1 - beta2**s.step) / (1 - beta1**s.step) / (sqrt(second_moment(s, h.amsbound)) + h.eps)
        final = h.final_lr * h.lr / h.base_lr
        low, high = final * (1 - 1 / (h.gamma * s.step + 1)), final * (1 + 1 / (h.gamma * s.step))
        return p - clip(rate, low, high) * s.exp_avg
