"""What passes between the driver and the process that trains."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from steepest.identity.recorder import RunInputs
from steepest.records import Outcome, Planned

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, eq=False)
class Job:
    """Runs of one seed that train together, and are stored together or not at all."""

    runs: tuple[Planned, ...]
    speedups: frozenset[str] = frozenset()
    is_audited: bool = False  # It is a plain run for a worker to repeat or, with `speedups`, the audit of those.
    keeps_weights: bool = False
    patience: float | None = None  # A worker is ended after so many seconds without a step.


@dataclass
class Ended:
    """A job's outcomes, with what an audit needs to know of it."""

    outcomes: list[Outcome]
    trace: list[float] = field(default_factory=list)  # The losses, in the order in which they came.
    inputs: RunInputs = field(default_factory=RunInputs)  # What the job read and wrote.
    objection: str | None = None  # Why the job's speed-ups cannot be trusted.
    is_lost: bool = False  # The job killed or hung its workers, and its one outcome says how.


class StudyAssignment(Protocol):
    """All that it takes to do a study's jobs. A worker is sent it once."""

    def arrive(self, device: "torch.device") -> "StudyAssignment":
        """Return the assignment as it is used in a worker that has just unpickled it."""

    def do(self, job: Job, device: "torch.device") -> Ended:
        """Train a job's runs on the device."""
