"""Which runs to make next. Each goes to the largest doubt: a learning rate, other settings, or one more seed."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count, zip_longest
from typing import Any

import numpy as np

from steepest.records import Stage
from steepest.stats.verdict import too_small_to_matter
from steepest.study.designs.adaptive.curves import P
from steepest.study.designs.adaptive.evidence import OWN_REPLICATES, Evidence
from steepest.study.designs.adaptive.tuning import FIRST_STEP, Proposal, Seed, Tuner

_SHORT_SHARE = 0.4  # Short runs take at most this share of the budget.
_SHORT_RUNS_FOR_A_SETTING = 5
_SHORT_SEEDS = P("SD", 4)
_WORTH_A_RUN = P("WR", 0.1)  # In SDs between seeds: the least that a run must be expected to gain for the advice.
_MOST_FAILURES = 4  # An optimizer with so many runs and no score is given up.
_MOST_VOID_SEEDS = 3


@dataclass(frozen=True)
class Wish:
    """A run, before it has a number."""

    name: str
    settings: dict[str, Any]
    seed: tuple[Stage, int]
    length: float = 1.0


class Policy:
    """`level` is the chance of being wrong at which the leader counts as having beaten a rival."""

    def __init__(self, evidence: Evidence, budget: int, short_length: float | None, level: float) -> None:
        self.evidence, self.budget, self.short_length, self.level = evidence, budget, short_length, level
        self.tuners, self.left = evidence.tuners, budget - evidence.spent + 1e-9

    @property
    def strict_level(self) -> float:
        """The true best may fall to any of the others by chance, so a rival leaves the shortlist only at this level."""
        return self.level / max(len(self.tuners) - 1, 1) ** P("BF", 1)

    @cached_property
    def risks(self) -> dict[str, float]:
        return {name: self.evidence.risk(name) for name in self.evidence.rivals}

    @property
    def has_winner(self) -> bool:
        return all(risk < self.level for risk in self.risks.values())

    def next_round(self) -> list[Wish]:
        if len(self.evidence.void) >= _MOST_VOID_SEEDS and not self.evidence.losses:
            return []
        for stage in self._short_search, self._whole_search, self._largest_doubts:
            if wishes := stage():
                return wishes
        return []

    def _short_search(self) -> list[Wish]:
        """Short runs find each optimizer's settings before its first whole run."""
        if self.short_length is None:
            return []
        wanted = []
        for tuner in self.tuners.values():
            if tuner.space.is_tuned and len(tuner.whole.trials) < 2 and (proposal := self._next_short(tuner)):
                wanted.append(self._tuning(tuner, proposal, self.short_length))
        spent = sum(trial.run.length for tuner in self.tuners.values() for trial in tuner.short.trials)
        for_whole = 2 + sum(not tuner.has_score for tuner in self.tuners.values())
        return _within(_in_turn(wanted), min(_SHORT_SHARE * self.budget - spent + 1e-9, self.left - for_whole))

    def _next_short(self, tuner: Tuner) -> Proposal | None:
        ladder = tuner.short
        if not ladder.points.main:
            return self._opening(tuner, (0.0, FIRST_STEP, -FIRST_STEP))
        if self.is_hopeless(tuner):
            return None
        if not tuner.is_located and (outward := tuner.step_outward(True, int(P("SO", 2)))):
            return outward
        if (
            ladder.curve
            and ladder.is_bracketed
            and ladder.curve.peaks.std() > P("SP", 0.45)
            and len(ladder.points.main) < 8
        ):
            refinement = ladder.refinement()
            if refinement and refinement.repeat == self.evidence.first_seed[1]:
                return refinement
        varied = len({trial.others for trial in ladder.trials}) - 1
        return tuner.try_other_settings(True, min(3, _SHORT_RUNS_FOR_A_SETTING * len(tuner.space.others) - varied))

    def _opening(self, tuner: Tuner, octaves: Iterable[float]) -> Proposal:
        allowed = dict.fromkeys(tuner.space.allowed(np.array(octaves) * (0.6 if tuner.space.is_warm else 1)).tolist())
        return Proposal([(octave, tuner.others) for octave in allowed], self.evidence.first_seed[1], math.inf)

    def is_hopeless(self, tuner: Tuner) -> bool:
        """Whether it has had enough runs with no score among them, down to rates far below its first."""
        trials = tuner.trials
        return len(trials) >= _MOST_FAILURES + 2 * tuner.space.tunes_rate and all(t.loss == math.inf for t in trials)

    def _whole_search(self) -> list[Wish]:
        """Every optimizer needs a whole run with a score, and a learning rate that is bracketed at some length."""
        first, further = [], []
        for name, tuner in self.tuners.items():
            if not tuner.whole.points.main:
                if self.is_hopeless(tuner):
                    continue
                if tuner.short.points.best or not tuner.space.tunes_rate:
                    proposal = Proposal([(tuner.octave, tuner.others)], self.evidence.first_seed[1], math.inf)
                else:
                    proposal = self._opening(tuner, (0.0, FIRST_STEP))
                first.append(self._tuning(tuner, proposal))
            elif name not in self.evidence.losses and not self.is_hopeless(tuner):
                if proposal := tuner.step_outward(False, 1) or tuner.try_other_settings(False, 1):
                    first.append(self._tuning(tuner, proposal))
            elif not tuner.is_located and (proposal := tuner.step_outward(False, 1)):
                further.append(self._tuning(tuner, proposal))
        order = [self.evidence.leader, *self.evidence.rivals] if further and self.evidence.leader else []
        further.sort(key=lambda wishes: order.index(wishes[0].name) if wishes[0].name in order else len(order))
        return _within(_in_turn([*first, *further]), self.left)

    def _largest_doubts(self) -> list[Wish]:
        evidence = self.evidence
        if evidence.leader is None:
            return []
        leader = self.tuners[evidence.leader]
        is_due = not leader.whole.is_bracketed and not self._other_settings_first(leader)
        if is_due and (proposal := leader.step_outward(False, 1)):
            # The leader's whole runs also show how far all the best rates have moved from the short runs'.
            return _within([*self._tuning(leader, proposal), *self._short_seeds(evidence.rivals[:1])], self.left)
        threshold = self.level if self.has_winner else P("TH", 1) * self.strict_level
        doubted = [name for name, risk in self.risks.items() if risk >= threshold]
        if self._is_settled(doubted):
            doubted = []
        tuning, needs_seeds = [], []
        if (proposal := self._best_tuning(leader)) and self._pays_for_advice(proposal, doubted):
            tuning += self._tuning(leader, proposal)
        for name in doubted:
            proposal = self._best_tuning(self.tuners[name])
            if proposal and self._pays_for_verdict(name, proposal):
                tuning += self._tuning(self.tuners[name], proposal)
            else:
                needs_seeds.append(name)
        if short := self._short_seeds(doubted):
            return _within([*tuning, *short], self.left)
        if tuning := _within(tuning, self.left):
            return tuning
        if seeds := self._more_seeds(needs_seeds or doubted):
            return seeds
        if not leader.confirming and (P("CF", 0) or self.evidence.needs_test_score):
            return _within([self._replicate(leader, self._new_seed("confirm"))], self.left)
        return []

    def _other_settings_first(self, tuner: Tuner) -> bool:
        """Bracketing waits while the other settings are still likely to move, if runs are left for it."""
        proposal = tuner.try_other_settings(False, 1)
        return bool(proposal and self._pays_for_advice(proposal, []) and self.left > self.budget / 3)

    def _best_tuning(self, tuner: Tuner) -> Proposal | None:
        ladder = tuner.whole
        if ladder.is_bracketed:
            along_rate = ladder.refinement()
        elif along_rate := tuner.step_outward(False, 2):
            along_rate = ladder.probe(along_rate)
        proposals = [each for each in (along_rate, tuner.try_other_settings(False, 1)) if each]
        return max(proposals, key=lambda proposal: proposal.gain, default=None)

    @cached_property
    def noise(self) -> float:
        """The SD between seeds or, before any replicate, the scatter around the curves."""
        if self.evidence.noise.total_freedom:
            return self.evidence.noise.shared
        curves = [curve for tuner in self.tuners.values() if (curve := tuner.whole.curve)]
        return float(np.median([curve.noises for curve in curves])) if curves else 0.0

    def _pays_for_advice(self, proposal: Proposal, doubted: list[str]) -> bool:
        price = _WORTH_A_RUN * (P("WS", 2.5) if self.short_length else 1)
        if doubted and self.left < P("RV", 0.4) * self.budget:
            price *= P("RP", 4)
        return proposal.gain > price * self.noise

    def _pays_for_verdict(self, name: str, proposal: Proposal) -> bool:
        """Whether tuning a rival takes more off the doubt than the same number of runs on new seeds."""
        comparison, tuner = self.evidence.compare(self.evidence.leader or "", name), self.tuners[name]
        error = self.noise * math.sqrt(2 / comparison.seeds)
        if self.evidence.noise.total_freedom:
            error = float(np.median(comparison.errors))
        if comparison.lead - tuner.headroom.mean() < error and self._pays_for_advice(proposal, [name]):
            return True  # It may yet lead.
        if comparison.risk() < self.level / P("TD", 4):
            return True  # Only its tuning is in doubt.
        by_seeds = error * (1 - math.sqrt(comparison.seeds / (comparison.seeds + 1)))
        return proposal.gain > P("VS", 1.0) * by_seeds

    def _is_settled(self, doubted: list[str]) -> bool:
        """Whether no rival can be better by enough to matter, and no winner is in reach."""
        comparisons = {name: self.evidence.compare(self.evidence.leader or "", name) for name in doubted}
        return all(
            comparison.risk(self.tuners[name].headroom - self.negligible) < self.strict_level
            for name, comparison in comparisons.items()
        ) and any(comparison.lead <= np.median(comparison.errors) for comparison in comparisons.values())

    @cached_property
    def negligible(self) -> float:
        best = np.mean(list(self.evidence.means[self.evidence.leader or ""].values()))
        return too_small_to_matter(float(best), [self.evidence.noise.shared], self.evidence.resolution)

    def _short_seeds(self, doubted: list[str]) -> list[Wish]:
        """Replicates of short runs show the noise cheaply. They never enter a lead."""
        if self.short_length is None or not doubted:
            return []
        leader, wishes = self.evidence.leader or "", []
        unsure = [name for name in doubted if self.evidence.compare(leader, name).risk() >= self.level / 4]
        for name in [leader, *unsure] if unsure else []:
            tuner = self.tuners[name]
            seeds = {trial.run.repeat for trial in tuner.short.trials}
            if tuner.short.points.best and len(seeds) < _SHORT_SEEDS:
                settings = tuner.space.settings(tuner.short.points.best[0], tuner.others)
                repeats = range(max(seeds) + 1, max(seeds) + 1 + (int(OWN_REPLICATES) if len(seeds) == 1 else 1))
                wishes += [Wish(name, settings, ("tune", repeat), self.short_length) for repeat in repeats]
        return wishes

    def _more_seeds(self, doubted: list[str]) -> list[Wish]:
        """Bring the doubted rivals up to the leader's seeds, or give them all the next ones."""
        if not doubted:
            return []
        leader = self.tuners[self.evidence.leader or ""]
        field = [leader, *(self.tuners[name] for name in sorted(doubted, key=lambda name: -self.risks[name]))]
        seeds = sorted({seed for tuner in field for seed in tuner.losses}, key=lambda seed: (seed[0] != "tune", seed))
        behind = [[seed for seed in seeds if seed[0] == "confirm" and seed not in tuner.losses] for tuner in field]
        step = max(len(seeds) // 4, 1)
        if any(behind):
            wishes = _in_turn(
                [self._replicate(t, seed) for seed in own[:step]] for t, own in zip(field, behind, strict=True)
            )
            return _within(wishes, self.left)
        stage, first = self._new_seed("confirm", field)
        step = max(min(step, int(self.left / len(field))), 1)
        wishes = [self._replicate(tuner, (stage, first + index)) for index in range(step) for tuner in field]
        return _within(wishes, self.left) if self.left >= 2 else []

    def _new_seed(self, stage: Stage, field: Iterable[Tuner] = ()) -> tuple[Stage, int]:
        taken: set[Seed] = {
            trial.seed for tuner in field or [self.tuners[self.evidence.leader or ""]] for trial in tuner.whole.trials
        }
        return stage, next(r for r in count(1) if (stage, r) not in taken | self.evidence.void)

    def _replicate(self, tuner: Tuner, seed: Any) -> Wish:
        return Wish(tuner.space.name, tuner.space.settings(tuner.octave, tuner.others), seed)

    def _tuning(self, tuner: Tuner, proposal: Proposal, length: float = 1.0) -> list[Wish]:
        seed: Any = self.evidence.first_seed[0], proposal.repeat
        return [Wish(tuner.space.name, tuner.space.settings(*each), seed, length) for each in proposal.settings]


def _in_turn(queues: Iterable[list[Wish]]) -> Iterator[Wish]:
    """Everyone's first wish, then everyone's second, so that a budget that runs out is shared fairly."""
    return (wish for turn in zip_longest(*queues) for wish in turn if wish is not None)


def _within(wishes: Iterable[Wish], budget: float) -> list[Wish]:
    kept = []
    for wish in wishes:
        if wish.length <= budget:
            kept.append(wish)
            budget -= wish.length
    return kept
