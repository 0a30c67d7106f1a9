"""The default design, through `Study`, on curves whose truth is known."""

import math
import random
from functools import partial
from pathlib import Path
from runpy import run_path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.stats import loguniform

from steepest import Contender, SteepestError, Study

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
SD = 0.001


def bowl(best=2e-3, levels=None, short_best=None, sd=SD):
    """A loss that rises by six SDs at one octave from the best learning rate, and diverges at ten times that rate."""
    levels = levels or {"adamw": 2.0, "muon": 1.98}

    def loss(run):
        at = short_best if short_best and run.length < 1 else best
        noise = random.Random(f"{run.name} {run.seed} {run.settings} {run.length}").gauss(0, sd)
        if run.settings["lr"] > 10 * at:
            return math.nan
        return levels[run.name] + (1 - run.length) / 4 + 6 * SD * math.log2(run.settings["lr"] / at) ** 2 + noise

    return loss


def play(loss, optimizers=("adamw", "muon"), higher_is_better=False, **options):
    study, rounds = Study(list(optimizers), higher_is_better=higher_is_better, **{"runs": 20} | options), []
    while runs := study.ask():
        rounds.append(runs)
        for run in runs:
            study.tell(run, loss(run))
    results, runs = study.results(), [run for asked in rounds for run in asked]
    whole = [run for run in runs if run.length == 1]
    cost = sum(run.length for run in runs)
    findings = results.study.summary.findings
    return SimpleNamespace(**locals() | {"verdict": results.verdict, "recommended": results.recommended})


def octaves_off(played, name, best):
    return abs(math.log2(played.recommended[name]["lr"] / best))


@pytest.mark.parametrize("shorten", [False, True])
@pytest.mark.parametrize("best", [2e-5, 2e-3, 0.2])
def test_the_best_learning_rate_is_found_though_it_is_two_decades_off(best, shorten):
    played = play(bowl(best), runs=26, shorten=shorten)
    assert played.verdict.winner == "muon"
    assert octaves_off(played, "muon", best) < 0.5
    assert played.cost < (12 if shorten else 24)


@pytest.mark.parametrize("seed", range(4))
def test_the_advice_lies_between_whole_runs_on_either_side_of_the_best(seed):
    loss = bowl(10 ** random.Random(seed).uniform(-4, -1.5))
    played = play(loss, seed=seed, shorten=seed % 2 == 0)
    first_seed = played.runs[0].seed
    tried = {run.settings["lr"]: loss(run) for run in played.whole if (run.name, run.seed) == ("muon", first_seed)}
    best = min(tried, key=lambda lr: np.nan_to_num(tried[lr], nan=99))
    below, above = max(lr for lr in tried if lr < best), min(lr for lr in tried if lr > best)
    assert below < played.recommended["muon"]["lr"] < above
    assert played.findings["muon"].lr_bracket == (below, above)


def test_one_that_trails_by_far_costs_one_whole_run():
    played = play(bowl(levels={"adamw": 2.1, "muon": 2.0}), shorten=True)
    assert [run.name for run in played.whole].count("adamw") == 1
    assert played.verdict.winner == "muon"
    assert played.verdict.leads["adamw"].mean > 10 * SD + played.findings["adamw"].headroom


def test_a_close_rival_gets_replicates_of_its_own():
    played = play(bowl(levels={"adamw": 2.004, "muon": 2.0}), runs=30)
    assert len({run.seed for run in played.whole if run.name == "adamw"}) >= 3


def test_who_leads_in_short_runs_decides_nothing():
    whole = bowl()
    played = play(lambda run: whole(run) + 0.3 * (run.name == "muon" and run.length < 1), shorten=True)
    assert played.verdict.winner == "muon"


@pytest.mark.parametrize("seed", range(3))
def test_whole_runs_find_a_best_rate_that_is_a_tenth_of_the_short_runs(seed):
    played = play(bowl(1e-3, short_best=8e-3), shorten=True, seed=seed)
    assert played.verdict.winner == "muon"
    assert octaves_off(played, "muon", 1e-3) < 0.5


def test_a_rival_whose_learning_rate_is_not_bracketed_is_not_beaten():
    near, far = bowl(), bowl(1e3, {"adamw": 1.5})
    played = play(lambda run: (near if run.name == "muon" else far)(run), runs=8)
    assert played.verdict.winner is None
    assert set(played.verdict.shortlist) == {"adamw", "muon"}
    assert None in (finding.headroom for finding in played.findings.values())


@pytest.mark.parametrize("seed", range(3))
def test_noise_at_chance_level_is_not_taken_for_a_bracket(seed):
    def accuracy(run):
        noise = random.Random(f"{run.name} {run.seed} {run.settings}").gauss(0, 0.005)
        octaves = math.log2(run.settings["lr"] / {"adamw": 1e-3, "muon": 2e-5}[run.name])
        return noise + (0.1 if octaves > 2 else {"adamw": 0.85, "muon": 0.9}[run.name] - 0.01 * octaves**2)

    assert play(accuracy, higher_is_better=True, runs=26, seed=seed).verdict.leader == "muon"


@pytest.mark.parametrize("runs", [8, 9, 13, 20])
@pytest.mark.parametrize("shorten", [False, True])
def test_every_budget_gives_a_verdict_and_is_kept(runs, shorten):
    played = play(bowl(levels={"adamw": 2.0, "muon": 2.0}), runs=runs, shorten=shorten)
    assert played.verdict.shortlist
    assert runs - 2 <= played.cost <= runs + 1e-9


def test_a_budget_too_small_is_refused_with_the_smallest_that_works():
    with pytest.raises(SteepestError, match="8 runs"):
        Study(["adamw", "muon"], runs=7, higher_is_better=False)


def test_confirming_runs_have_fresh_paired_seeds():
    played = play(bowl(levels={"adamw": 2.0, "muon": 2.0}, sd=5 * SD), runs=30)
    seeds = {
        name: {run.seed for run in played.runs if (run.name, run.stage) == (name, "confirm")}
        for name in played.findings
    }
    assert len(seeds["adamw"] & seeds["muon"]) >= 3
    assert not seeds["adamw"] & {run.seed for run in played.runs if run.stage == "tune"}


def test_the_test_scores_of_tuning_runs_are_never_read():
    loss = bowl()

    def with_test(wild):
        return play(lambda run: {"val": loss(run), "test": loss(run) + 0.5 + wild(run) * (run.stage == "tune")})

    plain, misleading = with_test(lambda run: 0), with_test(lambda run: run.settings["lr"] * 1e3)
    assert (plain.verdict, plain.recommended) == (misleading.verdict, misleading.recommended)
    assert plain.findings["muon"].score == pytest.approx(2.48, abs=5 * SD)


def test_the_log_explains_each_round_and_changes_none(caplog):
    quiet = play(bowl())
    with caplog.at_level("INFO", "steepest"):
        logged = play(bowl())
    assert [run.settings for run in logged.whole] == [run.settings for run in quiet.whole]
    assert "not yet bracketed for adamw and muon. The next round will tune adamw and muon." in caplog.messages[0]
    assert caplog.messages[-1].startswith("The chance of matching muon is ")
    assert "The study ends with" in caplog.messages[-1]


def test_the_order_of_the_optimizers_decides_nothing():
    one, other = (play(bowl(), names) for names in (["adamw", "muon"], ["muon", "adamw"]))
    assert (one.verdict, one.recommended) == (other.verdict, other.recommended)


@pytest.mark.parametrize("scale", [2.0**-40, 2.0**40, -1.0])
def test_the_units_and_direction_of_the_score_decide_nothing(scale):
    plain, scaled = play(bowl()), play(lambda run: scale * bowl()(run), higher_is_better=scale < 0)
    assert (scaled.verdict.winner, scaled.recommended) == (plain.verdict.winner, plain.recommended)


@pytest.mark.parametrize("seed", range(3))
def test_the_summary_tells_one_story(seed):
    levels = dict(
        zip(["adamw", "nadam", "soap", "muon"], 2 + np.random.default_rng(seed).uniform(0, 0.012, 4), strict=True)
    )
    played = play(bowl(levels=levels), levels, runs=32, seed=seed, baseline="adamw")
    verdict, scores = played.verdict, {name: finding.score for name, finding in played.findings.items()}
    for name, lead in verdict.leads.items():
        assert lead.mean == pytest.approx(scores[name] - scores[verdict.leader])
        assert (lead.least > 0) == (name not in verdict.shortlist)
    for name, gap in verdict.gaps.items():
        assert gap.low <= gap.mean == pytest.approx(scores[name] - scores["adamw"])
        assert gap.mean <= gap.high
    assert (verdict.winner is None) == (len(verdict.shortlist) > 1)


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (loguniform(1e-4, 1e-1), (1.4e-3, 2.8e-3)),
        (loguniform(1e-5, 1e-4), (1e-4, 1e-4)),
        ([1e-4, 1e-3, 1e-2], (1e-3, 1e-3)),
    ],
)
def test_given_learning_rates_are_kept_to(space, expected):
    played = play(bowl(), [Contender(name, name, space={"lr": space}) for name in ("adamw", "muon")])
    low, high = (min(space), max(space)) if isinstance(space, list) else space.support()
    assert all(low <= run.settings["lr"] <= high for run in played.runs)
    assert expected[0] * 0.9 <= played.recommended["muon"]["lr"] <= expected[1]


@pytest.mark.parametrize("shorten", [False, True])
def test_other_settings_are_tuned_with_the_learning_rate(shorten):
    rate = bowl()

    def loss(run):
        return rate(run) + 0.01 * math.log10((run.settings["weight_decay"] + 3e-4) / 0.3) ** 2

    played = play(loss, runs=40, tune=["lr", "weight_decay"], shorten=shorten)
    assert played.verdict.leader == "muon"
    assert played.recommended["muon"]["weight_decay"] == 0.3
    assert octaves_off(played, "muon", 2e-3) < 0.6


def test_a_loss_may_span_decades_and_blow_up():
    def loss(run):
        octaves, noise = math.log2(run.settings["lr"] / 0.02), random.Random(f"{run.name} {run.seed}").gauss(0, 0.02)
        return 1e30 if octaves > 2 else {"adamw": 1e-5, "muon": 1e-6}[run.name] * math.exp(octaves**2 / 2 + noise)

    played = play(loss, runs=30)
    assert played.verdict.leader == "muon"
    assert octaves_off(played, "muon", 0.02) < 0.6


def test_scores_that_all_tie_give_no_winner():
    played = play(lambda run: 1.0)
    assert (played.verdict.winner, len(played.verdict.shortlist)) == (None, 2)


@pytest.mark.parametrize(("ending", "winner"), [(math.nan, "muon"), (RuntimeError("no kernel"), None)])
def test_one_that_never_trains_is_given_up_and_is_beaten_only_if_it_diverged(ending, winner):
    played = play(lambda run: ending if run.name == "adamw" else bowl()(run))
    assert (played.verdict.leader, played.verdict.winner) == ("muon", winner)
    assert len({run.settings["lr"] for run in played.runs if run.name == "adamw"}) <= 6
    assert octaves_off(played, "muon", 2e-3) < 0.5


def test_a_larger_budget_tunes_further(tmp_path):
    small, large = (play(bowl(0.2), runs=runs, out=tmp_path) for runs in (8, 30))
    assert octaves_off(large, "muon", 0.2) < min(0.4, octaves_off(small, "muon", 0.2))
    assert large.cost <= 22


@pytest.mark.parametrize("world", ["2 equal", "3, one barely ahead"])
def test_simulated_studies_keep_their_promises(world):
    simulation = SimpleNamespace(**run_path(str(BENCHMARKS / "verdict.py")))
    rates = simulation.study_error_rates(simulation.WORLDS[world], 100)
    assert max(rates.values()) <= 0.05 + 2.5 * (0.05 * 0.95 / 100) ** 0.5


def test_a_bottom_hidden_between_two_distant_runs_is_not_given_away():
    def loss(run):
        octaves = math.log2(run.settings["lr"] / {"adamw": 4.4e-4, "muon": 1.5e-3}[run.name])
        noise = random.Random(f"{run.name} {run.seed} {run.settings}").gauss(0, SD)
        return noise + (7.0 if octaves > 2 else 2 + 0.02 * abs(octaves))

    assert sum(play(loss, seed=seed).verdict.winner is not None for seed in range(10)) <= 1


@pytest.mark.parametrize("shorten", [False, True])
def test_the_advice_on_recorded_sweeps_is_close_to_the_best(shorten):
    replay = SimpleNamespace(**run_path(str(BENCHMARKS / "designs.py")))
    for sweep in replay.load().values():
        mean = replay.measure(partial(replay.study, shorten=shorten), sweep, ["adamw", "muon"], 8)
        assert mean.regret < 1
        assert mean.is_wrong <= 1 / 8
