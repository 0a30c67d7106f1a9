import os
import subprocess
import sys
import textwrap
from functools import partial

import pytest
import torch
from torch import nn

import steepest

# Tests run side by side, and OpenMP's threads spin while they wait for a core. Tests of threading set their own count.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)


def _blobs(examples=200, seed=0):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (examples,), generator=generator)
    return torch.randn(examples, 6, generator=generator) + 1.5 * torch.eye(3, 6)[labels], labels


def _network():
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 3))


@pytest.fixture
def blobs():
    """Three overlapping classes in six dimensions."""
    return _blobs


@pytest.fixture
def small_task():
    """A task that trains in milliseconds, with any of its options replaced."""

    def make(**changes):
        options = {"model": _network, "train": _blobs(), "loss": nn.functional.cross_entropy, "batch_size": 40}
        return steepest.Task(**options | {"epochs": None if "steps" in changes else 2} | changes)

    return make


@pytest.fixture
def study(tmp_path, monkeypatch):
    """`compare` in this process, small and quiet: on a small grid, or in the default design if it is given `runs`."""
    # The pages have their own tests, and are slow to draw.
    monkeypatch.setattr("steepest.results.Results.save", lambda self: None)
    monkeypatch.setattr("steepest.results.Suite.save", lambda self: None)

    def compare(*arguments, **options):
        grid = {} if "runs" in options else {"repeats": 1, "trials": 2}
        return steepest.compare(*arguments, **grid | options)

    return partial(compare, out=tmp_path / "study", workers=0, device="cpu", progress=False)


@pytest.fixture(params=[{"repeats": 3, "trials": 2}, {"runs": 12, "shorten": True}], ids=["grid", "default"])
def either_study(request, study):
    """`study` on the grid, and again in the default design with short runs, for up to three optimizers."""
    return partial(study, **request.param)


@pytest.fixture
def numbers():
    """All of a study's results but its timings."""

    def of(results):
        runs = results.study.pilot + results.study.runs
        outcomes = [(run.outcome.status, run.outcome.val, run.outcome.test, run.outcome.curves) for run in runs]
        return [(run.optimizer, run.repeat, run.hyperparameters) for run in runs], outcomes

    return of


@pytest.fixture
def python(tmp_path):
    """Start a script in a new process, in the test's folder. Whatever still runs at the end is killed."""
    started = []

    def start(source, *arguments):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(source), "utf-8")
        command = [sys.executable, "-B", str(script), *map(str, arguments)]
        started.append(
            subprocess.Popen(command, cwd=tmp_path, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()
