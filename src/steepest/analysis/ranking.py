"""Joins a study's summary to its runs, and puts its optimizers in order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf, isclose

from steepest.analysis.grid import summarize_grid
from steepest.analysis.speedups import Speedups, along_curves
from steepest.analysis.standing import Standing, by_optimizer
from steepest.records import Run, StudyRecord, usual_baseline
from steepest.stats import Interval, Verdict
from steepest.summary import Finding, Summary


@dataclass(frozen=True)
class Analysis:
    """Everything that a report says about a study."""

    study: StudyRecord
    summary: Summary
    standings: list[Standing]  # The shortlist comes first, then the beaten, then the optimizers with no score.

    @property
    def verdict(self) -> Verdict | None:
        """The study's verdict, or None while its runs are too few to judge."""
        return self.summary.verdict

    @cached_property
    def ranked(self) -> list[Standing]:
        """The standings that have scores."""
        return [standing for standing in self.standings if standing.scores]

    @property
    def shortlist(self) -> list[str]:
        """The optimizers that may be the best. The list is empty if nothing was compared."""
        verdict = self.verdict
        return verdict.shortlist if verdict and (verdict.winner or len(self.ranked) > 1) else []

    @property
    def repeats(self) -> int:
        """The most scores that any optimizer has."""
        return max((len(standing.scores) for standing in self.standings), default=0)

    @cached_property
    def gaps(self) -> dict[str, Interval]:
        """Each optimizer's score minus the baseline's, as pages show it."""
        return self.as_shown(self.verdict.gaps, self.study.baseline) if self.verdict else {}

    def as_shown(self, gaps: dict[str, Interval], baseline: str | None) -> dict[str, Interval]:
        """Return the `gaps` to a `baseline`, with infinite limits in place of those that would mislead.

        An interval around zero that is wider than the scores says nothing. The verdict bounds the leader's gap too, by
        a test of its own, and where the interval says less than that, the claim must not have two numbers.
        """
        shown = {}
        for name, gap in gaps.items():
            says_little = not self.bounds_a_gain(min(-gap.low, gap.high), self.ranked[0])
            if self.verdict and name == self.verdict.leader:
                least = min(self.study.task.sign * limit for limit in gap)
                known = -self.verdict.regret if baseline in self.verdict.shortlist else 0.0
                says_little |= least < known and not isclose(least, known)
            shown[name] = Interval(gap.mean, -inf, inf) if says_little else gap
        return shown

    @cached_property
    def arrivals(self) -> Speedups | None:
        """When each optimizer reaches the target. If no baseline is named, the usual baseline sets the target."""
        baseline = self.study.baseline or usual_baseline([facts.name for facts in self.study.contenders])
        return along_curves(self.study, self.ranked, baseline)

    @property
    def speedups(self) -> Speedups | None:
        """Each optimizer's speed-up over the baseline, if a baseline is named."""
        return self.arrivals if self.study.baseline else None

    @cached_property
    def metrics(self) -> list[str]:
        """The names of the further metrics, which are not judged."""
        kept = (run for standing in self.standings for run in standing.kept)
        return list(dict.fromkeys(name for run in kept for name in run.outcome.metrics))

    @cached_property
    def has_one_score(self) -> bool:
        """Whether the user's code gives a run just one score, under a name of its own, such as "val loss"."""
        pairs = ((run.outcome.val, run.outcome.test) for run in self.study.runs)
        return not self.study.task.examples and all(val is None or test is None or val == test for val, test in pairs)

    def is_untested(self, standing: Standing) -> bool:
        """Say whether an optimizer's score comes from validation data, although the study has test data."""
        return not self.has_one_score and any(run.outcome.test is None for run in standing.kept)

    def bounds_a_gain(self, bound: float | None, standing: Standing) -> bool:
        """Say whether a bound on the gain over an optimizer's score is informative. 3 on a loss of 2 is not."""
        is_positive = self.study.scale == "linear" and all(min(other.scores) > 0 for other in self.ranked)
        return bound is not None and bound < (standing.mean if is_positive and standing.mean else inf)

    def is_tuning_in_doubt(self, name: str) -> bool:
        """Say whether the headroom of the optimizer `name` helps to keep the leader from beating it."""
        is_rival = self.verdict is not None and name != self.verdict.leader and name in self.verdict.shortlist
        return is_rival and (self.summary.doubt in ("tuning", "both") or bool(self.summary.findings[name].edges))


def analyse(study: StudyRecord, ahead: Sequence[Run] = ()) -> Analysis:
    """Rank a study's optimizers, in time linear in its runs.

    Args:
        study: The study's records.
        ahead: The runs of a grid's incomplete repeats, of which only the failures count.
    """
    # A grid's verdict depends on how often it has been looked at, so its summary is made on reading.
    summary = study.summary or summarize_grid(study, ahead)
    failed = [run for run in ahead if run.outcome.status == "failed"]
    pilots, runs, verdict = by_optimizer(study.pilot), by_optimizer(study.runs + failed), summary.verdict
    standings = []
    for facts in study.contenders:
        finding = summary.findings.get(facts.name, Finding())
        if study.task.metric == "accuracy" and (interval := finding.interval) and 0 <= interval.mean <= 1:
            possible = Interval(interval.mean, max(interval.low, 0.0), min(interval.high, 1.0))
            finding = replace(finding, interval=possible)
        standings.append(Standing(facts, finding, pilots[facts.name], runs[facts.name]))

    def behind(standing: Standing) -> tuple[bool, float]:
        if verdict and standing.name == verdict.leader and verdict.leads:
            return False, 0.0
        if verdict and standing.name in verdict.leads:  # Means over different seeds may not compare.
            return True, verdict.leads[standing.name].mean
        return True, -study.task.sign * (standing.mean or 0.0)

    standings.sort(key=lambda standing: (not standing.scores, standing.mean is None, behind(standing)))
    ranks: dict[tuple[bool, float], int] = {}
    for rank, standing in enumerate((standing for standing in standings if standing.scores), start=1):
        standing.rank = ranks.setdefault(behind(standing), rank)
    if verdict:
        shortlist = set(verdict.shortlist)
        standings.sort(key=lambda standing: (standing.name != verdict.leader, standing.name not in shortlist))
    return Analysis(study, summary, standings)
