"""Logs count at each run's end, and runs that did not reach it never lose to those that did."""

from pathlib import Path

import pandas as pd
import pytest

import steepest
from steepest import SteepestError

CURVES = {"adamw": [1.5, 1.0, 1.2, 1.4], "sgd": [1.9, 1.5, 1.2, 1.1]}  # AdamW has the best epoch, and SGD the best end.
ENDS = {name: pytest.approx([curve[-1] + seed / 97 for seed in range(4)]) for name, curve in CURVES.items()}
GPT2 = Path(__file__).parents[3] / "shared" / "sweeps" / "gpt2-seeds.csv.gz"


@pytest.fixture
def log():
    rows = [
        (name, seed, epoch, 0.1 / 2**epoch, (seed + epoch) / 7, loss + seed / 97)
        for name, curve in CURVES.items()
        for seed in range(4)
        for epoch, loss in enumerate(curve)
    ]
    return pd.DataFrame(rows, columns=["optimizer", "seed", "epoch", "lr", "mystery", "val_loss"])


@pytest.mark.parametrize("options", [{}, {"settings": "lr"}])
def test_a_log_counts_at_its_last_epoch_with_its_peak_learning_rate(judged, scores, log, options):
    results = judged(log.sample(frac=1, random_state=0).to_csv(), **options)
    assert (scores(results), results.recommended["sgd"]) == (ENDS, {"lr": 0.1})


def test_a_log_of_several_learning_rates_must_tell_its_runs_apart(judged, scores, log):
    both = pd.concat([log.assign(run=1), log.assign(run=2, lr=log.lr * 3, val_loss=log.val_loss + 1)])
    assert scores(judged(both.to_csv())) == ENDS
    with pytest.raises(SteepestError, match="Add a column called run"):
        judged(both.drop(columns="run").to_csv())
    late = both.assign(lr=both.run / 10).query("run == 1 or epoch > 0").drop(columns="run")
    with pytest.raises(SteepestError, match="Add a column called run"):  # The second rate looks like a schedule's.
        judged(late.to_csv())
    steady = both.assign(lr=both.run / 10).drop(columns="run")
    assert scores(judged(steady.to_csv())) == ENDS


def test_a_resumed_run_may_log_an_epoch_twice(scores, log):
    steady = log.drop(columns=["lr", "mystery"]).assign(val_loss=log.val_loss.where(log.epoch != 1))
    assert scores(steepest.judge(pd.concat([steady, steady[steady.epoch == 2]]), False, score="val_loss")) == ENDS


def test_a_sweep_with_one_name_and_a_crashed_run_is_no_log(judged, scores, log):
    ends = log[log.epoch == 3].drop(columns="mystery").assign(name="train", lr=0.1)
    sweep = pd.concat([ends, ends.tail(1).assign(lr=0.3, epoch=1)])
    results = judged(sweep.to_csv())
    assert (scores(results), results.recommended["sgd"]) == (ENDS, {"lr": 0.1})


def test_one_curve_for_each_optimizer_is_no_evidence(judged, log):
    assert judged(log[log.seed == 0].drop(columns="seed").to_csv()).verdict is None


def test_a_curve_that_ends_in_empty_scores_may_have_diverged(judged, log):
    log.loc[(log.optimizer == "sgd") & (log.seed == 3) & (log.epoch > 1), "val_loss"] = None
    with pytest.raises(SteepestError, match="--blank diverged"):
        judged(log.to_csv())
    assert steepest.judge(log, False, score="val_loss").verdict.winner is None


def test_scores_at_only_some_epochs(judged, scores, log):
    log.loc[log.epoch % 2 == 0, "val_loss"] = None
    assert scores(judged(log.to_csv())) == ENDS


def test_a_run_that_ended_before_its_replicates_is_left_out(judged, words, log):
    table = log[(log.optimizer == "adamw") | (log.seed > 0) | (log.epoch < 2)].to_csv()
    with pytest.raises(SteepestError, match="--shorter keep"):  # It may have stopped early because it got worse.
        judged(table)
    results = judged(table, shorter="skip")
    assert results.verdict.winner == "sgd"
    assert "left out as unfinished: 1 of sgd" in words(results)


def test_an_optimizer_with_only_short_runs_is_asked_about(judged, words, log):
    table = log[(log.optimizer == "adamw") | (log.epoch < 2)].to_csv()
    with pytest.raises(SteepestError, match=r"a run of sgd that .* made fewer steps .* --shorter keep"):
        judged(table)
    assert judged(table, shorter="keep").verdict.winner == "adamw"
    assert judged(table, shorter="skip").verdict is None


@pytest.mark.parametrize("length", ["epoch", "last_epoch", "epochs trained"])
def test_a_tracker_calls_a_short_run_finished_too(judged, log, length):
    ends = log[log.epoch == log.optimizer.map({"adamw": 3, "sgd": 1})].drop(columns=["mystery", "lr"])
    with pytest.raises(SteepestError, match=r"a run of sgd that .* made fewer steps"):
        judged(ends.assign(state="finished").rename(columns={"epoch": length}).to_csv())


def test_a_run_that_diverged_in_its_warm_up_counts_with_its_replicates(judged, log):
    log = log.assign(lr=0.1 * (1 + log.epoch.clip(upper=2)), run=log.seed)
    lost = (log.optimizer == "sgd") & (log.seed == 3)
    log.loc[lost & (log.epoch == 1), "val_loss"] = float("inf")
    higher = log[~lost].assign(lr=log.lr * 2, run=log.run + 4, val_loss=log.val_loss + 9)
    results = judged(pd.concat([log[~lost | (log.epoch < 2)], higher]).to_csv())
    assert (results.verdict.winner, results.recommended["sgd"]) == (None, {"lr": 0.3})
    assert len(results.study.summary.findings["sgd"].scores) == 4


@pytest.mark.parametrize("label", ["seed", "run"])
def test_a_log_over_time_is_neither_averaged_nor_taken_for_runs(judged, log, label):
    table = log.drop(columns=["lr", "mystery"]).rename(columns={"epoch": "wall_time", "seed": label})
    with pytest.raises(SteepestError, match="points of a curve over wall_time"):
        judged(table.to_csv())


def test_a_few_points_of_one_curve_are_no_replicates(judged):
    curves = [(name, n * gap, 1 + 1 / n) for name, gap in (("adamw", 100), ("sgd", 128)) for n in range(1, 5)]
    assert judged([("optimizer", "step", "val_loss"), *curves], shorter="keep").verdict is None


def test_lengths_that_the_user_explains(judged, scores, log):
    ends = log[log.epoch == 3].drop(columns=["mystery", "epoch"])
    assert scores(judged(ends.assign(epoch=10 + ends.seed).to_csv(), shorter="keep")) == ENDS  # early stopping
    sizes = ends.optimizer.map({"adamw": 32, "sgd": 128})
    assert scores(judged(ends.assign(batch_size=sizes, step=12800 // sizes).to_csv(), shorter="keep")) == ENDS


def test_a_sweep_of_batch_sizes_is_no_log(judged, scores, log):
    ends = log[log.epoch == 3].drop(columns=["mystery", "epoch"])
    small = ends.assign(batch_size=32, step=200, val_loss=ends.val_loss + 1)
    results = judged(pd.concat([small, ends.assign(batch_size=64, step=100)]).to_csv(), shorter="keep")
    assert (scores(results), results.recommended["sgd"]["batch_size"]) == (ENDS, 64)


def test_a_sweep_with_early_stopping_is_no_log(judged, scores, log):
    ends = log[log.epoch == 3].drop(columns="mystery")
    too_high = ends.assign(lr=1.0, epoch=3, val_loss=9.0)
    sweep = pd.concat([too_high, ends.assign(lr=0.1, epoch=range(20, 28))])
    results = judged(sweep.to_csv(), shorter="keep")
    assert (scores(results), results.recommended["sgd"]) == (ENDS, {"lr": 0.1})


def test_the_last_steps_of_one_curve_are_no_replicates(judged, scores):
    curves = [(name, step, 1 + 1 / step) for name, gap in (("adamw", 4), ("sgd", 5)) for step in range(gap, 2001, gap)]
    results = judged([("optimizer", "step", "val_loss"), *curves])
    assert (results.verdict, scores(results)) == (None, {"adamw": [1.0005], "sgd": [1.0005]})


def test_a_log_by_tokens_counts_at_its_end(judged, scores, log):
    assert scores(judged(log.rename(columns={"epoch": "tokens"}).to_csv())) == ENDS


def test_a_log_that_repeats_each_runs_state(judged, scores, log):
    assert scores(judged(log.assign(state="finished").to_csv())) == ENDS


@pytest.mark.skipif(not GPT2.exists(), reason="needs recorded GPT-2 runs")
def test_a_real_log_against_pandas(scores):
    with pytest.raises(SteepestError, match="--shorter keep"):  # Each optimizer has a length of its own.
        steepest.judge(GPT2, False, score="loss")
    ends = pd.read_csv(GPT2).sort_values("step").groupby(["optimizer", "run"]).loss.last()
    found = scores(steepest.judge(GPT2, False, score="loss", shorter="keep"))
    assert found == {name: sorted(losses) for name, losses in ends.groupby("optimizer")}
