"""The step between a metric's possible values, told from the scores themselves."""

import numpy as np
from numpy.typing import ArrayLike

_TOLERANCE = 2e-3  # of a step; scores often come from single precision
_ROUNDING = 1e-13
_MOST_UNSEEN_STEPS = 8  # between the two closest scores


def resolution_of(scores: ArrayLike, examples: int | None = None) -> float:
    """Return the step between possible `scores`, or 0 if they vary freely. One of the test `examples` is tried first.

    Coarse scores tie, or differ by the same amount in a few repeats, and a t-test would take that for certainty.
    """
    values = np.sort(np.asarray(scores, dtype=float).ravel())
    if len(values) == 0:
        return 0.0
    size = float(np.abs(values).max())
    for whole in (1, 100) if examples else ():  # a fraction, or a percentage
        if size <= whole and _are_multiples(values, whole / (examples or 1)):
            return whole / (examples or 1)
    gaps = np.diff(values)
    distinct = gaps[gaps > _ROUNDING * np.abs(values[1:])]
    guess = (size or 1.0) / (examples or 100)  # where the scores are too few, or too irregular, to show a step
    if len(distinct) < 2:
        return float(min([*distinct, guess])) if len(distinct) < len(gaps) else 0.0
    for parts in range(1, _MOST_UNSEEN_STEPS + 1):
        if _are_multiples(distinct, step := float(distinct.min()) / parts):
            return step
    return min(float(distinct.min()), guess) if len(distinct) < len(gaps) else 0.0


def _are_multiples(values: np.ndarray, step: float) -> bool:
    if not np.abs(values).max() * 1e-7 < step:
        return False
    steps = values / step
    return bool(
        (np.abs(steps - steps.round()) <= np.minimum(np.abs(steps) / 2, _TOLERANCE + 2e-7 * np.abs(steps))).all()
    )
