"""The user's own loop."""

import copy
import importlib
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from steepest import Command, Contender, Function, SteepestError, Study, compare
from steepest.execution.torch_settings import torch_settings
from steepest.identity.recorder import Recorder

INPUTS = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))
TARGETS = INPUTS[:, :1] * INPUTS[:, 1:2]


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def fit(model, optimizer, log=lambda *_, **__: None, evaluate=True):
    for step in range(10):
        optimizer.zero_grad()
        loss = functional.mse_loss(model(INPUTS + 0.1 * random.random() * np.random.rand()), TARGETS)
        loss.backward()
        optimizer.step()
        log(step, train=loss, val=loss)
    if evaluate:
        model.eval()
    return functional.mse_loss(model(INPUTS), TARGETS)


def train(run):
    model = network()
    return fit(model, run.optimizer(model), run.log)


loss_of = partial(Function, higher_is_better=False)


def test_a_run_is_the_function_with_that_optimizer_and_seed(study):
    seen = []

    def noting(run):
        return {"val": train(run), "seed": run.seed}

    results = study(loss_of(noting), ["adam"], repeats=2, lr=(0.01, 0.1), callbacks=[seen.append])
    assert len(seen) == len(results.study.runs) == 4
    for run in results.study.runs:
        for seed in random.seed, np.random.seed, torch.manual_seed:
            seed(int(run.outcome.metrics["seed"]))
        model = network()
        expected = fit(model, torch.optim.Adam(model.parameters(), lr=run.hyperparameters["lr"]))
        assert run.outcome.test == pytest.approx(expected.item(), rel=1e-5)
        assert run.outcome.curves.held_out_steps == list(range(10))


def test_nothing_passes_between_runs_and_the_same_call_trains_nothing(study):
    model, trained = network(), []
    before = copy.deepcopy(model.state_dict())
    function = loss_of(lambda run: fit(model, run.optimizer(model)))
    twins = [Contender(name, "sgd", fixed={"lr": 0.1 + index * 1e-12}) for index, name in enumerate("ab")]
    for _ in range(2):
        first, second = study(function, twins, callbacks=[trained.append]).study.runs
    assert (len(trained), first.outcome.test) == (2, pytest.approx(second.outcome.test))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_schedule_free_is_scored_at_its_average_or_not_at_all(study):
    schedulefree = pytest.importorskip("schedulefree")

    def by_hand(run):
        model = network()
        optimizer = schedulefree.AdamWScheduleFree(model.parameters(), lr=run.settings["lr"])
        optimizer.train()
        fit(model, optimizer)
        optimizer.eval()
        return functional.mse_loss(model(INPUTS), TARGETS)

    def never_evaluates(run):
        return fit(model := network(), run.optimizer(model), evaluate=False)

    contender = Contender("free", "schedulefree", fixed={"lr": 0.05})
    ours, theirs, wrong = (study(loss_of(each), [contender]) for each in (train, by_hand, never_evaluates))
    assert ours.study.runs[0].outcome.test == pytest.approx(theirs.study.runs[0].outcome.test, rel=1e-5)
    assert "did not call model.eval()" in str(wrong).replace("\n", "")


def test_several_optimizers_and_groups(study):
    def gan(run):
        models = network(), network()
        groups = [{"params": models[1].parameters(), "lr": run.settings["lr"] / 10}]
        optimizers = run.optimizer(models[0]), run.optimizer(groups)
        assert [each.param_groups[0]["lr"] for each in optimizers] == pytest.approx([0.001, 0.0001])
        return sum(fit(*pair) for pair in zip(models, optimizers, strict=True))

    assert {run.outcome.status for run in study(loss_of(gan), ["adam", "muon"], trials=0).study.runs} == {"ok"}


def test_workers_give_the_same_numbers(study, numbers, tmp_path):
    run = partial(study, loss_of(train), ["adam", "sgd"], lr=(0.01, 0.1), threads=1)
    there = run(workers=1)
    assert sum(each.outcome.ways == ["workers"] for each in there.study.runs) == 3
    assert numbers(there) == numbers(run(out=tmp_path / "here"))


def seeds_itself(run):
    torch.manual_seed(0)
    return train(run)


def never_steps(run):
    run.optimizer(model := network())
    return fit(model, torch.optim.SGD(model.parameters(), lr=0.1))


def keeps_its_rates(run):
    return fit(model := network(), run.optimizer([{"params": model.parameters(), "lr": 0.1}]))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda run: 1.0, "never called run.optimizer"),
        (never_steps, "never called step"),
        (seeds_itself, "seed of its own"),
        (keeps_its_rates, "sets its own lr"),
        (lambda run: train(run) and None, "one number, not None"),
        (lambda run: {"loss": train(run)}, 'key "val" or "test"'),
    ],
)
def test_a_loop_whose_scores_would_mislead_is_stopped_at_its_first_run(study, function, message):
    with pytest.raises(SteepestError, match=message):
        study(loss_of(function), ["adam"])


def test_nan_is_divergence_and_an_error_is_a_failure(study):
    def function(run):
        return {"adam": lambda: train(run) * torch.nan, "sgd": lambda: 1 / 0, "lion": lambda: train(run)}[run.name]()

    ended = []
    study(loss_of(function), ["adam", "sgd", "lion"], trials=0, callbacks=[ended.append])
    assert {run.optimizer: run.outcome.status for run in ended} == {"adam": "diverged", "sgd": "failed", "lion": "ok"}


@pytest.fixture
def count(study, tmp_path, monkeypatch):
    """How many runs a call trains, of two."""
    monkeypatch.chdir(tmp_path)

    def count(function):
        trained = []
        study(loss_of(function), ["adam"], trials=0, repeats=2, callbacks=[trained.append])
        assert [run.outcome.error for run in trained] == [None] * len(trained)
        return len(trained)

    return count


def sets_variables():
    os.environ.setdefault("SET_BY_A_RUN", "0")
    os.environ["SET_BY_A_RUN"] += "1"
    assert os.environ["SET_BY_A_RUN"] == "01"


def moves():
    os.chdir("inner")
    Path("scale").read_text()


def uses_a_temporary_folder():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "scale").write_text("1")
        assert [path.read_text() for path in Path(folder).iterdir()] == ["1"]


def saves_once():
    if not os.path.exists("first.pt"):
        torch.save(torch.ones(1), "first.pt")


def logs_with_lightning():
    logger = pytest.importorskip("lightning.fabric.loggers").CSVLogger(".")
    logger.log_metrics({"loss": 1.0})
    logger.save()


def logs_with_tensorboard():
    with pytest.importorskip("torch.utils.tensorboard").SummaryWriter() as writer:
        writer.add_scalar("loss", 1.0)


def chooses_precision():
    assert torch.get_float32_matmul_precision() == "highest"
    torch.set_float32_matmul_precision("high")


CHORES = sets_variables, moves, uses_a_temporary_folder, saves_once, logs_with_lightning, logs_with_tensorboard


@pytest.mark.parametrize("chore", [*CHORES, chooses_precision])
def test_a_runs_own_doings_reach_no_other_run_and_train_nothing_again(count, tmp_path, chore):
    def function(run):
        chore()
        return train(run)

    Path("inner").mkdir()
    Path("inner/scale").write_text("1")
    assert [count(function), count(function)] == [2, 0]
    assert (Path.cwd(), os.getenv("SET_BY_A_RUN")) == (tmp_path, None)
    Path("inner/scale").write_text("2")
    assert count(function) == 2 * (chore is moves)


def test_an_edit_behind_a_librarys_cache_makes_new_runs(count, tmp_path):
    pytest.importorskip("datasets")

    def function(run):
        from datasets import Dataset

        return train(run) + Dataset.from_csv("rows.csv", cache_dir=str(tmp_path / "cache"))[0]["x"]

    for value in 1, 22:
        Path("rows.csv").write_text(f"x\n{value}\n")
        assert [count(function), count(function)] == [2, 0]


@pytest.mark.parametrize("kind", ["sqlite3", "h5py", "io"])
def test_a_file_that_the_script_left_open_counts(count, kind):
    library = pytest.importorskip(kind)
    open_file, write, read = {
        "sqlite3": (
            lambda _: library.connect("data"),
            lambda file, value: file.execute(f"PRAGMA user_version = {value}"),
            lambda file: file.execute("PRAGMA user_version").fetchone()[0],
        ),
        "h5py": (
            lambda mode: library.File("data", mode),
            lambda file, value: file.create_dataset("x", data=[value]),
            lambda file: file["x"][0],
        ),
        "io": (
            lambda mode: library.open("data", mode),
            lambda file, value: file.write(str(value)),
            lambda file: file.seek(0) + int(file.read()),
        ),
    }[kind]

    def counted():
        with closing(open_file("r")) as file:
            return count(lambda run: train(run) + read(file))

    for value in 1, 2:
        with closing(open_file("w")) as file:
            write(file, value)
        assert [counted(), counted()] == [2, 0]
    os.utime("data", (0, 0))
    assert counted() == 0


def test_what_a_tracker_reads_of_its_own_does_not_count(count, tmp_path, monkeypatch):
    (libraries := tmp_path / "site-packages").mkdir()
    (libraries / "its_backend.py").write_text("from pathlib import Path\nread = lambda: Path('runs').read_text()")
    (libraries / "tracker.py").write_text("import its_backend\ndef init(): its_backend.read()")
    monkeypatch.syspath_prepend(libraries)
    monkeypatch.setattr("steepest.identity.recorder._TRACKERS", ("tracker.",))
    for runs, trained in ("1", 2), ("12", 0):
        Path("runs").write_text(runs)
        assert count(lambda run: importlib.import_module("tracker").init() or train(run)) == trained


@pytest.mark.parametrize("is_shared", [False, True])
def test_only_a_checkpoint_that_runs_would_share_rules_workers_out(tmp_path, is_shared):
    with Recorder() as recorder, tempfile.TemporaryDirectory() as own:
        torch.save(1, path := Path(tmp_path if is_shared else own, "best.pt"))
        torch.load(path)
    assert (recorder.inputs.rereads, recorder.inputs.reading.names) == (is_shared, ())


def test_a_device_that_a_run_has_broken_is_named_with_the_remedy(count):
    def function(_):
        raise torch.AcceleratorError("CUDA error: device-side assert triggered\nSearch for it")

    with pytest.raises(SteepestError, match=r"adam has left the device unusable.*assert triggered\. .*workers=1"):
        count(function)


def test_a_loop_that_resumes_from_the_last_runs_checkpoint_is_stopped(count):
    def function(run):
        model = network()
        if os.path.exists("last.pt"):
            model.load_state_dict(torch.load("last.pt"))
        score = fit(model, run.optimizer(model))
        time.sleep(0.02)  # a tick of the file system's clock
        torch.save(model.state_dict(), "last.pt")
        return score

    with pytest.raises(SteepestError, match=r"loaded .*last.pt and then saved over it"):
        count(function)


def test_a_run_that_blows_up_is_not_scored_on_the_last_runs_best_checkpoint(study, tmp_path):
    def function(run):
        model = network()
        if fit(model, run.optimizer(model)) < 100:
            torch.save(model.state_dict(), tmp_path / "best.pt")
        model.load_state_dict(torch.load(tmp_path / "best.pt"))
        return functional.mse_loss(model(INPUTS), TARGETS)

    results = study(loss_of(function), ["adam", Contender("wild", "sgd", fixed={"lr": 1e30})], trials=0)
    assert [run.outcome.status for run in results.study.runs] == ["ok", "diverged"]


@pytest.fixture
def budgeted(study, tmp_path):
    """Gives the results, and the runs that were trained for them."""

    def budgeted(function, **options):
        trained = []
        options = {"repeats": None, "trials": None, "callbacks": [trained.append]} | options
        return study(loss_of(function), ["adam", "sgd"], **options), trained

    return budgeted


def test_a_time_is_not_divided_by_a_run_that_stopped_at_once(budgeted):
    def function(run):
        time.sleep(0.2 * (run.name == "sgd"))
        return 1.0 if run.name == "sgd" else float("nan")

    assert 12 <= budgeted(function, time=60, dry_run=True)[0].runs <= 0.85 * 60 / 0.2


@pytest.mark.parametrize(
    "option", [{"schedule": "wsd"}, {"precision": "bf16"}, {"compile": True}, {"keep_weights": True}]
)
def test_what_only_our_loop_can_follow_is_refused(study, option):
    for task in loss_of(train), Command("python train.py", score="loss", higher_is_better=False):
        with pytest.raises(SteepestError, match=f"{next(iter(option))} is for a Task"):
            study(task, ["adamw"], **option)


def test_a_contenders_schedule_is_refused(study):
    field = [Contender("mine", "adamw", schedule="linear")]
    for start in partial(study, loss_of(train)), partial(Study, higher_is_better=False):
        with pytest.raises(SteepestError, match="mine: a schedule is for a Task"):
            start(field)


def test_one_worker_reuses_the_runs_of_this_process(study):
    trained = []
    with torch_settings(torch.device("cpu"), threads=2):
        for workers in 0, 1:
            study(loss_of(train), ["adam"], trials=0, workers=workers, callbacks=[trained.append])
    assert len(trained) == 1


def test_what_a_callback_writes_is_kept_and_reaches_no_run(study):
    class Experiment:
        def __init__(self):
            self.scores, self.best = [], torch.zeros(())

        def train(self, run):
            train(run)
            self.scores.append("a run's own")
            return len(self.scores) + self.best

        def on_run(self, run):
            self.scores.append(run.outcome.test)
            self.best += 10

    experiment = Experiment()
    study(loss_of(experiment.train), ["adam"], trials=0, repeats=3, callbacks=[experiment.on_run])
    assert (experiment.scores, experiment.best) == ([1, 1, 1], 30)


@pytest.mark.parametrize("is_declared", [False, True])
def test_an_edit_during_the_study_stops_it_and_mixes_nothing(study, tmp_path, is_declared):
    (config := tmp_path / "config").write_text("1")

    def function(run):
        return train(run) + (0 if is_declared else int(config.read_text()))

    def edit(run):
        trained.append(run)
        config.write_text("100" if len(trained) == 2 else "1")

    trained = []
    start = partial(study, loss_of(function, reads=[config] if is_declared else []), ["adam"], trials=0, repeats=4)
    with pytest.raises(SteepestError, match=r"The file .*config changed during the study"):
        start(callbacks=[edit])
    config.write_text("1")
    assert max(run.outcome.test for run in start(callbacks=[trained.append]).study.runs) < 100
    assert len(trained) == 4


def test_a_file_that_the_function_names_counts_though_native_code_reads_it(count):
    h5py = pytest.importorskip("h5py")

    def function(run):
        with h5py.File("table.h5") as file:
            return train(run) + file["x"][0]

    for value in 1, 2:
        with h5py.File("table.h5", "w") as file:
            file["x"] = [value]
        assert [count(function), count(function)] == [2, 0]


def test_the_studys_own_folder_cannot_be_among_its_inputs(tmp_path):
    with pytest.raises(SteepestError, match="holds the study's own folder"):
        compare(Function(train, higher_is_better=False, reads=[tmp_path]), ["sgd"], out=tmp_path / "runs" / "mine")
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("shell", [False, True])
def test_a_script_that_the_function_starts_counts(count, shell):
    def function(run):
        command = [sys.executable, "-S", Path("score.py")]
        return train(run) + int(
            subprocess.check_output(subprocess.list2cmdline(command) if shell else command, shell=shell)
        )

    for value in 1, 2:
        Path("score.py").write_text(f"print({value})")
        assert [count(function), count(function)] == [2, 0]


def test_no_import_is_executed_that_the_function_does_not_reach(count, tmp_path, monkeypatch):
    Path("gpu_only.py").write_text("raise RuntimeError('this needs a GPU')")
    monkeypatch.syspath_prepend(tmp_path)

    def function(run):
        if run.seed is None:
            import gpu_only  # noqa: F401
        return train(run)

    assert count(function) == 2


def test_a_function_that_saves_its_command_line_depends_on_it(count, monkeypatch):
    def function(run):
        torch.save(sys.argv, "arguments.pt")
        return train(run) + len(torch.load("arguments.pt"))

    for width, trained in ("8", 2), ("8", 0), ("16", 2):
        monkeypatch.setattr(sys, "argv", ["train.py", width])
        assert count(function) == trained


def test_the_standard_library_is_as_outside_a_run(count):
    def function(run):
        assert os.stat in os.supports_follow_symlinks  # which shutil asks before it copies a link
        return train(run)

    assert count(function) == 2


def test_undoing_an_edit_brings_back_the_runs_of_the_default_design(budgeted, tmp_path, numbers):
    config = tmp_path / "config"

    def function(run):
        return train(run) * int(config.read_text())

    def after_writing(text):
        config.write_text(text)
        results, trained = budgeted(function, runs=8)
        return numbers(results), len(trained)

    (first, first_count), (edited, edited_count), undone, redone = map(after_writing, "1212")
    assert first != edited
    assert min(first_count, edited_count) >= 6
    assert (undone, redone) == ((first, 0), (edited, 0))
