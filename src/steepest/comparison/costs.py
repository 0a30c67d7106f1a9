"""How long things will take: estimates from probe steps, corrected as runs finish."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from steepest.analysis.words import count
from steepest.errors import SteepestError
from steepest.records import UNTRAINED, Planned, count_whole_runs
from steepest.report.units import format_time
from steepest.runners.base import Runner
from steepest.study.designs.base import History

COLD_SECONDS = 60  # Warming up is at most a small part of a run that takes longer than this.
_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_SPAN = r"(\d+(?:\.\d+)?)\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"


class Forecast:
    """The time that runs will take, counted in whole runs."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.width = 1  # How many runs the latest round has.
        self._foretold = self._observed = 0.0  # One worker's seconds, for the runs that were timed.
        self._timed = 0.0  # How many whole runs those are.
        self._per_run: float | None = None  # The runner's estimate for a whole run of the latest round.
        self._cold: float | None = None  # The time of a long, cold run, which serves until another has been timed.

    def look_at(self, runs: Sequence[Planned]) -> None:
        """Ask the runner about the next round."""
        if cost := count_whole_runs(runs):
            seconds = self.runner.seconds(runs)
            self._per_run = None if seconds is None else seconds / cost
            self.width = sum(run.name != UNTRAINED for run in runs)

    def note(self, ended: History) -> None:
        """Learn from runs that have ended. One that was cold, or may have stopped early, says little of the others."""
        for run, outcome in ended:
            cost, is_complete = count_whole_runs([run]), outcome.status == "ok"
            if outcome.is_cold:
                if is_complete and outcome.worker_seconds > COLD_SECONDS:
                    self._cold = outcome.worker_seconds / run.length
            elif is_complete or self._per_run is not None:
                foretold = cost * (self._per_run or 0)
                self._timed, self._foretold = self._timed + cost, self._foretold + foretold
                self._observed += outcome.worker_seconds if is_complete else max(outcome.worker_seconds, foretold)

    def seconds(self, whole_runs: float, width: int | None = None) -> float | None:
        """Return the time on the clock for so many runs, in rounds that wide, or None if only a run can tell."""
        if self._per_run is None:
            per_run = self._observed / self._timed if self._timed else self._cold
        else:  # The added second keeps one quick run from swinging it.
            per_run = self._per_run * (self._observed + 1) / (self._foretold + 1)
        width = width or self.width
        return None if per_run is None else per_run * whole_runs * math.ceil(width / self.runner.workers) / width

    def seconds_for(self, runs: Sequence[Planned]) -> float:
        """Return the time on the clock for these runs side by side, or 0 if only a run can tell."""
        return self.seconds(count_whole_runs(runs), sum(run.name != UNTRAINED for run in runs)) or 0.0


@dataclass(frozen=True)
class Cost:
    """What the runs that a study has left will take at the most, from probe steps. None is what only a run can tell."""

    task: str
    optimizers: int
    repeats: int | None  # Only a grid has them.
    runs: int  # A short run counts as its share of one.
    steps: int | None  # The length of a whole run.
    workers: int
    seconds: float | None
    device: str
    short_length: float | None = None  # The share of a whole run that settings are found on.
    remarks: tuple[str, ...] = ()  # What a dry run's checks found, and what they could not check.

    def __str__(self) -> str:
        size = f"{self.task}: {count(self.optimizers, 'optimizer')}"
        size += "." if self.repeats is None else f", {count(self.repeats, 'repeat')}."
        if self.runs == 0:
            return f"{size} Every run is already done."
        runs = f"Up to {count(self.runs, 'run')}" if self.repeats is None else count(self.runs, "run")
        runs += "" if self.steps is None else f" of {count(self.steps, 'step')}"
        time = "" if self.seconds is None else f": about {format_time(self.seconds)}"
        workers = f", {self.workers} at a time" if self.workers > 1 else ""
        text = f"{size} {runs} to do{time} on {self.device}{workers}."
        if self.short_length:
            text += f" Settings are found on short runs, which count as {self.short_length:.2g} of a run each."
        return "\n".join([text, *self.remarks])


class Costs(dict[str, Cost]):
    """What each task of a suite will take. Print it for the total too."""

    def __str__(self) -> str:
        times = [cost.seconds for cost in self.values() if cost.seconds is not None]
        time = f", about {format_time(sum(times))}" if len(times) == len(self) else ""
        total = f"In all: {count(sum(cost.runs for cost in self.values()), 'run')}{time}."
        return "\n".join([*map(str, self.values()), total])


def parse_time(time: str | float | None) -> float:
    """Return the seconds in "20m", "1h30m" or "45 s", or in a number. None is no limit."""
    if time is None:
        return math.inf
    seconds = float(time) if isinstance(time, int | float) else 0.0
    if isinstance(time, str) and re.fullmatch(f"({_SPAN})+", time.strip().lower()):
        seconds = sum(float(number) * _UNITS[unit[0]] for number, unit in re.findall(_SPAN, time.lower()))
    if not 0 < seconds < math.inf:
        raise SteepestError(f"time must be a length such as 90s, 20m or 1h30m, not {time!r}.")
    return seconds
