"""The optimizers that take part in the study of a script, and what is searched in them."""

import inspect
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from torch import nn

from steepest import optim
from steepest.contenders import spaces
from steepest.contenders.catalog import GROUPS, OPTIMIZERS
from steepest.contenders.contender import Contender, gather
from steepest.contenders.decay import decays_exactly, decoupling_switches
from steepest.contenders.recipe import USUAL_RATE
from steepest.contenders.resolved import ResolvedOptimizer, open_arguments, resolve, tiny_model
from steepest.contenders.tuning import Tuning
from steepest.errors import SteepestError
from steepest.records import OWN_SCHEDULE, UNTOUCHED, ContenderFacts

YOURS = "yours"

# `ContenderFacts.script` describes the script's optimizer by these keys. The values stand in until the script has run.
USUAL_SCRIPT: Mapping[str, Any] = {
    "factory": "",  # Its class. Of several optimizers, this is the one with the highest learning rate.
    "place": "",  # The line that makes it, such as "train.py, line 80".
    "builder": "",  # The library that builds it, if the script itself does not.
    "rate": USUAL_RATE,  # The peak of its highest learning rate.
    "built_rate": 0.0,  # What it was built with, which is not the peak under a schedule such as Noam's.
    "decay": 0.0,  # The largest weight decay.
    "decay_form": "decoupled",
    "momenta": {"betas": [0.9, 0.999]},  # Its `betas` or `momentum`.
    "several": (),  # The "factory", "place" and "rate" of each optimizer, if several step together.
}


def with_yours(optimizers: Any) -> list[Contender]:
    """Return the contenders that the user named, after the script's own optimizer."""
    listed = [optimizers] if isinstance(optimizers, str) else optimizers
    untouched = []
    if isinstance(listed, list | tuple):
        untouched = [Contender(UNTOUCHED, "adamw")] if UNTOUCHED in listed else []
        listed = [entry for entry in listed if entry not in (YOURS, UNTOUCHED)]
    rivals = [] if listed == [] else gather(listed)
    if taken := {YOURS, UNTOUCHED} & {contender.name for contender in rivals}:
        raise SteepestError(f"{min(taken)!r} stands for the script's own optimizer. Give the contender another name.")
    return [Contender(YOURS, "adamw"), *rivals, *untouched]


def as_named(optimizers: Any) -> list[Contender]:
    """Return the contenders for `{optimizer}`. Any name will do, as the script knows what it means."""
    if optimizers is None:
        raise SteepestError("Name the optimizers that the script knows, to fill {optimizer} with.")
    contenders = gather(
        Contender(entry, entry if entry.lower() in OPTIMIZERS else "adam")
        if isinstance(entry, str) and entry not in GROUPS
        else entry
        for entry in (optimizers if isinstance(optimizers, list | tuple) else [optimizers])
    )
    if built := [contender.name for contender in contenders if not isinstance(contender.optimizer, str)]:
        raise SteepestError(f"With {{optimizer}}, the script builds each optimizer itself, so give {built[0]} by name.")
    return contenders


def resolve_named(contender: Contender, tuning: Tuning, placeholders: Collection[str]) -> ResolvedOptimizer:
    """Resolve a contender that the script builds itself. It has only the settings that the command takes."""
    resolved = _resolve(contender, tuning)
    asked = {*resolved.space, *(contender.fixed or ()), *(resolved.fixed.keys() & {"weight_decay"})}
    if missing := asked - set(placeholders):
        raise SteepestError(f"The command has no {{{min(missing)}}}, so {contender.name} cannot be given that.")
    # All start from the same learning rate, so that their first runs show whether the name has an effect.
    start_rate = resolved.start_rate if "lr" in placeholders else None
    if start_rate is not None and start_rate < 1:
        start_rate = USUAL_RATE
    fixed = {name: value for name, value in resolved.fixed.items() if name in placeholders}
    return _built_by_script(replace(resolved, fixed=fixed, start_rate=start_rate), contender.name, {}, {})


def resolve_replacement(
    contender: Contender,
    tuning: Tuning,
    script: Mapping[str, Any] = USUAL_SCRIPT,
    is_only_adamw: bool = False,
    rate: float | None = None,
    scales: tuple[float, ...] = (),
) -> ResolvedOptimizer:
    """Resolve a contender that steps in place of the script's optimizer. The last three arguments come from a probe.

    Args:
        contender: The optimizer as the user gave it, or `yours`.
        tuning: What the study searches and sets.
        script: The script's optimizer. Without it, the result is good only for finding mistakes and counting runs.
        is_only_adamw: Whether it is a matrix optimizer that finds no hidden matrix in the script's model.
        rate: The learning rate that gives updates of the size of the script's own, where its search starts.
        scales: A further factor for each of several optimizers, to the same end.
    """
    if contender.name in (YOURS, UNTOUCHED):
        return _resolve_own(contender.name, tuning if contender.name == YOURS else Tuning(searches=False), script)
    resolved = _resolve(contender, tuning, partial(nn.LayerNorm, 2) if is_only_adamw else None)
    recipe = replace(resolved.recipe, factory=contender.factory)  # The script's process applies any decay itself.

    # These tell the report which lines give the contender the same weight decay in the user's script.
    about = {**script, "is_own": False, "has_own_decay": contender.has_own_decay, "scales": scales}
    about["takes_decay"] = "weight_decay" in inspect.signature(contender.factory).parameters
    facts = replace(resolved.facts, parameters="groups", script=about)
    facts.defaults.pop("weight_decay", None)
    shrinks = (script["decay"] and script["decay_form"] != "penalty") or "weight_decay" in resolved.usual_settings
    if shrinks and not contender.has_own_decay:
        settings = {name: value for name, value in resolved.usual_settings.items() if name != "weight_decay"}
        optimizer = recipe.build(tiny_model(), settings)
        options = optimizer.param_groups[0]
        arguments = open_arguments(contender.factory, options) - contender.user_settings
        switches = decoupling_switches(options, arguments, facts.has_modes) if decays_exactly(optimizer) else None
        facts.decoupled, about["decoupling"] = switches is None, switches or {}

    key = f"{resolved.key} {scales}" if scales else resolved.key
    start_rate = resolved.start_rate and (rate or resolved.start_rate)
    return replace(resolved, recipe=recipe, start_rate=start_rate, key=key, facts=facts)


def _resolve_own(name: str, tuning: Tuning, script: Mapping[str, Any]) -> ResolvedOptimizer:
    """The script's optimizer is searched as one of ours with the same settings would be, from its own learning rate."""
    momenta = {knob: tuple(value) if knob == "betas" else value for knob, value in script["momenta"].items()}

    def alike(params: Any, **settings: Any) -> Any:
        return optim.BaseOptimizer(params, {"lr": script["rate"], "decoupled_weight_decay": True, **momenta} | settings)

    resolved = _resolve(Contender(name, alike), tuning)
    if "lr" not in tuning.knobs:
        resolved.fixed["lr"] = script["rate"]
    defaults = {knob: value for knob, value in script["momenta"].items() if knob not in resolved.space}
    return _built_by_script(resolved, script["factory"], defaults, {**script, "is_own": True})


def _resolve(contender: Contender, tuning: Tuning, new_model: Any = None) -> ResolvedOptimizer:
    """Resolve a contender that keeps the script's groups, schedule and, unless it is given one, weight decay."""
    if contender.groups is not None or contender.schedule is not None:
        raise SteepestError(f"{contender.name}: a script keeps its own groups and schedule, so give neither.")
    resolved = resolve(contender, replace(tuning, schedule="constant"), new_model)
    if "warmup" in resolved.usual_settings:
        raise SteepestError("A script keeps its own schedule, so its warm-up cannot be tuned.")
    if not contender.has_own_decay:
        resolved.fixed.pop("weight_decay", None)
        if tuning.weight_decay is not None:
            resolved.fixed["weight_decay"] = float(tuning.weight_decay)
    return replace(resolved, facts=replace(resolved.facts, schedule=OWN_SCHEDULE, fixed=spaces.as_json(resolved.fixed)))


def _built_by_script(
    resolved: ResolvedOptimizer, factory: str, defaults: dict[str, Any], script: dict[str, Any]
) -> ResolvedOptimizer:
    """Describe an optimizer that only the script can build."""
    name, space, fixed = resolved.facts.name, resolved.facts.space, spaces.as_json(resolved.fixed)
    facts = ContenderFacts(name, factory, "groups", OWN_SCHEDULE, 1, space, fixed, script=script, defaults=defaults)
    recipe = replace(resolved.recipe, factory=_refuse_to_build)
    return replace(resolved, recipe=recipe, key=f"{name}, the script's {factory}", facts=facts)


def _refuse_to_build(*_: Any, **__: Any) -> NoReturn:
    raise SteepestError("Only the script can build this optimizer. `results.recommended` has its settings.")
