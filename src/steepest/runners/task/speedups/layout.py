"""The channels-last memory format, in which a CPU pools several times as fast. Convolutions alone gain nothing."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_POOLS = functional.max_pool2d, torch.max_pool2d


class ChannelsLast(TorchFunctionMode):
    """Uses the format from each convolution to the next max-pool, after which `view` and dropout usually come."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.conv2d and args and args[0].ndim == 4:
            args = _channels_last(args[0]), *args[1:]
        result = func(*args, **(kwargs or {}))
        return result.contiguous() if func in _POOLS and isinstance(result, Tensor) else result


class PoolFinder(TorchFunctionMode):
    """Notes whether a forward pass has a max-pool that the format would speed up."""

    found = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.found |= func in _POOLS and bool(args) and args[0].ndim == 4 and args[0].stride(1) != 1
        return func(*args, **(kwargs or {}))


def _channels_last(images: Tensor) -> Tensor:
    if images.shape[1] == 1:  # One channel is in both formats at once, and then torch goes by the strides.
        batch, _, height, width = images.shape
        return images.reshape(batch, height, width, 1).permute(0, 3, 1, 2)
    return images.contiguous(memory_format=torch.channels_last)
