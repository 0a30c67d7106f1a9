"""Sorts parameters into batches, and keeps that plan for as long as it holds."""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steepest.optim.engine import foreach, layout
from steepest.optim.engine.batches import LAUNCHERS, Batch, prepare_buffer
from steepest.optim.engine.bundles import Bundle
from steepest.optim.engine.counters import State, are_shared, counter_tensors, read_counters
from steepest.optim.engine.program import Group, keep_tensor, program_for, works_on_tensors
from steepest.optim.engine.stacks import Scratch, room_for

# A step's temporary tensors are up to four times the size of one bundle's state. So a bundle has at most a quarter of
# all the state, unless that is small anyway, and at most LARGEST weights. One tensor is never cut.
LARGEST, _SMALL_STATE, _PARTS = 1 << 25, 12 << 20, 4


class _Member(NamedTuple):
    param: Tensor
    stacked: bool
    state_size: int


class Planner:
    """Serves one list of parameters step after step, through either `step_elementwise` or `bundles`."""

    def __init__(self) -> None:
        self.batches: list[Any] = []
        self._params: list[Tensor] = []
        self._stacked: list[bool] = []
        self._loose: list[_Member] = []  # Each of these gets a new bundle of its own at every step.
        self._captures: Counter[Hashable] = Counter()

    def _holds(self, params: list[Tensor], state: dict[Tensor, State]) -> bool:
        if params[0].is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a step inside a CUDA graph needs capturable=True: the graph would freeze its numbers")
        if len(params) != len(self._params) or not all(map(operator.is_, params, self._params)):
            return False
        for batch in self.batches:  # noqa: SIM110 (A generator would slow the step of a small model.)
            if not batch.is_current(state):
                return False
        return True

    def step_elementwise(self, optimizer: Any, params: list[Tensor], group: Group) -> None:
        """Update `params`, which all have gradients, by the `update` and `decay` of an `ElementwiseOptimizer`."""
        if not params:
            return
        if not self._holds(params, optimizer.state):
            if optimizer.rests_without_gradient(group) and any(map(_has_sparse_rows, params)):
                for param in filter(_has_sparse_rows, params):
                    step_without_plan(optimizer, param, group)
                if dense := [param for param in params if not _has_sparse_rows(param)]:
                    self.step_elementwise(optimizer, dense, group)
                else:
                    self._params, self.batches = [], []
                return
            self._params, self.batches = [], []
            if layout.share_memory(params):
                for param in params:  # They are stepped one after the other, as torch.optim does.
                    Planner().step_elementwise(optimizer, [param], group)
                return
            self._params, self.batches = params, _elementwise_batches(params, optimizer.state, optimizer.counters)
        for batch in self.batches:
            batch.begin(optimizer)
            batch.run(optimizer.update, group, optimizer.decay)
            batch.finish()

    def bundles(
        self,
        optimizer: Any,
        params: list[Tensor],
        stacked: list[bool],
        counters: Mapping[str, float],
        state_size: Callable[[Tensor, bool], int] = lambda param, stacked: param.numel(),
    ) -> Iterator[Bundle]:
        """Begin and give each bundle. The caller ends its step with `descend` or `finish`.

        Args:
            optimizer: The optimizer that has the state.
            params: The parameters, which all have gradients.
            stacked: For each parameter, whether it is several matrices.
            counters: The name and first value of each counter.
            state_size: Counts the numbers that are kept for a parameter, given whether it is stacked.
        """
        if not params:
            return
        if not self._holds(params, optimizer.state) or stacked != self._stacked:
            self._params, self.batches, self._loose = [], [], []
            members = [_Member(*pair, state_size(*pair)) for pair in zip(params, stacked, strict=True)]
            self._plan_bundles(members, optimizer.state, counters)
            self._params, self._stacked = params, stacked
        for bundle in self.batches:
            bundle.begin(optimizer)
            yield bundle
        # They come one at a time and are then forgotten, since a sharded model must not be gathered all at once.
        for member in self._loose:
            alone = [member.param]
            values = alone if _is_direct(member) else [_whole_copy(member.param)]
            bundle = Bundle(alone, values, optimizer.state, counters, [member.stacked], Scratch(_room([member])), None)
            bundle.begin(optimizer)
            yield bundle

    def _plan_bundles(self, members: list[_Member], state: dict[Tensor, State], counters: Mapping[str, float]) -> None:
        overlapping = layout.share_memory([member.param for member in members])
        alike = defaultdict(list)
        for member in members:
            layout.refuse_unless_whole_and_real(param := member.param)
            if not param.numel():
                continue
            if overlapping or not _is_direct(member) or are_shared(counters, state[param]):
                self._loose.append(member)
            else:
                alike[param.device, param.dtype, read_counters(counters, state[param])].append(member)
        all_state = sum(member.state_size for member in members)
        parts = [part for some in alike.values() for part in _cut(some, max(_SMALL_STATE, all_state // _PARTS))]
        scratch = Scratch(max(map(_room, parts), default=0))
        # A graph of large products saves little time, and holds on to their temporary memory.
        captures = self._captures if all_state <= LARGEST else None
        for part in parts:
            params, stacked = [member.param for member in part], [member.stacked for member in part]
            self.batches.append(Bundle(params, params, state, counters, stacked, scratch, captures))


def _has_sparse_rows(param: Any) -> bool:
    return param.grad.is_sparse and param.grad.sparse_dim() > 0 and param.grad.shape == param.shape


def _elementwise_batches(
    params: list[Tensor], state: dict[Tensor, State], counters: Mapping[str, float]
) -> list[Batch]:
    alike = defaultdict(list)
    for param in params:
        layout.state_dtype(param)  # This refuses a parameter that cannot be stepped.
        grad: Any = param.grad
        shard = layout.local(param.detach()) if layout.is_sharded(param) else param
        flat = shard.device.type in LAUNCHERS and layout.is_flat(shard)
        # Gradients that need a copy or have another dtype are set apart, so that they do not slow the others.
        gradient_form = grad.dtype, grad.shape == param.shape and layout.is_twin(grad, param)
        param_state = state.get(param, {})
        counts = id(param) if are_shared(counters, param_state) else read_counters(counters, param_state)
        alike[flat, param.device, param.dtype, gradient_form, counts].append(param)
    return [Batch(members, members, state, counters, flat) for (flat, *_), members in alike.items()]


def _room(members: list[_Member]) -> int:
    return sum(room_for(member.param.numel()) for member in members)


def _cut(members: list[_Member], most_state: int) -> list[list[_Member]]:
    parts: list[list[_Member]] = [[]]
    weights = state = 0
    for member in sorted(members, key=lambda member: member.param.shape):
        if parts[-1] and (weights + _room([member]) > LARGEST or state + member.state_size > most_state):
            parts.append([])
            weights = state = 0
        parts[-1].append(member)
        weights, state = weights + _room([member]), state + member.state_size
    return parts


def _is_direct(member: _Member) -> bool:
    return layout.is_flat(member.param) and (not member.stacked or member.param.is_contiguous())


def _whole_copy(param: Tensor) -> Tensor:
    value = torch.empty(param.shape, dtype=param.dtype, device=param.device)
    value.copy_(layout.whole(param))
    return value


def step_without_plan(optimizer: Any, param: Any, group: Group) -> None:
    """Update one parameter of an `ElementwiseOptimizer` by tensor operations.

    With `capturable` or `differentiable` no tensor's value is read, so that a CUDA graph or autograd can record the
    step. Otherwise the gradient is sparse, and only the rows that it names are touched.
    """
    layout.state_dtype(param)  # This refuses a parameter that cannot be stepped.
    is_recorded, state = works_on_tensors(group), optimizer.state[param]
    counters = counter_tensors(optimizer.counters, state, param.device if group.get("capturable") else layout.CPU)
    counts: list[Any] = counters if is_recorded else list(map(float, counters))
    program = program_for(optimizer.rule, group, counts, layout.is_sixteen_bit(param))
    with torch.set_grad_enabled(bool(group.get("differentiable"))):
        layout.drop_stale_remainder(param, state)
        written = [param, *(prepare_buffer(optimizer, name, state, param, group) for name in program.buffers)]
        evaluated = program.evaluate(group, counts, keep_tensor if is_recorded else float)
        assert evaluated is not None  # The program was chosen for these values.
        if is_recorded:
            foreach.run(program, [[*written, layout.dense_gradient(param)]], evaluated[0])
        else:
            grad = param.grad.coalesce()
            index = tuple(grad.indices())
            rows = [tensor[index] for tensor in written]
            foreach.run(program, [[*rows, grad.values()]], evaluated[0])
            for tensor, new_rows in zip(written, rows, strict=True):
                tensor[index] = new_rows
        for counter, value in zip(counters, evaluated[1], strict=True):
            counter.copy_(value)
    if not state:
        del optimizer.state[param]
