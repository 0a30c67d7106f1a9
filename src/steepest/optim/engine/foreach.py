"""Runs a program as tensor operations: the path for any device, layout or tensor subclass."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from steepest.optim.engine import layout
from steepest.optim.engine.lowering import lower
from steepest.optim.engine.program import Program
from steepest.optim.engine.symbols import OPERATIONS

_FOREACH = {
    **{name: name for name in ("add", "sub", "mul", "neg", "abs", "sqrt", "exp", "log", "sign")},
    "truediv": "div",
    "maximum": "clamp_min",
    "minimum": "clamp_max",
}
# So many elements are worked on at once, which bounds the temporaries. A CPU gains nothing from long lists.
_CPU_SLICE, _DEVICE_SLICE = 1 << 16, 1 << 26


def run(program: Program, rows: Sequence[Sequence[Tensor]], coefficients: Sequence[Any]) -> list[Tensor]:
    """Update in place, and give each of the program's sums for each row.

    A row is a parameter, its buffers and its dense gradient. All rows share device and dtype.
    """
    sums = []
    for part in _slices(rows):
        operands = [[layout.as_real(layout.local(tensor)) for tensor in column] for column in zip(*part, strict=True)]
        sums.append(_run_slice(program, operands, coefficients))
    return [torch.cat(parts) for parts in zip(*sums, strict=True)]


def _slices(rows: Sequence[Sequence[Tensor]]) -> Iterator[Sequence[Sequence[Tensor]]]:
    limit = _CPU_SLICE if rows[0][0].is_cpu else _DEVICE_SLICE
    start = size = 0
    for end, row in enumerate(rows, 1):
        size += row[0].numel()
        if size >= limit or end == len(rows):
            yield rows[start:end]
            start, size = end, 0


def _run_slice(program: Program, operands: list[list[Tensor]], coefficients: Sequence[Any]) -> list[Tensor]:
    stored, exact = operands[0][0].dtype, layout.state_dtype(operands[0][0])
    recording = torch.is_grad_enabled()  # Autograd needs the old values, so nothing is done in place.
    values: dict[str, Any] = {
        f"c{index}": c if torch.is_tensor(c) else float(c) for index, c in enumerate(coefficients)
    }
    for index, column in enumerate(operands):
        values[f"x{index}"] = [t.to(exact, copy=True) if recording or t.dtype != exact else t for t in column]

    for step in lower(program, merge=not any(map(torch.is_tensor, coefficients))):
        arguments = [values[name] for name in step.arguments]
        in_place = step.overwrites and not recording
        if step.sign:
            values[step.result] = _accumulate(step.operation, arguments[:-1], step.sign * arguments[-1], in_place)
        elif step.operation == "round":
            values[step.result] = [tensor.to(stored).to(exact) for tensor in arguments[0]]
        elif step.operation == "where":
            values[step.result] = _select(arguments, values["x0"])
        else:
            values[step.result] = _compute(step.operation, arguments, in_place)
        for name in step.spent:
            del values[name]

    sums = [torch.stack([value.sum(dtype=exact) for value in values[name]]) for name in program.sums.values()]
    for index, name in program.results.items():
        for target, value in zip(operands[index], _per_tensor(values[name]), strict=False):
            if value is not target:
                target.copy_(value)
    return sums


def _foreach(name: str, arguments: list[Any], in_place: bool, **options: float) -> Any:
    result = getattr(torch, f"_foreach_{name}_" if in_place else f"_foreach_{name}")(*arguments, **options)
    return arguments[0] if in_place else result


def _accumulate(name: str, lists: list[Any], factor: float, in_place: bool) -> Any:
    return _foreach(name, lists, in_place, **{"alpha" if name == "add" else "value": factor})


def _per_tensor(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else itertools.repeat(value)


def _compute(operation: str, arguments: list[Any], in_place: bool) -> Any:
    lists = [isinstance(argument, list | tuple) for argument in arguments]
    if not any(lists):
        return OPERATIONS[operation](*arguments)
    if operation in _FOREACH and lists[0] and not any(isinstance(argument, Tensor) for argument in arguments):
        return _foreach(_FOREACH[operation], arguments, in_place)
    return list(map(OPERATIONS[operation], *map(_per_tensor, arguments)))


def _select(arguments: list[Any], params: list[Tensor]) -> list[Tensor]:
    # Numbers become tensors first: between two of them, torch.where would choose the default dtype.
    def as_tensor(value: Any, dtype: torch.dtype) -> Any:
        return params[0].new_full((), value, dtype=dtype) if isinstance(value, int | float) else value

    condition, a, b = map(as_tensor, arguments, (torch.bool, params[0].dtype, params[0].dtype))
    chosen = map(torch.where, _per_tensor(condition), _per_tensor(a), _per_tensor(b))
    return [x if x.shape == p.shape else x.expand_as(p).clone() for p, x in zip(params, chosen, strict=False)]
