"""Finds what one optimizer's trials say about its hyperparameters."""

from collections.abc import Sequence
from math import floor, log, log10
from statistics import median
from typing import Any, TypeGuard

import numpy as np

from steepest.records import Dimension, Outcome, Run
from steepest.summary import Edge

_MOST_CANDIDATES = 100  # This keeps the time of a recommendation linear in the number of runs.


def is_number(value: Any) -> TypeGuard[float]:
    """Say whether a hyperparameter's value can be put on an axis."""
    return isinstance(value, int | float) and not isinstance(value, bool)


def tuning_score(outcome: Outcome) -> float | None:
    """Return the score that a run is tuned by: its validation score, or else its only score."""
    return None if outcome.status != "ok" else outcome.test if outcome.val is None else outcome.val


def best_so_far(trials: Sequence[Run], sign: int) -> list[Run | None]:
    """Return the run that tuning would keep after each trial: the first with the best validation score, if any."""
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
    """Of the settings that won a repeat, return those whose nearest trials did best over all the repeats.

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


def edges_of(
    settings: dict[str, Any], space: dict[str, Dimension], near: float = 0.02, kept: Sequence[Run] = ()
) -> list[Edge]:
    """Find the settings that lie at an end of the range that was searched.

    Args:
        settings: The recommended settings.
        space: What was searched.
        near: The share of a range that counts as its end.
        kept: A grid's best run of each repeat. Most of these must then lie in that quarter of the range too.
    """
    edges = []
    for name, dimension in space.items():
        if (bounds := _bounds(dimension)) is None or not is_number(settings.get(name)):
            continue
        position = _position(settings[name], dimension, *bounds)
        typical = median([_position(run.hyperparameters[name], dimension, *bounds) for run in kept] or [position])
        if position <= near and typical <= 1 / 4 and bounds[0] != 0:  # There is seldom anything to try below zero.
            edges.append(Edge(name, "low", bounds[0]))
        elif position >= 1 - near and typical >= 3 / 4:
            edges.append(Edge(name, "high", bounds[1]))
    return edges


def _coordinates(values: list[Any], dimension: Dimension) -> np.ndarray:
    """Place numbers at their quantiles among those tried, and choices at whole numbers."""
    if dimension.choices is None and all(map(is_number, values)):
        return np.searchsorted(np.sort(values), values) / len(values)
    return np.unique([repr(value) for value in values], return_inverse=True)[1]


def _rounded(value: Any, dimension: Dimension) -> Any:
    """Round to three significant digits, counted from 1 for a value like 0.9995, unless that leaves the range."""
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
    """Return where a value lies in its range, from 0 to 1."""
    if dimension.choices is not None:
        return 0.0 if value == low else 1.0 if value == high else 0.5
    return log(value / low) / log(high / low) if dimension.log else (value - low) / (high - low)
