"""What a design is given, and what it must do."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from steepest.records import Outcome, Planned, StudyRecord

# Every run that a study has had, in the order in which they were planned, each with its outcome.
History = Sequence[tuple[Planned, Outcome]]
# Yields a round, and is sent its outcomes in the same order. A study is resumed by replaying it from the start.
Rounds = Generator[list[Planned], list[Outcome], None]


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
    def expected(self) -> dict[str, int]:
        """About how many runs each optimizer gets in all, if the study does not end early."""

    def rounds(self) -> Rounds:
        """The same outcomes always lead to the same rounds."""

    def describe(self, record: StudyRecord) -> StudyRecord:
        """The record, with what the rounds so far have settled: `design`, each contender's `space` and `trials`."""
