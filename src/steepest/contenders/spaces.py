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
    if len(space) >= MAX_DIMENSIONS:
        raise SteepestError(f"{owner}: a space has at most {MAX_DIMENSIONS - 1} hyperparameters.")
    for name, values in space.items():
        if hasattr(values, "ppf") and hasattr(values, "dist"):
            if not math.isfinite(values.ppf(0.5)):
                raise SteepestError(f"{owner}: the distribution of {name} has invalid arguments.")
        elif not isinstance(values, list | range | np.ndarray) or len(values) == 0:
            raise SteepestError(
                f"{owner}: space[{name!r}] must be a list of choices or a frozen SciPy distribution, such as "
                f"loguniform(1e-4, 1e-1), not {values!r}."
            )


def point(space: Mapping[str, Any], unit: np.ndarray) -> dict[str, Any]:
    """`lr` takes the first coordinate in every space, so all contenders have the same luck with it."""
    others = sorted(name for name in space if name != "lr")
    return {name: _value(space[name], float(unit[0 if name == "lr" else others.index(name) + 1])) for name in space}


def centre(space: Mapping[str, Any]) -> dict[str, Any]:
    """Medians, and middle choices."""
    return point(space, np.full(MAX_DIMENSIONS, 0.4999999))


def extremes(space: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each choice, and both tails of each distribution, one hyperparameter at a time."""
    found = []
    for name, values in space.items():
        count = 0 if isinstance(values, RateRange) or hasattr(values, "ppf") else min(len(values), MAX_TRIED_CHOICES)
        units = [(choice + 0.5) / count for choice in range(count)] or [0.001, 0.999]
        found += [{name: _value(values, unit)} for unit in units]
    return found


def _value(values: Any, unit: float) -> Any:
    if isinstance(values, RateRange):
        return rounded(values.low * (values.high / values.low) ** unit)
    if hasattr(values, "ppf"):
        drawn = float(values.ppf(max(unit, 1e-12)))
        return int(drawn) if hasattr(values.dist, "pmf") else drawn
    chosen = values[int(unit * len(values))]
    return chosen.item() if isinstance(chosen, np.generic) else chosen


def rounded(rate: float) -> float:
    """Short enough to copy from a report, and the same whatever the maths library."""
    return float(f"{rate:.4g}")


def describe(values: Any) -> Dimension:
    if isinstance(values, RateRange):
        return Dimension(f"loguniform({values.low:g}, {values.high:g})", values.low, values.high, log=True)
    if hasattr(values, "ppf"):
        arguments = [f"{value:g}" for value in values.args] + [f"{key}={value:g}" for key, value in values.kwds.items()]
        low, high = (float(end) if math.isfinite(end) else None for end in values.support())
        logarithmic = values.dist.name in ("loguniform", "reciprocal", "lognorm")
        return Dimension(f"{values.dist.name}({', '.join(arguments)})", low, high, logarithmic)
    choices = [as_json(value) for value in values]
    return Dimension(str(choices), choices=choices)


def as_json(value: Any) -> Any:
    """A hyperparameter as it is stored and shown. What JSON cannot hold goes by its name, as "<torch.optim.SGD>"."""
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
