"""A copy of the working folder to run in, where the system allows no overlay.

It is made once for a study. After a run, only what the run changed is put right.
"""

import os
import shutil
import stat
from collections.abc import Collection, Iterator
from pathlib import Path

from steepest.errors import SteepestError
from steepest.files import STUDY_FILE


class Mirror:
    """`folder` is copied to the same path under `root`. All beside and above it is linked, so `../data` is found."""

    def __init__(self, folder: Path, root: Path, hidden: Collection[Path], linked: Collection[Path]) -> None:
        self.folder, self.root, self.hidden, self.linked = folder, root, hidden, linked
        self.copied: dict[Path, tuple[int, int]] = {}

    def place_of(self, path: Path) -> Path:
        return self.root.joinpath(*path.parts[1:])

    def refresh(self) -> None:
        due = list(self._compare(Path(self.folder.anchor)))
        needed = sum(self.copied[path][0] for path in due)
        if needed > shutil.disk_usage(self.root).free:
            raise SteepestError(
                f"To guard the files in {self.folder}, this system needs a copy of them, and the disk has no room for "
                f"{needed / 1e9:.1f} GB. Move the data elsewhere, and leave a link to it."
            )
        for path in due:
            shutil.copy2(path, self.place_of(path))

    def rescue(self, destination: Path) -> list[Path]:
        """Keep the old content of real files that have changed: by the user, or by native code with a full path."""
        rescued = []
        for path, stamp in self.copied.items():
            kept = destination / path.relative_to(self.folder)
            if (
                _stamp(path) != stamp == _stamp(self.place_of(path))
                and not kept.exists()
                and STUDY_FILE not in path.name
            ):
                kept.parent.mkdir(parents=True, exist_ok=True)
                self.place_of(path).rename(kept)
                rescued.append(path)
        return rescued

    def _compare(self, real: Path) -> Iterator[Path]:
        """Set a folder's copy right, but for the files to be copied, which it yields."""
        copy = self.place_of(real)
        if copy.is_symlink() or not copy.is_dir():
            remove(copy)
            copy.mkdir(parents=True)
        names = set(os.listdir(real)) if os.access(real, os.R_OK) else set()
        if real in self.folder.parents:
            names.add(self.folder.parts[len(real.parts)])
        for name in set(os.listdir(copy)) - names:
            remove(copy / name)
        for path in (real / name for name in names):
            place, is_inside = self.place_of(path), path.is_relative_to(self.folder)
            if path in self.hidden and is_inside:
                remove(place)
            elif is_inside and path.is_symlink():
                target = Path(os.path.realpath(path))
                _link(place, self.place_of(target) if target.is_relative_to(self.folder) else target)
            elif self.folder.is_relative_to(path) or (is_inside and path.is_dir() and path not in self.linked):
                yield from self._compare(path)
            elif is_inside and os.access(path, os.R_OK) and (stamp := _stamp(path)):
                self.copied[path] = stamp
                if _stamp(place) != stamp:
                    remove(place)
                    yield path
            else:
                _link(place, path)


def remove(path: Path) -> None:
    """Even folders that were left read-only. Links are never followed."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    path.chmod(stat.S_IRWXU)
    for part in path.iterdir():
        remove(part)
    path.rmdir()


def _link(place: Path, target: Path) -> None:
    if not place.is_symlink() or place.readlink() != target:
        remove(place)
        place.symlink_to(target)


def _stamp(path: Path) -> tuple[int, int] | None:
    """Of a plain file."""
    try:
        status = path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return (status.st_size, status.st_mtime_ns) if stat.S_ISREG(status.st_mode) else None
