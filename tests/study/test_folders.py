"""Nothing in an output folder is lost or harmed, whatever is found there."""

import shutil
import sqlite3
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
from torch import nn

import steepest
from steepest import SteepestError
from steepest.study.storage import folders, store

FORMAT_1 = Path(__file__).with_name("format-1")


@pytest.fixture
def run(study, small_task):
    return partial(study, small_task(), ["sgd"], trials=0)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "study"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != folders.LOCK_FILE}


def execute(folder, statement):
    with closing(sqlite3.connect(folder / "study.db")) as database:
        database.create_function("checksum", -1, store.checksum)
        database.executescript(statement)


def test_a_second_driver_is_refused(run, folder):
    with folders.claim(folder):
        with pytest.raises(SteepestError, match="Another study is running"):
            run()
        store.Store(folder, write=True).close()
        with pytest.raises(SteepestError, match="running its checks or its first run"):
            steepest.load(folder)
    assert len(run().study.runs) == 1


@pytest.mark.parametrize("name", ["report.html", "results.json", "runs.csv", "figures"])
def test_someone_elses_file_is_never_overwritten(run, folder, name):
    folder.mkdir()
    (folder / name).write_text("mine")
    with pytest.raises(SteepestError, match=name):
        run()
    assert contents(folder) == {name: b"mine"}


def cut_short(folder):
    (folder / "study.db").write_bytes((folder / "study.db").read_bytes()[:10_000])


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (cut_short, "damaged"),
        (lambda folder: (folder / "study.db").write_text("not a database" * 50), "damaged"),
        (partial(execute, statement="DROP TABLE memos"), "damaged"),
        (partial(execute, statement="UPDATE outcomes SET outcome = '[]'"), "damaged"),
        (
            partial(execute, statement="UPDATE outcomes SET outcome = replace(outcome, '\"test\": 1', '\"test\": 0')"),
            "checksum",
        ),
        (partial(execute, statement="UPDATE plan SET run = replace(run, '0.001', '0.002')"), "checksum"),
        (partial(execute, statement="DELETE FROM outcomes WHERE rowid = 1"), "missing"),
        (partial(execute, statement="PRAGMA user_version = 4"), "Upgrade steepest"),
        (partial(execute, statement="PRAGMA application_id = 0"), "not a steepest study"),
    ],
)
def test_a_database_that_cannot_be_trusted_is_refused_and_untouched(run, folder, harm, message):
    run()
    harm(folder)
    before = contents(folder)
    for action in run, partial(steepest.load, folder):
        with pytest.raises(SteepestError, match=message):
            action()
    assert contents(folder) == before


def test_a_full_disk_loses_no_stored_run(run, folder, monkeypatch, numbers, tmp_path):
    add = store.Store.add

    def on_a_full_disk(self, ended):
        self.database.execute("PRAGMA max_page_count = 1")  # no more pages than it has
        add(self, ended)

    with monkeypatch.context() as patch:
        patch.setattr(store.Store, "add", on_a_full_disk)
        with pytest.raises(SteepestError, match="disk is full"):
            run(repeats=20)
    assert 0 < len(steepest.load(folder).study.runs) < 20
    assert numbers(run(repeats=20)) == numbers(run(repeats=20, out=tmp_path / "roomy"))


@pytest.mark.parametrize("factory", ["os.system", "steepest.optim.parameter_groups", "planted.Optimizer"])
def test_a_strangers_folder_runs_no_code(run, folder, factory, monkeypatch):
    run()
    (folder / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(folder)
    execute(folder, f"UPDATE study SET description = replace(description, 'steepest.optim.SGD', '{factory}')")
    execute(folder, "UPDATE study SET checksum = checksum(scope, description)")
    with pytest.raises(SteepestError, match="your own code"):
        steepest.load(folder).build("sgd", nn.Linear(1, 1))


def test_a_suites_task_names_cannot_lead_out_of_its_folder(run, tmp_path):
    run()
    (tmp_path / "suite").mkdir()
    (tmp_path / "suite" / "suite.json").write_text('{"format": 1, "tasks": ["../study"]}')
    with pytest.raises(SteepestError, match="no study"):
        steepest.load(tmp_path / "suite")


def test_a_suite_skips_tasks_that_have_not_begun_and_names_unreadable_ones(study, small_task, folder):
    names = ["whole", "unplanned", "empty", "junk"]
    study(dict.fromkeys(names, small_task()), ["sgd"], trials=0)
    execute(folder / "unplanned", "DELETE FROM study; DELETE FROM plan")
    (folder / "empty" / "study.db").write_bytes(b"")
    (folder / "junk" / "study.db").write_text("not a database" * 50)
    suite = steepest.load(folder)
    assert (list(suite), list(suite.unreadable)) == (["whole"], ["junk"])
    assert "junk is left out" in str(suite)
    study(dict.fromkeys(names[:3], small_task()), ["sgd"], trials=0)
    assert list(steepest.load(folder)) == names[:3]


@pytest.mark.parametrize(("stop", "repeats", "sequential"), [(4, 4, True), (9, 9, True), (2, 4, False)])
def test_a_shorter_command_does_not_hide_a_chosen_stop(study, small_task, stop, repeats, sequential):
    def interrupt(run):
        if (run.repeat, run.optimizer) == (stop - 1, "adam"):
            raise KeyboardInterrupt

    run = partial(study, small_task(), ["sgd", "adam"], trials=0)
    with pytest.raises(KeyboardInterrupt):
        run(repeats=10, callbacks=[interrupt])
    assert run(repeats=repeats).verdict.sequential == sequential


def test_a_suite_is_of_its_latest_command(study, small_task, folder):
    study(dict.fromkeys("abc", small_task()), ["sgd", "adam"], trials=0)
    latest = study(dict.fromkeys("ba", small_task()), ["sgd", "rmsprop"], trials=0)
    assert (list(steepest.load(folder)), str(steepest.load(folder))) == (["b", "a"], str(latest))


def test_a_suite_in_the_default_design_has_intervals_for_its_gaps_with_no_baseline_named(small_task, folder):
    suite = steepest.compare(dict.fromkeys("ab", small_task()), ["sgd", "adamw"], workers=0, progress=False, out=folder)
    gaps = suite.gaps.query("optimizer == 'sgd'")
    assert (gaps["gap_low"] <= gaps["gap_high"]).tolist() == [True, True]


def test_a_stopped_suite_keeps_its_commands_tasks_and_names_the_rest(study, small_task, folder, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    def stopped_at_b(optimizers):
        with pytest.raises(KeyboardInterrupt):
            run(tasks | {"b": interrupt}, optimizers)
        assert str(saved[-1]) == str(steepest.load(folder))
        return saved[-1]

    run, tasks, saved = partial(study, trials=0, repeats=3), dict.fromkeys("abc", small_task()), []
    monkeypatch.setattr("steepest.results.Suite.save", lambda self: saved.append(self))
    fresh = stopped_at_b(["sgd", "adam"])
    assert (list(fresh), fresh.pending, fresh.verdict) == (["a"], ["b", "c"], None)
    assert "It waits for b and c." in str(fresh)
    whole = run(tasks, ["sgd", "adam"])
    assert (whole.pending, whole.verdict.repeats) == ([], 3)
    assert str(stopped_at_b(["sgd", "adam"])) == str(whole)
    assert stopped_at_b(["sgd", steepest.Contender("adam", "adam", fixed={"eps": 0.1})]).pending == ["b", "c"]


def test_a_study_of_format_1_opens_whole(tmp_path):
    results = steepest.load(shutil.copytree(FORMAT_1, tmp_path / "copy"))
    study = results.study
    assert (len(study.pilot), len(study.runs), len(study.untrained)) == (16, 12, 3)
    assert (study.task.name, study.task.steps, study.runs[0].outcome.curves.train_steps[-1]) == ("digits", 24, 24)
    means = dict(zip(results.summary["optimizer"], results.summary["mean"], strict=True))
    assert means == pytest.approx({"adam": 2.38 / 3, "sgd": 2.056 / 3})
    assert type(results.build("adam", nn.Linear(1, 1))[0]) is steepest.optim.Adam
    assert contents(tmp_path / "copy") == contents(FORMAT_1)


def test_writing_to_format_1_migrates_it_and_keeps_every_run(run, folder):
    before = steepest.load(shutil.copytree(FORMAT_1, folder)).study
    store.Store(folder, write=True).close()
    assert steepest.load(folder).study == before
    run()
    with closing(store.Store(folder)) as migrated:
        kept = [outcome for outcomes in migrated.outcomes().values() for outcome in outcomes]
    assert all(each.outcome in kept for each in before.pilot + before.runs)
