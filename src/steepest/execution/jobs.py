"""What passes between the driver and whoever trains."""

from concurrent.futures import Future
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
    is_audited: bool = False  # a plain run for a worker to repeat; or with `speedups`, the audit of those
    keeps_weights: bool = False
    patience: float | None = None  # the seconds without a step after which a worker is ended


@dataclass
class Ended:
    """A job's outcomes, and for an audit what else was seen."""

    outcomes: list[Outcome]
    trace: list[float] = field(default_factory=list)  # losses, in the order in which they came
    inputs: RunInputs = field(default_factory=RunInputs)  # what it read and wrote
    objection: str | None = None  # to the job's speed-ups


class StudyAssignment(Protocol):
    """All that it takes to do a study's jobs. A worker is sent it once."""

    def arrive(self, device: "torch.device") -> "StudyAssignment":
        """Settle into another process."""

    def do(self, job: Job, device: "torch.device") -> Ended: ...


class WorkerLostError(Exception):
    """The process that had a job died before finishing it."""


class HungError(WorkerLostError):
    """It was ended for making no step."""


class Executor(Protocol):
    """Other processes that do jobs."""

    environment: dict[str, str]  # where the runs happen

    @property
    def workers(self) -> int:
        """How many jobs make progress at once."""

    @property
    def capacity(self) -> int:
        """How many it can have under way."""

    def assign(self, assignment: StudyAssignment) -> None:
        """Hand over the study that the next jobs belong to."""

    def submit(self, job: Job) -> Future[Ended]: ...

    def result(self, future: Future[Ended]) -> Ended:
        """Or raise WorkerLostError."""

    def abandon(self, future: Future[Ended]) -> None: ...

    def close(self) -> None:
        """Stop at once."""
