"""Sets several studies of the same optimizers side by side."""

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
    means: dict[str, dict[str, float | None]]  # By optimizer, the best mean rank first, and then by task.
    mean_ranks: dict[str, float]  # Only the optimizers that have scores on every task have one.
    repeats: int | None  # How many repeats the ranks are taken over, or None if they rank each task's final scores.
    verdict: Verdict | None
    pending: list[str]  # The tasks that have yet to run. There is no verdict without them.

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
        points = [(analysis.study, analysis.ranked) for analysis in self.analyses.values()]
        return across_lengths(points) if self.axis in LENGTHS else None


def survey(analyses: dict[str, Analysis], pending: Sequence[str] = ()) -> Overview:
    """Rank the optimizers on each task, and judge which ranks best over all the tasks."""
    tasks = list(analyses.values())
    ranked = [{standing.name: standing for standing in task.ranked} for task in tasks]
    names = list(dict.fromkeys(facts.name for task in tasks for facts in task.study.contenders))
    everywhere = [name for name in names if all(name in on_task for on_task in ranked)]
    signs = np.array([task.study.task.sign for task in tasks]).reshape(-1, 1, 1)

    # Ranks within a repeat cannot allow for headroom, so verdicts that do allow for it are combined as they are.
    repeats = None
    if all(task.study.design["kind"] != "adaptive" for task in tasks):
        counts = [len(on_task[name].scores) for on_task in ranked for name in everywhere]
        repeats = min(counts or (task.repeats for task in tasks), default=0)
        if any(task.summary.budget for task in tasks):  # Under a budget, the scores decided who had later seeds.
            repeats = min(repeats, FEWEST_REPEATS)

    ranks, verdict = {}, None
    if everywhere:
        rows = [[on_task[name] for name in everywhere] for on_task in ranked]
        merits = signs * np.array([[own.scores[:repeats] if repeats else [own.mean] for own in row] for row in rows])
        ranks = dict(zip(everywhere, mean_ranks(merits).mean(axis=1).tolist(), strict=True))
        ranks = dict(sorted(ranks.items(), key=lambda pair: pair[1]))
        if repeats is None and not pending:
            verdict = _combine_verdicts(list(ranks), tasks)
        elif repeats and repeats >= FEWEST_REPEATS and not pending:
            sequential = any(task.study.sequential and not task.summary.budget for task in tasks)
            verdict = judge_ranks(everywhere, merits, sequential)

    found = {task: {own.name: own.mean for own in analysis.standings} for task, analysis in analyses.items()}
    names.sort(key=lambda name: ranks.get(name, inf))
    means = {name: {task: found[task].get(name) for task in analyses} for name in names}
    return Overview(analyses, means, ranks, repeats, verdict, list(pending))


def _combine_verdicts(names: list[str], tasks: list[Analysis]) -> Verdict | None:
    """Combine the tasks' verdicts on the optimizers `names`, which are in the order of their mean ranks.

    A winner won every task, and an optimizer is beaten if it is off every task's shortlist.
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
