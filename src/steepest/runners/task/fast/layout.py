"""Channels-last: the layout of activations that a CPU's kernels for convolution and pooling work in."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

CONVOLUTIONS = nn.Conv2d, nn.ConvTranspose2d


def before_convolutions(model: nn.Module, hook: Callable[[nn.Module, tuple[Any, ...]], Any]) -> None:
    for layer in model.modules():
        if type(layer).forward in (nn.Conv2d.forward, nn.ConvTranspose2d.forward):
            layer.register_forward_pre_hook(hook)


def to_channels_last(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    if not inputs or not isinstance(images := inputs[0], Tensor) or images.ndim != 4:
        return inputs
    if images.shape[1] == 1:  # both layouts at once, and then torch goes by the strides
        batch, _, height, width = images.shape
        return images.reshape(batch, height, width, 1).permute(0, 3, 1, 2), *inputs[1:]
    return images.contiguous(memory_format=torch.channels_last), *inputs[1:]


def is_channels_first(inputs: tuple[Any, ...]) -> bool:
    return bool(inputs) and isinstance(inputs[0], Tensor) and inputs[0].ndim == 4 and inputs[0].stride(1) != 1
