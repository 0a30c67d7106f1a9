"""The contents of results.json and runs.csv."""

import csv
import json
from dataclasses import asdict
from io import StringIO
from math import inf
from typing import Any

from steepest.analysis import Analysis, Overview
from steepest.analysis.frames import gap_rows, run_rows, run_values, speedup_values, summary_values
from steepest.records import ContenderFacts, Run
from steepest.stats import Verdict

FORMAT = 1
_VERDICT_KEYS = ("leader", "regret", "challenger", "winner", "shortlist", "negligible", "more_repeats", "more_runs")


def study_json(analysis: Analysis) -> str:
    """Everything but the curves."""
    study, summary = analysis.study, analysis.summary
    contenders = {facts.name: facts for facts in study.contenders}
    optimizers = [
        {
            **asdict(standing.facts),
            **summary_values(analysis, standing),
            "scores": standing.scores,
            "edges": [asdict(edge) for edge in standing.finding.edges],
            "not_judged": standing.finding.not_judged,
        }
        for standing in analysis.standings
    ]
    return _dump(
        {
            "format": FORMAT,
            "metric": study.task.metric,
            "higher_is_better": study.task.higher_is_better,
            **_verdict_values(analysis.verdict),
            "doubt": summary.doubt,
            "noise": summary.noise,
            "untouched": summary.untouched,
            "spent": summary.spent,
            "budget": summary.budget,
            "ended": summary.has_ended,
            "sequential": study.sequential,
            "baseline": study.baseline,
            "repeats": analysis.repeats,
            "planned_repeats": study.planned_repeats,
            "trials": study.trials,
            "seed": study.seed,
            "target": analysis.arrivals.target if analysis.arrivals else None,
            "speedup_target": analysis.speedups.target if analysis.speedups else None,
            "equal": study.equal,
            "scale": study.scale,
            "design": study.design,
            "needed": [asdict(each) for each in summary.needed],
            "task": asdict(study.task),
            "environment": study.environment,
            "optimizers": optimizers,
            "pilot": [_run(run, contenders[run.optimizer]) for run in study.pilot],
            "runs": [_run(run, contenders[run.optimizer]) for run in study.runs],
        }
    )


def suite_json(overview: Overview, folders: dict[str, str], unreadable: dict[str, str]) -> str:
    """The overall verdict, and where each task's own results are."""
    tasks = [
        {
            "name": name,
            "folder": folders[name],
            "metric": analysis.study.task.metric,
            "higher_is_better": analysis.study.task.higher_is_better,
            **_verdict_values(analysis.verdict),
            "notes": analysis.study.task.notes,
        }
        for name, analysis in overview.analyses.items()
    ]
    optimizers = [
        {"name": name, "mean_rank": overview.mean_ranks.get(name), "means": means}
        | speedup_values(overview.speedups, name)
        for name, means in overview.means.items()
    ]
    head = {"format": FORMAT, "metric": "mean rank", "higher_is_better": False, **_verdict_values(overview.verdict)}
    missing = {"unreadable": unreadable, "pending": overview.pending}
    gaps = {"baseline": overview.baseline, "axis": overview.axis, "gaps": gap_rows(overview)}
    return _dump(head | {"repeats": overview.repeats, "tasks": tasks, "optimizers": optimizers} | gaps | missing)


def runs_csv(analysis: Analysis) -> str:
    """A row for each run."""
    columns, rows = run_rows(analysis.study.runs)
    file = StringIO()
    writer = csv.writer(file)
    writer.writerow(map(_as_text, columns))
    writer.writerows(map(_as_text, row) for row in rows)
    return file.getvalue()


def _as_text(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula; after an apostrophe it shows it."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def shareable_error(run: Run, facts: ContenderFacts) -> str | None:
    """A failed run's error for files that people share. Only the first line of a script's is free of its output."""
    if run.outcome.error is None or facts.script is None:
        return run.outcome.error
    return run.outcome.error.partition("\n")[0].partition(" Its output ends")[0]


def _verdict_values(verdict: Verdict | None) -> dict[str, Any]:
    values = {key: getattr(verdict, key, None) for key in _VERDICT_KEYS}
    return {key: None if value == inf else value for key, value in values.items()}  # JSON has no infinity.


def _run(run: Run, facts: ContenderFacts) -> dict[str, Any]:
    further = {"metrics": run.outcome.metrics} if run.outcome.metrics else {}
    return run_values(run) | {"hyperparameters": run.hyperparameters, "error": shareable_error(run, facts)} | further


def _dump(document: dict[str, Any]) -> str:
    """A line for each key, optimizer and run: easy to search, and far quicker to write than indented JSON."""

    def lines(value: Any) -> str:
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return "[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n ]"
        return json.dumps(value)

    return "{\n" + ",\n".join(f' "{key}": {lines(value)}' for key, value in document.items()) + "\n}\n"
