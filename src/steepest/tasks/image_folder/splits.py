"""Which folders of a user's images are the train, val and test splits."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from steepest.errors import SteepestError
from steepest.tasks.image_folder.layout import Folder, brief, is_flat, require_images, unwrapped

_SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_ALSO_CLASSES = {"train", "training", "valid", "dev"}  # a vehicle, or the opposite of "invalid"
_FILLER_WORDS = {"", "image", "images", "img", "imgs", "photos", "pictures", "files", "split", "public", "private"}
_UNLABELLED_WORDS = {"pred", "predict", "prediction", "predictions", "inference", "unlabeled", "unlabelled"}


class _Name(NamedTuple):
    """A name such as "seg_test" or "TrainingData": its word for a split, that split, and what else it says."""

    word: str | None
    split: str | None
    rest: frozenset[str]


def _parsed(folder: Folder) -> _Name:
    words = {re.sub("(data)?(sets?)?$", "", word) for word in folder.words()}
    found = sorted(words & _SPLIT_WORDS.keys())
    if len({_SPLIT_WORDS[word] for word in found}) != 1:
        return _Name(None, None, frozenset())
    return _Name(found[0], _SPLIT_WORDS[found[0]], frozenset(words - {*found} - _FILLER_WORDS))


def _remedy(folders: Sequence[Folder], train: Folder | None) -> str:
    """For `folders` that are neither plainly classes nor plainly splits."""
    for folder in folders:
        inner = unwrapped(folder)
        if any(_parsed(below).split == "train" and below.is_container() for below in inner.members()):
            return (
                f"{folder.name} has splits of its own. If it is a second copy, or the data you mean, "
                f"point at {inner.path}."
            )
    remedy = (
        "Keep either one folder for each class, none of them named like a split, or one train folder with at most "
        "one val and one test folder beside it."
    )
    if train and not is_flat(train):
        remedy += f" If {train.name} holds the classes and the rest is not needed, point at {train.path}."
    return remedy


def find_splits(root: Folder) -> dict[str, Folder]:
    """The train, val and test folders. Without them, everything is training data."""
    root = unwrapped(root)
    named = [(name.split, name, folder) for folder in root.members() if (name := _parsed(folder)).split]
    # "train" and "test tube" may be classes. Splits give themselves away by a bare name, by names that differ
    # only in the split, or by holding the classes.
    evident = [
        folder
        for split, name, folder in named
        if (not name.rest and name.word not in _ALSO_CLASSES)
        or any(other.split != split and other.rest == name.rest for _, other, _ in named)
        or (split == "train" and folder.is_container())
    ]
    if not evident:
        return {"train": root}
    require_images(evident)
    # Of two for one split the last wins: one with classes over a flat one, and then train/ over train_aug/.
    named.sort(key=lambda entry: (not is_flat(entry[2]), not entry[1].rest))
    splits = {
        split: folder for split, _, folder in named if folder in evident or (folder.images() and not is_flat(folder))
    }
    filled = [folder for folder in root.members() if folder.images()]
    others = [folder for folder in filled if folder not in splits.values()]
    if "train" in splits and not is_flat(splits["train"]):
        # Flat folders hold images to predict. But beside a lone train/steam and train/diesel, car/ may be a class.
        others = [
            folder
            for folder in others
            if not (is_flat(folder) and (len(splits) > 1 or folder.words() & _UNLABELLED_WORDS))
        ]
    if others or "train" not in splits:
        raise SteepestError(
            f"Cannot tell whether the folders in {root.path} are classes or splits: "
            f"{brief([folder.name for folder in filled])}. {_remedy(others, splits.get('train'))}"
        )
    return splits
