"""Fits all the learning-rate curves together, so that each optimizer's runs help to place the others' optima.

The optimizers have about the same curvature, shape and noise. Their best rates lie about equally far from where their
searches begin, and move about equally far between short runs and whole ones.
"""

import math
from collections.abc import Sequence

import numpy as np

from steepest.study.designs.adaptive.curves import (
    CURVATURES,
    NOISES,
    OFFSETS,
    SHAPE_ODDS,
    RateCurve,
    draw_curves,
    fit_curve,
)
from steepest.study.designs.adaptive.points import Points, typical_height


def _bell(apart: np.ndarray, *parts: tuple[float, float, float]) -> np.ndarray:
    """Evaluate a mixture of normal densities, each given by its weight, mean and standard deviation."""
    densities = [weight / sd * np.exp(-(((apart - mean) / sd) ** 2) / 2) for weight, mean, sd in parts]
    return np.sum(densities, axis=0) + 1e-9


def _likeness(grid: np.ndarray, sd: float) -> np.ndarray:
    """Return the chance of each own value, by shared value. `sd` is on the log scale."""
    matrix = _bell(np.log(grid[:, None] / grid), (0.95, 0, sd), (0.05, 0, 3 * sd))
    return matrix / matrix.sum(axis=1, keepdims=True)


_LIKE_SHAPE = 0.5 * np.eye(len(SHAPE_ODDS)) + 0.5 * SHAPE_ODDS
_LIKE_CURVATURE, _LIKE_NOISE = _likeness(CURVATURES, 0.4), _likeness(NOISES, 0.4)
_ACROSS_LENGTHS = _likeness(CURVATURES, 0.8)
_SHIFTS = np.linspace(-12, 12, 97)
# These priors are mixtures for `_bell`, in octaves.
_FROM_START = (0.8, 0, 2.0), (0.2, 0, 6.0)
_FROM_NEIGHBOUR = (0.8, 0, 0.7), (0.2, 0, 2.0)
_APART_AT_START = (0.8, 0, 1.3), (0.2, 0, 4.0)
# In pretraining the best learning rate does not move with length. With overfitting it falls by up to four octaves.
_FROM_SHORT = (0.6, 0, 0.25), (0.4, -1.2, 1.6)
_APART_FROM_SHORT = (0.97, 0, 0.33), (0.03, 0, 1.3)


def _spread(table: np.ndarray, is_downward: bool) -> np.ndarray:
    """Carry odds from the shared shape, curvature and noise to one optimizer's own, or back."""
    first, second, third = (m.T if is_downward else m for m in (_LIKE_SHAPE, _LIKE_CURVATURE, _LIKE_NOISE))
    return np.tensordot(first, second @ table @ third.T, 1)


def _leaving_each_out(prior: np.ndarray, messages: list[np.ndarray]) -> list[np.ndarray]:
    """Return for each curve what the prior and all the other curves say about the values that they share."""
    logs = [np.log(message + 1e-300) for message in messages]
    total = np.log(prior) + sum(logs)
    return [np.exp(rest - rest.max()) for rest in (total - own for own in logs)]


def fit_curves(
    short: dict[str, Points],
    whole: dict[str, Points],
    seed_noise: tuple[float, int] | None,
    resolution: float,
    is_warm: bool,
) -> tuple[dict[str, RateCurve], dict[str, RateCurve]]:
    """Fit all the optimizers' short and whole curves together. Every curve needs one sound run in its group 0.

    `seed_noise` is the standard deviation between seeds and its degrees of freedom, once replicates have shown it.
    """
    unit = typical_height([*short.values(), *whole.values()], resolution)
    luck = math.inf if seed_noise is None else seed_noise[0] * (1 + 2 / seed_noise[1])
    fits = {(True, name): fit_curve(points, unit, resolution, math.inf) for name, points in short.items()}
    fits |= {
        (False, name): fit_curve(points, unit, resolution, luck if len(points.alike) > 1 else math.inf)
        for name, points in whole.items()
    }
    shared = SHAPE_ODDS[:, None, None] * _bell(np.log(CURVATURES[:, None] / NOISES), (1, 1.3, 1.4))
    if seed_noise is not None and seed_noise[0] > 0:
        width = math.sqrt(0.2 + 1 / seed_noise[1])
        shared = shared * _bell(np.log(NOISES * unit / seed_noise[0]), (0.9, 0, width), (0.1, -1, 3 * width))
    priors: dict[tuple[bool, str], np.ndarray] = {}
    for is_short in True, False:
        evidence = {key: _spread(fit.likelihood.sum(axis=3), False) for key, fit in fits.items() if key[0] == is_short}
        rests = _leaving_each_out(shared, list(evidence.values()))
        priors |= {key: _spread(rest, True) for key, rest in zip(evidence, rests, strict=True)}
        if is_short and evidence:  # Whole runs have about the same noise, but may have another shape and curvature.
            found = (rests[0] * next(iter(evidence.values()))).sum(axis=0)
            shared = SHAPE_ODDS[:, None, None] * (_ACROSS_LENGTHS.T @ found @ _LIKE_NOISE / found.max() + 1e-9)
    priors = {key: (prior / prior.max() + 1e-12).astype(np.float32) for key, prior in priors.items()}
    by_peak = {key: np.tensordot(priors[key], fit.likelihood, 3).astype(float) + 1e-300 for key, fit in fits.items()}

    peak_priors: dict[tuple[bool, str], np.ndarray] = {}

    def share_a_shift(given: dict[tuple[bool, str], np.ndarray], prior: Sequence[tuple[float, float, float]]) -> None:
        """`given` has the prior of each curve's peak for each shift that they all share."""
        messages = [table @ by_peak[key] for key, table in given.items()]
        for key, rest in zip(given, _leaving_each_out(_bell(_SHIFTS, *prior), messages), strict=True):
            peak_priors[key] = rest @ given[key]

    first = [key for key in fits if key[0] or key[1] not in short]
    apart = _APART_FROM_SHORT if is_warm else _APART_AT_START
    share_a_shift(
        {key: _bell(fits[key].peaks - _SHIFTS[:, None], *apart) for key in first},
        _FROM_NEIGHBOUR if is_warm else _FROM_START,
    )
    after_short = {}
    for name in (name for name in whole if name in short):
        weights = peak_priors[True, name] * by_peak[True, name]
        density = weights / weights.sum() @ _bell(_SHIFTS * 1.5 - OFFSETS[:, None], *_APART_FROM_SHORT)
        moved = fits[False, name].peaks - _SHIFTS[:, None] - fits[True, name].peaks[len(OFFSETS) // 2]
        after_short[False, name] = np.interp(moved, _SHIFTS * 1.5, density)
    share_a_shift(after_short, _FROM_SHORT)

    curves = {}
    for position, (key, fit) in enumerate(sorted(fits.items())):
        points = (short if key[0] else whole)[key[1]]
        assert points.best is not None
        weights = fit.likelihood * priors[key][..., None] * (peak_priors[key] / peak_priors[key].max())
        curves[key] = draw_curves(fit, weights, unit, points.best[1], position)
    return {name: curves[True, name] for name in short}, {name: curves[False, name] for name in whole}
