"""What one optimizer's trials say about its hyperparameters."""

from collections.abc import Sequence
from math import floor, log, log10
from statistics import median
from typing import Any, TypeGuard

import numpy as np

from steepest.records import Dimension, Outcome, Run
from steepest.summary import Edge

_MOST_CANDIDATES = 100  # This keeps the time of a recommendation linear in the number of runs.


def is_number(value: Any) -> TypeGuard[float]:
    """Whether a hyperparameter's value can be put on an axis."""
    return isinstance(value, int | float) and not isinstance(value, bool)


def tuning_score(outcome: Outcome) -> float | None:
    """The validation score. Only a run that has a single score is tuned by the other."""
    return None if outcome.status != "ok" else outcome.test if outcome.val is None else outcome.val


def best_so_far(trials: Sequence[Run], sign: int) -> list[Run | None]:
    """The run that tuning would keep after each trial: the first with the best validation score, if any finished."""
    kept: list[Run | None] = []
    best, best_merit = None, -np.inf
    for run in trials:
        merit = sign * (tuning_score(run.outcome) or 0.0)
        if run.outcome.status == "ok" and merit > best_merit:
            best, best_merit = run, merit
        kept.append(best)
    return kept


def recommend(
    repeats: list[list[Run]], kept: list[Run], space: dict[str, Dimension], sign: int, untrained_val: float | None
) -> dict[str, Any]:
    """The settings, of those that won a repeat, whose nearest trials did best on validation over all the repeats.

    The single best run is mostly the one with the easiest split, and often sits beside settings that diverge.
    """
    candidates = kept[:: -(-len(kept) // _MOST_CANDIDATES)]
    runs = [run for trials in repeats for run in trials]
    vals = np.array([tuning_score(run.outcome) for run in runs], dtype=float)
    if not space or np.isnan(vals).all():
        return dict(kept[0].hyperparameters)
    merits = sign * vals
    merits[np.isnan(merits)] = np.nanmin(merits) if untrained_val is None else sign * untrained_val
    merits = merits.reshape(len(repeats), -1)
    axes = [_coordinates([run.hyperparameters.get(name) for run in runs], space[name]) for name in space]
    indices = {id(run): index for index, run in enumerate(runs)}

    def pooled_merit(candidate: Run) -> float:
        index = indices[id(candidate)]
        distances = np.sum([np.minimum(np.abs(axis - axis[index]), 1) ** 2 for axis in axes], axis=0)
        nearest = distances.reshape(merits.shape).argmin(axis=1)
        return float(merits[np.arange(len(repeats)), nearest].mean())

    best = max(candidates, key=pooled_merit).hyperparameters
    return {name: _rounded(value, space[name]) if name in space else value for name, value in best.items()}


def find_edges(kept: list[Run], recommended: dict[str, Any], space: dict[str, Dimension], trials: int) -> list[Edge]:
    """Where the recommended value is near an end of its range, and most repeats' best are in that quarter."""
    near = 1 / min(max(trials, 4), 8)  # Few trials seldom get closer to the end than this.
    edges = []
    for name, dimension in space.items():
        if (bounds := _bounds(dimension)) is None or not is_number(recommended.get(name)):
            continue
        position = _position(recommended[name], dimension, *bounds)
        typical = median(_position(run.hyperparameters[name], dimension, *bounds) for run in kept)
        if position <= near and typical <= 1 / 4 and bounds[0] != 0:  # There is seldom anything to try below zero.
            edges.append(Edge(name, "low", bounds[0]))
        elif position >= 1 - near and typical >= 3 / 4:
            edges.append(Edge(name, "high", bounds[1]))
    return edges


def edges_of(settings: dict[str, Any], space: dict[str, Dimension]) -> list[Edge]:
    """Where a setting is at the very end of what was searched."""
    edges = []
    for name, dimension in space.items():
        if (bounds := _bounds(dimension)) is not None and is_number(value := settings.get(name)):
            position = _position(value, dimension, *bounds)
            if position <= 0.02 and bounds[0] != 0:
                edges.append(Edge(name, "low", bounds[0]))
            elif position >= 0.98:
                edges.append(Edge(name, "high", bounds[1]))
    return edges


def _coordinates(values: list[Any], dimension: Dimension) -> np.ndarray:
    """Numbers as quantiles of those tried, whatever their distribution; choices as whole numbers, all 1 apart."""
    if dimension.choices is None and all(map(is_number, values)):
        return np.searchsorted(np.sort(values), values) / len(values)
    return np.unique([repr(value) for value in values], return_inverse=True)[1]


def _rounded(value: Any, dimension: Dimension) -> Any:
    """Three significant digits, counted from 1 for a value like 0.9995, unless that leaves the range."""
    if dimension.choices is not None or not isinstance(value, float) or value == 0:
        return value
    rounded = round(value, 2 - floor(log10(1 - value if 0.5 < value < 1 else abs(value))))
    too_low = dimension.low is not None and rounded < dimension.low
    too_high = dimension.high is not None and rounded > dimension.high
    return value if too_low or too_high else rounded


def _bounds(dimension: Dimension) -> tuple[float, float] | None:
    if dimension.choices is not None:
        has_middle = all(map(is_number, dimension.choices)) and len(set(dimension.choices)) > 2
        return (min(dimension.choices), max(dimension.choices)) if has_middle else None
    if dimension.low is None or dimension.high is None or dimension.low == dimension.high:
        return None
    return dimension.low, dimension.high


def _position(value: float, dimension: Dimension, low: float, high: float) -> float:
    """Where a value lies in its range, from 0 to 1."""
    if dimension.choices is not None:
        return 0.0 if value == low else 1.0 if value == high else 0.5
    return log(value / low) / log(high / low) if dimension.log else (value - low) / (high - low)
