"""How large a study is to be, and of which design."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import TYPE_CHECKING, Any

from steepest.errors import SteepestError, require_count
from steepest.records import UNTRAINED, Planned, usual_baseline
from steepest.study.designs.adaptive import smallest_budget
from steepest.study.designs.base import Search

if TYPE_CHECKING:
    from steepest.contenders.resolved import ResolvedOptimizer

MAX_RUNS = 1_000_000
RUNS_EACH = 15  # The default budget has so many runs for each optimizer.
GRID_REPEATS, GRID_TRIALS = 10, 8
TIMED_REPEATS = 100  # A time alone fits in no more repeats than this.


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
    in_suite: bool = False
    axis: str | None = None
    value: Any = None  # The study's point on that axis.
    start: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # The settings found at the point before.
    picks: tuple[str, ...] = ()  # The optimizers to train in a paper's table. The others' finished runs are kept.

    def __post_init__(self) -> None:
        for name, least in ("runs", 1), ("repeats", 1), ("trials", 0), ("seed", 0):
            if (value := getattr(self, name)) is not None or name == "seed":
                require_count(name, value, least)
                object.__setattr__(self, name, int(value))  # NumPy's integers hash and print differently.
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
        """Whether the user asked for the grid, in place of the default design."""
        return self.repeats is not None or self.trials is not None

    def budget(self, searches: Sequence[Search]) -> float:
        """Return the most whole runs to spend, which a grid does not limit. Refuse too few for a verdict."""
        if self.is_grid:
            return math.inf
        if self.runs is not None and self.runs < (least := smallest_budget(searches)):
            names = ", ".join(search.name for search in searches)
            raise SteepestError(
                f"A budget of {self.runs} is too small for {names}. The smallest that works is {least} runs."
            )
        return self.runs or RUNS_EACH * len(searches)

    def wants(self, run: Planned) -> bool:
        """Tell whether this call would train the run. Only a paper's table holds runs that it would not."""
        return not self.picks or (run.name in (*self.picks, UNTRAINED) and run.repeat < self.grid_size()[0])

    def baseline_of(self, names: Sequence[str], offered: str | None) -> str | None:
        """Return the user's baseline, the one that the runner offers or, where the study needs one, the usual one."""
        is_needed = self.target is not None or self.equal == "time" or self.axis is not None
        is_needed |= self.in_suite and not self.is_grid  # A suite can find the gaps of a grid afterwards.
        return self.check(names) or offered or (usual_baseline(names) if is_needed else None)

    def grid_size(self) -> tuple[int, int]:
        """Return the repeats and the trials of a grid."""
        repeats = GRID_REPEATS if self.round_runs == math.inf else TIMED_REPEATS
        return self.repeats or repeats, GRID_TRIALS if self.trials is None else self.trials

    def check(self, names: Sequence[str]) -> str | None:
        """Refuse what can be refused before any task is read, and return the baseline as it is spelt in `names`."""
        repeats, trials = self.grid_size()
        if (runs := len(names) * repeats * max(1, trials) if self.is_grid else self.runs or 0) > MAX_RUNS:
            raise SteepestError(f"That is {runs:,} runs, and a study holds at most {MAX_RUNS:,}.")
        if self.baseline is None or self.baseline in names:
            return self.baseline
        if str(self.baseline).lower() in names:  # Built-in names may be typed in any case.
            return self.baseline.lower()
        raise SteepestError(f"The baseline {self.baseline!r} is not one of the optimizers: {', '.join(names)}.")


def searches_of(optimizers: Mapping[str, "ResolvedOptimizer"]) -> list[Search]:
    """Return what is open about each optimizer."""
    return [Search(name, own.space, own.fixed, own.start_rate) for name, own in optimizers.items()]
