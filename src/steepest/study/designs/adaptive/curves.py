"""How the loss depends on the learning rate, as a posterior over smooth curves with one bottom.

    loss = level + curvature · shape(octave − best octave) + noise

Each group of runs that share a seed and all other settings has its own level. A curve's peak is its
best learning rate, in octaves.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from scipy import special

from steepest.study.designs.adaptive.points import Points

DRAWS = 512
OFFSETS = np.sinh(np.linspace(-3.1, 3.1, 49)) * 0.55  # Octaves from the best run to the best learning rate.
CURVATURES = 1.6 ** np.arange(-10, 7)  # The loss of being one octave too low, in units of `typical_height`.
NOISES = 2.0 ** np.arange(-8, 4)
# Each shape is |octaves|^power, times exp(wall · octaves) above the best learning rate, or below if wall < 0.
_POWERS = np.array([2.0, 2.0, 2.0, 1.4, 2.0], np.float32)
_WALLS = np.array([0.0, 0.4, 1.0, 0.5, -1.0], np.float32)
SHAPE_ODDS = np.array([0.18, 0.28, 0.19, 0.29, 0.06])
# How far a real curve strays from the shape, as a share of its height. That doubles `_NEAR` octaves from the best run.
_MISFIT_BELOW, _MISFIT_ABOVE, _NEAR = 0.2, 0.3, 2.5
_CLIFF = 15  # A run this many typical heights above the best one counts as being on a cliff.
_OWN_NOISE = 0.6  # The share of a run's variance that its neighbours on the same seed do not have.
_SHUFFLES = np.random.default_rng(0).permuted(np.tile(np.arange(DRAWS), (64, 1)), axis=1)


def shape(past: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Return the height of a curve `past` octaves above its best learning rate, where its curvature is 1."""
    past = past.astype(np.float32)
    wall = np.minimum(np.maximum(_WALLS[index] * past, 0), 2 * np.abs(_WALLS[index]))
    return np.exp(_POWERS[index] * np.log(np.abs(past) + 1e-9) + wall)


@dataclass(frozen=True)
class CurveFit:
    """The likelihood of one curve's runs, with losses in units of the typical height above the best run."""

    peaks: np.ndarray
    likelihood: np.ndarray  # By shape, curvature, noise and peak.
    groups: list[int]
    levels: np.ndarray  # By noise and group, for a curvature of 0.
    slopes: np.ndarray  # What each unit of curvature takes off a level, by noise, group, shape and peak.


@lru_cache(maxsize=256)
def fit_curve(points: Points, unit: float, resolution: float, seed_noise: float) -> CurveFit:
    """Fit a curve's levels by generalised least squares, on a grid of its shape, curvature, noise and peak."""
    assert points.best is not None
    best_octave, best_loss = points.best
    is_sound = np.isfinite(points.losses)
    x, y = np.array(points.octaves)[is_sound], (np.array(points.losses)[is_sound] - best_loss) / unit
    groups, group = np.unique(np.array(points.groups)[is_sound], return_inverse=True)
    member = group[:, None] == np.arange(len(groups))
    heights = np.minimum(y - np.where(member, y[:, None], np.inf).min(axis=0)[group], 1e12)
    y = heights + np.clip(y - heights, -1e12, 1e12)
    away = x - best_octave
    misfit = heights * np.where(away > 0, _MISFIT_ABOVE, _MISFIT_BELOW) * (1 + (away / _NEAR) ** 2)
    # A run far up a cliff says that the best learning rate lies below it, and nothing about the curvature.
    misfit = misfit * (1 + (away > 0) * heights / _CLIFF / np.maximum(away**2, 1))
    # Runs on one seed share part of their noise, the more the closer their learning rates are.
    alike = (group[:, None] == group) * np.exp(-((x[:, None] - x) ** 2))
    kernel = _OWN_NOISE * np.eye(len(x)) + (1 - _OWN_NOISE) * alike
    covariance = NOISES[:, None, None] ** 2 * kernel + np.diag(misfit**2 + (resolution / unit) ** 2 / 4)
    precision = np.linalg.inv(covariance)
    weighted = member.T @ precision
    totals = np.einsum("sgn,ng->sg", weighted, member)
    averages = weighted / totals[..., None]
    residual = precision - weighted.transpose(0, 2, 1) @ averages

    peaks = best_octave + OFFSETS
    basis = shape(x - peaks[:, None], np.arange(len(_POWERS))[:, None, None]).reshape(-1, len(x)).astype(float)
    projected = basis @ residual
    square, cross = (projected * basis).sum(axis=2), projected @ heights
    constant = heights @ residual @ heights + np.linalg.slogdet(covariance)[1] + np.log(totals).sum(axis=1)
    levels, slopes = averages @ y, averages @ basis.T
    if seed_noise < math.inf:  # Then the levels of the seeds are known to lie close together.
        lowest = np.where(member, y[:, None], np.inf).min(axis=0)
        weights = np.isin(groups, points.alike) / (
            (seed_noise / unit) ** 2 + 1 / totals + (_MISFIT_BELOW * lowest) ** 2
        )
        shares = weights / weights.sum(axis=1, keepdims=True)
        apart, tilt = levels - (shares * levels).sum(axis=1, keepdims=True), slopes - shares[:, None] @ slopes
        square = square + (weights[..., None] * tilt**2).sum(axis=1)
        cross = cross + ((weights * apart)[..., None] * tilt).sum(axis=1)
        constant = (
            constant + (weights * apart**2 - np.log(weights + (weights == 0))).sum(axis=1) + np.log(weights.sum(axis=1))
        )
    c = CURVATURES[:, None, None]
    cost = (constant[:, None] + c * (c * square - 2 * cross)).reshape(len(c), len(NOISES), len(_POWERS), -1)
    likelihood = np.exp(np.maximum((cost.min() - cost) / 2, -60).astype(np.float32)).transpose(2, 0, 1, 3)

    # A curve has one bottom, which therefore does not lie beyond a run that is clearly worse than the best.
    possible = np.tile(np.gradient(OFFSETS), (len(NOISES), 1))
    for octave, loss in points.main:
        if octave != best_octave:
            is_beyond = (peaks - octave) * (octave - best_octave) > 0
            chance = 2 * special.ndtr((best_loss - loss) / unit / NOISES / 2) + 1e-4
            possible = possible * np.where(is_beyond, chance[:, None], 1)
    possible = possible * (special.expit((points.cliff - peaks - 1) / 0.3) + 1e-6)
    slopes = slopes.reshape(len(NOISES), len(groups), len(_POWERS), -1)
    return CurveFit(peaks, likelihood * possible.astype(np.float32), groups.tolist(), levels, slopes)


@dataclass(frozen=True)
class RateCurve:
    """Draws from the posterior of one optimizer's curve at one length. Each array has an entry for each draw."""

    peaks: np.ndarray
    shapes: np.ndarray
    curvatures: np.ndarray
    noises: np.ndarray
    levels: dict[int, np.ndarray]  # The loss at the bottom, by group.

    def heights(self, octaves: np.ndarray | float) -> np.ndarray:
        """Return the loss above the bottom, by octave and draw."""
        return self.curvatures * shape(np.asarray(octaves)[..., None] - self.peaks, self.shapes)

    def lowest(self, octaves: np.ndarray) -> np.ndarray:
        """Return the loss above the bottom, with each draw at an octave of its own."""
        return self.curvatures * shape(octaves - self.peaks, self.shapes)

    def most_telling(self, octaves: np.ndarray, group: int) -> tuple[float, float]:
        """Return where one more run of a group would say most about the peak, and the share of doubt it removes."""
        shares = self._share_told(octaves, self.levels[group] - self.levels[group].mean(), 1.5)
        return float(octaves[shares.argmax()]), float(shares.max())

    def told_by_pair(self, low: float, high: float) -> float:
        """Return the share of the doubt about the peak that two runs on a new seed remove."""
        return float(self._share_told(np.array([high]), -self.heights(low), 2.0)[0])

    def _share_told(self, octaves: np.ndarray, level: np.ndarray, noises: float) -> np.ndarray:
        """Return the squared correlation between the peak and what a run at each octave would show."""
        scale = self.curvatures.mean()
        heights = self.heights(octaves) / scale
        seen = heights + level / scale
        misfit = np.where(octaves[:, None] > self.peaks, _MISFIT_ABOVE, _MISFIT_BELOW) * heights
        noise = (noises * (self.noises / scale) ** 2 + misfit**2).mean(axis=1)
        centred = self.peaks - self.peaks.mean()
        return (seen @ centred / DRAWS) ** 2 / (seen.var(axis=1) + noise) / (centred.var() + 1e-12)


def draw_curves(fit: CurveFit, weights: np.ndarray, unit: float, best_loss: float, position: int) -> RateCurve:
    """Draw from a fit by systematic sampling, shuffled by `position` so that two curves' draws are independent."""
    by_peak = weights.transpose(3, 0, 1, 2)
    running = np.cumsum(by_peak)
    cells = running.searchsorted((_SHUFFLES[position % len(_SHUFFLES)] + 0.5) / DRAWS * running[-1])
    peak, shapes, curvature, noise = np.unravel_index(np.minimum(cells, len(running) - 1), by_peak.shape)
    curvatures = CURVATURES[curvature]
    levels = {
        group: best_loss + unit * (fit.levels[noise, index] - curvatures * fit.slopes[noise, index, shapes, peak])
        for index, group in enumerate(fit.groups)
    }
    return RateCurve(fit.peaks[peak], shapes, unit * curvatures, unit * NOISES[noise], levels)
