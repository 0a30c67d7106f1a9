"""Where each optimizer's best learning rate lies, from a few runs of each and one curve shape fitted to them all.

Against the logarithm of the rate, a score rises from a floor to a peak and falls again, as a rule more steeply. The
optimizers share the curve's shape, and have peaks of about the same height at about the same distance from their
starting rates. So each one's runs help to place the others' peaks. Places are counted in steps from the starting rate.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

STEPS_PER_DECADE = 10
REACH = 60  # steps either side of the starting rate
_PLACES = np.arange(-REACH, REACH + 1)
_SHAPES = 256
_DRAWS = 48
_USUAL_PLACE = 7  # defaults are cautious, and a study's runs are mostly shorter than those that they were made for
_TOPS_DIFFER = 0.12  # between optimizers, as a share of the height of the curve
_OWN_SHAPE = 0.01  # the odds that an optimizer's curve is not of the shared shape
_DOUBT = 2.6  # a peak is found once the standard deviation of its place is below this
_STRIDE = 6  # the least move upwards, while nobody has found the far side of a peak
_AROUND = 8  # how far from where a peak may be a run is worth making

Tried = Mapping[int, float]  # merits by place; -inf for a run with no score


@dataclass(frozen=True)
class _Shapes:
    """Candidate curves. The tables have a row for each, and a column for each distance from the peak."""

    height: np.ndarray  # from 0 at the floor to 1 at the peak
    precision: np.ndarray  # of a run's height: its noise, and how far such curves are from real ones
    log_variance: np.ndarray  # of its scaled score
    noise: np.ndarray
    below: np.ndarray  # how far the floor lies below the worst score seen, in units of the range seen
    span: np.ndarray  # from the floor to the peak, in the same units


@cache
def _shapes() -> _Shapes:
    evenly = (np.arange(1, _SHAPES + 1)[:, None] * np.sqrt([2, 3, 5, 7, 11, 13, 17])) % 1
    wide, steep, noisy, low, high, flat, shelved = evenly.T[:, :, None]
    past = -np.arange(-2 * REACH, 2 * REACH + 1) / STEPS_PER_DECADE  # decades above the peak, falling
    half_width = 0.6 * 3.5**wide / np.where(past > 0, 0.8 * 3.5**steep, 1)
    away, roundness = np.abs(past) / half_width, 0.25**flat
    shelf = 0.4 * np.maximum(1.6 * shelved - 0.6, 0) * (past > 0)  # a collapsed model may still beat an untrained one
    height = shelf + (1 - shelf) / (1 + roundness * away**2 + (1 - roundness) * away**4.3)
    noise = 0.004 * 21**noisy
    misfit = (1 - height) * np.where(past > 0, 0.35 + height / 4, 0.045 + 0.35 * np.sqrt(height))
    below = 3 * np.maximum(1 - low / 0.35, 0) ** 2
    span = 1 + below + 20 * np.maximum(1 - high / 0.65, 0) ** 4
    variance = noise**2 + misfit**2
    tables = height, 1 / variance, np.log(variance * span**2), noise, below, span
    return _Shapes(*(each.astype(np.float32) for each in tables))


def _bell(distance: np.ndarray, decades: float) -> np.ndarray:
    return np.exp(-((distance / STEPS_PER_DECADE / decades) ** 2) / 2) / decades


@cache
def _priors(is_warm: bool) -> tuple[np.ndarray, np.ndarray]:
    """Of the distance that the peaks share, which is small after a good start, and of each peak's place given that."""
    apart = _PLACES[:, None] - _PLACES
    if is_warm:  # each starts from its best rate in a like study
        shared = 0.9 * _bell(_PLACES, 0.3) + 0.1 * _bell(_PLACES, 1.0)
        own = 0.9 * _bell(apart, 0.2) + 0.1 * _bell(apart, 0.7) + 1e-6
    else:
        shared = 0.8 * _bell(_PLACES - _USUAL_PLACE, 2.0) + 0.2 * _bell(_PLACES, 0.4)
        own = 0.8 * _bell(apart, 0.33) + 0.2 * _bell(apart, 1.5) + 1e-6
    return (shared / shared.sum()).astype(np.float32), (own / own.sum(axis=1, keepdims=True)).astype(np.float32)


@dataclass(frozen=True)
class Peak:
    """Equally likely curves of one optimizer, in units in which the scores seen run from 0 to 1."""

    place: np.ndarray
    shape: np.ndarray
    top: np.ndarray  # as a share of its shape's
    top_variance: np.ndarray

    @property
    def is_in_doubt(self) -> bool:
        return float(self.place.std()) > _DOUBT

    @property
    def limits(self) -> tuple[int, int]:
        """The places that hold 95% of the curves' peaks."""
        return int(np.quantile(self.place, 0.025, method="lower")), int(np.quantile(self.place, 0.975, method="higher"))

    def best(self, places: np.ndarray) -> int:
        """The place with the best expected score, which keeps clear of a cliff that may be near."""
        return int(places[self._predict(places)[0].mean(axis=0).argmax()])

    def expected(self, place: int) -> tuple[float, float]:
        """The score there, and a run's noise."""
        shapes = _shapes()
        return float(self._predict(np.array([place]))[0].mean()), float((shapes.noise * shapes.span)[self.shape].mean())

    def next_place(self, untried: np.ndarray, above: int | None) -> int | None:
        """Where the curves with different peaks differ most. `above` is a best place that must be passed."""
        if len(untried) == 0:
            return None
        low = self.place.min() - _AROUND if above is None else max(self.place.min() - _AROUND, above + _STRIDE)
        outside = np.maximum(np.maximum(low - untried, untried - max(self.place.max() + _AROUND, low)), 0)
        places = untried[outside == outside.min()]
        places = places[:: 1 + len(places) // 24]
        means, variances = (each[::2] for each in self._predict(places))
        both = variances[:, None] + variances
        alike = np.sqrt(np.sqrt(variances[:, None] * variances) / both)
        alike *= np.exp(-np.minimum((means[:, None] - means) ** 2 / (4 * both), 30))
        apart = np.minimum(np.abs(self.place[::2, None] - self.place[::2]), 12).astype(np.float32)
        return int(places[np.tensordot(apart, alike, 2).argmin()])

    def _predict(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shapes = _shapes()
        index = self.shape[:, None], self.place[:, None] - places + 2 * REACH
        height, span = shapes.height[index], shapes.span[self.shape]
        variances = 1 / shapes.precision[index] + self.top_variance[:, None] * height**2
        return span * self.top[:, None] * height - shapes.below[self.shape], span**2 * variances


def openings(count: int) -> list[int]:
    """The first places to try. They differ, so that one round shows roughly where the peaks lie."""
    half = min(6 * np.log2(count), 15)
    return [round(place) for place in np.linspace(-half, half, count) + _USUAL_PLACE]


def locate(tried: Sequence[Tried], is_warm: bool = False) -> list[Peak]:
    """Each optimizer's peak, given the runs of all."""
    shared, own = _priors(is_warm)
    fits = [_fit(runs) for runs in _scaled(tried)]
    for (fit, _, _), (low, high) in zip(fits, between_falls(tried), strict=True):
        fit[:, (low >= _PLACES) | (high <= _PLACES)] = -np.inf
    likelihoods = [_relative(fit) for fit, _, _ in fits]
    likelihoods = [each + _OWN_SHAPE * each.mean(axis=0) for each in likelihoods]
    messages = [each @ own.T for each in likelihoods]  # by shape and shared distance
    joint = _relative(np.log(shared) + sum(np.log(each) for each in messages))
    peaks = []
    for likelihood, message, (_, pull, stiffness) in zip(likelihoods, messages, fits, strict=True):
        chances = np.cumsum((likelihood * ((joint / message) @ own)).T, dtype=float)
        place, shape = np.divmod(np.searchsorted(chances, (np.arange(_DRAWS) + 0.5) / _DRAWS * chances[-1]), _SHAPES)
        variance = 1 / stiffness[shape, place]
        peaks.append(Peak(_PLACES[place], shape, 1 + pull[shape, place] * variance, variance))
    return peaks


def _relative(logs: np.ndarray) -> np.ndarray:
    """With a floor, as arithmetic near zero is slow."""
    return np.exp(np.maximum(logs - logs.max(), np.float32(-32)))


def between_falls(tried: Sequence[Tried]) -> list[tuple[float, float]]:
    """For each, the nearest places either side of its best run that did far worse. No curve overrules those."""
    merits = _merits(tried)
    whole = merits[-1] - merits[0]
    is_signal = whole > 5 * (merits[-1] - merits[(len(merits) - 1) // 2])  # and not the noise of a floor
    limits = []
    for runs, scaled in zip(tried, _scaled(tried), strict=True):
        best = max(runs, key=runs.__getitem__)
        if scaled[best] > 0.5:
            falls = [place for place in runs if scaled[place] < scaled[best] - 0.25]
        else:  # far behind the others, where scaling has flattened its scores
            falls = [place for place in runs if is_signal and runs[place] < runs[best] - whole / 10]
        below, above = [place for place in falls if place < best], [place for place in falls if place > best]
        limits.append((max(below, default=-np.inf), min(above, default=np.inf)))
    return limits


def _merits(tried: Sequence[Tried]) -> list[float]:
    return sorted(merit for runs in tried for merit in runs.values() if merit > -np.inf) or [0.0]


def _scaled(tried: Sequence[Tried]) -> list[dict[int, float]]:
    """Merits from 0 to 1. A score that has blown up would squash the others, so it counts as a floor near them."""
    merits = _merits(tried)
    worst, typical, best = merits[0], merits[(len(merits) - 1) // 2], merits[-1]
    floor = max(worst, best - 20 * (best - typical)) if typical < best else worst
    span = best - floor or 1.0
    return [
        {place: max(merit - floor, 0) / span if merit > -np.inf else merit for place, merit in runs.items()}
        for runs in tried
    ]


def _fit(runs: Tried) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """By shape and place of the peak: the log likelihood, and the least-squares terms of the optimizer's own top."""
    shapes, size = _shapes(), (_SHAPES, len(_PLACES))
    cost, pull = np.zeros(size, np.float32), np.zeros(size, np.float32)
    stiffness = np.full(size, _TOPS_DIFFER**-2, np.float32)
    for place, merit in runs.items():
        if merit == -np.inf:  # it says little but that the peak lies lower
            cost += 2 * np.logaddexp(0, np.minimum(_PLACES - place + 5, 16) / 2).astype(np.float32)
            continue
        window = np.s_[:, REACH - place : REACH - place + len(_PLACES)]
        trust = np.float32(1 - 0.3 * np.sqrt(1 - merit))  # poor scores follow no rule closely
        height, precision = shapes.height[window], trust * shapes.precision[window]
        error = (np.float32(merit) + shapes.below) / shapes.span - height
        stiffness += precision * height * height
        precision *= error
        cost += precision * error + trust * shapes.log_variance[window]
        pull += precision * height
    return (pull**2 / stiffness - cost - np.log(stiffness)) / 2, pull, stiffness
