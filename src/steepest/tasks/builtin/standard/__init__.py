"""The standard suite. Each task is a module whose `task(small)` gives it in either size."""

from collections.abc import Callable
from functools import partial

from steepest.tasks.builtin.datasets import load_images
from steepest.tasks.builtin.shakespeare import read_plays
from steepest.tasks.builtin.standard import autoencoder, finetune, gpt, resnet, tabular, vit
from steepest.tasks.task import Task


def suite(*, small: bool) -> dict[str, Callable[[], Task]]:
    """Return a function that builds each task. All data is fetched now, so that none is found missing hours in."""
    finetune.pretrained(small)
    read_plays()
    for data_set in "cifar10", "mnist":
        load_images(data_set, labelled=True)
    modules = gpt, resnet, vit, autoencoder, tabular, finetune
    return {module.__name__.rpartition(".")[2]: partial(module.task, small) for module in modules}
