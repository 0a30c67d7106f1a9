"""Adam, AMSGrad and AdamW, and the pieces of Adam that other rules build on."""

from typing import Any

from torch import Tensor

from steepest.optim.arguments import Params, defaults_from
from steepest.optim.elementwise import ElementwiseOptimizer
from steepest.optim.ops import Value, average, maximum, sqrt


def update_moments(g: Value, s: Any, betas: tuple[Value, ...]) -> None:
    """Update Adam's averages m and v, which are `s.exp_avg` and `s.exp_avg_sq`."""
    s.exp_avg = average(s.exp_avg, g, betas[0])
    s.exp_avg_sq = average(s.exp_avg_sq, g * g, betas[1])


def corrected_root(v: Value, beta: Value, step: Value) -> Value:
    """Give √v̂, for an average v that started at zero."""
    return sqrt(v) / sqrt(1 - beta**step)


def adam_step(rate: Value, m: Value, v: Value, step: Value, h: Any) -> Value:
    """Give rate·m̂/(√v̂ + ε)."""
    return rate / (1 - h.betas[0] ** step) * m / (corrected_root(v, h.betas[1], step) + h.eps)


def second_moment(s: Any, running_maximum: bool) -> Value:
    """Give v, or AMSGrad's largest v so far."""
    if not running_maximum:
        return s.exp_avg_sq
    s.max_exp_avg_sq = maximum(s.max_exp_avg_sq, s.exp_avg_sq)
    return s.max_exp_avg_sq


class Adam(ElementwiseOptimizer):
    """Adam (Kingma and Ba, 2015). A drop-in for `torch.optim.Adam`.

        m ← β₁m + (1 − β₁)g,  m̂ = m/(1 − β₁ᵗ)
        v ← β₂v + (1 − β₂)g²,  v̂ = v/(1 − β₂ᵗ)
        θ ← θ − ηm̂/(√v̂ + ε)

    AMSGrad (Reddi, Kale and Kumar, 2018) puts the largest v so far in the place of v.

    Args:
        params: The parameters, or parameter groups.
        lr, betas, eps, weight_decay: The learning rate η, (β₁, β₂), ε and the weight decay λ.
        amsgrad: Whether to use the largest v so far.
        decoupled_weight_decay: True shrinks the weights as AdamW does. False adds λθ to the gradient.
        maximize, foreach, fused, capturable, differentiable, **options: See `BaseOptimizer`.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, defaults_from(locals()), **options)

    @staticmethod
    def update(p: Value, g: Value, s: Any, h: Any) -> Value:
        update_moments(g, s, h.betas)
        return p - adam_step(h.lr, s.exp_avg, second_moment(s, h.get("amsgrad")), s.step, h)


class AdamW(Adam):
    """Adam with decoupled weight decay, θ ← (1 − ηλ)θ (Loshchilov and Hutter, 2019).

    A drop-in for `torch.optim.AdamW`: `AdamW(model.parameters(), lr=1e-3, weight_decay=0.1)`.

    Args:
        params: The parameters, or parameter groups.
        lr, betas, eps, weight_decay: The learning rate η, (β₁, β₂), ε and the weight decay λ.
        amsgrad: Whether to use the largest v so far.
        maximize, foreach, fused, capturable, differentiable, **options: See `BaseOptimizer`.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(params, **defaults_from(locals()), decoupled_weight_decay=True, **options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # The checkpoint may have been Adam's.
            group["decoupled_weight_decay"] = True
