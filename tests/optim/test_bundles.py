"""Whole-tensor rules step many tensors at once, as they would step each alone, and wait for no device."""

import gc
import weakref

import pytest
import torch
from optim_catalog import (
    PATHS,
    RULES,
    WHOLE_TENSOR,
    assert_close,
    assert_equal,
    make_params,
    needs_gpu,
    needs_triton,
    noise,
    on_path,
    train,
    trajectory,
    values,
)
from torch.utils._python_dispatch import TorchDispatchMode

from steepest import optim
from steepest.optim.engine import cuda, planner
from steepest.optim.rules import prodigy

SEPARABLE = [name for name in WHOLE_TENSOR if name != "Prodigy"]
SHAPES = [(4, 4), (5,), (4, 4), (3, 2, 2, 2), (5,), (4, 4)]


def step_on_noise(optimizer, params, steps):
    for step in steps:
        for index, param in enumerate(params):
            param.grad = noise(param.shape, 10 * step + index)
        optimizer.step()
    return values(params)


@pytest.mark.parametrize("name", SEPARABLE)
def test_together_is_each_alone_also_when_gradients_come_and_go(name, float64):
    params, twins = make_params(SHAPES), make_params(SHAPES)
    optimizers = [RULES[name](params), *(RULES[name]([twin]) for twin in twins)]
    for step in range(9):
        for index, (param, twin) in enumerate(zip(params, twins, strict=True)):
            absent = (step, index) in {(0, 2), (3, 0), (4, 0), (4, 1)}
            param.grad = twin.grad = None if absent else noise(param.shape, 10 * step + index)
        for optimizer in optimizers:
            optimizer.step()
    assert_close(params, twins, 1e-9)


@pytest.mark.parametrize("name", WHOLE_TENSOR)
def test_a_large_model_is_stepped_in_parts_that_share_their_scratch_memory(name, float64, monkeypatch):
    expected = trajectory(RULES[name], 5, SHAPES)
    monkeypatch.setattr(planner, "LARGEST", 128)
    params = make_params(SHAPES)
    optimizer = RULES[name](params)
    assert_close(train(optimizer, params, 5), expected, 1e-9)
    planners = [own for key, own in optimizer._planners.items() if isinstance(key, tuple)]  # These make bundles.
    assert max(len(own.batches) for own in planners) > 1
    for own in planners:
        memories = [stack.work.untyped_storage() for bundle in own.batches for stack in bundle.stacks]
        assert len({memory.data_ptr() for memory in memories}) <= 1
        assert all(memory.nbytes() <= 128 * 8 for memory in memories)


def copy_state(optimizer, param):
    optimizer.state[param] = {key: value.clone() for key, value in optimizer.state[param].items()}


def move_state(optimizer, param):
    for value in optimizer.state[param].values():
        value.data = value.clone()


def move_data(optimizer, param):
    param.data = param.data.T.contiguous().T


@pytest.mark.parametrize("name", WHOLE_TENSOR)
def test_tensors_and_state_that_move_between_steps_are_followed(name, float64):
    params, twins = make_params(SHAPES), make_params(SHAPES)
    optimizer = RULES[name](params)
    for turn, edit in enumerate([copy_state, move_state, move_data, copy_state]):
        step_on_noise(optimizer, params, range(2 * turn, 2 * turn + 2))
        edit(optimizer, params[2])
    reference = RULES[name](twins)
    assert_close(step_on_noise(optimizer, params, range(8, 10)), step_on_noise(reference, twins, range(10)), 1e-9)
    assert_close(optimizer.state_dict()["state"], reference.state_dict()["state"], 1e-7)


@pytest.mark.parametrize("path", PATHS)
def test_sums_cover_each_tensor_across_blocks_and_threads(path):
    shapes = [(1,), (2047,), (0,), (2049,), (70001,), (3,)]
    expected = trajectory(optim.LAMB, 2, shapes, lr=0.1, foreach=True)
    torch.set_num_threads(3)
    with on_path(path) as options:
        assert_close(trajectory(optim.LAMB, 2, shapes, lr=0.1, **options), expected)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += not operation.is_view
        return operation(*args, **(kwargs or {}))


@needs_triton
@pytest.mark.parametrize("name", WHOLE_TENSOR)
def test_more_layers_of_the_same_shapes_launch_no_more_kernels(name, monkeypatch):
    operations, counts = Operations(), []

    class Kernel:
        def __getitem__(self, grid):
            operations.count += 1
            return lambda *_, **__: None

    for layers in (2, 6):
        params = make_params([(4, 4), (5,)] * layers)
        with on_path("triton"), monkeypatch.context() as patch, operations:
            patch.setattr(cuda, "_kernel", lambda *_: Kernel())
            optimizer = RULES[name](params)
            step_on_noise(optimizer, params, range(4))
            operations.count = 0
            optimizer.step()
        counts.append(operations.count)
    assert 0 < counts[0] == counts[1]


@pytest.mark.parametrize("name", WHOLE_TENSOR)
def test_no_step_reads_a_value(name):
    """A tensor on the meta device has none, and raises where a GPU would be waited for."""
    params = [torch.empty(shape, device="meta") for shape in [(4, 4), (5,)]]
    optimizer = RULES[name](params)
    for param in params:
        param.grad = torch.empty_like(param)
    for _ in range(3):
        optimizer.step()
    assert all(value.is_meta for own in optimizer.state.values() for value in own.values() if value.ndim)


@pytest.mark.parametrize("settings", [{}, {"growth_rate": 1.2}])
def test_prodigys_estimate_is_the_same_in_tensors_as_a_gpu_keeps_it(settings, monkeypatch):
    expected = trajectory(optim.Prodigy, 30, **settings)
    monkeypatch.setattr(prodigy, "_total", lambda numbers, _: numbers.sum())
    params = make_params()
    optimizer = optim.Prodigy(params, **settings)
    assert_close(train(optimizer, params, 30), expected, 1e-5)
    assert optimizer.param_groups[0]["d"].item() > 1e-4
    assert type(optimizer.state_dict()["param_groups"][0]["d"]) is float
    twins = [value.requires_grad_() for value in values(params)]
    resumed = optim.Prodigy(twins)
    resumed.load_state_dict(optimizer.state_dict())
    assert_equal(train(resumed, twins, 9, start=30), train(optimizer, params, 9, start=30))


def test_an_estimate_beyond_single_precision_is_a_divergence_and_no_error():
    assert not trajectory(optim.Prodigy, 2, d0=1e39)[0].isfinite().any()


@pytest.mark.parametrize("name", WHOLE_TENSOR)
def test_zero_gradients_leave_everything_finite(name):
    params = make_params(SHAPES)
    optimizer = RULES[name](params, weight_decay=0)
    for param in params:
        param.grad = torch.zeros_like(param)
    for _ in range(5):
        optimizer.step()
    assert_equal(params, make_params(SHAPES))
    assert all(value.isfinite().all() for value in step_on_noise(optimizer, params, range(3)))


@pytest.mark.parametrize("name", ["LAMB", "SOAP"])
def test_gradients_and_the_optimizer_are_freed_without_a_collection(name):
    params = make_params(SHAPES)
    optimizer = RULES[name](params)
    step_on_noise(optimizer, params, range(3))
    gc.collect()
    references = [weakref.ref(params[0].grad), weakref.ref(optimizer)]
    optimizer.zero_grad()
    assert references[0]() is None
    del optimizer
    assert references[1]() is None


@needs_gpu
@pytest.mark.parametrize("name", [name for name in WHOLE_TENSOR if name != "Shampoo"])  # whose eigh waits
def test_no_step_waits_for_the_gpu(name):
    with on_path("cuda"):
        params = make_params(SHAPES)
        optimizer = RULES[name](params)
        step_on_noise(optimizer, params, range(6))
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(param.isfinite().all() for param in params)
