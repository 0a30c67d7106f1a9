"""Notes the files, environment variables and modules that a run reads, however late, and checks them for its reuse."""

import hashlib
import importlib
import json
import os
import stat
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from steepest.origins import is_library_file, is_users
from steepest.records import Reading

HASHED_BYTES = 2**28  # a larger file counts by its size and its time of change
_SYSTEM = "/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/zoneinfo/"
# What these read is their own caches, or source text to show in a traceback.
_HOUSEKEEPERS = (
    *("filelock", "linecache", "llvmlite", "loky", "numba", "psutil", "steepest.identity", "steepest.optim", "triton"),
    *("importlib.metadata", "tempfile", "tokenize", "torch._dynamo", "torch._functorch", "torch._inductor"),
    *("steepest.origins", "torch.multiprocessing"),
)
_CONFIGURERS = "decouple", "dotenv", "environs", "omegaconf", "pydantic_settings"  # they read on the user's behalf
_active: list["Watcher"] = []
_hooked = False


class Watcher:
    """What was read while it was entered. `on_module` is shown each module of the user's that is looked up by name."""

    def __init__(self, on_module: Callable[[ModuleType], None] | None = None) -> None:
        self.found: dict[str, str] = {}
        self.written: set[str] = set()
        self.rereads = False  # whether it read a file that it had written
        self.paused, self.on_module = False, on_module

    def __enter__(self) -> "Watcher":
        global _hooked
        if not _hooked:  # Python cannot take a hook away again
            sys.addaudithook(_audit)
            _hooked = True
        self.began, self.process, self.modules = time.time_ns(), os.getpid(), set(sys.modules)
        with ExitStack() as undo:
            self.of_children = undo.enter_context(tempfile.TemporaryFile("a+b", buffering=0))
            for owner, name, wrapper in (
                (type(os.environ), "__getitem__", self._read_variable),
                (os, "stat", self._look_for),
                (vars(importlib)["_bootstrap"], "_gcd_import", self._import),
            ):
                undo.callback(setattr, owner, name, original := getattr(owner, name))
                setattr(owner, name, _wrapped(wrapper, original))
            _active.append(self)
            undo.callback(_active.remove, self)
            self.undo = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.of_children.seek(0)
        self.found = dict(map(json.loads, self.of_children.read().splitlines())) | self.found
        self.undo.close()

    @property
    def reading(self) -> Reading:
        own = {f"exists:{path}" for path in self.written}
        return _reading({name: value for name, value in self.found.items() if name not in own})

    def note(self, kind: str, name: str) -> None:
        if (key := f"{kind}:{name}") not in self.found:
            with paused():
                self.found[key] = _STATES[kind](name)
            if os.getpid() != self.process:  # a forked worker of a DataLoader
                self.of_children.write(json.dumps([key, self.found[key]]).encode() + b"\n")

    def note_file(self, path: str) -> None:
        with paused():
            if os.path.isdir(path):
                return
            is_new = os.path.isfile(path) and self.began <= os.stat(path).st_ctime_ns <= time.time_ns()
        if path in self.written or is_new:  # native code writes unseen
            self.rereads |= is_new
            self.written.add(path)
        else:
            self.note("file", path)

    def _read_variable(self, original: Callable[..., Any], environ: Any, name: Any) -> Any:
        if isinstance(name, str) and not self.paused and _is_users_wish():
            self.note("variable", name)
        return original(environ, name)

    def _look_for(self, original: Callable[..., Any], path: Any, *more: Any, **options: Any) -> Any:
        if not self.paused and isinstance(path, str | os.PathLike) and _is_users_wish():
            self.note("exists", os.fsdecode(path))
        return original(path, *more, **options)

    def _import(self, original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        module = original(*arguments, **options)
        if not self.paused and is_users(module) and module.__name__ in self.modules and module.__name__ != "__main__":
            self.note("module", module.__name__)
            if self.on_module:
                self.on_module(module)
        return module


@contextmanager
def paused() -> Iterator[None]:
    """What is read inside is vouched for, or is not the run's doing."""
    running = [watcher for watcher in _active if not watcher.paused]
    for watcher in running:
        watcher.paused = True
    try:
        yield
    finally:
        for watcher in running:
            watcher.paused = False


def still_holds(reading: Reading) -> bool:
    """Whether a run would find the same now."""
    return read_now(reading.names) == reading


def read_now(names: Iterable[str]) -> Reading:
    parts = (name.partition(":") for name in names)
    return _reading({f"{kind}:{name}": _STATES[kind](name) for kind, _, name in parts})


def digest_paths(paths: Iterable[str | os.PathLike[str]]) -> str:
    """A hash of these files, and of all the files in these folders."""
    files = (file for path in map(Path, paths) for file in (sorted(path.rglob("*")) if path.is_dir() else [path]))
    return _reading({str(file): _file(str(file)) for file in files}).digest


def _reading(found: dict[str, str]) -> Reading:
    if not found:
        return Reading()
    return Reading(tuple(sorted(found)), hashlib.sha256(ascii(sorted(found.items())).encode()).hexdigest())


def _wrapped(wrapper: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments, **options: wrapper(original, *arguments, **options)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if not _active or (handler := _EVENTS.get(event)) is None or (watcher := _active[-1]).paused:
        return
    path = "." if arguments[0] is None else arguments[0]
    if isinstance(path, str | bytes | os.PathLike):
        with paused():
            path = os.fsdecode(path)
            is_theirs = not (path.startswith(_SYSTEM) and not path.startswith("/dev/shm/")) and not _is_housekeeping()
            is_theirs = is_theirs and not is_library_file(os.path.abspath(path))
        if is_theirs:
            handler(watcher, path, *arguments[1:])


def _opened(watcher: Watcher, path: str, mode: str | None, flags: int) -> None:
    if "__pycache__" in path:  # the module counts by its source
        if path.endswith(".pyc") and mode == "r":
            watcher.note("file", os.path.join(Path(path).parents[1], Path(path).name.partition(".")[0] + ".py"))
    elif flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
        watcher.written.add(path)
    else:
        watcher.note_file(path)


def _listed(watcher: Watcher, path: str) -> None:
    if not any(name.startswith(("importlib", "_frozen_importlib", "shutil")) for name in _callers()):
        watcher.note("folder", path)


_EVENTS: dict[str, Callable[..., None]] = {
    "open": _opened,
    "os.listdir": _listed,
    "os.scandir": _listed,
    "os.mkdir": lambda watcher, path, *_: watcher.written.add(path),
    "sqlite3.connect": lambda watcher, path: watcher.note_file(path.removeprefix("file:").partition("?")[0]),
}


def _frames() -> Iterator[FrameType]:
    """From here outwards, up to the first that is not the standard library's."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if (name := frame.f_globals.get("__name__") or "") != __name__:
            yield frame
            if name.partition(".")[0] not in sys.stdlib_module_names or not is_library_file(frame.f_code.co_filename):
                return
        frame = frame.f_back


def _callers() -> list[str]:
    return [frame.f_globals.get("__name__") or "" for frame in _frames()]


def _is_housekeeping() -> bool:
    return any(f"{name}.".startswith(tuple(f"{each}." for each in _HOUSEKEEPERS)) for name in _callers())


def _is_users_wish() -> bool:
    """Libraries ask for much that differs from one process to the next and decides nothing, as does a copy of all."""
    with paused():
        *inner, last = _frames()
        if any(frame.f_code.co_name in ("__iter__", "copy", "makedirs") for frame in inner) or _is_housekeeping():
            return False
        return not is_library_file(last.f_code.co_filename) or _callers()[-1].startswith(_CONFIGURERS)


def _file(path: str) -> str:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return "no plain file"
        if status.st_size > HASHED_BYTES:
            return f"{status.st_size} {status.st_mtime_ns}"
        # A file system's clock is coarse, so a file that has only just changed may change again unseen.
        is_settled = time.time_ns() - status.st_ctime_ns > 2e9
        hashed = _content if is_settled else _content.__wrapped__
        return hashed(os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    except OSError as error:
        return type(error).__name__


@lru_cache(maxsize=2**21)
def _content(path: str, *stamp: int) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, partial(hashlib.blake2b, digest_size=12)).hexdigest()


def _folder(path: str) -> str:
    return ascii(sorted(set(os.listdir(path)) - {"__pycache__", "steepest-runs"})) if os.path.isdir(path) else "absent"


def _module(name: str) -> str:
    """One that is loaded counts as the script has left it. Otherwise importing it reads its file."""
    from steepest.identity.fingerprint import fingerprint  # needs torch

    return fingerprint(sys.modules[name]) if name in sys.modules else "not loaded"


_STATES: dict[str, Callable[[str], str]] = {
    "file": _file,
    "folder": _folder,
    "exists": lambda path: str(os.path.exists(path)),
    "variable": lambda name: ascii(os.environ.get(name)),
    "module": _module,
}
