"""The convolutions of the built-in models. Each computes what its docstring's torch layers do, with less work."""

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn import functional

from steepest.torch_internals import is_transforming


def _channels_last(images: Tensor) -> Tensor:
    # `contiguous(memory_format=...)` fails under vmap, and leaves torch to guess the layout of a single channel.
    pixels = images.movedim(-3, -1)
    return pixels.flatten().view(pixels.shape).movedim(-1, -3)


class Convolution(nn.Conv2d):
    """`Conv2d` that keeps an image's size, in channels-last: the layout in which its kernels and pooling's work."""

    def __init__(self, inputs: int, outputs: int, kernel: int = 3) -> None:
        super().__init__(inputs, outputs, kernel, padding=kernel // 2)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(_channels_last(input))


class PooledConvolution(Convolution):
    """`Conv2d`, `ReLU` and `MaxPool2d(2)`."""

    def forward(self, input: Tensor) -> Tensor:
        images, weight, bias = _channels_last(input), self.weight, self.bias
        if bias is not None and _kernels_apply(images, weight, bias):
            from steepest.tasks.builtin.pooled_convolution import SparseBackward  # Numba is slow to import.

            return SparseBackward.apply(images, weight, bias, _pooled)
        return _pooled(images, weight, bias)


def _pooled(images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """max(relu(x)) is relu(max(x)), on a quarter of the numbers."""
    return functional.max_pool2d(functional.conv2d(images, weight, bias, padding=weight.shape[2] // 2), 2).relu()


def _kernels_apply(images: Tensor, *parameters: Tensor) -> bool:
    """They read float32 memory on one thread, unseen by whatever traces, transforms or casts torch's operations."""
    return (
        not (torch.compiler.is_compiling() or torch.jit.is_tracing() or is_transforming())
        and all(
            type(each) in (Tensor, nn.Parameter)
            and each.is_cpu
            and each.dtype == torch.float32
            and forward_ad.unpack_dual(each).tangent is None
            for each in (images, *parameters)
        )
        and images.ndim == 4
        and min(images.shape[2:]) > 1
        and not torch.is_autocast_enabled("cpu")
        and torch.get_num_threads() == 1
    )


class UpsampledConvolution(Convolution):
    """`Upsample(scale_factor=2)` and a 3×3 `Conv2d`, without doubling the images.

    Neighbouring taps that would read the same pixel are added up. That leaves a 2×2 kernel for each of the four
    places in a 2×2 block of outputs: four multiplications for each output in place of nine.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3)

    def forward(self, input: Tensor) -> Tensor:
        images, outputs, inputs = _channels_last(input), self.out_channels, self.in_channels
        taps = functional.pad(self.weight, (1, 1, 1, 1))
        taps = taps[..., 1:, :] + taps[..., :-1, :]
        taps = taps[..., 1:] + taps[..., :-1]
        if outputs > inputs:  # This gives the same sums, and is quicker when moving the outputs is most of the work.
            return functional.conv_transpose2d(images, taps.flip(2, 3).transpose(0, 1), self.bias, stride=2, padding=1)
        kernels = taps.reshape(outputs, inputs, 2, 2, 2, 2).flip(3, 5).permute(3, 5, 0, 1, 2, 4).flatten(0, 2)
        bias = None if self.bias is None else self.bias.repeat(4)
        blocks = functional.conv2d(images, kernels, bias, padding=1).movedim(-3, -1)
        pixels = blocks.unflatten(-1, (2, 2, outputs)).transpose(-4, -3).flatten(-5, -4).flatten(-3, -2)
        return pixels[..., 1:-1, 1:-1, :].movedim(-1, -3)
