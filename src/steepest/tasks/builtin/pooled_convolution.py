"""A convolution, a 2×2 max-pool and a ReLU as one operation, whose backward pass skips the zeros of the pooling."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from steepest.tasks.builtin import pooling_kernels as kernels

CHUNK_BYTES = 2**21  # of a convolution's output at a time, so that it is pooled while still in cache


def _array(images: Tensor) -> np.ndarray:
    return images.detach().permute(0, 2, 3, 1).contiguous().numpy()


class SparseBackward(torch.autograd.Function):
    """`reference(images, weight, bias)` computes the same with torch's own operations, for second derivatives."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor, bias: Tensor, reference: Callable[..., Tensor]) -> Tensor:
        outputs, padding = len(weight), weight.shape[2] // 2
        rows, columns = (side // 2 for side in images.shape[2:])
        pooled = images.new_empty(len(images), rows, columns, outputs).permute(0, 3, 1, 2)
        chosen = torch.empty_like(pooled, dtype=torch.uint8)
        chunk = max(1, CHUNK_BYTES // (16 * outputs * rows * columns))
        filters = weight.contiguous(memory_format=torch.channels_last)
        for part, values, positions in zip(*(each.split(chunk) for each in (images, pooled, chosen)), strict=True):
            kernels.pool(
                _array(functional.conv2d(part, filters, bias, padding=padding)), _array(values), _array(positions)
            )
        ctx.save_for_backward(images, weight, bias, chosen)
        ctx.padding, ctx.reference = padding, reference
        return pooled

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        images, weight, bias, chosen = ctx.saved_tensors
        if torch.is_grad_enabled():  # second derivatives are wanted
            inputs = [
                each for each, needed in zip((images, weight, bias), ctx.needs_input_grad, strict=False) if needed
            ]
            found = iter(torch.autograd.grad(ctx.reference(images, weight, bias), inputs, gradient, create_graph=True))
            return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)
        outputs, channels, size, _ = weight.shape
        height, width = (side + 2 * ctx.padding for side in images.shape[2:])
        # Each of a filter's rows is cut into whole segments, and those are filled up to whole groups with zeros.
        per_row = math.ceil(size * channels / kernels.LANES)
        segments = [row * width * channels + part * kernels.LANES for row in range(size) for part in range(per_row)]
        segments += [0] * (-len(segments) % kernels.GROUP)
        filters, filter_gradient = weight.new_zeros(2, outputs, len(segments) * kernels.LANES)

        def as_weight(rows: Tensor) -> Tensor:
            rows = rows[:, : size * per_row * kernels.LANES].unflatten(1, (size, -1))[..., : size * channels]
            return rows.unflatten(2, (size, channels)).permute(0, 3, 1, 2)

        as_weight(filters).copy_(weight)
        bias_gradient = weight.new_zeros(outputs)
        wanted = ctx.needs_input_grad[0]
        image_gradient = torch.empty_like(images if wanted else images[:0], memory_format=torch.channels_last)
        tile = math.ceil(kernels.TILE_WINDOWS / (chosen.shape[2] * chosen.shape[3]))
        kernels.backward(
            _array(images),
            ctx.padding,
            np.array(segments),
            filters.numpy(),
            _array(chosen),
            _array(gradient),
            filter_gradient.numpy(),
            _array(image_gradient),
            bias_gradient.numpy(),
            weight.new_zeros(2, tile * height * width * channels + kernels.LANES).numpy(),
        )
        return (image_gradient if wanted else None, as_weight(filter_gradient), bias_gradient, None)
