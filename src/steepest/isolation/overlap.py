"""What two parts of the user's code have in common, and so could use to steer each other."""

import sys
from collections.abc import Iterable, Sequence
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np

from steepest.identity.reach import mentions
from steepest.isolation.snapshot import StateSnapshot
from steepest.origins import is_users


def overlap(writers: Iterable[Any], readers: Iterable[Any]) -> list[Any] | None:
    """Return the mutable objects that both can reach, or None if the writers rebind a global of the readers'."""
    first, second = (StateSnapshot(*roots, brief=True).seen for roots in (writers, readers))
    if _globals(first.values(), "store") & _globals(second.values(), "global"):
        return None
    return [value for key, value in first.items() if key in second and _can_change(value)]


def keep_writes_of(callbacks: Sequence[Any], start: StateSnapshot) -> None:
    """Have `start` keep what these functions write between runs, if they can reach anything that it puts back."""
    start.keeps_outside_writes = bool(callbacks) and overlap(callbacks, start.roots) != []


def _globals(values: Iterable[Any], kind: str) -> set[tuple[int, str]]:
    functions = (value for value in values if type(value) is FunctionType)
    return {(id(f.__globals__), used.name) for f in functions for used in mentions(f.__code__) if used.kind == kind}


def _can_change(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, type | ModuleType):
        return is_users(sys.modules.get(value.__module__) if issubclass(kind, type) else value)
    has_attributes = bool(kind.__dictoffset__) and kind is not FunctionType
    return has_attributes or issubclass(kind, dict | list | set | np.ndarray | CellType)
