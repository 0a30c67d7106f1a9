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
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from steepest.errors import SteepestError
from steepest.memory import free_memory

MAX_PIXELS = 250_000_000  # the largest phone cameras give 200 million
LARGEST_CHOSEN_SIDE = 64

with suppress(ImportError):  # an extra, as its wheels are under the GPL
    import pillow_heif

    pillow_heif.register_heif_opener(thumbnails=False)
# Pillow opens more formats than these, but some of the rest start other programs.
_WANTED = {"JPEG", "MPO", "PNG", "GIF", "BMP", "TIFF", "WEBP", "AVIF", "HEIF", "PPM", "JPEG2000", "QOI", "TGA"}
SUFFIXES = {suffix for suffix, kind in Image.registered_extensions().items() if kind in _WANTED} | {".heic", ".heif"}
_FORMATS = [kind for kind in Image.ID if kind in _WANTED]
# Never judged by their contents: most raw files would pass for TIFFs, and give a thumbnail or a mosaic.
UNSUPPORTED_PICTURES = {
    *(".3fr", ".arw", ".cr2", ".cr3", ".crw", ".dcr", ".dng", ".erf", ".fff", ".gpr", ".iiq", ".kdc", ".mef", ".mos"),
    *(".mrw", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2", ".rwl", ".sr2", ".srf", ".srw", ".x3f"),
    *(".dcm", ".dds", ".eps", ".exr", ".fits", ".hdr", ".ico", ".jxl", ".jxr", ".nii", ".pcx", ".psd", ".svg", ".xcf"),
}
# Backups, previews and unfinished downloads, which would count a picture twice.
_SPARE_COPIES = (".bak", ".old", ".orig", "_original", "~", ".thm", ".ovr", ".tmp", ".part", ".crdownload")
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


def _lacks_decoder(path: Path) -> bool:
    """Whether it is a HEIC file, under any name, and the extra for those is not installed."""
    with suppress(OSError), path.open("rb") as file:
        return "HEIF" not in _FORMATS and bool(re.match(rb"(?s)....ftyp(he[iv].|m[is]f1)", file.read(12)))
    return False


def _describe_failure(path: Path, error: Exception) -> str:
    if _lacks_decoder(path):
        return "HEIC needs steepest's heic extra: `pip install pillow-heif`"
    if isinstance(error, Image.DecompressionBombWarning | Image.DecompressionBombError):
        return f"larger than the limit of {MAX_PIXELS:,} pixels"
    if isinstance(error, UnidentifiedImageError):
        return "empty, damaged or not an image"
    return str(error).strip() or type(error).__name__


def _for_each(paths: Sequence[Path], action: Callable[[int, Image.Image], T], threads: int) -> list[T]:
    """Call `action(position, image)` for every file. One error names the files for which that fails."""
    faults = {}

    def attempt(position: int) -> T | None:
        try:
            with Image.open(paths[position], formats=_FORMATS) as image:
                return action(position, image)
        except Exception as error:  # decoders raise errors of every type
            faults[position] = f"{paths[position]}: {_describe_failure(paths[position], error)}"
            return None

    with _our_limits(), ThreadPoolExecutor(threads) as pool:
        results = [result for result in pool.map(attempt, range(len(paths))) if result is not None]
    if faults:
        listed = [faults[position] for position in sorted(faults)[:10]]
        rest = [f"and {len(faults) - 10:,} more"] if len(faults) > 10 else []
        raise SteepestError(f"Replace or remove the images that cannot be read. {'; '.join(listed + rest)}.")
    return results


def is_image(path: Path) -> bool:
    """Whether a file is an image of a supported format: by its suffix, or by its contents if that says nothing."""
    suffix = path.suffix.lower()
    if suffix in SUFFIXES or suffix in UNSUPPORTED_PICTURES or path.name.lower().endswith(_SPARE_COPIES):
        return suffix in SUFFIXES
    try:
        with path.open("rb") as file:
            is_text = not re.search(rb"[\0-\x08\x0e-\x1f]", file.read(1024))
    except OSError:
        return not suffix
    try:
        with _our_limits(), Image.open(path, formats=_FORMATS) as image:
            if is_text:  # Prose can begin as a BMP or PNM does.
                image.load()
            return image.format != "TGA" or not suffix  # TGA has no signature, so other binary files can pass for it.
    except Exception as error:  # Any other fault is reported when the image is read.
        return _lacks_decoder(path) or not (is_text or isinstance(error, UnidentifiedImageError))


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _is_deep_colour(image: Image.Image) -> bool:
    """Whether the file has 16 bits of each colour, of which Pillow reads the upper 8. Call this before loading."""
    return bool(re.search(r"(RGB.?|LA);16[BLN]", str(getattr(image, "tile", ""))))


def _is_transparent(grey: Image.Image) -> np.ndarray:
    """Mark where a deep image has the shade that its file names as transparent."""
    return np.asarray(grey) == grey.info.get("transparency", np.nan)


def _least_white(grey: Image.Image) -> int:
    """Find the top of the narrowest standard range that holds a deep grey image's values."""
    values = np.where(_is_transparent(grey), 0, np.asarray(grey, dtype=np.float32))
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
    return Image.fromarray((np.where(_is_transparent(grey), white, values) * (255 / white)).round().astype(np.uint8))


def _scale_transparent_shade(image: Image.Image) -> None:
    """Pillow brings these PNGs' pixels to 8 bits, but not the shade that is transparent. Call before loading."""
    if image.format == "PNG" and (shade := image.info.get("transparency")) is not None:
        stored = image.tile[0].args  # type: ignore[attr-defined]
        if stored == "RGB;16B":
            image.info["transparency"] = tuple(part >> 8 for part in shade)
        elif stored in ("L;2", "L;4") and shade < (shades := 2 ** int(stored[-1])):
            image.info["transparency"] = shade * 255 // (shades - 1)


def _square(image: Image.Image, side: int, crop: Box | None, white: int) -> np.ndarray:
    if crop is None:
        image.draft(None, (4 * side, 4 * side))  # a large JPEG decodes many times faster at a fraction of its size
    _scale_transparent_shade(image)
    image.load()
    with suppress(SyntaxError, struct.error):  # viewers ignore unreadable tags too
        image.getexif()
    image.info.pop("exif", None)  # `exif_transpose` would write the tags back, and fails on those of some cameras
    ImageOps.exif_transpose(image, in_place=True)
    if _is_deep_grey(image):
        image = _eight_bit(image, white)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    if crop is not None:
        if crop[2] > image.width or crop[3] > image.height:  # Pillow would fill the rest with black
            raise ValueError(f"at {image.width}×{image.height} it is too small for the crop {crop}")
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
        side = min(LARGEST_CHOSEN_SIDE, max(8, typical + -typical % 4))  # the autoencoders halve it twice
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
    # A few dim images are night shots, but many are 12- or 14-bit data, whose upper 8 bits are nearly black.
    dim = [path for path, image in compress(zip(paths, pixels, strict=True), is_deep_colour) if image.max() < 64]
    if len(dim) > len(paths) / 4:
        raise SteepestError(
            f"The colours of {len(dim):,} of the {len(paths):,} images, such as {dim[0]}, fill too little "
            "of their 16 bits. Stretch them, or save them with 8."
        )
    return pixels
