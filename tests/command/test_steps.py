"""A contender in place of the script's optimizer, against plain loops that were written for that contender."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

from steepest import Contender, optim
from steepest.contenders.catalog import OPTIMIZERS
from steepest.contenders.tuning import Tuning
from steepest.report.code import recommended_code
from steepest.runners.command.inside.eval_mode import EvalMode
from steepest.runners.command.inside.steps import ContenderStep, RescaledStep
from steepest.runners.command.optimizers import USUAL_SCRIPT, resolve_replacement, with_yours

INPUTS = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
STEPS = 8


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))


def groups(model, lr, decay):
    return [
        {"params": [param for param in model.parameters() if param.ndim > 1], "lr": lr, "weight_decay": decay},
        {"params": [param for param in model.parameters() if param.ndim == 1], "lr": lr / 2, "weight_decay": 0.0},
    ]


def backward(model, scale=1.0):
    model.zero_grad()
    (scale * (loss := model(INPUTS).square().mean())).backward()
    return loss


def divert(optimizer, take_step):
    def step(_, *args, **kwargs):
        return take_step(*args, **kwargs)

    optimizer.step = step.__get__(optimizer)
    return take_step


def train(model, optimizer, schedule=None, steps=STEPS, scale=1.0):
    scheduler = schedule and schedule(optimizer)
    for _ in range(steps):
        backward(model, scale)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return model


def assert_same(model, expected, **tolerances):
    torch.testing.assert_close(list(model.parameters()), list(expected.parameters()), **tolerances)


def one_cycle(rate):
    return partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=[rate, rate / 2], total_steps=STEPS + 1)


@pytest.mark.parametrize(
    ("factory", "oracle"),
    [
        (None, torch.optim.AdamW),
        (optim.NAdam, partial(torch.optim.NAdam, decoupled_weight_decay=True)),
        (torch.optim.NAdam, partial(torch.optim.NAdam, decoupled_weight_decay=True)),
        (optim.Muon, optim.Muon),
    ],
)
def test_groups_schedule_momentum_and_decay_carry_over(factory, oracle):
    model, expected = network(), network()
    own = torch.optim.AdamW(groups(model, 0.01, 0.3))
    divert(
        own, ContenderStep(own, factory, {"lr": 0.03}, 0.01) if factory else RescaledStep(own, {"lr": 0.03}, 0.01).step
    )
    train(model, own, one_cycle(0.01))
    train(expected, oracle(groups(expected, 0.03, 0.1)), one_cycle(0.03))
    assert_same(model, expected)
    assert own.param_groups[0]["weight_decay"] == 0.3


@pytest.mark.parametrize("factory", [None, optim.Adam])
def test_a_rate_that_the_closure_writes_is_scaled_too(factory):
    def closure(model, optimizer, rate):
        optimizer.param_groups[0]["lr"] = rate
        return backward(model)

    model, expected = network(), network()
    own, oracle = torch.optim.Adam(model.parameters(), 0.01), torch.optim.Adam(expected.parameters())
    divert(
        own, ContenderStep(own, factory, {"lr": 0.03}, 0.01) if factory else RescaledStep(own, {"lr": 0.03}, 0.01).step
    )
    for step in range(1, 5):
        loss = own.step(closure=partial(closure, model, own, 0.01 / step))
        torch.testing.assert_close(loss, oracle.step(partial(closure, expected, oracle, 0.03 / step)))
        assert own.param_groups[0]["lr"] == 0.01 / step
    assert_same(model, expected)


@pytest.mark.parametrize("name", sorted(OPTIMIZERS.keys() - {"eve", "esgd", "schedulefree"}))
def test_every_rule_shrinks_the_weights_as_the_scripts_decay_does(name):
    builtin, model, expected = OPTIMIZERS[name], network(), network()
    own = torch.optim.AdamW(groups(model, 0.01, 0.3))
    divert(own, ContenderStep(own, getattr(optim, builtin.class_name), {"lr": 0.04, **builtin.preset}, 0.01))
    expected.load_state_dict(train(model, own, steps=1, scale=0).state_dict())  # SOAP's first step moves nothing
    train(model, own, steps=3, scale=0)
    train(expected, torch.optim.AdamW(groups(expected, 0.01, 0.3)), steps=3, scale=0)
    assert_same(model, expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("nesterov", [False, True])
def test_sgds_decay_counts_with_its_momentum(nesterov):
    model, expected = network(), network()
    script = partial(torch.optim.SGD, momentum=0.9, nesterov=nesterov)
    own = script(groups(model, 0.1, 1e-3))
    divert(own, ContenderStep(own, optim.Adam, {"lr": 0.001}, 0.1))
    train(model, own, steps=20, scale=0)
    train(expected, script(groups(expected, 0.1, 1e-3)), steps=20, scale=0)
    assert_same(model, expected, rtol=1e-4, atol=0)
    assert model[0].weight.norm() < 0.99 * network()[0].weight.norm()


def test_adams_penalty_stays_part_of_the_loss():
    model, expected = network(), network()
    own = torch.optim.Adam(groups(model, 0.01, 0.3))
    divert(own, ContenderStep(own, optim.RMSprop, {"lr": 0.003}, 0.01))
    assert_same(train(model, own), train(expected, torch.optim.RMSprop(groups(expected, 0.003, 0.3))))


@pytest.mark.parametrize("factory", [None, optim.Adam])
def test_a_decay_that_the_study_sets_is_decoupled_and_spares_what_the_script_spares(factory):
    model, expected, settings = network(), network(), {"lr": 0.03, "weight_decay": 0.5}
    own = torch.optim.Adam(groups(model, 0.01, 0.3))
    divert(own, ContenderStep(own, factory, settings, 0.01) if factory else RescaledStep(own, settings, 0.01).step)
    train(expected, torch.optim.AdamW(groups(expected, 0.03, 0.5)))
    assert_same(train(model, own), expected)


@pytest.mark.parametrize("fused", [False, True])
def test_loss_scaling_unscales_and_skips(fused):
    model, expected = network(), network()
    own = torch.optim.Adam(model.parameters(), 0.01, fused=fused)
    divert(own, ContenderStep(own, optim.SGD, {"lr": 0.1}, 0.01))
    scaler = torch.amp.GradScaler("cpu")
    for step in range(4):
        own.zero_grad()
        scaler.scale(model(INPUTS).square().mean() * (torch.inf if step == 1 else 1)).backward()
        scaler.step(own)
        scaler.update()
    assert_same(model, train(expected, torch.optim.SGD(expected.parameters(), 0.1), steps=3))


def test_the_script_can_roll_back_to_its_own_checkpoint():
    model = network()
    own = torch.optim.AdamW(model.parameters(), 0.01)
    fresh = copy.deepcopy((model.state_dict(), own.state_dict()))
    divert(own, ContenderStep(own, optim.SGD, {"lr": 0.1, "momentum": 0.9}, 0.01))
    saved = copy.deepcopy((train(model, own, steps=3).state_dict(), own.state_dict()))
    expected = copy.deepcopy(train(model, own, steps=3))
    for (weights, state), steps in (saved, 3), (fresh, 6):
        model.load_state_dict(weights)
        own.load_state_dict(state)
        assert_same(train(model, own, steps=steps), expected, rtol=0, atol=0)


def test_a_layer_that_is_thawed_later_is_trained_and_hooks_are_called():
    model, expected, calls = network(), network(), []
    own, oracle = torch.optim.Adam(model[4].parameters(), 0.01), torch.optim.SGD(expected[4].parameters(), 0.1)
    own.register_step_post_hook(lambda optimizer, *_: calls.append(optimizer))
    divert(own, ContenderStep(own, optim.SGD, {"lr": 0.1}, 0.01))
    for net, optimizer, rate in (model, own, 0.001), (expected, oracle, 0.01):
        train(net, optimizer)
        optimizer.add_param_group({"params": net[0].parameters(), "lr": rate})
        train(net, optimizer)
    assert_same(model, expected)
    assert calls == [own] * 2 * STEPS


def test_the_averaged_weights_are_what_is_evaluated_saved_and_loaded(monkeypatch):
    schedulefree = pytest.importorskip("schedulefree")
    expected = network()
    oracle = schedulefree.AdamWScheduleFree(groups(expected, 0.03, 0.1))
    oracle.train()
    training = copy.deepcopy(train(expected, oracle))
    oracle.eval()

    for method in "train", "state_dict", "load_state_dict":
        monkeypatch.setattr(nn.Module, method, getattr(nn.Module, method))
    model = network()
    own = torch.optim.AdamW(groups(model, 0.01, 0.3))
    contender = divert(own, ContenderStep(own, optim.ScheduleFreeAdamW, {"lr": 0.03}, 0.01)).contender
    EvalMode([own], swaps_weights=True).contenders.append(contender)
    train(model, own)
    model[0].eval()  # as for a frozen layer
    copy.deepcopy(model).eval()
    assert_same(model, training)
    assert_same(model.eval(), expected)
    assert_same(model.train(), training)
    best = model.state_dict()
    assert_same(model, training)
    train(model, own).load_state_dict(best)
    assert_same(model.eval(), expected)


def test_a_contenders_own_decay_stays():
    model, expected = network(), network()
    own = torch.optim.AdamW(groups(model, 0.01, 0.3))
    divert(own, ContenderStep(own, optim.Adam, {"lr": 0.03, "weight_decay": 0.5}, 0.01, has_own_decay=True))
    assert_same(train(model, own), train(expected, torch.optim.Adam(groups(expected, 0.03, 0.5))))


@pytest.mark.parametrize("name", ["nesterov", "nadam", "prodigy", "lamb", "muon", "schedulefree"])
def test_the_reports_lines_train_as_the_study_did(name):
    script = USUAL_SCRIPT | {"factory": "torch.optim.AdamW", "place": "train.py, line 1", "rate": 0.01, "decay": 0.3}
    resolved = resolve_replacement(Contender(name, name), Tuning(), script)
    model, expected, settings = network(), network(), resolved.fixed | {"lr": 0.04}
    own = torch.optim.AdamW(groups(model, 0.01, 0.3))
    divert(own, ContenderStep(own, resolved.recipe.factory, settings, 0.01))
    lines = recommended_code(resolved.facts, settings, None)
    assert "by 4: 0.01 becomes 0.04" in lines
    assert "by 0.25: 0.3 becomes 0.075" in lines
    exec(lines, edited := {"groups": groups(expected, 0.04, 0.075)})
    assert_same(train(model, own), train(expected, edited["optimizer"]))


@pytest.mark.parametrize("momenta", [{"betas": [0.9, 0.95]}, {"momentum": 0.9}])
def test_yours_gets_the_same_knobs_and_untouched_none(momenta):
    script, tuning = USUAL_SCRIPT | {"rate": 0.02, "momenta": momenta}, Tuning(tune=["lr", "momentum", "weight_decay"])
    yours, untouched = (resolve_replacement(contender, tuning, script) for contender in with_yours(["untouched"]))
    assert (yours.start_rate, set(yours.space)) == (0.02, {"weight_decay", *momenta})
    assert (untouched.start_rate, untouched.space, untouched.fixed) == (None, {}, {"lr": 0.02})


def test_untouched_takes_part_only_if_it_is_named():
    assert [contender.name for contender in with_yours(["muon"])] == ["yours", "muon"]


def test_a_function_that_takes_no_decay_can_be_given_the_studys():
    def own(params, lr=0.1):
        return torch.optim.AdamW(params, lr, weight_decay=0.3)

    resolved = resolve_replacement(Contender("own", own), Tuning(weight_decay=0.1))
    assert (resolved.fixed, resolved.facts.decoupled) == ({"weight_decay": 0.1}, True)
