"""Image files to upright 8-bit RGB squares, whatever their format, mode or size."""

import os
import re
import struct
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import compress
from pathlib import Path
from statistics import median_high
from typing import TypeVar

import numpy as np
from PIL import ExifTags, Image, ImageOps, PngImagePlugin

from steepest.errors import SteepestError
from steepest.memory import free_memory

MAX_PIXELS = 250_000_000  # The largest phone cameras give 200 million.
LARGEST_CHOSEN_SIDE = 64

with suppress(ImportError):  # This is an extra, as its wheels are under the GPL.
    import pillow_heif

    pillow_heif.register_heif_opener(thumbnails=False)
# Pillow opens more formats than these, but some of the rest start other programs.
_WANTED = {"JPEG", "MPO", "PNG", "GIF", "BMP", "TIFF", "WEBP", "AVIF", "HEIF", "PPM", "JPEG2000", "QOI", "TGA"}
_HEIC = {".heic", ".heif"}
SUFFIXES = {suffix for suffix, kind in Image.registered_extensions().items() if kind in _WANTED} | _HEIC
_FORMATS = [kind for kind in Image.ID if kind in _WANTED]
_WHITES = (1, 255, 1023, 4095, 16383, 65535)

Box = tuple[int, int, int, int]  # left, top, right, bottom
T = TypeVar("T")


@contextmanager
def _our_limits() -> Iterator[None]:
    """Pillow's own limits refuse real photos, and it warns of flaws in metadata that do not matter here."""
    before = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
    Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = MAX_PIXELS, PngImagePlugin.MAX_TEXT_MEMORY
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            yield
    finally:
        Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = before


def _describe_failure(path: Path, error: Exception) -> str:
    if path.suffix.lower() in _HEIC and "HEIF" not in _FORMATS:
        return "HEIC needs steepest's heic extra: `pip install pillow-heif`"
    if isinstance(error, Image.DecompressionBombWarning | Image.DecompressionBombError):
        return f"larger than the limit of {MAX_PIXELS:,} pixels"
    return str(error).strip() or type(error).__name__


def _for_each(paths: Sequence[Path], action: Callable[[int, Image.Image], T], threads: int) -> list[T]:
    """Call `action(position, image)` for every file. One error names the files for which that fails."""
    faults = {}

    def attempt(position: int) -> T | None:
        try:
            with Image.open(paths[position], formats=_FORMATS) as image:
                return action(position, image)
        except Exception as error:  # Decoders raise errors of every type.
            faults[position] = f"{paths[position]}: {_describe_failure(paths[position], error)}"
            return None

    with _our_limits(), ThreadPoolExecutor(threads) as pool:
        results = [result for result in pool.map(attempt, range(len(paths))) if result is not None]
    if faults:
        listed = "; ".join(faults[position] for position in sorted(faults)[:10])
        raise SteepestError(f"Replace or remove the images that cannot be read ({len(faults):,} in all). {listed}.")
    return results


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _is_deep_colour(image: Image.Image) -> bool:
    """Whether the file has 16 bits of each colour, of which Pillow reads the upper 8. Call this before loading."""
    return bool(re.search(r"(RGB.?|LA);16[BLN]", str(getattr(image, "tile", ""))))


def _least_white(grey: Image.Image) -> int:
    """Find the top of the narrowest standard range that holds a deep grey image's values."""
    values = np.asarray(grey, dtype=np.float32)
    for white in _WHITES if np.array_equal(values, values.round()) else [1]:
        if values.min() >= 0 and values.max() <= white:
            return white
    raise ValueError(f"its values run from {values.min():g} to {values.max():g}, which is no standard range")


def _eight_bit(grey: Image.Image, white: int) -> Image.Image:
    """Scale a deep grey image, which Pillow's `convert` would clip to white."""
    values = np.asarray(grey, dtype=np.float32)
    if not np.array_equal(values, values.round()):
        white = 1
    if getattr(grey, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0:
        values = white - values  # This is a TIFF's WhiteIsZero, which Pillow applies only up to 8 bits.
    return Image.fromarray((values * (255 / white)).round().astype(np.uint8))


def _square(image: Image.Image, side: int, crop: Box | None, white: int) -> np.ndarray:
    if crop is None:
        image.draft(None, (4 * side, 4 * side))  # A large JPEG decodes many times faster at a fraction of its size.
    image.load()
    with suppress(SyntaxError, struct.error):  # Viewers ignore unreadable tags too.
        image.getexif()
    image.info.pop("exif", None)  # `exif_transpose` would write the tags back, and fails on some cameras' tags.
    ImageOps.exif_transpose(image, in_place=True)
    if _is_deep_grey(image):
        image = _eight_bit(image, white)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    if crop is not None:
        image = image.crop(crop)
    return np.asarray(image.resize((side, side), Image.Resampling.BICUBIC)).transpose(2, 0, 1)


def image_sizes(paths: Sequence[Path]) -> list[tuple[int, int]]:
    """Read each file's width and height from its header."""
    return _for_each(paths, lambda _, image: image.size, threads=1)


def read_images(paths: Sequence[Path], side: int | None = None, crop: Box | None = None) -> np.ndarray:
    """Decode image files into one array of bytes, examples × 3 × side × side.

    Args:
        paths: The files, in the order of the examples.
        side: The side of the squares; by default the typical image's, kept between 8 and 64.
        crop: The part of each image to keep, before it is scaled.
    """
    headers = _for_each(paths, lambda _, image: (image.size, _is_deep_grey(image), _is_deep_colour(image)), threads=1)
    sizes, is_deep_grey, is_deep_colour = zip(*headers, strict=True)
    if side is None:
        typical = median_high(max(size) for size in sizes)
        side = min(LARGEST_CHOSEN_SIDE, max(8, typical + -typical % 4))  # The autoencoders halve it twice.
    needed, free = len(paths) * 3 * side**2, free_memory()
    if needed > free / 2:
        raise SteepestError(
            f"{len(paths):,} images of {side}×{side} take {needed / 1e9:.1f} GB, over half of the {free / 1e9:.1f} GB "
            "of free memory. Use fewer images, or write a Task whose Dataset reads them from disk."
        )
    pixels = np.empty((len(paths), 3, side, side), dtype=np.uint8)
    # Together the threads hold no more pixels than one image may have.
    threads = min(os.cpu_count() or 1, MAX_PIXELS // max(width * height for width, height in sizes))
    # Deep grey images seldom fill their range. They share one white, so that a dark picture stays dark.
    white = max(_for_each(list(compress(paths, is_deep_grey)), lambda _, grey: _least_white(grey), threads), default=1)

    def store(position: int, image: Image.Image) -> None:
        pixels[position] = _square(image, side, crop, white)

    _for_each(paths, store, threads)
    # The upper 8 bits of 12- or 14-bit data are almost black.
    if any(is_deep_colour) and pixels[list(is_deep_colour)].max() < 64:
        raise SteepestError("The colours of the 16-bit images fill too little of that range. Stretch them to fill it.")
    return pixels
