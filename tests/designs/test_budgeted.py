"""The budgeted design, on made-up tasks whose truth is known, through the public `Study`."""

import json
import math
import re
from collections import Counter
from pathlib import Path
from runpy import run_path

import numpy as np
import pytest
from scipy import stats

from steepest import Contender, SteepestError, Study
from steepest.records import UNTRAINED, Outcome
from steepest.seeds import derive
from steepest.study.designs.base import Search
from steepest.study.designs.budgeted import Budgeted, detectable_gap, rates, smallest_budget

ROOT = Path(__file__).parents[2]
TOPS = {"adam": 0.9, "nadam": 0.88, "lion": 0.8}


def noise(run, *purpose):
    return np.random.default_rng(derive(run.seed, run.name, *purpose)).normal()


def hill(tops=TOPS, best=1e-2, spread=0.005):
    """A slow rise to the best rate, and a cliff beyond it."""

    def train(run):
        past = math.log10(run.settings["lr"] / best)
        if past > 1.2:
            return math.nan
        mean = 0.1 + (tops[run.name] - 0.1) / (1 + 0.1 * past**2 * (3 if past > 0 else 1) + 0.03 * past**4)
        return {split: mean + spread * noise(run, split) for split in ("val", "test")}

    return train


def conduct(optimizers, train, **options):
    study, made = Study(optimizers, **options), []
    while runs := study.ask():
        made += runs
        for run in runs:
            score = train(run)
            study.tell_together([run], [score]) if isinstance(score, Outcome) else study.tell(run, score)
    return study.results(), made


def drive(design, train):
    rounds, made, outcomes = design.rounds(), [], None
    try:
        while True:
            made += (runs := rounds.send(outcomes))
            outcomes = [Outcome("ok", None, train(run)) for run in runs]
    except StopIteration:
        return [(run.name, run.stage, run.seed, run.settings) for run in made]


def fixed(names):
    return [Contender(name, "adam", fixed={"lr": 0.01}) for name in names]


@pytest.mark.parametrize("best", [1e-5, 1e-3, 1e-2, 1.0])
def test_the_best_rate_is_found_wherever_it_lies(best):
    results, _ = conduct(list(TOPS), hill(best=best), runs=36)
    assert results.verdict.winner == "adam"
    assert abs(math.log10(results.recommended["adam"]["lr"] / best)) < 0.35


@pytest.mark.parametrize("runs", [18, 19, 23, 31, 60])
def test_everyone_gets_the_same_effort_and_then_fresh_paired_seeds_within_the_budget(runs):
    results, made = conduct(list(TOPS), hill(dict.fromkeys(TOPS, 0.9)), runs=runs)
    tuning, confirming = ([run for run in made if run.stage == stage] for stage in ("tune", "confirm"))
    assert made == tuning + confirming
    assert len(made) <= runs
    assert len(set(Counter(run.name for run in tuning).values())) == 1
    assert {run.seed for run in tuning}.isdisjoint(run.seed for run in confirming)
    assert len({(run.repeat, run.seed) for run in confirming}) == len({run.seed for run in confirming})
    assert all(run.settings == results.recommended[run.name] for run in confirming)
    assert min(Counter(run.name for run in confirming).values()) >= 3


def test_one_whose_curve_is_unlike_the_others_is_tuned_by_its_own_runs():
    tops = {f"o{index}": 0.9 for index in range(10)}

    def train(run):
        past = math.log10(run.settings["lr"] / (0.5 if run.name == "sgd" else 0.03))
        width = 0.5 if past > 0 else 1.1 if run.name == "sgd" else 2.2
        return 0.1 + 0.8 / (1 + 0.2 * (past / width) ** 2 + (past / width) ** 4) + 0.004 * noise(run)

    for seed in range(4):
        results, _ = conduct([*(Contender(name, "adam") for name in tops), "sgd"], train, runs=150, seed=seed)
        assert 0.15 < results.recommended["sgd"]["lr"] < 1


def test_a_stragglers_peak_is_sought_between_its_own_worse_runs():
    others = [{place: 0.92 - (place - 15 + shift) ** 2 / 4000 for place in (5, 12, 17, 20)} for shift in (-1, 0, 1) * 4]
    straggler = rates.locate([*others, {20: 0.1, -22: 0.08, 13: 0.19, -8: 0.33}])[-1]
    assert -22 < straggler.place.min() <= straggler.place.max() < 13


def test_a_clear_winner_ends_the_study_early():
    results, made = conduct(list(TOPS), hill(spread=0.001), runs=90)
    assert (results.verdict.winner, results.verdict.more_runs) == ("adam", 0)
    assert len(made) < 60


def test_the_order_of_the_optimizers_decides_nothing():
    forwards, backwards = (conduct(list(TOPS)[::step], hill(), runs=30)[0] for step in (1, -1))
    assert forwards.recommended == backwards.recommended


def test_tuning_never_reads_the_test_score():
    def lying(run):
        score = hill()(run)
        return score | {"test": -score["test"]} if run.stage == "tune" and isinstance(score, dict) else score

    assert conduct(list(TOPS), lying, runs=30)[0].verdict == conduct(list(TOPS), hill(), runs=30)[0].verdict


def test_each_larger_budget_replays_the_runs_before_and_adds_only_seeds():
    searches = [Search(name, {}, {}, 1e-3) for name in "abc"]

    def runs(*budgets):
        design = Budgeted(searches, budgets, higher_is_better=True, seed=1)
        return drive(design, lambda run: noise(run) / 5 - math.log10(run.settings["lr"] / 0.01) ** 2)

    first, second, third = runs(25), runs(25, 41), runs(25, 41, 70)
    assert len(first) <= 25 < len(second) <= 41 < len(third) <= 70
    assert (second[: len(first)], third[: len(second)]) == (first, second)
    assert {stage for _, stage, _, _ in third[len(first) :]} == {"confirm"}


def test_the_untrained_model_is_scored_on_each_confirming_seed_outside_the_budget():
    searches = [Search(name, {}, {"lr": 1}, None) for name in "ab"]
    made = drive(Budgeted(searches, [10], higher_is_better=True, seed=0, untrained=True), noise)
    seeds = {name: [seed for each, _, seed, _ in made if each == name] for name in ("a", "b", UNTRAINED)}
    assert seeds["a"] == seeds["b"] == seeds[UNTRAINED]
    assert len(seeds["a"]) == 5


def test_a_budget_too_small_is_refused_with_the_smallest_that_works():
    with pytest.raises(SteepestError, match="smallest that works is 15 runs"):
        Study(["adam", "sgd", *fixed("a")], runs=14)
    assert conduct(["adam", "sgd", *fixed("a")], noise, runs=15)[0].verdict is not None
    assert smallest_budget([Search("a", {"lr": [1, 2]}, {}, None), Search("b", {"lr": [1]}, {}, None)]) == 8


def test_the_gap_that_is_said_to_be_detectable_usually_is():
    searches = [Search(name, {}, {"lr": 1}, None) for name in "ab"]
    gap = detectable_gap(searches, 16)
    studies = [
        conduct(fixed("ab"), lambda run: noise(run) + gap * (run.name == "a"), runs=16, seed=s) for s in range(60)
    ]
    assert 0.65 < np.mean([results.verdict.winner == "a" for results, _ in studies]) < 0.95


@pytest.mark.parametrize(
    ("space", "found"),
    [
        (stats.loguniform(1e-4, 1e-1), pytest.approx(1e-2, rel=0.7)),
        (stats.loguniform(1e-5, 3e-4), pytest.approx(3e-4)),
        (stats.uniform(0, 1e-3), pytest.approx(1e-3)),
        (stats.uniform(0.01, 0.001), pytest.approx(0.0105, rel=0.05)),
        ([1e-4, 1e-3, 1e-2, 1.0], 1e-2),
        (np.geomspace(1e-6, 1, 25), pytest.approx(1e-2, rel=0.9)),
    ],
)
def test_a_given_range_is_kept_to(space, found):
    results, made = conduct([Contender("adam", "adam", space={"lr": space})], hill(spread=0.001), runs=15)
    low, high = space.support() if hasattr(space, "support") else (min(space), max(space))
    assert all(low <= run.settings["lr"] <= high for run in made)
    assert results.recommended["adam"]["lr"] == found


def test_other_settings_are_tuned_with_the_rate():
    def train(run):
        decay, warmup = run.settings["weight_decay"], run.settings["warmup"]
        score = hill(spread=0.001)(run)
        return score["val"] + 0.02 * min(decay / 0.1, 1) + 0.1 * warmup if isinstance(score, dict) else score

    settings = conduct(["adam", "nadam"], train, runs=60, tune=["lr", "weight_decay", "warmup"])[0].recommended["adam"]
    assert settings["weight_decay"] >= 0.1
    assert settings["warmup"] >= 0.1
    assert 0.003 < settings["lr"] < 0.03


def test_a_loss_may_span_decades_and_blow_up():
    def train(run):
        past = math.log10(run.settings["lr"] / 0.03)
        return 10 ** (30 * past if past > 0.7 else -8 / (1 + past**2) + 0.05 * noise(run) + (run.name == "nadam"))

    results, _ = conduct(["adam", "nadam"], train, runs=24, higher_is_better=False)
    assert results.verdict.winner == "adam"
    assert 0.015 < results.recommended["adam"]["lr"] < 0.06


def test_a_plateau_of_tied_scores_is_a_tie_with_no_false_certainty():
    results, _ = conduct(list(TOPS), lambda run: 1.0 if 1e-4 < run.settings["lr"] < 0.1 else 0.5, runs=30)
    assert all(1e-4 < settings["lr"] < 0.1 for settings in results.recommended.values())
    assert (results.verdict.winner, len(results.verdict.shortlist)) == (None, 3)
    assert results.verdict.regret > 0


def test_thirty_optimizers_get_a_verdict():
    tops = {f"o{index}": 0.9 - index / 200 for index in range(30)}
    results, made = conduct([Contender(name, "adam") for name in tops], hill(tops, spread=0.002), runs=300)
    assert results.verdict.leader == "o0"
    assert len(made) <= 300
    assert len(results.verdict.shortlist) < 15


def test_one_that_always_diverges_is_beaten_though_there_is_no_untrained_model():
    results, _ = conduct(["adam", "nadam"], lambda run: hill()(run) if run.name == "adam" else math.nan, runs=24)
    assert results.verdict.winner == "adam"
    assert "nadam diverged in" in str(results)
    assert list(results.recommended) == ["adam"]


@pytest.mark.parametrize("size", [{"runs": 12}, {"repeats": 6, "trials": 0}])
def test_a_repeat_that_is_undefined_for_everyone_does_not_cost_the_verdict(size):
    def train(run):
        return Outcome("undefined") if run.repeat == 1 else (run.name == "a") + noise(run) / 100

    results, _ = conduct(fixed("ab"), train, **size)
    assert results.verdict.winner == "a"
    assert "undefined for everyone in 1 repeat" in str(results)
    assert "diverged" not in str(results)


def test_a_metric_that_is_never_defined_ends_the_study():
    results, made = conduct(["adam", "sgd"], lambda run: Outcome("undefined"), runs=200)
    assert "the metric was undefined" in str(results)
    assert len(made) < 40


@pytest.mark.parametrize(
    ("fails", "judged"),
    [
        (lambda run: run.settings["lr"] > 0.02, True),
        (lambda run: True, False),
        (lambda run: run.stage == "confirm" and run.repeat == 2, False),
    ],
)
def test_only_refusing_the_highest_rates_is_forgiven(fails, judged):
    def train(run):
        return Outcome("failed", error="boom") if run.name == "nadam" and fails(run) else hill()(run)

    results, _ = conduct(list(TOPS), train, runs=36)
    assert results.verdict.leader == "adam"
    assert ("nadam" in results.recommended) == judged
    assert ("Not judged: nadam" in str(results)) != judged


def test_the_report_gives_the_gain_over_the_baseline_and_the_untouched_script(tmp_path):
    field, tops = ["adam", "nadam", *fixed(["untouched"])], {"adam": 0.9, "nadam": 0.88, "untouched": 0.85}
    results, made = conduct(field, hill(tops, spread=0.001), runs=36, baseline="nadam", out=tmp_path)
    text = " ".join(str(results).split())
    gain, least = re.search(
        r"gains (\S+) over the baseline, nadam; with 95% confidence, at least (\S+)\.", text
    ).groups()
    assert 0 < float(least) < float(gain) == pytest.approx(0.02, abs=0.004)
    assert "over your untouched script" in text
    assert "about the settings found" in text
    assert results.verdict.gaps["adam"].low > 0
    results.save()
    saved = json.loads((tmp_path / "results.json").read_text())
    assert [run["stage"] for run in saved["runs"]] == [run.stage for run in made]


def test_the_runs_that_are_said_to_settle_it_often_do():
    def train(run):
        return 10 + noise(run) + 0.8 * (run.name == "a")

    settled = []
    for seed in range(30):
        first = conduct(fixed("abc"), train, runs=15, seed=seed)[0].verdict
        if first.more_runs and first.more_runs < 200:
            searches = [Search(name, {}, {}, None) for name in "abc"]
            budget = 15 + first.more_runs
            made = drive(Budgeted(searches, [15, budget, 10 * budget], higher_is_better=True, seed=seed), train)
            settled.append(len(made) <= 2 * budget)
    assert np.mean(settled) > 0.5


@pytest.mark.skipif(not (ROOT.parent / "shared" / "sweeps").exists(), reason="needs the recorded sweeps")
def test_its_advice_on_real_sweeps_is_close_to_the_best():
    benchmark = run_path(str(ROOT / "benchmarks" / "designs.py"))
    sweeps = benchmark["load"](ROOT.parent / "shared" / "sweeps")
    means = benchmark["measure"](benchmark["budgeted"], sweeps, ["adam", "muon"], 16, 2)
    assert means["mean regret"] < 0.35
    assert means["named"] > 0.65
