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
    space: Mapping[str, Any]  # as `contenders.spaces` takes them
    fixed: Mapping[str, Any]
    start_rate: float | None  # its default rate, if the design must find one with no range to go by
    rule: str | None = None  # those with the same one are searched from the same first rate
    # Set where it starts from a neighbour's settings: their quantiles in `space`. The rate is then `start_rate`.
    centre: Mapping[str, float] | None = None


class Design(Protocol):
    @property
    def expected(self) -> Mapping[str, float]:
        """About how many whole runs each optimizer gets in all, if the study does not end early."""

    def next_round(self, history: History) -> list[Planned]:
        """The runs to train next, or none at the end. The same history always gives the same round."""

    def describe(self, record: StudyRecord, history: History) -> StudyRecord:
        """The record, with what these runs have settled: its `design` and `summary`, and each contender's `space`."""
