"""Reads a task's data before training: finds its faults, hashes it, plans its splits, and gathers it if it can."""

import hashlib
from collections.abc import Iterator, Sized
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate

from steepest.errors import SteepestError, blame
from steepest.execution.generators import random_state, reseed
from steepest.identity.fingerprint import fingerprint
from steepest.isolation.snapshot import StateSnapshot
from steepest.memory import free_memory
from steepest.seeds import derive
from steepest.tasks.holdout import Holdout, class_labels, group_numbers, plan_holdout
from steepest.tasks.sources import (
    Examples,
    Items,
    Loader,
    Source,
    TensorColumns,
    join,
    leaves,
    map_leaves,
    users_objects,
)
from steepest.tasks.task import Task

SAMPLE_BATCHES = 4
LONG_LIST = 1000
GATHER_SHARE = 0.2  # of free memory: joining the batches and handing them to workers each take a copy


@dataclass
class Data:
    """A task's data by split. `gathered` has those data sets again, in tensors, that can be read once."""

    sources: dict[str, Source]
    gathered: dict[str, Source] = field(default_factory=dict)
    holdout: Holdout | None = None
    digest: str = ""
    repeatable: bool = True
    notes: list[str] = field(default_factory=list)


def stack_long_list(source: Source, task: Task, code: StateSnapshot) -> Source:
    """Turn a long list of examples into one tensor for each column, which gives the very same batches.

    Copying, hashing and restoring its tensors one by one would take longer than many a study. The list stays as it is
    if the task's `code` can reach it, and so might change it in training.
    """
    if not (isinstance(source, Examples) and isinstance(source.store, Items) and type(source.store.dataset) is list):
        return source
    examples, needs_examples = source.store.dataset, task.collate or callable(task.group_by)
    if len(examples) < LONG_LIST or needs_examples or isinstance(task.group_by, str) or id(examples) in code.seen:
        return source
    if not {tuple, list, dict} >= set(map(type, examples)):
        return source
    parts = list(chain.from_iterable(each.values() if type(each) is dict else each for each in examples))
    if not {Tensor, int, float} >= set(map(type, parts)):
        return source
    tensors = [part for part in parts if type(part) is Tensor]
    with suppress(RuntimeError, TypeError, KeyError):  # the examples differ in shape, or are sparse
        if sum(each.nbytes for each in tensors) < GATHER_SHARE * free_memory() and not code.arrays.holds_any(tensors):
            columns = default_collate(examples)
            if all(column.is_cpu and not column.requires_grad for column in leaves(columns)):
                return replace(source, store=TensorColumns(columns))
    return source


def take_in(task: Task, sources: dict[str, Source], tuned: bool, start: StateSnapshot) -> Data:
    data, train = Data(dict(sources)), sources["train"]
    missing = tuple(split for split in (("test", "val") if tuned else ("test",)) if split not in sources)
    if missing and isinstance(train, Loader):
        raise SteepestError(f"A loader cannot be split, so the task needs its own {' and '.join(missing[::-1])} data.")
    if task.val is not None and task.val is task.test and tuned:
        raise SteepestError("val and test are the same data, so tuning would see the test metric. Leave val out.")
    # What is behind the batches counts too: a later pass may draw on other parts of it.
    behind = fingerprint(list(map(users_objects, sources.values())), code_only=task.version is not None)
    contents = {}
    for split, source in sources.items():
        with blame(f"Reading {split}"):
            if users_objects(source) is not None:
                _check_randomness(split, source, task, missing, data, start)
            with start:
                contents[split] = _read(split, source, task, data)
    if task.version is None and tuned and contents.get("test") in (contents["train"], contents.get("val", "")):
        raise SteepestError("test is the same data as train or val, so tuning would see the test metric.")
    if missing:
        assert isinstance(train, Examples)
        with blame("Splitting train"), start:
            kinds, classes = _kinds_and_classes(data.gathered.get("train", train))  # type: ignore[arg-type]
            data.holdout = plan_holdout(missing, kinds, classes, group_numbers(task, train), task.ordered)
    data.digest = fingerprint((behind, contents, data.holdout, task.version))
    return data


def _batches(source: Source, seed: int) -> Iterator[Any]:
    reseed(derive(seed, "intake"))
    return source.batches(seed, shuffle=False)


def _sample(source: Source, seed: int, batches: int | None = SAMPLE_BATCHES) -> list[str]:
    return [fingerprint(leaves(batch)) for batch in islice(_batches(source, seed), batches)]


def _rows(source: Source, seed: int) -> list[str]:
    """The examples of a pass, whatever their order."""
    tensors = (leaf for batch in _batches(source, seed) for leaf in leaves(batch) if isinstance(leaf, Tensor))
    return sorted(fingerprint(row) for tensor in tensors for row in torch.atleast_1d(tensor))


def _is_random(source: Source, thorough: bool) -> bool:
    if _sample(source, 0) != _sample(source, 1):
        return isinstance(source, Examples) or not thorough or _rows(source, 0) != _rows(source, 1)
    if not thorough or isinstance(source, Loader):
        return False
    # A rare transform may not have shown yet, but deciding whether to apply it draws random numbers.
    batches = _batches(source, 0)
    before = random_state()
    next(batches)
    return random_state() != before and _sample(source, 0, None) != _sample(source, 1, None)


def _check_randomness(
    split: str, source: Source, task: Task, missing: tuple[str, ...], data: Data, start: StateSnapshot
) -> None:
    with start:
        first = _sample(source, 0)
    with start:
        is_repeatable = _sample(source, 0) == first
    if not is_repeatable and task.version is None:
        raise SteepestError(
            f"{split} is not repeatable: two readings with the same seeds differ. Draw random numbers from "
            "the global generators or from the seed given, or set version= to vouch for the data as it is."
        )
    data.repeatable &= is_repeatable
    with start:
        if (split == "train" and not missing) or not _is_random(source, thorough=task.version is None):
            return
    if split == "train":
        raise SteepestError(
            f"train gives random examples, and {' and '.join(missing[::-1])} would be split off it with that "
            "augmentation. Pass them yourself, or move the augmentation into augment=."
        )
    if task.version is None:
        raise SteepestError(
            f"{split} gives random examples. Take the augmentation out of it, or set version= if that is intended."
        )
    data.notes.append(f"The {split} data changes from one reading to the next.")


def _read(split: str, source: Source, task: Task, data: Data) -> str:
    """A hash of its examples, from one pass unless `version` vouches for them. It is counted or gathered on the way."""
    if task.version is not None:
        if isinstance(source, Loader) and split == "train" and task.epochs is not None:
            data.sources[split] = replace(source, batch_count=_count(source))
        return str(len(source.rows)) if isinstance(source, Examples) else ""
    if isinstance(source, Examples):
        return (
            fingerprint(source.store.tensors)
            if isinstance(source.store, TensorColumns)
            else _gather(split, source, task, data)
        )
    loader = source.make(0)
    if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
        # Its sampler may leave some examples out of one pass that it takes in the next.
        items, data.sources[split] = Items(loader.dataset, list), replace(source, batch_count=len(loader))
        reseed(derive(0, "intake"))
        taken = sorted(set(map(str, leaves(list(islice(loader.batch_sampler or loader.sampler, len(loader)))))))
        return fingerprint((_sample(Examples(items, torch.arange(len(items)), task.batch_size), 0, None), taken))
    # Training by steps reads no more than this, so a stream without end is fine.
    limit = task.steps * task.accumulate if split == "train" and task.steps else None
    if not (digests := _sample(source, 0, limit)):
        raise SteepestError(f"{split} gave no batches.")
    data.sources[split] = replace(source, batch_count=None if len(digests) == limit else len(digests))
    return fingerprint(digests)


def _gather(split: str, source: Examples, task: Task, data: Data) -> str:
    room = GATHER_SHARE * free_memory() if task.collate is None else -1
    digests, kept, batches = [], [], _batches(source, 0)
    before = random_state()
    for batch in batches:
        parts = leaves(batch)
        digests.append(fingerprint(parts))
        room -= sum(part.nbytes if type(part) is Tensor and not part.is_sparse else float("inf") for part in parts)
        if room >= 0 and random_state() == before:
            kept.append(batch)
        else:
            room, kept = -1, []
    if kept:
        with suppress(RuntimeError):  # batches whose shapes differ
            columns = TensorColumns(map_leaves(lambda column: column.detach().cpu(), join(kept)))
            data.gathered[split] = replace(source, store=columns)
    return fingerprint(digests)


def _kinds_and_classes(source: Examples) -> tuple[np.ndarray, np.ndarray | None]:
    """For each row a hash of it, and its class if it has one."""
    store, count = source.store, len(source.rows)
    if isinstance(store, TensorColumns):
        labels = class_labels(store.tensors, count)
        return _row_hashes(leaves(store)), None if labels is None else labels.numpy()
    kinds, classes = [], list[Tensor | None]()
    for batch in _batches(replace(source, store=replace(store, collate=list)), 0):
        kinds += [fingerprint(leaves(example)) for example in batch]
        if not classes or classes[-1] is not None:
            classes.append(class_labels(store.collate(batch), len(batch)))
    return np.array(kinds), None if classes[-1] is None else torch.cat(classes).numpy()  # type: ignore[arg-type]


def _row_hashes(columns: list[Tensor]) -> np.ndarray:
    hashes = []
    for chunk in zip(*(column.split(4096) for column in columns), strict=True):
        rows = torch.cat(
            [part.to_dense().flatten().contiguous().view(torch.uint8).reshape(len(part), -1) for part in chunk], 1
        )
        hashes += [hashlib.sha1(row, usedforsecurity=False).digest()[:12] for row in rows.numpy()]
    return np.array(hashes)


def _count(loader: Loader) -> int:
    batches = loader.make(0)
    if isinstance(batches, Sized):
        with suppress(TypeError):  # a DataLoader over a stream
            return len(batches)
    return sum(1 for _ in batches)
