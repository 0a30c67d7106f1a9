"""LAMB, Adam with each tensor's step scaled to that tensor's norm."""

from typing import Any

from torch import Tensor

from steepest.optim.arguments import Group, Options, Params, Unpack, defaults_from
from steepest.optim.base import BaseOptimizer, plain_arithmetic
from steepest.optim.ops import Value, sqrt, where
from steepest.optim.rules.adam import adam_step, update_moments


class LAMB(BaseOptimizer):
    """LAMB (You et al., 2020).

        u = m̂/(√v̂ + ε) + λθ
        θ ← θ − ηu·‖θ‖/‖u‖, where the ratio is 1 if either norm is 0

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
        eps: float = 1e-6,
        weight_decay: float = 0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, defaults_from(locals()), **options)

    def step_group(self, index: int, params: list[Tensor], group: Group) -> None:
        with plain_arithmetic():
            for bundle in self.bundles(index, params):
                bundle.run(_measure, group)
                bundle.descend(_descend, group)


def _direction(p: Value, s: Any, h: Any) -> Value:
    direction = adam_step(1, s.exp_avg, s.exp_avg_sq, s.step, h)
    return direction + h.weight_decay * p if h.weight_decay else direction


def _measure(p: Value, g: Value, s: Any, h: Any) -> None:
    update_moments(g, s, h.betas)
    s["weights"], s["direction"] = p * p, _direction(p, s, h) ** 2


def _descend(p: Value, g: Value, s: Any, h: Any) -> Value:
    trust = where((s["weights"] == 0) | (s["direction"] == 0), 1, sqrt(s["weights"]) / sqrt(s["direction"]))
    return p - h.lr * trust * _direction(p, s, h)
