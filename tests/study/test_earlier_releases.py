"""Folders that earlier code made, with what it said of them, open with the same verdicts."""

import json
import math
import runpy
import zipfile
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import pytest

import steepest
from steepest.study.storage.store import Store

HERE = Path(__file__).with_name("release-0.2")
ENDINGS = "finished", "unfinished"
NAMES = [f"{k}-{d}-{e}" for k in ("task", "command", "study") for d in ("budgeted", "grid") for e in ENDINGS]


def unpack(name, tmp_path):
    with zipfile.ZipFile(HERE / "folders.zip") as archive:
        archive.extract(f"{name}/study.db", tmp_path)
        return tmp_path / name, json.loads(archive.read(f"{name}/expected.json"))


def rounded(value):
    return json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.9g}"))


@pytest.mark.parametrize("name", NAMES)
def test_a_folder_keeps_its_verdict_whether_it_is_read_or_migrated(tmp_path, name):
    folder, expected = unpack(name, tmp_path)
    original = (folder / "study.db").read_bytes()
    read = steepest.load(folder)
    assert (folder / "study.db").read_bytes() == original
    with closing(Store(folder, write=True)) as store:
        assert store.database.execute("PRAGMA user_version").fetchone() == (3,)
    for results in read, steepest.load(folder):
        verdict = results.verdict and {key: asdict(results.verdict)[key] for key in expected["verdict"]}
        means = {each.name: each.mean for each in results.analysis.ranked}
        found = {"verdict": verdict, "recommended": results.recommended, "means": means, "runs": len(results.runs)}
        assert rounded(found) == rounded(expected)
    assert "hunter2" not in str(read)
    assert ("cannot reuse" in " ".join(str(read).split())) == bool(read.verdict and "budgeted" in name)
    assert (b"hunter2" in original, b"hunter2" in (folder / "study.db").read_bytes()) == ("command" in name, False)


@pytest.mark.parametrize("design", ["budgeted", "grid"])
def test_a_study_carries_on_from_the_runs_that_it_was_told(tmp_path, design):
    made = runpy.run_path(str(HERE / "make.py"))
    folder, _ = unpack(f"study-{design}-unfinished", tmp_path)
    before, told = steepest.load(folder).study.runs, 0
    for most in 1, math.inf:
        study = steepest.Study(made["NAMES"], higher_is_better=False, out=folder, **made["DESIGNS"][design])
        while (runs := study.ask()) and told < most:
            study.tell(runs[0], made["score"](runs[0]))
            told += 1
    results = study.results()
    assert (results.study.runs[:18], len(results.study.runs)) == (before, 18 + told)
    assert results.verdict.leader == "sgd"


@pytest.mark.parametrize(
    ("release", "name"), [("0.1", "grids"), ("0.2", "grids"), ("0.2", "budgets"), ("0.2", "axis"), ("0.2", "log-scale")]
)
def test_a_suite_keeps_its_verdicts_scores_and_gaps(tmp_path, release, name):
    with zipfile.ZipFile(HERE.with_name("suites") / f"{release}.zip") as archive:
        archive.extractall(tmp_path)
    findings = runpy.run_path(str(HERE.with_name("suites") / "make.py"))["findings"]
    expected = json.loads((tmp_path / f"{name}.json").read_text())
    assert rounded(findings(steepest.load(tmp_path / name), release)) == rounded(expected)


@pytest.mark.parametrize(("name", "words"), [("default", "Use lion"), ("paper", "4 of 280 cells")])
def test_a_folder_of_format_3_opens_whole(tmp_path, name, words):
    with zipfile.ZipFile(HERE.with_name("format-3") / "folders.zip") as archive:
        archive.extractall(tmp_path)
    findings = runpy.run_path(str(HERE.with_name("format-3") / "make.py"))["findings"]
    results = steepest.load(tmp_path / name)
    assert rounded(findings(results)) == rounded(json.loads((tmp_path / f"{name}.json").read_text()))
    assert words in " ".join(str(results).split())
