"""What is concluded from imported runs, and where it is written."""

import json
import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from runpy import run_path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import steepest
from steepest import SteepestError
from steepest.stats import judge_uneven

simulation = run_path(str(Path(__file__).parents[2] / "benchmarks" / "judging.py"))
HEADER = ("optimizer", "lr", "seed", "val_loss")
NOISE = np.random.default_rng(0).normal(0, 0.01, (2, 10)).round(5)


def runs(name, loss, seeds, lr=0.1):
    return [(name, lr, seed, loss + NOISE[int(name == "adam"), seed % 10]) for seed in seeds]


CLEAR = [HEADER, *runs("muon", 1.0, range(5)), *runs("adam", 1.2, range(5))]


@pytest.mark.parametrize("world", simulation["WORLDS"])
def test_each_promise_holds_in_95_percent_of_studies(world, monkeypatch):
    monkeypatch.setattr("steepest.stats.verdict._forecast", lambda *_: None)  # It is slow, and promises nothing.
    for studies in (200, 1000):  # A long run decides where a short one leaves doubt.
        rates = simulation["error_rates"](simulation["WORLDS"][world], studies)
        if (worst := max(rates[promise] for promise in simulation["PROMISES"])) <= 0.06:
            break
    assert worst <= 0.05 + 2.5 * (0.05 * 0.95 / 1000) ** 0.5
    if "noisy settings" in world:
        assert rates["naive"] > 0.15
    if "ahead" in world:
        assert rates["found"] > 0.85


@pytest.mark.parametrize("seed", range(6))
def test_paired_scores_get_the_verdict_of_a_dict(seed):
    table = np.random.default_rng(seed).normal(np.c_[[0, 1, seed]], 1, (3, 6))
    scores, options = dict(zip("abc", table, strict=True)), {"baseline": "b", "sequential": seed == 3}
    by_seed = {name: dict(enumerate(row)) for name, row in scores.items()}
    uneven = judge_uneven(by_seed, dict.fromkeys(scores, 1), seed % 2 == 1, **options)
    assert replace(uneven, leads={}) == steepest.judge(scores, seed % 2 == 1, **options)


def test_unpaired_gaps_against_scipy(judged):
    muon, adam = runs("muon", 1.0, range(3)), runs("adam", 1.2, range(13, 20))
    gap = judged([HEADER, *muon, *adam], baseline="Adam").verdict.gaps["muon"]
    samples = [[run[-1] for run in each] for each in (muon, adam)]
    margin = math.hypot(*(stats.t.ppf(0.975, len(each) - 1) * stats.sem(each) for each in samples))
    mean = np.mean(samples[0]) - np.mean(samples[1])
    assert gap == pytest.approx((mean, mean - margin, mean + margin))


def test_lucky_seeds_do_not_make_a_leader(judged):
    hard = [("muon", 0.1, seed, 5.0 + seed) for seed in range(5, 8)]
    results = judged([*CLEAR, *hard])
    assert (results.verdict.winner, list(results.summary["repeats"])) == ("muon", [8, 5])


def test_a_sweep_lists_the_runs_that_give_a_verdict(judged, scores, words):
    sweep = [HEADER, *(r for n in ("muon", "adam") for lr in (1, 2, 3) for r in runs(n, len(set(n)) + lr / 9, [0], lr))]
    results = judged(sweep)
    assert results.verdict is None
    assert list(results.summary["optimizer"]) == ["adam", "muon"]
    assert "make at least 6 more runs" in words(results)
    more = [run for e in results.needed for run in runs(e.optimizer, len(set(e.optimizer)), e.seeds, e.settings["lr"])]
    results = judged(sweep + more)
    assert (results.verdict.winner, results.needed) == ("adam", [])
    assert scores(results)["adam"] == pytest.approx([run[-1] for run in more[:3]])  # without the run that picked it


def test_a_single_run_withholds_the_verdict_only_if_it_leads(judged):
    behind, ahead = (judged([*CLEAR, ("soap", 0.1, 0, loss)]) for loss in (2.0, 0.5))
    assert (behind.verdict.winner, ahead.verdict) == ("muon", None)
    assert [(each.optimizer, each.seeds) for each in ahead.needed] == [("soap", [1, 2])]


def test_a_better_setting_with_too_few_seeds_is_pointed_out(judged, words):
    results = judged([*CLEAR, ("adam", 0.3, 0, 0.5)])
    assert "Other settings of adam scored better" in words(results)
    assert [(each.settings, each.seeds) for each in results.needed] == [({"lr": 0.3}, [5, 6, 7])]


def test_running_the_same_seed_again_is_no_replicate(judged, scores):
    again = [(name, 0.1, 42, loss + n / 1e4) for name, loss in (("muon", 1), ("adam", 2)) for n in range(5)]
    results = judged([HEADER, *again])
    assert (results.verdict, scores(results)["muon"]) == (None, [pytest.approx(1.0002)])
    assert judged("optimizer,val_loss\n" + "muon,1.01\nadam,1.57\n" * 5).verdict is None


@pytest.mark.parametrize("word", ["NaN", "inf", "-inf", "diverged", "1.7976931348623157e308"])
def test_diverging_counts_against_an_optimizer(judged, word):
    shaky = [HEADER, *runs("muon", 1.0, range(3)), *(("muon", 0.1, seed, word) for seed in range(3, 8))]
    assert judged(shaky + runs("adam", 1.05, range(8))).verdict.leader == "adam"
    assert judged([*CLEAR, *runs("muon", 1.0, [5]), ("adam", 0.1, 5, word)]).verdict.winner == "muon"


def test_a_blank_is_asked_about_only_where_it_matters(judged):
    assert judged([*CLEAR, ("adam", 0.1, 5, "")]).verdict.winner == "muon"
    table = [*CLEAR, *(("muon", 0.1, seed, "") for seed in (5, 6, 7)), *runs("adam", 1.2, (5, 6, 7))]
    with pytest.raises(SteepestError, match=r"Row 12 is a run of muon that has no score.*--blank diverged"):
        judged(table)
    assert judged(table, blank="skip").verdict.winner == "muon"
    diverged = judged(table, blank="diverged").verdict
    assert diverged.winner is None
    assert steepest.judge(pd.read_csv("runs.csv"), False, score="val_loss").verdict.regret == diverged.regret


@pytest.mark.parametrize(
    ("rows", "answer"),
    [
        (CLEAR[1:6], "Only muon was scored"),
        ([*CLEAR[1:6], ("adam", 0.1, 0, "nan")], "Not judged: adam (its runs diverged)"),
        ([("adam", 0.1, 0, "nan"), ("sgd", 0.1, 0, "crashed")], "Not judged: sgd (no run finished with a score)"),
    ],
)
def test_too_little_to_compare(judged, words, rows, answer):
    results = judged([HEADER, *rows], out="out")
    assert (results.verdict, answer in words(results)) == (None, True)


def test_a_failed_run_is_asked_about_where_it_matters(judged):
    table = [(*HEADER, "state"), *((*run, "finished") for run in [*CLEAR[1:], *runs("adam", 1.2, (5, 6, 7))])]
    table += [("muon", 0.1, seed, 9.0, "failed") for seed in (5, 6, 7)]
    with pytest.raises(SteepestError, match="--failed diverged"):
        judged(table, blank="skip")
    assert (judged(table, failed="skip").verdict.winner, judged(table, failed="diverged").verdict.winner) == (
        "muon",
        None,
    )


def test_padding_in_a_frame_is_not_taken_for_divergence():
    frame = pd.DataFrame({"muon": pd.Series([1.01, 1.02, 1.0]), "adam": pd.Series([1.21, 1.23, 1.19, 1.2, 1.22])})
    with pytest.raises(SteepestError, match="--blank diverged"):
        steepest.judge(frame, False)
    assert steepest.judge(frame, False, blank="skip").verdict.winner == "muon"


@pytest.mark.parametrize(
    ("losses", "edges"), [((1.4, 1.2, 1.3), []), ((1.4, 1.3, 1.2), [("high", 3)]), ((1.2, 1.3), [("low", 1)])]
)
def test_a_rivals_best_learning_rate_at_the_edge(judged, words, losses, edges):
    swept = [run for lr, loss in enumerate(losses, start=1) for run in runs("adam", loss, range(5), lr)]
    results = judged([*CLEAR[:6], *swept])
    assert [(edge.side, edge.bound) for edge in results.study.summary.findings["adam"].edges] == edges
    assert ("end of the search for adam" in words(results)) == bool(edges)


def test_the_direction_is_never_guessed(judged):
    with pytest.raises(SteepestError, match="must be told higher_is_better"):
        judged(CLEAR, higher_is_better=None)
    with pytest.raises(SteepestError, match="must be told higher_is_better"):
        steepest.judge({"a": [1, 2, 3], "b": [2, 3, 4]})
    assert judged(CLEAR, higher_is_better=True).verdict.winner == "adam"


def test_a_verdict_reads_as_words():
    scores = {"a": [0.941, 0.952, 0.933, 0.94], "b": [0.912, 0.93, 0.904, 0.918]}
    assert str(steepest.judge(scores, True)) == "a is the winner: with 95% confidence it beats every rival."
    tie = str(steepest.judge(scores | {"c": [0.95, 0.93, 0.94, 0.93]}, True, baseline="b"))
    assert tie.startswith("a leads, but there is no clear winner. The shortlist: a, c")
    assert "a: +0.0255 (" in tie


def test_nothing_of_others_is_replaced(judged, tmp_path):
    results = judged(CLEAR)
    assert [path.name for path in tmp_path.iterdir()] == ["runs.csv"]
    with pytest.raises(SteepestError, match=r"already holds runs\.csv"):
        judged(CLEAR, out=".")
    results.save()
    results.save()  # its own files it may replace
    exported = results.folder / "runs.csv"
    before = exported.read_bytes()
    with pytest.raises(SteepestError, match="would replace"):
        steepest.judge(exported, False, score="test", seed="seed", out=results.folder)
    assert exported.read_bytes() == before
    (results.folder / "table.md").write_text("edited")
    with pytest.raises(SteepestError, match=r"already holds table\.md"):
        results.save()


def test_the_command_writes_a_report_without_torch(judged, tmp_path):
    judged([[str(cell).replace("muon", "=<b>ü") for cell in row] for row in CLEAR])
    script = "import sys; sys.modules['torch'] = None; from steepest.cli import main; main()"
    command = [sys.executable, "-c", script, "judge", "runs.csv", "--score", "val_loss", "--minimize"]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace", check=True)
    assert "it is the winner" in done.stdout
    folder = tmp_path / "steepest-runs" / "runs-judged"
    assert json.loads((folder / "results.json").read_bytes())["winner"] == "=<b>ü"
    assert "<b>ü" not in (folder / "report.html").read_text("utf-8")
    assert "'=<b>ü" in (folder / "runs.csv").read_text("utf-8")
