"""Tasks as users write them, and the mistakes that probe steps must find."""

import copy
import itertools
import random
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset

from steepest import Contender, SteepestError, Task


@pytest.fixture
def once(study):
    """The outcome of one run of Adam."""

    def run(task, optimizer=None):
        (only,) = study(task, [optimizer or Contender("adam", "adam", fixed={"lr": 0.05})]).study.runs
        assert only.outcome.status == "ok", only.outcome.error
        return only.outcome

    return run


class Rows(Dataset):
    def __init__(self, inputs, labels, transform=None):
        self.inputs, self.labels, self.transform = inputs, labels, transform or (lambda row: row)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(self.inputs[index]), int(self.labels[index])


FORMS = {
    "float64 arrays with int32 labels": lambda x, y: (x.double().numpy(), y.int().numpy()),
    "pandas": lambda x, y: (pd.DataFrame(x.numpy()), pd.Series(y.numpy())),
    "nullable pandas": lambda x, y: (pd.DataFrame(x.numpy()).convert_dtypes(), pd.Series(y.numpy()).convert_dtypes()),
    "unsigned labels": lambda x, y: (x, y.numpy().astype(np.uint16)),
    "a list of two": lambda x, y: [x, y],
    "nested lists": lambda x, y: (x.tolist(), y.tolist()),
    "TensorDataset": TensorDataset,
    "Subset": lambda x, y: Subset(TensorDataset(x, y), range(len(y))),
    "Dataset": Rows,
    "a list of examples": lambda x, y: list(zip(x.numpy(), y.tolist(), strict=True)),
}


def test_every_form_of_the_same_data_gives_the_same_result(once, small_task, blobs):
    expected = once(small_task()).curves
    for name, form in FORMS.items():
        assert once(small_task(train=form(*blobs()))).curves == expected, name


def test_data_too_large_for_memory_is_read_as_it_goes(once, small_task, blobs, monkeypatch, tmp_path):
    inputs, labels = blobs()
    np.save(tmp_path / "inputs.npy", inputs.numpy())
    on_disk = Rows(np.load(tmp_path / "inputs.npy", mmap_mode="c"), labels)
    expected = once(small_task()).curves
    assert once(small_task(train=on_disk, version="1")).curves == expected
    monkeypatch.setattr("steepest.runners.task.checks.data.free_memory", lambda: 1000)
    assert once(small_task(train=on_disk)).curves == expected


class Stream(IterableDataset):
    def __init__(self, inputs, labels):
        self.rows = list(zip(inputs, labels, strict=True))

    def __iter__(self):
        return iter(self.rows)


def test_loaders(once, small_task, blobs):
    train, test = TensorDataset(*blobs()), TensorDataset(*blobs(seed=1))
    held_out = DataLoader(test, 64, shuffle=True)
    for loader in (
        DataLoader(train, 40, shuffle=True),
        lambda seed: DataLoader(train, 40, shuffle=True, generator=torch.Generator().manual_seed(seed)),
        Stream(*blobs()),
    ):
        outcome = once(small_task(train=loader, test=held_out, metric="accuracy", epochs=4))
        assert outcome.curves.train_steps[-1] == 20
        assert outcome.test > 0.7
    endless = small_task(train=lambda seed: itertools.cycle(DataLoader(train, 40)), test=held_out, steps=9)
    assert once(endless).curves.train_steps[-1] == 9


def test_regression_with_a_metric_over_the_whole_split(once, small_task, blobs):
    inputs, _ = blobs()

    def r2(outputs, targets):
        assert len(targets) == 40
        return 1 - np.square(outputs.numpy() - targets.numpy()).mean() / targets.numpy().var()

    task = partial(small_task, model=lambda: nn.Linear(6, 1), train=(inputs, inputs[:, :1] * 2), loss=nn.MSELoss())
    assert once(task(metric=r2, higher_is_better=True, epochs=20, batch_size=16)).test > 0.99


@dataclass
class Sentences:
    tokens: torch.Tensor
    lengths: list
    labels: torch.Tensor


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.rnn, self.out = nn.Embedding(5, 8), nn.GRU(8, 8, batch_first=True), nn.LazyLinear(2)

    def forward(self, batch):
        packed = nn.utils.rnn.pack_padded_sequence(self.embedding(batch.tokens), batch.lengths, True, False)
        return self.out(self.rnn(packed)[1][0])


def test_text_of_variable_length(once, small_task):
    def collate(examples):
        tokens = [torch.tensor(example["tokens"]) for example in examples]
        labels = torch.tensor([example["label"] for example in examples])
        return Sentences(nn.utils.rnn.pad_sequence(tokens, batch_first=True), [len(each) for each in tokens], labels)

    def accuracy(model, batches):
        return torch.cat([model(batch).argmax(1) == batch.labels for batch in batches]).float().mean()

    examples = [{"tokens": [1 + i % 2] * (1 + i % 7), "label": i % 2} for i in range(100)]
    task = small_task(
        model=Reader,
        train=examples,
        collate=collate,
        loss=None,
        batch_loss=lambda model, batch: functional.cross_entropy(model(batch), batch.labels),
        evaluate=accuracy,
        higher_is_better=True,
        epochs=5,
    )
    assert once(task).test == 1


def test_dict_batches(once, small_task, blobs):
    inputs, labels = blobs()
    task = small_task(
        train={"x": inputs, "y": labels},
        loss=None,
        batch_loss=lambda model, batch: functional.cross_entropy(model(batch["x"]), batch["y"]),
    )
    assert once(task).curves == once(small_task()).curves


def test_pretrained_weights_are_copied_for_each_run_and_frozen_ones_stay(study, small_task):
    backbone = nn.Sequential(nn.Linear(6, 8).requires_grad_(False), nn.Linear(8, 8))
    before = {name: tensor.clone() for name, tensor in backbone.state_dict().items()}

    def artifacts(model, batches):
        return {name: tensor.numpy().tobytes() for name, tensor in model[0].state_dict().items()}

    whole = nn.Sequential(backbone, nn.Linear(8, 3))
    for model in whole, lambda: whole, lambda: nn.Sequential(backbone, nn.Linear(8, 3)):
        twins = [Contender(name, "adamw", fixed={"lr": 0.05 + i * 1e-12}) for i, name in enumerate("ab")]
        first, second = (run.outcome for run in study(small_task(model=model, artifacts=artifacts), twins).study.runs)
        assert first.test == pytest.approx(second.test)
        assert first.artifacts["0.weight"] == before["0.weight"].numpy().tobytes()
        assert first.artifacts["1.weight"] != before["1.weight"].numpy().tobytes()
        torch.testing.assert_close(backbone.state_dict(), before, rtol=0, atol=0)


def test_batch_norm_never_gets_a_batch_of_one(once, small_task, blobs):
    task = small_task(
        model=lambda: nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 3)), train=blobs(81), test=blobs(seed=1)
    )
    assert once(task).curves.train_steps[-1] == 4


def test_a_third_party_optimizer_with_modes(once, small_task):
    schedulefree = pytest.importorskip("schedulefree")
    theirs = once(small_task(), Contender("theirs", schedulefree.AdamWScheduleFree, fixed={"lr": 0.1}))
    ours = once(small_task(), Contender("ours", "schedulefree", fixed={"lr": 0.1}))
    assert theirs.test == pytest.approx(ours.test, rel=1e-4)


@pytest.mark.parametrize(
    ("outputs", "targets", "loss", "expected"),
    [
        ([[0.2], [-0.2]], [[1.0], [1.0]], nn.BCEWithLogitsLoss(), 0.5),
        ([[0.2], [0.4]], [[0.0], [0.0]], nn.BCELoss(), 1),
        ([[1.0, 0], [0, 1]], [[0, 1.0], [0, 1]], nn.CrossEntropyLoss(), 0.5),
        ([[1.0, 0], [0, 1]], [0, -100], nn.CrossEntropyLoss(), 1),
        ([[1.0, 0], [1, 0]], [0, 1], lambda o, t: functional.cross_entropy(o, t, ignore_index=1), 1),
        ([[1.0, 0], [0, 1]], [[0, 1.0], [0, 1]], partial(functional.cross_entropy, label_smoothing=0.1), 0.5),
        ([[[1.0, 0, 0], [0, 1, 1]]] * 2, [[0, 1, 0]] * 2, nn.CrossEntropyLoss(), 2 / 3),
        ([[[1.0, 0], [0, 1], [0, 1]]] * 2, [[0, 1, 0]] * 2, lambda o, t: functional.cross_entropy(o.mT, t), 2 / 3),
    ],
)
def test_accuracy_follows_the_shapes_and_the_loss(study, small_task, outputs, targets, loss, expected):
    data = torch.tensor(outputs), torch.tensor(targets)
    task = small_task(model=lambda: nn.PReLU(init=1), train=data, test=data, loss=loss, metric="accuracy")
    assert study(task, ["sgd"], trials=0).study.untrained[0].test == pytest.approx(expected)


def jitter(row):
    return row + torch.randn_like(row)


def rarely(row):
    return -row if random.random() < 0.02 else row


def with_nan(inputs, labels):
    inputs[137, 2] = torch.nan
    return inputs, labels


def unseeded(tensor):
    return tensor + random.SystemRandom().random()


def unseeded_model():
    model = nn.Linear(6, 3)
    model.bias.data = unseeded(model.bias.data)
    return model


class LearnsItsScale(nn.PReLU):
    def forward(self, outputs, targets):
        return functional.cross_entropy(outputs * self.weight, targets)


MISTAKES = {
    "no optimizer would train them": lambda x, y: {"loss": LearnsItsScale()},
    "loss on the test data is NaN": lambda x, y: {"test": DataLoader(Rows(*with_nan(x, y)), 50)},
    "would be split off it with that augmentation": lambda x, y: {"train": Rows(x, y, jitter)},
    "split off it with": lambda x, y: {"train": Rows(x, y, rarely), "batch_size": 2},
    "val gives random examples": lambda x, y: {"val": Rows(x, y, jitter)},
    "test gives random examples": lambda x, y: {"test": DataLoader(Rows(x, y, jitter), 50)},
    "prepare is random": lambda x, y: {"prepare": lambda batch: (jitter(batch[0]), batch[1])},
    "train is not repeatable": lambda x, y: {"train": Rows(x, y, unseeded)},
    "Training is not repeatable": lambda x, y: {"augment": lambda batch, _: (unseeded(batch[0]), batch[1])},
    "model is not repeatable": lambda x, y: {"model": unseeded_model},
    "loader cannot be split": lambda x, y: {"train": DataLoader(Rows(x, y))},
    "It must be a pair": lambda x, y: {"train": iter([(x, y)])},
    r"lengths are \[200, 199\]": lambda x, y: {"train": (x, y[1:])},
    "not a block of numbers": lambda x, y: {"train": (x, ["cat"] * 200)},
    "no examples": lambda x, y: {"train": []},
    "too few": lambda x, y: {"train": (x[:3], y[:3])},
    "first in row 137": lambda x, y: {"train": with_nan(x, y)},
    "tuning would see the test metric": lambda x, y: {"val": (x + 1, y), "test": (x + 1, y)},
    "test is the same data": lambda x, y: {"val": DataLoader(Rows(x, y), 32), "test": DataLoader(Rows(x, y), 64)},
    "shapes cannot be multiplied": lambda x, y: {"model": lambda: nn.Linear(7, 3)},
    "Target 3 is out of bounds": lambda x, y: {"train": (x, torch.cat([y[:-1], torch.tensor([3])])), "batch_size": 2},
    r"ZeroDivisionError \(test_user_tasks.py, line": lambda x, y: {"model": lambda: 1 / 0},
    "must return a torch.nn.Module": lambda x, y: {"model": lambda: None},
    "no trainable parameters": lambda x, y: {"model": nn.ReLU},
    "tensor of one number": lambda x, y: {"loss": nn.CrossEntropyLoss(reduction="none")},
    "Using a target size": lambda x, y: {"model": lambda: nn.Linear(6, 1), "train": (x, x[:, 0]), "loss": nn.MSELoss()},
    "pass batch_loss": lambda x, y: {"train": {"x": x, "y": y}},
    "ambiguous": lambda x, y: {"train": (x, x[:, :3]), "loss": nn.MSELoss(), "metric": "accuracy"},
    "must be one number": lambda x, y: {"metric": lambda outputs, targets: outputs, "higher_is_better": True},
    "needs higher_is_better": lambda x, y: {"metric": lambda outputs, targets: 1},
    "Did you mean accuracy": lambda x, y: {"metric": "acuracy"},
    "exactly one of epochs and steps": lambda x, y: {"epochs": None},
    r"pass CrossEntropyLoss\(\)": lambda x, y: {"loss": nn.CrossEntropyLoss},
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named_before_the_study_starts(study, small_task, blobs, tmp_path, message):
    with pytest.raises(SteepestError, match=message):
        study(small_task(**MISTAKES[message](*blobs())), ["sgd"])
    assert not (tmp_path / "study").exists()


def test_random_training_data_is_fine_with_held_out_data_of_its_own(once, small_task, blobs):
    noisy, clean = (once(small_task(train=Rows(*blobs(), each), test=blobs(seed=1))) for each in (jitter, None))
    assert noisy.curves.train_loss[-1] > clean.curves.train_loss[-1]


def test_a_version_vouches_for_data_that_is_not_repeatable(study, small_task, blobs, numbers):
    task = small_task(train=Rows(*blobs(), unseeded), test=blobs(seed=1), version="scraped in May")
    assert numbers(study(task, ["sgd"], trials=0)) == numbers(study(task, ["sgd"], trials=0))


def test_metrics_and_evaluation_code_written_for_other_tools(once, small_task):
    def error_rate(y_true, y_pred):
        return (y_pred.argmax(1) != y_true).float().mean()

    def evaluate(model, loader):
        assert len(loader) == sum(1 for _ in loader) == 3
        return sum((model(x).argmax(1) != y).sum() for x, y in loader) / len(loader.dataset)

    expected = 1 - once(small_task(metric="accuracy", batch_size=16)).test
    for scorer in {"metric": error_rate}, {"evaluate": evaluate}:
        assert once(small_task(**scorer, higher_is_better=False, batch_size=16)).test == pytest.approx(expected)


def test_a_frame_of_mixed_columns(once, small_task, blobs):
    inputs, labels = blobs()
    inputs[:, 0] = inputs[:, 0] > 0
    frame = pd.DataFrame(inputs.numpy()).astype({0: bool})
    assert once(small_task(train=(frame, labels))).curves == once(small_task(train=(inputs, labels))).curves


def test_a_frame_of_whole_numbers_stays_whole(once, small_task, blobs):
    _, labels = blobs()
    frame = pd.DataFrame({"user": labels, "item": labels.flip(0)})
    frames = frame, frame.astype({"user": np.int8, "item": np.int16})
    wide, narrow = (once(small_task(model=lambda: nn.EmbeddingBag(3, 3), train=(each, labels))) for each in frames)
    assert narrow.curves == wide.curves


@pytest.mark.parametrize("loss", [functional.cross_entropy, nn.CrossEntropyLoss(torch.ones(3), label_smoothing=1e-7)])
@pytest.mark.parametrize("trials", [1, 8])
def test_batches_with_no_label_that_counts(study, small_task, blobs, trials, loss):
    (inputs, labels), test = blobs(), blobs(seed=1)
    labels[20:], test[1][50:] = -100, -100

    def whole_split(model, _):
        return {"loss": repr(functional.cross_entropy(model(test[0]), test[1]).item()).encode()}

    task = small_task(train=(inputs, labels), test=test, loss=loss, batch_size=8, artifacts=whole_split)
    for run in study(task, ["adam"], lr=(0.01, 0.1), trials=trials).study.runs:
        assert run.outcome.test == pytest.approx(float(run.outcome.artifacts["loss"]), rel=1e-5)


def test_other_terms_of_a_loss_count_in_a_batch_with_no_labels(once, small_task, blobs):
    def loss(outputs, targets):
        return functional.cross_entropy(outputs, targets) + outputs.square().mean()

    def never_nan(model, batch):
        outputs, count = model(batch[0]), (batch[1] >= 0).sum().clamp(min=1)
        return functional.cross_entropy(outputs, batch[1], reduction="sum") / count + outputs.square().mean()

    inputs, labels = blobs()
    labels[20:] = -100
    task = partial(small_task, train=(inputs, labels), test=blobs(seed=1), batch_size=8)
    assert once(task(loss=loss)).test == pytest.approx(once(task(loss=None, batch_loss=never_nan)).test, rel=1e-5)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_only_the_returned_loss_is_differentiated(once, small_task, accumulate):
    def attacked(slope, model, batch):
        inputs = batch[0].clone().requires_grad_()
        with torch.enable_grad():
            direction = slope(functional.cross_entropy(model(inputs), batch[1]), inputs).sign()
        return functional.cross_entropy(model(batch[0] + 0.3 * direction), batch[1])

    slopes = lambda loss, inputs: loss.backward() or inputs.grad, lambda *both: torch.autograd.grad(*both)[0]
    tasks = (small_task(loss=None, batch_loss=partial(attacked, each), accumulate=accumulate) for each in slopes)
    found, expected = (once(task).test for task in tasks)
    assert found == pytest.approx(expected, rel=1e-5)


def frozen_linear():
    model = nn.Linear(6, 3)
    model.weight.requires_grad_(False)
    return model


def test_groups_may_unfreeze_a_layer(once, small_task):
    thawing = Contender("sgd", "sgd", fixed={"lr": 0.1}, groups=lambda model: model.requires_grad_().parameters())
    models = frozen_linear, lambda: nn.Linear(6, 3)
    found, expected = (once(small_task(model=model, clip=1), thawing).test for model in models)
    assert found == pytest.approx(expected, rel=1e-5)


def test_a_layer_unfrozen_later_must_be_in_the_optimizer(study, small_task):
    def batch_loss(model, batch):
        model.steps = getattr(model, "steps", 0) + model.training
        model.weight.requires_grad_(model.steps > 20)
        return functional.cross_entropy(model(batch[0]), batch[1])

    task = small_task(model=frozen_linear, loss=None, batch_loss=batch_loss, steps=30)
    contenders = [Contender("grouped", "adamw", fixed={"weight_decay": 0.1}), "sgd"]
    left_out, whole = (run.outcome for run in study(task, contenders, trials=0).study.runs)
    assert "has been unfrozen" in left_out.error
    assert whole.status == "ok"


def with_own_schedule(params, lr=0.1):
    optimizer = torch.optim.SGD(params, lr)
    optimizer.register_step_post_hook(lambda *_: optimizer.param_groups[0].update(lr=0.0))
    return optimizer


def test_an_optimizer_may_set_its_own_rate(once, study, small_task):
    own = Contender("own", with_own_schedule, fixed={"lr": 0.1})
    with pytest.raises(SteepestError, match="sets its own group"):
        study(small_task(), [own])
    own = replace(own, schedule="constant")
    assert once(small_task(steps=10), own).test == once(small_task(steps=1), own).test
    optimizer, scheduler = study(small_task(), [own]).build("own", nn.Linear(6, 3))
    optimizer.step()
    scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0


def test_what_every_group_sets_cannot_be_tuned(study, small_task):
    def groups(model):
        return [{"params": model.parameters(), "weight_decay": 0.1}]

    with pytest.raises(SteepestError, match="sets its own weight_decay"):
        study(small_task(), [Contender("adamw", "adamw", space={"weight_decay": [0, 1]}, groups=groups)])


class CountsItsSteps(nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(6)
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        self.steps += self.training
        self.calls += self.training
        return self.norm(x)[:, :3]


def test_redoing_batch_norm_is_no_training_step(once, small_task):
    def evaluate(model, _):
        return model.steps + model.calls

    task = small_task(model=CountsItsSteps, evaluate=evaluate, higher_is_better=True, steps=20)
    assert once(task, Contender("modes", "schedulefree", fixed={"lr": 0.01})).test == 2 * 20


def holds_a_lambda(model):
    model.forward = lambda x: functional.linear(x, model.weight, model.bias)


def ties_by_memory(model):
    model.back = nn.Parameter(model.weight.t())
    model.forward = lambda x: x @ model.back + functional.linear(x, model.weight)


def prunes(model):
    prune.l1_unstructured(model, "weight", 0.5)


def hooks_its_gradients(model):
    def double(bias):
        bias.grad *= -2

    model.weight.register_hook(lambda gradient: gradient.relu())
    model.bias.register_post_accumulate_grad_hook(double)


@pytest.mark.parametrize(
    ("change", "workers"), [(holds_a_lambda, 0), (ties_by_memory, 0), (prunes, 0), (hooks_its_gradients, 1)]
)
def test_a_model_given_as_it_is_gets_copied_whole(study, small_task, numbers, change, workers):
    def build():
        torch.manual_seed(0)
        change(model := nn.Linear(6, 3))
        return model

    run = partial(study, optimizers=["sgd"], trials=0)
    assert numbers(run(small_task(model=build()), workers=workers)) == numbers(run(small_task(model=build)))


class Pretrained(nn.Module):
    """As it is often written: `forward` freezes a layer, and `train` returns nothing."""

    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.BatchNorm1d(6), nn.Linear(6, 3)
        self.norm.running_mean.fill_(5)

    def train(self, mode=True):
        super().train(mode)

    def forward(self, x):
        self.norm.eval()
        return self.head(self.norm(x))


def test_frozen_statistics_outlast_an_optimizer_with_modes(once, small_task):
    task = small_task(model=Pretrained, evaluate=lambda model, _: model.norm.running_mean.mean(), higher_is_better=True)
    assert once(task, Contender("modes", "schedulefree", fixed={"lr": 0.01})).test == 5


class Normalises(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.register_buffer("seen", torch.zeros(2))

    def forward(self, x):
        if self.training:
            self.seen += torch.stack([x.mean(), torch.ones(())])
        return super().forward(x - self.seen[0] / self.seen[1])


def test_a_model_may_need_a_training_batch_before_it_can_be_scored(once, small_task):
    assert once(small_task(model=Normalises)).test < 1


def test_a_mapped_file_is_left_as_it_is(study, small_task, tmp_path):
    np.save(path := str(tmp_path / "table.npy"), np.ones(3, np.float32))

    def build():
        model = nn.Linear(6, 3)
        model.register_buffer("table", torch.from_numpy(np.load(path, mmap_mode="r+")))
        return model

    study(small_task(model=build), ["sgd"])
    assert np.load(path).tolist() == [1, 1, 1]


def test_sparse_gradients_are_clipped_as_dense_ones(once, small_task):
    data = torch.arange(200).reshape(100, 2) % 5, torch.arange(100) % 3
    sparse, dense = (
        once(
            small_task(model=partial(nn.EmbeddingBag, 5, 3, sparse=each), train=data, clip=0.01),
            Contender("a", "sgd", fixed={"lr": 9}),
        )
        for each in (True, False)
    )
    assert sparse.test == pytest.approx(dense.test, rel=1e-5)


def test_a_third_party_optimizer_that_needs_hessian_products(once, small_task):
    library = pytest.importorskip("pytorch_optimizer")
    outcome = once(small_task(steps=20), Contender("a", library.AdaHessian, fixed={"lr": 0.05}))
    assert outcome.curves.train_loss[-1] < outcome.curves.train_loss[0]


class KeepsItsRate(torch.optim.SGD):
    def __init__(self, params, lr=0.1, **others):
        super().__init__(params, lr)
        self.lr = lr

    def step(self, closure=None):
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= self.lr * parameter.grad


@pytest.mark.parametrize(
    ("contender", "message"),
    [
        (Contender("a", KeepsItsRate), "escape the schedule"),
        (Contender("a", KeepsItsRate, space={"weight_decy": [0, 1]}), "Did you mean weight_decay"),
        (Contender("a", "sgd", groups=lambda model: [{"params": model.parameters(), "lr": 0.1}]), "whatever its lr"),
    ],
)
def test_an_optimizer_that_ignores_what_it_is_told_is_refused(study, small_task, contender, message):
    with pytest.raises(SteepestError, match=message):
        study(small_task(), [contender])


def test_the_report_says_what_probe_steps_noticed(study, small_task):
    task = small_task(model=nn.Linear(6, 3))
    uphill = Contender("uphill", "sgd", fixed={"lr": 0.1, "maximize": True})
    text = " ".join(str(study(task, [uphill, Contender("a", KeepsItsRate, schedule="constant")])).split())
    assert all(note in text for note in ("same weights", "No better than the untrained model: uphill"))
    assert study(small_task(), ["sgd"]).study.task.notes == []


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="This torch cannot make TorchScript.")
@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_torchscript_model_trains_like_the_model_that_it_came_from(study, small_task, tmp_path):
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))
    scores = [
        [run.outcome.test for run in study(small_task(model=each), ["sgd"], lr=(0.01, 0.3), trials=3).study.runs]
        for each in (torch.jit.script(copy.deepcopy(model)), model)
    ]
    assert scores[0] == pytest.approx(scores[1], rel=1e-4)


def test_a_frame_of_mixed_columns_keeps_its_digits_for_a_float64_model(study):
    frame = pd.DataFrame({"time": 1 + 1e-12 * np.arange(50), "count": np.arange(50)})

    def loss(model, batch):
        assert len(batch[0][:, 0].unique()) == len(batch[0])
        return model(batch[0]).square().mean()

    task = Task(lambda: nn.Linear(2, 1).double(), (frame, frame[["time"]]), batch_loss=loss, steps=3)
    assert study(task, ["adam"], trials=0).study.runs[0].outcome.status == "ok"


@pytest.mark.parametrize("relabels", [False, True])
def test_a_long_list_gives_the_same_runs_whether_or_not_it_is_stacked(study, small_task, blobs, monkeypatch, relabels):
    inputs, labels = blobs(60)
    examples = list(zip(inputs, labels, strict=True))

    def relabel(model):
        labels[:30] = 0  # the examples are views of it
        return 0.0

    def score(long_list):
        monkeypatch.setattr("steepest.runners.task.checks.data.LONG_LIST", long_list)
        task = small_task(train=examples, test=blobs(20, 1), penalty=relabel if relabels else None, steps=6)
        results = study(task, ["adam"], trials=0, fast=False)
        return results.study.runs[0].outcome.test, "reading the data once" in results.study.task.ways

    (stacked, is_still_a_list), (plain, _) = score(10), score(1000)
    assert (stacked, is_still_a_list) == (plain, relabels)
