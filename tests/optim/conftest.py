import gc
import os
import sys
from pathlib import Path

import pytest
import torch

# Under pytest's importlib mode a test folder is not importable, and the tests here share optim_catalog.py.
sys.path.insert(0, str(Path(__file__).parent))


@pytest.fixture(autouse=True)
def _one_thread():
    """The tensors here are tiny, and idle threads would spin on the cores of other tests."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def _only_new_objects():
    """Matrix optimizers look for their model among all living objects, and pytest's own are hundreds of thousands."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def float64():
    """Double precision everywhere, counters included."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def script_env():
    """The environment for a Python subprocess that imports optim_catalog, and the same steepest as the tests."""
    folders = [Path(__file__).parent, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, folders)), "OMP_NUM_THREADS": "1"}
