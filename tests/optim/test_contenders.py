"""Built-in names resolve without torch, and to just what their classes would give."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch import nn

import steepest
from steepest import Contender, optim
from steepest.contenders import builtin_defaults, decay
from steepest.contenders.catalog import OPTIMIZERS
from steepest.contenders.resolved import resolve_for_own_loop
from steepest.contenders.tuning import KNOBS, Tuning

TUNINGS = [Tuning(), Tuning(searches=False), Tuning(tune=KNOBS), Tuning(lr=(1e-3, 1), weight_decay=0.1)]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_name_that_is_looked_up_resolves_as_its_class_does_when_built(name):
    by_name = Contender(name, name)
    for tuning in TUNINGS:
        looked_up = resolve_for_own_loop(by_name, tuning)
        built = resolve_for_own_loop(replace(by_name, fixed={"maximize": False}), tuning)
        del built.fixed["maximize"], built.facts.fixed["maximize"]
        assert replace(looked_up, recipe=None) == replace(built, recipe=None)
        assert replace(looked_up.recipe, factory=None) == replace(built.recipe, factory=None)
    model = nn.Linear(2, 2)
    assert type(looked_up.recipe.build(model, looked_up.usual_settings)) is by_name.factory


def test_the_table_names_each_class_and_all_its_defaults():
    assert builtin_defaults.DEFAULTS.keys() == {builtin.class_name for builtin in OPTIMIZERS.values()}
    for name, defaults in builtin_defaults.DEFAULTS.items():
        kind = getattr(optim, name)
        assert defaults.items() <= kind([nn.Parameter(torch.ones(2, 2))]).defaults.items()


def test_names_resolve_without_torch():
    code = (
        "import sys; from steepest.contenders import contender, resolved, tuning\n"
        "for one in contender.gather('all'): resolved.resolve_for_own_loop(one, tuning.Tuning(weight_decay=0.1))\n"
        "sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def with_switch(switch, value):
    class Adamish(torch.optim.SGD):
        def __init__(self, params, lr=0.1, weight_decay=0.0):
            super().__init__([{"params": params, switch: value}], lr=lr, weight_decay=weight_decay)

    return Adamish


def shrunk_by(optimizer):
    (weight,) = optimizer.param_groups[0]["params"]
    weight.data.fill_(1)
    weight.grad = torch.zeros(1)
    optimizer.step()
    return weight.item()


@pytest.mark.parametrize("switch", decay.SWITCHES)
def test_a_librarys_switch_is_read_as_one_and_never_as_an_amount(switch):
    optimizer = steepest.decoupled(with_switch(switch, True))([nn.Parameter(torch.ones(1))], weight_decay=0.01)
    assert shrunk_by(optimizer) == pytest.approx(0.999)
    assert decay.decay_form(optimizer, optimizer.param_groups[0]) == "decoupled"
    assert decay.decoupling_switches({switch: False}, {"weight_decay", switch}, False) == {switch: True}


@pytest.mark.parametrize(("saved", "left"), [(0.5, 0.95), (True, 0.999)])
def test_a_checkpoint_of_release_0_2_keeps_its_decoupled_decay(saved, left):
    """There the amount was the group's `decoupled_decay`, unless the class had put its switch there."""
    old = torch.optim.SGD([{"params": [nn.Parameter(torch.ones(1))], "decoupled_decay": saved}], lr=0.1)
    optimizer = steepest.decoupled(torch.optim.SGD)([nn.Parameter(torch.ones(1))], lr=0.1, weight_decay=0.01)
    optimizer.load_state_dict(old.state_dict())
    assert shrunk_by(optimizer) == pytest.approx(left)
