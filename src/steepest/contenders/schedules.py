"""Learning-rate schedules."""

import math
from functools import partial
from typing import TYPE_CHECKING

from steepest.errors import SteepestError, require_count, unknown

if TYPE_CHECKING:
    from torch.optim import Optimizer
    from torch.optim.lr_scheduler import LRScheduler

SCHEDULES = ("cosine", "linear", "warmup", "constant")
WARM_UP_SHARE = 0.05


def check_schedule(name: str) -> None:
    if name not in SCHEDULES:
        raise unknown("schedule", name, SCHEDULES)


def rate_factor(name: str, steps: int, step: int, warmup: float = WARM_UP_SHARE) -> float:
    """What the learning rate is multiplied by at `step`, counted from 0, of `steps`."""
    if name == "constant":
        return 1.0
    warm_up = max(1, round(warmup * steps))
    if step < warm_up:
        return (step + 1) / warm_up
    if name == "warmup":
        return 1.0
    progress = min(1.0, (step - warm_up) / max(1, steps - warm_up))
    return 1 - progress if name == "linear" else (1 + math.cos(math.pi * progress)) / 2


def schedule(
    optimizer: "Optimizer", name: str = "cosine", *, steps: int, warmup: float = WARM_UP_SHARE
) -> "LRScheduler":
    """The schedule that a study trains with. Call its `step()` after each of the `steps` optimizer steps.

    "cosine" and "linear" warm up over the first `warmup` share of the steps and then decay to zero; "warmup" stays
    at the full rate after warming up; "constant" never changes it.
    """
    from torch.optim.lr_scheduler import LambdaLR, MultiplicativeLR

    check_schedule(name)
    require_count("steps", steps)
    if not 0 <= warmup <= 1:
        raise SteepestError(f"warmup is a share of the steps, from 0 to 1, not {warmup!r}.")
    kind = MultiplicativeLR if name == "constant" else LambdaLR  # which keeps a rate that the optimizer sets itself
    return kind(optimizer, partial(rate_factor, name, steps, warmup=warmup))
