"""How long things will take: estimates from probe steps, corrected as runs finish."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from steepest.analysis.words import count
from steepest.records import UNTRAINED, Planned, count_whole_runs
from steepest.runners.base import Runner
from steepest.study.designs.base import History

COLD_SECONDS = 60  # Warming up is at most a small part of a run that takes longer than this.


class Forecast:
    """The time that runs will take, counted in whole runs."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.width = 1  # how many runs the latest round has
        self._foretold = self._observed = 0.0  # seconds of one worker, for the runs that were timed
        self._timed = 0.0
        self._each: float | None = None  # foretold, for a whole run of the latest round
        self._first: float | None = None  # from a long, cold run, until another has been timed

    def look_at(self, runs: Sequence[Planned]) -> None:
        """Ask the runner about the next round."""
        if cost := count_whole_runs(runs):
            seconds = self.runner.seconds(runs)
            self._each = None if seconds is None else seconds / cost
            self.width = sum(run.name != UNTRAINED for run in runs)

    def note(self, ended: History) -> None:
        """Learn from runs that have ended. One that was cold, or may have stopped early, says little of the others."""
        for run, outcome in ended:
            cost, is_complete = count_whole_runs([run]), outcome.status == "ok"
            if outcome.is_cold:
                if is_complete and outcome.worker_seconds > COLD_SECONDS:
                    self._first = outcome.worker_seconds / run.length
            elif is_complete or self._each is not None:
                foretold = cost * (self._each or 0)
                self._timed, self._foretold = self._timed + cost, self._foretold + foretold
                self._observed += outcome.worker_seconds if is_complete else max(outcome.worker_seconds, foretold)

    def seconds(self, whole_runs: float, width: int | None = None) -> float | None:
        """The time on the clock for so many, in rounds that wide; None if only a run can tell."""
        if self._each is None:
            each = self._observed / self._timed if self._timed else self._first
        else:  # The added second keeps one quick run from swinging it.
            each = self._each * (self._observed + 1) / (self._foretold + 1)
        width = width or self.width
        return None if each is None else each * whole_runs * math.ceil(width / self.runner.workers) / width

    def seconds_for(self, runs: Sequence[Planned]) -> float:
        """The time on the clock for these runs side by side; 0 if only a run can tell."""
        return self.seconds(count_whole_runs(runs), sum(run.name != UNTRAINED for run in runs)) or 0.0


@dataclass(frozen=True)
class Cost:
    """What a study will take at the most, judged from its probe steps. None stands for what only a run can tell."""

    task: str
    optimizers: int
    repeats: int | None  # of a grid
    runs: int  # whole ones
    steps: int | None  # in each run
    workers: int
    seconds: float | None
    device: str
    short_length: float | None = None  # the share of a whole run that settings are found on
    remarks: tuple[str, ...] = ()  # from a dry run: what its checks found, and what they could not check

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
        total = f"In all, from scratch: {count(sum(cost.runs for cost in self.values()), 'run')}{time}."
        return "\n".join([*map(str, self.values()), total])


def format_time(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    minutes = round(seconds / 60)
    return f"{minutes} min" if minutes < 90 else f"{minutes // 60} h {minutes % 60} min"
