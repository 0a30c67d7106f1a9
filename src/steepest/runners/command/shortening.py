"""Decides from the untouched run whether a script that takes no length can have short runs."""

import math
import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate, groupby
from typing import Any

from steepest.records import SHORT_LENGTH
from steepest.runners.command.inside.schedule import MOST_DROPS

EARLIEST, LATEST = 0.10, 0.35  # A short run ends between these shares of a whole one.
FINISHED_RATE, HALF_FINISHED_RATE = 0.2, 0.5  # The share of its peak that a learning rate has then fallen to.
_EARLY_STOP = re.compile(r"early[ _-]?stop|stop\w* early", re.IGNORECASE)


def short_steps(steps: int, scoring_steps: Sequence[int]) -> int | None:
    """Return the scoring step that is nearest to a fifth of the run, if any is near enough."""
    near = [step for step in scoring_steps if step > 0 and EARLIEST <= step / steps <= LATEST]
    return min(near, key=lambda step: abs(step / steps - SHORT_LENGTH), default=None)


def why_whole(
    progress: Mapping[str, Any] | None, scoring_steps: Sequence[int], scores: Mapping[int, float], ending: str = ""
) -> str:
    """Return a sentence that says why the script cannot be shortened, or "" if it can.

    One run cannot prove what a script reacts to. A doubt counts against short runs, which costs only time.

    Args:
        progress: What the untouched script noted as it ended.
        scoring_steps: The steps after which it gave a score.
        scores: Its scores by step, signed so that higher is better.
        ending: The last lines that it printed.
    """
    if not progress or not scores:
        return "The untouched script did not end soundly, so its whole schedule is not known."
    if short_steps(progress["steps"], scoring_steps) is None:
        return f"The script gives no score between {EARLIEST:.0%} and {LATEST:.0%} of its steps, to end a short run at."
    schedules, steps = progress["schedules"], sorted(scores)
    bests = accumulate((scores[step] for step in steps), max, initial=-math.inf)
    improved = [scores[step] > best for step, best in zip(steps, bests, strict=False)]
    if any(schedule["schedule"] is None for schedule in schedules):
        return "The script adds parameter groups as it trains, which a short run would not come to."

    # A schedule that reacts is torch's own, or shows itself by falling only where the last score was no new best.
    if progress["scheduler_steps"].get("reactive"):
        return "The script's schedule reacts to its scores, through ReduceLROnPlateau, so it cannot be compressed."
    drops = {step for schedule in schedules for step in schedule["drops"]}
    is_smooth = len(drops) > min(len(scoring_steps), MOST_DROPS - 1)
    # Planned drops also come on plateaus, but their scheduler is stepped after good scores too.
    planned_steps = progress["scheduler_steps"].get("planned", 0) / len(schedules)
    is_planned = is_smooth or planned_steps >= sum(0 < step < progress["steps"] for step in scoring_steps)
    if drops and not is_planned and not any(improved[max(bisect_right(steps, drop) - 1, 0)] for drop in drops):
        return "The script's schedule seems to react to its scores: it fell only after scores that were no new best."

    # A script that stops early says so, or has a way out of its loops and leaves its schedule unfinished.
    left = min(schedule["last_rate"] / (schedule["peak_rate"] or 1) for schedule in schedules)
    if _EARLY_STOP.search(ending):
        return "The script says that it stops early, so its runs have no fixed length."
    if progress["has_fixed_loops"]:
        return ""
    waits = [len(list(streak)) for is_better, streak in groupby(improved) if not is_better]
    if left > FINISHED_RATE and not improved[-1] and waits[-1] > max(waits[:-1], default=0):
        return "The script seems to stop early: it ended on its longest wait for a better score, in mid-schedule."
    if left > HALF_FINISHED_RATE and is_smooth:
        return f"The script seems to stop early: its learning rate had fallen only to {left:.0%} of its peak."
    return ""
