"""What a runner tells a study, and what it must do."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from steepest.contenders.resolved import ResolvedOptimizer
from steepest.records import Outcome, Planned, TaskFacts

# It takes runs that ended together, and their outcomes.
Finish = Callable[[Sequence[Planned], Sequence[Outcome]], None]


@dataclass(frozen=True)
class Subject:
    """What a study is about: the task, and the optimizers as they run on it."""

    facts: TaskFacts  # The runner keeps its `ways` up to date.
    key: str  # A hash of all that decides a run's result, but its optimizer, its seed and what it goes on to read.
    optimizers: Mapping[str, ResolvedOptimizer]
    environment: dict[str, str]
    scores_untrained: bool = False  # Whether the runner can do a run named UNTRAINED.
    baseline: str | None = None  # The baseline, unless the user names one.
    short_length: float | None = None  # The share of a whole run that a short run has; None if there are none.
    why_whole: str = ""  # A sentence that says why there are no short runs.
    first_run: Planned | None = None  # The untouched script, which the checks have trained and the budget counts.
    scoring: str = ""  # A hash of how a score is read from a run. After a change the runner reads its runs again.


@dataclass(frozen=True)
class Extent:
    """About how many whole runs a study has in all, and how many are still to train."""

    total: int
    left: int


class Runner(Protocol):
    """Trains the runs of one task, and knows nothing of why they were planned."""

    subject: Subject

    @property
    def workers(self) -> int:
        """How many runs would train at once."""

    def seconds(self, runs: Sequence[Planned]) -> float | None:
        """Return the time that one worker should need for this round, or None if only a run can tell."""

    def train(self, runs: Sequence[Planned], due: Collection[Planned], extent: Extent, finish: Finish) -> None:
        """Train the runs of a round that are `due`. Which others are done already must not change a result."""


@dataclass(frozen=True)
class StudyContext:
    """What a runner may use of the study that it works for. It matters to one whose checks take a whole run."""

    folder: Path | None  # It exists, and no other study can use it meanwhile. It is None in a dry run.
    out: Path  # The same folder, even in a dry run. Then it may be absent or in use, and must only be read.
    seed: int
    say: Callable[[str], None]  # Shows a line to the user.
    check: Callable[[Mapping[str, ResolvedOptimizer]], None]  # Refuses a budget that is too small for the optimizers.
    # These two keep JSON values by name in study.db, or in a dry run in a copy. `recall` gives None for a new name.
    # People share study.db, so it must get no raw output, command line or environment values.
    recall: Callable[[str], Any]
    remember: Callable[[str, Any], None]
    arguments: Mapping[str, Any]  # What `compare` was called with, other than the task, so that it can be resumed.
    callbacks: Sequence[Callable[..., object]] = ()  # The user's functions, which are called between runs.


class Trainable:
    """A `Function` or a `Command`: the user's own training loop, which `compare` takes in place of a `Task`."""

    name: str
    steps: int | None

    def field(self, optimizers: Any) -> Any:
        """Return the optimizers to compare, given those that the user named, or None."""
        return optimizers
