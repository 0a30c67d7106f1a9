"""A user's folder of images, decoded and sorted into splits and classes."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from steepest.errors import SteepestError
from steepest.tasks.image_folder.images import read_images
from steepest.tasks.image_folder.layout import find_images, scan

Pair = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class ImageSet:
    """Images as bytes (examples × channels × height × width) with their labels, under "train", "val" or "test"."""

    splits: Mapping[str, Pair]
    classes: int
    notes: Sequence[str] = ()


def read_folder(path: Path, *, labelled: bool) -> ImageSet:
    """Decode every image below `path`. Unless the images are `labelled`, they need no class folders."""
    root = scan(path)
    if not root.images:
        raise SteepestError(f"{path} holds no images. Their names must end in a suffix such as .jpg or .png.")
    found = find_images(root, labelled=labelled)
    paths = [image for classes in found.values() for images in classes.values() for image in images]
    pixels, splits = read_images(paths), {}
    for split, classes in found.items():
        labels = [label for label, images in enumerate(classes.values()) for _ in images]
        own, pixels = np.split(pixels, [len(labels)])
        # The examples are sorted by their pixels, so that the names and formats of the files decide nothing.
        order = np.lexsort(([hashlib.sha256(image.data).hexdigest() for image in own], labels))
        splits[split] = torch.from_numpy(own[order]), torch.tensor(labels)[order]

    notes = list(_notes_on_classes(found)) if labelled else []
    unlabelled = sorted(set(root.images) - set(paths))
    for what, files in ("Unlabelled images", unlabelled), ("Files of no supported image format", root.other_files):
        if files:
            names = [file.relative_to(path).as_posix() for file in files]
            notes.append(f"{what} were left out: {_first_few(names)}.")
    return ImageSet(splits, len(found["train"]), notes)


def _notes_on_classes(found: dict[str, dict[str, list[Path]]]) -> Iterator[str]:
    counts = [f"{name} ({sum(len(split[name]) for split in found.values()):,})" for name in found["train"]]
    yield f"The {len(counts):,} classes and their numbers of images: {_first_few(counts)}."
    for split, classes in found.items():
        if absent := [name for name, images in classes.items() if not images]:
            yield f"The {split} split lacks some classes, so its scores leave them out: {_first_few(absent)}."


def _first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:6]) + (f" and {len(names) - 6:,} more" if len(names) > 6 else "")
