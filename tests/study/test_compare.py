"""What a study promises: the pilot, pairing, reuse, budgets and suites."""

import importlib
import random
import re
import sys
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.stats import loguniform, randint
from torch import nn

import steepest
from steepest import Contender, SteepestError
from steepest.contenders.catalog import OPTIMIZERS
from steepest.runners.task.assignment import TaskAssignment as Assignment
from steepest.runners.task.runner import TaskRunner


@pytest.fixture
def trained():
    """The runs that are trained, as against taken from the store."""
    return []


@pytest.fixture
def study(study, trained):
    return partial(study, callbacks=[trained.append])


def test_the_pilot_spans_eight_decades_and_the_repeats_search_around_its_best(study, small_task):
    results = study(small_task(), ["adam"], repeats=2, trials=4).study
    assert [run.hyperparameters["lr"] for run in results.pilot] == pytest.approx([10.0**k for k in range(-7, 1)])
    assert all(run.outcome.test is None for run in results.pilot)
    best = min(results.pilot, key=lambda run: run.outcome.val).hyperparameters["lr"]
    for repeat in range(2):  # Sobol points: one in each quarter of the range
        decades = [np.log10(run.hyperparameters["lr"] / best) for run in results.runs if run.repeat == repeat]
        assert sorted(np.floor(2 * np.array(decades))) == [-2, -1, 0, 1]
    assert len({run.hyperparameters["lr"] for run in results.runs}) == 8


def test_rates_that_are_given_need_no_pilot(study, small_task):
    spaced = Contender("spaced", "sgd", space={"lr": loguniform(0.5, 0.6), "momentum": [0.1, 0.2]})
    results = study(small_task(), ["adam", spaced, Contender("fixed", "sgd", fixed={"lr": 0.3})], lr=(0.01, 0.02)).study
    rates = {
        name: [run.hyperparameters["lr"] for run in results.runs if run.optimizer == name]
        for name in ("adam", "spaced", "fixed")
    }
    assert results.pilot == []
    assert [len(each) for each in rates.values()] == [2, 2, 1]
    assert all(0.01 <= rate <= 0.02 for rate in rates["adam"])
    assert all(0.5 <= rate <= 0.6 for rate in rates["spaced"])


def test_without_trials_nothing_is_tuned_and_no_validation_data_is_taken(study, small_task):
    results = study(small_task(), ["adam", "adadelta"], trials=0).study
    assert [run.hyperparameters["lr"] for run in results.runs] == [1e-3, 1.0]
    assert results.task.examples == {"train": 160, "test": 40}
    assert all(run.outcome.val is None and run.outcome.test > 0 for run in results.runs)


def test_runs_are_paired_within_a_repeat_and_differ_between_repeats(study, small_task):
    results = study(small_task(), ["sgd", torch.optim.SGD], repeats=3, lr=(0.01, 1))
    ours, theirs = (
        [run.outcome.test for run in results.study.runs if run.optimizer == name] for name in ("sgd", "SGD")
    )
    assert ours == pytest.approx(theirs, rel=1e-4)
    assert len({outcome.test for outcome in results.study.untrained}) == 3


def test_tuning_never_sees_the_test_data(either_study, small_task, blobs, tmp_path):
    inputs, labels = blobs(seed=1)
    honest, misleading = (
        either_study(small_task(test=(inputs, targets), steps=20), ["adam"], out=tmp_path / name)
        for name, targets in (("honest", labels), ("misleading", (labels + 1) % 3))
    )
    chosen = [
        [(run.hyperparameters, run.outcome.val) for run in each.study.pilot + each.study.runs]
        for each in (honest, misleading)
    ]
    assert chosen[0] == chosen[1]
    rates = [each.build("adam", nn.Linear(1, 1))[0].defaults["lr"] for each in (honest, misleading)]
    assert rates[0] == rates[1]
    assert misleading.summary["mean"].item() > honest.summary["mean"].item()


def test_every_built_in_optimizer_learns(study, small_task):
    results = study(small_task(steps=30, metric="accuracy"), "all", trials=3).study
    assert len(results.contenders) == len(OPTIMIZERS)
    assert [run.outcome.error for run in results.pilot + results.runs if run.outcome.status == "failed"] == []
    for facts in results.contenders:
        scores = [run.outcome.val or 0 for run in results.pilot + results.runs if run.optimizer == facts.name]
        assert max(scores) > 0.65, facts.name
        assert facts.schedule == ("warmup" if facts.name == "schedulefree" else "cosine")


def test_a_larger_study_reuses_what_is_there(study, small_task, trained, numbers):
    first = study(small_task(), ["adam"])
    assert len(trained) == 8 + 2
    assert numbers(study(small_task(), ["adam"])) == numbers(first)
    assert len(trained) == 8 + 2
    study(small_task(), ["sgd", "adam"], repeats=2, trials=3)
    assert len(trained) == len({(run.optimizer, run.repeat, run.trial) for run in trained}) == 2 * (8 + 2 * 3)


def test_an_edit_reuses_nothing_and_deletes_nothing(study, small_task, blobs, trained):
    study = partial(study, optimizers=["sgd"], trials=0)
    inputs, labels = blobs()
    nudged = inputs.clone()
    nudged[-1, -1] += 1e-3
    edits = [
        (small_task(), {}),
        (small_task(train=(nudged, labels)), {}),
        (small_task(model=lambda: nn.Linear(6, 3)), {}),
        (small_task(loss=nn.CrossEntropyLoss(label_smoothing=1e-9)), {}),
        (small_task(epochs=3), {}),
        (small_task(clip=1e9), {}),
        (small_task(version="2"), {}),
        (small_task(), {"seed": 1}),
        (small_task(), {"schedule": "linear"}),
        (small_task(), {"precision": "bf16"}),
    ]
    for _ in range(2):
        for task, options in edits:
            study(task, **options)
        assert len(trained) == len(edits)
    study(small_task(name="renamed"))
    assert len(trained) == len(edits)


def test_so_does_an_edit_to_a_loader_that_its_first_batches_do_not_show(study, small_task, blobs, trained):
    def loader(order=range(100), limit=100):
        def collate(examples):
            inputs, labels = torch.utils.data.default_collate(examples)
            return inputs.clamp(max=limit), labels

        return torch.utils.data.DataLoader(list(zip(*blobs(), strict=True)), 10, sampler=order, collate_fn=collate)

    edits = [{}, {"order": [*range(99), 150]}, {"order": range(99)}, {"limit": 99}]
    for edit in edits * 2:
        study(small_task(train=loader(**edit), test=blobs(seed=1)), ["sgd"], trials=0)
    assert len(trained) == len(edits)


def test_a_file_that_the_loss_reads_is_part_of_the_task(study, small_task, trained, tmp_path):
    path = str(tmp_path / "scale")

    def loss(outputs, targets):
        with open(path) as file:
            return float(file.read()) * nn.functional.cross_entropy(outputs, targets)

    for scale in "1", "1.001", "1":
        (tmp_path / "scale").write_text(scale)
        study(small_task(loss=loss), ["sgd"], trials=0)
    assert len(trained) == 2


class Fragile(torch.optim.SGD):
    """Fails late, for as long as a file exists."""

    def __init__(self, params, lr=0.1, flag=""):
        super().__init__(params, lr)
        self.flag, self.steps = flag, 0

    def step(self, closure=None):
        self.steps += 1
        if self.steps == 70 and __import__("os").path.exists(self.flag):
            raise RuntimeError("out of luck")
        return super().step(closure)


def test_a_failed_run_is_no_score_and_is_tried_again(study, small_task, trained, tmp_path):
    (flag := tmp_path / "flag").touch()
    contenders = ["adam", "sgd", Contender("fragile", Fragile, fixed={"flag": str(flag)})]
    results = study(small_task(steps=70), contenders, trials=0, repeats=3)
    assert "fragile" not in results.verdict.shortlist
    assert all("out of luck" in run.outcome.error for run in results.study.runs if run.optimizer == "fragile")
    flag.unlink()
    results = study(small_task(steps=70), contenders, trials=0, repeats=3)
    assert [run.optimizer for run in trained[9:]] == ["fragile"] * 3
    assert {run.outcome.status for run in results.study.runs} == {"ok"}


def test_a_repeat_in_which_all_diverge_scores_as_the_untrained_model(study, small_task):
    results = study(small_task(), ["sgd"], lr=(1e30, 1e31))
    assert {run.outcome.status for run in results.study.runs} == {"diverged"}
    assert results.summary["mean"].item() == results.study.untrained[0].test


def test_an_interrupted_study_shows_whole_repeats_and_is_judged_sequentially(study, small_task, numbers, tmp_path):
    def interrupt(run):
        if run.repeat == 2:
            raise KeyboardInterrupt

    study = partial(study, small_task(), ["sgd", "adam"], repeats=5, trials=4, lr=(0.01, 1))
    straight = study(out=tmp_path / "straight")
    with pytest.raises(KeyboardInterrupt):
        study(callbacks=[interrupt])
    partial_study = steepest.load(tmp_path / "study").study
    assert ({run.repeat for run in partial_study.runs}, partial_study.sequential) == ({0, 1, 2}, True)
    resumed = study()
    assert numbers(resumed) == numbers(straight)
    assert (resumed.study.sequential, straight.study.sequential) == (True, False)


def test_only_a_study_extended_after_a_verdict_is_sequential(study, small_task):
    study = partial(study, small_task(), ["sgd", "adam"], trials=0)
    assert [study(repeats=repeats).study.sequential for repeats in (2, 3, 3, 4)] == [False, False, False, True]


@pytest.fixture
def clock(monkeypatch):
    """Each run takes ten seconds, where five were foretold."""

    class Clock:
        now = 0.0

        def monotonic(self):
            return self.now

    clock, do = Clock(), Assignment.do

    def slow(self, job, device):
        ended = do(self, job, device)
        for run, outcome in zip(job.runs, ended.outcomes, strict=True):
            outcome.worker_seconds = 10.0 * bool(run.name)
            clock.now += outcome.worker_seconds
        return ended

    monkeypatch.setattr(Assignment, "do", slow)
    monkeypatch.setattr(TaskRunner, "seconds", lambda _, runs: 5.0 * sum(bool(run.name) for run in runs))
    monkeypatch.setattr("steepest.comparison.driver.time", clock)
    monkeypatch.setattr("steepest.api.monotonic", clock.monotonic)
    return clock


def test_a_grids_time_is_filled_with_whole_repeats(study, small_task, clock):
    results = study(small_task(), ["sgd", "adam"], repeats=None, trials=0, time="2m 15s").study
    assert (results.planned_repeats, len(results.runs), clock.now, results.sequential) == (6, 12, 120, False)
    for dry_run in False, True:
        with pytest.raises(SteepestError, match="too short"):
            study(small_task(epochs=3), ["sgd", "adam"], trials=0, time="3s", dry_run=dry_run)
    assert len(steepest.load(study.keywords["out"]).study.runs) == 12


def test_a_time_becomes_a_stored_count_of_runs(study, small_task, clock, trained, monkeypatch):
    study = partial(study, small_task(), ["sgd", "adam"], repeats=None, trials=None)
    for dry_run in False, True:
        with pytest.raises(SteepestError, match=r"too short: the smallest study, of \d+ runs, needs about"):
            study(time="20s", dry_run=dry_run)
    first = study(time="150s")
    assert (clock.now <= 150, len(first.study.runs)) == (True, len(trained))
    monkeypatch.setattr(TaskRunner, "seconds", lambda _, runs: 0.01)  # which would now allow thousands
    for _ in range(3):
        study(time="150s")
    assert len(first.study.runs) <= len(trained) <= 0.85 * 150 / 5


def test_a_dry_run_gives_the_cost_and_writes_nothing(study, small_task, tmp_path, trained):
    cost = study(small_task(), ["sgd", "adam"], repeats=3, dry_run=True)
    assert (cost.runs, cost.steps, trained) == (2 * (8 + 3 * 2), 6, [])
    assert not (tmp_path / "study").exists()


@pytest.mark.parametrize("is_always_slow", [False, True])
def test_a_slow_first_scoring_is_not_charged_to_every_point_of_a_curve(
    study, small_task, tmp_path, monkeypatch, is_always_slow
):
    hours = tmp_path / "hours"  # A file, because a study puts the task's objects back as they were.
    hours.write_text("")

    def metric(outputs, targets):
        if is_always_slow or len(hours.read_text()) < 2:  # Each split's first scoring is slow.
            hours.write_text(hours.read_text() + "h")
        return outputs.mean()

    clock = SimpleNamespace(perf_counter=lambda: time.perf_counter() + 3600 * len(hours.read_text()))
    monkeypatch.setattr("steepest.runners.task.checks.preflight.time", clock)
    task = small_task(metric=metric, higher_is_better=True, steps=4, val=small_task().train)
    cost = study(task, ["sgd"], trials=0, dry_run=True)
    # The untrained model and the run are each scored on the test data, and the run's curve has four points.
    assert round(cost.seconds / 3600) == (2 + 4 if is_always_slow else 2)


def test_a_dry_run_subtracts_the_finished_runs_and_leaves_their_folder_as_it_is(study, small_task, tmp_path):
    study = partial(study, {"one": small_task(), "two": small_task(epochs=1)}, ["sgd", "adam"], lr=(0.01, 1))
    study(repeats=2)
    files = {path: path.read_bytes() for path in tmp_path.glob("study/*/study.db")}
    assert [cost.runs for cost in study(repeats=5, dry_run=True).values()] == [2 * 3 * 2] * 2
    assert "Every run is already done" in str(study(repeats=2, dry_run=True))
    assert [cost.runs for cost in study(repeats=2, seed=1, dry_run=True).values()] == [2 * 2 * 2] * 2
    assert (len(files), files) == (2, {path: path.read_bytes() for path in files})


def test_the_callers_generators_and_threads_are_left_alone(either_study, small_task):
    def state():
        return (
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
            random.getstate(),
            torch.get_num_threads(),
        )

    task, before = small_task(), state()
    either_study(task, ["adam"])
    assert state() == before
    assert torch.tensor(1e-40) * 1 > 0


def test_build_gives_the_optimizer_as_tuned(either_study, small_task):
    mine = Contender(
        "mine",
        lambda groups, **options: torch.optim.Adam(groups, **options),
        space={"betas": [(0.5, 0.6)]},
        groups=lambda model: [{"params": model[0].parameters()}],
    )
    task = small_task()
    results = either_study(task, ["adamw", mine], weight_decay=0.01)
    model = task.model()
    for each in results, steepest.load(results.folder):
        optimizer, scheduler = each.build("adamw", model)
        decay = {
            parameter.ndim: group["weight_decay"] for group in optimizer.param_groups for parameter in group["params"]
        }
        assert (type(optimizer), decay) == (steepest.optim.AdamW, {2: 0.01, 1: 0})
        assert scheduler.lr_lambdas[0](6) == 0
    optimizer, _ = results.build("mine", model)
    assert (optimizer.defaults["betas"], len(optimizer.param_groups[0]["params"])) == ((0.5, 0.6), 2)
    with pytest.raises(SteepestError, match="your own code"):
        steepest.load(results.folder).build("mine", model)


def test_a_suite_keeps_each_task_in_its_own_folder(study, small_task, tmp_path):
    suite = study({"../one": small_task(), "two": partial(small_task, epochs=1)}, ["sgd"], trials=0)
    assert [results.study.task.steps for results in suite.values()] == [8, 4]
    assert {results.folder.parent for results in suite.values()} == {tmp_path / "study"}
    study({"three": small_task()}, ["sgd"], trials=0)
    assert list(steepest.load(tmp_path / "study")) == ["three"]
    assert steepest.load(suite["two"].folder).study.task.steps == 4


def test_whole_numbers_are_drawn_as_integers(study, small_task):
    lbfgs = Contender("lbfgs", torch.optim.LBFGS, space={"max_iter": randint(1, 4)}, fixed={"lr": 0.1})
    runs = study(small_task(), [lbfgs]).study.runs
    assert {(type(run.hyperparameters["max_iter"]), run.outcome.status) for run in runs} == {(int, "ok")}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizers": ["adm"]}, "Did you mean adam"),
        ({"optimizers": []}, "no optimizers"),
        ({"optimizers": [torch.optim.SGD, partial(torch.optim.SGD, momentum=0.9)]}, "called 'SGD'"),
        ({"optimizers": [Contender("a", "adam", fixed={"beta": 0.9})]}, "Building a.*beta"),
        ({"optimizers": [Contender("a", "sgd", space={"momentum": [0.5, 0.9, -1]})]}, "Building a.*momentum"),
        ({"repeats": 0}, "repeats must be"),
        ({"runs": 2}, "smallest that works"),
        ({"shorten": True}, "only whole runs"),
        ({"trials": 2.5}, "trials must be"),
        ({"repeats": 10**6}, "at most 1,000,000"),
        ({"lr": (1, 0.1)}, "low <= high"),
        ({"lr": (0.1, 1), "trials": 0}, "searches nothing"),
        ({"time": "soon"}, "such as 90s"),
        ({"epochs": 0}, "epochs must be"),
        ({"baseline": "lion"}, "not one of the optimizers"),
        ({"schedule": "cosin"}, "Did you mean cosine"),
        ({"precision": "fp8"}, "Unknown precision"),
        ({"device": "gpu"}, "not a device"),
        ({"device": "cuda:99"}, "no cuda:99"),
        ({"model": "cnn1"}, "folder of images"),
    ],
)
def test_bad_options_are_named_before_anything_is_written(study, small_task, tmp_path, options, message):
    with pytest.raises(SteepestError, match=message):
        study(small_task(), **{"optimizers": ["sgd"]} | options)
    assert not (tmp_path / "study").exists()


def test_every_example_behind_a_shuffled_loader_is_part_of_the_task(study, small_task, blobs, trained):
    for row in range(3):
        inputs, labels = blobs()
        inputs[row] += 1
        loader = torch.utils.data.DataLoader(list(zip(inputs, labels, strict=True)), 2, shuffle=True)
        study(small_task(train=loader, test=blobs(seed=1), steps=2), ["sgd"], trials=0)
    assert len(trained) == 3


def test_code_that_is_looked_up_by_name_is_part_of_the_task(study, small_task, trained, tmp_path, monkeypatch):
    def loss(outputs, targets):
        return importlib.import_module("late_rules").scale(1) * nn.functional.cross_entropy(outputs, targets)

    monkeypatch.syspath_prepend(tmp_path)
    for late in "2", "33", "2":
        (tmp_path / "late_rules.py").write_text(f"def scale(step): return 1 if step < 100 else {late}")
        monkeypatch.delitem(sys.modules, "late_rules", raising=False)
        study(small_task(loss=loss), ["sgd"], trials=0)
    assert len(trained) == 2


def test_the_printed_code_builds_the_optimizer(study, small_task):
    library = pytest.importorskip("pytorch_optimizer")
    sam = Contender("sam", library.SAM, fixed={"base_optimizer": torch.optim.SGD, "lr": 0.1})
    for contender in "muon", "adamw", "schedulefree", sam:
        results = study(small_task(), [contender], repeats=3)
        names = {"model": small_task().model()}
        exec(re.search(r"^import steepest.*?^# Call", str(results), re.DOTALL | re.MULTILINE)[0], names)
        built, _ = results.build(results.verdict.leader, names["model"])
        assert type(names["optimizer"]) is type(built)
        assert names["optimizer"].state_dict()["param_groups"] == built.state_dict()["param_groups"]
