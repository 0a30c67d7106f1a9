"""Gaps to the baseline over a suite's tasks, or along an axis with the best learning rates."""

from collections.abc import Callable, Iterator
from math import isfinite

from steepest.analysis import Analysis, Overview
from steepest.analysis.trend import best_lr
from steepest.report.axes import UNKEYED, Spec, focus, keyed, panels, value_axis
from steepest.report.blocks import Answer, Cell, Figure, Table, printable
from steepest.report.score_charts import gaps_figure
from steepest.report.units import Units, setting
from steepest.report.vega import BLUE, INK
from steepest.stats import Interval

_MOST_PANELS = 60
Series = dict[str, dict[str, Interval]]  # by optimizer, and then by point


def answer(overview: Overview) -> Answer | None:
    """Whether the lead of the first point's best rival to the baseline is still there at the last."""
    points = [point for point, gaps in overview.shown_gaps.items() if gaps]
    if overview.pending or overview.axis is None or len(points) < 2:
        return None
    first, last, baseline = points[0], points[-1], overview.baseline
    name = next((name for name in overview.shown_gaps[first] if name in overview.shown_gaps[last]), None)
    if name is None:
        return None
    words, details = {}, []
    for point in points:
        if gap := overview.shown_gaps[point].get(name):
            words[point] = _relation(overview.analyses[point], name, baseline, gap)
            details.append(f"{Units.of(overview.analyses[point]).estimate(gap)} at {point}")
    if len(set(words.values())) == 1:
        headline = f"{name} {words[first]} {baseline} at every point, from {first} to {last}."
    else:
        headline = f"{name} {words[first]} {baseline} at {first}, and {words[last]} it at {last}."
    label = Units.of(overview.analyses[last]).gap_label
    return Answer(headline, [f"Its gap ({label}), with 95% intervals: {'; '.join(details)}."])


def _relation(analysis: Analysis, name: str, baseline: str, gap: Interval) -> str:
    """If one of the two leads the study, its verdict decides, which allows for headroom. Otherwise the gap does."""
    verdict = analysis.verdict
    if verdict and verdict.leader in (name, baseline):
        is_shown = not {name, baseline} <= set(verdict.shortlist)
    else:
        is_shown = gap.low > 0 or gap.high < 0
    if not is_shown:
        return "cannot be told from"
    return "beats" if gap.mean * analysis.study.task.sign > 0 else "loses to"


def gap_tables(overview: Overview, across: int) -> list[Table]:
    """Each task's gaps in its own units, so many tasks to a table."""
    tasks = [task for task, gaps in overview.shown_gaps.items() if gaps]
    return [_gap_table(overview, tasks[start : start + across]) for start in range(0, len(tasks), across)]


def _gap_table(overview: Overview, tasks: list[str]) -> Table:
    units = {task: Units.of(overview.analyses[task]) for task in tasks}

    def cell(name: str, task: str) -> Cell:
        gap = overview.shown_gaps[task].get(name)
        return Cell(units[task].estimate(gap), gap is not None and (gap.low > 0 or gap.high < 0))

    names = [name for name in overview.means if name != overview.baseline]
    caption = (
        "Score minus the baseline's, with 95% intervals that hold all at once in each column. Bold ones exclude zero. "
        "A limit that the task's runs or its verdict do not support is left out."
    )
    return Table(
        [f"gap to {overview.baseline}", *(f"{task}: {units[task].gap_label}" for task in tasks)],
        [[name, *(cell(name, task) for task in tasks)] for name in names],
        "l" + "r" * len(tasks),
        caption,
    )


def gap_figures(overview: Overview) -> Iterator[Figure]:
    """The gaps to the baseline along the axis, or else on each task."""
    if overview.axis is None:
        yield from _task_gaps(overview)
        return
    last = next((each for each in reversed(overview.analyses.values()) if each.ranked), None)
    if last is None:
        return
    units, higher = Units.of(last), last.study.task.higher_is_better
    if gaps := _series(overview, lambda point, name: overview.shown_gaps[point].get(name), units.scaled):
        low, high = focus([0.0, *(gap.mean for each in gaps.values() for gap in each.values())], higher)
        caption = (
            f"Each optimizer's score minus that of {overview.baseline}, both tuned again at each point; "
            f"{'up' if higher else 'down'} is better. Bars are 95% intervals that hold all at once at each point; "
            "one that reaches the end of the axis may have no limit."
        )
        title = f"gap to {overview.baseline} ({units.gap_label})"
        yield _along("gaps", overview, gaps, title, (min(low, 0), max(high, 0)), caption)


def lr_figures(overview: Overview) -> Iterator[Figure]:
    """The recommended learning rates along the axis, if there is one."""
    analyses = overview.analyses if overview.axis is not None else {}
    best = {point: {each.name: best_lr(each) for each in analysis.ranked} for point, analysis in analyses.items()}
    if analyses and (series := _series(overview, lambda point, name: best[point].get(name), float)):
        means = [lr.mean for each in series.values() for lr in each.values()]
        caption = "The recommended learning rate. A bar shows where the best may lie, as far as the axis goes."
        yield _along("rates", overview, series, "best learning rate", (min(means) / 5, max(means) * 5), caption)


def _series(overview: Overview, find: Callable[[str, str], Interval | None], scale: Callable[[float], float]) -> Series:
    series = {
        name: {point: Interval(*map(scale, found)) for point in overview.analyses if (found := find(point, name))}
        for name in list(overview.means)[:_MOST_PANELS]
    }
    return {name: each for name, each in series.items() if each}


def _along(name: str, overview: Overview, series: Series, up: str, span: tuple[float, float], caption: str) -> Figure:
    """A panel for each optimizer, on an axis that covers `span` and the bars in it, up to twice as far again."""
    (low, high), room = span, 2 * (span[1] - span[0])
    within = [value for each in series.values() for value in each.values() if low <= value.mean <= high]
    within = [value for value in within if all(map(isfinite, value))]
    if name == "gaps":
        low = max(min(low, *(value.low for value in within)), low - room) if within else low
        high = min(max(high, *(value.high for value in within)), high + room) if within else high
    y = value_axis("mean", up, low, high)
    bottom, top = y["scale"]["domain"]
    keys = {point: keyed(at, setting(each.study.value)) for at, (point, each) in enumerate(overview.analyses.items())}
    rows: list[Spec] = [
        {"mean": value.mean, "low": max(value.low, bottom), "high": min(value.high, top)}
        | {"name": keyed(index, optimizer), "x": keys[point], "tip": printable(f"{point}: {value.mean:.3g}")}
        | {"shape": "triangle-down" if value.mean < bottom else "triangle-up" if value.mean > top else "circle"}
        for index, (optimizer, each) in enumerate(series.items())
        for point, value in each.items()
    ]
    labels = {"labelExpr": UNKEYED, "labelAngle": 0, "labelOverlap": "greedy", "labelLimit": 80}
    x = {"field": "x", "type": "ordinal", "scale": {"type": "point", "domain": list(keys.values())}, "axis": labels}
    marks = {"shape": {"field": "shape", "type": "nominal", "scale": None}, "description": {"field": "tip"}}
    layers: list[Spec] = [
        {"mark": {"type": "line", "color": BLUE, "strokeWidth": 1.5, "aria": False}},
        {
            "mark": {"type": "rule", "color": BLUE, "strokeWidth": 2, "opacity": 0.55, "aria": False},
            "encoding": {"y": y | {"field": "low", "title": None}, "y2": {"field": "high"}},
        },
        {"mark": {"type": "point", "filled": True, "color": BLUE, "size": 55, "opacity": 1}, "encoding": marks},
    ]
    if name == "gaps":
        across = {"x": {"value": 0}, "x2": {"value": "width"}, "y": {"datum": 0}}
        layers.insert(
            0, {"mark": {"type": "rule", "color": INK, "strokeDash": [4, 3], "aria": False}, "encoding": across}
        )
    if any(row["shape"] != "circle" for row in rows):
        caption += " Triangles point to values beyond the axis."
    return Figure(name, panels(f"{up} against {overview.axis}", rows, layers, x, y), caption)


def _task_gaps(overview: Overview) -> Iterator[Figure]:
    charts = []
    for task, analysis in overview.analyses.items():
        better = "right" if analysis.study.task.higher_is_better else "left"
        title = {"text": printable(task), "subtitle": f"{better} is better", "limit": 320, "fontSize": 13}
        figures = gaps_figure(analysis, overview.shown_gaps[task], overview.baseline, width=240)
        charts += [figure.spec | {"title": title} for figure in figures]
    if charts:
        caption = (
            f"Each optimizer's score minus that of {overview.baseline}, in each task's own units. Bars are 95% "
            "intervals that hold all at once within a task, and blue diamonds have ones that exclude zero. A mark "
            "with no bar on one side has no known limit there."
        )
        yield Figure("gaps", {"concat": charts, "columns": 3, "spacing": 24}, caption)
