"""ADOPT, Adam reordered so that it converges for any β₂."""

from typing import Any

from torch import Tensor

from steepest.optim.arguments import Options, Params, Unpack, defaults_from
from steepest.optim.elementwise import ElementwiseOptimizer
from steepest.optim.ops import Value, average, clip, maximum, sqrt, where


class ADOPT(ElementwiseOptimizer):
    """ADOPT with clipping (Taniguchi et al., 2024). The first step only sets v = g². After it:

        m ← β₁m + (1 − β₁)·clip(g/max(√v, ε), ±(t − 1)^¼)
        θ ← θ − ηm
        v ← β₂v + (1 − β₂)g²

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
        betas: tuple[float, float] = (0.9, 0.9999),
        eps: float = 1e-6,
        weight_decay: float = 0,
        *,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, defaults_from(locals()), **options)

    @staticmethod
    def update(p: Value, g: Value, s: Any, h: Any) -> Value:
        bound = (s.step - 1) ** 0.25  # It is zero at the first step, which keeps m at zero.
        s.exp_avg = average(s.exp_avg, clip(g / maximum(sqrt(s.exp_avg_sq), h.eps), -bound, bound), h.betas[0])
        s.exp_avg_sq = average(s.exp_avg_sq, g * g, where(s.step > 1, h.betas[1], 0))
        return p - h.lr * s.exp_avg
