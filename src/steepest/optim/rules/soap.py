"""SOAP, Adam in the eigenbases of Shampoo's preconditioners."""

from typing import Any

from torch import Tensor, nn

from steepest.optim.arguments import Group, Params, Unpack, defaults_from
from steepest.optim.engine.bundles import Bundle
from steepest.optim.engine.stacks import Stack
from steepest.optim.factored import AxisLimit, FactoredOptimizer, MaxDim
from steepest.optim.matrix import MatrixOptions, take_gradient
from steepest.optim.ops import Value, sqrt
from steepest.optim.rules import factors
from steepest.optim.rules.adam import update_moments


class SOAP(FactoredOptimizer):
    """SOAP (Vyas et al., 2024). For each axis of a tensor, Q holds the eigenvectors of an average of GGᵀ along it.

        m ← β₁m + (1 − β₁)g,  v ← β₂v + (1 − β₂)(Qᵀg)²
        θ ← (1 − ηλ)(θ − η√(1 − β₂ᵗ)/(1 − β₁ᵗ)·Q(Qᵀm/(√v + ε)))

    The first step only finds Q, and one power iteration refreshes it every `precondition_frequency` steps.
    Axes that are too long, by default those over 10,000, are not rotated. Unlike in the authors' code, nor is anything
    but hidden matrices: with Q = I this is AdamW, begun one step late.

    Args:
        params: A model, or parameters or groups as for torch.optim.
        lr, betas, eps, weight_decay: The learning rate η, (β₁, β₂), ε and the weight decay λ.
        precondition_frequency: The steps between updates of the preconditioner.
        max_precondition_dim: The longest axis that gets a square factor. With "short", long axes are left out until
            each state is at most 10 times its tensor. "auto" does so only if all of it would pass that and 256 MB.
        **options: `model`, `roles` and `graph`, as in `MatrixOptimizer`, and those of `BaseOptimizer`.
    """

    longest_axis = 10_000
    matrix_state = "gram_"

    def __init__(
        self,
        params: Params | nn.Module,
        lr: float | Tensor = 3e-3,
        betas: tuple[float, float] = (0.95, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        precondition_frequency: int = 10,
        max_precondition_dim: MaxDim = "auto",
        **options: Unpack[MatrixOptions],
    ) -> None:
        super().__init__(params, defaults_from(locals()), **options)

    @staticmethod
    def decay(p: Value, g: Value, h: Any) -> tuple[Value, Value]:
        return p, g  # Weight decay comes after the step.

    @staticmethod
    def update(p: Value, g: Value, s: Any, h: Any) -> Value:
        if s.step == 1:
            make_moments(p, g, s, h)
            return p
        update_moments(g, s, h.betas)
        return p * (1 - h.lr * h.weight_decay) - _rate(h.lr, h.betas, h.weight_decay, s.step - 1) * _direction(s, h)

    def check_loaded(self, param: Tensor, state: dict[str, Any], group: Group) -> None:
        if state.get("step") != 1:  # Releases 0.1 and 0.2 made the moments in the second step.
            super().check_loaded(param, state, group)

    def step_matrices(self, bundle: Bundle, group: Group) -> None:
        limit, beta2, moves = self.axis_limit(group), float(group["betas"][1]), bundle.step - 1
        bundle.run(take_gradient, group)
        if not moves:
            for stack in bundle.stacks:
                factors.average_grams(stack, limit, beta2)
                find_bases(stack, limit)
            bundle.run(make_moments, group)
            bundle.finish()
            return
        bundle.on_stacks(group, _rotate, limit, beta2)
        # Both moments are kept in the rotated space, which saves a rotation at each step.
        bundle.run(normalise_work, group)
        bundle.on_stacks(group, rotate_back, limit)
        self.descend_along_work(bundle, group, _rate(group["lr"], group["betas"], group["weight_decay"], moves))
        if moves % group["precondition_frequency"] == 0:
            for stack in bundle.stacks:
                refresh_bases(stack, limit, sort=True)


def _rate(lr: Value, betas: tuple[Value, Value], decay: Value, moves: Value) -> Value:
    return lr * sqrt(1 - betas[1] ** moves) / (1 - betas[0] ** moves) * (1 - lr * decay)


def _direction(s: Any, h: Any) -> Value:
    return s.exp_avg / (sqrt(s.exp_avg_sq) + h.eps)


def make_moments(p: Value, g: Value, s: Any, h: Any) -> None:
    """The first step makes all the state, since torch.distributed.checkpoint loads no more than it finds then."""
    s.exp_avg = s.exp_avg_sq = 0


def normalise_work(p: Value, g: Value, s: Any, h: Any) -> None:
    """Update the moments of the rotated gradient in `s.work`, and put Adam's direction in its place."""
    update_moments(s.work, s, h.betas)
    s.work = _direction(s, h)


def bases(stack: Stack, limit: AxisLimit) -> dict[int, Tensor]:
    """Give the matrix Q of each axis that has one."""
    return factors.squares(stack, "basis", limit, factors.set_identity)


def find_bases(stack: Stack, limit: AxisLimit) -> None:
    """Set each Q to the eigenvectors of its axis's average of GGᵀ."""
    for axis, basis in bases(stack, limit).items():
        basis.copy_(factors.eigenvectors(stack.factors[f"gram_{axis}"]))


def _rotate(stack: Stack, limit: AxisLimit, beta: float) -> None:
    factors.average_grams(stack, limit, beta)
    stack.work.copy_(factors.multiply(stack.work, bases(stack, limit)))


def rotate_back(stack: Stack, limit: AxisLimit) -> None:
    """Take `stack.work` from the eigenbases back to the parameters' own axes."""
    stack.work.copy_(factors.multiply(stack.work, factors.transposed(bases(stack, limit))))


def refresh_bases(stack: Stack, limit: AxisLimit, sort: bool) -> None:
    """Take one power iteration, and carry m over to the new bases. `sort` first orders them and v by eigenvalue."""
    own = bases(stack, limit)
    m, v = factors.multiply(stack.gather("exp_avg"), factors.transposed(own)), stack.gather("exp_avg_sq")
    for axis, basis in own.items():
        product = stack.factors[f"gram_{axis}"] @ basis
        if sort:
            order = (basis * product).sum(1).argsort(descending=True)
            v = v.gather(axis + 1, factors.along(order, axis, v).expand_as(v))
            product = product.gather(2, order.unsqueeze(1).expand_as(product))
        basis.copy_(factors.orthonormalise(product))
    stack.scatter("exp_avg", factors.multiply(m, own))
    stack.scatter("exp_avg_sq", v)
