"""Learning curves averaged over the repeats."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Curve:
    """A quantity against training steps."""

    x: np.ndarray
    y: np.ndarray


def mean_curve(curves: Sequence[tuple[Sequence[int], Sequence[float]]]) -> Curve:
    """The mean of curves that were measured at the same steps, wherever all of them have a value."""
    length = min((len(values) for _, values in curves), default=0)
    if length == 0:
        return Curve(np.empty(0), np.empty(0))
    means = np.array([values[:length] for _, values in curves], dtype=float).mean(axis=0)
    finite = np.isfinite(means)
    return Curve(np.array(curves[0][0][:length])[finite], means[finite])
