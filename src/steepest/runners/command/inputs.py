"""What a study's runs have used, and whether any of it has changed.

The snapshot's own files and variables cannot change under a run, so a change to their originals only means that the
same command starts anew. All else is used where it is, and a change to that stops the study.
"""

import filecmp
import hashlib
import itertools
import json
import os
import re
import shutil
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from steepest.identity.environment import installed, is_live
from steepest.runners.command import file_kinds
from steepest.runners.command.file_kinds import LARGE_BYTES
from steepest.runners.command.inside.files import pattern_of
from steepest.runners.command.launching import Access
from steepest.runners.command.snapshot import Snapshot, survey, write_privately

MOST_LINKED_FILES = 10_000  # A link may lead to a whole disk, so only so many files are looked at for large data.
MOST_DIGESTS = 100  # Further data files are known by their size and time alone.
COMMAND = "the command"  # This is its name among a snapshot's settings.
_FILE = "inputs.json"
_ABSENT = [-1, 0]
_STARTS_A_STUDY = re.compile(rb"steepest\s+(compare|resume)")
# Native code reads these unseen.
_ALWAYS_COUNTED = re.compile(r"PYTHON(PATH|HASHSEED|OPTIMIZE)|(CUBLAS|CUDNN|PYTORCH|XLA)_.*|NVIDIA_TF32_OVERRIDE")
# Libraries read or set these, to no effect on training. Of PATH, only the Python that it finds counts.
_NEVER_COUNTED = re.compile(r"PATH|WANDB_.*|.*_CACHE_DIR|KMP_.*|CUDA_MODULE_LOADING|LANG(UAGE)?|LC_.*|(?i:.*_proxy)")


@dataclass
class Inputs:
    """What the runs on one snapshot have used so far. It is kept in that snapshot's folder."""

    snapshot: Snapshot
    is_settled: bool = False  # Until a run has reached its end, anything might be an input.
    frozen: set[str] = field(default_factory=set)  # what was read or looked for in the copy, by relative path
    variables: set[str] = field(default_factory=set)
    live: dict[str, list[int]] = field(default_factory=dict)  # the size and time of each other file, by full path
    digests: dict[str, str] = field(default_factory=dict)  # of some small ones, so that an edit can be undone
    libraries: dict[str, str] = field(default_factory=dict)  # the distribution at each path such as site-packages/torch
    listed: set[str] = field(default_factory=set)  # folders
    data: dict[str, list[int]] = field(default_factory=dict)  # the stamp of each data set, such as /disk/cats/*.jpg
    written: set[str] = field(default_factory=set)  # What a run writes is no input, if it lies outside the snapshot.

    @classmethod
    def start(cls, snapshot: Snapshot, named: Iterable[Path], reads: Sequence[Path]) -> "Inputs":
        """Begin with what native code may read: large data, files that the command names, and all of `reads`."""
        inputs = cls(snapshot)
        paths = [str(path) for path in named if path.is_file()]
        paths += [path for place in reads for path in _files_under(str(place))]
        for name in snapshot.contents.linked:
            top = os.path.join(snapshot.folder, name)
            for path in itertools.islice(_files_under(top), MOST_LINKED_FILES):
                is_output = file_kinds.is_checkpoint(path) or file_kinds.is_log(path)
                if not is_output and (path == top or _stamp(path)[0] >= LARGE_BYTES):
                    paths.append(path)
        inputs.frozen = snapshot.contents.copied.keys() & map(inputs._relative, paths)
        for path in paths:
            if inputs._relative(path) not in inputs.frozen:
                inputs._add_live(path, _stamp(path), began=time.time_ns())
        inputs.listed = {folder for place in reads for folder, _, _ in os.walk(place)}
        inputs.save()
        return inputs

    @classmethod
    def load(cls, snapshot: Snapshot) -> "Inputs":
        file = snapshot.home / _FILE
        stored = json.loads(file.read_bytes()) if file.exists() else {}
        stored.update({name: set(value) for name, value in stored.items() if isinstance(value, list)})
        return cls(snapshot, **stored)

    def save(self) -> None:
        fields = {name: value for name, value in vars(self).items() if name != "snapshot"}
        write_privately(self.snapshot.home / _FILE, json.dumps(fields, default=list))

    def add(self, accesses: list[Access], began: int) -> list[str]:
        """Add what one run used. Return what it found to be different from what earlier runs did."""
        count = self._count()
        kinds: dict[str, list[Access]] = defaultdict(list)
        for access in accesses:
            kinds[access.kind].append(access)
        self.variables.update(access.name for access in kinds["variable"])
        self.listed.update(self._full_path(access.name) for access in kinds["listing"])
        self.written.update(self._full_path(access.name) for access in kinds["write"])
        if not self.is_settled:  # A file that the command names may be an output. If it was read too, it comes back.
            self.frozen.difference_update(access.name for access in kinds["write"])
        changes = self._add_libraries(kinds["library"], began) + self._add_reads(kinds["read"], began)
        self._add_data({access.name for access in kinds["data"]}, began)
        if self._count() != count:
            self.save()
        return changes

    def live_changes(self) -> list[str]:
        """Return what has changed of the files and libraries that runs use where they are."""
        changes = [
            f"{self._relative(path)} {'is new' if known == _ABSENT else 'has changed' if now != _ABSENT else 'is gone'}"
            for path, known in self.live.items()
            if (now := _stamp(path)) != known and not (self._is_runs_own(path) or self._has_known_content(path))
        ]
        own = set(map(pattern_of, self.written))
        changes += [
            f"{self._relative(pattern)} has changed"
            for pattern, known in self.data.items()
            if known and _real_pattern(pattern) not in own and _stamp_of_all(pattern) != known
        ]
        for path, known in self.libraries.items():
            if (version := installed(os.path.dirname(path)).get(os.path.basename(path), "gone")) != known:
                changes.append(f"{known} is now {version}")
        return [*dict.fromkeys(changes), *self._new_files(in_snapshot=False)]

    def changes(self, study: Path) -> list[str]:
        """Return all that would make a run differ if it started from the working folder and variables as they are."""
        then, now = self.snapshot.contents, survey(Path(self.snapshot.folder), study)
        changes, unseen = [], self._scripts_read_unseen()
        for name in then.copied:
            is_read = name in self.frozen or not (self.is_settled or file_kinds.is_document(name))
            if (is_read or name in unseen) and os.path.isfile(path := self._full_path(name)):
                changes += [] if _are_equal(path, self.snapshot.files / name) else [f"{name} has changed"]
            elif is_read:
                changes.append(f"{name} is gone")
        used_folders = {"", *map(os.path.dirname, self.frozen)}
        for name in sorted({*now.copied, *now.linked, *now.aliases} - {*then.copied, *then.linked, *then.aliases}):
            # A script may look for an optional file. New JSON files are mostly results.
            is_optional = file_kinds.is_configuration(name) and not name.endswith(".json")
            is_optional &= os.path.dirname(name) in used_folders and self._full_path(name) not in self.written
            if is_optional or name in self.frozen or not (self.is_settled or file_kinds.is_document(name)):
                changes.append(f"{name} is new")
        changes += [
            f"{name} leads elsewhere"
            for name, target in then.aliases.items()
            if target != now.aliases.get(name) and any(Path(read).is_relative_to(target) for read in self.frozen)
        ]
        changes += [*self._new_files(in_snapshot=True), *self._changed_variables(unseen), *self.live_changes()]
        return list(dict.fromkeys(changes))

    def _scripts_read_unseen(self) -> set[str]:
        """Python's reads are all seen, but a shell's may not be. A script that starts the study is no part of it."""
        return {
            name
            for name in self.snapshot.contents.copied
            if file_kinds.is_script(name) and not file_kinds.is_python(name)
            if self._full_path(name) not in self.written
            if not (file_kinds.is_code(name) and _STARTS_A_STUDY.search((self.snapshot.files / name).read_bytes()))
        }

    def _add_reads(self, reads: list[Access], began: int) -> list[str]:
        contents, changes = self.snapshot.contents, []
        for _, size, changed, name in reads:
            # A file of the snapshot counts unless the run has read its own version of it.
            if name in contents.copied:
                if changed == contents.copied[name][1] * 10**9:
                    self.frozen.add(name)
                continue

            # Any other file in the copy is the run's own, or an optional one that the script looked for.
            path, stamp = self._full_path(name), [size, changed]
            if self._is_in_copy(name):
                if stamp == _ABSENT and path not in self.written:
                    self.frozen.add(name)
                continue

            # The rest are used where they are.
            if path not in self.live:
                self._add_live(path, stamp, began)
            elif stamp != self.live[path] and path not in self.written and not self._is_runs_own(path):
                is_undone = stamp == _stamp(path) and self._has_known_content(path)
                changes += [] if is_undone else [f"{self._relative(path)} has changed"]
        return changes

    def _add_data(self, patterns: set[str], began: int) -> None:
        """A data set has no stamp if it is in the copy, or has changed during the run, as a run's own files do."""
        new = {pattern for pattern in patterns if self._full_path(pattern) not in self.data}
        for pattern in new:
            stamp = [] if self._is_in_copy(pattern) else _stamp_of_all(self._full_path(pattern))
            self.data[self._full_path(pattern)] = stamp if stamp and not began < stamp[1] <= time.time_ns() else []
        if new:
            self.frozen.update(name for name in self.snapshot.contents.copied if pattern_of(name) in new)

    def _is_in_copy(self, name: str) -> bool:
        links = (link + os.sep for link in self.snapshot.contents.linked)
        return not (os.path.isabs(name) or any(map((name + os.sep).startswith, links)))

    def _add_live(self, path: str, stamp: list[int], began: int) -> None:
        now = _stamp(path)
        is_temporary = stamp != now and _ABSENT in (stamp, now)
        # Native code may have made it for this run, and may make it again for the next.
        is_fresh = began < stamp[1] <= time.time_ns() and not file_kinds.is_code(path)
        if not (is_temporary or is_fresh):
            self.live[path] = stamp
            is_worth_hashing = file_kinds.is_script(path) or len(self.digests) < MOST_DIGESTS
            if stamp == now != _ABSENT and stamp[0] < LARGE_BYTES and is_worth_hashing:
                self.digests[path] = _digest(path)

    def _add_libraries(self, reads: list[Access], began: int) -> list[str]:
        """Each read is the first file that a process took from a library."""
        changes = []
        for read in reads:
            path = self._full_path(read.name)
            site, separator, rest = path.partition("-packages" + os.sep)
            name = re.split(r"\W", rest)[0]
            if (version := installed(site + separator[:-1]).get(name)) is None:
                changes += self._add_reads([read._replace(name=path)], began)
            elif [read.size, read.changed] != _stamp(path):
                changes.append(f"{version} was installed while a run used {name}")
            else:
                self.libraries.setdefault(site + separator + name, version)
        return changes

    def _new_files(self, in_snapshot: bool) -> Iterator[str]:
        """A new file in a folder that a run listed counts if that run read other data of its type there."""
        folder, contents = self.snapshot.folder, self.snapshot.contents
        copied_folders = {folder, *(os.path.join(folder, name) for name in contents.folders)}
        listed = self.listed & copied_folders if in_snapshot else self.listed - copied_folders
        listed = {each for each in listed if os.path.isdir(each) and os.stat(each).st_ctime_ns > self.snapshot.taken}
        if not listed:
            return
        known = {*self.live, *(os.path.join(folder, name) for name in self.frozen)}
        known |= {str(parent) for each in set(map(os.path.dirname, known)) for parent in (each, *Path(each).parents)}
        types = {pattern_of(path) for path in known if not file_kinds.is_code(path)} - {os.path.join(folder, "*")}
        known |= self.written | copied_folders | {os.path.join(folder, name) for name in contents.copied}
        for entry in (entry for each in listed for entry in os.scandir(each)):
            if entry.path not in known and pattern_of(entry.path) in types and not file_kinds.is_log(entry.path):
                is_ours = entry.is_dir() and (
                    file_kinds.is_left_out(entry.path) or any(path.startswith(entry.path) for path in self.written)
                )
                if not is_ours and entry.stat(follow_symlinks=False).st_ctime_ns > self.snapshot.taken:
                    yield f"{self._relative(entry.path)} is new"

    def _changed_variables(self, unseen: set[str]) -> Iterator[str]:
        """A shell, and code that works on a copy of the variables, read them unseen. So naming one counts too."""
        then, copied = self.snapshot.variables, self.snapshot.contents.copied
        read = {name for name in self.frozen if name in copied and file_kinds.is_script(name)}
        scripts = read | set(filter(file_kinds.is_code, unseen))
        shell_scripts = [name for name in scripts if file_kinds.is_code(name) and not file_kinds.is_python(name)]
        for program in "python", "python3", "torchrun", "accelerate":
            is_other = shutil.which(program, path=then.get("PATH")) != shutil.which(program)
            if is_other and self._is_mentioned(program, shell_scripts):
                yield f"PATH leads to another {program}"
        for name in sorted({*then, *os.environ}):
            if then.get(name) == os.environ.get(name) or is_live(name) or _NEVER_COUNTED.fullmatch(name):
                continue
            is_read = not self.is_settled or name in self.variables or _ALWAYS_COUNTED.fullmatch(name)
            if is_read or self._is_mentioned(name, scripts):
                yield f"the variable {name} has changed"

    def _is_mentioned(self, word: str, scripts: Iterable[str]) -> bool:
        texts = [(self.snapshot.files / name).read_text("utf-8", "replace") for name in scripts]
        pattern = re.compile(rf"(?<![\w/.]){re.escape(word)}\b")
        return any(map(pattern.search, [*self.snapshot.settings.get(COMMAND, ()), *texts]))

    def _is_runs_own(self, path: str) -> bool:
        """A write to a large file in the working folder has gone to a private copy, so that file is still an input."""
        return os.path.realpath(path) in self.written and self._relative(path) not in self.snapshot.contents.linked

    def _has_known_content(self, path: str) -> bool:
        return path in self.digests and os.path.isfile(path) and _digest(path) == self.digests[path]

    def _count(self) -> int:
        return sum(len(each) for each in vars(self).values() if isinstance(each, set | dict))

    def _relative(self, path: str) -> str:
        return path.removeprefix(os.path.join(self.snapshot.folder, ""))

    def _full_path(self, name: str) -> str:
        return os.path.join(self.snapshot.folder, name).rstrip(os.sep) or os.sep


def _files_under(top: str) -> Iterator[str]:
    if os.path.isfile(top):
        yield top
    for folder, _, names in os.walk(top):
        yield from (os.path.join(folder, name) for name in names)


def _stamp(path: str) -> list[int]:
    try:
        status = os.stat(path)
    except OSError:
        return _ABSENT
    return [status.st_size, status.st_mtime_ns]


def _stamp_of_all(pattern: str) -> list[int]:
    """Return a sum over the sizes and times of a data set's files, and their latest time."""
    folder, name = os.path.split(pattern)
    try:
        statuses = [entry.stat() for entry in os.scandir(folder) if pattern_of(entry.name) == name and entry.is_file()]
    except OSError:
        return _ABSENT
    times = [status.st_mtime_ns for status in statuses]
    return [sum(times) + sum(status.st_size for status in statuses), max(times, default=0)]


def _real_pattern(pattern: str) -> str:
    return os.path.join(os.path.realpath(os.path.dirname(pattern)), os.path.basename(pattern))


def _digest(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def _are_equal(first: str, second: Path) -> bool:
    filecmp.clear_cache()  # It trusts sizes and times.
    return filecmp.cmp(first, second, shallow=False)
