"""Two of torch's functions in the forms that are quick under `vmap`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from steepest.torch_internals import is_under_vmap

FEW_CLASSES = 64
WIDE_INPUT = 128
_PLAIN_MEAN = {"size_average": None, "reduce": None, "reduction": "mean", "label_smoothing": 0}


class StackedCalls(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and len(args) == 3 and _is_wide_first_layer(*args[:2]):
            return _first_layer(*args)
        if func is functional.cross_entropy and kwargs["weight"] is None and _PLAIN_MEAN.items() <= kwargs.items():
            logits, targets = args
            if logits.ndim == 2 and targets.ndim == 1 and logits.shape[1] <= FEW_CLASSES:
                return _cross_entropy(logits, targets, kwargs["ignore_index"])
        return func(*args, **(kwargs or {}))


def _is_wide_first_layer(rows: Tensor, weight: Tensor) -> bool:
    is_wide = rows.ndim == weight.ndim == 2 and rows.shape[1] >= WIDE_INPUT and rows.layout == torch.strided
    return is_wide and not is_under_vmap(rows) and not torch.is_autocast_enabled(rows.device.type)


def _first_layer(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """All members share the input, and with the weights on the left their products become one."""
    columns = weight @ rows.mT
    return (columns if bias is None else columns + bias[:, None]).mT.contiguous()


def _cross_entropy(logits: Tensor, targets: Tensor, ignored: int) -> Tensor:
    """torch's own runs in Python there, and its softmax is slow along rows as short as ten classes."""
    counted = targets != ignored
    precision = torch.promote_types(logits.dtype, torch.float32)
    picked = logits.mT.contiguous().log_softmax(0, precision).gather(0, (targets * counted)[None])
    return picked.where(counted, 0).sum() / -counted.sum()
