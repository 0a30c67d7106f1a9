"""Writes scores, settings, times and sizes as a reader wants them."""

from math import ceil, floor, isfinite, log10
from typing import Any

from steepest.analysis import Analysis
from steepest.report.blocks import MISSING
from steepest.stats import Interval

SPLITS = {"train": "training", "val": "validation", "test": "test"}


class Units:
    """Writes a study's scores: an accuracy in percent, and other metrics with enough digits to tell the best apart."""

    def __init__(self, analysis: Analysis) -> None:
        task, means = analysis.study.task, [standing.mean or 0.0 for standing in analysis.ranked]
        self._size = next((abs(mean) for mean in means if mean), 1.0)
        span = abs(means[len(means) // 2] - means[0]) if means else 0.0
        span = min(filter(None, (span, analysis.summary.noise)), default=0.0)
        self._digits = min(max(ceil(log10(self._size) - log10(span)) + 1, 4), 9) if span else 4
        self.metric = task.metric
        self.is_percent = task.metric == "accuracy" and self._size <= 1  # A user's own may be in percent already.
        self.label, self.gap_label = ("accuracy (%)", "points") if self.is_percent else (task.metric, task.metric)
        # These go before the metric's name, for scores and for curves. A single score has a name of its own.
        self.split = self.curve_split = ""
        if not analysis.has_one_score:
            self.split = "validation " if means and analysis.is_untested(analysis.ranked[0]) else "test "
            self.curve_split = f"{SPLITS[task.curve_split]} "

    def scaled(self, value: float) -> float:
        """Return a score in the units of `label`."""
        return float(value) * 100 if self.is_percent else float(value)

    def number(self, value: float | None, sign: str = "") -> str:
        """Write a value for a table. Values near the leader's size share its decimals, so that they line up."""
        if value is None or not isfinite(value):
            return MISSING
        if self.is_percent:
            return f"{value * 100:{sign}z.2f}"
        if 1e-3 <= self._size < 1e6 and abs(value) < 1000 * self._size:
            return f"{value:{sign}z.{max(self._digits - 1 - floor(log10(self._size)), 0)}f}"
        return f"{value:{sign}z.{self._digits - 1}e}"

    def limits(self, interval: Interval | None, sign: str = "") -> str:
        """Write an interval's limits. A limit that the runs leave open is left out."""
        low, high = (self.difference(limit, sign) for limit in interval[1:]) if interval else (MISSING, MISSING)
        if high == MISSING:
            return MISSING if low == MISSING else f"at least {low}"
        return f"at most {high}" if low == MISSING else f"{low} to {high}"

    def estimate(self, gap: Interval | None) -> str:
        """Write a signed difference, with its limits if it has any."""
        text, limits = self.number(gap.mean if gap else None, "+"), self.limits(gap, "+")
        return text if limits == MISSING else f"{text} ({limits})"

    def score(self, value: float | None) -> str:
        """Write a score for a sentence."""
        return self.number(value) + ("%" if self.is_percent else "")

    def difference(self, value: float, sign: str = "") -> str:
        """Write a difference as `number` does, but never as zero: which side of zero it lies on decides the verdict."""
        text = self.number(value, sign)
        return text if text == MISSING or float(text) or not value else f"{self.scaled(value):{sign}.2g}"

    def gap(self, value: float) -> str:
        """Write the size of a difference with its unit, for a sentence."""
        return self.difference(abs(value)) + (" points" if self.is_percent else "")


def setting(value: Any) -> str:
    """Write a hyperparameter's value."""
    if isinstance(value, list | tuple):
        return f"({', '.join(map(setting, value))})"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def settings(values: dict[str, Any]) -> str:
    """Write hyperparameters as "lr=0.01, momentum=0.9"."""
    return ", ".join(f"{name}={setting(value)}" for name, value in values.items())


def duration(seconds: float) -> str:
    """Write a measured time in the largest unit that suits. There is no µs, which is not ASCII."""
    return _in_units(seconds, {"h": 3600, "min": 60, "s": 1, "ms": 1e-3})


def format_time(seconds: float) -> str:
    """Write an expected time roughly, such as "45 s" or "2 h 10 min"."""
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    minutes = round(seconds / 60)
    return f"{minutes} min" if minutes < 90 else f"{minutes // 60} h {minutes % 60} min"


def memory(size: float) -> str:
    """Write a number of bytes in the largest unit that suits."""
    return _in_units(size, {"GB": 1e9, "MB": 1e6, "kB": 1e3, "B": 1})


def _in_units(value: float, units: dict[str, float]) -> str:
    unit = next((name for name, size in units.items() if value >= size), list(units)[-1])
    return f"{float(f'{value / units[unit]:.3g}'):g} {unit}"
