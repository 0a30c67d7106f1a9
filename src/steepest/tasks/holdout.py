"""Splits validation and test rows off the training data, keeping the shares of classes and keeping groups whole."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from steepest.errors import SteepestError
from steepest.tasks.sources import Examples, TensorColumns, leaves, map_leaves
from steepest.tasks.task import Task

SHARE = 5  # A missing split takes one example in this many.
FEWEST_DISTINCT = 10  # With fewer distinct examples, repetition is the nature of the data and no leak.
MOST_CLASSES = 5000
_LABELS = "label", "labels", "target", "targets", "y", "class"


@dataclass(frozen=True)
class Holdout:
    """How to split the training rows. The rows of a unit, which are duplicates or of one group, stay together."""

    splits: tuple[str, ...]  # The names of the splits to make.
    units: np.ndarray  # Each row's unit, numbered from 0.
    strata: np.ndarray  # Each unit's class, numbered from the rarest.
    ordered: bool

    def rows(self, seed: int) -> dict[str, Tensor]:
        """Return the rows of each split for one seed, and under "train" those that are left."""
        sizes, quota = np.bincount(self.units), len(self.units) // SHARE
        side = np.full(len(sizes), len(self.splits))
        if self.ordered:
            last_rows = np.zeros(len(sizes), int)
            np.maximum.at(last_rows, self.units, np.arange(len(self.units)))
            order, strata = np.argsort(-last_rows), np.zeros_like(self.strata)
        else:
            order, strata = np.random.default_rng(seed).permutation(len(sizes)), self.strata
            outsized = sizes * (sizes > quota)  # These come last, and so are left to train on.
            order = order[np.lexsort((outsized[order], strata[order]))]
        classes = np.split(order, np.flatnonzero(np.diff(strata[order])) + 1)
        taken, passed = [0] * len(self.splits), 0
        for units in classes:
            passed += sizes[units].sum()
            for index in range(len(self.splits)):
                middles = np.cumsum(sizes[units]) - sizes[units] / 2
                room = len(units) - (len(self.splits) - index)  # Each later split and training need a unit.
                wanted = np.searchsorted(middles, passed // SHARE - taken[index], "right")
                is_owed_one = room > 0 and len(classes) <= quota
                count = max(min(wanted, max(room, len(units) > 1)), is_owed_one)
                side[units[:count]] = index
                taken[index] += sizes[units[:count]].sum()
                units = units[count:]
        if not all(taken):  # No class has a unit to spare, so classes are ignored.
            return Holdout(self.splits, self.units, np.zeros_like(self.strata), self.ordered).rows(seed)
        names = enumerate((*self.splits, "train"))
        return {name: torch.from_numpy(np.flatnonzero(side[self.units] == index)) for index, name in names}


def plan_holdout(
    splits: tuple[str, ...], hashes: np.ndarray, classes: np.ndarray | None, groups: np.ndarray | None, ordered: bool
) -> Holdout:
    """Plan the missing `splits` from each row's hash, class label and group."""
    if len(hashes) < SHARE:
        raise SteepestError(f"train has {len(hashes)} examples: too few to split {' and '.join(splits)} off it.")
    _, first_rows, kinds = np.unique(hashes, return_index=True, return_inverse=True)
    kinds = np.argsort(np.argsort(first_rows))[kinds]  # Their numbers follow the rows' order, not the hashes'.
    units = np.arange(len(kinds)) if ordered or kinds.max() + 1 < FEWEST_DISTINCT else kinds
    if groups is not None:
        if groups.max() < len(splits):
            raise SteepestError(
                f"group_by gives {groups.max() + 1} group(s): too few to split {' and '.join(splits)} off."
            )
        joined = _joined(groups, units)
        # Where duplicates link most groups, they are common values, as of a sensor at rest, and no copies.
        largest = max(np.bincount(groups).max(), len(groups) // SHARE)
        units = joined if np.bincount(joined).max() <= largest and joined.max() >= len(splits) else groups
    strata = np.zeros(units.max() + 1, int)
    if classes is not None:
        _, classes, counts = np.unique(classes, return_inverse=True, return_counts=True)
        if len(counts) <= min(MOST_CLASSES, len(classes) // 2):
            strata += len(counts)
            np.minimum.at(strata, units, np.argsort(np.argsort(counts, kind="stable"))[classes])
    return Holdout(splits, units, strata, ordered)


def _joined(groups: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    """Return each row's group, after merging the groups that share a duplicate."""
    from scipy.sparse import coo_array, csgraph

    nodes = groups.max() + kinds.max() + 2
    links = coo_array((np.ones(len(groups), bool), (groups, groups.max() + 1 + kinds)), (nodes, nodes))
    return np.unique(csgraph.connected_components(links, directed=False)[1][groups], return_inverse=True)[1]


def class_labels(batch: Any, rows: int) -> np.ndarray | None:
    """Return the column of a batch that looks like class labels: the last, or one with a label's name."""
    named = [part for key, part in batch.items() if str(key).lower() in _LABELS] if isinstance(batch, Mapping) else []
    column = next(reversed(leaves(named or batch)), None)
    if not isinstance(column, Tensor) or column.layout != torch.strided or column.shape[:1] != (rows,):
        return None
    table = column.detach().cpu().reshape(rows, -1)
    if table.is_complex() or column.ndim > 2 or not table.equal(table.long().to(table.dtype)):
        return None
    if table.shape[1] == 1:
        return table[:, 0].long().numpy()
    is_marks = table.shape[1] > 0 and bool(((table == 0) | (table == 1)).all())  # It is one-hot, or multi-label.
    return table.byte().argmax(1).numpy() if is_marks else None


def group_numbers(task: Task, train: Examples) -> np.ndarray | None:
    """Return the group of each row by the task's `group_by`, as numbers from 0."""
    if (values := task.group_by) is None:
        return None
    count, store = len(train.rows), train.store

    def example(row: int) -> Any:
        if isinstance(store, TensorColumns):
            return map_leaves(lambda column: column[row], store.tensors)
        return store.dataset[row]

    if callable(values):
        values = [values(example(row)) for row in range(count)]
    elif isinstance(values, str) and isinstance(store, TensorColumns):
        values = _column(values, task.train)
    elif isinstance(values, str):
        values = [example(row)[values] for row in range(count)]
    values = list(map(_plain, _plain(values)))
    if len(values) != count:
        raise SteepestError(f"group_by has {len(values):,} values, and train has {count:,} examples.")
    if missing := [row for row, value in enumerate(values) if str(value) in ("None", "nan", "<NA>", "NaT")]:
        raise SteepestError(f"group_by has no value for {len(missing):,} examples, first for row {missing[0]}.")
    numbers: dict[str, int] = {}
    return np.array([numbers.setdefault(repr(value), len(numbers)) for value in values])


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _column(name: str, data: Any) -> Any:
    for part in data if isinstance(data, tuple | list) else [data]:
        if name in (part if isinstance(part, Mapping) else getattr(part, "columns", ())):
            return part[name]
        if name in getattr(getattr(part, "index", None), "names", ()):
            return part.index.get_level_values(name)
    raise SteepestError(f"group_by names the column {name!r}, which train does not have.")
