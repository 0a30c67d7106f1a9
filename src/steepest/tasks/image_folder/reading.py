"""A user's folder of images, decoded and sorted into splits and classes."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from steepest.errors import SteepestError
from steepest.tasks.image_folder import tree
from steepest.tasks.image_folder.images import read_images
from steepest.tasks.image_folder.layout import ImagesByClass, find_images, find_splits

Pair = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class ImageSet:
    """Images as bytes (examples × channels × height × width) with their labels, under "train", "val" or "test"."""

    splits: Mapping[str, Pair]
    classes: int
    notes: Sequence[str] = ()


def _in_order_of_content(pixels: np.ndarray, labels: list[int]) -> Pair:
    """Sort the examples by class and then by pixels, so that the names and formats of the files decide nothing."""
    order = sorted(range(len(labels)), key=lambda row: (labels[row], hashlib.sha256(pixels[row].data).digest()))
    return torch.from_numpy(pixels[order]), torch.tensor(labels)[order]


def _class_notes(splits: dict[str, tree.Folder], images: dict[str, ImagesByClass]) -> list[str]:
    """Write the report's notes on the classes that were found, and on what the held-out splits lack."""
    counts = [f"{name} ({sum(len(split[name]) for split in images.values()):,})" for name in images["train"]]
    notes = [f"The {len(counts):,} classes and their numbers of images: {tree.short_list(counts)}."]
    for split, folder in splits.items():
        if split not in images:
            notes.append(f"{folder.name}/ has no class folders, so the {split} split is taken off the training images.")
        elif absent := [name for name, files in images[split].items() if not files]:
            notes.append(f"{folder.name}/ lacks some classes, so its scores leave them out: {tree.short_list(absent)}.")
    return notes


def read_folder(path: Path, *, labelled: bool) -> ImageSet:
    """Decode every image below `path`. Unless the images are `labelled`, they need no class folders."""
    root = tree.scan(path)
    if not root.images():
        raise SteepestError(f"{path} holds no images.")
    folders = find_splits(root)
    found = find_images(folders, labelled=labelled)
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
    notes = _class_notes(folders, found) if labelled else []
    return ImageSet(splits, len(found["train"]), notes + tree.left_out_notes(root, set(paths)))
