"""How to make an iterator again, at the place where it stands."""

import gc
import inspect
import itertools
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, GeneratorType
from typing import Any, NamedTuple


class Blueprint(NamedTuple):
    """`make(*arguments)` gives the iterator, which then takes any `state` through `__setstate__`."""

    make: Any
    arguments: tuple[Any, ...]
    state: Any = None


def blueprint(iterator: Any) -> Blueprint | None:
    """Return how to make this iterator again, or None if that is impossible, as for a generator that has started."""
    kind = type(iterator)
    if kind is GeneratorType:
        return _of_generator(iterator) if inspect.getgeneratorstate(iterator) == inspect.GEN_CREATED else None
    if kind.__module__ == "itertools":
        return _of_itertools(iterator)
    with suppress(TypeError):
        return Blueprint(*iterator.__reduce__())
    return None


def _of_generator(generator: Any) -> Blueprint:
    code, given = generator.gi_code, inspect.getargvalues(generator.gi_frame)
    function = next(held for held in gc.get_referents(generator) if getattr(held, "__code__", None) is code)
    values = [(name, given.locals[name]) for name in given.args]
    arguments = *(value for _, value in values[: code.co_argcount]), *given.locals.get(given.varargs or "", ())
    options = *values[code.co_argcount :], *given.locals.get(given.keywords or "", {}).items()
    return Blueprint(_call, (function, arguments, options))


def _call(function: FunctionType, arguments: tuple[Any, ...], options: tuple[tuple[str, Any], ...]) -> Any:
    return function(*arguments, **dict(options))


def _of_itertools(iterator: Any) -> Blueprint | None:
    """Python 3.14 cannot pickle these, so the usual ones are read from what they refer to."""
    kind = type(iterator)
    held = [value for value in gc.get_referents(iterator) if value is not kind]
    if kind is itertools.count:  # It holds its step, and its next value unless that is a small integer.
        start = held[0] if len(held) == 2 else int(repr(iterator).removeprefix("count(").rstrip(")").split(",")[0])
        return Blueprint(kind, (start, held[-1]))
    if kind is itertools.repeat:
        try:
            return Blueprint(kind, (held[0], iterator.__length_hint__()))
        except TypeError:  # It has no end.
            return Blueprint(kind, (held[0],))
    if kind is itertools.cycle and len(held) == 1:  # After its first pass, a whole turn leaves it where it was.
        return Blueprint(kind, (tuple(itertools.islice(iterator, len(held[0]))),))
    if kind is itertools.cycle:
        return Blueprint(_cycle, (tuple(held[1]), held[0])) if held[1] else Blueprint(kind, (held[0],))
    if kind is itertools.chain and held:  # It holds the iterator of its parts, and the part that is under way.
        return Blueprint(_chain, tuple(held))
    return None


def _cycle(passed: tuple[Any, ...], rest: Iterator[Any]) -> Iterator[Any]:
    cycle = itertools.cycle(itertools.chain(passed, rest))
    deque(itertools.islice(cycle, len(passed)), 0)
    return cycle


def _chain(parts: Iterator[Any], *under_way: Iterator[Any]) -> Iterator[Any]:
    return itertools.chain.from_iterable(itertools.chain(under_way, parts) if under_way else parts)
