"""Search spaces, and the points that trials take in them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from steepest.errors import SteepestError
from steepest.origins import code_name
from steepest.records import Dimension

MAX_DIMENSIONS = 32
MAX_TRIED_CHOICES = 16


@dataclass(frozen=True)
class RateRange:
    """Learning rates, evenly spread on a log scale."""

    low: float
    high: float


def check_space(owner: str, space: Mapping[str, Any]) -> None:
    """Refuse a search space that is not made of choices and distributions. `owner` is the contender's name."""
    if len(space) >= MAX_DIMENSIONS:
        raise SteepestError(f"{owner}: a space has at most {MAX_DIMENSIONS - 1} hyperparameters.")
    for name, values in space.items():
        if hasattr(values, "ppf") and hasattr(values, "dist"):
            if not math.isfinite(values.ppf(0.5)):
                raise SteepestError(f"{owner}: the distribution of {name} has invalid arguments.")
        elif not is_choices(values) or len(values) == 0:
            raise SteepestError(
                f"{owner}: space[{name!r}] must be a list of choices or a frozen SciPy distribution, such as "
                f"loguniform(1e-4, 1e-1), not {values!r}."
            )


def is_choices(values: Any) -> bool:
    """Tell whether the values are a list of choices, and not a range of learning rates or a distribution."""
    return isinstance(values, list | range | np.ndarray)


def is_unordered(values: Any) -> bool:
    """Tell whether the values are choices whose neighbours in the list need not be alike."""
    if not is_choices(values):
        return False
    choices = list(values)
    return not all(isinstance(choice, Real) for choice in choices) or sorted(choices) not in (choices, choices[::-1])


def size(space: Mapping[str, Any]) -> float:
    """Count the different settings in a space."""
    return math.prod(len(values) if is_choices(values) else math.inf for values in space.values())


def rate_bounds(values: Any) -> tuple[float, float] | None:
    """Return the ends of a continuous range of learning rates, short of any tails, or None for other values."""
    if isinstance(values, RateRange):
        return values.low, values.high
    if is_choices(values) or hasattr(values.dist, "pmf"):
        return None
    low, high = values.support()
    low, high = low if low > 0 else values.ppf(0.001), high if math.isfinite(high) else values.ppf(0.999)
    return (float(low), float(high)) if low > 0 else None


def point(space: Mapping[str, Any], unit: np.ndarray) -> dict[str, Any]:
    """Map a point of the unit cube to settings. `lr` always takes the first coordinate, so all have the same luck."""
    others = sorted(name for name in space if name != "lr")
    return {name: value(space[name], float(unit[0 if name == "lr" else others.index(name) + 1])) for name in space}


def centre(space: Mapping[str, Any]) -> dict[str, Any]:
    """Return the median of each distribution, and the middle of each list of choices."""
    return point(space, np.full(MAX_DIMENSIONS, 0.4999999))


def extremes(space: Mapping[str, Any]) -> list[dict[str, Any]]:
    """List each choice, and both tails of each distribution, one hyperparameter at a time."""
    found = []
    for name, values in space.items():
        count = min(len(values), MAX_TRIED_CHOICES) if is_choices(values) else 0
        units = [(choice + 0.5) / count for choice in range(count)] or [0.001, 0.999]
        found += [{name: value(values, unit)} for unit in units]
    return found


def value(values: Any, unit: float) -> Any:
    """Return the value at the quantile `unit` of a range, distribution or list."""
    if isinstance(values, RateRange):
        return rounded(values.low * (values.high / values.low) ** unit)
    if hasattr(values, "ppf"):
        drawn = float(values.ppf(max(unit, 1e-12)))
        return int(drawn) if hasattr(values.dist, "pmf") else drawn
    chosen = values[int(unit * len(values))]
    return chosen.item() if isinstance(chosen, np.generic) else chosen


def rounded(rate: float) -> float:
    """Round a learning rate, so that it can be copied from a report and is the same on every machine."""
    return float(f"{rate:.4g}")


def describe(values: Any) -> Dimension:
    """Describe a range, distribution or list for storing."""
    if isinstance(values, RateRange):
        return Dimension(f"loguniform({values.low:g}, {values.high:g})", values.low, values.high, log=True)
    if hasattr(values, "ppf"):
        arguments = [f"{arg:g}" for arg in values.args] + [f"{key}={arg:g}" for key, arg in values.kwds.items()]
        low, high = (float(end) if math.isfinite(end) else None for end in values.support())
        logarithmic = values.dist.name in ("loguniform", "reciprocal", "lognorm")
        return Dimension(f"{values.dist.name}({', '.join(arguments)})", low, high, logarithmic)
    choices = [as_json(choice) for choice in values]
    return Dimension(str(choices), choices=choices)


def descriptions(space: Mapping[str, Any]) -> dict[str, str]:
    """Describe each hyperparameter of a space in a few words, such as "loguniform(0.001, 0.1)"."""
    return {name: describe(values).description for name, values in space.items()}


def as_json(value: Any) -> Any:
    """Convert a hyperparameter for storing. What JSON cannot hold goes by its name, as "<torch.optim.SGD>"."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, list | tuple):
        return [as_json(part) for part in value]
    if isinstance(value, Mapping):
        return {str(key): as_json(part) for key, part in value.items()}
    return f"<{code_name(value) or repr(value).strip('<>')}>"
