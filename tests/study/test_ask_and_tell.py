"""`Study`, with runs that the caller trains."""

import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import steepest
from steepest import SteepestError, Study

NAMES = ["adamw", "muon", "soap"]


def train(run):
    peak, height = {"adamw": (-2.6, 0), "muon": (-2, 0.3), "soap": (-1.8, 0.35)}[run.name]
    noise = np.random.default_rng([run.seed, NAMES.index(run.name)]).normal(0, 0.1, 2)
    score = height - (math.log10(run.settings["lr"]) - peak) ** 2
    return {"val": score + noise[0], "test": score + noise[1]}


def finish(study, most=math.inf):
    told = []
    while runs := study.ask():
        for run in runs:
            if len(told) == most:
                return told
            study.tell(run, train(run))
            told.append((run.name, run.seed, run.settings))
    return told


def test_it_finds_the_rates_and_stores_nothing_without_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    study = Study(NAMES, runs=40)
    assert len(finish(study)) <= 40
    results = study.results()
    assert "adamw" not in results.verdict.shortlist
    assert math.log10(results.recommended["muon"]["lr"]) == pytest.approx(-2, abs=0.3)
    assert results.verdict.leader in str(results)
    with pytest.raises(SteepestError, match="no folder"):
        results.save()
    assert list(tmp_path.iterdir()) == []


def test_a_round_may_be_told_in_any_order_from_anywhere():
    orderly, study = Study(NAMES, runs=30), Study(NAMES, runs=30)
    finish(orderly)
    with ThreadPoolExecutor(3) as pool:
        while runs := pickle.loads(pickle.dumps(study.ask())):
            list(pool.map(lambda run: study.tell(run, train(run)), reversed(runs)))
    assert study.results().study == orderly.results().study


@pytest.mark.parametrize("stop", [0, 1, 10, 25])
def test_it_survives_a_restart(tmp_path, stop):
    straight = Study(NAMES, runs=40)
    expected = finish(straight)
    first = finish(Study(NAMES, runs=40, out=tmp_path), stop)
    assert len(steepest.load(tmp_path).study.runs) == stop
    assert first + finish(Study(NAMES, runs=40, out=tmp_path)) == expected
    assert steepest.load(tmp_path).verdict == straight.results().verdict


def test_a_larger_budget_adds_only_seeds_and_a_smaller_one_hides_nothing(tmp_path):
    finish(first := Study(NAMES, runs=30, out=tmp_path))
    before = first.results()
    added = finish(second := Study(NAMES, runs=60, out=tmp_path))
    after = second.results()
    assert 0 < len(added) == len(after.study.runs) - len(before.study.runs) <= 60 - len(before.study.runs)
    assert (after.study.runs[: len(before.study.runs)], after.recommended) == (before.study.runs, before.recommended)
    assert finish(third := Study(NAMES, runs=30, out=tmp_path)) == []
    assert third.results().verdict == after.verdict


def test_a_smaller_budget_stops_a_study_that_was_begun_with_a_larger(tmp_path):
    told = finish(Study(NAMES, runs=90, out=tmp_path), 45)
    assert len(told) + len(finish(Study(NAMES, runs=50, out=tmp_path))) <= 50


def test_mistakes(tmp_path):
    with pytest.raises(SteepestError, match=r"\d+ runs"):
        Study(NAMES, runs=5, out=tmp_path / "none")
    assert list(tmp_path.iterdir()) == []
    study = Study(NAMES)
    first, *_ = study.ask()
    with pytest.raises(SteepestError, match="one number"):
        study.tell(first, "0.5")
    study.tell(first, math.nan)
    with pytest.raises(SteepestError, match="not waiting"):
        study.tell(first, 0.5)
    assert [run.outcome.status for run in study.results().study.runs] == ["diverged"]
