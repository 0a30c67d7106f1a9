"""Calls to torch under `vmap`: two that have quicker forms there, and those that it would answer wrongly."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from steepest.errors import SteepestError
from steepest.torch_internals import is_under_vmap

FEW_CLASSES = 64
WIDE_INPUT = 128
_HIDDEN = "requires_grad", "grad", "grad_fn", "is_leaf"  # vmap answers these as if there were no autograd.
_PLAIN_MEAN = {"size_average": None, "reduce": None, "reduction": "mean", "label_smoothing": 0}


class StackedCalls(TorchFunctionMode):
    """Replaces a wide first layer and a plain cross-entropy with forms that are quicker in a stack."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and len(args) == 3 and _is_wide_first_layer(*args[:2]):
            return _first_layer(*args)
        if func is functional.cross_entropy and kwargs["weight"] is None and _PLAIN_MEAN.items() <= kwargs.items():
            logits, targets = args
            if logits.ndim == 2 and targets.ndim == 1 and logits.shape[1] <= FEW_CLASSES:
                return _cross_entropy(logits, targets, kwargs["ignore_index"])
        return func(*args, **(kwargs or {}))


class CheckedStackedCalls(StackedCalls):
    """Also objects to code that a stack silently misleads, which may not show at the audit's learning rate."""

    def __init__(self, unstacked: list[Tensor]) -> None:
        self.unstacked = set(map(id, unstacked))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        attribute = func.__self__.__name__ if getattr(func, "__name__", "") == "__get__" else None
        if attribute in _HIDDEN:
            asker = sys._getframe(1).f_globals.get("__name__", "")
            if is_under_vmap(args[0]) and not asker.startswith("torch."):
                raise SteepestError(f"the task reads a tensor's {attribute}, which a stack hides")
        elif attribute in (None, "data", "T", "mT"):
            given = (arg if isinstance(arg, list | tuple) else [arg] for arg in (*args, *(kwargs or {}).values()))
            if any(id(part) in self.unstacked for parts in given for part in parts):
                raise SteepestError("the task keeps one of the model's tensors in a variable of its own")
        return super().__torch_function__(func, types, args, kwargs)


def _is_wide_first_layer(rows: Tensor, weight: Tensor) -> bool:
    is_wide = rows.ndim == weight.ndim == 2 and rows.shape[1] >= WIDE_INPUT and rows.layout == torch.strided
    return is_wide and not is_under_vmap(rows) and not torch.is_autocast_enabled(rows.device.type)


def _first_layer(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """All members share the input, and with the weights on the left their products become one."""
    columns = weight @ rows.mT
    return (columns if bias is None else columns + bias[:, None]).mT.contiguous()


def _cross_entropy(logits: Tensor, targets: Tensor, ignored: int) -> Tensor:
    """Under vmap torch's own version runs in Python, and its softmax is slow along rows as short as ten classes."""
    counted = targets != ignored
    precision = torch.promote_types(logits.dtype, torch.float32)
    picked = logits.mT.contiguous().log_softmax(0, precision).gather(0, (targets * counted)[None])
    return picked.where(counted, 0).sum() / -counted.sum()
