"""The number that a run counts as."""

from collections.abc import Iterable

import numpy as np

from steepest.records import Outcome, TaskFacts
from steepest.stats import FEWEST_REPEATS, Interval, mean_interval


def score_of(outcome: Outcome) -> float | None:
    """What a run is judged by. One that reports a single score may have called it either."""
    return None if outcome.status != "ok" else outcome.val if outcome.test is None else outcome.test


def worse_than_all(scores: Iterable[float], higher_is_better: bool) -> float | None:
    """What a run with no score counts as, where the untrained model's is not known."""
    sign = 1 if higher_is_better else -1
    merits = sign * np.fromiter(scores, float)
    if len(merits) == 0:
        return None
    worst = merits.min()
    floor = worst - (max(3 * (merits.max() - np.median(merits)), abs(worst) / 10) or 1.0)
    return sign * float(max(floor, 0) if worst > 0 else floor)  # An accuracy cannot be negative.


def score_interval(scores: list[float], task: TaskFacts, sequential: bool) -> Interval | None:
    """The mean of independent scores with its 95% interval, or None if they are too few."""
    if len(scores) < FEWEST_REPEATS:
        return None
    mean, low, high = mean_interval(np.array(scores), sequential)
    if task.metric == "accuracy" and 0 <= mean <= 1:
        low, high = max(low, 0.0), min(high, 1.0)
    return Interval(mean, low, high)
