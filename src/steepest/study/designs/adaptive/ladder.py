"""One optimizer's runs along the learning rate: what they have bracketed, and which rate to try next."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from steepest.records import Planned, Stage
from steepest.study.designs.adaptive.curves import DRAWS, RateCurve
from steepest.study.designs.adaptive.points import Points
from steepest.study.designs.adaptive.space import Others, SearchSpace

# These distances are in octaves.
_SHORTEST_STEP, _LONGEST_STEP = 0.6, 4.0
_CLOSEST = 0.25  # A learning rate that is nearer than this to a tried one tells little more.
_NARROW = 0.6  # One side of a bracket is narrow enough at this width.
_WIDE = 2.5  # One that is wider than this must narrow, however large the noise seems.
_PLATEAU = 7.0  # A search ends on a side where the loss stays flat for this long.
_RUNS_ON_A_SEED = 4  # Once a seed has so many runs near the best learning rate, another seed tells more.

Seed = tuple[Stage, int]  # A stage and a repeat.


@dataclass(frozen=True)
class Trial:
    """A run that has ended. Lower losses are better, and a run with no score has infinite ones."""

    run: Planned
    octave: float
    others: Others
    loss: float  # On the validation data.
    test_loss: float | None  # Only a confirming run has one.
    has_failed: bool

    @property
    def seed(self) -> Seed:
        """The run's stage and repeat. Runs that share them are paired."""
        return self.run.stage, self.run.repeat


@dataclass(frozen=True)
class Proposal:
    """Tuning runs to make on one seed, and how much of the loss they are expected to take off for each run."""

    settings: list[tuple[float, Others]]
    repeat: int
    gain: float


class Ladder:
    """One optimizer's runs of one length, seen along the learning rate at its best other settings."""

    curve: RateCurve | None = None  # It is set once the curves of all the optimizers have been fitted together.
    flat = 0.0  # So is this: the largest difference in loss that says nothing about the learning rate.

    def __init__(self, space: SearchSpace, trials: Sequence[Trial], others: Others, first_seed: Seed) -> None:
        self.space, self.trials, self.others, self.first_seed = space, trials, others, first_seed
        keys = dict.fromkeys([(first_seed, others), *((trial.seed, trial.others) for trial in trials)])
        self.groups = {key: group for group, key in enumerate(keys)}
        # Other settings that diverge say nothing about the learning rate.
        kept = [trial for trial in trials if trial.loss < math.inf or trial.others == others]
        self.points = Points(
            tuple(trial.octave for trial in kept),
            tuple(trial.loss for trial in kept),
            tuple(self.groups[trial.seed, trial.others] for trial in kept),
            tuple(group for (_, its), group in self.groups.items() if its == others),
        )

    @cached_property
    def open_sides(self) -> list[int]:
        """The directions, -1 and 1, in which no worse run and no limit lies beyond the best runs."""
        if not self.space.tunes_rate or not self.points.main:
            return [-1, 1] if self.space.tunes_rate else []
        if self.points.best is None:
            return [-1] if self.points.main[0][0] - self.space.limits[0] > 0.01 else []
        best, least = self.points.best
        clearly_worse = [octave for octave, loss in self.points.main if loss - least > self.flat]
        # A model that learns nothing has a flat curve, whose noise can look like a bracket.
        # A lower learning rate may mend it.
        is_closed = (
            any(octave < best for octave in clearly_worse),
            bool(clearly_worse) and self.points.bracket[1] is not None,
        )
        lowest, highest = self.points.main[0][0], self.points.main[-1][0]
        has_room = lowest - self.space.limits[0] > 0.01, self.space.limits[1] - highest > 0.01
        flat_for = min(best, 0) - lowest, highest - best
        sides = zip((-1, 1), is_closed, has_room, flat_for, strict=True)
        return [side for side, closed, room, width in sides if room and not closed and width < _PLATEAU]

    @property
    def is_bracketed(self) -> bool:
        """Whether the search for the best learning rate is closed on both sides."""
        return self.points.best is not None and not self.open_sides

    @property
    def coarseness(self) -> float:
        """How much of a curve's roughness can hide inside the bracket: all of it until that is narrow."""
        below, above = self.points.bracket
        return 1.0 if below is None or above is None else min((above - below) / _NARROW / 2, 1.0) ** 2

    @cached_property
    def hidden_depths(self) -> dict[float, float]:
        """How far the loss may dip on each side of the bracket that is too long to trust the curve, by its end."""
        depths, (best, _) = {}, self.points.best or (0.0, 0.0)
        for end in self.points.bracket:
            if (
                end is not None
                and abs(end - best) > 2 * _NARROW
                and self._untried(np.array([(end + best) / 2]), [end, best], 0.01)
            ):
                depths[end] = self.points.hidden_depth(end)
        return depths

    def headroom(self, octave: float) -> np.ndarray:
        """Return draws of what the best allowed learning rate would gain over this one."""
        if self.curve is None:
            return np.zeros(DRAWS)
        return np.maximum(self.curve.heights(octave) - self.curve.lowest(self.space.allowed(self.curve.peaks)), 0)

    @cached_property
    def best_octave(self) -> float:
        """Where the expected loss is least, between the tried learning rates on either side of the best runs."""
        if self.points.best is None or self.curve is None:
            return self.points.best[0] if self.points.best else 0.0
        (best, _), (below, above) = self.points.best, self.points.bracket
        low = self.points.main[0][0] if below is None else (below + best) / 2
        high = self.points.main[-1][0] if above is None else (above + best) / 2
        high = min(high, self.points.cliff - 0.5)
        octaves = self.space.allowed(np.linspace(min(low, high), high, 25))
        octave = float(octaves[self.curve.heights(octaves).mean(axis=1).argmin()])
        return self.space.octave({"lr": self.space.rate(octave)})

    def step_outward(self, shortest: float = _SHORTEST_STEP) -> float | None:
        """Return an untried octave on an open side. Steps grow, and follow where the other optimizers' curves point."""
        tried = [octave for octave, _ in self.points.main]
        if self.points.best is None or self.curve is None:
            # Every run diverged, which a lower learning rate usually mends.
            octaves = [tried[0] - 0.8 * _LONGEST_STEP] if tried else []
            return next(iter(self._untried(np.array(octaves), tried, 0.01)), None)
        octaves, likely_side = [], np.sign(self.curve.peaks.mean() - (tried[0] + tried[-1]) / 2)
        if len(tried) > 2 and all(loss - self.points.best[1] <= self.flat for _, loss in self.points.main):
            likely_side = -1
        for side in sorted(self.open_sides, key=lambda side: side != likely_side):
            end = tried[0] if side < 0 else tried[-1]
            past_likely = float(np.quantile(side * self.curve.peaks, 0.6)) - side * end + 0.5
            flat_for = side * (end - self.points.best[0])
            step = max(past_likely, 0.4 * (tried[-1] - tried[0]), 1.5 * flat_for, shortest)
            octaves.append(end + side * min(step, _LONGEST_STEP))
        return next(iter(self._untried(np.array(octaves), tried, 0.01)), None)

    def next_runs(self) -> Proposal | None:
        """Propose the tuning runs that would tell most about the best learning rate."""
        if not self.is_bracketed and (octave := self.step_outward()) is not None:
            gain = float(self.headroom(self.best_octave).mean()) / 2
            return Proposal([(octave, self.others)], self.first_seed[1], gain)
        return None if self.curve is None else self._narrowing(self.curve) or self._most_telling(self.curve)

    def _narrowing(self, curve: RateCurve) -> Proposal | None:
        """Where the learning rate matters far more than noise, the shape is only a guide, so narrow the bracket."""
        below, above = self.points.bracket
        if below is None or above is None or self.points.best is None:
            return None
        best = self.points.best[0]
        gap = max(below - best, above - best, key=lambda gap: abs(gap) + (self.best_octave - best) * np.sign(gap))
        hidden = max(self.hidden_depths.values(), default=0.0)
        if hidden > np.median(curve.noises):
            middle = (best + max(self.hidden_depths, key=self.hidden_depths.__getitem__)) / 2
            return Proposal(
                [(float(self.space.allowed(np.array(middle))), self.others)], self.first_seed[1], hidden / 2
            )
        steepness = float(np.median(curve.curvatures - (0 if abs(gap) > _WIDE else 1.5 * curve.noises)))
        inner = self._untried(np.array([best + 0.45 * gap]), [octave for octave, _ in self.points.main], _CLOSEST / 2)
        gain = 0.15 * steepness * gap**2
        if steepness <= 0 or not inner or (abs(gap) <= _NARROW and gain < np.median(curve.noises) / 3):
            return None
        return Proposal([(inner[0], self.others)], self.first_seed[1], gain)

    def _most_telling(self, curve: RateCurve) -> Proposal | None:
        """Propose one more run on a seed that has few, or else two on a new seed."""
        centre = self.best_octave
        last = max(trial.run.repeat for trial in self.trials if trial.run.stage == "tune")
        headroom, width = float(self.headroom(centre).mean()), max(3 * float(curve.peaks.std()), 1.0)
        near = centre + width * np.linspace(-1, 1, 25)
        near = near[near < self.points.cliff - _CLOSEST]
        for repeat in range(self.first_seed[1], last + 1):
            group = self.groups.get((("tune", repeat), self.others), -1)
            tried = [x for x, its in zip(self.points.octaves, self.points.groups, strict=True) if its == group]
            is_used_up = sum(abs(octave - centre) < width for octave in tried) >= _RUNS_ON_A_SEED
            if group in curve.levels and not is_used_up and (octaves := self._untried(near, tried, _CLOSEST)):
                octave, share = curve.most_telling(np.array(octaves), group)
                return Proposal([(octave, self.others)], repeat, headroom * share)
        ends = [centre - 0.7 * width, min(centre + 0.6 * width, near.max(initial=centre))]
        if len(pair := self._untried(np.array(ends), [], 0.01)) < 2:
            return None
        return Proposal([(octave, self.others) for octave in pair], last + 1, headroom * curve.told_by_pair(*pair) / 2)

    def _untried(self, octaves: np.ndarray, tried: Sequence[float], closest: float) -> list[float]:
        allowed = dict.fromkeys(self.space.allowed(octaves).tolist())
        return [octave for octave in allowed if all(abs(octave - other) >= closest for other in tried)]


def ladders(space: SearchSpace, trials: Sequence[Trial], others: Others, first_seed: Seed) -> list[Ladder]:
    """Return an optimizer's ladder of short runs and its ladder of whole runs, at these other settings."""
    by_length = ([trial for trial in trials if (trial.run.length < 1) == is_short] for is_short in (True, False))
    return [Ladder(space, alike, others, first_seed) for alike in by_length]
