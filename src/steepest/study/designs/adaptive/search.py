"""The runs that the design may wish for, and the first rounds, which find roughly where the best settings lie."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from steepest.study.designs.adaptive.evidence import Evidence
from steepest.study.designs.adaptive.ladder import Proposal, Seed
from steepest.study.designs.adaptive.tuner import Tuner

_FIRST_STEP = 1.3  # The octaves between the first learning rates.
_WARM_STEP = 0.8  # The same, where a neighbouring study has found the first one.
_SHORT_SHARE = 0.4  # The search with short runs takes at most this share of the budget.
_SHORT_SPREAD = 0.7  # It has found a best learning rate once that is known to within so many octaves.
_SHORT_RUNS_FOR_A_SETTING = 5
_SHORT_RUNS_FOR_THE_RATE = 8


@dataclass(frozen=True)
class Wish:
    """A run that the design would like to make, before it has its numbers."""

    name: str
    settings: dict[str, Any]
    seed: Seed
    length: float = 1.0


def tuning_runs(tuner: Tuner, proposal: Proposal, length: float = 1.0) -> list[Wish]:
    """Return the runs of a proposal."""
    seed = tuner.first_seed[0], proposal.repeat
    return [Wish(tuner.space.name, tuner.space.settings(*point), seed, length) for point in proposal.settings]


def replicate(tuner: Tuner, seed: Seed) -> Wish:
    """Return a whole run at the recommended settings."""
    return Wish(tuner.space.name, tuner.space.settings(tuner.octave, tuner.others), seed)


def in_turn(queues: Iterable[list[Wish]]) -> Iterator[Wish]:
    """Give every queue's first wish, and then its second, so that a budget that runs out is shared fairly."""
    return (wish for turn in zip_longest(*queues) for wish in turn if wish is not None)


def within(wishes: Iterable[Wish], budget: float) -> list[Wish]:
    """Return the first wishes that the budget pays for."""
    kept = []
    for wish in wishes:
        if wish.length <= budget + 1e-9:
            kept.append(wish)
            budget -= wish.length
    return kept


def short_search(evidence: Evidence, length: float, budget: int) -> list[Wish]:
    """Return the next short runs, which find each optimizer's settings before its first whole run."""
    tuners = evidence.tuners.values()
    wanted = [
        tuning_runs(tuner, proposal, length)
        for tuner in tuners
        if tuner.space.is_tuned and len(tuner.whole.trials) < 2 and (proposal := _next_short(tuner))
    ]
    spent = sum(trial.run.length for tuner in tuners for trial in tuner.short.trials)
    for_whole = 2 + sum(not tuner.has_score for tuner in tuners)
    return within(in_turn(wanted), min(_SHORT_SHARE * budget - spent, budget - evidence.spent - for_whole))


def _next_short(tuner: Tuner) -> Proposal | None:
    ladder = tuner.short
    if not ladder.points.main:
        return tuner.at(0.0, _first_step(tuner), -_first_step(tuner))
    if tuner.is_hopeless:
        return None
    if not ladder.is_bracketed and not tuner.is_located and (outward := tuner.step_outward(ladder)):
        return outward
    is_vague = ladder.curve and ladder.curve.peaks.std() > _SHORT_SPREAD
    if is_vague and ladder.is_bracketed and len(ladder.points.main) < _SHORT_RUNS_FOR_THE_RATE:
        proposal = ladder.next_runs()
        if proposal and proposal.repeat == tuner.first_seed[1]:
            return proposal
    varied = len({trial.others for trial in ladder.trials}) - 1
    return tuner.try_other_settings(True, min(3, _SHORT_RUNS_FOR_A_SETTING * len(tuner.space.others) - varied))


def _first_step(tuner: Tuner) -> float:
    return _WARM_STEP if tuner.space.is_warm else _FIRST_STEP


def first_whole_runs(evidence: Evidence) -> list[Wish]:
    """Return whole runs for the optimizers that have no score yet."""
    wanted = []
    for name, tuner in evidence.tuners.items():
        if tuner.is_hopeless:
            continue
        if tuner.awaits_whole_run:
            wanted.append(tuning_runs(tuner, tuner.at(tuner.short.best_octave)))
        elif not tuner.whole.points.main:
            wanted.append(tuning_runs(tuner, tuner.at(0.0, _first_step(tuner))))
        elif name in evidence.losses:
            continue
        elif proposal := tuner.step_outward(tuner.whole) or tuner.try_other_settings(False, 1):
            wanted.append(tuning_runs(tuner, proposal))
        elif not tuner.space.is_tuned:  # It may have diverged on this seed alone.
            wanted.append([replicate(tuner, evidence.new_seed("confirm", [tuner]))])
    return list(in_turn(wanted))


def bracketing_runs(evidence: Evidence) -> list[Wish]:
    """Return a step outward for each optimizer whose best learning rate is not bracketed, the best optimizer first."""
    if evidence.leader is None:
        return []
    leader, wishes = evidence.tuners[evidence.leader], []
    for tuner in (evidence.tuners[name] for name in (evidence.leader, *evidence.rivals)):
        # After short runs the rivals wait, as the leader's whole runs will show how the best learning rates move.
        waits = tuner is not leader and tuner.short.is_bracketed and leader.step_outward(leader.whole)
        if not tuner.is_located and not waits and (proposal := tuner.step_outward(tuner.whole)):
            wishes += tuning_runs(tuner, proposal)
    return wishes
