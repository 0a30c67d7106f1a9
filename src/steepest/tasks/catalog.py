"""The built-in tasks by name. Listing them imports neither torch nor any data."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from steepest.errors import unknown

if TYPE_CHECKING:
    from steepest.tasks.task import Task

DATA_SETS: Mapping[str, str] = {
    "mnist": "MNIST",
    "fashion-mnist": "Fashion-MNIST",
    "cifar10": "CIFAR-10",
    "lfw": "LFW",
    "flowers": "Kaggle Flowers",
}
MODELS: Mapping[str, str] = {
    "cnn1": "CNN-1",
    "cnn2": "CNN-2",
    "cnn3": "CNN-3",
    "cae1": "CAE-1",
    "cae2": "CAE-2",
    "cae1-denoising": "denoising CAE-1",
    "cae2-denoising": "denoising CAE-2",
    "tato": "Tato and Nkambou's CNN",
}
_IMAGE_TASKS = {f"{data_set}-{model}": (data_set, model) for data_set in DATA_SETS for model in MODELS}
SUITES: Mapping[str, str] = {
    "standard": "a suite for one GPU: a GPT, a ResNet, a ViT, an autoencoder, a tabular MLP and a fine-tuned encoder",
    "standard-small": "the same six tasks, small enough for two CPU cores",
}
TASKS: Mapping[str, str] = {
    "digits": "the offline demo: a 784-32-10 MLP on 5,000 MNIST digits",
    **SUITES,
    **{name: f"{MODELS[model]} on {DATA_SETS[data_set]}" for name, (data_set, model) in _IMAGE_TASKS.items()},
    "shakespeare-transformer": "a character-level transformer on tinyshakespeare",
}


def builtin_task(name: str) -> "Task | dict[str, Callable[[], Task]]":
    """Build a built-in task, or for a suite a dict of functions that each build one of its tasks.

    Data that is not in the data folder is downloaded.

    Args:
        name: One of the names that `steepest list tasks` prints, such as "digits" or "mnist-cnn1".

    Example:
        `compare(builtin_task("digits"), ["adamw", "muon"])`
    """
    if name not in TASKS:
        raise unknown("task", name, TASKS)
    if name in SUITES:
        from steepest.tasks.builtin.standard import suite

        return suite(small=name == "standard-small")
    if name == "digits":
        from steepest.tasks.builtin.digits import digits_task

        return digits_task()
    if name == "shakespeare-transformer":
        from steepest.tasks.builtin.shakespeare import shakespeare_task

        return shakespeare_task()
    from steepest.tasks.builtin.datasets import load_images
    from steepest.tasks.builtin.vision import image_task, is_classifier

    data_set, model = _IMAGE_TASKS[name]
    return image_task(load_images(data_set, labelled=is_classifier(model)), model, name)


def folder_task(path: str | PathLike[str], model: str) -> "Task":
    """Build a task that trains a built-in model on a folder of images, for 10 epochs in batches of 32.

    Args:
        path: A folder with a subfolder for each class, or with train, val and test folders that hold those.
        model: A classifier ("cnn1", "cnn2", "cnn3" or "tato"), or an autoencoder, which needs no classes ("cae1" or
            "cae2", each also with "-denoising").

    Example:
        `compare(folder_task("photos", "cnn1"), ["adamw", "muon"])`
    """
    if model not in MODELS:
        raise unknown("model", model, MODELS)
    from steepest.tasks.builtin.vision import image_task, is_classifier
    from steepest.tasks.image_folder.reading import read_folder

    folder = Path(path).expanduser()
    task = image_task(read_folder(folder, labelled=is_classifier(model)), model, f"{folder.resolve().name}-{model}")
    return replace(task, epochs=10, steps=None, batch_size=32)  # Most folders are far smaller than the papers' sets.
