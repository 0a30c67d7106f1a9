"""A sum of products over tables of row numbers, for arrays with one column for each of sixteen images."""

from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from steepest.tasks.builtin.pooling_kernels import intrinsic

IMAGES = 16
TILE = 4, 3  # These twelve sums stay in registers.


@intrinsic(prefer_literal=True)
def contract(typing: Any, target: Any, a: Any, b: Any, rows: Any, columns: Any, terms: Any, adds: Any) -> Any:
    """Set or add to `target[rows[0][i] + columns[0][j]]` the sum over k of this product, for each i and j:

        a[rows[1][i] + terms[0][k]] * b[columns[1][j] + terms[1][k]]

    A flat `a` or `b` holds weights, which all images share. This is written in LLVM's vector type, as the
    vectoriser will not keep such sums in registers by itself.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector, index = ir.VectorType(ir.FloatType(), IMAGES), ir.IntType(64)
        arrays = list(zip(signature.args, arguments, strict=True))
        target, a, b = (
            builder.bitcast(context.make_array(kind)(context, builder, value).data, item.as_pointer())
            for kind, value in arrays[:3]
            for item in [vector if kind.ndim == 2 else ir.FloatType()]
        )
        rows, columns, terms = (
            [context.make_array(kind[0])(context, builder, table) for table in cgutils.unpack_tuple(builder, pair)]
            for kind, pair in arrays[3:6]
        )

        def entry(table: Any, at: Any) -> Any:
            return builder.load(builder.gep(table.data, [at]))

        def read(pointer: Any) -> Any:
            value = builder.load(pointer, align=4)
            if value.type == vector:
                return value
            first = builder.insert_element(vector(None), value, index(0))
            return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), IMAGES)(None))

        def tiles(tables: list[Any], size: int) -> Iterator[list[Any]]:
            """Write a loop over whole tiles and one over what is left, and yield the indices in the body of each."""
            count = tables[0].nitems
            whole = builder.sub(count, builder.urem(count, index(size)))
            for start, stop, step in (index(0), whole, size), (whole, count, 1):
                with cgutils.for_range_slice(builder, start, stop, index(step)) as (first, _):
                    yield [builder.add(first, index(offset)) for offset in range(step)]

        def multiply(lefts: list[Any], rights: list[Any]) -> list[list[Any]]:
            sums = [[cgutils.alloca_once_value(builder, vector(None)) for _ in rights] for _ in lefts]
            builder.assume(builder.icmp_signed(">", terms[0].nitems, index(0)))
            with cgutils.for_range(builder, terms[0].nitems) as loop:
                factors = [read(builder.gep(right, [entry(terms[1], loop.index)])) for right in rights]
                for left, totals in zip(lefts, sums, strict=True):
                    value = read(builder.gep(left, [entry(terms[0], loop.index)]))
                    for factor, total in zip(factors, totals, strict=True):
                        product = builder.fmul(value, factor, flags=["contract"])
                        builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
            return sums

        for down in tiles(rows, TILE[0]):
            lefts = [builder.gep(a, [entry(rows[1], i)]) for i in down]
            lines = [builder.gep(target, [entry(rows[0], i)]) for i in down]
            for across in tiles(columns, TILE[1]):
                sums = multiply(lefts, [builder.gep(b, [entry(columns[1], j)]) for j in across])
                shifts = [entry(columns[0], j) for j in across]
                for line, totals in zip(lines, sums, strict=True):
                    for shift, total in zip(shifts, totals, strict=True):
                        place, value = builder.gep(line, [shift]), builder.load(total)
                        builder.store(builder.fadd(value, read(place)) if adds.literal_value else value, place, align=4)
        return context.get_dummy_value()

    return types.none(target, a, b, rows, columns, terms, adds), generate
