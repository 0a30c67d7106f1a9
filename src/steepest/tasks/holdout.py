"""Takes validation and test rows off the training data, as a careful person would."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from steepest.errors import SteepestError
from steepest.tasks.sources import Examples, TensorColumns, map_leaves
from steepest.tasks.task import Task

SHARE = 5  # a missing split takes one example in this many
FEWEST_KINDS = 10  # with fewer distinct examples, repetition is the data's nature and no leak
MOST_CLASSES = 5000


@dataclass(frozen=True)
class Holdout:
    """The rows of a unit stay together: they are duplicates, or of one group."""

    splits: tuple[str, ...]  # those to make
    units: np.ndarray  # of each row, numbered from 0
    strata: np.ndarray  # of each unit, the rarest class first
    ordered: bool

    def rows(self, seed: int) -> dict[str, Tensor]:
        """The rows of each split, and those left to train on."""
        sizes, quota = np.bincount(self.units), len(self.units) // SHARE
        side = np.full(len(sizes), len(self.splits))
        if self.ordered:
            last_rows = np.zeros(len(sizes), int)
            np.maximum.at(last_rows, self.units, np.arange(len(self.units)))
            order, strata = np.argsort(-last_rows), np.zeros_like(self.strata)
        else:
            order, strata = np.random.default_rng(seed).permutation(len(sizes)), self.strata
            outsized = sizes * (sizes > quota)  # left to train on, the largest above all
            order = order[np.lexsort((outsized[order], strata[order]))]
        classes = np.split(order, np.flatnonzero(np.diff(strata[order])) + 1)
        taken, passed = [0] * len(self.splits), 0
        for units in classes:
            passed += sizes[units].sum()
            for index in range(len(self.splits)):
                middles = np.cumsum(sizes[units]) - sizes[units] / 2
                room = len(units) - (len(self.splits) - index)  # one for each later split, and one to train on
                wanted = np.searchsorted(middles, passed // SHARE - taken[index], "right")
                is_owed_one = room > 0 and len(classes) <= quota
                count = max(min(wanted, max(room, len(units) > 1)), is_owed_one)
                side[units[:count]] = index
                taken[index] += sizes[units[:count]].sum()
                units = units[count:]
        if not all(taken):  # no class has a unit to spare
            return Holdout(self.splits, self.units, np.zeros_like(self.strata), self.ordered).rows(seed)
        names = enumerate((*self.splits, "train"))
        return {name: torch.from_numpy(np.flatnonzero(side[self.units] == index)) for index, name in names}


def plan_holdout(
    splits: tuple[str, ...], kinds: np.ndarray, classes: np.ndarray | None, groups: np.ndarray | None, ordered: bool
) -> Holdout:
    """`kinds` is equal for duplicate rows, `classes` for those with one label, and `groups` as the user says."""
    if len(kinds) < SHARE:
        raise SteepestError(f"train has {len(kinds)} examples: too few to split {' and '.join(splits)} off it.")
    _, first_rows, kinds = np.unique(kinds, return_index=True, return_inverse=True)
    kinds = np.argsort(np.argsort(first_rows))[kinds]  # in the order of the rows, whatever their hashes
    units = np.arange(len(kinds)) if ordered or kinds.max() + 1 < FEWEST_KINDS else kinds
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
    """Groups that share a duplicate become one."""
    from scipy.sparse import coo_array, csgraph

    nodes = groups.max() + kinds.max() + 2
    links = coo_array((np.ones(len(groups), bool), (groups, groups.max() + 1 + kinds)), (nodes, nodes))
    return np.unique(csgraph.connected_components(links, directed=False)[1][groups], return_inverse=True)[1]


def class_labels(batch: Any, rows: int) -> Tensor | None:
    """The column of a batch that looks like class labels: the last, or one with a label's name."""
    found: list[Any] = []
    named = [part for key, part in batch.items() if _is_label_name(key)] if isinstance(batch, Mapping) else []
    map_leaves(lambda leaf: found.append(leaf) or leaf, named or batch)  # type: ignore[func-returns-value]
    column = found[-1] if found else None
    if not isinstance(column, Tensor) or column.layout != torch.strided or column.shape[:1] != (rows,):
        return None
    table = column.detach().cpu().reshape(rows, -1)
    if table.is_complex() or column.ndim > 2 or not table.equal(table.long().to(table.dtype)):
        return None
    if table.shape[1] == 1:
        return table[:, 0].long()
    is_marks = table.shape[1] > 0 and bool(((table == 0) | (table == 1)).all())  # one-hot, or several labels
    return table.byte().argmax(1) if is_marks else None


def _is_label_name(key: Any) -> bool:
    return str(key).lower() in ("label", "labels", "target", "targets", "y", "class")


def group_numbers(task: Task, train: Examples) -> np.ndarray | None:
    """What `group_by` says of each row, as numbers from 0."""
    if (values := task.group_by) is None:
        return None
    count, store = len(train.rows), train.store

    def example(row: int) -> Any:
        return (
            map_leaves(lambda column: column[row], store.tensors)
            if isinstance(store, TensorColumns)
            else store.dataset[row]
        )

    if callable(values):
        values = [values(example(row)) for row in range(count)]
    elif isinstance(name := values, str):
        values = (
            _column(name, task.train) if isinstance(store, TensorColumns) else [example(r)[name] for r in range(count)]
        )
    values = [each.tolist() if hasattr(each, "tolist") else each for each in _as_list(values)]
    if len(values) != count:
        raise SteepestError(f"group_by has {len(values):,} values, and train has {count:,} examples.")
    numbers: dict[str, int] = {}
    if missing := [row for row, each in enumerate(values) if str(each) in ("None", "nan", "<NA>", "NaT")]:
        raise SteepestError(f"group_by has no value for {len(missing):,} examples, first for row {missing[0]}.")
    return np.array([numbers.setdefault(repr(each), len(numbers)) for each in values])


def _as_list(values: Any) -> Sequence[Any]:
    return values.tolist() if hasattr(values, "tolist") else list(values)


def _column(name: str, data: Any) -> Any:
    for part in data if isinstance(data, tuple | list) else [data]:
        if name in (part if isinstance(part, Mapping) else getattr(part, "columns", ())):
            return part[name]
        if name in getattr(getattr(part, "index", None), "names", ()):
            return part.index.get_level_values(name)
    raise SteepestError(f"group_by names the column {name!r}, which train does not have.")
