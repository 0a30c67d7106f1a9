"""The parts of a fingerprint that need torch, which plain values must not have to import."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from steepest.torch_internals import gradient_hooks

CONSTANTS = torch.dtype, torch.device
TYPES = Tensor, nn.Module, torch.Generator, torch.ScriptModule, torch.ScriptFunction


def state_of(value: Any) -> Iterator[Any]:
    """Yield what identifies an object of one of `TYPES`. The bytes of a tensor come as a memoryview."""
    if isinstance(value, Tensor):
        yield from _tensor_state(value)
    elif isinstance(value, torch.jit.ScriptModule):
        yield from (getattr(layer, "code", "") for layer in value.modules())
        yield from (value.training, *value.state_dict().items())
    elif isinstance(value, torch.ScriptFunction):
        yield value.code
    elif isinstance(value, nn.Module):
        yield type(value)
        for name, part in vars(value).items():  # Hooks are filed under numbers from a process-wide counter.
            yield name, tuple(part.values()) if "_hooks" in name and isinstance(part, dict) else part
    elif isinstance(value, torch.Generator) and value is not torch.default_generator:  # Training seeds that one.
        yield value.get_state()


def _tensor_state(tensor: Tensor) -> Iterator[Any]:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        return
    yield f"{tensor.dtype} {tensor.shape} {tensor.requires_grad}"
    if tensor.requires_grad and any(hooks := gradient_hooks(tensor)):
        yield hooks
    if tensor.is_sparse:
        whole = tensor.detach().coalesce()
        yield from (whole.indices(), whole.values())
    else:
        dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense().resolve_conj()
        yield dense.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
