"""The fused CPU step: one call updates every tensor, on torch's own threads."""

import functools
from array import array
from collections.abc import Sequence

import numpy as np
import torch

from steepest.optim.engine import machine_code, source, threads
from steepest.optim.engine.program import Program

_TEMPLATES = {
    "abs": "fabs({0})",
    "sqrt": "sqrt({0})",
    "exp": "exp({0})",
    "log": "log({0})",
    "pow": "power({0}, {1})",
    "where": "select({0}, {1}, {2})",
    "sign": "select({0} > zero, one, select({0} < zero, -one, zero))",
    "maximum": "select(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "minimum": "select(({0} < {1}) | ({0} != {0}), {0}, {1})",
}

# The job is an array of int64: four numbers that tell a thread its place in the team (see threads.py), the address of
# the coefficients, the total length, the number of tensors, each one's length, and their addresses, operand by
# operand. Laid end to end, the tensors are cut into equal shares. A thread gets the same share at every step, so
# what fits in its core's cache stays there. Its part of each tensor's sums goes after the coefficients.
_KERNEL = """
def kernel(job):
    mode = flush_subnormals()
    member = call(job[0]) if job[0] else job[2]
    team = call(job[1]) if job[1] else job[3]
    coefficients, total, count = pointer(job[4], float64), job[5], job[6]
    zero, one = {real}(0), {real}(1)
    {coefficients}
    share = (total // team | 63) + 1
    offset = member * share
    for tensor in range(count):
        length = job[7 + tensor]
        start = select(offset > 0, offset, int64(0))
        end = select(offset + share < length, offset + share, length)
        offset -= length
        {pointers}
        for i in range(end - start):
            {body}
        {epilogue}
    restore_mode(mode)
"""


def kernel_source(program: Program, dtype: torch.dtype) -> str:
    """Write the source of the kernel that runs a program on parameters of this dtype."""
    name = str(dtype).removeprefix("torch.")
    real = "float64" if dtype == torch.float64 else "float32"
    # Numba has no 16-bit floats: they are read as integers and converted.
    widen, narrow = (f"from_{name}({{}})", f"to_{name}({{}})") if dtype.itemsize == 2 else ("{}", "{}")
    pointers, loads = [], []
    for index in range(program.operands):
        if index in program.per_tensor:
            pointers.append(f"x{index} = pointer(job[7 + count * {index + 1} + tensor], {real})[0]")
            continue
        packed = dtype.itemsize == 2 and index in (0, program.operands - 1)
        element, size = ("uint16", 2) if packed else (real, max(dtype.itemsize, 4))
        pointers.append(f"a{index} = pointer(job[7 + count * {index + 1} + tensor] + start * {size}, {element})")
        loads.append(f"x{index} = " + (widen if packed else "{}").format(f"a{index}[i]"))
    arithmetic = source.statements(program, _TEMPLATES | {"round": widen.format(narrow.format("{0}"))})
    stores = [f"a{k}[i] = {value if k else narrow.format(value)}" for k, value in program.results.items()]
    epilogue = []
    for k, value in enumerate(program.sums.values()):
        pointers.append(f"sum{k} = float64(0)")
        stores.append(f"sum{k} = accumulate(sum{k}, {value})")
        epilogue.append(
            f"coefficients[{program.coefficients} + (member * {len(program.sums)} + {k}) * count + tensor] = sum{k}"
        )
    return _KERNEL.format(
        epilogue=source.indent(epilogue, 2),
        real=real,
        coefficients=source.indent([f"c{k} = {real}(coefficients[{k}])" for k in range(program.coefficients)], 1),
        pointers=source.indent(pointers, 2),
        body=source.indent(loads + arithmetic + stores, 3),
    )


@functools.cache
def _kernel(program: Program, dtype: torch.dtype) -> machine_code.NativeFunction:
    return machine_code.load(kernel_source(program, dtype))


class CpuLauncher:
    """Runs a program over flat CPU tensors of the given lengths."""

    def __init__(self, program: Program, dtype: torch.dtype, device: torch.device, lengths: list[int]) -> None:
        self._kernel = _kernel(program, dtype)
        self._sums = len(program.sums)
        self._extents = [sum(lengths), len(lengths), *lengths]

    @staticmethod
    def supports(dtype: torch.dtype, device: torch.device) -> bool:
        """Tell whether kernels can be made here for parameters of this dtype."""
        return machine_code.is_available() and (dtype != torch.float16 or machine_code.converts_float16())

    def __call__(self, addresses: list[int], coefficients: Sequence[float]) -> torch.Tensor | None:
        """Run the kernel, and give each of the program's sums for each tensor, if it has any."""
        numbers = array("d", coefficients)
        if self._sums:
            numbers.frombytes(bytes(8 * torch.get_num_threads() * self._sums * self._extents[1]))
        threads.run(self._kernel, [numbers.buffer_info()[0], *self._extents, *addresses], self._extents[0])
        if not self._sums:
            return None
        parts = np.frombuffer(numbers, offset=8 * len(coefficients)).reshape(-1, self._sums, self._extents[1])
        return torch.from_numpy(parts.sum(0))
