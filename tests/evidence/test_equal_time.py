"""No test here waits on a real clock: a run's time is what the test says it is."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

import steepest
from steepest.comparison import equal_time

DESIGNS = [{"repeats": 3, "trials": 2}, {"runs": 18}]


@pytest.fixture
def timed(monkeypatch):
    """A function whose runs take a start and a cost for each step, and the state of its clock."""
    state = SimpleNamespace(now=0.0, costs={"adamw": (2, 0.1), "muon": (2, 0.25), "soap": (8, 0.1)}, fewest=1)
    monkeypatch.setattr("steepest.runners.run.RunMonitor.seconds", property(lambda _: state.now))
    monkeypatch.setattr("gc.collect", lambda: 0)  # It follows each run that seems long.

    def train(run):
        state = sys.modules["clock_of_the_test"]
        if run.steps < state.fewest:
            raise ValueError("too short")
        start, step = state.costs[run.name]
        state.now = start + step * run.steps
        return run.steps * {"muon": 2}.get(run.name, 1) + run.seed % 3

    monkeypatch.setitem(sys.modules, "clock_of_the_test", state)
    return steepest.Function(train, higher_is_better=True, steps=120), state


@pytest.mark.parametrize("design", DESIGNS)
def test_each_gets_the_steps_that_fit_and_keeps_them(study, timed, design):
    (task, state), trained = timed, []
    by_steps = study(task, list(state.costs), baseline="adamw", **design)
    assert by_steps.verdict.leader == "muon"
    assert "runs" in design or "it takes 2.29 times as long as adamw" in " ".join(str(by_steps).split())
    results = study(task, list(state.costs), equal="time", callbacks=[trained.append], **design)
    assert dict(results.summary[["optimizer", "steps"]].values) == {"adamw": 120, "muon": 48, "soap": 60}
    assert results.runs.seconds.tolist() == pytest.approx([14] * len(results.runs))
    assert results.verdict.leader == "adamw"
    assert {run.optimizer for run in trained if run.stage != "confirm" and run.trial == 0} == {"muon", "soap"}
    state.costs["muon"], trained = (2, 0.01), []
    again = study(task, list(state.costs), equal="time", callbacks=[trained.append], **design)
    assert (trained, str(again), str(steepest.load(results.folder))) == ([], str(results), str(results))


def test_a_short_run_is_a_share_of_the_optimizers_own_length(study, timed):
    task, state = timed
    runs = study(task, list(state.costs), equal="time", runs=14, shorten=True).study.runs
    assert {(run.length, round(run.outcome.seconds)) for run in runs if run.optimizer == "soap"} == {(0.2, 9), (1, 14)}


def test_a_loop_that_cannot_be_short_is_timed_at_length(study, timed):
    task, state = timed
    state.fewest = 30
    assert study(task, ["adamw", "muon"], equal="time").summary.steps.tolist() == [120, 48]


def test_an_edit_to_what_the_runs_read_has_them_timed_again(study, timed, tmp_path):
    (task, state), file = timed, tmp_path / "config"
    reading = replace(task, train=lambda run: (file.read_text(), task.train(run))[1])
    for cost, steps in (0.25, 48), (0.5, 24):
        file.write_text(str(cost))
        state.costs["muon"] = 2, cost
        assert study(reading, ["adamw", "muon"], equal="time").summary.steps.tolist() == [120, steps]


def test_a_task_trains_each_as_if_that_were_its_length(study, small_task, monkeypatch, tmp_path):
    costs = {"adamw": 1, "muon": 4}
    monkeypatch.setattr(equal_time, "_seconds", lambda timed: {key: [costs[key[0]] * key[1]] * 2 for key in timed})
    options = {"repeats": 2, "trials": 6, "lr": (1e-3, 1e-2)}
    results = study(small_task(steps=24), list(costs), equal="time", **options)
    for name, steps in ("adamw", 24), ("muon", 6):
        alone = study(small_task(steps=steps), [name], out=tmp_path / name, fast=False, **options)
        assert results.runs.query("optimizer == @name").test.tolist() == pytest.approx(alone.runs.test.tolist(), 1e-4)
    optimizer, scheduler = results.build("muon", small_task().model())
    for _ in range(6):
        optimizer.step()
        scheduler.step()
    assert scheduler.get_last_lr()[0] < 1e-9


def test_a_real_task_is_timed_but_not_in_a_dry_run(study, small_task, tmp_path):
    assert study(small_task(), ["adamw", "soap"], equal="time", dry_run=True).runs > 0
    assert not (tmp_path / "study").exists()
    results = study(small_task(), ["adamw", "soap"], equal="time")
    steps = dict(results.summary[["optimizer", "steps"]].values)
    assert steps == results.curves.groupby("optimizer").step.max().to_dict()


def test_a_command_is_told_its_length(study, tmp_path, monkeypatch):
    monkeypatch.setattr(equal_time, "_seconds", lambda timed: {key: [len(key[0]) * key[1]] * 2 for key in timed})
    monkeypatch.setattr(equal_time, "MOST_PASSES", 1)
    (tmp_path / "train.sh").write_text("echo score $2.$3")
    task = steepest.Command(
        "sh train.sh {optimizer} {steps} {seed}", score="score", higher_is_better=True, steps=60, folder=tmp_path
    )
    results = study(task, ["sgd", "lion"], equal="time", trials=0)
    assert results.runs.test.astype(int).tolist() == [60, 45]


def test_what_takes_no_length_is_refused(study):
    deaf = steepest.Function(lambda run: len(run.name), higher_is_better=True)
    for task, words in [
        (deaf, "takes none"),
        (steepest.Command("python train.py", score="loss", higher_is_better=False), "takes none"),
        (replace(deaf, steps=100), r"never read run\.steps"),
    ]:
        with pytest.raises(steepest.SteepestError, match=words):
            study(task, ["adamw", "lion"], equal="time")
