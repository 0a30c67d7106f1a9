"""Checks of a tensor's dtype, sharding and order in memory, and conversions to what kernels can read."""

import itertools
import sys
from typing import Any

import torch
from torch import Tensor

CPU = torch.device("cpu")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)

# Under this key the state of a 16-bit parameter keeps what rounding took from its fp32 value.
COMPENSATION = "compensation"

# This gives the dtype of a parameter's state and arithmetic, by its own dtype.
STATE_DTYPES = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float32,
    torch.float64: torch.float64,
    torch.complex64: torch.complex64,
    torch.complex128: torch.complex128,
}


def state_dtype(param: Tensor) -> torch.dtype:
    """Give the dtype of a parameter's state, or refuse a parameter that cannot be stepped."""
    if param.dtype not in STATE_DTYPES or param.layout != torch.strided:
        raise TypeError(
            f"cannot optimize a parameter of {param.dtype} and {param.layout}: "
            "it must be dense, and a 16-, 32- or 64-bit float or a 64- or 128-bit complex number"
        )
    return STATE_DTYPES[param.dtype]


def is_sixteen_bit(param: Tensor) -> bool:
    """Tell whether the parameter is fp16 or bf16."""
    return param.dtype in (torch.float16, torch.bfloat16)


def drop_stale_remainder(param: Tensor, state: dict[str, Any]) -> None:
    """Delete the rounding error kept for a 16-bit weight, if that has been resized or given another dtype."""
    remainder = state.get(COMPENSATION)
    if isinstance(remainder, Tensor) and (remainder.shape != param.shape or not is_sixteen_bit(param)):
        del state[COMPENSATION]


def is_sharded(tensor: Tensor) -> bool:
    """Tell whether the tensor is a DTensor, as `fully_shard` makes them."""
    if type(tensor) in _PLAIN_TYPES:
        return False
    module = sys.modules.get("torch.distributed.tensor")  # It is slow to import, and loaded if a DTensor exists.
    return module is not None and isinstance(tensor, module.DTensor)


def is_flattened(param: Tensor) -> bool:
    """Tell whether FullyShardedDataParallel has replaced the parameter's shape by a piece of one long vector."""
    return getattr(param, "_fsdp_flattened", False)


def refuse_flattened(param: Tensor) -> None:
    """Refuse a parameter that FullyShardedDataParallel has flattened."""
    if is_flattened(param):
        raise TypeError("this optimizer needs whole tensors, which FullyShardedDataParallel flattens: use fully_shard")


def refuse_unless_whole_and_real(param: Tensor) -> None:
    """Refuse a parameter that a step on whole tensors cannot take."""
    if state_dtype(param).is_complex:
        raise TypeError("this optimizer does not support complex parameters")
    refuse_flattened(param)


def _placed_alike(a: Any, b: Any) -> bool:
    return a.placements == b.placements and a.device_mesh == b.device_mesh


def local(tensor: Any) -> Tensor:
    """Give this process's part of a tensor."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def as_real(tensor: Tensor) -> Tensor:
    """View a complex tensor as pairs of real numbers, and leave any other as it is."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def is_plain(tensor: Tensor) -> bool:
    """Tell whether the tensor's values are just the numbers in its memory."""
    return (
        type(tensor) in _PLAIN_TYPES
        and tensor.layout == torch.strided
        and not (tensor.is_neg() or tensor.is_conj() or tensor._is_zerotensor())
        and torch._C._has_storage(tensor)
    )


def is_flat(tensor: Tensor) -> bool:
    """Tell whether the elements fill one stretch of memory, in any order of the axes."""
    if not is_plain(tensor):
        return False
    if tensor.is_contiguous():
        return True
    axes = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(axes).is_contiguous()


def same_order(a: Tensor, b: Tensor) -> bool:
    """Tell whether two tensors of one shape lay their elements out alike."""
    return a.stride() == b.stride() or all(
        size == 1 or i == j for size, i, j in zip(a.shape, a.stride(), b.stride(), strict=True)
    )


def is_twin(tensor: Tensor, reference: Tensor) -> bool:
    """Tell whether `tensor`, which has the shape of `reference`, is plain and has its device and order in memory."""
    return is_plain(tensor) and tensor.device == reference.device and same_order(tensor, reference)


def guard(tensors: list[Tensor]) -> Any:
    """Make torch.compile's native check that tensors have the class, device, dtype, shape and strides of these."""
    return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)


def share_memory(params: list[Tensor]) -> bool:
    """Tell whether any two of the parameters may overlap."""
    if len(set(map(id, params))) < len(params):
        return True
    spans = sorted((*_position(p), _bytes_spanned(p)) for p in params if is_plain(p) and p.numel())
    return any(
        region == next_region and start + length > next_start
        for (region, start, length), (next_region, next_start, _) in itertools.pairwise(spans)
    )


def _position(tensor: Tensor) -> tuple[int, int]:
    """Give a region of memory, and the tensor's first byte in it."""
    if tensor.is_cpu or tensor.is_cuda:
        return 0, tensor.data_ptr()
    # Elsewhere `data_ptr` need not be an address of elements: on MPS it is that of a small handle.
    return tensor.untyped_storage()._cdata, int(tensor.storage_offset()) * tensor.itemsize


def _bytes_spanned(tensor: Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def dense_gradient(param: Any) -> Tensor:
    """Give the parameter's gradient, dense and sharded like it. It may be `param.grad` itself: never write to it."""
    grad = param.grad
    if grad.shape != param.shape:
        raise RuntimeError(f"a parameter of shape {tuple(param.shape)} has a gradient of shape {tuple(grad.shape)}")
    if is_sharded(grad) and not _placed_alike(grad, param):
        grad = grad.redistribute(placements=param.placements)
    if grad.layout != torch.strided:
        grad = grad.to_dense()
    return grad.resolve_conj() if grad.is_conj() else grad


def conform(name: str, value: Any, param: Any) -> Tensor:
    """Give a buffer its parameter's device, sharding and order in memory. It is copied only if it must be."""
    if not isinstance(value, Tensor) or value.shape != param.shape:
        found = f"has shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"is a {type(value).__name__}"
        raise ValueError(
            f"the optimizer's state {name!r} {found}, but its parameter has shape {tuple(param.shape)}: "
            "was the state saved for another model, or the parameter resized?"
        )
    dtype = state_dtype(param)
    if is_sharded(param) and not (is_sharded(value) and _placed_alike(value, param)):
        value = shard_like(whole(value).to(param.device), param)
    elif not is_sharded(param):
        value = whole(value)
    if value.layout != torch.strided:
        value = value.to_dense()
    ours, theirs = local(value), local(param)
    in_order = not is_flat(theirs) or (is_plain(ours) and same_order(ours, theirs))
    if in_order and value.dtype == dtype and value.device == param.device:
        return value
    return torch.empty_like(param, dtype=dtype).copy_(value)


def whole(tensor: Any) -> Tensor:
    """Give all of a tensor, gathered from every process if it is sharded."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def shard_like(tensor: Tensor, param: Any) -> Tensor:
    """Split a tensor that every process holds as `param` is split, without communication."""
    if not is_sharded(param):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, param.device_mesh, param.placements, src_data_rank=None)
