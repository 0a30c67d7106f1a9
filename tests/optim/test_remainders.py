"""What rounding took from a 16-bit weight does not outlive that weight."""

import pytest
import torch
from optim_catalog import PATHS, assert_equal, noise, on_path

from steepest import optim


class Own(optim.WholeTensorOptimizer):
    def __init__(self, params, lr, **options):
        super().__init__(params, {"lr": lr}, **options)

    def update_tensor(self, param, grad, state, group, step):
        param.sub_(grad, alpha=group["lr"])


def trained(build, dtype=torch.bfloat16, **options):
    param = noise((8, 8), 0, dtype).requires_grad_()
    optimizer = build([param], lr=1e-3, **options)
    for step in range(1, 4):
        param.grad = noise((8, 8), step, dtype)
        optimizer.step()
    assert optimizer.state[param]["compensation"].any()
    return param, optimizer


def idle_step(param, optimizer):
    optimizer.param_groups[0]["lr"], param.grad = 0.0, torch.zeros_like(param)
    optimizer.step()


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("build", [optim.SGD, optim.Muon, Own])
def test_pruned_weights_stay_as_they_were_set_and_the_others_keep_their_remainder(build, dtype, path):
    with on_path(path) as options:
        param, optimizer = trained(build, dtype, **options)
        kept = optimizer.state[param]["compensation"][4:].clone()
        param.data[:2] = 0
        param.data[2:4] *= 1e-3
        expected = param.detach().clone()
        idle_step(param, optimizer)
    assert_equal(param, expected)
    assert not optimizer.state[param]["compensation"][:2].any()
    assert_equal(optimizer.state[param]["compensation"][4:], kept)


@pytest.mark.parametrize("build", [optim.SGD, Own])
def test_a_resized_weight_starts_without_one(build):
    param, optimizer = trained(build)
    param.data = torch.zeros(3, 8, dtype=param.dtype)
    idle_step(param, optimizer)
    assert not param.any()


def test_it_does_not_return_after_training_in_32_bits():
    param, optimizer = trained(optim.SGD)
    for dtype in (torch.float32, torch.bfloat16):
        param.grad, param.data = None, param.data.to(dtype)
        idle_step(param, optimizer)
    assert not optimizer.state[param]["compensation"].any()


def test_schedule_free_averages_the_new_weight():
    param, optimizer = trained(optim.ScheduleFreeAdamW)
    param.data.zero_()
    optimizer.state[param]["z"].zero_()
    optimizer.eval()
    assert not param.any()


def test_a_users_whole_tensor_rule_follows_the_fp32_trajectory():
    param, optimizer = trained(Own)
    expected = noise((8, 8), 0, param.dtype).float()
    for step in range(1, 4):
        expected.sub_(noise((8, 8), step, param.dtype), alpha=1e-3)
    torch.testing.assert_close(param + optimizer.state[param]["compensation"], expected)
