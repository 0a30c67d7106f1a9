"""Starts the command once, in a workspace, and keeps what it showed in the run's folder."""

import json
import math
import os
import pickle
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from steepest.errors import SteepestError
from steepest.identity.environment import is_live
from steepest.runners.command import file_kinds, overlay
from steepest.runners.command.inside.files import ACCESSES, GUARD_CONFIG, GuardConfig, pattern_of
from steepest.runners.command.inside.marks import OUT, OUTPUT, SCORE_SUFFIXES
from steepest.runners.command.inside.orders import CHANNEL, HALT, JOURNAL, ORDERS, ChildConfig
from steepest.runners.command.inside.witness import EXIT_STATUS
from steepest.runners.command.series import read_if_there
from steepest.runners.command.snapshot import Snapshot, remove, write_privately
from steepest.runners.command.workspace import Workspace

BOOT = Path(__file__).parent / "inside" / "boot"  # On PYTHONPATH, it prepares each Python process of a script.
MOST_KEPT_FILES = 1000  # A script may unpack a data set of text files in each run.
LEASE_SECONDS = 30  # A killed run's ledger still covers what it wrote so long after its last sign of life.
_CHANNEL, _FILES, _FINISHED, _UNLEARNED = ".channel", "files", "finished.json", ".accesses"


class Access(NamedTuple):
    """Something that a run used. A path is relative if the run reached it through its copy of the working folder."""

    kind: str  # "read", "library", "data", "write", "listing" or "variable"
    size: int  # -1 if the file was absent; for a write, the bytes that it kept
    changed: int  # the file's time, in nanoseconds
    name: str


@dataclass(frozen=True)
class Finished:
    """All that one start of the command showed."""

    home: Path  # the run's folder
    status: int | None  # None if it was ended, as it had asked to be or had hung
    output: bytes
    events: list[dict[str, Any]]
    seconds: float
    longest_silence: float = 0.0  # in seconds
    began: int = 0  # the file system's time, in nanoseconds
    files: dict[str, Path] = field(default_factory=dict)  # Each table that it wrote is kept, under the user's name.
    appended_at: dict[str, int] = field(default_factory=dict)  # These files had so many bytes before the run.
    accesses: list[Access] = field(default_factory=list)  # They are dropped once the study has learned from them.

    def all(self, event: str) -> list[dict[str, Any]]:
        return [each for each in self.events if each["event"] == event]

    def leading(self, event: str) -> list[dict[str, Any]]:
        """Those of the first process that trained."""
        lead = min(self.all("optimizer"), key=lambda each: each["rank"], default={}).get("process")
        return [each for each in self.all(event) if each["process"] == lead]

    def save(self) -> None:
        files = {name: str(path.relative_to(self.home)) for name, path in self.files.items()}
        fields = {name: value for name, value in vars(self).items() if name not in ("home", "output", "accesses")}
        write_privately(self.home / _UNLEARNED, json.dumps(self.accesses))
        write_privately(self.home / _FINISHED, json.dumps(fields | {"files": files}))

    @classmethod
    def load(cls, home: Path) -> "Finished | None":
        """Return what is kept in a run's folder, or None if that run has not ended."""
        if not ((home / _FINISHED).exists() and (home / OUTPUT).exists()):
            return None
        fields = json.loads((home / _FINISHED).read_bytes())
        fields["files"] = {name: home / path for name, path in fields["files"].items()}
        accesses = json.loads((home / _UNLEARNED).read_bytes()) if (home / _UNLEARNED).exists() else []
        return cls(home, output=(home / OUTPUT).read_bytes(), accesses=list(map(Access._make, accesses)), **fields)

    def drop_accesses(self) -> None:
        (self.home / _UNLEARNED).unlink(missing_ok=True)

    def discard(self) -> None:
        """Have the run trained again when it is next asked for. Its output stays until then."""
        (self.home / _FINISHED).unlink(missing_ok=True)


class Limits(NamedTuple):
    """When a command is ended, in seconds."""

    silence: float = math.inf  # It has hung if it prints nothing for so long.
    training: float = math.inf  # A dry run has seen enough so long after the first step.
    total: float = math.inf


NO_LIMITS = Limits()


@dataclass(frozen=True)
class Launcher:
    """Starts commands from a snapshot, on any machine that sees the study's folder."""

    snapshot: Snapshot
    ledgers: list[Path]  # The first folder gets the list of what each run makes elsewhere. All of them are heeded.
    is_alone: bool = True  # If runs go side by side, a table outside the working folder may be another run's.
    is_parent: bool = True  # An overlay reaches only the command's descendants, and not a script that `srun` starts.

    @property
    def is_covered(self) -> bool:
        """Whether an overlay guards the real working folder from the runs on this machine."""
        return self.is_parent and overlay.can_cover(self.snapshot.folder, self._spared())

    def _spared(self) -> tuple[str, ...]:
        """Return the parts of the real working folder that runs do write: the study's own, environments and caches."""
        folder, study = Path(self.snapshot.folder), self.snapshot.home.parents[1]
        ours = [study / file_kinds.OUTPUTS, study / file_kinds.SNAPSHOTS] if study == folder else [study]
        places = *ours, *(folder / name for name in self.snapshot.contents.shared)
        return tuple(str(place) for place in places if place.is_relative_to(folder))

    def launch(
        self,
        arguments: Sequence[str],
        variables: Mapping[str, str],
        config: ChildConfig,
        home: Path,
        limits: Limits = NO_LIMITS,
    ) -> Finished:
        """Run the command to its end. Whatever an earlier attempt left in `home`, the run's folder, is removed."""
        if not self.snapshot.files.is_dir():
            raise SteepestError(
                f"A worker has no folder {self.snapshot.home}. Runs need a disk that all workers share."
            )
        remove(home)
        channel, ledger = home / _CHANNEL, self.ledgers[0] / secrets.token_hex(8)
        for folder in channel, home / OUT, ledger.parent:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (home / OUTPUT).touch(0o600)
        began = (home / OUTPUT).stat().st_mtime_ns
        config = replace(config, began=began, output=str(home / OUTPUT), home=str(home))
        (channel / ORDERS).write_bytes(pickle.dumps(config, protocol=5))
        delivered: list[str] = []
        scratch = tempfile.mkdtemp(prefix="steepest-")  # An overlay's writes cannot go into the folder that it covers.
        covering = [self.snapshot.folder, scratch, *self._spared()] if self.is_covered else []
        try:
            with Workspace.claim(self.snapshot, str(home), self.is_covered) as workspace:
                environment = self._environment(variables, config, workspace)
                guard = GuardConfig(
                    folder=self.snapshot.folder,
                    copy=workspace.folder,
                    unmoved=workspace.unmoved,
                    private=[str(workspace.root), str(home)],
                    caches=file_kinds.cache_folders(environment),
                    began=began,
                    ledger=str(ledger),
                    ledger_folders=list(map(str, self.ledgers)),
                )
                (channel / GUARD_CONFIG).write_text(json.dumps(guard._asdict()), "utf-8")
                request = {"arguments": list(map(workspace.moved, arguments)), "environment": environment}
                finished = _supervise(request | {"overlay": covering}, home, ledger, limits)
                finished = self._gather(replace(finished, began=began), workspace, overlay.written_to(scratch))
                delivered = workspace.reset()
        finally:
            _close_ledger(ledger, delivered)
            remove(channel)
            remove(scratch)
            with suppress(OSError):
                (home / OUT).rmdir()
        finished.save()
        return finished

    def _environment(self, variables: Mapping[str, str], config: ChildConfig, workspace: Workspace) -> dict[str, str]:
        live = {name: value for name, value in os.environ.items() if is_live(name)}
        port = _free_port()
        ports = {"MASTER_PORT": port, "PET_MASTER_PORT": port}  # torchrun reads the second.
        defaults = {"PYTHONHASHSEED": str(config.seed), "GIT_OPTIONAL_LOCKS": "0"}
        environment = defaults | self.snapshot.variables | live | ports | dict(variables)
        environment = {name: workspace.moved(value) for name, value in environment.items()}
        path = _leading(BOOT, environment)
        return environment | {"PYTHONPATH": path, CHANNEL: os.path.join(config.home, _CHANNEL), "PWD": workspace.folder}

    def _gather(self, finished: Finished, workspace: Workspace, overlaid: Path) -> Finished:
        """Add what the run used, and keep the tables that it wrote."""
        home, traces = finished.home, workspace.traces(finished.began)
        accesses = _read_accesses(home, workspace)
        seen = {access.name for access in accesses}
        accesses += [Access("write", 0, 0, name) for name in traces.written]
        accesses += [
            Access("read", status.st_size, status.st_mtime_ns, name)
            for name, status in traces.read.items()
            if name not in seen and pattern_of(name) not in seen
            if not file_kinds.is_document(name)  # `git status` reads every file.
        ]
        sources = {name: Path(workspace.folder, name) for name in traces.written}
        appended_at: dict[str, int] = {}
        for access in (access for access in accesses if access.kind == "write"):
            appended_at.setdefault(access.name, access.size)
            path = Path(access.name)
            if path.is_relative_to(self.snapshot.folder):  # The script reached the real folder, and not its copy.
                name = path.relative_to(self.snapshot.folder)
                if (overlaid / name).exists():
                    sources[access.name] = overlaid / name
                    continue
            if self.is_alone and path.is_absolute():
                sources[access.name] = beside if (beside := workspace.place_of(path)).exists() else path
        files = {
            f"{{out}}/{path.relative_to(home / OUT).as_posix()}": path for path in _tables((home / OUT).rglob("*"))
        }
        names = {path: name for name, path in sources.items()}
        for path in _tables(names):
            name = Path(names[path])
            kept = files[name.as_posix()] = home / _FILES / name.relative_to(name.anchor)
            kept.parent.mkdir(parents=True, exist_ok=True)
            kept.touch(0o600)  # A log may hold the command line.
            shutil.copyfile(path, kept)
        appended_at = {Path(name).as_posix(): size for name, size in appended_at.items() if size}
        return replace(finished, files=files, appended_at=appended_at, accesses=accesses)


def halt(home: Path) -> None:
    """End a run, even one on another machine."""
    with suppress(FileNotFoundError):
        (home / _CHANNEL / HALT).touch()


def _tables(paths: Iterable[Path]) -> list[Path]:
    tables = [path for path in paths if path.suffix.lower() in SCORE_SUFFIXES and path.is_file()]
    return sorted(tables, key=lambda path: (len(path.parts), path))[:MOST_KEPT_FILES]


def _read_accesses(home: Path, workspace: Workspace) -> list[Access]:
    """Return what the script's processes noted, with each path as the user knows it."""
    file, accesses = home / _CHANNEL / ACCESSES, []
    copy, root, own = workspace.folder + os.sep, str(workspace.root) + os.sep, str(home)
    anchor = Path(workspace.snapshot.folder).anchor
    for record in dict.fromkeys(os.fsdecode(file.read_bytes()).split("\0") if file.exists() else ()):
        try:
            kind, size, changed, name = record.split(" ", 3)
            if name.startswith(copy) or name == workspace.folder:
                name = name[len(copy) :]
            elif name.startswith(root):
                name = anchor + name[len(root) :]
            if not name.startswith(own):
                accesses.append(Access(kind, int(size), int(changed), name))
        except ValueError:  # Machines that append to one file at once can tear a record.
            continue
    return accesses


def _close_ledger(ledger: Path, delivered: list[str]) -> None:
    """Leave a list of what the run made elsewhere and did not remove. The list's time is when the run ended."""
    made = os.fsdecode(ledger.read_bytes()).split("\0") if ledger.exists() else []
    if remaining := [path for path in (*made, *delivered) if os.path.lexists(path)]:
        write_privately(ledger, os.fsencode("\0".join(remaining) + "\0"))
    else:
        ledger.unlink(missing_ok=True)


def _leading(folder: Path, environment: Mapping[str, str]) -> str:
    """Return PYTHONPATH with a folder put first. A cluster's `module load` may have put libraries there."""
    return os.pathsep.join(filter(None, [str(folder), environment.get("PYTHONPATH")]))


def _free_port() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def _supervise(request: dict[str, Any], home: Path, ledger: Path, limits: Limits) -> Finished:
    began, program = time.perf_counter(), request["arguments"][0]
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "steepest.runners.command.supervisor"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": _leading(Path(__file__).parents[3], os.environ)},
        start_new_session=True,  # Ctrl-C reaches only the driver, which then closes the pipe.
    ) as supervisor:
        assert supervisor.stdin is not None
        assert supervisor.stdout is not None
        try:
            supervisor.stdin.write(json.dumps(request | {"output": str(home / OUTPUT)}).encode() + b"\n")
            supervisor.stdin.flush()
            silence = _wait(supervisor, home, ledger, limits, is_queued=Path(program).name == "srun")
        finally:
            supervisor.stdin.close()
            supervisor.wait()
        answer = json.loads(supervisor.stdout.read() or '{"status": -9}')
    if "unstartable" in answer:
        raise SteepestError(f"{program} cannot be started: {answer['unstartable']}.")
    events = list(map(json.loads, _journal(home).split(b"\n")[:-1]))
    for event in (event for event in events if event["event"] == "ended"):
        if statuses := read_if_there(home / _CHANNEL / f"{EXIT_STATUS}{event['process']}"):
            event["status"] = statuses[-1]  # Any earlier ones are those of forked children.
    return Finished(home, answer["status"], (home / OUTPUT).read_bytes(), events, time.perf_counter() - began, silence)


def _wait(supervisor: subprocess.Popen[bytes], home: Path, ledger: Path, limits: Limits, is_queued: bool) -> float:
    """Wait until the command has ended or must be ended. Return the longest time for which it printed nothing."""
    printed, longest_silence = 0, 0.0
    began = last_printed = time.monotonic()
    deadline = began + limits.total
    while supervisor.poll() is None and not (home / _CHANNEL / HALT).exists():
        time.sleep(min(0.01 + (time.monotonic() - began) / 200, 0.5))
        now, size = time.monotonic(), (home / OUTPUT).stat().st_size
        is_queued = is_queued and not _journal(home)
        longest_silence = max(longest_silence, now - last_printed)
        if size != printed or is_queued:
            printed, last_printed = size, now
        if deadline == math.inf and limits.training < math.inf and b'"sketch"' in _journal(home):
            deadline = now + limits.training
        if now - last_printed > limits.silence or now > deadline:
            break
        with suppress(FileNotFoundError):
            os.utime(ledger, (time.time() + LEASE_SECONDS,) * 2)
    return longest_silence


def _journal(home: Path) -> bytes:
    return read_if_there(home / _CHANNEL / JOURNAL)
