"""Ordinary training code whose behaviour starts late, in a study and in a plain loop that shares no code with it."""

import importlib
import itertools
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from scipy.stats import loguniform
from torch.utils.data import DataLoader, Dataset

import steepest
from steepest.runners.task.speedups.choice import FEWEST_RUNS

FOLDER = Path(__file__).with_name("ordinary_code")
THEMES = {
    theme: compile((FOLDER / f"{theme}.py").read_text("utf-8"), FOLDER / f"{theme}.py", "exec")
    for theme in ("state", "models", "data", "libraries")
}


@contextmanager
def importable():
    """And without what a script leaves behind in its process."""
    with (
        patch.object(sys, "path", [str(FOLDER), *sys.path]),
        patch.dict(torch.nn.modules.module._global_forward_hooks),
    ):
        try:
            yield
        finally:
            sys.modules.pop("lazy_clock", None)


def script(theme):
    """Its globals, as when it has just been started."""
    with importable():
        exec(THEMES[theme], names := {"__name__": "script"})
    return names


def instance(theme, name):
    options, common = script(theme)[name](), importlib.import_module("common")
    train, val, test = [common.blobs(12, seed) for seed in range(3)], common.blobs(12, 8), common.blobs(12, 9)
    usual = {"model": common.Net, "train": lambda seed: train, "val": val, "test": test, "steps": common.STEPS}
    return usual | ({} if "batch_loss" in options else {"loss": common.cross_entropy}) | options


def passes(data):
    for epoch in itertools.count():
        if hasattr(data, "set_epoch"):
            data.set_epoch(epoch)
        yield from DataLoader(data, len(data)) if isinstance(data, Dataset) else data(0) if callable(data) else data


def plain_loop(options, lr):
    """The test score. Nothing is scored before the end."""
    model = options["model"] if isinstance(options["model"], torch.nn.Module) else options["model"]()
    prepare, augment = options.get("prepare", tuple), options.get("augment", lambda batch, _: batch)

    def loss(batch):
        value = options["loss"](model(batch[0]), batch[1]) if "loss" in options else options["batch_loss"](model, batch)
        return value + options.get("penalty", lambda _: 0)(model)

    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.5)
    model.train()
    for batch in itertools.islice(passes(options["train"]), options["steps"]):
        optimizer.zero_grad()
        loss(augment(prepare(batch), None)).backward()
        optimizer.step()
    model.eval()
    with torch.no_grad():
        test = prepare(options["test"])
        if "evaluate" in options:
            return options["evaluate"](model, [test])
        return float(options["metric"](model(test[0]), test[1]) if "metric" in options else loss(test))


KINDS = [
    pytest.param(theme, name, id=name)
    for theme in THEMES
    for name, value in script(theme).items()
    if "expect" in getattr(value, "__dict__", ())
]


@pytest.fixture(autouse=True)
def small_thresholds(monkeypatch):
    """Three runs get every speed-up, a table of 128 kB counts as large, and a run is scored three times."""
    monkeypatch.setattr("steepest.isolation.arrays.BULK_BYTES", 2**17)
    monkeypatch.setattr("steepest.runners.task.checks.preflight.FEWEST_POINTS", 3)
    monkeypatch.setattr("steepest.runners.task.runner.MIN_STACK", 3)
    for speedup in FEWEST_RUNS:
        monkeypatch.setitem(FEWEST_RUNS, speedup, 0)


@pytest.mark.parametrize(("theme", "name"), KINDS)
def test_a_study_gives_what_a_plain_loop_gives(study, theme, name):
    kind, options, trained = script(theme)[name], instance(theme, name), []
    settings = {"trials": 3, "schedule": "constant", "callbacks": [trained.append]} | kind.study
    space, groups = {"lr": loguniform(0.003, 0.6)}, settings.pop("groups", None)
    sgd = steepest.Contender("sgd", "sgd", space=space, fixed={"momentum": 0.5}, groups=groups)

    if refusal := settings.pop("refusal", None):
        with pytest.raises(steepest.SteepestError, match=refusal):
            study(steepest.Task(**options), [sgd], **settings)
        assert not trained
        return
    with importable():
        results = study(steepest.Task(**options), [sgd], **settings)
    runs = results.study.runs
    assert len(runs) == len(trained) == settings["trials"]
    for run in runs:
        fresh = instance(theme, name)
        with importable():
            expected = plain_loop(fresh, run.hyperparameters["lr"])
        assert run.outcome.test == pytest.approx(expected, rel=2e-4), (run.hyperparameters, run.outcome.error)
    for way, is_used in kind.expect.items():
        assert any(way in run.outcome.ways for run in runs) == is_used, results.study.task.ways
        assert (results.study.task.ways[way] == "") == is_used

    with importable():
        study(steepest.Task(**options), [sgd], **settings | {"workers": 0})
        assert len(trained) == len(runs), "the same call trained again"
        assert plain_loop(options, runs[-1].hyperparameters["lr"]) == expected, "the user's objects were changed"
