"""Cells of a paper's table: each optimizer with the paper's settings, as often as it has been asked for."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from itertools import count

from steepest.records import UNTRAINED, Planned, StudyRecord
from steepest.study.designs.base import Rounds
from steepest.study.designs.grid import Grid


@dataclass(frozen=True)
class PaperCells:
    """The `picks` get the grid's repeats. Any other run that `has_ended` is taken in too, so that cells add up."""

    grid: Grid
    picks: Collection[str]
    has_ended: Callable[[Planned], bool]

    @property
    def expected(self) -> dict[str, int]:
        return {name: runs for name, runs in self.grid.expected.items() if name in self.picks}

    def is_asked_for(self, run: Planned) -> bool:
        return run.name in self.picks and run.repeat < self.grid.repeats

    def rounds(self) -> Rounds:
        """Under a time there are several, to stop between. All that has ended is in the first, and so stays on show."""
        rounds: list[list[Planned]] = [[]]
        waiting = 0
        for repeat in count():
            every = self.grid.repeat(repeat)
            cells = [run for run in every if run.name != UNTRAINED and (self.is_asked_for(run) or self.has_ended(run))]
            if not cells:
                break
            if waiting >= self.grid.round_runs:
                rounds, waiting = [*rounds, []], 0
            for run in cells + [run for run in every if run.name == UNTRAINED]:
                has_ended = self.has_ended(run)
                rounds[0 if has_ended else -1].append(run)
                waiting += not has_ended
        for runs in filter(None, rounds):  # noqa: UP028  (a filter cannot be sent the outcomes)
            yield runs

    def describe(self, record: StudyRecord) -> StudyRecord:
        return replace(self.grid.describe(record), design={"kind": "cells"})
