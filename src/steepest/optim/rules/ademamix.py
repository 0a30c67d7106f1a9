"""AdEMAMix, Adam with a second, very slow momentum."""

from typing import Any, ClassVar

from torch import Tensor

from steepest.optim.arguments import NOT_NEGATIVE, Options, Params, Unpack, defaults_from
from steepest.optim.elementwise import ElementwiseOptimizer
from steepest.optim.ops import Value, average, exp, log, maximum, minimum
from steepest.optim.rules.adam import corrected_root, update_moments


class AdEMAMix(ElementwiseOptimizer):
    """AdEMAMix (Pagliardini, Ablin and Grangier, 2024). Its slow average spans 10,000 steps, so it suits long runs.

        w ← β₃w + (1 − β₃)g
        θ ← θ − η(m̂ + αw)/(√v̂ + ε)

    Over `warmup_steps`, α grows linearly from 0, and w's half-life from that of m.

    Args:
        params: The parameters, or parameter groups.
        lr, betas, alpha, eps, weight_decay: The learning rate η, (β₁, β₂, β₃), α, ε and the weight decay λ.
        warmup_steps: The length of the warm-up.
        decoupled_weight_decay: True shrinks the weights as AdamW does. False adds λθ to the gradient.
        **options: Such as `maximize` and `foreach`; see `BaseOptimizer`.
    """

    allowed_values: ClassVar = {"alpha": NOT_NEGATIVE, "warmup_steps": NOT_NEGATIVE}

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 2.0,
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        warmup_steps: int = 0,
        decoupled_weight_decay: bool = True,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, defaults_from(locals()), **options)

    @staticmethod
    def update(p: Value, g: Value, s: Any, h: Any) -> Value:
        beta1, beta2, beta3 = h.betas
        alpha = h.alpha
        if h.warmup_steps:
            done = minimum(s.step / h.warmup_steps, 1)
            first, last = (1 / log(maximum(beta, 1e-30)) for beta in (beta1, beta3))
            alpha, beta3 = done * alpha, exp(1 / average(last, first, done))
        update_moments(g, s, h.betas)
        s.exp_avg_slow = average(s.exp_avg_slow, g, beta3)
        mixture = s.exp_avg / (1 - beta1**s.step) + alpha * s.exp_avg_slow
        return p - h.lr * mixture / (corrected_root(s.exp_avg_sq, beta2, s.step) + h.eps)
