"""`Study`, with runs that the caller trains."""

import math
import pickle
import random
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import steepest
from steepest import Contender, SteepestError

NAMES = ["adamw", "muon", "soap"]
Study = partial(steepest.Study, higher_is_better=True)


def train(run):
    peak, height = {"adamw": (-2.6, 0), "muon": (-2, 0.5), "soap": (-1.8, 0.51)}[run.name]
    noise = np.random.default_rng([run.seed, NAMES.index(run.name)]).normal(0, 0.05)
    return height - (math.log10(run.settings["lr"]) - peak) ** 2 + noise + math.log(run.length)


def finish(study, most=math.inf, train=train):
    told = []
    while runs := study.ask():
        for run in runs:
            if len(told) == most:
                return told
            study.tell(run, train(run))
            told.append((run.name, run.seed, run.settings, run.length))
    return told


def test_it_finds_the_rates_and_stores_nothing_without_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    study = Study(NAMES, runs=30)
    told = finish(study)
    assert (len(told) <= 30, {length for *_, length in told}) == (True, {1})
    results = study.results()
    assert "adamw" not in results.verdict.shortlist
    assert math.log10(results.recommended["muon"]["lr"]) == pytest.approx(-2, abs=0.3)
    assert results.verdict.leader in str(results)
    with pytest.raises(SteepestError, match="no folder"):
        results.save()
    assert list(tmp_path.iterdir()) == []


def test_short_runs_cost_their_length():
    study = Study(NAMES, runs=15, shorten=True)
    lengths = [length for *_, length in finish(study)]
    assert (set(lengths), len(lengths) > 15 >= round(sum(lengths), 6)) == ({0.2, 1}, True)
    assert sorted(run.length for run in study.results().study.runs) == sorted(lengths)


def test_a_round_may_be_told_in_any_order_from_anywhere():
    orderly, study = Study(NAMES, runs=20), Study(NAMES, runs=20)
    finish(orderly)
    with ThreadPoolExecutor(3) as pool:
        while runs := pickle.loads(pickle.dumps(study.ask())):
            list(pool.map(lambda run: study.tell(run, train(run)), reversed(runs)))
    assert study.results().study == orderly.results().study


@pytest.mark.parametrize("stop", [0, 10])
def test_it_survives_a_restart(tmp_path, stop):
    straight = Study(NAMES, runs=15, shorten=True)
    expected = finish(straight)
    first = finish(Study(NAMES, runs=15, shorten=True, out=tmp_path), stop)
    midway = steepest.load(tmp_path).study
    assert (len(midway.runs), midway.summary.has_ended) == (stop, False)
    assert first + finish(Study(NAMES, runs=15, shorten=True, out=tmp_path)) == expected
    assert steepest.load(tmp_path).study.summary == straight.results().study.summary


def test_a_larger_budget_builds_on_every_run_and_a_smaller_one_hides_nothing(tmp_path):
    finish(first := Study(NAMES, runs=12, out=tmp_path))
    before = first.results().study.runs
    added = finish(second := Study(NAMES, runs=20, out=tmp_path))
    after = second.results().study.runs
    assert 0 < len(added) == len(after) - len(before) <= 20 - len(before)
    assert after[: len(before)] == before
    assert finish(third := Study(NAMES, runs=12, out=tmp_path)) == []
    assert third.results().study.runs == after
    assert f", {len(after)} runs spent" in str(third.results())


def test_the_design_is_told_how_often_a_study_was_extended(tmp_path):
    def extensions(runs):
        finish(study := Study(["muon", "soap"], runs=runs, out=tmp_path))
        return study._state.setup.extensions

    assert [extensions(runs) for runs in (8, 8, 10, 10, 12)] == [0, 0, 1, 1, 2]


def test_a_smaller_budget_stops_a_study_that_was_begun_with_a_larger(tmp_path):
    told = finish(Study(NAMES, runs=90, out=tmp_path), 11)
    assert len(told) + len(finish(Study(NAMES, runs=12, out=tmp_path))) <= 12


def test_an_added_optimizer_reuses_the_others_runs_and_an_edited_one_starts_anew(tmp_path):
    def runs_of(optimizers, runs):
        told = finish(study := Study(optimizers, runs=runs, out=tmp_path))
        return told, study.results().study.runs

    _, two = runs_of(NAMES[:2], 10)
    told, three = runs_of(NAMES, 18)
    assert (three[: len(two)], len(three)) == (two, len(two) + len(told))
    told, edited = runs_of(["adamw", Contender("muon", "muon", fixed={"momentum": 0.9})], 14)
    assert sum(run.optimizer == "muon" for run in edited) == sum(name == "muon" for name, *_ in told) > 0
    assert [run for run in runs_of(NAMES, 18)[1] if run.optimizer != "adamw"] == [
        run for run in three if run.optimizer != "adamw"
    ]


def test_an_added_optimizer_is_refused_if_the_others_have_spent_the_budget(tmp_path):
    spent = len(finish(Study(["muon", "soap"], runs=12, out=tmp_path), 10))
    with pytest.raises(SteepestError, match=f"too little for adamw. Give at least {spent + 3} runs"):
        Study(NAMES, runs=spent + 2, out=tmp_path)
    finish(study := Study(NAMES, runs=spent + 3, out=tmp_path))
    assert set(study.results().recommended) == set(NAMES)


def test_the_words_name_the_winner_when_its_rival_always_diverges():
    finish(study := Study(NAMES[:2], runs=12), train=lambda run: math.nan if run.name == "muon" else train(run))
    results = study.results()
    assert results.verdict.winner == "adamw"
    assert "Use adamw: it is the winner" in str(results)
    assert "winner" in results.to_markdown()


def test_choices_come_back_from_the_folder_as_the_objects_that_they_are(tmp_path):
    choices = [(0.8, 0.9), (0.9, 0.99)]
    again = partial(Study, [Contender("adamw", "adamw", space={"betas": choices})], runs=12, out=tmp_path)
    asked = [run.settings for run in again().ask()]
    resumed = [run.settings for run in again().ask()]
    assert resumed == asked
    assert all(any(settings["betas"] is choice for choice in choices) for settings in resumed)


@pytest.mark.parametrize(("trials", "each"), [(12, 1), (24, 2)])
def test_the_grid_tries_every_choice_before_any_again(trials, each):
    space = {"lr": [0.1, 0.2, 0.3], "momentum": [0.0, 0.5, 0.8, 0.9]}
    study = Study([Contender("sgd", "sgd", space=space)], repeats=5, trials=trials)
    finish(study, train=lambda run: 1.0)
    tried = Counter((run.repeat, *map(run.hyperparameters.get, space)) for run in study.results().study.runs)
    assert (len(tried), set(tried.values())) == (5 * 12, {each})


@pytest.mark.parametrize("size", [{"runs": 20}, {"repeats": 3, "trials": 2}])
def test_runs_that_fail_at_random_change_nothing(size):
    finish(smooth := Study(NAMES, **size))
    for seed in range(1, 4):
        chance = random.Random(seed)
        rough = Study(NAMES, **size)
        told = finish(rough, train=lambda run, chance=chance: OSError() if chance.random() < 0.15 else train(run))
        assert len(told) > len(smooth.results().runs)
        assert rough.results().study == smooth.results().study


def test_a_failure_that_repeats_counts_until_another_is_seen_to_go_away():
    finish(smooth := Study(NAMES, runs=20))
    rough = Study(NAMES, runs=20)
    first = rough.ask()[0]
    for _ in range(3):
        assert rough.results().study.runs == []
        rough.tell(first, MemoryError("a neighbour took it"))
    [failed] = rough.results().study.runs
    assert (failed.outcome.status, "a neighbour took it" in failed.outcome.error) == ("failed", True)
    finish(rough, 8)
    rough.tell(rough.ask()[0], MemoryError())
    finish(rough)
    assert rough.results().study == smooth.results().study


def test_a_failed_run_is_tried_again_on_resuming(tmp_path):
    def limited(run):
        return MemoryError() if run.name == "muon" and run.settings["lr"] > 0.004 else train(run)

    again = partial(Study, NAMES, runs=16, out=tmp_path)
    finish(again(), train=limited)
    failed = [run for run in steepest.load(tmp_path).study.runs if run.outcome.status == "failed"]
    assert len(finish(again(), train=limited)) == len(failed) > 0
    finish(again())
    finish(smooth := Study(NAMES, runs=16))
    assert steepest.load(tmp_path).study.runs == smooth.results().study.runs


def test_a_program_that_opens_its_study_for_each_call_comes_to_an_end(tmp_path):
    again = partial(Study, NAMES[:2], repeats=1, trials=0, out=tmp_path)
    for _ in range(30):
        for run in (runs := again().ask()):
            again().tell(run, OSError() if run.name == "muon" else 1.0)
    assert (runs, [run.outcome.status for run in again().results().study.runs]) == ([], ["ok", "failed"])


def test_two_studies_on_one_folder_see_each_others_scores_and_never_mix(tmp_path):
    expected = finish(alone := Study(NAMES, runs=12))
    both, told = [Study(NAMES, runs=12, out=tmp_path) for _ in range(2)], []
    stranger = Study(NAMES, runs=12, out=tmp_path, name="another task")
    while runs := both[len(told) % 2].ask():
        both[len(told) % 3 % 2].tell(runs[0], train(runs[0]))
        told.append((runs[0].name, runs[0].seed, runs[0].settings, 1))
        finish(stranger, len(told) % 2, train=lambda run: -99.0)
    assert told == expected
    assert [study.results().study for study in both] == [alone.results().study] * 2
    assert {run.outcome.val for run in stranger.results().study.runs} == {-99}


@pytest.mark.parametrize("command", [["train", "hunter2"], ("train", "hunter2"), "train 'hunter2'", Path("hunter2")])
def test_a_failed_commands_arguments_stay_out_of_the_folder(tmp_path, command):
    study = Study(["adamw"], repeats=1, trials=0, out=tmp_path)
    finish(study, train=lambda run: subprocess.CalledProcessError(3, command))
    assert "exit status 3" in study.results().study.runs[0].outcome.error
    assert b"hunter2" not in (tmp_path / "study.db").read_bytes()


def test_mistakes(tmp_path):
    with pytest.raises(SteepestError, match=r"\d+ runs"):
        Study(NAMES, runs=5, out=tmp_path / "none")
    with pytest.raises(SteepestError, match="higher_is_better=False for a loss"):
        steepest.Study(NAMES, out=tmp_path / "none")
    with pytest.raises(SteepestError, match="only whole runs"):
        Study(NAMES, repeats=3, shorten=True)
    assert list(tmp_path.iterdir()) == []
    study = Study(NAMES)
    first, *_ = study.ask()
    for score, words in ("0.5", "one number"), (None, "give its exception"), (SteepestError("refused"), "refused"):
        with pytest.raises(SteepestError, match=words):
            study.tell(first, score)
    strangers = Study(NAMES, seed=1).ask()[0], Study(NAMES, lr=(1, 2)).ask()[0], replace(first, length=0.2), "adamw"
    for run, told in [*((each, study) for each in strangers), (first, Study(NAMES))]:
        with pytest.raises(SteepestError, match="not waiting"):
            told.tell(run, 0.5)
    study.tell(first, math.nan)
    with pytest.raises(SteepestError, match="not waiting"):
        study.tell(first, 0.5)
    assert [run.outcome.status for run in study.results().study.runs] == ["diverged"]


def test_it_does_not_import_torch(python):
    script = """
        import sys, steepest
        study = steepest.Study(["adamw", "muon"], runs=8, higher_is_better=False, out="out")
        while runs := study.ask():
            study.tell(runs[0], abs(runs[0].settings["lr"] - 0.01))
        print(study.results().verdict.leader, "torch" in sys.modules)
    """
    output, errors = python(script).communicate()
    assert output.split()[1:] == ["False"], errors
