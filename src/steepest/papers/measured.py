"""A column's study, reduced to the few numbers that are set beside the paper's."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, takewhile
from statistics import fmean

from steepest.analysis import Analysis
from steepest.analysis.standing import Standing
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
    return measure.endswith("accuracy")


@dataclass(frozen=True)
class Measured:
    """Plain JSON values, so that figures can be kept without their study."""

    values: dict[str, dict[str, list[float]]]  # by measure and optimizer, one for each repeat
    repeats: int  # that every judged optimizer has; some may have more
    sequential: bool
    test_examples: int
    notes: list[str]
    environment: dict[str, str]
    failed: list[str] = field(default_factory=list)  # their figures are shown, but never judged

    @property
    def odd_data(self) -> str:
        """How the task's notes say that its data differs from the paper's; empty if it does not."""
        labels = (note.partition(":")[0].lower() for note in self.notes)
        return next((label for label in labels if label in ("partial data", "altered data")), "")

    def means(self, measure: str) -> dict[str, float]:
        return {name: fmean(values) for name, values in self.values[measure].items()}

    def judged(self, measure: str) -> dict[str, list[float]]:
        """What the column is ranked on: all that have not failed, in the repeats that they share."""
        return self.paired(measure, (name for name in self.values[measure] if name not in self.failed))

    def paired(self, measure: str, names: Iterable[str]) -> dict[str, list[float]]:
        """These optimizers' values in the repeats that all of them have."""
        values = {name: self.values[measure][name] for name in names}
        shared = min(map(len, values.values()), default=0)
        return {name: each[:shared] for name, each in values.items()}

    def verdict(self, measure: str, names: Iterable[str], baseline: str | None = None) -> Verdict | None:
        """None with too few repeats."""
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


def finished_cells(study: StudyRecord, ahead: Sequence[Run]) -> list[Standing]:
    """Each optimizer, best first, over as many repeats as it has finished, whether or not the others have.

    As in any study, a diverged run counts as the untrained model, and a failed one is never a score.
    """
    untrained = dict(enumerate(study.untrained)) | {r.repeat: r.outcome for r in ahead if r.optimizer == UNTRAINED}
    cells = []
    for facts in study.contenders:
        own = [run for run in (*study.runs, *ahead) if run.optimizer == facts.name]
        counted = {
            run.repeat: replace(run, outcome=outcome)
            for run in own
            if run.outcome.status != "failed"
            and (outcome := run.outcome if run.outcome.status == "ok" else untrained.get(run.repeat))
            and outcome.test is not None
        }
        runs = [counted[repeat] for repeat in takewhile(counted.__contains__, count())]  # a gap would undo the pairing
        if runs:
            scores = [run.outcome.test or 0.0 for run in runs]
            kept = [run for run in own[: len(runs)] if run.outcome.status == "ok"]
            cells.append(Standing(facts, [], runs, scores=scores, kept=kept))
    return sorted(cells, key=lambda cell: fmean(cell.scores), reverse=study.task.higher_is_better)


def failed_cells(analysis: Analysis) -> list[str]:
    return [standing.name for standing in analysis.standings if standing.failures]


def measure_column(column: Column, analysis: Analysis, cells: Sequence[Standing]) -> Measured:
    study, failed = analysis.study, failed_cells(analysis)
    values: dict[str, dict[str, list[float]]] = {measure: {} for measure in column.measures}
    for cell in cells:
        for measure in column.measures:
            read = [value for run in cell.runs if (value := _READERS[measure](run.outcome)) is not None]
            if len(read) == len(cell.runs):
                values[measure][cell.name] = read
    diverged = [
        f"{cell.name} diverged in {cell.lost_repeats} of {len(cell.runs)} runs, which count as untrained."
        for cell in cells
        if cell.lost_repeats
    ]
    repeats = min((len(cell.runs) for cell in cells if cell.name not in failed), default=0)
    examples, notes = study.task.examples["test"] or 1, [*study.task.notes, *diverged]
    return Measured(values, repeats, study.sequential, examples, notes, study.environment, failed)
