"""Freezes the working folder and the environment variables once, so that every run of a study starts from the same."""

import json
import os
import re
import secrets
import stat
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from steepest.files import write_atomically
from steepest.identity.environment import is_live
from steepest.runners.command import file_kinds
from steepest.runners.command.file_kinds import OUTPUTS, SNAPSHOTS

LARGE_BYTES, MOST_BYTES = 10_000_000, 1_000_000_000  # These limit one copied file, and all of them together.
BYTES_FOR_EACH_FILE = 8_000  # An empty file is taken to cost so much, which limits the number of files too.
_MANIFEST = "snapshot.json"


class EntryKind(StrEnum):
    """What a snapshot makes of a file or a folder."""

    COPIED = auto()
    FOLDER = auto()
    LEFT_OUT = auto()
    LINKED = auto()  # Large data, and links that lead out of the working folder, are used where they are.
    SHARED = auto()  # Environments and caches are used where they are too, and are never inputs.
    ALIAS = auto()  # This link leads to another place in the working folder.


class Entry(NamedTuple):
    """One file or folder of a snapshot."""

    kind: EntryKind
    size: int = 0
    changed: int = 0  # A copy has this time, in nanoseconds. It is a whole second, which every file system can store.
    target: str = ""  # An alias leads here.


@dataclass(frozen=True)
class Snapshot:
    """A frozen working folder. It holds the command line and variables, so only its owner can read it."""

    home: Path  # The snapshot is stored here.
    folder: str  # This is the user's working folder.
    taken: int  # This time is in nanoseconds.
    settings: dict[str, Any]  # The command, and whatever else decides a run, is under the name that a user knows.
    variables: dict[str, str]
    entries: dict[str, Entry]  # The paths are relative to the working folder, and parents come before their children.

    @property
    def files(self) -> Path:
        """The folder that holds the copied files."""
        return self.home / "files"

    def names(self, kind: EntryKind) -> list[str]:
        """Return the relative paths of the entries of one kind."""
        return [name for name, entry in self.entries.items() if entry.kind == kind]

    def is_copied(self, name: str) -> bool:
        """Return whether the snapshot holds a copy of the file at this relative path."""
        return name in self.entries and self.entries[name].kind == EntryKind.COPIED

    @classmethod
    def take(cls, folder: Path, study: Path, settings: dict[str, Any], wanted: Iterable[Path] = ()) -> "Snapshot":
        """Copy the small files of `folder` into the folder `study`. The `wanted` paths are never left out."""
        for private in study / OUTPUTS, study / SNAPSHOTS:  # The first marks a study, which other snapshots leave out.
            private.mkdir(mode=0o700, parents=True, exist_ok=True)
            private.chmod(0o700)
        home = study / SNAPSHOTS / secrets.token_hex(4)
        variables = {name: value for name, value in os.environ.items() if not is_live(name)}
        snapshot = cls(home, str(folder), time.time_ns(), settings, variables, survey(folder, study, wanted))
        try:
            for name in "", *snapshot.names(EntryKind.FOLDER):
                (snapshot.files / name).mkdir(parents=True)
            for name in snapshot.names(EntryKind.COPIED):
                try:
                    copy_small_file(os.path.join(folder, name), os.path.join(home, "files", name))
                except (FileNotFoundError, PermissionError):  # It has just been removed, or the script cannot read it.
                    del snapshot.entries[name]
            write_privately(home / _MANIFEST, json.dumps(vars(snapshot), default=str))
        except BaseException:
            remove(home)
            raise
        return snapshot

    @classmethod
    def load(cls, home: Path) -> "Snapshot":
        """Return the snapshot that is stored in `home`. It follows a working folder that has moved with it."""
        fields = json.loads((home / _MANIFEST).read_bytes())
        old_folder, old_home = Path(fields["folder"]), Path(fields["home"])
        if not old_folder.exists() and old_home.is_relative_to(old_folder):
            inner = old_home.relative_to(old_folder).parts
            if home != old_home and home.parts[-len(inner) :] == inner:
                _replace_folder(home.glob("*.json"), old_folder, home.parents[len(inner) - 1])
                fields = json.loads((home / _MANIFEST).read_bytes())
        entries = {name: Entry(*entry) for name, entry in fields["entries"].items()}
        return cls(**fields | {"home": home, "entries": entries})


def folder_pattern(folder: str) -> str:
    """Return a regular expression that finds a folder's full path in a text, but not that of `folder.old`."""
    return rf"(?<![\w.-]){re.escape(folder)}(?![\w.+@~-])"


def _replace_folder(json_files: Iterable[Path], old: Path, new: Path) -> None:
    old_text, new_text = (json.dumps(str(folder))[1:-1] for folder in (old, new))
    for file in list(json_files):
        write_privately(file, re.sub(folder_pattern(old_text), lambda _: new_text, file.read_text("utf-8")))


def survey(folder: Path, study: Path, wanted: Iterable[Path] = ()) -> dict[str, Entry]:
    """Decide what a snapshot of `folder` copies, links and leaves out. The `wanted` paths are never left out."""
    wanted_paths = {str(place) for path in wanted for place in (path, *path.parents)}
    ours = {str(study / name) for name in (OUTPUTS, SNAPSHOTS, "results.json")}

    def survey_item(name: str, item: os.DirEntry[str]) -> dict[str, Entry]:
        is_left_out = file_kinds.is_left_out(item.path) if item.is_dir() else file_kinds.is_log(name)
        if item.path in ours or (is_left_out and item.path not in wanted_paths):
            return {name: Entry(EntryKind.LEFT_OUT)}
        if item.is_dir() and file_kinds.is_shared(item.path):
            return {name: Entry(EntryKind.SHARED)}
        if item.is_symlink() and (target := Path(os.path.realpath(item.path))).is_relative_to(folder):
            return {name: Entry(EntryKind.ALIAS, target=str(target.relative_to(folder)))}
        if item.is_dir(follow_symlinks=False):
            return survey_folder(name)
        if item.is_file(follow_symlinks=False) and (status := item.stat()).st_size < LARGE_BYTES:
            return {name: Entry(EntryKind.COPIED, status.st_size, int(status.st_mtime) * 10**9)}
        return {name: Entry(EntryKind.LINKED)}

    def survey_folder(name: str) -> dict[str, Entry]:
        parts: dict[str, dict[str, Entry]] = {}
        cost, has_code = 0, False
        for item in sorted(os.scandir(folder / name), key=lambda item: (not file_kinds.is_code(item.name), item.name)):
            child = os.path.join(name, item.name)
            with suppress(FileNotFoundError, PermissionError):
                parts[child] = survey_item(child, item)
                cost, has_code = cost + _cost(parts[child]), has_code or _has_code(parts[child])
            if cost > MOST_BYTES and name and not has_code:  # This is a data set, and the rest need not be walked.
                return {name: Entry(EntryKind.LINKED)}

        if cost > MOST_BYTES:  # The costliest data is linked first, and code last.
            for child in sorted(parts, key=lambda child: (_has_code(parts[child]), -_cost(parts[child]))):
                if cost > MOST_BYTES and (saved := _cost(parts[child])):
                    parts[child], cost = {child: Entry(EntryKind.LINKED)}, cost - saved
        entries = {path: entry for part in parts.values() for path, entry in part.items()}
        return {name: Entry(EntryKind.FOLDER)} | entries if name else entries

    return survey_folder("")


def _cost(entries: dict[str, Entry]) -> int:
    return sum(entry.size + BYTES_FOR_EACH_FILE for entry in entries.values() if entry.kind == EntryKind.COPIED)


def _has_code(entries: dict[str, Entry]) -> bool:
    return any(entry.kind == EntryKind.COPIED and file_kinds.is_code(name) for name, entry in entries.items())


def copy_small_file(source: str, copy: str, edit: Callable[[str], str] | None = None) -> None:
    """Make a copy that only its owner can use, with `edit` applied. It takes far fewer system calls than `shutil`."""
    with open(source, "rb", buffering=0) as file:
        content, mode = file.readall(), 0o600 | os.fstat(file.fileno()).st_mode & stat.S_IXUSR
    with open(copy, "wb", opener=partial(os.open, mode=mode)) as file:
        file.write(content if edit is None else os.fsencode(edit(os.fsdecode(content))))


def write_privately(file: Path, content: str | bytes) -> None:
    """Write a file that only its owner can read, even if it is copied out of its private folder."""
    write_atomically(file, content)
    file.chmod(0o600)


def is_real_folder(status: os.stat_result) -> bool:
    """Return whether `lstat` found a folder, and not one of Windows' junctions."""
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
