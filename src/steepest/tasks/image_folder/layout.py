"""Which folders are the splits and the classes. A layout that could mean two things is refused, never guessed."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

from steepest.errors import SteepestError
from steepest.tasks.image_folder.tree import Folder, short_list, unwrapped

ImagesByClass = dict[str, list[Path]]

_SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_ALSO_CLASSES = {"train", "training", "valid", "dev"}  # A vehicle, say, or the opposite of "invalid".
_FILLER_WORDS = {"", "image", "images", "img", "imgs", "photos", "pictures", "files", "split", "public", "private"}
_PICTURES = re.compile(r"(jpe?g)?(image|img)s?")
_MASKS = re.compile(r"(annotation|mask|label|segmentation|trimap|(ground)?truth|gt)s?")
_MOST_NUMBERED_SERIES = 5  # 1.jpg, IMG_0001.jpg, download (1).jpg and the like start again in every class.


def _unclear(folder: Folder, reason: str) -> SteepestError:
    return SteepestError(
        f"Cannot tell how {folder.path} is laid out: {reason}. Point at a folder that holds each picture once, as "
        "train/<class>/<images>, with at most val/<class> and test/<class> beside train."
    )


def _names(folders: Iterable[Folder]) -> str:
    return short_list([folder.name for folder in folders])


def find_splits(root: Folder) -> dict[str, Folder]:
    """Find the folders for "train", "val" and "test". Without them, everything is training data."""
    root = unwrapped(root)
    named = []  # The split that a name such as "seg_test" or "TrainingData" mentions, its other words, and the folder.
    for folder in root.members():
        words = {re.sub("(data)?(sets?)?$", "", word) for word in folder.words()} - _FILLER_WORDS
        if len(mentioned := {_SPLIT_WORDS[word] for word in words & _SPLIT_WORDS.keys()}) == 1:
            named.append((mentioned.pop(), words - _SPLIT_WORDS.keys(), folder, words))
    # "train" and "test tube" may be classes. Splits have a bare name, differ only in the split, or hold the classes.
    evident = [
        folder
        for split, rest, folder, words in named
        if not (rest or words & _ALSO_CLASSES)
        or any(other != split and others_rest == rest for other, others_rest, *_ in named)
        or (split == "train" and folder.is_container())
    ]
    if not evident:
        return {"train": root}
    for folder in evident:
        _require_images(folder)
    chosen = [(split, each) for split, _, each, _ in named if each in evident or (each.images() and not each.is_flat())]
    splits = dict(chosen)
    others = [folder for folder in root.members() if folder.images() and folder not in splits.values()]
    if len(splits) > 1 and "train" in splits and not splits["train"].is_flat():
        others = [folder for folder in others if not folder.is_flat()]  # One such as seg_pred holds images to predict.
    if others or "train" not in splits or len(chosen) > len(splits):
        raise _unclear(root, f"{_names(root.members())} are neither all classes nor one folder for each split")
    return splits


def _repeated(groups: Iterable[set[str]]) -> set[str]:
    return {name for name, count in Counter(name for group in groups for name in group).items() if count > 1}


def _refuse_masks(split: Folder, is_declared: bool) -> None:
    """Refuse folders that are named like masks, or that repeat their neighbours' file names."""
    for parent in split.walk():
        filled = [folder for folder in parent.subfolders if folder.images()]
        pictures = [folder for folder in filled if any(map(_PICTURES.fullmatch, folder.words()))]
        masks = [folder for folder in filled if any(map(_MASKS.fullmatch, folder.words()))]
        pictures, masks = [f for f in pictures if f not in masks], [f for f in masks if f not in pictures]
        if pictures and masks:
            raise _unclear(split, f"{masks[0].path} may hold masks of the pictures in {pictures[0].name}")
        stems = [] if is_declared else [{image.stem for image in folder.images()} for folder in filled]
        shared = _repeated(stems)
        series = {re.sub(r"[\W\d_]", "", stem.casefold()) for stem in shared}
        if len(series) > _MOST_NUMBERED_SERIES and any(2 * len(own & shared) > len(own) for own in stems):
            raise _unclear(split, f"{_names(filled)} may be versions of the same pictures, such as {min(shared)}")


def _refuse_repeated_folders(split: Folder, may_hide_splits: bool) -> None:
    """Refuse a folder's name that comes again inside another, as it does in second copies and unnamed splits."""
    inside = {top: {below.name.casefold() for below in top.walk()[1:] if below.images()} for top in split.members()}
    for top, names in inside.items():
        if copies := names & {other.name.casefold() for other in inside if other is not top}:
            raise _unclear(split, f"{top.name} may hold a second copy of {min(copies)}")
    containers = [top for top in inside if may_hide_splits and top.is_container()]
    shared = _repeated(inside[top] for top in containers)
    alike = [top for top in containers if inside[top] & shared]
    if any(len(inside[top]) > 1 for top in alike):  # cats/2024 and dogs/2024 leave no doubt.
        raise _unclear(
            split, f"{_names(alike)} each hold {short_list(sorted(shared))}, so they may be classes or splits"
        )


def _require_images(folder: Folder) -> list[Path]:
    if not (images := folder.images()):
        raise SteepestError(f"{folder.path} has no images of a supported format. Fill or remove it.")
    return images


def _by_class(split: Folder, classes: Collection[str]) -> ImagesByClass:
    images: ImagesByClass = {name: [] for name in classes}
    for folder in split.members():
        alike = (
            [folder.name] if folder.name in images else [n for n in images if n.casefold() == folder.name.casefold()]
        )
        if len(alike) != 1:
            raise SteepestError(f"{folder.path} matches no one class of the training folder. Rename or remove it.")
        images[alike[0]] += _require_images(folder)
    return images


def find_images(splits: dict[str, Folder], *, labelled: bool) -> dict[str, ImagesByClass]:
    """Sort each split's images into the training classes, or into one class unless they are `labelled`.

    A labelled task drops a held-out split that has no class folders.
    """
    train = unwrapped(splits["train"])
    names = sorted((folder.name for folder in train.members()), key=lambda name: (name.casefold(), name))
    classes = names if labelled else []
    is_declared = len(splits) > 1 or train.name.lower() == "train"  # The user has said that these are classes.
    found = {}
    for split, folder in sorted(splits.items(), key=lambda entry: entry[0] != "train"):
        if labelled and split != "train" and folder.is_flat():
            continue
        top = train if split == "train" else unwrapped(folder, classes)
        _refuse_masks(top, is_declared)
        _refuse_repeated_folders(top, may_hide_splits=labelled and not is_declared)
        if labelled and len(classes) < 2:
            raise _unclear(train, f"a classifier needs two or more class folders, and it has {len(classes)}")
        found[split] = _by_class(top, classes) if labelled else {"": folder.images()}
    return found
