"""The base class of a user's rule that needs a whole tensor at once."""

import operator
from typing import Any

import torch
from torch import Tensor

from steepest.optim.base import BaseOptimizer, Group, plain_arithmetic
from steepest.optim.compensation import keep_remainder, with_remainder
from steepest.optim.engine import layout
from steepest.optim.engine.counters import counter_dtype

State = dict[str, Any]

_form = operator.attrgetter("shape", "dtype", "device")


def buffer(state: State, name: str, like: Tensor) -> Tensor:
    """`state[name]`, with the shape, device and precision of `like`. It starts at zero."""
    value = state.get(name)
    if type(value) is not Tensor or value.is_sparse or _form(value) != _form(like) or value.stride() != like.stride():
        value = state[name] = torch.zeros_like(like) if value is None else layout.conform(name, value, like)
    return value


def _count_step(state: State) -> int:
    """Advance the parameter's step count, and give it."""
    if not isinstance(state.get("step"), Tensor):
        state["step"] = torch.tensor(state.get("step", 0), dtype=counter_dtype(), device="cpu")
    step = int(state["step"].item()) + 1
    state["step"].fill_(step)
    return step


class WholeTensorOptimizer(BaseOptimizer):
    """An optimizer defined by `update_tensor`, in ordinary tensor code.

    A subclass passes `(params, defaults, **options)` on as to `BaseOptimizer`, and defines the method `update_tensor`.
    """

    def update_tensor(self, param: Tensor, grad: Tensor, state: State, group: Group, step: int) -> None:
        """Change `param` in place, and leave `grad` alone. Both are dense, whole and at least 32 bits wide.

        `maximize` has been applied, weight decay has not, and `step` counts from 1.
        """
        raise NotImplementedError("a WholeTensorOptimizer needs a method update_tensor")

    def step_group(self, index: int, params: list[Tensor], group: Group) -> None:
        with plain_arithmetic():
            for param in params:
                layout.refuse_unless_whole_and_real(param)
                if param.numel():
                    self._step_tensor(param, self.state[param], group)

    def _step_tensor(self, param: Tensor, state: State, group: Group) -> None:
        grad = layout.whole(layout.dense_gradient(param)).to(layout.state_dtype(param))
        value = layout.whole(param)
        if layout.is_sixteen_bit(param):
            value = with_remainder(value, state)
        self.update_tensor(value, -grad if group["maximize"] else grad, state, group, _count_step(state))
        if value is not param:
            rounded = value.to(param.dtype)
            param.copy_(layout.shard_like(rounded, param))
            if layout.is_sixteen_bit(param):
                keep_remainder(value, rounded, state)
