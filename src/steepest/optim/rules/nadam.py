"""NAdam, Adam with Nesterov momentum."""

from typing import Any, ClassVar

from torch import Tensor

from steepest.optim.arguments import NOT_NEGATIVE, Options, Params, Unpack, defaults_from
from steepest.optim.elementwise import ElementwiseOptimizer
from steepest.optim.ops import Value, average
from steepest.optim.rules.adam import adam_step, corrected_root, update_moments


class NAdam(ElementwiseOptimizer):
    """NAdam (Dozat, 2016). A drop-in for `torch.optim.NAdam`.

        μₜ = β₁(1 − ½·0.96^(t·momentum_decay)),  Πₜ = μ₁⋯μₜ
        θ ← θ − η((1 − μₜ)g/(1 − Πₜ) + μₜ₊₁m/(1 − Πₜ₊₁))/(√v̂ + ε), with Adam's m and v̂

    Args:
        params: The parameters, or parameter groups.
        lr, betas, eps, weight_decay: The learning rate η, (β₁, β₂), ε and the weight decay λ.
        momentum_decay: How fast the momentum rises to β₁.
        decoupled_weight_decay: True shrinks the weights as AdamW does. False adds λθ to the gradient.
        maximize, foreach, capturable, differentiable, **options: See `BaseOptimizer`.
    """

    counters: ClassVar = {"step": 0.0, "mu_product": 1.0}
    allowed_values: ClassVar = {"momentum_decay": NOT_NEGATIVE}

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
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
        mu, next_mu = (beta1 * (1 - 0.5 * 0.96 ** (t * h.momentum_decay)) for t in (s.step, s.step + 1))
        s.mu_product = s.mu_product * mu
        update_moments(g, s, h.betas)
        now = h.lr * (1 - mu) / (1 - s.mu_product) * g
        ahead = h.lr * next_mu / (1 - s.mu_product * next_mu) * s.exp_avg
        return p - (now + ahead) / (corrected_root(s.exp_avg_sq, beta2, s.step) + h.eps)


class NAdamW(ElementwiseOptimizer):
    """AdamW with Nesterov momentum, as AlgoPerf and timm define it. Unlike `NAdam`, it has no momentum schedule.

        θ ← (1 − ηλ)θ − η·(β₁m + (1 − β₁)g)/(1 − β₁ᵗ)/(√v̂ + ε), with Adam's m and v̂

    Args:
        params: The parameters, or parameter groups.
        lr, betas, eps, weight_decay: The learning rate η, (β₁, β₂), ε and the weight decay λ.
        **options: Such as `maximize` and `foreach`; see `BaseOptimizer`.
    """

    always_decouples = True

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, defaults_from(locals()), **options)

    @staticmethod
    def update(p: Value, g: Value, s: Any, h: Any) -> Value:
        update_moments(g, s, h.betas)
        return p - adam_step(h.lr, average(s.exp_avg, g, h.betas[0]), s.exp_avg_sq, s.step, h)
