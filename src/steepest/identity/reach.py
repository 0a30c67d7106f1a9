"""Reads a function's bytecode, to find the globals, closures and modules that it can reach."""

import dis
import gc
import sys
import threading
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache, lru_cache
from importlib.util import resolve_name
from itertools import chain, takewhile
from multiprocessing.sharedctypes import SynchronizedBase
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from steepest.origins import is_users

CachedFunction: Any = type(cache(int))
ATOMS = frozenset({type(None), bool, int, float, complex, str, type(...), range})

_READS_GLOBAL = "LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"
_READS_CELL = "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"
_READS_ATTRIBUTE = "LOAD_ATTR", "LOAD_METHOD"
_LOOKUPS = {("global", name) for name in ("globals", "eval", "exec")}
# Objects of these packages record what goes on, or belong to the process. They decide nothing, and cannot be put back.
_BYSTANDERS = (
    *("logging", "mlflow", "rich", "tensorboard", "tensorboardX", "torch.utils.tensorboard", "tqdm", "wandb"),
    *("_io", "_thread", "asyncio", "concurrent", "distributed", "multiprocessing", "queue", "socket", "threading"),
)


class Mention(NamedTuple):
    """A name from outside that a function uses."""

    kind: str  # It is "global", "cell", "store" or "import".
    name: str
    attributes: tuple[str, ...] = ()  # Those that are read from it in a row, or the names that an import takes.
    level: int = 0  # The number of dots in a relative import.


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG"]


@lru_cache(maxsize=4096)
def outline(code: CodeType) -> tuple[Any, ...]:
    """Return what identifies the code, without the line number that Python 3.13 stores in the body of a class."""
    steps = [(instruction.opname, instruction.argval) for instruction in _instructions(code)]
    placed = ("STORE_NAME", "__firstlineno__")
    kept = [step for step, following in zip(steps, [*steps[1:], None], strict=True) if following != placed]
    return code.co_varnames, code.co_exceptiontable, *kept


@lru_cache(maxsize=4096)
def mentions(code: CodeType) -> list[Mention]:
    """Return the names from outside that this code uses, its inner functions included."""
    instructions, found = _instructions(code), []
    for position, instruction in enumerate(instructions):
        operation, name = instruction.opname, instruction.argval
        if isinstance(name, CodeType):
            found += mentions(name)
        elif operation in _READS_GLOBAL + _READS_CELL:
            following = takewhile(lambda later: later.opname in _READS_ATTRIBUTE, instructions[position + 1 :])
            kind = "global" if operation in _READS_GLOBAL else "cell"
            found.append(Mention(kind, name, tuple(later.argval for later in following)))
        elif operation in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            found.append(Mention("store", name))
        elif operation == "IMPORT_NAME":
            level, names = (earlier.argval for earlier in instructions[position - 2 : position])
            found.append(Mention("import", name, names or (), level))
    return found


def cells(function: FunctionType) -> dict[str, Any]:
    """Return the values of a function's closure, by name."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell may be empty.
            found[name] = cell.cell_contents
    return found


def looks_up_text(function: FunctionType) -> bool:
    """Tell whether a function uses `globals`, `eval` or `exec`, and so may reach names that it does not mention."""
    return any(mention[:2] in _LOOKUPS for mention in mentions(function.__code__))


def global_names(function: FunctionType) -> list[str]:
    """Return the globals that a function may read or bind. With `eval` and the like, that is any code or constant."""
    names = [mention.name for mention in mentions(function.__code__) if mention.kind in ("global", "store")]
    if not looks_up_text(function):
        return names
    plain = {*ATOMS, FunctionType, type}
    return names + [name for name, value in function.__globals__.items() if type(value) in plain and name[0] != "_"]


def imports(function: FunctionType) -> Iterator[tuple[ModuleType, tuple[str, ...]]]:
    """Yield the user's modules that a function imports and that are loaded already, each with the names that it takes.

    Nothing is imported here, as the statement may be in a branch that never runs. A module that a run is the first to
    import counts by its file.
    """
    for kind, name, taken, level in mentions(function.__code__):
        if kind == "import":
            with suppress(ImportError):  # The import may be relative, outside a package.
                name = resolve_name("." * level + name, function.__globals__.get("__package__"))
                module = sys.modules.get(name if taken else name.partition(".")[0])
                if module is not None and is_users(module):
                    yield module, taken


def imported_names(code: CodeType) -> list[str]:
    """Return the top-level names in the import statements of this code."""
    return [name.partition(".")[0] for kind, name, _, level in mentions(code) if kind == "import" and not level]


def named_in_module(text: str) -> tuple[ModuleType, Any] | None:
    """Return the user's loaded module, and the part of it, that a text such as "models.resnet" or "models." names."""
    name, *attributes = text.rstrip(".").split(".")
    module = sys.modules.get(name)
    if module is None or name == "__main__" or not is_users(module) or not vars(module).keys() >= {*attributes[:1]}:
        return None
    return module, _narrowed(module, tuple(attributes))


def texts(code: CodeType, *values: Iterable[Any]) -> Iterator[str]:
    """Yield the strings and paths among the code's constants and these values."""
    for value in chain(code.co_consts, *values):
        if isinstance(value, CodeType):
            yield from texts(value)
        elif isinstance(value, str | PurePath):
            yield str(value)


def reached(function: FunctionType) -> Iterator[Any]:
    """Yield the globals, closed-over values and imports that a function reads."""
    scopes, found = {"global": function.__globals__, "cell": cells(function)}, mentions(function.__code__)
    for kind, name, attributes, _ in found:
        if name in scopes.get(kind, ()):
            yield _narrowed(scopes[kind][name], attributes)
    named = {mention.name for mention in found}
    yield from (function.__globals__[name] for name in global_names(function) if name not in named)
    for module, names in imports(function):
        yield from (_narrowed(module, (name,)) for name in names) if names else [module]


def cached_values(function: Any) -> list[Any]:
    """Return what a function under `functools.cache` or `lru_cache` remembers."""
    if not (info := function.cache_info()).currsize:
        return []
    held = [part for part in gc.get_referents(function) if part is not vars(function) and not isinstance(part, type)]
    table = next(part for part in reversed(held) if type(part) is dict)
    return [table] if info.maxsize is None else [part for part in held if part is not table]


def members(owner: type | ModuleType) -> dict[str, Any]:
    """Return what the user has defined in a class or module, without the entries that Python adds by itself."""
    return {
        name: member
        for name, member in list(vars(owner).items())
        if not name.startswith(("__annotate", "_abc_impl")) and (callable(member) or not name.startswith("__"))
    }


def guarded(bystander: Any) -> list[Any]:
    """Return the user's own values in an object that guards them from other threads or processes."""
    if isinstance(bystander, threading.local):
        return [bystander.__dict__]
    return [np.frombuffer(bystander.get_obj(), np.uint8)] if isinstance(bystander, SynchronizedBase) else []


@cache
def is_bystander(kind: type) -> bool:
    """Tell whether objects of this class only log, or belong to the process, as locks and files do."""
    return f"{kind.__module__}.".startswith(tuple(f"{package}." for package in _BYSTANDERS))


def _narrowed(value: Any, attributes: tuple[str, ...]) -> Any:
    """`args.width` depends on nothing else in `args`, and `helpers.loss` on nothing else in `helpers`."""
    for attribute in attributes:
        is_bag = is_users(value) if isinstance(value, ModuleType) else isinstance(value, Namespace | SimpleNamespace)
        if not (is_bag or is_dataclass(type(value))) or attribute not in getattr(value, "__dict__", ()):
            break
        value = vars(value)[attribute]
    return value
