import json
from dataclasses import replace

import pytest

from steepest.records import Outcome
from steepest.results import Suite


@pytest.fixture
def suite_of(results_of, tmp_path):
    return lambda **studies: Suite({name: results_of(study, name) for name, study in studies.items()}, tmp_path)


def words(suite):
    return " ".join(str(suite).split())


def test_ranks_respect_each_tasks_direction(make_study, suite_of):
    suite = suite_of(one=make_study(), two=make_study(metric="loss", scale=1e6, seed=1))
    assert list(suite) == ["one", "two"]
    assert suite.summary["mean_rank"].tolist() == [1, 2, 3]
    assert suite.summary["two"].tolist() == suite["two"].summary["mean"].tolist()
    assert "adam is the overall winner" in words(suite)
    assert "paired t-tests on mean ranks over 5 repeats" in words(suite)


def test_winning_one_task_each_is_no_overall_win(make_study, suite_of):
    suite = suite_of(one=make_study({"a": 0.1, "b": 0.2}), two=make_study({"a": 0.5, "b": 0.1}))
    assert (suite["one"].verdict.winner, suite["two"].verdict.winner, suite.verdict.winner) == ("a", "b", None)
    assert "no clear overall winner" in words(suite)


@pytest.mark.parametrize(("repeats", "said"), [(0, "fewer than two optimizers"), (1, "only the 1 repeat that")])
def test_an_unfinished_task_withholds_the_verdict(make_study, suite_of, repeats, said):
    suite = suite_of(one=make_study(), two=make_study(repeats=repeats))
    suite.save()
    assert suite.verdict is None
    assert said in words(suite)


def test_an_optimizer_that_failed_or_was_absent_somewhere_is_not_ranked(make_study, suite_of):
    failing = make_study({"adam": 0.06, "momentum": 0.08, "sgd": 0.11, "extra": 0.01})
    failing.runs[0].outcome = Outcome("failed", error="boom")
    suite = suite_of(one=make_study(), two=failing)
    assert suite.overview.mean_ranks == {"momentum": 1, "sgd": 2}
    assert "on some task: adam and extra" in words(suite)


def test_one_interrupted_task_makes_the_verdict_sequential(make_study, suite_of):
    assert suite_of(one=make_study(), two=make_study(sequential=True)).verdict.sequential


def test_many_tasks_fit_a_terminal_and_are_saved(make_study, suite_of):
    suite = suite_of(**{f"fashion-mnist-cae{index}-denoising": make_study(trials=0, seed=index) for index in range(8)})
    suite.save()
    assert max(map(len, str(suite).splitlines())) <= 80
    assert all(name in str(suite) and name in suite.to_markdown() and name in suite.to_latex() for name in suite)
    document = json.loads((suite.folder / "results.json").read_text())
    assert (document["winner"], [task["folder"] for task in document["tasks"]]) == ("adam", list(suite))


def test_studies_with_uneven_seeds_are_combined_by_their_verdicts(saved, suite_of):
    winner = saved("adaptive-winner").study
    suite = suite_of(one=winner, two=winner)
    assert min(len(standing.scores) for standing in suite["one"].analysis.ranked) < 3
    assert (suite.verdict.winner, suite.summary["mean_rank"].tolist()) == ("adam", [1, 2, 3])

    mixed = suite_of(one=winner, two=saved("adaptive-tie").study)
    mixed.save()
    assert (mixed.verdict.leader, mixed.verdict.winner) == ("adam", None)
    assert "It is the winner on 1 of 2 tasks. No task's shortlist has sgd." in words(mixed)


def test_a_trend_needs_no_replicates_of_a_baseline_that_trails(saved, suite_of):
    points = {f"steps={steps}": replace(saved("script").study, axis="steps", value=steps) for steps in (100, 200)}
    suite = suite_of(**points)
    suite.save()
    assert "muon beats yours at every point" in words(suite)
    assert {path.stem for path in suite.folder.glob("figures/*")} == {"gaps", "rates"}
    assert not any("NaN" in path.read_text() for path in suite.folder.glob("figures/*"))


def test_equal_mean_ranks_are_told_as_a_tie(make_study, suite_of):
    suite = suite_of(one=make_study({"adam": 0.06, "sgd": 0.2}), two=make_study({"adam": 0.2, "sgd": 0.06}))
    assert "adam ranks best together with sgd, but" in words(suite)


def test_a_tie_along_an_axis_holds_at_any_point(make_study, suite_of):
    tie = make_study({"adam": 0.06, "sgd": 0.06}, baseline="sgd", axis="width")
    suite = suite_of(narrow=replace(tie, value=1), wide=replace(tie, value=2))
    assert "adam cannot be told from sgd at any point from narrow to wide." in words(suite)


def test_the_default_design_is_judged_by_its_verdicts_even_if_no_headroom_is_known(saved, suite_of):
    study = saved("adaptive-tie").study
    findings = {name: replace(finding, headroom=None) for name, finding in study.summary.findings.items()}
    study = replace(study, summary=replace(study.summary, findings=findings))
    assert "It is the winner on 0 of 2 tasks." in words(suite_of(one=study, two=study))
