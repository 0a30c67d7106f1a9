"""Each faster way against plain torch, and models that must not be given one."""

import copy
import io
import random
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune

from steepest import optim
from steepest.contenders.recipe import PLAIN, Recipe
from steepest.training import engines, linear, pooling_kernels, rewrites, shortcuts, tracing
from steepest.training.dropout import OwnDropout
from steepest.training.loop import train
from steepest.training.pooled_convolution import pooled_convolution
from steepest.training.surroundings import surroundings
from steepest.training.workload import Shortcuts


@pytest.fixture(autouse=True, scope="module")
def _as_in_a_worker():
    with surroundings(torch.device("cpu"), threads=1):
        yield


quick = settings(max_examples=40, deadline=None, derandomize=True)


def assert_same_derivatives(ours, theirs, inputs):
    inputs = [tensor for tensor in inputs if tensor.requires_grad]
    direction = torch.randn(theirs().shape)

    def derivatives(function):
        first = torch.autograd.grad(function(), inputs, direction)
        traced = torch.autograd.grad(function().square(), inputs, direction, create_graph=True)
        return function(), *first, *torch.autograd.grad(sum(each.square().sum() for each in traced), inputs)

    for found, expected in zip(derivatives(ours), derivatives(theirs), strict=True):
        assert found.shape == expected.shape
        assert (found - expected).norm() <= 1e-4 * expected.norm() + 1e-6


@quick
@given(st.data())
def test_pooled_convolution(data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    torch.manual_seed(0)
    size, channels = draw(1, 2, 3, 5), draw(1, 3, 11, 32)
    layer = nn.Conv2d(channels, draw(1, 4, 19), size, padding=draw(0, 1, 2), bias=draw(True, False))
    images = torch.randn(draw(1, 7, 20), channels, size + draw(1, 2, 9), size + draw(1, 4, 17))
    images[:, :, : size + 1] = 0  # a blank background, where windows tie
    images.requires_grad_(draw(True, False))
    assert "PooledConvolution" in pooled_convolution(images, layer, layer.padding[0]).grad_fn.name()
    assert_same_derivatives(
        lambda: pooled_convolution(images, layer, layer.padding[0]),
        lambda: functional.max_pool2d(layer(images).relu(), 2),
        [images, *layer.parameters()],
    )


def test_kernels_run_with_nowhere_to_cache_them(monkeypatch):
    monkeypatch.setattr("numba.core.caching.CacheImpl._locator_classes", [])
    assert pooling_kernels._kernel(lambda number: number + 1)(1) == 2


def test_pooling_does_not_hide_nan():
    layer, images = nn.Conv2d(1, 2, 1), torch.randn(1, 1, 4, 4)
    images[0, 0, 0, 1] = torch.nan
    assert pooled_convolution(images, layer, 0).isnan().equal(functional.max_pool2d(layer(images), 2).isnan())


@quick
@given(st.integers(1, 5), st.integers(1, 5), st.integers(1, 6), st.integers(1, 6), st.booleans())
def test_upsampled_convolution(inputs, outputs, height, width, bias):
    torch.manual_seed(0)
    layer, images = nn.Conv2d(inputs, outputs, 3, padding=1, bias=bias), torch.randn(2, inputs, height, width)
    assert_same_derivatives(
        lambda: rewrites.upsampled_convolution(images, layer),
        lambda: layer(functional.interpolate(images, scale_factor=2)),
        [images.requires_grad_(), *layer.parameters()],
    )


@pytest.mark.parametrize("shape", [(128, 300), (8, 16, 300), (700, 50)])
def test_fast_products(monkeypatch, shape):
    monkeypatch.setattr(linear, "onednn_is_faster", torch.backends.mkldnn.is_available)
    torch.manual_seed(0)
    layer, rows = nn.Linear(shape[-1], 130), torch.randn(shape, requires_grad=True)
    forward = linear.fast_products(layer, stacked=False)[layer]
    assert_same_derivatives(
        lambda: forward(rows), lambda: functional.linear(rows, layer.weight, layer.bias), [rows, *layer.parameters()]
    )


@pytest.mark.parametrize("shape", [(9, 4), (9, 100), (9, 4, 2)])
def test_a_stacks_cross_entropy(shape):
    torch.manual_seed(0)
    logits, targets = torch.randn(shape, requires_grad=True), torch.randint(4, shape[:1] + shape[2:])
    targets[3] = -100
    assert_same_derivatives(
        lambda: engines._cross_entropy(logits, targets), lambda: functional.cross_entropy(logits, targets), [logits]
    )


class Tutorial(nn.Module):
    """As PyTorch's tutorials write it, with a `view` that channels-last alone would break."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.out = nn.Conv2d(1, 4, 3, padding=1), nn.Conv2d(4, 6, 3), nn.Linear(6 * 2 * 2, 3)

    def features(self, x):
        x = functional.max_pool2d(functional.relu(self.first(x)), 2)
        return functional.relu(functional.max_pool2d(self.second(x), (2, 2)))

    def forward(self, x):
        return self.out(functional.dropout(self.features(x).view(x.size(0), -1), 0.1, self.training))


class Branching(Tutorial):
    def forward(self, x):
        return self.out(self.features(x if x.sum() > 0 else -x).flatten(1))


class SkipsAtRandom(Tutorial):
    def forward(self, x):
        return self.out(self.features(x * (2 if self.training and random.random() < 0.1 else 1)).flatten(1))


class Counting(Tutorial):
    calls = 0

    def forward(self, x):
        self.calls += self.training
        return self.out(self.features(x * (2 if self.calls > 4 else 1)).flatten(1))


class BranchingView(Tutorial):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


class ReadsInPlace(Tutorial):
    def features(self, x):
        x = self.first(x)
        pooled = functional.max_pool2d(functional.relu(x, inplace=True), 2)
        return functional.max_pool2d(self.second(pooled + functional.avg_pool2d(x, 2)), 2)


class FrozenFeatures(Tutorial):
    def forward(self, x):
        with torch.no_grad():
            x = self.features(x)
        return self.out(x.flatten(1))


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Adversarial(Tutorial):
    def forward(self, x):
        return self.out(Reversal.apply(self.features(x)).flatten(1))


class LimitsItsWeights(Tutorial):
    def forward(self, x):
        self.out.weight.data = self.out.weight.data.renorm(2, 0, 0.7)  # no limit at first
        return self.out(self.features(x).flatten(1))


class ClampsEveryWeight(Tutorial):
    def forward(self, x):
        for parameter in self.parameters():
            parameter.data.clamp_(-0.4, 0.4)
        return self.out(self.features(x).flatten(1))


class WarmsUp(Tutorial):
    def __init__(self):
        super().__init__()
        self.register_buffer("step", torch.tensor(0))

    def forward(self, x):
        self.step.add_(self.training)
        return self.out(self.features(x * (2 if self.step > 4 else 1)).flatten(1))


class FreezesItsNorm(Tutorial):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(1)

    def forward(self, x):
        self.norm.eval()
        return self.out(self.features(self.norm(x * 2)).flatten(1))


class TakesACleanPass(Tutorial):
    def __init__(self):
        super().__init__()
        self.noise = nn.Dropout(0.5)

    def forward(self, x):
        self.noise.eval()
        x = self.noise(x)
        self.noise.train(self.training)
        return self.out(self.features(x).flatten(1))


class HasAFixedTarget(Tutorial):
    def forward(self, x):
        with torch.no_grad():
            target = self.features(-x)
        return self.out((self.features(x) + 1e-5 * target).flatten(1))


class MayTakeAMask(Tutorial):
    def forward(self, x, mask=None, scaled=False):
        return super().forward((x if mask is None else x * mask) * (2 if scaled else 1))


class CallsTheFunction(Tutorial):
    def features(self, x):
        return super().features(functional.conv2d(x, self.first.weight[:1], padding=1))


def overlapping():
    return nn.Sequential(nn.Conv2d(1, 3, 3), nn.ReLU(), nn.MaxPool2d(2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def assert_as_plain(repeat_of, task, repeat, stack=1, groups=PLAIN):
    setting = Recipe(optim.SGD, groups, "constant"), {"lr": 0.1}
    none = Shortcuts(own_dropout=repeat.workload.shortcuts.own_dropout)
    fast, plain = train(repeat, [setting] * stack)[-1], train(repeat_of(task, none), [setting])[0]
    assert fast.status == "ok"
    assert fast.curves.train_loss == pytest.approx(plain.curves.train_loss, rel=1e-3)
    assert fast.test == pytest.approx(plain.test, rel=1e-3)
    assert fast.artifacts == plain.artifacts


@pytest.fixture
def image_task(small_task):
    images = torch.randn(100, 1, 12, 12, generator=torch.Generator().manual_seed(0))
    return partial(small_task, model=Tutorial, train=(images, torch.arange(100) % 3), steps=12, batch_size=10)


@pytest.mark.parametrize(
    ("model", "channels_last", "rewrite"),
    [
        (Tutorial, True, True),
        (ReadsInPlace, True, True),
        (overlapping, True, True),
        (MayTakeAMask, True, True),
        (CallsTheFunction, True, True),
        (LimitsItsWeights, True, False),
        (ClampsEveryWeight, True, False),
        (WarmsUp, True, False),
        (FreezesItsNorm, True, False),
        (HasAFixedTarget, True, False),
        (TakesACleanPass, True, False),
        (Branching, True, False),
        (SkipsAtRandom, True, False),
        (Counting, True, False),
        (FrozenFeatures, True, False),
        (Adversarial, True, False),
        (BranchingView, False, False),
    ],
)
def test_a_convolutional_model_takes_what_it_can(image_task, repeat_of, model, channels_last, rewrite):
    task = image_task(model=model)
    repeat = repeat_of(task)
    assert (repeat.workload.shortcuts.channels_last, repeat.workload.shortcuts.rewrite) == (channels_last, rewrite)
    assert_as_plain(repeat_of, task, repeat)


def test_a_loss_that_goes_around_forward_keeps_channels_last(image_task, repeat_of):
    def batch_loss(model, batch):
        return functional.cross_entropy(model.out(model.features(batch[0]).flatten(1)), batch[1])

    chosen = repeat_of(image_task(loss=None, batch_loss=batch_loss)).workload.shortcuts
    assert (chosen.channels_last, chosen.rewrite) == (True, False)


def scores_a_changed_copy(model, batches):
    twin = copy.deepcopy(model)
    twin.first.weight.mul_(3)
    return sum(functional.cross_entropy(twin(images), labels) for images, labels in batches)


def saves_and_listens(model, batches):
    torch.save(model, io.BytesIO())
    heard = []
    model.first.register_forward_hook(lambda *_: heard.append(1))
    model(next(iter(batches))[0])
    return {"heard": bytes(heard)}


def prunes(model):
    prune.l1_unstructured(model.first, "weight", 0.5)
    return model.parameters()


def swaps_a_layer(model):
    model.out = nn.Sequential(nn.Tanh(), model.out)
    return model.parameters()


@pytest.mark.parametrize(
    ("options", "groups"),
    [
        ({"evaluate": scores_a_changed_copy, "higher_is_better": False}, PLAIN),
        ({"artifacts": saves_and_listens}, PLAIN),
        ({}, prunes),
        ({}, swaps_a_layer),
    ],
)
def test_the_users_code_gets_the_model_as_it_was_written(image_task, repeat_of, options, groups):
    task = image_task(**options)
    repeat = repeat_of(task)
    assert repeat.workload.shortcuts.rewrite
    assert_as_plain(repeat_of, task, repeat, groups=groups)


class Switched(Tutorial):
    scale = 1

    def forward(self, x):
        return super().forward(x * self.scale)


def test_a_rewritten_model_follows_attributes_that_are_set_later():
    torch.manual_seed(0)
    model, plain, images = Switched(), Switched().eval(), torch.randn(2, 1, 12, 12)
    plain.load_state_dict(model.state_dict())
    model.forward = tracing.TracedForward(model)
    for scale in range(1, 2 * tracing.MAX_TRACES):
        model.scale = plain.scale = scale
        torch.testing.assert_close(model.eval()(images), plain(images))


def test_and_tensors_that_are_replaced():
    model, images = Switched().eval(), torch.randn(2, 1, 12, 12)
    traced = tracing.TracedForward(model)
    for scale in 1.0, 2.0, 3.0:
        model.scale = torch.tensor(scale)
        torch.testing.assert_close(traced(images), model(images))
    assert not traced.fell_back


def clipped_by_hook():
    model = Dense()
    model.out.weight.register_hook(lambda gradient: gradient.clamp(-1000, 1000))
    return model


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.out = nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 3)

    def forward(self, x):
        return self.out(self.norm(self.first(x)))


class TiedAndFrozen(Dense):
    def __init__(self):
        super().__init__()
        self.again, self.frozen = nn.Linear(6, 6), nn.Linear(6, 6).requires_grad_(False)
        self.again.weight = self.first.weight

    def forward(self, x):
        return super().forward(self.frozen(self.again(self.frozen(x))))


class ReadsValues(Dense):
    def forward(self, x):
        return super().forward(x) * (1 if self.first.weight.sum().item() > 0 else 2)


class KeepsCount(Dense):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


class Averages(Dense):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", self.first.weight.detach().clone())

    def forward(self, x):
        self.average = torch.lerp(self.average, self.first.weight.detach(), 0.001)
        return super().forward(x @ self.average)


class Anneals(Dense):
    def train(self, mode=True):
        self.norm.momentum *= 1 if mode else 0.5
        return super().train(mode)


class OnAGraph(Dense):
    def __init__(self):
        super().__init__()
        self.register_buffer("neighbours", torch.eye(6).roll(1, 0).to_sparse())

    def forward(self, x):
        return super().forward(torch.sparse.mm(self.neighbours, x.T).T)


class HoldsALambda(Dense):
    def __init__(self):
        super().__init__()
        del self.norm
        self.block = lambda x: self.first(x).relu()

    def forward(self, x):
        return self.out(self.block(x))


class ListsAWeight(Dense):
    def __init__(self):
        super().__init__()
        self.listed = [self.first.weight]

    def forward(self, x):
        return super().forward(x + 1e-5 * self.listed[0].square().sum())


class TiedByMemory(Dense):
    def __init__(self):
        super().__init__()
        self.back = nn.Parameter(self.first.weight.t())

    def forward(self, x):
        return super().forward(x @ self.back)


class ClosesOverAView(Dense):
    def __init__(self):
        super().__init__()
        view = self.first.weight.detach()
        self.mix = lambda x: x @ view

    def forward(self, x):
        return super().forward(self.mix(x))


class HooksAnActivation(Dense):
    def forward(self, x):
        x = super().forward(x)
        if x.requires_grad:
            x.register_hook(lambda gradient: gradient.clamp(-1, 1))
        return x


class Unused(Dense):
    def forward(self, x):
        return self.out(x)


@pytest.mark.parametrize(
    ("model", "stacks"),
    [
        (Dense, True),
        (TiedAndFrozen, True),
        (HoldsALambda, True),
        (ListsAWeight, False),
        (TiedByMemory, False),
        (ClosesOverAView, False),
        (HooksAnActivation, False),
        (ReadsValues, False),
        (KeepsCount, False),
        (Averages, False),
        (Anneals, False),
        (OnAGraph, False),
        (Unused, False),
        (clipped_by_hook, False),
    ],
)
def test_a_small_model_is_stacked_if_it_can_be(small_task, repeat_of, model, stacks, monkeypatch):
    monkeypatch.setattr(linear, "MIN_PRODUCT", 0)  # as if the layers were large
    task = small_task(model=model)
    repeat = repeat_of(task)
    assert (repeat.workload.shortcuts.stack > 1) == stacks
    assert_as_plain(repeat_of, task, repeat, stack=3 if stacks else 1)


def tagged():
    model = HoldsALambda()
    model.first.weight.slow = True
    return model


@pytest.mark.parametrize("as_instance", [False, True])
def test_a_stacks_members_are_the_users_model(small_task, repeat_of, as_instance):
    def evaluate(model, batches):
        return functional.cross_entropy(*next((model(inputs), labels) for inputs, labels in batches))

    def groups(model):
        assert model.first.weight.slow
        return model.parameters()

    def artifacts(model, _):
        torch.save(model.state_dict(), file := io.BytesIO())
        return {"size": b"%d" % file.tell()}

    model = tagged() if as_instance else tagged
    task = small_task(model=model, evaluate=evaluate, higher_is_better=False, artifacts=artifacts)
    repeat = repeat_of(task)
    assert repeat.workload.shortcuts.stack > 1
    assert_as_plain(repeat_of, task, repeat, stack=3, groups=groups)


class Reweights(nn.CrossEntropyLoss):
    calls = 0

    def forward(self, outputs, targets):
        self.calls += torch.is_grad_enabled()
        return functional.cross_entropy(outputs, targets, self.weight if self.calls > 10 else None)


def test_a_loss_module_counts_the_steps_of_its_own_run(small_task, repeat_of):
    task = small_task(loss=Reweights(torch.tensor([1.0, 1, 30])), steps=20)
    repeat = repeat_of(task)
    for _ in range(2):
        assert_as_plain(repeat_of, task, repeat, stack=2)


def test_a_stack_scores_a_loss_that_is_no_plain_mean_as_a_single_run_does(small_task, repeat_of, blobs):
    weighted = nn.CrossEntropyLoss(weight=torch.tensor([1, 10, 30], dtype=torch.float64))  # as scikit-learn gives them
    task = small_task(loss=weighted, test=blobs(seed=1), batch_size=8)
    assert repeat_of(task).workload.shortcuts.replay_stacks
    assert_as_plain(repeat_of, task, repeat_of(task), stack=2)


@pytest.mark.parametrize("inplace", [False, True])
def test_our_dropout_is_dropout(inplace):
    torch.manual_seed(0)
    layer, ones = nn.Dropout(0.2, inplace), torch.ones(100_000)
    with OwnDropout():
        assert layer.eval()(ones).equal(torch.ones(100_000))
        dropped = layer.train()(ones)
    assert (dropped is ones) == inplace
    assert dropped.unique().tolist() == [0, 1.25]
    assert dropped.mean().item() == pytest.approx(1, abs=0.005)


def test_it_gives_a_stack_the_masks_of_a_run_alone(small_task, repeat_of, monkeypatch):
    monkeypatch.setattr(shortcuts, "FUSED_DROPOUT", {"cpu", "cuda"})
    repeat = repeat_of(small_task())
    assert repeat.workload.shortcuts.own_dropout
    assert repeat.workload.shortcuts.replay_stacks
    assert_as_plain(repeat_of, small_task(), repeat, stack=2)
