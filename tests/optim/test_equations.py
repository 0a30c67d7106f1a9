"""Rules without an oracle package, against their equations worked in plain Python and against identities."""

import math

import pytest
import torch
from optim_catalog import assert_close, assert_equal, backward, make_params, noise, train, trajectory
from torch import nn

from steepest import optim
from steepest.optim.rules.newton_schulz import orthogonalise

pytestmark = pytest.mark.usefixtures("float64")
GRADS = [0.5, 1.5, -2.0, -0.25, 0.0, 3.0, -1.0]


def steps_taken(build, grads, losses=None, **settings):
    """How far one number falls at each step."""
    param = nn.Parameter(torch.zeros(()))
    optimizer = build([param], **settings)
    falls = []
    for grad, loss in zip(grads, losses or grads, strict=True):
        before, param.grad = param.item(), torch.tensor(grad)
        optimizer.step(lambda loss=loss: loss)
        falls.append(before - param.item())
    return falls


def adam_directions(grads):
    m = v = 0
    for t, g in enumerate(grads, 1):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        yield m / (1 - 0.9**t) / (math.sqrt(v / (1 - 0.999**t)) + 1e-8)


def sign(x):
    return (x > 0) - (x < 0)


def test_aadam_is_the_printed_equation():
    u, expected = 0, []
    for g, a in zip(GRADS, adam_directions(GRADS), strict=True):
        u = 0.9 * a + 0.1 * sign(g) * u
        expected.append(1e-3 * u)
    assert steps_taken(optim.AAdam, GRADS) == pytest.approx(expected, rel=1e-10)


def test_revised_aadam_is_its_equation():
    u, expected = 0, []
    for g, last, a in zip(GRADS, [0, *GRADS], adam_directions(GRADS), strict=False):
        u = sign(a) * (abs(a) + (-0.1 if g * last < 0 else 0.1) * abs(u))
        expected.append(1e-3 * u)
    assert steps_taken(optim.AAdam, GRADS, variant="revised") == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize(
    ("variant", "direction", "steady", "after_flip"),
    [("paper", 1, 1.00, 0.78), ("paper", -1, 0.82, 1.00), ("revised", 1, 1.11, 0.86), ("revised", -1, 1.11, 0.86)],
)
def test_aadams_step_relative_to_adams(variant, direction, steady, after_flip):
    grads = [float(direction)] * 200 + [float(-direction)]
    ours, adams = steps_taken(optim.AAdam, grads, variant=variant), steps_taken(optim.Adam, grads)
    assert [ours[-2] / adams[-2], ours[-1] / adams[-1]] == pytest.approx([steady, after_flip], abs=0.006)


def test_eve_divides_adams_step_by_the_averaged_change_in_loss():
    losses = [2.0, 1.0, 0.99, 50.0, 0.0, 0.0, 1.0]
    clipped_changes = [1, 1, 0.1, 10, 10, 0.1, 10]
    d, expected = 1, []
    for change, a in zip(clipped_changes, adam_directions(GRADS), strict=True):
        d = 0.5 * d + 0.5 * change
        expected.append(1e-3 * a / d)
    assert steps_taken(optim.Eve, GRADS, losses, beta3=0.5) == pytest.approx(expected, rel=1e-10)


def test_eve_without_a_band_is_adam():
    assert_close(trajectory(optim.Eve, c=1), trajectory(torch.optim.Adam), 1e-12)


def test_eve_says_what_it_needs():
    optimizer = optim.Eve(make_params())
    with pytest.raises(ValueError, match="needs the loss"):
        optimizer.step()
    with pytest.raises(ValueError, match="lowest_loss"):
        optimizer.step(loss=-1.0)


def test_nosadam_weighs_squared_gradients_hyperharmonically():
    m, expected = 0, []
    for t, g in enumerate(GRADS, 1):
        m = 0.9 * m + 0.1 * g
        weights = [k**-0.3 for k in range(1, t + 1)]
        v = sum(w * x * x for w, x in zip(weights, GRADS, strict=False)) / sum(weights)
        expected.append(1e-3 * m / (1 - 0.9**t) / (math.sqrt(v) + 1e-8))
    assert steps_taken(optim.NosAdam, GRADS, gamma=0.3) == pytest.approx(expected, rel=1e-10)


def test_nosadam_without_momentum_is_adagrad():
    ours = trajectory(optim.NosAdam, lr=0.01, beta1=0, eps=0, sqrt_decay=True)
    assert_close(ours, trajectory(torch.optim.Adagrad, eps=0), 1e-12)


@pytest.mark.parametrize(("build", "gamma"), [(optim.SCAdagrad, 1), (optim.SCRMSprop, 0.9)])
def test_strongly_convex_rules_are_their_equations(build, gamma):
    v, expected = 0, []
    for t, g in enumerate(GRADS, 1):
        v += gamma / t * (g * g - v)
        expected.append(0.01 * g / (t * v + 0.1 * math.exp(-0.1 * t * v)))
    assert steps_taken(build, GRADS) == pytest.approx(expected, rel=1e-10)


def test_yogi_starts_only_its_second_moment_above_zero():
    v = 1e-6 + 0.001 * 0.01**2
    assert steps_taken(optim.Yogi, [0.01]) == pytest.approx([0.01 * 0.01 / (math.sqrt(v / 0.001) + 1e-3)])


def test_adabounds_band_follows_the_schedule():
    param = nn.Parameter(torch.zeros(()))
    optimizer = optim.AdaBound([param], gamma=1, betas=(0, 0.999))
    optimizer.param_groups[0]["lr"] /= 4
    param.grad = torch.tensor(100.0)
    optimizer.step()
    assert param.item() == pytest.approx(-100 * 0.1 / 4 * (1 - 1 / 2))


def test_lamb_is_adams_direction_scaled_to_each_tensors_norm():
    params = [*make_params(), nn.Parameter(torch.zeros(3))]
    probes = [nn.Parameter(torch.zeros_like(param)) for param in params]
    lamb, adam = optim.LAMB(params, lr=0.1, weight_decay=0.2), torch.optim.Adam(probes, lr=1, eps=1e-6)
    for step in range(5):
        for param, probe in zip(params, probes, strict=True):
            param.grad = probe.grad = noise(param.shape, step)
            probe.data.zero_()
        adam.step()
        directions = [0.2 * param - probe for param, probe in zip(params, probes, strict=True)]
        expected = [p - 0.1 * u * (p.norm() / u.norm() or 1) for p, u in zip(params, directions, strict=True)]
        lamb.step()
        assert_close(params, expected, 1e-12)


def test_esgd_learns_the_row_norms_of_the_hessian():
    hessian = torch.tensor([[2.0, 1.0, 0.0], [1.0, -3.0, 4.0], [0.0, 4.0, 0.5]])
    x = nn.Parameter(torch.ones(3))
    optimizer = optim.ESGD([x], lr=0, probe_every=1, seed=1)
    for step in range(801):
        optimizer.param_groups[0]["lr"] = float(step == 800)
        backward(optimizer, x @ hessian @ x / 2, [x])
        optimizer.step()
    torch.testing.assert_close(1 - x, hessian.sum(1) / hessian.norm(dim=1), rtol=0.08, atol=0)


def test_esgd_asks_for_a_graph_on_schedule_and_for_a_late_parameter():
    early, late = make_params([(2,), (2,)])
    optimizer = optim.ESGD([early, late], probe_every=4)
    asked = []
    for step in range(8):
        asked.append(optimizer.needs_graph)
        before = late.detach().clone()
        train(optimizer, [early, late] if step >= 5 else [early], 1, step)
        assert torch.equal(late, before) == (step < 6)
    assert asked == [True, False, False, False, True, False, True, False]


def test_esgd_says_when_the_graph_is_missing():
    (param,) = make_params([(2,)])
    param.square().sum().backward()
    with pytest.raises(RuntimeError, match="create_graph"):
        optim.ESGD([param]).step()


def test_schedule_free_refuses_to_step_in_eval_mode():
    params = make_params()
    optimizer = optim.ScheduleFreeAdamW(params)
    optimizer.eval()
    with pytest.raises(RuntimeError, match=r"train\(\)"):
        train(optimizer, params, 1)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 5e-3)])
@pytest.mark.parametrize("rank", [2, 8])
@pytest.mark.parametrize("shape", [(8, 50), (50, 8), (9, 9)])
def test_newton_schulz_applies_its_polynomial_to_the_singular_values(shape, rank, dtype, tolerance):
    matrix = noise((shape[0], rank), 0) @ noise((rank, shape[1]), 1)
    u, s, vh = torch.linalg.svd(matrix / matrix.norm(), full_matrices=False)
    for _ in range(5):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    orthogonalise(stack := matrix.to(dtype)[None])
    assert_close(stack[0].double(), u * s @ vh, tolerance)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte = nn.Embedding(5, 4)
        self.conv = nn.Conv2d(2, 3, 2)
        self.norm = nn.LayerNorm((2, 2))
        self.frozen = nn.Linear(2, 2).requires_grad_(False)
        self.hidden = nn.Linear(4, 4)
        self.head = nn.Linear(4, 2, bias=False)


def test_parameter_groups_spare_biases_and_norms():
    model = Net()
    names = {param: name for name, param in model.named_parameters()}
    weights, spared = optim.parameter_groups(model)
    assert [names[p] for p in weights["params"]] == ["wte.weight", "conv.weight", "hidden.weight", "head.weight"]
    assert [names[p] for p in spared["params"]] == ["conv.bias", "norm.weight", "norm.bias", "hidden.bias"]
    assert (weights.get("weight_decay"), spared["weight_decay"]) == (None, 0)


def test_muon_gives_vectors_adamw_and_flattens_kernels():
    adamw = trajectory(torch.optim.AdamW, shapes=[(5,)], lr=0.002, betas=(0.9, 0.95), weight_decay=0.1)
    assert_close(trajectory(optim.Muon, shapes=[(5,)], lr=0.02, adamw_lr_ratio=0.1), adamw, 1e-12)
    (kernel,) = trajectory(optim.Muon, shapes=[(3, 2, 2, 2)])
    assert_equal([kernel.flatten(1)], trajectory(optim.Muon, shapes=[(3, 8)]))
