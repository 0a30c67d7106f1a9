"""Tensors of one shape, side by side in memory, so that one batched product serves them all."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from steepest.optim.engine import layout

# Each stack starts at a multiple of this many elements, for vector loads.
_ALIGNMENT = 64


def room_for(elements: int) -> int:
    """Round a number of elements up to the next place at which a stack can start."""
    return -(-elements // _ALIGNMENT) * _ALIGNMENT


class Scratch:
    """Memory that bundles use in turn, taken when it is first needed."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._memory: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def memory(self, like: Tensor) -> Tensor:
        """Give the memory on the device of the parameter `like`, in its state's dtype."""
        key = like.device, layout.state_dtype(like)
        if key not in self._memory:
            self._memory[key] = torch.empty(self._size, device=key[0], dtype=key[1])
        return self._memory[key]


class Stack:
    """The scratch memory and the factors of parameters that have one shape.

    The first axis of `work` and of each factor counts the matrices, and `shape` is that of one. A parameter that is
    `stacked` is itself several matrices, such as a layer's experts.
    """

    def __init__(
        self, like: Tensor, states: list[dict[str, Any]], stacked: bool, memory: Tensor, numbers: dict[str, Tensor]
    ) -> None:
        self._states, self.numbers = states, numbers
        self._lead = like.shape[: int(stacked)]
        self.shape = like.shape[int(stacked) :]
        self.factors: dict[str, Tensor] = {}
        # Each row is in its parameter's order in memory, as a kernel needs.
        self.rows = memory.as_strided((len(states), *like.shape), (like.numel(), *like.stride()))
        self.work = self.rows.flatten(0, int(stacked))

    def factor(self, name: str, *shape: int, start: float | Callable[[Tensor], Any] = 0.0) -> Tensor:
        """Give state of this shape for each matrix. Each parameter's `state[name]` is a view of its part."""
        if name not in self.factors:
            factor = self.work.new_full((len(self.work), *shape), 0.0 if callable(start) else start)
            if callable(start):
                start(factor)
            for state, row in zip(self._states, factor.view(-1, *self._lead, *shape), strict=True):
                _adopt(state, name, row)
            self.factors[name] = factor
        return self.factors[name]

    def gather(self, name: str) -> Tensor:
        """Give a stacked copy of a buffer that the kernels keep."""
        return torch.stack([state[name] for state in self._states]).view(self.work.shape)

    def scatter(self, name: str, stacked: Tensor) -> None:
        """Write what `gather` gave back into the parameters' buffers."""
        torch._foreach_copy_([state[name] for state in self._states], stacked.reshape(self.rows.shape).unbind())


def _adopt(state: dict[str, Any], name: str, row: Tensor) -> None:
    old = state.get(name)
    if old is not None:
        row.copy_(layout.conform(name, old, row))
    if type(old) is Tensor and _kind(old) == _kind(row):
        old.data = row  # Whoever else holds the tensor goes on seeing the state.
    else:
        state[name] = row


def _kind(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.device, tensor.layout, tensor.is_inference()
