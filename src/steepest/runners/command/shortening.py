"""Decides from the untouched run whether a script that takes no length can have short runs."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from steepest.records import SHORT_LENGTH

EARLIEST, LATEST = 0.10, 0.35  # the shares of a whole run between which a short run may end
UNFINISHED_RATE = 0.2  # A schedule that ends above this share of its peak may have been cut off.


def short_steps(steps: int, scoring_steps: Sequence[int]) -> int | None:
    """Return the scoring step that is nearest to a fifth of the run, if any is near enough."""
    near = [step for step in scoring_steps if step > 0 and EARLIEST <= step / steps <= LATEST]
    return min(near, key=lambda step: abs(step / steps - SHORT_LENGTH), default=None)


def why_whole(progress: Mapping[str, Any] | None, scoring_steps: Sequence[int], merits: Mapping[int, float]) -> str:
    """Return a sentence that says why the script cannot be shortened, or "" if it can.

    Args:
        progress: What the untouched script noted as it ended.
        scoring_steps: The steps after which it gave a score.
        merits: Its scores by step, signed so that higher is better.
    """
    if not progress or not merits:
        return "The untouched script did not end soundly, so its whole schedule is not known."
    schedules, steps = progress["schedules"], sorted(merits)
    improved = _improvements([merits[step] for step in steps])
    drops = [step for schedule in schedules for step in schedule["drops"]]
    # A schedule that is written by hand shows itself by falling only where the last score was no new best.
    waits = bool(drops) and not any(improved[max(bisect_right(steps, drop) - 1, 0)] for drop in drops)
    if progress["has_plateau_scheduler"]:
        return "The script's schedule reacts to its scores, through ReduceLROnPlateau, so it cannot be compressed."
    if waits and len(set(drops)) <= len(scoring_steps):
        return "The script's schedule seems to react to its scores: it fell only after scores that were no new best."
    is_unfinished = all(each["last_rate"] > UNFINISHED_RATE * each["peak_rate"] for each in schedules)
    if is_unfinished and _ran_out_of_patience(improved):
        return "The script seems to stop early: it ended on its longest wait for a better score, in mid-schedule."
    if any(schedule["schedule"] is None for schedule in schedules):
        return "The script adds parameter groups as it trains, which a short run would not come to."
    if short_steps(progress["steps"], scoring_steps) is None:
        return f"The script gives no score between {EARLIEST:.0%} and {LATEST:.0%} of its steps, to end a short run at."
    return ""


def _improvements(merits: Sequence[float]) -> list[bool]:
    best, improved = -float("inf"), []
    for merit in merits:
        improved.append(merit > best)
        best = max(best, merit)
    return improved


def _ran_out_of_patience(improved: Sequence[bool]) -> bool:
    waits = [len(list(scores)) for is_better, scores in groupby(improved) if not is_better]
    return not improved[-1] and waits[-1] > max(waits[:-1], default=0)
