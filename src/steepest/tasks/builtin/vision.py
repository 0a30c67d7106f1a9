"""Any set of images with any of the papers' models, as a `Task` with that paper's loss, batch size and length."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from steepest.tasks.builtin import models
from steepest.tasks.image_folder.reading import ImageSet, Pair
from steepest.tasks.task import Task

NOISE_FACTOR = 0.25
KERNEL_PENALTY = 1e-4


def scale_images(batch: Pair) -> Pair:
    """Scale a batch's images from bytes to the range 0 to 1."""
    images, labels = batch
    return images / 255, labels


def scale_both(batch: Pair) -> Pair:
    """Scale an autoencoder's inputs and targets from bytes to the range 0 to 1."""
    inputs, targets = batch
    return inputs / 255, targets / 255


def kernel_penalty(model: nn.Module) -> Tensor:
    """Keras's `l2` regulariser on the convolution kernels: no factor of one half, and part of the reported loss."""
    squares = [weight.square().sum() for weight in model.parameters() if weight.ndim == 4]
    return KERNEL_PENALTY * torch.stack(squares).sum()


def with_noise(images: Tensor, generator: np.random.Generator) -> Tensor:
    """Copy the images with Gaussian noise added, clipped to the range of a pixel."""
    noisy = torch.empty_like(images)
    for source, target in zip(images.split(1024), noisy.split(1024), strict=True):  # This bounds the memory.
        noise = torch.from_numpy(generator.standard_normal(source.shape, dtype=np.float32))
        target.copy_(noise.mul_(255 * NOISE_FACTOR).add_(source).round_().clamp_(0, 255))
    return noisy


def _classification(images: ImageSet, model: str, name: str) -> Task:
    _, channels, height, width = images.splits["train"][0].shape
    task = partial(
        Task,
        train=images.splits["train"],
        val=images.splits.get("val"),
        test=images.splits.get("test"),
        loss=nn.functional.cross_entropy,
        metric="accuracy",
        prepare=scale_images,
        name=name,
        notes=images.notes,
    )
    if model == "tato":
        return task(partial(models.tato_cnn, (channels, height, width), images.classes), steps=5000, batch_size=250)
    build = partial(models.cnn, int(model.removeprefix("cnn")), (channels, height, width), images.classes)
    return task(build, penalty=kernel_penalty, epochs=50, batch_size=128)


def _reconstruction(images: ImageSet, model: str, name: str) -> Task:
    architecture, _, denoising = model.partition("-")
    generator = np.random.default_rng(0)  # The noise is drawn once, so every run and epoch sees the same images.
    pairs = {
        split: (with_noise(clean, generator) if denoising else clean, clean)
        for split, (clean, _) in sorted(images.splits.items())
    }
    return Task(
        partial(models.autoencoder, {"cae1": 4, "cae2": 8}[architecture], pairs["train"][0].shape[1]),
        pairs["train"],
        pairs.get("val"),
        pairs.get("test"),
        loss=nn.functional.mse_loss,
        prepare=scale_both,
        epochs=50,
        batch_size=128,
        name=name,
        notes=images.notes,
    )


def is_classifier(model: str) -> bool:
    """Whether `model`, one of the catalog's `MODELS`, needs labels."""
    return not model.startswith("cae")


def image_task(images: ImageSet, model: str, name: str) -> Task:
    """Build the task called `name`, which trains `model`, one of the catalog's `MODELS`, on `images`."""
    return (_classification if is_classifier(model) else _reconstruction)(images, model, name)
