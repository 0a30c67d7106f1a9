import os
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steepest.files import safe_name, write_atomically


def test_a_full_disk_leaves_the_old_file_and_no_draft(tmp_path, monkeypatch):
    path = tmp_path / "new" / "results.json"
    write_atomically(path, "old é\n")

    def full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        write_atomically(path, "new")
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == {path: "old é\n".encode()}


def test_a_written_file_has_ordinary_permissions(tmp_path):
    (tmp_path / "plain").touch()
    write_atomically(tmp_path / "atomic", b"")
    assert (tmp_path / "atomic").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_plain_names_are_kept_and_reserved_ones_are_not():
    assert safe_name("mnist-cnn1") == "mnist-cnn1"
    assert all(safe_name(name) != name for name in ("con", "nul", "com1", "..", "", "a\n", "\udcff"))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.text() | st.text("aA-_ ./", max_size=80))
def test_names_are_portable_and_distinct_even_without_case(text):
    texts = {text, text.upper(), text.lower(), text + ".", text + " ", safe_name(text)}
    names = {safe_name(variant) for variant in texts}
    assert len(names) == len(texts)
    assert all(re.fullmatch(r"[a-z0-9_][a-z0-9_~-]{0,63}", name) for name in names)
