"""Gives the number that a run counts as."""

from collections.abc import Iterable, Sequence

import numpy as np

from steepest.records import Outcome


def score_of(outcome: Outcome) -> float | None:
    """Return the score that a run is judged by: its test score, or else its validation score."""
    return None if outcome.status != "ok" else outcome.val if outcome.test is None else outcome.test


def higher_loss_than_all(losses: Sequence[float]) -> float:
    """Return a loss that is clearly higher than all of these."""
    return max(losses) + (max(3 * (float(np.median(losses)) - min(losses)), abs(max(losses)) / 10) or 1.0)


def worse_than_all(scores: Iterable[float], higher_is_better: bool) -> float | None:
    """Return the score of a run that has none, given the others' `scores`, or None if there are no others."""
    sign = 1 if higher_is_better else -1
    if not (losses := [-sign * float(score) for score in scores]):
        return None
    loss = higher_loss_than_all(losses)
    return 0.0 if max(losses) < 0 < loss else -sign * loss  # An accuracy cannot be negative.
