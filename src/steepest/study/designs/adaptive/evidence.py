"""What a study's runs show so far: each optimizer's best settings, who leads, and who is beaten."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

import numpy as np
from scipy import special

from steepest.records import Outcome, Planned
from steepest.stats import resolution_of
from steepest.study.designs.adaptive.curves import DRAWS, P, fit_curves, typical_height
from steepest.study.designs.adaptive.noise import Replicates, SeedNoise
from steepest.study.designs.adaptive.space import SearchSpace
from steepest.study.designs.adaptive.tuning import Ladder, Seed, Trial, Tuner
from steepest.study.designs.base import History

FAR_BEHIND = 10  # In shared SDs. A rival that is any closer needs replicates of its own, as it may be noisier.
OWN_REPLICATES = P("OR", 2)  # The degrees of freedom that count as such.


@dataclass(frozen=True)
class Comparison:
    """One optimizer against a rival, on the seeds that both have. Each array holds draws from the posterior."""

    leads: np.ndarray  # The mean of the rival's loss minus its own, at their recommended settings.
    errors: np.ndarray  # The standard error of that mean.
    seeds: int
    least_margin: float  # What the lead must exceed while either lacks replicates of its own.

    @cached_property
    def lead(self) -> float:
        return float(self.leads.mean())

    def risk(self, headroom: np.ndarray | float = 0.0) -> float:
        """The chance that the rival is as good or better, once it has gained this much."""
        margins = self.leads - headroom
        if not np.isfinite(margins).all() or np.median(margins) <= self.least_margin > 0:
            return 0.5
        with np.errstate(divide="ignore", invalid="ignore"):
            return float(np.nan_to_num(special.ndtr(-margins / self.errors), nan=0.5).mean())

    def bound(self, level: float, headroom: np.ndarray | float = 0.0) -> float:
        """The lead that is exceeded but for a chance of `level`. It is above 0 exactly if `risk` is under `level`."""
        margins = self.leads - headroom
        if not (np.isfinite(margins).all() and np.isfinite(self.errors).all()):
            return -math.inf
        low, high = float((margins - 8 * self.errors).min()), float(margins.max())
        for _ in range(40):
            middle = (low + high) / 2
            low, high = (middle, high) if self.risk(headroom + middle) < level else (low, middle)
        return min(low, float(np.median(margins)) - self.least_margin)


class Evidence:
    """Everything that the design derives from a history. Scores become losses, of which less is better."""

    def __init__(
        self, spaces: Sequence[SearchSpace], history: History, sign: int, resolution: float, test_examples: int | None
    ) -> None:
        self.spent = math.fsum(run.length for run, _ in history)
        self.needs_test_score = any(outcome.status == "ok" and outcome.val != outcome.test for _, outcome in history)
        self.void = _void_seeds(history)
        first_stage = "tune" if any(space.is_tuned for space in spaces) else "confirm"
        self.first_seed: Seed = (
            first_stage,
            next(r for r in range(len(history) + 1) if (first_stage, r) not in self.void),
        )
        kept = [(run, outcome) for run, outcome in history if (run.stage, run.repeat) not in self.void]
        trials = {space.name: _trials(space, kept, sign) for space in spaces}
        judged = [loss for each in trials.values() for trial in each if (loss := _judged(trial)) < math.inf]
        self.resolution = resolution or resolution_of(judged, test_examples)

        # The curves need the noise, which is first taken from the runs that differ only in their seeds.
        exact = {is_short: _exact_replicates(trials, is_short) for is_short in (True, False)}
        measured = SeedNoise(list(exact.values()), self.resolution)
        ladders = [
            Ladder(
                space,
                [each for each in trials[space.name] if (each.run.length < 1) == is_short],
                space.centre,
                self.first_seed,
            )
            for space in spaces
            for is_short in (True, False)
        ]
        scale = typical_height([ladder.points for ladder in ladders], self.resolution)
        self.tuners = {
            space.name: Tuner(space, trials[space.name], self.first_seed, scale, measured.shared or scale / 3)
            for space in spaces
        }
        self._fit(measured, any(space.is_warm for space in spaces))
        self.losses = self._judged_losses()
        whole = {
            name: {seed: float(draws.mean()) for seed, draws in each.items()} for name, each in self.losses.items()
        }
        self.means = whole
        self.noise = SeedNoise([exact[True], whole], self.resolution)
        self._comparisons: dict[tuple[str, str], Comparison] = {}

    def _fit(self, measured: SeedNoise, is_warm: bool) -> None:
        tuners = {name: tuner for name, tuner in self.tuners.items() if tuner.space.tunes_rate}
        short = {name: tuner.short.points for name, tuner in tuners.items() if tuner.short.points.best}
        whole = {name: tuner.whole.points for name, tuner in tuners.items() if tuner.whole.points.best}
        if short or whole:
            noise = (measured.shared, measured.total_freedom) if measured.total_freedom else None
            short_curves, whole_curves = fit_curves(short, whole, noise, self.resolution, is_warm)
            for name, tuner in tuners.items():
                tuner.short.curve, tuner.whole.curve = short_curves.get(name), whole_curves.get(name)

    def _judged_losses(self) -> dict[str, dict[Seed, np.ndarray]]:
        """On the test data where a run has a test score. Validation losses are moved to the test data's level."""
        tested = {
            (name, trial.seed): trial.test_loss - trial.loss
            for name, tuner in self.tuners.items()
            for trial in tuner.whole.trials
            if trial.test_loss is not None and trial.loss < math.inf
        }
        usual = fmean(tested.values()) if tested else 0.0
        losses = {
            name: {seed: draws + tested.get((name, seed), usual) for seed, draws in tuner.losses.items()}
            for name, tuner in self.tuners.items()
            if tuner.has_score
        }
        sound = [mean for each in losses.values() for draws in each.values() if (mean := draws.mean()) < math.inf]
        if not sound:
            return {}
        # A run that diverged at the recommended settings counts as clearly worse than every other.
        floor = max(sound) + (max(3 * (float(np.median(sound)) - min(sound)), abs(max(sound)) / 10) or 1.0)
        return {
            name: {seed: np.where(np.isfinite(draws), draws, floor) for seed, draws in each.items()}
            for name, each in losses.items()
            if self.first_seed in each
        }

    @cached_property
    def leader(self) -> str | None:
        """The one whose smallest lead over any rival is the largest."""

        def standing(name: str) -> list[float]:
            own = self.means[name]
            return sorted(fmean(each[seed] - own[seed] for seed in own if seed in each) for each in self.means.values())

        return max(sorted(self.means), key=standing, default=None)

    @property
    def rivals(self) -> list[str]:
        """Those with a score besides the leader, the closest first."""
        rivals = [name for name in sorted(self.losses) if name != self.leader]
        return sorted(rivals, key=lambda name: self.compare(self.leader or "", name).lead)

    def compare(self, name: str, rival: str) -> Comparison:
        if (name, rival) not in self._comparisons:
            own, other = self.losses[name], self.losses[rival]
            seeds = [seed for seed in own if seed in other]
            leads = sum((other[seed] - own[seed] for seed in seeds), np.zeros(DRAWS)) / len(seeds)
            errors = self.noise.of_difference(name, rival) / math.sqrt(len(seeds))
            has_own = min(self.noise.freedom[name], self.noise.freedom[rival]) >= OWN_REPLICATES
            margin = 0.0 if has_own else FAR_BEHIND * self.noise.shared / len(seeds) ** P("FB", 1)
            self._comparisons[name, rival] = Comparison(leads, errors, len(seeds), margin)
        return self._comparisons[name, rival]

    def risk(self, rival: str) -> float:
        """The chance that this rival, at its best settings, is as good as the leader at its recommended ones."""
        return self.compare(self.leader or "", rival).risk(self.tuners[rival].headroom)


def _judged(trial: Trial) -> float:
    return trial.loss if trial.test_loss is None else trial.test_loss


def _trials(space: SearchSpace, history: Sequence[tuple[Planned, Outcome]], sign: int) -> list[Trial]:
    trials = []
    for run, outcome in history:
        if run.name == space.name and (others := space.others_of(run.settings)) is not None:
            scores = [score for score in (outcome.val, outcome.test) if score is not None and outcome.status == "ok"]
            loss, test_loss = (-sign * scores[0], -sign * scores[-1]) if scores else (math.inf, math.inf)
            is_tested = run.stage == "confirm"
            trials.append(Trial(run, space.octave(run.settings), others, loss, test_loss if is_tested else None))
    return trials


def _void_seeds(history: History) -> set[Seed]:
    """Those on which the metric was undefined for everyone, as when a split holds one class."""
    undefined = {(run.stage, run.repeat) for run, outcome in history if outcome.status == "undefined"}
    return undefined - {(run.stage, run.repeat) for run, outcome in history if outcome.status == "ok"}


def _exact_replicates(trials: Mapping[str, Sequence[Trial]], is_short: bool) -> Replicates:
    """For each optimizer, the validation losses at the settings that have had the most seeds."""
    replicates = {}
    for name, own in trials.items():
        by_settings: dict[Hashable, dict[Hashable, float]] = {}
        for trial in own:
            if (trial.run.length < 1) == is_short and trial.loss < math.inf:
                by_settings.setdefault((trial.octave, trial.others), {})[trial.seed] = trial.loss
        replicates[name] = max(by_settings.values(), key=len, default={})
    return replicates
