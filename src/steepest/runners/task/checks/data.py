"""Reads a task's data before training: finds its faults, hashes it, plans its splits, and gathers it into tensors."""

import hashlib
import math
from collections.abc import Iterator, Sized
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate

from steepest.errors import SteepestError, blame
from steepest.execution.generators import random_state, reseed
from steepest.identity.fingerprint import fingerprint
from steepest.isolation.overlap import overlap
from steepest.isolation.snapshot import StateSnapshot
from steepest.memory import free_memory
from steepest.seeds import derive
from steepest.tasks import sources
from steepest.tasks.holdout import Holdout, class_labels, group_numbers, plan_holdout
from steepest.tasks.sources import Examples, Items, Loader, Source, TensorColumns, leaves, users_objects
from steepest.tasks.task import Task

SAMPLE_BATCHES = 4
LONG_LIST = 1000
GATHER_SHARE = 0.2  # Data may take this share of the free memory, as joining it and sending it each make a copy.


class CheckedData:
    """Reads and checks a task's data. Raises SteepestError for data that would give wrong or unfair scores.

    Args:
        task: The task, with its data.
        code: The same task without its data.
        needs_val: Whether the study needs validation data.
        start: The snapshot of the task's code. The data's own objects are added to it.

    Attributes:
        sources: The data of each split that the user gave.
        gathered: Those data sets again, as tensors, that can be read once for the whole study.
        shared: The objects that both the task's code and those data sets can reach.
        holdout: How to take the missing splits off the training data, if any are missing.
        digest: A hash of the data.
    """

    def __init__(self, task: Task, code: Task, needs_val: bool, start: StateSnapshot) -> None:
        self.task, self.start, self.is_repeatable = task, start, True
        self.gathered: dict[str, Source] = {}
        self.notes: list[str] = []
        given = {split: data for split in ("train", "val", "test") if (data := getattr(task, split)) is not None}
        self.sources = {split: self._stacked(sources.as_source(split, data, task)) for split, data in given.items()}
        self.missing = tuple(split for split in (("test", "val") if needs_val else ("test",)) if split not in given)
        self.missing_names = " and ".join(reversed(self.missing))
        if self.missing and isinstance(self.sources["train"], Loader):
            raise SteepestError(f"A loader cannot be split, so the task needs its own {self.missing_names} data.")
        if task.val is not None and task.val is task.test and needs_val:
            raise SteepestError("val and test are the same data, so tuning would see the test metric. Leave val out.")

        # The objects behind the batches count too, as a later pass may draw on other parts of them.
        objects = list(map(users_objects, self.sources.values()))
        start.add(*objects)
        behind, contents = fingerprint(objects, code_only=task.version is not None), {}
        for split, source in list(self.sources.items()):
            with blame(f"Reading {split}"):
                if users_objects(source) is not None:
                    self._check_randomness(split, source)
                with start:
                    contents[split] = self._read(split, source)
        if task.version is None and needs_val and contents.get("test") in (contents["train"], contents.get("val", "")):
            raise SteepestError("test is the same data as train or val, so tuning would see the test metric.")
        self.holdout = self._plan_holdout() if self.missing else None
        self.digest = fingerprint((behind, contents, self.holdout, task.version))

        data_sets = [users_objects(self.sources[split]) for split in self.gathered]
        shared = overlap([code], data_sets) if data_sets else []
        self.gathered, self.shared = ({}, []) if shared is None else (self.gathered, shared)

    def _stacked(self, source: Source) -> Source:
        """Turn a long list of examples into one tensor for each column, which gives the very same batches.

        Copying, hashing and restoring its tensors one by one would take longer than many a study. The list stays as it
        is if the task's code can reach it, and so might change it in training.
        """
        task, examples = self.task, getattr(users_objects(source), "dataset", None)
        if not isinstance(source, Examples) or type(examples) is not list or len(examples) < LONG_LIST:
            return source
        if task.collate or callable(task.group_by) or isinstance(task.group_by, str) or id(examples) in self.start.seen:
            return source
        if not {tuple, list, dict} >= set(map(type, examples)):
            return source
        parts = list(chain.from_iterable(row.values() if type(row) is dict else row for row in examples))
        if not {Tensor, int, float} >= set(map(type, parts)):
            return source
        tensors = [part for part in parts if type(part) is Tensor]
        with suppress(RuntimeError, TypeError, KeyError):  # The examples may differ in shape, or be sparse.
            fits = sum(tensor.nbytes for tensor in tensors) < GATHER_SHARE * free_memory()
            if fits and not self.start.arrays.holds_any(tensors):
                columns = default_collate(examples)
                if all(column.is_cpu and not column.requires_grad for column in leaves(columns)):
                    return replace(source, store=TensorColumns(columns))
        return source

    def _check_randomness(self, split: str, source: Source) -> None:
        """Refuse data that its seed does not decide, and held-out data that is random, unless `version` is set."""
        is_vouched_for = self.task.version is not None
        with self.start:
            first = _batch_hashes(source, 0)
        with self.start:
            self.is_repeatable &= _batch_hashes(source, 0) == first
        if not self.is_repeatable and not is_vouched_for:
            raise SteepestError(
                f"{split} is not repeatable: two readings with the same seeds differ. Draw random numbers from "
                "the global generators or from the seed given, or set version= to vouch for the data as it is."
            )
        with self.start:
            if (split == "train" and not self.missing) or not _is_random(source, thorough=not is_vouched_for):
                return
        if split == "train":
            raise SteepestError(
                f"train gives random examples, and {self.missing_names} would be split off it with that "
                "augmentation. Pass them yourself, or move the augmentation into augment=."
            )
        if not is_vouched_for:
            raise SteepestError(
                f"{split} gives random examples. Take the augmentation out of it, or set version= if that is intended."
            )
        self.notes.append(f"The {split} data changes from one reading to the next.")

    def _read(self, split: str, source: Source) -> str:
        """Return a hash of a split's examples, unless `version` vouches for them. A loader's batches are counted."""
        task = self.task
        if isinstance(source, Examples):
            if task.version is not None:
                return str(len(source.rows))
            return self._gather(split, source) if isinstance(source.store, Items) else fingerprint(source.store.tensors)
        if task.version is not None:
            if split == "train" and task.epochs is not None:
                self.sources[split] = replace(source, batch_count=_count_batches(source))
            return ""
        loader = source.make(0)
        if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
            # Its sampler may leave some examples out of one pass that it takes in the next.
            self.sources[split] = replace(source, batch_count=len(loader))
            reseed(derive(0, "intake"))
            taken = sorted(set(map(str, leaves(list(islice(loader.batch_sampler or loader.sampler, len(loader)))))))
            items = Items(loader.dataset, list)
            return fingerprint(
                (_batch_hashes(Examples(items, torch.arange(len(items)), task.batch_size), 0, None), taken)
            )
        # Training by steps reads no more than this, so a stream without end is fine.
        limit = task.steps * task.accumulate if split == "train" and task.steps else None
        if not (hashes := _batch_hashes(source, 0, limit)):
            raise SteepestError(f"{split} gave no batches.")
        self.sources[split] = replace(source, batch_count=None if len(hashes) == limit else len(hashes))
        return fingerprint(hashes)

    def _gather(self, split: str, source: Examples) -> str:
        """Return a hash of a data set. Its batches are kept if they are tensors, fit in memory and are not random."""
        room = GATHER_SHARE * free_memory() if self.task.collate is None else -1
        hashes, kept, batches = [], [], _batches(source, 0)
        before = random_state()
        for batch in batches:
            parts = leaves(batch)
            hashes.append(fingerprint(parts))
            room -= sum(part.nbytes if type(part) is Tensor and not part.is_sparse else math.inf for part in parts)
            if room >= 0 and random_state() == before:
                kept.append(batch)
            else:
                room, kept = -1, []
        if kept:
            with suppress(RuntimeError):  # The batches may differ in shape.
                columns = sources.map_leaves(lambda column: column.detach().cpu(), sources.join(kept))
                self.gathered[split] = replace(source, store=TensorColumns(columns))
        return fingerprint(hashes)

    def _plan_holdout(self) -> Holdout:
        train: Any = self.sources["train"]
        with blame("Splitting train"), self.start:
            hashes, classes = _hashes_and_classes(self.gathered.get("train", train))
            return plan_holdout(self.missing, hashes, classes, group_numbers(self.task, train), self.task.ordered)


def _batches(source: Source, seed: int) -> Iterator[Any]:
    reseed(derive(seed, "intake"))
    return source.batches(seed, shuffle=False)


def _batch_hashes(source: Source, seed: int, limit: int | None = SAMPLE_BATCHES) -> list[str]:
    return [fingerprint(leaves(batch)) for batch in islice(_batches(source, seed), limit)]


def _is_random(source: Source, thorough: bool) -> bool:
    """Tell whether two seeds give other examples. A loader that only shuffles them does not count."""

    def sorted_rows(seed: int) -> list[str]:
        tensors = (leaf for batch in _batches(source, seed) for leaf in leaves(batch) if isinstance(leaf, Tensor))
        return sorted(fingerprint(row) for tensor in tensors for row in torch.atleast_1d(tensor))

    if _batch_hashes(source, 0) != _batch_hashes(source, 1):
        return isinstance(source, Examples) or not thorough or sorted_rows(0) != sorted_rows(1)
    if not thorough or isinstance(source, Loader):
        return False
    # A rare transform may not have shown yet, but deciding whether to apply it draws random numbers.
    batches = _batches(source, 0)
    before = random_state()
    next(batches)
    return random_state() != before and _batch_hashes(source, 0, None) != _batch_hashes(source, 1, None)


def _hashes_and_classes(source: Any) -> tuple[np.ndarray, np.ndarray | None]:
    """Return a hash of each row, and each row's class if the data has class labels."""
    store, hashes = source.store, list[Any]()
    if isinstance(store, TensorColumns):
        for chunk in zip(*(column.split(4096) for column in leaves(store)), strict=True):
            parts = [part.to_dense().flatten().contiguous().view(torch.uint8).reshape(len(part), -1) for part in chunk]
            hashes += [hashlib.sha1(row, usedforsecurity=False).digest()[:12] for row in torch.cat(parts, 1).numpy()]
        return np.array(hashes), class_labels(store.tensors, len(source.rows))
    classes: list[Any] = []
    for batch in _batches(replace(source, store=replace(store, collate=list)), 0):
        hashes += [fingerprint(leaves(example)) for example in batch]
        if not classes or classes[-1] is not None:
            classes.append(class_labels(store.collate(batch), len(batch)))
    return np.array(hashes), None if classes[-1] is None else np.concatenate(classes)


def _count_batches(loader: Loader) -> int:
    batches = loader.make(0)
    if isinstance(batches, Sized):
        with suppress(TypeError):  # A DataLoader over a stream has no length.
            return len(batches)
    return sum(1 for _ in batches)
