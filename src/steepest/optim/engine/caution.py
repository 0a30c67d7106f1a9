"""Cautious steps (Liang et al., 2024), made from any rule: only elements that go down their gradient move.

θ ← θ − u·[ug > 0]·n/max(k, n/1000), where k of the tensor's n elements have ug > 0
"""

import functools
from collections.abc import Callable
from typing import Any

from steepest.optim.engine.symbols import Kind, Symbol, apply

Update = Callable[..., Any]

# Without this floor, the few rows that move in a large embedding would take steps of any length.
_LEAST_SHARE = 1e-3


class _Rehearsal:
    """A rule's `s` that keeps what is written to itself."""

    def __init__(self, s: Any) -> None:
        self._s = s

    def __getattr__(self, name: str) -> Any:
        return getattr(self._s, name)

    def __getitem__(self, name: str) -> Any:
        return self._s[name]


def _split(old: Symbol, new: Symbol) -> tuple[Symbol, Symbol]:
    """Write `new` as a start less a step. The rule's own subtraction is undone, as old − new loses small steps."""
    for result, operation, arguments in new.tape.instructions:
        if result == new.name and operation == "sub" and not any(name.startswith("c") for name in arguments):
            start, step = (Symbol(new.tape, name, Kind.ELEMENT) for name in arguments)
            return start, step
    return old, old - new


def _agrees(step: Symbol, g: Symbol) -> Any:
    return step * apply("sign", g) > 0  # Their own product could underflow.


@functools.cache
def passes(update: Update) -> tuple[Update, Update]:
    """Make two passes from an update: one counts the elements that will move, and the other moves them."""

    def count(p: Symbol, g: Symbol, s: Any, h: Any) -> None:
        s["moving"] = _agrees(_split(p, update(p, g, _Rehearsal(s), h))[1], g)

    def move(p: Symbol, g: Symbol, s: Any, h: Any) -> Symbol:
        start, step = _split(p, update(p, g, s, h))
        return start - step * _agrees(step, g) * (s["size"] / apply("maximum", s["moving"], s["size"] * _LEAST_SHARE))

    return count, move
