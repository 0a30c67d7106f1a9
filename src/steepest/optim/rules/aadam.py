"""AAdam, Adam with a share of the previous update added."""

from typing import Any, ClassVar, Literal

from torch import Tensor

from steepest.optim.arguments import Options, Params, Unpack, defaults_from
from steepest.optim.elementwise import ElementwiseOptimizer
from steepest.optim.ops import Value, sign, where
from steepest.optim.rules.adam import adam_step, update_moments


class AAdam(ElementwiseOptimizer):
    """Accelerated Adam (Tato and Nkambou, 2018). With Adam's a = m̂/(√v̂ + ε) and the previous update u′:

        "paper":    u = β₁a + (1 − β₁)·sign(g)·u′
        "revised":  u = sign(a)·(|a| ± (1 − β₁)|u′|), minus if g and the previous gradient have opposite signs
        θ ← θ − ηu

    The default is the equation as printed, and **it is not symmetric in the gradient's sign**: at β₁ = 0.9 a steady
    positive gradient gets Adam's step, and a steady negative one 0.82 of it. So it never outruns Adam, as the
    paper's text says it should. `variant="revised"` is the authors' later rule, which is symmetric: 1.11 of
    Adam's step under a steady gradient, and 0.86 just after its sign flips.

    Args:
        params: The parameters, or parameter groups.
        lr, betas, eps, weight_decay: The learning rate η, (β₁, β₂), ε and the weight decay λ.
        variant: "paper" or "revised".
        decoupled_weight_decay: True shrinks the weights as AdamW does. False adds λθ to the gradient.
        **options: Such as `maximize` and `foreach`; see `BaseOptimizer`.
    """

    allowed_values: ClassVar = {"variant": ["paper", "revised"]}

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        variant: Literal["paper", "revised"] = "paper",
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, defaults_from(locals()), **options)

    @staticmethod
    def update(p: Value, g: Value, s: Any, h: Any) -> Value:
        beta1 = h.betas[0]
        update_moments(g, s, h.betas)
        a = adam_step(1, s.exp_avg, s.exp_avg_sq, s.step, h)
        if h.variant == "paper":
            s.last_update = beta1 * a + (1 - beta1) * sign(g) * s.last_update
        else:
            share = where(sign(g) * s.last_grad < 0, beta1 - 1, 1 - beta1)
            s.last_update = sign(a) * (abs(a) + share * abs(s.last_update))
            s.last_grad = g
        return p - h.lr * s.last_update
