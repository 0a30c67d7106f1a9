"""How long things will take: estimates from probe steps, corrected as runs finish."""

from collections.abc import Sequence
from dataclasses import dataclass

from steepest.records import Outcome, Planned, count_trained
from steepest.report.units import count
from steepest.runners.base import Runner


class Forecast:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.foretold = self.observed = 0.0  # seconds of one worker, for the runs that have ended
        self.ended = 0
        self.each: float | None = None  # foretold, for a run of the latest round

    def look_at(self, runs: Sequence[Planned]) -> None:
        if trained := count_trained(runs):
            seconds = self.runner.seconds(runs)
            self.each = None if seconds is None else seconds / trained

    def note(self, runs: Sequence[Planned], outcomes: Sequence[Outcome]) -> None:
        if self.each is None and any(each.status != "ok" for each in outcomes):
            return  # it may have stopped at once
        self.ended += count_trained(runs)
        self.foretold += count_trained(runs) * (self.each or 0)
        # A run that stopped early says little of the others.
        self.observed += sum(max(each.worker_seconds, (self.each or 0) * (each.status != "ok")) for each in outcomes)

    def seconds(self, runs: int, side_by_side: int) -> float | None:
        """For so many runs, in rounds that wide. The added second keeps one short run from swinging it."""
        if self.each is None:
            each = self.observed / self.ended if self.ended else None
        else:
            each = self.each * (self.observed + 1) / (self.foretold + 1)
        side_by_side = max(1, side_by_side)
        return None if each is None else each * runs * -(-side_by_side // self.runner.workers) / side_by_side


@dataclass(frozen=True)
class Cost:
    """What a study will take at the most, judged from its probe steps. None stands for what only a run can tell."""

    task: str
    optimizers: int
    repeats: int | None  # of a grid
    runs: int
    steps: int | None  # in each run
    workers: int
    seconds: float | None
    device: str
    outlook: str = ""  # what the design expects to be able to show

    def __str__(self) -> str:
        size = f"{self.task}: {count(self.optimizers, 'optimizer')}"
        size += "." if self.repeats is None else f", {count(self.repeats, 'repeat')}."
        if self.runs == 0:
            return f"{size} Every run is already done."
        runs = "Up to " * (self.repeats is None) + count(self.runs, "run")
        runs += "" if self.steps is None else f" of {count(self.steps, 'step')}"
        time = "" if self.seconds is None else f": about {format_time(self.seconds)}"
        workers = f", {self.workers} at a time" * (self.workers > 1)
        return f"{size} {runs} to do{time} on {self.device}{workers}. {self.outlook}".strip()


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
