"""The base class of a user's optimizer that needs a whole tensor at once."""

import operator

import torch
from torch import Tensor

from steepest.optim.arguments import Group
from steepest.optim.base import BaseOptimizer, plain_arithmetic
from steepest.optim.engine import layout
from steepest.optim.engine.counters import State, counter_tensors

_form = operator.attrgetter("shape", "dtype", "device")


def buffer(state: State, name: str, like: Tensor) -> Tensor:
    """Give the buffer `state[name]`, which starts at zero.

    Args:
        state: One parameter's state.
        name: The buffer's key.
        like: A tensor whose shape, device and precision the buffer takes.
    """
    value = state.get(name)
    if type(value) is not Tensor or value.is_sparse or _form(value) != _form(like) or value.stride() != like.stride():
        value = state[name] = torch.zeros_like(like) if value is None else layout.conform(name, value, like)
    return value


def with_remainder(weight: Tensor, state: State) -> Tensor:
    """Give a 32-bit copy of a 16-bit weight, plus what rounding took from it, as kernels do in `engine.program`."""
    layout.drop_stale_remainder(weight, state)
    if layout.COMPENSATION not in state:
        return weight.float()
    exact = weight + layout.conform(layout.COMPENSATION, state[layout.COMPENSATION], weight)
    return exact.where(exact.to(weight.dtype) == weight, weight)


def keep_remainder(exact: Tensor, rounded: Tensor, state: State) -> None:
    """Store what rounding to 16 bits took from a weight."""
    state[layout.COMPENSATION] = (exact - rounded).nan_to_num_(0, 0, 0)


class WholeTensorOptimizer(BaseOptimizer):
    """An optimizer defined by the method `update_tensor`, in ordinary tensor code.

    Args:
        params: The parameters, or parameter groups.
        defaults: The hyperparameters of each group that does not set its own.
        **options: Such as `maximize`; see `BaseOptimizer`.
    """

    def update_tensor(self, param: Tensor, grad: Tensor, state: State, group: Group, step: int) -> None:
        """Update one tensor, and apply its weight decay. Subclasses define this.

        Args:
            param: The weights, to be changed in place. They are dense, whole and at least 32 bits wide.
            grad: Their gradient in the same form, after `maximize`. Leave it unchanged.
            state: This tensor's state; see `buffer`.
            group: Its parameter group.
            step: The count of its steps, from 1.
        """
        raise NotImplementedError("a WholeTensorOptimizer needs a method update_tensor")

    def has_momentum(self, group: Group) -> bool:
        return False  # Nothing can mask a step that `update_tensor` takes in place.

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
        (step,) = counter_tensors({"step": 0.0}, state, layout.CPU)
        self.update_tensor(value, -grad if group["maximize"] else grad, state, group, int(step.add_(1)))
        if value is not param:
            rounded = value.to(param.dtype)
            param.copy_(layout.shard_like(rounded, param))
            if layout.is_sixteen_bit(param):
                keep_remainder(value, rounded, state)
