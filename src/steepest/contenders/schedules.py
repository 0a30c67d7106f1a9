"""Learning-rate schedules."""

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from steepest.errors import SteepestError, blame, require_count, unknown

if TYPE_CHECKING:
    from torch.optim import Optimizer
    from torch.optim.lr_scheduler import LRScheduler

SCHEDULES = ("cosine", "linear", "wsd", "warmup", "constant")
Schedule = str | Callable[[int, int], float]
DECAY_SHARE = 0.2  # The share of the steps over which "wsd" decays.
WARM_UP_SHARE = 0.05


def check_schedule(name: Schedule) -> None:
    """Refuse a schedule that is neither a known name nor a function with sound values."""
    if callable(name):
        with blame("A schedule is a function (step, steps) that gives the learning rate's factor. Calling this one"):
            factors = [float(name(step, 100)) for step in range(100)]
        if not all(0 <= factor < math.inf for factor in factors) or not any(factors):
            raise SteepestError("A schedule must give factors of at least 0, and some above.")
    elif name not in SCHEDULES:
        raise unknown("schedule", name, SCHEDULES)


def rate_factor(name: Schedule, steps: int, step: int, warmup: float = WARM_UP_SHARE) -> float:
    """Compute what the learning rate is multiplied by at `step`, counted from 0, of `steps`."""
    if callable(name):
        return float(name(min(step, steps - 1), steps))
    if name == "constant":
        return 1.0
    warm_up = max(1, round(warmup * steps))
    if step < warm_up:
        return (step + 1) / warm_up
    if name == "warmup":
        return 1.0
    if name == "wsd":
        return max(0.0, min(1.0, (steps - step) / max(1, round(DECAY_SHARE * steps))))
    progress = min(1.0, (step - warm_up) / max(1, steps - warm_up))
    return 1 - progress if name == "linear" else (1 + math.cos(math.pi * progress)) / 2


def schedule(
    optimizer: "Optimizer", name: Schedule = "cosine", *, steps: int, warmup: float = WARM_UP_SHARE
) -> "LRScheduler":
    """Make the learning-rate scheduler that a study trains with. Call its `step()` after each optimizer step.

    For example, `scheduler = steepest.schedule(optimizer, "cosine", steps=1000)`.

    Args:
        optimizer: The optimizer whose learning rate it sets.
        name: "cosine" and "linear" warm up and then decay to zero. "wsd" holds the full learning rate until it decays
            over the last fifth, "warmup" holds it to the end, and "constant" never changes it. A function
            `(step, steps)` gives the learning rate's factor itself.
        steps: The length of the run, in optimizer steps.
        warmup: The share of the steps that warm up.
    """
    from torch.optim.lr_scheduler import LambdaLR, MultiplicativeLR

    check_schedule(name)
    require_count("steps", steps)
    if not 0 <= warmup <= 1:
        raise SteepestError(f"warmup is a share of the steps, from 0 to 1, not {warmup!r}.")
    kind = MultiplicativeLR if name == "constant" else LambdaLR  # The first keeps an optimizer's own changes.
    return kind(optimizer, partial(rate_factor, name, steps, warmup=warmup))
