"""The first rounds of a study, which find roughly where each optimizer's best settings lie."""

from steepest.study.designs.adaptive.evidence import Evidence
from steepest.study.designs.adaptive.ladder import Proposal
from steepest.study.designs.adaptive.tuner import Tuner
from steepest.study.designs.adaptive.wishes import Wish, in_turn, replicate, tuning_runs, within

_FIRST_STEP = 1.3  # The octaves between the first learning rates.
_WARM_STEP = 0.8  # The same, where a neighbouring study has found the first one.
_SHORT_SHARE = 0.4  # The search with short runs takes at most this share of the budget.
_SHORT_SPREAD = 0.7  # It has found a best learning rate once that is known to within so many octaves.
_SHORT_RUNS_FOR_A_SETTING = 5
_SHORT_RUNS_FOR_THE_RATE = 8


def short_search(evidence: Evidence, length: float, budget: int) -> list[Wish]:
    """Short runs find each optimizer's settings before its first whole run."""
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
    """Every optimizer needs a whole run with a score."""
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
    """One step outward for each optimizer whose best learning rate no runs have bracketed, the best first."""
    if evidence.leader is None:
        return []
    leader, wishes = evidence.tuners[evidence.leader], []
    for tuner in (evidence.tuners[name] for name in (evidence.leader, *evidence.rivals)):
        # After short runs the rivals wait, since the leader's whole runs will show where their best rates have moved.
        waits = tuner is not leader and tuner.short.is_bracketed and leader.step_outward(leader.whole)
        if not tuner.is_located and not waits and (proposal := tuner.step_outward(tuner.whole)):
            wishes += tuning_runs(tuner, proposal)
    return wishes
