"""Charts with a row for each optimizer: scores, gaps and costs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median_low
from typing import Any

from steepest.analysis import Analysis, Standing
from steepest.report.axes import FULL_HEIGHT, UNKEYED, Spec, focus, keyed, name_axis, thinned, value_axis
from steepest.report.blocks import Figure, printable
from steepest.report.tables import status
from steepest.report.units import Units, curve_split, duration, memory
from steepest.report.vega import BLUE, GREY, INK, SLATE
from steepest.stats import Interval, Verdict

# A title, a value for each optimizer, how to show one, and what to say of none.
Column = tuple[str, Sequence[float | None], Callable[[float], str], str]

_MOST_POINTS = 1500
_LOOK = {
    "shape": {"field": "shape", "type": "nominal", "scale": None},
    "color": {"field": "colour", "type": "nominal", "scale": None},
    "description": {"field": "tip"},
}
_ZERO = {
    "data": {"values": [{"value": 0}]},
    "mark": {"type": "rule", "color": INK, "strokeDash": [4, 3], "aria": False},
    "encoding": FULL_HEIGHT,
}


@dataclass(frozen=True)
class _Row:
    """One optimizer's estimate and the repeats behind it, in the units of the axis."""

    name: str
    estimate: Interval
    label: str
    stands_out: bool
    points: dict[str, float] = field(default_factory=dict)  # by their tooltips


def scores_figure(analysis: Analysis) -> Iterator[Figure]:
    """Each repeat's score, with the mean and its interval."""
    ranked, units = analysis.ranked, Units.of(analysis)
    if not ranked:
        return
    if analysis.verdict and analysis.verdict.leads and not analysis.study.is_imported:
        yield _leads_figure(analysis, analysis.verdict)
        return
    rows = []
    for each in ranked:
        shown = thinned(list(enumerate(each.scores)), max(_MOST_POINTS // len(ranked), 10))
        points = {f"repeat {repeat}: {units.score(score)}": units.scaled(score) for repeat, score in shown}
        estimate = Interval(*map(units.scaled, each.interval or (each.mean or 0.0,) * 3))
        shortlisted = bool(status(each.name, analysis.verdict, len(ranked)))
        rows.append(_Row(each.name, estimate, units.score(each.mean), shortlisted, points))
    caption = "Small dots are the repeats' scores, and large marks their means."
    if len(rows[0].points) < analysis.repeats:
        caption += f" Only {len(rows[0].points):,} evenly spaced repeats have a dot."
    if analysis.verdict:
        caption += " Bars are 95% intervals."
    if analysis.verdict and len(ranked) > 1:
        caption += (
            " Blue diamonds are on the shortlist. The verdict compares scores repeat by repeat, which cancels shared"
            " noise, so it can separate optimizers whose bars overlap."
        )
    scores = focus(
        (units.scaled(score) for each in ranked for score in each.scores), analysis.study.task.higher_is_better
    )
    yield _interval_figure("scores", rows, units.split + units.label, scores, caption)


def _leads_figure(analysis: Analysis, verdict: Verdict) -> Figure:
    """What the budgeted design's test sees: differences from the leader, and how good each rival may yet be."""
    units, higher, leader = Units.of(analysis), analysis.study.task.higher_is_better, analysis.ranked[0]
    rows = [_Row(leader.name, Interval(0.0, 0.0, 0.0), units.score(leader.mean), True)]
    for each in analysis.ranked[1:]:
        pairs = thinned(list(enumerate(zip(each.scores, leader.scores, strict=False))), _MOST_POINTS // 30)
        points = {f"seed {seed}: {units.score(own)}": units.scaled(own - best) for seed, (own, best) in pairs}
        lead = verdict.leads[each.name]
        gap, at_best = (units.scaled(-value if higher else value) for value in (lead.mean, lead.least))
        label = units.number(-lead.mean if higher else lead.mean, "+")
        ends = (gap, max(gap, at_best)) if higher else (min(gap, at_best), gap)
        stands = each.name in verdict.shortlist
        rows.append(
            _Row(each.name, Interval(gap, *(ends if stands or lead.least > 0 else (gap, gap))), label, stands, points)
        )
    low, high = focus([0.0, *(value for row in rows for value in row.points.values())], higher)
    caption = (
        f"Each optimizer's score minus that of {leader.name}; {'right' if higher else 'left'} is better. Small dots "
        "are seeds, and large marks their means. A bar ends at the best that an optimizer may truly be, with 95% "
        "confidence: it is beaten once that falls short of the dashed line. Blue diamonds are on the shortlist."
    )
    title = f"{units.split}{units.metric} vs {leader.name}" + " (points)" * units.is_percent
    return _interval_figure("scores", rows, title, (min(low, 0), max(high, 0)), caption, _ZERO)


def gaps_figure(analysis: Analysis) -> Iterator[Figure]:
    """Each optimizer's gap to the baseline."""
    if analysis.verdict is None or not (gaps := analysis.verdict.gaps):
        return
    units, baseline, higher = Units.of(analysis), analysis.study.baseline, analysis.study.task.higher_is_better
    rows = [
        _Row(name, Interval(*map(units.scaled, gap)), units.number(gap.mean, "+"), gap.low > 0 or gap.high < 0)
        for name, gap in gaps.items()
    ]
    low, high = focus([0.0, *(row.estimate.mean for row in rows)], higher)
    caption = (
        f"Each optimizer's score minus that of {baseline}; {'right' if higher else 'left'} is better. In 95% of "
        "studies all the intervals hold at once. Blue diamonds have intervals that exclude zero."
    )
    title = f"gap to {baseline} ({units.gap_label})"
    yield _interval_figure("gaps", rows, title, (min(low, 0), max(high, 0)), caption, _ZERO)


def _interval_figure(
    name: str, rows: list[_Row], title: str, span: tuple[float, float], caption: str, *backdrop: Spec
) -> Figure:
    """A bar for each row, on an axis that covers `span` and the bars within it, except for outsized ones."""
    widest = 5 * median_low(row.estimate.high - row.estimate.low for row in rows) + span[1] - span[0]
    within = [each for each in (row.estimate for row in rows) if span[0] <= each.mean <= span[1]]
    limits = [*span, *(limit for each in within if each.high - each.low <= widest for limit in each)]
    x = value_axis("value", title, min(limits), max(limits), ticks=8)
    left, right = x["scale"]["domain"]

    def mark(value: float, shape: str, **rest: Any) -> Spec:
        beyond = "triangle-left" if value < left else "triangle-right" if value > right else None
        return {"value": min(max(value, left), right), "shape": beyond or shape, "beyond": beyond, **rest}

    dots, bars, marks = [], [], []
    for place, row in enumerate(rows):
        key, (mean, low, high) = keyed(place, row.name), row.estimate
        dots += [mark(value, "circle", name=key, colour=GREY, tip=tip) for tip, value in row.points.items()]
        look = {"name": key, "colour": BLUE if row.stands_out else SLATE, "tip": f"{printable(row.name)}: {row.label}"}
        bars.append(mark(low, "", end=min(max(high, left), right), **look))
        marks += [mark(limit, "", **look) for limit in (low, high) if not left <= limit <= right]
        marks.append(mark(mean, "diamond" if row.stands_out else "circle", label=row.label, **look))
    layers = [
        *backdrop,
        _layer(dots, {"type": "point", "filled": True, "size": 30, "opacity": 0.7, "yOffset": 6}, _LOOK),
        _layer(bars, {"type": "rule", "strokeWidth": 2}, _LOOK | {"shape": None, "x2": {"field": "end"}}),
        _layer(marks, {"type": "point", "filled": True, "size": 120, "opacity": 1}, _LOOK),
    ]
    for side, align, shift in (("triangle-left", "left", 9), ("triangle-right", "right", -9)):
        if labelled := [each for each in marks if each["beyond"] == side and "label" in each]:
            text = {"type": "text", "align": align, "dx": shift, "dy": -7, "color": INK, "aria": False}
            layers.append(_layer(labelled, text, {"text": {"field": "label"}}))
    if any(each["beyond"] for each in dots + marks):
        caption += " Triangles point to values beyond the axis."
    spec = {"width": 780, "height": {"step": 26}, "encoding": {"x": x, "y": name_axis()}, "layer": layers}
    few_ticks = value_axis("value", title, min(limits), max(limits), ticks=3)
    few_ticks["axis"]["titleLimit"] = 230
    narrow = spec | {"width": 230, "encoding": {"x": few_ticks, "y": name_axis(100)}}
    return Figure(name, spec, caption, narrow)


def _layer(rows: list[Spec], mark: Spec, encoding: Spec) -> Spec:
    return {"data": {"values": rows}, "mark": mark, "encoding": {key: each for key, each in encoding.items() if each}}


def costs_figure(analysis: Analysis) -> Iterator[Figure]:
    """Steps to a common target, time per step, and memory, side by side."""
    standings, units, race = analysis.standings, Units.of(analysis), analysis.race
    columns: list[Column] = []
    caption = ""
    if race is not None:
        target = f"{curve_split(analysis)}{units.metric} {units.score(race.target)}"
        steps = [race.steps.get(each.name) for each in standings]
        columns.append((f"steps to {target}", steps, lambda value: f"{value:,.0f}", "not reached"))
        caption = (
            "The target is the best that three quarters of the optimizers end at. Steps are interpolated on the mean "
            "curve of the full-length schedule, so a schedule cut to that length would differ. "
        )
    columns.append(("time of one step()", [each.facts.step_seconds for each in standings], duration, "not measured"))
    columns.append(("memory of its state", [each.facts.state_bytes for each in standings], memory, "not measured"))
    caption += "Step times leave out the forward and backward passes, and were measured apart from the runs."
    yield from labelled_bars("costs", standings, columns, f"Shorter is better. {caption}")


def labelled_bars(name: str, standings: list[Standing], columns: list[Column], caption: str) -> Iterator[Figure]:
    """Side by side, or on a phone one above the other."""
    rows = []
    for index, (title, values, show, absent) in enumerate(columns):
        if all(value is None for value in values):
            continue
        largest = max(value or 0 for value in values) or 1
        for place, (each, value) in enumerate(zip(standings, values, strict=True)):
            label = show(value) if value is not None else "not judged" if each.not_judged else absent
            where = {"name": keyed(place, each.name), "title": keyed(index, title)}
            rows.append(where | {"share": (value or 0) / largest, "label": label})
    if rows:
        yield Figure(name, _bars(rows, len(columns), 245, 170), caption, _bars(rows, 1, 230, 100))


def _bars(rows: list[Spec], columns: int, width: int, name_width: int) -> Spec:
    x = {"field": "share", "type": "quantitative", "axis": None, "scale": {"domain": [0, 1.35]}, "stack": None}
    bars = {"mark": {"type": "bar", "color": BLUE, "height": 12, "aria": False}}
    labels = {
        "mark": {"type": "text", "align": "left", "dx": 4, "fontSize": 11, "color": INK, "aria": False},
        "encoding": {"text": {"field": "label"}},
    }
    header = {"labelExpr": UNKEYED, "labelAnchor": "start", "labelLimit": 245}
    return {
        "data": {"values": rows},
        "facet": {"field": "title", "type": "ordinal", "title": None, "header": header},
        "columns": columns,
        "spacing": 12,
        "spec": {
            "width": width,
            "height": {"step": 20},
            "encoding": {"x": x, "y": name_axis(name_width)},
            "layer": [bars, labels],
        },
    }
