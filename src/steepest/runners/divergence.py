"""What "diverged" means, for scripts, functions and tasks alike.

A run has diverged if a trained weight, its training loss or its final score is NaN or infinite. It stays diverged even
if it then loads a checkpoint, and it may be stopped there and then. A run that raises an error has diverged, and not
failed, if a weight is huge or a gradient is not finite, because many losses and optimizers raise on such numbers.

A script's own process imports this module, so it needs nothing but torch.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

HUGE_WEIGHT = 1e6  # Weights this large overflow within a few layers.
CHECK_EVERY_STEPS = 100  # Looking at the weights makes a GPU wait, so it is not done in each step.


def is_diverged_score(value: float) -> bool:
    """Return whether a training loss or a final score shows that its run has diverged."""
    return not math.isfinite(value)


def weights_to_watch(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Return the parameters that are finite before training. A mask of -inf, for one, shows nothing."""
    return [parameter for parameter in parameters if _is_below(parameter, math.inf)]


def has_diverged(parameters: Iterable[Tensor], raised: bool = False) -> bool:
    """Return whether these weights show that their run has diverged.

    Args:
        parameters: The model's parameters. Frozen ones are ignored.
        raised: Whether the run has ended in an error, which huge weights or gradients would explain.
    """
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    if not all(_is_below(parameter, HUGE_WEIGHT if raised else math.inf) for parameter in trained):
        return True
    return raised and not all(_is_below(tensor.grad, math.inf) for tensor in trained if tensor.grad is not None)


def _is_below(tensor: Tensor, limit: float) -> bool:
    from torch.nn.parameter import is_lazy

    if is_lazy(tensor):
        return True
    values = tensor.detach()
    values = values.to_local() if hasattr(values, "to_local") else values  # Each process looks at its own shard.
    values = values.coalesce().values() if values.is_sparse else values
    return values.numel() == 0 or float(values.abs().max()) < limit
