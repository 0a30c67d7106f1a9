"""Turns a task's data into one of two things: examples that can be picked by row, or a loader of batches."""

import copy
import multiprocessing
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import (
    ChainDataset,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    TensorDataset,
    default_collate,
)

from steepest.errors import SteepestError
from steepest.tasks.task import Task

_SIGNED = {torch.uint16: torch.int32, torch.uint32: torch.int64, torch.uint64: torch.int64}  # torch cannot index those.


def map_leaves(function: Callable[[Any], Any], batch: Any) -> Any:
    """Apply `function` to all that a batch holds inside tuples, lists, mappings and dataclasses."""
    if isinstance(batch, Tensor | PackedSequence):
        return function(batch)
    if isinstance(batch, tuple | list):
        parts = [map_leaves(function, part) for part in batch]
        return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)
    if isinstance(batch, Mapping):
        entries = {key: map_leaves(function, part) for key, part in batch.items()}
        return entries if isinstance(batch, dict) else type(batch)(entries)  # type: ignore[call-arg]
    if is_dataclass(batch) and not isinstance(batch, type):
        return replace(batch, **{f.name: map_leaves(function, getattr(batch, f.name)) for f in fields(batch) if f.init})
    return function(batch)


def leaves(batch: Any) -> list[Any]:
    """Return all that a batch holds, in order."""
    found: list[Any] = []

    def note(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(note, batch)
    return found


def join(batches: list[Any]) -> Any:
    """Concatenate batches of tensors into one batch."""
    columns = (torch.cat(column) for column in zip(*map(leaves, batches), strict=True))
    return map_leaves(lambda _: next(columns), batches[0])


@dataclass(frozen=True)
class TensorColumns:
    """Tensors in memory with a row for each example, nested as a batch is."""

    tensors: Any

    def __len__(self) -> int:
        return len(leaves(self.tensors)[0])

    def fetch(self, rows: Tensor) -> Any:
        """Return these rows as a batch."""
        return map_leaves(lambda part: part.index_select(0, rows.to(part.device, non_blocking=True)), self.tensors)


@dataclass(frozen=True)
class Items:
    """A map-style data set, read example by example."""

    dataset: Any
    collate: Callable[[list[Any]], Any]

    def __len__(self) -> int:
        return len(self.dataset)

    def fetch(self, rows: Tensor) -> Any:
        """Return these rows as a batch."""
        if hasattr(self.dataset, "__getitems__"):
            return self.collate(self.dataset.__getitems__(rows.tolist()))
        return self.collate([self.dataset[row] for row in rows.tolist()])


@dataclass(frozen=True)
class Examples:
    """Some rows of a data set."""

    store: TensorColumns | Items
    rows: Tensor
    batch_size: int

    @property
    def batch_count(self) -> int:
        """The number of batches. A lone last example joins the batch before it, as BatchNorm cannot train on one."""
        whole, rest = divmod(len(self.rows), self.batch_size)
        return max(1, whole + (rest > 1))

    def batches(self, seed: int, shuffle: bool, epoch: int | None = None) -> Iterator[Any]:
        """Yield the batches of one pass."""
        rows = self.rows
        if isinstance(self.store, Items):
            _set_epoch(self.store.dataset, epoch)
        if shuffle:
            rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))]
        for part in rows.tensor_split([self.batch_size * i for i in range(1, self.batch_count)]):
            yield self.store.fetch(part)


@dataclass(frozen=True)
class Loader:
    """Batches that the user's own loader or function makes, in an order of its own."""

    make: Callable[[int], Iterable[Any]]
    batch_count: int | None = None

    def batches(self, seed: int, shuffle: bool, epoch: int | None = None) -> Iterator[Any]:
        """Yield the batches of one pass."""
        batches = self.make(seed)
        _set_epoch(batches, epoch)
        yield from _reseedable(batches) if isinstance(batches, DataLoader) and batches.num_workers else batches


@dataclass(frozen=True)
class Stream:
    """An `IterableDataset`, in batches."""

    dataset: Iterable[Any]
    batch_size: int
    collate: Callable[[list[Any]], Any]

    def __iter__(self) -> Iterator[Any]:
        waiting: list[Any] = []
        for example in self.dataset:
            waiting.append(example)
            if len(waiting) == self.batch_size + 2:
                yield self.collate(waiting[:-2])
                waiting = waiting[-2:]
        if self.batch_size == 1:
            yield from (self.collate([example]) for example in waiting)
        elif waiting:  # A lone last example joins the batch before it.
            yield self.collate(waiting)


def _parts(data: Any) -> list[Any]:
    """Return a loader or data set, and the samplers and data sets inside it."""
    found, waiting = {}, [data]
    while waiting:
        if id(part := waiting.pop()) not in found and hasattr(part, "__dict__"):
            found[id(part)] = part
            waiting += [vars(part).get(name) for name in ("sampler", "batch_sampler", "dataset")]
            waiting += part.datasets if isinstance(part, ConcatDataset | ChainDataset) else []
    return list(found.values())


def _set_epoch(data: Any, epoch: int | None) -> None:
    for part in _parts(data) if epoch is not None else ():
        if callable(getattr(type(part), "set_epoch", None)):
            part.set_epoch(epoch)


def _reseedable(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Return a copy of a loader, whose workers start afresh for each pass, and only by forking.

    Any other start would run a script without a `__main__` guard again, and could not find classes that came by value.
    """
    loader = copy.copy(loader)
    vars(loader)["persistent_workers"] = False  # A DataLoader refuses to have this set as an attribute.
    if sys.platform == "linux" and not multiprocessing.current_process().daemon:
        loader.multiprocessing_context = "fork"
    else:
        loader.num_workers, loader.timeout = 0, 0
    return loader


Source = Examples | Loader


def as_source(split: str, data: Any, task: Task) -> Source:
    """Return the data that the user gave for one split, as `Examples` or a `Loader`."""
    data = _formatted(split, data, task)
    if isinstance(data, IterableDataset):
        data = Stream(data, task.batch_size, task.collate or default_collate)
    if isinstance(data, DataLoader | Stream):
        return Loader(partial(_same_loader, data))
    if callable(data) and not hasattr(data, "__getitem__"):
        return Loader(data)
    store: TensorColumns | Items
    if type(data) is TensorDataset and task.collate is None:
        store = _columns(split, data.tensors)
    elif _is_columns(data):
        if task.collate is not None:
            raise SteepestError(f"collate needs a Dataset or a list of examples, but {split} is already in tensors.")
        store = _columns(split, _matched(split, data, task.train, task.group_by))
    elif isinstance(data, Sized) and hasattr(data, "__getitem__") and not isinstance(data, str | bytes):
        store = Items(data, task.collate or default_collate)
    else:
        raise SteepestError(
            f"{split} is a {type(data).__name__}. It must be a pair (inputs, targets), a Dataset, a list of examples, "
            "a DataLoader, or a function seed -> batches."
        )
    if len(store) == 0:
        raise SteepestError(f"{split} has no examples.")
    return Examples(store, torch.arange(len(store)), task.batch_size)


def users_objects(source: Source) -> Any:
    """Return the user's objects that run when this source is read, or None for plain tensors."""
    if isinstance(source, Loader):
        return source.make
    return source.store if isinstance(source.store, Items) else None


def _same_loader(loader: Any, seed: int) -> Any:
    """Samplers with a generator or seed of their own would give every repeat the same order."""
    for part in _parts(loader):
        if isinstance(generator := vars(part).get("generator"), torch.Generator):
            generator.manual_seed(seed)
        if isinstance(part, DistributedSampler):
            part.seed = seed
    return loader


def _formatted(split: str, data: Any, task: Task) -> Any:
    """Hugging Face's data sets give lists unless they are told otherwise."""
    kinds = {kind.__name__ for kind in type(data).__mro__ if kind.__module__.startswith("datasets.")}
    if "DatasetDict" in kinds:
        raise SteepestError(f"{split} is a DatasetDict. Pass one of its splits, as in data[{next(iter(data))!r}].")
    if "Dataset" in kinds and data.format["type"] is None and task.collate is None:
        return data.with_format("torch")
    return data


def _is_columns(data: Any) -> bool:
    if isinstance(data, list):
        return len(data) == 2 and all(hasattr(part, "shape") for part in data)
    return isinstance(data, tuple | Mapping) or hasattr(data, "__array__")


def _matched(split: str, data: Any, train: Any, group_by: Any) -> Any:
    """Put each frame's columns in the order of the training frame's, and drop the one that names the groups."""
    are_sequences = isinstance(data, tuple | list) and isinstance(train, tuple | list)
    if are_sequences and _is_columns(data) and len(data) == len(train):
        return tuple(_matched(split, *pair, group_by) for pair in zip(data, train, strict=True))
    if isinstance(data, Mapping) and isinstance(train, Mapping):
        return {key: _matched(split, part, train.get(key), group_by) for key, part in data.items()}
    if not (hasattr(data, "columns") and hasattr(train, "columns")):
        return data
    own, wanted = (
        [name for name in frame.columns if not (isinstance(group_by, str) and name == group_by)]
        for frame in (data, train)
    )
    if odd := set(own) ^ set(wanted):
        raise SteepestError(f"The frames of train and {split} differ in these columns: {sorted(map(str, odd))}.")
    return data if list(data.columns) == wanted else data[wanted]


def _array(part: Any) -> np.ndarray:
    kinds = set(part.dtypes) if hasattr(part, "columns") else set()
    if len(kinds) > 1 or not all(isinstance(kind, np.dtype) for kind in kinds):  # They are mixed, or nullable.
        whole = all(kind.kind in "iu" for kind in kinds) and not part.isna().any(axis=None)
        part = part.astype(np.int64 if whole else np.float64)
    return np.require(part, requirements=["C", "W"])


def _columns(split: str, data: Any) -> TensorColumns:
    def convert(part: Any) -> Any:
        if isinstance(part, Mapping):
            return {key: convert(column) for key, column in part.items()}
        if isinstance(part, tuple):
            return tuple(map(convert, part))
        try:
            tensor = part.detach().cpu() if isinstance(part, Tensor) else torch.from_numpy(_array(part))
            return tensor.to(_SIGNED.get(tensor.dtype, tensor.dtype))
        except (TypeError, ValueError) as error:
            raise SteepestError(
                f"{split} holds a {type(part).__name__} that is not a block of numbers. Encode labels and text as "
                "numbers; for examples of different lengths, pass a list of them and a collate function."
            ) from error

    tensors = convert(tuple(data) if isinstance(data, list) else data)
    lengths = [len(column) if column.ndim else 0 for column in leaves(tensors)]
    if len(set(lengths)) != 1:
        raise SteepestError(
            f"The parts of {split} must have one row for each example, but their lengths are {lengths}."
        )
    if isinstance(tensors, tuple) and getattr(tensors[-1], "dtype", None) in (torch.int8, torch.int16, torch.int32):
        tensors = (*tensors[:-1], tensors[-1].long())  # torch's losses take class labels as int64.
    return TensorColumns(tensors)
