"""The 32-bit value of a 16-bit weight, for tensor code. Kernels do the same in `engine.program`."""

from typing import Any

from torch import Tensor

from steepest.optim.engine import layout
from steepest.optim.engine.layout import COMPENSATION


def with_remainder(weight: Tensor, state: dict[str, Any]) -> Tensor:
    """A copy of a 16-bit weight, plus what rounding took from it."""
    layout.drop_stale_remainder(weight, state)
    if COMPENSATION not in state:
        return weight.float()
    exact = weight + layout.conform(COMPENSATION, state[COMPENSATION], weight)
    return exact.where(exact.to(weight.dtype) == weight, weight)


def keep_remainder(exact: Tensor, rounded: Tensor, state: dict[str, Any]) -> None:
    state[COMPENSATION] = (exact - rounded).nan_to_num_(0, 0, 0)
