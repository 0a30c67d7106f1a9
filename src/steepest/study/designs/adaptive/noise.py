"""The noise between seeds. Optimizers share an estimate of it, as far as their own replicates agree with that."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from steepest.study.designs.adaptive.curves import DRAWS
from steepest.study.designs.adaptive.ladder import Seed

# The losses of runs that differ only in their seeds, by optimizer and seed.
Replicates = Mapping[str, Mapping[Seed, float]]

OWN_REPLICATES = 2  # The degrees of freedom from which an optimizer's own noise counts as seen.

_SDS = 1.4 ** np.arange(-11, 14)  # In units of the pooled standard deviation.
_CORRELATIONS = np.array([0.0, 0.4, 0.7, 0.85, 0.95, 0.99, 0.999])  # Runs on one seed share their luck.
_CORRELATION_ODDS = np.array([0.3, 0.2, 0.12, 0.08, 0.05, 0.03, 0.02])
_APART = np.log(_SDS[:, None] / _SDS)
# An optimizer is as likely to be about as noisy as the rest as to be several times noisier or steadier.
_LIKE = np.exp(-((_APART / 0.25) ** 2) / 2) / 0.25 + np.exp(-((_APART / 1.8) ** 2) / 2) / 1.8
_FIRST, _SECOND, _RHO = (grid.ravel() for grid in np.meshgrid(_SDS, _SDS, _CORRELATIONS, indexing="ij"))
_OF_DIFFERENCE = np.sqrt(_FIRST**2 + _SECOND**2 - 2 * _RHO * _FIRST * _SECOND)
_ORDER = _OF_DIFFERENCE.argsort(kind="stable")
_TERMS = np.array([1 / _FIRST**2, -2 * _RHO / (_FIRST * _SECOND), 1 / _SECOND**2]) / (1 - _RHO**2) / 2
_LOG_DETERMINANT = np.log(_FIRST * _SECOND) + np.log1p(-(_RHO**2)) / 2
_QUANTILES = (np.random.default_rng(1).permutation(DRAWS) + 0.5) / DRAWS


class SeedNoise:
    """A posterior over each optimizer's standard deviation (SD), from replicates of short runs and of whole ones."""

    def __init__(self, sets: Sequence[Replicates], resolution: float) -> None:
        self._sets, self._resolution = sets, resolution
        names = sorted({name for replicates in sets for name in replicates})
        own = {name: [list(alike[name].values()) for alike in sets if alike.get(name)] for name in names}
        self.freedom = {name: sum(len(losses) - 1 for losses in own[name]) for name in names}
        # Hypot neither overflows nor vanishes, whatever the scale of the scores.
        roots = {name: math.hypot(*(x for losses in own[name] for x in _centred(losses))) for name in names}
        self.total_freedom = sum(self.freedom.values())
        self._own = {name: roots[name] / math.sqrt(self.freedom[name]) for name in names if self.freedom[name]}
        sds = sorted(self._own.values())
        self._unit = max(sds[len(sds) // 2] or sds[-1], resolution / 2) if sds else 0.0
        self.shared = self._unit
        if self._unit:
            self._squares = {name: min(roots[name] / self._unit, _SDS[-1]) ** 2 for name in names}
            self._messages = {
                name: np.log(_LIKE @ _normalised(_log_likelihood(self._squares[name], self.freedom[name])))
                for name in names
            }
            self._total = np.sum(list(self._messages.values()), axis=0)
            self.shared *= math.exp(np.average(np.log(_SDS), weights=_normalised(self._total)))
        self.shared = max(self.shared, resolution / 2)

    def at_most(self, first: str, second: str) -> float:
        """Return a cautious SD for two optimizers: the shared one, or either's own if that is larger."""
        if max(self.freedom[first], self.freedom[second]) < OWN_REPLICATES:
            return math.inf
        largest = max(self.shared, self._own.get(first, 0.0), self._own.get(second, 0.0))
        return largest * (1 + 1 / self.total_freedom)

    def of_difference(self, first: str, second: str) -> np.ndarray:
        """Return draws of the SD of the difference between two optimizers' losses on one seed."""
        if not self._unit:
            return np.full(DRAWS, self._resolution if self.total_freedom else math.inf)
        scatter, paired = np.zeros((2, 2)), 0
        for alike in self._sets:
            if seeds := [seed for seed in alike.get(first, ()) if seed in alike.get(second, ())]:
                rows = np.array([_centred([alike[name][seed] for seed in seeds]) for name in (first, second)])
                rows = np.clip(rows / self._unit, -_SDS[-1], _SDS[-1])
                scatter, paired = scatter + rows @ rows.T, paired + len(seeds) - 1
        unpaired = [
            _normalised(_log_likelihood(max(self._squares[name] - scatter[at, at], 0), self.freedom[name] - paired))
            for at, name in enumerate((first, second))
        ]
        shared = _normalised(self._total - self._messages[first] - self._messages[second])
        prior = (_LIKE * unpaired[0]).T @ (shared[:, None] * _LIKE * unpaired[1])
        log_odds = -paired * _LOG_DETERMINANT - scatter.ravel()[[0, 1, 3]] @ _TERMS
        weights = _normalised(log_odds + np.log(prior[..., None] * _CORRELATION_ODDS + 1e-300).ravel())
        running = weights[_ORDER].cumsum()
        draws = self._unit * _OF_DIFFERENCE[_ORDER[running.searchsorted(_QUANTILES * running[-1])]]
        return np.maximum(draws, self._resolution)


def _centred(losses: Sequence[float]) -> list[float]:
    mean = math.fsum(loss - losses[0] for loss in losses) / len(losses)
    return [loss - losses[0] - mean for loss in losses]


def _log_likelihood(squares: float, freedom: int) -> np.ndarray:
    return -freedom * np.log(_SDS) - squares / _SDS**2 / 2


def _normalised(logs: np.ndarray) -> np.ndarray:
    return np.exp(logs - logs.max())
