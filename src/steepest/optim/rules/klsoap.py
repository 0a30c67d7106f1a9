"""KL-SOAP, SOAP whose factors are fitted to the gradients' covariance together."""

from torch import Tensor, nn

from steepest.optim.arguments import Group, Params, Unpack, defaults_from
from steepest.optim.engine.bundles import Bundle
from steepest.optim.engine.stacks import Stack
from steepest.optim.factored import AxisLimit, FactoredOptimizer, MaxDim
from steepest.optim.matrix import MatrixOptions, take_gradient
from steepest.optim.rules import factors, soap

_FIRST_EIGENVALUE = 0.1


class KLSOAP(FactoredOptimizer):
    """KL-SOAP (Lin et al., 2025). Each factor sees the gradient whitened by the other. For G of m rows and n columns:

        L ← β₂L + (1 − β₂)·GR⁻¹Gᵀ/n,  R ← β₂R + (1 − β₂)·GᵀL⁻¹G/m
        θ ← (1 − ηλ)(θ − η·Q(m/(√v + ε))), with m and v the uncorrected moments of Qᵀg

    Q holds the eigenvectors of L and R, as in `SOAP`, and the first step only finds it. The inverses come from Q and
    from averages of the eigenvalues, which stay above 1/n² on an axis of length n, counted as 10 to 4000. All but
    hidden matrices take AdamW's step.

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
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.98),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        precondition_frequency: int = 10,
        max_precondition_dim: MaxDim = "auto",
        **options: Unpack[MatrixOptions],
    ) -> None:
        super().__init__(params, defaults_from(locals()), **options)

    def step_matrices(self, bundle: Bundle, group: Group) -> None:
        limit, beta2, moves = self.axis_limit(group), float(group["betas"][1]), bundle.step - 1
        bundle.run(take_gradient, group)
        if not moves:
            for stack in bundle.stacks:
                for axis, gram in factors.squares(stack, "gram", limit).items():
                    factors.average_gram(gram, stack.work, axis, beta2, (1 - beta2) * _share(stack, axis))
                soap.find_bases(stack, limit)
                _eigenvalues(stack, limit)
            bundle.run(soap.make_moments, group)
            bundle.finish()
            return
        bundle.on_stacks(group, _rotate, limit, beta2)
        bundle.run(soap.normalise_work, group)
        bundle.on_stacks(group, soap.rotate_back, limit)
        self.descend_along_work(bundle, group, group["lr"] * (1 - group["lr"] * group["weight_decay"]))
        if moves % group["precondition_frequency"] == 0:
            for stack in bundle.stacks:
                soap.refresh_bases(stack, limit, sort=False)


def _eigenvalues(stack: Stack, limit: AxisLimit) -> dict[int, Tensor]:
    sizes = {axis: stack.shape[axis] for axis in limit.axes(stack.shape)}
    return {axis: stack.factor(f"eigenvalues_{axis}", size, start=_FIRST_EIGENVALUE) for axis, size in sizes.items()}


def _share(stack: Stack, axis: int) -> float:
    """Give one over the number of lines along the axis."""
    return stack.shape[axis] / stack.shape.numel()


def _rotate(stack: Stack, limit: AxisLimit, beta: float) -> None:
    """Rotate the gradient, and on the way update each factor and its eigenvalues."""
    bases, grams = soap.bases(stack, limit), factors.squares(stack, "gram", limit)
    values = _eigenvalues(stack, limit)
    old = {axis: factors.along(own.rsqrt(), axis, stack.work) for axis, own in values.items()}
    latest = old

    def whiten(x: Tensor, scales: dict[int, Tensor], but: int) -> Tensor:
        for axis in bases.keys() - {but}:
            x = x * scales[axis]
        return x

    # The authors' code updates two axes together, and takes no more than three. Those it updates from last to first,
    # each with the new eigenvalues of the axis just before, except that the middle factor sees only old ones.
    is_in_turn, rotated = len(bases) == 3, None
    for axis in reversed(bases):
        partly = factors.multiply(stack.work, {other: own for other, own in bases.items() if other != axis})
        if rotated is None:
            rotated = factors.multiply(partly, {axis: bases[axis]})
        scales = latest if axis == min(bases) else old
        factors.average_gram(grams[axis], whiten(partly, scales, axis), axis, beta, (1 - beta) * _share(stack, axis))
        others = [other + 1 for other in range(len(stack.shape)) if other != axis]
        estimate = whiten(rotated, latest, axis).square().mean(others)
        values[axis].lerp_(estimate, 1 - beta).clamp_(min=min(max(stack.shape[axis], 10), 4000) ** -2)
        if is_in_turn:
            latest = old | {axis: factors.along(values[axis].rsqrt(), axis, stack.work)}
    if rotated is not None:
        stack.work.copy_(rotated)
