"""How the loss depends on the learning rate, as a posterior over smooth curves with one bottom.

    loss = level + curvature · shape(octave − best octave) + noise

Each group of runs that share a seed and all other settings has its own level. The optimizers have about the same
curvature, shape and noise, and their best rates lie about equally far from where their searches begin.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from scipy import special


def P(name: str, value: float) -> float:
    return value


DRAWS = 512
_OFFSETS = np.sinh(np.linspace(-3.1, 3.1, 49)) * 0.55  # Octaves from the best run to the best rate.
_CURVATURES = 1.6 ** np.arange(-10, 7)  # The loss of being one octave too low, in units of `typical_height`.
_NOISES = 2.0 ** np.arange(-8, 4)
# Each shape is |octaves|^power, times exp(wall · octaves) above the best rate.
_POWERS = np.array([2.0, 2.0, 2.0, P("PW", 1.4)])
_WALLS = np.array([0.0, P("W1", 0.4), P("W2", 1.0), P("W3", 0.5)])
_SHAPE_ODDS = np.array([P("O0", 0.2), 0.3, P("O2", 0.2), P("O3", 0.3)])
_MISFIT_BELOW, _MISFIT_ABOVE = (
    P("MB", 0.2),
    P("MA", 0.3),
)  # How far a real curve strays from the shape, as a share of its height.
_SHUFFLES = np.random.default_rng(0).permuted(np.tile(np.arange(DRAWS), (64, 1)), axis=1)


@dataclass(frozen=True)
class Points:
    """One optimizer's runs of one length. A run with no score has an infinite loss."""

    octaves: tuple[float, ...]
    losses: tuple[float, ...]
    groups: tuple[int, ...]  # Group 0 has the first seed and the best other settings.

    @cached_property
    def main(self) -> list[tuple[float, float]]:
        """The octaves and losses of group 0, from the lowest rate up."""
        return sorted((x, y) for x, y, group in zip(self.octaves, self.losses, self.groups, strict=True) if group == 0)

    @cached_property
    def best(self) -> tuple[float, float] | None:
        """The octave and loss of group 0's best run, which is the middle one of several that tie."""
        least = min((y for _, y in self.main), default=math.inf)
        tied = [point for point in self.main if point[1] == least < math.inf]
        return tied[(len(tied) - 1) // 2] if tied else None

    @cached_property
    def bracket(self) -> tuple[float | None, float | None]:
        """The nearest octaves below and above the best runs at which the loss was higher."""
        if self.best is None:
            return None, None
        worse = [x for x, y in self.main if y > self.best[1]]
        below, above = [x for x in worse if x < self.best[0]], [x for x in worse if x > self.best[0]]
        return max(below, default=None), min(above, default=None)

    @cached_property
    def cliff(self) -> float:
        """The lowest octave at which a run on any seed diverged, with a sound run below it."""
        pairs = list(zip(self.octaves, self.losses, strict=True))
        sound = min((x for x, y in pairs if y < math.inf), default=math.inf)
        return min((x for x, y in pairs if y == math.inf and x > sound), default=math.inf)


def shape(past: np.ndarray, index: np.ndarray) -> np.ndarray:
    """The height of a curve `past` octaves above its best rate, where its curvature is 1."""
    return np.abs(past) ** _POWERS[index] * np.exp(_WALLS[index] * np.clip(past, 0, 2))


def typical_height(curves: Sequence[Points], resolution: float) -> float:
    """The scale of the grids: about what one octave costs, as a power of two so that fits can be reused."""
    heights = [
        (y - best[1]) / abs(x - best[0]) ** 1.5
        for points in curves
        if (best := points.best)
        for x, y in points.main
        if best[1] < y < math.inf and x != best[0]
    ]
    losses = [abs(points.best[1]) for points in curves if points.best]
    height = sorted(heights)[len(heights) // 3] if heights else resolution or max(losses, default=0) / 100 or 1.0
    return 2.0 ** round(math.log2(height))


@dataclass(frozen=True)
class _Fit:
    peaks: np.ndarray
    likelihood: np.ndarray  # By shape, curvature, noise and peak.
    groups: list[int]
    levels: np.ndarray  # By noise and group, for a curvature of 0.
    slopes: np.ndarray  # What each unit of curvature takes off a level, by noise, group, shape and peak.


@lru_cache(maxsize=256)
def _fit(points: Points, unit: float, resolution: float) -> _Fit:
    """Generalised least squares for the levels, on a grid of everything else."""
    assert points.best is not None
    best_octave, best_loss = points.best
    is_sound = np.isfinite(points.losses)
    x, y = np.array(points.octaves)[is_sound], (np.array(points.losses)[is_sound] - best_loss) / unit
    groups, group = np.unique(np.array(points.groups)[is_sound], return_inverse=True)
    member = group[:, None] == np.arange(len(groups))
    heights = np.minimum(y - np.where(member, y[:, None], np.inf).min(axis=0)[group], 1e12)
    y = heights + np.clip(y - heights, -1e12, 1e12)
    away = x - best_octave
    misfit = heights * np.where(away > 0, _MISFIT_ABOVE, _MISFIT_BELOW) * (1 + (away / P("FAR", 2.5)) ** 2)
    # Runs on one seed share part of their noise, the more the closer their rates are.
    alike = (group[:, None] == group) * np.exp(-((x[:, None] - x) ** 2) / P("LS", 1.0))
    kernel = P("NUG", 0.5) * np.eye(len(x)) + (1 - P("NUG", 0.5)) * alike
    covariance = _NOISES[:, None, None] ** 2 * kernel + np.diag(misfit**2 + (resolution / unit) ** 2 / 4)
    precision = np.linalg.inv(covariance)
    weighted = member.T @ precision
    totals = np.einsum("sgn,ng->sg", weighted, member)
    averages = weighted / totals[..., None]
    residual = precision - weighted.transpose(0, 2, 1) @ averages

    peaks = best_octave + _OFFSETS
    basis = shape(x - peaks[:, None], np.arange(len(_POWERS))[:, None, None]).reshape(-1, len(x))
    projected = basis @ residual
    square, cross = (projected * basis).sum(axis=2), projected @ heights
    constant = heights @ residual @ heights + np.linalg.slogdet(covariance)[1] + np.log(totals).sum(axis=1)
    c = _CURVATURES[:, None, None]
    cost = (constant[:, None] + c * (c * square - 2 * cross)).reshape(len(c), len(_NOISES), len(_POWERS), -1)
    likelihood = np.exp(np.maximum((cost.min() - cost) / 2, -60).astype(np.float32)).transpose(2, 0, 1, 3)

    # A curve has one bottom, which therefore does not lie beyond a run that is clearly worse than the best.
    possible = np.tile(np.gradient(_OFFSETS), (len(_NOISES), 1))
    for octave, loss in points.main:
        if octave != best_octave:
            is_beyond = (peaks - octave) * (octave - best_octave) > 0
            chance = 2 * special.ndtr((best_loss - loss) / unit / _NOISES / 2) + 1e-4
            possible = possible * np.where(is_beyond, chance[:, None], 1)
    possible = possible * (special.expit((points.cliff - peaks - 1) / 0.3) + 1e-6)
    slopes = (averages @ basis.T).reshape(len(_NOISES), len(groups), len(_POWERS), -1)
    return _Fit(peaks, likelihood * possible.astype(np.float32), groups.tolist(), averages @ y, slopes)


@dataclass(frozen=True)
class Curve:
    """Draws from the posterior of one optimizer's curve at one length. Each array has an entry for each draw."""

    peaks: np.ndarray
    shapes: np.ndarray
    curvatures: np.ndarray
    noises: np.ndarray
    levels: dict[int, np.ndarray]  # The loss at the bottom, by group.

    def heights(self, octaves: np.ndarray | float) -> np.ndarray:
        """The loss above the bottom, by octave and draw."""
        return self.curvatures * shape(np.asarray(octaves)[..., None] - self.peaks, self.shapes)

    def lowest(self, octaves: np.ndarray) -> np.ndarray:
        """The loss above the bottom, with each draw at an octave of its own."""
        return self.curvatures * shape(octaves - self.peaks, self.shapes)

    def most_telling(self, octaves: np.ndarray, group: int) -> tuple[float, float]:
        """Where one more run of a group would say most about the best rate, and the share of the doubt it removes."""
        shares = self._share_told(octaves, self.levels[group] - self.levels[group].mean(), 1.5)
        return float(octaves[shares.argmax()]), float(shares.max())

    def told_by_pair(self, low: float, high: float) -> float:
        """The share of the doubt about the best rate that two runs on a new seed remove."""
        return float(self._share_told(np.array([high]), -self.heights(low), 2.0)[0])

    def _share_told(self, octaves: np.ndarray, level: np.ndarray, noises: float) -> np.ndarray:
        """The squared correlation between the best rate and what a run at each octave would show."""
        scale = self.curvatures.mean()
        heights = self.heights(octaves) / scale
        seen = heights + level / scale
        misfit = np.where(octaves[:, None] > self.peaks, _MISFIT_ABOVE, _MISFIT_BELOW) * heights
        noise = (noises * (self.noises / scale) ** 2 + misfit**2).mean(axis=1)
        centred = self.peaks - self.peaks.mean()
        return (seen @ centred / DRAWS) ** 2 / (seen.var(axis=1) + noise) / (centred.var() + 1e-12)


def _bell(apart: np.ndarray, *parts: tuple[float, float, float]) -> np.ndarray:
    """A mixture of normal densities, each given by its weight, mean and standard deviation."""
    return sum(weight / sd * np.exp(-(((apart - mean) / sd) ** 2) / 2) for weight, mean, sd in parts) + np.float64(1e-9)


def _likeness(grid: np.ndarray, sd: float) -> np.ndarray:
    matrix = _bell(np.log(grid[:, None] / grid), (0.9, 0, sd), (0.1, 0, 3 * sd))
    return matrix / matrix.sum(axis=1, keepdims=True)


_LIKE_SHAPE = P("SS", 0.5) * np.eye(len(_POWERS)) + (1 - P("SS", 0.5)) * _SHAPE_ODDS / _SHAPE_ODDS.sum()
_LIKE_CURVATURE, _LIKE_NOISE = _likeness(_CURVATURES, P("LC", 0.5)), _likeness(_NOISES, 0.4)
_SHIFTS = np.linspace(-12, 12, 97)
_FROM_START = (0.8, 0, 2.0), (0.2, 0, 6.0)
_FROM_NEIGHBOUR = (0.8, 0, 0.7), (0.2, 0, 2.0)
_APART_AT_START = (0.8, 0, 1.3), (0.2, 0, 4.0)
# In pretraining the best rate does not move with length. Where a model overfits, it falls by up to four octaves.
_FROM_SHORT = (0.6, 0, 0.35), (0.4, -1.2, 1.6)
_APART_FROM_SHORT = (0.95, 0, P("AS", 0.55)), (0.05, 0, 1.3)


def _spread(table: np.ndarray, is_downward: bool) -> np.ndarray:
    """From the shared shape, curvature and noise to one optimizer's own, or back."""
    first, second, third = (m.T if is_downward else m for m in (_LIKE_SHAPE, _LIKE_CURVATURE, _LIKE_NOISE))
    return np.tensordot(first, second @ table @ third.T, 1)


def _leaving_each_out(prior: np.ndarray, messages: list[np.ndarray]) -> list[np.ndarray]:
    logs = [np.log(message + 1e-300) for message in messages]
    total = np.log(prior) + sum(logs)
    return [np.exp(rest - rest.max()) for rest in (total - own for own in logs)]


def fit_curves(
    short: dict[str, Points],
    whole: dict[str, Points],
    seed_noise: tuple[float, int] | None,
    resolution: float,
    is_warm: bool,
) -> tuple[dict[str, Curve], dict[str, Curve]]:
    """Fit all the optimizers' short and whole curves together. Every curve needs one sound run in its group 0.

    `seed_noise` is the standard deviation between seeds and its degrees of freedom, once replicates have shown it.
    """
    unit = typical_height([*short.values(), *whole.values()], resolution)
    fits = {(True, name): _fit(points, unit, resolution) for name, points in short.items()}
    fits |= {(False, name): _fit(points, unit, resolution) for name, points in whole.items()}
    shared = _SHAPE_ODDS[:, None, None] * _bell(np.log(_CURVATURES[:, None] / _NOISES), (1, P("CN", 0.9), P("CW", 1.4)))
    if seed_noise is not None and seed_noise[0] > 0:
        width = math.sqrt(0.2 + 1 / seed_noise[1])
        shared = shared * _bell(np.log(_NOISES * unit / seed_noise[0]), (0.9, P("NS", 0), width), (0.1, -1, 3 * width))
    evidence = [_spread(fit.likelihood.sum(axis=3).astype(float), False) for fit in fits.values()]
    priors = {key: _spread(rest, True) for key, rest in zip(fits, _leaving_each_out(shared, evidence), strict=True)}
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
        density = weights / weights.sum() @ _bell(_SHIFTS * 1.5 - _OFFSETS[:, None], *_APART_FROM_SHORT)
        moved = fits[False, name].peaks - _SHIFTS[:, None] - fits[True, name].peaks[len(_OFFSETS) // 2]
        after_short[False, name] = np.interp(moved, _SHIFTS * 1.5, density)
    share_a_shift(after_short, _FROM_SHORT)

    curves = {}
    for position, (key, fit) in enumerate(sorted(fits.items())):
        points = (short if key[0] else whole)[key[1]]
        assert points.best is not None
        weights = fit.likelihood * priors[key][..., None] * (peak_priors[key] / peak_priors[key].max())
        curves[key] = _draw(fit, weights, unit, points.best[1], position)
    return {name: curves[True, name] for name in short}, {name: curves[False, name] for name in whole}


def _draw(fit: _Fit, weights: np.ndarray, unit: float, best_loss: float, position: int) -> Curve:
    """Systematic sampling, shuffled so that the draws of two curves are independent."""
    by_peak = weights.transpose(3, 0, 1, 2)
    running = np.cumsum(by_peak)
    cells = running.searchsorted((_SHUFFLES[position % len(_SHUFFLES)] + 0.5) / DRAWS * running[-1])
    peak, shapes, curvature, noise = np.unravel_index(np.minimum(cells, len(running) - 1), by_peak.shape)
    curvatures = _CURVATURES[curvature]
    levels = {
        group: best_loss + unit * (fit.levels[noise, index] - curvatures * fit.slopes[noise, index, shapes, peak])
        for index, group in enumerate(fit.groups)
    }
    return Curve(fit.peaks[peak], shapes, unit * curvatures, unit * _NOISES[noise], levels)
