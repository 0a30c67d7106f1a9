"""Logs how long the output and the script's files were at each step, so that each score can be given its step."""

import gc
import io
import json
import os
import sys
import time
import weakref
from contextlib import suppress
from typing import Any

STEP_LOG, OUTPUT, OUT = "marks.jsonl", "output.txt", "out"  # These are in the run's folder.
SCORE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".log", ".txt")
MOST_SEARCHES = 20  # A search for open files looks at every object, so a script that writes thousands gets few.


def process_rank() -> int:
    """Return this process's rank in distributed training, or 0."""
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdigit() else 0


class StepLog:
    """Appends a line to `STEP_LOG` in the run's folder whenever a file that may hold scores changes between steps."""

    def __init__(self, home: str) -> None:
        self.home = os.path.realpath(home)
        self.steps: int | None = None  # None until the first step.
        self.first_step = 0.0
        self.output, self.printed = os.path.join(self.home, OUTPUT), -1
        self.counted: dict[str, tuple[int, int]] = {}  # The bytes and lines of each file, at its last mark.
        self.opened: set[str] = set()  # The files that were opened for writing since the last step.
        self.handles: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self.followed: set[tuple[str, bool]] = set()  # Each file that was opened, and whether training had begun.
        self.is_search_due, self.searches = False, 0

    def now(self) -> dict[str, Any]:
        """Return the steps taken, and the seconds since the first one. Both are None before that."""
        if self.steps is None:
            return {"steps": None, "seconds": None}
        return {"steps": self.steps, "seconds": round(time.perf_counter() - self.first_step, 4)}

    def before_step(self, steps: int) -> None:
        """Log what the script wrote when it had taken `steps` steps, and count the step that follows."""
        if self.steps is None:
            self.steps, self.first_step = steps, time.perf_counter()
        self.mark()
        self.steps = steps + 1

    def mark(self, is_last: bool = False) -> None:
        """Log the size of each file that has changed, and at the end of the run that of the output."""
        if self.steps is None:
            return
        if (printed := os.stat(self.output).st_size) != self.printed or is_last:
            self.printed = printed
            self._write(OUTPUT, printed, 0)
        if (self.is_search_due and self.searches < MOST_SEARCHES) or (is_last and self.counted):
            self._find_open_files()
        opened, self.opened = self.opened, set()
        held = {path for handle, path in self.handles.items() if _flush(handle)} if self.handles else set()
        for path in opened | held:
            before = self.counted[path]
            if self._count(path) != before:
                self._write(path, *self.counted[path])

    def audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Follow the files that the script writes. This is a hook for `sys.addaudithook`."""
        if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            self._follow(arguments[0], is_appended=bool(arguments[2] & os.O_APPEND))
        elif event == "os.rename":
            self._follow(arguments[1], is_appended=False)

    def _follow(self, name: Any, is_appended: bool) -> None:
        if not isinstance(name, str | os.PathLike) or not str(name).endswith(SCORE_SUFFIXES):
            return
        path = os.path.realpath(name)
        if path.startswith(self.home + os.sep) and not path.startswith(os.path.join(self.home, OUT, "")):
            return
        # A script may write a header before it trains, and keep the file open only from its first score on.
        self.is_search_due |= (path, self.steps is not None) not in self.followed
        self.followed.add((path, self.steps is not None))
        if path not in self.counted or not is_appended:
            self.counted[path] = 0, 0
        self.opened.add(path)

    def _count(self, path: str) -> tuple[int, int]:
        """Return the file's bytes and lines. Only a table needs its lines, as a new column moves every row."""
        size, lines = self.counted[path]
        with suppress(OSError):
            if (new_size := os.stat(path).st_size) > size and path.endswith((".csv", ".tsv")):
                with open(path, "rb") as file:
                    file.seek(size)
                    lines += sum(line.endswith(b"\n") for line in file)
            self.counted[path] = new_size, lines
        return self.counted[path]

    def _find_open_files(self) -> None:
        """Find the files that the script keeps open, since they hold rows back in a buffer until they are flushed."""
        self.is_search_due, self.searches = False, self.searches + 1
        for handle in gc.get_objects():
            if type(handle) is io.TextIOWrapper or type(handle) is io.BufferedWriter:
                with suppress(AttributeError, TypeError, ValueError):  # It has no name, or is detached.
                    if not handle.closed and (path := os.path.realpath(handle.name)) in self.counted:
                        self.handles[handle] = path

    def _write(self, path: str, size: int, lines: int) -> None:
        if process_rank() == 0:
            mark = {"file": path, "size": size, "lines": lines, **self.now()}
            with open(os.path.join(self.home, STEP_LOG), "ab", buffering=0) as file:
                file.write(json.dumps(mark).encode() + b"\n")


def _flush(handle: Any) -> bool:
    """Flush a file, and return whether it is still open."""
    try:
        handle.flush()
    except (ValueError, OSError):
        return False
    return True
