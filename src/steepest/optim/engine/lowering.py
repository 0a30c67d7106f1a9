"""Rewrites a program for tensor operations, each of which is a pass over memory: fewer of them, and in place."""

import functools
from collections import Counter
from typing import NamedTuple

from steepest.optim.engine.program import Program
from steepest.optim.engine.symbols import Instruction

_COMPOUND = {"mul": "addcmul", "truediv": "addcdiv"}


class Pass(NamedTuple):
    """An instruction. With a `sign`, it is x ± c·y, x ± c·y·z or x ± c·y/z, and c is its last argument."""

    result: str
    operation: str
    arguments: tuple[str, ...]
    sign: int = 0
    overwrites: bool = False  # If so, the first argument's memory may take the result.
    spent: frozenset[str] = frozenset()  # Nothing needs these temporaries afterwards.


def _is_coefficient(name: str) -> bool:
    return name.startswith("c")


def _merge(instruction: Instruction, used_once: dict[str, Instruction]) -> Pass:
    """Fold a scaled term into the sum that uses it."""
    result, operation, arguments = instruction
    if operation not in ("add", "sub") or _is_coefficient(arguments[0]) or arguments[1] not in used_once:
        return Pass(*instruction)

    def scaled(name: str) -> tuple[str, ...] | None:
        source = used_once.get(name)
        return (
            source.arguments if source and source.operation == "mul" and _is_coefficient(source.arguments[1]) else None
        )

    def pair(name: str) -> Instruction | None:
        source = used_once.get(name)
        fits = source and source.operation in _COMPOUND and not any(map(_is_coefficient, source.arguments))
        return source if fits else None

    x, term = arguments
    sign = 1 if operation == "add" else -1
    if outer := scaled(term):
        y, c = outer
        if inner := pair(y):
            return Pass(result, _COMPOUND[inner.operation], (x, *inner.arguments, c), sign)
        return Pass(result, "add", (x, y, c), sign)
    if (product := pair(term)) and (first := scaled(product.arguments[0])):
        return Pass(result, _COMPOUND[product.operation], (x, first[0], product.arguments[1], first[1]), sign)
    return Pass(*instruction)


@functools.cache
def lower(program: Program, merge: bool) -> list[Pass]:
    """List the program's passes. `merge` uses torch's compound operations, whose coefficients must be numbers."""
    uses = Counter(name for instruction in program.instructions for name in instruction.arguments)
    outputs = [*program.results.values(), *program.sums.values()]
    uses.update(outputs)
    used_once = {i.result: i for i in program.instructions if merge and uses[i.result] == 1}

    needed = set(outputs)
    # A value may be computed in the operand that it ends up in.
    homes = {name: f"x{index}" for index, name in program.results.items()}
    passes = []
    for instruction in reversed(program.instructions):
        if instruction.result not in needed:
            continue
        step = _merge(instruction, used_once)
        first, last_uses = step.arguments[0], set(step.arguments) - needed
        overwrites = first in last_uses and (first.startswith("t") or homes.get(step.result) == first)
        if overwrites and step.result in homes:
            homes[first] = homes[step.result]
        passes.append(step._replace(overwrites=overwrites, spent=frozenset(n for n in last_uses if n.startswith("t"))))
        needed.update(step.arguments)
    return passes[::-1]
