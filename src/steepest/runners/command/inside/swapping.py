"""Builds what a `Swap` describes."""

import importlib.util
import math
import pickle
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch.optim import Optimizer

from steepest.errors import SteepestError
from steepest.runners.command.inside.own import Rescaled
from steepest.runners.command.inside.protocol import Factory, Swap
from steepest.runners.command.inside.standin import StandIn
from steepest.user_files import load_reference


def build_rule(swap: Swap, optimizer: Optimizer, index: int = 0, **changed: Any) -> Callable[..., Any]:
    """Return the function that takes the steps of the script's optimizer number `index`.

    Settings in `changed` take the place of the swap's.
    """
    settings = settings_of(swap) | changed
    if swap.factory is not None:
        own_rate = swap.own_rate / (swap.scales[index] if index < len(swap.scales) else 1.0)
        return StandIn(optimizer, _load(swap.factory), settings, own_rate, swap.has_own_decay).step
    if is_own_setting(settings, swap.own_rate):
        return MethodType(type(optimizer).step, optimizer)
    return Rescaled(optimizer, settings, swap.own_rate).step


def is_own_setting(settings: dict[str, Any], own_rate: float) -> bool:
    """Tell whether these settings leave the script's optimizer as it is, rounding apart."""
    return settings.keys() <= {"lr"} and math.isclose(settings.get("lr", own_rate), own_rate)


def settings_of(swap: Swap) -> dict[str, Any]:
    """Return the swap's hyperparameters."""
    return {} if swap.settings is None else _unpack(swap.settings)


def stand_in_of(rule: Callable[..., Any] | None) -> StandIn | None:
    """Return the stand-in that a rule is the step of, if it is a contender's."""
    owner = getattr(rule, "__self__", None)
    return owner if isinstance(owner, StandIn) else None


def _load(factory: Factory) -> Any:
    if factory.python is None or (factory.python == sys.version_info[:2] and importlib.util.find_spec("cloudpickle")):
        return _unpack(factory.pickled)
    if factory.source is None:
        raise SteepestError("the script has another Python environment, so give this optimizer as file.py:name")
    return load_reference(factory.source)


def _unpack(packed: bytes) -> Any:
    first, arrays = pickle.loads(packed)
    return pickle.loads(first, buffers=map(bytearray, arrays))
