"""Finds what a suite follows from one study to the next: gaps to the baseline, and best learning rates."""

from math import inf

from steepest.analysis.ranking import Analysis
from steepest.analysis.standing import Standing
from steepest.analysis.tuning import is_number
from steepest.stats import Interval, judge


def gaps_to(analysis: Analysis, baseline: str) -> dict[str, Interval]:
    """Return each optimizer's score minus that of `baseline`, with 95% intervals that hold all at once."""
    study, verdict, scores = analysis.study, analysis.verdict, {own.name: own.scores for own in analysis.ranked}
    if verdict is None or baseline not in scores or len(scores) == 1:
        return {}
    if study.baseline == baseline:
        return verdict.gaps
    if verdict.leads:  # The seeds are uneven, so only the design can compare them.
        return {}
    resolution, higher = study.task.known_resolution or None, study.task.higher_is_better
    return judge(scores, higher, sequential=verdict.sequential, baseline=baseline, resolution=resolution).gaps


def best_lr(standing: Standing) -> Interval | None:
    """Return the recommended learning rate, within limits on where the best may lie, or None if it was not tuned."""
    lr = (standing.finding.settings or {}).get("lr")
    if "lr" not in standing.facts.space or not is_number(lr) or lr <= 0:
        return None
    low, high = standing.finding.lr_bracket
    return Interval(lr, min(low or 0.0, lr), max(high or inf, lr))
