"""Starts the command once, in a workspace, and keeps what it showed in the run's folder."""

import json
import os
import pickle
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from steepest.errors import SteepestError
from steepest.execution.jobs import Job
from steepest.identity.environment import is_live
from steepest.identity.watching import cache_folders
from steepest.runners.command import overlay
from steepest.runners.command.file_kinds import OUTPUTS, SNAPSHOTS
from steepest.runners.command.finished import Access, Finished, json_lines, read_if_there
from steepest.runners.command.inside.process_monitor import EXIT_STATUS
from steepest.runners.command.inside.protocol import ACCESSES, CHANNEL, CONFIG, HALT, JOURNAL, ChildConfig, GuardConfig
from steepest.runners.command.inside.reads import pattern_of
from steepest.runners.command.inside.step_log import OUT, OUTPUT, SCORE_SUFFIXES
from steepest.runners.command.snapshot import EntryKind, Snapshot, remove, write_privately
from steepest.runners.command.supervisor import Limits
from steepest.runners.command.workspace import Workspace

BOOT = Path(__file__).parent / "inside" / "boot"  # On PYTHONPATH, it prepares each Python process of a script.
MOST_TABLES = 1000  # A script may unpack a data set of text files in each run.
_CHANNEL, _FILES = ".channel", "files"  # These are in a run's folder.


@dataclass(frozen=True, eq=False, kw_only=True)
class Start(Job):
    """One start of a command."""

    arguments: list[str]
    variables: dict[str, str]  # It gets these besides the snapshot's.
    config: ChildConfig
    home: Path  # This is the run's folder. Whatever an earlier attempt left there is removed.
    limits: Limits

    def halt(self) -> None:
        """End this run if it is still going, even on another machine."""
        with suppress(FileNotFoundError):
            (self.home / _CHANNEL / HALT).touch()


@dataclass(frozen=True)
class Launcher:
    """Starts commands from a snapshot, on any machine that sees the study's folder."""

    snapshot: Snapshot
    ledgers: list[Path]  # The first folder gets the list of what each run makes elsewhere. All of them are read.
    is_alone: bool = True  # If runs go side by side, a table outside the working folder may be another run's.
    is_parent: bool = True  # An overlay reaches only the command's descendants, and not a script that `srun` starts.

    @property
    def is_covered(self) -> bool:
        """Whether an overlay guards the real working folder from the runs on this machine."""
        return self.is_parent and overlay.can_cover(self.snapshot.folder, self._uncovered())

    def launch(self, start: Start) -> Finished:
        """Run a command to its end, and return what it showed."""
        if not self.snapshot.files.is_dir():
            raise SteepestError(f"A worker cannot see {self.snapshot.home}. Runs need a disk that all workers share.")
        remove(home := start.home)
        channel, ledger = home / _CHANNEL, self.ledgers[0] / secrets.token_hex(8)
        for folder in channel, home / OUT, ledger.parent:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        (home / OUTPUT).touch(0o600)
        began = (home / OUTPUT).stat().st_mtime_ns
        delivered: list[str] = []
        scratch = tempfile.mkdtemp(prefix="steepest-")  # An overlay's writes cannot go into the folder that it covers.
        try:
            with Workspace.claim(self.snapshot, str(home), self.is_covered) as workspace:
                environment = self._environment(start, workspace)
                guard = GuardConfig(
                    folder=self.snapshot.folder,
                    copy=workspace.folder,
                    unmoved=workspace.unmoved,
                    private=[str(workspace.root), str(home)],
                    caches=cache_folders(environment),
                    ledger=str(ledger),
                    ledger_folders=list(map(str, self.ledgers)),
                )
                config = replace(start.config, began=began, home=str(home), guard=guard)
                (channel / CONFIG).write_bytes(pickle.dumps(config, protocol=5))
                covering = [self.snapshot.folder, scratch, *self._uncovered()] if self.is_covered else []
                finished = _supervise(start, list(map(workspace.moved, start.arguments)), environment, covering, ledger)
                finished = replace(finished, began=began, accesses=_accesses(home, workspace, began))
                self._keep_tables(finished, workspace, Path(scratch, overlay.UPPER))
                delivered = workspace.reset()
        finally:
            _close_ledger(ledger, delivered)
            remove(channel)
            remove(scratch)
            with suppress(OSError):
                (home / OUT).rmdir()
        finished.save()
        return finished

    def _uncovered(self) -> tuple[str, ...]:
        """Return the parts of the real working folder that runs do write: the study's own, environments and caches."""
        folder, study = Path(self.snapshot.folder), self.snapshot.home.parents[1]
        ours = [study / OUTPUTS, study / SNAPSHOTS] if study == folder else [study]
        places = *ours, *(folder / name for name in self.snapshot.names(EntryKind.SHARED))
        return tuple(str(place) for place in places if place.is_relative_to(folder))

    def _environment(self, start: Start, workspace: Workspace) -> dict[str, str]:
        live = {name: value for name, value in os.environ.items() if is_live(name)}
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            ports = dict.fromkeys(("MASTER_PORT", "PET_MASTER_PORT"), str(probe.getsockname()[1]))  # PET is torchrun's.
        defaults = {"PYTHONHASHSEED": str(start.config.seed), "GIT_OPTIONAL_LOCKS": "0"}
        environment = defaults | self.snapshot.variables | live | ports | start.variables
        environment = {name: workspace.moved(value) for name, value in environment.items()}
        return with_python_path(BOOT, environment) | {"PWD": workspace.folder, CHANNEL: str(start.home / _CHANNEL)}

    def _keep_tables(self, finished: Finished, workspace: Workspace, overlaid: Path) -> None:
        """Copy the files that may hold scores to the run's folder, from wherever the run's writes went."""
        home, folder = finished.home, self.snapshot.folder
        for path in _tables(file for file in (home / OUT).rglob("*") if file.is_file()):
            finished.tables[f"{{out}}/{path.relative_to(home / OUT).as_posix()}"] = str(path.relative_to(home))
        sizes = {Path(write.name): write.size for write in reversed(finished.accesses) if write.kind == "write"}
        reads = (read for read in finished.accesses if read.kind == "read" and read.changed < finished.began)
        carried_over = {Path(read.name) for read in reads} | {path for path, size in sizes.items() if size < 0}
        for path in _tables(sizes):
            places = [overlaid / path.relative_to(folder)] if path.is_relative_to(folder) else []
            if not path.is_absolute():
                places += [workspace.folder / path]
            elif self.is_alone:
                places += [workspace.place_of(path), path]
            if source := next(filter(Path.is_file, places), None):
                kept = home / _FILES / path.relative_to(path.anchor)
                kept.parent.mkdir(parents=True, exist_ok=True)
                kept.touch(0o600)  # A log may hold the command line.
                shutil.copyfile(source, kept)
                finished.tables[path.as_posix()] = str(kept.relative_to(home))
                # Only the content shows that a shell has appended, or that the script has written old rows again.
                old = read_if_there(self.snapshot.files / path) if path in carried_over else b""
                has_grown = old and kept.stat().st_size > len(old) and kept.read_bytes().startswith(old)
                finished.appended_at[path.as_posix()] = len(old) if has_grown else max(sizes[path], 0)


def with_python_path(folder: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """Return the environment with `folder` first on PYTHONPATH. A cluster's `module load` may put libraries there."""
    return {**environment, "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), environment.get("PYTHONPATH")]))}


def _supervise(
    start: Start, arguments: list[str], environment: dict[str, str], covering: list[str], ledger: Path
) -> Finished:
    output, channel = start.home / OUTPUT, start.home / _CHANNEL
    files = {"output": output, "journal": channel / JOURNAL, "halt": channel / HALT, "ledger": ledger}
    request = json.dumps([arguments, environment, covering, files, start.limits], default=str)
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "steepest.runners.command.supervisor"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=with_python_path(Path(__file__).parents[3], os.environ),
        start_new_session=True,  # Ctrl-C reaches only the driver, which then closes the pipe.
    ) as supervisor:
        assert supervisor.stdin is not None
        assert supervisor.stdout is not None
        try:
            supervisor.stdin.write(request.encode() + b"\n")
            supervisor.stdin.flush()
            answer = json.loads(supervisor.stdout.read() or '{"status": -9}')
        finally:
            supervisor.stdin.close()
            supervisor.wait()
    if "unstartable" in answer:
        raise SteepestError(f"{arguments[0]} cannot be started: {answer['unstartable']}.")
    events = [event for event, _ in json_lines(read_if_there(channel / JOURNAL))]
    finished = Finished(start.home, output=output.read_bytes(), events=events, **answer)
    for event in finished.all("ended"):
        if statuses := read_if_there(channel / f"{EXIT_STATUS}{event['process']}"):
            event["status"] = statuses[-1]  # Any earlier ones are those of forked children.
    return finished


def _accesses(home: Path, workspace: Workspace, began: int) -> list[Access]:
    """Return what the script's Python processes noted, and then what else the workspace shows."""
    accesses = []
    for record in dict.fromkeys(os.fsdecode(read_if_there(home / _CHANNEL / ACCESSES)).split("\0")):
        with suppress(ValueError):  # Machines that append to one file at once can tear a record.
            kind, size, changed, path = record.split(" ", 3)
            if not path.startswith(str(home)):
                accesses.append(Access(kind, int(size), int(changed), workspace.users_name(path)))
    noted = {access.name for access in accesses}
    return accesses + [
        access
        for access in workspace.find_accesses(began)
        if access.kind == "write" or not (access.name in noted or pattern_of(access.name) in noted)
    ]


def _tables(paths: Iterable[Path]) -> list[Path]:
    tables = [path for path in paths if path.suffix.lower() in SCORE_SUFFIXES]
    return sorted(tables, key=lambda path: (len(path.parts), path))[:MOST_TABLES]


def _close_ledger(ledger: Path, delivered: list[str]) -> None:
    """Leave a list of what the run made elsewhere and did not remove. The list's time is when the run ended."""
    made = os.fsdecode(read_if_there(ledger)).split("\0")
    if remaining := [path for path in (*made, *delivered) if os.path.lexists(path)]:
        write_privately(ledger, os.fsencode("\0".join(remaining) + "\0"))
    else:
        ledger.unlink(missing_ok=True)
