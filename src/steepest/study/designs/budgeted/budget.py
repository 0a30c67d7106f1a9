"""How a budget of runs is divided between tuning and confirming, and what it can show."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from scipy import special

from steepest.contenders import spaces
from steepest.errors import SteepestError
from steepest.stats import FEWEST_REPEATS
from steepest.study.designs import warm
from steepest.study.designs.base import Search

RUNS_EACH = 15  # the default budget, for each optimizer
FEWEST_TUNING_RUNS = 3
_MOST_FOR_EACH_SETTING = 10  # beyond that, one seed has no more to tell


@dataclass(frozen=True)
class Division:
    tuning: dict[str, int]  # runs for each optimizer
    spare: int  # further tuning runs in all, if the best rates are not found by then
    confirming: int


def divide(searches: Sequence[Search], budget: int) -> Division:
    """Everyone with something to tune gets the same number of runs for it."""
    if budget < (least := smallest_budget(searches)):
        tuned = f"{FEWEST_TUNING_RUNS} to tune and " if least > FEWEST_REPEATS * len(searches) else ""
        raise SteepestError(
            f"A budget of {budget} runs is too small for {len(searches)} optimizer{'s' * (len(searches) > 1)}, as one "
            f"needs {tuned}{FEWEST_REPEATS} to confirm. The smallest that works is {least} runs."
        )
    settings = max(len({*search.space, *["lr"] * (search.start_rate is not None)}) for search in searches)
    share = 0.6 if settings > 1 else 0.48
    each = min(max(round(share * budget / len(searches)), FEWEST_TUNING_RUNS), _MOST_FOR_EACH_SETTING * settings)
    while (left := budget - sum(_tuning(searches, each).values())) < FEWEST_REPEATS * len(searches):
        each -= 1
    if any(search.centre is not None for search in searches):
        each = warm.fewer(each)
        left = budget - sum(_tuning(searches, each).values())
    return Division(_tuning(searches, each), left - FEWEST_REPEATS * len(searches), left)


def smallest_budget(searches: Sequence[Search]) -> int:
    """The fewest runs that give a verdict."""
    return sum(_tuning(searches, FEWEST_TUNING_RUNS).values()) + FEWEST_REPEATS * len(searches)


def horizon(optimizers: int, confirming: int) -> int:
    """How many seeds the closest rivals can expect, once the others have dropped out."""
    return FEWEST_REPEATS + (confirming - FEWEST_REPEATS * optimizers) // max(min(optimizers, 3), optimizers // 2)


def detectable_gap(searches: Sequence[Search], budget: int) -> float:
    """Roughly the lead that is shown in four studies of five, in standard deviations of one optimizer's score."""
    seeds = horizon(len(searches), divide(searches, budget).confirming)
    level = 0.02 if len(searches) <= 2 else 0.01
    return float(-special.stdtrit(seeds - 1, level) + special.stdtrit(seeds - 1, 0.8)) * math.sqrt(2 / seeds)


def _tuning(searches: Sequence[Search], each: int) -> dict[str, int]:
    """A short list of choices needs no more runs than it has entries, and a single one needs none."""
    points = {s.name: math.inf if s.start_rate is not None else spaces.size(s.space) for s in searches}
    return {name: 0 if count == 1 else int(min(count, each)) for name, count in points.items()}
