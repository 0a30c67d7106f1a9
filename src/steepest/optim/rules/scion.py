"""Scion, which steps to the edge of a ball in the norm that suits each layer."""

import math
from typing import Any, ClassVar

from torch import Tensor, nn

from steepest.optim.arguments import NOT_NEGATIVE, Group, Params, Unpack, defaults_from
from steepest.optim.base import plain_arithmetic
from steepest.optim.engine.bundles import Bundle
from steepest.optim.engine.stacks import Stack
from steepest.optim.matrix import MatrixOptimizer, MatrixOptions
from steepest.optim.ops import Value, average, sign, sqrt, where
from steepest.optim.roles import MATRIX_ROLES, Role
from steepest.optim.rules.muon import take_momentum
from steepest.optim.rules.newton_schulz import orthogonalise

_SIGNED = ("embedding", "output")


class Scion(MatrixOptimizer):
    """Scion (Pethick et al., 2025), whose `momentum` is the usual one: the authors' 0.1 is 0.9 here.

    Their `scale` is `radius` or `sign_radius`, by default those of their language models, and their `unconstrained` is
    `weight_decay=0`. There is no AdamW part, and the weights are not initialised as they do it.

        d ← μd + (1 − μ)g,  θ ← (1 − ηλ)θ − ηU

        hidden matrices          U = radius·√(outputs/inputs)·(d made nearly orthogonal)/(a kernel's area)
        embeddings and outputs   U = sign_radius·sign(d)/(a row's length)
        all else                 U = radius·d/rms(d)

    With λ = 1 the weights are drawn into balls of those radii.

    Args:
        params: A model, or parameters or groups as for torch.optim.
        lr, weight_decay: The learning rate η and the weight decay λ.
        momentum: The momentum μ.
        radius: The radius for hidden matrices and vectors.
        sign_radius: The radius for embeddings and outputs.
        ns_steps: The number of Newton–Schulz steps.
        **options: `model`, `roles` and `graph`, as in `MatrixOptimizer`, and those of `BaseOptimizer`.
    """

    counters: ClassVar = {}
    matrix_counters: ClassVar = {}
    matrix_state = "momentum_buffer"
    allowed_values: ClassVar = {"radius": NOT_NEGATIVE, "sign_radius": NOT_NEGATIVE}

    def __init__(
        self,
        params: Params | nn.Module,
        lr: float | Tensor = 2**-12,
        momentum: float = 0.9,
        weight_decay: float = 1.0,
        *,
        radius: float = 50.0,
        sign_radius: float = 3000.0,
        ns_steps: int = 5,
        **options: Unpack[MatrixOptions],
    ) -> None:
        super().__init__(params, defaults_from(locals()), **options)

    def rule_of(self, role: Role) -> str:
        return "Scion" if role in MATRIX_ROLES else "signed momentum" if role in _SIGNED else "normalised momentum"

    def check_loaded(self, param: Tensor, state: dict[str, Any], group: Group) -> None:
        pass  # Only Scion's groups have its radii, so `complete_group` has refused any other checkpoint.

    def step_matrices(self, bundle: Bundle, group: Group) -> None:
        bundle.run(take_momentum, group)
        bundle.on_stacks(group, _spectral, group["ns_steps"])
        self.descend_along_work(bundle, group, group["lr"] * group["radius"])

    def step_others(self, index: int, params: list[Tensor], roles: list[Role], group: Group) -> None:
        signed = [param for param, role in zip(params, roles, strict=True) if role in _SIGNED]
        rest = [param for param, role in zip(params, roles, strict=True) if role not in _SIGNED]
        with plain_arithmetic():
            for bundle in self.bundles((index, "signed"), signed):
                bundle.number("row", lambda param: param.shape[1:].numel())
                bundle.descend(_along_sign, group, self.decay)
            for bundle in self.bundles(index, rest):
                bundle.run(_measure, group)
                bundle.descend(_along_momentum, group, self.decay)


def _spectral(stack: Stack, steps: int) -> None:
    outputs, inputs, *window = stack.shape
    orthogonalise(stack.work, steps=steps, scale=math.sqrt(outputs / inputs) / math.prod(window))


def _along_sign(p: Value, g: Value, s: Any, h: Any) -> Value:
    s.exp_avg = average(s.exp_avg, g, h.momentum)
    return p - h.lr * h.sign_radius / s["row"] * sign(s.exp_avg)


def _measure(p: Value, g: Value, s: Any, h: Any) -> None:
    s.exp_avg = average(s.exp_avg, g, h.momentum)
    s["momentum"] = s.exp_avg**2


def _along_momentum(p: Value, g: Value, s: Any, h: Any) -> Value:
    return p - where(s["momentum"] == 0, 0, h.lr * h.radius * sqrt(s["size"]) / sqrt(s["momentum"])) * s.exp_avg
