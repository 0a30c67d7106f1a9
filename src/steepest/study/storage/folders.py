"""Taking charge of an output folder without harming what others keep there."""

import json
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from steepest.errors import SteepestError
from steepest.files import STUDY_FILE, SUITE_FILE, safe_name, write_atomically

LOCK_FILE = ".steepest.lock"


def check_free(folder: Path, marker: str, exports: Collection[str]) -> None:
    """Refuse a folder that holds any of the `exports` but not the `marker` file, as they are then someone else's."""
    if folder.exists() and not folder.is_dir():
        raise SteepestError(f"{folder} is a file, not a folder.")
    taken = [name for name in (*exports, STUDY_FILE, SUITE_FILE) if (folder / name).exists()]
    if taken and marker not in taken:
        kind = "study" if marker == STUDY_FILE else "suite of studies"
        raise SteepestError(f"{folder} is not a {kind} but holds {', '.join(taken)}. Choose another folder.")


@contextmanager
def claim(folder: Path, patience: float = 1.0) -> Iterator[None]:
    """Be the folder's only writer, after waiting at most `patience` seconds for another.

    The system lets go of the lock however the process ends. A folder that was made for nothing is removed again.
    """
    lock = FileLock(folder / LOCK_FILE)
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=patience)
    except Timeout as error:
        raise SteepestError(f"Another study is running in {folder}. Wait for it, or choose another folder.") from error
    except OSError as error:
        raise SteepestError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from error
    try:
        yield
    finally:
        lock.release()
        with suppress(OSError):
            if made and set(os.listdir(folder)) <= {LOCK_FILE}:
                (folder / LOCK_FILE).unlink(missing_ok=True)
                for path in made:
                    path.rmdir()


def is_claimed(folder: Path) -> bool:
    """Tell whether a study is at work in the folder now."""
    try:
        if (folder / LOCK_FILE).exists():
            with FileLock(folder / LOCK_FILE, timeout=0):
                pass
    except OSError as error:  # A reader may not be allowed to open the lock.
        return isinstance(error, Timeout)
    return False


def suite_tasks(folder: Path) -> dict[str, Path]:
    """Return the folder of each task of a suite's latest command, or of each column of a reproduction, by name."""
    file = folder / SUITE_FILE
    if not file.exists():
        return {}
    try:
        return {name: folder / safe_name(name) for name in json.loads(file.read_bytes())["tasks"]}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise SteepestError(f"{file} is damaged, or is not steepest's ({error!r}).") from error


def set_suite_tasks(folder: Path, names: Iterable[str]) -> None:
    """Write the names of a suite's tasks to its folder."""
    write_atomically(folder / SUITE_FILE, json.dumps({"format": 1, "tasks": list(dict.fromkeys(names))}))
