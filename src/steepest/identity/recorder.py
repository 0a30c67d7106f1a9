"""Records the files, folders, environment variables and command line that a run in this process reads.

Files are seen through Python's audit hook, so native code reads and writes unseen, except for `torch.save`.
"""

import json
import os
import re
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from types import FrameType
from typing import Any

from steepest.errors import SteepestError
from steepest.identity.environment import is_live
from steepest.identity.readings import STATES, as_reading, file_states
from steepest.identity.watching import is_search_for_modules, source_of, watch_variables
from steepest.origins import is_library_file
from steepest.records import Reading

_SYSTEM = "/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/zoneinfo/"
# These modules read only their own caches, or source text to show in a traceback.
_HOUSEKEEPERS = (
    *("filelock.", "linecache.", "llvmlite.", "loky.", "numba.", "psutil.", "tempfile.", "tokenize.", "triton."),
    *("importlib.metadata.", "multiprocessing.", "steepest.identity.", "steepest.optim.", "steepest.origins."),
    *("torch._dynamo.", "torch._functorch.", "torch._inductor.", "torch.multiprocessing."),
)
_TRACKERS = "matplotlib.", "mlflow.tracking.", "wandb."  # So do these, also through other libraries.
_CONFIGURERS = "decouple", "dotenv", "environs", "omegaconf", "pydantic_settings"  # These read variables for the user.
_active: list["Recorder | None"] = []  # Nothing is recorded while this holds a None.


@dataclass
class RunInputs:
    """What some runs have read and written. Inputs have names such as "file:config.json", and a state for each."""

    found: dict[str, str] = field(default_factory=dict)  # What was there before the run, and so decides its result.
    fetched: dict[str, str] = field(default_factory=dict)  # All that it read, however new.
    written: set[str] = field(default_factory=set)  # The full paths of what it wrote, and of the folders above them.
    assigned: set[str] = field(default_factory=set)  # The variables that it set.
    rereads: bool = False  # Whether it read a file that it had written, which a run beside it could write too.

    @property
    def reading(self) -> Reading:
        """The names of the inputs and one hash of their states, as they are stored with an outcome."""
        return as_reading(self.found)

    def add(self, run: "RunInputs") -> None:
        """Take in one more run. Raises SteepestError if it read another version of something than the others did."""
        self.written |= run.written
        self.assigned |= run.assigned
        for key, state in run.fetched.items():
            kind, _, name = key.partition(":")
            if self.found.get(key, state) == state or name in self.assigned:
                continue
            # Logs come and go in the working folder, so a change to its listing stops nothing.
            if (path := os.path.abspath(name)) not in self.written and path != os.getcwd():
                raise SteepestError(
                    f"The {kind} {name} changed during the study, so its runs would be of two versions. Put it back "
                    "to carry on with the finished runs, or start the study again to train them all with the new one."
                )
        self.found = run.found | self.found


class Recorder:
    """Records a run while it is entered. Leaving it puts back the working folder, and the variables that the run set.

    Args:
        named_files: Files that the code names, which count unless the run changes them. Native code may read them.
        on_load: Is called with each file that `torch.load` opens, and with whether this run wrote it.
        reads_argv: Whether the code names `sys.argv`. Then that counts, and needs no stand-in that the code might save.
    """

    def __init__(
        self,
        named_files: Iterable[str] = (),
        on_load: Callable[[str, bool], None] | None = None,
        reads_argv: bool = False,
    ) -> None:
        self.named, self.on_load, self.reads_argv = file_states(named_files), on_load, reads_argv
        self.inputs = RunInputs()
        self.fresh: set[str] = set()  # The files that the run read, and that had changed since it began.
        self.temporary: list[str] = []

    def __enter__(self) -> "Recorder":
        import torch

        _install_audit_hook()
        self.began, self.process, self.folder = time.time_ns(), os.getpid(), os.getcwd()
        with ExitStack() as undo:
            undo.callback(os.chdir, self.folder)
            self.of_children = undo.enter_context(tempfile.TemporaryFile("a+b", buffering=0))
            undo.callback(watch_variables(self._note_variable))
            undo.callback(setattr, sys, "argv", sys.argv)
            sys.argv = list(sys.argv) if self.reads_argv else _NotedArguments(sys.argv)
            undo.callback(setattr, torch, "save", torch.save)
            torch.save = _noting_saves(torch.save)
            _active.append(self)
            undo.callback(_active.remove, self)
            self.undo = undo.pop_all()
        if self.reads_argv:
            self.note("command line:")
        return self

    def __exit__(self, *_: object) -> None:
        inputs = self.inputs
        self.of_children.seek(0)
        inputs.fetched = dict(map(json.loads, self.of_children.read().splitlines())) | inputs.fetched
        self.undo.close()
        inputs.written.update({str(folder) for path in inputs.written for folder in Path(path).parents})

        def is_written(key: str) -> bool:
            return os.path.abspath(key.partition(":")[2]) in inputs.written

        now = file_states(key.removeprefix("file:") for key in self.named if not is_written(key))
        inputs.found = dict(self.named.items() & now.items())
        for key, state in inputs.fetched.items():
            # A logger lists the folder that it writes in, to find a free name.
            if key not in self.fresh and not (key.startswith("folder:") and is_written(key)):
                inputs.found[key] = state

    def note(self, key: str) -> None:
        """Record the present state of an input such as "variable:SEED", unless the run has read it before."""
        if key not in self.inputs.fetched:
            kind, _, name = key.partition(":")
            with paused():
                state = self.inputs.fetched[key] = STATES[kind](name)
            if os.getpid() != self.process:  # This is a forked worker of a DataLoader.
                self.of_children.write(json.dumps([key, state]).encode() + b"\n")

    def on_event(self, event: str, name: str, arguments: tuple[Any, ...]) -> None:
        """Take in an audit event about the path or variable `name`."""
        written = self.inputs.written
        match event:
            case "open" if "__pycache__" in name:  # A module counts by its source.
                if name.endswith(".pyc") and arguments[1] == "r" and _counts(name):
                    self.note(self._key("file", source_of(name)))
            case "open" if arguments[2] & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
                written.add(os.path.abspath(name))
            case "open" if _counts(name):
                self._note_file(name)
            case "sqlite3.connect" if _counts(path := name.removeprefix("file:").partition("?")[0]):
                self._note_file(path)
            case "os.listdir" | "os.scandir" if _counts(name) and not is_search_for_modules():
                if "shutil" not in map(_module, _callers()):
                    self.note(self._key("folder", name))
            case "subprocess.Popen" | "os.system":  # The script of another process counts, but not what that reads.
                for script in filter(_counts, re.findall(r"[^\s'\"]+\.(?:py|sh)\b", f"{name} {arguments[1:2]}")):
                    self._note_file(script)
            case "os.mkdir" if not os.access(name, os.F_OK):  # With `exist_ok`, Python tries one that exists too.
                written.add(os.path.abspath(name))
            case "os.remove" if arguments[1] < 0:
                written.add(os.path.abspath(name))
            case "os.rename":
                written.add(os.path.abspath(os.fsdecode(arguments[1])))
            case "tempfile.mkdtemp" | "tempfile.mkstemp":
                self.temporary.append(name)
            case "os.putenv" | "os.unsetenv" if name not in self.inputs.assigned:
                self.inputs.assigned.add(name)
                if _is_users_variable():
                    old = os.environ.get(name)
                    self.undo.callback(
                        partial(os.environ.pop, name, None) if old is None else partial(os.environ.update, {name: old})
                    )

    def _key(self, kind: str, path: str) -> str:
        return f"{kind}:{path if os.path.isabs(path) or os.getcwd() == self.folder else os.path.abspath(path)}"

    def _note_variable(self, name: str) -> None:
        if _recording() is self and name not in self.inputs.assigned and not is_live(name) and _is_users_variable():
            self.note(f"variable:{name}")

    def _note_file(self, path: str) -> None:
        if os.path.isdir(path):
            return
        is_own = os.path.abspath(path) in self.inputs.written
        if not is_own:
            self.note(key := self._key("file", path))
            # Either native code has written it, or the user has edited it, which other runs will show.
            if is_own := os.path.exists(path) and self.began <= os.stat(path).st_ctime_ns <= time.time_ns():
                self.fresh.add(key)
        self.inputs.rereads |= is_own and not path.startswith(tuple(self.temporary))
        if self.on_load and _module(_callers()[-1]) == "torch.serialization":
            with paused():
                self.on_load(os.path.abspath(path), is_own)


@contextmanager
def paused() -> Iterator[None]:
    """Record nothing inside, because the user vouches for what is read there, or it is not the run's doing."""
    _active.append(None)
    try:
        yield
    finally:
        _active.remove(None)


def _recording() -> Recorder | None:
    return _active[-1] if _active and None not in _active else None


_EVENTS = {"open", "sqlite3.connect", "subprocess.Popen", "os.system", "tempfile.mkdtemp", "tempfile.mkstemp"}
_EVENTS |= {"os.listdir", "os.scandir", "os.mkdir", "os.remove", "os.rename", "os.putenv", "os.unsetenv"}


@cache
def _install_audit_hook() -> None:
    """Install the hook once, because Python cannot remove one."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if _active and event in _EVENTS and (recorder := _recording()):
            name = "." if arguments[0] is None else arguments[0]
            if isinstance(name, str | bytes | os.PathLike):
                recorder.on_event(event, os.fsdecode(name), arguments)

    sys.addaudithook(hook)


def _noting_saves(original: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.save` writes natively, and a file system's clock is too coarse to show that of a quick run."""

    def save(obj: Any, f: Any, *more: Any, **options: Any) -> Any:
        if (recorder := _recording()) and isinstance(f, str | os.PathLike):
            recorder.inputs.written.add(os.path.abspath(os.fsdecode(f)))
        return original(obj, f, *more, **options)

    return save


def _noting_arguments(method: Callable[..., Any]) -> Any:
    def read(arguments: list[str], *index: Any) -> Any:
        if index != (0,) and (recorder := _recording()) and not _is_housekeeping():  # The program's name is no input.
            recorder.note("command line:")
        return method(arguments, *index)

    return read


class _NotedArguments(list[str]):
    """Stands in for `sys.argv`, which counts only if a run reads it: it may also hold the study's own options."""

    __getitem__, __iter__ = _noting_arguments(list.__getitem__), _noting_arguments(list.__iter__)
    __contains__, __len__ = _noting_arguments(list.__contains__), _noting_arguments(list.__len__)
    __add__, copy = _noting_arguments(list.__add__), _noting_arguments(list.copy)


def _module(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def _callers() -> list[FrameType]:
    """Return the frames from here outwards, up to the first that is not of the standard library."""
    frames = []
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if (name := _module(frame)) not in (__name__, watch_variables.__module__):
            frames.append(frame)
            if name.partition(".")[0] not in sys.stdlib_module_names or not is_library_file(frame.f_code.co_filename):
                break
    return frames


def _is_housekeeping() -> bool:
    """Tell whether the present read is a library's own business, which decides no result."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if not is_library_file(frame.f_code.co_filename):
            break
        if f"{_module(frame)}.".startswith(_TRACKERS):
            return True
    return any(f"{_module(frame)}.".startswith(_HOUSEKEEPERS) for frame in _callers())


def _counts(path: str) -> bool:
    with paused():
        is_system = path.startswith(_SYSTEM) and not path.startswith("/dev/shm/")
        return not (is_system or is_library_file(os.path.abspath(path)) or _is_housekeeping())


def _is_users_variable() -> bool:
    """Libraries ask for many variables that differ between processes and decide nothing, so theirs do not count."""
    with paused():
        caller = _callers()[-1]
        is_users = not is_library_file(caller.f_code.co_filename) or _module(caller).startswith(_CONFIGURERS)
        return is_users and not _is_housekeeping()
