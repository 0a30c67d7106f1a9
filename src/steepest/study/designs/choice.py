"""How large a study is to be, and of which design."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, Any

from steepest.errors import SteepestError, require_count
from steepest.records import UNTRAINED, Planned, usual_baseline
from steepest.study.designs.adaptive import default_budget, smallest_budget
from steepest.study.designs.base import Search

if TYPE_CHECKING:
    from steepest.contenders.resolved import ResolvedOptimizer

MAX_RUNS = 1_000_000
GRID_REPEATS, GRID_TRIALS = 10, 8
TIMED_REPEATS = 100  # the most that a time alone will fit in
_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_SPAN = r"(\d+(?:\.\d+)?)\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"


@dataclass(frozen=True)
class Plan:
    """Takes `compare`'s options of these names. `round_runs` is set under a time, to stop between rounds."""

    runs: int | None = None
    repeats: int | None = None
    trials: int | None = None
    seed: int = 0
    baseline: str | None = None
    round_runs: float = math.inf
    target: float | None = None
    equal: str = "steps"
    scale: str = "linear"
    shorten: bool | None = None
    axis: str | None = None
    value: Any = None  # on that axis
    start: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # the settings found at the point before
    picks: tuple[str, ...] = ()  # for a paper's table: the optimizers to train; the others' finished runs are kept

    def __post_init__(self) -> None:
        for name, least in ("runs", 1), ("repeats", 1), ("trials", 0), ("seed", 0):
            if (value := getattr(self, name)) is not None or name == "seed":
                require_count(name, value, least)
                object.__setattr__(self, name, int(value))  # NumPy's integers hash and print differently
        if self.runs is not None and self.is_grid:
            raise SteepestError("Give either runs, for a budget, or repeats and trials, for the grid.")
        if self.shorten not in (None, True, False):
            raise SteepestError(f"shorten must be True or False, not {self.shorten!r}.")
        if self.shorten and self.is_grid:
            raise SteepestError("The grid has only whole runs. To shorten, give runs in place of repeats and trials.")
        for name, known in ("equal", ("steps", "time")), ("scale", ("linear", "log")):
            if getattr(self, name) not in known:
                raise SteepestError(f"{name} must be {' or '.join(map(repr, known))}, not {getattr(self, name)!r}.")
        floor = 0 if self.scale == "log" else -math.inf
        if self.target is not None and not (isinstance(self.target, Real) and floor < self.target < math.inf):
            wanted = "a score above 0" if self.scale == "log" else "a score"
            raise SteepestError(f"target must be {wanted}, not {self.target!r}.")

    @property
    def is_grid(self) -> bool:
        return self.repeats is not None or self.trials is not None

    def budget(self, searches: Sequence[Search]) -> float:
        """The most whole runs to spend, which on the grid is no limit. Refuses a budget that could give no verdict."""
        if self.is_grid:
            return math.inf
        if self.runs is not None and self.runs < (least := smallest_budget(searches)):
            names = ", ".join(search.name for search in searches)
            raise SteepestError(
                f"A budget of {self.runs} is too small for {names}. The smallest that works is {least} runs."
            )
        return self.runs or default_budget(searches)

    def wants(self, run: Planned) -> bool:
        """Whether this call would train the run. Only a paper's table holds runs that it would not."""
        return not self.picks or (run.name in (*self.picks, UNTRAINED) and run.repeat < self.grid_size()[0])

    def baseline_of(self, names: Sequence[str], offered: str | None) -> str | None:
        """The user's, the one that the runner offers or, where the study needs one, the usual one."""
        is_needed = self.target is not None or self.equal == "time" or self.axis is not None
        return self.check(names) or offered or (usual_baseline(names) if is_needed else None)

    def grid_size(self) -> tuple[int, int]:
        repeats = GRID_REPEATS if self.round_runs == math.inf else TIMED_REPEATS
        return self.repeats or repeats, GRID_TRIALS if self.trials is None else self.trials

    def check(self, names: Sequence[str]) -> str | None:
        """Refuse what can be refused before any task is read, and return the baseline as it is spelt in `names`."""
        repeats, trials = self.grid_size()
        if (runs := len(names) * repeats * max(1, trials) if self.is_grid else self.runs or 0) > MAX_RUNS:
            raise SteepestError(f"That is {runs:,} runs, and a study holds at most {MAX_RUNS:,}.")
        if self.baseline is None or self.baseline in names:
            return self.baseline
        if str(self.baseline).lower() in names:  # built-in names may be typed in any case
            return self.baseline.lower()
        raise SteepestError(f"The baseline {self.baseline!r} is not one of the optimizers: {', '.join(names)}.")


def searches_of(entrants: Mapping[str, "ResolvedOptimizer"]) -> list[Search]:
    """What is open about each optimizer."""
    return [Search(name, each.space, each.fixed, each.start_rate, each.rule) for name, each in entrants.items()]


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
