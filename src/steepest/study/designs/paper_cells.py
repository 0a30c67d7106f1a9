"""Cells of a paper's table: each optimizer with the paper's settings, as often as it has been asked for."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from steepest.records import UNTRAINED, Planned, StudyRecord
from steepest.study.designs.base import History
from steepest.study.designs.grid import Grid


@dataclass(frozen=True)
class PaperCells:
    """The `picks` get the grid's repeats. The history holds earlier calls' cells too, so that cells add up."""

    grid: Grid
    picks: Collection[str]

    @property
    def expected(self) -> dict[str, int]:
        return {name: runs for name, runs in self.grid.expected.items() if name in self.picks}

    def next_round(self, history: History) -> list[Planned]:
        ended = {(run.name, run.repeat) for run, _ in history}
        runs: list[Planned] = []
        for repeat in range(self.grid.repeats):
            cells = (run for run in self.grid.repeat(repeat, history) if run.name in (*self.picks, UNTRAINED))
            runs += [run for run in cells if (run.name, repeat) not in ended]
            if len(runs) >= self.grid.round_runs:
                break
        return runs

    def describe(self, record: StudyRecord, history: History) -> StudyRecord:
        """A pick joins the table with its first result, so one that is stopped before that changes no verdict."""
        names = {run.name for run, _ in history if run.repeat == 0} - {UNTRAINED} or self.picks
        record = self.grid.describe(record, history)
        contenders = [facts for facts in record.contenders if facts.name in names]
        return replace(record, contenders=contenders, design={"kind": "cells"})
