"""Which rule each tensor of a matrix optimizer gets."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from steepest.optim.roles import MATRIX_ROLES, Role


class Assignment(NamedTuple):
    """One tensor of a matrix optimizer, and the update rule that it gets."""

    name: str
    shape: tuple[int, ...]  # It is empty while a lazy layer has none.
    role: Role
    rule: str
    skipped_axes: tuple[int, ...] = ()  # These are too long for a square preconditioner.


@dataclass(frozen=True)
class RuleChoice:
    """What `MatrixOptimizer.choice` gives. Print it for a table."""

    tensors: tuple[Assignment, ...]

    @property
    def matrices(self) -> tuple[str, ...]:
        """The names of the tensors that get the matrix rule."""
        return tuple(tensor.name for tensor in self.tensors if tensor.role in MATRIX_ROLES)

    @property
    def matrix_share(self) -> float:
        """The fraction of all weights that get the matrix rule."""
        chosen = sum(math.prod(tensor.shape) for tensor in self.tensors if tensor.role in MATRIX_ROLES)
        return chosen / max(1, sum(math.prod(tensor.shape) for tensor in self.tensors))

    def __str__(self) -> str:
        rows = []
        for name, shape, role, rule, skipped in self.tensors:
            note = "; ".join(f"no square preconditioner for axis {axis} ({shape[axis]} long)" for axis in skipped)
            rows.append((name, "×".join(map(str, shape)), role, rule, note))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
