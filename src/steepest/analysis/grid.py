"""A grid's runs, reduced to a score for each repeat: tuned on validation within it, and scored on the test data."""

import numpy as np

from steepest.analysis.confirming import score_of, worse_than_all
from steepest.analysis.curves import mean_curve
from steepest.analysis.standing import Standing
from steepest.analysis.tuning import best_so_far, find_edges, recommend
from steepest.records import Outcome, Run, StudyRecord
from steepest.stats import FEWEST_REPEATS, Verdict, judge, resolution_of


def assess_grid(study: StudyRecord, standings: list[Standing]) -> tuple[Verdict | None, int]:
    """Score the standings. Returns the verdict, and how many repeats were left out as having no score for anyone."""
    higher = study.task.higher_is_better
    undefined = {run.repeat for run in study.runs if run.outcome.status == "undefined"}
    void = undefined - {run.repeat for run in study.runs if run.outcome.status == "ok"}
    starts = study.untrained or [Outcome("undefined")] * study.complete_repeats
    untrained = {repeat: outcome for repeat, outcome in enumerate(starts) if repeat not in void}
    found = [score for run in study.runs if (score := score_of(run.outcome)) is not None]
    floor = worse_than_all(found, higher)
    for each in standings:
        repeats: dict[int, list[Run]] = {repeat: [] for repeat in untrained}
        for run in sorted(each.runs, key=lambda run: run.trial):
            repeats.get(run.repeat, []).append(run)
        if any(run.outcome.status == "failed" for run in each.runs) or (repeats and _pilot_is_spoilt(each.pilot)):
            each.disqualify()
        elif not all(repeats.values()):
            each.not_judged = "no runs in some repeats"
        elif repeats:
            _score(each, study, list(repeats.values()), list(untrained.values()), floor)
    scores = {each.name: each.scores for each in standings if each.scores}
    if not scores or len(untrained) < FEWEST_REPEATS:
        return None, len(void)
    baseline = study.baseline if study.baseline in scores else None
    resolution = study.task.known_resolution or resolution_of(found, study.task.examples.get("test"))
    return judge(scores, higher, sequential=study.sequential, baseline=baseline, resolution=resolution), len(void)


def _pilot_is_spoilt(pilot: list[Run]) -> bool:
    """An optimizer may fairly refuse the pilot's highest rates. Any other failure may have put its range wrong."""
    failed = [run.outcome.status == "failed" for run in sorted(pilot, key=lambda run: run.trial)]
    return any(failed) and (failed != sorted(failed) or 2 * sum(failed) >= len(failed))


def _score(
    standing: Standing, study: StudyRecord, repeats: list[list[Run]], untrained: list[Outcome], floor: float | None
) -> None:
    sign = study.task.sign
    tunings = [best_so_far(trials, sign) for trials in repeats]
    starts = [score_of(outcome) for outcome in untrained]
    tests = np.array(
        [
            [score_of(run.outcome) if run else floor if start is None else start for run in tuning]
            for tuning, start in zip(tunings, starts, strict=True)
        ],
        dtype=float,
    )
    if np.isnan(tests[:, -1]).any():
        standing.not_judged = "every run diverged in a repeat whose untrained model has no score either"
        return
    standing.take_scores(tests[:, -1].tolist(), starts, study.task, study.sequential)
    standing.budget = mean_curve([(range(1, len(row) + 1), row) for row in tests])
    standing.kept = [tuning[-1] for tuning in tunings if tuning[-1] is not None]
    standing.undefined_repeats = sum(
        tuning[-1] is None and any(run.outcome.status == "undefined" for run in trials)
        for tuning, trials in zip(tunings, repeats, strict=True)
    )
    if standing.kept:
        space = standing.facts.space
        standing.recommended = recommend(repeats, standing.kept, space, sign, untrained[0].val)
        if len(repeats[0]) > 2:  # the better of two trials is always towards one end
            standing.edges = find_edges(standing.kept, standing.recommended, space, len(repeats[0]))
