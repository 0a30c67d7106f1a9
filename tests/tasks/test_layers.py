"""The built-in models' layers against torch's own."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import func, nn
from torch.autograd import forward_ad
from torch.nn import functional

from steepest.tasks.builtin import pooling_kernels
from steepest.tasks.builtin.layers import Convolution, PooledConvolution, UpsampledConvolution

quick = settings(max_examples=40, deadline=None, derandomize=True)


def in_torchs_layers(layer):
    plain = nn.Conv2d(layer.in_channels, layer.out_channels, layer.kernel_size, padding="same")
    plain.weight, plain.bias = layer.weight, layer.bias
    if isinstance(layer, PooledConvolution):
        return nn.Sequential(plain, nn.ReLU(), nn.MaxPool2d(2))
    return nn.Sequential(nn.Upsample(scale_factor=2), plain) if isinstance(layer, UpsampledConvolution) else plain


def assert_near(found, expected, tolerance=1e-4):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype, ours.device) == (theirs.shape, theirs.dtype, theirs.device)
        assert (ours - theirs).norm() <= tolerance * theirs.norm() + 1e-6


def derivatives(model, images):
    inputs = [tensor for tensor in (images, *model.parameters()) if tensor.requires_grad]
    outputs = model(images)
    direction = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(0)).to(outputs)
    first = torch.autograd.grad(outputs, inputs, direction)
    traced = torch.autograd.grad(model(images).square(), inputs, direction, create_graph=True)
    return outputs, *first, *torch.autograd.grad(sum(each.square().sum() for each in traced), inputs)


@quick
@given(st.data())
def test_pooled_convolution(data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    torch.manual_seed(0)
    layer = PooledConvolution(draw(1, 3, 11, 32), draw(1, 4, 19), draw(1, 3, 5))
    layer.weight.requires_grad_(draw(True, False))
    images = torch.randn(draw(1, 7, 20), layer.in_channels, draw(2, 7, 14), draw(2, 9, 22))
    images[:, :, :5] = 0  # a blank background, where windows tie
    images.requires_grad_(draw(True, False))
    assert "SparseBackward" in layer(images).grad_fn.name()
    assert_near(derivatives(layer, images), derivatives(in_torchs_layers(layer), images))


@quick
@given(st.integers(1, 5), st.integers(1, 5), st.integers(1, 6), st.integers(1, 6))
def test_upsampled_convolution(inputs, outputs, height, width):
    torch.manual_seed(0)
    layer, images = UpsampledConvolution(inputs, outputs), torch.randn(2, inputs, height, width, requires_grad=True)
    assert_near(derivatives(layer, images), derivatives(in_torchs_layers(layer), images))


def under_autocast(model, images):
    with torch.autocast("cpu", torch.bfloat16):
        outputs = model(images)
    return outputs, *torch.autograd.grad(outputs.float().square().sum(), model.parameters())


def in_a_stack(model, images):
    stacked = {name: torch.stack([each, -each]) for name, each in model.named_parameters()}
    outputs = torch.vmap(lambda weights: func.functional_call(model, weights, images))(stacked)
    return outputs, *torch.autograd.grad(outputs.square().sum(), model.parameters())


def example_by_example(model, images):
    return [torch.vmap(func.grad(lambda image: model(image[None]).square().sum()))(images)]


def beside_a_vmap(model, images):
    return [torch.vmap(lambda scale: scale * model(images))(torch.arange(3.0))]


def in_forward_mode(model, images):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(images, images.flip(0))))


def compiled(model, images):
    return [torch.compile(model, backend="eager", fullgraph=True)(images)]


def in_double(model, images):
    return derivatives(model.double(), images.double())


def on_two_threads(model, images):
    torch.set_num_threads(2)
    try:
        return derivatives(model, images)
    finally:
        torch.set_num_threads(1)


def on_a_gpu(model, images):
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return derivatives(model.cuda().double(), images.cuda().double())


LAYERS = [(Convolution, 1, 4), (PooledConvolution, 3, 4), (UpsampledConvolution, 2, 4), (UpsampledConvolution, 4, 2)]
USES = [in_a_stack, example_by_example, beside_a_vmap, in_forward_mode, compiled, in_double, on_two_threads, on_a_gpu]


@pytest.mark.parametrize(("kind", "inputs", "outputs"), LAYERS)
@pytest.mark.parametrize("use", [under_autocast, *USES])
def test_layers_work_wherever_torchs_do(kind, inputs, outputs, use):
    torch.manual_seed(0)
    layer, images = kind(inputs, outputs), torch.randn(3, inputs, 6, 8)
    assert_near(use(layer, images), use(in_torchs_layers(layer), images), 0.02 if use is under_autocast else 1e-4)


@pytest.mark.parametrize(("kind", "inputs", "outputs"), LAYERS)
def test_layers_need_no_memory_to_read(kind, inputs, outputs):
    layer, images = kind(inputs, outputs).to("meta"), torch.empty(3, inputs, 6, 8, device="meta")
    assert layer(images).shape == in_torchs_layers(layer)(images).shape


def test_pooling_does_not_hide_nan():
    layer, images = PooledConvolution(1, 2, 1), torch.randn(1, 1, 4, 4)
    images[0, 0, 0, 1] = torch.nan
    assert layer(images).isnan().equal(functional.max_pool2d(images, 2).isnan().expand(1, 2, 2, 2))


def test_kernels_run_with_nowhere_to_cache_them(monkeypatch):
    monkeypatch.setattr("numba.core.caching.CacheImpl._locator_classes", [])
    assert pooling_kernels._kernel(lambda number: number + 1)(1) == 2
