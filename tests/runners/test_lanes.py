"""Lanes. Off a GPU they take turns with no graph, which tests all of them but the capture."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from steepest import Contender
from steepest.execution.site import Site
from steepest.runners.task.speedups import choice, lanes

FIELD = [Contender(name, name, fixed={"lr": 0.01}) for name in ("adamw", "muon", "schedulefree")]


@pytest.fixture
def study(study, device, monkeypatch):
    fit = choice.fit

    def with_lanes(repeat, *others):
        count = 1 if isinstance(repeat.task.model, nn.Module) else 2
        return replace(fit(repeat, *others), obstacles={choice.STACKS: "not here", choice.LANES: ""}, lanes=count)

    monkeypatch.setitem(choice.FEWEST_RUNS, choice.LANES, 1)
    monkeypatch.setattr(choice, "fit", with_lanes)
    return partial(study, optimizers=FIELD, device=device)


def convolutional():
    layers = nn.Unflatten(1, (1, 2, 3)), nn.Conv2d(1, 4, 2), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Dropout(0.3), nn.Linear(8, 8), nn.Linear(8, 3))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.out, self.unused = nn.LSTM(2, 4, batch_first=True), nn.Linear(4, 3), nn.Linear(1, 1)

    def forward(self, x):
        return self.out(self.rnn(x.view(-1, 3, 2))[0][:, -1])


def scores(results):
    return [run.outcome.test for run in results.study.runs]


@pytest.mark.parametrize(
    "options",
    [
        {"model": convolutional, "clip": 0.5, "batch_size": 50},
        {"model": Recurrent, "accumulate": 2, "metric": "accuracy"},
        {"model": convolutional(), "evaluate": lambda model, _: model[2].running_mean.sum(), "higher_is_better": True},
    ],
)
def test_lanes_give_the_plain_runs_scores(study, small_task, tmp_path, options):
    fast, plain = study(small_task(**options)), study(small_task(**options), fast=False, out=tmp_path / "plain")
    assert all(run.outcome.ways == ["lanes"] for run in fast.study.runs), fast.study.task.ways
    assert scores(fast) == pytest.approx(scores(plain), rel=1e-3)


def test_a_late_counter_and_shared_tensors_rule_lanes_out(study, small_task, device, tmp_path):
    calls, backbone, scratch = [0], nn.Linear(6, 6), torch.zeros(8, device=device)

    def penalty(model):
        calls[0] += model.training
        return (calls[0] > 6) * model[0].weight.square().sum()

    def scribbling(model):
        scratch.copy_(model[0].bias.detach())
        return (scratch.clone() * model[0].bias).sum()

    tasks = {
        "to differ": small_task(penalty=penalty),
        "same weights": small_task(model=lambda: nn.Sequential(backbone, nn.Linear(6, 3))),
        "all runs share": small_task(penalty=scribbling),
    }
    for reason, task in tasks.items():
        fast, plain = study(task), study(task, fast=False, out=tmp_path / "plain")
        assert reason in fast.study.task.ways["lanes"]
        assert scores(fast) == scores(plain)


def test_lanes_are_audited_in_the_precision_that_trains(study, small_task, device):
    calls = [0]

    def loss(outputs, targets):  # each lane counts for itself, so only a lane that comes second is wrong
        calls[0] += outputs.requires_grad
        return nn.functional.cross_entropy(outputs, targets) * (1 + calls[0] * (outputs.dtype == torch.bfloat16))

    assert "to differ" in study(small_task(loss=loss), precision="bf16").study.task.ways["lanes"]
    assert study(small_task(), precision="bf16").study.task.ways["lanes"] == ""


def test_no_graph_replays_a_batch_that_holds_an_object():
    """CUDA is absent, so a stand-in for a graph shows which batches would be replayed."""
    model = nn.Linear(1, 1)
    lane = object.__new__(lanes._CapturedLane)
    repeat = SimpleNamespace(device=torch.device("cpu"), loss=lambda model, batch: model(batch[0].x).sum())
    lanes._Lane.__init__(lane, repeat, model)
    lane.graphs, lane._entered, lane._capture = {}, nullcontext, lambda *_: lambda *_: "replayed"
    assert lane.differentiate((torch.ones(1), {"scale": 0.5, "mask": None}), 1.0, True, 0) == "replayed"
    for value in 1.0, 5.0:
        graph = SimpleNamespace(x=torch.tensor([value]))
        assert lane.differentiate((graph,), 1.0, True, 0) == model(graph.x)


def test_the_audit_runs_on_a_cluster_whose_device_this_machine_lacks(study, small_task, device, monkeypatch, tmp_path):
    distributed = pytest.importorskip("distributed")
    task = small_task(model=convolutional)
    plain = study(task, fast=False, out=tmp_path / "plain")
    monkeypatch.setattr(Site, "can_train_here", False)
    monkeypatch.setattr("steepest.runners.task.assignment.TaskAssignment.do", None)
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, silence_logs=50, **settings) as cluster:
        remote = study(task, cluster=cluster.scheduler_address, workers=None)
    assert all(run.outcome.ways == ["lanes", "workers"] for run in remote.study.runs)
    assert scores(remote) == pytest.approx(scores(plain), rel=1e-3)


def test_the_count_follows_the_memory_where_the_runs_train(monkeypatch):
    site = SimpleNamespace(environment={"device": "cuda", "memory": "81920 MiB"}, compile=False, precision="fp32")
    repeat = SimpleNamespace(new_model=convolutional, task=SimpleNamespace(model=convolutional))

    def fit(gigabytes):
        monkeypatch.setattr(choice, "_memory", lambda *_: (0, gigabytes * 2**30))
        return choice.fit(repeat, site, False)

    assert [(fit(size).lanes, fit(size).obstacles["lanes"]) for size in (1, 5, 15)] == [
        (8, ""),
        (4, ""),
        (1, "a run fills the device"),
    ]
