"""Critical values for a t-test that is made again after every seed, and spends its error rate over those looks."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from scipy import special

from steepest.stats.intervals import FEWEST_REPEATS

RESERVE = 0.08  # This share of an error rate is kept for seeds beyond the horizon.
_STEP = 0.025
_EDGES = np.arange(-4.0, 6.0, _STEP)
_NODES = np.linspace(-1, 1, 65)[1:-1]


def spent(seeds: int, horizon: int) -> float:
    """Return the share of an error rate that the looks up to `seeds` may use. It never reaches 1."""
    looks = max(min(seeds, horizon) - FEWEST_REPEATS + 1, 0) / (horizon - FEWEST_REPEATS + 1)
    return (1 - RESERVE) * looks + RESERVE * max(1 - horizon / seeds, 0)


class Boundaries:
    """For each level, the margins that the running mean of normal values ever exceeds with that chance at most.

    With a true mean of 0, u = Σx / √Σx² is a Markov chain whatever the variance: the next value turns u into
    u·cos θ + sin θ, where θ has a density proportional to cosⁿ⁻¹ θ after n values. Following the paths that have not
    yet crossed counts each error once, where a sum over the looks would count it at every later look too.
    """

    def __init__(self, levels: Sequence[float], horizon: int) -> None:
        self._levels, self._horizon = np.array(levels), horizon
        below = np.clip((_EDGES / np.sqrt(FEWEST_REPEATS) + 1) / 2, 0, 1)  # u is uniform for three values.
        self._alive = np.tile(np.diff(below), (len(levels), 1))
        self._factors = [np.full(len(levels), np.inf)] * (FEWEST_REPEATS - 1)

    def factors(self, seeds: int) -> np.ndarray:
        """Return the margins in standard deviations, by level and then by number of seeds, from 1 to `seeds`."""
        while len(self._factors) < seeds:
            self._factors.append(self._look(len(self._factors) + 1))
        return np.stack(self._factors[:seeds], axis=1)

    def _look(self, seeds: int) -> np.ndarray:
        allowed = self._levels * (spent(seeds, self._horizon) - spent(seeds - 1, self._horizon))
        alone = -special.stdtrit(seeds - 1, allowed)  # This serves where the grid is too coarse.
        if seeds > FEWEST_REPEATS:
            self._alive = self._alive @ _transition(seeds - 1)
        above = np.cumsum(self._alive[:, ::-1], axis=1)
        cuts = np.array([np.interp(chance, row, _EDGES[-2::-1]) for chance, row in zip(allowed, above, strict=True)])
        plain = alone * np.sqrt(seeds / (seeds - 1 + alone**2))
        cuts = np.where(np.sqrt(seeds) - plain < 4 * _STEP, plain, np.minimum(cuts, plain))
        self._alive *= np.clip((cuts[:, None] - _EDGES[:-1]) / _STEP, 0, 1)
        return np.where(cuts == plain, alone, cuts * np.sqrt((seeds - 1) / (seeds - cuts**2))) / np.sqrt(seeds)


@lru_cache(maxsize=32)
def _transition(seeds: int) -> np.ndarray:
    """Return the chance that one more value takes u from each cell to each other."""
    cells = len(_EDGES) - 1
    angles = _NODES * min(np.pi / 2, 5.5 / np.sqrt(seeds))
    chances = np.cos(angles) ** (seeds - 1)
    chances /= chances.sum()
    centres = _EDGES[:-1] + _STEP / 2
    places = np.clip((centres[:, None] * np.cos(angles) + np.sin(angles) - centres[0]) / _STEP, 0, cells - 1.000001)
    lower = places.astype(int)
    index, share = (np.arange(cells)[:, None] * cells + lower).ravel(), places - lower
    weights = np.concatenate([(chances * (1 - share)).ravel(), (chances * share).ravel()])
    return np.bincount(np.concatenate([index, index + 1]), weights, cells * cells).reshape(cells, cells)
