"""A study as flat rows, and as pandas frames."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from math import isfinite
from typing import TYPE_CHECKING, Any

from steepest.analysis.ranking import Analysis
from steepest.analysis.speedups import Speedups, length_of
from steepest.analysis.standing import Standing
from steepest.analysis.suite import Overview
from steepest.analysis.trend import best_lr
from steepest.records import Run, StudyRecord
from steepest.stats import Interval

if TYPE_CHECKING:
    import pandas as pd

_RUN_COLUMNS = ("optimizer", "repeat", "trial", "status", "val", "test", "test_loss", "seconds", "stage", "length")
_CURVE_COLUMNS = ("optimizer", "repeat", "trial", "kept", "step", "split", "loss", "metric", "stage", "length")
_FLOAT_COLUMNS = {"val", "test", "test_loss", "loss", "metric", "mean", "low", "high", "headroom"}
_FLOAT_COLUMNS |= {"gap", "gap_low", "gap_high"}


def run_values(run: Run) -> dict[str, Any]:
    """What says which run this is, and how it ended."""
    outcome = run.outcome
    values = (run.optimizer, run.repeat, run.trial, outcome.status, outcome.val, outcome.test, outcome.test_loss)
    return dict(zip(_RUN_COLUMNS, (*values, outcome.seconds, run.stage, run.length), strict=True))


def run_rows(runs: list[Run]) -> tuple[list[str], Iterator[list[Any]]]:
    """The column names, and a row for each run, with a column for each hyperparameter and further metric."""
    names = list(dict.fromkeys(name for run in runs for name in run.hyperparameters))
    columns = [*_RUN_COLUMNS, *(f"hyperparameters.{name}" if name in _RUN_COLUMNS else name for name in names)]
    metrics = list(dict.fromkeys(name for run in runs for name in run.outcome.metrics))
    columns += [f"metrics.{name}" for name in metrics]
    return columns, (
        [*run_values(run).values(), *map(run.hyperparameters.get, names), *map(run.outcome.metrics.get, metrics)]
        for run in runs
    )


def interval_values(name: str, interval: Interval | None) -> dict[str, float | None]:
    """Such as `gap`, `gap_low` and `gap_high`. JSON has no infinity, so that is None too."""
    values = [value if isfinite(value) else None for value in interval] if interval else [None] * 3
    return dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))


def speedup_values(speedups: Speedups | None, name: str) -> dict[str, float | None]:
    """An optimizer's speed-ups in steps and in time. 0 stands for a target that it does not reach."""
    if speedups is None:
        return {}
    steps, seconds = (each.steps, each.seconds) if (each := speedups.by_name.get(name)) else (None, None)
    return interval_values("speedup", steps) | interval_values("time_speedup", seconds)


def summary_values(analysis: Analysis, standing: Standing) -> dict[str, Any]:
    """One optimizer's figures; None where one does not exist."""
    verdict, finding, arrivals = analysis.verdict, standing.finding, analysis.arrivals
    _, low, high = interval_values("mean", finding.interval).values()
    values = {
        "rank": standing.rank,
        "mean": standing.mean,
        "low": low,
        "high": high,
        "repeats": len(standing.scores),
        "shortlisted": verdict is not None and standing.name in verdict.shortlist,
        "recommended": finding.settings,
        "diverged": standing.diverged,
        "failed": len(standing.failures),
        "steps_to_target": arrivals.steps_to_target(standing.name) if arrivals else None,
        "step_seconds": standing.facts.step_seconds,
        "state_bytes": standing.facts.state_bytes,
        "headroom": standing.headroom,
        "confirmed": bool(standing.scores) and finding.is_confirmed,
    }
    if analysis.study.baseline is not None:
        values |= interval_values("gap", verdict.gaps.get(standing.name) if verdict else None)
    if analysis.study.equal == "time":
        values["steps"] = length_of(analysis.study, standing)
    values |= speedup_values(analysis.speedups, standing.name)
    return values | {f"metrics.{name}": standing.metric(name) for name in analysis.metrics}


def summary_frame(analysis: Analysis) -> "pd.DataFrame":
    """A row for each optimizer, best first."""
    return _frame_of([{"optimizer": each.name, **summary_values(analysis, each)} for each in analysis.standings])


def runs_frame(study: StudyRecord) -> "pd.DataFrame":
    """A row for each run."""
    return _frame(*run_rows(study.runs))


def curves_frame(analysis: Analysis) -> "pd.DataFrame":
    """A row for each measurement of each run."""
    kept = {id(run) for standing in analysis.standings for run in standing.kept}
    split = analysis.study.task.curve_split

    def rows() -> Iterator[Sequence[Any]]:
        for run in analysis.study.runs:
            which, curves = (run.optimizer, run.repeat, run.trial, id(run) in kept), run.outcome.curves
            for step, loss in zip(curves.train_steps, curves.train_loss, strict=True):
                yield (*which, step, "train", loss, None, run.stage, run.length)
            for point in zip_longest(curves.held_out_steps, curves.held_out_loss, curves.held_out_metric):
                yield (*which, point[0], split, *point[1:], run.stage, run.length)

    return _frame(_CURVE_COLUMNS, rows())


def overview_frame(overview: Overview) -> "pd.DataFrame":
    """A row for each optimizer: its mean rank, and its mean score on each task."""
    speedups = {name: speedup_values(overview.speedups, name) for name in overview.means}
    rows = (
        [name, overview.mean_ranks.get(name), *means.values(), *speedups[name].values()]
        for name, means in overview.means.items()
    )
    return _frame(["optimizer", "mean_rank", *overview.analyses, *next(iter(speedups.values()), ())], rows)


def gap_rows(overview: Overview) -> list[dict[str, Any]]:
    """A row for each task and optimizer, with its gap to the baseline and its best learning rate."""
    return [
        {"task": task, "value": analysis.study.value, "optimizer": each.name, "mean": each.mean}
        | interval_values("gap", overview.gaps[task].get(each.name))
        | interval_values("lr", best_lr(each))
        for task, analysis in overview.analyses.items()
        for each in analysis.standings
    ]


def gaps_frame(overview: Overview) -> "pd.DataFrame":
    """The rows of `gap_rows`."""
    return _frame_of(gap_rows(overview))


def _frame_of(rows: list[dict[str, Any]]) -> "pd.DataFrame":
    return _frame(list(rows[0]), (list(row.values()) for row in rows))


def _frame(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> "pd.DataFrame":
    import pandas as pd  # This takes longer than a whole report, which does without it.

    frame = pd.DataFrame(list(rows), columns=list(columns))
    return frame.astype({name: float for name in _FLOAT_COLUMNS.intersection(columns) if frame[name].isna().all()})
