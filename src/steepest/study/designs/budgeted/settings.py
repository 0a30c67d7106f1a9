"""The search for settings other than a continuous rate: a Gaussian process on the ranks of a few runs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from steepest.contenders import spaces

_CANDIDATES = 256
_LENGTH = 0.5  # the share of a range over which scores stay alike
_NOISE = 0.1


class SettingSearch:
    """Points are in the unit cube, with an axis for each setting."""

    def __init__(self, space: Mapping[str, Any], seed: int, centre: Mapping[str, float]) -> None:
        self._space = dict(sorted(space.items()))
        self._random = np.random.default_rng(seed)
        self._counts = np.array([len(each) if spaces.is_choices(each) else 0 for each in self._space.values()])
        self._unordered = np.array([spaces.is_unordered(each) for each in self._space.values()])
        self.centre = self._snapped(np.array([centre.get(name, 0.4999999) for name in self._space]))

    def settings(self, point: np.ndarray) -> dict[str, Any]:
        return {
            name: spaces.value(each, float(at)) for (name, each), at in zip(self._space.items(), point, strict=True)
        }

    def point_at(self, name: str, choice: Any) -> np.ndarray:
        """The centre, but for one setting."""
        point, choices = self.centre.copy(), self._space[name]
        point[list(self._space).index(name)] = (choices.index(choice) + 0.5) / len(choices)
        return point

    def propose(self, points: Sequence[np.ndarray], merits: Sequence[float]) -> np.ndarray | None:
        """The new point with the highest expected improvement; None if all have been tried."""
        if not points:
            return self.centre
        tried, shape = np.array(points), (_CANDIDATES, len(self._space))
        # Mostly the best point with a setting or two changed, as a few runs cannot cover many axes.
        changed = self._random.random(shape) < self._random.choice([1, 2, shape[1]], (shape[0], 1)) / shape[1]
        candidates = self._snapped(
            np.where(changed, self._random.uniform(0.02, 0.98, shape), self.best(points, merits))
        )
        candidates = candidates[(candidates[:, None] != tried).any(axis=2).all(axis=1)]
        if len(candidates) == 0:
            return None
        mean, spread = self._predict(tried, merits, candidates)
        ahead = (mean - self._predict(tried, merits, tried)[0].max()) / spread
        return candidates[(spread * (ahead * special.ndtr(ahead) + np.exp(-(ahead**2) / 2) / 2.5066)).argmax()]

    def best(self, points: Sequence[np.ndarray], merits: Sequence[float]) -> np.ndarray:
        """The best point tried. Of equals, the one with the best neighbours."""
        tried = np.array(points)
        return points[np.lexsort((self._predict(tried, merits, tried)[0], np.array(merits)))[-1]]

    def _snapped(self, points: np.ndarray) -> np.ndarray:
        return np.where(self._counts, (np.floor(points * self._counts) + 0.5) / np.maximum(self._counts, 1), points)

    def _likeness(self, some: np.ndarray, others: np.ndarray) -> np.ndarray:
        apart = np.abs(some[:, None] - others)
        distance = np.sqrt(3 * (np.where(self._unordered, 0.7 * (apart > 0), apart) ** 2).sum(axis=2)) / _LENGTH
        return (1 + distance) * np.exp(-distance)

    def _predict(self, tried: np.ndarray, merits: Sequence[float], at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        beats = np.greater.outer(merits, merits)
        heights = special.ndtri((1 + beats.mean(axis=1) - beats.mean(axis=0)) / 2)
        likeness = self._likeness(at, tried)
        weights = np.linalg.solve(self._likeness(tried, tried) + _NOISE * np.eye(len(tried)), likeness.T).T
        return weights @ heights, np.sqrt(np.maximum(1 - (weights * likeness).sum(axis=1), 1e-9))
