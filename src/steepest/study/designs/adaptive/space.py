"""One optimizer's settings as coordinates: its learning rate in octaves, and the others as quantiles."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from steepest.contenders import spaces
from steepest.study.designs.base import Search

REACH = 20.0  # A search goes at most this many octaves from its first learning rate.

Others = tuple[float, ...]  # The quantile of each setting besides the learning rate.


class SearchSpace:
    """Converts between settings and coordinates. Octave 0 is the learning rate at which the search starts."""

    def __init__(self, search: Search) -> None:
        self.name, self.fixed, self.is_warm = search.name, dict(search.fixed), search.centre is not None
        given = search.space.get("lr")
        self._listed = _listed_rates(given)
        if self._listed:
            self._bounds: tuple[float, float] | None = self._listed[0], self._listed[-1]
            self.start: float | None = self._listed[(len(self._listed) - 1) // 2]
        else:
            self._bounds = None if given is None else spaces.rate_bounds(given)
            self.start = search.start_rate or (self._bounds and spaces.rounded(math.sqrt(math.prod(self._bounds))))
        self.others = {name: search.space[name] for name in sorted(search.space) if name != "lr" or not self.start}
        self.limits = (-REACH, REACH) if self.start else (0.0, 0.0)
        if self._bounds:
            self.limits = self.octave({"lr": self._bounds[0]}), self.octave({"lr": self._bounds[1]})
        centre = search.centre or {}
        self.centre: Others = self.snapped(np.array([centre.get(name, 0.4999999) for name in self.others]))

    @property
    def tunes_rate(self) -> bool:
        """Whether there is more than one learning rate to try."""
        return self.limits[0] < self.limits[1]

    @property
    def is_tuned(self) -> bool:
        """Whether there is anything to search."""
        return self.tunes_rate or spaces.size(self.others) > 1

    def octave(self, settings: Mapping[str, Any]) -> float:
        """Return the octave of the learning rate in these settings."""
        return math.log2(settings["lr"] / self.start) if self.start else 0.0

    def allowed(self, octaves: np.ndarray) -> np.ndarray:
        """Return the nearest octaves at which a run can be made."""
        if not self._listed:
            return np.clip(octaves, *self.limits)
        listed = np.array([self.octave({"lr": rate}) for rate in self._listed])
        return listed[np.abs(octaves[..., None] - listed).argmin(axis=-1)]

    def rate(self, octave: float) -> float:
        """Return the allowed learning rate that is nearest to an octave."""
        assert self.start
        if self._listed:
            return min(self._listed, key=lambda rate: abs(self.octave({"lr": rate}) - octave))
        rate = self.start if octave == 0 else float(f"{self.start * 2**octave:.3g}")
        return min(max(rate, self._bounds[0]), self._bounds[1]) if self._bounds else rate

    def settings(self, octave: float, others: Others) -> dict[str, Any]:
        """Return the settings at these coordinates, with the fixed ones."""
        rate = {"lr": self.rate(octave)} if self.start else {}
        values = {name: spaces.value(self.others[name], at) for name, at in zip(self.others, others, strict=True)}
        return rate | values | self.fixed

    def others_of(self, settings: Mapping[str, Any]) -> Others | None:
        """Return the quantiles of a run's other settings, or None if it lacks some, as the untouched script may."""
        if not settings.keys() >= self.others.keys():
            return None
        return self.snapped(np.array([quantile_of(values, settings[name]) for name, values in self.others.items()]))

    def snapped(self, quantiles: np.ndarray) -> Others:
        """Return the one coordinate that stands for each value, so that equal settings have equal coordinates."""
        pairs = zip(self.others.values(), quantiles, strict=True)
        return tuple(quantile_of(values, spaces.value(values, float(at))) for values, at in pairs)


def _listed_rates(values: Any) -> list[float]:
    if not spaces.is_choices(values) or not all(isinstance(lr, Real) and float(lr) > 0 for lr in values):
        return []
    return sorted(map(float, values))


def quantile_of(values: Any, setting: Any) -> float:
    """Return where a setting lies in a list of choices or in a distribution, from 0 to 1."""
    if spaces.is_choices(values):
        return ([spaces.as_json(choice) for choice in values].index(spaces.as_json(setting)) + 0.5) / len(values)
    mass = values.pmf(setting) if hasattr(values.dist, "pmf") else 0.0
    return round(float(values.cdf(setting) - mass / 2), 6)
