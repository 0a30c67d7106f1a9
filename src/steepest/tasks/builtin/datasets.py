"""The public image sets, read from the data folder as the papers used them."""

import gzip
import math
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from steepest.errors import SteepestError
from steepest.tasks.builtin.downloads import (
    Download,
    create_folder,
    data_folder,
    fetch_all,
    fetch_unpacked,
    located,
    reading,
    unnested,
)
from steepest.tasks.image_folder.images import Box, image_sizes, read_images
from steepest.tasks.image_folder.layout import scan
from steepest.tasks.image_folder.reading import ImageSet, Pair

_IDX_NAMES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")


def _idx_files(folder: str, mirrors: Sequence[str], sums: Sequence[str]) -> list[Download]:
    return [
        Download(f"{folder}/{name}.gz", [f"{mirror}/{name}.gz" for mirror in mirrors], sha256)
        for name, sha256 in zip(_IDX_NAMES, sums, strict=True)
    ]


MNIST = _idx_files(
    "mnist",
    ["https://storage.googleapis.com/cvdf-datasets/mnist", "https://ossci-datasets.s3.amazonaws.com/mnist"],
    [
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    ],
)
FASHION_MNIST = _idx_files(
    "fashion-mnist",
    [
        "https://storage.googleapis.com/tensorflow/tf-keras-datasets",
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
    ],
    [
        "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    ],
)
CIFAR10 = Download(
    "cifar10/cifar-10-binary.tar.gz",
    ["https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"],
    "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
)
LFW = Download(
    "lfw.tgz",
    ["https://ndownloader.figshare.com/files/5976018"],
    "055f7d9c632d7370e6fb4afc7468d40f970c34a80d4c6f50ffec63f5a8d536c0",
)
FLOWERS = "alxmamaev/flowers-recognition/versions/2"

FACE: Box = (78, 70, 172, 195)  # scikit-learn's default framing of LFW's 250×250 photos
_FLOWER_CLASSES = ("daisy", "dandelion", "rose", "sunflower", "tulip")


def _checked(splits: dict[str, Pair], classes: int, title: str, whole: int) -> ImageSet:
    """Make the set, with a note unless it has as many images as the original, which has `whole`."""
    count = sum(len(labels) for _, labels in splits.values())
    if count == whole:
        return ImageSet(splits, classes)
    note = (
        f"{'Partial' if count < whole else 'Altered'} data: {count:,} images, where {title} has {whole:,}. "
        "The results are not comparable with those on the whole set."
    )
    return ImageSet(splits, classes, [note])


def _idx_path(download: Download) -> Path:
    unzipped = located(download.path.removesuffix(".gz"))
    return unzipped if unzipped.is_file() else located(download.path)


def _read_idx(download: Download) -> torch.Tensor:
    path = _idx_path(download)
    with reading(path):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if content[:4] not in (b"\0\0\x08\x01", b"\0\0\x08\x03"):
            raise ValueError("it is not an IDX file of bytes")
        shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
        return torch.tensor(np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape))


def _idx_set(files: Sequence[Download], title: str) -> ImageSet:
    fetch_all([file for file in files if not _idx_path(file).is_file()])
    splits = {}
    for split, (image_file, label_file) in ("train", files[:2]), ("test", files[2:]):
        images, labels = _read_idx(image_file), _read_idx(label_file)
        if images.ndim != 3 or labels.shape != images.shape[:1]:
            folder = _idx_path(image_file).parent
            raise SteepestError(f"The {split} images and labels in {folder} do not belong together.")
        splits[split] = images[:, None], labels.long()
    return _checked(splits, 10, title, 70_000)


def _read_cifar_batch(path: Path) -> np.ndarray:
    with reading(path.parent):
        return np.fromfile(path, np.uint8).reshape(-1, 1 + 3 * 32 * 32)  # Each row is a label and three colours.


def _cifar10() -> ImageSet:
    folder = fetch_unpacked(CIFAR10, "cifar-10-batches-bin")
    splits = {}
    for split, names in ("train", [f"data_batch_{number}" for number in range(1, 6)]), ("test", ["test_batch"]):
        records = torch.from_numpy(np.concatenate([_read_cifar_batch(folder / f"{name}.bin") for name in names]))
        splits[split] = records[:, 1:].reshape(-1, 3, 32, 32).contiguous(), records[:, 0].long()
    return _checked(splits, 10, "CIFAR-10", 60_000)


def _split_in_quarters(classes: Sequence[Sequence[Path]], side: int, crop: Box | None = None) -> dict[str, Pair]:
    """Split the images into three quarters to train on and one to test, at random but the same way each time."""
    examples = [(label, image) for label, images in enumerate(classes) for image in images]
    order = np.random.default_rng(0).permutation(len(examples))
    pixels = torch.from_numpy(read_images([examples[row][1] for row in order], side, crop))
    labels = torch.tensor([examples[row][0] for row in order])
    held = math.ceil(len(examples) / 4)
    return {
        "train": (pixels[held:].clone(), labels[held:].clone()),
        "test": (pixels[:held].clone(), labels[:held].clone()),
    }


def _lfw(labelled: bool) -> ImageSet:
    folder = fetch_unpacked(LFW, "lfw")
    least, title, whole = (30, "LFW's set of people with 30 or more", 2_370) if labelled else (1, "LFW", 13_233)
    folders = [person for person in scan(folder).subfolders if person.name != folder.name]  # That would be a copy.
    people = [person.images for person in folders if len(person.images) >= least]
    remedy = f"Put the original photos in {folder / '<person>'}, or move the folder away to download them."
    if len(people) < 2:
        raise SteepestError(f"{folder} lacks LFW's folders of {least} or more images. {remedy}")
    photos = [photo for images in people for photo in images]
    for photo, (width, height) in zip(photos, image_sizes(photos), strict=True):
        if (width, height) != (250, 250):
            raise SteepestError(
                f"{photo} is {width}×{height}, but the faces are cropped from LFW's originals of 250×250. {remedy}"
            )
    return _checked(_split_in_quarters(people, 64, FACE), len(people), title, whole)


def _download_flowers(folder: Path) -> None:
    advice = (
        f"Get https://www.kaggle.com/datasets/{FLOWERS} yourself and unpack it, so that the daisies are in "
        f"{folder / 'daisy'}. STEEPEST_DATA names another data folder."
    )
    try:
        import kagglehub
    except ImportError:
        raise SteepestError(
            f"Kaggle Flowers is not in the data folder, and downloading it needs `pip install kagglehub`. {advice}"
        ) from None
    try:
        source = Path(kagglehub.dataset_download(FLOWERS)) / "flowers"
    except Exception as error:  # kagglehub's errors have no common base class.
        raise SteepestError(
            f"Kaggle Flowers is not in the data folder, and the download failed ({type(error).__name__}). {advice}"
        ) from error
    create_folder(folder, lambda scratch: shutil.copytree(source, scratch / folder.name))


def _flowers() -> ImageSet:
    folder = data_folder() / "flowers"
    if not folder.is_dir():
        _download_flowers(folder)
    folder = unnested(folder)
    classes = [scan(folder / name).images for name in _FLOWER_CLASSES]
    if not all(classes):
        raise SteepestError(f"{folder / _FLOWER_CLASSES[classes.index([])]} holds no images.")
    return _checked(_split_in_quarters(classes, 96), len(classes), "Kaggle Flowers", 4_317)


def load_images(name: str, *, labelled: bool) -> ImageSet:
    """Load one of the catalog's `DATA_SETS`. With `labelled`, LFW keeps only the people with 30 or more photos."""
    readers = {
        "mnist": lambda: _idx_set(MNIST, "MNIST"),
        "fashion-mnist": lambda: _idx_set(FASHION_MNIST, "Fashion-MNIST"),
        "cifar10": _cifar10,
        "lfw": lambda: _lfw(labelled),
        "flowers": _flowers,
    }
    return readers[name]()
