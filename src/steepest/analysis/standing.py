"""One optimizer's runs, reduced to a score for each repeat."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from steepest.analysis.curves import Curve, mean_curve
from steepest.analysis.tuning import Edge
from steepest.records import ContenderFacts, Run, TaskFacts
from steepest.stats import FEWEST_REPEATS, Interval, mean_interval


@dataclass
class Standing:
    """How one optimizer did. One that is not judged has a reason, and no scores."""

    facts: ContenderFacts
    pilot: list[Run]
    runs: list[Run]
    not_judged: str | None = None
    rank: int | None = None
    scores: list[float] = field(default_factory=list)  # the test metric, by repeat
    mean: float | None = None
    learned: bool = False  # whether it did better than the untrained model
    interval: Interval | None = None  # 95%, from three repeats on
    kept: list[Run] = field(default_factory=list)  # the best on validation, for each repeat in which any run finished
    undefined_repeats: int = 0  # those with no score, though training was sound
    recommended: dict[str, Any] | None = None
    edges: list[Edge] = field(default_factory=list)
    budget: Curve = field(default_factory=lambda: mean_curve([]))  # the mean score, had tuning stopped at each trial

    @property
    def name(self) -> str:
        return self.facts.name

    @property
    def failures(self) -> list[Run]:
        return [run for run in self.runs + self.pilot if run.outcome.status == "failed"]

    @property
    def diverged(self) -> int:
        """How many runs diverged, outside the pilot."""
        return sum(run.outcome.status == "diverged" for run in self.runs)

    @property
    def lost_repeats(self) -> int:
        """How many repeats have no score of their own, because every run diverged."""
        return len(self.scores) - len(self.kept) - self.undefined_repeats

    @property
    def train_curve(self) -> Curve:
        """The kept runs' mean training loss."""
        return mean_curve([(run.outcome.curves.train_steps, run.outcome.curves.train_loss) for run in self.kept])

    @property
    def held_out_curve(self) -> Curve:
        """The kept runs' mean metric on the task's `curve_split`."""
        curves = [run.outcome.curves for run in self.kept]
        return mean_curve([(each.held_out_steps, each.held_out_metric) for each in curves])

    def metric(self, name: str) -> float | None:
        """A further metric's mean, over the kept runs that have it."""
        values = [value for run in self.kept if (value := run.outcome.metrics.get(name)) is not None]
        return float(np.mean(values)) if values else None

    def disqualify(self) -> None:
        failures = len(self.failures)
        self.not_judged = "a run failed" if failures == 1 else f"{failures:,} runs failed"

    def take_scores(
        self, scores: list[float], untrained: list[float | None], task: TaskFacts, sequential: bool
    ) -> None:
        self.scores, self.mean = scores, float(np.mean(scores))
        gains = (np.array(scores) - np.array(untrained, dtype=float)) * task.sign
        self.learned = not np.mean(gains) <= 0
        if len(scores) >= FEWEST_REPEATS:
            self.mean, low, high = mean_interval(np.array(scores), sequential)
            if task.metric == "accuracy" and 0 <= self.mean <= 1:
                low, high = max(low, 0.0), min(high, 1.0)
            self.interval = Interval(self.mean, low, high)
