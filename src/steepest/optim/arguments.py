"""The types of an optimizer's arguments, and the checks of their values."""

import math
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypedDict

import numpy as np
from torch import Tensor
from typing_extensions import Unpack as Unpack  # A training script's Python may be 3.10, whose typing lacks it.

from steepest.optim.engine.program import Group as Group
from steepest.optim.engine.program import is_sequence

Params: TypeAlias = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]
Closure: TypeAlias = Callable[[], Any]


class Options(TypedDict, total=False):
    """The keyword arguments that every optimizer takes. `BaseOptimizer` explains them."""

    maximize: bool
    foreach: bool | None
    fused: bool | None
    capturable: bool
    differentiable: bool
    cautious: bool
    graph: bool


def defaults_from(arguments: dict[str, Any]) -> Group:
    """Pick the hyperparameters out of a constructor's `locals()`, before it has any other local variable."""
    others = ("self", "params", "options")
    return {name: value for name, value in arguments.items() if name not in others and not name.startswith("__")}


def as_plain_value(value: Any) -> Any:
    """Turn a library's own kind of sequence into a tuple of Python numbers, which a `weights_only` load accepts."""
    if not is_sequence(value) or isinstance(value, tuple | list | Tensor):
        return value
    return tuple(value.tolist() if isinstance(value, np.ndarray) else value)


@dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`. An end that is open does not belong to them."""

    low: float
    high: float = math.inf
    open_low: bool = False
    open_high: bool = False

    def __contains__(self, value: Any) -> bool:
        above = value > self.low if self.open_low else value >= self.low
        below = value < self.high if self.open_high else value <= self.high
        return bool(above and below)

    def __str__(self) -> str:
        return f"{'(' if self.open_low else '['}{self.low}, {self.high}{')' if self.open_high else ']'}"


NOT_NEGATIVE = Range(0)
POSITIVE = Range(0, open_low=True)
BELOW_ONE = Range(0, 1, open_high=True)


def check_value(name: str, value: Any, allowed: Container[Any]) -> None:
    """Refuse the hyperparameter `name` unless its value is in `allowed`, which is a `Range` or a list of choices."""
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ValueError(f"Invalid {name}: a tensor must have one element")
    if value not in allowed:
        raise ValueError(f"Invalid {name}: {value!r} is not in {allowed}")


def check_common_values(group: Group) -> None:
    """Refuse bad values of the hyperparameters that mean the same in every optimizer."""
    torch_names = {"lr": "learning rate", "eps": "epsilon value", "weight_decay": "weight_decay value"}
    for key in ("lr", "eps", "weight_decay", "adamw_lr_ratio", "adamw_eps"):
        values: Any = group.get(key)
        for value in values if key == "eps" and is_sequence(values) else [values]:
            if value is not None:
                check_value(torch_names.get(key, key), value, NOT_NEGATIVE)
    for index, beta in enumerate(group.get("betas", ())):
        check_value(f"beta parameter at index {index}", beta, BELOW_ONE)
    for beta in group.get("adamw_betas", ()):
        check_value("adamw_betas", beta, BELOW_ONE)
