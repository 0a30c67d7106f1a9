"""What a runner tells a study, and what it must do."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from steepest.contenders.resolved import ResolvedOptimizer
from steepest.records import Outcome, Planned, TaskFacts

# Takes runs that ended together, and their outcomes.
Finish = Callable[[Sequence[Planned], Sequence[Outcome]], None]


@dataclass(frozen=True)
class Subject:
    """What a study is about."""

    facts: TaskFacts  # the runner keeps its `ways` up to date
    key: str  # a hash of all that decides a run's result, but its optimizer, its seed and what it goes on to read
    entrants: Mapping[str, ResolvedOptimizer]
    environment: dict[str, str]
    scores_untrained: bool = False  # whether it can do a run named UNTRAINED
    baseline: str | None = None  # unless the user names one
    short_length: float | None = None  # the share of a whole run that its short runs have; None if it has none
    why_whole: str = ""  # a sentence that says why it has no short runs
    first_run: Planned | None = None  # the untouched script, which the checks have trained and the budget counts
    scoring: str = ""  # a hash of how a score is read from a run; after a change the runner reads its runs again


class Runner(Protocol):
    subject: Subject

    @property
    def workers(self) -> int:
        """How many runs it would train at once."""

    def seconds(self, runs: Sequence[Planned]) -> float | None:
        """What one worker should need for this round; None if only a run can tell."""

    def train(self, runs: Sequence[Planned], due: Collection[Planned], extent: "Extent", finish: Finish) -> None:
        """Train those of a round that are `due`. Which others are done already must not change a result."""


@dataclass(frozen=True)
class Extent:
    """About how many runs a study has in all, and how many are still to train."""

    total: int
    left: int


@dataclass(frozen=True)
class StudyContext:
    """What a runner may use of the study that it works for. It matters to one whose checks take a whole run."""

    folder: Path | None  # it exists, and no other study can use it meanwhile; None in a dry run
    seed: int
    say: Callable[[str], None]  # shows a line to the user
    check: Callable[[Mapping[str, ResolvedOptimizer]], None]  # refuses a budget that is too small for these optimizers
    # These two keep JSON values by name in study.db, or in memory in a dry run. `recall` gives None for a new name.
    # People share study.db, so it must get no raw output, command line or environment values.
    recall: Callable[[str], Any]
    remember: Callable[[str, Any], None]
    arguments: Mapping[str, Any]  # what `compare` was called with, other than the task, so that it can be resumed
    callbacks: Sequence[Callable[..., object]] = ()  # the user's, which are called between runs


class Trainable:
    """A `Function` or a `Command`: the user's own training loop, which `compare` takes in place of a `Task`."""

    name: str
    steps: int | None

    def field(self, optimizers: Any) -> Any:
        """The optimizers to compare, given those that the user named, or None."""
        return optimizers
