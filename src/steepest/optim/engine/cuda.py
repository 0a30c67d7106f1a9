"""The fused CUDA step: one Triton launch updates every tensor."""

import functools
import importlib.util
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from steepest.optim.engine import source
from steepest.optim.engine.program import Program

# One thread block takes so many elements.
BLOCK = 2048
# Without fused multiply-adds, the arithmetic rounds as it does on a CPU.
OPTIONS = {"enable_fp_fusion": False}

_TEMPLATES = {
    "truediv": "tl.div_rn({0}, {1})",
    "abs": "tl.abs({0})",
    "sqrt": "tl.sqrt_rn({0})",
    "exp": "tl.exp({0})",
    "log": "tl.log({0})",
    # A negative base has a power only for a whole exponent, and then the sign goes by its parity.
    "pow": "tl.where({1} == 0, 1.0, tl.exp({1} * tl.log(tl.abs({0}))) * tl.where({0} >= 0, 1.0, "
    "tl.where({1} % 2 == 0, 1.0, tl.where({1} % 1 == 0, -1.0, float('nan')))))",
    "where": "tl.where({0}, {1}, {2})",
    "sign": "tl.where({0} > 0, 1.0, tl.where({0} < 0, -1.0, 0.0))",
    "maximum": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
}

# `owners` gives each block's tensor. `table` gives each tensor's first block, then its length, then its address,
# operand by operand. Only a tensor's last block needs a mask, and only aligned, unmasked loads become vector loads.
# Each block writes its part of a sum to `parts`: atomic additions would round differently from run to run.
_KERNEL = """
def kernel(owners, table, count, {parts}{coefficients}ALIGNED: tl.constexpr):
    block = tl.program_id(0)
    entry = table + tl.load(owners + block)
    start = (block - tl.load(entry)) * {block}
    left = tl.load(entry + count) - start
    i = tl.arange(0, {block})
    {prologue}
    if ALIGNED:
        {hints}
    if left >= {block}:
        {full}
    else:
        {partial}
"""


def kernel_source(program: Program, dtype: torch.dtype) -> str:
    """Write the source of the kernel that runs a program on parameters of this dtype."""
    stored = str(dtype).replace("torch", "tl")
    operands = range(program.operands)
    types = [stored if k in (0, operands[-1]) else "tl.float32" for k in operands]

    def body(mask: str) -> str:
        places = ["i * 0" if k in program.per_tensor else f"i{mask}" for k in operands]
        loads = [f"x{k} = tl.load(a{k} + {places[k]}).to(tl.float32)" for k in operands]
        arithmetic = source.statements(program, _TEMPLATES | {"round": f"{{0}}.to({stored}).to(tl.float32)"})
        stores = [f"tl.store(a{k} + i, {value}.to({types[k]}){mask})" for k, value in program.results.items()]
        for k, value in enumerate(program.sums.values()):
            total = f"tl.sum(tl.where(i < left, {value}, 0.0), 0)"
            stores.append(f"tl.store(parts + {k} * tl.num_programs(0) + block, {total})")
        return source.indent(loads + arithmetic + stores, 2)

    broadcasts = [f"c{k} = tl.full([{BLOCK}], n{k}, tl.float32)" for k in range(program.coefficients)]
    arrays = [k for k in operands if k not in program.per_tensor]
    pointers = [
        f"a{k} = tl.load(entry + count * {k + 2}).to(tl.pointer_type({types[k]})){' + start' if k in arrays else ''}"
        for k in operands
    ]
    return _KERNEL.format(
        block=BLOCK,
        parts="parts, " if program.sums else "",
        coefficients="".join(f"n{k}, " for k in range(program.coefficients)),
        prologue=source.indent(broadcasts + pointers, 1),
        hints=source.indent([f"a{k} = tl.multiple_of(a{k}, 16)" for k in arrays], 2),
        full=body(""),
        partial=body(", mask=i < left"),
    )


@functools.cache
def build_kernel(text: str) -> Any:
    """Turn a kernel's source into a Triton function."""
    import triton

    return triton.jit(source.define_kernel(text, {"tl": triton.language}), do_not_specialize=["count"])


@functools.cache
def _kernel(program: Program, dtype: torch.dtype) -> Any:
    return build_kernel(kernel_source(program, dtype))


def _current_stream(device: torch.device) -> int:
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0


class KernelUnavailable(Exception):
    """Triton could not build or launch a kernel. Nothing has been written."""


class TritonLauncher:
    """Runs a program over flat tensors of the given lengths on one device."""

    usable = importlib.util.find_spec("triton") is not None

    def __init__(self, program: Program, dtype: torch.dtype, device: torch.device, lengths: list[int]) -> None:
        self._program, self._dtype, self._device = program, dtype, device
        blocks = -(-np.array(lengths) // BLOCK)
        self._owner_of_block = np.repeat(np.arange(len(lengths), dtype=np.int32), blocks)
        self._count = len(lengths)
        self._extents = [*(np.cumsum(blocks) - blocks).tolist(), *lengths]
        self._segments = np.cumsum([0, *blocks.tolist() * len(program.sums)])
        self._addresses: list[int] = []
        self._stream: int | None = None

    @classmethod
    def supports(cls, dtype: torch.dtype, device: torch.device) -> bool:
        """Tell whether kernels can be made here for parameters of this dtype."""
        return cls.usable and dtype != torch.float64  # Triton takes numbers as 32-bit arguments.

    def _upload(self, values: np.ndarray) -> torch.Tensor:
        tensor = torch.from_numpy(values)
        # From pinned memory the copy waits for nothing.
        return tensor.pin_memory().to(self._device, non_blocking=True) if self._device.type == "cuda" else tensor

    def __call__(self, addresses: list[int], coefficients: Sequence[float]) -> torch.Tensor | None:
        """Run the kernel, and give each of the program's sums for each tensor, if it has any."""
        if not len(self._owner_of_block):
            return None
        # A table serves only the stream that uploaded it. Another could read it before the copy ends, or after the
        # allocator has given its memory away.
        stream = _current_stream(self._device)
        if stream != self._stream:
            self._owners = self._upload(self._owner_of_block)
            self._stream, self._addresses = stream, []
            if self._program.sums:
                self._offsets = self._upload(self._segments)
        if addresses != self._addresses:
            self._table = self._upload(np.array(self._extents + addresses, dtype=np.int64))
            numbers = self._program.per_tensor
            self._aligned = not any(at % 16 for i, at in enumerate(addresses) if i // self._count not in numbers)
            self._addresses = addresses
        size = int(self._segments[-1])
        parts = [torch.empty(size, dtype=torch.float32, device=self._device)] if size else []
        try:
            launch = _kernel(self._program, self._dtype)[(len(self._owners),)]
            with torch.cuda.device(self._device.index if self._device.type == "cuda" else -1):
                launch(
                    self._owners,
                    self._table,
                    self._count,
                    *parts,
                    *map(float, coefficients),
                    ALIGNED=self._aligned,
                    **OPTIONS,
                )
        except Exception as error:  # Triton has no one type for an old GPU, a missing compiler or a locked cache.
            TritonLauncher.usable = False
            warnings.warn(f"Triton cannot run here, so steps use tensor operations: {error}", stacklevel=2)
            raise KernelUnavailable from error
        if not parts:
            return None
        # Checking the offsets would wait for the device.
        return torch.segment_reduce(parts[0], "sum", offsets=self._offsets, unsafe=True).view(-1, self._count)
