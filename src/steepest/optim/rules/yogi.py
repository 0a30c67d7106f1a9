"""Yogi, Adam with additive changes to the second moment."""

from typing import Any, ClassVar

from torch import Tensor

from steepest.optim.arguments import NOT_NEGATIVE, Group, Options, Params, Unpack, defaults_from
from steepest.optim.elementwise import ElementwiseOptimizer
from steepest.optim.ops import Value, average, sign
from steepest.optim.rules.adam import adam_step


class Yogi(ElementwiseOptimizer):
    """Yogi (Zaheer et al., 2018), with Adam's bias corrections, as optax has it.

        v ← v − (1 − β₂)·sign(v − g²)·g², from v = initial_accumulator_value
        θ ← θ − ηm̂/(√v̂ + ε)

    Args:
        params: The parameters, or parameter groups.
        lr, betas, eps, weight_decay: The learning rate η, (β₁, β₂), ε and the weight decay λ.
        initial_accumulator_value: What v starts from.
        decoupled_weight_decay: True shrinks the weights as AdamW does. False adds λθ to the gradient.
        **options: Such as `maximize` and `foreach`; see `BaseOptimizer`.
    """

    allowed_values: ClassVar = {"initial_accumulator_value": NOT_NEGATIVE}

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-3,
        weight_decay: float = 0,
        *,
        initial_accumulator_value: float = 1e-6,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, defaults_from(locals()), **options)

    @staticmethod
    def update(p: Value, g: Value, s: Any, h: Any) -> Value:
        beta1, beta2 = h.betas
        square = g * g
        s.exp_avg = average(s.exp_avg, g, beta1)
        s.exp_avg_sq = s.exp_avg_sq - (1 - beta2) * sign(s.exp_avg_sq - square) * square
        return p - adam_step(h.lr, s.exp_avg, s.exp_avg_sq, s.step, h)

    def initial_state(self, name: str, param: Tensor, group: Group) -> float:
        return group["initial_accumulator_value"] if name == "exp_avg_sq" else 0.0
