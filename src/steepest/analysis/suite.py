"""Several studies of the same optimizers, side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from steepest.analysis.ranking import Analysis
from steepest.analysis.speedups import Speedups, across_lengths
from steepest.analysis.trend import against_one_baseline
from steepest.records import LENGTHS
from steepest.stats import FEWEST_REPEATS, Interval, Verdict, judge_ranks, mean_ranks


@dataclass(frozen=True)
class Overview:
    """Everything that a report says about a suite."""

    analyses: dict[str, Analysis]
    means: dict[str, dict[str, float | None]]  # by optimizer, best mean rank first, then by task
    mean_ranks: dict[str, float]  # only for optimizers that have scores on every task
    repeats: int  # that the ranks are taken over
    verdict: Verdict | None
    pending: list[str]  # tasks that have yet to run; there is no verdict without them

    @property
    def axis(self) -> str | None:
        """What is varied, if the tasks are the points of an axis."""
        return next(iter(self.analyses.values())).study.axis

    @cached_property
    def against_baseline(self) -> dict[str, Analysis]:
        return against_one_baseline(self.analyses)

    @property
    def baseline(self) -> str | None:
        return next(iter(self.against_baseline.values())).study.baseline

    @cached_property
    def gaps(self) -> dict[str, dict[str, Interval]]:
        """By task and optimizer."""
        return {task: each.verdict.gaps if each.verdict else {} for task, each in self.against_baseline.items()}

    @cached_property
    def speedups(self) -> Speedups | None:
        points = [(each.study, each.standings) for each in self.analyses.values()]
        return across_lengths(points) if self.axis in LENGTHS else None


def survey(analyses: dict[str, Analysis], pending: Sequence[str] = ()) -> Overview:
    """Rank the optimizers within each repeat of each task, and judge their mean ranks."""
    standings = {task: {each.name: each for each in analysis.standings} for task, analysis in analyses.items()}
    names = list(dict.fromkeys(facts.name for each in analyses.values() for facts in each.study.contenders))
    everywhere = [name for name in names if all(name in each and each[name].scores for each in standings.values())]
    counts = [len(each[name].scores) for each in standings.values() for name in everywhere]
    repeats = min(counts or (analysis.repeats for analysis in analyses.values()), default=0)
    grids = [each.study for each in analyses.values() if not each.study.is_budgeted]
    if len(grids) < len(analyses):  # who had later seeds, and how many, depended on the scores
        repeats = min(repeats, FEWEST_REPEATS)
    ranks: dict[str, float] = {}
    verdict = None
    if everywhere:
        scores = np.array([[each[name].scores[:repeats] for name in everywhere] for each in standings.values()])
        scores[[not analysis.study.task.higher_is_better for analysis in analyses.values()]] *= -1
        ranks = dict(zip(everywhere, mean_ranks(scores).mean(axis=1).tolist(), strict=True))
        if repeats >= FEWEST_REPEATS and not pending:
            verdict = judge_ranks(everywhere, scores, any(study.sequential for study in grids))
    names.sort(key=lambda name: ranks.get(name, np.inf))
    means = {
        name: {task: each[name].mean if name in each else None for task, each in standings.items()} for name in names
    }
    ranks = {name: ranks[name] for name in names if name in ranks}
    return Overview(analyses, means, ranks, repeats, verdict, list(pending))
