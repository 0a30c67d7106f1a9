"""Each optimizer's gap to the baseline and its best learning rate, from one of a suite's studies to the next."""

from math import inf

from steepest.analysis.ranking import Analysis
from steepest.analysis.standing import Standing
from steepest.analysis.tuning import is_number
from steepest.stats import FEWEST_REPEATS, Interval, judge


def gaps_to(analysis: Analysis, baseline: str) -> dict[str, Interval]:
    """Each optimizer's score minus that of `baseline`, with 95% intervals that hold all at once.

    A study that had this baseline has its own. Otherwise they come from the seeds that all have in common, and an
    optimizer with too few seeds gets infinite limits.
    """
    study, base = analysis.study, next((each for each in analysis.ranked if each.name == baseline), None)
    if analysis.verdict is None or base is None:
        return {}
    if study.baseline == baseline:
        return analysis.verdict.gaps
    replicated = {each.name: each.finding.scores for each in analysis.ranked if len(each.scores) >= FEWEST_REPEATS}
    shared = [repeat for repeat in base.finding.scores if all(repeat in scores for scores in replicated.values())]
    paired = {}
    if len(shared) >= FEWEST_REPEATS:
        paired = judge(
            {name: [scores[repeat] for repeat in shared] for name, scores in replicated.items()},
            study.task.higher_is_better,
            sequential=analysis.verdict.sequential,
            baseline=baseline,
            resolution=study.task.known_resolution or None,
        ).gaps
    gaps = {}
    for each in analysis.ranked:
        if each is not base:
            gap = (each.mean or 0.0) - (base.mean or 0.0)
            _, low, high = paired.get(each.name, (gap, -inf, inf))
            gaps[each.name] = Interval(gap, min(low, gap), max(high, gap))
    return gaps


def best_lr(standing: Standing) -> Interval | None:
    """The recommended learning rate, between the limits of where the best may be. None if it was not searched."""
    lr = (standing.finding.settings or {}).get("lr")
    if "lr" not in standing.facts.space or not is_number(lr) or lr <= 0:
        return None
    low, high = standing.finding.lr_bracket
    return Interval(lr, min(low or 0.0, lr), max(high or inf, lr))
