"""Notes what a script's process uses, so that the driver can tell later whether any of it has changed."""

import os
import re
import stat
from collections import Counter
from typing import Any

from steepest.identity.watching import ignored_folders, is_search_for_modules, source_of

MOST_ALIKE = 10  # Once a process has read so many files of one type in one folder, they count as one data set.
MOST_BYTES = 30_000_000  # The log is limited, as a DataLoader's new workers note the same files again in each epoch.
INDUCTOR_CACHE = os.sep + "torchinductor_"
_GIT = f"{os.sep}.git{os.sep}"
_LIBRARY = re.compile(r"(site|dist)-packages[/\\][^/\\]*")


class AccessLog:
    """Appends a record of kind, size, time and name for each thing that the process uses.

    Args:
        file: The log, which all of a run's processes share.
        ignored: The beginnings of further paths that are no inputs.
        caches: The beginnings of paths that are no inputs, unless they begin with one of `private`.
        private: The beginnings of the paths of the run's own folders.
    """

    def __init__(self, file: str, ignored: tuple[str, ...], caches: tuple[str, ...], private: tuple[str, ...]) -> None:
        self.descriptor = os.open(file, os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o600)
        self.ignored, self.caches, self.private = ignored_folders() + ignored, caches, private
        self.noted: set[tuple[str, str]] = set()
        self.alike: Counter[str] = Counter()
        self.is_full = False

    def note(self, kind: str, name: str, size: int = -1, changed: int = 0, key: str = "") -> None:
        """Append a record, unless one of this kind has been appended for the same `key`, which is by default `name`."""
        if (kind, key or name) not in self.noted:
            self.noted.add((kind, key or name))
            os.write(self.descriptor, os.fsencode(f"{kind} {size} {changed} {name}\0"))
            if len(self.noted) % 100 == 0:
                self.is_full = os.fstat(self.descriptor).st_size > MOST_BYTES

    def note_read(self, path: str) -> None:
        """Note a file that is about to be opened, even an absent one. Of a library, only the first file is noted."""
        path = source_of(os.path.abspath(path))
        pattern = "" if path.endswith((".py", ".so")) else pattern_of(path)
        if pattern and (self.is_full or self.alike[pattern] >= MOST_ALIKE):
            return
        library = _LIBRARY.search(path) if "-packages" in path else None
        kind, key = ("library", path[: library.end()]) if library else ("read", path)
        if (kind, key) in self.noted or (key.endswith("-info") if library else self._is_ignored(path)):
            return
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            if not library:
                self.note("read", path)
            return
        if stat.S_ISREG(status.st_mode):
            self.note(kind, path, status.st_size, status.st_mtime_ns, key)
            self.alike[pattern] += 1
            if pattern and not library and self.alike[pattern] == MOST_ALIKE:
                self.note("data", pattern)

    def note_listing(self, path: Any) -> None:
        """Note a folder that is about to be listed."""
        if isinstance(path, int) or self.is_full:
            return
        folder = os.path.abspath(os.fsdecode(path or "."))
        if not (self._is_ignored(folder + os.sep) or _LIBRARY.search(folder + os.sep) or is_search_for_modules()):
            self.note("listing", folder)

    def _is_ignored(self, path: str) -> bool:
        is_cache = path.startswith(self.caches) and not path.startswith(self.private)
        return is_cache or path.startswith(self.ignored) or _GIT in path or INDUCTOR_CACHE in path


def pattern_of(path: str) -> str:
    """Return the pattern for the files of this one's type in its folder, such as cats/*.jpg."""
    name, dot = path.rfind(os.sep) + 1, path.rfind(".")
    return f"{path[:name]}*{path[dot:] if dot > name else ''}"
