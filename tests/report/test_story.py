"""The words, the table and the chart say the same."""

import numpy as np
import pytest

from steepest.records import Outcome
from steepest.report.study import full_page
from steepest.report.tables import ranking_table
from steepest.results import Suite


def told(results):
    return " ".join(str(results).split())


def test_the_shortlist_comes_first_and_a_low_score_on_it_is_explained(make_study, results_of):
    study = make_study({"adam": 0.06, "nadam": 0.07, "wild": 0.08}, noise=0.0005)
    for run in study.runs:
        run.outcome.test += (run.optimizer == "wild") * (run.repeat - 2) * 0.02
    results = results_of(study)
    rows = [[cell.text for cell in row[:2]] for row in ranking_table(results.analysis).cells[1:]]
    assert rows == [["adam", "leader"], ["wild", "shortlist"], ["nadam", "beaten"]]
    assert "wild scored worse than nadam, which is beaten, but varied too much" in told(results)


def test_a_budgeted_study_can_be_told_after_any_run(make_budgeted, results_of):
    states = [results_of(make_budgeted(told=count, baseline="sgd")) for count in range(0, 30)]
    for results in states:
        assert ("No verdict" in told(results)) == (results.verdict is None)
        assert full_page(results.analysis).sections
    assert states[0].verdict is None is not states[-1].verdict


@pytest.mark.parametrize("metric", ["accuracy", "share right"])
def test_tied_scores_have_the_same_floor_under_any_name(make_study, results_of, metric):
    study = make_study({"adam": 0.1, "sgd": 0.1}, repeats=3, trials=0)
    study.task.metric = metric
    for run in study.runs:
        run.outcome = Outcome("ok", None, float(np.float32(0.5 + run.repeat / 100)))
    assert results_of(study).verdict.regret == pytest.approx(4.3027 / 3**0.5 / 1000, rel=1e-4)


def test_training_speedups_are_named_with_the_reasons_against_the_others(make_study, results_of):
    study = make_study(trials=0)
    study.task.ways = {"stacks": "", "workers": "there is one core"}
    study.runs[0].outcome.ways = ["stacks"]
    assert "Training speed-ups used: stacks (1 of 15 runs). Not used: workers (there is one core)." in told(
        results_of(study)
    )


def test_a_suite_of_budgeted_studies_is_ranked_on_the_seeds_that_everyone_was_sure_to_get(make_budgeted, results_of):
    tasks = {f"task {seed}": results_of(make_budgeted(seed=seed)) for seed in range(8)}
    assert max(results.analysis.repeats for results in tasks.values()) > 3
    verdict = Suite(tasks, "suite").verdict
    assert (verdict.winner, verdict.repeats) == ("adam", 3)
