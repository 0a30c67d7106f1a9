"""What a study's runs have used, and whether any of it has changed.

An input is frozen or live. The snapshot's own files and variables are frozen: they cannot change under a run, so a
change to their originals only means that the same command starts anew. All else is live: it is used where it is, and a
change to it stops the study. A data set is one input, which a pattern such as `cats/*.jpg` names.
"""

import itertools
import json
import os
import re
import shutil
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from steepest.identity.environment import installed, is_live
from steepest.identity.readings import file_state, files_in
from steepest.runners.command import file_kinds
from steepest.runners.command.finished import Access, read_if_there
from steepest.runners.command.inside.reads import pattern_of
from steepest.runners.command.snapshot import LARGE_BYTES, EntryKind, Snapshot, survey, write_privately

MOST_LINKED_FILES = 10_000  # A link may lead to a whole disk, so only so many files are looked at for large data.
MOST_DIGESTS = 100  # Further data files are known by their size and time alone.
COMMAND = "the command"  # This is its name among a snapshot's settings.
_FILE = "inputs.json"
_ABSENT = [-1, 0]
_STARTS_A_STUDY = re.compile(r"steepest\s+(compare|resume)")
# Native code reads these unseen.
_ALWAYS_COUNTED = re.compile(r"PYTHON(PATH|HASHSEED|OPTIMIZE)|(CUBLAS|CUDNN|PYTORCH|XLA)_.*|NVIDIA_TF32_OVERRIDE")
# Libraries read or set these, to no effect on training. Of PATH, only the Python that it finds counts.
_NEVER_COUNTED = re.compile(r"PATH|WANDB_.*|.*_CACHE_DIR|KMP_.*|CUDA_MODULE_LOADING|LANG(UAGE)?|LC_.*|(?i:.*_proxy)")


@dataclass
class Inputs:
    """What the runs on one snapshot have used so far. A path is relative to the working folder, if it lies in that."""

    snapshot: Snapshot
    is_settled: bool = False  # Until a run has reached its end, anything might be an input.
    frozen: set[str] = field(default_factory=set)  # These were read, or looked for, in the copy.
    variables: set[str] = field(default_factory=set)
    live: dict[str, list[int]] = field(default_factory=dict)  # Each of these was first found with this size and time.
    digests: dict[str, str] = field(default_factory=dict)  # These let an edit to a small live file be undone.
    libraries: dict[str, str] = field(default_factory=dict)  # A path such as site-packages/torch held this version.
    written: set[str] = field(default_factory=set)  # These are the runs' outputs, and the folders above them.

    @classmethod
    def start(cls, snapshot: Snapshot, named: Iterable[Path], reads: Sequence[Path]) -> "Inputs":
        """Begin with what native code may read: large data, the files `named` by the command, and all of `reads`."""
        inputs, now = cls(snapshot), time.time_ns()
        paths = [*map(str, named), *files_in(reads)]
        for top in map(inputs._full_path, snapshot.names(EntryKind.LINKED)):
            under = (os.path.join(folder, name) for folder, _, names in os.walk(top) for name in names)
            large = (path for path in itertools.islice(under, MOST_LINKED_FILES) if _stamp(path)[0] >= LARGE_BYTES)
            paths += [path for path in (top, *large) if not (file_kinds.is_checkpoint(path) or file_kinds.is_log(path))]
        names = [inputs._relative(path) for path in paths if os.path.isfile(path)]
        for name in names:
            if snapshot.is_copied(name):
                inputs.frozen.add(name)
            else:
                inputs._add_live(name, _stamp(inputs._full_path(name)), now)
        listed = {inputs._relative(folder) for place in reads for folder, _, _ in os.walk(place)}
        inputs._add_data_sets(_patterns_in(listed, names), now)
        inputs.save()
        return inputs

    @classmethod
    def load(cls, snapshot: Snapshot) -> "Inputs":
        """Return what is known of a snapshot's inputs."""
        stored = json.loads(read_if_there(snapshot.home / _FILE) or "{}")
        stored.update({name: set(value) for name, value in stored.items() if isinstance(value, list)})
        return cls(snapshot, **stored)

    def save(self) -> None:
        """Keep this in the snapshot's folder."""
        fields = {name: value for name, value in vars(self).items() if name != "snapshot"}
        write_privately(self.snapshot.home / _FILE, json.dumps(fields, default=list))

    def add(self, accesses: list[Access], began: int) -> list[str]:
        """Add what a run that `began` at this time used. Return what it found different from what earlier runs did."""
        accesses = list(map(self._follow_alias, accesses))
        names: dict[str, set[str]] = defaultdict(set)
        for access in accesses:
            names[access.kind].add(access.name)
        self.variables |= names["variable"]
        self.written |= _with_parents(map(self._relative, names["write"]))
        if not self.is_settled:  # A file that the command names may be an output. If it was read too, it comes back.
            self.frozen -= names["write"]
        changes = [self._add_library(read, began) for read in accesses if read.kind == "library"]
        changes += [self._add_read(read, began) for read in accesses if read.kind == "read"]
        found = {read.name for read in accesses if read.kind == "read" and read.size >= 0}
        inputs = [name for name in found if name in self.frozen or self._relative(name) in self.live]
        self._add_data_sets(names["data"] | _patterns_in(names["listing"], inputs), began)
        return list(filter(None, changes))

    def live_changes(self) -> list[str]:
        """Return what has changed of the files and libraries that runs use where they are."""
        changes = [
            f"{name} {'is new' if known == _ABSENT else 'is gone' if now == _ABSENT else 'has changed'}"
            for name, known in self.live.items()
            if (now := _stamp(self._full_path(name))) != known and not (self._is_output(name) or self._is_undone(name))
        ]
        versions = {known: _version(path) for path, known in self.libraries.items() if _version(path) != known}
        return changes + [f"{known} is now {now or 'gone'}" for known, now in versions.items()]

    def changes(self, study: Path) -> list[str]:
        """Return all that would make a run differ if it started from the working folder and variables as they are."""
        return list(dict.fromkeys([*self._changed_files(study), *self._changed_variables(), *self.live_changes()]))

    def _follow_alias(self, access: Access) -> Access:
        """Name what was read through a link within the working folder by the place where the snapshot has it."""
        for path in _with_parents([access.name]):
            entry = self.snapshot.entries.get(path)
            if entry and entry.kind == EntryKind.ALIAS and access.kind in ("read", "listing", "data"):
                return access._replace(name=os.path.normpath(entry.target + access.name.removeprefix(path)))
        return access

    def _add_read(self, read: Access, began: int) -> str | None:
        name, stamp = self._relative(read.name), [read.size, read.changed]
        if self.snapshot.is_copied(read.name):
            if read.changed == self.snapshot.entries[name].changed:  # Otherwise the run has read its own version.
                self.frozen.add(name)
        elif self._is_in_copy(read.name):
            if stamp == _ABSENT and name not in self.written:  # The script has looked for an optional file.
                self.frozen.add(name)
        elif name not in self.live:
            self._add_live(name, stamp, began)
        elif stamp != self.live[name] and name not in self.written and not self._is_output(name):
            return None if stamp == _stamp(self._full_path(name)) and self._is_undone(name) else f"{name} has changed"
        return None

    def _add_live(self, name: str, stamp: list[int], began: int) -> None:
        now = _stamp(path := self._full_path(name))
        is_temporary = stamp != now and _ABSENT in (stamp, now)
        # Native code may have made it for this run, and may make it again for the next.
        is_fresh = began < stamp[1] <= time.time_ns() and not file_kinds.is_code(name)
        if not (is_temporary or is_fresh):
            self.live[name] = stamp
            is_worth_hashing = file_kinds.is_code_or_configuration(name) or len(self.digests) < MOST_DIGESTS
            if is_worth_hashing and stamp == now and stamp[0] < LARGE_BYTES and os.path.isfile(path):
                self.digests[name] = file_state(path)

    def _add_data_sets(self, patterns: Iterable[str], began: int) -> None:
        for pattern in patterns:
            if self._is_in_copy(pattern):
                self.frozen.add(pattern)
            elif (name := self._relative(pattern)) not in self.live:
                self._add_live(name, _stamp(self._full_path(name)), began)

    def _add_library(self, read: Access, began: int) -> str | None:
        """Add the library from which a process has read a first file. Without a distribution, that file counts."""
        path = self._full_path(read.name)
        site, separator, rest = path.partition("-packages" + os.sep)
        library = site + separator + re.split(r"\W", rest)[0]
        if (version := _version(library)) is None:
            return self._add_read(read._replace(name=path), began)
        if [read.size, read.changed] != _stamp(path):
            return f"{version} was installed while a run used {os.path.basename(library)}"
        self.libraries.setdefault(library, version)
        return None

    def _changed_files(self, study: Path) -> Iterator[str]:
        then, now = self.snapshot.entries, survey(Path(self.snapshot.folder), study)
        unseen, used_folders = self._read_unseen(), {"", *map(os.path.dirname, self.frozen)}
        for name, entry in (now | then).items():
            path = self._full_path(name)
            is_read = name in self.frozen or (pattern_of(name) in self.frozen and name not in self.written)
            is_read |= not (self.is_settled or file_kinds.is_document(name))
            # A script may look for an optional configuration file. New JSON files are mostly results.
            is_optional = file_kinds.is_configuration(name) and not name.endswith(".json") and name not in self.written
            if name not in then and entry.kind not in (EntryKind.LEFT_OUT, EntryKind.SHARED):
                if is_read or (is_optional and os.path.dirname(name) in used_folders):
                    yield f"{name} is new"
            elif entry.kind == EntryKind.COPIED and not os.path.isfile(path):
                if is_read:
                    yield f"{name} is gone"
            elif entry.kind == EntryKind.COPIED and (is_read or name in unseen):
                if file_state(path) != file_state(os.path.join(self.snapshot.files, name)):
                    yield f"{name} has changed"
            elif (
                entry.kind == EntryKind.ALIAS and now.get(name) != entry and entry.target in _with_parents(self.frozen)
            ):
                yield f"{name} leads elsewhere"

    def _changed_variables(self) -> Iterator[str]:
        """A shell, and code that works on a copy of the variables, read them unseen. So naming one counts too."""
        then, shell_scripts = self.snapshot.variables, list(filter(file_kinds.is_shell_script, self._read_unseen()))
        scripts = filter(file_kinds.is_code_or_configuration, filter(self.snapshot.is_copied, self.frozen))
        shell_words = self._words_in(shell_scripts)
        counted = self.variables | shell_words | self._words_in(scripts)
        for program in shell_words & {"python", "python3", "torchrun", "accelerate"}:
            if shutil.which(program, path=then.get("PATH")) != shutil.which(program):
                yield f"PATH leads to another {program}"
        for name in sorted({name for name, _ in then.items() ^ os.environ.items()}):
            is_read = not self.is_settled or name in counted or _ALWAYS_COUNTED.fullmatch(name)
            if is_read and not (is_live(name) or _NEVER_COUNTED.fullmatch(name)):
                yield f"the variable {name} has changed"

    def _read_unseen(self) -> set[str]:
        """Return the files that a shell may read unseen. A script that starts the study is no part of it."""
        names = [
            name for name in self.snapshot.names(EntryKind.COPIED) if name not in self.written or name in self.frozen
        ]
        unseen = set(filter(file_kinds.is_configuration, names))
        for name in filter(file_kinds.is_shell_script, names):
            if name in self.frozen or not _STARTS_A_STUDY.search(self._text(name)):
                unseen.add(name)
        return unseen

    def _words_in(self, scripts: Iterable[str]) -> set[str]:
        """Return the words in the command and in these files, other than the ends of paths."""
        texts = [*self.snapshot.settings.get(COMMAND, ()), *map(self._text, scripts)]
        return {word for text in texts for word in re.findall(r"(?<![\w/.])\w+", text)}

    def _text(self, name: str) -> str:
        return (self.snapshot.files / name).read_text("utf-8", "replace")

    def _is_in_copy(self, name: str) -> bool:
        """Return whether a run that uses this path stays in its copy, and follows no link to large data."""
        entries = filter(None, map(self.snapshot.entries.get, _with_parents([name])))
        return not (os.path.isabs(name) or any(entry.kind == EntryKind.LINKED for entry in entries))

    def _is_output(self, name: str) -> bool:
        """Return whether runs write to this live file or data set. One of the snapshot's they write only in a copy."""
        real = self._relative(os.path.realpath(self._full_path(name)))
        is_written = real in self.written or (name == pattern_of(name) and real in map(pattern_of, self.written))
        return is_written and name not in self.snapshot.entries

    def _is_undone(self, name: str) -> bool:
        return name in self.digests and file_state(self._full_path(name)) == self.digests[name]

    def _relative(self, path: str) -> str:
        return "" if path == self.snapshot.folder else path.removeprefix(os.path.join(self.snapshot.folder, ""))

    def _full_path(self, name: str) -> str:
        return os.path.join(self.snapshot.folder, name)


def _patterns_in(listed: Collection[str], inputs: Iterable[str]) -> set[str]:
    """Return the data sets that these inputs, or the folders above them, belong to in the folders that were listed."""
    data = _with_parents(name for name in inputs if not file_kinds.is_code(name))
    return {pattern_of(name) for name in data if os.path.dirname(name) in listed} - {"*"}


def _with_parents(paths: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for path in paths:
        while path not in found:
            found.add(path)
            path = os.path.dirname(path)
    return found


def _stamp(path: str) -> list[int]:
    """Return a file's size and time. A data set has a sum over its files and folders, and their latest time."""
    with suppress(OSError):
        if path != pattern_of(path):
            status = os.stat(path)
            return [status.st_size, status.st_mtime_ns]
        items = [item for item in os.scandir(os.path.dirname(path)) if pattern_of(item.path) == path]
        files = [_stamp(item.path) for item in items if item.is_file() and not file_kinds.is_log(item.name)]
        folders = [item for item in items if item.is_dir() and not file_kinds.is_left_out(item.path)]
        return [sum(map(sum, files)) + len(folders), max((changed for _, changed in files), default=0)]
    return _ABSENT


def _version(library: str) -> str | None:
    return installed(os.path.dirname(library)).get(os.path.basename(library))
