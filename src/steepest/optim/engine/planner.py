"""Sorts a group's parameters into batches, and keeps the plan for as long as it holds."""

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from steepest.optim.engine import layout
from steepest.optim.engine.batches import Batch, KernelBatch, RowBatch, StagedBatch, State, step_on_tensors
from steepest.optim.engine.counters import Counters, SharedCounters, are_shared, counter_dtype
from steepest.optim.engine.cpu import CpuLauncher
from steepest.optim.engine.cuda import TritonLauncher
from steepest.optim.engine.program import (
    Group,
    Program,
    Rule,
    program_for,
    wants_kernel,
    works_on_tensors,
)

LAUNCHERS: dict[str, Any] = {"cpu": CpuLauncher, "cuda": TritonLauncher}


class Owner(Protocol):
    """What planning needs from an optimizer."""

    counters: ClassVar[dict[str, float]]

    @property
    def state(self) -> State: ...
    @property
    def rule(self) -> Rule: ...
    def initial_state(self, name: str, param: Tensor, group: Group) -> float | Tensor: ...
    def rests_without_gradient(self, group: Group) -> bool: ...


def read_counters(counters: Mapping[str, float], state: dict[str, Any]) -> tuple[float, ...]:
    return tuple(float(state.get(name, start)) for name, start in counters.items())


def new_buffer(initial_state: Callable[..., Any], name: str, param: Tensor, group: Group) -> Tensor:
    dtype = layout.state_dtype(param)
    start = 0 if name == layout.COMPENSATION else initial_state(name, param, group)
    if isinstance(start, Tensor):
        return torch.empty_like(param, dtype=dtype).copy_(start.detach())
    return torch.full_like(param, complex(start, start) if dtype.is_complex else start, dtype=dtype)


def prepare_state(owner: Owner, program: Program, param: Tensor, group: Group) -> None:
    """Give the parameter each buffer that the program uses, in a form that any backend can take."""
    layout.state_dtype(param)  # raises for one that cannot be stepped
    state = owner.state[param]
    layout.drop_stale_remainder(param, state)
    for name in program.buffers:
        old = state.get(name)
        state[name] = (
            new_buffer(owner.initial_state, name, param, group) if old is None else layout.conform(name, old, param)
        )


def refuse_capture(param: Tensor) -> None:
    if param.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("a step inside a CUDA graph needs capturable=True: the graph would freeze its numbers")


def _batch_type(owner: Owner, param: Tensor, group: Group) -> type[Batch]:
    grad = param.grad
    assert grad is not None
    if grad.shape != param.shape:
        layout.dense_gradient(param)  # raises, before anything is written
    if grad.is_sparse and grad.sparse_dim() and owner.rests_without_gradient(group):
        return RowBatch
    shard = layout.local(param.detach()) if layout.is_sharded(param) else param
    launcher = LAUNCHERS.get(shard.device.type)
    if (
        launcher is None
        or not wants_kernel(group)
        or grad.dtype != param.dtype
        or not layout.is_flat(shard)
        or not launcher.supports(shard.dtype.to_real(), shard.device)
    ):
        return Batch
    direct = shard is param and layout.is_twin(grad, param)
    return KernelBatch if direct else StagedBatch


def _plan(owner: Owner, params: Sequence[Tensor], group: Group) -> list[Batch]:
    rule, state = owner.rule, owner.state
    programs: dict[Any, Program] = {}
    members: dict[Any, list[Tensor]] = defaultdict(list)
    distinct_grads = len({id(tensor) for param in params for tensor in (param, param.grad)}) == 2 * len(params)
    for param in params:
        counters = read_counters(owner.counters, state[param])
        variant = (counters, layout.is_sixteen_bit(param))
        if variant not in programs:
            programs[variant] = program_for(rule, group, *variant)
        prepare_state(owner, programs[variant], param, group)
        kind = _batch_type(owner, param, group)
        if kind is KernelBatch and not distinct_grads:
            kind = StagedBatch
        shared = are_shared(rule.counters, state[param])
        alone = id(param) if shared or kind is RowBatch else 0
        members[kind, variant, shared, param.device, param.dtype, alone].append(param)

    batches = []
    for (kind, variant, shared, device, *_), batch in members.items():
        states = [state[param] for param in batch]
        _separate_buffers(states, programs[variant].buffers)
        counted = SharedCounters(rule.counters, states[0]) if shared else Counters(rule.counters, variant[0], states)
        launcher = [LAUNCHERS[device.type]] if issubclass(kind, KernelBatch) else []
        batches.append(kind(programs[variant], batch, counted, state, *launcher))
    for param in params:
        if not state[param]:  # plain SGD has no state, and like torch's it leaves no entries
            del state[param]
    return batches


def _separate_buffers(states: list[dict[str, Any]], names: tuple[str, ...]) -> None:
    """Where one tensor was put in as several buffers, give each its own copy."""
    seen = set()
    for state in states:
        for name in names:
            if id(state[name]) in seen:
                state[name] = state[name].clone()
            seen.add(id(state[name]))


class Planner:
    """Steps the parameters of one group."""

    def __init__(self) -> None:
        self._params: list[Tensor] = []
        self._path: tuple[Any, ...] = ()
        self._batches: list[Batch] = []

    @property
    def batches(self) -> list[Batch]:
        """The plan, if it held through the last step."""
        return self._batches if self._params else []

    def step(self, owner: Owner, params: list[Tensor], group: Group) -> None:
        """Update `params`, which all have gradients."""
        if not params:
            return
        if works_on_tensors(group):
            for param in params:
                _step_recordably(owner, param, group)
            return
        refuse_capture(params[0])

        path = (wants_kernel(group), owner.rests_without_gradient(group))
        if path == self._path and len(params) == len(self._params) and all(map(operator.is_, params, self._params)):
            left = _run(self._batches, group, owner.state)
            if left:
                self._params = []
                _step_afresh(owner, left, group)
        else:
            self._params = []
            self._batches = _step_afresh(owner, params, group)
            if self._batches:
                self._params, self._path = params, path


def _run(batches: list[Batch], group: Group, state: State) -> list[Tensor]:
    """Step each batch whose plan still holds, and give the parameters of the others."""
    left = []
    for batch in batches:
        if not batch.step(group, state):
            left += batch.params
    return left


def _step_afresh(owner: Owner, params: list[Tensor], group: Group) -> list[Batch]:
    """Plan and step. Gives the batches if they can be used again."""
    if layout.share_memory(params):
        for param in params:  # one after the other, as torch.optim does
            _step_afresh(owner, [param], group)
        return []
    with torch.no_grad():
        batches = _plan(owner, params, group)
    if left := _run(batches, group, owner.state):  # a kernel turned out to be unavailable
        with torch.no_grad():
            batches = _plan(owner, left, group | {"foreach": True})
        if _run(batches, group, owner.state):
            raise RuntimeError("cannot step: the parameters or their state changed during the step")
        return []
    return batches


def _step_recordably(owner: Owner, param: Tensor, group: Group) -> None:
    state = owner.state[param]
    device = param.device if group.get("capturable") else torch.device("cpu")
    for name, start in owner.counters.items():
        value = state.get(name, start)
        if not isinstance(value, Tensor) or value.device != device:
            state[name] = torch.full((), float(value), dtype=counter_dtype(), device=device)
    counters = [state[name] for name in owner.counters]
    program = program_for(owner.rule, group, counters, layout.is_sixteen_bit(param))
    with torch.set_grad_enabled(bool(group.get("differentiable"))):
        prepare_state(owner, program, param, group)
    step_on_tensors(program, owner.rule.counters, param, group, owner.state)
