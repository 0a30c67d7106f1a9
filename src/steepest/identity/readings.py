"""What a file, a folder, a variable or the command line holds now, and whether that is still what a run read."""

import hashlib
import os
import stat
import sys
import time
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from pathlib import Path

from steepest.records import Reading

HASHED_BYTES = 2**28  # A larger file counts by its size and its time of change.


def still_holds(reading: Reading) -> bool:
    """Tell whether a run would now find the same in all that an earlier run read."""
    parts = [name.partition(":") for name in reading.names]
    if any(kind not in STATES for kind, _, _ in parts):  # Release 0.2 stored further kinds.
        return False
    return as_reading({f"{kind}:{name}": STATES[kind](name) for kind, _, name in parts}) == reading


def files_in(paths: Iterable[str | os.PathLike[str]]) -> list[str]:
    """Return these files, and all that is in these folders."""
    return [str(file) for path in map(Path, paths) for file in (sorted(path.rglob("*")) if path.is_dir() else [path])]


def file_states(files: Iterable[str]) -> dict[str, str]:
    """Return the state of each file, under a name such as "file:config.json"."""
    return {f"file:{file}": file_state(file) for file in files}


def digest_paths(paths: Iterable[str | os.PathLike[str]]) -> str:
    """Return a hash of these files, and of all the files in these folders."""
    return as_reading(file_states(files_in(paths))).digest


def as_reading(found: dict[str, str]) -> Reading:
    """Return the names of these inputs, with one hash of their states."""
    if not found:
        return Reading()
    return Reading(tuple(sorted(found)), hashlib.sha256(ascii(sorted(found.items())).encode()).hexdigest())


def file_state(path: str) -> str:
    """Return a hash of a file's content, so that undoing an edit gives the earlier state again."""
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


STATES: dict[str, Callable[[str], str]] = {
    "file": file_state,
    "folder": _folder,
    "command line": lambda _: ascii(sys.argv[1:]),
    "variable": lambda name: ascii(os.environ.get(name)),
}
