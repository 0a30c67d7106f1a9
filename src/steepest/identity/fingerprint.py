"""A hash of a value and of all the user's code that it can reach, the same in every process.

Code counts by what it does: comments, line numbers and the rest of its file are left out, so adding an optimizer to a
script keeps the script's task as it was. Installed packages count by their code and versions.
"""

import gc
import hashlib
import io
import os
import random
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar
from importlib import import_module
from types import BuiltinFunctionType, CodeType, FunctionType, GeneratorType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from steepest.identity import reach
from steepest.identity.environment import module_stamp, package_stamp
from steepest.identity.iterators import blueprint
from steepest.identity.readings import file_state
from steepest.origins import is_library_file, is_users

# `from random import uniform` is a method of one of these. Training seeds them, so their state now is of no account.
_GLOBAL_GENERATORS = vars(random)["_inst"], vars(np.random.mtrand)["_rand"]


class Survey(NamedTuple):
    """A value's fingerprint, and what its code names."""

    digest: str
    modules: list[ModuleType]  # The user's modules that it may import by name.
    files: list[str]  # The files that it names and that exist, other than source code.
    reads_argv: bool


def fingerprint(value: Any, code_only: bool = False) -> str:
    """Return the hash of a value. With `code_only`, arrays and the state of objects are left out."""
    return _Walker(code_only).digest_of(value)


def survey(value: Any) -> Survey:
    """Return the fingerprint of a value, with the modules and files that it names."""
    walker = _Walker(code_only=False)
    digest = walker.digest_of(value)
    files = sorted(text for text in walker.texts if os.path.isfile(text) and not text.endswith(".py"))
    return Survey(digest, walker.modules, files, "argv" in walker.names)


class _Walker:
    """Feeds all that a value can reach to one hash."""

    def __init__(self, code_only: bool) -> None:
        self.code_only = code_only
        self.hash = hashlib.sha256()
        self.seen: dict[Any, tuple[int, Any]] = {}  # It holds each value, so that its id is not given out again.
        self.texts: set[str] = set()  # The strings that the user's functions mention.
        self.module_names: list[str] = []  # Any text that begins with the name of a loaded module.
        self.names: set[str] = set()  # The globals and attributes that the user's functions use.
        self.modules: list[ModuleType] = []
        # A value can hold torch's objects only if something has imported torch.
        self.tensors: Any = import_module("steepest.identity.tensors") if "torch" in sys.modules else None

    def digest_of(self, value: Any) -> str:
        self.feed(value)
        for name in self.module_names:  # The list grows meanwhile.
            imports_by_name = not self.names.isdisjoint({"import_module", "__import__"})
            if (imports_by_name or "." in name) and (found := reach.named_in_module(name)):
                self.modules.append(found[0])
                self.feed(found[1])
        return self.hash.hexdigest()

    def write(self, *atoms: Any) -> None:
        self.hash.update(ascii(atoms).encode())

    def feed(self, value: Any) -> None:
        if type(value) in reach.ATOMS:
            self.write(value)
            if type(value) is str and value.partition(".")[0] in sys.modules and value not in self.module_names:
                self.module_names.append(value)
        elif type(value) is tuple:  # Whether equal tuples are one object is up to the compiler.
            self.write("tuple", len(value))
            for part in value:
                self.feed(part)
        elif type(value) is slice:  # The same holds for slices from Python 3.14 on.
            self.feed(("slice", value.start, value.stop, value.step))
        elif isinstance(value, bytes | bytearray | memoryview):
            self.write("bytes", len(value))
            self.hash.update(value)
        elif isinstance(value, CodeType):
            self.feed(reach.outline(value))
        elif isinstance(value, set | frozenset):
            self.write("set", sorted(self._apart(member) for member in value))
        elif self.tensors and type(value) in self.tensors.CONSTANTS:
            self.write(value)
        elif id(value) in self.seen:
            self.write("seen", self.seen[id(value)][0])
        else:
            self.seen[id(value)] = len(self.seen), value
            self._feed_once(value)

    def _apart(self, value: Any) -> str:
        """Return the hash of one member of a set, which must not depend on the members that came before it."""
        walker = _Walker(self.code_only)
        walker.seen = self.seen if type(value) in reach.ATOMS else dict(self.seen)
        return walker.digest_of(value)

    def _feed_once(self, value: Any) -> None:
        if type(value) is list:
            self.feed(("list", *value))
        elif type(value) in (dict, MappingProxyType):
            self.feed(("dict", *value.items()))
        elif isinstance(value, FunctionType):
            self._feed_function(value)
        elif isinstance(value, MethodType):
            self.feed((value.__func__, value.__self__))
        elif isinstance(value, BuiltinFunctionType):
            self.write(value.__module__, value.__qualname__)
            if not isinstance(value.__self__, ModuleType | type):  # It is a method, such as a dict's `get`.
                self.feed(value.__self__)
        elif isinstance(value, staticmethod | classmethod):
            self.feed(value.__func__)
        elif isinstance(value, property):
            self.feed((value.fget, value.fset))
        elif isinstance(value, type):
            is_own = is_users(sys.modules.get(value.__module__))
            self.write(value.__name__)
            self.feed((value.__bases__, _members(value)) if is_own else module_stamp(value.__module__))
        elif isinstance(value, ModuleType):
            self.feed(_members(value) if is_users(value) else module_stamp(value.__name__))
        elif self.code_only:
            self.feed(type(value))
        elif self.tensors and isinstance(value, self.tensors.TYPES):
            self.feed(tuple(self.tensors.state_of(value)))
        elif (opened := _opened(value)) is not None:
            self.write(opened)
        elif reach.is_bystander(type(value)) or id(value) in map(id, _GLOBAL_GENERATORS):  # type: ignore[arg-type]
            self.feed((type(value), *reach.guarded(value)))
        elif isinstance(value, np.ndarray):
            self._feed_array(value)
        else:
            self.feed((type(value), _state(value)))

    def _feed_array(self, array: np.ndarray) -> None:
        if array.dtype.hasobject:
            self.feed(array.tolist())
        elif isinstance(array, np.memmap) and array.filename is not None:  # It may be far larger than memory.
            whole = array.base if isinstance(array.base, np.memmap) else array
            start = array.offset + array.ctypes.data - whole.ctypes.data
            self.write(array.shape, str(array.dtype), array.strides, start, file_state(array.filename))
        else:
            self.write(array.shape, str(array.dtype))
            self.hash.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def _feed_function(self, function: FunctionType) -> None:
        code = function.__code__
        if is_library_file(code.co_filename):
            # Not `__module__` or `__qualname__`: a decorator's wrapper has those of the user's function.
            self.write(code.co_qualname, module_stamp(function.__globals__.get("__name__", "")))
            self.feed(getattr(function, "__wrapped__", tuple(reach.cells(function).values())))
        else:
            own = code, function.__defaults__, function.__kwdefaults__, *vars(function).items()
            reached = list(reach.reached(function))
            self.texts.update(reach.texts(code, reached, function.__defaults__ or ()))
            self.names.update(code.co_names)
            self.feed((*own, *reached, *map(package_stamp, reach.imported_names(code))))


def _opened(value: Any) -> list[Any] | None:
    """A file that the script has left open for the runs to read counts by its content."""
    if isinstance(value, sqlite3.Cursor):
        value = value.connection
    if isinstance(value, sqlite3.Connection):
        names = []
        with suppress(sqlite3.ProgrammingError):  # The database may be closed.
            names = [row[2] + end for row in value.execute("PRAGMA database_list") for end in ("", "-wal")]
    elif type(value).__module__.startswith("h5py.") and hasattr(type(value), "file") and value:
        names = [value.file.filename, value.name]
    elif isinstance(value, io.BufferedReader | io.TextIOWrapper) and getattr(value, "mode", "") in ("r", "rb"):
        names = [str(value.name)]
    else:
        return None
    return [file_state(name) if os.path.isfile(name) else name for name in names]


def _members(owner: type | ModuleType) -> tuple[Any, ...]:
    return tuple((name, _unwrapped(member)) for name, member in reach.members(owner).items())


def _unwrapped(member: Any) -> Any:
    """Remove the wrapper that torch puts around an optimizer's `step` when the class is first used."""
    return vars(member)["__wrapped__"] if isinstance(member, FunctionType) and "hooked" in vars(member) else member


def _state(value: Any) -> Any:
    """Return what pickle would keep of an object."""
    if isinstance(value, GeneratorType):  # It may be a schedule that is read with `next`.
        frame = value.gi_frame
        return value.gi_code, frame and (frame.f_lasti, dict(frame.f_locals))
    if isinstance(value, ContextVar):
        with suppress(LookupError):
            return value.get()
    if isinstance(value, reach.CachedFunction):
        return value.__wrapped__, *reach.cached_values(value)
    if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
        return value.__wrapped__
    if type(value).__module__ == "itertools":  # Python 3.14 cannot pickle these.
        return blueprint(value) or gc.get_referents(value)
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # Locks, files and the like cannot be pickled.
        return getattr(value, "__dict__", None)
    if isinstance(reduced, str):
        return reduced
    return tuple(tuple(part) if isinstance(part, Iterator) else part for part in reduced[1:])
