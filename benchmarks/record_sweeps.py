"""Record learning-rate sweeps at two lengths, for benchmarks/designs.py and the tests. It takes a quarter of an hour.

python benchmarks/record_sweeps.py    # rewrites benchmarks/sweeps.csv.gz
"""

import math
from importlib.resources import files
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.nn import functional as F

from steepest import optim

STEPS, SEEDS, BATCH = (200, 1000), 6, 32
OPTIMIZERS = {
    "adamw": lambda model, lr: optim.AdamW(model.parameters(), lr=lr, weight_decay=0),
    "nesterov": lambda model, lr: optim.SGD(model.parameters(), lr=lr, momentum=0.9, nesterov=True),
    "muon": lambda model, lr: optim.Muon(model, lr=lr, weight_decay=0),
    "soap": lambda model, lr: optim.SOAP(model, lr=lr, weight_decay=0),
}


def mlp(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Linear(inputs, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, outputs)]


def digits() -> tuple[torch.Tensor, torch.Tensor]:
    with (files("steepest.tasks.builtin") / "digits.npz").open("rb") as file:
        arrays = dict(np.load(file))
    order = np.random.default_rng(0).permutation(len(arrays["labels"]))
    images, labels = torch.from_numpy(arrays["pixels"][order]), torch.from_numpy(arrays["labels"][order])
    return F.adaptive_avg_pool2d(images.view(-1, 1, 28, 28) / 255, 7).flatten(1), labels.long()


def characters():
    """The next character of Python's own help text, from the six before it."""
    text = torch.tensor([min(ord(char), 127) for char in " ".join("".join(topics.values()).split())])
    windows = text.unfold(0, 7, 1)[torch.randperm(len(text) - 6, generator=torch.Generator().manual_seed(0))]
    layers = lambda: [nn.Embedding(128, 8), nn.Flatten(), *mlp(48, 128)]  # noqa: E731
    return layers, windows[:, :6], windows[:, 6], F.cross_entropy, len(windows) - 16_000


def autoencoder():
    images, _ = digits()
    return lambda: [*mlp(49, 8), nn.Linear(8, 49)], images, images, lambda a, b: 10 * F.mse_loss(a, b), len(images) // 2


def overfitting():
    """A classifier with 400 examples, which it has learnt by heart long before a whole run ends."""
    images, labels = digits()
    return lambda: mlp(49, 10), images, labels, F.cross_entropy, 400


def train(task, optimizer_name: str, lr: float, steps: int, seed: int) -> tuple[float, float]:
    """The validation and test losses after a warm-up and a cosine decay."""
    layers, inputs, targets, loss_of, examples = task
    torch.manual_seed(seed)
    model = nn.Sequential(*layers())
    optimizer = OPTIMIZERS[optimizer_name](model, lr)
    for step, rows in enumerate(torch.randint(examples, (steps, BATCH))):
        for group in optimizer.param_groups:
            group["lr"] = lr * min((step + 1) / (0.05 * steps), 1) * (1 + math.cos(math.pi * step / steps)) / 2
        optimizer.zero_grad()
        loss = loss_of(model(inputs[rows]), targets[rows])
        if not loss.isfinite():
            return math.nan, math.nan
        loss.backward()
        optimizer.step()
    with torch.no_grad():
        val, test = (loss_of(model(inputs[examples + at :: 2]), targets[examples + at :: 2]).item() for at in (0, 1))
    return val, test


def main() -> None:
    torch.set_num_threads(1)
    rows = []
    for make in characters, autoencoder, overfitting:
        task = make()
        for name in OPTIMIZERS:
            lowest = 1e-3 if name == "nesterov" else 1e-4
            for lr in (float(f"{lowest * 10 ** (index / 4):.4g}") for index in range(14)):
                for steps in STEPS:
                    for seed in range(SEEDS):
                        rows.append((make.__name__, name, lr, steps, seed, *train(task, name, lr, steps, seed)))
            print(make.__name__, name, flush=True)
    table = pd.DataFrame(rows, columns=["task", "optimizer", "lr", "steps", "seed", "val", "test"])
    table.to_csv(Path(__file__).with_name("sweeps.csv.gz"), index=False, float_format="%.6g")


if __name__ == "__main__":
    main()
