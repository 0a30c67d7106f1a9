"""Models the loss by the hyperparameters other than the learning rate, such as weight decay, as a Gaussian process.

A point gives each of those hyperparameters as a quantile of its search range, from 0 to 1.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from steepest.contenders import spaces
from steepest.study.designs.adaptive.curves import DRAWS
from steepest.study.designs.adaptive.space import Others, SearchSpace

_CANDIDATES = 64  # Each fit draws this many new points near the best one.
_KERNEL_WIDTH = 0.5  # Losses stay alike over this share of a hyperparameter's range.
_SHORT_RUN_CORRELATION = 0.7  # A hyperparameter's effects in short and in full-length runs correlate this much.


@dataclass(frozen=True)
class OtherSettings:
    """Holds posterior samples of a full-length run's loss, less a constant, at tried and at candidate points."""

    points: list[Others]
    losses: np.ndarray  # It has a row for each point and a column for each sample.

    def mean(self, point: Others) -> float:
        """Return the expected loss at a point."""
        return float(self.losses[self.points.index(point)].mean())

    def headroom(self, point: Others) -> np.ndarray:
        """Return draws of what the best settings would gain over this point."""
        return self.losses[self.points.index(point)] - self.losses.min(axis=0)

    def most_promising(self, best: Others, tried: set[Others], count: int) -> list[tuple[Others, float]]:
        """Return untried settings with their expected improvement on `best`, each given the ones before it."""
        reached = self.losses[self.points.index(best)]
        chosen: list[tuple[Others, float]] = []
        untried = [index for index, point in enumerate(self.points) if point not in tried]
        while untried and len(chosen) < count:
            gains = np.maximum(reached - self.losses[untried], 0).mean(axis=1)
            index = untried.pop(int(gains.argmax()))
            chosen.append((self.points[index], float(gains.max())))
            reached = np.minimum(reached, self.losses[index])
        return chosen


def fit_other_settings(
    space: SearchSpace, losses: Mapping[tuple[Others, bool], float], scale: float, noise: float
) -> OtherSettings:
    """Fit the Gaussian process to `losses`, which maps (point, whether the run was short) to the lowest loss there.

    `scale` is a hyperparameter's likely effect on the loss, and `noise` is the standard deviation between seeds.
    """
    tried, is_short = np.array([point for point, _ in losses]), np.array([short for _, short in losses])
    values = np.array(list(losses.values()))
    for length in is_short, ~is_short:
        least = values[length].min(initial=math.inf)
        values[length] = values[length] - least if least < math.inf else 0.0
    # A setting that wrecks training must not make every untried one look promising.
    sound = values[(values > 0) & (values < math.inf)]
    values = np.minimum(values, 3 * np.median([*sound, scale]))
    spread = math.sqrt((scale**2 + (values**2).sum() / 2) / len(values))

    random = np.random.default_rng(len(losses))
    changed = random.random((_CANDIDATES, tried.shape[1])) < max(1.5 / tried.shape[1], 0.3)
    near_best = np.where(changed, random.uniform(0.02, 0.98, changed.shape), tried[values.argmin()])
    points = list(dict.fromkeys([*(point for point, _ in losses), *map(space.snapped, near_best)]))
    is_unordered = np.array([spaces.is_unordered(choices) for choices in space.others.values()])

    def matern_kernel(some: np.ndarray, others: np.ndarray) -> np.ndarray:
        apart = np.abs(some[:, None] - others)
        distance = np.sqrt(3 * (np.where(is_unordered, 0.7 * (apart > 0), apart) ** 2).sum(axis=2)) / _KERNEL_WIDTH
        return (1 + distance) * np.exp(-distance)

    # Adding 10 to the covariance gives short and full-length runs each an unknown offset in loss.
    at, same_length = np.array(points), is_short[:, None] == is_short
    seen = matern_kernel(tried, tried) * np.where(same_length, 1, _SHORT_RUN_CORRELATION) + 10 * same_length
    across = matern_kernel(at, tried) * np.where(is_short, _SHORT_RUN_CORRELATION, 1) + 10 * ~is_short
    weights = np.linalg.solve(seen + max(noise / spread, 0.02) ** 2 * np.eye(len(tried)), across.T).T
    variances, axes = np.linalg.eigh(matern_kernel(at, at) + 10 - weights @ across.T)
    half = (axes * np.sqrt(np.maximum(variances, 0))) @ axes.T @ random.standard_normal((len(at), DRAWS // 2))
    return OtherSettings(points, (weights @ values)[:, None] + spread * np.hstack([half, -half]))
