"""What a script reads, the checkpoints that it loads, and the writes that it must not make."""

import json
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from steepest.identity.watcher import Watcher, paused
from steepest.runners.command.inside.orders import READS, Journal
from steepest.runners.command.inside.patching import when_imported, wrap
from steepest.runners.command.remedies import RESUMES

_LOADERS = {"torch": "load", "safetensors.torch": "load_file", "numpy": "load", "pickle": "load"}
# Audit events that change a file, and which of their arguments name it.
_WRITES = {
    **dict.fromkeys(("os.remove", "os.rmdir", "os.truncate", "shutil.rmtree"), (0,)),
    **{"os.rename": (0, 1), "os.link": (1,), "os.symlink": (1,)},
}


class Checkpoints:
    """A script that loads a file before its first step, and later writes it anew, has resumed from it."""

    def __init__(self, journal: Journal, began: int) -> None:
        self.journal, self.began, self.is_early = journal, began, True
        self.loaded: dict[str, int] = {}
        for module, function in _LOADERS.items():
            when_imported(module, partial(wrap, name=function, around=self._load))

    def _load(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        source = next(iter((*args, *kwargs.values())), None)
        path: Any = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
        is_file = self.is_early and isinstance(path, str | os.PathLike) and os.path.isfile(path)
        if is_file and (changed := os.stat(path).st_mtime_ns) < self.began:
            self.loaded[os.path.abspath(path)] = changed
        return original(*args, **kwargs)

    def check(self) -> None:
        for path, changed in self.loaded.items():
            if os.path.isfile(path) and os.stat(path).st_mtime_ns != changed:
                self.journal.refuse(RESUMES.format(f"it loaded {os.path.relpath(path)}, and then saved over it"))


class Reads(Watcher):
    """Only names what is read: the driver looks at it afterwards, as it is outside the run."""

    def __init__(self, channel: str) -> None:
        super().__init__()
        self.list, self.seen, self.reader = os.path.join(channel, READS), set[str](), 0
        self.is_compiling = lambda: False
        when_imported("torch", lambda torch: setattr(self, "is_compiling", torch.compiler.is_dynamo_compiling))

    def _read_variable(self, original: Callable[..., Any], environ: Any, name: Any) -> Any:
        """Without breaking the graph of a compiled model that reads one."""
        return original(environ, name) if self.is_compiling() else super()._read_variable(original, environ, name)

    def note(self, kind: str, name: str) -> None:
        if kind == "module":  # its file is noted
            return
        line = json.dumps([kind, name if kind == "variable" else os.path.abspath(name)]) + "\n"
        if line in self.seen:
            return
        with paused(), open(self.list, "a+") as file:
            if self.reader != os.getpid():  # a DataLoader forks new workers in each epoch
                self.reader = os.getpid()
                file.seek(0)
                self.seen.update(file)
            if line not in self.seen:
                self.seen.add(line)
                file.write(line)


def fence(journal: Journal, folder: str, allowed: list[str]) -> None:
    """A script that runs in a copy of the working folder can still reach the real one by its full path."""

    def check(path: Any) -> None:
        if not isinstance(path, str | bytes | os.PathLike):
            return
        real = os.path.realpath(os.fsdecode(path))
        places = [place for place in (*allowed, folder) if (real + os.sep).startswith(os.path.join(place, ""))]
        if places == [folder] and "__pycache__" not in real:
            journal.refuse(
                f"The script was about to change {real}. This system lets a study guard only what is reached by a "
                "relative path. Give the script a relative path, or {out}."
            )

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_TRUNC | os.O_APPEND):
            check(arguments[0])
        for index in _WRITES.get(event, ()):
            check(arguments[index])

    def save(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        check(args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("filename")))
        return original(*args, **kwargs)

    sys.addaudithook(audit)
    when_imported("torch", lambda torch: wrap(torch, "save", save))
    when_imported("safetensors.torch", lambda module: wrap(module, "save_file", save))
