"""The training loop against loops written out by hand with torch.optim."""

import math
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import steepest
from steepest import optim
from steepest.contenders.recipe import PLAIN, Recipe
from steepest.runners.task import loop
from steepest.runners.task.speedups.choice import STACKS


def train(repeat, settings):
    return loop.train(repeat, settings, speedups={STACKS} if len(settings) > 1 else ())


def setting(factory, schedule="constant", **hyperparameters):
    return Recipe(factory, PLAIN, schedule), hyperparameters


def no_dropout():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


def whole(repeat, split):
    return [column.to(repeat.device) for column in repeat.splits[split].store.fetch(repeat.splits[split].rows)]


@pytest.mark.parametrize("stack", [1, 3])
def test_a_run_is_the_plain_loop(small_task, repeat_of, stack):
    def penalty(model):
        return 0.01 * model[0].weight.square().sum()

    repeat = repeat_of(small_task(model=no_dropout, steps=40, clip=0.5, penalty=penalty, metric="accuracy"))
    outcome = train(repeat, [setting(optim.Adam, "cosine", lr=0.05)] * stack)[-1]

    model = repeat.new_model()
    optimizer = torch.optim.Adam(model.parameters())
    for step, (inputs, targets) in zip(range(40), repeat.training_batches(), strict=False):
        factor = (step + 1) / 2 if step < 2 else (1 + math.cos(math.pi * (step - 2) / 38)) / 2
        optimizer.param_groups[0]["lr"] = 0.05 * factor
        optimizer.zero_grad()
        (functional.cross_entropy(model(inputs), targets) + penalty(model)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    inputs, targets = whole(repeat, "test")
    assert outcome.test_loss == pytest.approx(
        (functional.cross_entropy(model(inputs), targets) + penalty(model)).item(), 1e-4
    )
    assert outcome.test == pytest.approx((model(inputs).argmax(1) == targets).double().mean().item())
    assert outcome.curves.held_out_steps[-1] == outcome.curves.train_steps[-1] == 40


@pytest.mark.parametrize("stack", [1, 2])
def test_accumulating_two_batches_is_one_batch_of_both(small_task, repeat_of, stack):
    settings = [setting(optim.SGD, lr=0.3)] * stack
    halves = train(repeat_of(small_task(model=no_dropout, batch_size=20, accumulate=2)), settings)[0]
    full = train(repeat_of(small_task(model=no_dropout, batch_size=40)), settings)[0]
    assert halves.curves.train_steps == full.curves.train_steps
    assert halves.test_loss == pytest.approx(full.test_loss, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("cosine", {0: 0.2, 4: 1, 5: 1, 52.5: 0.5, 100: 0}),
        ("linear", {0: 0.2, 5: 1, 24: 0.8, 100: 0}),
        ("warmup", {1: 0.4, 99: 1}),
        ("constant", {0: 1, 99: 1}),
    ],
)
def test_schedules(name, expected):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    scheduler = steepest.schedule(optimizer, name, steps=100)
    assert {step: scheduler.lr_lambdas[0](step) for step in expected} == pytest.approx(expected)


class Gambler(torch.optim.SGD):
    def step(self, closure=None):
        torch.rand(7), np.random.rand(), random.random()
        return super().step(closure)


def test_an_optimizer_that_draws_random_numbers_changes_no_batch_or_mask(small_task, repeat_of):
    def augment(batch, generator):
        noise = torch.randn(batch[0].shape, generator=generator, device=generator.device)
        return batch[0] + noise * random.random() * np.random.rand(), batch[1]

    repeat = repeat_of(small_task(augment=augment))
    (drawing,), (quiet,) = (train(repeat, [setting(kind, lr=0.1)]) for kind in (Gambler, torch.optim.SGD))
    assert drawing.curves == quiet.curves
    assert quiet.curves != train(repeat_of(small_task()), [setting(torch.optim.SGD, lr=0.1)])[0].curves


class Lookahead(torch.optim.SGD):
    """Moves through `.data` before it asks for a gradient, as sharpness-aware optimizers do."""

    def step(self, closure):
        parameters = self.param_groups[0]["params"]
        shifts = [0.5 * parameter.grad for parameter in parameters]
        for parameter, shift in zip(parameters, shifts, strict=True):
            parameter.data += shift
        closure()
        for parameter, shift in zip(parameters, shifts, strict=True):
            parameter.data -= shift
        super().step()


@pytest.mark.parametrize(
    ("kind", "options"), [(torch.optim.LBFGS, {"lr": 0.3, "max_iter": 3}), (Lookahead, {"lr": 0.3})]
)
def test_optimizers_that_call_the_closure_themselves(small_task, repeat_of, kind, options):
    repeat = repeat_of(small_task(model=no_dropout, steps=6))
    (outcome,) = train(repeat, [setting(kind, **options)])
    model = repeat.new_model()
    optimizer = kind(model.parameters(), **options)
    for _, batch in zip(range(6), repeat.training_batches(), strict=False):

        def closure(batch=batch):
            optimizer.zero_grad()
            loss = functional.cross_entropy(model(batch[0]), batch[1])
            loss.backward()
            return loss

        closure()
        optimizer.step(closure)
    inputs, targets = whole(repeat, "test")
    assert outcome.test_loss == pytest.approx(functional.cross_entropy(model(inputs), targets).item(), rel=1e-4)


def test_a_foreign_optimizer_costs_no_second_forward_pass(small_task, repeat_of):
    def model():
        return nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 3))

    training = loop.Training(repeat_of(small_task(model=model, steps=7)), [setting(Gambler, lr=0.1)])
    list(training.steps(tested=True))
    assert training.engine.model[0].num_batches_tracked == 7


@pytest.mark.parametrize("stack", [1, 2])
def test_schedule_free_is_scored_at_its_average_with_fresh_batch_norm(small_task, repeat_of, stack):
    schedulefree = pytest.importorskip("schedulefree")

    def build():
        return nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 3))

    repeat = repeat_of(small_task(model=build, steps=12))
    outcome = train(repeat, [setting(optim.ScheduleFreeAdamW, lr=0.2)] * stack)[0]
    model = repeat.new_model()
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), lr=0.2)
    optimizer.train()
    batches = [batch for _, batch in zip(range(12), repeat.training_batches(), strict=False)]
    for inputs, targets in batches:
        optimizer.zero_grad()
        functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    optimizer.eval()
    torch.optim.swa_utils.update_bn(batches[:3], model)
    inputs, targets = whole(repeat, "test")
    assert outcome.test_loss == pytest.approx(functional.cross_entropy(model.eval()(inputs), targets).item(), rel=1e-3)


def test_a_diverged_run_stops_and_leaves_its_stack_alone(small_task, repeat_of):
    repeat = repeat_of(small_task(steps=40))
    sound = setting(optim.Adam, lr=0.01)
    wild, beside_wild = train(repeat, [setting(optim.SGD, lr=1e30), sound])
    _, beside_sound = train(repeat, [sound, sound])
    assert (wild.status, wild.val, wild.test) == ("diverged", None, None)
    assert len(wild.curves.train_steps) < len(beside_wild.curves.train_steps)
    assert (beside_wild.test, beside_wild.curves) == (beside_sound.test, beside_sound.curves)
    assert beside_wild.test == pytest.approx(train(repeat, [sound])[0].test, rel=1e-4)  # the same dropout masks


def test_a_loss_that_raises_on_nan_is_divergence(small_task, repeat_of, blobs, device):
    if device.type == "cuda":
        pytest.skip("on a GPU this is an assertion that ends the process")
    inputs, labels = blobs()
    task = small_task(
        model=lambda: nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 8), nn.Linear(8, 1), nn.Sigmoid()),
        train=(inputs, (labels[:, None] == 0).float()),
        loss=nn.BCELoss(),
    )
    outcomes = [train(repeat_of(task), [setting(optim.SGD, lr=lr)])[0] for lr in (1e30, 0.1)]
    assert [outcome.status for outcome in outcomes] == ["diverged", "ok"]


class Brittle(torch.optim.SGD):
    def step(self, closure=None):
        raise KeyError("a fault in the code")


def test_an_error_with_sound_weights_is_a_failure(small_task, repeat_of):
    (outcome,) = train(repeat_of(small_task()), [setting(Brittle, lr=0.1)])
    assert (outcome.status, outcome.test) == ("failed", None)
    assert "a fault in the code" in outcome.error
    assert "test_loop.py" in outcome.error


def attentive():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
    return nn.Sequential(nn.Linear(6, 12), nn.Unflatten(1, (3, 4)), layer, nn.Flatten(), nn.Linear(12, 3))


@pytest.mark.parametrize(("model", "stack"), [(no_dropout, 2), (attentive, 1)])
def test_bf16_is_close_to_fp32_but_not_the_same(small_task, repeat_of, model, stack):
    exact, rough = (
        train(repeat_of(small_task(model=model), precision=precision), [setting(optim.Adam, lr=0.01)] * stack)[0].test
        for precision in ("fp32", "bf16")
    )
    assert rough != exact
    assert rough == pytest.approx(exact, rel=0.02)
