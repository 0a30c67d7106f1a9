"""Whatever tensors a model brings, the step is right or a clear error."""

import functools

import pytest
import torch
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
    values,
)
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from steepest import optim
from steepest.optim.engine import foreach
from steepest.optim.engine.layout import share_memory

SHAPE = (2, 3, 4, 5)
FENCE = 7.0


class Tagged(torch.Tensor):
    pass


def inside_fence(values, index, shape):
    """The values, as a view into a larger tensor."""
    return torch.full(shape, FENCE, dtype=values.dtype)[index].copy_(values)


LAYOUTS = {
    "contiguous": torch.clone,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "reversed_axes": lambda x: x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
    "unaligned": lambda x: inside_fence(x.flatten(), slice(1, -1), [x.numel() + 2]).view(x.shape),
    "gaps": lambda x: inside_fence(x, (..., slice(None, None, 2)), (*x.shape[:-1], 2 * x.shape[-1])),
    "subclass": lambda x: x.clone().as_subclass(Tagged),
}
GRADIENT_LAYOUTS = LAYOUTS | {
    "negated_view": lambda x: torch._neg_view(-x),
    "sparse": torch.Tensor.to_sparse,
    "sparse_rows": lambda x: x.to_sparse(1),
}


@pytest.fixture(params=PATHS)
def adam(request):
    with on_path(request.param) as options:
        yield functools.partial(optim.Adam, **options)


def steps_with(build, layout, gradient_layouts):
    param = LAYOUTS[layout](noise(SHAPE, 0)).detach().requires_grad_()
    optimizer = build([param], lr=0.1)
    for step, name in enumerate(gradient_layouts, 1):
        param.grad = GRADIENT_LAYOUTS[name](noise(SHAPE, step))
        optimizer.step()
    memory = torch.tensor([]).set_(param.untyped_storage())
    assert (memory == FENCE).sum() == len(memory) - param.numel()
    return param.detach().as_subclass(torch.Tensor)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_of_parameter_and_gradient(adam, layout):
    for gradients in [*([name, name] for name in GRADIENT_LAYOUTS), list(GRADIENT_LAYOUTS)]:
        expected = steps_with(torch.optim.Adam, "contiguous", ["contiguous"] * len(gradients))
        assert_close(steps_with(adam, layout, gradients), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", [*WHOLE_TENSOR, "Adagrad", "SGD"])
def test_any_layout_for_whole_tensor_and_sparse_rules(name, layout):
    expected = steps_with(RULES[name], "contiguous", ["contiguous"] * len(GRADIENT_LAYOUTS))
    assert_close(steps_with(RULES[name], layout, GRADIENT_LAYOUTS), expected, 2e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_length_is_covered_and_none_overrun(adam, dtype):
    lengths = [0, 1, 15, 17, 2047, 2048, 2049, 0, 16383, 16384, 16385, 40000, 0]
    memory = torch.full([sum(lengths) + 3 * len(lengths)], FENCE, dtype=dtype)
    params = [nn.Parameter(part[3:].zero_()) for part in memory.split([length + 3 for length in lengths])]
    for param in params:
        param.grad = torch.ones_like(param)
    adam(params, lr=1).step()
    assert_close(torch.cat(params), -torch.ones(sum(lengths), dtype=dtype))
    assert (memory == FENCE).sum() == 3 * len(lengths)


@pytest.mark.parametrize("name", RULES)
def test_empty_and_scalar_parameters(name):
    *_, scalar = trajectory(RULES[name], 3, [(0, 3), (3, 0), (0,), (1, 1), ()])
    assert scalar.isfinite()


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("overlap", [lambda p: p, lambda p: nn.Parameter(p.data[2:]), lambda p: nn.Parameter(p.data.T)])
def test_parameters_that_share_memory_are_stepped_in_turn(adam, overlap):
    def run(build, **options):
        (param,) = make_params([(4, 4)])
        params = [param, overlap(param)]
        return train(build(params, lr=0.1, weight_decay=0.5, **options), params, 3)

    assert_close(run(adam), run(torch.optim.Adam, foreach=False))


def test_a_subclass_without_memory_of_its_own():
    param = TwoTensor(noise(3, 0), noise(3, 1)).requires_grad_()
    param.grad = TwoTensor(torch.ones(3), -torch.ones(3))
    optim.Adam([param], lr=0.5).step()
    assert_close([param.a, param.b], [noise(3, 0) - 0.5, noise(3, 1) + 0.5])


def test_meta_tensors_take_a_step():
    param = nn.Parameter(torch.empty(3, device="meta"))
    param.grad = torch.empty_like(param)
    optimizer = optim.Adam([param])
    optimizer.step()
    assert optimizer.state[param]["exp_avg"].is_meta


def test_a_conjugate_view_as_gradient(adam):
    param = nn.Parameter(torch.zeros(3, dtype=torch.complex64))
    optimizer = adam([param], lr=1, betas=(0.0, 0.0))
    for grad in (torch.full_like(param, 1 + 1j), torch.full_like(param, 1 + 1j).conj()):
        param.grad = grad
        optimizer.step()
    assert_close(param.data, torch.full_like(param, -2))


def test_mixed_dtypes_in_a_group_and_a_change_of_dtype(adam):
    params = [
        nn.Parameter(torch.zeros(3, dtype=d)) for d in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    ]
    optimizer = adam(params, lr=0.5)
    for _ in range(2):
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer.step()
        for param in params:
            param.data = param.data.double()
    assert_close(torch.cat(params), -torch.ones(12, dtype=torch.float64))


def test_a_gradient_more_precise_than_its_parameter_is_not_rounded():
    param = nn.Parameter(torch.zeros(3, dtype=torch.bfloat16))
    param.grad_dtype = torch.float32
    param.grad = noise(3, 0)
    optimizer = optim.SGD([param], momentum=0.9)
    optimizer.step()
    assert_equal(optimizer.state[param]["momentum_buffer"], noise(3, 0))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, torch.bfloat16) for name in ["SGD", "AdamW", "ScheduleFreeAdamW", *WHOLE_TENSOR]),
        *((name, torch.float16) for name in ["AdamW", "ScheduleFreeAdamW", "LAMB"]),  # Only the conversion differs.
    ],
)
def test_sixteen_bit_weights_follow_the_fp32_trajectory(name, dtype, path):
    with on_path(path) as options:
        narrow = make_params([(4, 4), (30,)], dtype)
        wide = [nn.Parameter(param.detach().float()) for param in narrow]
        start = values(wide)
        rate = {} if name == "Prodigy" else {"lr": 1e-4}  # far below what the weights can resolve
        optimizers = [RULES[name](params, **rate, **options) for params in (narrow, wide)]
        for step in range(3 if path == "triton" else 12):
            for low, high in zip(narrow, wide, strict=True):
                low.grad = noise(low.shape, step % 2, dtype)
                high.grad = low.grad.float()
            for optimizer in optimizers:
                optimizer.step()
        for optimizer in optimizers:
            if path != "triton":  # whose interpreter truncates, and so leaves remainders that torch would disown
                getattr(optimizer, "eval", list)()
    assert_close([p + optimizers[0].state[p]["compensation"] for p in narrow], wide, 3e-7)
    assert not any(map(torch.equal, wide, start))
    if path != "triton":
        assert_equal(narrow, [param.to(dtype) for param in wide])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_values_that_are_not_finite_stay_in_their_own_elements(adam, dtype):
    param = nn.Parameter(torch.tensor([-torch.inf, 1, 1, 1], dtype=dtype))
    optimizer = adam([param], lr=0.25, amsgrad=True)
    for _ in range(2):
        param.grad = torch.tensor([0, torch.nan, torch.inf, 1], dtype=dtype)
        optimizer.step()
    expected = torch.tensor([-torch.inf, torch.nan, torch.nan, 0.5], dtype=dtype)
    torch.testing.assert_close(param.data, expected, equal_nan=True)


@pytest.mark.parametrize("name", RULES)
def test_a_diverged_run_raises_nothing(name):
    params = make_params()
    optimizer = RULES[name](params)
    params[0].data.fill_(torch.nan)
    assert train(optimizer, params, 4)[0].isnan().all()


@pytest.mark.parametrize("victim", ["param", "grad", "exp_avg"])
def test_freed_storage_is_refused(victim):
    param = nn.Parameter(torch.zeros(9)[1:])
    param.grad = torch.ones(9)[1:]
    optimizer = optim.Adam([param])
    optimizer.step()
    {"param": param, "grad": param.grad, **optimizer.state[param]}[victim].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has been freed"):
        optimizer.step()


def test_a_parameter_resized_under_its_gradient_or_state_is_refused(adam):
    params = make_params([(4,)])
    optimizer = adam(params)
    train(optimizer, params, 1)
    params[0].grad.data = torch.ones(2)
    with pytest.raises(RuntimeError, match="gradient of shape"):
        optimizer.step()
    params[0].data = params[0].data[:2]
    with pytest.raises(ValueError, match="resized"):
        optimizer.step()


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("Adam", torch.ones(2, dtype=torch.int32), "torch.int32"),
        ("Adam", torch.ones(2).to(torch.float8_e5m2), "float8"),
        ("SGD", torch.ones(2).to_sparse(), "sparse"),
        ("LAMB", torch.ones(2, dtype=torch.complex64), "complex"),
    ],
)
def test_unsupported_parameters_are_named(name, tensor, message):
    tensor.grad = tensor.clone()
    with pytest.raises(TypeError, match=message):
        RULES[name]([tensor]).step()


@pytest.mark.parametrize("name", WHOLE_TENSOR)
def test_whole_tensor_rules_refuse_flattened_shards(name):
    params = make_params([(6,)])
    params[0]._fsdp_flattened = True  # as FullyShardedDataParallel marks them
    with pytest.raises(TypeError, match="fully_shard"):
        train(RULES[name](params), params, 1)


@pytest.mark.parametrize("name", WHOLE_TENSOR)
def test_autocast_does_not_reach_the_step(name):
    with torch.autocast("cpu"):
        under_autocast = trajectory(RULES[name])
    assert_equal(under_autocast, trajectory(RULES[name]))


@pytest.mark.parametrize("name", RULES)
def test_the_default_path_is_the_kernel(name, monkeypatch):
    monkeypatch.delattr(foreach, "run")
    assert all(value.isfinite().all() for value in trajectory(RULES[name], 2, [(4, 4), (3,)]))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_overlaps_are_found_with_and_without_real_addresses(device):
    a, b = torch.empty(8, device=device), torch.empty(8, device=device)
    assert not share_memory([a[:4], b, a[4:]])
    assert share_memory([a[:5], b, a[4:]])


@pytest.mark.parametrize("group", [optim.parameter_groups, lambda model: optim.Muon(model).param_groups])
def test_lazy_layers_are_grouped_as_they_will_be_and_flattened_ones_refused(group):
    def described():
        return [own | {"params": list(map(id, own["params"]))} for own in group(model)]

    model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.LazyLinear(2))
    lazy = described()
    model(noise((3, 5), 0))
    assert lazy == described()
    model[0].weight._fsdp_flattened = True
    with pytest.raises(TypeError, match="fully_shard"):
        group(model)


def test_muon_is_stable_where_fp32_products_are_taken_in_bf16(request):
    """Intel's AMX processors take them so, after `torch.set_float32_matmul_precision("medium")`."""

    class InBf16(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("matmul", "baddbmm"):
                args = [*args[:-2], *(factor.bfloat16().float() for factor in args[-2:])]
            return function(*args, **(kwargs or {}))

    backend = torch.backends.mkldnn.matmul
    request.addfinalizer(functools.partial(setattr, backend, "fp32_precision", backend.fp32_precision))
    backend.fp32_precision = "bf16"
    param = torch.zeros(32, 200)
    param.grad = noise((32, 2), 0) @ noise((2, 200), 1)
    with InBf16():
        optim.Muon([param], lr=1).step()
    assert torch.linalg.matrix_norm(param, 2) < 1.25
