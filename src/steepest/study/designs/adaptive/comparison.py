"""One optimizer against a rival: its lead, and how sure that is."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

_NO_HEADROOM = np.zeros(1)


@dataclass(frozen=True)
class Comparison:
    """One optimizer against a rival, on the seeds that both have. Each array holds draws from the posterior."""

    leads: np.ndarray  # The mean of the rival's loss minus its own, at their recommended settings.
    errors: np.ndarray  # The standard error of that mean.
    seeds: int
    far_behind: float  # A lead beyond this needs no replicates of the rival's own.
    has_own_replicates: bool

    @cached_property
    def lead(self) -> float:
        return float(self.leads.mean())

    def risk(self, headroom: np.ndarray = _NO_HEADROOM) -> float:
        """The chance that the rival is as good or better, once it has gained this much."""
        if self.lead - headroom.max() > self.far_behind:
            return 0.0
        if not (self.has_own_replicates and np.isfinite(headroom).all()):
            return 0.5
        margins = self.leads - headroom
        if not self.errors.all():
            return float((margins <= 0).mean())
        return float(special.ndtr(-margins / self.errors).mean())

    def bound(self, level: float, headroom: np.ndarray = _NO_HEADROOM) -> float:
        """The lead that is exceeded but for a chance of `level`. It is above 0 exactly if `risk` is under `level`."""
        low, high = self.lead - float(headroom.max()) - self.far_behind, self.lead
        for _ in range(30 if low > -math.inf else 0):
            middle = (low + high) / 2
            low, high = (middle, high) if self.risk(headroom + middle) < level else (low, middle)
        return low
