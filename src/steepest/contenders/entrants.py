"""A contender with everything settled that does not take training: what is searched in it, and how it is built."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import nn

from steepest.contenders import spaces
from steepest.contenders.contender import Contender
from steepest.contenders.decay import Decoupled
from steepest.contenders.knobs import DECOUPLING_FLAGS, WARM_UPS, Tuning, is_decoupled, momentum_space, study_decay
from steepest.contenders.recipe import PLAIN, SPARED, WHOLE, Recipe, has_modes, is_only_adamw
from steepest.contenders.schedules import Schedule
from steepest.errors import SteepestError, blame
from steepest.identity.fingerprint import fingerprint
from steepest.origins import code_name
from steepest.records import OWN_SCHEDULE, USERS_SCHEDULE, ContenderFacts

USUAL_RATE = 1e-3  # for an optimizer that has no default
_AS_ADAMW = {"betas": (0.9, 0.999), "adamw_betas": (0.9, 0.999)}
_NO_PART_OF_THE_RULE = {"lr", "params", "foreach", "fused", "capturable", "differentiable", "maximize", "use_muon"}


@dataclass(frozen=True)
class Entrant:
    recipe: Recipe
    space: dict[str, Any]
    fixed: dict[str, Any]
    start_rate: float | None  # a usual rate, if the design must find one with no range to go by
    key: str  # a hash of all that decides its runs, but their settings
    facts: ContenderFacts

    @property
    def is_tuned(self) -> bool:
        return bool(self.space) or self.start_rate is not None

    @property
    def rule(self) -> str | None:
        """Set where it is another's rule under its own name."""
        return "adamw" if self.facts.is_adamw else None

    @property
    def usual_settings(self) -> dict[str, Any]:
        """Settings in the middle of what is searched."""
        return self.fixed | spaces.centre(self.space) | ({} if self.start_rate is None else {"lr": self.start_rate})


def is_tuned(contender: Contender, tuning: Tuning) -> bool:
    """False only where nothing can be searched."""
    others = set(tuning.knobs) - {"lr", *(contender.fixed or ())}
    return tuning.searches and bool(contender.space or others or _tunes_rate(contender, tuning))


def code_digest(contender: Contender) -> str:
    return fingerprint((contender.spelled_out().optimizer, contender.groups))


def enter(contender: Contender, tuning: Tuning, new_model: Callable[[], nn.Module] | None = None) -> Entrant:
    """Builds the optimizer, to find its defaults and its mistakes. Without the user's model, on a stand-in."""
    spelled, code = contender.spelled_out(), code_digest(contender)
    factory: Any = spelled.optimizer
    space, fixed = dict(spelled.space or {}) if tuning.searches else {}, dict(spelled.fixed or {})
    finds_rate = _tunes_rate(contender, tuning)
    if finds_rate and tuning.lr is not None:
        space["lr"], finds_rate = spaces.RateRange(*map(float, tuning.lr)), False
    declared_rate = getattr(_arguments(factory).get("lr"), "default", None)
    if "lr" not in (*tuning.knobs, *space) and isinstance(declared_rate, Real):
        fixed.setdefault("lr", declared_rate)  # so that reports can show it
    takes_model = getattr(_class_of(factory), "takes_model", False)
    recipe = Recipe(factory, contender.groups or (WHOLE if takes_model else PLAIN), _schedule(contender, tuning))
    model = (new_model or _stand_in)()

    def built(recipe: Recipe, settings: dict[str, Any]) -> Any:
        fits = new_model is not None or contender.groups is None  # the user's groups may not fit the stand-in
        return _built(recipe if fits else replace(recipe, parameters=PLAIN), model, settings, finds_rate)

    with blame(f"Building {contender.name}"):
        optimizer = built(recipe, fixed | spaces.centre(space))
        defaults = {**optimizer.param_groups[0], **getattr(optimizer, "defaults", {})}
        own = {*(contender.fixed or ()), *space, *getattr(factory, "keywords", ())}  # what the user has settled
        arguments = _open_arguments(factory, defaults)
        is_adamw = is_only_adamw(optimizer)
        if is_adamw:  # then nothing but its name may set it apart
            alike = {name: value for name, value in _AS_ADAMW.items() if name in arguments - own}
            fixed, defaults, arguments = fixed | alike, defaults | alike, arguments - {"momentum"}
        if "momentum" in tuning.knobs and not own & (momenta := momentum_space(defaults, arguments)).keys():
            space, fixed = space | momenta, {name: value for name, value in fixed.items() if name not in momenta}
        if "warmup" in tuning.knobs and "warmup" not in own and contender.schedule != "constant":
            if callable(recipe.schedule):
                raise SteepestError("A schedule of your own has its own warm-up, so that cannot be tuned.")
            space["warmup"] = WARM_UPS
            recipe = replace(recipe, schedule=recipe.schedule.replace("constant", "warmup"), tunes_warmup=True)
        try_out = partial(built, recipe)
        if "weight_decay" in own or _chooses_decay(factory, optimizer, try_out, fixed | spaces.centre(space)):
            decays = is_decoupled(defaults) and (defaults.get("weight_decay") or "weight_decay" in space)
        else:
            decay = study_decay(tuning, optimizer, defaults, arguments - own)
            space, fixed, decays = space | decay.space, fixed | decay.fixed, decay.applies
            recipe = replace(recipe, factory=Decoupled(factory)) if decay.is_wrapped else recipe
        if decays and recipe.parameters == PLAIN:
            recipe = replace(recipe, parameters=SPARED)
        for extreme in [{}, *spaces.extremes(space)]:  # such as SciPy's uniform(0.9, 0.99), which reaches 1.89
            built(recipe, fixed | spaces.centre(space) | extreme)
    start_rate = (USUAL_RATE if is_adamw else _usual_rate(optimizer, defaults)) if finds_rate else None
    facts = ContenderFacts(
        name=contender.name,
        factory=code_name(factory) or "your_optimizer",
        parameters=recipe.parameters if isinstance(recipe.parameters, str) else "groups(model)",
        schedule=USERS_SCHEDULE if callable(recipe.schedule) else recipe.schedule,
        trials=1,
        space={name: spaces.describe(values) for name, values in space.items()},
        fixed=spaces.as_json(fixed),
        has_modes=has_modes(optimizer),
        defaults=spaces.as_json(_left_to_the_class(optimizer, {*fixed, *space})),
        same_rule_as="AdamW" if is_adamw else None,
        decoupled=isinstance(recipe.factory, Decoupled) and recipe.factory is not factory,
        tunes_warmup=recipe.tunes_warmup,
    )
    key = fingerprint((code, facts.parameters, recipe.schedule, *["decoupled"] * facts.decoupled))
    return Entrant(recipe, space, fixed, start_rate, key, facts)


def enter_own_loop(contender: Contender, tuning: Tuning) -> Entrant:
    """The user's loop has its own schedule, and may go by the name alone."""
    if contender.schedule not in (None, "constant"):
        raise SteepestError(f"{contender.name}: a schedule is for a Task. Your own loop keeps its own, so give none.")
    entrant = enter(contender, replace(tuning, schedule="constant"))
    facts = replace(entrant.facts, schedule=OWN_SCHEDULE)
    return replace(entrant, key=fingerprint((entrant.key, facts.name)), facts=facts)


def _schedule(contender: Contender, tuning: Tuning) -> Schedule:
    if contender.schedule is not None or tuning.schedule == "constant":
        return contender.schedule or tuning.schedule
    averages = "ScheduleFree" in _class_of(contender.spelled_out().optimizer).__name__  # which stands in for decay
    return "warmup" if averages else tuning.schedule


def _chooses_decay(
    factory: Any, optimizer: Any, build: Callable[[dict[str, Any]], Any], settings: dict[str, Any]
) -> bool:
    """Whether it is a function that sets a decay of its own, and does not merely leave one to the class."""
    decay = getattr(optimizer, "defaults", {}).get("weight_decay")
    if not decay or _class_of(factory) is not object:
        return False
    try:
        return bool(build(settings | {"weight_decay": 0.0}).defaults["weight_decay"])
    except TypeError:
        is_the_default = decay == getattr(_arguments(type(optimizer)).get("weight_decay"), "default", None)
        code = getattr(getattr(factory, "func", factory), "__code__", None)
        return not is_the_default or code is None or "weight_decay" in repr(code.co_consts)


def _usual_rate(optimizer: Any, defaults: Mapping[str, Any]) -> float:
    """Its default, but for two of PyTorch's that are far from the rates in use."""
    if type(optimizer).__name__ == "SGD" and defaults.get("lr") == 1e-3:
        return 0.01 if defaults.get("momentum") else 0.1
    if type(optimizer).__name__ == "RMSprop" and defaults.get("lr") == 1e-2:
        return USUAL_RATE
    return float(defaults.get("lr") or USUAL_RATE)


def _left_to_the_class(optimizer: Any, chosen: set[str]) -> dict[str, Any]:
    defaults = getattr(optimizer, "defaults", {})
    hidden = {*chosen, *_NO_PART_OF_THE_RULE, *DECOUPLING_FLAGS}
    plain = Real | str | tuple | list | None
    return {name: value for name, value in defaults.items() if name not in hidden and isinstance(value, plain)}


def _tunes_rate(contender: Contender, tuning: Tuning) -> bool:
    """Whether it is left to the study to find its rate."""
    if "lr" not in tuning.knobs or "lr" in (contender.space or ()) or "lr" in (contender.fixed or ()):
        return False
    return "lr" in _open_arguments(contender.spelled_out().optimizer, ["lr"])


def _open_arguments(factory: Any, passed_on: Iterable[str]) -> set[str]:
    """The keywords that it takes. One that takes any is trusted with those that it may pass on."""
    arguments = _arguments(factory)
    named = {name for name, argument in arguments.items() if argument.kind is not argument.VAR_KEYWORD}
    return named if len(named) == len(arguments) else {*named, *passed_on}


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
