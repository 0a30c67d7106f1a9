"""Packs a task for workers, with its arrays apart so that the workers of a machine can share one copy."""

import io
import mmap
import pickle
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import numpy as np
import torch

from steepest.errors import SteepestError, blame, is_our_bug
from steepest.origins import is_users
from steepest.torch_internals import add_gradient_hooks, gradient_hooks, typed, untyped

SMALL_BYTES = 4096
ALIGNMENT = 64  # torch aligns its own tensors so.

Spans = tuple[tuple[int, int], ...]  # Where each part of a file starts and ends.


class UnsendableError(SteepestError):
    """A task cannot be sent to workers. It can still train in this process."""


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, buffers: list[pickle.PickleBuffer]) -> None:
        super().__init__(file, protocol=5, buffer_callback=buffers.append)
        self.arrays: dict[tuple[int, int], np.ndarray] = {}

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.storage.TypedStorage:
            storage = untyped(value)
            if storage.device.type == "cpu" and storage.nbytes() > SMALL_BYTES:
                # One array for each storage, so that tensors that share it go on sharing it.
                as_bytes = torch.empty(0, dtype=torch.uint8).set_(storage)
                array = self.arrays.setdefault((storage.data_ptr(), storage.nbytes()), as_bytes.numpy())
                return _storage, (array, value.dtype)
        elif type(value) is np.memmap and isinstance(value.base, mmap.mmap) and value.filename is not None:
            order = "F" if np.isfortran(value) else "C"
            return np.memmap, (value.filename, value.dtype, "c", value.offset, value.shape, order)
        elif type(value) is torch.nn.Parameter and any(hooks := gradient_hooks(value)):
            return *value.__reduce_ex__(5), hooks, None, None, add_gradient_hooks
        return super().reducer_override(value)


def _storage(array: np.ndarray, dtype: torch.dtype) -> Any:
    return typed(torch.from_numpy(array).untyped_storage(), dtype)


@contextmanager
def _by_value(modules: list[ModuleType]) -> Iterator[None]:
    added = [module for module in modules if module.__name__ not in cloudpickle.list_registry_pickle_by_value()]
    for module in added:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in added:
            cloudpickle.unregister_pickle_by_value(module)


def pack(value: Any) -> list[memoryview]:
    """Return a pickle of the value, followed by its arrays.

    The user's modules go by value where they can: workers then need no copy of the files, see the globals as they are
    now, and are not affected by later edits.
    """
    own = [
        module
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and module.__name__ == name != "__main__" and is_users(module)
    ]
    for modules in own, []:
        file, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
        try:
            with _by_value(modules):
                _Pickler(file, buffers).dump(value)
            return [file.getbuffer(), *(buffer.raw() for buffer in buffers)]
        except Exception as error:  # Each object refuses in its own way.
            if is_our_bug(error) and "pickle" not in str(error).lower():
                raise
            failure = error
    raise UnsendableError(f"The task or an optimizer cannot be sent to workers ({failure}).") from failure


def pack_whole(value: Any) -> bytes:
    """Return what `pack` does as one pickle, which a process can load without importing this module."""
    first, *arrays = map(bytes, pack(value))
    return pickle.dumps((first, arrays))


def unpack(parts: Sequence[Any]) -> Any:
    """Return the value that `pack` made these parts of."""
    try:
        with blame("Loading the task in a worker"):
            return pickle.loads(parts[0], buffers=parts[1:])
    except SteepestError as error:
        raise UnsendableError(str(error)) from error


def write(parts: Sequence[memoryview], path: Path) -> Spans:
    """Write the parts to one file, and return where each lies."""
    spans = []
    with path.open("wb") as file:
        for part in parts:
            file.write(bytes(-file.tell() % ALIGNMENT))
            spans.append((file.tell(), file.tell() + part.nbytes))
            file.write(part)
    return tuple(spans)


def read(path: Path, spans: Spans) -> list[memoryview]:
    """Return the parts of a file, in pages that all processes share until one writes to them."""
    with path.open("rb") as file:
        memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    return [memory[start:end] for start, end in spans]
