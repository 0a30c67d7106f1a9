import json
from dataclasses import replace
from math import inf, log10, nan

import numpy as np
import pytest
import torch
from torch import nn

import steepest
from steepest.stats.speedup import arrival, speedup

STEPS = np.arange(10, 101, 10)


def made_up(speeds, lost=lambda run: False, end=lambda steps: 0):
    """The loss is 1 / (speed × step), so each speed is the true speed-up."""

    def train(run):
        if lost(run):
            return nan
        for step in range(run.steps // 10, run.steps + 1, run.steps // 10):
            run.log(step, val=1 / (speeds[run.name] * step) + end(run.steps - step))
        return 1 / (speeds[run.name] * run.steps)

    return steepest.Function(train, higher_is_better=False, steps=100)


@pytest.mark.parametrize(("seeds", "target"), [(3, None), (8, None), (5, -0.16)])
def test_the_interval_holds_the_true_speedup_and_is_of_use(seeds, target):
    random, held, shown = np.random.default_rng(0), 0, 0
    for _ in range(500):
        luck = random.normal(0, 0.01, (seeds, 1))
        base, own = (-1 / np.sqrt(speed * STEPS) + luck + random.normal(0, 0.002, (seeds, 1)) for speed in (1, 1.7))
        goal = base[:, -1] if target is None else target
        theirs = arrival(STEPS, base, goal)
        found = speedup(arrival(STEPS, own, goal), theirs)
        held, shown = held + (found.low <= 1.7 <= found.high), shown + (found.low > 1)
    assert held >= 0.925 * 500
    assert shown >= 0.7 * 500


def test_a_speedup_agrees_with_a_plain_loop(study):
    """Whole batches from fixed weights, so that the plain loop needs none of the study's seeds."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(64, 4, generator=generator)
    y = x @ torch.randn(4, 1, generator=generator)

    def model():
        layer = nn.Linear(4, 1, bias=False)
        nn.init.zeros_(layer.weight)
        return layer

    def losses(lr):
        net = model()
        optimizer = torch.optim.SGD(net.parameters(), lr=lr)
        for _ in range(200):
            optimizer.zero_grad()
            nn.functional.mse_loss(net(x), y).backward()
            optimizer.step()
            yield nn.functional.mse_loss(net(x), y).item()

    task = steepest.Task(model, (x, y), test=(x, y), loss=nn.functional.mse_loss, steps=200, batch_size=64)
    rates = {"slow": 0.002, "fast": 0.007}
    field = [steepest.Contender(name, "sgd", fixed={"lr": lr}) for name, lr in rates.items()]
    slow, fast = (np.array(list(losses(lr))) for lr in rates.values())
    for target in None, float(slow[119]):
        results = study(task, field, repeats=3, trials=0, schedule="constant", baseline="slow", target=target)
        needs = [1 + np.argmax(each <= (target or slow[-1])) for each in (slow, fast)]
        assert results.summary.speedup[0] == pytest.approx(needs[0] / needs[1], rel=0.03)


def test_what_cannot_be_reached_or_measured_is_a_bound(tmp_path):
    speeds = {"adamw": 1, "lion": 2, "sgd": 0.5, "muon": 50}
    options = {"repeats": 3, "trials": 0, "progress": False, "out": tmp_path}
    results = steepest.compare(made_up(speeds), list(speeds), baseline="adamw", **options)
    found = {name: each.steps for name, each in steepest.load(tmp_path).analysis.speedups.by_name.items()}
    assert found["lion"] == pytest.approx((2, 2, 2))
    assert found["sgd"] == pytest.approx((0, 0, 1))
    assert found["muon"] == pytest.approx((10, 10, inf))
    assert "not reached" in str(results)
    assert "over 10.00x" in str(results)
    saved = json.loads((tmp_path / "results.json").read_text(), parse_constant=pytest.fail)
    assert (saved["optimizers"][0]["speedup_low"], saved["optimizers"][0]["speedup_high"]) == (pytest.approx(10), None)


def test_a_target_gives_speedups_or_says_why_not(study):
    logging = replace(made_up({"adamw": 1, "lion": 2}), metric="val loss")
    silent = steepest.Function(lambda run: len(run.name), higher_is_better=False)
    shown, lacking = (
        " ".join(str(study(task, ["adamw", "lion"], repeats=3, trials=0, target=0.02)).split())
        for task in (logging, silent)
    )
    assert "to a val loss of 0.02" in shown
    assert ["no speed-ups to the target" in text for text in (shown, lacking)] == [False, True]


def test_a_run_that_never_gets_there_counts(study):
    task = made_up({"adamw": 1, "lion": 2}, lost=lambda run: run.name == "lion" and run.seed % 4 == 0)
    results = study(task, ["adamw", "lion"], repeats=12, trials=0, baseline="adamw")
    assert 0 < results.summary.diverged.sum() < 6
    assert results.analysis.speedups.by_name["lion"].steps.mean < 1.5


def test_runs_of_several_lengths_show_what_a_decaying_schedule_hides(study):
    task = made_up({"adamw": 1, "lion": 2}, end=lambda left: 0.01 * (left > 0))
    suite = study(task, ["adamw", "lion"], repeats=3, trials=0, vary={"steps": [400, 100, 200]})
    assert suite["steps=400"].summary.speedup[0] < 1.1
    assert suite.summary.speedup[0] == pytest.approx(2)


@pytest.mark.parametrize("design", [{"repeats": 4, "trials": 0}, {"runs": 12, "tune": []}])
def test_a_log_scale_judges_ratios_and_reuses_the_runs(study, design):
    def train(run):
        noise = np.random.default_rng([run.seed, len(run.name)]).normal(0, 0.01)
        return {"val": 10 ** (-(run.seed % 7) - (run.name == "lion") + noise), "f1": len(run.name)}

    task, trained = steepest.Function(train, higher_is_better=False, metric="loss"), []
    plain = study(task, ["adamw", "lion"], baseline="adamw", **design)
    logged = study(task, ["adamw", "lion"], baseline="adamw", scale="log", callbacks=[trained.append], **design)
    assert logged.verdict.winner == "lion"
    assert {(run.optimizer, run.repeat) for run in trained}.isdisjoint(
        zip(plain.runs.optimizer, plain.runs.repeat, strict=True)
    )
    assert "runs" in design or (plain.verdict.winner, trained) == (None, [])
    assert logged.verdict.gaps["lion"].mean == pytest.approx(-1, abs=0.03)
    runs = steepest.load(logged.folder).runs
    assert runs.test.tolist() == pytest.approx([log10(each) for each in runs["metrics.loss"]])
    assert logged.summary["metrics.f1"].tolist() == [4, 5]
    assert all(words in logged.to_markdown() for words in ("log10 loss", "f1", "4.000"))


def test_bad_options_are_refused(study, small_task):
    negative = steepest.Function(lambda run: -len(run.name), higher_is_better=False)
    for task, options, words in [
        (negative, {"scale": "log"}, "needs scores above 0, and a run scored -"),
        (negative, {"scale": "ln"}, "scale must be"),
        (negative, {"equal": "flops"}, "equal must be"),
        (negative, {"target": "low"}, "target must be a score"),
        (small_task(metric="accuracy"), {"target": 90}, "fraction"),
    ]:
        with pytest.raises(steepest.SteepestError, match=words):
            study(task, ["adamw", "lion"], **options)
