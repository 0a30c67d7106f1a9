"""The global random generators, which users' code draws from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

CPU = torch.device("cpu")


def reseed(seed: int, device: torch.device = CPU) -> None:
    """Seed each global generator that a user's code may draw from. Cheap enough to call at every step."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def random_state() -> tuple[object, ...]:
    """A value that changes whenever anything draws from one of them on the CPU."""
    _, key, *position = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), position, torch.get_rng_state().numpy().tobytes()


@contextmanager
def borrowed_generators(device: torch.device) -> Iterator[None]:
    """Give the caller's global generators back as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
