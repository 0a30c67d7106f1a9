"""Charts with a row for each optimizer: scores, gaps and costs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from math import isfinite
from statistics import median_low
from typing import Any

from steepest.analysis import Analysis, Standing
from steepest.report.axes import FULL_HEIGHT, UNKEYED, Spec, focus, keyed, name_axis, thinned, value_axis
from steepest.report.blocks import Figure, printable
from steepest.report.tables import status
from steepest.report.units import Units, duration, memory
from steepest.report.vega import BLUE, GREY, INK, SLATE
from steepest.stats import Interval

# A title, a value for each optimizer, how to show one, and what to say of none.
Column = tuple[str, Sequence[float | None], Callable[[float], str], str]

_MOST_POINTS = 1500
_WIDTH = 440  # A phone can show a chart of this width whole.
_LOOK = {
    "shape": {"field": "shape", "type": "nominal", "scale": None},
    "color": {"field": "colour", "type": "nominal", "scale": None},
    "description": {"field": "tip"},
}


@dataclass(frozen=True)
class IntervalRow:
    """One optimizer's estimate and the repeats behind it, in the units of the axis."""

    name: str
    estimate: Interval
    label: str
    stands_out: bool
    points: dict[str, float] = field(default_factory=dict)  # by their tooltips


def scores_figure(analysis: Analysis) -> Iterator[Figure]:
    """The score of each seed or repeat, with the optimizer's score and its interval."""
    ranked, units, unit = analysis.ranked, Units.of(analysis), analysis.summary.unit
    if not ranked:
        return
    rows, most = [], max(_MOST_POINTS // len(ranked), 10)
    for each in ranked:
        shown = thinned(list(each.finding.scores.items()), most)
        points = {f"{unit} {repeat}: {units.score(score)}": units.scaled(score) for repeat, score in shown}
        estimate = Interval(*map(units.scaled, each.finding.interval or (each.mean or 0.0,) * 3))
        is_shortlisted = bool(status(each.name, analysis.verdict, len(ranked)))
        rows.append(IntervalRow(each.name, estimate, units.score(each.mean), is_shortlisted, points))
    caption = f"Small dots are the scores of single {unit}s, and large marks those in the table."
    if most < analysis.repeats:
        caption += f" Only {most:,} evenly spaced {unit}s have a dot."
    if any(each.finding.interval for each in ranked):
        caption += " Bars are 95% intervals."
    if analysis.verdict and len(ranked) > 1:
        caption += (
            f" Blue diamonds are on the shortlist. A {unit} that two optimizers share brings both the same luck, so "
            "the verdict can separate optimizers whose scores overlap."
        )
    low, high = focus((value for row in rows for value in row.points.values()), analysis.study.task.higher_is_better)
    means = [row.estimate.mean for row in rows if all(low <= value <= high for value in row.points.values())]
    span = min([low, *means]), max([high, *means])
    yield interval_figure("scores", rows, units.split + units.label, span, caption)


def gaps_figure(analysis: Analysis, gaps: dict[str, Interval], baseline: str, width: int = _WIDTH) -> Iterator[Figure]:
    """Each optimizer's gap to the baseline, if any gap has a limit to draw."""
    if not any(isfinite(limit) for gap in gaps.values() for limit in gap[1:]):
        return
    units, higher = Units.of(analysis), analysis.study.task.higher_is_better
    rows = [
        IntervalRow(name, Interval(*map(units.scaled, gap)), units.number(gap.mean, "+"), gap.low > 0 or gap.high < 0)
        for name, gap in gaps.items()
    ]
    low, high = focus([0.0, *(row.estimate.mean for row in rows)], higher)
    caption = (
        f"Each optimizer's score minus that of {baseline}; {'right' if higher else 'left'} is better. In 95% of "
        "studies all the intervals hold at once. Blue diamonds have intervals that exclude zero."
    )
    title = f"gap to {baseline} ({units.gap_label})"
    yield interval_figure("gaps", rows, title, (min(low, 0), max(high, 0)), caption, dashed_at=0, width=width)


def interval_figure(
    name: str,
    rows: list[IntervalRow],
    title: str,
    span: tuple[float, float],
    caption: str,
    dashed_at: float | None = None,
    width: int = _WIDTH,
) -> Figure:
    """A bar for each row, on an axis that covers `span` and the bars within it, except for outsized ones."""
    estimates = [Interval(*(each if isfinite(each) else row.estimate.mean for each in row.estimate)) for row in rows]
    if any(estimate != row.estimate for estimate, row in zip(estimates, rows, strict=True)):
        caption += " A mark with no bar on one side has no known limit there."
    widths = [each.high - each.low for each in estimates if each.high > each.low]
    widest = 5 * median_low(widths or [0]) + span[1] - span[0]
    within = [each for each in estimates if span[0] <= each.mean <= span[1]]
    limits = [*span, *(limit for each in within if each.high - each.low <= widest for limit in each)]
    x = value_axis("value", title, min(limits), max(limits), ticks=width // 80)
    left, right = x["scale"]["domain"]

    def mark(value: float, shape: str, **rest: Any) -> Spec:
        beyond = "triangle-left" if value < left else "triangle-right" if value > right else None
        return {"value": min(max(value, left), right), "shape": beyond or shape, "beyond": beyond, **rest}

    dots, bars, marks = [], [], []
    for index, (row, (mean, low, high)) in enumerate(zip(rows, estimates, strict=True)):
        key = keyed(index, row.name)
        dots += [mark(value, "circle", name=key, colour=GREY, tip=tip) for tip, value in row.points.items()]
        look = {"name": key, "colour": BLUE if row.stands_out else SLATE, "tip": f"{printable(row.name)}: {row.label}"}
        bars.append(mark(low, "", end=min(max(high, left), right), **look))
        marks += [mark(limit, "", **look) for limit in (low, high) if not left <= limit <= right]
        marks.append(mark(mean, "diamond" if row.stands_out else "circle", label=row.label, **look))
    layers = [
        _layer(dots, {"type": "point", "filled": True, "size": 30, "opacity": 0.7, "yOffset": 6}, _LOOK),
        _layer(bars, {"type": "rule", "strokeWidth": 2}, _LOOK | {"shape": None, "x2": {"field": "end"}}),
        _layer(marks, {"type": "point", "filled": True, "size": 120, "opacity": 1}, _LOOK),
    ]
    if dashed_at is not None:
        dashed = {"type": "rule", "color": INK, "strokeDash": [4, 3], "aria": False}
        layers.insert(0, _layer([{"value": dashed_at}], dashed, FULL_HEIGHT))
    for side, align, shift in (("triangle-left", "left", 9), ("triangle-right", "right", -9)):
        if labelled := [each for each in marks if each["beyond"] == side and "label" in each]:
            text = {"type": "text", "align": align, "dx": shift, "dy": -7, "color": INK, "aria": False}
            layers.append(_layer(labelled, text, {"text": {"field": "label"}}))
    if any(each["beyond"] for each in dots + marks):
        caption += " Triangles point to values beyond the axis."
    spec = {"width": width, "height": {"step": 26}, "encoding": {"x": x, "y": name_axis(140)}, "layer": layers}
    return Figure(name, spec, caption)


def _layer(rows: list[Spec], mark: Spec, encoding: Spec) -> Spec:
    return {"data": {"values": rows}, "mark": mark, "encoding": {key: each for key, each in encoding.items() if each}}


def costs_figure(analysis: Analysis) -> Iterator[Figure]:
    """Time per step and memory, side by side."""
    standings = analysis.standings
    columns: list[Column] = [
        ("time of one step()", [each.facts.step_seconds for each in standings], duration, "not measured"),
        ("memory of its state", [each.facts.state_bytes for each in standings], memory, "not measured"),
    ]
    caption = "Step times leave out the forward and backward passes, and were measured apart from the runs."
    yield from labelled_bars("costs", standings, columns, f"Shorter is better. {caption}")


def labelled_bars(name: str, standings: list[Standing], columns: list[Column], caption: str) -> Iterator[Figure]:
    """A panel of bars for each column that has a value."""
    rows = []
    for index, (title, values, show, absent) in enumerate(columns):
        if all(value is None for value in values):
            continue
        largest = max(value or 0 for value in values) or 1
        for row, (each, value) in enumerate(zip(standings, values, strict=True)):
            label = show(value) if value is not None else "not judged" if each.finding.not_judged else absent
            where = {"name": keyed(row, each.name), "title": keyed(index, title)}
            rows.append(where | {"share": (value or 0) / largest, "label": label})
    if rows:
        yield Figure(name, _bars(rows), caption)


def _bars(rows: list[Spec]) -> Spec:
    x = {"field": "share", "type": "quantitative", "axis": None, "scale": {"domain": [0, 1.35]}, "stack": None}
    bars = {"mark": {"type": "bar", "color": BLUE, "height": 12, "aria": False}}
    labels = {
        "mark": {"type": "text", "align": "left", "dx": 4, "fontSize": 11, "color": INK, "aria": False},
        "encoding": {"text": {"field": "label"}},
    }
    header = {"labelExpr": UNKEYED, "labelAnchor": "start", "labelLimit": _WIDTH // 2}
    return {
        "data": {"values": rows},
        "facet": {"field": "title", "type": "ordinal", "title": None, "header": header},
        "columns": 2,
        "spacing": 12,
        "spec": {
            "width": _WIDTH // 2,
            "height": {"step": 20},
            "encoding": {"x": x, "y": name_axis(140)},
            "layer": [bars, labels],
        },
    }
