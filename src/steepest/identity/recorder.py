"""Records the files, folders, environment variables and command line that a run in this process reads.

Files are seen through Python's audit hook, so native code reads and writes unseen, except for `torch.save`.
"""

import json
import os
import sys
import tempfile
import time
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
from steepest.origins import is_library_file
from steepest.records import Reading

_SYSTEM = "/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/zoneinfo/"
# What these read is their own caches, or source text to show in a traceback.
_HOUSEKEEPERS = (
    *("filelock.", "linecache.", "llvmlite.", "loky.", "numba.", "psutil.", "tempfile.", "tokenize.", "triton."),
    *("importlib.metadata.", "multiprocessing.", "steepest.identity.", "steepest.optim.", "steepest.origins."),
    *("torch._dynamo.", "torch._functorch.", "torch._inductor.", "torch.multiprocessing."),
)
_TRACKERS = "matplotlib.", "mlflow.tracking.", "wandb."  # likewise, through whichever library
_CONFIGURERS = "decouple", "dotenv", "environs", "omegaconf", "pydantic_settings"  # they read on the user's behalf
_active: list["Recorder"] = []


@dataclass
class RunInputs:
    """What some runs have read and written. Inputs have names such as "file:config.json", and a state for each."""

    found: dict[str, str] = field(default_factory=dict)  # what was there before the run, and so decides its result
    fetched: dict[str, str] = field(default_factory=dict)  # all that it really read, however new
    written: set[str] = field(default_factory=set)  # the full paths of what it wrote, and of the folders above
    assigned: set[str] = field(default_factory=set)  # the variables that it set
    rereads: bool = False  # whether it read a file that it had written, which a run beside it could write too

    @property
    def reading(self) -> Reading:
        return as_reading(self.found)

    def add(self, run: "RunInputs") -> None:
        """Take in one more run's. Raises SteepestError if it read another version of something than the others did."""
        self.written |= run.written
        self.assigned |= run.assigned
        for key, state in run.fetched.items():
            kind, _, name = key.partition(":")
            if self.found.get(key, state) == state or name in self.assigned:
                continue
            if (path := os.path.abspath(name)) not in self.written and path != os.getcwd():  # where logs come and go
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
        self.reads_argv = reads_argv
        self.named = file_states(named_files)
        self.on_load, self.is_paused = on_load, False
        self.inputs = RunInputs()
        self.fresh: set[str] = set()  # the files that it read, and that had changed since it began
        self.private: list[str] = []  # temporary files and folders

    def __enter__(self) -> "Recorder":
        import torch

        _install_audit_hook()
        self.began, self.process, self.folder = time.time_ns(), os.getpid(), os.getcwd()
        with ExitStack() as undo:
            undo.callback(os.chdir, self.folder)
            self.of_children = undo.enter_context(tempfile.TemporaryFile("a+b", buffering=0))
            for owner, name, wrap in (
                (type(os.environ), "__getitem__", _noting_variables),
                (sys, "argv", list if self.reads_argv else _NotedArguments),
                (torch, "save", _noting_saves),
            ):
                undo.callback(setattr, owner, name, original := getattr(owner, name))
                setattr(owner, name, wrap(original))
            _active.append(self)
            undo.callback(_active.remove, self)
            self.undo = undo.pop_all()
        if self.reads_argv:
            self.note("command line", "")
        return self

    def __exit__(self, *_: object) -> None:
        inputs = self.inputs
        self.of_children.seek(0)
        inputs.fetched = dict(map(json.loads, self.of_children.read().splitlines())) | inputs.fetched
        self.undo.close()
        inputs.written.update({str(folder) for path in inputs.written for folder in Path(path).parents})
        now = file_states(key[5:] for key in self.named if os.path.abspath(key[5:]) not in inputs.written)
        named = dict(self.named.items() & now.items())
        # A logger lists the folder that it writes in, to find a free name.
        inputs.found = named | {
            key: state
            for key, state in inputs.fetched.items()
            if key not in self.fresh and not (key.startswith("folder:") and os.path.abspath(key[7:]) in inputs.written)
        }

    def note(self, kind: str, name: str) -> None:
        if (key := f"{kind}:{name}") not in self.inputs.fetched:
            with paused():
                state = self.inputs.fetched[key] = STATES[kind](name)
            if os.getpid() != self.process:  # a forked worker of a DataLoader
                self.of_children.write(json.dumps([key, state]).encode() + b"\n")

    def name_of(self, path: str) -> str:
        return path if os.path.isabs(path) or os.getcwd() == self.folder else os.path.abspath(path)

    def note_file(self, path: str) -> None:
        if os.path.isdir(path):
            return
        is_own = os.path.abspath(path) in self.inputs.written
        if not is_own:
            self.note("file", self.name_of(path))
            # Either native code has written it, or the user has edited it, which other runs will show.
            is_own = os.path.exists(path) and self.began <= os.stat(path).st_ctime_ns <= time.time_ns()
            if is_own:
                self.fresh.add(f"file:{self.name_of(path)}")
        self.inputs.rereads |= is_own and not path.startswith(tuple(self.private))
        if self.on_load and _callers()[-1] == "torch.serialization":
            with paused():
                self.on_load(os.path.abspath(path), is_own)

    def note_written(self, path: str) -> None:
        self.inputs.written.add(os.path.abspath(path))

    def note_assignment(self, name: str) -> None:
        if name not in self.inputs.assigned and _is_users_wish():
            with paused():
                old = os.environ.get(name)
            self.undo.callback(partial(os.environ.pop, name, None) if old is None else partial(_assign, name, old))
        self.inputs.assigned.add(name)


@contextmanager
def paused() -> Iterator[None]:
    """What is read inside is vouched for, or is not the run's doing."""
    running = [recorder for recorder in _active if not recorder.is_paused]
    for recorder in running:
        recorder.is_paused = True
    try:
        yield
    finally:
        for recorder in running:
            recorder.is_paused = False


def _recording() -> Recorder | None:
    return _active[-1] if _active and not _active[-1].is_paused else None


def _noting_variables(original: Callable[..., Any]) -> Callable[..., Any]:
    def read(environ: Any, name: Any) -> Any:
        recorder = _recording()
        is_input = recorder and isinstance(name, str) and name not in recorder.inputs.assigned and not is_live(name)
        if recorder and is_input and _is_users_wish():
            recorder.note("variable", name)
        return original(environ, name)

    return read


def _noting_saves(original: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.save` writes natively, and a file system's clock is too coarse to show that of a quick run."""

    def save(obj: Any, f: Any, *more: Any, **options: Any) -> Any:
        if (recorder := _recording()) and isinstance(f, str | os.PathLike):
            recorder.note_written(os.fsdecode(f))
        return original(obj, f, *more, **options)

    return save


class _NotedArguments(list[str]):
    """Stands in for `sys.argv`, which counts only if a run reads it: it may also hold the study's own options."""

    def _note(self) -> None:
        if (recorder := _recording()) and not _is_housekeeping():
            recorder.note("command line", "")

    def __getitem__(self, index: Any) -> Any:
        if index != 0:
            self._note()
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[str]:
        self._note()
        return super().__iter__()

    def __len__(self) -> int:
        self._note()
        return super().__len__()

    def __contains__(self, item: object) -> bool:
        self._note()
        return super().__contains__(item)


def _assign(name: str, value: str) -> None:
    os.environ[name] = value


@cache
def _install_audit_hook() -> None:
    """Once, as Python cannot take a hook away again."""
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if _active and (handler := _EVENTS.get(event)) and (recorder := _recording()):
        subject = "." if arguments[0] is None else arguments[0]
        if isinstance(subject, str | bytes | os.PathLike):
            handler(recorder, os.fsdecode(subject), *arguments[1:])


def _counts(path: str) -> bool:
    with paused():
        if (path.startswith(_SYSTEM) and not path.startswith("/dev/shm/")) or is_library_file(os.path.abspath(path)):
            return False
        return not _is_housekeeping()


def _opened(recorder: Recorder, path: str, mode: str | None, flags: int) -> None:
    if "__pycache__" in path:  # the module counts by its source
        if path.endswith(".pyc") and mode == "r" and _counts(path):
            source = os.path.join(Path(path).parents[1], Path(path).name.partition(".")[0] + ".py")
            recorder.note("file", recorder.name_of(source))
    elif flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
        recorder.note_written(path)
    elif _counts(path):
        recorder.note_file(path)


def _listed(recorder: Recorder, path: str) -> None:
    if _counts(path) and not any(name.startswith(("importlib", "_frozen_importlib", "shutil")) for name in _callers()):
        recorder.note("folder", recorder.name_of(path))


def _made(recorder: Recorder, path: str, *_: Any) -> None:
    if not os.access(path, os.F_OK):  # `exist_ok` tries too
        recorder.note_written(path)


_EVENTS: dict[str, Callable[..., None]] = {
    "open": _opened,
    "sqlite3.connect": lambda recorder, path: _opened(recorder, path.removeprefix("file:").partition("?")[0], None, 0),
    **dict.fromkeys(("os.listdir", "os.scandir"), _listed),
    "os.mkdir": _made,
    "os.remove": lambda recorder, path, in_folder: recorder.note_written(path) if in_folder < 0 else None,
    "os.rename": lambda recorder, _, target, *folders: recorder.note_written(os.fsdecode(target)),
    **dict.fromkeys(("tempfile.mkdtemp", "tempfile.mkstemp"), lambda recorder, path: recorder.private.append(path)),
    **dict.fromkeys(("os.putenv", "os.unsetenv"), lambda recorder, name, *_: recorder.note_assignment(name)),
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
    return any(f"{name}.".startswith(_HOUSEKEEPERS) for name in _callers())


def _is_users_wish() -> bool:
    """Libraries ask for much that differs from one process to the next and decides nothing, as does a copy of all."""
    with paused():
        *inner, last = _frames()
        if is_library_file(last.f_code.co_filename) and not _callers()[-1].startswith(_CONFIGURERS):
            return False
        is_wholesale = any(frame.f_code.co_name in ("__iter__", "copy") for frame in inner)
        return not (is_wholesale or _is_housekeeping())
