"""A contender with everything settled that does not take training: what is searched in it, and how it is built."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch
from torch import nn

from steepest import optim
from steepest.contenders import spaces
from steepest.contenders.contender import Contender
from steepest.contenders.recipe import PLAIN, SPARED, WHOLE, Recipe, has_modes
from steepest.contenders.schedules import check_schedule
from steepest.errors import SteepestError, blame
from steepest.identity.fingerprint import fingerprint
from steepest.origins import code_name
from steepest.records import ContenderFacts

USUAL_RATE = 1e-3  # for an optimizer that has no default
_DECOUPLED = "decoupled_weight_decay", "weight_decouple"


@dataclass(frozen=True)
class Tuning:
    """What a study searches and sets, for every contender alike."""

    searches: bool = True  # False with `trials=0`
    lr: tuple[float, float] | None = None
    schedule: str = "cosine"

    def __post_init__(self) -> None:
        check_schedule(self.schedule)
        if self.lr is not None:
            pair: Any = self.lr
            numbers = isinstance(pair, tuple | list) and len(pair) == 2 and all(isinstance(end, Real) for end in pair)
            if not (numbers and 0 < pair[0] <= pair[1] < math.inf):
                raise SteepestError(f"lr must be a pair (low, high) with 0 < low <= high, not {self.lr!r}.")
            if not self.searches:
                raise SteepestError("lr gives a range to search, but trials=0 searches nothing.")


@dataclass(frozen=True)
class Entrant:
    recipe: Recipe
    space: dict[str, Any]
    fixed: dict[str, Any]
    start_rate: float | None  # its default rate, if the design must find one with no range to go by
    key: str  # a hash of all that decides its runs, but their settings
    facts: ContenderFacts

    @property
    def is_tuned(self) -> bool:
        return bool(self.space) or self.start_rate is not None

    @property
    def usual_settings(self) -> dict[str, Any]:
        """Settings in the middle of what is searched."""
        return self.fixed | spaces.centre(self.space) | ({} if self.start_rate is None else {"lr": self.start_rate})


def is_tuned(contender: Contender, tuning: Tuning) -> bool:
    return tuning.searches and (bool(contender.space) or _tunes_rate(contender))


def code_digest(contender: Contender) -> str:
    return fingerprint((contender.spelled_out().optimizer, contender.groups))


def enter(contender: Contender, tuning: Tuning, new_model: Callable[[], nn.Module] | None = None) -> Entrant:
    """Builds the optimizer, to find its defaults and its mistakes. Without the user's model, on a stand-in."""
    spelled = contender.spelled_out()
    factory: Any = spelled.optimizer
    code = code_digest(contender)
    space = dict(spelled.space or {}) if tuning.searches else {}
    fixed = dict(spelled.fixed or {})
    finds_rate = tuning.searches and _tunes_rate(contender)
    if finds_rate and tuning.lr is not None:
        space["lr"], finds_rate = spaces.RateRange(*map(float, tuning.lr)), False
    declared_rate = getattr(_arguments(factory).get("lr"), "default", None)
    if not tuning.searches and isinstance(declared_rate, Real):
        fixed.setdefault("lr", declared_rate)  # so that reports can show it
    schedule = contender.schedule or tuning.schedule
    if contender.schedule is None and schedule != "constant" and "ScheduleFree" in _class_of(factory).__name__:
        schedule = "warmup"  # its averaging stands in for decay
    takes_model = getattr(_class_of(factory), "takes_model", issubclass(_class_of(factory), optim.Muon))
    recipe = Recipe(factory, contender.groups or (WHOLE if takes_model else PLAIN), schedule)
    tried = recipe if new_model is not None or contender.groups is None else replace(recipe, parameters=PLAIN)
    model = (new_model or _stand_in)()
    settings = fixed | spaces.centre(space)
    with blame(f"Building {contender.name}"):
        optimizer = _built(tried, model, settings, finds_rate)
        defaults = {**optimizer.param_groups[0], **getattr(optimizer, "defaults", {})}
        start_rate = float(defaults.get("lr") or USUAL_RATE) if finds_rate else None
        for extreme in spaces.extremes(space):  # such as SciPy's uniform(0.9, 0.99), which reaches 1.89
            tried.build(model, settings | ({"lr": start_rate} if finds_rate else {}) | extreme)
    decays = defaults.get("weight_decay") or "weight_decay" in space
    if recipe.parameters == PLAIN and decays and any(defaults.get(flag) for flag in _DECOUPLED):
        recipe = replace(recipe, parameters=SPARED)
    facts = ContenderFacts(
        name=contender.name,
        factory=code_name(factory) or "your_optimizer",
        parameters=recipe.parameters if isinstance(recipe.parameters, str) else "groups(model)",
        schedule=schedule,
        trials=1,
        space={name: spaces.describe(values) for name, values in space.items()},
        fixed=spaces.as_json(fixed),
        has_modes=has_modes(optimizer),
    )
    return Entrant(recipe, space, fixed, start_rate, fingerprint((code, facts.parameters, schedule)), facts)


def _tunes_rate(contender: Contender) -> bool:
    """Whether it is left to the study to find its rate."""
    if "lr" in (contender.space or ()) or "lr" in (contender.fixed or ()):
        return False
    arguments = _arguments(contender.spelled_out().optimizer)
    return "lr" in arguments or any(argument.kind is argument.VAR_KEYWORD for argument in arguments.values())


def _arguments(factory: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(factory).parameters


def _class_of(factory: Any) -> type:
    inner = getattr(factory, "func", factory)  # through functools.partial
    return inner if isinstance(inner, type) else object


def _stand_in() -> nn.Module:
    """Only matrices, which every optimizer takes. Making it draws no random number."""
    layers = (nn.Linear(2, 2, bias=False, device="meta") for _ in range(3))
    model = nn.Sequential(*layers)
    for layer in model:
        layer.weight = nn.Parameter(torch.ones(2, 2))
    return model


def _built(recipe: Recipe, model: nn.Module, settings: dict[str, Any], may_add_rate: bool) -> Any:
    try:
        optimizer = recipe.build(model, settings)
    except TypeError:
        if not may_add_rate:
            raise
        optimizer = recipe.build(model, settings | {"lr": USUAL_RATE})
    if not (hasattr(optimizer, "param_groups") and hasattr(optimizer, "step")):
        raise SteepestError(f"An optimizer needs step() and param_groups, which a {type(optimizer).__name__} lacks.")
    return optimizer
