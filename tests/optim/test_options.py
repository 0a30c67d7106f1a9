"""An option that is accepted acts."""

import inspect
import re

import pytest
import torch
from optim_catalog import CLASSES, RULES, assert_close, make_params, noise, train, values

from steepest import optim

WITHOUT_MOMENTUM = {"SGD", "Adagrad", "Adadelta", "RMSprop", "SCAdagrad", "SCRMSprop", "ESGD", "Adafactor"}
WITHOUT_MOMENTUM |= {"ScheduleFreeAdamW"}
# Values that matter within a few steps, where half or twice the default would not.
VALUES = {
    "adjust_lr_fn": "match_rms_adamw",
    "variant": "revised",
    "max_precondition_dim": 3,
    "precondition_frequency": 3,
    "growth_rate": 1.0,
    "beta3": 0.5,
    "final_lr": 1e-6,
    "gamma": 0.5,
    "eps": 1.0,
    "c": 1.0,
    "seed": 1,
}
# These choose a path, not a result; or need other options, as a momentum for Nesterov's.
ELSEWHERE = {"foreach", "fused", "capturable", "differentiable", "params", "options", "dampening", "synchronize"}
ELSEWHERE |= {("SGD", "nesterov"), ("Adafactor", "eps"), ("Prodigy", "safeguard_warmup")}


def another(name, value):
    if value == "match_rms_adamw":
        return "original"
    if name in VALUES:
        return VALUES[name]
    if isinstance(value, tuple):
        return tuple(part / 2 for part in value)
    if isinstance(value, bool):
        return not value
    return (
        value + 2
        if isinstance(value, int) and name in ("ns_steps", "warmup_steps", "probe_every")
        else value / 2 or 0.5
    )


@pytest.mark.parametrize("name", CLASSES)
def test_a_docstring_names_each_argument_and_no_other(name):
    entries = re.findall(r"^    (\S[^:]*):", inspect.getdoc(CLASSES[name]).partition("\nArgs:")[2], re.MULTILINE)
    assert set(re.findall(r"\w+", " ".join(entries))) == set(inspect.signature(CLASSES[name]).parameters)


@pytest.mark.parametrize("name", CLASSES)
def test_every_option_of_a_later_group_acts_or_is_refused(name, float64):
    def run(**options):
        params = make_params([(2,), (4, 4), (3,), (3, 4)])
        named = list(zip(["a", "b.weight", "c", "head.weight"], params, strict=True))
        shared = {"weight_decay": 0.1} | ({"betas": (0.5, 0.1)} if name in ("Adam", "AdamW", "AdaBound") else {})
        optimizer = RULES[name]([{"params": named[:1]}, {"params": named[1:], **options}], foreach=True, **shared)
        return torch.cat([value.flatten() for value in train(optimizer, params, 13)]), optimizer.defaults

    plain, defaults = run()
    for option in {*inspect.signature(CLASSES[name]).parameters, "decoupled_weight_decay"} & defaults.keys():
        if option in ELSEWHERE or (name, option) in ELSEWHERE:
            continue
        try:
            changed, _ = run(**{option: another(option, defaults[option])})
        except ValueError as error:
            assert option in str(error)  # noqa: PT017
        else:
            assert not torch.equal(changed, plain), option


def test_prodigys_groups_share_one_estimate():
    params = make_params()
    optimizer = optim.Prodigy([{"params": params[:1], "d0": 1e-3}, {"params": params[1:2]}])
    assert [group["d"] for group in optimizer.param_groups] == [1e-3, 1e-3]
    train(optimizer, params[:2], 20)
    optimizer.add_param_group({"params": params[2:]})
    (d,) = {group["d"] for group in optimizer.param_groups}
    assert d > 1e-3


@pytest.mark.parametrize("name", sorted(RULES.keys() - WITHOUT_MOMENTUM - {"cautious"}))
def test_a_cautious_step_is_the_plain_one_masked_and_rescaled(name, float64):
    params, twins = make_params([(4, 4), (9,)]), make_params([(4, 4), (9,)])
    plain = RULES[name](params, weight_decay=0, foreach=True)
    cautious = RULES[name](twins, weight_decay=0, foreach=True, cautious=True)
    masked = 0
    for step in range(8):
        start = values(params)
        for twin, param in zip(twins, params, strict=True):
            twin.data.copy_(param)
            twin.grad = param.grad = noise(param.shape, step)
        plain.step(lambda: 1.0)
        cautious.step(lambda: 1.0)
        for before, param, twin in zip(start, params, twins, strict=True):
            mask = (before - param) * param.grad > 0
            assert_close(twin, before - (before - param) * mask * mask.numel() / mask.sum().clamp(min=1), 1e-12)
            masked += int(((before != param) & ~mask).sum())
    assert masked


def test_caution_lengthens_a_step_at_most_a_thousandfold():
    table = torch.zeros(5000, 2)
    table.grad = torch.zeros(5000, 2).index_fill_(0, torch.tensor(0), 1)
    optim.AdamW([table], lr=1e-3, cautious=True).step()
    assert table[0].tolist() == pytest.approx([-1, -1])


@pytest.mark.parametrize("name", sorted(WITHOUT_MOMENTUM))
def test_caution_is_refused_without_a_momentum(name):
    with pytest.raises(ValueError, match="needs a momentum"):
        RULES[name](make_params(), cautious=True)


def test_caution_masks_neither_decay_nor_steps_too_small_for_the_weight():
    param = torch.tensor([1e4, 1.0, 1.0])
    optimizer = optim.AdamW([param], lr=1e-4, weight_decay=0, cautious=True)
    param.grad = torch.tensor([1.0, 1.0, 0.0])
    optimizer.step()
    assert_close(param[1:], torch.tensor([1 - 1.5e-4, 1.0]), 1e-7)
    optimizer.param_groups[0]["weight_decay"] = 100
    optimizer.step()
    assert param[2].item() == pytest.approx(0.99)
