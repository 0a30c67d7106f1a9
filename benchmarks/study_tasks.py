"""The tasks that studies.py times. The first two are written as a user would write them."""

from dataclasses import replace

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import steepest
from steepest.tasks.catalog import builtin_task


class Tabular(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU())
        self.out = nn.Linear(64, 1)

    def forward(self, x):
        return self.out(self.hidden(x)).squeeze(1)


def user_mlp():
    inputs = torch.randn(5000, 20, generator=torch.Generator().manual_seed(0))
    data = TensorDataset(inputs, inputs[:, 0] * inputs[:, 1] + inputs[:, 2].sin())
    return steepest.Task(Tabular, data, loss=nn.MSELoss(), epochs=6, batch_size=64)


class SmallCNN(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 16, 5), nn.Conv2d(16, 32, 5)
        self.fc1, self.fc2 = nn.Linear(512, 64), nn.Linear(64, 10)

    def forward(self, x):
        x = functional.max_pool2d(functional.relu(self.conv1(x)), 2)
        x = functional.max_pool2d(functional.relu(self.conv2(x)), 2)
        return self.fc2(functional.relu(self.fc1(x.view(-1, 512))))


def user_cnn():
    pixels, labels = builtin_task("digits").train
    data = TensorDataset(pixels.view(-1, 1, 28, 28), labels)
    return steepest.Task(SmallCNN, data, loss=nn.CrossEntropyLoss(), metric="accuracy", epochs=7, batch_size=64)


def _shortened(name, steps):
    """With two batches of each held-out split, so that scoring keeps about the share that it has in a full run."""
    task = builtin_task(name)
    val, test = (tuple(column[start : start + 2 * task.batch_size] for column in task.test) for start in (0, 500))
    return replace(task, val=val, test=test, epochs=None, steps=steps)


def digits():
    return builtin_task("digits")


def cae1():
    return _shortened("mnist-cae1", 80)


def cae2():
    return _shortened("cifar10-cae2", 60)


def cnn1():
    return _shortened("mnist-cnn1", 70)


def cnn3():
    return _shortened("mnist-cnn3", 30)


def transformer():
    return _shortened("shakespeare-transformer", 200)
