"""Which folders of a split are classes, and which only look like them: masks, copies and unnamed splits."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from steepest.errors import SteepestError
from steepest.tasks.image_folder.layout import Folder, brief, is_flat, require_images, unwrapped

_PICTURE_WORDS = re.compile(r"(jpe?g)?(image|img)s?")
_MASK_WORDS = re.compile(r"(annotation|mask|label|segmentation|trimap|(ground)?truth|gt)s?")
_MOST_COUNTERS = 5  # 1.jpg, IMG_0001.jpg, download (1).jpg and the like, which start again in every class

Classes = dict[str, list[Path]]


def _refuse_masks(top: Folder, *, is_all: bool) -> None:
    """Either name may be a class, but side by side they are not. Unless `top` `is_all` the data, it is one split."""

    def named(folders: Sequence[Folder], like: re.Pattern[str], unlike: re.Pattern[str]) -> list[Folder]:
        return [
            folder
            for folder in folders
            if any(map(like.fullmatch, words := folder.words()))
            and not any(map(unlike.fullmatch, words))
            and folder.images()
        ]

    for parent in top.walk():
        pictures = named(parent.subfolders, _PICTURE_WORDS, _MASK_WORDS)
        if pictures and (masks := named(parent.subfolders, _MASK_WORDS, _PICTURE_WORDS)):
            remedy = f"Remove every folder named {masks[0].name}, or move it out of the data"
            if is_all and parent is top:
                remedy = f"Point at {pictures[0].path}"
            raise SteepestError(
                f"{masks[0].path} seems to hold masks or labels for the pictures in {pictures[0].name}, and would be "
                f"trained on. {remedy}. If it holds pictures to train on, rename it."
            )


def _same_stems(folders: Sequence[Folder]) -> tuple[list[Folder], set[str]]:
    """The folders most of whose images have a namesake in another, whatever its format, and those names."""
    stems = {folder: {image.stem for image in folder.images()} for folder in folders}
    counts = Counter(stem for own in stems.values() for stem in own)
    shared = {stem for stem, count in counts.items() if count > 1}
    if not any(2 * len(own & shared) > len(own) for own in stems.values()):
        return [], set()
    return [folder for folder, own in stems.items() if own & shared], shared


def _point_at_one(versions: Sequence[Folder]) -> str:
    fullest = max(versions, key=lambda folder: len(folder.images()))
    return f"If they are versions of the same pictures, point at one, such as {fullest.path}."


def _refuse_versions(top: Folder) -> None:
    """Folders that hold the same file names, and not merely the same numbers, hold the same pictures."""
    for parent in top.walk():
        if len(parent.subfolders) < 2:
            continue
        versions, stems = _same_stems(parent.subfolders)
        if len({re.sub(r"[\W\d_]", "", stem.casefold()) for stem in stems}) > _MOST_COUNTERS:
            remedy = "If they are versions of the same pictures, keep only one, here and in the folders beside it."
            raise SteepestError(
                f"In {parent.path}, {brief([folder.name for folder in versions])} hold images of the same names, "
                f"such as {min(stems)}. {_point_at_one(versions) if parent is top else remedy} "
                f"If all are to be trained on, move the folders in {top.path} into a new folder named train."
            )


def _refuse_nested_classes(folders: Sequence[Folder], *, only_copies: bool = False) -> None:
    """With `only_copies`, a name may come again further down unless the names of its images do too."""

    def key(folder: Folder) -> tuple[str, ...]:
        return folder.name.casefold(), *(image.name for image in folder.images() if only_copies)

    by_key = defaultdict(list)  # a wrapper can have the key of the folder that it copies
    for folder in folders:
        by_key[key(folder)].append(folder)
    for folder in folders:
        for below in folder.walk()[1:]:
            twins = [twin for twin in by_key.get(key(below), []) if twin is not folder]
            if twins and below.images():
                raise SteepestError(
                    f"{below.path} repeats the name of {twins[0].path}. If {folder.name} holds a second copy, move "
                    "it out of the folder; if it is a split, put the rest in a folder named train and call it test; "
                    "otherwise rename the inner folder."
                )


def _refuse_unnamed_splits(root: Folder, folders: Sequence[Folder]) -> None:
    """Splits may have any name, in any language, but they all hold the same folders."""
    inside = {
        folder: {below.name.casefold() for below in folder.walk()[1:] if below.images()}
        for folder in folders
        if folder.is_container()
    }
    counts = Counter(name for names in inside.values() for name in names)
    shared = {name for name, count in counts.items() if count > 1}
    alike = [folder for folder, names in inside.items() if names & shared]
    if any(len(inside[folder]) > 1 for folder in alike):  # cats/images and dogs/images leave no doubt
        remedies = [
            "If they are splits, rename them train, val and test.",
            "If they are classes, move them into a new folder named train.",
        ]
        versions, _ = _same_stems(alike)
        remedies.insert(0 if versions else len(remedies), _point_at_one(versions or alike))
        raise SteepestError(
            f"Cannot tell whether the folders in {root.path} are classes or splits: "
            f"{brief([folder.name for folder in alike])} have subfolders of the same names "
            f"({brief(sorted(shared))}). {' '.join(remedies)}"
        )


def _is_undeclared(splits: dict[str, Folder]) -> bool:
    """Whether no folder is named as the training split, which is how a user vouches for the folders in it."""
    return len(splits) == 1 and unwrapped(splits["train"]).name.lower() != "train"


def _is_unlabelled(held_out: Folder, classes: Collection[str]) -> bool:
    """Loaders that insist on class folders lead people to put such images in a single one, as in test/unknown."""
    inside = unwrapped(held_out, classes).members()
    return is_flat(held_out) or (len(inside) == 1 and inside[0].name.casefold() not in map(str.casefold, classes))


def _class_folders(split: Folder) -> list[Folder]:
    folders = split.members()
    if not folders:
        raise SteepestError(f"{split.path} has no subfolders of images. A classifier needs one for each class.")
    require_images(folders)
    _refuse_nested_classes(folders)
    return sorted(folders, key=lambda folder: (folder.name.casefold(), folder.name))


def _class_of(folder: Folder, classes: Collection[str]) -> str:
    if folder.name in classes:
        return folder.name
    alike = [name for name in classes if name.casefold() == folder.name.casefold()]
    if len(alike) != 1:
        raise SteepestError(f"{folder.path} matches no one class of the training folder. Rename or remove it.")
    return alike[0]


def labelled_images(splits: dict[str, Folder]) -> dict[str, Classes]:
    """Each split's images under all the training classes, in one order. A held-out split with no classes is dropped."""
    train = unwrapped(splits["train"])
    _refuse_masks(train, is_all=len(splits) == 1)
    folders = {"train": _class_folders(train)}
    classes = dict.fromkeys(folder.name for folder in folders["train"])
    if len(classes) < 2:
        raise SteepestError(f"{train.path} has only the class {next(iter(classes))}. A classifier needs two or more.")
    if _is_undeclared(splits):
        _refuse_versions(train)
        _refuse_unnamed_splits(train, folders["train"])
    for split, folder in splits.items():
        if split != "train" and not _is_unlabelled(folder, classes):
            _refuse_masks(folder, is_all=False)
            folders[split] = _class_folders(unwrapped(folder, classes))
    images: dict[str, Classes] = {split: {name: [] for name in classes} for split in folders}
    for split, group in folders.items():
        for folder in group:
            images[split][_class_of(folder, classes)] += folder.images()
    return images


def unlabelled_images(splits: dict[str, Folder]) -> dict[str, Classes]:
    """Each split's images as one class."""
    for folder in splits.values():
        _refuse_masks(unwrapped(folder), is_all=len(splits) == 1)
        _refuse_nested_classes(unwrapped(folder).members(), only_copies=True)
    if _is_undeclared(splits):
        _refuse_versions(unwrapped(splits["train"]))
    return {split: {"": folder.images()} for split, folder in splits.items()}


def class_notes(splits: dict[str, Folder], images: dict[str, Classes]) -> list[str]:
    """What was taken for the classes, and what the held-out splits lack."""
    counts = [f"{name} ({sum(len(split[name]) for split in images.values()):,})" for name in images["train"]]
    notes = [f"The {len(counts):,} classes and their numbers of images: {brief(counts)}."]
    for split, folder in splits.items():
        if split not in images:
            notes.append(f"{folder.name}/ has no class folders, so the {split} split is taken off the training images.")
        elif absent := [name for name, files in images[split].items() if not files]:
            notes.append(f"{folder.name}/ lacks some classes, so its scores leave them out: {brief(absent)}.")
    return notes
