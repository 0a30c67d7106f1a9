"""Adafactor, which keeps a matrix's second moments as one row and one column."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from steepest.optim.arguments import Group, Params, Range, defaults_from
from steepest.optim.base import BaseOptimizer, plain_arithmetic
from steepest.optim.elementwise import ElementwiseOptimizer
from steepest.optim.engine.bundles import Bundle
from steepest.optim.engine.stacks import Stack
from steepest.optim.ops import Value, maximum, minimum, sqrt


class Adafactor(BaseOptimizer):
    """Adafactor (Shazeer and Stern, 2018). A drop-in for `torch.optim.Adafactor`. With β = 1 − t^beta2_decay:

        R and C average, by β, the means of g² over each of the last two axes;  V = RC/mean(R)
        U = g/√max(V, ε₁²)
        θ ← (1 − ηλ)θ − min(η, 1/√t)·max(ε₂, rms θ)·U/max(1, rms U/d)

    A vector keeps all of V. ε₁ defaults to the machine epsilon of the state's dtype.

    Args:
        params: The parameters, or parameter groups.
        lr, eps, weight_decay: The learning rate η, (ε₁, ε₂) and the weight decay λ.
        beta2_decay, d: As in the equations.
        maximize, foreach, **options: See `BaseOptimizer`.
    """

    always_decouples = True
    multiplies_matrices = True
    allowed_values: ClassVar = {"beta2_decay": Range(-math.inf, 0), "d": Range(1)}

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(params, defaults_from(locals()), **options)

    def step_group(self, index: int, params: list[Tensor], group: Group) -> None:
        with plain_arithmetic():
            for factored in (False, True):
                for bundle in self.bundles((index, factored), [p for p in params if (p.ndim > 1) == factored]):
                    _step(bundle, group, factored)


def _step(bundle: Bundle, group: Group, factored: bool) -> None:
    floor = group["eps"][0]
    if floor is None:
        floor = torch.finfo(bundle.number("size").dtype).eps
    group = group | {"floor": floor, "factored": factored, "weight": bundle.step ** group["beta2_decay"]}
    if factored:
        bundle.run(_square, group)
        bundle.fill("weight", group["weight"])
        bundle.on_stacks(group, _factor, float(floor))
    bundle.run(_measure, group)
    bundle.descend(_descend, group, ElementwiseOptimizer.decay)


def _square(p: Value, g: Value, s: Any, h: Any) -> None:
    s.work = g * g


def _factor(stack: Stack, floor: float) -> None:
    """Replace g² in `stack.work` by V."""
    means = {"row_var": stack.work.mean(-1, keepdim=True), "col_var": stack.work.mean(-2, keepdim=True)}
    weight = stack.numbers["weight"][0]
    rows, columns = (stack.factor(name, *mean.shape[1:]).lerp_(mean, weight) for name, mean in means.items())
    torch.mul(rows / rows.mean(-2, keepdim=True).clamp_(min=floor), columns, out=stack.work)


def _direction(g: Value, s: Any, h: Any) -> Value:
    return g / sqrt(maximum(s.work if h.factored else s.variance, h.floor * h.floor))


def _measure(p: Value, g: Value, s: Any, h: Any) -> None:
    if not h.factored:
        s.variance = s.variance + h.weight * (g * g - s.variance)
    s["weights"], s["direction"] = p * p, _direction(g, s, h) ** 2


def _descend(p: Value, g: Value, s: Any, h: Any) -> Value:
    rate = minimum(h.lr, s.step**-0.5) * maximum(sqrt(s["weights"] / s["size"]), h.eps[1])
    return p - rate / maximum(sqrt(s["direction"] / s["size"]) / h.d, 1) * _direction(g, s, h)
