"""Searches that start from the settings of a neighbouring study, as along an axis."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from steepest.contenders import spaces
from steepest.study.designs.adaptive.space import quantile_of
from steepest.study.designs.base import Search

GRID_FACTOR = 10**0.5  # A grid searches this far on either side of the neighbour's learning rate.
_QUANTILES = (np.arange(400) + 0.5) / 400


def fewer(runs: int) -> int:
    """Return under half of a grid's trials, but at least three, as two cannot show on which side a peak lies."""
    return min(runs, max((runs - 1) // 2, 3))


def started(search: Search, settings: Mapping[str, Any] | None, is_grid: bool) -> Search:
    """Start a search from a neighbour's `settings`. A grid keeps all but the learning rate, as its trials are few."""
    if settings is None or not all(_offers(values, settings.get(name, ...)) for name, values in search.space.items()):
        return search
    bounds = spaces.rate_bounds(search.space["lr"]) if "lr" in search.space else search.start_rate and (0, np.inf)
    rest = {name: values for name, values in search.space.items() if name != "lr" or not bounds}
    centre = {name: _centre(values, settings[name]) for name, values in rest.items()}
    if not is_grid:
        return replace(search, start_rate=settings["lr"] if bounds else None, centre=centre)
    space = {name: rest[name] if name == "lr" else [spaces.value(rest[name], at)] for name, at in centre.items()}
    if bounds:
        ends = np.clip([settings["lr"] / GRID_FACTOR, settings["lr"] * GRID_FACTOR], *bounds)
        space["lr"] = spaces.RateRange(*map(spaces.rounded, ends))
    return replace(search, space=space, start_rate=None)


def _offers(values: Any, setting: Any) -> bool:
    """Say whether these values offer a setting. Another model may give an optimizer other settings to search."""
    return setting in map(spaces.as_json, values) if spaces.is_choices(values) else setting is not ...


def _centre(values: Any, setting: Any) -> float:
    """Return the quantile to start from. In a distribution it is the nearest of 400, which all lie inside its ends."""
    if spaces.is_choices(values):
        return quantile_of(values, setting)
    return float(_QUANTILES[np.abs(values.ppf(_QUANTILES) - setting).argmin()])
