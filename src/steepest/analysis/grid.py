"""Summarizes a grid. Each repeat tunes on validation data, and gives one score on the test data."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from steepest.analysis.scores import score_of, worse_than_all
from steepest.analysis.standing import by_optimizer
from steepest.analysis.tuning import best_so_far, edges_of, is_number, recommend
from steepest.analysis.words import count, listing
from steepest.records import ContenderFacts, Outcome, Run, StudyRecord
from steepest.stats import FEWEST_REPEATS, Verdict, judge, mean_interval, resolution_of
from steepest.summary import Finding, Summary


def summarize_grid(study: StudyRecord, ahead: Sequence[Run] = ()) -> Summary:
    """Score and judge a grid's complete repeats. Of the runs `ahead` of those, only failures count."""
    task, runs, pilots = study.task, by_optimizer(study.runs), by_optimizer(study.pilot)
    # A repeat in which the metric was undefined for every optimizer counts for none of them.
    void = {run.repeat for run in study.runs if run.outcome.status == "undefined"}
    void -= {run.repeat for run in study.runs if run.outcome.status == "ok"}
    starts = study.untrained or [Outcome("undefined")] * study.complete_repeats
    untrained = {repeat: outcome for repeat, outcome in enumerate(starts) if repeat not in void}
    measured = [score for run in study.runs if (score := score_of(run.outcome)) is not None]
    floor = worse_than_all(measured, task.higher_is_better)
    failures = Counter(run.optimizer for run in (*study.runs, *ahead) if run.outcome.status == "failed")

    findings = {}
    for facts in study.contenders:
        pilot_failed = [run.outcome.status == "failed" for run in sorted(pilots[facts.name], key=lambda run: run.trial)]
        if failures[facts.name] or (untrained and _pilot_is_spoilt(pilot_failed)):
            failed = failures[facts.name] + sum(pilot_failed)
            findings[facts.name] = Finding(not_judged="a run failed" if failed == 1 else f"{failed:,} runs failed")
        else:
            findings[facts.name] = _finding(study, facts, runs[facts.name], untrained, floor)

    scores = {name: list(finding.scores.values()) for name, finding in findings.items() if finding.scores}
    verdict = None
    if scores and len(untrained) >= FEWEST_REPEATS:
        verdict = judge(
            scores,
            task.higher_is_better,
            sequential=study.sequential,
            baseline=study.baseline if study.baseline in scores else None,
            resolution=task.known_resolution or resolution_of(measured, task.examples.get("test")),
        )
    return Summary(
        findings,
        verdict,
        spent=len(study.pilot) + len(study.runs),
        has_ended=study.complete_repeats >= study.planned_repeats,
        unit="repeat",
        size=_size(study),
        method=" ".join([*_describe_tuning(study, len(untrained)), _describe_tests(verdict, len(scores))]),
        scope=_scope(study),
        notes=list(_notes(study, ahead, list(scores), len(void))),
    )


def _pilot_is_spoilt(failed: list[bool]) -> bool:
    """An optimizer may refuse the pilot's highest learning rates. Any other failure may have put its range wrong."""
    return any(failed) and (failed != sorted(failed) or 2 * sum(failed) >= len(failed))


def _finding(
    study: StudyRecord, facts: ContenderFacts, runs: list[Run], untrained: Mapping[int, Outcome], floor: float | None
) -> Finding:
    """A repeat with no finished run scores as its untrained model, or else as `floor`."""
    if not untrained:
        return Finding()
    repeats: dict[int, list[Run]] = {repeat: [] for repeat in untrained}
    for run in sorted(runs, key=lambda run: run.trial):
        repeats.get(run.repeat, []).append(run)
    if not all(repeats.values()):
        return Finding(not_judged="no runs in some repeats")

    rows, kept = [], []
    for repeat, trials in repeats.items():
        start, bests = score_of(untrained[repeat]), best_so_far(trials, study.task.sign)
        rows.append([score_of(run.outcome) if run else floor if start is None else start for run in bests])
        if bests[-1] is not None:
            kept.append(bests[-1])
    table = np.array(rows, dtype=float)
    if np.isnan(table[:, -1]).any():
        return Finding(not_judged="every run diverged in a repeat whose untrained model has no score either")

    settings, edges = None, []
    if kept:
        untrained_val = next(iter(untrained.values())).val
        settings = recommend(list(repeats.values()), kept, facts.space, study.task.sign, untrained_val)
        if table.shape[1] > 2:  # The better of two trials is always towards one end, and few seldom get close to it.
            edges = edges_of(settings, facts.space, 1 / min(max(table.shape[1], 4), 8), kept)
    scores = table[:, -1].tolist()
    interval = mean_interval(np.array(scores), study.sequential) if len(scores) >= FEWEST_REPEATS else None
    return Finding(
        settings=settings,
        score=interval.mean if interval else float(np.mean(scores)),
        interval=interval,
        scores=dict(zip(repeats, scores, strict=True)),
        lr_bracket=_lr_bracket(kept),
        trials={run.repeat: run.trial for run in kept},
        edges=edges,
        score_by_trials=table.mean(axis=0).tolist(),
    )


def _lr_bracket(kept: list[Run]) -> tuple[float | None, float | None]:
    """Return the 95% interval of the geometric mean of the repeats' best learning rates."""
    bests = [lr for run in kept if is_number(lr := run.hyperparameters.get("lr")) and lr > 0]
    if len(bests) < FEWEST_REPEATS:
        return None, None
    _, low, high = np.exp(mean_interval(np.log(bests))).tolist()
    return low, high


def _size(study: StudyRecord) -> str:
    repeats = count(study.complete_repeats, "repeat")
    if study.complete_repeats < study.planned_repeats:
        repeats = f"{study.complete_repeats:,} of {count(study.planned_repeats, 'repeat')}"
    is_tuned = study.trials and (study.pilot or any(facts.space or facts.trials > 1 for facts in study.contenders))
    return f"{repeats}, {count(study.trials, 'trial') if is_tuned else 'no tuning'}"


def _scope(study: StudyRecord) -> str:
    text = "The verdict is about this task, data and budget, and assumes that the repeats show the failures that occur."
    if study.sequential:
        text += " The study was cut short, extended or is still running, so a stricter, sequential test was used."
    return text


def _notes(study: StudyRecord, ahead: Sequence[Run], scored: list[str], void: int) -> Iterator[str]:
    repeats = study.complete_repeats - void
    if len(scored) > 1 and repeats < FEWEST_REPEATS:
        yield f"A verdict needs {FEWEST_REPEATS} repeats of each optimizer, and this study has only {repeats}."
    if void:
        yield f"The metric was undefined for everyone in {count(void, 'repeat')}, which counts for none."
    finished = [run.outcome for run in study.runs if run.outcome.status == "ok"]
    has_trials = any(run.trial for run in study.runs)
    if has_trials and len(finished) > 5 and all(outcome.val in (None, outcome.test) for outcome in finished):
        yield "Each run had one score, so the best of a repeat's trials flatters a noisy optimizer."
    beyond = {run.optimizer for run in ahead}
    if study.complete_repeats == study.planned_repeats and (longer := [name for name in scored if name in beyond]):
        yield (
            f"Optimizers are ranked over the {count(repeats, 'repeat')} that all of them have. "
            f"There are more of {listing(longer, most=10)}."
        )


def _describe_tuning(study: StudyRecord, repeats: int) -> Iterator[str]:
    if pilots := Counter(run.optimizer for run in study.pilot):
        who = "each optimizer" if len(pilots) == len(study.contenders) else listing(list(pilots))
        yield (
            f"A pilot of {count(max(pilots.values()), 'run')} at learning rates a decade apart, scored on validation "
            f"data, set the range searched for {who}."
        )
    independent = f"{count(repeats, 'independent repeat')} (seed {study.seed})"
    if any(facts.space for facts in study.contenders):
        yield (
            f"In each of {independent}, every optimizer with settings to tune had {count(study.trials, 'trial')} at "
            "quasi-random points, and its score was the test result of the trial that was best on validation data. "
            "The recommended settings were chosen on the validation scores of all the repeats together."
        )
    else:
        yield f"No setting was tuned, and each optimizer was trained once in each of {independent}."
    yield "Within a repeat, all runs shared the data split, the initial weights and the order of batches."
    if diverged := sum(run.outcome.status == "diverged" for run in study.runs):
        yield (
            f"Of {count(len(study.runs), 'run')}, {diverged:,} diverged; a repeat in which all of an optimizer's runs "
            "did was scored as the untrained model, or else below all other scores."
        )


def _describe_tests(verdict: Verdict | None, optimizers: int) -> str:
    if verdict is None or optimizers < 2:
        return "No statistical test was made."
    tests = "anytime-valid paired t-tests (mixture martingales)" if verdict.sequential else "paired t-tests"
    text = (
        f"Scores were compared by one-sided {tests}: a winner had to beat every rival at level 0.025, the "
        f"shortlist used level 0.025/{optimizers - 1}, and the bound on the leader's regret 0.05/{optimizers}."
    )
    return f"{text} Gaps to the baseline have simultaneous 95% intervals (Bonferroni)." if verdict.gaps else text
