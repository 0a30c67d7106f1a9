"""Numbers and settings as a reader wants them."""

from dataclasses import dataclass
from math import ceil, floor, isfinite, log10
from typing import Any

from steepest.analysis import Analysis
from steepest.report.blocks import MISSING
from steepest.stats import Interval

SPLITS = {"train": "training", "val": "validation", "test": "test"}


@dataclass(frozen=True)
class Units:
    """How a study's metric is shown: accuracy in percent, and others with enough digits to tell the best apart."""

    metric: str
    size: float  # of the leader's mean
    digits: int
    split: str = "test "  # goes before the metric; a single score has its own name

    @classmethod
    def of(cls, analysis: Analysis) -> "Units":
        means = [standing.mean or 0.0 for standing in analysis.ranked]
        size = next((abs(mean) for mean in means if mean), 1.0)
        span = abs(means[len(means) // 2] - means[0]) if means else 0.0
        span = min(filter(None, (span, analysis.summary.noise)), default=0.0)
        digits = min(max(ceil(log10(size) - log10(span)) + 1, 4), 9) if span else 4
        split = "validation " if means and analysis.is_untested(analysis.ranked[0]) else "test "
        return cls(analysis.study.task.metric, size, digits, "" if analysis.has_one_score else split)

    @property
    def is_percent(self) -> bool:
        return self.metric == "accuracy" and self.size <= 1  # A user's own may be in percent already.

    @property
    def label(self) -> str:
        return "accuracy (%)" if self.is_percent else self.metric

    @property
    def gap_label(self) -> str:
        return "points" if self.is_percent else self.metric

    def scaled(self, value: float) -> float:
        return float(value) * 100 if self.is_percent else float(value)

    def number(self, value: float | None, sign: str = "") -> str:
        """For a column under `label`. Values near the leader's size share its decimals, so that they line up."""
        if value is None or not isfinite(value):
            return MISSING
        if self.is_percent:
            return f"{value * 100:{sign}z.2f}"
        if 1e-3 <= self.size < 1e6 and abs(value) < 1000 * self.size:
            return f"{value:{sign}z.{max(self.digits - 1 - floor(log10(self.size)), 0)}f}"
        return f"{value:{sign}z.{self.digits - 1}e}"

    def limits(self, interval: Interval | None, sign: str = "") -> str:
        """An interval's limits. One that the runs leave open is left out."""
        low, high = (self._never_zero(limit, sign) for limit in interval[1:]) if interval else (MISSING, MISSING)
        if high == MISSING:
            return MISSING if low == MISSING else f"at least {low}"
        return f"at most {high}" if low == MISSING else f"{low} to {high}"

    def estimate(self, gap: Interval | None) -> str:
        """A signed difference, with its limits if it has any."""
        text, limits = self.number(gap.mean if gap else None, "+"), self.limits(gap, "+")
        return text if limits == MISSING else f"{text} ({limits})"

    def score(self, value: float | None) -> str:
        """For a sentence."""
        return self.number(value) + ("%" if self.is_percent else "")

    def difference(self, value: float) -> str:
        """The size of a difference, with the digits that it has in a table unless those show only zeros."""
        return self._never_zero(abs(value))

    def _never_zero(self, value: float, sign: str = "") -> str:
        """Which side of zero a limit lies on decides the verdict, so rounding must not hide it."""
        text = self.number(value, sign)
        return text if text == MISSING or float(text) or not value else f"{self.scaled(value):{sign}.2g}"

    def gap(self, value: float) -> str:
        """The same with its unit, for a sentence."""
        return self.difference(value) + (" points" if self.is_percent else "")


def curve_split(analysis: Analysis) -> str:
    """What goes before the name of the metric in a held-out curve."""
    return "" if analysis.has_one_score else f"{SPLITS[analysis.study.task.curve_split]} "


def setting(value: Any) -> str:
    """A hyperparameter's value."""
    if isinstance(value, list | tuple):
        return f"({', '.join(map(setting, value))})"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def settings(values: dict[str, Any]) -> str:
    """Such as "lr=0.01, momentum=0.9"."""
    return ", ".join(f"{name}={setting(value)}" for name, value in values.items())


def duration(seconds: float, digits: int = 3) -> str:
    """A time, in the largest unit that suits."""
    return _in_units(seconds, {"h": 3600, "min": 60, "s": 1, "ms": 1e-3, "µs": 1e-6}, digits)


def memory(size: float) -> str:
    """A number of bytes, in the largest unit that suits."""
    return _in_units(size, {"GB": 1e9, "MB": 1e6, "kB": 1e3, "B": 1}, 3)


def _in_units(value: float, units: dict[str, float], digits: int) -> str:
    unit = next((name for name, size in units.items() if value >= size), list(units)[-1])
    return f"{float(f'{value / units[unit]:.{digits}g}'):g} {unit}"
