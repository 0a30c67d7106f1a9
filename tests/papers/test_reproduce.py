"""Both papers from end to end, on a few tiny images."""

import csv
import io
import json
import struct
import time
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import steepest
from steepest import papers
from steepest.errors import SteepestError
from steepest.papers import tables, training
from steepest.papers.protocols import SOYDANER
from steepest.records import Outcome
from steepest.results import Suite
from steepest.study.state import StudyState
from steepest.tasks.builtin import datasets
from steepest.tasks.builtin.vision import image_task
from steepest.tasks.catalog import builtin_task

HERE = {"workers": 0, "device": "cpu", "progress": False}
CNN1, CAE1 = "table3-mnist-cnn1", "table7-mnist-cae1"


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    """Nothing can be downloaded, and MNIST is 12 images."""
    folder = tmp_path / "data" / "mnist"
    folder.mkdir(parents=True)
    random = np.random.default_rng(0)
    for split, size in ("train", 8), ("t10k", 4):
        pixels, labels = random.bytes(size * 64), bytes(range(size))
        (folder / f"{split}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, size, 8, 8) + pixels)
        (folder / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, size) + labels)
    monkeypatch.setenv("STEEPEST_DATA", str(folder.parent))
    monkeypatch.setattr(datasets, "CIFAR10", replace(datasets.CIFAR10, urls=["nowhere"]))
    monkeypatch.chdir(tmp_path)


def with_a_tiny_model(images, model, name, **changes):
    def tiny():
        head = [] if model.startswith("cae") else [nn.Flatten(), nn.Linear(64, 10)]
        return nn.Sequential(nn.Conv2d(1, 1, 1), *head)

    return replace(image_task(images, model, name), model=tiny, **changes)


def comparison(folder):
    with (folder / "comparison.csv").open(newline="") as file:
        return {(row["column"], row["optimizer"], row["measure"]): row for row in csv.DictReader(file)}


def test_columns_add_up_in_one_report(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "image_task", with_a_tiny_model)
    monkeypatch.setattr("steepest.results.Results.save", lambda self: None)
    first = papers.reproduce("soydaner2020", tables=[3], models=["cnn1"], optimizers=["adam"], **HERE)
    assert first.folder.resolve() == (tmp_path / "steepest-runs" / "soydaner2020").resolve()
    both = papers.reproduce("soydaner2020", tables=[7], models=["cae1-denoising"], optimizers=["adam", "sgd"], **HERE)
    assert list(both) == ["table3-mnist-cnn1", "table7-mnist-cae1-denoising"]

    study = both["table3-mnist-cnn1"].study
    assert (study.task.steps, study.contenders[0].schedule, study.pilot) == (50, "constant", [])
    row = comparison(both.folder)["table3-mnist-cnn1", "adam", "loss"]
    assert (float(row["published"]), float(row["ours"])) == (0.0425, study.runs[0].outcome.test_loss)

    page = (both.folder / "report.html").read_text("utf-8")
    for text in str(both), page:
        assert all(part in text for part in ["99.35", "0.0219", "3 of 280 cells", "Partial data: 12 images"])
    assert page.count("data:image/png") == 1
    assert {path.name.removeprefix("table7-mnist-cae1-denoising-") for path in both.folder.glob("figures/table7*")} == {
        "training-loss.svg",
        "training-time.svg",
        "reconstructions.png",
    }
    (both.folder / "report.html").unlink()
    steepest.load(both.folder).save()
    assert str(steepest.load(both.folder)) == str(both)
    assert (both.folder / "report.html").read_text("utf-8") == page


def test_tato_with_repeats_has_a_verdict_and_test_curves(monkeypatch):
    monkeypatch.setattr(training, "image_task", partial(with_a_tiny_model, steps=4))
    monkeypatch.setattr("steepest.results.Results.save", lambda self: None)
    results = papers.reproduce("tato2018", repeats=3, **HERE)
    [(column, measured)] = results.findings.items()
    runs = [run for run in results[column.name].study.runs if run.optimizer == "aadam"]
    assert measured.values["best accuracy"]["aadam"] == [max(run.outcome.curves.held_out_metric) for run in runs]
    assert len({tuple(losses) for losses in measured.values["loss"].values()}) == 4
    assert results[column.name].verdict.repeats == 3
    assert "too few repeats" not in str(results)
    assert (results.folder / "figures" / "figure1-mnist-tato-test-loss.svg").exists()


@pytest.fixture
def pick(monkeypatch):
    """Reproduce cells of Table 3's first column in two steps each, with no charts, noting who was trained."""
    add = StudyState.tell
    monkeypatch.setattr(training, "image_task", partial(with_a_tiny_model, epochs=2))
    monkeypatch.setattr("steepest.results.Results.save", lambda self: None)
    monkeypatch.setattr("steepest.report.blocks.draw", lambda spec: '<svg width="1"></svg>')

    def reproduce(optimizers, stop_after=None, fail=(), **options):
        def noting(self, runs, outcomes):
            if len(reproduce.trained) == stop_after:
                raise KeyboardInterrupt
            reproduce.trained += [run.name for run in runs if run.name in SOYDANER.optimizers]
            failing = (runs[0].name, runs[0].repeat) in fail
            return add(self, runs, [Outcome("failed", error="no memory")] if failing else outcomes)

        reproduce.trained = []
        monkeypatch.setattr(StudyState, "tell", noting)
        options = {"tables": 3, "models": "cnn1", "out": "out"} | HERE | options
        return papers.reproduce("soydaner2020", optimizers=optimizers, **options)

    return reproduce


def repeats_shown(folder):
    return {name: int(row["repeats"]) for (_, name, _), row in comparison(folder).items()}


def test_cells_add_up_in_a_column_and_only_those_asked_for_are_run(pick, tmp_path):
    first = pick(["adam", "sgd"], repeats=3)
    again = pick("adam")
    assert (pick.trained, again.findings, again[CNN1].verdict.sequential) == ([], first.findings, False)
    more = pick("nadam")
    assert (pick.trained, repeats_shown(more.folder)) == (["nadam"], {"sgd": 3, "adam": 3, "nadam": 1})
    longer = pick("adam", repeats=4)
    assert (pick.trained, repeats_shown(longer.folder)) == (["adam"], {"sgd": 3, "adam": 4, "nadam": 1})


def test_a_time_stops_between_repeats_and_hides_no_finished_cell(pick, monkeypatch):
    pick("sgd", repeats=6)
    ended = []
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + 3600 * len(ended))
    monkeypatch.setattr("steepest.comparison.driver.time", clock)
    cut = pick("adam", repeats=6, time="1h", callbacks=ended.append)
    assert (len(ended), repeats_shown(cut.folder)) == (4, {"sgd": 6, "adam": 4})
    whole = pick("adam", repeats=6)
    assert (pick.trained, repeats_shown(whole.folder)) == (["adam"] * 2, {"sgd": 6, "adam": 6})


def words(results):
    return " ".join(str(results).split())


def one_verdict(results):
    """The column's verdict, which the table of agreement and results.json must give too."""
    verdict = results[CNN1].verdict
    [row] = tables.agreement_table(results.findings).rows
    document = json.loads((results.folder / "results.json").read_text("utf-8"))
    assert row[-1] == (", ".join(verdict.shortlist) if verdict else "-")
    assert results[CNN1].analysis.ranked[0].name in row[-2]
    assert document["tasks"][0]["shortlist"] == (verdict and verdict.shortlist)
    assert steepest.load(results[CNN1].folder).verdict == verdict
    return verdict


def test_a_column_has_one_verdict_over_the_repeats_that_all_share(pick):
    pick(["sgd", "momentum", "adam"])
    uneven = pick(["sgd", "momentum"], repeats=3)
    assert (one_verdict(uneven), uneven.verdict) == (None, None)
    assert all(means[CNN1] is not None for means in uneven.overview.means.values())
    assert "Use " not in words(uneven)
    results = pick("adam", repeats=4)
    verdict = one_verdict(results)
    assert (verdict.repeats, verdict.sequential, len(results[CNN1].analysis.ranked)) == (3, False, 3)
    assert "the 3 repeats that all of them have. There are more of adam." in words(results)


@pytest.mark.parametrize(
    ("commands", "sequential"),
    [
        ([("sgd adam", 10, 6), ("adam", 1, None)], True),
        ([("sgd adam", 10, 6), ("sgd adam", 3, None)], True),
        ([("adam", 10, 3), ("sgd", 3, None)], True),
        ([("sgd adam nadam", 1, None), ("sgd adam", 10, 4), ("nadam", 3, None)], True),
        ([("sgd adam nadam", 1, None), ("sgd adam", 3, None), ("sgd adam nadam", 4, None)], True),
        ([("sgd adam", 4, None), ("nadam", 3, None)], True),  # sgd and adam are judged at two counts
        ([("sgd adam", 4, 3), ("sgd adam", 4, None)], False),
        ([("adam", 3, None), ("sgd adam", 4, None)], False),
        ([("sgd adam", 3, None), ("nadam", 5, 0), ("nadam", 3, None)], False),
        ([("sgd adam", 3, None), ("nadam", 5, 1), ("nadam", 3, None)], False),
    ],
)
def test_a_column_is_sequential_after_a_chosen_stop_or_a_second_look(pick, commands, sequential):
    for names, repeats, stop_after in commands:
        with nullcontext() if stop_after is None else pytest.raises(KeyboardInterrupt):
            results = pick(names.split(), stop_after, repeats=repeats)
    [measured] = results.findings.values()
    assert (one_verdict(results).sequential, measured.sequential) == (sequential, sequential)


def test_a_new_cell_that_is_stopped_leaves_the_columns_verdict(pick):
    first = pick(["adam", "sgd"], repeats=3)
    with pytest.raises(KeyboardInterrupt):
        pick("nadam", stop_after=0, repeats=4)
    assert one_verdict(steepest.load(first.folder)) == first[CNN1].verdict


@pytest.mark.parametrize(("repeat", "shown"), [(0, None), (2, 2), (3, 3)])
def test_a_failed_cell_stays_on_show_and_is_retried_only_if_picked(pick, repeat, shown):
    pick("sgd", repeats=4, fail=[("sgd", repeat)])
    results = pick(["momentum", "nesterov"], repeats=3)
    assert "sgd" not in pick.trained
    assert repeats_shown(results.folder).get("sgd") == shown
    assert (one_verdict(results).repeats, len(results[CNN1].analysis.ranked)) == (3, 2)
    for text in "Failed, and not judged: sgd in Table 3", "Not run (277 cells)", "Not judged: sgd (a run failed)":
        assert text in words(results)
    [claims] = tables.claims_table(results.findings)
    assert claims.rows[0][-1] == "not tested, as sgd failed"
    assert "no memory" in str(results[CNN1])
    results = pick("sgd", repeats=4)
    assert (pick.trained, "ailed" in str(results)) == (["sgd"], False)


def test_a_command_that_trains_nothing_saves_the_report_once(pick, monkeypatch):
    saves = []
    monkeypatch.setattr("steepest.papers.reproduction.Reproduction.save", lambda self: saves.append(len(self)))
    for _ in range(2):
        pick("sgd", models=["cnn1", "cnn2"])
    assert saves == [1, 2, 2]


def test_finished_cells_show_and_outlast_a_run_with_other_settings(pick, tmp_path):
    folder = tmp_path / "out"
    with pytest.raises(KeyboardInterrupt):
        pick(None, stop_after=2)
    assert repeats_shown(folder) == {"sgd": 1, "momentum": 1}
    before = comparison(folder)
    with pytest.raises(KeyboardInterrupt):
        pick("adam", seed=1, stop_after=0)
    steepest.load(folder).save()
    assert comparison(folder) == before
    pick("adam", seed=1)
    assert repeats_shown(folder) == {"adam": 1}
    pick("sgd")
    assert (pick.trained, comparison(folder)) == ([], before)


@pytest.mark.parametrize("fault", [KeyboardInterrupt, SteepestError])
def test_the_report_is_written_after_each_column_and_outlasts_a_fault(pick, tmp_path, monkeypatch, fault):
    whole, folder, pages = training.image_task, tmp_path / "out", []

    def stopped_at_the_second(images, model, name):
        if model == "cae2":
            pages.extend((folder / file).read_text("utf-8") for file in ("report.html", "table.md"))
            raise fault
        return whole(images, model, name)

    monkeypatch.setattr(training, "image_task", stopped_at_the_second)
    with pytest.raises(fault):
        pick("sgd", tables=7, models=None, kinds="reconstruction")
    assert list(comparison(folder)) == [(CAE1, "sgd", "loss")]
    assert all("rank agreement" in page for page in pages)
    assert pages == [(folder / file).read_text("utf-8") for file in ("report.html", "table.md")]
    with pytest.raises(SteepestError, match="holds the reproduction"):
        steepest.compare(["digits"], out=folder, **HERE)


def test_a_damaged_column_is_named_and_leaves_no_stale_figures(pick, tmp_path):
    folder = pick("sgd", tables=7, models="cae1", kinds="reconstruction").folder
    (folder / CAE1 / "study.db").write_text("junk" * 50)
    (folder / "figures" / f"{CAE1}-mine.svg").write_text("mine")
    assert f"{CAE1} is left out" in str(pick("sgd"))
    assert f"{CAE1} is left out" in (folder / "report.html").read_text("utf-8")
    assert [path.name for path in folder.glob("figures/table7*")] == [f"{CAE1}-mine.svg"]
    with pytest.raises(SteepestError, match="damaged"):
        pick("adam", tables=[3, 7], models=["cnn1", "cae1"])
    assert pick.trained == []


def test_partial_data_is_labelled_everywhere_and_kept_out_of_the_headline(pick):
    pick(["sgd", "momentum", "nesterov"], tables=7, models="cae1", kinds="reconstruction")
    results = pick(["sgd", "momentum", "nesterov"])
    assert {row["caveat"] for row in comparison(results.folder).values()} == {"partial data"}
    for file in "table.md", "table.tex":
        assert "CNN-1 on MNIST (partial data)" in (results.folder / file).read_text("utf-8")
    tasks = json.loads((results.folder / "results.json").read_text("utf-8"))["tasks"]
    assert all(task["notes"][0].startswith("Partial data") for task in tasks)
    [claims] = tables.claims_table(results.findings)
    assert all(row[1].endswith("(partial data)") for row in claims.rows)
    assert "Rank agreement with the paper" not in " ".join(str(results).split())
    [_, (column, measured)] = results.findings.items()
    results.findings[column] = replace(measured, notes=[])
    agreement = f"on whole data is {tables.rank_agreement(column, measured):z.2f}."
    assert agreement in " ".join(str(results).split())


def test_a_dry_run_gives_the_cost_of_the_picks_and_writes_nothing(pick, tmp_path):
    costs = pick(["adam", "sgd"], models=["cnn1", "cnn2"], repeats=3, dry_run=True)
    assert [cost.runs for cost in costs.values()] == [6, 6]
    assert "In all: 12 runs, about" in str(costs)
    assert not (tmp_path / "out").exists()


def test_missing_data_is_found_before_any_training(tmp_path):
    with pytest.raises(SteepestError, match=r"cifar-10-binary\.tar\.gz is not in the data folder"):
        papers.reproduce("soydaner2020", tables=[3, 4], **HERE)
    assert not (tmp_path / "steepest-runs").exists()


@pytest.mark.parametrize(
    ("paper", "options", "message"),
    [
        ("soydaner", {}, "Did you mean soydaner2020"),
        ("tato2018", {"optimizers": ["sgd"]}, "Choose from: adam, nadam"),
        ("soydaner2020", {"model": "cnn1"}, "Did you mean models"),
        ("soydaner2020", {"table": 3}, "Did you mean tables"),
        ("soydaner2020", {"repeats": 0}, "at least 1"),
        ("tato2018", {"epochs": 1}, "The paper decides epochs"),
    ],
)
def test_a_request_outside_the_papers_is_refused(paper, options, message):
    with pytest.raises(SteepestError, match=message):
        papers.reproduce(paper, **options)


def test_other_studies_are_no_reproductions(study, small_task):
    study({"blobs": small_task()}, ["sgd"], repeats=1, trials=0, out="suite")
    assert type(steepest.load("suite")) is Suite
    with pytest.raises(SteepestError, match="not of tato2018"):
        papers.reproduce("tato2018", out="suite", **HERE)


ADAM = {"lr": 0.001, "eps": 1e-7}
AS_IN_TORCH = {
    "sgd": (torch.optim.SGD, {"lr": 0.01}),
    "momentum": (torch.optim.SGD, {"lr": 0.01, "momentum": 0.9}),
    "nesterov": (torch.optim.SGD, {"lr": 0.01, "momentum": 0.9, "nesterov": True}),
    "adagrad": (torch.optim.Adagrad, ADAM),
    "adadelta": (torch.optim.Adadelta, {"rho": 0.95, "eps": 1e-7}),
    "rmsprop": (torch.optim.RMSprop, ADAM | {"alpha": 0.9}),
    "adam": (torch.optim.Adam, ADAM),
    "adamax": (torch.optim.Adamax, ADAM),
    "nadam": (torch.optim.NAdam, ADAM),
    "amsgrad": (torch.optim.Adam, ADAM | {"amsgrad": True}),
}


def test_a_column_ends_where_a_plain_pytorch_loop_does(monkeypatch):
    task = replace(builtin_task("mnist-cae1"), epochs=10)
    torch.manual_seed(0)
    start = task.model().state_dict()

    def model():
        network = task.model()
        network.load_state_dict(start)
        return network

    monkeypatch.setattr(training, "image_task", lambda *_: replace(task, model=model))
    monkeypatch.setattr("steepest.report.blocks.draw", lambda spec: '<svg width="1"></svg>')
    results = papers.reproduce("soydaner2020", tables=[7], models=["cae1"], kinds=["reconstruction"], **HERE)
    [measured] = results.findings.values()
    train, test = task.train[0] / 255, task.test[0] / 255
    for name in SOYDANER.optimizers:
        network, (optimizer_class, settings) = model(), AS_IN_TORCH[name]
        optimizer = optimizer_class(network.parameters(), **settings)
        for _ in range(10):
            optimizer.zero_grad()
            nn.functional.mse_loss(network(train), train).backward()
            optimizer.step()
        assert measured.means("loss")[name] == pytest.approx(
            nn.functional.mse_loss(network(test), test).item(), rel=1e-3
        )


def test_reconstructions_are_the_first_test_images_side_by_side():
    noisy, clean = torch.rand(2, 20, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    strips = training.reconstructions(lambda images: 2 * images - 1, [(noisy, clean)])
    for name, images in ("originals", clean), ("inputs", noisy), ("outputs", (2 * noisy - 1).clamp(min=0)):
        strip = np.asarray(Image.open(io.BytesIO(strips[f"{name}.png"])))
        assert strip.shape == (4, 32, 3)
        np.testing.assert_allclose(strip[:, 4:8] / 255, images[1].permute(1, 2, 0), atol=0.002)
