"""Reduces a column's study to the few numbers that are set beside the paper's."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, takewhile
from statistics import fmean

from steepest.analysis import Analysis
from steepest.analysis.standing import by_optimizer
from steepest.papers.protocols import Column
from steepest.records import UNTRAINED, Outcome, Run, StudyRecord
from steepest.stats import FEWEST_REPEATS, Verdict, judge

_READERS: Mapping[str, Callable[[Outcome], float | None]] = {
    "accuracy": lambda outcome: outcome.test,
    "loss": lambda outcome: outcome.test_loss,
    "best accuracy": lambda outcome: max(outcome.curves.held_out_metric, default=outcome.test),
    "training loss": lambda outcome: outcome.curves.train_loss[-1] if outcome.curves.train_loss else None,
}


def higher_is_better(measure: str) -> bool:
    """Say whether a measure is an accuracy, and not a loss."""
    return measure.endswith("accuracy")


@dataclass(frozen=True)
class Measured:
    """Our figures for one column, as plain JSON values, so that they can be kept without their study."""

    values: dict[str, dict[str, list[float]]]  # By measure and optimizer, with a value for each repeat.
    repeats: int  # How many repeats every judged optimizer has. Some may have more.
    sequential: bool
    test_examples: int
    notes: list[str]
    environment: dict[str, str]
    failed: list[str] = field(default_factory=list)  # The figures of these optimizers are shown, but never judged.

    @property
    def odd_data(self) -> str:
        """How the task's notes say that its data differs from the paper's; empty if it does not."""
        labels = (note.partition(":")[0].lower() for note in self.notes)
        return next((label for label in labels if label in ("partial data", "altered data")), "")

    def means(self, measure: str) -> dict[str, float]:
        """Return each optimizer's mean over all its repeats."""
        return {name: fmean(values) for name, values in self.values[measure].items()}

    def judged(self, measure: str) -> dict[str, list[float]]:
        """Return what the column is ranked on: the optimizers that have not failed, in the repeats that they share."""
        return self.paired(measure, (name for name in self.values[measure] if name not in self.failed))

    def paired(self, measure: str, names: Iterable[str]) -> dict[str, list[float]]:
        """Return these optimizers' values in the repeats that all of them have."""
        values = {name: self.values[measure][name] for name in names}
        shared = min(map(len, values.values()), default=0)
        return {name: own[:shared] for name, own in values.items()}

    def verdict(self, measure: str, names: Iterable[str], baseline: str | None = None) -> Verdict | None:
        """Judge these optimizers by a measure, or return None if they share too few repeats."""
        scores = self.paired(measure, names)
        if min(map(len, scores.values()), default=0) < FEWEST_REPEATS:
            return None
        return judge(
            scores,
            higher_is_better(measure),
            sequential=self.sequential,
            baseline=baseline,
            resolution=1 / self.test_examples if higher_is_better(measure) else 0.0,
        )


def finished_cells(study: StudyRecord, ahead: Sequence[Run]) -> dict[str, list[Run]]:
    """Return each optimizer's runs, in as many repeats as that optimizer has finished.

    As in any study, a diverged run has the scores of the untrained model, and a failed run has none.
    """
    runs = by_optimizer([*study.runs, *ahead])
    untrained = dict(enumerate(study.untrained)) | {run.repeat: run.outcome for run in runs[UNTRAINED]}
    cells = {}
    for facts in study.contenders:
        counted = {}
        for run in runs[facts.name]:
            status = run.outcome.status
            scored = run.outcome if status == "ok" else untrained.get(run.repeat)
            if status != "failed" and scored and scored.test is not None:
                counted[run.repeat] = replace(run, outcome=replace(scored, status=status))
        if 0 in counted:  # The repeats after a gap are left out, as they would undo the pairing.
            cells[facts.name] = [counted[repeat] for repeat in takewhile(counted.__contains__, count())]
    return cells


def failed_cells(analysis: Analysis) -> list[str]:
    """Name the optimizers of a column that have a failed run."""
    return [standing.name for standing in analysis.standings if standing.failures]


def measure_column(column: Column, analysis: Analysis, cells: Mapping[str, list[Run]]) -> Measured:
    """Read the column's measures off the runs that `finished_cells` returned."""
    study, failed = analysis.study, failed_cells(analysis)
    values: dict[str, dict[str, list[float]]] = {measure: {} for measure in column.measures}
    notes = list(study.task.notes)
    for name, runs in cells.items():
        for measure in column.measures:
            read = [value for run in runs if (value := _READERS[measure](run.outcome)) is not None]
            if len(read) == len(runs):
                values[measure][name] = read
        if diverged := sum(run.outcome.status != "ok" for run in runs):
            notes.append(f"{name} diverged in {diverged} of {len(runs)} runs, which count as untrained.")
    repeats = min((len(runs) for name, runs in cells.items() if name not in failed), default=0)
    return Measured(
        values, repeats, study.sequential, study.task.examples["test"] or 1, notes, study.environment, failed
    )
