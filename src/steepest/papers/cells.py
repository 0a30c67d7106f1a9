"""A study in whose folder a column's cells add up, command by command."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from steepest.records import UNTRAINED, Outcome, Planned
from steepest.runners.base import Subject
from steepest.study.designs.choice import Plan, grid
from steepest.study.designs.paper_cells import PaperCells
from steepest.study.storage.assembly import note_cut_short
from steepest.study.study import Study


class ColumnStudy(Study):
    """All the paper's optimizers are entered, since only an entered one's finished runs can be recognised."""

    design: PaperCells
    picks: Collection[str]

    @classmethod
    def of_picks(cls, picks: Collection[str], subject: Subject, plan: Plan, folder: Path | None, command: str) -> Any:
        return type(cls.__name__, (cls,), {"picks": picks}).over(subject, plan, folder, command)  # type: ignore[attr-defined]

    def _design(self) -> PaperCells:
        def has_ended(run: Planned) -> bool:
            return any(self._holds(outcome.reading) for outcome in self._stored.get(self._key(run), ()))

        return PaperCells(grid(self.plan, self.searches, self.subject.facts, True), self.picks, has_ended)

    def _is_retried(self, run: Planned) -> bool:
        return run.name == UNTRAINED or self.design.is_asked_for(run)

    def tell_together(self, runs: Sequence[Planned], outcomes: Sequence[Outcome]) -> None:
        super().tell_together(runs, outcomes)
        if runs[0].repeat == 0:
            self._show(self._keys)

    def _show(self, runs: Iterable[Planned]) -> None:
        """A pick joins the study with its first result. Until then, what the folder shows stays on show."""
        if self._shown is None:
            note_cut_short(self._store)
        self._shown = len(self._keys)
        names = {run.name for run, key in self._keys.items() if run.repeat == 0 and key in self._outcomes} - {UNTRAINED}
        if names or not self._stored:
            names = names or set(self.picks)
            repeats = {run.repeat for run in self._keys if run.name in names}
            record = self.design.describe(self._record())
            contenders = [facts for facts in record.contenders if facts.name in names]
            shown = [run for run in self._keys if run.name in (*names, UNTRAINED) and run.repeat in repeats]
            shown.sort(key=lambda run: run.repeat)
            self._publish(replace(record, contenders=contenders, planned_repeats=len(repeats)), shown, anew=True)
