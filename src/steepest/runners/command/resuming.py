"""Chooses the snapshot that a call works on, and keeps the call there, so that `steepest resume` can repeat it."""

import json
import logging
import pickle
from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import cloudpickle

from steepest.errors import SteepestError
from steepest.execution.site import Site
from steepest.runners.command.command import Command
from steepest.runners.command.file_kinds import SNAPSHOTS
from steepest.runners.command.inputs import COMMAND, Inputs
from steepest.runners.command.snapshot import Snapshot, remove, write_privately

logger = logging.getLogger(__name__)

MOST_NAMED = 5  # A message names so many changes.
_CALL = "call.pickle"


class ResumedCommand(Command):
    """A command that runs on its study's latest snapshot, whatever has become of the working folder since."""


def open_inputs(command: Command, site: Site, study: Path, say: Callable[[str], None]) -> Inputs:
    """Return the inputs of a snapshot that still holds, or else of a new one, and say what has changed."""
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
    settings = json.loads(json.dumps(settings, default=str))
    reasons = []
    for snapshot in Snapshot.all_in(study):
        inputs = Inputs.load(snapshot)
        changes = [f"{name} has changed" for name, value in settings.items() if snapshot.settings.get(name) != value]
        if isinstance(command, ResumedCommand):
            stop_for(changes + inputs.live_changes())
        elif changes := changes or inputs.changes(study):
            logger.info("The snapshot in %s is not used: %s.", snapshot.home, "; ".join(changes))
            if inputs.is_settled:
                reasons.append(_named(changes))
            else:  # No run on it came to an end.
                remove(snapshot.home)
            continue
        snapshot.mark_as_latest()
        return inputs
    if reasons:
        say(f"The study starts anew, as {reasons[0]}. Undoing that brings the earlier runs back.")
    reads = [Path(path) for path in command.reads]
    snapshot = Snapshot.take(Path(command.folder), study, settings, [*command.named_paths, *reads])
    # The program is left out: a Python that is installed anew is known by its libraries.
    named = [path for path in command.named_paths if not path.name.startswith("python") or path.suffix == ".py"]
    return Inputs.start(snapshot, named, reads)


def stop_for(changes: list[str]) -> None:
    """Runs from before and after a change must not be compared."""
    if changes:
        raise SteepestError(
            f"The study cannot go on, as {_named(changes)}. Undo that and resume the study, or repeat the command "
            "that started it, to start anew. If the script itself writes there, give it {out} for that."
        )


def save_call(snapshot: Snapshot, command: Command, arguments: Mapping[str, Any]) -> None:
    """Keep a command and the other arguments of `compare`, but for those that belong to one process."""
    kept = {name: value for name, value in arguments.items() if name not in ("callbacks", "progress", "dry_run", "out")}
    if not isinstance(kept.get("cluster"), str):
        kept["cluster"] = None
    options = {each.name: getattr(command, each.name) for each in fields(command)}
    write_privately(snapshot.home / _CALL, cloudpickle.dumps((options, kept)))


def stored_study(folder: Path) -> tuple[Command, dict[str, Any]]:
    """Return the command of the study in `folder`, and the other arguments that `compare` was last called with.

    The call is a pickle and names a program to run, so use only folders that you trust.
    """
    calls = [*folder.glob(f"{SNAPSHOTS}/*/{_CALL}"), *folder.glob(f"*/{SNAPSHOTS}/*/{_CALL}")]
    if not calls:
        raise SteepestError(
            f"{folder} holds no snapshot of a script that you may read. Repeat the command that started its study."
        )
    try:
        options, arguments = pickle.loads(max(calls, key=lambda call: call.stat().st_mtime_ns).read_bytes())
    except (ImportError, AttributeError, EOFError, pickle.UnpicklingError) as error:
        raise SteepestError(f"The study's optimizers cannot be loaded ({error}). Repeat what started it.") from error
    return ResumedCommand(**options), arguments


def _named(changes: list[str]) -> str:
    more = [f"there are {len(changes) - MOST_NAMED:,} more changes"] if len(changes) > MOST_NAMED else []
    return " and ".join([*changes[:MOST_NAMED], *more])
