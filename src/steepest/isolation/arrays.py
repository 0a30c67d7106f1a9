"""Spare copies of tensors' and arrays' values. Memory that has not changed is never written to."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from steepest.errors import SteepestError
from steepest.memory import free_memory
from steepest.torch_internals import hook_tables, is_under_vmap, version

BULK_BYTES = 2**24  # A brief snapshot takes a tensor this large for data, unless it is known to be written to.
SMALL_BYTES = 2**16  # A quick restore compares tensors this small, and trusts the count of writes for the rest.
SPARE_SHARE = 0.25  # Large copies may take this share of the free memory.


class Arrays:
    """The tensors and arrays of one snapshot, each with a spare copy of its memory.

    Args:
        brief: The snapshot lasts only for a pause in a run, so copies stay on their tensors' devices.
        skips_data: Keep no copy of a large tensor or array that `looks_like_data`.
    """

    def __init__(self, brief: bool, skips_data: bool) -> None:
        self.brief, self.skips_data = brief, skips_data
        self.room: float | None = None  # The bytes left for large copies, which are measured at the first of them.
        self.tensors: list[tuple[Tensor, Tensor, bool, Tensor | None, list[bool]]] = []
        self.blocks: dict[Any, tuple[Tensor, Tensor | None, Tensor, int]] = {}  # The key is the address.
        self.arrays: list[tuple[np.ndarray, np.ndarray]] = []

    def keep_tensor(self, tensor: Tensor, is_weight: bool = False) -> list[Any]:
        """Copy `tensor`, and return what the caller must snapshot too: its tables of hooks and its gradient."""
        if is_under_vmap(tensor):
            raise SteepestError("the task keeps a tensor of one step in a variable of its own")
        is_lazy, tables = nn.parameter.is_lazy(tensor), hook_tables(tensor)
        if tensor.is_leaf:
            unhooked = [table is None for table in tables]
            self.tensors.append((tensor, tensor.data, tensor.requires_grad, tensor.grad, unhooked))
        if not is_lazy and (address := _address(tensor)) and address not in self.blocks:
            size = tensor.untyped_storage().nbytes()
            if is_weight or not (self.skips_data and looks_like_data(tensor)):
                block = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
                block = block if size % 8 or address[1] % 8 else block.view(torch.int64)  # This compares quicker.
                spare = None
                if is_weight or self._has_room(size):  # A GPU's memory is too scarce for a lasting copy.
                    spare = block.clone() if self.brief else block.to("cpu", copy=True)
                self.blocks[address] = block, spare, tensor, version(tensor)
        return [*tables, tensor.grad if tensor.is_leaf and not self.brief else None]

    def keep_array(self, array: np.ndarray) -> None:
        """Copy a NumPy array, unless it is read-only, a mapped file, or skipped as data."""
        is_bulk = isinstance(array, np.memmap) or (self.skips_data and looks_like_data(array))
        if array.flags.writeable and not is_bulk and self._has_room(array.nbytes):
            self.arrays.append((array, array.copy("K")))

    def holds_any(self, tensors: Iterable[Tensor]) -> bool:
        """Tell whether one of these tensors starts in memory that is kept here."""
        spans = [(block.data_ptr(), block.data_ptr() + block.nbytes) for block, *_ in self.blocks.values()]
        spans += [np.lib.array_utils.byte_bounds(array) for array, _ in self.arrays]
        if not spans:
            return False
        starts = np.fromiter((tensor.data_ptr() for tensor in tensors if tensor.layout == torch.strided), np.int64)
        return bool(np.diff(np.sort(starts).searchsorted(spans)).any())

    def restore(self, quick: bool) -> list[Any]:
        """Put back the values, and return the tensors and arrays whose values had changed.

        With `quick`, large arrays are skipped, and so are large tensors whose version counter has not moved.
        """
        changed: list[Any] = []
        for tensor, data, requires_grad, grad, unhooked in self.tensors:
            if tensor.grad is not grad:
                tensor.grad = None
            tensor.data = data
            if tensor.requires_grad != requires_grad:
                tensor.requires_grad = requires_grad
            if grad is not None:
                tensor.grad = grad
            for table, had_none in zip(hook_tables(tensor), unhooked, strict=True):
                if table and had_none:
                    table.clear()
        for block, spare, tensor, writes in self.blocks.values():
            is_written = version(tensor) != writes
            if spare is None:
                if is_written:
                    raise SteepestError(
                        f"A run changes a tensor of shape {tuple(tensor.shape)} in place, and there is no memory for "
                        "a copy to start the next run from. Change a clone of it."
                    )
            elif (is_written or not quick or block.nbytes <= SMALL_BYTES) and not block.equal(spare.to(block.device)):
                block.copy_(spare)
                changed.append(tensor)
        for array, original in self.arrays:
            if (not quick or array.nbytes <= 16 * SMALL_BYTES) and not _same(array, original):
                array[...] = original
                changed += [] if array.dtype.hasobject else [array]
        return changed

    def _has_room(self, size: int) -> bool:
        if size < BULK_BYTES:
            return True
        self.room = SPARE_SHARE * free_memory() if self.room is None else self.room
        if size > self.room:
            return False
        self.room -= size
        return True


def looks_like_data(value: Any) -> bool:
    """Tell whether `value` is a large array, or a large tensor that has never been written to in place."""
    if isinstance(value, Tensor):
        return value.untyped_storage().nbytes() >= BULK_BYTES and not version(value)
    return isinstance(value, np.ndarray) and value.nbytes >= BULK_BYTES


def _address(tensor: Tensor) -> tuple[torch.device, int] | None:
    """Return a key that tensors share if they share their memory, or None if the tensor has no plain memory."""
    is_plain = type(tensor.data) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    if is_plain and not tensor.is_meta and tensor.numel():
        return tensor.device, tensor.untyped_storage().data_ptr()
    return None


def _same(array: np.ndarray, spare: np.ndarray) -> bool:
    if array.dtype.hasobject:
        return False
    as_bits = f"u{array.itemsize}" if array.itemsize in (1, 2, 4, 8) else f"V{array.itemsize}"  # So NaN equals itself.
    return bool(np.array_equal(array.view(as_bits), spare.view(as_bits)))
