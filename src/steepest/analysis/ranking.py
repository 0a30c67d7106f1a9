"""A study's summary, joined to its runs and put in order."""

from collections.abc import Sequence
from dataclasses import dataclass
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
    standings: list[Standing]  # the shortlist, then the rest, each best first; then those with no score

    @property
    def verdict(self) -> Verdict | None:
        return self.summary.verdict

    @cached_property
    def ranked(self) -> list[Standing]:
        """The standings that have scores."""
        return [standing for standing in self.standings if standing.scores]

    @property
    def repeats(self) -> int:
        """The most scores that any optimizer has."""
        return max((len(standing.scores) for standing in self.standings), default=0)

    @cached_property
    def gaps(self) -> dict[str, Interval]:
        """The gaps to the baseline, as pages show them."""
        return self.as_shown(self.verdict.gaps, self.study.baseline) if self.verdict else {}

    def as_shown(self, gaps: dict[str, Interval], baseline: str | None) -> dict[str, Interval]:
        """Gaps to a baseline, made to agree with the verdict.

        The verdict bounds the leader's gap too, by a test of its own. Where the interval says less, it gets infinite
        limits, so that the claim has one number.
        """
        if (verdict := self.verdict) is None or (gap := gaps.get(verdict.leader)) is None:
            return gaps
        least = min(self.study.task.sign * limit for limit in gap)
        shown = -verdict.regret if baseline in verdict.shortlist else 0.0
        says_less = least < shown and not isclose(least, shown)
        return gaps | {verdict.leader: Interval(gap.mean, -inf, inf)} if says_less else gaps

    @cached_property
    def arrivals(self) -> Speedups | None:
        """When each optimizer reaches the target. Where no baseline is named, the usual one sets that."""
        baseline = self.study.baseline or usual_baseline([facts.name for facts in self.study.contenders])
        return along_curves(self.study, self.ranked, baseline)

    @property
    def speedups(self) -> Speedups | None:
        """Each optimizer's speed-up over the baseline, if one is named."""
        return self.arrivals if self.study.baseline else None

    @cached_property
    def metrics(self) -> list[str]:
        """The names of the further metrics, which are not judged."""
        return list(dict.fromkeys(name for each in self.standings for run in each.kept for name in run.outcome.metrics))

    @cached_property
    def has_one_score(self) -> bool:
        """Whether the user's code gives a run just one score, under a name of its own, such as "val loss"."""
        pairs = ((run.outcome.val, run.outcome.test) for run in self.study.runs)
        return not self.study.task.examples and all(val is None or test is None or val == test for val, test in pairs)

    def bounds_a_gain(self, bound: float | None, standing: Standing) -> bool:
        """Whether a bound on the gain over this score says anything. One of 3 on a loss of 2 does not."""
        is_positive = self.study.scale == "linear" and all(min(each.scores) > 0 for each in self.ranked)
        return bound is not None and bound < (standing.mean if is_positive and standing.mean else inf)

    def is_tuning_in_doubt(self, name: str) -> bool:
        """Whether this optimizer's headroom helps to keep the leader from beating it."""
        is_rival = self.verdict is not None and name != self.verdict.leader and name in self.verdict.shortlist
        finding = self.summary.findings.get(name, Finding())
        return is_rival and (self.summary.doubt in ("tuning", "both") or bool(finding.edges))

    def is_untested(self, standing: Standing) -> bool:
        """Whether an optimizer's score comes from validation data, although the study has test data."""
        return not self.has_one_score and any(run.outcome.test is None for run in standing.kept)

    @property
    def tuned_more(self) -> list[Standing]:
        """Those that searched more hyperparameters than some other that was tuned."""
        fewest = min((len(standing.facts.space) for standing in self.ranked if standing.facts.space), default=0)
        return [standing for standing in self.ranked if len(standing.facts.space) > fewest]

    def spent(self, stage: str) -> int:
        """How many runs of a stage have ended."""
        return sum(run.stage == stage for run in self.study.runs)


def analyse(study: StudyRecord, ahead: Sequence[Run] = ()) -> Analysis:
    """Rank a study's optimizers, in time linear in its runs. Of the runs `ahead` of it, only failures count."""
    # A grid's verdict depends on how often it has been looked at, so its summary is made on reading.
    summary = study.summary or summarize_grid(study, ahead)
    failed = [run for run in ahead if run.outcome.status == "failed"]
    pilots, runs = by_optimizer(study.pilot), by_optimizer(study.runs + failed)
    standings = [
        Standing.of(facts, summary.findings.get(facts.name, Finding()), pilots[facts.name], runs[facts.name])
        for facts in study.contenders
    ]
    verdict = summary.verdict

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
