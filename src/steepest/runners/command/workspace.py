"""The private copy of a snapshot that a run works in.

It lies at the working folder's full path under a root of its own, with links to all that is beside and above that
folder, so `../data` is found. It serves one run after another: only what a run changed is put right.
"""

import itertools
import os
import re
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from steepest.errors import SteepestError
from steepest.runners.command import file_kinds
from steepest.runners.command.snapshot import BYTES_FOR_EACH_FILE, Snapshot, copy_small_file, is_real_folder, remove

MOST_NEIGHBOURS = 1000  # A far folder that holds more, such as a cluster's /home, is not linked.
MOST_LARGE_BYTES = 20_000_000_000  # Without an overlay, so much large data is copied.
_WORK = "work"


@dataclass
class Traces:
    """What a run did in its workspace, by paths relative to the working folder."""

    written: list[str] = field(default_factory=list)
    # These are the reads that the file system has recorded, if it does so, and so include those of native code.
    read: dict[str, os.stat_result] = field(default_factory=dict)


class Workspace:
    def __init__(self, snapshot: Snapshot, root: Path) -> None:
        self.snapshot, self.root, self.contents = snapshot, root, snapshot.contents
        self.folder = str(self.place_of(Path(snapshot.folder)))
        self.unmoved = [os.path.join(snapshot.folder, name) for name in self.contents.shared]
        self.unmoved += [
            path for name in self.contents.left_out if os.path.isdir(path := os.path.join(snapshot.folder, name))
        ]
        exceptions = "".join(rf"(?!{re.escape(path)}(?![\w.-]))" for path in self.unmoved)
        self._full_path = re.compile(rf"(?<![\w.-]){exceptions}{re.escape(snapshot.folder)}(?![\w.+@~-])")
        self._missing = set(self.contents.copied)
        self._surplus: list[str] = []
        # Unread files have this access time. It is no later than their last change, so the next read renews it.
        self._unread = snapshot.taken // 10**9 - 1
        self._borrowed: dict[str, int] = {}  # Each large file that has a copy here has that copy's time.
        self._borrowed_folders: set[str] = set()

    @classmethod
    @contextmanager
    def claim(cls, snapshot: Snapshot, owner: str, is_covered: bool) -> Iterator["Workspace"]:
        """Take a workspace that no other run has, on any machine. A killed run's is taken back by its next attempt.

        Unless the real folder `is_covered` by an overlay, native code could write to it through a link. The workspace
        then has its own copy of each large file that can be written.
        """
        (snapshot.home / _WORK).mkdir(exist_ok=True)
        for number in itertools.count():
            root, claim = snapshot.home / _WORK / str(number), snapshot.home / _WORK / f"{number}.claim"
            with suppress(FileExistsError), claim.open("x", encoding="utf-8") as file:
                file.write(owner)
                break
            with suppress(FileNotFoundError):
                if claim.read_text("utf-8") == owner:
                    remove(root)
                    break
        try:
            workspace = cls(snapshot, root)
            if not root.exists():
                workspace._fill()
            workspace._link(is_covered)
            yield workspace
            workspace._fill()
        except BaseException:
            remove(root)
            raise
        finally:
            claim.unlink()

    def moved(self, text: str) -> str:
        """Return the text with each full path into the working folder changed to lead into this copy."""
        if self.snapshot.folder not in text or not Path(self.snapshot.folder).name:
            return text
        return self._full_path.sub(lambda _: self.folder, text)

    def traces(self, began: int) -> Traces:
        """Find what the run wrote, and what it was the first here to read. `reset` then removes what it wrote."""
        traces, self._missing = Traces(), set(self.contents.copied)
        copied, waiting = self.contents.copied, [""]
        known_folders = {*self.contents.folders, *self._borrowed_folders}
        while waiting:
            folder = waiting.pop()
            os.chmod(os.path.join(self.folder, folder), stat.S_IRWXU)
            for entry in os.scandir(os.path.join(self.folder, folder)):
                name, status = folder + entry.name, entry.stat(follow_symlinks=False)
                is_intact = name in copied and status.st_mtime == copied[name][1] and self._has_size(name, status)
                if is_intact or status.st_mtime_ns == self._borrowed.get(name):
                    self._missing.discard(name)
                    if status.st_atime >= began // 10**9:
                        traces.read[name] = status
                elif not is_real_folder(status):
                    self._surplus.append(entry.path)
                    if stat.S_ISREG(status.st_mode) and status.st_nlink == 1:
                        traces.written.append(name)
                elif entry.name != "__pycache__":
                    waiting.append(name + os.sep)
                    if name not in known_folders:
                        self._surplus.append(entry.path)
        return traces

    def reset(self) -> list[str]:
        """Remove what the run left. New files beside the working folder go to their real places, which it returns."""
        for path in self._surplus:
            remove(path)
        delivered = []
        for real, place, child in self._ancestors():
            for name in set(os.listdir(place)) - {child}:
                if not (place / name).is_symlink() and not os.path.lexists(real / name):
                    with suppress(OSError):
                        delivered.append(str(shutil.move(place / name, real / name)))
                remove(place / name)
        return delivered

    def _has_size(self, name: str, status: os.stat_result) -> bool:
        """A script's size differs if its paths have been moved."""
        return status.st_size == self.contents.copied[name][0] or file_kinds.is_script(name)

    def _fill(self) -> None:
        for name in "", *self.contents.folders:
            os.makedirs(os.path.join(self.folder, name), exist_ok=True)
        # A path with a space or a quote in it could change the meaning of a script.
        can_move_paths = re.fullmatch(r"[\w/.~+@-]+", str(self.root)) is not None
        files = str(self.snapshot.files)
        for name in self._missing:
            copy = os.path.join(self.folder, name)
            edit = self.moved if can_move_paths and file_kinds.is_script(name) else None
            copy_small_file(os.path.join(files, name), copy, edit)
            os.utime(copy, (self._unread, self.contents.copied[name][1]))

    def _link(self, is_covered: bool) -> None:
        for real, place, child in self._ancestors():
            names = set(os.listdir(real) if os.access(real, os.R_OK) else ()) - {child}
            if len(names) <= MOST_NEIGHBOURS or real == Path(self.snapshot.folder).parent:
                for name in names:
                    _link(place / name, real / name)
        large = dict.fromkeys(self.contents.linked) if is_covered else self._large_parts()
        for name, status in (large | dict.fromkeys(self.contents.shared)).items():
            real, place = Path(self.snapshot.folder, name), Path(self.folder, name)
            if status is None:
                remove(place)  # A run on another machine may have left a copy.
                _link(place, real)
            elif is_real_folder(status):
                place.mkdir(exist_ok=True)
                self._borrowed_folders.add(name)
            else:
                if not place.exists() or place.stat().st_mtime_ns != status.st_mtime_ns:
                    shutil.copy(real, place)
                    os.utime(place, ns=(self._unread * 10**9, status.st_mtime_ns))
                self._borrowed[name] = place.stat().st_mtime_ns
        for name, target in self.contents.aliases.items():
            _link(Path(self.folder, name), Path(self.folder, target))

    def _large_parts(self) -> dict[str, os.stat_result | None]:
        """Return each file and folder of the large data, parents first. Those that need no copy have no status."""
        parts: dict[str, os.stat_result | None] = {}
        waiting, size = list(self.contents.linked), 0
        for name in waiting:
            parts[name], real = None, os.path.join(self.snapshot.folder, name)
            with suppress(FileNotFoundError, PermissionError):
                status = os.lstat(real)
                is_writable = status.st_mode & 0o222 and os.access(real, os.W_OK)
                if is_writable and is_real_folder(status):
                    waiting += [os.path.join(name, child) for child in os.listdir(real)]
                if is_writable and (is_real_folder(status) or stat.S_ISREG(status.st_mode)):
                    parts[name], size = status, size + status.st_size + BYTES_FOR_EACH_FILE
            if size > MOST_LARGE_BYTES:
                raise SteepestError(
                    f"No overlay can guard the working folder here, and it holds over {MOST_LARGE_BYTES / 1e9:g} GB of "
                    f"large files, such as {name}, which is too much to copy. Make them read-only (chmod -R a-w), or "
                    "move them out of the folder and link to them."
                )
        return parts

    def _ancestors(self) -> Iterator[tuple[Path, Path, str]]:
        """Yield each folder above the working folder, its place here, and the name of its child on the way down."""
        folder = Path(self.snapshot.folder)
        for real in folder.parents:
            yield real, self.place_of(real), folder.parts[len(real.parts)]

    def place_of(self, path: Path) -> Path:
        return self.root.joinpath(*path.parts[1:])


def remove_idle_workspaces(snapshot_home: Path) -> None:
    for root in snapshot_home.glob(f"{_WORK}/*[0-9]"):
        with suppress(FileExistsError):
            root.with_suffix(".claim").touch(exist_ok=False)
            remove(root)
            root.with_suffix(".claim").unlink()


def _link(place: Path, target: Path) -> None:
    """Windows lets an ordinary account make junctions and hard links, but no symbolic links."""
    try:
        place.symlink_to(target, sys.platform == "win32" and target.is_dir())  # Looking could mount a disk.
    except OSError:
        with suppress(OSError):  # A script that needs the file will say so.
            if sys.platform == "win32" and target.is_dir():
                import _winapi

                _winapi.CreateJunction(str(target), str(place))
            else:
                place.hardlink_to(target)
