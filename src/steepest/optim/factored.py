"""The base class of matrix optimizers with a square factor for each axis, which keeps their state in proportion."""

import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

from torch import Tensor, nn

from steepest.optim.arguments import NOT_NEGATIVE, Group, check_value
from steepest.optim.base import with_gradients
from steepest.optim.matrix import MatrixOptimizer
from steepest.optim.roles import MATRIX_ROLES, Role

logger = logging.getLogger(__name__)

MaxDim: TypeAlias = int | Literal["auto", "short"]

# By default the state has at most so many numbers for each weight, unless it is under 256 MB in all.
_MOST_PER_WEIGHT, _SMALL_STATE = 10, 256_000_000 // 4


class AxisLimit(NamedTuple):
    """Says which axes of a tensor get square factors."""

    longest: int
    squares_per_axis: int
    keeps_proportion: bool  # If so, long axes are left out until the tensor's own state is small enough.

    def axes(self, shape: Sequence[int]) -> list[int]:
        """List the axes that get square factors."""
        axes = [axis for axis, size in enumerate(shape) if 1 < size <= self.longest]
        while self.keeps_proportion and axes and self._count(shape, axes) > _MOST_PER_WEIGHT * math.prod(shape):
            axes.remove(max(axes, key=shape.__getitem__))
        return axes

    def state_size(self, shape: Sequence[int]) -> int:
        """Count the numbers that are kept for a tensor, at most."""
        return self._count(shape, self.axes(shape))

    def _count(self, shape: Sequence[int], axes: list[int]) -> int:
        """There are the squares, up to two moments, and a few vectors and counters."""
        return self.squares_per_axis * sum(shape[axis] ** 2 for axis in axes) + 2 * math.prod(shape) + sum(shape) + 2


class FactoredOptimizer(MatrixOptimizer):
    """A matrix optimizer whose groups have a `max_precondition_dim`.

    A number is the longest axis that gets a square factor. "short" leaves out each tensor's longest axes until its
    state is at most 10 times its size. "auto" becomes "short" if the optimizer's whole state would otherwise pass both
    256 MB and 10 times its weights, and otherwise becomes `longest_axis`. That is settled at a group's first step,
    and checkpoints keep it.
    """

    longest_axis: ClassVar[int]
    squares_per_axis: ClassVar[int] = 2

    def check_group(self, group: Group) -> None:
        super().check_group(group)
        if not isinstance(limit := group["max_precondition_dim"], str):
            check_value("max_precondition_dim", limit, NOT_NEGATIVE)
        elif limit not in ("auto", "short"):
            raise ValueError(f"Invalid max_precondition_dim: {limit!r} is not a number, 'auto' or 'short'")

    def axis_limit(self, group: Group) -> AxisLimit:
        """Tell which axes get square factors in a group that has begun to step."""
        return self._limit(group["max_precondition_dim"])

    def step_groups(self, loss: Any) -> None:
        undecided = [group for group in self.param_groups if group["max_precondition_dim"] == "auto"]
        if starting := list(filter(with_gradients, undecided)):
            if (limit := self._choose_limit()) == "short":
                logger.info("%s leaves long axes unpreconditioned to save memory; see choice().", type(self).__name__)
            for group in starting:
                group["max_precondition_dim"] = limit
        super().step_groups(loss)

    def state_size(self, param: Tensor, role: Role, group: Group) -> int:
        return _state_size(param, role, self.axis_limit(group))

    def skipped_axes(self) -> dict[Tensor, tuple[int, ...]]:
        automatic, skipped = self._choose_limit(), {}
        for param, role, given in self._tensors():
            if role in MATRIX_ROLES:
                first = int(role == "stack")
                kept = self._limit(automatic if given == "auto" else given).axes(shape := param.shape[first:])
                skipped[param] = tuple(first + i for i, size in enumerate(shape) if size > 1 and i not in kept)
        return skipped

    def _tensors(self) -> Iterator[tuple[Tensor, Role, MaxDim]]:
        """Go through the parameters that have a shape, with their roles and their groups' limits."""
        for group in self.param_groups:
            for param, role in zip(group["params"], self.roles(group), strict=True):
                if not nn.parameter.is_lazy(param):
                    yield param, role, group["max_precondition_dim"]

    def _limit(self, value: MaxDim) -> AxisLimit:
        longest = self.longest_axis if isinstance(value, str) else value
        return AxisLimit(longest, self.squares_per_axis, value == "short")

    def _choose_limit(self) -> MaxDim:
        trained = [(p, role) for p, role, _ in self._tensors() if p.requires_grad or p.grad is not None]
        weights = sum(param.numel() for param, _ in trained)
        state = sum(_state_size(param, role, self._limit(self.longest_axis)) for param, role in trained)
        return self.longest_axis if state <= max(_SMALL_STATE, _MOST_PER_WEIGHT * weights) else "short"


def _state_size(param: Tensor, role: Role, limit: AxisLimit) -> int:
    if role == "stack":
        return len(param) * limit.state_size(param.shape[1:])
    return limit.state_size(param.shape) if role == "matrix" else 2 * param.numel()
