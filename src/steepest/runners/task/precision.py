"""Training in half precision: autocast, and the loss scale of fp16."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from steepest.tasks.sources import map_leaves
from steepest.torch_internals import foreach_mul_

_ATTENTION = functional.scaled_dot_product_attention, functional.multi_head_attention_forward
HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
GROWTH_STEPS = 2000


@contextmanager
def autocast(device: torch.device, precision: str) -> Iterator[None]:
    """Run a forward pass in "bf16" or "fp16"."""
    with torch.autocast(device.type, HALVES[precision]), _AttentionInFp32() if device.type == "cpu" else nullcontext():
        yield


@dataclass
class LossScale:
    """Keeps fp16's gradients from vanishing, by `torch.amp.GradScaler`'s rule. That class cannot serve a closure."""

    value: float = 2.0**16
    sound_steps: int = 0
    has_overflowed: bool = False

    def unscale(self, gradients: list[Tensor]) -> None:
        """Divide the gradients by the scale, note whether they have overflowed, and adjust the scale."""
        foreach_mul_(gradients, 1 / self.value)
        self.has_overflowed = not torch.stack([gradient.isfinite().all() for gradient in gradients]).all()
        self.sound_steps = 0 if self.has_overflowed else self.sound_steps + 1
        if self.has_overflowed or self.sound_steps % GROWTH_STEPS == 0:
            self.value *= 0.5 if self.has_overflowed else 2


def widened(leaf: Any) -> Any:
    """Return a tensor of half precision as float32, and anything else as it is."""
    return leaf.float() if isinstance(leaf, Tensor) and leaf.dtype in HALVES.values() else leaf


class _AttentionInFp32(TorchFunctionMode):
    """torch's bf16 backward pass through attention on a CPU can take eight times as long as its fp32 one."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _ATTENTION:
            return func(*args, **(kwargs or {}))
        args, kwargs = map_leaves(widened, (args, kwargs or {}))
        with torch.autocast("cpu", enabled=False):
            return func(*args, **kwargs)
