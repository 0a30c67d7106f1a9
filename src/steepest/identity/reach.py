"""What a function does, and what it can read or rebind."""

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
    kind: str  # "global", "cell", "store" or "import"
    name: str
    attributes: tuple[str, ...] = ()  # read from it in a row; for an import, the names taken
    level: int = 0


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


def outline(code: CodeType) -> tuple[Any, ...]:
    """The instructions, without the line number that Python 3.13 stores in the body of a class."""
    steps = [(each.opname, each.argval) for each in _instructions(code)]
    placed = ("STORE_NAME", "__firstlineno__")
    kept = [step for step, following in zip(steps, [*steps[1:], None], strict=True) if following != placed]
    return code.co_varnames, code.co_exceptiontable, *kept


@lru_cache(maxsize=4096)
def mentions(code: CodeType) -> list[Mention]:
    """The names from outside that it uses, its inner functions included."""
    instructions, found = _instructions(code), []
    for position, instruction in enumerate(instructions):
        operation, name = instruction.opname, instruction.argval
        if isinstance(name, CodeType):
            found += mentions(name)
        elif operation in _READS_GLOBAL + _READS_CELL:
            following = takewhile(lambda each: each.opname in _READS_ATTRIBUTE, instructions[position + 1 :])
            kind = "global" if operation in _READS_GLOBAL else "cell"
            found.append(Mention(kind, name, tuple(each.argval for each in following)))
        elif operation in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            found.append(Mention("store", name))
        elif operation == "IMPORT_NAME":
            level, names = (each.argval for each in instructions[position - 2 : position])
            found.append(Mention("import", name, names or (), level))
    return found


def cells(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is empty
            found[name] = cell.cell_contents
    return found


def looks_up_text(function: FunctionType) -> bool:
    return any(each[:2] in _LOOKUPS for each in mentions(function.__code__))


def global_names(function: FunctionType) -> list[str]:
    """The globals that it may read or bind. One that looks names up as text may reach any code or constant."""
    names = [each.name for each in mentions(function.__code__) if each.kind in ("global", "store")]
    if not looks_up_text(function):
        return names
    plain = {*ATOMS, FunctionType, type}
    return names + [name for name, value in function.__globals__.items() if type(value) in plain and name[0] != "_"]


def imports(function: FunctionType) -> Iterator[tuple[ModuleType, tuple[str, ...]]]:
    """The user's modules that it imports and that are loaded already, each with the names that it takes.

    Nothing is imported here, as the statement may be in a branch that never runs. A module that a run is the first to
    import counts by its file.
    """
    for each in mentions(function.__code__):
        if each.kind == "import":
            with suppress(ImportError):  # it is relative, outside a package
                name = resolve_name("." * each.level + each.name, function.__globals__.get("__package__"))
                module = sys.modules.get(name if each.attributes else name.partition(".")[0])
                if module is not None and is_users(module):
                    yield module, each.attributes


def imported_names(code: CodeType) -> list[str]:
    """The top-level names in its import statements."""
    return [each.name.partition(".")[0] for each in mentions(code) if each.kind == "import" and not each.level]


def named_in_module(text: str) -> tuple[ModuleType, Any] | None:
    """The user's loaded module, and the part of it, that a text such as "models.resnet" or "models." names."""
    name, *attributes = text.rstrip(".").split(".")
    module = sys.modules.get(name)
    if module is None or name == "__main__" or not is_users(module) or not vars(module).keys() >= {*attributes[:1]}:
        return None
    return module, _narrowed(module, tuple(attributes))


def texts(code: CodeType, *values: Iterable[Any]) -> Iterator[str]:
    """The strings and paths among its constants and these values."""
    for value in chain(code.co_consts, *values):
        if isinstance(value, CodeType):
            yield from texts(value)
        elif isinstance(value, str | PurePath):
            yield str(value)


def reached(function: FunctionType) -> Iterator[Any]:
    """The globals, closed-over values and imports that a function reads."""
    scopes, found = {"global": function.__globals__, "cell": cells(function)}, mentions(function.__code__)
    for kind, name, attributes, _ in found:
        if name in scopes.get(kind, ()):
            yield _narrowed(scopes[kind][name], attributes)
    named = {each.name for each in found}
    yield from (function.__globals__[name] for name in global_names(function) if name not in named)
    for module, names in imports(function):
        yield from (_narrowed(module, (name,)) for name in names) if names else [module]


def cached_values(function: Any) -> list[Any]:
    """What a function under `functools.cache` or `lru_cache` remembers."""
    if not (info := function.cache_info()).currsize:
        return []
    held = [each for each in gc.get_referents(function) if each is not vars(function) and not isinstance(each, type)]
    table = next(each for each in reversed(held) if type(each) is dict)
    return [table] if info.maxsize is None else [each for each in held if each is not table]


def guarded(bystander: Any) -> list[Any]:
    """The user's own values in an object that guards them from other threads or processes."""
    if isinstance(bystander, threading.local):
        return [bystander.__dict__]
    return [np.frombuffer(bystander.get_obj(), np.uint8)] if isinstance(bystander, SynchronizedBase) else []


@cache
def is_bystander(kind: type) -> bool:
    return f"{kind.__module__}.".startswith(tuple(f"{package}." for package in _BYSTANDERS))


def _narrowed(value: Any, attributes: tuple[str, ...]) -> Any:
    """`args.width` depends on nothing else in `args`, and `helpers.loss` on nothing else in `helpers`."""
    for attribute in attributes:
        is_bag = is_users(value) if isinstance(value, ModuleType) else isinstance(value, Namespace | SimpleNamespace)
        if not (is_bag or is_dataclass(type(value))) or attribute not in getattr(value, "__dict__", ()):
            break
        value = vars(value)[attribute]
    return value
