"""Which optimizer fits a table of numbers best? Run `python examples/tabular_regression.py`."""

import numpy as np
import pandas as pd
from torch import nn

import steepest

# Friedman's first benchmark stands in for your `pd.read_csv(...)`: five columns that matter, and five that don't.
random = np.random.default_rng(0)
table = pd.DataFrame(random.uniform(size=(3000, 10)), columns=list("abcdefghij"))
table["target"] = 10 * np.sin(np.pi * table.a * table.b) + 20 * (table.c - 0.5) ** 2 + 10 * table.d + 5 * table.e
table["target"] += random.normal(size=len(table))

inputs = table.drop(columns="target").to_numpy("float32")
targets = table[["target"]].to_numpy("float32")  # one column, like the model's output


def model():
    # BatchNorm standardises the columns from training batches alone, so held-out rows leak nothing.
    return nn.Sequential(
        nn.BatchNorm1d(10), nn.Linear(10, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)
    )


def rmse(outputs, targets):
    return (outputs - targets).square().mean().sqrt()


# Each repeat splits its own validation and test rows off the table.
task = steepest.Task(
    model, (inputs, targets), loss=nn.MSELoss(), metric=rmse, higher_is_better=False, epochs=8, name="tabular"
)

if __name__ == "__main__":
    print(steepest.compare(task, ["momentum", "rmsprop", "adam", "muon"]))
