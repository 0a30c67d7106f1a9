"""Parameters that take their step together, by one kernel call for each pass over their elements."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from steepest.optim.engine import foreach, layout
from steepest.optim.engine.counters import Counters, SharedCounters, State, are_shared
from steepest.optim.engine.cpu import CpuLauncher
from steepest.optim.engine.cuda import KernelUnavailable, TritonLauncher
from steepest.optim.engine.program import Group, Program, Rule, program_for
from steepest.optim.engine.torch_versions import mark_written

LAUNCHERS: dict[str, Any] = {"cpu": CpuLauncher, "cuda": TritonLauncher}

_address = Tensor.data_ptr


def no_decay(p: Any, g: Any, h: Any) -> tuple[Any, Any]:
    """Leave the weight and the gradient as they are, for an update that applies weight decay itself."""
    return p, g


def prepare_buffer(optimizer: Any, name: str, state: State, like: Tensor, group: Group) -> Tensor:
    """Give `state[name]` in the form of the parameter `like`. If it is missing, it starts at its initial value."""
    if state.get(name) is None:
        dtype = layout.state_dtype(like)
        start = 0 if name == layout.COMPENSATION else optimizer.initial_state(name, like, group)
        if isinstance(start, Tensor):
            state[name] = torch.empty_like(like, dtype=dtype).copy_(start.detach())
        else:
            state[name] = torch.full_like(like, complex(start, start) if dtype.is_complex else start, dtype=dtype)
    else:
        state[name] = layout.conform(name, state[name], like)
    return state[name]


@dataclass
class _CompiledPass:
    program: Program
    launch: Any  # With None, the pass runs as tensor operations.
    addresses: list[int]  # These are of every operand but the gradients.


class Batch:
    """Parameters of one device, dtype and step count. A step is `begin`, a `run` for each pass, and `finish`.

    A batch serves step after step, for as long as `is_current` finds its tensors unchanged. In between it holds no
    gradient and no buffer, so those can be freed or moved to another device.

    Args:
        params: The parameters.
        values: The tensors that passes update: `params` itself, or copies of them.
        state: The optimizer's state.
        counters: The name and first value of each counter.
        flat: Whether each value, or this process's shard of it, fills one stretch of memory, as a kernel needs.
    """

    has_several_passes: ClassVar[bool] = False

    def __init__(
        self,
        params: list[Tensor],
        values: list[Tensor],
        state: dict[Tensor, State],
        counters: Mapping[str, float],
        flat: bool,
    ) -> None:
        self.params, self.values, self._flat = params, values, flat
        self._sharded = any(map(layout.is_sharded, values))
        # Plain SGD has no state, and like torch's it leaves no entries.
        states = [state[param] if counters else state.get(param, {}) for param in params]
        for value, param_state in zip(values, states, strict=True):
            layout.drop_stale_remainder(value, param_state)
        self.counters = (SharedCounters if are_shared(counters, states[0]) else Counters)(counters, states)
        self._passes: dict[tuple[Any, ...], _CompiledPass] = {}
        self._buffer_names: list[str] = []
        self._guard: Any = None  # It is None while the batch uses state that is not yet watched.
        self._grads_are_direct = False  # If they are, kernels read `param.grad` itself, and the guard watches it.
        self._grad_addresses: list[int] = []

    def is_current(self, state: dict[Tensor, State]) -> bool:
        """Tell whether the tensors are still as the last step left them. It must be asked before each later `begin`."""
        if self._guard is None:
            return False
        states: list[Any] = list(map(state.get, self.params))
        self._grads: list[Any] = [param.grad for param in self.params] if self._grads_are_direct else []
        try:
            self._written = self.values + [states[index][name] for index, name in self._watched]
            tensors = _shards(self._written) if self._sharded else self._written
            return (
                self.counters.are_intact(states)
                and self._guard.check(*tensors, *self._grads)
                and (not self._flat or list(map(_address, tensors)) == self._addresses)
            )
        except (KeyError, TypeError, RuntimeError):  # Some state was removed, or replaced by something else.
            return False

    def begin(self, optimizer: Any) -> None:
        """Take this step's gradients and counts."""
        self._optimizer, self.counts = optimizer, self.counters.read()
        if not self._grads_are_direct:
            self._prepare_gradients()
        if self._flat and list(map(_address, self._grads)) != self._grad_addresses:
            self._grad_addresses = list(map(_checked_address, self._grads))

    def run(self, update: Callable[..., Any], group: Group, decay: Callable[..., Any] = no_decay) -> Any:
        """Apply `update(p, g, s, h)` to every element. If the update takes sums, give each one for each tensor."""
        wants_kernel = not group.get("foreach") and group.get("fused") is not False
        compiled = self._passes.get((update, decay, wants_kernel))
        evaluated: Any = compiled and compiled.program.evaluate(group, self.counts, float)
        if compiled is None or evaluated is None:  # The pass is new, or now branches another way.
            rule = Rule(update, decay, self.counters.names, self.has_several_passes)
            compiled = self._passes[update, decay, wants_kernel] = self._compile(rule, group, wants_kernel)
            evaluated = compiled.program.evaluate(group, self.counts, float)
        self._last_pass = compiled
        coefficients, self._new_counts = evaluated
        if compiled.launch and self._grads_match_dtype:
            try:
                return compiled.launch(compiled.addresses + self._grad_addresses, coefficients)
            except KernelUnavailable:
                compiled.launch = None
        with torch.no_grad():
            columns = [self.values, *map(self._operand, compiled.program.buffers), self._grads]
            return foreach.run(compiled.program, list(zip(*columns, strict=True)), coefficients)

    def finish(self) -> None:
        """End the step: advance the counts, and let go of the gradients and the state."""
        self.counters.write(self._new_counts)
        if self._guard is None:
            self._watch()
        mark_written(self._written)
        self._optimizer, self._grads, self._written = None, [], []

    def last_kernel(self) -> tuple[Program, Callable[..., Any]] | None:
        """Give the last pass and a function that launches it again, if it was a kernel on the gradients themselves."""
        compiled = self._last_pass
        if not (compiled.launch and self._grads_are_direct and self._grads_match_dtype):
            return None
        return compiled.program, functools.partial(compiled.launch, compiled.addresses + self._grad_addresses)

    @torch.no_grad()
    def _prepare_gradients(self) -> None:
        """Make the gradients dense, and copy those whose order in memory is not their parameter's."""
        self._grads = list(map(layout.dense_gradient, self.params))
        if not self._flat:
            return
        self._grads = list(map(_in_order_of, self.values, self._grads))
        self._grads_match_dtype = all(grad.dtype == self.values[0].dtype for grad in self._grads)
        # The guard would refuse a tensor that it meets twice.
        are_distinct = len(set(map(id, self.params + self._grads))) == 2 * len(self.params)
        if are_distinct and all(grad is param.grad for grad, param in zip(self._grads, self.params, strict=True)):
            self._grads_are_direct, self._guard = True, None

    @torch.no_grad()
    def _compile(self, rule: Rule, group: Group, wants_kernel: bool) -> _CompiledPass:
        first = self.values[0]
        program = program_for(rule, group, self.counts, layout.is_sixteen_bit(first))
        columns = [self.values, *(self._prepare_operand(name, group) for name in program.buffers)]
        if not self._flat:
            return _CompiledPass(program, None, [])
        shards = list(map(_shards, columns))
        for column in shards if self._sharded else ():
            for tensor, value in zip(column, shards[0], strict=True):
                _check_shard(tensor, value)
        numbers = program.per_tensor  # These are expanded views, which have less memory than elements.
        addresses = [
            tensor.data_ptr() if index in numbers else _checked_address(tensor)
            for index, column in enumerate(shards)
            for tensor in column
        ]
        launcher, dtype = LAUNCHERS.get(first.device.type), first.dtype.to_real()
        if not (launcher and wants_kernel and launcher.supports(dtype, first.device)):
            return _CompiledPass(program, None, addresses)
        lengths = [shard.numel() * (2 if first.is_complex() else 1) for shard in shards[0]]
        return _CompiledPass(program, launcher(program, dtype, first.device, lengths), addresses)

    def _prepare_operand(self, name: str, group: Group) -> list[Tensor]:
        if name not in self._buffer_names:
            self._guard = None
            seen = {id(buffer) for other in self._buffer_names for buffer in self._operand(other)}
            for param, value in zip(self.params, self.values, strict=True):
                state = self._optimizer.state[param]
                if id(prepare_buffer(self._optimizer, name, state, value, group)) in seen:
                    state[name] = state[name].clone()  # One tensor was put in as several buffers.
                seen.add(id(state[name]))
            self._buffer_names.append(name)
        return self._operand(name)

    def _operand(self, name: str) -> list[Tensor]:
        return [self._optimizer.state[param][name] for param in self.params]

    def _state_names(self) -> set[str]:
        return set(self._buffer_names)

    def _watch(self) -> None:
        """Note the form and place of the tensors in use, for `is_current`."""
        names, states = self._state_names(), [self._optimizer.state.get(param, {}) for param in self.params]
        self._watched = [(index, name) for index, state in enumerate(states) for name in state if name in names]
        self._written = self.values + [states[index][name] for index, name in self._watched]
        tensors = _shards(self._written)
        self._guard = layout.guard(tensors + self._grads if self._grads_are_direct else tensors)
        self._addresses = list(map(_address, tensors)) if self._flat else []


def _shards(tensors: list[Tensor]) -> list[Tensor]:
    with torch.no_grad():
        return list(map(layout.local, tensors))


def _check_shard(tensor: Tensor, value: Tensor) -> None:
    if tensor.shape != value.shape:
        raise RuntimeError("cannot step: a shard of a gradient or of the state is not of its parameter's shape")


def _checked_address(tensor: Tensor) -> int:
    """Refuse a tensor whose storage was freed under it, as sharding and offloading libraries do."""
    size = tensor.nbytes
    if size and tensor.untyped_storage().nbytes() < size + tensor.storage_offset() * tensor.itemsize:
        raise RuntimeError(f"cannot step: the storage of a tensor of shape {tuple(tensor.shape)} has been freed")
    return tensor.data_ptr()


def _in_order_of(value: Tensor, grad: Tensor) -> Tensor:
    """Give the part of the gradient that belongs to `value`, in its order in memory. That may be `grad` itself."""
    value, grad = layout.local(value), layout.local(grad) if layout.is_sharded(value) else layout.whole(grad)
    _check_shard(grad, value)
    if layout.is_twin(grad, value):
        return grad
    ordered = torch.empty_like(value, dtype=grad.dtype)
    ordered.copy_(grad)
    return ordered
