"""Adagrad, which divides by the root of all squared gradients so far."""

from typing import Any, ClassVar

from torch import Tensor

from steepest.optim.arguments import NOT_NEGATIVE, Group, Params, defaults_from
from steepest.optim.elementwise import ElementwiseOptimizer
from steepest.optim.engine import layout
from steepest.optim.engine.batches import prepare_buffer
from steepest.optim.engine.counters import counter_tensors
from steepest.optim.ops import Value, sqrt


class Adagrad(ElementwiseOptimizer):
    """Adagrad (Duchi, Hazan and Singer, 2011). A drop-in for `torch.optim.Adagrad`.

        v ← v + g²
        θ ← θ − η/(1 + (t − 1)·lr_decay) · g/(√v + ε)

    Args:
        params: The parameters, or parameter groups.
        lr, weight_decay, eps: The learning rate η, an L2 penalty and ε.
        lr_decay: How fast the learning rate falls with the steps.
        initial_accumulator_value: What v starts from.
        maximize, foreach, fused, differentiable, **options: See `BaseOptimizer`.
    """

    allowed_values: ClassVar = {"lr_decay": NOT_NEGATIVE, "initial_accumulator_value": NOT_NEGATIVE}

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(params, defaults_from(locals()), **options)
        # As in torch, the state exists from the start, so that it can be shared before the first step.
        for group in self.param_groups:
            for param in group["params"]:
                if param.dtype in layout.STATE_DTYPES:
                    counter_tensors(self.counters, self.state[param], layout.CPU)
                    prepare_buffer(self, "sum", self.state[param], param, group)

    @staticmethod
    def update(p: Value, g: Value, s: Any, h: Any) -> Value:
        s.sum = s.sum + g * g
        return p - h.lr / (1 + (s.step - 1) * h.lr_decay) * g / (sqrt(s.sum) + h.eps)

    def initial_state(self, name: str, param: Tensor, group: Group) -> float:
        return group["initial_accumulator_value"]

    def rests_without_gradient(self, group: Group) -> bool:
        return not group["weight_decay"]

    def share_memory(self) -> None:
        """Move the sums to shared memory, for processes that train one model together."""
        for state in self.state.values():
            state["sum"].share_memory_()
