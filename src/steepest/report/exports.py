"""Turns a study or a suite into rows of plain values, for pandas frames, results.json and runs.csv."""

import csv
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from io import StringIO
from itertools import zip_longest
from math import inf, isfinite
from typing import TYPE_CHECKING, Any

from steepest.analysis import Analysis, Overview, Standing
from steepest.analysis.speedups import Speedups, length_of
from steepest.analysis.trend import best_lr
from steepest.records import ContenderFacts, Run
from steepest.stats import Interval, Verdict

if TYPE_CHECKING:
    import pandas as pd

Row = dict[str, Any]

FORMAT = 1
_VERDICT_KEYS = ("leader", "regret", "challenger", "winner", "shortlist", "negligible", "more_repeats", "more_runs")
_RUN_COLUMNS = ("optimizer", "repeat", "trial", "status", "val", "test", "test_loss", "seconds", "stage", "length")
_CURVE_COLUMNS = ("optimizer", "repeat", "trial", "kept", "step", "split", "loss", "metric", "stage", "length")
_FLOAT_COLUMNS = {"val", "test", "test_loss", "loss", "metric", "mean", "low", "high", "headroom"}
_FLOAT_COLUMNS |= {"gap", "gap_low", "gap_high"}


def frame(rows: Sequence[Any], columns: list[str] | None = None) -> "pd.DataFrame":
    """Make a pandas frame from dicts, or from lists and their `columns`. Scores are floats even if all are missing."""
    import pandas as pd  # This takes longer than a whole report, which does without it.

    table = pd.DataFrame(rows, columns=columns)
    return table.astype({name: float for name in _FLOAT_COLUMNS.intersection(table) if table[name].isna().all()})


def run_rows(runs: list[Run]) -> tuple[list[list[Any]], list[str]]:
    """Return a row for each run and the names of the columns, with one for each hyperparameter and further metric."""
    names = list(dict.fromkeys(name for run in runs for name in run.hyperparameters))
    metrics = list(dict.fromkeys(name for run in runs for name in run.outcome.metrics))
    columns = [*_RUN_COLUMNS, *(f"hyperparameters.{name}" if name in _RUN_COLUMNS else name for name in names)]
    rows = [
        [*_run_values(run).values(), *map(run.hyperparameters.get, names), *map(run.outcome.metrics.get, metrics)]
        for run in runs
    ]
    return rows, columns + [f"metrics.{name}" for name in metrics]


def curves_frame(analysis: Analysis) -> "pd.DataFrame":
    """Make a frame with a row for each point of each run's curves."""
    kept = {id(run) for standing in analysis.standings for run in standing.kept}
    split, rows = analysis.study.task.curve_split, []
    for run in analysis.study.runs:
        curves = run.outcome.curves
        points: list[Any] = [(x, "train", y, None) for x, y in zip(curves.train_steps, curves.train_loss, strict=True)]
        held_out = zip_longest(curves.held_out_steps, curves.held_out_loss, curves.held_out_metric)
        points += [(step, split, loss, metric) for step, loss, metric in held_out]
        which = run.optimizer, run.repeat, run.trial, id(run) in kept
        rows += [(*which, *point, run.stage, run.length) for point in points]
    return frame(rows, list(_CURVE_COLUMNS))


def summary_row(analysis: Analysis, standing: Standing) -> Row:
    """Return one optimizer's figures, with None for a figure that does not exist."""
    verdict, finding, arrivals = analysis.verdict, standing.finding, analysis.arrivals
    _, low, high = _interval_values("mean", finding.interval).values()
    row = {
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
        row |= _interval_values("gap", verdict.gaps.get(standing.name) if verdict else None)
    if analysis.study.equal == "time":
        row["steps"] = length_of(analysis.study, standing)
    row |= _speedup_values(analysis.speedups, standing.name)
    return row | {f"metrics.{name}": standing.metric(name) for name in analysis.metrics}


def overview_frame(overview: Overview) -> "pd.DataFrame":
    """Make a frame with a row for each optimizer: its mean rank, and its mean score on each task."""
    rows = [
        [name, overview.mean_ranks.get(name), *means.values(), *_speedup_values(overview.speedups, name).values()]
        for name, means in overview.means.items()
    ]
    return frame(rows, ["optimizer", "mean_rank", *overview.analyses, *_speedup_values(overview.speedups, "")])


def gap_rows(overview: Overview) -> list[Row]:
    """Return a row for each task and optimizer, with its gap to the baseline and its best learning rate."""
    return [
        {"task": task, "value": analysis.study.value, "optimizer": standing.name, "mean": standing.mean}
        | _interval_values("gap", overview.gaps[task].get(standing.name))
        | _interval_values("lr", best_lr(standing))
        for task, analysis in overview.analyses.items()
        for standing in analysis.standings
    ]


def study_json(analysis: Analysis) -> str:
    """Write a study's results.json, which holds everything but the curves."""
    study, summary = analysis.study, analysis.summary
    contenders = {facts.name: facts for facts in study.contenders}
    optimizers = [
        {
            **asdict(standing.facts),
            **summary_row(analysis, standing),
            "scores": standing.scores,
            "edges": [asdict(edge) for edge in standing.finding.edges],
            "not_judged": standing.finding.not_judged,
        }
        for standing in analysis.standings
    ]

    def rows(runs: list[Run]) -> Iterator[Row]:
        for run in runs:
            error = shareable_error(run, contenders[run.optimizer])
            further = {"metrics": run.outcome.metrics} if run.outcome.metrics else {}
            yield _run_values(run) | {"hyperparameters": run.hyperparameters, "error": error} | further

    return _dump(
        **_verdict_values(study.task.metric, study.task.higher_is_better, analysis.verdict),
        doubt=summary.doubt,
        noise=summary.noise,
        untouched=summary.untouched,
        spent=summary.spent,
        budget=summary.budget,
        ended=summary.has_ended,
        sequential=study.sequential,
        baseline=study.baseline,
        repeats=analysis.repeats,
        planned_repeats=study.planned_repeats,
        trials=study.trials,
        seed=study.seed,
        target=analysis.arrivals.target if analysis.arrivals else None,
        speedup_target=analysis.speedups.target if analysis.speedups else None,
        equal=study.equal,
        scale=study.scale,
        design=study.design,
        needed=[asdict(runs) for runs in summary.needed],
        task=asdict(study.task),
        environment=study.environment,
        optimizers=optimizers,
        pilot=list(rows(study.pilot)),
        runs=list(rows(study.runs)),
    )


def suite_json(overview: Overview, folders: dict[str, str], unreadable: dict[str, str]) -> str:
    """Write a suite's results.json, which holds the overall verdict and the `folders` of the tasks' own results."""
    tasks = [
        {"name": name, "folder": folders[name]}
        | _verdict_values(analysis.study.task.metric, analysis.study.task.higher_is_better, analysis.verdict)
        | {"notes": analysis.study.task.notes}
        for name, analysis in overview.analyses.items()
    ]
    optimizers = [
        {"name": name, "mean_rank": overview.mean_ranks.get(name), "means": means}
        | _speedup_values(overview.speedups, name)
        for name, means in overview.means.items()
    ]
    return _dump(
        **_verdict_values("mean rank", False, overview.verdict),
        repeats=overview.repeats,
        tasks=tasks,
        optimizers=optimizers,
        baseline=overview.baseline,
        axis=overview.axis,
        gaps=gap_rows(overview),
        unreadable=unreadable,
        pending=overview.pending,
    )


def runs_csv(analysis: Analysis) -> str:
    """Write a study's runs.csv."""
    rows, columns = run_rows(analysis.study.runs)
    file = StringIO()
    csv.writer(file).writerows(map(_as_text, row) for row in [columns, *rows])
    return file.getvalue()


def shareable_error(run: Run, facts: ContenderFacts) -> str | None:
    """Return a failed run's error for files that people share. Only the first line of a script's has no output."""
    if run.outcome.error is None or facts.script is None:
        return run.outcome.error
    return run.outcome.error.partition("\n")[0].partition(" Its output ends")[0]


def _as_text(value: Any) -> Any:
    """Put an apostrophe before text that starts like a formula, which a spreadsheet would otherwise run."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def _run_values(run: Run) -> Row:
    outcome = run.outcome
    values = (run.optimizer, run.repeat, run.trial, outcome.status, outcome.val, outcome.test, outcome.test_loss)
    return dict(zip(_RUN_COLUMNS, (*values, outcome.seconds, run.stage, run.length), strict=True))


def _interval_values(name: str, interval: Interval | None) -> Row:
    """Return columns such as `gap`, `gap_low` and `gap_high`. JSON has no infinity, so that becomes None."""
    values = [value if isfinite(value) else None for value in interval] if interval else [None] * 3
    return dict(zip((name, f"{name}_low", f"{name}_high"), values, strict=True))


def _speedup_values(speedups: Speedups | None, name: str) -> Row:
    if speedups is None:
        return {}
    steps, seconds = (found.steps, found.seconds) if (found := speedups.by_name.get(name)) else (None, None)
    return _interval_values("speedup", steps) | _interval_values("time_speedup", seconds)


def _verdict_values(metric: str, higher_is_better: bool, verdict: Verdict | None) -> Row:
    values = {key: getattr(verdict, key, None) for key in _VERDICT_KEYS}
    finite = {key: None if value == inf else value for key, value in values.items()}
    return {"metric": metric, "higher_is_better": higher_is_better, **finite}


def _dump(**document: Any) -> str:
    """Write JSON with a line for each key, optimizer and run, which is far quicker than indenting all of it."""

    def lines(value: Any) -> str:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return "[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n ]"
        return json.dumps(value)

    items = {"format": FORMAT, **document}.items()
    return "{\n" + ",\n".join(f' "{key}": {lines(value)}' for key, value in items) + "\n}\n"
