"""Checkpoints that a release wrote must go on loading and training as they did.

checkpoints-0.1.pt is never rewritten. A release that adds a rule or changes the state adds a file of its own:
`python tests/optim/test_saved_checkpoints.py VERSION`.
"""

import copy
import sys
from pathlib import Path

import pytest
import torch
from optim_catalog import RULES, assert_close, backward, values

FILES = sorted(Path(__file__).parent.glob("checkpoints-*.pt"))
# These now follow their authors' code, so from an older checkpoint their steps differ by up to this share.
CHANGED_IN_0_3 = {"KLSOAP": 1e-3, "Kron": 1e-4, "NAdamW": 0.5, "cautious": 1}
DTYPES = (torch.float32, torch.bfloat16)


def train(optimizer, params, steps):
    """On a loss that depends on no random stream."""
    for _ in range(steps):
        loss = backward(optimizer, sum(param.float().cosh().sum() for param in params), params)
        optimizer.step(lambda loss=loss: loss)
    return values(params)


def record(name):
    params = [torch.linspace(-1, 2, 4).view(2, 2).to(dtype).requires_grad_() for dtype in DTYPES]
    optimizer = RULES[name](params, weight_decay=0.1)
    weights = train(optimizer, params, 4)
    state = copy.deepcopy(optimizer.state_dict())
    return {"weights": weights, "optimizer": state, "after": train(optimizer, params, 2)}


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_training_goes_on_from_a_released_checkpoint(file):
    for name, saved in torch.load(file, weights_only=True).items():
        params = [weight.clone().requires_grad_() for weight in saved["weights"]]
        optimizer = RULES[name](params)
        optimizer.load_state_dict(saved["optimizer"])
        single, half = train(optimizer, params, 2)
        if name in CHANGED_IN_0_3 and file.stem < "checkpoints-0.3":
            moved = torch.dist(saved["after"][0], saved["weights"][0])
            assert torch.dist(single, saved["after"][0]) < CHANGED_IN_0_3[name] * moved
            continue
        assert_close({name: single}, {name: saved["after"][0]})
        assert_close({name: half}, {name: saved["after"][1]}, 2**-7)


def test_nadam_with_decoupled_decay_goes_on_exactly_from_the_nadamw_of_release_0_2():
    saved = torch.load(Path(__file__).with_name("checkpoints-0.2.pt"), weights_only=True)["NAdamW"]
    params = [weight.requires_grad_() for weight in saved["weights"]]
    optimizer = RULES["NAdam"](params, decoupled_weight_decay=True)
    optimizer.load_state_dict(saved["optimizer"])
    assert_close(train(optimizer, params, 2)[0], saved["after"][0])


@pytest.mark.parametrize(("name", "added"), [("MARS", "optimize_1d"), ("NorMuon", "adjust_lr_fn")])
def test_an_optimizer_that_release_0_2_pickled_whole_gets_the_options_added_since(name, added):
    optimizer = RULES[name]([torch.ones(2, 2)])
    del optimizer.defaults[added], optimizer.param_groups[0][added]
    assert copy.deepcopy(optimizer).param_groups[0][added] in (True, "match_rms_adamw")


def test_a_schedule_free_optimizer_that_release_0_1_pickled_whole_steps():
    optimizer = RULES["ScheduleFreeAdamW"]([torch.ones(2, 2, requires_grad=True)])
    for group in optimizer.defaults, optimizer.param_groups[0]:
        del group["r"], group["weight_lr_power"]
    loaded = copy.deepcopy(optimizer)
    assert (train(loaded, loaded.param_groups[0]["params"], 1)[0] < 1).all()


def test_soap_goes_on_from_a_first_step_that_made_no_moments():
    """Those of releases 0.1 and 0.2 made none."""
    params, twins = ([torch.linspace(-1, 2, 4).view(shape).requires_grad_() for shape in [(2, 2), 4]] for _ in "ab")
    saver, loader = RULES["SOAP"](params), RULES["SOAP"](twins)
    train(saver, params, 1)
    saved = copy.deepcopy(saver.state_dict())
    for state in saved["state"].values():
        del state["exp_avg"], state["exp_avg_sq"]
    loader.load_state_dict(saved)
    assert_close(train(loader, twins, 2), train(saver, params, 2))


def test_every_rule_has_a_checkpoint():
    assert {name for file in FILES for name in torch.load(file, weights_only=True)} == set(RULES)


if __name__ == "__main__":
    torch.save({name: record(name) for name in RULES}, Path(__file__).with_name(f"checkpoints-{sys.argv[1]}.pt"))
