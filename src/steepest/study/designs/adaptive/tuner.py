"""What all of one optimizer's runs say about its best settings, its score there, and its headroom."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from steepest.study.designs.adaptive.curves import DRAWS
from steepest.study.designs.adaptive.ladder import Ladder, Proposal, Seed, Trial, ladders
from steepest.study.designs.adaptive.other_settings import OtherSettings, fit_other_settings
from steepest.study.designs.adaptive.space import Others, SearchSpace

_WORTH_RECONFIRMING = 1.5  # In SDs between seeds: a smaller gain does not replace settings that were confirmed.
_NEARLY_THE_SAME = 0.35  # A run within so many octaves of the recommended learning rate counts as a replicate.
_FAR_STEP = 1.5  # The least step in octaves while whole runs do worse than short ones.
_HEADROOM_QUANTILE = 0.95
# A real curve is not smooth, and its best point lies below the smooth one by this share of what an octave costs.
_ROUGHNESS = 0.24
_HALF_NORMAL = np.abs(np.random.default_rng(2).standard_normal(DRAWS))


class Tuner:
    """Tunes one optimizer. `scale` is about what an octave costs, and `noise` the SD between seeds or a guess at it."""

    trusts_short_runs = True  # Until whole runs show that the best learning rates move with the length.

    def __init__(
        self, space: SearchSpace, trials: Sequence[Trial], first_seed: Seed, scale: float, noise: float
    ) -> None:
        self.space, self.trials, self.first_seed, self.noise = space, trials, first_seed, noise
        confirming = [trial for trial in trials if trial.run.stage == "confirm"]
        self._confirmed = confirming[-1] if confirming else None
        self.other_settings, self.others = self._choose_others(scale)
        self.short, self.whole = ladders(space, trials, self.others, first_seed)

    def _choose_others(self, scale: float) -> tuple[OtherSettings | None, Others]:
        losses: dict[tuple[Others, bool], float] = {}
        for trial in self.trials if self.space.others and self.space.is_tuned else ():
            if trial.seed == self.first_seed:
                key = trial.others, trial.run.length < 1
                losses[key] = min(losses.get(key, math.inf), trial.loss)
        if not losses:
            return None, self.space.centre
        sound = [key for key, loss in losses.items() if loss < math.inf]
        model = fit_other_settings(self.space, losses, scale, self.noise)
        candidates = [others for others, is_short in sound if not is_short] or [others for others, _ in sound]
        best = min(candidates, key=model.mean, default=self.space.centre)
        if self._confirmed and self._confirmed.others in candidates:
            gain = model.mean(self._confirmed.others) - model.mean(best)
            best = best if gain > _WORTH_RECONFIRMING * self.noise else self._confirmed.others
        return model, best

    @property
    def has_score(self) -> bool:
        """Whether a whole run at the best other settings has a score."""
        return any(trial.loss < math.inf for trial in self.whole.trials if trial.others == self.others)

    @property
    def awaits_whole_run(self) -> bool:
        """Whether short runs have found settings that no whole run has tried. The untouched script may be far off."""
        if self.short.points.best is None or len(self.whole.trials) > 1:
            return False
        tried = [octave for octave, _ in self.whole.points.main]
        return not tried or (tried == [0.0] and abs(self.short.best_octave) > 0.5)

    @cached_property
    def is_located(self) -> bool:
        """Whether any runs have bracketed its best learning rate. Until then its headroom has no bound."""
        groups = {(trial.run.length, trial.others) for trial in self.trials if trial.others != self.others}
        elsewhere = (
            Ladder(self.space, [own for own in self.trials if own.run.length == length], others, self.first_seed)
            for length, others in groups
        )
        if self.whole.is_bracketed or any(ladder.is_bracketed for ladder in elsewhere):
            return True
        return self.short.is_bracketed and self.trusts_short_runs and not self._is_worse_than_short

    @property
    def moved(self) -> float:
        """The octaves between its best learning rates for short runs and for whole ones."""
        short, whole = self.short.curve, self.whole.curve
        return abs(float(whole.peaks.mean() - short.peaks.mean())) if short and whole else 0.0

    @property
    def _is_worse_than_short(self) -> bool:
        """A whole run that does worse than a short one may have had far too high a learning rate."""
        short, whole = self.short.points.best, self.whole.points.best
        return short is not None and whole is not None and whole[1] >= short[1]

    @cached_property
    def octave(self) -> float:
        """The octave of the recommended learning rate."""
        ladder, confirmed = self.whole if self.has_score else self.short, self._confirmed
        if confirmed is None or confirmed.others != self.others or confirmed.octave >= ladder.points.cliff:
            return ladder.best_octave
        below, above = ladder.points.bracket
        is_inside = (below is None or below < confirmed.octave) and (above is None or confirmed.octave < above)
        gain = ladder.headroom(confirmed.octave).mean() - ladder.headroom(ladder.best_octave).mean()
        return confirmed.octave if is_inside and gain <= _WORTH_RECONFIRMING * self.noise else ladder.best_octave

    @cached_property
    def headroom(self) -> np.ndarray:
        """Draws of what the best settings would gain over the recommended ones."""
        if not self.is_located:
            return np.full(DRAWS, math.inf)
        others = self.other_settings.headroom(self.others) if self.other_settings else 0.0
        draws = self.whole.headroom(self.octave) + others
        if curve := self.whole.curve:
            roughness = _ROUGHNESS * np.maximum(curve.curvatures - curve.noises, 0)
            # A narrow bracket rules out most of it, but not what is as small as the noise.
            roughness = np.clip(1.5 * curve.noises, self.whole.coarseness * roughness, roughness)
            hidden = max(self.whole.hidden_depths.values(), default=0.0)
            draws = draws + np.maximum(roughness, hidden / 2) * _HALF_NORMAL + self._unproven
        return np.minimum(draws, np.sort(draws)[int(_HEADROOM_QUANTILE * DRAWS)])

    @cached_property
    def confirming(self) -> list[Trial]:
        """Its confirming runs at the recommended settings."""
        at = self.octave, self.others
        return [own for own in self.whole.trials if own.run.stage == "confirm" and (own.octave, own.others) == at]

    @cached_property
    def _unproven(self) -> float:
        """What the curve promises beyond the best run. Until a run confirms that, it counts as headroom only."""
        curve, best = self.whole.curve, self.whole.points.best
        if curve is None or best is None or self.confirming:
            return 0.0
        return max(best[1] - float((curve.levels[0] + curve.heights(self.octave)).mean()), 0.0)

    @cached_property
    def losses(self) -> dict[Seed, np.ndarray]:
        """Draws of its validation loss at the recommended settings, for each seed on which it has a whole run."""
        by_seed: dict[Seed, list[Trial]] = {}
        for trial in self.whole.trials:
            if trial.others == self.others:
                by_seed.setdefault(trial.seed, []).append(trial)
        losses, curve = {}, self.whole.curve
        for seed, trials in by_seed.items():
            nearest = min(trials, key=lambda trial: abs(trial.octave - self.octave))
            if curve is None or (nearest.octave == self.octave and (seed != self.first_seed or len(trials) == 1)):
                losses[seed] = np.full(DRAWS, nearest.loss)
            elif seed == self.first_seed:
                losses[seed] = curve.levels[0] + curve.heights(self.octave) + self._unproven
            elif abs(nearest.octave - self.octave) < _NEARLY_THE_SAME and nearest.loss < math.inf:
                losses[seed] = nearest.loss + (curve.heights(self.octave) - curve.heights(nearest.octave))
        return losses

    def try_other_settings(self, is_short: bool, count: int) -> Proposal | None:
        """Propose up to `count` runs at the most promising settings besides the learning rate."""
        if self.other_settings is None:
            return None
        tried = {trial.others for trial in (self.short if is_short else self.whole).trials}
        if not (promising := self.other_settings.most_promising(self.others, tried, count)):
            return None
        return Proposal([(self.octave, others) for others, _ in promising], self.first_seed[1], promising[0][1])

    def step_outward(self, ladder: Ladder) -> Proposal | None:
        """Propose a run beyond those of this ladder, to bracket its best learning rate."""
        is_far_off = ladder is self.whole and self._is_worse_than_short
        octave = ladder.step_outward(_FAR_STEP) if is_far_off else ladder.step_outward()
        return None if octave is None else self.at(octave)

    def at(self, *octaves: float) -> Proposal:
        """Propose runs that are needed whatever they gain, on the first seed and at the best other settings."""
        allowed = dict.fromkeys(self.space.allowed(np.array(octaves)).tolist())
        return Proposal([(octave, self.others) for octave in allowed], self.first_seed[1], math.inf)

    @cached_property
    def best_tuning(self) -> Proposal | None:
        """The whole runs that are expected to gain most, along the learning rate or at other settings."""
        proposals = filter(None, [self.whole.next_runs(), self.try_other_settings(False, 1)])
        return max(proposals, key=lambda proposal: proposal.gain, default=None)

    @property
    def is_hopeless(self) -> bool:
        """Whether none of its runs has a score, even at far lower learning rates or on several seeds."""
        enough = 3 if not self.space.tunes_rate else 4 if all(trial.has_failed for trial in self.trials) else 6
        return len(self.trials) >= enough and all(trial.loss == math.inf for trial in self.trials)
