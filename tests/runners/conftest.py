import pytest
import torch

from steepest.contenders.contender import gather
from steepest.contenders.tuning import Tuning
from steepest.execution.site import open_site
from steepest.execution.torch_settings import torch_settings
from steepest.execution.workers import LocalWorkers
from steepest.runners.task.checks.preflight import Preflight
from steepest.runners.task.speedups.choice import FEWEST_RUNS
from steepest.runners.task.workload import Repeat


@pytest.fixture(autouse=True)
def eager_speedups(monkeypatch):
    """Take every speed-up in a study of ten runs, which is too small to gain from them."""
    for speedup, runs in {"stacks": 10, "channels-last": 8, "reading the data once": 0}.items():
        monkeypatch.setitem(FEWEST_RUNS, speedup, runs)
    monkeypatch.setattr("steepest.runners.task.checks.optimizer.TIMED_STEPS", 1)


@pytest.fixture(scope="session")
def lasting_worker():
    worker = LocalWorkers([torch.device("cpu")], 1, 1)
    yield worker
    worker.close()


@pytest.fixture(autouse=True)
def one_worker_for_all_tests(lasting_worker, monkeypatch):
    """Every study with `workers=1` gets the same process, as a new one would have to import torch."""
    monkeypatch.setattr(LocalWorkers, "__init__", lambda self, *_: setattr(self, "__dict__", vars(lasting_worker)))
    monkeypatch.setattr(LocalWorkers, "close", lambda self: None)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    device = torch.device(request.param)
    with torch_settings(device, threads=1):
        yield device


@pytest.fixture
def repeat_of(device):
    """One repeat of a task."""

    def make(task, precision="fp32"):
        site = open_site(workers=0, device=device, precision=precision)
        return Repeat(Preflight(task, gather("sgd"), Tuning(), site).assignment.workload, 5, device)

    return make
