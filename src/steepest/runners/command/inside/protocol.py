"""What the driver tells a script's processes, and the journal in which they answer."""

import json
import os
import sys
import time
from dataclasses import dataclass
from typing import Any, NoReturn

from steepest.runners.command.inside.trackers import RunLabel

CHANNEL = "STEEPEST_CHANNEL"  # the environment variable that names the folder of these files
ORDERS = "orders"  # the file of the pickled `ChildConfig`
JOURNAL = "journal"
HALT = "halt"  # an empty file that asks the driver to end the command
ADVICE = "STEEPEST_ADVICE"  # the environment variable that holds an `Advice`, under `steepest run`

# More than one check ends with these sentences.
BY_HAND = (
    "Or have the script build each optimizer itself, and put {optimizer} and {lr} in the command; "
    "or use steepest.Function."
)
RESUMES = (
    "The script resumes from an earlier run's checkpoint: {}. Every run must start afresh. "
    "Turn resuming off, move the checkpoint away, or give the script {{out}} as its folder for checkpoints."
)

# One optimizer's schedule: "steps", and for each of its "groups" the values of its scheduled options at those steps.
RecordedSchedule = dict[str, Any]


@dataclass(frozen=True)
class ShortRun:
    """A run that follows the whole run's schedule in fewer steps, and is then ended."""

    steps: int
    whole_steps: int
    schedules: list[RecordedSchedule]  # one for each of the script's optimizers


@dataclass(frozen=True)
class Factory:
    """What builds a contender. It stays pickled until the script has imported torch."""

    pickled: bytes
    python: tuple[int, int] | None = None  # the only version that can load it, if the pickle holds code
    source: str | None = None  # where any other Python finds it, as "file.py:name"


@dataclass(frozen=True)
class Swap:
    """The optimizer that steps in place of the script's. `Swap()` is the script's own optimizer, untouched."""

    factory: Factory | None = None  # None for the script's own optimizer
    settings: bytes | None = None  # pickled, as they may hold torch's objects
    own_rate: float = 1.0  # each of the script's learning rates is multiplied by settings["lr"] / own_rate
    has_own_decay: bool = False  # whether the user gave the contender a weight decay, in place of the script's
    scales: tuple[float, ...] = ()  # a further factor on the learning rates of each of several optimizers
    short: ShortRun | None = None


@dataclass(frozen=True)
class Advice:
    """What `steepest run` tells a script's processes."""

    name: str
    swap: Swap
    matches_update_size: bool = False  # whether to find the learning rate, as no study has tuned it
    built_rate: float = 0.0  # what the study's script built its optimizer with, when it peaked at the swap's `own_rate`


@dataclass(frozen=True)
class ChildConfig:
    """What a study tells a script's processes."""

    seed: int  # for the generators that the script leaves unseeded
    shift: int  # added to the seeds that it sets
    swap: Swap | None  # None if its optimizers are left alone
    probe_steps: dict[str, Swap] | None = None  # by name: swaps to try on the first gradients, before halting
    began: int = 0  # the run's start by `time.time_ns`, which tells older files from those that it wrote
    output: str = ""  # the file that it prints to
    home: str = ""  # the run's folder
    label: RunLabel | None = None  # what trackers call the run


class Journal:
    """Lines of JSON, each appended in one write, so that processes can share the file and die at any time."""

    def __init__(self, channel: str) -> None:
        self.channel = channel

    def note(self, event: str, **facts: Any) -> None:
        """Append one event to the journal, with `facts` that JSON can hold."""
        line = json.dumps({"event": event, "process": os.getpid(), **facts}) + "\n"
        with open(os.path.join(self.channel, JOURNAL), "ab", buffering=0) as file:
            file.write(line.encode())

    def refuse(self, reason: str) -> NoReturn:
        """Stop the run, and tell the user `reason`. An exception would not do, as the script might catch it."""
        self.note("refusal", reason=reason)
        self.halt()

    def halt(self) -> NoReturn:
        """Have the driver end the whole command, so that a launcher does not go on to its next line."""
        for stream in sys.__stdout__, sys.__stderr__:
            if stream is not None and not stream.closed:
                stream.flush()
        open(os.path.join(self.channel, HALT), "ab").close()
        self.wait()

    def wait(self) -> NoReturn:
        """Sleep until the driver ends this process."""
        while True:
            time.sleep(60)
