"""Shampoo, with the length of its step grafted from Adam."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from steepest.optim.arguments import POSITIVE, Group, Params, Unpack, defaults_from
from steepest.optim.engine.bundles import Bundle
from steepest.optim.engine.stacks import Stack
from steepest.optim.factored import AxisLimit, FactoredOptimizer, MaxDim
from steepest.optim.matrix import MatrixOptions
from steepest.optim.ops import Value
from steepest.optim.rules import factors
from steepest.optim.rules.adam import adam_step, update_moments


class Shampoo(FactoredOptimizer):
    """Shampoo (Gupta, Koren and Singer, 2018) with Adam grafting (Shi et al., 2023), the form that won AlgoPerf.

        L ← β₂L + (1 − β₂)GGᵀ,  R ← β₂R + (1 − β₂)GᵀG,  S = L^(−1/4)·m·R^(−1/4), with Adam's m
        θ ← (1 − ηλ)θ − η·S·‖m̂/(√v̂ + ε)‖/‖S‖

    Unlike Meta's code, it cuts nothing into blocks, and `damping` is relative where their `epsilon` is absolute: that
    share of the largest eigenvalue is added before the roots are taken. Each axis up to 8192 has a factor by default,
    and with k factors the exponent is −1/2k. Until the first roots, and for all but hidden matrices, the step is
    AdamW's.

    Args:
        params: A model, or parameters or groups as for torch.optim.
        lr, betas, eps, weight_decay: The learning rate η, (β₁, β₂), ε and the weight decay λ.
        damping: The share of the largest eigenvalue that is added to each.
        precondition_frequency: The steps between updates of the preconditioner.
        max_precondition_dim: The longest axis that gets a square factor. With "short", long axes are left out until
            each state is at most 10 times its tensor. "auto" does so only if all of it would pass that and 256 MB.
        **options: `model`, `roles` and `graph`, as in `MatrixOptimizer`, and those of `BaseOptimizer`.
    """

    longest_axis = 8192
    matrix_state = "graft_length"
    allowed_values: ClassVar = {"damping": POSITIVE}

    def __init__(
        self,
        params: Params | nn.Module,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        precondition_frequency: int = 20,
        max_precondition_dim: MaxDim = "auto",
        damping: float = 1e-6,
        **options: Unpack[MatrixOptions],
    ) -> None:
        super().__init__(params, defaults_from(locals()), **options)

    def step_matrices(self, bundle: Bundle, group: Group) -> None:
        limit, frequency = self.axis_limit(group), group["precondition_frequency"]
        bundle.run(_update_moments_and_copy_gradient, group)
        bundle.on_stacks(group, factors.average_grams, limit, float(group["betas"][1]))
        bundle.run(_write_adams_direction, group)
        bundle.on_stacks(group, _store_graft_length, limit)
        if bundle.step >= frequency:
            if bundle.step % frequency == 0:
                for stack in bundle.stacks:
                    _update_roots(stack, limit, group["damping"])
            bundle.run(_copy_momentum, group)
            bundle.on_stacks(group, _precondition, limit)
        self.descend_along_work(bundle, group, group["lr"])


def _update_moments_and_copy_gradient(p: Value, g: Value, s: Any, h: Any) -> None:
    update_moments(g, s, h.betas)
    s.work = g


def _write_adams_direction(p: Value, g: Value, s: Any, h: Any) -> None:
    s.work = adam_step(1, s.exp_avg, s.exp_avg_sq, s.step, h)


def _copy_momentum(p: Value, g: Value, s: Any, h: Any) -> None:
    s.work = s.exp_avg


def _roots(stack: Stack, limit: AxisLimit) -> dict[int, Tensor]:
    return factors.squares(stack, "root", limit, factors.set_identity)


def _store_graft_length(stack: Stack, limit: AxisLimit) -> None:
    _roots(stack, limit)  # The first step makes all the state.
    stack.factor("graft_length").copy_(factors.norms(stack.work).flatten())


def _update_roots(stack: Stack, limit: AxisLimit, damping: float) -> None:
    roots = _roots(stack, limit)
    for axis, root in roots.items():
        values, vectors = factors.eigendecomposition(stack.factors[f"gram_{axis}"])
        # Grafting sets the length, so any multiple of the root will do. This one cannot overflow.
        relative = values.clamp(min=0) / values[:, -1:].clamp(min=torch.finfo(values.dtype).tiny)
        torch.bmm(vectors * (relative + damping).pow(-0.5 / len(roots)).unsqueeze(1), vectors.mT, out=root)


def _precondition(stack: Stack, limit: AxisLimit) -> None:
    direction = factors.multiply(stack.work, _roots(stack, limit))
    length = factors.norms(direction)
    scale = (stack.factors["graft_length"].view_as(length) / length).where(length != 0, 0)
    torch.mul(direction, scale, out=stack.work)
