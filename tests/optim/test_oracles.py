"""The rules that torch.optim lacks, against other packages."""

import copy
import functools
import itertools
import math
import sys

import pytest
import scipy.linalg
import torch
from optim_catalog import SHAPES, assert_close, backward, loss_of, make_params, train, trajectory, values

from steepest import optim
from steepest.optim.rules import kron

field = pytest.importorskip("pytorch_optimizer")
DECAY = {"weight_decay": 0.1}

# Ours, its settings, theirs, and what theirs needs besides to be the same rule.
CASES = [
    ("AdaBound", {"gamma": 0.1}, "AdaBound", {}),
    ("AdaBound", {"gamma": 0.1, "betas": (0.9, 0.8), "amsbound": True}, "AdaBound", {"ams_bound": True}),
    ("Yogi", {"initial_accumulator_value": 0}, "Yogi", {"initial_accumulator": 0}),
    ("Lion", DECAY, "Lion", {}),
    ("AdaBelief", DECAY | {"eps": 1e-3}, "AdaBelief", {}),
    ("Adan", DECAY, "Adan", {}),
    ("ADOPT", {}, "ADOPT", {"clip_lambda": lambda step: (step - 1) ** 0.25}),
    ("AdEMAMix", DECAY | {"alpha": 5.0}, "AdEMAMix", {"weight_decouple": True}),
    ("AdEMAMix", {"alpha": 5.0, "warmup_steps": 10}, "AdEMAMix", {"t_alpha_beta3": 10}),
    ("MARS", DECAY | {"eps": 0.0, "gamma": 0.1, "optimize_1d": True}, "MARS", {}),
]


@pytest.fixture(params=[None, True], ids=["fused", "foreach"])
def foreach(request, float64):
    return request.param


@pytest.mark.parametrize(("name", "settings", "oracle", "extra"), CASES)
def test_agrees_with_pytorch_optimizer(name, settings, oracle, extra, foreach):
    expected = trajectory(getattr(field, oracle), 25, **settings, **extra)
    assert_close(trajectory(getattr(optim, name), 25, foreach=foreach, **settings), expected, 1e-10)


def test_soap_agrees_with_pytorch_optimizer(foreach):
    # Square, since beyond a gradient's rank the first eigenvectors are arbitrary. The oracle's QR is in 32 bits.
    shapes = [(5, 5), (7,), (3, 3, 3)]
    assert_close(trajectory(optim.SOAP, 25, shapes, foreach=foreach), trajectory(field.SOAP, 25, shapes), 1e-6)
    settings = {"shapes": [(3, 9)], "max_precondition_dim": 4}
    assert_close(trajectory(optim.SOAP, 25, foreach=foreach, **settings), trajectory(field.SOAP, 25, **settings), 1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        DECAY | {"use_bias_correction": True, "safeguard_warmup": True},
        {"growth_rate": 1.2, "d_coef": 2, "beta3": 0.9},
    ],
)
def test_prodigy_agrees_with_its_authors(settings, foreach):
    oracle = pytest.importorskip("prodigyopt").Prodigy
    settings = settings | {"d0": 1e-3}
    assert_close(trajectory(optim.Prodigy, 40, foreach=foreach, **settings), trajectory(oracle, 40, **settings), 1e-10)


@pytest.mark.parametrize("settings", [{}, DECAY | {"warmup_steps": 5, "r": 0.5, "weight_lr_power": 1}])
def test_schedule_free_agrees_with_its_authors_in_both_modes(settings, foreach):
    def run(build):
        params = make_params(SHAPES)
        optimizer = build(params, **settings)
        seen = []
        for start in (0, 10):
            optimizer.train()
            seen += train(optimizer, params, 10, start)
            optimizer.eval()
            seen += values(params)
        return seen

    oracle = pytest.importorskip("schedulefree").AdamWScheduleFree
    assert_close(run(functools.partial(optim.ScheduleFreeAdamW, foreach=foreach)), run(oracle), 1e-11)


@pytest.mark.parametrize(
    ("name", "package", "oracle"),
    [
        ("ScheduleFreeAdamW", "schedulefree", "AdamWScheduleFree"),
        ("Prodigy", "prodigyopt", "Prodigy"),
        ("AdaBelief", "pytorch_optimizer", "AdaBelief"),
    ],
)
def test_a_run_goes_on_from_another_packages_checkpoint(name, package, oracle, float64):
    params = [*make_params(), torch.zeros(2, 3, requires_grad=True)]
    theirs = getattr(pytest.importorskip(package), oracle)(params)
    getattr(theirs, "train", list)()
    train(theirs, params, 5)
    twins = [value.requires_grad_() for value in values(params)]
    ours, saved = getattr(optim, name)(twins), copy.deepcopy(theirs.state_dict())
    ours.load_state_dict(saved)
    assert_close(train(ours, twins, 5, start=5), train(theirs, params, 5, start=5), 1e-11)


@pytest.fixture
def exact_newton_schulz(monkeypatch):
    """pytorch_optimizer's iterates in bf16, which would hide small mistakes."""
    name = "zero_power_via_newton_schulz_5"
    for module in [module for key, module in sys.modules.items() if key.startswith("pytorch_optimizer.")]:
        if name in vars(module):
            monkeypatch.setattr(module, name, functools.partial(getattr(module, name), dtype=torch.float64))


MATRICES = [(4, 6), (4, 6), (9, 3), (3, 2, 2, 2)]


@pytest.mark.parametrize("nesterov", [True, False])
def test_normuon_agrees_with_pytorch_optimizer(nesterov, foreach, exact_newton_schulz):
    def oracle(params, **settings):
        return field.NorMuon([{"params": params, "use_muon": True}], update_scale="match_rms", **settings)

    settings = DECAY | {"lr": 0.02, "beta2": 0.8, "nesterov": nesterov}
    ours = trajectory(optim.NorMuon, 25, MATRICES, foreach=foreach, **settings)
    assert_close(ours, trajectory(oracle, 25, MATRICES, foreach=False, **settings), 1e-9)


@pytest.mark.parametrize("constrained", [True, False])
def test_scion_agrees_with_pytorch_optimizer(constrained, foreach, exact_newton_schulz):
    def ours(params):
        named = zip(["lm_head.weight", *"abcde"], params, strict=True)
        return optim.Scion(named, lr=0.01, weight_decay=constrained, radius=2, sign_radius=3, foreach=foreach)

    def oracle(params):
        sign = {"params": params[:1], "scale": 3, "norm_type": sys.modules[field.SCION.__module__].LMONorm.SIGN}
        return field.SCION([sign, {"params": params[1:], "scale": 2}], lr=0.01, constraint=constrained)

    shapes = [(7, 3), *MATRICES, (5,)]
    assert_close(trajectory(ours, 25, shapes), trajectory(oracle, 25, shapes), 1e-7)  # its rms has an ε of 1e-8


@pytest.mark.parametrize(("limit", "frequency"), [(100, 1), (4, 3)])
def test_kron_agrees_with_pytorch_optimizer_on_the_same_noise(limit, frequency, foreach, monkeypatch):
    draws = itertools.count()

    def same_noise(like, dtype):
        step = frequency * (next(draws) // len(MATRICES) + 1)
        return kron.probe(like.shape, 0, step, like.device).to(dtype)

    monkeypatch.setattr(torch, "randn_like", same_noise)
    monkeypatch.setattr(kron, "_DAMPING", 0)  # which the oracle lacks
    settings = DECAY | {"lr": 0.01, "shapes": MATRICES}
    ours = {"max_precondition_dim": limit, "precondition_frequency": frequency, "foreach": foreach}
    theirs = {"max_size_triangular": limit, "pre_conditioner_update_probability": 1 / frequency}
    expected = trajectory(field.Kron, 25, precondition_dtype=torch.float64, **settings, **theirs)
    assert_close(trajectory(optim.Kron, 25, **settings, **ours), expected, 1e-6)  # it solves in 32 bits


def test_krons_fits_grow_rarer_as_pytorch_optimizers_do():
    schedule = sys.modules[field.Kron.__module__].precondition_update_prob_schedule()
    for step in (1, 501, 502, 1500, 9000):
        assert kron._annealed_wait(step) == pytest.approx(1 / schedule(step - 1).item())


def test_shampoo_without_momentum_agrees_with_pytorch_optimizer(foreach):
    shapes = [(5, 5), (5, 5), (4, 6), (3, 4, 2)]
    params, twins = make_params(shapes), make_params(shapes)
    settings = {"lr": 0.01, "betas": (0.0, 0.9), "weight_decay": 0}
    ours = optim.Shampoo(params, eps=0, damping=1e-14, precondition_frequency=3, foreach=foreach, **settings)
    theirs = field.ScalableShampoo(
        twins,
        start_preconditioning_step=3,
        preconditioning_compute_steps=3,
        graft_type=3,  # RMSProp
        shape_interpretation=False,
        nesterov=False,
        use_svd=True,
        diagonal_eps=0,
        matrix_eps=1e-14,
        **settings,
    )
    for step in range(12):
        theirs.param_groups[0]["lr"] = 0.01 * math.sqrt(1 - 0.9 ** (step + 1))  # its graft corrects no bias
        assert_close(train(ours, params, 1, step), train(theirs, twins, 1, step), 1e-9)


def test_shampoo_is_its_equations_on_torchs_adam(float64):
    (param,), probe = make_params([(3, 5)]), torch.zeros(3, 5)
    ours = optim.Shampoo([param], lr=0.1, weight_decay=0.2, precondition_frequency=1, damping=1e-3)
    adam, left, right = torch.optim.Adam([probe], lr=1), 0, 0

    def root(gram):
        damped = gram + 1e-3 * torch.linalg.matrix_norm(gram, 2) * torch.eye(len(gram))
        return torch.from_numpy(scipy.linalg.fractional_matrix_power(damped.numpy(), -0.25).real)

    for step in range(6):
        backward(ours, loss_of([param], step), [param])
        probe.zero_().grad = g = param.grad
        adam.step()
        left, right = 0.999 * left + 0.001 * g @ g.T, 0.999 * right + 0.001 * g.T @ g
        direction = root(left) @ adam.state[probe]["exp_avg"] @ root(right)
        expected = 0.98 * param - 0.1 * direction * probe.norm() / direction.norm()
        ours.step()
        assert_close(param, expected, 1e-9)
