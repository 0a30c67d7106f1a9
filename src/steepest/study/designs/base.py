"""What a design is given. From the same history, its `next_round` must always plan the same runs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from steepest.records import Outcome, Planned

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
