"""The summary of a study in release 0.2's two-stage design, judged as that design judged it."""

from collections.abc import Mapping
from statistics import fmean

import numpy as np

from steepest.analysis.scores import score_of, worse_than_all
from steepest.analysis.tuning import edges_of
from steepest.records import Outcome, StudyRecord
from steepest.stats import FEWEST_REPEATS, mean_interval, resolution_of
from steepest.study.storage.release_0_2.staged import StagedTest
from steepest.summary import Finding, Summary

_METHOD = (
    "Each optimizer was tuned by Bayesian search on one seed, and then trained on fresh seeds with its settings fixed. "
    "Scores were compared by one-sided, group-sequential paired t-tests, with an error rate of 0.05 divided among the "
    "optimizers (weighted Bonferroni)."
)
_SCOPE = (
    "This verdict of release 0.2 is about the settings found, and does not allow for more tuning. It assumes that the "
    "seeds show the failures that occur. A new call of compare cannot reuse these runs."
)


def summarize_budgeted(study: StudyRecord) -> Summary:
    """Return the verdict and the findings that release 0.2 gave for these runs."""
    design, higher = study.design, study.task.higher_is_better
    findings, outcomes = {}, {}
    for facts in study.contenders:
        own = {run.repeat: run.outcome for run in study.runs if (run.optimizer, run.stage) == (facts.name, "confirm")}
        has_failed = facts.name in design["broken"] or any(outcome.status == "failed" for outcome in own.values())
        findings[facts.name] = Finding(not_judged="its runs failed" if has_failed else None)
        if facts.name in design["shares"] and not has_failed:
            outcomes[facts.name], findings[facts.name] = own, Finding(design["settings"][facts.name])
    repeats, paired = _paired_scores(outcomes, dict(enumerate(study.untrained)), higher)
    for facts in study.contenders:
        if scores := paired.get(facts.name):
            settings = design["settings"][facts.name]
            interval = mean_interval(np.array(scores)) if len(scores) >= FEWEST_REPEATS else None
            has_finished = any(outcome.status == "ok" for outcome in outcomes[facts.name].values())
            low, high = design.get("rate_limits", {}).get(facts.name, (None, None))
            findings[facts.name] = Finding(
                settings=settings if has_finished else None,
                score=interval.mean if interval else fmean(scores),
                interval=interval,
                scores=dict(zip(repeats, scores, strict=False)),
                lr_bracket=(low, high),
                edges=edges_of(settings or {}, facts.space),
            )
    verdict = None
    if min(map(len, paired.values()), default=0) >= FEWEST_REPEATS:
        found = [score for own in outcomes.values() for run in own.values() if (score := score_of(run)) is not None]
        resolution = design["resolution"] or resolution_of(found, design["test_examples"])
        verdict = StagedTest(design["shares"], design["horizon"], higher, study.baseline).judge(paired, resolution)
    return Summary(
        findings,
        verdict,
        spent=len(study.runs),
        budget=design["budgets"][-1],
        has_ended=design["ended"],
        method=_METHOD,
        scope=_SCOPE,
    )


def _paired_scores(
    outcomes: Mapping[str, Mapping[int, Outcome]], untrained: Mapping[int, Outcome], higher_is_better: bool
) -> tuple[list[int], dict[str, list[float]]]:
    """Return the repeats that count, and each optimizer's scores. A run with none counts as the untrained model."""
    ran = sorted({repeat for own in outcomes.values() for repeat in own})
    void = [r for r in ran if all(own[r].status == "undefined" for own in outcomes.values() if r in own)]
    repeats = [repeat for repeat in ran if repeat not in void]
    found = [(r, score) for own in outcomes.values() for r in own if (score := score_of(own[r])) is not None]
    # From the first repeats alone, so that later runs do not move earlier scores.
    early = [score for repeat, score in found if repeat in repeats[:FEWEST_REPEATS]]
    floor = worse_than_all(early or (score for _, score in found), higher_is_better)
    scores: dict[str, list[float]] = {name: [] for name in outcomes}
    for name, own in outcomes.items():
        for repeat in repeats:
            if repeat not in own:
                break
            candidates = score_of(own[repeat]), score_of(untrained[repeat]) if repeat in untrained else None, floor
            if (score := next((value for value in candidates if value is not None), None)) is None:
                break
            scores[name].append(score)
    return repeats, scores
