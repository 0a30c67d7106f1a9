"""What CPU kernels can call. Each function keeps its argument's precision and becomes a few inline instructions."""

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import alloca_once, get_or_insert_function
from numba.extending import intrinsic

from steepest.optim.engine.source import IS_X86

float32, float64, int64, uint16 = types.float32, types.float64, types.int64, types.uint16

_I16, _I32, _F32 = ir.IntType(16), ir.IntType(32), ir.FloatType()
# This sets x86's control register to mask exceptions, round to nearest, and read and write subnormals as zero.
_FLUSHING_MODE = 0x9FC0


def _inline(signature: Any, emit: Callable[..., Any]) -> tuple[Any, Callable[..., Any]]:
    return signature, lambda context, builder, _, arguments: emit(builder, *arguments)


def _llvm_call(name: str) -> Callable[..., Any]:
    def emit(builder: Any, *arguments: Any) -> Any:
        kind = arguments[0].type
        function = builder.module.declare_intrinsic(name, [kind], ir.FunctionType(kind, [kind] * len(arguments)))
        return builder.call(function, arguments)

    return emit


@intrinsic
def pointer(_: Any, address: Any, element: Any) -> Any:
    result = types.CPointer(element.instance_type)
    return result(address, element), lambda context, builder, _, arguments: builder.inttoptr(
        arguments[0], context.get_value_type(result)
    )


@intrinsic
def call(_: Any, address: Any) -> Any:
    """Call the C function `int f(void)` at an address."""

    def emit(builder: Any, at: Any) -> Any:
        function = builder.inttoptr(at, ir.PointerType(ir.FunctionType(_I32, [])))
        return builder.sext(builder.call(function, []), at.type)

    return _inline(int64(int64), emit)


@intrinsic
def select(_: Any, condition: Any, a: Any, b: Any) -> Any:
    return _inline(a(condition, a, a), ir.IRBuilder.select)


@intrinsic
def accumulate(_: Any, total: Any, x: Any) -> Any:
    """Add in any order, which lets the loop be vectorised."""
    return _inline(total(total, total), lambda builder, a, b: builder.fadd(a, b, flags=["reassoc"]))


@intrinsic
def sqrt(_: Any, x: Any) -> Any:
    return _inline(x(x), _llvm_call("llvm.sqrt"))


@intrinsic
def fabs(_: Any, x: Any) -> Any:
    return _inline(x(x), _llvm_call("llvm.fabs"))


@intrinsic
def log(_: Any, x: Any) -> Any:
    return _inline(x(x), _llvm_call("llvm.log"))


@intrinsic
def power(_: Any, x: Any, y: Any) -> Any:
    return _inline(x(x, x), _llvm_call("llvm.pow"))


@intrinsic
def exp(_: Any, x: Any) -> Any:
    return _inline(x(x), _exp_float32 if x == float32 else _llvm_call("llvm.exp"))


def _exp_float32(builder: Any, x: Any) -> Any:
    """eˣ = 2ᵏ·eʳ with |r| ≤ ½ ln 2, by a Taylor series. The C library's exp would stop the loop from vectorising."""
    multiply_add = _llvm_call("llvm.fmuladd")
    for comparison, limit in (("<", _F32(-104)), (">", _F32(89))):
        x = builder.select(builder.fcmp_ordered(comparison, x, limit), limit, x)
    shift = _F32(1.5 * 2**23)  # Adding it rounds to an integer, which is left in the low bits.
    shifted = multiply_add(builder, x, _F32(1 / math.log(2)), shift)
    k = builder.fsub(shifted, shift)
    ln2_high = 355 / 512  # It has few bits, so that its product with k is exact.
    r = multiply_add(builder, k, _F32(ln2_high - math.log(2)), multiply_add(builder, k, _F32(-ln2_high), x))
    result = _F32(1 / math.factorial(7))
    for order in reversed(range(7)):
        result = multiply_add(builder, result, r, _F32(1 / math.factorial(order)))
    exponent = builder.sub(builder.bitcast(shifted, _I32), builder.bitcast(shift, _I32))
    half = builder.ashr(exponent, _I32(1))
    for part in (half, builder.sub(exponent, half)):  # 2ᵏ itself may be out of range.
        result = builder.fmul(result, builder.bitcast(builder.shl(builder.add(part, _I32(127)), _I32(23)), _F32))
    return result


@intrinsic
def from_float16(_: Any, bits: Any) -> Any:
    return _inline(float32(uint16), lambda builder, x: builder.fpext(builder.bitcast(x, ir.HalfType()), _F32))


@intrinsic
def to_float16(_: Any, value: Any) -> Any:
    return _inline(uint16(float32), lambda builder, x: builder.bitcast(builder.fptrunc(x, ir.HalfType()), _I16))


@intrinsic
def from_bfloat16(_: Any, bits: Any) -> Any:
    return _inline(
        float32(uint16), lambda builder, x: builder.bitcast(builder.shl(builder.zext(x, _I32), _I32(16)), _F32)
    )


@intrinsic
def to_bfloat16(_: Any, value: Any) -> Any:
    def round_to_even(builder: Any, x: Any) -> Any:
        bits = builder.bitcast(x, _I32)
        odd = builder.and_(builder.lshr(bits, _I32(16)), _I32(1))
        rounded = builder.trunc(builder.lshr(builder.add(builder.add(bits, _I32(0x7FFF)), odd), _I32(16)), _I16)
        return builder.select(builder.fcmp_unordered("uno", x, x), _I16(0x7FC0), rounded)

    return _inline(uint16(float32), round_to_even)


def _exchange_mode(builder: Any, mode: Any) -> Any:
    """Set this thread's floating-point mode and give the old one. Only x86 is slow on subnormals."""
    if not IS_X86:
        return mode
    old, new = alloca_once(builder, _I32), alloca_once(builder, _I32)
    builder.store(mode, new)
    byte_pointer = ir.IntType(8).as_pointer()
    for name, slot in (("llvm.x86.sse.stmxcsr", old), ("llvm.x86.sse.ldmxcsr", new)):
        function = get_or_insert_function(builder.module, ir.FunctionType(ir.VoidType(), [byte_pointer]), name)
        builder.call(function, [builder.bitcast(slot, byte_pointer)])
    return builder.load(old)


@intrinsic
def flush_subnormals(_: Any) -> Any:
    """Treat subnormals as zero until `restore_mode`: the moments of dead units decay into them."""
    return _inline(types.int32(), lambda builder: _exchange_mode(builder, _I32(_FLUSHING_MODE)))


@intrinsic
def restore_mode(_: Any, mode: Any) -> Any:
    return _inline(types.int32(types.int32), _exchange_mode)
