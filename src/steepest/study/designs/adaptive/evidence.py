"""What a study's runs show so far: each optimizer's best settings, who leads, and who is beaten."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, count
from statistics import fmean

import numpy as np
from scipy import special

from steepest.analysis.scores import higher_loss_than_all
from steepest.records import Outcome, Planned, Stage
from steepest.stats import resolution_of
from steepest.study.designs.adaptive.curves import DRAWS
from steepest.study.designs.adaptive.ladder import Seed, Trial, ladders
from steepest.study.designs.adaptive.noise import OWN_REPLICATES, Replicates, SeedNoise
from steepest.study.designs.adaptive.points import typical_height
from steepest.study.designs.adaptive.sharing import fit_curves
from steepest.study.designs.adaptive.space import SearchSpace
from steepest.study.designs.adaptive.tuner import Tuner
from steepest.study.designs.base import History

FAR_BEHIND = 10  # In shared SDs. A rival that is any closer needs replicates of its own, as it may be noisier.
_MOVED = 1.2  # If a best learning rate moves so many octaves with the length, all need brackets of whole runs.
# A difference within so many SDs between seeds, or this share of the gap to the leader, does not close a bracket.
_FLAT_NOISES, _FLAT_SHARE = 2, 0.05
_NO_HEADROOM = np.zeros(1)


@dataclass(frozen=True)
class Comparison:
    """One optimizer against a rival, on the seeds that both have. Each array holds draws from the posterior."""

    leads: np.ndarray  # The mean of the rival's loss minus its own, at their recommended settings.
    errors: np.ndarray  # The standard error of that mean.
    seeds: int
    far_behind: float  # A lead beyond this needs no replicates of the rival's own.
    has_own_replicates: bool

    @cached_property
    def lead(self) -> float:
        """The expected lead."""
        return float(self.leads.mean())

    def risk(self, headroom: np.ndarray = _NO_HEADROOM) -> float:
        """Return the chance that the rival is as good or better, once it has gained this headroom."""
        if self.lead - headroom.max() > self.far_behind:
            return 0.0
        if not (self.has_own_replicates and np.isfinite(headroom).all()):
            return 0.5
        margins = self.leads - headroom
        if not self.errors.all():
            return float((margins <= 0).mean())
        return float(special.ndtr(-margins / self.errors).mean())

    def bound(self, level: float, headroom: np.ndarray = _NO_HEADROOM) -> float:
        """Return the lead that is exceeded but for a chance of `level`. It is above 0 exactly if `risk` is lower."""
        low, high = self.lead - float(headroom.max()) - self.far_behind, self.lead
        for _ in range(30 if low > -math.inf else 0):
            middle = (low + high) / 2
            low, high = (middle, high) if self.risk(headroom + middle) < level else (low, middle)
        return low


class Evidence:
    """Everything that the design derives from a history. Scores become losses, of which less is better."""

    def __init__(
        self, spaces: Sequence[SearchSpace], history: History, sign: int, resolution: float, test_examples: int | None
    ) -> None:
        self.spent = math.fsum(run.length for run, _ in history)
        self.needs_test_score = any(outcome.status == "ok" and outcome.val != outcome.test for _, outcome in history)
        self.void = _void_seeds(history)
        first_stage: Stage = "tune" if any(space.is_tuned for space in spaces) else "confirm"
        self.first_seed: Seed = (
            first_stage,
            next(repeat for repeat in count() if (first_stage, repeat) not in self.void),
        )
        kept = [(run, outcome) for run, outcome in history if (run.stage, run.repeat) not in self.void]
        trials = {space.name: _trials(space, kept, sign) for space in spaces}
        judged = [loss for own in trials.values() for trial in own if (loss := _judged(trial)) < math.inf]

        # The curves need the noise, which is first taken from the runs that differ only in their seeds.
        exact = {is_short: _exact_replicates(trials, is_short) for is_short in (True, False)}
        self.resolution = resolution or max(resolution_of(judged, test_examples), _only_step(exact[False]))
        self.measured = measured = SeedNoise(list(exact.values()), self.resolution)
        curves = [
            ladder.points
            for space in spaces
            for ladder in ladders(space, trials[space.name], space.centre, self.first_seed)
        ]
        scale = typical_height(curves, self.resolution)
        self.tuners = {
            space.name: Tuner(space, trials[space.name], self.first_seed, scale, measured.shared or scale / 3)
            for space in spaces
        }
        self._set_flat()
        self._fit_curves(any(space.is_warm for space in spaces))
        self.losses = self._judged_losses()
        self.means = {
            name: {seed: float(draws.mean()) for seed, draws in own.items()} for name, own in self.losses.items()
        }
        # Replicates at settings that have since been bettered still show the noise.
        whole = {name: max(means, exact[False][name], key=len) for name, means in self.means.items()}
        self.noise = SeedNoise([exact[True], whole], self.resolution)
        self._comparisons: dict[tuple[str, str], Comparison] = {}

    def _set_flat(self) -> None:
        noise = _FLAT_NOISES * self.measured.shared if self.measured.total_freedom else 0.0
        for alike in zip(*((tuner.short, tuner.whole) for tuner in self.tuners.values()), strict=True):
            bests = [(ladder, best[1]) for ladder in alike if (best := ladder.points.best)]
            for ladder, loss in bests:
                ladder.flat = max(noise, _FLAT_SHARE * (loss - min(other for _, other in bests)))

    def _fit_curves(self, is_warm: bool) -> None:
        measured = self.measured
        tuners = {name: tuner for name, tuner in self.tuners.items() if tuner.space.tunes_rate}
        short = {name: tuner.short.points for name, tuner in tuners.items() if tuner.short.points.best}
        whole = {name: tuner.whole.points for name, tuner in tuners.items() if tuner.whole.points.best}
        if short or whole:
            noise = (measured.shared, measured.total_freedom) if measured.total_freedom else None
            short_curves, whole_curves = fit_curves(short, whole, noise, self.resolution, is_warm)
            for name, tuner in tuners.items():
                tuner.short.curve, tuner.whole.curve = short_curves.get(name), whole_curves.get(name)
            for tuner in tuners.values():
                tuner.trusts_short_runs = all(other.moved < _MOVED for other in tuners.values())

    def _judged_losses(self) -> dict[str, dict[Seed, np.ndarray]]:
        """Return draws of each optimizer's test loss by seed. Validation losses are moved to the test data's level."""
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
        sound = [mean for own in losses.values() for draws in own.values() if (mean := draws.mean()) < math.inf]
        if not sound:
            return {}
        # A run that diverged at the recommended settings counts as clearly worse than every other.
        floor = higher_loss_than_all(sound)
        return {
            name: {seed: np.where(np.isfinite(draws), draws, floor) for seed, draws in own.items()}
            for name, own in losses.items()
            if self.first_seed in own
        }

    @cached_property
    def leader(self) -> str | None:
        """The optimizer whose smallest lead over any rival is the largest."""

        def standing(name: str) -> list[float]:
            own = self.means[name]
            return sorted(fmean(its[seed] - own[seed] for seed in own if seed in its) for its in self.means.values())

        return max(sorted(self.means), key=standing, default=None)

    @property
    def rivals(self) -> list[str]:
        """The optimizers with a score besides the leader, the closest first."""
        rivals = [name for name in sorted(self.losses) if name != self.leader]
        return sorted(rivals, key=lambda name: self.versus(name).lead)

    def compare(self, name: str, rival: str) -> Comparison:
        """Compare the optimizer `name` with a rival."""
        if (name, rival) not in self._comparisons:
            own, other = self.losses[name], self.losses[rival]
            seeds = [seed for seed in own if seed in other]
            leads = sum((other[seed] - own[seed] for seed in seeds), np.zeros(DRAWS)) / len(seeds)
            errors = self.noise.of_difference(name, rival) / math.sqrt(len(seeds))
            has_own = min(self.noise.freedom[name], self.noise.freedom[rival]) >= OWN_REPLICATES
            far_behind = FAR_BEHIND * self.noise.at_most(name, rival)
            self._comparisons[name, rival] = Comparison(leads, errors, len(seeds), far_behind, has_own)
        return self._comparisons[name, rival]

    def new_seed(self, stage: Stage, tuners: Sequence[Tuner]) -> Seed:
        """Return the first seed of this stage on which none of these optimizers has a whole run."""
        taken = self.void | {trial.seed for tuner in tuners for trial in tuner.whole.trials}
        return stage, next(repeat for repeat in count(1) if (stage, repeat) not in taken)

    def versus(self, rival: str) -> Comparison:
        """Compare the leader with this rival."""
        return self.compare(self.leader or "", rival)


def _judged(trial: Trial) -> float:
    return trial.loss if trial.test_loss is None else trial.test_loss


def _trials(space: SearchSpace, history: Sequence[tuple[Planned, Outcome]], sign: int) -> list[Trial]:
    trials = []
    for run, outcome in history:
        if run.name == space.name and (others := space.others_of(run.settings)) is not None:
            scores = [score for score in (outcome.val, outcome.test) if score is not None and outcome.status == "ok"]
            loss, test_loss = (-sign * scores[0], -sign * scores[-1]) if scores else (math.inf, math.inf)
            tested = test_loss if run.stage == "confirm" else None
            trials.append(Trial(run, space.octave(run.settings), others, loss, tested, outcome.status == "failed"))
    return trials


def _only_step(replicates: Replicates) -> float:
    """Return the gap between the two values of a score such as pass or fail, whose ties say nothing of its noise."""
    gaps = {float(f"{abs(a - b):.6g}") for own in replicates.values() for a, b in combinations(own.values(), 2)}
    return max(gaps) if len(gaps) == 2 and 0 in gaps else 0.0


def _void_seeds(history: History) -> set[Seed]:
    """Return the seeds on which the metric was undefined for everyone, as when a split holds one class."""
    undefined = {(run.stage, run.repeat) for run, outcome in history if outcome.status == "undefined"}
    return undefined - {(run.stage, run.repeat) for run, outcome in history if outcome.status == "ok"}


def _exact_replicates(trials: Mapping[str, Sequence[Trial]], is_short: bool) -> Replicates:
    """Return each optimizer's validation losses at the settings that have had the most seeds."""
    replicates = {}
    for name, own in trials.items():
        by_settings: dict[Hashable, dict[Seed, float]] = {}
        for trial in own:
            if (trial.run.length < 1) == is_short and trial.loss < math.inf:
                by_settings.setdefault((trial.octave, trial.others), {})[trial.seed] = trial.loss
        replicates[name] = max(by_settings.values(), key=len, default={})
    return replicates
