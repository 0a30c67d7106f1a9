"""Gaps to the baseline over a suite's tasks, or along an axis with the best rates."""

from collections.abc import Callable, Iterator

from steepest.analysis import Analysis, Overview
from steepest.analysis.trend import best_rate
from steepest.report.axes import UNKEYED, Spec, focus, keyed, panels, value_axis
from steepest.report.blocks import Answer, Cell, Figure, Table, printable
from steepest.report.score_charts import gaps_figure
from steepest.report.units import MISSING, Units, setting
from steepest.report.vega import BLUE, INK
from steepest.stats import Interval

_MOST_PANELS = 60
Series = dict[str, dict[str, Interval]]  # by optimizer, and then by point


def answer(overview: Overview) -> Answer | None:
    """Whether the lead of the first point's best rival to the baseline is still there at the last."""
    points = [point for point, gaps in overview.gaps.items() if gaps]
    if overview.pending or overview.axis is None or len(points) < 2:
        return None
    first, last, baseline = points[0], points[-1], overview.baseline
    name = next((name for name in overview.gaps[first] if name in overview.gaps[last]), None)
    if name is None:
        return None
    side, details = {}, []
    for point in points:
        analysis = overview.analyses[point]
        if gap := overview.gaps[point].get(name):
            units = Units.of(analysis)
            side[point] = ((gap.low > 0) - (gap.high < 0)) * analysis.study.task.sign
            details.append(f"{units.number(gap.mean, '+')} ({units.limits(gap, '+')}) at {point}")
    words = {1: "beats", 0: "cannot be told from", -1: "loses to"}
    if len(set(side.values())) == 1:
        headline = f"{name} {words[side[first]]} {baseline} at every point, from {first} to {last}."
    else:
        headline = f"{name} {words[side[first]]} {baseline} at {first}, and {words[side[last]]} it at {last}."
    label = Units.of(overview.analyses[last]).gap_label
    return Answer(headline, [f"Its gap ({label}), with 95% intervals: {'; '.join(details)}."])


def gap_tables(overview: Overview, across: int) -> list[Table]:
    """Each task's gaps in its own units, so many tasks to a table."""
    tasks = [task for task, gaps in overview.gaps.items() if gaps]
    return [_gap_table(overview, tasks[start : start + across]) for start in range(0, len(tasks), across)]


def _gap_table(overview: Overview, tasks: list[str]) -> Table:
    units = {task: Units.of(overview.analyses[task]) for task in tasks}

    def cell(name: str, task: str) -> Cell:
        if (gap := overview.gaps[task].get(name)) is None:
            return Cell(MISSING)
        return Cell(
            f"{units[task].number(gap.mean, '+')} ({units[task].limits(gap, '+')})", gap.low > 0 or gap.high < 0
        )

    names = [name for name in overview.means if name != overview.baseline]
    caption = "Score minus the baseline's, with 95% intervals that hold all at once in each column. Bold excludes zero."
    return Table(
        [f"gap to {overview.baseline}", *(f"{task}: {units[task].gap_label}" for task in tasks)],
        [[name, *(cell(name, task) for task in tasks)] for name in names],
        "l" + "r" * len(tasks),
        caption,
    )


def gap_figures(overview: Overview) -> Iterator[Figure]:
    if overview.axis is None:
        yield from _task_gaps(overview)
        return
    last = next((each for each in reversed(overview.analyses.values()) if each.ranked), None)
    if last is None:
        return
    units, higher = Units.of(last), last.study.task.higher_is_better
    if gaps := _series(overview, lambda point, name: overview.gaps[point].get(name), units.scaled):
        low, high = focus([0.0, *(gap.mean for each in gaps.values() for gap in each.values())], higher)
        caption = (
            f"Each optimizer's score minus {overview.baseline}'s, both tuned again at each point; "
            f"{'up' if higher else 'down'} is better. Bars are 95% intervals that hold all at once at each point."
        )
        title = f"gap to {overview.baseline} ({units.gap_label})"
        yield _along("gaps", overview, gaps, title, (min(low, 0), max(high, 0)), caption)


def rate_figures(overview: Overview) -> Iterator[Figure]:
    analyses = overview.analyses if overview.axis is not None else {}
    if analyses and (rates := _series(overview, lambda point, name: _rate(analyses[point], name), float)):
        means = [rate.mean for each in rates.values() for rate in each.values()]
        is_budgeted = next(iter(analyses.values())).study.is_budgeted
        bars = "where the peak of the fitted curve may lie" if is_budgeted else "the repeats' mean best rate"
        caption = f"The recommended rate. Bars are 95% intervals for {bars}."
        yield _along("rates", overview, rates, "best learning rate", (min(means) / 5, max(means) * 5), caption)


def _rate(analysis: Analysis, name: str) -> Interval | None:
    return next((best_rate(analysis, each) for each in analysis.standings if each.name == name), None)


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
    if name == "gaps":
        low = max(min(low, *(value.low for value in within)), low - room) if within else low
        high = min(max(high, *(value.high for value in within)), high + room) if within else high
    y = value_axis("mean", up, low, high)
    bottom, top = y["scale"]["domain"]
    places = {point: keyed(at, setting(each.study.value)) for at, (point, each) in enumerate(overview.analyses.items())}
    rows: list[Spec] = [
        value._asdict()
        | {"name": keyed(place, optimizer), "x": places[point], "tip": printable(f"{point}: {value.mean:.3g}")}
        | {"shape": "triangle-down" if value.mean < bottom else "triangle-up" if value.mean > top else "circle"}
        for place, (optimizer, each) in enumerate(series.items())
        for point, value in each.items()
    ]
    labels = {"labelExpr": UNKEYED, "labelAngle": 0, "labelOverlap": "greedy", "labelLimit": 80}
    x = {"field": "x", "type": "ordinal", "scale": {"type": "point", "domain": list(places.values())}, "axis": labels}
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
    wide = panels(f"{up} against {overview.axis}", rows, layers, x, y)
    width = 280 if len(series) == 1 else 130
    narrow = wide | {"columns": 2, "spec": wide["spec"] | {"width": width, "height": int(width * 0.8)}}
    narrow["title"] = {"text": wide["title"], "limit": 330, "fontSize": 12}
    narrow["facet"] = wide["facet"] | {"header": {"labelExpr": UNKEYED, "labelLimit": width}}
    return Figure(name, wide, caption, narrow)


def _task_gaps(overview: Overview) -> Iterator[Figure]:
    charts = []
    for task, analysis in overview.against_baseline.items():
        better = "right" if analysis.study.task.higher_is_better else "left"
        title = {"text": printable(task), "subtitle": f"{better} is better", "limit": 320, "fontSize": 13}
        charts += [(figure.narrow or {}) | {"title": title} for figure in gaps_figure(analysis)]
    if charts:
        caption = (
            f"Each optimizer's score minus {overview.baseline}'s, in each task's own units. Bars are 95% intervals "
            "that hold all at once within a task, and blue diamonds have ones that exclude zero."
        )
        wide, narrow = ({"concat": charts, "columns": columns, "spacing": 24} for columns in (3, 1))
        yield Figure("gaps", wide, caption, narrow)
