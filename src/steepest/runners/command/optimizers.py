"""Who takes part in the study of a script, and at what settings."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from torch import nn

from steepest import optim
from steepest.contenders import spaces
from steepest.contenders.catalog import GROUPS, OPTIMIZERS
from steepest.contenders.contender import Contender, gather
from steepest.contenders.decay import has_own_decay
from steepest.contenders.resolved import USUAL_RATE, ResolvedOptimizer, resolve
from steepest.contenders.tuning import Tuning
from steepest.errors import SteepestError
from steepest.records import OWN_SCHEDULE, UNTOUCHED

YOURS = "yours"


@dataclass(frozen=True)
class ScriptFacts:
    """The optimizer that the script builds. Of several, it is the one with the highest learning rate."""

    factory: str
    place: str  # such as "train.py, line 80"
    rate: float  # at its peak, in the fastest group
    decay: float  # the largest
    decay_form: str  # see `contenders.decay`
    momenta: dict[str, Any]  # its `betas` or `momentum`
    builder: str = ""  # the library that builds it, if the script itself does not
    several: tuple[dict[str, Any], ...] = ()  # the "factory", "place" and "rate" of each, if several step together
    built_rate: float = 0.0  # what it was built with, which is not its peak under a schedule such as Noam's


@dataclass(frozen=True)
class ProbeFindings:
    """What a probe found out about one contender on the script's model."""

    is_only_adamw: bool = False  # whether it is a matrix optimizer that finds no hidden matrix
    rate: float | None = None  # the learning rate that gives updates of the size of the script's own
    scales: tuple[float, ...] = ()  # a further factor for each of several optimizers, to the same end


def with_yours(optimizers: Any) -> list[Contender]:
    """Return the contenders that the user named, after the script's own optimizer."""
    listed = [optimizers] if isinstance(optimizers, str) else optimizers
    untouched = []
    if isinstance(listed, list | tuple):
        untouched = [Contender(UNTOUCHED, optim.AdamW)] if UNTOUCHED in listed else []
        listed = [each for each in listed if each not in (YOURS, UNTOUCHED)]
    rivals = [] if listed == [] else gather(listed)
    if taken := {YOURS, UNTOUCHED} & {contender.name for contender in rivals}:
        raise SteepestError(f"{min(taken)!r} stands for the script's own optimizer. Give the contender another name.")
    return [Contender(YOURS, optim.AdamW), *rivals, *untouched]


def as_named(optimizers: Any) -> list[Contender]:
    """Return the contenders for `{optimizer}`. Any name will do, as the script knows what it means."""
    if optimizers is None:
        raise SteepestError("Name the optimizers that the script knows, to fill {optimizer} with.")
    listed = optimizers if isinstance(optimizers, list | tuple) else [optimizers]
    entries = [
        Contender(each, each if each.lower() in OPTIMIZERS else "adam")
        if isinstance(each, str) and each not in GROUPS
        else each
        for each in listed
    ]
    contenders = gather(entries)
    if built := [contender.name for contender in contenders if not isinstance(contender.optimizer, str)]:
        raise SteepestError(f"With {{optimizer}}, the script builds each optimizer itself, so give {built[0]} by name.")
    return contenders


def named_entrants(
    contenders: Sequence[Contender], tuning: Tuning, placeholders: Collection[str]
) -> dict[str, ResolvedOptimizer]:
    """Resolve contenders that the script builds itself. They have only the settings that the command takes."""
    entrants: dict[str, ResolvedOptimizer] = {}
    for contender in contenders:
        entrant = _resolve(contender, tuning)
        asked = {*entrant.space, *(contender.fixed or ()), *(entrant.fixed.keys() & {"weight_decay"})}
        if missing := asked - set(placeholders):
            raise SteepestError(f"The command has no {{{min(missing)}}}, so {contender.name} cannot be given that.")
        start_rate = entrant.start_rate if "lr" in placeholders else None
        if start_rate is not None and start_rate < 1:
            start_rate = USUAL_RATE
        fixed = {name: value for name, value in entrant.fixed.items() if name in placeholders}
        # All start from the same learning rate, so that their first runs show whether the name has an effect.
        entrants[contender.name] = replace(_built_by_script(entrant, contender.name, fixed, start_rate), rule="named")
    return entrants


def replacing_entrants(
    contenders: Sequence[Contender],
    tuning: Tuning,
    script: ScriptFacts | None,
    findings: Mapping[str, ProbeFindings] | None = None,
) -> dict[str, ResolvedOptimizer]:
    """Resolve contenders that step in place of the script's optimizer.

    Without `script`, before anything has run, they are good only for finding mistakes and counting runs.
    """
    script = script or ScriptFacts("", "", USUAL_RATE, 0.0, "decoupled", {"betas": [0.9, 0.999]})
    entrants = {}
    for contender in contenders:
        if contender.name in (YOURS, UNTOUCHED):
            entrant = _own(contender.name, tuning if contender.name == YOURS else Tuning(searches=False), script)
        else:
            entrant = _rival(contender, tuning, script, (findings or {}).get(contender.name, ProbeFindings()))
        entrants[contender.name] = entrant
    return entrants


def _own(name: str, tuning: Tuning, script: ScriptFacts) -> ResolvedOptimizer:
    """It is searched as an optimizer of ours with the same settings would be, from the script's learning rate."""
    momenta = {knob: tuple(value) if knob == "betas" else value for knob, value in script.momenta.items()}

    def alike(params: Any, **settings: Any) -> Any:
        return optim.BaseOptimizer(params, {"lr": script.rate, "decoupled_weight_decay": True, **momenta} | settings)

    entrant = _resolve(Contender(name, alike), tuning)
    fixed = entrant.fixed if "lr" in tuning.knobs else entrant.fixed | {"lr": script.rate}
    entrant = _built_by_script(entrant, script.factory, fixed, entrant.start_rate and script.rate)
    defaults = {knob: value for knob, value in script.momenta.items() if knob not in entrant.space}
    return replace(entrant, facts=replace(entrant.facts, defaults=defaults, script=asdict(script) | {"is_own": True}))


def _rival(contender: Contender, tuning: Tuning, script: ScriptFacts, found: ProbeFindings) -> ResolvedOptimizer:
    """Its search starts at the learning rate that gives updates of the size of the script's own."""
    entrant = _resolve(contender, tuning, partial(nn.LayerNorm, 2) if found.is_only_adamw else None)
    start_rate, factory = entrant.start_rate and (found.rate or entrant.start_rate), contender.spelled_out().optimizer
    assert callable(factory)
    about = asdict(script) | {"is_own": False, "has_own_decay": has_own_decay(contender), "scales": found.scales}
    about["takes_decay"] = "weight_decay" in inspect.signature(factory).parameters
    facts = replace(entrant.facts, parameters="groups", script=about)
    facts.defaults.pop("weight_decay", None)
    shrinks = (script.decay and script.decay_form != "penalty") or "weight_decay" in (*entrant.space, *entrant.fixed)
    if shrinks and not has_own_decay(contender):  # The report's lines must ask for that decay.
        facts.decoupled, about["decoupling"] = entrant.exact_decay is None, entrant.exact_decay or {}
    key = f"{entrant.key} {found.scales}" if found.scales else entrant.key
    return replace(
        entrant, recipe=replace(entrant.recipe, factory=factory), start_rate=start_rate, key=key, facts=facts
    )


def _resolve(contender: Contender, tuning: Tuning, new_model: Any = None) -> ResolvedOptimizer:
    if contender.groups is not None or contender.schedule is not None:
        raise SteepestError(f"{contender.name}: a script keeps its own groups and schedule, so give neither.")
    entrant = resolve(contender, replace(tuning, schedule="constant"), new_model)
    if "warmup" in (*entrant.space, *entrant.fixed):
        raise SteepestError("A script keeps its own schedule, so its warm-up cannot be tuned.")
    fixed = dict(entrant.fixed)
    if not has_own_decay(contender):
        fixed.pop("weight_decay", None)  # The script's own applies.
        fixed |= {} if tuning.weight_decay is None else {"weight_decay": float(tuning.weight_decay)}
    return replace(
        entrant, fixed=fixed, facts=replace(entrant.facts, schedule=OWN_SCHEDULE, fixed=spaces.as_json(fixed))
    )


def _built_by_script(
    entrant: ResolvedOptimizer, factory: str, fixed: Mapping[str, Any], start_rate: float | None
) -> ResolvedOptimizer:
    """Make it an optimizer that only the script can build."""
    facts = replace(
        entrant.facts,
        factory=factory,
        parameters="groups",
        fixed=spaces.as_json(fixed),
        has_modes=False,
        defaults={},
        decoupled=False,
        script={},
    )
    recipe = replace(entrant.recipe, factory=_only_the_script_can)
    return replace(
        entrant,
        recipe=recipe,
        fixed=dict(fixed),
        start_rate=start_rate,
        key=f"{facts.name}, the script's {factory}",
        facts=facts,
    )


def _only_the_script_can(*_: Any, **__: Any) -> Any:
    raise SteepestError("Only the script can build this optimizer. `results.recommended` has its settings.")
