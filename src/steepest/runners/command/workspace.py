"""The private copy of a snapshot that a run works in.

It lies at the working folder's full path under a root of its own, with links to all that is beside and above that
folder, so `../data` is found. It serves one run after another: only what a run changed is copied again.
"""

import itertools
import os
import re
import shutil
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from steepest.errors import SteepestError
from steepest.runners.command import file_kinds
from steepest.runners.command.finished import Access
from steepest.runners.command.snapshot import (
    BYTES_FOR_EACH_FILE,
    Entry,
    EntryKind,
    Snapshot,
    copy_small_file,
    folder_pattern,
    is_real_folder,
    remove,
)

MOST_NEIGHBOURS = 1000  # A far folder that holds more, such as a cluster's /home, is not linked.
MOST_LARGE_BYTES = 20_000_000_000  # Without an overlay, so much large data is copied.
_WORK = "work"


class Workspace:
    """One working copy of `snapshot`, under the folder `root`."""

    def __init__(self, snapshot: Snapshot, root: Path) -> None:
        self.snapshot, self.root = snapshot, root
        self.folder = str(self.place_of(Path(snapshot.folder)))
        # A full path into one of these folders still leads to the real one.
        names = snapshot.names(EntryKind.SHARED) + snapshot.names(EntryKind.LEFT_OUT)
        self.unmoved = [path for name in names if os.path.isdir(path := os.path.join(snapshot.folder, name))]
        exceptions = "".join(f"(?!{folder_pattern(path)})" for path in self.unmoved)
        self._full_path = re.compile(exceptions + folder_pattern(snapshot.folder))
        self._folders: set[str] = set()
        self._files: dict[str, tuple[int, int]] = {}  # Each copy had this size and time before the run.
        self._surplus: list[str] = []

    @classmethod
    @contextmanager
    def claim(cls, snapshot: Snapshot, owner: str, is_covered: bool) -> Iterator["Workspace"]:
        """Take a workspace that no other run has, on any machine.

        Args:
            snapshot: What the workspace is a copy of.
            owner: Names the run. If it is killed, its next attempt takes the workspace back.
            is_covered: Whether an overlay covers the real folder. If not, native code could write to that through a
                link, so the workspace gets its own copy of each large file that can be written.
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
            workspace._fill(snapshot.entries if is_covered else snapshot.entries | _large_files(snapshot))
            yield workspace
        except BaseException:
            remove(root)
            raise
        finally:
            claim.unlink()

    def place_of(self, path: Path) -> Path:
        """Return where a full path lies under this workspace's root."""
        return self.root.joinpath(*path.parts[1:])

    def users_name(self, path: str) -> str:
        """Return a path as the user knows it: relative if it is in this copy of the working folder, or else full."""
        if (path + os.sep).startswith(self.folder + os.sep):
            return path[len(self.folder) + 1 :]
        root = os.path.join(self.root, "")
        return Path(self.snapshot.folder).anchor + path.removeprefix(root) if path.startswith(root) else path

    def moved(self, text: str) -> str:
        """Return the text with each full path into the working folder changed to lead into this copy."""
        if self.snapshot.folder not in text or not Path(self.snapshot.folder).name:
            return text
        return self._full_path.sub(lambda _: self.folder, text)

    def find_accesses(self, began: int) -> Iterator[Access]:
        """Yield the writes and reads, native ones too, that the file system has recorded since the time `began`."""
        waiting = [""]
        for folder in waiting:
            os.chmod(os.path.join(self.folder, folder), stat.S_IRWXU)
            for item in os.scandir(os.path.join(self.folder, folder)):
                name, status = folder + item.name, item.stat(follow_symlinks=False)
                if self._files.get(name) == (status.st_size, status.st_mtime_ns):
                    # `git status` reads every file, so that proves nothing of a README.
                    if status.st_atime >= began // 10**9 and not file_kinds.is_document(name):
                        yield Access("read", status.st_size, status.st_mtime_ns, name)
                elif not is_real_folder(status):
                    self._surplus.append(item.path)
                    if stat.S_ISREG(status.st_mode) and status.st_nlink == 1:
                        yield Access("write", -1, 0, name)
                elif item.name != "__pycache__":
                    waiting.append(name + os.sep)
                    if name not in self._folders:
                        self._surplus.append(item.path)

    def reset(self) -> list[str]:
        """Remove the changes that `find_accesses` met. New files beside the working folder go to their real places.

        Returns:
            Those real places.
        """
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

    def _fill(self, entries: dict[str, Entry]) -> None:
        os.makedirs(self.folder, exist_ok=True)
        for real, place, child in self._ancestors():
            names = set(os.listdir(real) if os.access(real, os.R_OK) else ()) - {child}
            if len(names) <= MOST_NEIGHBOURS or real == Path(self.snapshot.folder).parent:
                for name in names:
                    _link(place / name, real / name)
        for name, entry in entries.items():
            if entry.kind == EntryKind.FOLDER:
                Path(self.folder, name).mkdir(exist_ok=True)
                self._folders.add(name)
            elif entry.kind == EntryKind.COPIED:
                self._copy(name, entry)
            elif entry.kind != EntryKind.LEFT_OUT:
                remove(place := Path(self.folder, name))  # A run on another machine may have left a copy.
                _link(place, Path(self.folder, entry.target) if entry.target else Path(self.snapshot.folder, name))

    def _copy(self, name: str, entry: Entry) -> None:
        copy, status = self.folder + os.sep + name, None
        with suppress(FileNotFoundError):
            status = os.stat(copy)
        if status is None or status.st_mtime_ns != entry.changed:
            if self.snapshot.is_copied(name):
                # A path with a space or a quote in it could change the meaning of a script.
                can_move = file_kinds.is_code_or_configuration(name) and re.fullmatch(r"[\w/.~+@-]+", str(self.root))
                copy_small_file(os.path.join(self.snapshot.files, name), copy, self.moved if can_move else None)
            else:
                shutil.copy(os.path.join(self.snapshot.folder, name), copy)
            # This access time is older than the copy, so the next read renews it.
            os.utime(copy, ns=(self.snapshot.taken - 2 * 10**9, entry.changed))
            status = os.stat(copy)
        self._files[name] = status.st_size, status.st_mtime_ns

    def _ancestors(self) -> Iterator[tuple[Path, Path, str]]:
        """Yield each folder above the working folder, its place here, and the name of its child on the way down."""
        folder = Path(self.snapshot.folder)
        for real in folder.parents:
            yield real, self.place_of(real), folder.parts[len(real.parts)]


def remove_idle_workspaces(snapshot: Snapshot) -> None:
    """Remove the workspaces of a snapshot that no run has claimed."""
    for root in snapshot.home.glob(f"{_WORK}/*[0-9]"):
        with suppress(FileExistsError):
            root.with_suffix(".claim").touch(exist_ok=False)
            remove(root)
            root.with_suffix(".claim").unlink()


def _large_files(snapshot: Snapshot) -> dict[str, Entry]:
    """Return entries that copy all of a snapshot's large data that can be written, and link the rest."""
    entries, waiting, size = {}, snapshot.names(EntryKind.LINKED), 0
    for name in waiting:
        entries[name], real = Entry(EntryKind.LINKED), os.path.join(snapshot.folder, name)
        with suppress(FileNotFoundError, PermissionError):
            status = os.lstat(real)
            is_writable = status.st_mode & 0o222 and os.access(real, os.W_OK)
            if is_writable and is_real_folder(status):
                waiting += [os.path.join(name, child) for child in os.listdir(real)]
                entries[name] = Entry(EntryKind.FOLDER)
            elif is_writable and stat.S_ISREG(status.st_mode):
                entries[name] = Entry(EntryKind.COPIED, status.st_size, status.st_mtime_ns)
                size += status.st_size + BYTES_FOR_EACH_FILE
        if size > MOST_LARGE_BYTES:
            raise SteepestError(
                f"No overlay can guard the working folder here, and it holds over {MOST_LARGE_BYTES / 1e9:g} GB of "
                f"large files, such as {name}, which is too much to copy. Make them read-only (chmod -R a-w), or "
                "move them out of the folder and link to them."
            )
    return entries


def _link(place: Path, target: Path) -> None:
    """Make a link. Windows lets an ordinary account make junctions and hard links, but no symbolic links."""
    try:
        place.symlink_to(target, sys.platform == "win32" and target.is_dir())  # Looking could mount a disk.
    except OSError:
        with suppress(OSError):  # A script that needs the file will say so.
            if sys.platform == "win32" and target.is_dir():
                import _winapi

                _winapi.CreateJunction(str(target), str(place))
            else:
                place.hardlink_to(target)
