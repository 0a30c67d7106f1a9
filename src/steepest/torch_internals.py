"""The private names of torch that studies rely on."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch import _foreach_add_ as foreach_add_
from torch import _foreach_copy_ as foreach_copy_
from torch import _foreach_mul_ as foreach_mul_
from torch._C import _are_functorch_transforms_active as is_transforming
from torch._C._functorch import is_functorch_wrapped_tensor as is_under_vmap
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

__all__ = ["BatchNorm", "foreach_add_", "foreach_copy_", "foreach_mul_", "is_transforming", "is_under_vmap"]

Hooks = tuple[list[Callable[..., Any]], list[Callable[..., Any]]]


def hook_tables(tensor: Tensor) -> tuple[Any, Any]:
    """Return the hooks that run before and after a tensor's gradient is stored, each as a dict or None."""
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def gradient_hooks(tensor: Tensor) -> Hooks:
    """Return the same hooks as two lists. Pickling a tensor drops them."""
    before, after = hook_tables(tensor)
    return list((before or {}).values()), list((after or {}).values())


def add_gradient_hooks(tensor: Tensor, hooks: Hooks) -> None:
    """Register the hooks that `gradient_hooks` gave."""
    for hook in hooks[0]:
        tensor.register_hook(hook)
    for hook in hooks[1]:
        tensor.register_post_accumulate_grad_hook(hook)


def process_hook_tables() -> list[dict[Any, Any]]:
    """Return the dicts that hold torch's global hooks on modules and optimizers."""
    of_modules = [table for name, table in vars(nn.modules.module).items() if name.startswith("_global_")]
    tables = [*of_modules, _global_optimizer_pre_hooks, _global_optimizer_post_hooks]
    return [table for table in tables if isinstance(table, dict)]


def process_hooks() -> list[Any]:
    """Return the hooks that act on every module or optimizer of the process."""
    return [hook for table in process_hook_tables() for hook in table.values() if callable(hook)]


def tensor_tables(layer: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the dicts in which a layer keeps its own parameters and buffers. Any tensor may be put there."""
    return layer._parameters, layer._buffers


def is_compiled(layer: nn.Module) -> bool:
    """Tell whether TorchScript or `torch.compile` runs this layer."""
    if isinstance(layer, torch.jit.ScriptModule):
        return True
    return "_orig_mod" in layer._modules or layer._compiled_call_impl is not None


def version(tensor: Tensor) -> int:
    """Return the count of a tensor's writes in place, except those through `.data`."""
    return 0 if tensor.is_inference() else tensor._version


def stored_values(tensor: Tensor) -> Tensor:
    """Return a sparse tensor's stored values, or a dense tensor as it is."""
    return tensor._values() if tensor.is_sparse else tensor


def untyped(storage: Any) -> torch.UntypedStorage:
    """Return the memory behind a `TypedStorage`, without a warning that the class is deprecated."""
    return storage._untyped_storage


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> Any:
    """Return a `TypedStorage` on this memory, without a warning that the class is deprecated."""
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
