"""AdaBelief, Adam scaled by how far the gradient strays from its average."""

from typing import Any

from torch import Tensor

from steepest.optim.arguments import Options, Params, Unpack, defaults_from
from steepest.optim.elementwise import ElementwiseOptimizer
from steepest.optim.ops import Value, average
from steepest.optim.rules.adam import adam_step


class AdaBelief(ElementwiseOptimizer):
    """AdaBelief (Zhuang et al., 2020), without the rectification that its authors' package adds.

        v ← β₂v + (1 − β₂)(g − m)² + ε, with the new m
        θ ← θ − ηm̂/(√v̂ + ε)

    Args:
        params: The parameters, or parameter groups.
        lr, betas, eps, weight_decay: The learning rate η, (β₁, β₂), ε and the weight decay λ.
        decoupled_weight_decay: True shrinks the weights as AdamW does. False adds λθ to the gradient.
        **options: Such as `maximize` and `foreach`; see `BaseOptimizer`.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-16,
        weight_decay: float = 0,
        *,
        decoupled_weight_decay: bool = True,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, defaults_from(locals()), **options)

    @staticmethod
    def update(p: Value, g: Value, s: Any, h: Any) -> Value:
        s.exp_avg = average(s.exp_avg, g, h.betas[0])
        s.exp_avg_var = average(s.exp_avg_var, (g - s.exp_avg) ** 2, h.betas[1]) + h.eps
        return p - adam_step(h.lr, s.exp_avg, s.exp_avg_var, s.step, h)
