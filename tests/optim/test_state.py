"""State that is edited between steps, or loaded from elsewhere."""

import copy
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from optim_catalog import (
    PATHS,
    RULES,
    WHOLE_TENSOR,
    assert_close,
    assert_equal,
    make_params,
    noise,
    on_path,
    train,
    trajectory,
)
from torch.multiprocessing.reductions import StorageWeakRef

from steepest import optim
from steepest.optim.pinned import PinnedStep


def replace_data(optimizer, p):
    p.data = p.data.clone()


def transpose_data(optimizer, p):
    p.data = p.data.T


def replace_moment(optimizer, p):
    if optimizer.state[p]:
        optimizer.state[p]["exp_avg"] = (optimizer.state[p]["exp_avg"] / 2).T.contiguous().T


def move_moment(optimizer, p):
    if optimizer.state[p]:
        optimizer.state[p]["exp_avg_sq"].data = optimizer.state[p]["exp_avg_sq"] * 2


def replace_step(optimizer, p):
    if optimizer.state[p]:
        optimizer.state[p]["step"] = torch.tensor(40.0, device="cpu")


def edit_step(optimizer, p):
    if optimizer.state[p]:
        optimizer.state[p]["step"].add_(5)


def forget_state(optimizer, p):
    optimizer.state.pop(p, None)


def lose_gradient(optimizer, p):
    p.grad = None


def share_gradient(optimizer, p):
    p.grad = optimizer.param_groups[0]["params"][0].grad


def broadcast_gradient(optimizer, p):
    p.grad = torch.tensor(0.5).expand_as(p)


def reload(optimizer, p):
    optimizer.load_state_dict(optimizer.state_dict())


def toggle_decay(optimizer, p):
    optimizer.param_groups[0]["weight_decay"] = 0.25 - optimizer.param_groups[0]["weight_decay"]


EDITS = [
    *(replace_data, transpose_data, replace_moment, move_moment, replace_step, edit_step, forget_state),
    *(lose_gradient, share_gradient, broadcast_gradient, reload, toggle_decay),
]


@pytest.mark.parametrize("path", PATHS)
def test_edits_between_steps_have_the_effect_they_have_in_torch(path):
    def run(build, script, **options):
        params = make_params([(4, 4)] * 3)
        optimizer = build(params, lr=0.1, **options)
        for step, edits in enumerate([[], *script, []]):
            for index, param in enumerate(params):
                param.grad = noise((4, 4), 10 * step + index)
            for edit, index in edits:
                edit(optimizer, params[index])
            optimizer.step()
        return params

    @settings(max_examples=10 if path == "triton" else 40, derandomize=True, deadline=None, database=None)
    @given(st.lists(st.lists(st.tuples(st.sampled_from(EDITS), st.integers(0, 2)), max_size=2), min_size=3, max_size=6))
    def check(script):
        assert_close(run(optim.Adam, script, **options), run(torch.optim.Adam, script, foreach=False), 1e-5)

    with on_path(path) as options:
        check()


@pytest.mark.parametrize("name", ["Adam", "LAMB", "cautious"])
def test_buffers_that_are_moved_away_between_steps_free_their_memory(name):
    """Trainers that offload the state to the CPU replace each entry."""
    params = make_params([(4, 4)])
    optimizer = RULES[name](params)
    train(optimizer, params, 2)
    state = optimizer.state[params[0]]
    memory = StorageWeakRef(state["exp_avg"].untyped_storage())
    state["exp_avg"] = state["exp_avg"].clone()
    assert memory.expired()


@pytest.mark.parametrize("name", ["Adam", "LAMB"])
def test_one_tensor_that_is_put_in_as_two_buffers_is_copied(name):
    params = make_params([(4, 4)])
    optimizer = RULES[name](params)
    optimizer.state[params[0]] = dict.fromkeys(["exp_avg", "exp_avg_sq"], torch.zeros(4, 4))
    assert_equal(train(optimizer, params, 3), trajectory(RULES[name], 3, [(4, 4)]))


@pytest.mark.parametrize("name", ["SGD", "momentum", "NAdam"])
def test_a_pinned_step_is_the_full_one_also_when_the_update_branches_anew(name):
    params, twins = make_params(), make_params()
    optimizer, reference = RULES[name](params), RULES[name](twins)
    pinned = PinnedStep(optimizer)
    for param, twin in zip(params, twins, strict=True):
        param.grad = twin.grad = noise(param.shape, 0)
    with mock.patch.object(optimizer, "step", wraps=optimizer.step) as full_step:
        for step in range(6):
            for own in (optimizer, reference):
                own.param_groups[0].update(lr=0.1 / (step + 1), weight_decay=0.1 if step > 2 else 0)
            pinned()
            reference.step()
    assert_equal(params, twins)
    assert full_step.call_count == 2


@pytest.mark.parametrize("name", ["Adam", *WHOLE_TENSOR])
def test_state_of_another_shape_is_refused(name):
    params, others = make_params([(4, 4)]), make_params([(5, 5)])
    saver, loader = RULES[name](params), RULES[name](others)
    train(saver, params, 2)
    loader.load_state_dict(saver.state_dict())
    with pytest.raises(ValueError, match="saved for another model"):
        train(loader, others, 1)
    assert_equal(others, make_params([(5, 5)]))


@pytest.mark.parametrize(("saver", "message"), [("momentum", "no betas"), ("Adamax", "no exp_avg_sq")])
def test_another_rules_checkpoint_is_refused_and_changes_nothing(saver, message):
    params, others = make_params(), make_params()
    optimizer, foreign = optim.Adam(params), RULES[saver](others)
    train(optimizer, params, 3)
    train(foreign, others, 1)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(foreign.state_dict())
    assert_equal(train(optimizer, params, 3, start=3), trajectory(optim.Adam))


def test_state_in_old_forms_is_taken_and_not_shared():
    params, others = make_params(), make_params()
    saver, loader = optim.Adam(params), optim.Adam(others)
    train(saver, params, 3)
    train(loader, others, 3)
    saved = saver.state_dict()
    saved["state"] = {i: own | {"step": 3, "exp_avg": own["exp_avg"].double()} for i, own in saved["state"].items()}
    del saved["param_groups"][0]["maximize"]
    loader.load_state_dict(saved)
    for optimizer, own in ((loader, others), (saver, params)):
        assert_equal(train(optimizer, own, 3, start=3), trajectory(optim.Adam))


@pytest.mark.parametrize("name", ["Adam", "NAdam", "LAMB"])
def test_state_that_is_lent_for_each_step_advances_in_place(name):
    """As `torch.optim.swap_in_optimizer_params_and_state` lends it."""
    params = make_params()
    optimizer = RULES[name](params)
    train(optimizer, params, 1)
    owned = copy.deepcopy(list(optimizer.state.values()))
    for step in range(1, 6):
        optimizer.state.update(zip(params, map(dict, owned), strict=True))
        result = train(optimizer, params, 1, start=step)
    assert_equal(result, trajectory(RULES[name]))


@pytest.mark.parametrize("name", ["Adam", "NAdam"])
def test_counts_in_shared_memory_stay_shared(name):
    params = make_params()
    first, second = RULES[name](params), RULES[name](params)
    train(first, params, 1)
    for param, own in first.state.items():  # other tensors on the same memory, as another process has them
        second.state[param] = {key: value.share_memory_().detach() for key, value in own.items()}
    for step in range(1, 6):
        result = train([first, second][step % 2], params, 1, start=step)
    assert_equal(result, trajectory(RULES[name]))


def test_tensors_nested_in_loaded_state_are_copied_and_moved():
    saver, loader = optim.LAMB(make_params([(2,)])), optim.LAMB([torch.empty(2, device="meta")])
    saved = saver.state_dict() | {"state": {0: {"factors": [torch.ones(2), {"inner": torch.ones(2)}, 3]}}}
    loader.load_state_dict(saved)
    (state,) = loader.state.values()
    first, nested, number = state["factors"]
    assert (first.is_meta, nested["inner"].is_meta, number) == (True, True, 3)
