"""What a study's runs show so far: each optimizer's best settings, who leads, and who is beaten."""

import math
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from itertools import combinations, count
from statistics import fmean

import numpy as np

from steepest.records import Outcome, Planned, Stage
from steepest.stats import resolution_of
from steepest.study.designs.adaptive.comparison import Comparison
from steepest.study.designs.adaptive.curves import DRAWS
from steepest.study.designs.adaptive.ladder import Ladder, Seed, Trial
from steepest.study.designs.adaptive.noise import OWN_REPLICATES, Replicates, SeedNoise
from steepest.study.designs.adaptive.points import typical_height
from steepest.study.designs.adaptive.sharing import fit_curves
from steepest.study.designs.adaptive.space import SearchSpace
from steepest.study.designs.adaptive.tuner import Tuner
from steepest.study.designs.base import History

FAR_BEHIND = 10  # In shared SDs. A rival that is any closer needs replicates of its own, as it may be noisier.
_MOVED = 1.2  # If a best rate moves so many octaves with the length, everyone needs a bracket of whole runs.
# A difference within so many SDs between seeds, or this share of the gap to the leader, does not close a bracket.
_FLAT_NOISES, _FLAT_SHARE = 2, 0.05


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
            next(r for r in range(len(history) + 1) if (first_stage, r) not in self.void),
        )
        kept = [(run, outcome) for run, outcome in history if (run.stage, run.repeat) not in self.void]
        trials = {space.name: _trials(space, kept, sign) for space in spaces}
        judged = [loss for each in trials.values() for trial in each if (loss := _judged(trial)) < math.inf]

        # The curves need the noise, which is first taken from the runs that differ only in their seeds.
        exact = {is_short: _exact_replicates(trials, is_short) for is_short in (True, False)}
        self.resolution = resolution or max(resolution_of(judged, test_examples), _only_step(exact[False]))
        self.measured = measured = SeedNoise(list(exact.values()), self.resolution)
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
        self._set_flat()
        self._fit_curves(any(space.is_warm for space in spaces))
        self.losses = self._judged_losses()
        self.means = {
            name: {seed: float(draws.mean()) for seed, draws in each.items()} for name, each in self.losses.items()
        }
        # Replicates at settings that have since been bettered still show the noise.
        whole = {name: max(means, exact[False][name], key=len) for name, means in self.means.items()}
        self.noise = SeedNoise([exact[True], whole], self.resolution)
        self._comparisons: dict[tuple[str, str], Comparison] = {}

    def _set_flat(self) -> None:
        noise = _FLAT_NOISES * self.measured.shared if self.measured.total_freedom else 0.0
        for ladders in [each.short for each in self.tuners.values()], [each.whole for each in self.tuners.values()]:
            bests = [(ladder, best[1]) for ladder in ladders if (best := ladder.points.best)]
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
                tuner.trusts_short_runs = all(each.moved < _MOVED for each in tuners.values())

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
        return sorted(rivals, key=lambda name: self.versus(name).lead)

    def compare(self, name: str, rival: str) -> Comparison:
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
        """The first of this stage on which none of these optimizers has a whole run."""
        taken = self.void | {trial.seed for tuner in tuners for trial in tuner.whole.trials}
        return stage, next(repeat for repeat in count(1) if (stage, repeat) not in taken)

    def versus(self, rival: str) -> Comparison:
        """The leader against this rival."""
        return self.compare(self.leader or "", rival)

    def risk(self, rival: str) -> float:
        """The chance that this rival, at its best settings, is as good as the leader at its recommended ones."""
        return self.versus(rival).risk(self.tuners[rival].headroom)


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
    """The gap between the two values of a score such as pass or fail, whose ties say nothing of its noise."""
    gaps = {float(f"{abs(a - b):.6g}") for each in replicates.values() for a, b in combinations(each.values(), 2)}
    return max(gaps) if len(gaps) == 2 and 0 in gaps else 0.0


def _void_seeds(history: History) -> set[Seed]:
    """Those on which the metric was undefined for everyone, as when a split holds one class."""
    undefined = {(run.stage, run.repeat) for run, outcome in history if outcome.status == "undefined"}
    return undefined - {(run.stage, run.repeat) for run, outcome in history if outcome.status == "ok"}


def _exact_replicates(trials: Mapping[str, Sequence[Trial]], is_short: bool) -> Replicates:
    """For each optimizer, the validation losses at the settings that have had the most seeds."""
    replicates = {}
    for name, own in trials.items():
        by_settings: dict[Hashable, dict[Seed, float]] = {}
        for trial in own:
            if (trial.run.length < 1) == is_short and trial.loss < math.inf:
                by_settings.setdefault((trial.octave, trial.others), {})[trial.seed] = trial.loss
        replicates[name] = max(by_settings.values(), key=len, default={})
    return replicates
