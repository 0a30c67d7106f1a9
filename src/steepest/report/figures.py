"""The figures of a study and of a suite. A function returns None if there is nothing to draw."""

from collections import defaultdict
from math import inf, isfinite

from steepest.analysis import Analysis, Overview, Standing
from steepest.analysis.standing import mean_curve, mean_seconds
from steepest.analysis.trend import best_lr
from steepest.analysis.tuning import is_number, tuning_score
from steepest.report import charts
from steepest.report.blocks import Figure
from steepest.report.charts import IntervalRow, Span, Spec
from steepest.report.units import Units, duration, memory, setting
from steepest.stats import Interval

_MOST_DOTS = 1500
_MOST_RUNS = 3000


def scores(analysis: Analysis) -> Figure | None:
    """Draw the score of each seed or repeat, with the optimizer's score and its interval."""
    ranked, units, unit = analysis.ranked, Units(analysis), analysis.summary.unit
    if not ranked:
        return None
    rows, most = [], max(_MOST_DOTS // len(ranked), 10)
    for standing in ranked:
        estimate = Interval(*map(units.scaled, standing.finding.interval or (standing.mean or 0.0,) * 3))
        dots = [units.scaled(score) for score in charts.thinned(standing.scores, most)]
        rows.append(IntervalRow(standing.name, estimate, standing.name in analysis.shortlist, dots))
    caption = f"Small dots are the scores of single {unit}s, and large marks those in the table."
    if most < analysis.repeats:
        caption += f" Only {most:,} evenly spaced {unit}s have a dot."
    if any(standing.finding.interval for standing in ranked):
        caption += " Bars are 95% intervals."
    if analysis.shortlist:
        caption += (
            f" Blue diamonds are on the shortlist. A {unit} that two optimizers share brings both the same luck, so "
            "the verdict can separate optimizers whose scores overlap."
        )
    low, high = charts.focus((dot for row in rows for dot in row.dots), analysis.study.task.higher_is_better)
    means = [row.estimate.mean for row in rows if all(low <= dot <= high for dot in row.dots)]
    span = min([low, *means]), max([high, *means])
    return charts.interval_figure("scores", rows, units.split + units.label, span, caption)


def gaps(analysis: Analysis) -> Figure | None:
    """Draw each optimizer's gap to the baseline, if any gap has a limit."""
    if not any(isfinite(limit) for gap in analysis.gaps.values() for limit in gap[1:]):
        return None
    units, higher, baseline = Units(analysis), analysis.study.task.higher_is_better, analysis.study.baseline
    rows = [
        IntervalRow(name, Interval(*map(units.scaled, gap)), not gap.low <= 0 <= gap.high)
        for name, gap in analysis.gaps.items()
    ]
    caption = (
        f"Each optimizer's score minus that of {baseline}; {'right' if higher else 'left'} is better. In 95% of "
        "studies all the intervals hold at once. Blue diamonds have intervals that exclude zero."
    )
    span = _around_zero([row.estimate for row in rows], higher)
    return charts.interval_figure("gaps", rows, f"gap to {baseline} ({units.gap_label})", span, caption, True)


def held_out(analysis: Analysis) -> Figure | None:
    """Draw the held-out metric against steps."""
    units, task = Units(analysis), analysis.study.task
    curves = {
        standing.name: {step: units.scaled(y) for step, y in mean_curve(standing.kept, "held_out_metric").items()}
        for standing in analysis.ranked
    }
    caption = f"The mean {units.curve_split}{task.metric} of the whole runs that were scored."
    label = units.curve_split + units.label
    return charts.curve_figure("held-out", curves, "steps", label, task.higher_is_better, caption)


def training_loss(analysis: Analysis) -> Figure | None:
    """Draw the training loss against steps."""
    curves = {standing.name: mean_curve(standing.kept, "train_loss") for standing in analysis.ranked}
    caption = "The mean training loss of the whole runs that were scored."
    return charts.curve_figure("training-loss", curves, "steps", "training loss", False, caption)


def budget(analysis: Analysis) -> Figure | None:
    """Draw a grid's scores against the number of trials."""
    units, higher = Units(analysis), analysis.study.task.higher_is_better
    curves = {
        standing.name: {x: units.scaled(y) for x, y in enumerate(standing.finding.score_by_trials, 1) if isfinite(y)}
        for standing in analysis.ranked
    }
    caption = "The mean score, had tuning stopped after so many trials. A line still improving at its end needs more."
    return charts.curve_figure("budget", curves, "trials", units.split + units.label, higher, caption)


def learning_rate(analysis: Analysis) -> Figure | None:
    """Draw every run's validation score against its learning rate."""
    units, higher = Units(analysis), analysis.study.task.higher_is_better
    tuned = [standing for standing in analysis.standings if standing.pilot or "lr" in standing.facts.space]
    most = _MOST_RUNS // min(len(tuned) or 1, charts.MOST_PANELS)
    panels = {own.name: marks for own in tuned if (marks := _tuning_marks(own, units, -inf if higher else inf, most))}
    if not panels:
        return None
    series = defaultdict(list)  # The axis covers the peaks of short runs and of whole runs.
    for name, marks in panels.items():
        for mark in marks:
            if isfinite(mark.get("y", inf)):
                series[name, mark["kind"] == "short run"].append(mark["y"])
    span = charts.focus_on_peaks(list(series.values()), higher) if series else (0.0, 1.0)
    label = units.label if analysis.has_one_score else f"validation {units.label}"
    caption = "The vertical line is the recommended learning rate, and the shaded band the range that was searched."
    if any(run.length < 1 for run in analysis.study.runs):
        caption += " Short runs only find settings, and are never ranked."
    title = f"{label} against learning rate"
    return charts.panel_figure("learning-rate", panels, title, charts.log_axis(), span, caption)


def _tuning_marks(standing: Standing, units: Units, worst: float, most: int) -> list[Spec]:
    """Return a point for up to `most` runs and the pilot, with the searched range and the recommended learning rate."""
    kept = {id(run) for run in standing.kept}
    marks: list[Spec] = []
    for run in standing.runs + standing.pilot:
        lr, score = run.hyperparameters.get("lr"), tuning_score(run.outcome)
        if is_number(lr) and lr > 0 and run.outcome.status in ("ok", "diverged"):
            kind = "pilot" if run.stage == "pilot" else "scored run" if id(run) in kept else "other run"
            kind = "diverged" if score is None else "short run" if run.length < 1 else kind
            marks.append({"kind": kind, "x": lr, "y": worst if score is None else units.scaled(score)})
    if not marks:
        return []
    marks = charts.thinned(sorted(marks, key=lambda mark: mark["x"]), most)
    marks.sort(key=lambda mark: mark["kind"] == "scored run")  # Later marks are drawn on top.
    searched, best = standing.facts.space.get("lr"), (standing.finding.settings or {}).get("lr")
    if searched is not None and searched.low and searched.high:
        marks.append({"kind": "band", "x": searched.low, "x2": searched.high})
    if is_number(best) and best > 0:
        marks.append({"kind": "vertical", "x": best})
    return marks


def costs(analysis: Analysis) -> Figure | None:
    """Draw the time of a step, the time of a run and the memory of each optimizer's state."""
    standings = analysis.standings
    return charts.bar_figure(
        "costs",
        {
            "time of one step()": ({own.name: own.facts.step_seconds for own in standings}, duration),
            "time of a run": ({own.name: mean_seconds(own.kept) for own in standings}, duration),
            "memory of its state": ({own.name: own.facts.state_bytes for own in standings}, memory),
        },
        "Shorter is better. A step() is timed apart from the runs, without the forward and backward passes. A run's "
        "time is the mean of the runs that were scored, and includes their scoring.",
    )


def gaps_along_axis(overview: Overview) -> Figure | None:
    """Draw each optimizer's gap to the baseline at each point of a suite's axis."""
    if overview.axis is None or not any(overview.shown_gaps.values()):
        return None
    last = next(analysis for analysis in reversed(overview.analyses.values()) if analysis.ranked)
    units, higher = Units(last), last.study.task.higher_is_better
    points = [
        {name: Interval(*map(units.scaled, gap)) for name, gap in at_point.items()}
        for at_point in overview.shown_gaps.values()
    ]
    intervals = [gap for at_point in points for gap in at_point.values()]
    span = charts.with_intervals(_around_zero(intervals, higher), intervals)
    caption = (
        f"Each optimizer's score minus that of {overview.baseline}, both tuned again at each point; "
        f"{'up' if higher else 'down'} is better. Bars are 95% intervals that hold all at once at each point, and a "
        "bar that reaches the end of the axis may have no limit."
    )
    return _along_axis("gaps", overview, points, f"gap to {overview.baseline} ({units.gap_label})", span, caption)


def learning_rates_along_axis(overview: Overview) -> Figure | None:
    """Draw each optimizer's recommended learning rate at each point of a suite's axis."""
    points = [
        {standing.name: lr for standing in analysis.ranked if (lr := best_lr(standing))}
        for analysis in overview.analyses.values()
    ]
    if overview.axis is None or not (means := [lr.mean for at_point in points for lr in at_point.values()]):
        return None
    caption = "The recommended learning rate. A bar shows where the best may lie, as far as the axis goes."
    return _along_axis("rates", overview, points, "best learning rate", (min(means) / 5, max(means) * 5), caption)


def _along_axis(
    name: str, overview: Overview, points: list[dict[str, Interval]], up: str, span: Span, caption: str
) -> Figure:
    """Draw a panel for each optimizer from `points`, which has the optimizers' estimates at each point of the axis."""
    axis, keys = charts.labelled_axis([setting(analysis.study.value) for analysis in overview.analyses.values()])
    zero = [{"kind": "dashed", "x": x, "y": 0} for x in keys] if name == "gaps" else []
    panels: dict[str, list[Spec]] = {}
    for optimizer in overview.means:
        for x, at_point in zip(keys, points, strict=True):
            if estimate := at_point.get(optimizer):
                marks = panels.setdefault(optimizer, list(zero))
                marks += [{"kind": kind, "x": x, "y": estimate.mean} for kind in ("line", "estimate")]
                marks.append({"kind": "bar", "x": x, "y": estimate.low, "y2": estimate.high})
    return charts.panel_figure(name, panels, f"{up} against {overview.axis}", axis, span, caption)


def _around_zero(gaps: list[Interval], higher_is_better: bool) -> Span:
    low, high = charts.focus([0.0, *(gap.mean for gap in gaps)], higher_is_better)
    return min(low, 0), max(high, 0)
