"""Notes the files, environment variables and modules that a run reads, however late."""

import importlib
import json
import os
import stat
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from steepest.identity.readings import STATES, as_reading
from steepest.origins import is_library_file, is_users
from steepest.records import Reading

_SYSTEM = "/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/zoneinfo/"
# What these read is their own caches, or source text to show in a traceback.
_HOUSEKEEPERS = (
    *("filelock", "linecache", "llvmlite", "loky", "numba", "psutil", "steepest.identity", "steepest.optim", "triton"),
    *("importlib.metadata", "tempfile", "tokenize", "torch._dynamo", "torch._functorch", "torch._inductor"),
    *("steepest.origins", "torch.multiprocessing"),
)
_TRACKERS = "matplotlib.", "mlflow.tracking.", "wandb."  # likewise, through whichever library
_CONFIGURERS = "decouple", "dotenv", "environs", "omegaconf", "pydantic_settings"  # they read on the user's behalf
_active: list["Watcher"] = []
_hooked = False


class Watcher:
    """What was read while it was entered. Leaving it puts back the working folder, and the variables that the user set.

    `on_module` is shown each module of the user's that is looked up by name, and `on_load` each file that `torch.load`
    opens and the run has not written.
    """

    def __init__(
        self, on_module: Callable[[ModuleType], None] | None = None, on_load: Callable[[str], None] | None = None
    ) -> None:
        self.found: dict[str, str] = {}
        self.written: set[str] = set()  # full paths
        self.browsed: set[str] = set()  # the folders that a library has listed
        self.private: list[str] = []  # temporary files and folders
        self.assigned: set[str] = set()  # variables
        self.rereads = False  # whether it read a file that it had written, and a run beside it could write too
        self.paused, self.on_module, self.on_load = False, on_module, on_load

    def __enter__(self) -> "Watcher":
        global _hooked
        if not _hooked:  # Python cannot take a hook away again
            sys.addaudithook(_audit)
            _hooked = True
        self.began, self.process, self.modules = time.time_ns(), os.getpid(), set(sys.modules)
        self.folder = os.getcwd()
        with ExitStack() as undo:
            undo.callback(os.chdir, self.folder)
            self.of_children = undo.enter_context(tempfile.TemporaryFile("a+b", buffering=0))
            for owner, name, wrapper in (
                (type(os.environ), "__getitem__", "_read_variable"),
                (os, "stat", "_look_for"),
                (vars(importlib)["_bootstrap"], "_gcd_import", "_import"),
                *[(sys.modules.get("torch"), "save", "_save")] * ("torch" in sys.modules),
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
        """Less what it saw of its own output, as a logger does that looks for a free number in its folder."""
        outputs = {str(folder) for path in self.written for folder in Path(path).parents}

        def is_own(kind: str, name: str) -> bool:
            if kind not in ("exists", "stamp", "folder"):
                return False
            if (path := os.path.abspath(name)) in self.written:
                return True
            return path in self.browsed and path in outputs if kind == "folder" else self._is_new(path)

        return as_reading({key: value for key, value in self.found.items() if not is_own(*key.split(":", 1))})

    def note(self, kind: str, name: str) -> None:
        if (key := f"{kind}:{name}") not in self.found:
            with paused():
                self.found[key] = STATES[kind](name)
            if os.getpid() != self.process:  # a forked worker of a DataLoader
                self.of_children.write(json.dumps([key, self.found[key]]).encode() + b"\n")

    def note_path(self, kind: str, path: str) -> None:
        self.note(kind, path if os.path.isabs(path) or os.getcwd() == self.folder else os.path.abspath(path))

    def note_file(self, path: str) -> None:
        with paused():
            if os.path.isdir(path):
                return
            is_own = os.path.abspath(path) in self.written or self._is_new(path)  # native code writes unseen
        if is_own:
            self.rereads |= not path.startswith(tuple(self.private))
            self.written.add(os.path.abspath(path))
            return
        self.note_path("file", path)
        if self.on_load and _callers()[-1] == "torch.serialization":
            with paused():
                self.on_load(os.path.abspath(path))

    def note_assignment(self, name: str) -> None:
        if name not in self.assigned and _is_users_wish():
            with paused():
                old = os.environ.get(name)
            self.undo.callback(partial(os.environ.pop, name, None) if old is None else partial(_assign, name, old))
        self.assigned.add(name)

    def _is_new(self, path: str) -> bool:
        return os.path.exists(path) and self.began <= os.stat(path).st_ctime_ns <= time.time_ns()

    def _read_variable(self, original: Callable[..., Any], environ: Any, name: Any) -> Any:
        if isinstance(name, str) and not self.paused and name not in self.assigned and _is_users_wish():
            self.note("variable", name)
        return original(environ, name)

    def _look_for(self, original: Callable[..., Any], path: Any, *more: Any, **options: Any) -> Any:
        """A library looks at a file before native code reads it, and before it serves what it has cached of it."""
        if self.paused or not isinstance(path, str | os.PathLike) or options.get("dir_fd"):
            return original(path, *more, **options)
        if _is_users_wish():
            self.note_path("exists", os.fsdecode(path))
        status = original(path, *more, **options)
        if stat.S_ISREG(status.st_mode) and not (name := os.fsdecode(path)).endswith(".py") and _counts(name):
            self.note_path("stamp", name)
        return status

    def _save(self, original: Callable[..., Any], obj: Any, f: Any, *more: Any, **options: Any) -> Any:
        """It writes natively, and a file system's clock is too coarse to show that of a short run."""
        if isinstance(f, str | os.PathLike):
            _changed(self, os.fsdecode(f))
        return original(obj, f, *more, **options)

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


def _wrapped(method: str, original: Callable[..., Any]) -> Callable[..., Any]:
    """A module that is first imported in a run may keep hold of it."""
    return lambda *arguments, **options: (
        getattr(_active[-1], method)(original, *arguments, **options) if _active else original(*arguments, **options)
    )


def _assign(name: str, value: str) -> None:
    os.environ[name] = value


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if not _active or (handler := _EVENTS.get(event)) is None or (watcher := _active[-1]).paused:
        return
    subject = "." if arguments[0] is None else arguments[0]
    if isinstance(subject, str | bytes | os.PathLike):
        handler(watcher, os.fsdecode(subject), *arguments[1:])


def _counts(path: str) -> bool:
    with paused():
        if (path.startswith(_SYSTEM) and not path.startswith("/dev/shm/")) or is_library_file(os.path.abspath(path)):
            return False
        return not _is_housekeeping()


def _opened(watcher: Watcher, path: str, mode: str | None, flags: int) -> None:
    if "__pycache__" in path:  # the module counts by its source
        if path.endswith(".pyc") and mode == "r" and _counts(path):
            watcher.note_path("file", os.path.join(Path(path).parents[1], Path(path).name.partition(".")[0] + ".py"))
    elif flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
        _changed(watcher, path)
    elif _counts(path):
        watcher.note_file(path)


def _listed(watcher: Watcher, path: str) -> None:
    if _counts(path) and not any(name.startswith(("importlib", "_frozen_importlib", "shutil")) for name in _callers()):
        watcher.note_path("folder", path)
        if not _is_users_wish():
            watcher.browsed.add(os.path.abspath(path))


def _changed(watcher: Watcher, path: str) -> None:
    watcher.written.add(os.path.abspath(path))


def _made(watcher: Watcher, path: str, *_: Any) -> None:
    if not os.access(path, os.F_OK):  # `exist_ok` tries too
        _changed(watcher, path)


_EVENTS: dict[str, Callable[..., None]] = {
    "open": _opened,
    "sqlite3.connect": lambda watcher, path: _opened(watcher, path.removeprefix("file:").partition("?")[0], None, 0),
    **dict.fromkeys(("os.listdir", "os.scandir"), _listed),
    "os.mkdir": _made,
    "os.remove": lambda watcher, path, in_folder: _changed(watcher, path) if in_folder < 0 else None,
    **dict.fromkeys(("tempfile.mkdtemp", "tempfile.mkstemp"), lambda watcher, path: watcher.private.append(path)),
    **dict.fromkeys(("os.putenv", "os.unsetenv"), lambda watcher, name, *_: watcher.note_assignment(name)),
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
    frame: FrameType | None = sys._getframe()
    while frame is not None and is_library_file(frame.f_code.co_filename):
        if f"{frame.f_globals.get('__name__')}.".startswith(_TRACKERS):
            return True
        frame = frame.f_back
    return any(f"{name}.".startswith(tuple(f"{each}." for each in _HOUSEKEEPERS)) for name in _callers())


def _is_users_wish() -> bool:
    """Libraries ask for much that differs from one process to the next and decides nothing, as does a copy of all."""
    with paused():
        *inner, last = _frames()
        if is_library_file(last.f_code.co_filename) and not _callers()[-1].startswith(_CONFIGURERS):
            return False
        is_wholesale = any(frame.f_code.co_name in ("__iter__", "copy", "makedirs") for frame in inner)
        return not (is_wholesale or _is_housekeeping())
