"""Joins what a design found about one optimizer to the runs behind it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf, isfinite
from statistics import fmean

import numpy as np

from steepest.analysis.scores import score_of
from steepest.records import ContenderFacts, Run
from steepest.summary import Finding


@dataclass
class Standing:
    """How one optimizer did in a study."""

    facts: ContenderFacts
    finding: Finding
    pilot: list[Run]
    runs: list[Run]
    rank: int | None = None

    @property
    def name(self) -> str:
        """The optimizer's name."""
        return self.facts.name

    @property
    def mean(self) -> float | None:
        """The optimizer's expected score at the recommended settings."""
        return self.finding.score

    @property
    def headroom(self) -> float | None:
        """The most that more tuning could gain the optimizer, or None if the runs set no bound."""
        return None if self.finding.headroom == inf else self.finding.headroom

    @cached_property
    def scores(self) -> list[float]:
        """The optimizer's scores in the order of their repeats. An optimizer that is not judged has none."""
        is_judged = self.mean is not None and not self.finding.not_judged
        return [score for _, score in sorted(self.finding.scores.items())] if is_judged else []

    @cached_property
    def judged_runs(self) -> list[Run]:
        """The whole run behind each of `scores`, however that run ended."""
        finding, candidates = self.finding, defaultdict(list)
        for run in self.runs if self.scores else ():
            is_whole = run.length == 1 and run.outcome.status != "failed"
            is_judged = run.repeat in finding.scores and (run.stage != "tune" or not finding.is_confirmed)
            if is_whole and is_judged and finding.trials.get(run.repeat, run.trial) == run.trial:
                candidates[run.repeat].append(run)

        def mismatch(run: Run) -> tuple[bool, float]:
            score = score_of(run.outcome)
            distance = inf if score is None else abs(score - finding.scores[run.repeat])
            has_settings = all(run.hyperparameters.get(key) == value for key, value in (finding.settings or {}).items())
            return distance > 0 and not has_settings, distance

        return [min(runs, key=mismatch) for _, runs in sorted(candidates.items())]

    @cached_property
    def kept(self) -> list[Run]:
        """The judged runs that finished with a score."""
        return [run for run in self.judged_runs if run.outcome.status == "ok"]

    @property
    def failures(self) -> list[Run]:
        """The runs that raised an error."""
        return [run for run in self.runs + self.pilot if run.outcome.status == "failed"]

    @property
    def diverged(self) -> int:
        """The number of runs that diverged, outside the pilot."""
        return sum(run.outcome.status == "diverged" for run in self.runs)

    def metric(self, name: str) -> float | None:
        """Return the mean of the further metric `name`, over the kept runs that have it."""
        values = [value for run in self.kept if (value := run.outcome.metrics.get(name)) is not None]
        return float(np.mean(values)) if values else None


def by_optimizer(runs: Iterable[Run]) -> defaultdict[str, list[Run]]:
    """Group runs by their optimizer's name, keeping their order."""
    groups = defaultdict(list)
    for run in runs:
        groups[run.optimizer].append(run)
    return groups


def seconds_by_repeat(runs: Iterable[Run]) -> dict[int, float]:
    """Return the times of one run of each repeat. A study's first run warms things up, so its time does not count."""
    return {run.repeat: run.outcome.seconds for run in runs if run.outcome.seconds and not run.outcome.is_cold}


def mean_seconds(runs: Iterable[Run]) -> float | None:
    """Return the mean time of one run of each repeat, or None if none has a time that counts."""
    seconds = seconds_by_repeat(runs)
    return fmean(seconds.values()) if seconds else None


def mean_curve(runs: Sequence[Run], name: str) -> dict[int, float]:
    """Return the runs' mean of one of their curves, such as "train_loss", by step, as far as all of them go."""
    curves = [run.outcome.curves for run in runs]
    if not curves:
        return {}
    steps = curves[0].train_steps if name == "train_loss" else curves[0].held_out_steps
    points = zip(steps, *(getattr(curve, name) for curve in curves), strict=False)
    means = {step: sum(values) / len(values) for step, *values in points if None not in values}
    return {step: mean for step, mean in means.items() if isfinite(mean)}
