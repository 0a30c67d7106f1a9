"""Which folders are the splits and the classes. A layout that could mean two things is refused, never guessed."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from steepest.errors import SteepestError
from steepest.tasks.image_folder.tree import Folder, brief, unwrapped

Classes = dict[str, list[Path]]

_SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_ALSO_CLASSES = {"train", "training", "valid", "dev"}  # a vehicle, or the opposite of "invalid"
_FILLER_WORDS = {"", "image", "images", "img", "imgs", "photos", "pictures", "files", "split", "public", "private"}
_UNLABELLED_WORDS = {"pred", "predict", "prediction", "predictions", "inference", "unlabeled", "unlabelled"}
_PICTURES = re.compile(r"(jpe?g)?(image|img)s?")
_MASKS = re.compile(r"(annotation|mask|label|segmentation|trimap|(ground)?truth|gt)s?")
_MOST_COUNTERS = 5  # 1.jpg, IMG_0001.jpg, download (1).jpg and the like, which start again in every class


def _unclear(folder: Folder, doubt: str) -> SteepestError:
    return SteepestError(
        f"Cannot tell how {folder.path} is laid out: {doubt}. Point at a folder that holds each picture once, as "
        "train/<class>/<images>, with at most val/<class> and test/<class> beside train."
    )


def find_splits(root: Folder) -> dict[str, Folder]:
    """The train, val and test folders. Without them, everything is training data."""
    root = unwrapped(root)
    named = []  # the split that a name such as "seg_test" or "TrainingData" says, what else it says, and the folder
    for folder in root.members():
        words = {re.sub("(data)?(sets?)?$", "", word) for word in folder.words()} - _FILLER_WORDS
        if len(said := {_SPLIT_WORDS[word] for word in words & _SPLIT_WORDS.keys()}) == 1:
            named.append((said.pop(), words - _SPLIT_WORDS.keys(), folder, words))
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
        _filled(folder)
    named.sort(key=lambda entry: not entry[2].is_flat())  # of test/<class> and test_images, the last is kept
    splits = {
        split: folder
        for split, _, folder, _ in named
        if folder in evident or (folder.images() and not folder.is_flat())
    }
    others = [folder for folder in root.members() if folder.images() and folder not in splits.values()]
    if "train" in splits and not splits["train"].is_flat():
        # Flat folders hold images to predict. But beside a lone train/steam and train/diesel, car/ may be a class.
        others = [
            each for each in others if not (each.is_flat() and (len(splits) > 1 or each.words() & _UNLABELLED_WORDS))
        ]
    if others or "train" not in splits:
        raise _unclear(root, f"{_names(root.members())} are neither all classes nor one folder for each split")
    return splits


def _names(folders: Collection[Folder]) -> str:
    return brief([folder.name for folder in folders])


def _repeated(groups: Collection[set[str]]) -> set[str]:
    return {name for name, count in Counter(name for group in groups for name in group).items() if count > 1}


def _doubts(split: Folder, *, labelled: bool, declared: bool) -> Iterator[str]:
    """Signs of masks, second copies and unnamed splits. A folder that is `declared` a split vouches for its classes."""
    for parent in split.walk():
        filled = [folder for folder in parent.subfolders if folder.images()]
        kinds = {tuple(any(map(kind.fullmatch, each.words())) for kind in (_PICTURES, _MASKS)): each for each in filled}
        if (True, False) in kinds and (False, True) in kinds:
            yield f"{kinds[False, True].path} may hold masks of the pictures in {kinds[True, False].name}"
        stems = [] if declared else [{image.stem for image in folder.images()} for folder in filled]
        shared = _repeated(stems)
        series = {re.sub(r"[\W\d_]", "", stem.casefold()) for stem in shared}
        if len(series) > _MOST_COUNTERS and any(2 * len(own & shared) > len(own) for own in stems):
            yield f"{_names(filled)} may be versions of the same pictures, such as {min(shared)}"

    def identity(folder: Folder) -> str:
        return "/".join([folder.name.casefold(), *(image.name for image in folder.images() if not labelled)])

    inside = {top: {identity(below) for below in top.walk()[1:] if below.images()} for top in split.members()}
    tops = Counter(map(identity, inside))
    for top, names in inside.items():
        if copies := [name for name in names if tops[name] > (name == identity(top))]:
            yield f"{top.name} may hold a second copy of {min(copies).partition('/')[0]}"
    containers = {top: names for top, names in inside.items() if labelled and not declared and top.is_container()}
    shared = _repeated(containers.values())
    alike = [top for top, names in containers.items() if names & shared]
    if any(len(inside[top]) > 1 for top in alike):  # cats/2024 and dogs/2024 leave no doubt
        yield f"{_names(alike)} each hold {brief(sorted(shared))}, so they may be classes or splits"


def _is_unlabelled(held_out: Folder, classes: Collection[str]) -> bool:
    """Loaders that insist on class folders lead people to put such images in a single one, as in test/unknown."""
    inside = unwrapped(held_out, classes).members()
    return held_out.is_flat() or (len(inside) == 1 and inside[0].name.casefold() not in map(str.casefold, classes))


def _filled(folder: Folder) -> list[Path]:
    if not (images := folder.images()):
        raise SteepestError(f"{folder.path} has no images of a supported format. Fill or remove it.")
    return images


def _by_class(split: Folder, classes: Collection[str]) -> Classes:
    images: Classes = {name: [] for name in classes}
    for folder in split.members():
        alike = (
            [folder.name] if folder.name in images else [n for n in images if n.casefold() == folder.name.casefold()]
        )
        if len(alike) != 1:
            raise SteepestError(f"{folder.path} matches no one class of the training folder. Rename or remove it.")
        images[alike[0]] += _filled(folder)
    return images


def find_images(splits: dict[str, Folder], *, labelled: bool) -> dict[str, Classes]:
    """Each split's images under all the training classes, or under one. A split that lacks labels is dropped."""
    train = unwrapped(splits["train"])
    names = sorted((folder.name for folder in train.members()), key=lambda name: (name.casefold(), name))
    classes = dict.fromkeys(names if labelled else [])
    found = {}
    for split, folder in sorted(splits.items(), key=lambda entry: entry[0] != "train"):
        if labelled and split != "train" and _is_unlabelled(folder, classes):
            continue
        top = train if split == "train" else unwrapped(folder, classes)
        for doubt in _doubts(top, labelled=labelled, declared=len(splits) > 1 or train.name.lower() == "train"):
            raise _unclear(top, doubt)
        if labelled and len(classes) < 2:
            raise _unclear(train, f"a classifier needs two or more class folders, and it has {len(classes)}")
        found[split] = _by_class(top, classes) if labelled else {"": folder.images()}
    return found
