"""A study's settings, checked."""

import math
import re
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from steepest.contenders.schedules import check_schedule
from steepest.errors import SteepestError, require_count, unknown

MAX_RUNS = 1_000_000
DEFAULT_REPEATS = 10
TIMED_REPEATS = 100  # the most that a time budget alone will fit in
PRECISIONS = ("fp32", "bf16")
_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_SPAN = r"(\d+(?:\.\d+)?)\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"


@dataclass(frozen=True)
class Options:
    repeats: int
    trials: int
    lr: tuple[float, float] | None
    seed: int
    baseline: str | None
    schedule: str
    workers: int | None
    threads: int
    precision: str

    def __post_init__(self) -> None:
        for name, least in ("repeats", 1), ("trials", 0), ("seed", 0), ("threads", 1):
            require_count(name, getattr(self, name), least)
            object.__setattr__(self, name, int(getattr(self, name)))  # NumPy's integers hash and print differently
        if self.workers is not None:
            require_count("workers", self.workers, 0)
        check_schedule(self.schedule)
        if self.precision not in PRECISIONS:
            raise unknown("precision", self.precision, PRECISIONS)
        if self.lr is not None:
            pair: Any = self.lr
            numbers = isinstance(pair, tuple | list) and len(pair) == 2 and all(isinstance(end, Real) for end in pair)
            if not (numbers and 0 < pair[0] <= pair[1] < math.inf):
                raise SteepestError(f"lr must be a pair (low, high) with 0 < low <= high, not {self.lr!r}.")
            if self.trials == 0:
                raise SteepestError("lr gives a range to search, but trials=0 searches nothing.")

    def checked_against(self, names: list[str]) -> "Options":
        if (runs := len(names) * self.repeats * max(1, self.trials)) > MAX_RUNS:
            raise SteepestError(f"That is {runs:,} runs, and a study holds at most {MAX_RUNS:,}.")
        if self.baseline is None or self.baseline in names:
            return self
        if str(self.baseline).lower() in names:  # built-in names may be typed in any case
            return replace(self, baseline=self.baseline.lower())
        raise SteepestError(f"The baseline {self.baseline!r} is not one of the optimizers: {', '.join(names)}.")


def parse_time(time: str | float) -> float:
    """Seconds in "20m", "1h30m" or "45 s", or in a number."""
    seconds = 0.0
    if isinstance(time, str):
        if re.fullmatch(f"({_SPAN})+", time.strip().lower()):
            seconds = sum(float(number) * _UNITS[unit[0]] for number, unit in re.findall(_SPAN, time.lower()))
    elif isinstance(time, int | float):
        seconds = float(time)
    if not 0 < seconds < math.inf:
        raise SteepestError(f"time must be a length such as 90s, 20m or 1h30m, not {time!r}.")
    return seconds
