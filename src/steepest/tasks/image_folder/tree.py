"""Lists a folder as a tree of images, without hidden and system files."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from steepest.errors import SteepestError
from steepest.files import DEFAULT_FOLDER, STUDY_FILE, SUITE_FILE
from steepest.tasks.image_folder.images import SUFFIXES, UNSUPPORTED_PICTURES, is_image

_MOST_STRAYS = 3  # a cover picture or a plot beside the folders
# Left by operating systems, file servers and tools, in lower case. So is any name that starts with a dot.
_CLUTTER = {
    *("__macosx", "icon\r", "thumbs.db", "ehthumbs.db", "desktop.ini", "$recycle.bin", "system volume information"),
    *("lost+found", "@eadir", "#recycle", "@recycle", "__pycache__", DEFAULT_FOLDER.name),
}


@dataclass(eq=False)
class Folder:
    """A folder's images, other files and subfolders. Hidden and system files, and studies' folders, are skipped."""

    path: Path
    own_images: list[Path] = field(default_factory=list)
    other_files: list[Path] = field(default_factory=list)
    subfolders: list["Folder"] = field(default_factory=list)
    has_studies: bool = False

    @property
    def name(self) -> str:
        """The folder's name with its accents composed, as macOS stores them apart from their letters."""
        return unicodedata.normalize("NFC", self.path.name)

    def words(self) -> set[str]:
        """Split the name into words in lower case: "seg_test" and "TestSet" each have two."""
        return set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", self.name).lower()))

    def walk(self) -> list["Folder"]:
        """List this folder and all those below it."""
        return [self, *(below for subfolder in self.subfolders for below in subfolder.walk())]

    def images(self) -> list[Path]:
        """List the images in this folder and in all those below it."""
        return [image for folder in self.walk() for image in folder.own_images]

    def members(self) -> list["Folder"]:
        """List the subfolders that may be splits or classes: those meant for images, even if they have none."""
        return [folder for folder in self.subfolders if not folder.serves_another_purpose()]

    def serves_another_purpose(self) -> bool:
        """Whether it holds files or studies, but no pictures of any format."""
        below = self.walk()
        suffixes = {file.suffix.lower() for folder in below for file in folder.other_files}
        in_use = bool(suffixes) or any(folder.has_studies for folder in below)
        return in_use and not self.images() and not suffixes & UNSUPPORTED_PICTURES

    def is_container(self) -> bool:
        """Whether its images are in subfolders, but for a few strays."""
        return len(self.own_images) <= _MOST_STRAYS and 2 * len(self.own_images) < len(self.images())

    def is_flat(self) -> bool:
        """Whether nothing in it could be a class, as in test/ or test/test/ or test/images/ with only images."""
        return all(below.name.lower() in (self.name.lower(), "images") and below.is_flat() for below in self.members())


def scan(path: Path, above: frozenset[Path] = frozenset()) -> Folder:
    """List everything below `path` in order of name. Links are followed, unless they lead to a folder `above`."""
    folder, above = Folder(path), above | {path.resolve()}
    try:
        with os.scandir(path) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        for entry in entries:
            child = path / entry.name
            if child.suffix == ".icloud" and Path(child.stem).suffix.lower() in SUFFIXES:
                raise SteepestError(f"{child} stands for an image that is still in iCloud. Download or remove it.")
            if entry.name.startswith(".") or entry.name.lower() in _CLUTTER:
                continue
            if entry.is_dir():
                if any((child / name).exists() for name in (STUDY_FILE, SUITE_FILE)):
                    folder.has_studies = True
                elif child.resolve() not in above:
                    folder.subfolders.append(scan(child, above))
            elif (entry.is_file() or not child.exists()) and is_image(child):  # a broken link is a damaged image
                folder.own_images.append(child)
            else:
                folder.other_files.append(child)
    except OSError as error:
        raise SteepestError(f"Cannot list the folder {path}: {error.strerror}.") from error
    return folder


def unwrapped(folder: Folder, classes: Collection[str] = ()) -> Folder:
    """Descend through the wrapper folders that unzipping adds. One of the `classes` is never taken for a wrapper."""
    while len(members := folder.members()) == 1 and folder.is_container() and members[0].is_container():
        if members[0].name.casefold() in map(str.casefold, classes):
            break
        folder = members[0]
    return folder


def short_list(names: Sequence[str]) -> str:
    """Join the first six names, and count the rest."""
    return ", ".join(names[:6]) + (f" and {len(names) - 6:,} more" if len(names) > 6 else "")


def left_out_notes(root: Folder, used: set[Path]) -> list[str]:
    """Write the report's notes on the files below `root` that are not `used`."""
    notes = []
    if strays := [image for image in root.images() if image not in used]:
        example = strays[0].relative_to(root.path).as_posix()
        notes.append(f"Images outside the class or split folders were left out: {len(strays):,}, such as {example}.")
    kinds = Counter(file.suffix.lower() or "no suffix" for folder in root.walk() for file in folder.other_files)
    if kinds:
        counts = ", ".join(f"{kind} ({count:,})" for kind, count in kinds.most_common(5))
        notes.append(f"Files that are not images of a supported format were left out: {counts}.")
    if skipped := [
        below.path.relative_to(root.path).as_posix()
        for folder in root.walk()
        if folder.images()
        for below in folder.subfolders
        if not below.images() and any(inner.other_files for inner in below.walk())
    ]:
        notes.append(f"Folders that hold only such files were left out: {short_list(skipped)}.")
    return notes
