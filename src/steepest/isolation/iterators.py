"""Iterators cannot be wound back, so one that has moved is replaced by a new one at its old place."""

import gc
from collections.abc import Iterator
from types import GeneratorType, MethodWrapperType
from typing import Any

from steepest.errors import SteepestError
from steepest.identity.iterators import Blueprint, blueprint
from steepest.identity.reach import ATOMS


class Bookmarks:
    """The iterators of one snapshot, each with its place and a blueprint for making it again."""

    def __init__(self, brief: bool) -> None:
        self.brief = brief
        self.marks: dict[int, tuple[Any, Any, Blueprint | None]] = {}
        self.pinned: set[int] = set()  # The ids of those that are held where they cannot be replaced.

    def keep(self, iterator: Any) -> list[Any]:
        """Note the iterator's place, and return the objects that it holds."""
        recipe = blueprint(iterator)
        self.marks[id(iterator)] = iterator, _place(iterator), recipe
        return self.pin(gc.get_referents(iterator)) if recipe is None else list(_flat(tuple(recipe)))

    def pin(self, held: Any) -> Any:
        """Note that any iterators among `held` cannot be replaced, as in a tuple, and return `held`."""
        self.pinned.update(id(value) for value in held if is_iterator(value))
        return held

    def replacements(self) -> dict[int, Any]:
        """Return new iterators by the old ones' ids. One that has not moved stays, as a running loop may hold it."""
        made: dict[int, Any] = {}

        def renewed(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(renewed, value))
            if id(value) in moved and id(value) not in made:
                if (recipe := self.marks[id(value)][2]) is None or id(value) in self.pinned:
                    raise self._refusal(value)
                make, arguments, state = renewed(tuple(recipe))
                made[id(value)] = make(*arguments)
                if state is not None:
                    made[id(value)].__setstate__(state)
            return made.get(id(value), value)

        moved = {key: iterator for key, (iterator, place, _) in self.marks.items() if _place(iterator) != place}
        return {key: renewed(iterator) for key, iterator in moved.items()}

    def _refusal(self, iterator: Any) -> SteepestError:
        name = getattr(iterator, "__qualname__", type(iterator).__name__)
        if self.brief:
            return SteepestError(
                f"Scoring advances the iterator {name}, which would change what training gets from it. Advance it "
                "only if model.training."
            )
        return SteepestError(
            f"A run advances the iterator {name}, which cannot be wound back for the next run. Make it anew inside "
            "the function that builds the model."
        )


def is_iterator(value: Any) -> bool:
    """Tell whether `value` is an iterator that keeps its place in native code, or the bound `__next__` of one."""
    kind = type(value.__self__ if type(value) is MethodWrapperType else value)
    return not kind.__dictoffset__ and hasattr(kind, "__next__") and not hasattr(kind, "__slots__")


def _flat(value: Any) -> Iterator[Any]:
    if type(value) is tuple:
        for part in value:
            yield from _flat(part)
    else:
        yield value


def _place(value: Any, outer: frozenset[int] = frozenset()) -> Any:
    """Return something that changes when the iterator advances, or when an iterator inside it does."""
    if not is_iterator(value) or id(value) in outer:
        return value if type(value) in ATOMS else len(value) if type(value) is list else id(value)
    if type(value) is GeneratorType:
        frame, outside = value.gi_frame, value.gi_code.co_freevars
        own = [local for name, local in frame.f_locals.items() if name not in outside] if frame else []
        held = (frame.f_lasti, *own, *gc.get_referents(value)) if frame else ()
    elif recipe := blueprint(value):
        held = recipe[1:]
    else:
        held = repr(value), getattr(value, "__length_hint__", int)(), *gc.get_referents(value)
    inner = outer | {id(value)}
    return [_place(part, inner) for part in _flat(held)]
