"""Batches for a step that needs whole tensors: fused passes over all of them, and matrix products shape by shape.

A pass is written like an elementwise rule, `update(p, g, s, h)`, and has three things more:

    s.work           scratch memory, which tensor code sees as `stack.work`. It lasts until this bundle's step ends
    s["name"] = x    sums x over each tensor
    s["name"]        one number for each tensor: an earlier pass's sum, what `fill` gave, or "size"

These numbers stay on the device, so nothing waits for it.
"""

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from steepest.optim.engine import caution, layout
from steepest.optim.engine.batches import Batch, no_decay
from steepest.optim.engine.counters import State
from steepest.optim.engine.graphs import StackGraph
from steepest.optim.engine.program import Group, is_per_tensor
from steepest.optim.engine.stacks import Scratch, Stack, room_for


class Bundle(Batch):
    """A batch of whole, flat tensors, with sums over each tensor and scratch memory.

    Args:
        params, values, state, counters: As for `Batch`. Values that are copies are written back at the end of the step.
        stacked: For each parameter, whether it is several matrices, such as a layer's experts.
        scratch: The memory for `s.work`.
        captures: The counts of CUDA graphs that were made for these parameters so far. With None, none is made.
    """

    has_several_passes = True

    def __init__(
        self,
        params: list[Tensor],
        values: list[Tensor],
        state: dict[Tensor, State],
        counters: Mapping[str, float],
        stacked: list[bool],
        scratch: Scratch,
        captures: Counter[Hashable] | None,
    ) -> None:
        super().__init__(params, values, state, counters, flat=True)
        self._states = [state[param] for param in params]
        self._stacked, self._scratch, self._captures = stacked, scratch, captures
        self._graphs: dict[Callable[..., None], StackGraph] = {}
        self._numbers: dict[str, Tensor] = {}
        self._stacks: list[Stack] = []
        self._views: dict[str, list[Tensor]] = {}  # These are the operands that are not state.
        self._watched_factors = 0

    def is_current(self, state: dict[Tensor, State]) -> bool:
        # The stacks put new factors into the very dictionaries that they were given.
        return all(map(operator.is_, map(state.get, self.params), self._states)) and super().is_current(state)

    @property
    def step(self) -> int:
        """The count of the step being taken, from 1."""
        return int(self.counts[self.counters.names.index("step")]) + 1

    def run(self, update: Callable[..., Any], group: Group, decay: Callable[..., Any] = no_decay) -> None:
        """Take one pass over all elements. It changes the parameters only if `update` returns their new value.

        Where `update` assigns to `s[name]`, later passes read the sum of those values over each tensor.
        """
        sums = super().run(update, group, decay)
        for index, name in enumerate(self._last_pass.program.sums):
            self.number(name).copy_(sums[index])

    def descend(self, update: Callable[..., Any], group: Group, decay: Callable[..., Any] = no_decay) -> None:
        """Take the pass that moves the parameters, cautiously if the group asks for that, and end the step."""
        if group.get("cautious"):
            count, update = caution.passes(update)
            self.run(count, group, decay)
        self.run(update, group, decay)
        self.finish()

    def finish(self) -> None:
        if self.values is not self.params:
            for param, value in zip(self.params, self.values, strict=True):
                param.copy_(layout.shard_like(value, param))
        if (factors := sum(len(stack.factors) for stack in self._stacks)) != self._watched_factors:
            self._watched_factors, self._guard = factors, None
        super().finish()

    def number(self, name: str, start: Callable[[Tensor], float] | None = None) -> Tensor:
        """Give what passes read as `s[name]`, for each tensor. It begins as `start(param)`, or else as zero."""
        if name not in self._numbers:
            first, start = self.values[0], Tensor.numel if name == "size" else start
            dtype = layout.state_dtype(first)
            if start is None:
                self._numbers[name] = first.new_zeros(len(self.values), dtype=dtype)
            else:
                self._numbers[name] = first.new_tensor(list(map(start, self.values)), dtype=dtype)
        return self._numbers[name]

    def fill(self, name: str, value: float | Tensor) -> None:
        """Set `s[name]` to one value for all tensors."""
        numbers = self.number(name)
        if isinstance(value, float) and value > torch.finfo(numbers.dtype).max:  # torch refuses a diverged run's value.
            value = math.inf
        numbers.fill_(value)

    @property
    def stacks(self) -> list[Stack]:
        """The tensors' scratch memory and factors, sorted by shape."""
        if not self._stacks:
            self._make_stacks()
        return self._stacks

    def on_stacks(self, group: Group, function: Callable[..., None], *settings: Hashable) -> None:
        """Call `function(stack, *settings)` for each shape. It must be fit for a CUDA graph, and read no value."""
        if group.get("graph") and self._captures is not None and self.values[0].is_cuda:
            if function not in self._graphs:
                self._graphs[function] = StackGraph(function, self.stacks, self._captures)
            self._graphs[function](*settings)
        else:
            for stack in self.stacks:
                function(stack, *settings)

    def _make_stacks(self) -> None:
        alike = defaultdict(list)
        for index, (value, stacked) in enumerate(zip(self.values, self._stacked, strict=True)):
            alike[value.shape, value.stride(), stacked].append(index)
        rows: dict[int, Tensor] = {}
        memory = self._scratch.memory(self.values[0])
        for (*_, stacked), members in alike.items():
            states = [self._states[index] for index in members]
            stack = Stack(self.values[members[0]], states, stacked, memory, self._numbers)
            memory = memory[room_for(stack.rows.numel()) :]
            rows |= zip(members, stack.rows, strict=True)
            self._stacks.append(stack)
        self._views["work"] = [rows[index] for index in range(len(rows))]

    def _prepare_operand(self, name: str, group: Group) -> list[Tensor]:
        if is_per_tensor(name):
            numbers = self.number(name[1:-1])
            self._views[name] = [number.expand_as(value) for number, value in zip(numbers, self.values, strict=True)]
        elif name != "work":
            return super()._prepare_operand(name, group)
        elif not self._stacks:
            self._make_stacks()
        return self._views[name]

    def _operand(self, name: str) -> list[Tensor]:
        return self._views.get(name) or super()._operand(name)

    def _state_names(self) -> set[str]:
        return super()._state_names().union(*(stack.factors for stack in self._stacks))
