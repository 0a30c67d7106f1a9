"""Where torch.optim has the class: its arguments, its trajectory and its checkpoints."""

import collections
import copy
import inspect
import io

import numpy as np
import pytest
import torch
from optim_catalog import assert_close, make_params, noise, train, trajectory

from steepest import optim
from steepest.optim.engine import program

SETTINGS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.8, "nesterov": True, "maximize": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "weight_decay": 0.1}),
    ("Adadelta", {}),
    ("Adadelta", {"rho": 0.95, "eps": 1e-3, "weight_decay": 0.1}),
    ("RMSprop", {}),
    ("RMSprop", {"centered": True, "momentum": 0.5, "alpha": 0.9, "weight_decay": 0.1}),
    ("Adam", {}),
    ("Adam", {"amsgrad": True, "betas": (0.8, 0.7), "weight_decay": 0.1, "maximize": True}),
    ("Adam", {"lr": np.float64(0.01), "weight_decay": np.float64(0.1), "decoupled_weight_decay": True}),
    ("AdamW", {}),
    ("Adamax", {}),
    ("Adamax", {"betas": (0.5, 0.9), "eps": 0.1, "weight_decay": 0.1}),
    ("NAdam", {}),
    ("NAdam", {"momentum_decay": 0.1, "weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("RAdam", {}),
    ("RAdam", {"betas": (0.9, 0.6), "weight_decay": 0.1}),
    ("Adafactor", {}),
    ("Adafactor", {"lr": 0.5, "eps": (0.5, 2.0), "d": 1.1, "weight_decay": 0.1, "maximize": True}),
]
NAMES = sorted({name for name, _ in SETTINGS})


@pytest.mark.parametrize("name", [*NAMES, "Muon"])
def test_takes_torchs_arguments_with_its_defaults(name):
    def arguments(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters]

    theirs = arguments(torch.optim)
    assert arguments(optim)[: len(theirs)] == theirs
    params = make_params([(2, 2)])
    assert getattr(torch.optim, name)(params).defaults.items() <= getattr(optim, name)(params).defaults.items()


@pytest.mark.parametrize("foreach", [None, True])
@pytest.mark.parametrize(("name", "settings"), SETTINGS)
def test_follows_torchs_trajectory(name, settings, foreach, float64):
    expected = trajectory(getattr(torch.optim, name), 25, **settings)
    assert_close(trajectory(getattr(optim, name), 25, foreach=foreach, **settings), expected, 1e-11)


@pytest.mark.parametrize("name", NAMES)
def test_follows_torchs_trajectory_in_single_precision(name):
    shapes = [(130, 131), (3,)]
    assert_close(trajectory(getattr(optim, name), 8, shapes), trajectory(getattr(torch.optim, name), 8, shapes), 1e-5)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "Adafactor"])
def test_complex_parameters_follow_torch(name, float64):
    expected = trajectory(getattr(torch.optim, name), dtype=torch.complex128)
    for foreach in (None, True):
        assert_close(trajectory(getattr(optim, name), dtype=torch.complex128, foreach=foreach), expected, 1e-12)


@pytest.mark.parametrize(("saver", "loader"), [(torch.optim, optim), (optim, torch.optim)])
@pytest.mark.parametrize(("name", "settings"), SETTINGS)
def test_checkpoints_load_both_ways(name, settings, saver, loader, float64):
    params = make_params()
    first = getattr(saver, name)(params, **settings)
    train(first, params, 4)
    second = getattr(loader, name)(params)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    assert_close(train(second, params, 4, start=4), trajectory(getattr(torch.optim, name), 8, **settings), 1e-11)


@pytest.mark.parametrize(("name", "settings"), SETTINGS)
def test_state_has_torchs_keys_shapes_and_dtypes(name, settings):
    def described(module):
        params = make_params()
        optimizer = getattr(module, name)(params, **settings)
        train(optimizer, params, 1)
        state = optimizer.state_dict()["state"]
        return {i: {key: (value.shape, value.dtype) for key, value in own.items()} for i, own in state.items()}

    assert described(optim) == described(torch.optim)


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adam", "AdamW"])
def test_fused_checkpoints_load_both_ways(name):
    params = make_params()
    previous = None
    for part, module in enumerate([torch.optim, optim, torch.optim]):
        optimizer = getattr(module, name)(params, fused=True)
        if previous:
            optimizer.load_state_dict(previous.state_dict())
        result, previous = train(optimizer, params, 2, start=2 * part), optimizer
    assert_close(result, trajectory(getattr(torch.optim, name)))


@pytest.mark.parametrize("settings", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 7}])
def test_muon_follows_torch_to_bf16_precision(settings):
    shapes = [(8, 40), (40, 8), (12, 12), (128, 160)]
    params = make_params(shapes)
    start = [param.detach().clone() for param in params]
    previous = None
    for part, module in enumerate([optim, torch.optim, optim]):
        optimizer = module.Muon(params, **settings)
        if previous:
            optimizer.load_state_dict(previous.state_dict())
        result, previous = train(optimizer, params, 2 if module is optim else 1, start=[0, 2, 3][part]), optimizer
    for ours, theirs, origin in zip(result, trajectory(torch.optim.Muon, 5, shapes, **settings), start, strict=True):
        assert (ours - theirs).norm() < 0.04 * (theirs - origin).norm()


@pytest.mark.parametrize(
    ("name", "settings"), [("SGD", {}), ("SGD", {"momentum": 0.9}), ("Adagrad", {"lr_decay": 0.1})]
)
def test_sparse_gradients_follow_torch(name, settings):
    def run(module):
        table = torch.nn.Embedding.from_pretrained(noise((20, 3), 0), freeze=False, sparse=True)
        optimizer = getattr(module, name)(table.parameters(), lr=0.1, **settings)
        for step in range(4):
            optimizer.zero_grad()
            table(torch.tensor([1, 1, step, 7])).square().sum().backward()
            optimizer.step()
        return table.weight

    assert_close(run(optim), run(torch.optim))


def test_a_sparse_gradient_touches_only_its_rows_beside_a_dense_one():
    table, bias = torch.zeros(3, 2), torch.zeros(2)
    optimizer = optim.Adagrad([table, bias], lr=1, eps=0)  # A row that was stepped without a gradient would be 0/0.
    table.grad, bias.grad = torch.tensor([[0.0, 0], [2, -3], [0, 0]]).to_sparse(1), torch.ones(2)
    optimizer.step()
    assert (table.tolist(), bias.tolist()) == ([[0, 0], [-1, 1], [0, 0]], [-1, -1])
    assert [state["step"] for state in optimizer.state.values()] == [1, 1]


def test_a_gradient_that_turns_sparse_touches_only_its_rows():
    table = torch.zeros(2, 1)
    optimizer, table.grad = optim.SGD([table], lr=1), torch.ones(2, 1)
    optimizer.step()
    optimizer.param_groups[0]["lr"] = torch.inf  # A row that was stepped without a gradient would take inf × 0.
    table.grad = torch.tensor([[0.0], [1]]).to_sparse(1)
    optimizer.step()
    assert table.tolist() == [[-1], [-torch.inf]]


@pytest.mark.parametrize("name", [name for name in NAMES if name != "Adafactor"])
def test_differentiable_steps_have_the_derivative_of_finite_differences(name, float64):
    def two_steps(start, grad, lr):
        param = start.clone()
        optimizer = getattr(optim, name)([param], lr=lr, differentiable=True)
        for factor in (1.0, -0.3):
            param.grad = grad * factor
            optimizer.step()
        return param

    inputs = [tensor.requires_grad_() for tensor in (noise(3, 0), noise(3, 1), torch.tensor(0.1))]
    assert two_steps(*inputs).requires_grad
    assert torch.autograd.gradcheck(two_steps, inputs)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("SGD", {"lr": -1}, "Invalid learning rate"),
        ("SGD", {"lr": float("nan")}, "Invalid learning rate"),
        ("SGD", {"nesterov": True}, "Nesterov momentum requires"),
        ("Adam", {"betas": (0.9, 1.0)}, "Invalid beta parameter at index 1"),
        ("Adam", {"lr": torch.ones(2)}, "one element"),
        ("AdamW", {"weight_decay": -1}, "Invalid weight_decay"),
        ("Adadelta", {"rho": 2}, "Invalid rho"),
        ("AdaBound", {"gamma": 0}, r"Invalid gamma: 0 is not in \(0, 1\]"),
        ("Adafactor", {"eps": (None, -1)}, "Invalid epsilon"),
        ("AAdam", {"variant": "new"}, "Invalid variant"),
        ("Muon", {"adjust_lr_fn": "other"}, "Invalid adjust_lr_fn"),
        ("LAMB", {"capturable": True}, "capturable"),
    ],
)
def test_bad_hyperparameters_are_named_in_the_defaults_or_a_group(name, settings, message):
    with pytest.raises(ValueError, match=message):
        getattr(optim, name)(make_params(), **settings)
    with pytest.raises(ValueError, match=message):
        getattr(optim, name)([{"params": make_params(), **settings}])


def test_a_misspelt_argument_is_refused():
    with pytest.raises(TypeError, match="Lion got an unexpected keyword argument 'weight_decy'"):
        optim.Lion(make_params(), weight_decy=0.1)


@pytest.mark.parametrize("sequence", [collections.UserList, np.array, torch.tensor])
@pytest.mark.parametrize(("name", "key"), [("Adam", "betas"), ("NAdam", "betas"), ("Adafactor", "eps")])
def test_pairs_may_be_any_sequence_as_configuration_libraries_give_them(name, key, sequence):
    build, pair = getattr(optim, name), (0.5, 0.75)
    expected = trajectory(getattr(torch.optim, name), **{key: pair})
    for place in ("defaults", "group", "later"):
        program._traced.cache_clear()
        params, setting = make_params(), {key: sequence(pair)}
        optimizer = build(params, **setting) if place == "defaults" else build([{"params": params, **setting}])
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        if place == "later":
            optimizer.param_groups[0].update(setting)
        assert_close(train(optimizer, params, 6), expected)


@pytest.mark.parametrize("shape", [(4, 16), (16, 4)])
def test_muons_unclamped_scale_is_the_root_of_the_aspect_ratio(shape):
    (start,) = make_params([shape])
    original, unclamped = (
        trajectory(optim.Muon, 1, [shape], lr=1, weight_decay=0, adjust_lr_fn=scale)[0] - start
        for scale in ("original", "spectral_unclamped")
    )
    assert_close(unclamped, original * (0.5 if shape == (4, 16) else 1))
