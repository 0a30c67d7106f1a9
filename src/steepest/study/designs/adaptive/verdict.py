"""Turns the evidence into the summary that reports read. Every figure in it comes from the same comparisons."""

import math
from dataclasses import replace
from statistics import fmean
from typing import Literal

import numpy as np
from scipy import special

from steepest.analysis.tuning import edges_of
from steepest.contenders import spaces
from steepest.stats import Interval, Verdict
from steepest.stats.verdict import MOST_FORECAST_REPEATS, Lead
from steepest.study.designs.adaptive.evidence import Comparison, Evidence
from steepest.study.designs.adaptive.policy import Policy
from steepest.study.designs.adaptive.tuner import Tuner
from steepest.summary import Edge, Finding, Summary

_METHOD = (
    "Each run went to the largest doubt: a learning rate that was not yet bracketed, or one more seed. A Bayesian "
    "model of score against learning rate gave each optimizer's settings and its headroom, the most that further "
    "tuning could gain. Whole runs were compared in pairs by seed, with a partly pooled variance. A winner had to beat "
    "every rival by more than the noise between seeds and that rival's headroom, at an error rate of 0.05."
)


def summarise(policy: Policy, sign: int, baseline: str | None) -> Summary:
    """Summarise a policy's evidence. `sign` is 1 if higher scores are better, and otherwise -1."""
    evidence = policy.evidence
    findings, is_complete = {}, evidence.leader is not None
    for name, tuner in evidence.tuners.items():
        if name in evidence.losses:
            findings[name] = _finding(evidence, tuner, sign)
        elif tuner.trials and all(trial.has_failed for trial in tuner.trials):
            findings[name] = Finding(not_judged="its runs failed")
        elif tuner.is_hopeless:
            findings[name] = Finding(not_judged="every run diverged")
        else:  # A lower learning rate may yet make it the best.
            findings[name], is_complete = Finding(), False
    noise = evidence.noise.shared if evidence.noise.total_freedom else None
    summary = Summary(findings, None, noise=noise, spent=round(evidence.spent, 6), budget=policy.budget, method=_METHOD)
    if not is_complete:
        return summary
    verdict, doubt = _verdict(policy, sign, baseline)
    return replace(summary, verdict=verdict, doubt=doubt)


def _finding(evidence: Evidence, tuner: Tuner, sign: int) -> Finding:
    """The leader's score is the mean of its own runs, and the others' follow from its leads on the seeds they share."""
    name, leader = tuner.space.name, evidence.tuners[evidence.leader or ""]
    own = evidence.means[leader.space.name]
    loss = fmean(own[trial.seed] for trial in leader.confirming) if leader.confirming else fmean(own.values())
    score = -sign * (loss + (0.0 if tuner is leader else evidence.compare(leader.space.name, name).lead))
    scores = {trial.run.repeat: -sign * evidence.means[name][trial.seed] for trial in tuner.confirming}
    interval = None
    if len(scores) >= 3:
        half = float(np.std([*scores.values()], ddof=1) * special.stdtrit(len(scores) - 1, 0.975)) / len(scores) ** 0.5
        interval = Interval(score, score - half, score + half)
    if not scores and (best := tuner.whole.points.best):
        scores = {evidence.first_seed[1]: -sign * best[1]}
    ladder = tuner.whole if tuner.whole.is_bracketed or not tuner.short.is_bracketed else tuner.short
    below, above = (None if octave is None else tuner.space.rate(octave) for octave in ladder.points.bracket)
    settings = spaces.as_json(tuner.space.settings(tuner.octave, tuner.others))
    edges = edges_of(settings, {name: spaces.describe(values) for name, values in tuner.space.others.items()})
    if (below is None) != (above is None):
        lowest, highest = (tuner.space.rate(ladder.points.main[end][0]) for end in (0, -1))
        edges.insert(0, Edge("lr", "low", lowest) if below is None else Edge("lr", "high", highest))
    return Finding(
        settings=settings,
        score=score,
        interval=interval,
        scores=scores,
        is_confirmed=bool(tuner.confirming),
        headroom=float(tuner.headroom.max()) if tuner.is_located else None,
        lr_bracket=(below, above),
        edges=edges,
    )


def _verdict(
    policy: Policy, sign: int, baseline: str | None
) -> tuple[Verdict, Literal["seeds", "tuning", "both"] | None]:
    evidence, leader = policy.evidence, policy.evidence.leader or ""
    level = policy.level if policy.has_winner else policy.strict_level
    comparisons = {name: evidence.compare(leader, name) for name in evidence.rivals}
    least = {name: versus.bound(level, evidence.tuners[name].headroom) for name, versus in comparisons.items()}
    doubted = [name for name in comparisons if policy.risks[name] >= level]
    by_seeds = [name for name in doubted if comparisons[name].risk() >= level]
    # An optimizer that scores better than a rival whom the seeds leave in doubt stays on the shortlist with it.
    reach = max((comparisons[name].lead for name in by_seeds), default=-math.inf)
    doubted = [name for name, versus in comparisons.items() if name in doubted or versus.lead <= reach]
    least = {name: min(bound, 0.0) if name in doubted else bound for name, bound in least.items()}
    challenger = min(doubted, key=least.__getitem__, default=None)
    regret = 0.0 if challenger is None else -least[challenger]

    gaps = {}
    for name in [leader, *comparisons] if baseline in evidence.losses else []:
        if name != baseline and baseline is not None:
            ahead, behind = evidence.compare(name, baseline), evidence.compare(baseline, name)
            # The middle is the difference of the two scores that the table shows.
            lead = sum(way * comparisons[who].lead for way, who in ((1, baseline), (-1, name)) if who != leader)
            low = min(ahead.bound(policy.strict_level), lead)
            high = max(-behind.bound(policy.strict_level), lead)
            low = max(low, least[baseline]) if name == leader else low
            gaps[name] = Interval(sign * lead, *sorted((sign * low, sign * high)))

    more = [_more_seeds(comparisons[name], evidence.tuners[name], policy) for name in doubted]
    more_seeds = 0 if regret <= policy.negligible else None if None in more else max(seeds or 1 for seeds in more)
    # A rival that diverges at every learning rate is beaten, but a crash says nothing.
    has_rival = any(
        not trial.has_failed for name in evidence.tuners if name != leader for trial in evidence.tuners[name].trials
    )
    verdict = Verdict(
        leader=leader,
        regret=regret,
        challenger=challenger if regret > 0 else None,
        winner=leader if has_rival and not doubted else None,
        shortlist=[leader, *doubted],
        gaps=gaps,
        negligible=policy.negligible,
        more_repeats=more_seeds,
        repeats=len(evidence.losses[leader]),
        sequential=True,
        more_runs=None if more_seeds is None else more_seeds * (1 + len(doubted)),
        leads={
            name: Lead(versus.lead, least[name], float(np.median(versus.errors)) * math.sqrt(versus.seeds))
            for name, versus in comparisons.items()
        },
    )
    if not doubted or not by_seeds:
        return verdict, "tuning" if doubted else None
    is_untuned = any(evidence.tuners[name].headroom.mean() > np.median(comparisons[name].errors) for name in doubted)
    return verdict, "both" if is_untuned else "seeds"


def _more_seeds(comparison: Comparison, rival: Tuner, policy: Policy) -> int | None:
    """Estimate how many more seeds would settle this rival, if the lead stays and the headroom shrinks."""
    error = float(np.median(comparison.errors)) if policy.evidence.noise.total_freedom else policy.noise
    headroom = float(rival.headroom.mean()) if rival.is_located else 0.0
    margin = -float(special.ndtri(policy.level / 4)) * error + 2 * headroom
    gap = max(comparison.lead, 0.0) + policy.negligible
    if margin > gap * math.sqrt(MOST_FORECAST_REPEATS / comparison.seeds):
        return None
    return max(math.ceil(comparison.seeds * ((margin / gap) ** 2 - 1)), 2) if gap else 2
