"""Parameters that take their step together.

A batch is planned once and reused. It holds no gradient or buffer: each step it looks them up, and `step`
returns False, having changed nothing, unless they are still what the plan assumed.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from steepest.optim.engine import foreach, layout
from steepest.optim.engine.counters import Counters, SharedCounters
from steepest.optim.engine.cuda import KernelUnavailable
from steepest.optim.engine.program import Group, Program, keep_tensor
from steepest.optim.engine.torch_versions import mark_written

State = dict[Tensor, dict[str, Any]]
Counts = Counters | SharedCounters

_address = Tensor.data_ptr


class Batch:
    """Steps by tensor operations."""

    def __init__(self, program: Program, params: list[Tensor], counters: Counts, state: State) -> None:
        self.program, self.params, self.counters = program, params, counters
        self._guard = layout.guard(self.operands(state))

    def operands(self, state: State) -> list[Tensor]:
        return self._operands(self._written([state.get(param, {}) for param in self.params]))

    def _written(self, states: list[dict[str, Any]]) -> list[Tensor]:
        return self.params + [state[name] for name in self.program.buffers for state in states]

    def _operands(self, written: list[Tensor]) -> list[Tensor]:
        return written

    def step(self, group: Group, state: State) -> bool:
        states: list[Any] = list(map(state.get, self.params))
        try:
            counters = self.counters.read(states)
            written = self._written(states)
            operands = self._operands(written)
            if counters is None or not self._guard.check(*operands):
                return False
        except (KeyError, TypeError, RuntimeError):  # state was removed, or replaced by something else
            return False
        evaluated = self.program.evaluate(group, counters, float)
        if evaluated is None or not self._update(written, operands, evaluated[0]):
            return False
        self.counters.write(evaluated[1])
        return True

    def _update(self, written: list[Tensor], operands: list[Tensor], coefficients: Sequence[float]) -> bool:
        count = len(self.params)
        rows = [[*written[index::count], layout.dense_gradient(param)] for index, param in enumerate(self.params)]
        with torch.no_grad():
            foreach.run(self.program, rows, coefficients)
        mark_written([tensor for tensor in written if layout.is_sharded(tensor)])
        return True


class RowBatch(Batch):
    """Steps only the rows that a sparse gradient names, for rules that leave the others as they are."""

    def _update(self, written: list[Tensor], operands: list[Tensor], coefficients: Sequence[float]) -> bool:
        grad = self.params[0].grad
        if grad is None or not grad.is_sparse or grad.shape != self.params[0].shape:
            return False
        with torch.no_grad():
            grad = grad.coalesce()
            index = tuple(grad.indices())
            rows = [tensor[index] for tensor in written]
            foreach.run(self.program, [[*rows, grad.values()]], coefficients)
            for tensor, row in zip(written, rows, strict=True):
                tensor[index] = row
        return True


class KernelBatch(Batch):
    """Steps by one kernel call, on the addresses of flat tensors that all order their elements alike."""

    def __init__(self, program: Program, params: list[Tensor], counters: Counts, state: State, launcher: Any) -> None:
        super().__init__(program, params, counters, state)
        operands = self.operands(state)
        for index, tensor in enumerate(operands):
            layout.check_allocated(tensor)
            if tensor.shape != operands[index % len(params)].shape:
                raise RuntimeError("cannot step: a shard of a gradient or of the state is not of its parameter's shape")
        self._addresses = list(map(_address, operands))
        first = operands[0]
        lengths = [tensor.numel() * (1 + first.is_complex()) for tensor in operands[: len(params)]]
        self._launch = launcher(program, first.dtype.to_real(), first.device, lengths)

    def _operands(self, written: list[Tensor]) -> list[Any]:
        return written + [param.grad for param in self.params]

    def _update(self, written: list[Tensor], operands: list[Tensor], coefficients: Sequence[float]) -> bool:
        addresses = list(map(_address, operands))
        if addresses != self._addresses:  # gradients may move; if anything else did, overlaps must be looked for again
            fixed = len(written)
            if addresses[:fixed] != self._addresses[:fixed]:
                return False
            for grad in operands[fixed:]:
                layout.check_allocated(grad)
            self._addresses = addresses
        try:
            self.launch(coefficients)
        except KernelUnavailable:
            return False
        mark_written(written)
        return True

    def launch(self, coefficients: Sequence[float]) -> None:
        """Run the kernel on the addresses that were last checked."""
        self._launch(self._addresses, coefficients)


class StagedBatch(KernelBatch):
    """A kernel batch for shards, and for gradients that must first be copied into their parameter's order."""

    def _operands(self, written: list[Tensor]) -> list[Any]:
        with torch.no_grad():
            operands = [layout.local(tensor) for tensor in written]
            for param, shard in zip(self.params, operands[: len(self.params)], strict=True):
                grad = layout.local(layout.dense_gradient(param))
                fits = grad.shape != shard.shape or layout.is_twin(grad, shard)  # the guard catches a wrong shape
                # A view, because the guard refuses a tensor that it meets twice.
                operands.append(grad.detach() if fits else torch.empty_like(shard).copy_(grad))
        return operands


def step_on_tensors(program: Program, names: tuple[str, ...], param: Tensor, group: Group, state: State) -> None:
    """Step one parameter without reading any tensor's value, so that autograd or a CUDA graph can record it."""
    own = state[param]
    with torch.set_grad_enabled(bool(group.get("differentiable"))):
        evaluated = program.evaluate(group, [own[name] for name in names], keep_tensor)
        assert evaluated is not None  # the program was chosen for these values
        foreach.run(
            program, [[param, *(own[name] for name in program.buffers), layout.dense_gradient(param)]], evaluated[0]
        )
        for name, value in zip(names, evaluated[1], strict=True):
            own[name].copy_(value)
