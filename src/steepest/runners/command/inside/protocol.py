"""What the driver tells a script's processes, and the journal in which they answer."""

import json
import os
import sys
import time
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from steepest.runners.command.inside.trackers import RunLabel

CHANNEL = "STEEPEST_CHANNEL"  # This environment variable names the folder of the next four files.
CONFIG = "config"  # It holds the pickled `ChildConfig`.
JOURNAL = "journal"  # It holds the events of all processes.
ACCESSES = "accesses"  # It lists the files and variables that they used.
HALT = "halt"  # This empty file asks the driver to end the command.
ADVICE = "STEEPEST_ADVICE"  # Under `steepest run`, this environment variable holds the `Advice`.

# More than one check ends with these sentences.
BY_HAND = (
    "Or have the script build each optimizer itself, and put {optimizer} and {lr} in the command; "
    "or use steepest.Function."
)
RESUMES = (
    "The script resumes from an earlier run's checkpoint: {}. Every run must start afresh. "
    "Turn resuming off, move the checkpoint away, or give the script {{out}} as its folder for checkpoints."
)


@dataclass(frozen=True)
class ShortRun:
    """A run that follows the whole run's schedule in fewer steps, and is then ended."""

    steps: int
    whole_steps: int
    schedules: list[dict[str, Any]]  # What a `ScheduleRecorder` noted, for each of the script's optimizers.


@dataclass(frozen=True)
class Swap:
    """What takes the steps of the script's optimizer. `Swap()` is that optimizer itself, untouched.

    Attributes:
        factory: What builds the contender, or None for the script's own optimizer. It is pickled apart, like the
            settings, because loading it imports torch.
        settings: The pickled hyperparameters.
        own_rate: Each of the script's learning rates is multiplied by `settings["lr"] / own_rate`.
        has_own_decay: Whether the user gave the contender a weight decay, in place of the script's.
        scales: A further factor on the learning rates of each of several optimizers.
        python: The only version of Python that can load `factory`, if its pickle holds code.
        source: Where any other Python finds the factory, as "file.py:name".
        short: The schedule to follow, in a short run.
    """

    factory: bytes | None = None
    settings: bytes | None = None
    own_rate: float = 1.0
    has_own_decay: bool = False
    scales: tuple[float, ...] = ()
    python: tuple[int, int] | None = None
    source: str | None = None
    short: ShortRun | None = None

    def scale(self, index: int) -> float:
        """Return the further factor for the script's optimizer number `index`."""
        return self.scales[index] if index < len(self.scales) else 1.0


@dataclass(frozen=True)
class Advice:
    """What `steepest run` tells a script's processes."""

    name: str
    swap: Swap
    matches_update_size: bool = False  # Whether to measure a learning rate, because no study has tuned one.
    built_rate: float = 0.0  # The learning rate that the script of the study built its optimizer with.


class GuardConfig(NamedTuple):
    """What a run may write without harm to the user's files."""

    folder: str  # This is the user's working folder.
    copy: str  # This is the run's copy of it.
    unmoved: list[str]  # These parts of the working folder are used where they are, as environments are.
    private: list[str]  # These folders are the run's own.
    caches: list[str]
    ledger: str  # This file lists what the run has made elsewhere.
    ledger_folders: list[str]  # The ledgers of other runs are here.


@dataclass(frozen=True)
class ChildConfig:
    """What a study tells a script's processes."""

    seed: int  # It seeds the generators that the script leaves unseeded.
    shift: int  # It is added to the seeds that the script sets.
    swap: Swap | None  # None leaves the script's optimizers alone.
    probe_steps: dict[str, Swap] | None = None  # A probe run tries these on its first gradients, and then halts.
    began: int = 0  # The run's start in nanoseconds, which tells older files from those that it wrote.
    home: str = ""  # The run's folder.
    label: RunLabel | None = None  # What trackers call the run.
    guard: GuardConfig | None = None  # The launcher adds it, once the run has a workspace.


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
