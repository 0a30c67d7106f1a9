"""The summary of a study in release 0.2's two-stage design, judged as that design judged it."""

from statistics import fmean

from steepest.analysis.confirming import confirmed
from steepest.analysis.scores import score_interval
from steepest.analysis.tuning import edges_of
from steepest.records import StudyRecord
from steepest.stats import StagedTest
from steepest.summary import Finding, Summary

_METHOD = (
    "Each optimizer was tuned by Bayesian search on one seed, and then trained on fresh seeds with its settings fixed. "
    "Scores were compared by one-sided, group-sequential paired t-tests, with an error rate of 0.05 divided among the "
    "optimizers (weighted Bonferroni)."
)


def summarize_budgeted(study: StudyRecord) -> Summary:
    """The verdict and the findings that release 0.2 gave for these runs."""
    design, higher = study.design, study.task.higher_is_better
    findings, outcomes = {}, {}
    for facts in study.contenders:
        own = {run.repeat: run.outcome for run in study.runs if (run.optimizer, run.stage) == (facts.name, "confirm")}
        has_failed = facts.name in design["broken"] or any(outcome.status == "failed" for outcome in own.values())
        findings[facts.name] = Finding(not_judged="its runs failed" if has_failed else None)
        if facts.name in design["shares"] and not has_failed:
            outcomes[facts.name] = own
    found = confirmed(outcomes, dict(enumerate(study.untrained)), higher, design["resolution"], design["test_examples"])
    for facts in study.contenders:
        if scores := found.scores.get(facts.name):
            settings, interval = design["settings"][facts.name], score_interval(scores, study.task, sequential=False)
            has_finished = any(outcome.status == "ok" for outcome in outcomes[facts.name].values())
            low, high = design.get("rate_limits", {}).get(facts.name, (None, None))
            findings[facts.name] = Finding(
                settings=settings if has_finished else None,
                score=interval.mean if interval else fmean(scores),
                interval=interval,
                scores=dict(zip(found.repeats, scores, strict=False)),
                lr_bracket=(low, high),
                edges=edges_of(settings or {}, facts.space),
            )
    test = StagedTest(design["shares"], design["horizon"], higher, study.baseline) if outcomes else None
    return Summary(
        findings,
        found.verdict(test) if test else None,
        spent=len(study.runs),
        budget=design["budgets"][-1],
        has_ended=design["ended"],
        method=_METHOD,
    )
