"""Precision, compiling, checkpoints, further metrics and schedules, each against a plain loop or torch's own."""

import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional

from steepest import Contender, SteepestError
from steepest.contenders.contender import gather
from steepest.contenders.tuning import Tuning
from steepest.execution.generators import reseed, reseed_step
from steepest.execution.site import open_site
from steepest.execution.torch_settings import Arithmetic, torch_settings
from steepest.records import Planned
from steepest.runners.task.runner import TaskRunner
from steepest.runners.task.speedups.choice import FEWEST_RUNS

FEWEST_STACKED = FEWEST_RUNS["stacks"]  # This is the product's own threshold, which conftest.py lowers.
SGD = Contender("sgd", "sgd", fixed={"lr": 2.0})


def network():
    model = nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 3))
    for index, parameter in enumerate(model.parameters()):
        parameter.data = 0.3 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(index))
    return model


@pytest.fixture
def data(blobs):
    return {"train": blobs(30), "val": blobs(50, 1), "test": blobs(50, 2)}


@pytest.fixture
def task(small_task, data):
    return partial(small_task, model=network, epochs=30, **data)


def plain_run(data, factor=lambda step: 1.0, dtype=None):
    """Yields the model after each step."""
    model = network()
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=2.0), torch.amp.GradScaler("cpu", enabled=bool(dtype))
    for step in range(30):
        optimizer.param_groups[0]["lr"] = 2.0 * factor(step)
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype, enabled=bool(dtype)):
            loss = functional.cross_entropy(model(data["train"][0]), data["train"][1]) * (20 if dtype else 1)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        yield model


def loss_on(model, split):
    return functional.cross_entropy(model(split[0]), split[1]).item()


@pytest.mark.parametrize("others", [0, 11])
def test_the_best_checkpoint_is_scored_and_its_weights_are_kept(study, task, data, others):
    history = [(loss_on(model, data["val"]), loss_on(model, data["test"])) for model in plain_run(data)]
    assert min(history) != history[-1]
    slow = [Contender(f"slow{index}", "sgd", fixed={"lr": 1e-4 * (index + 1)}) for index in range(others)]
    run = partial(study, task(), [SGD, *slow], schedule="constant", score_at="best", keep_weights=True)
    outcome = (results := run()).study.runs[0].outcome
    assert (outcome.val, outcome.test) == pytest.approx(min(history), rel=1e-4)
    assert outcome.ways == (["stacks"] if others else [])
    (model := network()).load_state_dict(torch.load(results.weights))
    assert loss_on(model, data["test"]) == pytest.approx(outcome.test, rel=1e-4)
    written = results.weights.stat().st_mtime_ns
    assert run().weights.stat().st_mtime_ns == written


def test_further_metrics(study, task, data):
    torchmetrics = pytest.importorskip("torchmetrics")
    f1 = partial(torchmetrics.F1Score, "multiclass", num_classes=3, average="macro")
    *_, model = plain_run(data)
    outputs, labels = model(data["test"][0]), data["test"][1]
    metrics = {"f1": f1(), "accuracy": "accuracy", "undefined": lambda *_: math.nan}
    (run,) = study(task(metrics=metrics), [SGD], schedule="constant").study.runs
    expected = {"f1": f1()(outputs, labels).item(), "accuracy": (outputs.argmax(1) == labels).float().mean().item()}
    assert run.outcome.metrics == pytest.approx(expected | {"undefined": None})
    with pytest.raises(SteepestError, match="one number"):
        study(task(metrics=[lambda outputs, _: outputs]), [SGD])


@pytest.mark.parametrize(
    ("schedule", "factor"),
    [
        ("wsd", lambda step: (step + 1) / 2 if step < 2 else min(1, (30 - step) / 6)),
        (lambda step, steps: 0.5 ** (3 * step // steps), lambda step: 0.5 ** (step // 10)),
    ],
)
def test_schedules(study, task, data, schedule, factor):
    *_, model = plain_run(data, factor)
    results = study(task(), [SGD], schedule=schedule, repeats=3)
    assert results.study.runs[0].outcome.test == pytest.approx(loss_on(model, data["test"]), rel=1e-4)
    assert results.build("sgd", model)[1].lr_lambdas[0](27) == factor(27)
    assert ("your_schedule" if callable(schedule) else '"wsd"') in str(results)


def test_a_schedule_of_one_argument_is_refused(study, task):
    with pytest.raises(SteepestError, match=r"function \(step, steps\)"):
        study(task(), [SGD], schedule=lambda step: 1)


def test_fp16_scales_its_loss_as_torchs_scaler_does(study, task, data):
    """The first steps overflow, and are skipped."""
    models = plain_run(data, lambda step: 0.005, torch.float16)
    assert loss_on(next(models), data["test"]) == loss_on(network(), data["test"])
    *_, model = models
    steep = task(loss=lambda outputs, labels: 20 * functional.cross_entropy(outputs, labels))
    (run,) = study(
        steep, [Contender("sgd", "sgd", fixed={"lr": 0.01})], schedule="constant", precision="fp16"
    ).study.runs
    assert run.outcome.test / 20 == pytest.approx(loss_on(model, data["test"]), rel=2e-3)


def test_the_model_is_compiled_once_for_all_runs(study, task, tmp_path):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    class Net(nn.Sequential):
        def forward(self, x):
            return self[2](self[1](self[0](x)))

    counts = []
    with torch.compiler.set_stance(force_backend=backend):
        for repeats in 1, 4:
            results = study(task(model=lambda: Net(*network())), [SGD], compile=True, repeats=repeats)
            counts.append(len(graphs))
    assert 0 < counts[0] == counts[1]
    assert results.study.runs[0].outcome.test == pytest.approx(
        study(task(), [SGD]).study.runs[0].outcome.test, rel=1e-4
    )


@pytest.mark.parametrize("precision", ["highest", "high", "medium"])
def test_a_worker_takes_over_the_matmul_precision_and_can_still_read_it(precision):
    usual = Arithmetic.current()
    try:
        torch.set_float32_matmul_precision(precision)
        users = Arithmetic.current()
        usual.adopt()
        users.adopt()
        with torch_settings(torch.device("cpu"), 1, "tf32"):
            assert torch.backends.cuda.matmul.allow_tf32
        assert (torch.get_float32_matmul_precision(), Arithmetic.current()) == (precision, users)
    finally:
        usual.adopt()


@pytest.mark.parametrize(("precision", "expected"), [(None, "high"), ("fp32", "highest")])
def test_fp32_that_is_asked_for_overrules_the_scripts_own_precision(study, small_task, precision, expected):
    def loss(outputs, targets):
        assert torch.get_float32_matmul_precision() == expected
        assert torch.backends.cudnn.allow_tf32 == (precision is None)
        return functional.cross_entropy(outputs, targets)

    usual = Arithmetic.current()
    try:
        torch.set_float32_matmul_precision("high")
        results = study(small_task(loss=loss), ["sgd"], precision=precision)
        assert {run.outcome.status for run in results.study.runs} == {"ok"}
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        usual.adopt()


def test_a_forecast_does_not_count_on_stacks_that_the_model_rules_out(small_task):
    def branching(outputs, targets):
        return functional.cross_entropy(outputs, targets) * (1 if outputs.sum().item() else 2)

    site = open_site(workers=0, device="cpu")
    runs = [Planned("sgd", {"lr": 0.1}, 0, "grid", 0, trial) for trial in range(10)]
    for loss, is_stacked in (functional.cross_entropy, True), (branching, False):
        runner = TaskRunner(small_task(loss=loss), gather("sgd"), Tuning(), site, SimpleNamespace(callbacks=()))
        assert (runner.seconds(runs) / runner.seconds(runs[:1]) < 9.999) == is_stacked


def test_a_worker_only_warns_of_nondeterminism_if_the_script_does():
    with torch_settings(torch.device("cpu"), threads=1):
        torch.use_deterministic_algorithms(True, warn_only=True)
        scripts = Arithmetic.current()
        torch.use_deterministic_algorithms(False)
        scripts.adopt()
        assert torch.are_deterministic_algorithms_enabled()
        assert torch.is_deterministic_algorithms_warn_only_enabled()


def test_a_steps_seed_decides_its_random_numbers(device):
    def draw(seeder, seed):
        seeder(seed, device)
        return torch.rand(3, device=device).tolist()

    assert draw(reseed_step, 1) != draw(reseed_step, 2) == draw(reseed, 2)


def test_the_checks_take_few_passes_through_the_model(study, small_task, blobs, tmp_path):
    def loss(outputs, targets):
        with open(tmp_path / "passes", "a") as file:
            file.write("t" if outputs.requires_grad else "e")
        return functional.cross_entropy(outputs, targets)

    study(small_task(loss=loss, val=blobs(40, 1), test=blobs(40, 2)), ["adam", "sgd"], dry_run=True)
    passes = (tmp_path / "passes").read_text()
    assert passes.count("t") <= 13 + 4 * 2  # Each optimizer takes four. A slow model gets six fewer for timing.
    assert passes.count("e") <= 3 + 2  # Each split's extreme labels are tried, and the held-out ones are scored.


def test_the_narrow_rounds_of_the_default_design_are_not_stacked(study, small_task, monkeypatch):
    monkeypatch.setitem(FEWEST_RUNS, "stacks", FEWEST_STACKED)
    optimizers = ["sgd", "momentum", "nesterov", "adam", "adamw", "rmsprop"]
    results = study(small_task(steps=2), optimizers, runs=30)
    assert results.study.task.ways["stacks"]
    assert all(run.outcome.ways == [] for run in results.study.runs)
