"""How many times sooner one optimizer reaches a score than another, from their curves on the same seeds.

The time to a target is where the mean of the runs' best scores so far crosses it. Its interval holds the times at which
a t-test cannot tell that mean from the target. So a run that never gets there needs no time of its own: it holds the
mean back.
"""

from math import exp, hypot, inf, log
from typing import NamedTuple

import numpy as np

from steepest.stats.intervals import ERROR_RATE, Interval, margin_factor, mean_and_spread, mean_interval


class Arrival(NamedTuple):
    """When a target is reached. A limit is 0 or infinite where the curves do not reach far enough to set one."""

    time: float  # infinite if never; the first time measured if it `is_early`
    low: float
    high: float
    is_early: bool  # it was there when first measured


def arrival(times: np.ndarray, merits: np.ndarray, target: np.ndarray | float, resolution: float = 0.0) -> Arrival:
    """Find when the mean of several seeds' best scores so far reaches a target, with a 95% interval.

    Args:
        times: When the scores were measured, all above 0.
        merits: Scores of which higher is better, with a row for each seed and a column for each time.
        target: The merit to reach, or one for each seed.
        resolution: The step between possible scores.
    """
    ahead = np.maximum.accumulate(merits, axis=1) - np.reshape(target, (-1, 1))
    means, spreads = mean_and_spread(ahead.T)
    margins = np.maximum(spreads, resolution) * margin_factor(len(merits), ERROR_RATE / 2, False)

    def crossing(heights: np.ndarray, index: int) -> float:
        if index in (0, len(times)):
            return inf if index else 0.0
        around = slice(index - 1, index + 1)
        return exp(np.interp(0, heights[around], np.log(times[around])))

    def first(heights: np.ndarray) -> float:
        return crossing(heights, int(np.append(heights >= 0, True).argmax()))

    lower = means - margins
    high = crossing(lower, int(np.flatnonzero(np.append(True, lower < 0))[-1]))
    start, end = float(times[0]), float(times[-1])
    return Arrival(max(first(means), start), min(first(means + margins), end), max(high, start), bool(means[0] >= 0))


def speedup(own: Arrival, baseline: Arrival) -> Interval | None:
    """Divide the baseline's time by an optimizer's `own`. If only one of them gets there, that is 0 or infinite."""
    if own.time == baseline.time == inf or (own.is_early and baseline.is_early):
        return None
    if inf in (own.time, baseline.time):
        return Interval(baseline.time / own.time, baseline.low / own.high, baseline.high / own.low if own.low else inf)
    inverse = Interval(1 / own.time, 1 / own.high, 1 / own.low if own.low else inf)
    return product(Interval(*baseline[:3]), inverse)


def ratio(some: np.ndarray, others: np.ndarray) -> Interval:
    """Return the geometric mean of the paired ratios `some / others`, with its 95% interval."""
    return Interval(*map(exp, mean_interval(np.log(some / others))))


def product(one: Interval, other: Interval) -> Interval:
    """Multiply two estimates. Log distances to the limits add as standard errors do (Zou and Donner's MOVER)."""
    if one.mean in (0, inf):
        return Interval(one.mean, one.low * other.low, one.high * other.high)

    def distance(side: int) -> float:
        return hypot(*(log(factor[side] / factor.mean) if factor[side] else inf for factor in (one, other)))

    mean = one.mean * other.mean
    return Interval(mean, mean * exp(-distance(1)), mean * exp(distance(2)))
