"""Iterators cannot be wound back, so one that has moved is replaced by a new one at its old place."""

import copy
import gc
import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, GeneratorType
from typing import Any

from steepest.errors import SteepestError
from steepest.identity.reach import ATOMS


class Bookmark:
    def __init__(self, iterator: Iterator[Any], brief: bool) -> None:
        self.iterator, self.place = iterator, _place(iterator)
        self.remake: Callable[[], Iterator[Any]] | None = None
        if isinstance(iterator, GeneratorType):
            if inspect.getgeneratorstate(iterator) == inspect.GEN_CREATED:
                self.remake = _restarter(iterator)
        else:
            with suppress(TypeError, NotImplementedError):  # it draws on something that cannot be copied
                self.remake = partial(_copied, _copied(iterator))
        self.brief = brief

    def replacement(self, is_replaceable: bool) -> Iterator[Any]:
        if self.remake is not None and is_replaceable:
            return self.remake()
        if _place(self.iterator) == self.place:
            return self.iterator
        name = getattr(self.iterator, "__qualname__", type(self.iterator).__name__)
        if self.brief:
            raise SteepestError(
                f"Scoring advances the iterator {name}, which would change what training gets from it. Advance it "
                "only if model.training."
            )
        raise SteepestError(
            f"A run advances the iterator {name}, which cannot be wound back for the next run. Make it anew inside "
            "the function that builds the model."
        )


def _copied(iterator: Iterator[Any]) -> Iterator[Any]:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return copy.deepcopy(iterator)


def _place(iterator: Iterator[Any]) -> Any:
    if isinstance(iterator, GeneratorType):
        frame = iterator.gi_frame
        held = [frame.f_lasti, *frame.f_locals.values()] if frame else []
    else:
        held = [repr(iterator), getattr(iterator, "__length_hint__", int)()]
    held += gc.get_referents(iterator)
    return [each if type(each) in ATOMS else len(each) if type(each) is list else id(each) for each in held]


def _restarter(generator: Any) -> Callable[[], Iterator[Any]] | None:
    """Calls its function again, with the arguments that it has yet to use."""
    code, frame = generator.gi_code, generator.gi_frame
    given = dict(frame.f_locals)
    if code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
        return None
    function = FunctionType(code, frame.f_globals, closure=tuple(CellType(given[name]) for name in code.co_freevars))
    arguments = [given[name] for name in code.co_varnames[: code.co_argcount]]
    options = {name: given[name] for name in code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]}
    try:  # a generator expression's one argument is an iterator itself
        arguments = [_copied(each) if isinstance(each, Iterator) else each for each in arguments]
    except (TypeError, NotImplementedError):
        return None
    return lambda: function(*(_copied(each) if isinstance(each, Iterator) else each for each in arguments), **options)
