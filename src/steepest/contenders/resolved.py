"""Settles all that takes no training about a contender: what is searched in it, and how it is built."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from steepest.contenders import spaces
from steepest.contenders.contender import Contender
from steepest.contenders.decay import SWITCHES, Decoupled, decoupling_switches, read_switch
from steepest.contenders.recipe import PLAIN, SPARED, WHOLE, Recipe
from steepest.contenders.schedules import Schedule
from steepest.contenders.traits import (
    Traits,
    code_digest,
    find_traits,
    look_up_traits,
    open_arguments,
    stand_in_model,
    takes_model,
)
from steepest.contenders.tuning import DECAYS, WARM_UPS, Tuning, momentum_space
from steepest.errors import SteepestError, blame
from steepest.records import OWN_SCHEDULE, USERS_SCHEDULE, ContenderFacts

if TYPE_CHECKING:
    from torch.nn import Module

USUAL_RATE = 1e-3  # the learning rate of an optimizer that has no default
_ADAMW_BETAS = {"betas": (0.9, 0.999), "adamw_betas": (0.9, 0.999)}


@dataclass(frozen=True)
class ResolvedOptimizer:
    """A contender as one study runs it.

    Attributes:
        recipe: Builds the optimizer and its schedule.
        space: The hyperparameters that are searched in given ranges or choices.
        fixed: The hyperparameters that are the same in every run.
        start_rate: A usual learning rate, if the design must find one with no range to go by.
        key: A hash of all that decides its runs, apart from their hyperparameters.
        facts: What is stored and reported of it.
        rule: A name shared by optimizers that compute the same, so that their searches start alike.
        exact_decay: The arguments with which its `weight_decay` shrinks weights by exactly lr × weight_decay, or None
            if only `steepest.decoupled` can make it do so.
    """

    recipe: Recipe
    space: dict[str, Any]
    fixed: dict[str, Any]
    start_rate: float | None
    key: str
    facts: ContenderFacts
    rule: str | None = None
    exact_decay: dict[str, bool] | None = None

    @property
    def is_tuned(self) -> bool:
        """Whether anything is searched."""
        return bool(self.space) or self.start_rate is not None

    @property
    def usual_settings(self) -> dict[str, Any]:
        """The hyperparameters in the middle of what is searched."""
        return self.fixed | spaces.centre(self.space) | ({} if self.start_rate is None else {"lr": self.start_rate})


def is_tuned(contender: Contender, tuning: Tuning) -> bool:
    """Tell, without building the optimizer, whether anything in it may be searched."""
    others = set(tuning.knobs) - {"lr", *(contender.fixed or ())}
    return tuning.searches and bool(contender.space or others or _tunes_rate(contender, tuning))


def resolve(contender: Contender, tuning: Tuning, new_model: "Callable[[], Module] | None" = None) -> ResolvedOptimizer:
    """Build the optimizer on the user's model, or else on a stand-in, to find its defaults and its mistakes."""
    model, spelled = (new_model or stand_in_model)(), contender.spelled_out()
    factory: Any = spelled.optimizer
    own = dict(spelled.fixed or {}) | spaces.centre((spelled.space or {}) if tuning.searches else {})

    def build(recipe: Recipe, settings: dict[str, Any]) -> Any:
        if new_model is None and contender.groups is not None:  # The user's groups may not fit the stand-in.
            recipe = replace(recipe, parameters=PLAIN)
        return _build(recipe, model, settings, may_add_rate=_tunes_rate(contender, tuning))

    with blame(f"Building {contender.name}"):
        untuned = Recipe(factory, contender.groups or (WHOLE if takes_model(factory) else PLAIN), "constant")
        traits = find_traits(contender, lambda **settings: build(untuned, own | settings))
        resolved = _settle(contender, tuning, traits)
        for extreme in [{}, *spaces.extremes(resolved.space)]:  # SciPy's uniform(0.9, 0.99), for one, reaches 1.89.
            build(resolved.recipe, resolved.fixed | spaces.centre(resolved.space) | extreme)
    return resolved


def resolve_for_own_loop(contender: Contender, tuning: Tuning) -> ResolvedOptimizer:
    """Resolve a contender for a loop that has its own schedule. A bare built-in name does not import torch."""
    if contender.schedule not in (None, "constant"):
        raise SteepestError(f"{contender.name}: a schedule is for a Task. Your own loop keeps its own, so give none.")
    tuning = replace(tuning, schedule="constant")
    if isinstance(contender.optimizer, str) and not contender.user_settings and contender.groups is None:
        resolved = _settle(contender, tuning, look_up_traits(contender.optimizer))
    else:
        resolved = resolve(contender, tuning)
    # The loop may choose its optimizer by the name alone, so the name is part of the key.
    facts = replace(resolved.facts, schedule=OWN_SCHEDULE)
    return replace(resolved, key=_digest(resolved.key, contender.name), facts=facts)


def _settle(contender: Contender, tuning: Tuning, traits: Traits) -> ResolvedOptimizer:
    """Decide what is searched and what is fixed. Whatever the user has set is left as it is."""
    space, fixed = dict(contender.space or {}) if tuning.searches else {}, contender.fixed_settings
    own = contender.user_settings - (set() if tuning.searches else set(contender.space or ()))
    defaults, arguments = traits.defaults, traits.arguments - own
    parameters = contender.groups or (WHOLE if traits.takes_model else PLAIN)
    recipe = Recipe(traits.factory, parameters, _schedule(contender, tuning, traits))

    # The learning rate is searched in the study's range, or from a usual value.
    start_rate = _usual_rate(traits) if _tunes_rate(contender, tuning) else None
    if start_rate is not None and tuning.lr is not None:
        space["lr"], start_rate = spaces.RateRange(*map(float, tuning.lr)), None
    if "lr" not in (*tuning.knobs, *space) and traits.declared_lr is not None:
        fixed.setdefault("lr", traits.declared_lr)  # Reports can then show it.

    # A matrix optimizer with no matrix to work on must differ from AdamW in nothing but its name.
    if traits.is_only_adamw:
        betas = {name: value for name, value in _ADAMW_BETAS.items() if name in arguments}
        fixed, defaults, arguments = fixed | betas, defaults | betas, arguments - {"momentum"}

    if "momentum" in tuning.knobs and not own & (momenta := momentum_space(defaults, arguments | own)).keys():
        space, fixed = space | momenta, {name: value for name, value in fixed.items() if name not in momenta}
    if "warmup" in tuning.knobs and "warmup" not in own and contender.schedule != "constant":
        if callable(recipe.schedule):
            raise SteepestError("A schedule of your own has its own warm-up, so that cannot be tuned.")
        space["warmup"] = WARM_UPS
        recipe = replace(recipe, schedule=recipe.schedule.replace("constant", "warmup"), tunes_warmup=True)

    # Every optimizer gets the study's decay, or none, and gets it decoupled.
    switches = decoupling_switches(defaults, arguments, traits.has_modes)
    decays = needs_wrapper = False
    if traits.has_own_decay:
        decays = bool(read_switch(defaults) and (defaults.get("weight_decay") or "weight_decay" in space))
    elif "weight_decay" in tuning.knobs or tuning.weight_decay:
        if tuning.weight_decay:
            fixed["weight_decay"] = float(tuning.weight_decay)
        else:
            space["weight_decay"] = DECAYS
        fixed, decays, needs_wrapper = fixed | (switches or {}), True, switches is None
    elif defaults.get("weight_decay"):
        fixed["weight_decay"], needs_wrapper = 0.0, "weight_decay" not in arguments
    if needs_wrapper:
        recipe = replace(recipe, factory=Decoupled(traits.factory))
    if decays and recipe.parameters == PLAIN:
        recipe = replace(recipe, parameters=SPARED)

    chosen = {"lr", *SWITCHES, *fixed, *space}
    facts = ContenderFacts(
        name=contender.name,
        factory=traits.code_name,
        parameters=recipe.parameters if isinstance(recipe.parameters, str) else "groups(model)",
        schedule=USERS_SCHEDULE if callable(recipe.schedule) else recipe.schedule,
        trials=1,
        space={name: spaces.describe(values) for name, values in space.items()},
        fixed=spaces.as_json(fixed),
        has_modes=traits.has_modes,
        defaults=spaces.as_json({name: value for name, value in sorted(defaults.items()) if name not in chosen}),
        same_rule_as="AdamW" if traits.is_only_adamw else None,
        decoupled=needs_wrapper,
        tunes_warmup=recipe.tunes_warmup,
    )
    key = _digest(code_digest(contender), facts.parameters, _schedule_digest(recipe.schedule), needs_wrapper)
    rule, exact_decay = "adamw" if facts.is_adamw else None, switches if traits.decays_exactly else None
    return ResolvedOptimizer(recipe, space, fixed, start_rate, key, facts, rule, exact_decay)


def _schedule(contender: Contender, tuning: Tuning, traits: Traits) -> Schedule:
    if contender.schedule is not None or tuning.schedule == "constant":
        return contender.schedule or tuning.schedule
    return "warmup" if "ScheduleFree" in traits.class_name else tuning.schedule  # Its averaging replaces the decay.


def _schedule_digest(schedule: Schedule) -> str:
    if isinstance(schedule, str):
        return schedule
    from steepest.identity.fingerprint import fingerprint

    return fingerprint(schedule)


def _digest(*parts: str | bool) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _usual_rate(traits: Traits) -> float:
    """Give the default learning rate, but for two of PyTorch's that are far from those in use."""
    default = float(traits.defaults.get("lr") or USUAL_RATE)
    if traits.class_name == "SGD" and default == 1e-3:
        return 0.01 if traits.defaults.get("momentum") else 0.1
    if traits.is_only_adamw or (traits.class_name == "RMSprop" and default == 1e-2):
        return USUAL_RATE
    return default


def _tunes_rate(contender: Contender, tuning: Tuning) -> bool:
    """Tell whether it is left to the study to find the learning rate."""
    if "lr" not in tuning.knobs or "lr" in (contender.space or ()) or "lr" in (contender.fixed or ()):
        return False
    return isinstance(contender.optimizer, str) or "lr" in open_arguments(contender.optimizer, ["lr"])


def _build(recipe: Recipe, model: "Module", settings: dict[str, Any], may_add_rate: bool) -> Any:
    try:
        optimizer = recipe.build(model, settings)
    except TypeError:
        if not may_add_rate:
            raise
        optimizer = recipe.build(model, {"lr": USUAL_RATE} | settings)
    if not (hasattr(optimizer, "param_groups") and hasattr(optimizer, "step")):
        raise SteepestError(f"An optimizer needs step() and param_groups, which a {type(optimizer).__name__} lacks.")
    return optimizer
