"""PSGD with a Kronecker-factored preconditioner that whitens the momentum."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from steepest.optim.arguments import BELOW_ONE, Group, Params, Unpack, defaults_from
from steepest.optim.engine.bundles import Bundle
from steepest.optim.engine.stacks import Stack
from steepest.optim.factored import AxisLimit, FactoredOptimizer, MaxDim
from steepest.optim.matrix import MatrixOptions
from steepest.optim.ops import Value, average
from steepest.optim.rules import factors

_LARGEST_RMS = 1.1
_DAMPING = torch.finfo(torch.float32).eps ** 0.5


class Kron(FactoredOptimizer):
    """PSGD Kron (Li, 2018 and 2022). Q is a Kronecker product of one triangular factor for each axis.

        m ← μm + (1 − μ)g,  m̂ = m/(1 − μᵗ)
        θ ← (1 − ηλ)θ − η·QᵀQm̂, shortened to an rms of 1.1 if it is longer

    Q is fitted with noise V ~ N(0, I). With A = Q(m̂ + 0.00035·mean|m̂|·V) and B = Q⁻ᵀV unfolded along an axis, that
    axis's factor takes

        Q ← Q − precondition_lr·triu(AAᵀ − BBᵀ)·Q/‖AAᵀ + BBᵀ‖₂

    By default that is done at each of the first 500 steps, and then ever more rarely, down to one step in 34. An axis
    that is too long, by default one over 8192, has a diagonal factor. V never comes from the global random stream.
    Unlike in kron-torch, a kernel's axes are not merged, and all but hidden matrices take AdamW's step.

    Args:
        params: A model, or parameters or groups as for torch.optim.
        lr, weight_decay: The learning rate η and the weight decay λ.
        momentum: The momentum μ.
        precondition_lr: The step size for fitting Q.
        precondition_frequency: The steps between updates of the preconditioner.
        max_precondition_dim: The longest axis that gets a square factor. With "short", long axes are left out until
            each state is at most 10 times its tensor. "auto" does so only if all of it would pass that and 256 MB.
        seed: The seed of the noise.
        adamw_lr_ratio, adamw_betas, adamw_eps: The AdamW part's learning rate as a multiple of `lr`, and its betas and
            eps.
        **options: `model`, `roles` and `graph`, as in `MatrixOptimizer`, and those of `BaseOptimizer`.
    """

    matrix_counters: ClassVar = {"step": 0.0, "since_fit": 0.0}
    longest_axis = 8192
    squares_per_axis = 1
    matrix_state = "momentum_buffer"
    allowed_values: ClassVar = {"momentum": BELOW_ONE, "precondition_lr": BELOW_ONE}

    def __init__(
        self,
        params: Params | nn.Module,
        lr: float | Tensor = 3e-4,
        momentum: float = 0.9,
        weight_decay: float = 0,
        *,
        precondition_lr: float = 0.1,
        precondition_frequency: int | None = None,
        max_precondition_dim: MaxDim = "auto",
        seed: int = 0,
        adamw_lr_ratio: float = 1.0,
        adamw_betas: tuple[float, float] = (0.9, 0.95),
        adamw_eps: float = 1e-8,
        **options: Unpack[MatrixOptions],
    ) -> None:
        super().__init__(params, defaults_from(locals()), **options)

    def step_matrices(self, bundle: Bundle, group: Group) -> None:
        limit, (step, since_fit) = self.axis_limit(group), bundle.counts
        due = since_fit + 1 >= (group["precondition_frequency"] or _annealed_wait(bundle.step))
        bundle.counts = [step, 0 if due else since_fit + 1]
        bundle.run(_take_momentum, group)
        if due:
            for stack in bundle.stacks:
                noise = probe(stack.shape, group["seed"], bundle.step, stack.work.device)
                _fit(stack, limit, noise.to(stack.work.dtype), group["precondition_lr"])
        bundle.on_stacks(group, _precondition, limit)
        self.descend_along_work(bundle, group, group["lr"])


def _annealed_wait(step: int) -> float:
    return 1 / min(1, max(0.03, math.exp((501 - step) / 1000)))


def probe(shape: torch.Size, seed: int, step: int, device: torch.device) -> Tensor:
    """Draw the noise V. All tensors of a shape share it, so it does not depend on how they are stacked or sharded."""
    generator = None if device.type == "meta" else torch.Generator(device).manual_seed(hash((seed, step)))
    return torch.randn(shape, generator=generator, dtype=torch.float32, device=device)


def _take_momentum(p: Value, g: Value, s: Any, h: Any) -> None:
    s.momentum_buffer = average(s.momentum_buffer, g, h.momentum)
    s.work = s.momentum_buffer / (1 - h.momentum**s.step)


def _factors(stack: Stack, limit: AxisLimit) -> tuple[dict[int, Tensor], dict[int, Tensor]]:
    """Give the triangular factors and the diagonal ones, by axis."""
    triangles = factors.squares(stack, "triangle", limit, factors.set_identity)
    rest = [axis for axis in range(len(stack.shape)) if axis not in triangles]
    return triangles, {axis: stack.factor(f"diagonal_{axis}", stack.shape[axis], start=1.0) for axis in rest}


def _scale(x: Tensor, diagonals: dict[int, Tensor], power: int) -> Tensor:
    for axis, diagonal in diagonals.items():
        x = x * factors.along(diagonal**power, axis, x)
    return x


def _precondition(stack: Stack, limit: AxisLimit) -> None:
    triangles, diagonals = _factors(stack, limit)
    x = _scale(factors.multiply(factors.multiply(stack.work, factors.transposed(triangles)), triangles), diagonals, 2)
    longest = _LARGEST_RMS * math.sqrt(stack.shape.numel())
    torch.mul(x, (longest / factors.norms(x)).clamp_(max=1), out=stack.work)


def _fit(stack: Stack, limit: AxisLimit, noise: Tensor, rate: float) -> None:
    triangles, diagonals = _factors(stack, limit)
    # A little of the noise keeps Q from growing without bound in directions that no gradient takes.
    typical = stack.work.abs().mean(tuple(range(1, stack.work.ndim)), keepdim=True)
    a = stack.work.addcmul(typical, noise, value=_DAMPING)
    a = _scale(factors.multiply(a, factors.transposed(triangles)), diagonals, 1)
    b = _scale(noise.expand_as(a), diagonals, -1)
    for axis, q in triangles.items():
        b = factors.fold(torch.linalg.solve_triangular(q.mT, factors.unfold(b, axis), upper=False), axis, b)

    # Without any gradient only the noise would be fitted, and Q would grow until it overflowed.
    rates = rate * (factors.norms(stack.work) != 0).to(a.dtype).view(-1, 1)
    for axis, q in (triangles | diagonals).items():
        x, y = factors.unfold(a, axis), factors.unfold(b, axis)
        if axis in triangles:
            xx, yy = x @ x.mT, y @ y.mT
            steps = rates.unsqueeze(2) / _spectral_norm_from_below(xx + yy)
            q.sub_(xx.sub_(yy).triu_().mul_(steps) @ q)
        else:
            xx, yy = x.square().sum(2), y.square().sum(2)
            q.sub_(rates / (xx + yy).amax(1, keepdim=True) * (xx - yy) * q)
    _balance([*triangles.values(), *diagonals.values()])


def _spectral_norm_from_below(symmetric: Tensor) -> Tensor:
    """Estimate it by one round of power iteration from the longest row."""
    scale = symmetric.diagonal(dim1=1, dim2=2).amax(1).view(-1, 1, 1)
    matrix = symmetric / scale
    longest = torch.linalg.vector_norm(matrix, dim=2, keepdim=True).argmax(1, keepdim=True)
    x = matrix.gather(1, longest.expand(-1, 1, matrix.shape[2])) @ matrix
    return scale * factors.norms(x / factors.norms(x) @ matrix)


def _balance(qs: list[Tensor]) -> None:
    """Give the factors the same size, which leaves their product as it is and keeps each in range."""
    logs = torch.stack([(q.diagonal(dim1=1, dim2=2) if q.ndim == 3 else q).abs().amax(1) for q in qs]).log()
    for q, scale in zip(qs, (logs.mean(0) - logs).exp(), strict=True):
        q.view(len(q), -1).mul_(scale.unsqueeze(1))
