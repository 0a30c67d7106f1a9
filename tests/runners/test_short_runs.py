"""Short runs, runs that blow up, and loops with a schedule of their own, each against a plain loop."""

import contextlib
import math
import os
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler

import steepest
from steepest import Contender, Function, SteepestError
from steepest.runners.task.assignment import TaskAssignment
from steepest.torch_internals import process_hooks

INPUTS = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
TARGETS = INPUTS[:, :1] - INPUTS[:, 1:2].square()
STEPS = 20

loss_of = partial(Function, higher_is_better=False)


def network():
    model = nn.Linear(4, 1)
    for parameter in model.parameters():
        nn.init.constant_(parameter, 0.3)
    return model


def fit(model, optimizer, steps, before=lambda step: None, after=lambda step: None):
    for step in range(steps):
        before(step)
        optimizer.zero_grad()
        functional.mse_loss(model(INPUTS), TARGETS).backward()
        optimizer.step()
        after(step)
    return functional.mse_loss(model(INPUTS), TARGETS).item()


def with_cosine(model, optimizer, steps):
    scheduler = steepest.schedule(optimizer, "cosine", steps=steps)
    return fit(model, optimizer, steps, after=lambda _: scheduler.step())


def takes_its_length(run):
    return with_cosine(model := network(), run.optimizer(model), run.steps)


@pytest.fixture
def trained(study):
    """The runs that the default design trains, with short runs."""

    def trained(task, **options):
        runs = []
        study(
            task, ["sgd", "adam"], repeats=None, trials=None, runs=12, shorten=True, callbacks=[runs.append], **options
        )
        return runs

    return trained


@pytest.mark.parametrize("kind", ["task", "function"])
def test_a_short_run_has_the_whole_schedule_in_a_fifth_of_the_steps(trained, kind):
    data = {split: (lambda seed, order=order: [(INPUTS[order], TARGETS[order])]) for split, order in orders().items()}
    task = steepest.Task(network, **data, loss=functional.mse_loss, steps=50)
    runs = trained(task if kind == "task" else loss_of(takes_its_length, steps=50))
    sound = [run for run in runs if run.optimizer == "sgd" and run.outcome.status == "ok" and run.outcome.val < 100]
    assert {run.length for run in sound} == {0.2, 1.0}
    for run in sound:
        optimizer = torch.optim.SGD((model := network()).parameters(), run.hyperparameters["lr"])
        assert run.outcome.val == pytest.approx(with_cosine(model, optimizer, round(50 * run.length)), rel=1e-4)


def orders():
    return {split: torch.arange(40).roll(shift) for shift, split in enumerate(("train", "val", "test"))}


def test_a_function_that_ignores_its_length_is_tuned_on_whole_runs(trained):
    def train(run):
        return fit(model := network(), run.optimizer(model), STEPS)

    lengths = [(run.length, run.outcome.ignored_length) for run in trained(loss_of(train, steps=STEPS))]
    assert lengths[0][1]
    assert lengths[-1] == (1.0, False)
    assert all(length == 1 or is_ignored for length, is_ignored in lengths)


def test_an_audit_on_a_short_run_does_not_vouch_for_whole_ones(trained, small_task, blobs, monkeypatch):
    audited, do = [], TaskAssignment.do

    def noting(assignment, job, device):
        if job.is_audited:
            audited.append(job.runs[0].length)
        return do(assignment, job, device)

    monkeypatch.setattr(TaskAssignment, "do", noting)
    runs = trained(small_task(train=list(zip(*blobs(50), strict=True)), steps=10))
    assert all("reading the data once" in run.outcome.ways for run in runs)
    assert audited == [0.2, 1.0]


def test_a_function_that_has_blown_up_is_stopped(study, tmp_path):
    def train(run):
        try:
            return fit(model := network(), run.optimizer(model), 10**4, after=lambda step: note(step))
        except Exception:
            return 0.0

    def note(step):
        (tmp_path / "step").write_text(str(step))

    (run,) = study(loss_of(train), [Contender("wild", "sgd", fixed={"lr": 1e10})]).study.runs
    assert (run.outcome.status, (tmp_path / "step").read_text()) == ("diverged", "98")


def test_a_function_that_restores_its_best_weights_has_still_diverged(study):
    def train(run):
        model = network()
        best = {name: each.clone() for name, each in model.state_dict().items()}
        run.log(STEPS, val=fit(model, run.optimizer(model), STEPS))
        model.load_state_dict(best)
        return functional.mse_loss(model(INPUTS), TARGETS)

    field = [Contender(name, "sgd", fixed={"lr": lr}) for name, lr in (("calm", 0.1), ("wild", 1e10))]
    assert [run.outcome.status for run in study(loss_of(train), field).study.runs] == ["ok", "diverged"]


def shape(step):
    return min((step + 1) / 4, (1 + math.cos(math.pi * (step - 3) / STEPS)) / 2)


def write(optimizer, lr):
    for group in optimizer.param_groups:
        group["lr"] = lr


def one_cycle(model, optimizer, peak):
    scheduler = lr_scheduler.OneCycleLR(optimizer, peak, total_steps=STEPS + 1)
    return fit(model, optimizer, STEPS, after=lambda _: scheduler.step())


def before_each_step(model, optimizer, peak):
    return fit(model, optimizer, STEPS, before=lambda step: write(optimizer, peak * shape(step)))


def after_each_step(model, optimizer, peak):
    return fit(model, optimizer, STEPS, after=lambda step: write(optimizer, peak * shape(step)))


def constant(model, optimizer, peak):
    write(optimizer, peak)
    return fit(model, optimizer, STEPS)


def warm_up_by_hand_then_cosine(model, optimizer, peak):
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

    def warm_up(step):
        if step < 3:
            write(optimizer, peak * (step + 1) / 3)

    return fit(model, optimizer, STEPS, before=warm_up, after=lambda _: scheduler.step())


def in_the_closure(model, optimizer, peak):
    def closure(step):
        write(optimizer, peak * shape(step))
        optimizer.zero_grad()
        functional.mse_loss(model(INPUTS), TARGETS).backward()

    for step in range(STEPS):
        optimizer.step(partial(closure, step))
    return fit(model, optimizer, 0)


@pytest.mark.parametrize(
    "schedule", [one_cycle, before_each_step, after_each_step, constant, warm_up_by_hand_then_cosine, in_the_closure]
)
@pytest.mark.parametrize("follows", [False, True])
def test_a_loops_own_schedule_peaks_at_the_runs_learning_rate(study, schedule, follows):
    """A loop that takes its peak from the run, here as half of its rate, is left alone."""

    def train(run):
        half = run.settings["lr"] / 2
        return schedule(model := network(), run.optimizer(model), half if follows else 3e-3)

    runs = study(loss_of(train), ["adam"], lr=(0.01, 0.3), trials=3).study.runs
    assert len({run.outcome.test for run in runs}) == 3
    for run in runs:
        optimizer = torch.optim.Adam((model := network()).parameters(), run.hyperparameters["lr"])
        expected = schedule(model, optimizer, run.hyperparameters["lr"] / (2 if follows else 1))
        assert run.outcome.test == pytest.approx(expected, rel=1e-4)


def test_a_scheduler_that_scales_the_runs_rate_costs_one_probe_for_the_whole_study(study, tmp_path):
    def train(run):
        with open(tmp_path / "calls", "a") as calls:
            calls.write("x")
        return takes_its_length(run)

    study(loss_of(train, steps=60), ["adam"], lr=(0.01, 0.1))
    assert (tmp_path / "calls").read_text() == "xxxx"  # the start that finds the scheduler, the probe and two runs


def test_a_crash_in_the_probe_of_a_schedule_changes_no_score(study, tmp_path):
    def train(run):
        with contextlib.suppress(FileExistsError):
            if run.settings["lr"] > 1:
                os.mkdir(tmp_path / "crashed")
                raise MemoryError
        return before_each_step(model := network(), run.optimizer(model), 3e-3)

    (run,) = study(loss_of(train), [Contender("sgd", "sgd", fixed={"lr": 0.1})]).study.runs
    expected = before_each_step(model := network(), torch.optim.SGD(model.parameters(), 0.1), 0.1)
    assert (run.outcome.attempts, run.outcome.test) == (2, pytest.approx(expected, rel=1e-4))


def test_a_constant_rate_that_is_set_late_is_refused(study):
    def train(run):
        optimizer = run.optimizer(model := network())
        return fit(model, optimizer, STEPS, before=lambda step: step == 5 and write(optimizer, 1e-4))

    with pytest.raises(SteepestError, match=r"From step 6 on, .* same learning rate whatever the run's is"):
        study(loss_of(train), ["adam"], lr=(0.01, 0.1))


@pytest.mark.parametrize("schedule", [one_cycle, constant])
def test_an_optimizer_of_the_functions_own_must_follow_the_runs_learning_rate(study, schedule):
    def train(run, peak=None):
        optimizer = torch.optim.Adam((model := network()).parameters(), run.settings["lr"])
        return schedule(model, optimizer, peak or run.settings["lr"])

    with pytest.raises(SteepestError, match=r"From step 1 on, .* same learning rate whatever the run's is"):
        study(loss_of(partial(train, peak=3e-3)), ["adam"], lr=(0.01, 0.1))
    assert len({run.outcome.test for run in study(loss_of(train), ["adam"], lr=(0.01, 0.1)).study.runs}) == 2
    assert not process_hooks()
