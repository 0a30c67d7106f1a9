"""A user's folder of images, decoded and sorted into splits and classes."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from steepest.errors import SteepestError
from steepest.tasks.image_folder import layout
from steepest.tasks.image_folder.classes import class_notes, labelled_images, unlabelled_images
from steepest.tasks.image_folder.images import read_images
from steepest.tasks.image_folder.splits import find_splits

Pair = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class ImageSet:
    """Images as bytes (examples × channels × height × width) with their labels, under "train", "val" or "test"."""

    splits: Mapping[str, Pair]
    classes: int
    notes: Sequence[str] = ()


def _in_order_of_content(pixels: np.ndarray, labels: list[int]) -> Pair:
    """Sorted by class and then by pixels, so that the names and formats of the files decide nothing."""
    order = sorted(range(len(labels)), key=lambda row: (labels[row], hashlib.sha256(pixels[row].data).digest()))
    return torch.from_numpy(pixels[order]), torch.tensor(labels)[order]


def read_folder(path: Path, *, labelled: bool) -> ImageSet:
    """Every image below `path`, decoded once. Unless they are `labelled`, they need no class folders."""
    root = layout.scan(path)
    if not root.images():
        raise SteepestError(f"{path} holds no images.")
    folders = find_splits(root)
    found = labelled_images(folders) if labelled else unlabelled_images(folders)
    files = {
        split: [(label, image) for label, images in enumerate(classes.values()) for image in images]
        for split, classes in found.items()
    }
    paths = [image for examples in files.values() for _, image in examples]
    pixels = np.split(read_images(paths), np.cumsum([len(examples) for examples in files.values()])[:-1])
    splits = {
        split: _in_order_of_content(images, [label for label, _ in examples])
        for (split, examples), images in zip(files.items(), pixels, strict=True)
    }
    notes = class_notes(folders, found) if labelled else []
    return ImageSet(splits, len(found["train"]), notes + layout.left_out(root, set(paths)))
