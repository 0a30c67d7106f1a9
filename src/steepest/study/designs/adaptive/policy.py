"""Which runs to make next. Each goes to the largest doubt: a learning rate, other settings, or one more seed."""

import math
from functools import cached_property
from statistics import fmean

import numpy as np

from steepest.stats.verdict import too_small_to_matter
from steepest.study.designs.adaptive.evidence import FAR_BEHIND, Evidence
from steepest.study.designs.adaptive.ladder import Proposal
from steepest.study.designs.adaptive.noise import OWN_REPLICATES
from steepest.study.designs.adaptive.search import (
    Wish,
    bracketing_runs,
    first_whole_runs,
    in_turn,
    replicate,
    short_search,
    tuning_runs,
    within,
)
from steepest.study.designs.adaptive.tuner import Tuner

# What a whole tuning run must be expected to gain the advice, in SDs between seeds.
_WORTH_A_RUN = 0.05  # This holds once no rival is in doubt.
_WORTH_A_SEED = 0.5  # This holds while seeds could use the run.
_WORTH_A_LATE_SEED = 1.5  # This holds in the last 40% of such a study.
_WORTH_A_LONG_RUN = 30  # All are this much higher where whole runs are so costly that short ones are used.
_WORTH_A_CHANGE = 0.15  # While tuning could gain this much, replicates do not yet count as confirming.
_SHORT_SEEDS = 4
_MOST_VOID_SEEDS = 3


class Policy:
    """Chooses the next round from the evidence.

    Args:
        evidence: What the runs so far show.
        budget: In whole runs.
        short_length: The length of a short run, or None if there are none.
        level: The leader has beaten a rival once the chance that the rival is as good falls below this.
    """

    def __init__(self, evidence: Evidence, budget: int, short_length: float | None, level: float) -> None:
        self.evidence, self.budget, self.short_length, self.level = evidence, budget, short_length, level
        self.tuners, self.left = evidence.tuners, round(budget - evidence.spent, 9)

    @property
    def strict_level(self) -> float:
        """The level at which a rival leaves the shortlist. It is stricter, as any rival may beat the best by chance."""
        return self.level / max(len(self.tuners) - 1, 1)

    @cached_property
    def risks(self) -> dict[str, float]:
        """For each rival, the chance that at its best settings it is as good as the leader at its recommended ones."""
        return {name: self.evidence.versus(name).risk(self.tuners[name].headroom) for name in self.evidence.rivals}

    @property
    def has_winner(self) -> bool:
        """Whether the leader has beaten every rival."""
        return all(risk < self.level for risk in self.risks.values())

    @cached_property
    def leader(self) -> Tuner:
        """The optimizer that leads."""
        return self.tuners[self.evidence.leader or ""]

    @cached_property
    def noise(self) -> float:
        """The SD between seeds. Until there are enough replicates, the scatter around the curves has a say in it."""
        if self.evidence.measured.total_freedom >= OWN_REPLICATES:
            return min(self.evidence.measured.shared, self.evidence.noise.shared)
        curves = [curve for tuner in self.tuners.values() if (curve := tuner.whole.curve)]
        estimates = [self.evidence.noise.shared] if self.evidence.noise.total_freedom else []
        estimates += [float(np.median([curve.noises for curve in curves]))] if curves else []
        return math.prod(sd ** (1 / len(estimates)) for sd in estimates) if estimates else 0.0

    @cached_property
    def negligible(self) -> float:
        """The largest gap that does not matter."""
        best = fmean(self.evidence.means[self.leader.space.name].values())
        return too_small_to_matter(best, [self.evidence.noise.shared], self.evidence.resolution)

    def next_round(self) -> list[Wish]:
        """Return the runs to make next, or none if the study has ended."""
        evidence = self.evidence
        if len(evidence.void) >= _MOST_VOID_SEEDS and not evidence.losses:
            return []
        if self.short_length and (wishes := short_search(evidence, self.short_length, self.budget)):
            return wishes
        first = within(first_whole_runs(evidence), self.left)
        if evidence.leader is None:
            return first
        busy = {wish.name for wish in first}
        bracketing = [wish for wish in bracketing_runs(evidence) if wish.name not in busy]
        for_test_score = evidence.needs_test_score and self.leader.is_located and not self.leader.confirming
        if searching := [*first, *within(bracketing, self.left - len(first) - for_test_score)]:
            return searching if first else self._widened(searching)
        return self._largest_doubts()

    def _widened(self, searching: list[Wish]) -> list[Wish]:
        """While the others are still searching, a leader that is bracketed can be tuned beside them."""
        proposal = self.leader.whole.is_bracketed and self.leader.best_tuning
        if proposal and self._pays_for_advice(proposal, is_contested=True):
            return within([*searching, *tuning_runs(self.leader, proposal)], max(self.left, len(searching)))
        return searching

    def _largest_doubts(self) -> list[Wish]:
        leader = self.leader
        is_due = not leader.whole.is_bracketed and not self._other_settings_first()
        if is_due and (proposal := leader.step_outward(leader.whole)):
            # The leader's whole runs also show how far all the best learning rates have moved with the length.
            return within([*tuning_runs(leader, proposal), *self._short_seeds(self.evidence.rivals[:1])], self.left)

        doubted, tuning = self._doubted(), []
        if leader.best_tuning and self._pays_for_advice(leader.best_tuning, is_contested=bool(doubted)):
            tuning = tuning_runs(leader, leader.best_tuning)
        if (short := self._short_seeds(doubted)) and (wishes := within([*tuning, *short], self.left)):
            return wishes

        needs_seeds = []
        for name in doubted:
            if (proposal := self.tuners[name].best_tuning) and self._pays_for_verdict(name, proposal):
                tuning += tuning_runs(self.tuners[name], proposal)
            else:
                needs_seeds.append(name)
        # Tuning leaves enough runs for the study to end knowing the noise and the leader's test score.
        lacks_test_score = self.evidence.needs_test_score and not leader.confirming
        kept = max(self._missing_replicates if self.risks else 0, lacks_test_score)
        tuning = within(tuning, self.left - kept)
        # Seeds are added beside the tuning of the others, as long as the leader's own settings stand still.
        if not tuning or (needs_seeds and all(wish.name != leader.space.name for wish in tuning)):
            tuning += self._more_seeds(needs_seeds or doubted)
        if wishes := within(tuning, self.left):
            return wishes
        last = [replicate(leader, self.evidence.new_seed("confirm", [leader]))] if lacks_test_score else []
        return within(last, self.left)

    def _doubted(self) -> list[str]:
        """Return the rivals that are worth more runs: none once no rival can be better by enough to matter."""
        # A winner needs only the usual level. Late in a study with none, the runs also shorten the shortlist.
        level = self.level if self.has_winner or self.left > self.budget / 3 else self.strict_level
        doubted = {name: self.evidence.versus(name) for name, risk in self.risks.items() if risk >= level}
        is_tie = any(versus.lead <= np.median(versus.errors) for versus in doubted.values())
        risks = (versus.risk(self.tuners[name].headroom - self.negligible) for name, versus in doubted.items())
        return [] if is_tie and all(risk < self.strict_level for risk in risks) else list(doubted)

    @property
    def _missing_replicates(self) -> int:
        return max(OWN_REPLICATES - self.evidence.noise.freedom[self.leader.space.name], 0)

    def _other_settings_first(self) -> bool:
        """Bracketing waits while the leader's other settings are likely to move, if runs are left for it."""
        proposal = self.leader.try_other_settings(False, 1)
        return bool(proposal and self._pays_for_advice(proposal, is_contested=False) and self.left > self.budget / 3)

    def _pays_for_advice(self, proposal: Proposal, is_contested: bool) -> bool:
        price = _WORTH_A_RUN
        if is_contested:
            price = _WORTH_A_LATE_SEED if self.left < 0.4 * self.budget else _WORTH_A_SEED
        if self.short_length and self.leader.trusts_short_runs:
            price *= _WORTH_A_LONG_RUN
        return proposal.gain > price * self.noise

    def _pays_for_verdict(self, name: str, proposal: Proposal) -> bool:
        """Say whether tuning a rival takes more off the doubt than the same number of runs on new seeds."""
        comparison = self.evidence.versus(name)
        error = self.noise * math.sqrt(2 / comparison.seeds)
        if self.evidence.noise.total_freedom:
            error = float(np.median(comparison.errors))
        may_lead = comparison.lead - self.tuners[name].headroom.mean() < error
        if may_lead and self._pays_for_advice(proposal, is_contested=True):
            return True
        if comparison.far_behind == math.inf:
            return False  # The noise must be known first.
        if comparison.risk() < self.level / 4 and proposal.gain > _WORTH_A_CHANGE * self.noise:
            return True  # Only its tuning is in doubt.
        return proposal.gain > 2 * error * (1 - math.sqrt(comparison.seeds / (comparison.seeds + 1)))

    def _needing_replicates(self, doubted: list[str]) -> list[str]:
        """The leader's replicates come first, and may show that a rival who seems far behind needs none."""
        if not self._missing_replicates:
            return doubted
        return [name for name in doubted if not 0 < FAR_BEHIND * self.noise / 2 < self.evidence.versus(name).lead]

    def _short_seeds(self, doubted: list[str]) -> list[Wish]:
        """Replicates of short runs show the noise cheaply, where knowing it could settle a rival."""
        if self.short_length is None or not self.leader.trusts_short_runs:
            return []
        unsure = [
            name
            for name, comparison in ((name, self.evidence.versus(name)) for name in doubted)
            if comparison.risk() >= self.level / 4
            or comparison.lead - 0.8 * self.tuners[name].headroom.max() > 3 * self.noise
        ]
        wishes = []
        for name in [self.leader.space.name, *self._needing_replicates(unsure)] if unsure else []:
            tuner = self.tuners[name]
            had = {trial.run.repeat for trial in tuner.short.trials}
            if tuner.short.points.best and len(had) < _SHORT_SEEDS:
                settings = tuner.space.settings(tuner.short.points.best[0], tuner.others)
                repeats = range(max(had) + 1, max(had) + 1 + (OWN_REPLICATES if len(had) == 1 else 1))
                wishes += [Wish(name, settings, ("tune", repeat), self.short_length) for repeat in repeats]
        return wishes

    def _more_seeds(self, doubted: list[str]) -> list[Wish]:
        """Bring the leader and the doubted rivals up to the same seeds, or give them all the next ones."""
        if not doubted:
            return []
        rivals = sorted(self._needing_replicates(doubted), key=lambda name: -self.risks[name])
        field = [self.leader, *(self.tuners[name] for name in rivals)]
        confirming = {trial.seed for tuner in field for trial in tuner.confirming}
        step = max(len(self.leader.losses) // 2, 1)  # Rounds grow, which fills more workers and takes fewer looks.
        shared = sorted(confirming or self.leader.losses)
        missing = [
            [replicate(tuner, seed) for seed in shared if all(trial.seed != seed for trial in tuner.whole.trials)]
            for tuner in field
        ]
        if any(missing):
            return within(in_turn(own[: max(step, OWN_REPLICATES)] for own in missing), self.left)
        if self.left < 2 and self.leader.confirming:
            return []
        may_change = (
            not confirming
            and len(self.leader.losses) <= OWN_REPLICATES
            and self.left > max(1.5 * len(field), 4)
            and any(tuner.best_tuning and tuner.best_tuning.gain > _WORTH_A_CHANGE * self.noise for tuner in field)
        )
        stage, first = self.evidence.new_seed("tune" if may_change else "confirm", field)
        step = 1 if may_change else max(min(max(step, self._missing_replicates), int(self.left / len(field))), 1)
        wishes = (replicate(tuner, (stage, first + index)) for index in range(step) for tuner in field)
        return within(wishes, self.left)
