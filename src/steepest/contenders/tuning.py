"""What a study searches and sets for every optimizer alike."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from steepest.contenders.schedules import Schedule, check_schedule
from steepest.errors import SteepestError, unknown

KNOBS = ("lr", "weight_decay", "momentum", "warmup")
# A search starts from the middle of a list, or from the entry before it.
DECAYS = [0.0, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0]
WARM_UPS = [0.0, 0.02, 0.05, 0.1, 0.2]  # These are shares of the run.
_SECOND_BETAS = (0.95, 0.99, 0.999)


@dataclass(frozen=True)
class Tuning:
    """The options of `compare` that say what is searched and set in every optimizer. It checks them when it is made."""

    searches: bool = True  # It is False with `trials=0`.
    lr: tuple[float, float] | None = None
    schedule: Schedule = "cosine"
    tune: Sequence[str] | None = None
    weight_decay: float | None = None

    def __post_init__(self) -> None:
        check_schedule(self.schedule)
        if not isinstance(self.tune, Collection | None):
            raise SteepestError(f"tune must be a list such as ['lr', 'weight_decay'], not {self.tune!r}.")
        if self.tune is not None:
            named = [self.tune] if isinstance(self.tune, str) else list(self.tune)
            for knob in named:
                if knob not in KNOBS:
                    raise unknown("setting to tune", knob, KNOBS)
            if named and not self.searches:
                raise SteepestError("tune names settings to search, but trials=0 searches nothing.")
            object.__setattr__(self, "tune", tuple(knob for knob in KNOBS if knob in named))
        if self.lr is not None:
            pair: Any = self.lr
            numbers = isinstance(pair, tuple | list) and len(pair) == 2 and all(isinstance(end, Real) for end in pair)
            if not (numbers and 0 < pair[0] <= pair[1] < math.inf):
                raise SteepestError(f"lr must be a pair (low, high) with 0 < low <= high, not {self.lr!r}.")
            if "lr" not in self.knobs:
                why = "tune leaves it out" if self.searches else "trials=0 searches nothing"
                raise SteepestError(f"lr gives a range to search, but {why}.")
        if (decay := self.weight_decay) is not None:
            if isinstance(decay, bool) or not isinstance(decay, Real) or not 0 <= decay < math.inf:
                raise SteepestError(f"weight_decay must be a number of at least 0, not {decay!r}.")
            if "weight_decay" in self.knobs:
                raise SteepestError("Either give weight_decay or tune it, not both.")

    @property
    def knobs(self) -> Sequence[str]:
        """The names of the hyperparameters that are searched."""
        return () if not self.searches else ("lr",) if self.tune is None else self.tune


def momentum_space(defaults: Mapping[str, Any], arguments: Collection[str]) -> dict[str, list[Any]]:
    """List choices around an optimizer's own β₁, and of β₂ where it has one. There are none without a momentum."""
    for name in filter(arguments.__contains__, ("betas", "momentum", "beta1", "adamw_betas")):
        own = defaults.get(name)
        if isinstance(own, Real):
            return {name: _first_betas(float(own), (4, 2, 1, 0.5, 0.25)) if own else [0.0, 0.5, 0.9]}
        if isinstance(own, tuple | list) and len(own) > 1 and all(isinstance(beta, Real) for beta in own):
            firsts = _first_betas(own[0], (2, 1, 0.5)) if own[0] else [0.0]
            others = [(first, second, *own[2:]) for first in firsts for second in sorted({*_SECOND_BETAS, own[1]})]
            others.remove(tuple(own))
            return {name: [*others[: len(others) // 2], tuple(own), *others[len(others) // 2 :]]}
    return {}


def _first_betas(own: float, forgetting: Sequence[float]) -> list[float]:
    return sorted({own if times == 1 else max(round(1 - (1 - own) * times, 6), own / 2) for times in forgetting})
