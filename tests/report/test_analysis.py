import copy
from math import log10

import numpy as np
import pytest

from steepest.analysis import analyse
from steepest.records import Dimension, Outcome, Run
from steepest.stats import judge


def by_hand(make_study, repeats, metric="accuracy"):
    """One optimizer whose trials, at rising rates, have these (validation, test) scores; None diverges."""
    study = make_study({"adam": 0.1}, repeats=len(repeats), trials=len(repeats[0]), metric=metric)
    study.runs = [
        Run("adam", repeat, trial, {"lr": 0.002 * 2**trial}, Outcome("ok", *scores) if scores else Outcome("diverged"))
        for repeat, trials in enumerate(repeats)
        for trial, scores in enumerate(trials)
    ]
    study.untrained = [Outcome("ok", 0.1, 0.11 + repeat / 100) for repeat in range(len(repeats))]
    return study


TRIALS = [[(0.7, 0.9), (0.8, 0.6), (0.8, 0.99)], [None, (0.5, 0.4), (0.6, 0.7)], [None, None, None]]


def test_a_score_is_the_test_result_of_the_first_best_trial_on_validation(make_study):
    (adam,) = analyse(by_hand(make_study, TRIALS)).standings
    assert adam.scores == [0.6, 0.7, 0.13]
    assert (adam.diverged, len(adam.kept)) == (4, 2)


def test_a_loss_is_tuned_downwards(make_study):
    assert analyse(by_hand(make_study, TRIALS, "loss")).standings[0].scores == [0.9, 0.4, 0.13]


def test_the_budget_curve_is_the_study_cut_to_its_first_trials(make_study):
    budget = analyse(by_hand(make_study, TRIALS)).standings[0].finding.score_by_trials
    assert np.array(budget) * 3 == pytest.approx([0.9 + 0.12 + 0.13, 0.6 + 0.4 + 0.13, 0.6 + 0.7 + 0.13])


def test_the_order_of_the_records_does_not_matter(make_study):
    study = make_study()
    backwards = copy.copy(study)
    backwards.runs = study.runs[::-1]
    for one, other in zip(analyse(study).standings, analyse(backwards).standings, strict=True):
        assert (one.scores, one.finding.settings) == (other.scores, other.finding.settings)


def test_tuning_never_sees_the_test_metric(make_study):
    study = make_study(best_lr=0.2)

    def choices():
        standings = analyse(study).standings
        return {
            own.name: (own.finding.settings, own.finding.edges, [run.trial for run in own.kept]) for own in standings
        }

    before = choices()
    for run in study.runs:
        run.outcome.test, run.outcome.test_loss = 1 - run.outcome.test, -run.outcome.test_loss
    assert choices() == before


def test_the_recommendation_is_nearer_the_true_best_than_the_single_best_run(make_study):
    pooled, single = [], []
    for seed in range(40):
        study = make_study({"adam": 0.1}, repeats=10, trials=8, noise=0.005, seed=seed)
        pooled.append(abs(log10(analyse(study).standings[0].finding.settings["lr"] / 0.01)))
        single.append(abs(log10(max(study.runs, key=lambda run: run.outcome.val).hyperparameters["lr"] / 0.01)))
    assert np.mean(pooled) < 0.75 * np.mean(single)


def test_a_rate_that_sometimes_diverges_is_not_recommended(make_study):
    repeats = [[(0.90, 0.9), (0.92, 0.9)], [(0.90, 0.9), (0.93, 0.9)], [(0.90, 0.9), None]]
    assert analyse(by_hand(make_study, repeats)).standings[0].finding.settings == {"lr": 0.002}


@pytest.mark.parametrize(
    ("tried", "high", "shown"), [(0.0123456, 1, 0.0123), (0.99987654, 1, 0.999877), (0.12399, 0.12399, 0.12399)]
)
def test_rounding_keeps_a_setting_meaningful_and_in_range(make_study, tried, high, shown):
    study = by_hand(make_study, [[(0.9, 0.9)]])
    study.contenders[0].space = {"beta": Dimension("uniform", 0, high)}
    study.runs[0].hyperparameters = {"beta": tried, "eps": 1.23456e-8}
    assert analyse(study).standings[0].finding.settings == {"beta": shown, "eps": 1.23456e-8}


@pytest.mark.parametrize(("best_lr", "edges"), [(0.01, []), (0.5, [("high", 0.1)]), (1e-4, [("low", 0.001)])])
def test_a_best_rate_outside_the_range_is_flagged(make_study, best_lr, edges):
    for standing in analyse(make_study(trials=8, best_lr=best_lr)).standings:
        assert [(edge.side, edge.bound) for edge in standing.finding.edges] == edges


def test_the_last_of_several_numeric_choices_is_an_edge(make_study):
    study = by_hand(make_study, [[(0.1, 0), (0.2, 0), (0.3, 0)]] * 3)
    study.contenders[0].space = {"lr": Dimension("list", choices=[0.002, 0.004, 0.008])}
    assert [(edge.side, edge.bound) for edge in analyse(study).standings[0].finding.edges] == [("high", 0.008)]


def test_one_failed_run_takes_its_optimizer_out_of_the_verdict(make_study):
    study = make_study()
    study.runs[0].outcome = Outcome("failed", error="boom")
    analysis = analyse(study)
    adam = analysis.standings[-1]
    assert (adam.name, adam.scores, adam.finding.settings) == ("adam", [], None)
    assert analysis.verdict.winner == "momentum"


@pytest.mark.parametrize(("trials", "judged"), [([7], True), ([5, 6, 7], True), ([4, 5, 6, 7], False), ([3], False)])
def test_only_refusing_the_pilots_highest_rates_is_forgiven(make_study, trials, judged):
    study = make_study()
    for trial in trials:
        study.pilot[trial].outcome = Outcome("failed", error="boom")
    assert ("adam" in analyse(study).verdict.shortlist) == judged


def test_the_verdict_is_judges_with_the_studys_options(make_study):
    analysis = analyse(make_study(baseline="sgd", sequential=True))
    scores = {standing.name: standing.scores for standing in analysis.standings}
    assert analysis.verdict == judge(scores, sequential=True, baseline="sgd", resolution=1 / 1000)
