"""Every rule through the contract of torch.optim.Optimizer."""

import copy
import functools
import io
import pickle

import pytest
import torch
from optim_catalog import (
    MATRIX,
    PATHS,
    RULES,
    assert_close,
    assert_equal,
    backward,
    loss_of,
    make_params,
    on_path,
    params_of,
    train,
    trajectory,
    values,
)
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.optim import lr_scheduler

SHAPES = [(3, 3), (5,)]


# The slow paths share all but the arithmetic with the fused one, so only one test takes every rule through them.
ARITHMETIC = "test_agrees_with_the_tensor_path_in_double_precision"
ON_SLOW_PATHS = (
    "test_resumes_exactly",
    "test_schedulers_set_the_rate",
    "test_leaves_all_else_as_it_was_and_tells_autograd",
)
ONE_OF_EACH_KIND = ("momentum", "NAdam", "LAMB", "Muon")


def pytest_generate_tests(metafunc):
    test, cases = metafunc.function.__name__, []
    for path in PATHS:
        (label,), marks = ((path,), ()) if isinstance(path, str) else (path.values, path.marks)
        if label in ("foreach", "triton") and test != ARITHMETIC:
            names = ONE_OF_EACH_KIND if test in ON_SLOW_PATHS else ()
        else:  # torch.compile sees only `step`, which all but Eve inherit.
            names = (*ONE_OF_EACH_KIND, "Eve") if test == "test_steps_inside_torch_compile" else RULES
        cases += [pytest.param(name, label, marks=marks) for name in names]
    metafunc.parametrize(("name", "path"), cases)


@pytest.fixture
def build(name, path):
    with on_path(path) as options:
        yield functools.partial(RULES[name], **options)


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_agrees_with_the_tensor_path_in_double_precision(build, name):
    """With decay, and against a reference that no kernel had a part in."""
    params = make_params(SHAPES)
    exact = [torch.nn.Parameter(param.detach().double()) for param in params]
    optimizer, reference = build(params, weight_decay=0.1), RULES[name](exact, weight_decay=0.1, foreach=True)
    if name == "ESGD":  # its probes are drawn in the parameters' precision
        exact = make_params(SHAPES)
        reference = RULES[name](exact, weight_decay=0.1, foreach=True)
    tolerance = 2e-5 if name in MATRIX else 2e-6
    if params[0].is_cuda and name in ("Muon", "NorMuon", "Scion"):  # which iterate in bf16 there
        tolerance = 5e-3
    start = values(params)
    for step in range(4):
        loss = backward(optimizer, loss_of(params, step), params)
        backward(reference, loss_of(exact, step), exact)
        if name != "ESGD":
            for param, twin in zip(params, exact, strict=True):
                twin.grad = param.grad.double()
        optimizer.step(lambda loss=loss: loss)
        reference.step(lambda loss=loss: loss)
    assert_close(values(params), [twin.float() for twin in values(exact)], tolerance)
    assert not any(map(torch.equal, params, start))


def test_groups_have_their_own_hyperparameters(build, name):
    params = make_params([(3, 3), (5,), (2,)])
    optimizer = build([{"params": params[:1], "weight_decay": 0.5}, {"params": params[1:2]}])
    optimizer.add_param_group({"params": params[2:]})
    optimizer.param_groups[2]["lr"] = 0.0
    start = values(params)
    decayed, plain, frozen = train(optimizer, params, 3)
    assert torch.equal(frozen, start[2])
    assert not torch.equal(plain, start[1])
    if name not in ("Eve", "Prodigy"):  # their rate depends on all groups
        assert_equal(decayed, trajectory(build, 3, SHAPES, weight_decay=0.5)[0])
        assert_equal(plain, trajectory(build, 3, SHAPES)[1])


def test_maximize_climbs_the_negated_loss(build):
    params = make_params(SHAPES)
    optimizer = build(params, maximize=True, weight_decay=0.1)
    for step in range(3):
        loss = backward(optimizer, -loss_of(params, step), params)
        optimizer.step(lambda loss=loss: loss)
    assert_equal(values(params), trajectory(build, 3, SHAPES, weight_decay=0.1))


def test_closure_and_hooks_run_once_in_order(build):
    params = make_params(SHAPES)
    optimizer = build(params)
    events = []

    def closure():
        events.append("closure")
        return backward(optimizer, loss_of(params, 0), params)

    optimizer.register_step_pre_hook(lambda *_: events.append("before"))
    optimizer.register_step_post_hook(lambda *_: events.append("after"))
    optimizer.register_state_dict_post_hook(lambda _, saved: saved | {"note": 1})
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: events.append((saved["note"], len(saved["state"]))))
    optimizer.register_load_state_dict_post_hook(lambda loaded: events.append(len(loaded.state)))
    expected = loss_of(params, 0).detach()
    with torch.no_grad():
        assert optimizer.step(closure=closure) == expected
    stateful = len(optimizer.state)
    optimizer.load_state_dict(optimizer.state_dict())
    assert events == ["before", "closure", "after", (1, stateful), stateful]
    optimizer.zero_grad(set_to_none=False)
    assert not any(param.grad.any() for param in params)
    optimizer.zero_grad()
    assert all(param.grad is None for param in params)


@pytest.mark.filterwarnings("error:Detected call of", "error:Seems like")
def test_schedulers_set_the_rate(build):
    params, by_hand = make_params(SHAPES), make_params(SHAPES)
    scheduled, manual = build(params, lr=torch.tensor(2**-6)), build(by_hand, lr=2**-6)
    scheduler = lr_scheduler.ExponentialLR(scheduled, 0.5)
    for step in range(3):
        train(scheduled, params, 1, step)
        scheduler.step()
        train(manual, by_hand, 1, step)
        manual.param_groups[0]["lr"] /= 2
    assert_equal(params, by_hand)
    assert not torch.equal(params[0], trajectory(build, 3, SHAPES, lr=2**-6)[0])


def test_grad_scaler_unscales_and_skips_overflows(build, name):
    params = make_params(SHAPES)
    optimizer = build(params)
    scaler = torch.amp.GradScaler(params[0].device.type, init_scale=1024)
    for step, factor in [(0, 1), (1, torch.inf), (1, 1)]:
        loss = loss_of(params, step)
        backward(optimizer, scaler.scale(loss * factor), params)
        scaler.step(optimizer, **({"loss": loss} if name == "Eve" else {}))
        scaler.update()
    assert scaler.get_scale() == 512
    assert_equal(values(params), trajectory(build, 2, SHAPES))


def test_copies_go_on_independently(build):
    params = make_params(SHAPES)
    optimizer = build(params)
    train(optimizer, params, 2)
    optimizer.zero_grad()
    copies = [copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))]
    expected = train(optimizer, params, 2, start=2)
    for twin in copies:
        assert_equal(train(twin, params_of(twin), 2, start=2), expected)
    assert_equal(values(params), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_resumes_exactly(build, dtype):
    params = make_params(SHAPES, dtype)
    optimizer = build(params, weight_decay=0.1)
    train(optimizer, params, 2)
    weights, state = through_a_file((values(params), optimizer.state_dict()))
    resumed = build([torch.nn.Parameter(weight) for weight in weights], lr=0.123)
    resumed.load_state_dict(state)
    assert_equal(train(resumed, params_of(resumed), 2, start=2), train(optimizer, params, 2, start=2))
    assert_equal(resumed.state_dict()["state"], optimizer.state_dict()["state"])
    assert {value.dtype for own in resumed.state.values() for value in own.values()} <= {torch.float32}


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_resumes_exactly_through_torch_distributed_checkpoint(build, tmp_path):
    """That loader fills only the state that one step with no gradient and no learning rate makes."""
    model = torch.nn.ParameterList(make_params(SHAPES))
    optimizer = build(model.named_parameters(), weight_decay=0.1)
    train(optimizer, list(model), 5)
    optimizer.zero_grad()
    twin = copy.deepcopy(model)
    resumed = build(twin.named_parameters())
    checkpoint.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path)
    checkpoint.load(state := get_optimizer_state_dict(twin, resumed), checkpoint_id=tmp_path)
    set_optimizer_state_dict(twin, resumed, state, options=StateDictOptions(strict=bool(optimizer.state)))
    assert_equal(resumed.state_dict()["state"], optimizer.state_dict()["state"])
    assert_equal(train(resumed, list(twin), 3, start=5), train(optimizer, list(model), 3, start=5))


def test_steps_inside_torch_compile(build):
    params = make_params(SHAPES)
    optimizer = build(params)
    torch.compiler.reset()

    @torch.compile(backend="eager")
    def step_and_measure(loss):
        before = params[0].detach() * 1
        optimizer.step(lambda: loss)
        optimizer.zero_grad()
        return params[0].detach() - before

    for step in range(3):
        before = params[0].detach().clone()
        moved = step_and_measure(backward(optimizer, loss_of(params, step), params).detach())
        assert_equal(moved, params[0].detach() - before)
    assert_equal(values(params), trajectory(build, 3, SHAPES))


def test_leaves_all_else_as_it_was_and_tells_autograd(build):
    params = make_params(SHAPES)
    optimizer = build(params, weight_decay=0.1)
    train(optimizer, params, 1)
    loss = backward(optimizer, loss_of(params, 1), params)
    grads, random_state = values(param.grad for param in params), torch.get_rng_state()
    stale = [param.square().sum() for param in params]
    optimizer.step(lambda: loss)
    assert_equal([param.grad for param in params], grads)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.is_grad_enabled()
    for value in stale:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            value.backward()
