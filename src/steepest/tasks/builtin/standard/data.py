"""What the suite's tasks share: splits that are the same in every run, and CIFAR-10."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from steepest.tasks.builtin.datasets import load_images
from steepest.tasks.image_folder.reading import Pair
from steepest.tasks.task import Task


def split_off(pair: Pair, *counts: int) -> list[Pair]:
    """Draw a random part of each size in `counts`. Return the remaining rows first, and then those parts."""
    # NumPy's `RandomState` draws alike in every version.
    order = torch.from_numpy(np.random.RandomState(0).permutation(len(pair[0])))
    *parts, rest = order.tensor_split(np.cumsum(counts).tolist())
    return [(pair[0][rows], pair[1][rows]) for rows in (rest, *parts)]


def image_splits(data_set: str, small: bool) -> tuple[list[Pair], list[str]]:
    """Return train, val and test, and the set's notes. Small images have half the side, and few are held out."""
    images = load_images(data_set, labelled=True)
    train, test = images.splits["train"], images.splits["test"]
    splits = [*split_off(train, len(train[0]) // (50 if small else 10)), test]
    if small:
        splits[2] = split_off(test, len(test[0]) // 5)[1]
        splits = [(functional.interpolate(pixels, None, 0.5, "bilinear"), labels) for pixels, labels in splits]
    return splits, list(images.notes)


def standardise(batch: Pair) -> Pair:
    """Give a batch of CIFAR-10's images a mean near 0 and a standard deviation near 1."""
    images, labels = batch
    return (images - 120.0) / 64, labels


def shift_and_flip(batch: Pair, generator: torch.Generator) -> Pair:
    """Move each image by up to four pixels each way, and mirror half of them."""
    images, labels = batch
    count, _, side, _ = images.shape

    def draw(choices: int) -> Tensor:
        return torch.randint(choices, (count, 1), generator=generator, device=images.device)

    pixels, examples = torch.arange(side, device=images.device), torch.arange(count, device=images.device)
    rows, columns = draw(9) + pixels, draw(9) + torch.where(draw(2) == 1, pixels.flip(0), pixels)
    padded = functional.pad(images, (4, 4, 4, 4))
    return padded[examples[:, None, None], :, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2), labels


def cifar10_task(model: Callable[[], nn.Module], small: bool, **options: Any) -> Task:
    """Build a CIFAR-10 task with these `Task` options. A small run sees no image twice, so it has no augmentation."""
    splits, notes = image_splits("cifar10", small)
    return Task(
        model,
        *splits,
        loss=functional.cross_entropy,
        metric="accuracy",
        prepare=standardise,
        augment=None if small else shift_and_flip,
        notes=notes,
        **options,
    )
