"""One optimizer's runs, reduced to a score for each repeat."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from steepest.analysis.curves import Curve, mean_curve
from steepest.analysis.tuning import Edge, best_so_far, find_edges, recommend
from steepest.records import ContenderFacts, Outcome, Run, StudyRecord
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
        """How many repeats score as the untrained model, because every run diverged."""
        return len(self.scores) - len(self.kept)

    @property
    def train_curve(self) -> Curve:
        """The kept runs' mean training loss."""
        return mean_curve([(run.outcome.curves.train_steps, run.outcome.curves.train_loss) for run in self.kept])

    @property
    def held_out_curve(self) -> Curve:
        """The kept runs' mean metric on the task's `curve_split`."""
        curves = [run.outcome.curves for run in self.kept]
        return mean_curve([(each.held_out_steps, each.held_out_metric) for each in curves])


def assess(study: StudyRecord, facts: ContenderFacts, pilot: list[Run], runs: list[Run]) -> Standing:
    """Tune on validation within each repeat, and score what is kept on the test data."""
    standing = Standing(facts, pilot, runs)
    repeats: list[list[Run]] = [[] for _ in study.untrained]
    for run in sorted(runs, key=lambda run: run.trial):
        if run.repeat < len(repeats):
            repeats[run.repeat].append(run)
    if any(run.outcome.status == "failed" for run in runs) or (repeats and _pilot_is_spoilt(pilot)):
        failures = len(standing.failures)
        standing.not_judged = "a run failed" if failures == 1 else f"{failures:,} runs failed"
    elif not all(repeats):
        standing.not_judged = "no runs in some repeats"
    elif repeats:
        _score(standing, study, repeats)
    return standing


def _pilot_is_spoilt(pilot: list[Run]) -> bool:
    """An optimizer may fairly refuse the pilot's highest rates. Any other failure may have put its range wrong."""
    failed = [run.outcome.status == "failed" for run in sorted(pilot, key=lambda run: run.trial)]
    return any(failed) and (failed != sorted(failed) or 2 * sum(failed) >= len(failed))


def _score(standing: Standing, study: StudyRecord, repeats: list[list[Run]]) -> None:
    sign = 1 if study.task.higher_is_better else -1
    tunings = [best_so_far(trials, sign) for trials in repeats]
    tests = np.array([_tests(*repeat) for repeat in zip(tunings, study.untrained, strict=True)], dtype=float)
    scores = tests[:, -1]
    if np.isnan(scores).any():
        standing.not_judged = "every run diverged in a repeat whose untrained model has no score either"
        return
    standing.scores = scores.tolist()
    standing.mean = float(scores.mean())
    gains = sign * (scores - np.array([outcome.test for outcome in study.untrained], dtype=float))
    standing.learned = not np.mean(gains) <= 0
    if len(scores) >= FEWEST_REPEATS:
        standing.mean, low, high = mean_interval(scores, study.sequential)
        if study.task.metric == "accuracy":
            low, high = max(low, 0.0), min(high, 1.0)
        standing.interval = Interval(standing.mean, low, high)
    standing.budget = mean_curve([(range(1, len(row) + 1), row) for row in tests])
    standing.kept = [tuning[-1] for tuning in tunings if tuning[-1] is not None]
    if standing.kept:
        space = standing.facts.space
        standing.recommended = recommend(repeats, standing.kept, space, sign, study.untrained[0].val)
        if len(repeats[0]) > 2:  # the better of two trials is always towards one end
            standing.edges = find_edges(standing.kept, standing.recommended, space, len(repeats[0]))


def _tests(tuning: list[Run | None], untrained: Outcome) -> list[float | None]:
    return [untrained.test if run is None else run.outcome.test for run in tuning]
