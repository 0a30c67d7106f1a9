"""One optimizer's finding, joined to the runs behind it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import inf, isfinite

import numpy as np

from steepest.analysis.curves import Curve, mean_curve
from steepest.analysis.scores import score_of
from steepest.records import ContenderFacts, Run
from steepest.summary import Finding


@dataclass
class Standing:
    """How one optimizer did. One that is not judged has a reason, and no scores."""

    facts: ContenderFacts
    pilot: list[Run]
    runs: list[Run]
    finding: Finding = field(default_factory=Finding)
    rank: int | None = None
    scores: list[float] = field(default_factory=list)  # those of the finding, in the order of their repeats
    kept: list[Run] = field(default_factory=list)  # the whole runs that gave those scores and finished
    undefined_repeats: int = 0  # those with no score, though training was sound

    @classmethod
    def of(cls, facts: ContenderFacts, finding: Finding, pilot: list[Run], runs: list[Run]) -> "Standing":
        """Find the runs behind a finding."""
        if finding.not_judged or finding.score is None:
            return cls(facts, pilot, runs, finding)
        scores = dict(sorted(finding.scores.items()))
        candidates = defaultdict(list)
        for run in runs:
            is_whole = run.length == 1 and run.outcome.status != "failed"
            is_judged = run.repeat in scores and (run.stage != "tune" or not finding.is_confirmed)
            if is_whole and is_judged and finding.trials.get(run.repeat, run.trial) == run.trial:
                candidates[run.repeat].append(run)

        def mismatch(run: Run) -> tuple[bool, float]:
            score = score_of(run.outcome)
            distance = inf if score is None else abs(score - scores[run.repeat])
            has_settings = all(run.hyperparameters.get(key) == value for key, value in (finding.settings or {}).items())
            return distance > 0 and not has_settings, distance

        behind = [min(candidates[repeat], key=mismatch) for repeat in scores if repeat in candidates]
        kept = [run for run in behind if run.outcome.status == "ok"]
        undefined = sum(run.outcome.status == "undefined" for run in behind)
        return cls(facts, pilot, runs, finding, None, list(scores.values()), kept, undefined)

    @property
    def name(self) -> str:
        return self.facts.name

    @property
    def mean(self) -> float | None:
        """Its expected score at the recommended settings."""
        return self.finding.score

    @property
    def headroom(self) -> float | None:
        """The most that more tuning could gain it, or None if the runs set no bound."""
        headroom = self.finding.headroom
        return headroom if headroom is not None and isfinite(headroom) else None

    @property
    def timed(self) -> list[Run]:
        """The kept runs whose times count. A cold start's does not."""
        return [run for run in self.kept if not run.outcome.is_cold]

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


def by_optimizer(runs: Iterable[Run]) -> defaultdict[str, list[Run]]:
    """The runs of each optimizer, in their order."""
    groups = defaultdict(list)
    for run in runs:
        groups[run.optimizer].append(run)
    return groups
