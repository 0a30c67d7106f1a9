"""What the kinds of code build on. A kind is a function that returns the options of its task."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy

STEPS, LATE = 14, 9  # probe steps are over well before


def blobs(count, seed):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (count,), generator=generator)
    return torch.randn(count, 6, generator=generator) + 1.5 * torch.eye(3, 6)[labels], labels


def kind(expect=None, **study):
    """`expect` says of some speed-ups whether they must be used, or must not be."""

    def mark(function):
        function.expect, function.study = expect or {}, study
        return function

    return mark


def fixed(model):
    """With the same weights on every seed."""
    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        parameter.data.copy_(0.4 * torch.randn(parameter.shape, generator=generator))
    return model


class Net(nn.Module):
    def __init__(self, first=None, middle=None):
        super().__init__()
        self.first, self.middle, self.head = first or nn.Linear(6, 8), middle or nn.Tanh(), nn.Linear(8, 3)
        self.steps = 0
        fixed(self)

    @property
    def is_late(self):
        return self.steps >= LATE

    def features(self, x):
        return self.middle(self.first(x))

    def forward(self, x):
        self.steps += self.training
        return self.head(self.features(x))


def ramped(count):
    """A loss whose smoothing sets in once `count()` is high."""
    return {"loss": lambda logits, y: cross_entropy(logits, y, label_smoothing=min(0.9, max(0, count() - LATE) / 8))}


def changed_late(change, model=Net):
    def batch_loss(model, batch):
        if model.training and model.steps == LATE:
            change(model)
        return cross_entropy(model(batch[0]), batch[1])

    return {"model": model, "batch_loss": batch_loss}


def with_term(term, model=Net):
    """`term(model, x, y)` is reckoned at every step, and counts late."""

    def batch_loss(model, batch):
        return cross_entropy(model(batch[0]), batch[1]) + model.is_late * term(model, *batch)

    return {"model": model, "batch_loss": batch_loss}


def scored_by(predict):
    def evaluate(model, batches):
        return sum(float(cross_entropy(predict(model, x), y)) for x, y in batches)

    return {"evaluate": evaluate, "higher_is_better": False}
