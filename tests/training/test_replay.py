"""Recorded steps and pinned optimizer steps against the plain ones. On a GPU, the recordings are CUDA graphs."""

import random
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from steepest import optim
from steepest.contenders.recipe import PLAIN, Recipe
from steepest.optim.pinned import PinnedStep, can_pin
from steepest.training import replay, shortcuts
from steepest.training.loop import Training, train
from steepest.training.recording import record
from steepest.training.workload import Shortcuts


@pytest.fixture(autouse=True)
def _single_runs_are_replayed_on_a_cpu_too(monkeypatch):
    monkeypatch.setitem(shortcuts.REPLAY_BYTES, "cpu", 2**30)


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.out = nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)

    def change(self, x):
        return x

    def forward(self, x):
        return self.out(functional.dropout(self.norm(self.first(self.change(x))).relu_(), 0.2, self.training))


class Views(Dense):
    def change(self, x):
        x = x.clone()
        x[:, 1:3] *= x[:, [5, 4]]
        return torch.cat(x.view(-1, 2, 3).mT.flatten(1).chunk(2, 1)[::-1], 1)


class AddsToAConstant(Dense):
    def change(self, x):
        total = torch.tensor(1.0, device=x.device)
        total += x.mean()
        return x * total


class Attends(Dense):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(2, 1, 4, batch_first=True)

    def change(self, x):
        return self.layer(x.view(-1, 3, 2)).flatten(1)


class Convolves(Dense):
    def __init__(self):
        super().__init__()
        self.layer = nn.Conv2d(1, 1, 3, padding=1)

    def change(self, x):
        return self.layer(x.view(-1, 1, 2, 3)).flatten(1)


# Each of these keeps its course through the first steps, so that comparing those would not find it out.
class Branches(Dense):
    def change(self, x):
        return -x if x.max() > 100 else x


class Lists(Dense):
    def change(self, x):
        return x * (1 + (max(x[0].tolist()) > 100))


class Masks(Dense):
    def change(self, x):
        return x * (1 + len(x[x > 100]))


class DrawsInPython(Dense):
    def change(self, x):
        return x * (1 + (random.random() < 1e-4))


class DrawsInNumPy(Dense):
    def change(self, x):
        return x * (1 + (np.random.rand() < 1e-4))


class Counts(Dense):
    calls = 0

    def change(self, x):
        self.calls += self.training
        return x * (1 + (self.calls > 15))


class Rebuilds(Dense):
    def change(self, x):
        return x * torch.tensor([1 + (x.max() > 100).float()], device=x.device)


class ReadsASchedule(Dense):
    def __init__(self):
        super().__init__()
        self.scales = (1 + step // 15 for step in range(10**6))

    def change(self, x):
        return x * next(self.scales)


class Rebinds(Dense):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(()))

    def change(self, x):
        self.level = self.level + 0.01
        return x + self.level


def setting(optimizer=optim.SGD):
    return Recipe(optimizer, PLAIN, "cosine"), {"lr": 0.05}


def assert_replays_as_plain(repeat_of, task, runs=1, optimizer=optim.SGD, precision="fp32"):
    repeat = repeat_of(task, precision=precision)
    training = Training(repeat, [setting(optimizer)] * runs)
    training.run(tested=True)
    assert training.engine.replayer.replays >= 10
    unrecorded = replace(repeat.workload.shortcuts, replay_stacks=False, replay_alone=False)
    expected = train(repeat_of(task, unrecorded, precision), [setting(optimizer)] * runs)[-1]
    found = training.learners[-1].outcome
    assert found.curves.train_loss == pytest.approx(expected.curves.train_loss, rel=1e-4)
    assert found.test == pytest.approx(expected.test, rel=1e-4)


@pytest.mark.parametrize(
    ("model", "runs"),
    [(Dense, 1), (Dense, 3), (Views, 1), (Views, 3), (AddsToAConstant, 1), (Attends, 1), (Convolves, 1)],
)
def test_a_replayed_run_is_the_plain_run(small_task, repeat_of, model, runs):
    assert_replays_as_plain(repeat_of, small_task(model=model, steps=20, batch_size=32), runs)


@pytest.mark.parametrize("runs", [1, 2])
def test_with_accumulation_clipping_and_a_penalty(small_task, repeat_of, runs):
    task = small_task(model=Dense, steps=12, accumulate=2, clip=0.3, penalty=lambda model: model.out.weight.norm())
    assert_replays_as_plain(repeat_of, task, runs, torch.optim.Adam)


def test_in_bf16(small_task, repeat_of):
    assert_replays_as_plain(repeat_of, small_task(model=Dense, steps=20), precision="bf16")


@pytest.mark.parametrize(
    "model", [Branches, Lists, Masks, DrawsInPython, DrawsInNumPy, Counts, Rebuilds, ReadsASchedule, Rebinds]
)
def test_a_model_that_may_change_course_is_not_replayed(small_task, repeat_of, model):
    chosen = repeat_of(small_task(model=model)).workload.shortcuts
    assert not chosen.replay_alone
    assert not chosen.replay_stacks


def test_nor_is_one_that_its_evaluation_changes(small_task, repeat_of):
    def evaluate(model, batches):
        model.norm.momentum /= 2
        return 1.0

    assert not repeat_of(
        small_task(model=Dense, evaluate=evaluate, higher_is_better=True)
    ).workload.shortcuts.replay_alone


def clears_gradients(model, batches):
    model.zero_grad()
    return float(model.out.weight.norm())


def swaps_weights(model, batches):
    if model.norm.num_batches_tracked > 5:
        model.out.weight.data = model.out.weight.data.clone()
    return float(model.out.weight.norm())


def changes_a_layer_late(model, batches):
    if model.norm.num_batches_tracked > 5:
        model.norm.eps = 1.0
    return float(model.out.weight.norm())


def freezes_a_layer(model):
    model.first.requires_grad_(False)
    return model.parameters()


def adds_a_hook(model):
    def triple(weight):
        weight.grad *= 3

    model.out.weight.register_post_accumulate_grad_hook(triple)
    return model.parameters()


@pytest.mark.parametrize("runs", [1, 2])
@pytest.mark.parametrize(
    ("evaluate", "groups"),
    [
        (clears_gradients, PLAIN),
        (swaps_weights, PLAIN),
        (changes_a_layer_late, PLAIN),
        (None, freezes_a_layer),
        (None, adds_a_hook),
    ],
)
def test_what_the_users_code_does_to_a_model_takes_effect(small_task, repeat_of, runs, evaluate, groups):
    task = small_task(model=Dense, steps=20, **({"evaluate": evaluate, "higher_is_better": True} if evaluate else {}))
    repeat, chosen = repeat_of(task), (Recipe(torch.optim.SGD, groups, "constant"), {"lr": 0.05})
    assert repeat.workload.shortcuts.replay_alone
    plain = repeat_of(task, Shortcuts(own_dropout=repeat.workload.shortcuts.own_dropout))
    found, expected = train(repeat, [chosen] * runs)[-1], train(plain, [chosen])[0]
    assert found.status == "ok"
    assert found.curves.held_out_metric == pytest.approx(expected.curves.held_out_metric, rel=1e-4)


def test_numbers_in_a_stack_do_not_count_as_work_on_the_cpu():
    rows = torch.ones(2, 3, device="meta")
    assert record(lambda: torch.vmap(lambda row: 1e-4 * row.sum() / 3)(rows))[1].devices == {rows.device}
    assert len(record(lambda: rows * torch.rand(()))[1].devices) == 2


def test_one_replayer_at_a_time_has_graphs(monkeypatch):
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    monkeypatch.setattr(replay, "captured", lambda run, state, pool: run)
    first, second = (replay.Replayer([torch.ones(1)]) for _ in range(2))
    for replayer in first, second:
        replayer.captures = True
        replayer(torch.sum, torch.ones(2))
    assert (len(first.recordings), len(second.recordings)) == (0, 1)
    assert [float(first(torch.sum, torch.full((2,), value))) for value in (2.0, 3.0)] == [4, 6]


def test_weights_that_move_end_the_replays(device):
    weight = nn.Parameter(torch.ones(2, device=device))
    replayer, batch = replay.Replayer([weight]), torch.ones(2, device=device)
    results = [replayer(weight.detach().dot, batch) for _ in range(2)]
    weight.data = weight.data * 3
    results.append(replayer(weight.detach().dot, batch))
    assert list(map(float, results)) == [2, 2, 6]


def test_only_the_first_shapes_are_recorded(device):
    replayer = replay.Replayer([torch.ones(1, device=device)])
    lengths = list(range(1, 20)) * 2
    assert [float(replayer(torch.sum, torch.ones(length, device=device))) for length in lengths] == lengths
    assert replayer.replays == replay.MAX_RECORDINGS


def test_a_gpu_launches_a_step_as_one_graph(small_task, repeat_of, device):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    repeat = repeat_of(small_task(model=Convolves, steps=20))
    with mock.patch.object(
        torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=torch.cuda.CUDAGraph.replay
    ) as spy:
        assert train(repeat, [setting()])[0].status == "ok"
    assert spy.call_count >= 15


@pytest.mark.parametrize("waits", [False, True])
def test_the_rehearsal_for_a_capture_leaves_no_trace(monkeypatch, waits):
    """With a stand-in for `torch.cuda`, whose capture executes nothing."""
    count = torch.zeros(())
    recording = record(lambda: count.add_(1) * 2)[1]
    cuda = mock.create_autospec(torch.cuda)
    cuda.stream.return_value = cuda.graph.return_value = nullcontext()
    monkeypatch.setattr(replay.torch, "cuda", cuda)
    monkeypatch.setattr(replay, "_side_stream", mock.Mock())

    def run():
        result = count if cuda.graph.called else recording.run()
        if waits:
            raise RuntimeError("called a synchronizing CUDA operation")
        return result

    graph = replay.captured(run, [count], pool=None)
    assert count == 1
    assert (graph is None, cuda.graph.called) == (waits, not waits)
    assert cuda.set_sync_debug_mode.call_args == mock.call(cuda.get_sync_debug_mode())


@pytest.mark.parametrize(
    "kind",
    [
        optim.SGD,
        partial(optim.SGD, momentum=0.9, dampening=0.5),
        optim.Adam,
        optim.NAdam,
        optim.RAdam,
        optim.ADOPT,
        optim.AAdam,
    ],
)
def test_a_pinned_step_is_the_ordinary_one(kind, device):
    """RAdam and ADOPT branch on the count, and the rate of zero at step 9 changes nothing but a coefficient."""
    torch.manual_seed(0)
    pairs = [[torch.ones(size, device=device, requires_grad=True) for size in (5, 70)] for _ in range(2)]
    optimizers = [kind([{"params": [a]}, {"params": [b], "weight_decay": 0.1}], lr=0.1) for a, b in pairs]
    assert can_pin(optimizers[0])
    steps = PinnedStep(optimizers[0]), optimizers[1].step
    for weight in *pairs[0], *pairs[1]:
        weight.grad = torch.zeros_like(weight)
    for step in range(15):
        for twins in zip(*pairs, strict=True):
            twins[1].grad.copy_(twins[0].grad.normal_())
        for optimizer, take in zip(optimizers, steps, strict=True):
            optimizer.param_groups[1]["lr"] = 0.01 * abs(step - 9)
            take()
    torch.testing.assert_close(*pairs, rtol=0, atol=0)
    torch.testing.assert_close(*(optimizer.state_dict()["state"] for optimizer in optimizers), rtol=0, atol=0)


def test_an_optimizer_that_does_more_than_its_kernel_is_not_pinned():
    class Extended(optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    weights = [torch.ones(2, 2, requires_grad=True)]
    hooked = optim.SGD(weights)
    hooked.register_step_post_hook(print)
    assert not any(map(can_pin, [hooked, Extended(weights), optim.Eve(weights), optim.Muon(weights)]))
