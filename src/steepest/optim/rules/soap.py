"""SOAP, Adam in the eigenbases of Shampoo's preconditioners."""

import math
from typing import Any, ClassVar, Unpack

import torch
from torch import Tensor, nn

from steepest.optim.base import Group, Params, check_range
from steepest.optim.engine.single import run_fused
from steepest.optim.matrix import MatrixOptimizer, MatrixOptions
from steepest.optim.ops import Value, sqrt
from steepest.optim.rules.adam import update_moments
from steepest.optim.wholetensor import State, WholeTensorOptimizer, buffer


class SOAP(MatrixOptimizer):
    """SOAP (Vyas et al., 2024). For each axis of a tensor, Q holds the eigenvectors of an average of GGᵀ along it.

        m ← β₁m + (1 − β₁)g,  v ← β₂v + (1 − β₂)(Qᵀg)²
        θ ← (1 − ηλ)(θ − η√(1 − β₂ᵗ)/(1 − β₁ᵗ)·Q(Qᵀm/(√v + ε)))

    The first step only finds Q, and one power iteration refreshes it every `precondition_frequency` steps.
    Axes longer than `max_precondition_dim` are not rotated. Nor is anything but hidden matrices: with Q = I this
    is AdamW, begun one step late.
    """

    matrix_state: ClassVar[str] = "gram_"

    def __init__(
        self,
        params: Params | nn.Module,
        lr: float | Tensor = 3e-3,
        betas: tuple[float, float] = (0.95, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        precondition_frequency: int = 10,
        max_precondition_dim: int = 10_000,
        **options: Unpack[MatrixOptions],
    ) -> None:
        super().__init__(
            params,
            {
                "lr": lr,
                "betas": betas,
                "eps": eps,
                "weight_decay": weight_decay,
                "precondition_frequency": precondition_frequency,
                "max_precondition_dim": max_precondition_dim,
                "decoupled_weight_decay": True,
            },
            **options,
        )

    def check_group(self, group: Group) -> None:
        super().check_group(group)
        check_range("precondition_frequency", group["precondition_frequency"], 1)
        check_range("max_precondition_dim", group["max_precondition_dim"])

    @staticmethod
    def decay(p: Value, g: Value, h: Any) -> tuple[Value, Value]:
        return p, g  # it comes after the step

    @staticmethod
    def update(p: Value, g: Value, s: Any, h: Any) -> Value:
        if s.step == 1:
            return p
        rate = h.lr * sqrt(1 - h.betas[1] ** (s.step - 1)) / (1 - h.betas[0] ** (s.step - 1))
        return (p - rate * _normalise(p, g, s, h)) * (1 - h.lr * h.weight_decay)

    def step_matrices(self, index: int, params: list[Tensor], stacked: list[bool], group: Group) -> None:
        WholeTensorOptimizer.step_group(self, index, params, group)  # type: ignore[arg-type]

    def update_tensor(self, param: Tensor, grad: Tensor, state: State, group: Group, step: int) -> None:
        limit = group["max_precondition_dim"] if param.ndim > 1 else 0
        axes = [axis for axis, size in enumerate(param.shape) if 1 < size <= limit]
        # Both moments are kept in the rotated space, which saves a rotation at each step.
        moments = {name: buffer(state, name, param) for name in ("exp_avg", "exp_avg_sq")}
        beta1, beta2 = group["betas"]
        moves = step - 1
        bases = {axis: state[f"basis_{axis}"].to(param) for axis in axes} if moves else {}
        if moves:
            direction = torch.empty_like(param)
            run_fused(_normalise, direction, _rotate(grad, bases), moments, group)
            lr = float(group["lr"])
            param.sub_(_rotate_back(direction, bases), alpha=lr * math.sqrt(1 - beta2**moves) / (1 - beta1**moves))
            if group["weight_decay"]:
                param.mul_(1 - lr * group["weight_decay"])

        grams = {}
        for axis in axes:
            rows = grad.movedim(axis, 0).flatten(1)
            gram = state[f"gram_{axis}"].to(param) if moves else param.new_zeros(len(rows), len(rows))
            grams[axis] = state[f"gram_{axis}"] = gram.addmm_(rows, rows.T, beta=beta2, alpha=1 - beta2)
        if not moves:
            bases = {axis: _eigenvectors(gram) for axis, gram in grams.items()}
        elif moves % group["precondition_frequency"] == 0:
            bases = _refresh(bases, grams, moments["exp_avg"], moments["exp_avg_sq"])
        state.update({f"basis_{axis}": basis for axis, basis in bases.items()})


def _for_solver(matrix: Tensor) -> Tensor:
    """MPS has no fp64, and in torch 2.11 neither `eigh` nor `qr`."""
    return matrix.cpu() if matrix.is_mps else matrix


def _eigenvectors(gram: Tensor) -> Tensor:
    # In 32 bits the solver can fail on these matrices of low rank, and it raises on a diverged one.
    precise = _for_solver(gram).nan_to_num(0, 0, 0).double()
    return torch.linalg.eigh(precise).eigenvectors.flip(1).to(gram.dtype).to(gram.device)


def _refresh(bases: dict[int, Tensor], grams: dict[int, Tensor], m: Tensor, v: Tensor) -> dict[int, Tensor]:
    """New bases, by one power iteration. The moments are carried over to them in place."""
    fresh = {}
    for axis, basis in bases.items():
        product = grams[axis] @ basis
        order = (basis * product).sum(0).argsort(descending=True)
        v.copy_(v.index_select(axis, order))
        fresh[axis] = torch.linalg.qr(_for_solver(product.index_select(1, order))).Q.to(basis.device)
    m.copy_(_rotate(_rotate_back(m, bases), fresh))
    return fresh


def _rotate_back(tensor: Tensor, bases: dict[int, Tensor]) -> Tensor:
    return _rotate(tensor, {axis: basis.T for axis, basis in bases.items()})


def _rotate(tensor: Tensor, bases: dict[int, Tensor]) -> Tensor:
    """Multiply each given axis by its matrix."""
    shape = tensor.shape
    for axis, basis in bases.items():
        if axis == len(shape) - 1:
            tensor = tensor.reshape(-1, shape[-1]) @ basis
        elif axis == 0:
            tensor = basis.T @ tensor.reshape(shape[0], -1)
        else:
            tensor = tensor.reshape(shape).movedim(axis, -1).matmul(basis).movedim(-1, axis)
    return tensor.reshape(shape)


def _normalise(_: Value, g: Value, s: Any, h: Any) -> Value:
    update_moments(g, s, h.betas)
    return s.exp_avg / (sqrt(s.exp_avg_sq) + h.eps)
