"""Who takes part in the study of a script, and at what settings."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from steepest import optim
from steepest.contenders import spaces
from steepest.contenders.catalog import GROUPS, OPTIMIZERS
from steepest.contenders.contender import Contender, gather
from steepest.contenders.entrants import USUAL_RATE, Entrant, Tuning, enter
from steepest.errors import SteepestError
from steepest.records import OWN_SCHEDULE, UNTOUCHED

YOURS = "yours"
_ADAPTIVE_BELOW = 0.01  # a larger rate is not on Adam's scale


@dataclass(frozen=True)
class ScriptFacts:
    """The optimizer that the script builds."""

    factory: str
    place: str  # such as "train.py, line 80"
    rate: float  # at its peak, in the fastest group
    decay: float  # the largest
    decay_form: str  # see `inside.decay`
    momenta: dict[str, Any]  # its `betas` or `momentum`
    builder: str = ""  # the library that builds it, if the script itself does not


def with_yours(optimizers: Any) -> list[Contender]:
    listed = [optimizers] if isinstance(optimizers, str) else optimizers
    if isinstance(listed, list | tuple):
        listed = [each for each in listed if each not in (YOURS, UNTOUCHED)]
    rivals = [] if listed == [] else gather(listed)
    if taken := {YOURS, UNTOUCHED} & {contender.name for contender in rivals}:
        raise SteepestError(f"{min(taken)!r} stands for the script's own optimizer. Give the contender another name.")
    return [Contender(YOURS, optim.AdamW), *rivals, Contender(UNTOUCHED, optim.AdamW)]


def as_named(optimizers: Any) -> list[Contender]:
    """For `{optimizer}`, any name will do: the script knows what it means."""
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
) -> dict[str, Entrant]:
    """They have only the settings that the command has a place for."""
    entrants = {}
    for contender in contenders:
        entrant = _enter(contender, tuning)
        asked = {*entrant.space, *(contender.fixed or ())} | ({"weight_decay"} if _sets_decay(tuning) else set())
        if missing := asked - set(placeholders):
            raise SteepestError(f"The command has no {{{min(missing)}}}, so {contender.name} cannot be given that.")
        start_rate = entrant.start_rate if "lr" in placeholders else None
        if start_rate is not None and start_rate < _ADAPTIVE_BELOW:
            start_rate = USUAL_RATE  # the same for all, so that their first runs show whether the name has an effect
        fixed = {name: value for name, value in entrant.fixed.items() if name in placeholders}
        entrants[contender.name] = _the_scripts(entrant, contender.name, fixed, start_rate)
    return entrants


def replacing_entrants(
    contenders: Sequence[Contender], tuning: Tuning, script: ScriptFacts | None
) -> dict[str, Entrant]:
    """Without `script`, before anything has run, they are good only for finding mistakes and counting runs."""
    script = script or ScriptFacts("", "", USUAL_RATE, 0.0, "decoupled", {"betas": [0.9, 0.999]})
    entrants: dict[str, Entrant] = {}
    for contender in contenders:
        if contender.name == UNTOUCHED:
            entrant = _the_scripts(entrants[YOURS], script.factory, {"lr": script.rate}, None)
            entrant = replace(entrant, space={}, key=UNTOUCHED, facts=replace(entrant.facts, name=UNTOUCHED, space={}))
        elif contender.name == YOURS:
            entrant = _yours(tuning, script)
        else:
            entrant = _rival(contender, tuning, script)
        is_own = contender.name in (YOURS, UNTOUCHED)
        entrants[contender.name] = replace(
            entrant, facts=replace(entrant.facts, script=asdict(script) | {"is_own": is_own})
        )
    return entrants


def _yours(tuning: Tuning, script: ScriptFacts) -> Entrant:
    """It is searched as a rule of ours with the same knobs would be."""
    alike: Any = optim.AdamW if "betas" in script.momenta else partial(optim.SGD, **script.momenta)
    entrant = _enter(Contender(YOURS, alike), tuning)
    fixed = {name: script.rate if name == "lr" else value for name, value in entrant.fixed.items()}
    return _the_scripts(entrant, script.factory, fixed, entrant.start_rate and script.rate)


def _rival(contender: Contender, tuning: Tuning, script: ScriptFacts) -> Entrant:
    """Its search starts from the script's rate, where the two rules are of a kind."""
    entrant = _enter(contender, tuning)
    start_rate, factory = entrant.start_rate, entrant.recipe.factory
    arguments = inspect.signature(factory).parameters
    if start_rate is not None and "dampening" in arguments:
        start_rate = script.rate if "SGD" in script.factory else start_rate
    elif start_rate is not None and "betas" in script.momenta and max(start_rate, script.rate) <= _ADAPTIVE_BELOW:
        start_rate = spaces.rounded(start_rate * script.rate / USUAL_RATE)
    return replace(entrant, start_rate=start_rate, facts=replace(entrant.facts, parameters="groups"))


def _enter(contender: Contender, tuning: Tuning) -> Entrant:
    if contender.groups is not None or contender.schedule is not None:
        raise SteepestError(f"{contender.name}: a script keeps its own groups and schedule, so give neither.")
    entrant = enter(contender, replace(tuning, schedule="constant"))
    if "warmup" in (*entrant.space, *entrant.fixed):
        raise SteepestError("A script keeps its own schedule, so its warm-up cannot be tuned.")
    fixed = dict(entrant.fixed)
    if not _sets_decay(tuning) and "weight_decay" not in (contender.fixed or ()):
        fixed.pop("weight_decay", None)  # the script's own applies
    return replace(
        entrant, fixed=fixed, facts=replace(entrant.facts, schedule=OWN_SCHEDULE, fixed=spaces.as_json(fixed))
    )


def _sets_decay(tuning: Tuning) -> bool:
    return getattr(tuning, "weight_decay", None) is not None


def _the_scripts(entrant: Entrant, factory: str, fixed: Mapping[str, Any], start_rate: float | None) -> Entrant:
    facts = replace(
        entrant.facts,
        factory=factory,
        parameters="groups",
        fixed=spaces.as_json(fixed),
        has_modes=False,
        defaults={},
        script={},
    )
    recipe = replace(entrant.recipe, factory=_only_the_script_can)
    return replace(
        entrant, recipe=recipe, fixed=dict(fixed), start_rate=start_rate, key=f"the script's {factory}", facts=facts
    )


def _only_the_script_can(*_: Any, **__: Any) -> Any:
    raise SteepestError("Only the script can build this optimizer. `results.recommended` has its settings.")
