"""What a study must know of an optimizer: looked up for a built-in name, and otherwise found by building it."""

import hashlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steepest.contenders.builtin_defaults import DEFAULTS, INEXACT_DECAY, MATRIX_DEFAULTS, MODULES
from steepest.contenders.catalog import OPTIMIZERS
from steepest.contenders.contender import Contender, optimizer_class
from steepest.contenders.decay import SWITCHES, decays_exactly, has_own_decay
from steepest.contenders.recipe import has_modes, is_only_adamw
from steepest.origins import code_name

if TYPE_CHECKING:
    from torch.nn import Module

# These say how an optimizer runs, and not what it computes.
_IMPLEMENTATION = {"params", "foreach", "fused", "capturable", "differentiable", "maximize", "use_muon", "seed"}


@dataclass(frozen=True)
class Traits:
    """The facts about an optimizer from which `resolve` decides what to search and how to build it."""

    factory: Callable[..., Any]
    code_name: str  # what a program calls the factory, such as "steepest.optim.Adam"
    class_name: str  # of the optimizer that the factory makes
    defaults: dict[str, Any]  # its hyperparameters, with the contender's own settings applied
    declared_lr: float | None  # the default in the factory's signature
    arguments: frozenset[str]  # the hyperparameters that the factory takes
    takes_model: bool
    has_modes: bool
    decays_exactly: bool
    has_own_decay: bool = False
    is_only_adamw: bool = False


def look_up_traits(name: str) -> Traits:
    """Describe a built-in optimizer at its default settings, without importing torch."""
    builtin = OPTIMIZERS[name.lower()]
    kind, defaults = builtin.class_name, {**DEFAULTS[builtin.class_name], **builtin.preset}
    return Traits(
        factory=partial(_build_builtin, kind),
        code_name=f"steepest.optim.{kind}",
        class_name=kind,
        defaults=defaults,
        declared_lr=defaults["lr"],
        arguments=frozenset(defaults),
        takes_model=kind in MATRIX_DEFAULTS,
        has_modes=kind == "ScheduleFreeAdamW",
        decays_exactly=kind not in INEXACT_DECAY,
    )


def _build_builtin(class_name: str, params: Any, **settings: Any) -> Any:
    return optimizer_class(class_name)(params, **settings)


def find_traits(contender: Contender, build: Callable[..., Any]) -> Traits:
    """Describe any optimizer. `build(**settings)` makes one, with these settings on top of the contender's."""
    factory: Any = contender.spelled_out().optimizer
    optimizer = build()
    defaults = getattr(optimizer, "defaults", None) or optimizer.param_groups[0]
    arguments = open_arguments(factory, ["lr", *optimizer.param_groups[0], *defaults])
    declared = _signature(type(optimizer))
    if type(optimizer).__module__.startswith("steepest.optim.rules."):  # Some keep running state among their defaults.
        defaults = {name: value for name, value in defaults.items() if name in (*declared, "cautious", *SWITCHES)}
    plain = Real | str | tuple | list | None
    declared_lr = getattr(_signature(factory).get("lr"), "default", None)
    return Traits(
        factory=factory,
        code_name=code_name(factory) or "your_optimizer",
        class_name=type(optimizer).__name__,
        defaults={
            name: value
            for name, value in defaults.items()
            if name not in _IMPLEMENTATION and (isinstance(value, plain) or name == "lr")
        },
        declared_lr=float(declared_lr) if isinstance(declared_lr, Real) else None,
        arguments=frozenset(arguments),
        takes_model=takes_model(factory),
        has_modes=has_modes(optimizer),
        decays_exactly=decays_exactly(optimizer),
        has_own_decay=has_own_decay(contender) or _sets_decay_inside(factory, optimizer, build),
        is_only_adamw=is_only_adamw(optimizer),
    )


def _sets_decay_inside(factory: Any, optimizer: Any, build: Callable[..., Any]) -> bool:
    """Tell whether the factory is a function that sets a decay, and does not merely leave one to the class."""
    decay = getattr(optimizer, "defaults", {}).get("weight_decay")
    if not decay or isinstance(_unwrap(factory), type):
        return False
    try:
        return bool(build(weight_decay=0.0).defaults["weight_decay"])
    except TypeError:
        is_the_default = decay == getattr(_signature(type(optimizer)).get("weight_decay"), "default", None)
        code = getattr(_unwrap(factory), "__code__", None)
        return not is_the_default or code is None or "weight_decay" in repr(code.co_consts)


def takes_model(factory: Any) -> bool:
    """Tell whether the factory wants the model itself, and not its parameters."""
    return isinstance(kind := _unwrap(factory), type) and getattr(kind, "takes_model", False)


def open_arguments(factory: Any, passed_on: Iterable[str]) -> set[str]:
    """List the keywords that a factory takes. One with `**kwargs` is trusted with those that it may pass on."""
    arguments = _signature(factory)
    named = {name for name, argument in arguments.items() if argument.kind is not argument.VAR_KEYWORD}
    return named if len(named) == len(arguments) else {*named, *passed_on}


def _signature(factory: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(factory).parameters


def _unwrap(factory: Any) -> Any:
    return getattr(factory, "func", factory)  # This sees through functools.partial and `decoupled`.


def code_digest(contender: Contender) -> str:
    """Hash the code that builds a contender's optimizer and its parameter groups."""
    optimizer = contender.optimizer
    if isinstance(optimizer, str):
        class_name = OPTIMIZERS[optimizer.lower()].class_name
    else:
        class_name = (code_name(optimizer) or "").partition("steepest.optim.")[2]
    if class_name in DEFAULTS and contender.groups is None:
        return _builtin_digest(class_name)
    from steepest.identity.fingerprint import fingerprint

    return fingerprint((contender.spelled_out().optimizer, contender.groups))


@cache
def _builtin_digest(class_name: str) -> str:
    file = Path(__file__).parents[1] / "optim" / "rules" / f"{MODULES.get(class_name, class_name.lower())}.py"
    return hashlib.sha256(class_name.encode() + file.read_bytes()).hexdigest()


def stand_in_model() -> "Module":
    """Make a model of nothing but matrices, which every optimizer takes. It draws no random number."""
    import torch
    from torch import nn

    model = nn.Sequential(*(nn.Linear(2, 2, bias=False, device="meta") for _ in range(3)))
    for layer in model:
        layer.weight = nn.Parameter(torch.ones(2, 2))
    return model
