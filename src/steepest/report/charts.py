"""Describes three kinds of Vega-Lite chart: rows of intervals, rows of bars, and a panel for each optimizer."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from math import ceil, floor, isfinite, log10
from statistics import median, median_low
from typing import Any, NamedTuple, TypeVar

import numpy as np

from steepest.report.blocks import Figure, printable
from steepest.stats import Interval

Spec = dict[str, Any]
Item = TypeVar("Item")
Span = tuple[float, float]

# From Okabe and Ito's palette for colour-blind readers. No chart relies on colour alone.
BLUE, ORANGE = "#0072b2", "#d55e00"
GREY, SLATE, INK = "#8a929b", "#48515a", "#1d2329"
MOST_PANELS = 60

_STYLE = {
    "aria": False,
    "font": "Helvetica, Arial, Liberation Sans, sans-serif",
    "view": {"stroke": None},
    "axis": {
        "domainColor": "#b9c0c7",
        "tickColor": "#b9c0c7",
        "gridColor": "#e9ecef",
        "labelColor": SLATE,
        "labelFontSize": 11,
        "titleFontSize": 12,
        "titleFontWeight": "normal",
        "titleLimit": 420,
    },
    "title": {"anchor": "start", "fontSize": 14, "color": INK, "offset": 10, "limit": 900},
    "header": {"labelFontSize": 12, "labelFontWeight": "bold", "labelColor": INK, "labelPadding": 2},
    "legend": {"orient": "top", "labelFontSize": 12, "labelLimit": 300, "symbolOpacity": 1, "title": None},
    "point": {"filled": True},
}
_UNKEYED = r"split(slice(datum.value, 5), '\n')"
_LOG_LABEL = "datum.value < 0.001 || datum.value > 9999 ? format(datum.value, '~e') : format(datum.value, '~g')"
_FULL_HEIGHT = {"y": {"value": 0}, "y2": {"value": "height"}}
_DASHED = {"color": INK, "strokeWidth": 1, "strokeDash": [4, 3]}
_NAME_LABELS = {"labelFontSize": 12, "labelLimit": 140, "labelPadding": 8, "ticks": False, "domain": False}
_NAME_AXIS = {"field": "name", "type": "ordinal", "title": None, "axis": {"labelExpr": _UNKEYED, **_NAME_LABELS}}

# A panel's marks have an "x", and a "kind" that is a key of one of these two tables.
_LINES: dict[str, Spec] = {
    "band": {
        "mark": {"type": "rect", "color": BLUE, "opacity": 0.09},
        "encoding": _FULL_HEIGHT | {"x2": {"field": "x2"}},
    },
    "vertical": {"mark": {"type": "rule", "color": BLUE}, "encoding": _FULL_HEIGHT},
    "bar": {"mark": {"type": "rule", "color": BLUE, "strokeWidth": 2}, "encoding": {"y2": {"field": "y2"}}},
    "line": {"mark": {"type": "line", "color": BLUE, "strokeWidth": 2}},
    "dashed": {"mark": {"type": "line", **_DASHED}},
}
_POINTS = {
    "estimate": (BLUE, "circle"),
    "scored run": (BLUE, "diamond"),
    "other run": (SLATE, "circle"),
    "short run": (GREY, "square"),
    "pilot": (INK, "square"),
    "above the axis": (GREY, "triangle-up"),
    "below the axis": (GREY, "triangle-down"),
    "diverged": (ORANGE, "cross"),
}


def thinned(items: Sequence[Item], most: int) -> list[Item]:
    """Pick at most `most` evenly spaced items, with the first and the last, so that a chart's size has a limit."""
    return [items[index] for index in np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)]


def focus(values: Iterable[float], higher_is_better: bool, share: float = 0.75) -> Span:
    """Return the range of `values`, without those so bad that they would squash the best `share` into a fifth of it."""
    sign = 1 if higher_is_better else -1
    merits = sign * np.fromiter(values, float)
    best, typical = merits.max(), np.quantile(merits, 1 - share, method="lower")
    worst = merits[merits >= best - 5 * (best - typical)].min() if typical < best else merits.min()
    low, high = sorted([float(sign * worst), float(sign * best)])
    return low, high


def focus_on_peaks(series: Sequence[Iterable[float]], higher_is_better: bool) -> Span:
    """Return a closer range, for series of which only the better half and each one's best value matter."""
    peaks = focus(map(max if higher_is_better else min, series), higher_is_better)
    bulk = focus((value for values in series for value in values), higher_is_better, share=0.5)
    return min(*peaks, *bulk), max(*peaks, *bulk)


def with_intervals(span: Span, intervals: Iterable[Interval]) -> Span:
    """Widen a range to hold the intervals whose estimates lie in it, except for the outsized intervals."""
    limits = [[limit for limit in interval if isfinite(limit)] for interval in intervals]
    widths = [max(own) - min(own) for own in limits]
    widest = 5 * median_low([width for width in widths if width] or [0]) + span[1] - span[0]
    held = [own for own, width in zip(limits, widths, strict=True) if span[0] <= own[0] <= span[1] and width <= widest]
    return min(map(min, [span, *held])), max(map(max, [span, *held]))


class IntervalRow(NamedTuple):
    """One optimizer's estimate, and the scores behind it, in the units of the axis."""

    name: str
    estimate: Interval
    stands_out: bool
    dots: Sequence[float] = ()


def interval_figure(
    name: str, rows: Sequence[IntervalRow], title: str, span: Span, caption: str, marks_zero: bool = False
) -> Figure:
    """Chart a mark and a bar for each row, on an axis called `title` that covers `span`."""
    x = _value_axis("x", printable(title), with_intervals(span, (row.estimate for row in rows)), ticks=5)
    left, right = x["scale"]["domain"]

    def point(value: float, shape: str, **rest: Any) -> Spec:
        shape = "triangle-left" if value < left else "triangle-right" if value > right else shape
        return {"x": min(max(value, left), right), "shape": shape, **rest}

    dots, bars, marks = [], [], []
    for index, row in enumerate(rows):
        mean, low, high = (limit if isfinite(limit) else row.estimate.mean for limit in row.estimate)
        label = row.name if left <= mean <= right else f"{row.name}: {mean:.4g}"
        look = {"name": _keyed(index, label), "colour": BLUE if row.stands_out else SLATE}
        dots += [point(value, "circle", **look | {"colour": GREY}) for value in row.dots]
        bars.append({"x": max(low, left), "x2": min(high, right), **look})
        marks += [point(limit, "", **look) for limit in (low, high) if not left <= limit <= right]
        marks.append(point(mean, "diamond" if row.stands_out else "circle", **look))
    colour = {"color": {"field": "colour", "type": "nominal", "scale": None}}
    shape = {"shape": {"field": "shape", "type": "nominal", "scale": None}}
    layers = [
        _layer([{"x": 0}] if marks_zero else [], {"type": "rule", **_DASHED}, _FULL_HEIGHT),
        _layer(dots, {"type": "point", "size": 30, "opacity": 0.7, "yOffset": 6}, colour | shape),
        _layer(bars, {"type": "rule", "strokeWidth": 2}, colour | {"x2": {"field": "x2"}}),
        _layer(marks, {"type": "point", "size": 120, "opacity": 1}, colour | shape),
    ]
    if not all(isfinite(limit) for row in rows for limit in row.estimate):
        caption += " A mark with no bar on one side has no known limit there."
    if any(mark["shape"].startswith("triangle") for mark in dots + marks):
        caption += " Triangles point to values beyond the axis."
    # A phone can show a chart of this width whole.
    spec = {"width": 440, "height": {"step": 26}, "encoding": {"x": x, "y": _NAME_AXIS}, "layer": layers}
    return Figure(name, spec | {"config": _STYLE}, caption)


def bar_figure(
    name: str, panels: Mapping[str, tuple[Mapping[str, float | None], Callable[[float], str]]], caption: str
) -> Figure | None:
    """Chart labelled bars. Each of `panels` has a title, each optimizer's value, and a function that writes a value."""
    rows = []
    for index, (title, (values, write)) in enumerate(panels.items()):
        if known := [value for value in values.values() if value is not None]:
            for row, (optimizer, value) in enumerate(values.items()):
                where = {"name": _keyed(row, optimizer), "title": _keyed(index, title)}
                label = "not measured" if value is None else write(value)
                rows.append(where | {"share": (value or 0) / (max(known) or 1), "label": label})
    x = {"field": "share", "type": "quantitative", "axis": None, "scale": {"domain": [0, 1.6]}, "stack": None}
    layers = [
        {"mark": {"type": "bar", "color": BLUE, "height": 12}},
        {"mark": {"type": "text", "align": "left", "dx": 4, "color": INK}, "encoding": {"text": {"field": "label"}}},
    ]
    header = {"labelExpr": _UNKEYED, "labelAnchor": "start"}
    spec = {
        "data": {"values": rows},
        "facet": {"field": "title", "type": "ordinal", "title": None, "header": header},
        "spec": {"width": 160, "height": {"step": 20}, "encoding": {"x": x, "y": _NAME_AXIS}, "layer": layers},
    }
    return Figure(name, spec | {"config": _STYLE}, caption) if rows else None


def panel_figure(name: str, panels: Mapping[str, list[Spec]], title: str, x: Spec, span: Span, caption: str) -> Figure:
    """Chart a small panel for each optimizer, all on one y axis. Unlike colours, panels still read with thirty.

    Args:
        name: The stem of the figure's file.
        panels: The marks of each optimizer, best first. A point whose "y" is infinite is drawn at that end.
        title: What is drawn against what.
        x: The encoding of the x axis.
        span: The range that the y axis covers. Lines break beyond it, and points turn into triangles at its ends.
        caption: The text under the figure.
    """
    y = _value_axis("y", None, span, ticks=4)
    bottom, top = y["scale"]["domain"]
    rows = []
    for index, (optimizer, marks) in enumerate(islice(panels.items(), MOST_PANELS)):
        is_shown = any(bottom <= mark["y"] <= top for mark in marks if "y" in mark and mark["kind"] != "dashed")
        key = _keyed(index, optimizer) if is_shown else _keyed(index, optimizer, "(beyond the axis)")
        rows += [_within(mark, bottom, top) | {"name": key} for mark in marks]
    kinds = {row["kind"] for row in rows}
    layers = [
        {"transform": [{"filter": f"datum.kind == '{kind}'"}], **_LINES[kind]} for kind in _LINES if kind in kinds
    ]
    if points := [kind for kind in _POINTS if kind in kinds]:
        field: Spec = {"field": "kind", "type": "nominal", "legend": {} if len(points) > 1 else None}
        encoding = {
            channel: field | {"scale": {"domain": points, "range": [_POINTS[kind][index] for kind in points]}}
            for index, channel in enumerate(("color", "shape"))
        }
        only_points = [{"filter": {"field": "kind", "oneOf": points}}]
        layers.append({"transform": only_points, "mark": {"type": "point", "size": 45}, "encoding": encoding})
    if len(panels) > MOST_PANELS:
        caption += f" Only the best {MOST_PANELS} optimizers are drawn."
    if any(row.get("y", 0) is None for row in rows):
        caption += " Lines are left out where they lie beyond the axis."
    columns = min(len(panels), 3 if len(panels) in (5, 6, 9) else 4 if len(panels) <= 12 else 5)
    width = min(900 // columns - 24, 260)
    axes = {"x": {"field": "x", "title": None, **x}, "y": y}
    spec = {
        "title": printable(title),
        "data": {"values": rows},
        "facet": {
            "field": "name",
            "type": "ordinal",
            "title": None,
            "header": {"labelExpr": _UNKEYED, "labelLimit": width},
        },
        "columns": columns,
        "spacing": {"row": 14, "column": 24},
        "resolve": {"scale": {"x": "independent"}},
        "spec": {"width": width, "height": int(width * 0.66), "encoding": axes, "layer": layers},
    }
    return Figure(name, spec | {"config": _STYLE}, caption)


def curve_figure(
    name: str, curves: Mapping[str, Mapping[int, float]], across: str, up: str, higher_is_better: bool, caption: str
) -> Figure | None:
    """Chart a panel for each optimizer's curve of `up` against `across`, with the first curve dashed in all of them."""
    points = {optimizer: dict(thinned([*curve.items()], 60)) for optimizer, curve in curves.items() if len(curve) > 1}
    if not points:
        return None
    low, high = focus_on_peaks([curve.values() for curve in points.values()], higher_is_better)
    if not higher_is_better and low > 0:  # A logarithmic axis has room for a loss's steep start.
        values = [y for curve in points.values() for y in curve.values()]
        ceiling = max(high, 30 * median(values))
        high = max(value for value in values if value <= ceiling)
    panels = {key: [{"kind": "line", "x": x, "y": y} for x, y in curve.items()] for key, curve in points.items()}
    if len(panels) > 1:
        leader = next(iter(panels))
        dashed = [mark | {"kind": "dashed"} for mark in panels[leader]]
        panels = {optimizer: marks + dashed for optimizer, marks in panels.items()}
        caption += f" The dashed line in every panel is {leader}."
    last = max(map(max, points.values()))
    x = {
        "type": "quantitative",
        "scale": {"domain": [1 if across == "trials" else 0, last], "nice": False},
        "axis": {"tickCount": min(4, last - 1), "format": "~s", "grid": False},
    }
    return panel_figure(name, panels, f"{up} against {across}", x, (low, high), caption)


def log_axis() -> Spec:
    """Return a logarithmic x axis, whose range each panel chooses."""
    labels = {"labelExpr": f"datum.label && ({_LOG_LABEL})", "labelOverlap": "greedy", "labelSeparation": 6}
    scale = {"type": "log", "nice": False, "padding": 6}
    return {"type": "quantitative", "scale": scale, "axis": {"tickCount": 4, "grid": False, **labels}}


def labelled_axis(labels: Sequence[str]) -> tuple[Spec, list[str]]:
    """Return an x axis with these labels at even distances, and the "x" of each label."""
    keys = [_keyed(index, label) for index, label in enumerate(labels)]
    axis = {"labelExpr": _UNKEYED, "labelAngle": 0, "labelOverlap": "greedy", "labelLimit": 80}
    return {"type": "ordinal", "scale": {"type": "point", "domain": keys}, "axis": axis}, keys


def _keyed(position: int, *lines: str) -> str:
    """Make a label sort into place. A label stays data, and never becomes an expression or an object's key."""
    return f"{position:04} " + "\n".join(map(printable, lines))


def _layer(rows: list[Spec], mark: Spec, encoding: Mapping[str, Any]) -> Spec:
    return {"data": {"values": rows}, "mark": mark, "encoding": encoding}


def _within(mark: Spec, bottom: float, top: float) -> Spec:
    """Bring a panel's mark within the y axis."""
    clamped = mark | {key: min(max(mark[key], bottom), top) for key in ("y", "y2") if key in mark}
    if clamped == mark or mark["kind"] in ("bar", "diverged"):
        return clamped
    if mark["kind"] in _LINES:
        return mark | {"y": None}
    return clamped | {"kind": "above the axis" if mark["y"] > top else "below the axis"}


def _value_axis(field: str, title: str | None, span: Span, ticks: int) -> Spec:
    """Return an axis that covers `span` and a little more. It is logarithmic if that spans a factor of over 20."""
    low, high = span
    is_log = low > 0 and high > 20 * low
    if is_log:
        decades = range(floor(log10(low)), ceil(log10(high)) + 1)
        pad = (log10(high) - log10(low)) * 0.04
        domain = [low / 10**pad, high * 10**pad]
        values = [float(f"{digit}e{power}") for power in decades for digit in ((1, 3) if len(decades) < 5 else (1,))]
        values = [value for value in values if domain[0] <= value <= domain[1]]
        axis: Spec = {"values": values[:: ceil(len(values) / (ticks + 1))], "labelExpr": _LOG_LABEL}
    else:
        pad = (high - low) * 0.04 or abs(high) * 0.01 or 1.0
        domain = [low - pad, high + pad]
        axis = {"tickCount": ticks, "format": ".10~g" if 1e-4 < (max(abs(low), abs(high)) or 1) < 1e7 else ".6~e"}
    scale = {"type": "log" if is_log else "linear", "domain": domain, "clamp": True, "nice": False}
    return {"field": field, "type": "quantitative", "title": title, "scale": scale, "axis": axis}
