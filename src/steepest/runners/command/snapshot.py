"""Freezes the working folder and the environment variables once, so that every run of a study starts from the same."""

import json
import os
import secrets
import stat
import time
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from steepest.files import write_atomically
from steepest.identity.environment import is_live
from steepest.runners.command import file_kinds
from steepest.runners.command.file_kinds import LARGE_BYTES, OUTPUTS, SNAPSHOTS

MOST_BYTES = 1_000_000_000
BYTES_FOR_EACH_FILE = 8_000  # What an empty file is taken to cost, which limits the number of files too.
_MANIFEST = "snapshot.json"


@dataclass
class Contents:
    """What a folder holds, by paths relative to the working folder."""

    copied: dict[str, tuple[int, int]] = field(default_factory=dict)  # Each file has its size and its time in seconds.
    folders: list[str] = field(default_factory=list)  # Parents come before their children.
    linked: list[str] = field(default_factory=list)  # Large data and links that lead out are used where they are.
    aliases: dict[str, str] = field(default_factory=dict)  # These links lead to another place in the working folder.
    shared: list[str] = field(default_factory=list)  # Environments and caches are linked too, and never count.
    left_out: list[str] = field(default_factory=list)
    cost: int = 0  # in bytes
    has_code: bool = False

    def add(self, other: "Contents") -> None:
        self.copied |= other.copied
        self.folders += other.folders
        self.linked += other.linked
        self.aliases |= other.aliases
        self.shared += other.shared
        self.left_out += other.left_out
        self.cost += other.cost
        self.has_code |= other.has_code


@dataclass(frozen=True)
class Snapshot:
    """A frozen working folder. It holds the command line and variables, so only its owner can read it."""

    home: Path
    folder: str  # the user's working folder
    taken: int  # in nanoseconds
    settings: dict[str, Any]  # The command and whatever else decides a run, each under the name that a user knows.
    variables: dict[str, str]
    contents: Contents

    @property
    def files(self) -> Path:
        return self.home / "files"

    @classmethod
    def take(cls, folder: Path, study: Path, settings: dict[str, Any], wanted: Iterable[Path] = ()) -> "Snapshot":
        """Copy the small files of `folder` into `study`. The `wanted` paths are never left out."""
        for private in study / OUTPUTS, study / SNAPSHOTS:  # The first marks a study, which other snapshots leave out.
            private.mkdir(mode=0o700, parents=True, exist_ok=True)
            private.chmod(0o700)
        home = study / SNAPSHOTS / secrets.token_hex(4)
        variables = {name: value for name, value in os.environ.items() if not is_live(name)}
        snapshot = cls(home, str(folder), time.time_ns(), settings, variables, survey(folder, study, wanted))
        try:
            snapshot._copy_files()
            write_privately(home / _MANIFEST, json.dumps(vars(snapshot) | {"home": None}, default=vars))
        except BaseException:
            remove(home)
            raise
        return snapshot

    @classmethod
    def all_in(cls, study: Path) -> list["Snapshot"]:
        """Return a study's snapshots, beginning with the one that was used last."""
        manifests = sorted(study.glob(f"{SNAPSHOTS}/*/{_MANIFEST}"), key=lambda file: -file.stat().st_mtime_ns)
        stored = {file.parent: json.loads(file.read_bytes()) for file in manifests}
        return [
            cls(**fields | {"home": home, "contents": Contents(**fields["contents"])})
            for home, fields in stored.items()
        ]

    def mark_as_latest(self) -> None:
        os.utime(self.home / _MANIFEST, ns=(time.time_ns(),) * 2)

    def _copy_files(self) -> None:
        for name in "", *self.contents.folders:
            (self.files / name).mkdir(parents=True)
        files = str(self.files)
        for name in list(self.contents.copied):
            try:
                copy_small_file(os.path.join(self.folder, name), os.path.join(files, name))
            except (FileNotFoundError, PermissionError):  # It has just been removed, or the script cannot read it.
                del self.contents.copied[name]


def survey(folder: Path, study: Path, wanted: Iterable[Path] = ()) -> Contents:
    """Decide what a snapshot copies, links and leaves out."""
    wanted_paths = {str(place) for path in wanted for place in (path, *path.parents)}
    ours = {str(study / name) for name in (OUTPUTS, SNAPSHOTS, "results.json")}
    return _survey_folder(str(folder), "", wanted_paths, ours)


def _survey_folder(top: str, name: str, wanted: Collection[str], ours: Collection[str]) -> Contents:
    parts: dict[str, Contents] = {}
    cost, has_code = 0, False
    with os.scandir(os.path.join(top, name)) as scan:
        entries = sorted(scan, key=lambda entry: (not file_kinds.is_code(entry.name), entry.name))
    for entry in entries:
        part_name = os.path.join(name, entry.name)
        try:
            parts[part_name] = part = _survey_entry(top, part_name, entry, wanted, ours)
        except (FileNotFoundError, PermissionError):
            continue
        cost, has_code = cost + part.cost, has_code or part.has_code
        if cost > MOST_BYTES and name and not has_code:  # This is a data set, and the rest of it need not be walked.
            return Contents(linked=[name])

    for part_name in sorted(parts, key=lambda each: (parts[each].has_code, -parts[each].cost)):
        if cost > MOST_BYTES:
            cost -= parts[part_name].cost
            parts[part_name] = Contents(linked=[part_name])
    contents = Contents(folders=[name] if name else [])
    for part in parts.values():
        contents.add(part)
    return contents


def _survey_entry(
    top: str, name: str, entry: os.DirEntry[str], wanted: Collection[str], ours: Collection[str]
) -> Contents:
    is_folder = entry.is_dir()
    is_left_out = file_kinds.is_left_out(entry.path) if is_folder else file_kinds.is_log(name)
    if entry.path in ours or (is_left_out and entry.path not in wanted):
        return Contents(left_out=[name])
    if is_folder and file_kinds.is_shared(entry.path):
        return Contents(shared=[name])
    if entry.is_symlink():
        target = Path(os.path.realpath(entry.path))
        if target.is_relative_to(top):
            return Contents(aliases={name: str(target.relative_to(top))})
        return Contents(linked=[name])
    if is_folder:
        return _survey_folder(top, name, wanted, ours)
    status = entry.stat()
    if not stat.S_ISREG(status.st_mode) or status.st_size >= LARGE_BYTES:
        return Contents(linked=[name])
    stamp = status.st_size, int(status.st_mtime)
    return Contents({name: stamp}, cost=status.st_size + BYTES_FOR_EACH_FILE, has_code=file_kinds.is_code(name))


def copy_small_file(source: str, copy: str, edit: Callable[[str], str] | None = None) -> None:
    """Make a copy that only its owner can use. It takes far fewer system calls than `shutil` does."""
    with open(source, "rb", buffering=0) as file:
        content, mode = file.readall(), 0o600 | os.fstat(file.fileno()).st_mode & stat.S_IXUSR
    with open(copy, "wb", opener=partial(os.open, mode=mode)) as file:
        file.write(content if edit is None else os.fsencode(edit(os.fsdecode(content))))


def write_privately(file: Path, content: str | bytes) -> None:
    """The file's mode protects it even if it is copied out of its private folder."""
    write_atomically(file, content)
    file.chmod(0o600)


def is_real_folder(status: os.stat_result) -> bool:
    """Whether `lstat` found a folder, and not one of Windows' junctions."""
    return stat.S_ISDIR(status.st_mode) and not getattr(status, "st_reparse_tag", 0)


def remove(path: str | Path) -> None:
    """Remove a file or a folder, even one that was left read-only. Links are never followed."""
    if not os.path.lexists(path):
        return
    if not is_real_folder(os.lstat(path)):
        os.unlink(path)
        return
    os.chmod(path, stat.S_IRWXU)
    for name in os.listdir(path):
        remove(os.path.join(path, name))
    os.rmdir(path)
