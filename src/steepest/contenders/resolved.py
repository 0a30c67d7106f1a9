"""Settles all that takes no training about a contender: what is searched in it, and how it is built."""

import hashlib
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any

from steepest.contenders import spaces
from steepest.contenders.builtin_defaults import DEFAULTS, MATRIX_DEFAULTS
from steepest.contenders.catalog import OPTIMIZERS
from steepest.contenders.contender import Contender, code_digest, optimizer_class
from steepest.contenders.decay import SWITCHES, Decoupled, decoupling_switches, read_switch
from steepest.contenders.recipe import PLAIN, SPARED, USUAL_RATE, WHOLE, Recipe, has_modes, is_only_adamw
from steepest.contenders.tuning import DECAYS, WARM_UPS, Tuning, momentum_space
from steepest.errors import SteepestError, blame
from steepest.origins import code_name
from steepest.records import OWN_SCHEDULE, USERS_SCHEDULE, ContenderFacts

if TYPE_CHECKING:
    from torch.nn import Module

# These options say how an optimizer runs, and not what it computes.
_IMPLEMENTATION = {"params", "foreach", "fused", "capturable", "differentiable", "maximize", "use_muon", "seed"}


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
    """

    recipe: Recipe
    space: dict[str, Any]
    fixed: dict[str, Any]
    start_rate: float | None
    key: str
    facts: ContenderFacts

    @property
    def usual_settings(self) -> dict[str, Any]:
        """The hyperparameters in the middle of what is searched."""
        return self.fixed | spaces.centre(self.space) | ({} if self.start_rate is None else {"lr": self.start_rate})


def is_tuned(contender: Contender, tuning: Tuning) -> bool:
    """Tell, without building the optimizer, whether anything in it may be searched."""
    others = set(tuning.knobs) - {"lr", *(contender.fixed or ())}
    return tuning.searches and bool(contender.space or others or _tunes_rate(contender, tuning))


def resolve(contender: Contender, tuning: Tuning, new_model: "Callable[[], Module] | None" = None) -> ResolvedOptimizer:
    """Build the optimizer, to find its defaults and its mistakes.

    Args:
        contender: The optimizer as the user gave it.
        tuning: What the study searches and sets.
        new_model: Makes the user's model. Without it, a tiny one stands in.
    """
    model, factory = (new_model or tiny_model)(), contender.factory
    takes_model = isinstance(kind := _unwrap(factory), type) and getattr(kind, "takes_model", False)
    recipe = Recipe(factory, contender.groups or (WHOLE if takes_model else PLAIN), "constant")
    own = contender.fixed_settings | spaces.centre((contender.space or {}) if tuning.searches else {})

    def build(recipe: Recipe, settings: dict[str, Any]) -> Any:
        if new_model is None and contender.groups is not None:  # The user's groups may not fit the tiny model.
            recipe = replace(recipe, parameters=PLAIN)
        try:
            optimizer = recipe.build(model, settings)
        except TypeError:
            if not _tunes_rate(contender, tuning):
                raise
            optimizer = recipe.build(model, {"lr": USUAL_RATE} | settings)
        if not (hasattr(optimizer, "param_groups") and hasattr(optimizer, "step")):
            name = type(optimizer).__name__
            raise SteepestError(f"An optimizer needs step() and param_groups, which a {name} lacks.")
        return optimizer

    with blame(f"Building {contender.name}"):
        optimizer = build(recipe, own)
        sets_decay = contender.has_own_decay or _sets_decay_inside(
            factory, optimizer, lambda: build(recipe, own | {"weight_decay": 0.0})
        )
        resolved = _settle(
            contender,
            tuning,
            recipe,
            class_name=type(optimizer).__name__,
            defaults=_defaults_of(optimizer),
            arguments=open_arguments(factory, ["lr", *optimizer.param_groups[0], *getattr(optimizer, "defaults", ())]),
            is_schedule_free=has_modes(optimizer),
            is_adamw_here=is_only_adamw(optimizer),
            has_own_decay=sets_decay,
        )
        for extreme in [{}, *spaces.extremes(resolved.space)]:  # SciPy's uniform(0.9, 0.99), for one, reaches 1.89.
            build(resolved.recipe, resolved.fixed | spaces.centre(resolved.space) | extreme)
    return resolved


def resolve_for_own_loop(contender: Contender, tuning: Tuning) -> ResolvedOptimizer:
    """Resolve a contender for a loop that has its own schedule. A bare built-in name does not import torch."""
    if contender.schedule not in (None, "constant"):
        raise SteepestError(f"{contender.name}: a schedule is for a Task. Your own loop keeps its own, so give none.")
    tuning = replace(tuning, schedule="constant")
    if isinstance(contender.optimizer, str) and not contender.user_settings and contender.groups is None:
        name, _, preset = OPTIMIZERS[contender.optimizer.lower()]
        recipe = Recipe(partial(_build_builtin, name), WHOLE if name in MATRIX_DEFAULTS else PLAIN, "constant")
        defaults = {**DEFAULTS[name], **preset}
        resolved = _settle(contender, tuning, recipe, name, defaults, set(defaults), name == "ScheduleFreeAdamW")
    else:
        resolved = resolve(contender, tuning)
    # The loop may choose its optimizer by the name alone, so the name is part of the key.
    facts = replace(resolved.facts, schedule=OWN_SCHEDULE)
    return replace(resolved, key=_digest(resolved.key, contender.name), facts=facts)


def _settle(
    contender: Contender,
    tuning: Tuning,
    recipe: Recipe,
    class_name: str,
    defaults: dict[str, Any],
    arguments: set[str],
    is_schedule_free: bool,
    is_adamw_here: bool = False,
    has_own_decay: bool = False,
) -> ResolvedOptimizer:
    """Decide what is searched and what is fixed, among the factory's `arguments`. What the user has set is left."""
    space, fixed = dict(contender.space or {}) if tuning.searches else {}, contender.fixed_settings
    own = contender.user_settings - (set() if tuning.searches else set(contender.space or ()))
    arguments, is_builtin = arguments - own, isinstance(contender.optimizer, str)
    schedule = contender.schedule or tuning.schedule
    if contender.schedule is None and schedule != "constant" and "ScheduleFree" in class_name:
        schedule = "warmup"  # Its averaging takes the place of the decay.

    # The learning rate is searched in the study's range, or from a usual value.
    start_rate = None
    if _tunes_rate(contender, tuning) and tuning.lr is not None:
        space["lr"] = spaces.RateRange(*map(float, tuning.lr))
    elif _tunes_rate(contender, tuning):
        start_rate = USUAL_RATE if is_adamw_here else _usual_rate(class_name, defaults)
    declared_lr = defaults["lr"] if is_builtin else _declared_default(recipe.factory, "lr")
    if "lr" not in (*tuning.knobs, *space) and isinstance(declared_lr, Real):
        fixed.setdefault("lr", float(declared_lr))  # Reports can then show it.

    # A matrix optimizer with no matrix to work on must differ from AdamW in nothing but its name.
    if is_adamw_here:
        betas = {name: (0.9, 0.999) for name in ("betas", "adamw_betas") if name in arguments}
        fixed, defaults, arguments = fixed | betas, defaults | betas, arguments - {"momentum"}

    if "momentum" in tuning.knobs and not own & (momenta := momentum_space(defaults, arguments | own)).keys():
        space, fixed = space | momenta, {name: value for name, value in fixed.items() if name not in momenta}
    if tunes_warmup := "warmup" in tuning.knobs and "warmup" not in own and contender.schedule != "constant":
        if callable(schedule):
            raise SteepestError("A schedule of your own has its own warm-up, so that cannot be tuned.")
        space["warmup"], schedule = WARM_UPS, schedule.replace("constant", "warmup")

    # Every optimizer gets the study's decay, or none, and gets it decoupled.
    decays = needs_wrapper = False
    if has_own_decay:
        decays = bool(read_switch(defaults) and (defaults.get("weight_decay") or "weight_decay" in space))
    elif "weight_decay" in tuning.knobs or tuning.weight_decay:
        if tuning.weight_decay:
            fixed["weight_decay"] = float(tuning.weight_decay)
        else:
            space["weight_decay"] = DECAYS
        switches = decoupling_switches(defaults, arguments, is_schedule_free)
        fixed, decays, needs_wrapper = fixed | (switches or {}), True, switches is None
    elif defaults.get("weight_decay"):
        fixed["weight_decay"], needs_wrapper = 0.0, "weight_decay" not in arguments

    parameters = SPARED if decays and recipe.parameters == PLAIN else recipe.parameters
    chosen = {"lr", *SWITCHES, *fixed, *space}
    facts = ContenderFacts(
        name=contender.name,
        factory=f"steepest.optim.{class_name}" if is_builtin else code_name(recipe.factory) or "your_optimizer",
        parameters=parameters if isinstance(parameters, str) else "groups(model)",
        schedule=USERS_SCHEDULE if callable(schedule) else schedule,
        trials=1,
        space={name: spaces.describe(values) for name, values in space.items()},
        fixed=spaces.as_json(fixed),
        has_modes=is_schedule_free,
        defaults=spaces.as_json({name: value for name, value in sorted(defaults.items()) if name not in chosen}),
        same_rule_as="AdamW" if is_adamw_here else None,
        decoupled=needs_wrapper,
        tunes_warmup=tunes_warmup,
    )
    factory = Decoupled(recipe.factory) if needs_wrapper else recipe.factory
    recipe = Recipe(factory, parameters, schedule, tunes_warmup=tunes_warmup)
    key = _digest(code_digest(contender), facts.parameters, schedule, needs_wrapper)
    return ResolvedOptimizer(recipe, space, fixed, start_rate, key, facts)


def _digest(*parts: Any) -> str:
    if any(map(callable, parts)):  # Hashing code imports torch, which a `Study` otherwise does without.
        from steepest.identity.fingerprint import fingerprint

        parts = tuple(fingerprint(part) if callable(part) else part for part in parts)
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _tunes_rate(contender: Contender, tuning: Tuning) -> bool:
    """Tell whether it is left to the study to find the learning rate."""
    if "lr" not in tuning.knobs or "lr" in (contender.space or ()) or "lr" in (contender.fixed or ()):
        return False
    return isinstance(contender.optimizer, str) or "lr" in open_arguments(contender.optimizer, ["lr"])


def _usual_rate(class_name: str, defaults: dict[str, Any]) -> float:
    """Return the default learning rate, but for two of PyTorch's that are far from those in use."""
    default = float(defaults.get("lr") or USUAL_RATE)
    if class_name == "SGD" and default == 1e-3:
        return 0.01 if defaults.get("momentum") else 0.1
    return USUAL_RATE if class_name == "RMSprop" and default == 1e-2 else default


def _build_builtin(class_name: str, params: Any, **settings: Any) -> Any:
    return optimizer_class(class_name)(params, **settings)


def _defaults_of(optimizer: Any) -> dict[str, Any]:
    """Return an optimizer's hyperparameters. Some of ours keep running state among their defaults too."""
    defaults = getattr(optimizer, "defaults", None) or optimizer.param_groups[0]
    names = defaults.keys() - _IMPLEMENTATION
    if type(optimizer).__module__.startswith("steepest.optim.rules."):
        names &= {*inspect.signature(type(optimizer)).parameters, "cautious", *SWITCHES}
    plain = Real | str | tuple | list | None
    return {name: defaults[name] for name in names if isinstance(defaults[name], plain) or name == "lr"}


def _sets_decay_inside(factory: Any, optimizer: Any, build_without_decay: Callable[[], Any]) -> bool:
    """Tell whether the factory is a function that sets a decay, and does not merely leave one to the class."""
    decay = getattr(optimizer, "defaults", {}).get("weight_decay")
    if not decay or isinstance(_unwrap(factory), type):
        return False
    try:
        return bool(build_without_decay().defaults["weight_decay"])
    except TypeError:
        is_the_default = decay == _declared_default(type(optimizer), "weight_decay")
        code = getattr(_unwrap(factory), "__code__", None)
        return not is_the_default or code is None or "weight_decay" in repr(code.co_consts)


def open_arguments(factory: Any, passed_on: Iterable[str]) -> set[str]:
    """Return the keywords that a factory takes. One with `**kwargs` is trusted with those in `passed_on` too."""
    arguments = inspect.signature(factory).parameters
    named = {name for name, argument in arguments.items() if argument.kind is not argument.VAR_KEYWORD}
    return named if len(named) == len(arguments) else {*named, *passed_on}


def _declared_default(factory: Any, name: str) -> Any:
    return getattr(inspect.signature(factory).parameters.get(name), "default", None)


def _unwrap(factory: Any) -> Any:
    return getattr(factory, "func", factory)  # This sees through functools.partial and `decoupled`.


def tiny_model() -> "Module":
    """Make a model of nothing but matrices, which every optimizer takes. It draws no random number."""
    import torch
    from torch import nn

    model = nn.Sequential(*(nn.Linear(2, 2, bias=False, device="meta") for _ in range(3)))
    for layer in model:
        layer.weight = nn.Parameter(torch.ones(2, 2))
    return model
