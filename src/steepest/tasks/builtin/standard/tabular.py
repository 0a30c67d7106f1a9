"""An MLP that predicts the logarithm of a diamond's price from its weight, size and grades.

The table ships with the package. It is the `diamonds` data of ggplot2 (Hadley Wickham and others, MIT licence).
"""

from functools import partial
from importlib.resources import files

import numpy as np
import pandas as pd
import torch
from torch import nn

from steepest.tasks.builtin.standard.autoencoder import mlp
from steepest.tasks.builtin.standard.data import split_off
from steepest.tasks.task import Task

HELD_OUT = 5000  # rows for validation, and as many for testing


def task(small: bool) -> Task:
    """Build the task of the `standard` suite, or with `small` that of `standard-small`."""
    with files(__package__).joinpath("diamonds.csv.xz").open("rb") as file:
        table = pd.read_csv(file, compression="xz").drop_duplicates()
    table = table.query("abs(200 * z / (x + y) - depth) < 2")  # mistyped sizes would decide the score
    prices = torch.tensor(np.log(table[["price"]].to_numpy("float32")))
    features = torch.tensor(pd.get_dummies(table.drop(columns="price")).to_numpy("float32"))
    splits = split_off((features, prices), HELD_OUT, HELD_OUT)
    (spread, centre), usual_price = torch.std_mean(splits[0][0], dim=0), splits[0][1].mean()
    return Task(
        partial(mlp, [features.shape[1], *([64] * 3 if small else [512] * 4), 1]),
        *(((inputs - centre) / spread, targets - usual_price) for inputs, targets in splits),
        loss=nn.functional.mse_loss,
        epochs=4 if small else 20,
        batch_size=128 if small else 256,
        name="tabular",
    )
