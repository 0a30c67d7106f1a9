"""The built-in sets, from files made here and served on loopback. No real address is ever contacted."""

import gzip
import hashlib
import io
import struct
import subprocess
import sys
import tarfile
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from steepest.errors import SteepestError
from steepest.tasks.builtin import datasets, shakespeare
from steepest.tasks.builtin.downloads import Download, fetch, fetch_unpacked
from steepest.tasks.catalog import MODELS, builtin_task


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        fault = self.server.faults.pop() if self.server.faults else None
        if fault == "is busy" or self.path not in self.server.files:
            self.send_error(503 if fault else 404)
            return
        content = b"a login page" if fault == "garbles" else self.server.files[self.path]
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if fault == "hangs up" else content)

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.asked, server.faults = {}, [], []

        def moved(download):
            return replace(download, urls=[f"http://127.0.0.1:{server.server_port}/{download.path}"])

        def publish(download, content):
            server.files[f"/{download.path}"] = content
            return replace(moved(download), sha256=hashlib.sha256(content).hexdigest())

        server.publish = publish
        for name in "MNIST", "FASHION_MNIST":
            monkeypatch.setattr(datasets, name, [moved(file) for file in getattr(datasets, name)])
        for module, name in (datasets, "CIFAR10"), (datasets, "LFW"), (shakespeare, "TEXT"):
            monkeypatch.setattr(module, name, moved(getattr(module, name)))
        monkeypatch.setitem(sys.modules, "kagglehub", None)
        monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda _: None))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("STEEPEST_DATA", str(tmp_path / "data"))
    return tmp_path / "data"


def noise(*shape, high=256):
    return np.random.default_rng(shape).integers(high, size=shape, dtype=np.uint8)


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def tarball(files):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return archive.getvalue()


def jpeg(image):
    file = io.BytesIO()
    image.save(file, "JPEG")
    return file.getvalue()


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


DIGITS = [noise(6, 28, 28), noise(6, high=10), noise(4, 28, 28), noise(4, high=10)]
FILE = Download("set/file.bin", [], "")


def write_digits(folder):
    folder.mkdir(parents=True)
    for download, array in zip(datasets.MNIST, DIGITS, strict=True):
        (folder / download.path.split("/")[1].removesuffix(".gz")).write_bytes(idx(array))


def test_a_file_is_downloaded_once_with_a_progress_bar(server, data, capsys):
    download = server.publish(FILE, b"x" * 200_000)
    assert fetch(download) == fetch(download) == data / "set" / "file.bin"
    assert fetch(download).read_bytes() == b"x" * 200_000
    assert len(server.asked) == 1
    assert "100%" in capsys.readouterr().err


def test_the_next_address_is_tried(server):
    download = server.publish(FILE, b"content")
    assert fetch(replace(download, urls=[download.urls[0] + "-gone", *download.urls])).read_bytes() == b"content"


@pytest.mark.parametrize("fault", ["hangs up", "is busy", "garbles"])
def test_a_download_outlasts_two_faults(server, data, fault):
    server.faults = [fault] * 2
    path = fetch(server.publish(FILE, b"x" * 200_000))
    assert (path.read_bytes(), files_in(data), len(server.asked)) == (b"x" * 200_000, [path], 3)


def test_an_interrupted_download_leaves_nothing_and_works_next_time(server, data):
    download = server.publish(FILE, b"x" * 200_000)
    server.faults = ["hangs up"] * 3
    with pytest.raises(SteepestError, match="download failed"):
        fetch(download)
    assert files_in(data) == []
    assert fetch(download).stat().st_size == 200_000


def test_a_wrong_checksum_is_refused(server, data):
    with pytest.raises(SteepestError, match="wrong checksum"):
        fetch(replace(server.publish(FILE, b"a login page"), sha256="0" * 64))
    assert files_in(data) == []


def test_an_unusable_data_folder_is_named(server, data):
    data.write_text("a file")
    with pytest.raises(SteepestError, match=r"Cannot write .*STEEPEST_DATA"):
        fetch(server.publish(FILE, b"content"))


def test_a_half_unpacked_archive_never_passes_for_the_data(data):
    archive = tarball({f"faces/{number}": noise(number, 5000).tobytes() for number in range(1, 5)})
    data.mkdir()
    (data / "faces.tgz").write_bytes(archive[:-9000])
    with pytest.raises(SteepestError, match=r"Cannot read .*faces\.tgz"):
        fetch_unpacked(Download("faces.tgz", [], ""), "faces")
    assert [path.name for path in data.iterdir()] == ["faces.tgz"]


@pytest.mark.parametrize(
    ("task", "place"),
    [
        ("mnist-cnn1", "mnist/train-images-idx3-ubyte.gz"),
        ("fashion-mnist-cnn1", "fashion-mnist/train-images-idx3-ubyte.gz"),
        ("cifar10-cnn1", "cifar10/cifar-10-binary.tar.gz"),
        ("lfw-cnn1", "lfw.tgz"),
        ("flowers-cnn1", "flowers/daisy"),
        ("shakespeare-transformer", "tinyshakespeare.txt"),
    ],
)
def test_missing_data_says_what_to_put_where(data, task, place):
    with pytest.raises(SteepestError, match=r"[Gg]et http") as caught:
        builtin_task(task)
    assert str(data / place) in str(caught.value)


def test_every_missing_file_is_named_at_once(data):
    write_digits(data / "mnist")
    for path in files_in(data):
        if path.name != "train-labels-idx1-ubyte":
            path.unlink()
    with pytest.raises(SteepestError) as caught:
        builtin_task("mnist-cnn1")
    assert [str(data / file.path) in str(caught.value) for file in datasets.MNIST] == [True, False, True, True]


@pytest.mark.parametrize("gzipped", [False, True])
def test_idx_files_one_level_down_are_used_where_they_are(server, data, gzipped):
    write_digits(data / "mnist" / "mnist")
    for path in files_in(data) if gzipped else []:
        path.with_suffix(".gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    images, labels = datasets.load_images("mnist", labelled=True).splits["test"]
    assert (images[:, 0].tolist(), labels.tolist()) == (DIGITS[2].tolist(), DIGITS[3].tolist())
    assert server.asked == []


def test_an_unpacked_archive_one_level_down_is_used_where_it_is(data):
    (data / "set" / "set" / "batches").mkdir(parents=True)
    assert fetch_unpacked(Download("set/all.tgz", [], ""), "batches") == data / "set" / "set" / "batches"


def write_photos(folder, names, side):
    for shade, name in enumerate(names):
        (folder / name).mkdir(parents=True)
        Image.new("L", (side, side), 40 * shade).save(folder / name / "1.jpg")


@pytest.mark.parametrize("side", [64, 512])
def test_lfw_of_another_size_is_refused(data, side):
    write_photos(data / "lfw", ["Ada", "Bo"], side)
    with pytest.raises(SteepestError, match=f"{side}×{side}.*originals of 250×250"):
        builtin_task("lfw-cae1")


@pytest.mark.parametrize("name", ["lfw", "flowers"])
def test_data_unpacked_one_level_down_is_used_once(data, name):
    names = ["daisy", "dandelion", "rose", "sunflower", "tulip"]
    write_photos(data / name / name, names, 250)
    (data / name / "__MACOSX").mkdir()
    nested = datasets.load_images(name, labelled=False)
    write_photos(data / name, names, 250)
    torch.testing.assert_close(nested.splits, datasets.load_images(name, labelled=False).splits, rtol=0, atol=0)
    assert nested.classes == 5


@pytest.mark.parametrize(("name", "constant"), [("mnist", "MNIST"), ("fashion-mnist", "FASHION_MNIST")])
def test_idx_sets_are_downloaded(server, monkeypatch, name, constant):
    pairs = zip(getattr(datasets, constant), DIGITS, strict=True)
    monkeypatch.setattr(datasets, constant, [server.publish(file, gzip.compress(idx(array))) for file, array in pairs])
    task = builtin_task(f"{name}-cnn1")
    for found, array in zip([*task.train, *task.test], DIGITS, strict=True):
        np.testing.assert_array_equal(found.squeeze(), array)
    assert "Partial data: 10 images" in task.notes[0]


@pytest.mark.parametrize("model", MODELS)
def test_every_model_takes_unzipped_files_as_bytes(server, data, model):
    write_digits(data / "mnist")
    task = builtin_task(f"mnist-{model}")
    inputs, targets = task.prepare(task.train)
    assert task.train[0].dtype == torch.uint8
    assert (inputs.min(), inputs.max()) == (0, 1)
    assert task.loss(task.model()(inputs), targets).isfinite()
    assert task.metric == ("loss" if model.startswith("cae") else "accuracy")
    assert server.asked == []


@pytest.mark.parametrize("content", [b"", b"<html>", idx(DIGITS[0])[:-1], idx(DIGITS[0])[:6], idx(DIGITS[2])])
def test_a_damaged_idx_file_is_named(data, content):
    write_digits(data / "mnist")
    (data / "mnist" / "train-images-idx3-ubyte").write_bytes(content)
    with pytest.raises(SteepestError, match=r"Cannot read .*train-images|do not belong together"):
        builtin_task("mnist-cnn1")


def test_cifar10_records_are_a_label_and_three_planes(server, monkeypatch):
    names = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    planes = bytes([10] * 1024 + [20] * 1024 + [30] * 1024)
    archive = tarball({f"cifar-10-batches-bin/{name}.bin": bytes([i]) + planes for i, name in enumerate(names)})
    monkeypatch.setattr(datasets, "CIFAR10", server.publish(datasets.CIFAR10, archive))
    task = builtin_task("cifar10-cnn1")
    assert (task.train[1].tolist(), task.test[1].tolist()) == ([0, 1, 2, 3, 4], [5])
    assert task.train[0].flatten(2).unique(dim=2).squeeze().tolist() == [[10, 20, 30]] * 5


def test_lfw_is_cropped_and_classifies_only_people_with_30_images(server, monkeypatch):
    def face(shade):
        photo = Image.new("L", (250, 250), "white")
        photo.paste(shade, (72, 64, 176, 200))
        return jpeg(photo)

    people = {"Ada": 30, "Bo": 29, "Cy": 31}
    photos = [f"lfw/{name}/{number}.jpg" for name, count in people.items() for number in range(count)]
    archive = tarball({photo: face(2 * position) for position, photo in enumerate(photos)})
    monkeypatch.setattr(datasets, "LFW", server.publish(datasets.LFW, archive))
    known, everyone = builtin_task("lfw-cnn1"), builtin_task("lfw-cae1")
    assert (known.train[0].shape, known.test[0].shape) == ((45, 3, 64, 64), (16, 3, 64, 64))
    pixels, labels = (torch.cat(parts) for parts in zip(known.train, known.test, strict=True))
    assert pixels.max() < 200  # none of the white surround
    assert len(pixels.unique(dim=0)) == 61  # no photo is in both splits
    assert torch.equal(labels, (pixels[:, 0, 32, 32] > 90).long())
    assert len(everyone.train[0]) + len(everyone.test[0]) == 90
    assert "Partial data: 90 images, where LFW has 13,233" in everyone.notes[0]


def test_flowers_come_through_kagglehub_without_their_nested_copy(tmp_path, monkeypatch):
    for name in "daisy", "dandelion", "rose", "sunflower", "tulip", "flowers/daisy":
        (tmp_path / "kaggle" / "flowers" / name).mkdir(parents=True)
        Image.new("RGB", (120, 90)).save(tmp_path / "kaggle" / "flowers" / name / "1.jpg")
    monkeypatch.setitem(sys.modules, "kagglehub", SimpleNamespace(dataset_download=lambda _: str(tmp_path / "kaggle")))
    task = builtin_task("flowers-cnn1")
    assert sorted(torch.cat([task.train[1], task.test[1]]).tolist()) == [0, 1, 2, 3, 4]
    assert task.train[0].shape == (3, 3, 96, 96)


def test_shakespeare_predicts_the_next_character_and_holds_out_the_end(server, monkeypatch):
    monkeypatch.setattr(shakespeare, "TEXT", server.publish(shakespeare.TEXT, b"abc" * 600 + b"d" * 100 + b"e" * 100))
    task = builtin_task("shakespeare-transformer")
    assert torch.equal(task.train[1], (task.train[0] + 1) % 3)
    assert (task.val[0].unique().tolist(), task.test[0].unique().tolist()) == ([3], [4])


def test_the_demo_has_500_of_each_digit():
    pixels, labels = builtin_task("digits").train
    assert (pixels.shape, pixels.min(), pixels.max()) == ((5000, 784), 0, 1)
    assert labels.bincount().tolist() == [500] * 10


def test_an_unknown_task_gets_the_nearest_names():
    with pytest.raises(SteepestError, match="mnist-cnn1"):
        builtin_task("mnist_cnn1")


def test_the_catalog_and_the_papers_load_without_torch():
    code = "import sys, steepest.tasks.catalog, steepest.papers; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
