"""NorMuon, Muon with a step of its own size for each neuron."""

import math
from typing import ClassVar

import torch
from torch import Tensor, nn

from steepest.optim.arguments import BELOW_ONE, Group, Params, Unpack, defaults_from
from steepest.optim.engine.bundles import Bundle
from steepest.optim.engine.stacks import Stack
from steepest.optim.matrix import MatrixOptimizer, MatrixOptions
from steepest.optim.rules import factors
from steepest.optim.rules.muon import take_momentum
from steepest.optim.rules.newton_schulz import orthogonalise


class NorMuon(MatrixOptimizer):
    """NorMuon (Li et al., 2025). By default `lr` is on AdamW's scale, and not on that of the authors' code.

    For theirs, where 0.02 is usual, pass `adjust_lr_fn="original"`. With Muon's nearly orthogonal U, of m rows and n
    columns:

        v ← β₂v + (1 − β₂)·(the mean of U² in each row),  Û = U/(√v + ε)
        θ ← (1 − ηλ)θ − η·length·Û/‖Û‖

    The length is 0.2√(mn) with "match_rms_adamw", and ‖U‖·√max(1, m/n) with "original". A convolution has one row for
    each output channel. All but hidden matrices take AdamW's step, as in `Muon`.

    Args:
        params: A model, or parameters or groups as for torch.optim.
        lr, weight_decay, beta2, eps: The learning rate η, the weight decay λ, β₂ and ε.
        momentum: The momentum μ.
        nesterov: Whether the momentum is Nesterov's.
        ns_steps: The number of Newton–Schulz steps.
        adjust_lr_fn: How the step is scaled with a matrix's shape, as above.
        adamw_lr_ratio, adamw_betas, adamw_eps: The AdamW part's learning rate as a multiple of `lr`, and its betas and
            eps.
        **options: `model`, `roles` and `graph`, as in `MatrixOptimizer`, and those of `BaseOptimizer`.
    """

    checkpoint_defaults: ClassVar = {"adjust_lr_fn": "match_rms_adamw"}
    matrix_counters: ClassVar = {}
    matrix_state = "momentum_buffer"
    allowed_values: ClassVar = {"beta2": BELOW_ONE, "adjust_lr_fn": ["match_rms_adamw", "original"]}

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
        adjust_lr_fn: str = "match_rms_adamw",
        adamw_lr_ratio: float = 1.0,
        adamw_betas: tuple[float, float] = (0.9, 0.95),
        adamw_eps: float = 1e-8,
        **options: Unpack[MatrixOptions],
    ) -> None:
        super().__init__(params, defaults_from(locals()), **options)

    def step_matrices(self, bundle: Bundle, group: Group) -> None:
        bundle.run(take_momentum, group)
        settings = group["ns_steps"], float(group["beta2"]), float(group["eps"]), group["adjust_lr_fn"]
        bundle.on_stacks(group, _normalise_rows, *settings)
        self.descend_along_work(bundle, group, group["lr"])


def _normalise_rows(stack: Stack, steps: int, beta: float, eps: float, scaling: str) -> None:
    orthogonalise(work := stack.work, steps=steps)
    lengths = torch.linalg.vector_norm(work, dim=tuple(range(2, work.ndim)))
    rows, size = stack.shape[0], stack.shape.numel()
    average = stack.factor("row_var", rows).lerp_(lengths.square().mul_(rows / size), 1 - beta)
    tiny = torch.finfo(work.dtype).tiny
    scales = average.sqrt().add_(eps).clamp_(min=tiny).reciprocal_().where(lengths != 0, 0)
    wanted = factors.norms(lengths) * math.sqrt(max(1, rows**2 / size)) if scaling == "original" else 0.2 * size**0.5
    scales.div_(factors.norms(lengths * scales).clamp_(min=tiny)).mul_(wanted)
    work.mul_(factors.along(scales, 0, work))
