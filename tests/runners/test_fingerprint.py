"""Edits that must change a hash, and edits that must not."""

import importlib
import random
import sys

import numpy as np
import pytest

from steepest.identity import environment
from steepest.identity.fingerprint import fingerprint

HELPERS = """
SCALE = 2
def used(x): return x * SCALE
def lazily(x): return x + 1
def unused(x): return x - 1
"""
MAIN = """
import argparse, contextvars, dataclasses, functools, threading, torch
from random import uniform
from numpy.random import rand
import fp_helpers

args = argparse.Namespace(width=4, repeats=10)
TABLE = {"cat": 0, "dog": 1}
lookup = TABLE.get
local, phase = threading.local(), contextvars.ContextVar("phase", default="early")
local.margin = 7

@dataclasses.dataclass
class Config:
    depth: int = 3
    out: str = "here"
    def size(self) -> int: return self.depth

config = Config()

@functools.lru_cache
def cached(): return 5

class Base(torch.nn.Module):
    @property
    def gain(self): return 0.5

@torch.no_grad()
def task(x, epsilon=1e-8):
    from fp_helpers import lazily
    class Net(Base):
        def forward(self, x): return [fp_helpers.used(each) for each in x if each in {"a", "b"}]
    return Net, lazily(x), args.width, config.depth, uniform(0, 1), rand(), cached(), lookup(x), local, phase
"""


@pytest.fixture
def digest(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def after(old="", new=""):
        assert old in HELPERS + MAIN
        for name, source in ("fp_helpers", HELPERS), ("fp_main", MAIN):
            (tmp_path / f"{name}.py").write_text(source.replace(old, new))
            monkeypatch.delitem(sys.modules, name, raising=False)
        importlib.invalidate_caches()
        random.random(), np.random.rand()
        return fingerprint(importlib.import_module("fp_main").task)

    return after


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("SCALE = 2", "SCALE = 3"),
        ("x * SCALE", "x / SCALE"),
        ("x + 1", "x + 2"),
        ("width=4", "width=5"),
        ("depth: int = 3", "depth: int = 4"),
        ("return 5", "return 6"),
        ("return 0.5", "return 0.25"),
        ("epsilon=1e-8", "epsilon=1e-7"),
        ('"dog": 1', '"dog": 2'),
        ('"b"}', '"c"}'),
        ("margin = 7", "margin = 8"),
        ("early", "late"),
    ],
)
def test_an_edit_that_the_code_can_reach_changes_the_hash(digest, old, new):
    assert digest(old, new) != digest()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("import fp_helpers\n", "import fp_helpers\n\n# More lines\n"),
        ("x - 1", "x - 2"),
        ("repeats=10", "repeats=20"),
        ("here", "there"),
    ],
)
def test_other_edits_do_not(digest, old, new):
    assert digest(old, new) == digest()


def test_an_installed_package_counts_by_all_its_files_and_by_what_it_requires(tmp_path, monkeypatch):
    site = tmp_path / "site-packages"
    files = {
        "zoo/__init__.py": "raise RuntimeError('it must not be imported')",
        "zoo/models/net.py": "WIDTH = 1",
        "zoo-1.dist-info/RECORD": "zoo/__init__.py,,",
        "zoo-1.dist-info/METADATA": "Name: zoo\nVersion: 1\nRequires-Dist: base>=1",
        "base-1.dist-info/METADATA": "Name: base\nVersion: 1",
        "other-1.dist-info/METADATA": "Name: other\nVersion: 1",
    }
    monkeypatch.syspath_prepend(site)

    def function():
        import zoo

        return zoo

    def digest(changes):
        for name, text in (files | changes).items():
            (site / name).parent.mkdir(parents=True, exist_ok=True)
            (site / name).write_text(text)
        importlib.invalidate_caches()
        environment.package_stamp.cache_clear()
        environment._metadata.cache_clear()
        return fingerprint(function)

    before = digest({})
    assert digest({"zoo/models/net.py": "WIDTH = 2"}) != before
    assert digest({"zoo/models/net.yaml": "width: 1"}) != (before := digest({"zoo/models/net.yaml": "width: 2"}))
    assert digest({"base-1.dist-info/METADATA": "Name: base\nVersion: 2"}) != before
    assert digest({"other-1.dist-info/METADATA": "Name: other\nVersion: 2"}) == before


def test_a_loaded_module_counts_where_a_configuration_names_a_part_of_it(digest):
    def after(*edit):
        digest(*edit)
        return fingerprint({"_target_": "fp_helpers.used"})

    assert after("x * SCALE", "x / SCALE") != after() == after("x - 1", "x - 2")


def test_a_mapped_array_counts_by_its_content_and_by_the_part_that_is_used(tmp_path):
    def digests(values):
        np.save(tmp_path / "tokens.npy", values)
        tokens = np.load(tmp_path / "tokens.npy", mmap_mode="r")
        return [fingerprint(part) for part in (tokens[:4], tokens[4:], tokens[::2], tokens[1:][1:][:4], tokens[1:][:4])]

    first, edited, undone = (digests(np.arange(8) + shift) for shift in (0, 1, 0))
    assert len({*first, *edited}) == 10
    assert undone == first
