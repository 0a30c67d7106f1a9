"""A hash of a value and of all the user's code that it can reach, the same in every process.

Code counts by what it does: comments, line numbers and the rest of its file are left out, so adding an optimizer to a
script keeps the script's task as it was. Installed libraries count by name, version and source file.
"""

import hashlib
import io
import os
import random
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, GeneratorType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from steepest.identity import reach
from steepest.origins import is_library_file, is_users
from steepest.torch_internals import gradient_hooks

_ATOMS = reach.ATOMS | {torch.dtype, torch.device}
# `from random import uniform` is a method of one of these. Training seeds them, so their state now is of no account.
_GLOBAL_GENERATORS = vars(random)["_inst"], vars(np.random.mtrand)["_rand"], torch.default_generator


def fingerprint(value: Any, code_only: bool = False) -> str:
    """With `code_only`, arrays and the state of objects are left out."""
    walker = _Walker(code_only)
    walker.feed(value)
    return walker.hash.hexdigest()


@cache
def _library_stamp(module_name: str) -> str:
    version = getattr(sys.modules.get(module_name.partition(".")[0]), "__version__", "")
    file = Path(getattr(sys.modules.get(module_name), "__file__", None) or "")
    source = file.read_bytes() if file.suffix == ".py" and file.is_file() else b""
    return f"{module_name} {version} {hashlib.sha256(source).hexdigest()}"


class _Walker:
    def __init__(self, code_only: bool) -> None:
        self.code_only = code_only
        self.hash = hashlib.sha256()
        self.seen: dict[Any, tuple[int, Any]] = {}  # holds each value, so that its id is not given out again

    def write(self, *atoms: Any) -> None:
        self.hash.update(ascii(atoms).encode())

    def feed(self, value: Any) -> None:
        if type(value) in _ATOMS:
            self.write(value)
        elif type(value) is tuple:  # whether equal tuples are one object is up to the compiler
            self.write("tuple", len(value))
            for part in value:
                self.feed(part)
        elif isinstance(value, bytes | bytearray):
            self.write("bytes", len(value))
            self.hash.update(value)
        elif isinstance(value, CodeType):
            self.feed(reach.outline(value))
        elif isinstance(value, set | frozenset):
            self.write("set", sorted(self._apart(member) for member in value))
        elif self._is_new(id(value), value):
            self._feed_once(value)

    def _apart(self, value: Any) -> str:
        """A hash that does not depend on the order in which a set's members come."""
        walker = _Walker(self.code_only)
        walker.seen = self.seen if type(value) in _ATOMS else dict(self.seen)
        walker.feed(value)
        return walker.hash.hexdigest()

    def _is_new(self, key: Any, value: Any) -> bool:
        if key in self.seen:
            self.write("seen", self.seen[key][0])
            return False
        self.seen[key] = len(self.seen), value
        return True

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
            if not isinstance(value.__self__, ModuleType | type):  # such as a dict's `get`
                self.feed(value.__self__)
        elif isinstance(value, staticmethod | classmethod):
            self.feed(value.__func__)
        elif isinstance(value, property):
            self.feed((value.fget, value.fset))
        elif isinstance(value, type):
            self._feed_class(value)
        elif isinstance(value, ModuleType):
            self.feed(_members(value) if is_users(value) else _library_stamp(value.__name__))
        elif self.code_only:
            self.feed(type(value))
        elif (opened := _opened(value)) is not None:
            self.write(opened)
        elif _is_incidental(value):
            self.feed((type(value), *reach.guarded(value)))
        elif isinstance(value, Tensor | np.ndarray):
            self._feed_array(value)
        else:
            self.feed((type(value), _state(value)))

    def _feed_array(self, array: Tensor | np.ndarray) -> None:
        if isinstance(array, Tensor):
            if nn.parameter.is_lazy(array) or array.is_meta:
                return
            self.write(array.dtype, tuple(array.shape), array.requires_grad)
            if array.requires_grad and any(hooks := gradient_hooks(array)):
                self.feed(hooks)
            if array.is_sparse:
                self.feed(((whole := array.detach().coalesce()).indices(), whole.values()))
            else:
                dense = array.dequantize() if array.is_quantized else array.detach().to_dense().resolve_conj()
                self.hash.update(dense.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
        elif array.dtype.hasobject:
            self.feed(array.tolist())
        elif isinstance(array, np.memmap) and array.filename is not None:  # it may be far larger than memory
            self.write(array.shape, str(array.dtype), Path(array.filename).stat().st_mtime_ns)
        else:
            self.write(array.shape, str(array.dtype))
            self.hash.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def _feed_class(self, kind: type) -> None:
        self.write(kind.__name__)
        if not is_users(sys.modules.get(kind.__module__)):
            self.write(_library_stamp(kind.__module__))
            return
        self.feed((kind.__bases__, _members(kind)))

    def _feed_function(self, function: FunctionType) -> None:
        code = function.__code__
        if is_library_file(code.co_filename):
            # Not `__module__` or `__qualname__`: a decorator's wrapper has those of the user's function.
            self.write(code.co_qualname, _library_stamp(function.__globals__.get("__name__", "")))
            self.feed(getattr(function, "__wrapped__", tuple(reach.cells(function).values())))
        else:
            own = code, function.__defaults__, function.__kwdefaults__, *vars(function).items()
            self.feed((*own, *reach.reached(function)))


def _opened(value: Any) -> list[Any] | None:
    """A file that the script has left open for the runs to read counts by its size and its time of change."""
    if isinstance(value, sqlite3.Cursor):
        value = value.connection
    if isinstance(value, sqlite3.Connection):
        names = []
        with suppress(sqlite3.ProgrammingError):  # it is closed
            names = [row[2] + end for row in value.execute("PRAGMA database_list") for end in ("", "-wal")]
    elif type(value).__module__.startswith("h5py.") and hasattr(type(value), "file") and value:
        names = [value.file.filename, value.name]
    elif isinstance(value, io.BufferedReader | io.TextIOWrapper) and getattr(value, "mode", "") in ("r", "rb"):
        names = [str(value.name)]
    else:
        return None
    return [(os.path.getsize(name), os.path.getmtime(name)) if os.path.isfile(name) else name for name in names]


def _is_incidental(value: Any) -> bool:
    is_generator = any(value is generator for generator in _GLOBAL_GENERATORS)
    return is_generator or reach.is_bystander(type(value))  # type: ignore[arg-type]


def _members(owner: type | ModuleType) -> tuple[Any, ...]:
    """Python adds dunder entries of its own as a class is used, and some hold line numbers."""
    return tuple(
        (name, _unwrapped(member))
        for name, member in list(vars(owner).items())
        if not name.startswith(("__annotate", "_abc_impl")) and (callable(member) or not name.startswith("__"))
    )


def _unwrapped(member: Any) -> Any:
    """Without the wrapper that torch puts around an optimizer's `step` when the class is first used."""
    return vars(member)["__wrapped__"] if isinstance(member, FunctionType) and "hooked" in vars(member) else member


def _state(value: Any) -> Any:
    """What pickle would keep of an object."""
    if isinstance(value, nn.Module):  # hooks are filed under numbers from a process-wide counter
        return tuple(
            (name, tuple(part.values()) if "_hooks" in name and isinstance(part, dict) else part)
            for name, part in vars(value).items()
        )
    if isinstance(value, GeneratorType):  # such as a schedule that is read with `next`
        frame = value.gi_frame
        return value.gi_code, frame and (frame.f_lasti, dict(frame.f_locals))
    if isinstance(value, ContextVar):
        with suppress(LookupError):
            return value.get()
    if isinstance(value, reach.CachedFunction):
        return value.__wrapped__, *reach.cached_values(value)
    if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
        return value.__wrapped__
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # locks, files and the like
        return getattr(value, "__dict__", None)
    if isinstance(reduced, str):
        return reduced
    return tuple(tuple(part) if isinstance(part, Iterator) else part for part in reduced[1:])
