"""What one optimizer's runs say about its best settings, and which run would say more."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from steepest.records import Planned
from steepest.study.designs.adaptive.curves import DRAWS, Curve, P, Points
from steepest.study.designs.adaptive.other_settings import OtherSettings, fit_other_settings
from steepest.study.designs.adaptive.space import Others, SearchSpace

FIRST_STEP = P("ST", 1.3)  # Octaves between the first learning rates.
_LONGEST_STEP = 4.0
_CLOSEST = P("CL", 0.25)  # A rate nearer than this to a tried one tells little more.
_RUNS_ON_A_SEED = P("RS", 4)  # Once a seed has so many runs near the best rate, another seed tells more.
_PLATEAU = 12.0  # Scores that tie over so many octaves do not depend on the rate.
_WORTH_A_CHANGE = 0.7  # In SDs between seeds: a smaller gain does not replace settings that were confirmed.

Seed = tuple[str, int]  # A stage and a repeat.


@dataclass(frozen=True)
class Trial:
    """A run that has ended. Lower losses are better, and a run with no score has infinite ones."""

    run: Planned
    octave: float
    others: Others
    loss: float  # On the validation data.
    test_loss: float | None

    @property
    def seed(self) -> Seed:
        return self.run.stage, self.run.repeat


@dataclass(frozen=True)
class Proposal:
    """Tuning runs to make on one seed, and how much of the loss they are expected to take off for each run."""

    settings: list[tuple[float, Others]]
    repeat: int
    gain: float


class Ladder:
    """One optimizer's runs of one length, seen along the learning rate at its best other settings."""

    curve: Curve | None = None  # It is set once the curves of all the optimizers have been fitted together.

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
        )

    @cached_property
    def open_sides(self) -> list[int]:
        """The directions, -1 and 1, in which no worse run and no limit lies beyond the best runs."""
        if not self.space.tunes_rate or not self.points.main:
            return [-1, 1] if self.space.tunes_rate else []
        ends = self.points.main[0][0], self.points.main[-1][0]
        if self.points.best and self.points.bracket == (None, None) and ends[1] - ends[0] >= _PLATEAU:
            return []
        sides = zip((-1, 1), self.points.bracket, ends, self.space.limits, strict=True)
        return [side for side, worse, end, limit in sides if worse is None and side * (limit - end) > 0.01]

    @property
    def is_bracketed(self) -> bool:
        return self.points.best is not None and not self.open_sides

    def headroom(self, octave: float) -> np.ndarray:
        """Draws of what the best allowed learning rate would gain over this one."""
        if self.curve is None:
            return np.zeros(DRAWS)
        return np.maximum(self.curve.heights(octave) - self.curve.lowest(self.space.allowed(self.curve.peaks)), 0)

    @cached_property
    def best_octave(self) -> float:
        """Where the expected loss is least, between the tried rates on either side of the best runs."""
        if self.points.best is None or self.curve is None:
            return self.points.best[0] if self.points.best else 0.0
        (best, _), (below, above) = self.points.best, self.points.bracket
        low = self.points.main[0][0] if below is None else below + (best - below) / 8
        high = self.points.main[-1][0] if above is None else above + (best - above) / 8
        high = min(high, self.points.cliff - 0.5)
        octaves = self.space.allowed(np.linspace(min(low, high), high, 25))
        octave = float(octaves[self.curve.heights(octaves).mean(axis=1).argmin()])
        return self.space.octave({"lr": self.space.rate(octave)})

    def steps_outward(self, count: int) -> list[float]:
        """Untried octaves on the open sides, in steps that grow, and that follow the other optimizers' curves."""
        tried, octaves = [octave for octave, _ in self.points.main], []
        if self.points.best is None:  # Every run diverged, which lower rates usually mend.
            octaves = [tried[0] - _LONGEST_STEP * (index + 1) * 0.8 for index in range(count)]
        sides = self.open_sides if self.points.best else []
        for index, side in enumerate((sides * count)[: count if len(tried) > 1 else 2]):
            end = tried[0] if side < 0 else tried[-1]
            assert self.curve is not None
            likely = float(np.quantile(side * self.curve.peaks, P("OQ", 0.6))) - side * end + P("OS", 0.5)
            step = min(max(likely, (tried[-1] - tried[0]) * P("OG", 0.4), P("OM", 0.6)), _LONGEST_STEP)
            octaves.append(end + side * step * (1 + index // len(sides)))
        return self._untried(np.array(octaves), tried, 0.01)

    def probe(self, outward: Proposal) -> Proposal:
        """Of the steps outward, the one on the side where the best rate more likely lies."""
        assert self.curve is not None
        likely = float(np.median(self.curve.peaks))
        nearest = min(outward.settings, key=lambda settings: abs(settings[0] - likely))
        return Proposal([nearest], outward.repeat, float(self.headroom(self.best_octave).mean()) / 2)

    def refinement(self) -> Proposal | None:
        """The run between the tried rates that would tell most, or two on a new seed once the last is used up."""
        if self.curve is None:
            return None
        centre = self.best_octave
        repeat = max(trial.run.repeat for trial in self.trials if trial.run.stage == "tune")
        headroom, width = float(self.headroom(centre).mean()), max(3 * float(self.curve.peaks.std()), P("WD", 1.0))
        near = centre + width * np.linspace(-1, 1, 25)
        near = near[near < self.points.cliff - _CLOSEST]
        for each in range(self.first_seed[1], repeat + 1):
            group = self.groups.get((("tune", each), self.others), -1)
            tried = [x for x, its in zip(self.points.octaves, self.points.groups, strict=True) if its == group]
            is_used_up = sum(abs(octave - centre) < width for octave in tried) >= _RUNS_ON_A_SEED
            if group in self.curve.levels and not is_used_up and (octaves := self._untried(near, tried, _CLOSEST)):
                octave, share = self.curve.most_telling(np.array(octaves), group)
                return Proposal([(octave, self.others)], each, headroom * share)
        pair = self._untried(
            np.array([centre - 0.7 * width, min(centre + 0.6 * width, near.max(initial=centre))]), [], 0.01
        )
        if len(pair) < 2:
            return None
        share = self.curve.told_by_pair(*pair)
        return Proposal([(octave, self.others) for octave in pair], repeat + 1, headroom * share / 2)

    def _untried(self, octaves: np.ndarray, tried: Sequence[float], closest: float) -> list[float]:
        allowed = dict.fromkeys(self.space.allowed(octaves).tolist())
        return [octave for octave in allowed if all(abs(octave - each) >= closest for each in tried)]


class Tuner:
    """All of one optimizer's runs. `noise` is the SD between seeds, or a guess at it."""

    def __init__(
        self, space: SearchSpace, trials: Sequence[Trial], first_seed: Seed, scale: float, noise: float
    ) -> None:
        self.space, self.trials, self.first_seed, self.noise = space, trials, first_seed, noise
        confirming = [trial for trial in trials if trial.run.stage == "confirm"]
        self._confirmed = confirming[-1] if confirming else None
        self.other_settings, self.others = self._choose_others(scale)
        self.short, self.whole = (
            Ladder(space, [trial for trial in trials if (trial.run.length < 1) == is_short], self.others, first_seed)
            for is_short in (True, False)
        )

    def _choose_others(self, scale: float) -> tuple[OtherSettings | None, Others]:
        losses: dict[tuple[Others, bool], float] = {}
        for trial in self.trials if self.space.others and self.space.is_tuned else ():
            if trial.seed == self.first_seed:
                key = trial.others, trial.run.length < 1
                losses[key] = min(losses.get(key, math.inf), trial.loss)
        if not (sound := [key for key, loss in losses.items() if loss < math.inf]) and not losses:
            return None, self.space.centre
        model = fit_other_settings(self.space, losses, scale, self.noise)
        candidates = [others for others, is_short in sound if not is_short] or [others for others, _ in sound]
        best = min(candidates, key=model.mean, default=self.space.centre)
        if self._confirmed and self._confirmed.others in candidates:
            gain = model.mean(self._confirmed.others) - model.mean(best)
            best = best if gain > _WORTH_A_CHANGE * self.noise else self._confirmed.others
        return model, best

    @property
    def has_score(self) -> bool:
        return any(trial.loss < math.inf for trial in self.whole.trials if trial.others == self.others)

    @cached_property
    def is_located(self) -> bool:
        """Whether any runs have bracketed its best learning rate. Until then its headroom has no bound."""
        groups = {(trial.run.length, trial.others) for trial in self.trials if trial.others != self.others}
        elsewhere = (
            Ladder(self.space, [each for each in self.trials if each.run.length == length], others, self.first_seed)
            for length, others in groups
        )
        return self.whole.is_bracketed or self.short.is_bracketed or any(each.is_bracketed for each in elsewhere)

    @cached_property
    def octave(self) -> float:
        """Of the recommended learning rate."""
        ladder, confirmed = self.whole if self.has_score else self.short, self._confirmed
        if confirmed is None or confirmed.others != self.others or confirmed.octave >= ladder.points.cliff:
            return ladder.best_octave
        below, above = ladder.points.bracket
        is_inside = (below is None or below < confirmed.octave) and (above is None or confirmed.octave < above)
        gain = ladder.headroom(confirmed.octave).mean() - ladder.headroom(ladder.best_octave).mean()
        return confirmed.octave if is_inside and gain <= _WORTH_A_CHANGE * self.noise else ladder.best_octave

    @cached_property
    def headroom(self) -> np.ndarray:
        """Draws of what the best settings would gain over the recommended ones."""
        if not self.is_located:
            return np.full(DRAWS, math.inf)
        others = self.other_settings.headroom(self.others) if self.other_settings else 0.0
        return self.whole.headroom(self.octave) + others

    @cached_property
    def confirming(self) -> list[Trial]:
        """Its confirming runs at the recommended settings."""
        at = self.octave, self.others
        return [each for each in self.whole.trials if each.run.stage == "confirm" and (each.octave, each.others) == at]

    @cached_property
    def losses(self) -> dict[Seed, np.ndarray]:
        """Draws of its validation loss at the recommended settings, for each seed on which it has a whole run."""
        by_seed: dict[Seed, list[Trial]] = {}
        for trial in self.whole.trials:
            if trial.others == self.others:
                by_seed.setdefault(trial.seed, []).append(trial)
        losses, curve = {}, self.whole.curve
        for seed, trials in by_seed.items():
            group = self.whole.groups[seed, self.others]
            if curve is None or (len(trials) == 1 and trials[0].octave == self.octave):
                losses[seed] = np.full(DRAWS, min(trial.loss for trial in trials))
            elif group in curve.levels and (group == 0 or min(abs(each.octave - self.octave) for each in trials) < 1):
                losses[seed] = curve.levels[group] + curve.heights(self.octave)
        return losses

    def try_other_settings(self, is_short: bool, count: int) -> Proposal | None:
        if self.other_settings is None:
            return None
        tried = {trial.others for trial in (self.short if is_short else self.whole).trials}
        if not (promising := self.other_settings.most_promising(self.others, tried, count)):
            return None
        return Proposal([(self.octave, others) for others, _ in promising], self.first_seed[1], promising[0][1])

    def step_outward(self, is_short: bool, count: int) -> Proposal | None:
        octaves = (self.short if is_short else self.whole).steps_outward(count)
        return (
            Proposal([(octave, self.others) for octave in octaves], self.first_seed[1], math.inf) if octaves else None
        )
