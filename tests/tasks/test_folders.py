"""A folder as people keep it gives the task that a clean one gives."""

import shutil
import struct
import unicodedata
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin

from steepest.errors import SteepestError
from steepest.tasks.catalog import folder_task
from steepest.tasks.image_folder import images
from steepest.tasks.image_folder.images import read_images

ORIENTATION = 0x0112


def picture(seed=0, size=(24, 16)):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype=np.uint8))


def fill(root, *names, seed=0):
    for position, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith("/"):
            (root / name).mkdir(exist_ok=True)
        elif name.endswith((".txt", ".db", ".json", ".pdf")):
            (root / name).write_text("no picture")
        else:
            picture(seed + position).save(root / name, "PNG")
    return root


def classes(*folders):
    """Two ants and a bee in each folder."""
    return [f"{folder}/{name}" for folder in folders for name in ("ant/0.png", "ant/1.png", "bee/2.png")]


def decoded(path, image, **options):
    image.save(path, **options)
    return read_images([path], 16)[0].astype(int)


def write_png(path, header, rows):
    """For the depths that Pillow does not write. `header` is the width, height, bits and colour type."""
    chunks = b"IHDR" + struct.pack(">IIBBBBB", *header, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    return path


def assert_same_data(first, second):
    for split in "train", "val", "test":
        torch.testing.assert_close(getattr(first, split), getattr(second, split), rtol=0, atol=0)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "heic", "avif"])
@pytest.mark.parametrize(
    ("tag", "stored"),
    [(3, Image.Transpose.ROTATE_180), (6, Image.Transpose.ROTATE_90), (5, Image.Transpose.TRANSPOSE)],
)
def test_rotation_tags_are_applied_once(tmp_path, suffix, tag, stored):
    upright = Image.new("RGB", (96, 64), "black")
    upright.paste("white", (0, 0, 32, 48))
    exif = Image.Exif()
    exif[ORIENTATION] = tag
    photo = decoded(tmp_path / f"photo.{suffix}", upright.transpose(stored), exif=exif.tobytes())
    assert np.abs(photo - decoded(tmp_path / "clean.png", upright)).mean() < 2


GREY = picture().convert("L")
SHADES = np.asarray(GREY)


@pytest.mark.parametrize(
    ("name", "image"),
    [
        *((f"8.{suffix}", GREY) for suffix in ["png", "gif", "bmp", "tga", "pgm", "jp2"]),
        *((f"16.{suffix}", Image.fromarray(SHADES.astype(np.uint16) * 257)) for suffix in ["png", "tif", "pgm"]),
        ("big-endian.tif", Image.fromarray((SHADES.astype(np.uint16) * 257).astype(">u2"))),
        ("32.tif", Image.fromarray(SHADES.astype(np.int32) * 257)),
        ("unit.tif", Image.fromarray(SHADES.astype(np.float32) / 255)),
        *((f"{mode}.tif", GREY.convert(mode)) for mode in ["I", "F", "CMYK", "P", "LA", "RGBA"]),
    ],
)
def test_every_mode_and_depth_gives_the_same_pixels(tmp_path, name, image):
    np.testing.assert_array_equal(decoded(tmp_path / name, image), decoded(tmp_path / "rgb.png", GREY.convert("RGB")))


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
@pytest.mark.parametrize("white", [255, 1023, 4095, 16383, 65535])
def test_deep_images_share_one_white(tmp_path, suffix, white):
    shades = [SHADES, SHADES // 32]
    paths = [tmp_path / f"{name}.{suffix}" for name in ("bright", "dark")]
    for path, values in zip(paths, shades, strict=True):
        Image.fromarray((values * (white / 255)).round().astype(np.uint16)).save(path)
    clean = [decoded(tmp_path / "clean.png", Image.fromarray(values)) for values in shades]
    np.testing.assert_array_equal(read_images(paths, 16), clean)


def test_16_bit_colour_keeps_its_upper_bits_unless_those_are_black(tmp_path):
    def png(scale):
        rows = b"".join(b"\0" + (row.astype(np.uint16) * scale).astype(">u2").tobytes() for row in np.array(picture()))
        return read_images([write_png(tmp_path / "deep.png", (24, 16, 16, 2), rows)], 16)[0]

    np.testing.assert_array_equal(png(257), decoded(tmp_path / "clean.png", picture()))
    with pytest.raises(SteepestError, match="fill too little"):
        png(16)


@pytest.mark.parametrize("values", [65535 - SHADES.astype(np.uint16) * 257, 1 - SHADES.astype(np.float32) / 255])
def test_a_tiff_may_say_that_zero_is_white(tmp_path, values):
    inverted = decoded(tmp_path / "inverted.tif", Image.fromarray(values), tiffinfo={262: 0})
    np.testing.assert_array_equal(inverted, decoded(tmp_path / "clean.png", GREY))


def test_long_metadata_does_not_spoil_a_png(tmp_path):
    history = PngImagePlugin.PngInfo()
    history.add_itxt("XML:com.adobe.xmp", "x" * 3_000_000, zip=True)
    edited = decoded(tmp_path / "edited.png", picture(), pnginfo=history)
    np.testing.assert_array_equal(edited, decoded(tmp_path / "clean.png", picture()))


def test_transparent_pixels_are_white_whatever_they_hide(tmp_path):
    hidden = picture()
    hidden.putalpha(0)
    assert (decoded(tmp_path / "alpha.png", hidden) == 255).all()
    assert (decoded(tmp_path / "palette.gif", Image.new("P", (9, 9), 0), transparency=0) == 255).all()
    assert (decoded(tmp_path / "opaque.png", Image.new("1", (9, 9), 0)) == 0).all()


def test_heic_without_its_decoder_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "_FORMATS", ["PNG"])
    with pytest.raises(SteepestError, match="heic extra"):
        decoded(tmp_path / "a.HEIC", picture())


def test_floats_of_no_known_range_are_refused(tmp_path):
    with pytest.raises(SteepestError, match=r"depth\.tif: its values run from -3\.5 to 2"):
        decoded(tmp_path / "depth.tif", Image.fromarray(np.array([[-3.5, 2]], np.float32)))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_broken_metadata_does_not_spoil_a_picture(tmp_path, suffix):
    photo = decoded(tmp_path / f"photo.{suffix}", picture(), exif=b"Exif\0\0not tags at all")
    np.testing.assert_array_equal(photo, decoded(tmp_path / f"clean.{suffix}", picture()))


def test_names_and_clutter_change_nothing(tmp_path):
    clean = fill(tmp_path / "clean", "ant/0.png", "ant/1.png", "bee/2.png", "bee/3.png", "bee/4.png")
    kept = ["ant/z.PNG", "ant/2024/夏 (1).Png", "Bee/a b.png", "Bee/really a png.JPG", "Bee/é[1].png"]
    copies = ["ant/.ipynb_checkpoints/z.png", "ant/._z.PNG", "__MACOSX/ant/z.png", "ant/@eaDir/z/THUMB.jpg"]
    results = ["steepest-runs/a/figures/scores.png", "out/figures/scores.png", "plot.png", "ant/z.PNG.bak"]
    messy = fill(tmp_path / "messy", *kept, *copies, *results)
    for name in ".DS_Store", "ant/Thumbs.db", "ant/desktop.ini", "Bee/labels.txt", "README", "out/study.db":
        (messy / name).write_text("clutter")
    task = folder_task(messy, "cnn1")
    assert_same_data(task, folder_task(clean, "cnn1"))
    assert (task.train[0].dtype, task.train[0].shape) == (torch.uint8, (5, 3, 24, 24))
    assert task.train[1].tolist() == [0, 0, 1, 1, 1]
    assert task.notes[0] == "The 2 classes and their numbers of images: ant (2), Bee (3)."
    assert "plot.png" in task.notes[1]
    assert "Bee/labels.txt" in task.notes[2]


@pytest.mark.parametrize(
    "names",
    [
        ("train", "val", "test"),
        ("Training", "valid", "TEST"),
        ("x_train", "dev", "x_test"),
        ("TrainSet", "validationData", "testset"),
        ("traindataset", "myValSet", "TESTDATA"),
        ("seg_train/seg_train", "val/images", "seg_test/seg_test"),
    ],
)
def test_split_folders_share_the_training_classes(tmp_path, names):
    train, val, test = (f"unzipped/{name}" for name in names)
    accent_apart = unicodedata.normalize("NFD", "café")
    fill(tmp_path, f"{train}/bar/0.png", f"{train}/café/0.png", f"{train}/pub/0.png", f"{val}/PUB/0.png")
    task = folder_task(fill(tmp_path, f"{test}/{accent_apart}/0.png"), "cnn1")
    assert (task.train[1].tolist(), task.val[1].tolist(), task.test[1].tolist()) == ([0, 1, 2], [2], [1])


@pytest.mark.parametrize(
    "names",
    [
        ("car", "train", "test tube"),
        ("covid test", "pregnancy test"),
        ("train/train", "train/test"),
        ("valid", "invalid"),
    ],
)
def test_a_class_may_sound_like_a_split(tmp_path, names):
    task = folder_task(fill(tmp_path, *(f"{name}/0.png" for name in names)), "cnn1")
    assert (task.train[1].tolist(), task.val, task.test) == (list(range(len(names))), None, None)


@pytest.mark.parametrize(
    ("names", "note"),
    [
        (
            [*classes("PetImages"), "cover.jpg", "PetImages/plot.png"],
            "Unlabelled images were left out: PetImages/plot.png, cover.jpg.",
        ),
        ([*classes("train"), "test/0.png"], "left out: test/0.png"),
        ([*classes("train/train"), "test1/test1/0.png"], "left out: test1/test1/0.png"),
        ([*classes("train"), "test/unknown/0.png"], "left out: test/unknown/0.png"),
        ([*classes("."), "runs/x/study.db", "runs/x/figures/0.png"], "ant (2), bee (1)."),
        ([*classes("."), "runs/suite.json", "runs/x/study.db", "runs/figures/0.png"], "ant (2), bee (1)."),
        ([*classes("."), "docs/notes.txt", "test/notes.txt"], "left out: docs/notes.txt, test/notes.txt."),
        ([*classes("."), "wasp/0.pdf", "wasp/more/1.pdf"], "left out: wasp/0.pdf, wasp/more/1.pdf."),
        ([*classes("images"), "annotations/0.txt"], "left out: annotations/0.txt."),
        ([*classes("data"), "docs/notes.txt"], "left out: docs/notes.txt."),
        ([*classes("."), "wasp/"], "ant (2), bee (1)."),
        (["ant/images/0.png", "ant/images/1.png", "bee/images/2.png"], "ant (2), bee (1)."),
        (["train/ant/2023/0.png", "train/ant/2024/1.png", "train/bee/2024/2.png"], "ant (2), bee (1)."),
        ([*classes("."), "ant/0.NEF", "ant/0.png_original", "ant/0.png~"], "ant (2), bee (1)."),
    ],
)
def test_common_layouts_give_the_task_of_a_clean_one(tmp_path, names, note):
    task = folder_task(fill(tmp_path / "kept", *names), "cnn1")
    assert_same_data(task, folder_task(fill(tmp_path / "clean", *classes(".")), "cnn1"))
    assert note in " ".join(task.notes)


def test_unlabelled_images_may_lie_beside_the_splits(tmp_path):
    task = folder_task(fill(tmp_path, *classes("seg_train", "seg_test"), "seg_pred/seg_pred/0.png"), "cnn1")
    assert task.train[1].tolist() == task.test[1].tolist() == [0, 0, 1]
    assert "seg_pred" in task.notes[1]


BREEDS = "beagle", "boxer", "pug", "manx", "rex", "sphynx"


def pets(*folders):
    return [f"{folder}/{breed}_1.png" for folder in folders for breed in BREEDS]


@pytest.mark.parametrize("model", ["cnn1", "cae1"])
@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["pets/images/0.png", "pets/annotations/trimaps/1.png"], "annotations may hold masks"),
        (["JPEGImages/0.png", "SegmentationClass/0.png"], "SegmentationClass may hold masks"),
        (classes("images", "segmentations"), "segmentations may hold masks"),
        (["ill/images/0.png", "ill/masks/0.png", "well/images/0.png"], "ill.masks may hold masks"),
        (classes("train/images", "train/masks", "test/images"), "train.masks may hold masks"),
        (pets("color", "outlines/thin"), "versions of the same pictures, such as beagle_1"),
        ([*pets("a/rgb", "a/depth"), "b/rgb/0.png"], "a is laid out: .* versions"),
    ],
)
def test_masks_and_versions_of_the_pictures_are_refused(tmp_path, names, message, model):
    with pytest.raises(SteepestError, match=message):
        folder_task(fill(tmp_path, *names), model)


@pytest.mark.parametrize("model", ["cnn1", "cae1"])
@pytest.mark.parametrize(
    "names",
    [
        [f"{name}/{stem}{n}.png" for name in ("ant", "bee") for stem in ("", "IMG_000", "download ") for n in range(4)],
        ["mask/0.png", "no_mask/0.png"],
        ["mask_images/0.png", "face_images/0.png"],
        pets("train/sharp", "train/blurred"),
    ],
)
def test_classes_may_resemble_masks_or_versions(tmp_path, names, model):
    assert len(folder_task(fill(tmp_path, *names), model).train[0]) == len(names)


@pytest.mark.parametrize("model", ["cnn1", "cae1"])
def test_a_second_copy_is_refused_under_a_wrapper_of_the_same_name(tmp_path, model):
    if (fill(tmp_path, *classes("Plants")) / "plants").exists():
        pytest.skip("this file system ignores letter case")
    with pytest.raises(SteepestError, match=r"second copy|several folders hold ant"):
        folder_task(fill(tmp_path, *classes("plants/Plants")), model)


def test_a_class_that_a_held_out_split_lacks_is_noted(tmp_path):
    task = folder_task(fill(tmp_path, *classes("train"), "test/bee/2024/0.png"), "cnn1")
    assert task.test[1].tolist() == [1]
    assert task.notes[1] == "The test split lacks some classes, so its scores leave them out: ant."


def test_many_classes_are_listed_in_short(tmp_path):
    task = folder_task(fill(tmp_path, *(f"{number}/0.png" for number in range(9))), "cnn1")
    assert task.notes[0].endswith("4 (1), 5 (1) and 3 more.")


def test_autoencoders_keep_flat_splits_and_refuse_a_second_copy(tmp_path):
    task = folder_task(fill(tmp_path / "flat", "TrainSet/0.png", "TrainSet/1.png", "test_images/0.png"), "cae1")
    assert (len(task.train[0]), len(task.test[0])) == (2, 1)
    with pytest.raises(SteepestError, match="second copy"):
        folder_task(fill(tmp_path / "twice", *classes(".", "insects")), "cae1")


def test_autoencoders_need_no_classes(tmp_path):
    task = folder_task(fill(tmp_path, "0.png", "1.png", "more/2.png"), "cae1")
    inputs, targets = task.prepare(task.train)
    assert task.model()(inputs).shape == targets.shape == (3, 3, 24, 24)


@pytest.mark.parametrize(("size", "side"), [((2, 3), 8), ((30, 30), 32), ((900, 40), 64)])
def test_the_side_suits_the_images_and_the_models(tmp_path, size, side):
    picture(size=size).save(tmp_path / "0.jpg")
    assert read_images([tmp_path / "0.jpg"]).shape == (1, 3, side, side)


def test_linked_classes_are_followed_but_not_in_circles(tmp_path):
    root = fill(tmp_path / "photos", "ant/0.png")
    try:
        (root / "bee").symlink_to(fill(tmp_path / "elsewhere", "0.png"), target_is_directory=True)
    except OSError:
        pytest.skip("this account may not make links")
    (root / "ant" / "up").symlink_to(root, target_is_directory=True)
    assert folder_task(root, "cnn1").train[1].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "holds no images"),
        (["0.png"], "two or more class folders"),
        (["ant/0.png"], "two or more class folders"),
        ([*classes("train"), "predict/0.png"], "neither all classes"),
        ([*classes("train", "test"), "test_images/0.png"], "neither all classes"),
        (classes("entrenamiento", "prueba"), "several folders hold ant.*as train/<class>/<images>"),
        ([*classes("entrenamiento"), "prueba/ant/0.png"], "classes or splits"),
        (classes("raw", "parted/train", "parted/test"), "several folders hold ant"),
        (["ant/2023/0.png", "ant/2024/0.png", "bee/2024/0.png"], "several folders hold 2024"),
        (classes(".", "insects"), "insects may hold a second copy of ant"),
        (classes("train", "train/insects", "test"), "insects may hold a second copy"),
        ([*classes("."), "test/0.png"], "neither all classes"),
        (["x_train/0.png", "x_test/0.png"], "a classifier needs"),
        (["train/ant/0.png", "train/bee/0.png", "test/ant/0.png", "test/wasp/0.png"], "wasp matches no one class"),
        ([*classes("train"), "car/0.png"], "neither all classes"),
        (classes("train", "test", "xray/train", "xray/test"), "neither all classes"),
        (classes("train", "train_aug", "test"), "neither all classes"),
        (["train/ant/0.png", "train/bee/0.png", "extra/ant/0.png"], "neither all classes"),
        (["val/ant/0.png", "test/ant/0.png"], "neither all classes"),
    ],
)
def test_a_folder_that_cannot_be_meant_says_why(tmp_path, names, message):
    with pytest.raises(SteepestError, match=message):
        folder_task(fill(tmp_path, *names), "cnn1")


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "heic", "tif"])
@pytest.mark.parametrize("fraction", [0, 0.7])
def test_damaged_images_are_all_named(tmp_path, suffix, fraction):
    damaged = fill(tmp_path, "ant/0.png", "bee/0.png") / "ant" / f"first.{suffix}"
    picture(size=(64, 64)).save(damaged)
    damaged.write_bytes(damaged.read_bytes()[: int(fraction * damaged.stat().st_size)])
    shutil.copy(damaged, tmp_path / "bee" / f"second.{suffix}")
    with pytest.raises(SteepestError, match=rf"(?s)first\.{suffix}.*second\.{suffix}"):
        folder_task(tmp_path, "cnn1")


@pytest.mark.parametrize("side", [16_000, 100_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    path = fill(tmp_path, "huge.png") / "huge.png"
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    limit = Image.MAX_IMAGE_PIXELS
    with pytest.raises(SteepestError, match=r"huge\.png: larger than the limit of 250,000,000 pixels"):
        read_images([path])
    assert limit == Image.MAX_IMAGE_PIXELS


def test_more_images_than_fit_in_memory_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "free_memory", lambda: 5000)
    with pytest.raises(SteepestError, match=r"2 images of 24×24 .* free memory"):
        folder_task(fill(tmp_path, "ant/0.png", "bee/0.png"), "cnn1")
