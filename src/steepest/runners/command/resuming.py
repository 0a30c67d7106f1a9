"""Chooses the snapshot that a call works on, and keeps the call there, so that `steepest resume` can repeat it."""

import json
import logging
import pickle
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import cloudpickle

from steepest.errors import SteepestError
from steepest.execution.site import Site
from steepest.identity.readings import files_in
from steepest.runners.base import StudyContext
from steepest.runners.command.command import Command
from steepest.runners.command.file_kinds import SNAPSHOTS
from steepest.runners.command.inputs import COMMAND, Inputs
from steepest.runners.command.launchers import check_launcher
from steepest.runners.command.snapshot import Snapshot, remove, write_privately

logger = logging.getLogger(__name__)

MOST_NAMED = 5  # A message names so many changes.
_CALL = "call.pickle"


class ResumedCommand(Command):
    """A command that runs on its study's latest snapshot, whatever has become of the working folder since."""


def find_inputs(command: Command, site: Site, context: StudyContext) -> Inputs | None:
    """Return the inputs of one of the study's snapshots that still holds. If none does, say what has changed."""
    settings, reasons = _settings(command, site), []
    for home in _latest_first(context.out):
        inputs = Inputs.load(snapshot := Snapshot.load(home))
        changes = [f"{name} has changed" for name, value in settings.items() if snapshot.settings.get(name) != value]
        if isinstance(command, ResumedCommand):
            stop_if_changed(changes + inputs.live_changes())
            return inputs
        if not (changes := changes or inputs.changes(context.out.resolve())):
            return inputs
        logger.info("The snapshot in %s is not used: %s.", home, "; ".join(changes))
        if inputs.is_settled:
            reasons.append(_in_words(changes))
        elif context.folder is not None:  # No run on this snapshot came to an end.
            remove(home)
    if reasons:
        context.say(f"The study starts anew, as {reasons[0]}. Undoing that brings the earlier runs back.")
    return None


def new_inputs(command: Command, site: Site, study: Path) -> Inputs:
    """Take a new snapshot into the folder `study`, and return its inputs."""
    check_launcher(command.filled({})[0], command.named_paths)
    reads = [Path(path) for path in command.reads]
    wanted = [*command.named_paths, *reads, *map(Path, files_in(reads))]
    snapshot = Snapshot.take(Path(command.folder), study, _settings(command, site), wanted)
    # The program is left out: a Python that is installed anew is known by its libraries.
    named = [path for path in command.named_paths if not path.name.startswith("python") or path.suffix == ".py"]
    return Inputs.start(snapshot, named, reads)


def stop_if_changed(changes: list[str]) -> None:
    """Raise an error that names these changes, if there are any. Runs from before and after must not be compared."""
    if changes:
        raise SteepestError(
            f"The study cannot go on, as {_in_words(changes)}. Undo that and resume the study, or repeat the command "
            "that started it, to start anew. If the script itself writes there, give it {out} for that."
        )


def save_call(snapshot: Snapshot, command: Command, arguments: Mapping[str, Any]) -> None:
    """Keep a command and the other `arguments` of `compare`, but for those that belong to one process or to a suite."""
    dropped = "callbacks", "progress", "dry_run", "out", "vary"
    kept = {name: value for name, value in arguments.items() if name not in dropped}
    if not isinstance(kept.get("cluster"), str):
        kept["cluster"] = None
    options = {field.name: getattr(command, field.name) for field in fields(command)}
    write_privately(snapshot.home / _CALL, cloudpickle.dumps((options, kept)))


def stored_study(folder: Path) -> tuple[Command, dict[str, Any]]:
    """Return the command of the study in `folder`, and the other arguments that `compare` was last called with.

    The call is a pickle and names a program to run, so use only folders that you trust.
    """
    if not (homes := _latest_first(folder)):
        raise SteepestError(
            f"{folder} holds no snapshot of a script that you may read. Repeat the command that started it, or, if "
            "it holds several studies, give the folder of one."
        )
    try:
        options, arguments = pickle.loads((homes[0] / _CALL).read_bytes())
    except (ImportError, AttributeError, EOFError, pickle.UnpicklingError) as error:
        raise SteepestError(f"The study's optimizers cannot be loaded ({error}). Repeat what started it.") from error
    snapshot = Snapshot.load(homes[0])  # Its paths have followed the working folder, if that was renamed.
    paths = {"arguments": snapshot.settings[COMMAND], "folder": snapshot.folder, "reads": ()}
    return ResumedCommand(**options | paths), arguments


def _latest_first(study: Path) -> list[Path]:
    calls = study.resolve().glob(f"{SNAPSHOTS}/*/{_CALL}")
    return [call.parent for call in sorted(calls, key=lambda call: -call.stat().st_mtime_ns)]


def _settings(command: Command, site: Site) -> Any:
    settings = {
        COMMAND: command.arguments,
        "the working folder": command.folder,
        "steps": command.steps,
        "reads": command.reads,
        "version": command.version,
        "the version of steepest": site.environment["steepest"],
        "the kind of device": site.environment["device"],
        "the number of threads": None if site.has_default_threads else site.threads,
    }
    if isinstance(command, ResumedCommand):  # Its snapshot knows those files, whose originals may be gone by now.
        del settings["reads"]
    return json.loads(json.dumps(settings, default=str))


def _in_words(changes: list[str]) -> str:
    more = [f"there are {len(changes) - MOST_NAMED:,} more changes"] if len(changes) > MOST_NAMED else []
    return " and ".join([*changes[:MOST_NAMED], *more])
