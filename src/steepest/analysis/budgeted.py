"""A budgeted study's runs, reduced to a score for each confirming seed and judged as its design judged them."""

from steepest.analysis.confirming import confirmed
from steepest.analysis.standing import Standing
from steepest.analysis.tuning import edges_of
from steepest.records import StudyRecord
from steepest.stats import StagedTest, Verdict


def assess_budgeted(study: StudyRecord, standings: list[Standing]) -> tuple[Verdict | None, int]:
    """Score the standings. Returns the verdict, and how many seeds were left out as having no score for anyone."""
    design, higher = study.design, study.task.higher_is_better
    runs = {}
    for each in standings:
        confirming = {run.repeat: run for run in each.runs if run.stage == "confirm"}
        if each.name in design["broken"] or any(run.outcome.status == "failed" for run in confirming.values()):
            each.disqualify()
        elif each.name in design["shares"]:
            runs[each.name] = confirming
            each.recommended = design["settings"][each.name]
            each.edges = edges_of(each.recommended or {}, each.facts.space)
    outcomes = {name: {repeat: run.outcome for repeat, run in each.items()} for name, each in runs.items()}
    untrained = dict(enumerate(study.untrained))
    found = confirmed(outcomes, untrained, higher, design["resolution"], design["test_examples"])
    for each in standings:
        if scores := found.scores.get(each.name):
            scored = [runs[each.name][repeat] for repeat in found.repeats[: len(scores)]]
            each.kept = [run for run in scored if run.outcome.status == "ok"]
            each.undefined_repeats = sum(run.outcome.status == "undefined" for run in scored)
            starts = [untrained[run.repeat].test if run.repeat in untrained else None for run in scored]
            each.take_scores(scores, starts, study.task, sequential=False)
            each.recommended = each.recommended if each.kept else None
    test = StagedTest(design["shares"], design["horizon"], higher, study.baseline) if runs else None
    return found.verdict(test) if test else None, len(found.void)
