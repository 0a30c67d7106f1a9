"""A stored run is reused only while all that it read is unchanged, however late it read it."""

import argparse
import importlib
import json
import os
import sqlite3
import sys
from contextlib import closing
from functools import cache, lru_cache, partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

from steepest import SteepestError


@pytest.fixture
def run(study, tmp_path, monkeypatch):
    """Gives a study's one score, and whether it was trained for it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py", "--scale=0"])
    monkeypatch.delenv("LATE_SCALE", raising=False)

    def run(task, **options):
        trained = []
        results = study(task, ["adam"], trials=0, callbacks=[trained.append], **options)
        (outcome,) = (each.outcome for each in results.study.runs)
        assert outcome.status == "ok", outcome.error
        return outcome.test, bool(trained)

    yield run
    os.environ.pop("LATE_SCALE", None)
    sys.modules.pop("late_scale", None)


def late(read, model, batch):
    model.steps = getattr(model, "steps", 0) + model.training
    outputs = model(batch[0])
    penalty = float(read()) * outputs.square().mean() if model.training and model.steps > 10 else 0
    return functional.cross_entropy(outputs, batch[1]) + penalty


def write_module(value):
    Path("late_scale.py").write_text(f"SCALE = {value}" + " " * value)  # Python's own cache goes by size and second
    importlib.invalidate_caches()


def set_in_module(value):
    Path("late_scale.py").write_text("SCALE = 0")
    importlib.invalidate_caches()
    importlib.import_module("late_scale").SCALE = value


def query(statement):
    with closing(sqlite3.connect("scale.db")) as database, database:
        return database.execute(statement).fetchone()


def write_files(count):
    Path("extras").mkdir(exist_ok=True)
    for index in range(3):
        Path(f"extras/{index}").touch() if index < count else Path(f"extras/{index}").unlink(missing_ok=True)


def write_text(value):
    Path("scale.json").write_text(str(value))


def read_text():
    return json.loads(Path("scale.json").read_text())


def parse_scale():
    parser = argparse.ArgumentParser()
    parser.add_argument("--scale")
    return parser.parse_args().scale


SOURCES = {
    "a file": (write_text, read_text),
    "a cached file": (write_text, cache(read_text)),
    "a file behind a bounded cache": (write_text, lru_cache(2)(read_text)),
    "NumPy's file": (lambda value: np.save("scale.npy", [value]), lambda: np.load("scale.npy", mmap_mode="r")[0]),
    "torch's file": (lambda value: torch.save(value, "scale.pt"), lambda: torch.load("scale.pt")),
    "a database": (lambda value: query(f"PRAGMA user_version = {value}"), lambda: query("PRAGMA user_version")[0]),
    "a variable": (lambda value: os.environ.update(LATE_SCALE=str(value)), lambda: os.getenv("LATE_SCALE")),
    "a variable that was not set": (
        lambda value: os.environ.update(LATE_SCALE="") if value else os.environ.pop("LATE_SCALE", None),
        lambda: "LATE_SCALE" in os.environ,
    ),
    "the command line": (lambda value: sys.argv.__setitem__(-1, f"--scale={value}"), parse_scale),
    "a folder": (write_files, lambda: len(list(Path("extras").glob("*")))),
    "a module": (write_module, lambda: importlib.import_module("late_scale").SCALE),
    "a module that the script changed": (set_in_module, lambda: importlib.import_module("late_scale").SCALE),
}


@pytest.mark.parametrize("source", SOURCES)
def test_an_edit_to_what_is_read_late_makes_a_new_run(run, small_task, source):
    write, read = SOURCES[source]
    task = small_task(loss=None, batch_loss=partial(late, read), steps=14)
    write(0)
    old, _ = run(task)
    assert run(task) == (old, False)
    write(1)
    new, trained = run(task)
    assert trained
    assert old != new == run(task, out="fresh")[0]
    if source != "a database":  # which counts its changes
        write(0)
        assert run(task) == (old, False)


def test_a_command_line_that_no_run_reads_does_not_count(run, small_task):
    score, _ = run(small_task())
    sys.argv.append("--runs=40")
    assert run(small_task()) == (score, False)


def test_what_a_run_writes_for_itself_does_not_count(run, small_task):
    def evaluate(model, _):
        os.makedirs("checkpoints", exist_ok=True)
        torch.save(model.state_dict(), "checkpoints/last.pt")
        with open("log.txt", "a") as log:
            log.write("scored\n")
        return torch.load("checkpoints/last.pt")["0.bias"].sum()

    task = small_task(evaluate=evaluate, higher_is_better=True, steps=8)
    score, _ = run(task)
    Path("checkpoints/last.pt").write_text("another run's")
    assert run(task) == (score, False)


class Shard(Dataset):
    def __init__(self, name):
        self.name = name

    def __len__(self):
        return 20

    def __getitem__(self, row):
        return torch.full((6,), row / 20), int(Path(self.name).read_text())


@pytest.mark.parametrize("workers", [0, 1] if sys.platform == "linux" else [0])
def test_a_shard_that_only_some_passes_read(run, small_task, blobs, workers):
    def train(seed):
        return DataLoader(Shard("late" if seed else "early"), 10, num_workers=workers)

    task, scores = small_task(train=train, test=blobs(), steps=4), []
    Path("early").write_text("0")
    for label in "011":
        Path("late").write_text(label)
        scores.append(run(task))
    assert [trained for _, trained in scores] == [True, True, False]
    assert scores[0][0] != scores[1][0]


def test_a_shard_in_memory(run, small_task, blobs):
    shards = [[blobs(20, seed)] for seed in range(2)]
    task = small_task(train=lambda seed: shards[bool(seed)], test=blobs(), steps=4)
    run(task)
    shards[1][0][0][3] += 1
    assert run(task)[1]


def test_declared_paths_count_and_a_version_vouches(run, small_task, blobs):
    Path("native").mkdir()
    for content, is_trained in ("a", True), ("a", False), ("b", True):
        Path("native/table").write_text(content)
        assert run(small_task(reads=["native"]))[1] == is_trained
    for label, version, is_trained in ("0", 1, True), ("0 ", 1, False), ("0 ", 2, True):
        Path("shard").write_text(label)
        assert run(small_task(train=Shard("shard"), test=blobs(), version=version))[1] == is_trained
    with pytest.raises(SteepestError, match="missing, which does not exist"):
        small_task(reads="missing")


def test_a_global_hook_is_part_of_the_task(run, small_task):
    def clamp(layer, _):
        if isinstance(layer, nn.Linear) and layer.training:
            layer.calls = getattr(layer, "calls", 0) + 1
            layer.weight.data.mul_(1 - (layer.calls > 10) / 2)

    before, _ = run(task := small_task(steps=14))
    with nn.modules.module.register_module_forward_pre_hook(clamp):
        assert run(task)[0] != before
