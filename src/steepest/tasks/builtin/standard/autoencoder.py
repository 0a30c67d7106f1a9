"""A deep dense autoencoder on MNIST. At full size it has the widths of Hinton and Salakhutdinov's (2006)."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from torch import nn

from steepest.tasks.builtin.standard.data import image_splits
from steepest.tasks.builtin.vision import scale_both
from steepest.tasks.task import Task


def mlp(widths: Sequence[int]) -> nn.Sequential:
    """Build linear layers of these widths, with a GELU between each two."""
    layers = [layer for inputs, outputs in pairwise(widths) for layer in (nn.Linear(inputs, outputs), nn.GELU())]
    return nn.Sequential(*layers[:-1])


def autoencoder(widths: Sequence[int]) -> nn.Module:
    """Build an autoencoder whose `widths` run from the pixels to the code, which is linear."""
    return nn.Sequential(*mlp(widths), *mlp(widths[::-1]), nn.Sigmoid())


def task(small: bool) -> Task:
    """Build the task of the `standard` suite, or with `small` that of `standard-small`."""
    splits, notes = image_splits("mnist", small)
    return Task(
        partial(autoencoder, [196, 64, 32, 12] if small else [784, 1000, 500, 250, 30]),
        *((images.flatten(1),) * 2 for images, _ in splits),
        loss=nn.functional.mse_loss,
        prepare=scale_both,
        steps=1000 if small else 4000,
        batch_size=64 if small else 256,
        name="autoencoder",
        notes=notes,
    )
