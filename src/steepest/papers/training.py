"""Makes a paper's columns and optimizers into the tasks and contenders of an ordinary suite."""

import io
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, partial

import torch
from PIL import Image
from torch import Tensor, nn

from steepest.contenders.contender import Contender
from steepest.errors import unknown
from steepest.papers.protocols import Column, Paper
from steepest.tasks.builtin.datasets import load_images
from steepest.tasks.builtin.vision import image_task, is_classifier
from steepest.tasks.image_folder.reading import ImageSet, Pair
from steepest.tasks.task import Task

PICTURES = 8


def _strip(images: Tensor) -> bytes:
    """Put images with values from 0 to 1 side by side in a PNG file."""
    row = torch.cat(images.float().clamp(0, 1).mul(255).round().byte().unbind(), dim=2)
    file = io.BytesIO()
    Image.fromarray(row.permute(1, 2, 0).squeeze(2).cpu().numpy()).save(file, "PNG")
    return file.getvalue()


@torch.no_grad()
def reconstructions(model: nn.Module, batches: Iterable[Pair]) -> dict[str, bytes]:
    """Return pictures of the first test images: as they are, as the model is given them, and as it draws them."""
    inputs, originals = (images[:PICTURES] for images in next(iter(batches)))
    return {"originals.png": _strip(originals), "inputs.png": _strip(inputs), "outputs.png": _strip(model(inputs))}


def _task(column: Column, images: ImageSet) -> Task:
    task = image_task(images, column.model, column.name)
    return task if is_classifier(column.model) else replace(task, artifacts=reconstructions)


def tasks(columns: Sequence[Column]) -> dict[str, Callable[[], Task]]:
    """Return a function that builds each column's task. All data is read now, so that none is missed hours later."""
    load = cache(load_images)
    return {
        column.name: partial(_task, column, load(column.data_set, labelled=is_classifier(column.model)))
        for column in columns
    }


def contenders(paper: Paper, names: Sequence[str]) -> list[Contender]:
    """Return the named optimizers, or all of the paper's, with its settings and in its order."""
    for name in names:
        if name not in paper.optimizers:
            raise unknown(f"optimizer of {paper.name}", name, paper.optimizers)
    return [
        Contender(name, name, fixed=dict(fixed))
        for name, fixed in paper.optimizers.items()
        if name in names or not names
    ]
