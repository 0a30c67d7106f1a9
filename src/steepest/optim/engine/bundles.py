"""Parameters that take a whole-tensor step together: fused passes over all of them, and products shape by shape.

A pass is written like an elementwise rule, `update(p, g, s, h)`, and has three things more:

    s.work           scratch memory, which tensor code sees as `stack.work`. It lasts until this bundle's step ends
    s["name"] = x    sums x over each tensor
    s["name"]        one number for each tensor: an earlier pass's sum, what `fill` gave, or "size"

These numbers stay on the device, so nothing waits for it.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steepest.optim.engine import caution, foreach, layout
from steepest.optim.engine.counters import Counters, SharedCounters
from steepest.optim.engine.cuda import KernelUnavailable
from steepest.optim.engine.graphs import StackGraph
from steepest.optim.engine.planner import LAUNCHERS, new_buffer
from steepest.optim.engine.program import Group, Program, Rule, is_per_tensor, program_for, wants_kernel
from steepest.optim.engine.stacks import Scratch, Stack, room_for
from steepest.optim.engine.torch_versions import mark_written

_address = Tensor.data_ptr


def no_decay(p: Any, g: Any, h: Any) -> tuple[Any, Any]:
    return p, g


class _Pass(NamedTuple):
    program: Program
    columns: list[list[Tensor]]  # every operand but the gradient
    addresses: list[int]
    launch: Any


class Bundle:
    """Parameters of one device, dtype and step count. `values` are they themselves, or whole and flat copies.

    `captures` counts the CUDA graphs made for these parameters so far. With None, none is made.
    """

    def __init__(
        self,
        params: list[Tensor],
        values: list[Tensor],
        states: list[dict[str, Any]],
        stacked: list[bool],
        counters: Counters | SharedCounters,
        names: tuple[str, ...],
        scratch: Scratch,
        captures: Counter[Hashable] | None,
    ) -> None:
        self.params, self.values, self._stacked = params, values, stacked
        self._states, self._scratch, self._captures = states, scratch, captures
        self._counters, self._names = counters, names
        self._passes: dict[tuple[Any, ...], _Pass] = {}
        self._graphs: dict[Callable[..., None], StackGraph] = {}
        self._numbers: dict[str, Tensor] = {}
        self._buffers: dict[str, list[Tensor]] = {}
        self._stacks: list[Stack] = []
        self._work: list[Tensor] = []
        self._watched: list[tuple[int, str]] = []
        self._known = -1  # how many buffers and factors were there when `_watch` last looked
        self._guard: Any = None
        self._grad_guard: Any = None
        self._grad_addresses: list[int] = []
        for value, state in zip(values, self._states, strict=True):
            layout.check_allocated(value)
            layout.drop_stale_remainder(value, state)

    def holds(self, state: dict[Tensor, dict[str, Any]]) -> bool:
        """Whether the parameters and their state are still the memory that the last step used."""
        states: list[Any] = list(map(state.get, self.params))
        try:
            tensors = self.values + [states[index][name] for index, name in self._watched]
            same = self._guard and self._guard.check(*tensors) and list(map(_address, tensors)) == self._addresses
            if not same or self._counters.read(states) is None:
                return False
        except (KeyError, TypeError, RuntimeError):  # state was removed, or replaced by something else
            return False
        return all(new is old for new, old in zip(states, self._states, strict=True))

    def begin(self, initial_state: Callable[..., Any]) -> "Bundle":
        """Take this step's gradients and counts."""
        self._initial_state: Any = initial_state
        self.counts = dict(zip(self._names, self._counters.read(self._states) or (), strict=True))
        grads: list[Any] = [param.grad for param in self.params]
        if not (self._grad_guard and self._grad_guard.check(*grads)):
            given, grads = grads, list(map(_ordered_gradient, self.params, self.values))
            self._same_dtype = all(grad.dtype == self.values[0].dtype for grad in grads)
            self._grad_guard = layout.guard(grads) if all(a is b for a, b in zip(given, grads, strict=True)) else None
        addresses = list(map(_address, grads))
        if addresses != self._grad_addresses:
            for grad in grads:
                layout.check_allocated(grad)
        self._grads, self._grad_addresses = grads, addresses
        return self

    @property
    def step(self) -> int:
        """The count of the step being taken, from 1."""
        return int(self.counts["step"]) + 1

    def run(self, update: Callable[..., Any], group: Group, decay: Callable[..., Any] = no_decay) -> None:
        """One pass over all elements. It changes the parameters only if `update` returns their new value."""
        counts, key = list(self.counts.values()), (update, decay, wants_kernel(group))
        plan = self._passes.get(key)
        evaluated = plan and plan.program.evaluate(group, counts, float)
        if not (plan and evaluated):
            plan = self._passes[key] = self._plan(Rule(update, decay, self._names, True), group, counts)
            evaluated = plan.program.evaluate(group, counts, float)
        assert evaluated is not None  # the program was chosen for these values
        coefficients, self._advanced = evaluated
        sums = None
        if plan.launch and self._same_dtype:
            try:
                sums = plan.launch(plan.addresses + self._grad_addresses, coefficients)
            except KernelUnavailable:
                plan = self._passes[key] = plan._replace(launch=None)
        if not (plan.launch and self._same_dtype):
            sums = foreach.run(plan.program, list(zip(*plan.columns, self._grads, strict=True)), coefficients)
        for index, name in enumerate(plan.program.sums):
            self.number(name).copy_(sums[index])  # type: ignore[index]

    def descend(self, update: Callable[..., Any], group: Group, decay: Callable[..., Any] = no_decay) -> None:
        """The pass that ends the step, and moves the parameters."""
        if group.get("cautious"):
            count, update = caution.passes(update)
            self.run(count, group, decay)
        self.run(update, group, decay)
        self.finish()

    def finish(self) -> None:
        self._counters.write(self._advanced)
        self._grads, self._initial_state = [], None  # so that gradients and optimizer can be freed
        if self.values is not self.params:
            for param, value in zip(self.params, self.values, strict=True):
                param.copy_(layout.shard_like(value, param))
        mark_written(self.params)
        if (known := len(self._buffers) + sum(len(stack.factors) for stack in self._stacks)) != self._known:
            self._known = known
            self._watch()

    def _watch(self) -> None:
        names = {*self._buffers, *(name for stack in self._stacks for name in stack.factors)}
        self._watched = [(index, name) for index, state in enumerate(self._states) for name in state if name in names]
        tensors = self.values + [self._states[index][name] for index, name in self._watched]
        self._guard, self._addresses = layout.guard(tensors), list(map(_address, tensors))

    def number(self, name: str, start: Callable[[Tensor], float] | None = None) -> Tensor:
        """What passes read as `s[name]`, for each tensor. It begins as `start(param)`."""
        if name not in self._numbers:
            first, start = self.values[0], Tensor.numel if name == "size" else start
            dtype = layout.state_dtype(first)
            if start is None:
                self._numbers[name] = first.new_zeros(len(self.values), dtype=dtype)
            else:
                self._numbers[name] = first.new_tensor(list(map(start, self.values)), dtype=dtype)
        return self._numbers[name]

    def fill(self, name: str, value: float | Tensor) -> None:
        numbers = self.number(name)
        if isinstance(value, float) and value > torch.finfo(numbers.dtype).max:  # a diverged run's, which torch refuses
            value = math.inf
        numbers.fill_(value)

    @property
    def stacks(self) -> list[Stack]:
        if not self._stacks:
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
            self._work = [rows[index] for index in range(len(rows))]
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

    def _plan(self, rule: Rule, group: Group, counts: list[float]) -> _Pass:
        first = self.values[0]
        program = program_for(rule, group, counts, layout.is_sixteen_bit(first))
        columns = [self.values, *map(functools.partial(self._column, group=group), program.buffers)]
        launcher, launch = LAUNCHERS.get(first.device.type), None
        if launcher and wants_kernel(group) and launcher.supports(first.dtype, first.device):
            launch = launcher(program, first.dtype, first.device, [value.numel() for value in self.values])
        return _Pass(program, columns, [_address(tensor) for column in columns for tensor in column], launch)

    def _column(self, name: str, group: Group) -> list[Tensor]:
        if is_per_tensor(name):
            return [x.expand_as(value) for x, value in zip(self.number(name[1:-1]), self.values, strict=True)]
        if name == "work":
            return self.stacks and self._work  # type: ignore[return-value]
        if name not in self._buffers:
            for value, state in zip(self.values, self._states, strict=True):
                old = state.get(name)
                state[name] = new_buffer(self._initial_state, name, value, group) if old is None else old
                state[name] = layout.conform(name, state[name], value)
                layout.check_allocated(state[name])
            self._buffers[name] = [state[name].detach() for state in self._states]
        return self._buffers[name]


def _ordered_gradient(param: Tensor, value: Tensor) -> Tensor:
    """All of the gradient, in the value's order in memory. It may be `param.grad` itself."""
    grad = layout.whole(layout.dense_gradient(param))
    if layout.is_twin(grad, value):
        return grad
    ordered = torch.empty_like(value, dtype=grad.dtype)
    ordered.copy_(grad)
    return ordered
