"""The global random generators, which users' code draws from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

CPU = torch.device("cpu")


def reseed(seed: int, device: torch.device = CPU) -> None:
    """Seed each global generator that a user's code may draw from."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def reseed_step(seed: int, device: torch.device) -> None:
    """Like `reseed`, but cheap enough for every step of a run that began with `reseed`.

    Seeding a GPU's default generator makes cuDNN build the dropout state of its recurrent layers again, which is
    slow. Seeding a second handle on the same state does not, and those layers go on with the run's own stream.
    """
    if device.type == "cuda":
        reseed(seed)
        torch.cuda.default_generators[torch.cuda.current_device()].graphsafe_get_state().manual_seed(seed)
    else:
        reseed(seed, device)


def random_state() -> tuple[object, ...]:
    """Return a value that changes whenever anything draws from a global generator on the CPU."""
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
