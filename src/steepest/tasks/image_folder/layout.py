"""Finds the splits and the classes in a folder of images. A layout that could mean two things is refused."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from steepest.errors import SteepestError
from steepest.files import DEFAULT_FOLDER, STUDY_FILE, SUITE_FILE
from steepest.tasks.image_folder.images import SUFFIXES

# Operating systems, file servers and tools leave these, as well as names that start with a dot.
_CLUTTER = {
    *("__macosx", "icon\r", "thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin", "system volume information"),
    *("lost+found", "@eadir", "#recycle", "@recycle", "__pycache__", DEFAULT_FOLDER.name),
}
_SPLITS = {"train": "train|training", "val": "val|valid|validation|validate|dev", "test": "test|testing"}
_NEVER_A_CLASS = r"(val|validation|test|testing) ?(data|set|dataset|images)?"
_PICTURES = r"(jpe?g)?(image|img)s?"
_MASKS = r"(annotation|mask|label|segmentation|trimap|(ground)?truth|gt)s?"
_MOST_STRAYS = 3  # A cover picture or a plot may lie beside a wrapper folder.
_MOST_NUMBERED_SERIES = 5  # 1.jpg, IMG_0001.jpg, download (1).jpg and the like start again in every class.


@dataclass(eq=False)
class Folder:
    """The images and other files in a folder and below it, and those of its subfolders that hold images."""

    path: Path
    images: list[Path] = field(default_factory=list)
    other_files: list[Path] = field(default_factory=list)
    subfolders: list["Folder"] = field(default_factory=list)

    @property
    def name(self) -> str:
        """The folder's name in lower case, with its accents composed, as macOS stores them apart."""
        return unicodedata.normalize("NFC", self.path.name).casefold()

    @property
    def words(self) -> str:
        """The words of the folder's name: "seg_test" and "TestSet" each have two."""
        return " ".join(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", self.path.name).lower()))

    def below(self) -> Iterator["Folder"]:
        """Yield the subfolders at every depth."""
        for subfolder in self.subfolders:
            yield subfolder
            yield from subfolder.below()

    def unwrapped(self, stop_at: Collection[str] = ()) -> "Folder":
        """Descend through the wrapper folders that unzipping adds, but into none whose name is in `stop_at`."""
        if len(self.subfolders) != 1 or (inner := self.subfolders[0]).name in stop_at:
            return self
        return inner.unwrapped(stop_at) if len(self.images) - len(inner.images) <= _MOST_STRAYS else self


def scan(path: Path, above: frozenset[Path] = frozenset()) -> Folder:
    """List a folder in order of name, without hidden files and studies. Links to a folder `above` are not followed."""
    folder, above = Folder(path), above | {path.resolve()}
    try:
        for child in sorted(path.iterdir(), key=lambda child: (child.is_dir(), child.name)):
            if child.name.startswith(".") or child.name.lower() in _CLUTTER:
                continue
            if not child.is_dir():
                (folder.images if child.suffix.lower() in SUFFIXES else folder.other_files).append(child)
            elif child.resolve() not in above and not any((child / name).exists() for name in (STUDY_FILE, SUITE_FILE)):
                subfolder = scan(child, above)
                folder.images += subfolder.images
                folder.other_files += subfolder.other_files
                if subfolder.images:
                    folder.subfolders.append(subfolder)
    except OSError as error:
        raise SteepestError(f"Cannot list the folder {path}: {error.strerror}.") from error
    return folder


def find_images(root: Folder, *, labelled: bool) -> dict[str, dict[str, list[Path]]]:
    """Sort the images by split and by class, or into one class unless they are `labelled`."""
    top = root.unwrapped()
    splits = _find_splits(top) or {"train": top if top.subfolders else root}
    train = splits["train"].unwrapped()
    is_declared = len(splits) > 1 or train.name == "train"
    _refuse_masks_and_copies(train, is_declared, labelled)
    if not labelled:
        return {split: {"": folder.images} for split, folder in splits.items()}

    classes = sorted(train.subfolders, key=lambda folder: folder.name)
    if len(classes) < 2:
        raise _unclear(root, "a classifier needs two or more class folders")
    found = {"train": {folder.path.name: folder.images for folder in classes}}
    names = {folder.name: folder.path.name for folder in classes}
    for split in sorted(splits.keys() - {"train"}):
        # A held-out split with no class folders holds images to predict, and is left out.
        if (top := splits[split].unwrapped(stop_at=names)).subfolders:
            _refuse_masks_and_copies(top, is_declared, labelled)
            found[split] = {name: [] for name in found["train"]}
        for folder in top.subfolders:
            if folder.name not in names or len(names) < len(classes):
                raise SteepestError(f"{folder.path} matches no one class of the training folder. Rename or remove it.")
            found[split][names[folder.name]] += folder.images
    return found


def _unclear(folder: Folder, reason: str) -> SteepestError:
    return SteepestError(
        f"Cannot tell how {folder.path} is laid out: {reason}. Point at a folder that holds each picture once, as "
        "train/<class>/<images>, with at most val/<class> and test/<class> beside train."
    )


def _having_word(pattern: str, folders: Iterable[Folder]) -> set[Folder]:
    return {folder for folder in folders if re.search(rf"\b({pattern})\b", folder.words)}


def _find_splits(root: Folder) -> dict[str, Folder]:
    """Find the folders for "train", "val" and "test". There are none if the subfolders are classes."""
    named = {split: _having_word(f"({words})(data)?(sets?)?", root.subfolders) for split, words in _SPLITS.items()}
    others = set(root.subfolders).difference(*named.values())
    # A class may be called "train" or "test tube". A training split has class folders, or only splits beside it.
    has_classes = any(folder.subfolders for folder in named["train"])
    has_held_out = any(re.fullmatch(_NEVER_A_CLASS, folder.words) for folder in root.subfolders)
    if not has_classes and (root.name == "train" or not (has_held_out or (named["train"] and not others))):
        return {}
    splits = {split: folder for split, folders in named.items() for folder in folders}
    # Beside two splits, a folder without classes, such as seg_pred, holds images to predict.
    unlabelled = [other for other in others if has_classes and len(splits) > 1 and not other.unwrapped().subfolders]
    if "train" not in splits or Counter([*splits.values(), *unlabelled]) != Counter(root.subfolders):
        raise _unclear(root, "its folders are neither all classes nor one for each split")
    return splits


def _repeated(groups: Iterable[set[str]]) -> set[str]:
    return {name for name, count in Counter(name for group in groups for name in group).items() if count > 1}


def _refuse_masks_and_copies(split: Folder, is_declared: bool, labelled: bool) -> None:
    """Refuse folders that may be masks, second copies or splits. If `is_declared`, they are known to be classes."""
    for parent in split, *split.below():
        pictures, masks = _having_word(_PICTURES, parent.subfolders), _having_word(_MASKS, parent.subfolders)
        if pictures - masks and masks - pictures:
            raise _unclear(split, f"{min(folder.path for folder in masks - pictures)} may hold masks")
        stems = [] if is_declared else [{image.stem for image in folder.images} for folder in parent.subfolders]
        shared = _repeated(stems)
        series = {re.sub(r"[\W\d_]", "", stem.casefold()) for stem in shared}
        if len(series) > _MOST_NUMBERED_SERIES and any(2 * len(own & shared) > len(own) for own in stems):
            raise _unclear(parent, f"its folders may hold versions of the same pictures, such as {min(shared)}")
    inside = {top: {folder.name for folder in top.below()} for top in split.subfolders}
    shared = _repeated(inside.values())
    for top, names in inside.items():
        if names and (copies := names & {other.name for other in inside if other is not top}):
            raise _unclear(split, f"{top.path.name} may hold a second copy of {min(copies)}")
        # One subfolder each, as in cats/2024 and dogs/2024, leaves no doubt.
        if labelled and not is_declared and len(names) > 1 and names & shared:
            raise _unclear(split, f"several folders hold {min(names & shared)}, so they may be classes or splits")
