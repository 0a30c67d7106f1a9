"""Algebra on the axes of a stack of tensors, for rules with a preconditioner for each axis.

Axes are counted within one tensor of the stack, and every matrix is a stack of as many.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from steepest.optim.engine.stacks import Stack
from steepest.optim.factored import AxisLimit


def set_identity(matrices: Tensor) -> None:
    """Turn a stack of zero matrices into identity matrices."""
    matrices.diagonal(dim1=1, dim2=2).fill_(1)


def squares(
    stack: Stack, name: str, limit: AxisLimit, start: float | Callable[[Tensor], Any] = 0.0
) -> dict[int, Tensor]:
    """Give the square factor `name` of each axis that `limit` allows."""
    sizes = {axis: stack.shape[axis] for axis in limit.axes(stack.shape)}
    return {axis: stack.factor(f"{name}_{axis}", size, size, start=start) for axis, size in sizes.items()}


def transposed(matrices: dict[int, Tensor]) -> dict[int, Tensor]:
    """Transpose the matrix of each axis."""
    return {axis: matrix.mT for axis, matrix in matrices.items()}


def norms(x: Tensor) -> Tensor:
    """Give each tensor's Euclidean norm, in a shape that broadcasts."""
    return torch.linalg.vector_norm(x, dim=tuple(range(1, x.ndim)), keepdim=True)


def along(vectors: Tensor, axis: int, x: Tensor) -> Tensor:
    """Give the vectors a shape that broadcasts along an axis of x."""
    return vectors.view(len(vectors), *(-1 if other == axis else 1 for other in range(x.ndim - 1)))


def unfold(x: Tensor, axis: int) -> Tensor:
    """Reshape x into matrices with a row for each position on the axis."""
    if axis == x.ndim - 2:
        return x.reshape(len(x), -1, x.shape[-1]).mT
    return x.movedim(axis + 1, 1).flatten(2)


def fold(matrices: Tensor, axis: int, like: Tensor) -> Tensor:
    """Undo `unfold`, which gives tensors of the shape of `like`."""
    return matrices.reshape(like.movedim(axis + 1, 1).shape).movedim(1, axis + 1)


def multiply(x: Tensor, matrices: dict[int, Tensor]) -> Tensor:
    """Take each line of x along each given axis as a row, and multiply it by that axis's matrix."""
    for axis, matrix in matrices.items():
        if axis == x.ndim - 2:
            x = torch.bmm(unfold(x, axis).mT, matrix).view(x.shape)
        else:
            x = fold(torch.bmm(matrix.mT, unfold(x, axis)), axis, x)
    return x


def average_gram(gram: Tensor, x: Tensor, axis: int, beta: float, weight: float) -> None:
    """gram ← β·gram + weight·XXᵀ, with X unfolded along the axis."""
    rows = unfold(x, axis)
    gram.baddbmm_(rows, rows.mT, beta=beta, alpha=weight)


def average_grams(stack: Stack, limit: AxisLimit, beta: float) -> None:
    """Update the factor `gram` of each axis with the Gram matrix of `stack.work` along it."""
    for axis, gram in squares(stack, "gram", limit).items():
        average_gram(gram, stack.work, axis, beta, 1 - beta)


def _for_solver(matrices: Tensor) -> Tensor:
    """MPS has no fp64, and in torch 2.11 neither `eigh` nor `qr`."""
    return matrices.cpu() if matrices.is_mps else matrices


def eigendecomposition(grams: Tensor) -> tuple[Tensor, Tensor]:
    """Give each symmetric matrix's eigenvalues in ascending order, and its eigenvectors as columns."""
    # In 32 bits the solver can fail on these matrices of low rank, and it raises on a diverged one.
    values, vectors = torch.linalg.eigh(_for_solver(grams).nan_to_num(0, 0, 0).double())
    return values.to(grams.dtype).to(grams.device), vectors.to(grams.dtype).to(grams.device)


def eigenvectors(grams: Tensor) -> Tensor:
    """Give each symmetric matrix's eigenvectors as columns, from the largest eigenvalue down."""
    return eigendecomposition(grams)[1].flip(2)


def orthonormalise(matrices: Tensor) -> Tensor:
    """Give the Q of each matrix's QR decomposition."""
    return torch.linalg.qr(_for_solver(matrices)).Q
