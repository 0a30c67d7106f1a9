"""What a design is given, and what it must do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from steepest.records import Outcome, Planned, StudyRecord

# Every run that a study has had, in the order in which they were planned, each with its outcome.
History = Sequence[tuple[Planned, Outcome]]


@dataclass(frozen=True)
class Search:
    """What is open about one optimizer."""

    name: str
    space: Mapping[str, Any]  # The settings to search, as `contenders.spaces` takes them.
    fixed: Mapping[str, Any]
    start_rate: float | None  # The first learning rate to try, if the design must find one with no range to go by.
    # After a neighbouring study, the quantiles in `space` of its settings. Its learning rate is then `start_rate`.
    centre: Mapping[str, float] | None = None


class Design(Protocol):
    """Chooses a study's runs, round by round."""

    def next_round(self, history: History) -> list[Planned]:
        """Return the runs to train next, or none at the end. The same history always gives the same round."""

    def describe(self, record: StudyRecord, history: History) -> StudyRecord:
        """Return the record with what these runs have settled: its `design`, `summary` and contenders' `space`."""
