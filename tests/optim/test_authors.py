"""Rules whose authors publish no package, against plain loops of the equations that the authors' code follows."""

import pytest
import torch
from optim_catalog import assert_close, noise

from steepest import optim
from steepest.optim.rules import kron
from steepest.optim.rules.newton_schulz import orthogonalise

pytestmark = pytest.mark.usefixtures("float64")


def gradients(shape, steps=25, size=1.0):
    return [size * noise(shape, 0).exp() * noise(shape, step) for step in range(1, steps + 1)]


def end_of(build, grads, **settings):
    param = torch.ones_like(grads[0])
    optimizer = build([param], **settings)
    for param.grad in grads:
        optimizer.step()
    return param


@pytest.mark.parametrize(("n", "size"), [(4, 1.0), (4, 1e-3), (12, 1e-3)])  # Small gradients meet the floor.
def test_klsoap(n, size):
    first, *grads = gradients((n, n), 260 if size < 1 else 25, size)
    factors = [0.02 * first @ first.T / n, 0.02 * first.T @ first / n]
    left, right = (torch.linalg.eigh(factor)[1].flip(1) for factor in factors)
    rows = columns = torch.full((n,), 0.1)
    p, m, v = torch.ones(n, n), 0, 0
    for step, g in enumerate(grads, 1):
        rotated = left.T @ g @ right
        m, v = 0.9 * m + 0.1 * rotated, 0.98 * v + 0.02 * rotated**2
        p = (p - 0.01 * left @ (m / (v.sqrt() + 1e-8)) @ right.T) * (1 - 0.01 * 0.1)
        news = g @ (right / columns) @ right.T @ g.T / n, g.T @ (left / rows) @ left.T @ g / n
        factors = [0.98 * old + 0.02 * new for old, new in zip(factors, news, strict=True)]
        rows, columns = (
            (0.98 * old + 0.02 * (basis.T @ new @ basis).diagonal()).clamp(min=max(n, 10) ** -2)
            for old, new, basis in zip((rows, columns), news, (left, right), strict=True)
        )
        if step % 10 == 0:
            unrotated = left @ m @ right.T
            left, right = torch.linalg.qr(factors[0] @ left).Q, torch.linalg.qr(factors[1] @ right).Q
            m = left.T @ unrotated @ right
    assert_close(end_of(optim.KLSOAP, [first, *grads], lr=0.01, weight_decay=0.1), p, 1e-8)


def test_klsoap_takes_three_axes_in_turn():
    first, *grads = gradients((5, 4, 3))

    def transform(x, matrices):
        return torch.einsum("abc,ia,jb,kc->ijk", x, *matrices)

    def covariance(x, axis):
        lines = x.movedim(axis, 0).flatten(1)
        return lines @ lines.T / lines.shape[1]

    def whitened(g, axis, values):
        roots = [torch.eye(len(q)) if a == axis else (q / values[a].sqrt()).T for a, q in enumerate(bases)]
        return covariance(transform(g, roots), axis)

    factors = [0.02 * covariance(first, axis) for axis in range(3)]
    bases, values = [torch.linalg.eigh(f)[1].flip(1) for f in factors], [torch.full((n,), 0.1) for n in first.shape]
    p, m, v = torch.ones_like(first), 0, 0
    for step, g in enumerate(grads, 1):
        rotated = transform(g, [q.T for q in bases])
        m, v = 0.9 * m + 0.1 * rotated, 0.98 * v + 0.02 * rotated**2
        p = p - 0.01 * transform(m / (v.sqrt() + 1e-8), bases)
        old = list(values)
        for axis in (2, 1, 0):
            new = whitened(g, axis, [values[a] if a == axis + 1 else old[a] for a in range(3)])
            factors[axis] = 0.98 * factors[axis] + 0.02 * (whitened(g, 1, old) if axis == 1 else new)
            values[axis] = (0.98 * values[axis] + 0.02 * (bases[axis].T @ new @ bases[axis]).diagonal()).clamp(min=0.01)
        if step % 10 == 0:
            unrotated = transform(m, bases)
            bases = [torch.linalg.qr(factor @ q).Q for factor, q in zip(factors, bases, strict=True)]
            m = transform(unrotated, [q.T for q in bases])
    assert_close(end_of(optim.KLSOAP, [first, *grads], lr=0.01, weight_decay=0), p, 1e-8)


@pytest.mark.parametrize("cautious", [False, True])
def test_nadamw(cautious):
    grads, p, m, v = gradients((6,)), torch.ones(6), 0, 0
    for step, g in enumerate(grads, 1):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        ahead = 0.9 * m + 0.1 * g
        if cautious:
            ahead = ahead * (ahead * g > 0) / (ahead * g > 0).double().mean().clamp(min=1e-3)
        p = p * (1 - 1e-5) - 1e-3 * ahead / (1 - 0.9**step) / ((v / (1 - 0.999**step)).sqrt() + 1e-8)
    assert_close(end_of(optim.NAdamW, grads, cautious=cautious), p, 1e-12)


@pytest.mark.parametrize("shape", [(5,), (3, 2, 2, 2)])
def test_mars_leaves_all_but_matrices_to_adamw(shape):
    expected = end_of(torch.optim.AdamW, gradients(shape), lr=1.5e-3, betas=(0.9, 0.95), weight_decay=0.1)
    assert_close(end_of(optim.MARS, gradients(shape), weight_decay=0.1, adamw_lr_ratio=0.5), expected, 1e-12)
    assert torch.equal(end_of(optim.MARS, gradients((3, 4))), end_of(optim.MARS, gradients((3, 4)), optimize_1d=True))


@pytest.mark.parametrize("shape", [(8, 2), (3, 5)])
def test_normuon_on_its_authors_scale(shape):
    grads, p, m, v = gradients(shape), torch.ones(shape), 0, 0
    for g in grads:
        m = 0.95 * m + 0.05 * g
        orthogonalise((u := 0.95 * m + 0.05 * g)[None])
        v = 0.95 * v + 0.05 * u.square().mean(1, keepdim=True)
        scaled = u / (v.sqrt() + 1e-10)
        p = p - 0.02 * max(1, shape[0] / shape[1]) ** 0.5 * scaled * u.norm() / scaled.norm()
    assert_close(end_of(optim.NorMuon, grads, lr=0.02, weight_decay=0, adjust_lr_fn="original"), p, 1e-10)


def test_kron_with_its_damping_on_diagonal_factors():
    grads, p, m, rows, columns = gradients((3, 4)), torch.ones(3, 4), 0, torch.ones(3, 1), torch.ones(1, 4)
    for step, g in enumerate(grads, 1):
        m = 0.9 * m + 0.1 * g
        mean, probe = m / (1 - 0.9**step), kron.probe(g.shape, 0, step, g.device).double()
        a, b = rows * columns * (mean + 2**-11.5 * mean.abs().mean() * probe), probe / rows / columns
        rows, columns = (
            q * (1 - 0.1 * (a * a - b * b).sum(axis, keepdim=True) / (a * a + b * b).sum(axis).max())
            for q, axis in [(rows, 1), (columns, 0)]
        )
        update = (rows * columns) ** 2 * mean
        p = p - 0.01 * update * min(1, 1.1 / update.square().mean().sqrt())
    assert_close(end_of(optim.Kron, grads, lr=0.01, max_precondition_dim=0), p, 1e-10)
