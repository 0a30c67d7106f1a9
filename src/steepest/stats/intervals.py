"""How far a sample's mean may be from the true one, for one look at the data or for any number."""

from functools import lru_cache
from math import exp, log, sqrt
from typing import NamedTuple

import numpy as np
from scipy import special

ERROR_RATE = 0.05
FEWEST_REPEATS = 3

# The sequential test averages over effect sizes drawn from half-normals with these variances. Any weights that sum
# to at most 1 keep it valid; these follow a Cauchy, whose tail keeps the bound finite from the third repeat on.
_VARIANCES = 4.0 ** np.arange(-2, 24)
_WEIGHTS = special.chdtr(1, 2 / _VARIANCES) - special.chdtr(1, 0.5 / _VARIANCES)


class Interval(NamedTuple):
    """An estimate between its confidence limits."""

    mean: float
    low: float
    high: float


def mean_and_spread(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Means and standard deviations along the last axis, at scales where squares would overflow or vanish too."""
    _, exponents = np.frexp(np.abs(samples).max(axis=-1))
    scaled = np.ldexp(samples, -exponents[..., None])
    offsets = scaled - scaled[..., :1]  # so that equal samples have exactly no spread
    means = scaled[..., 0] + offsets.mean(axis=-1)
    return np.ldexp(means, exponents), np.ldexp(offsets.std(axis=-1, ddof=1), exponents)


def mean_interval(sample: np.ndarray, sequential: bool = False) -> Interval:
    """The mean of two or more independent values, with its 95% interval."""
    mean, spread = map(float, mean_and_spread(sample))
    margin = spread * margin_factor(len(sample), ERROR_RATE / 2, sequential)
    return Interval(mean, mean - margin, mean + margin)


@lru_cache(maxsize=4096)
def margin_factor(count: int, error_rate: float, sequential: bool) -> float:
    """The number of standard deviations by which a mean of `count` values exceeds the true one at `error_rate`.

    If `sequential`, that is the chance of it ever happening as the count grows.
    """
    critical = _sequential_critical_t(count, error_rate) if sequential else -special.stdtrit(count - 1, error_rate)
    return float(critical) / sqrt(count)


def _sequential_critical_t(count: int, error_rate: float) -> float:
    """The t at which the evidence reaches 1 / error_rate, which by Ville's inequality happens that rarely."""
    low, high = log(1e-1), log(1e12)
    for _ in range(36):  # bisection, as importing scipy.optimize takes longer than a whole verdict
        middle = (low + high) / 2
        if _log_evidence(exp(middle), count) < -log(error_rate):
            low = middle
        else:
            high = middle
    return exp(high)


def _log_evidence(t: float, count: int) -> float:
    """The log Bayes factor of a one-sided t-test. With a true mean of 0 it is a martingale, whatever the variance."""
    freedom = count - 1
    inflation = 1 + count * _VARIANCES
    residual = freedom + t**2 / inflation
    two_sided = count / 2 * np.log((freedom + t**2) / residual) - np.log(inflation) / 2
    chance_positive = special.stdtr(count, t * np.sqrt((1 - 1 / inflation) * count / residual))
    return float(np.logaddexp.reduce(two_sided + np.log(2 * chance_positive * _WEIGHTS)))
