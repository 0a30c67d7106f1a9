"""NorMuon, Muon with a step of its own size for each neuron."""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from steepest.optim.base import Group, Params, Unpack, check_beta
from steepest.optim.engine.bundles import Bundle
from steepest.optim.engine.stacks import Stack
from steepest.optim.matrix import MatrixOptimizer, MatrixOptions
from steepest.optim.rules import factors
from steepest.optim.rules.muon import take_momentum
from steepest.optim.rules.newton_schulz import orthogonalise


class NorMuon(MatrixOptimizer):
    """NorMuon (Li et al., 2025). With Muon's nearly orthogonal U, of m rows and n columns:

        v ← β₂v + (1 − β₂)·(the mean of U² in each row),  Û = U/(√v + ε)
        θ ← (1 − ηλ)θ − 0.2η√(mn)·Û/‖Û‖

    So the step is about as long as AdamW's, which all but hidden matrices take, as in `Muon`.
    """

    matrix_counters: ClassVar[dict[str, float]] = {}
    matrix_state: ClassVar[str] = "momentum_buffer"

    def __init__(
        self,
        params: Params | nn.Module,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        *,
        beta2: float = 0.95,
        eps: float = 1e-10,
        ns_steps: int = 5,
        adamw_lr_ratio: float = 1.0,
        adamw_betas: tuple[float, float] = (0.9, 0.95),
        adamw_eps: float = 1e-8,
        **options: Unpack[MatrixOptions],
    ) -> None:
        super().__init__(
            params,
            {
                "lr": lr,
                "weight_decay": weight_decay,
                "momentum": momentum,
                "nesterov": nesterov,
                "beta2": beta2,
                "eps": eps,
                "ns_steps": ns_steps,
                "adamw_lr_ratio": adamw_lr_ratio,
                "adamw_betas": adamw_betas,
                "adamw_eps": adamw_eps,
                "decoupled_weight_decay": True,
            },
            **options,
        )

    def check_group(self, group: Group) -> None:
        super().check_group(group)
        check_beta("beta2", group["beta2"])

    def step_matrices(self, bundle: Bundle, group: Group) -> None:
        bundle.run(take_momentum, group)
        bundle.on_stacks(_normalise_rows, group["ns_steps"], float(group["beta2"]), float(group["eps"]))
        self.descend_along_work(bundle, group, 0.2 * group["lr"])


def _normalise_rows(stack: Stack, steps: int, beta: float, eps: float) -> None:
    orthogonalise(work := stack.work, steps=steps)
    lengths = torch.linalg.vector_norm(work, dim=tuple(range(2, work.ndim)))
    rows, size = stack.shape[0], stack.shape.numel()
    average = stack.factor("row_var", rows).lerp_(lengths.square().mul_(rows / size), 1 - beta)
    tiny = torch.finfo(work.dtype).tiny
    scales = average.sqrt().add_(eps).clamp_(min=tiny).reciprocal_().where(lengths != 0, 0)
    scales.div_(factors.norms(lengths * scales).div_(math.sqrt(size)).clamp_(min=tiny))
    work.mul_(factors.along(scales, 0, work))
