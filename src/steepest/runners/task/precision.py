"""Mixed precision."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from steepest.tasks.sources import map_leaves

_ATTENTION = functional.scaled_dot_product_attention, functional.multi_head_attention_forward


@contextmanager
def bf16(device: torch.device) -> Iterator[None]:
    with torch.autocast(device.type, torch.bfloat16), _AttentionInFp32() if device.type == "cpu" else nullcontext():
        yield


def widened(leaf: Any) -> Any:
    return leaf.float() if isinstance(leaf, Tensor) and leaf.dtype == torch.bfloat16 else leaf


class _AttentionInFp32(TorchFunctionMode):
    """torch's bf16 backward pass through attention on a CPU can take eight times as long as its fp32 one."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _ATTENTION:
            return func(*args, **(kwargs or {}))
        args, kwargs = map_leaves(widened, (args, kwargs or {}))
        with torch.autocast("cpu", enabled=False):
            return func(*args, **kwargs)
