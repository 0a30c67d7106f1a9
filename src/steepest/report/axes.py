"""Axes and layouts that the charts share."""

from collections.abc import Iterable, Sequence
from math import ceil, floor, log10
from typing import Any, TypeVar

import numpy as np

from steepest.report.blocks import printable

Spec = dict[str, Any]
Item = TypeVar("Item")

PAGE_WIDTH = 950
UNKEYED = r"split(slice(datum.value, 5), '\n')"
FULL_HEIGHT: Spec = {"y": {"value": 0}, "y2": {"value": "height"}}
LOG_LABEL = "datum.value < 0.001 || datum.value > 9999 ? format(datum.value, '~e') : format(datum.value, '~g')"


def keyed(position: int, name: str, *lines: str) -> str:
    """A name that sorts into place, over any further lines. It stays data: never an expression or an object's key."""
    return f"{position:04} " + "\n".join(map(printable, (name, *lines)))


def name_axis(width: int = 170) -> Spec:
    """A row for each `keyed` name in the field "name"."""
    axis = {"labelExpr": UNKEYED, "labelFontSize": 12, "labelLimit": width, "ticks": False, "domain": False}
    return {"field": "name", "type": "ordinal", "title": None, "axis": axis | {"labelPadding": 8}}


def value_axis(field: str, title: str, low: float, high: float, ticks: int = 4) -> Spec:
    """An axis from `low` to `high` and a little more, at whose ends the values beyond it are drawn.

    It is logarithmic where that spans a factor of over 20.
    """
    axis: Spec = {"tickCount": ticks, "format": ".10~g" if 1e-4 < (max(abs(low), abs(high)) or 1) < 1e7 else ".6~e"}
    log = low > 0 and high > 20 * low
    if log:
        decades = range(floor(log10(low)), ceil(log10(high)) + 1)
        pad = max((log10(high) - log10(low)) * 0.04, 0.02)
        domain = [low / 10**pad, high * 10**pad]
        values = [float(f"{digit}e{power}") for power in decades for digit in ((1, 3) if len(decades) < 5 else (1,))]
        values = [value for value in values if domain[0] <= value <= domain[1]] or [float(f"{high:.2g}")]
        axis = {"values": values[:: ceil(len(values) / (ticks + 1))], "labelExpr": LOG_LABEL}
    else:
        pad = (high - low) * 0.04 or abs(high) * 0.01 or 1.0
        domain = [low - pad, high + pad]
    scale = {"type": "log" if log else "linear", "domain": domain, "clamp": True, "nice": False}
    return {"field": field, "type": "quantitative", "title": printable(title), "scale": scale, "axis": axis}


def focus(values: Iterable[float], higher_is_better: bool, share: float = 0.75) -> tuple[float, float]:
    """The range of `values`, without those so bad that they would squash the best `share` into a fifth of it."""
    sign = 1 if higher_is_better else -1
    merits = sign * np.fromiter(values, float)
    best, typical = merits.max(), np.quantile(merits, 1 - share, method="lower")
    worst = merits[merits >= best - 5 * (best - typical)].min() if typical < best else merits.min()
    low, high = sorted([float(sign * worst), float(sign * best)])
    return low, high


def focus_on_peaks(series: Sequence[Sequence[float]], higher_is_better: bool) -> tuple[float, float]:
    """A closer range, for series of which only the better half and each one's best value matter."""
    peaks = focus(map(max if higher_is_better else min, series), higher_is_better)
    bulk = focus((value for values in series for value in values), higher_is_better, share=0.5)
    return min(*peaks, *bulk), max(*peaks, *bulk)


def panels(title: str, rows: list[Spec], layers: list[Spec], x: Spec, y: Spec) -> Spec:
    """A small chart for each `keyed` name, all on one y axis. Unlike colours, this still reads with thirty.

    Each panel has its own x scale unless `x` gives a domain.
    """
    names = len({row["name"] for row in rows})
    columns = min(names, 3 if names in (5, 6, 9) else 4 if names <= 12 else 5)
    width = min((PAGE_WIDTH - 50) // columns - 24, 260)
    header = {"labelExpr": UNKEYED, "labelLimit": width}
    encoding = {"x": x | {"title": None}, "y": y | {"title": None}}
    return {
        "title": printable(title[0].upper() + title[1:]),
        "data": {"values": rows},
        "facet": {"field": "name", "type": "ordinal", "title": None, "header": header},
        "columns": columns,
        "spacing": {"row": 14, "column": 24},
        "resolve": {"scale": {"x": "independent"}},
        "spec": {"width": width, "height": int(width * 0.66), "encoding": encoding, "layer": layers},
    }


def thinned(items: Sequence[Item], most: int) -> list[Item]:
    """At most `most` evenly spaced items, the first and last among them, so a chart's size has a limit."""
    return [items[index] for index in np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)]
