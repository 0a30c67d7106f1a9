"""`compare` in the default design: short runs, failures, and a study that is left alone."""

import re
import sys
import time
from functools import partial
from math import log10
from random import Random
from types import SimpleNamespace

import pytest
import torch

import steepest
from steepest import Function, SteepestError

NAMES = ["adamw", "lion"]


def loss(run):
    noise = Random(f"{run.name} {run.seed}").gauss(0, 0.002)
    return 1 + 0.3 * log10(run.settings["lr"] / 0.004) ** 2 - 0.1 * (run.name == "lion") + noise


@pytest.fixture
def outside(monkeypatch):
    """What a training function reaches as `sys.modules["outside"]`, where it is no part of the study."""
    monkeypatch.setitem(sys.modules, "outside", state := SimpleNamespace(calls=[]))
    return state


def obedient(run):
    return loss(run) + 100 / run.steps


@pytest.mark.parametrize(
    ("steps", "shorten", "lengths"),
    [(1000, None, {0.2, 1}), (999, None, {1}), (1000, False, {1}), (100, True, {0.2, 1})],
)
def test_long_runs_are_shortened_by_default(study, steps, shorten, lengths):
    results = study(Function(obedient, higher_is_better=False, steps=steps), NAMES, runs=10, shorten=shorten)
    runs = results.study.runs
    assert ({run.length for run in runs}, results.verdict.leader) == (lengths, "lion")
    assert sum(run.length for run in runs) <= 10 + 1e-9
    assert all(run.outcome.val > 0.89 + 100 / (run.length * steps) for run in runs)


def test_code_that_ignores_its_length_costs_no_run_and_is_tuned_on_whole_ones(study, capsys):
    trained = []
    study = partial(study, Function(loss, higher_is_better=False, steps=1000), NAMES, runs=10)
    results = study(callbacks=[trained.append], progress=True)
    assert ({run.length for run in trained}, trained) == ({1}, results.study.runs)
    assert len(trained) <= 10
    assert capsys.readouterr().err.count("found on whole runs") == 1
    assert any("found on whole runs" in note for note in results.study.task.notes)
    assert study(callbacks=[pytest.fail]).study == results.study


def test_a_function_with_no_length_says_why_it_is_not_shortened(study):
    results = study(Function(loss, higher_is_better=False), NAMES, runs=8, shorten=True)
    assert {run.length for run in results.study.runs} == {1}
    assert "steps" in " ".join(results.study.task.notes)


def test_crashes_and_interruptions_change_no_number(either_study, outside, numbers, tmp_path):
    def train(run):
        if sys.modules["outside"].chance.random() < sys.modules["outside"].risk:
            raise MemoryError("a neighbour took it")
        return obedient(run)

    def interrupt(run):
        outside.calls.append(run)
        if len(outside.calls) in (1, 4, 9):
            raise KeyboardInterrupt

    study = partial(either_study, Function(train, higher_is_better=False, steps=100), NAMES)
    outside.chance, outside.risk = Random(1), 0
    smooth = study(out=tmp_path / "smooth")
    outside.risk = 0.2
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            study(callbacks=[interrupt])
    rough = study(callbacks=[interrupt])
    assert (numbers(rough), len(outside.calls)) == (numbers(smooth), len(smooth.study.pilot + smooth.study.runs))
    assert any(run.outcome.attempts > 1 for run in outside.calls)


def test_when_every_run_fails_the_study_says_why_and_recovers(either_study, outside, numbers, tmp_path):
    def train(run):
        if sys.modules["outside"].is_full:
            raise OSError("No space left")
        return obedient(run)

    study = partial(either_study, Function(train, higher_is_better=False, steps=100), NAMES)
    outside.is_full = True
    with pytest.raises(SteepestError, match=r"(?s)Every run failed.*No space left"):
        study()
    outside.is_full = False
    assert numbers(study()) == numbers(study(out=tmp_path / "smooth"))


def test_a_mistake_at_the_end_of_a_function_costs_six_runs_and_not_the_budget(either_study, outside):
    def train(run):
        sys.modules["outside"].calls.append(run.steps)
        return {"val": loss(run)}["test"]

    with pytest.raises(SteepestError, match=r"(?s)Every run failed.*KeyError"):
        either_study(Function(train, higher_is_better=False, steps=100), NAMES)
    assert 6 <= len(outside.calls) <= 9  # The grid's pilot tries one optimizer's rates first.


def test_an_optimizer_that_always_crashes_does_not_stop_the_others(either_study):
    def train(run):
        return obedient(run) / (run.name != "adamw")

    results = either_study(Function(train, higher_is_better=False, steps=100), NAMES)
    assert list(results.recommended) == ["lion"]


def test_undoing_an_edit_brings_back_the_study_as_it_had_grown(study, tmp_path):
    (file := tmp_path / "offset").write_text("0")
    study = partial(study, Function(lambda run: loss(run) * float(file.read_text() + "1"), higher_is_better=False))
    study(NAMES, runs=8)
    grown = study([*NAMES, "adam"], runs=16)
    file.write_text("1")
    assert min(run.outcome.val for run in study(NAMES, runs=9).study.runs) > 9
    file.write_text("0")
    assert study([*NAMES, "adam"], runs=16, callbacks=[pytest.fail]).study == grown.study


def test_a_dry_run_counts_what_an_interrupted_study_has_spent(study):
    def interrupt(run):
        if len(trained) == 5:
            raise KeyboardInterrupt

    trained, study = [], partial(study, Function(loss, higher_is_better=False), NAMES, runs=10)
    with pytest.raises(KeyboardInterrupt):
        study(callbacks=[trained.append, interrupt])
    assert study(dry_run=True).runs == 10 - 5


def test_a_scripts_dry_run_subtracts_the_runs_of_a_snapshot_that_still_holds(study, tmp_path):
    (script := tmp_path / "work" / "train.sh").parent.mkdir()
    script.write_text("echo score ${#1}.$2")
    task = steepest.Command(
        "sh train.sh {optimizer} {seed}", score="score", higher_is_better=True, folder=script.parent
    )
    study = partial(study, task, ["sgd", "lion"], trials=0)
    study(repeats=1)
    assert study(repeats=3, dry_run=True).runs == 4
    script.write_text("echo score 1${#1}.$2")
    assert study(repeats=3, dry_run=True).runs == 6


def test_refused_input_stops_the_study_at_once(study, outside):
    def train(run):
        sys.modules["outside"].calls.append(1)
        return "0.5"

    with pytest.raises(SteepestError, match="one number"):
        study(Function(train, higher_is_better=False), NAMES, runs=8)
    assert outside.calls == [1]


def test_the_log_and_the_folder_say_how_a_study_is_going(study, capsys, monkeypatch):
    monkeypatch.setattr("steepest.comparison.progress.JUDGING_SECONDS", 1e9)
    folder, seen = study.keywords["out"], []
    task = Function(obedient, higher_is_better=False, steps=1000, metric="val loss")
    results = study(task, NAMES, runs=10, progress=True, callbacks=[lambda _: seen.append(steepest.load(folder))])
    runs = results.study.runs
    lines = re.findall(r"^(\w+) \(lr=.*\): val loss ([\d.]+)\. (.*)$", capsys.readouterr().err, re.MULTILINE)
    assert sorted((name, float(score)) for name, score, _ in lines) == sorted(
        (run.optimizer, float(f"{run.outcome.val:.5g}")) for run in runs
    )
    assert lines[-1][2].startswith("lion leads.")
    activities = [each.study.activity for each in seen]
    assert activities[-1].spent == pytest.approx(sum(run.length for run in runs))
    midway = next(each for each in seen[2:] if each.study.activity.running)
    assert midway.study.activity.spent + midway.study.activity.left == pytest.approx(10)
    assert 0 < midway.study.activity.expected_end < time.time() + 3600
    assert midway.study.activity.running[0] in " ".join(str(midway).split())
    assert steepest.load(folder).study.activity is None


def test_a_cold_start_counts_in_no_forecast(study, outside, monkeypatch):
    def train(run):
        sys.modules["outside"].calls.append(1)
        return loss(run)

    monkeypatch.setattr(
        "steepest.runners.run.RunMonitor.seconds", property(lambda _: 30 if len(outside.calls) < 2 else 2)
    )
    monkeypatch.setattr("gc.collect", lambda: 0)  # It follows each long run.
    task = Function(train, higher_is_better=False)
    cost = study(task, NAMES, runs=10, time="1h", dry_run=True)
    assert (len(outside.calls), cost.seconds) == (2, pytest.approx(2 * cost.runs))
    runs = study(task, NAMES, runs=8).study.runs
    assert [run.outcome.is_cold for run in runs] == [True] + [False] * (len(runs) - 1)


def test_a_suite_with_short_runs_keeps_each_leaders_weights(study, small_task):
    tasks = {"one": small_task(steps=20), "two": partial(small_task, steps=30)}
    suite = study(tasks, ["adamw", "sgd"], runs=8, shorten=True, keep_weights=True)
    for results, steps in zip(suite.values(), (20, 30), strict=True):
        ends = {(run.length, run.outcome.curves.train_steps[-1]) for run in results.study.runs if run.outcome.val}
        assert ends == {(0.2, steps / 5), (1, steps)}
        small_task().model().load_state_dict(torch.load(results.weights))
    assert str(steepest.load(suite.folder)) == str(suite)
