"""Saves the state of all that some objects can reach, and restores it in place.

Nothing is replaced by a copy, so hooks, closures, tied weights and objects that cannot be pickled stay as the user
wired them.
"""

import array
import gc
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from functools import cache, partial
from operator import is_
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    ModuleType,
    TracebackType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from steepest.identity import reach
from steepest.isolation.arrays import Arrays, looks_like_data
from steepest.isolation.iterators import Bookmarks, is_iterator
from steepest.isolation.native import resetter
from steepest.origins import is_library_file, is_users

BULK_LENGTH = 256  # A brief snapshot takes a longer container for data, and does not look inside its items.
_UNCHANGING = reach.ATOMS | {bytes, torch.dtype, torch.device, CodeType, FrameType, TracebackType}
_LEFT_ALONE = "_pytest.", "numba.", "pathlib.", "sqlite3.", "torch._", "triton."
_ABSENT = object()
_ENTERED = ContextVar[tuple["StateSnapshot", ...]]("entered", default=())


class StateSnapshot:
    """Saves the state of all that `roots` can reach. Leaving it as a context restores that, any number of times.

    A `brief` snapshot is for a pause in a run, such as scoring. To be quick, it skips large tensors and long
    containers, which are likely to be data, but never the model's `weights`. The full snapshot around the run sets
    `data_changes` if such data did change, and from then on the brief ones inside it skip nothing.

    With `keeps_outside_writes`, what has changed between two uses is set aside on entering, and comes back on leaving.
    """

    def __init__(self, *roots: Any, brief: bool = False, weights: Iterable[Tensor] = ()) -> None:
        self.skips_data = brief and not any(outer.data_changes for outer in _ENTERED.get())
        self.arrays, self.bookmarks = Arrays(brief, self.skips_data), Bookmarks(brief)
        self.seen: dict[int, Any] = {}
        self.empties: list[Any] = []  # Empty containers are listed apart, as most of a module's tables are empty.
        self.kinds: list[tuple[Any, type]] = []
        self.undo: list[Callable[[], object]] = []
        self.replacements: dict[int, Any] = {}
        self.put_off: list[Any] = []  # The items of long containers, which are walked last.
        self.data: set[int] = set()  # The ids of the objects that only those items lead to.
        self.changed: list[Any] = []  # What the latest restore had to put back.
        self.data_changes: bool = False
        self.roots: list[Any] = []
        self.keeps_outside_writes = False
        self.outside: StateSnapshot | None = None
        for tensor in weights:
            self.arrays.keep_tensor(tensor, is_weight=True)
        self.add(*roots)
        self.modules = None if brief else set(sys.modules)

    def __enter__(self) -> "StateSnapshot":
        if self.keeps_outside_writes and self not in _ENTERED.get():
            self.outside = StateSnapshot(*self.roots, brief=True)
            self.restore()
        _ENTERED.set((*_ENTERED.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _ENTERED.set(_ENTERED.get()[:-1])
        self.restore()
        if self.outside is not None and self not in _ENTERED.get():
            outside, self.outside = self.outside, None
            outside.restore()

    def add(self, *roots: Any) -> None:
        """Save the state of all that these further roots can reach."""
        self.roots += roots
        waiting, is_data = list(roots), False
        while waiting or self.put_off:
            if not waiting:
                waiting, self.put_off, is_data = self.put_off, [], True
            value = waiting.pop()
            if type(value) not in _UNCHANGING and id(value) not in self.seen:
                self.seen[id(value)] = value
                waiting += self._keep(value)
                if is_data:
                    self.data.add(id(value))

    def restore(self, quick: bool = False) -> None:
        """Put the saved state back. A `quick` restore misses writes to large tensors through `.data` or NumPy."""
        try:
            self.replacements = self.bookmarks.replacements()
        finally:
            for value, kind in self.kinds:
                if type(value) is not kind:
                    value.__class__ = kind
            self.changed = list(filter(None, self.empties))
            for container in self.changed:
                container.clear()
            for undo in self.undo:
                undo()
            self.changed += self.arrays.restore(quick and self.skips_data)
            self.data_changes |= any(id(value) in self.data or looks_like_data(value) for value in self.changed)
        if self.modules is not None:
            self.modules.update([name for name in sys.modules.keys() - self.modules if not _unload(name)])

    def has_put_back(self, objects: Iterable[Any]) -> bool:
        """Tell whether the latest restore found any of these objects changed."""
        changed = set(map(id, self.changed))
        return any(id(obj) in changed or (type(obj).__dictoffset__ and id(vars(obj)) in changed) for obj in objects)

    def _keep(self, value: Any) -> Iterable[Any]:
        """Save an object's own state, and return the objects that it holds."""
        kind: Any = type(value)
        if kind is dict:
            return self._keep_items(value)
        if kind is FunctionType:
            return self._keep_function(value)
        if issubclass(kind, type | ModuleType):
            return self._keep_namespace(value)
        if reset := resetter(value):
            self.undo.append(reset)
        if _is_left_alone(kind):
            return reach.guarded(value)
        if kind is reach.CachedFunction:
            if not value.cache_info().currsize:
                self.undo.append(value.cache_clear)
            return value.__wrapped__, *self.bookmarks.pin(reach.cached_values(value))
        return *self._keep_contents(value), *self._keep_attributes(value)

    def _keep_contents(self, value: Any) -> Iterable[Any]:
        kind: Any = type(value)
        if issubclass(kind, torch.jit.ScriptModule):  # It keeps its tensors and its mode in native code.
            self._keep_places(value, ["training"], setattr, delattr)
            return *value.parameters(recurse=False), *value.buffers(recurse=False), *value.children()
        if issubclass(kind, nn.Module):
            return ()
        if issubclass(kind, defaultdict):
            return value.default_factory, *self._keep_items(value)
        if issubclass(kind, dict | list | set | deque | bytearray | array.array):
            return self._keep_items(value)
        if issubclass(kind, Tensor):
            return self.arrays.keep_tensor(value)
        if issubclass(kind, np.ndarray):
            self.arrays.keep_array(value)
            return self._unless_bulk(value.ravel()) if value.dtype == object else ()
        if kind is CellType:
            return self._keep_places(value, ["cell_contents"], setattr, delattr)
        if issubclass(kind, np.random.Generator):
            return [value.bit_generator]
        if is_iterator(value):
            return self.bookmarks.keep(value)
        if issubclass(kind, tuple):
            return self._unless_bulk(self.bookmarks.pin(value))
        if _is_native(kind):
            return self._unless_bulk(self.bookmarks.pin(gc.get_referents(value)))
        return ()

    def _keep_attributes(self, value: Any) -> Iterable[Any]:
        kind: Any = type(value)
        held = [kind, *self._keep_places(value, _slots(kind), object.__setattr__, object.__delattr__)]
        if kind.__dictoffset__:
            self.kinds.append((value, kind))
            held.append(object.__getattribute__(value, "__dict__"))
        return held

    def _keep_items(self, container: Any) -> Iterable[Any]:
        if not container and hasattr(container, "clear"):
            self.empties.append(container)
            return ()
        keys = list(container)
        values = list(container.values()) if isinstance(container, Mapping) else None
        self.undo.append(partial(self._restore_items, container, keys, values))
        return self._unless_bulk(keys if values is None else values)

    def _restore_items(self, container: Any, keys: list[Any], values: list[Any] | None) -> None:
        if self.replacements:
            keys, values = self._renewed(keys), values and self._renewed(values)
        is_same = len(container) == len(keys) and all(map(is_, container, keys))
        if is_same and (values is None or all(map(is_, container.values(), values))):
            return
        self.changed.append(container)
        if isinstance(container, array.array):
            del container[:]
        elif not is_same:
            container.clear()
        if values is None:
            (container.update if isinstance(container, set) else container.extend)(keys)
        else:
            for key, value in zip(keys, values, strict=True):
                container[key] = value

    def _keep_places(self, owner: Any, names: Iterable[str], put: Any, delete: Any, get: Any = getattr) -> list[Any]:
        """Save named places of an object, which may be empty, and return their values."""

        def read(name: str) -> Any:
            try:
                return get(owner, name)
            except (AttributeError, KeyError, ValueError):
                return _ABSENT

        def restore() -> None:
            for name, value in zip(saved, self._renewed(saved.values()), strict=True):
                if read(name) is not value:
                    self.changed.append(owner)
                    delete(owner, name) if value is _ABSENT else put(owner, name, value)

        if saved := {name: read(name) for name in names}:
            self.undo.append(restore)
        return list(saved.values())

    def _keep_function(self, function: FunctionType) -> Iterable[Any]:
        if is_library_file(function.__code__.co_filename):
            wrapped = vars(function).get("__wrapped__")
            return reach.cells(function).values() if wrapped is None else [wrapped]
        access = dict.__setitem__, dict.__delitem__, dict.__getitem__
        held = self._keep_places(function.__globals__, reach.global_names(function), *access)
        if reach.looks_up_text(function):
            self._drop_new(function.__globals__, function.__globals__.__delitem__)
        held += [module for module, _ in reach.imports(function)]
        return *held, *(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__, vars(function)

    def _keep_namespace(self, owner: Any) -> Iterable[Any]:
        is_class = isinstance(owner, type)
        if not is_users(sys.modules.get(owner.__module__) if is_class else owner):
            return ()
        self._drop_new(vars(owner), partial(delattr, owner))
        held = self._keep_places(owner, reach.members(owner), setattr, delattr, lambda owner, name: vars(owner)[name])
        return *held, *(owner.__bases__ if is_class else ())

    def _drop_new(self, names: Mapping[str, Any], delete: Callable[[str], None]) -> None:
        def drop() -> None:
            for name in names.keys() - known:
                if not name.startswith("__") and not isinstance(names[name], ModuleType):
                    delete(name)

        known = set(names)
        self.undo.append(drop)

    def _unless_bulk(self, items: Any) -> Any:
        if len(items) <= BULK_LENGTH:
            return items
        if not self.skips_data:
            self.put_off.extend(items)
        return ()

    def _renewed(self, values: Iterable[Any]) -> list[Any]:
        return [self.replacements.get(id(value), value) for value in values]


def _unload(name: str) -> bool:
    """Forget a module of the user's that a run has imported, so that the next imports it afresh."""
    module = sys.modules[name]
    if type(module) is not ModuleType or not is_users(module) or not str(vars(module).get("__file__")).endswith(".py"):
        return False
    del sys.modules[name]
    package, _, own_name = name.rpartition(".")
    if package in sys.modules and vars(sys.modules[package]).get(own_name) is module:
        delattr(sys.modules[package], own_name)
    return True


@cache
def _is_left_alone(kind: type) -> bool:
    is_internal = f"{kind.__module__}.".startswith(_LEFT_ALONE) and not issubclass(kind, nn.Module | torch.Generator)
    return is_internal or reach.is_bystander(kind)


@cache
def _is_native(kind: type) -> bool:
    """Tell whether instances of a class may hold objects in places that have no name."""
    is_made_natively = kind is not object and type(vars(kind).get("__new__")) is BuiltinFunctionType
    return is_made_natively or not (hasattr(kind, "__slots__") or kind.__dictoffset__)


@cache
def _slots(kind: type) -> list[str]:
    members = (item for base in kind.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]
