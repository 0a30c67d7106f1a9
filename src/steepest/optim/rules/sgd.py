"""Stochastic gradient descent."""

from typing import Any, ClassVar

from torch import Tensor

from steepest.optim.arguments import NOT_NEGATIVE, Group, Params, defaults_from
from steepest.optim.elementwise import ElementwiseOptimizer
from steepest.optim.ops import Value


class SGD(ElementwiseOptimizer):
    """Gradient descent, plain or with classical or Nesterov momentum. A drop-in for `torch.optim.SGD`.

        b ← μb + (1 − dampening)·g, from b = g
        θ ← θ − ηb, or with Nesterov momentum θ ← θ − η(g + μb)

    Args:
        params: The parameters, or parameter groups.
        lr, weight_decay: The learning rate η and an L2 penalty.
        momentum: The momentum μ.
        dampening: The share of each new gradient that the momentum leaves out.
        nesterov: Whether the momentum is Nesterov's.
        maximize, foreach, fused, differentiable, **options: See `BaseOptimizer`.
    """

    counters: ClassVar = {}
    allowed_values: ClassVar = {"momentum": NOT_NEGATIVE}

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(params, defaults_from(locals()), **options)

    def check_group(self, group: Group) -> None:
        super().check_group(group)
        if group["nesterov"] and (group["momentum"] <= 0 or group["dampening"] != 0):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")

    @staticmethod
    def update(p: Value, g: Value, s: Any, h: Any) -> Value:
        if h.momentum == 0:
            return p - h.lr * g
        s.momentum_buffer = h.momentum * s.momentum_buffer + (1 - h.dampening) * g
        return p - h.lr * (g + h.momentum * s.momentum_buffer if h.nesterov else s.momentum_buffer)

    def rests_without_gradient(self, group: Group) -> bool:
        return not (group["momentum"] or group["weight_decay"])

    def step_group(self, index: int, params: list[Tensor], group: Group) -> None:
        if group["dampening"] and group["momentum"]:
            # A parameter's first gradient is not dampened.
            new = [param for param in params if self.state[param].get("momentum_buffer") is None]
            params = [param for param in params if self.state[param].get("momentum_buffer") is not None]
            super().step_group(index, new, group | {"dampening": 0})
        super().step_group(index, params, group)
