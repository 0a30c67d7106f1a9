"""Several studies of the same optimizers, side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf

import numpy as np

from steepest.analysis.ranking import Analysis
from steepest.analysis.speedups import Speedups, across_lengths
from steepest.analysis.trend import gaps_to
from steepest.records import LENGTHS, usual_baseline
from steepest.stats import FEWEST_REPEATS, Interval, Verdict, judge_ranks, mean_ranks


@dataclass(frozen=True)
class Overview:
    """Everything that a report says about a suite."""

    analyses: dict[str, Analysis]
    means: dict[str, dict[str, float | None]]  # by optimizer, best mean rank first, then by task
    mean_ranks: dict[str, float]  # only for optimizers that have scores on every task
    repeats: int | None  # that the ranks are taken over; None if they are the ranks of each task's final scores
    verdict: Verdict | None
    pending: list[str]  # tasks that have yet to run; there is no verdict without them

    @property
    def axis(self) -> str | None:
        """What is varied, if the tasks are the points of an axis."""
        return next(iter(self.analyses.values())).study.axis

    @property
    def baseline(self) -> str:
        """The first task's baseline, or else the usual one."""
        first = next(iter(self.analyses.values())).study
        return first.baseline or usual_baseline([facts.name for facts in first.contenders])

    @cached_property
    def gaps(self) -> dict[str, dict[str, Interval]]:
        """Each optimizer's score minus the baseline's, by task and optimizer."""
        return {task: gaps_to(analysis, self.baseline) for task, analysis in self.analyses.items()}

    @cached_property
    def shown_gaps(self) -> dict[str, dict[str, Interval]]:
        """The same gaps, as pages show them."""
        return {task: self.analyses[task].as_shown(gaps, self.baseline) for task, gaps in self.gaps.items()}

    @cached_property
    def speedups(self) -> Speedups | None:
        """The speed-ups across run lengths, if those are what is varied."""
        points = [(each.study, each.ranked) for each in self.analyses.values()]
        return across_lengths(points) if self.axis in LENGTHS else None


def survey(analyses: dict[str, Analysis], pending: Sequence[str] = ()) -> Overview:
    """Rank the optimizers on each task, and judge who ranks best over all the tasks."""
    tasks = list(analyses.values())
    ranked = [{each.name: each for each in task.ranked} for task in tasks]
    names = list(dict.fromkeys(facts.name for task in tasks for facts in task.study.contenders))
    everywhere = [name for name in names if all(name in each for each in ranked)]
    signs = np.array([task.study.task.sign for task in tasks]).reshape(-1, 1, 1)

    # Ranks within a repeat cannot allow for headroom, so verdicts that do allow for it are combined as they are.
    repeats = None
    if all(each.finding.headroom is None for task in tasks for each in task.ranked):
        counts = [len(each[name].scores) for each in ranked for name in everywhere]
        repeats = min(counts or (task.repeats for task in tasks), default=0)
        if any(task.summary.budget for task in tasks):  # Under a budget, the scores decided who had later seeds.
            repeats = min(repeats, FEWEST_REPEATS)

    ranks, verdict = {}, None
    if everywhere:
        scores = [[each[n].scores[:repeats] if repeats else [each[n].mean] for n in everywhere] for each in ranked]
        merits = signs * np.array(scores)
        ranks = dict(zip(everywhere, mean_ranks(merits).mean(axis=1).tolist(), strict=True))
        ranks = dict(sorted(ranks.items(), key=lambda pair: pair[1]))
        if repeats is None and not pending:
            verdict = _combine_verdicts(list(ranks), tasks)
        elif repeats and repeats >= FEWEST_REPEATS and not pending:
            sequential = any(task.study.sequential and not task.summary.budget for task in tasks)
            verdict = judge_ranks(everywhere, merits, sequential)

    found = {task: {each.name: each.mean for each in analysis.standings} for task, analysis in analyses.items()}
    names.sort(key=lambda name: ranks.get(name, inf))
    means = {name: {task: each.get(name) for task, each in found.items()} for name in names}
    return Overview(analyses, means, ranks, repeats, verdict, list(pending))


def _combine_verdicts(names: list[str], tasks: list[Analysis]) -> Verdict | None:
    """An optimizer is beaten if it is off every task's shortlist. `names` are in the order of their mean ranks.

    So the shortlist holds the best optimizer of any one task with 95% confidence, and a winner won every task.
    """
    verdicts = [task.verdict for task in tasks if task.verdict]
    if len(verdicts) < len(tasks):
        return None
    leader, *rivals = names
    doubtful = [name for name in rivals if any(name in verdict.shortlist for verdict in verdicts)]
    has_won = bool(rivals) and all(verdict.winner == leader for verdict in verdicts)
    return Verdict(
        leader=leader,
        regret=0.0 if has_won else inf,
        challenger=next(iter(doubtful), None),
        winner=leader if has_won else None,
        shortlist=[leader, *doubtful],
        gaps={},
        negligible=0.0,
        more_repeats=0 if has_won else None,
        repeats=max(verdict.repeats for verdict in verdicts),
        sequential=True,
    )
