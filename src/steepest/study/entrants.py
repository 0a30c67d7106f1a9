"""A few trial steps with each contender: they find mistakes, and say what it is and what it costs."""

import inspect
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from statistics import fmean
from types import CodeType
from typing import Any

from torch import Tensor

from steepest import optim
from steepest.contenders import spaces
from steepest.contenders.contender import Contender
from steepest.contenders.recipe import PLAIN, SPARED, WHOLE, Recipe
from steepest.errors import SteepestError, blame
from steepest.origins import code_name
from steepest.records import ContenderFacts
from steepest.study.obedience import PROBE_STEPS, check_groups, check_names, check_obedience, needs_graph, trial
from steepest.study.options import Options
from steepest.study.preflight import Identity
from steepest.tasks.sources import leaves
from steepest.training.bytecode import watching
from steepest.training.fingerprint import fingerprint
from steepest.training.loop import Training
from steepest.training.surroundings import wait_for
from steepest.training.workload import Repeat

USUAL_RATE = 1e-3  # for an optimizer that has no default
TIMED_STEPS = 20  # enough to include the work that some rules do only now and then
TIMING_SECONDS = 0.3
_DECOUPLED = "decoupled_weight_decay", "weight_decouple"


@dataclass(frozen=True)
class Entrant:
    """A contender with everything settled, except perhaps its range of rates."""

    recipe: Recipe
    space: dict[str, Any]
    fixed: dict[str, Any]
    pilot_rate: float | None  # the middle of its pilot, if it needs one
    stackable: bool
    identity: Identity
    facts: ContenderFacts


def tunes_rate(contender: Contender, options: Options) -> bool:
    """Whether it is left to the study to find its rate."""
    if options.trials == 0 or "lr" in (contender.space or ()) or "lr" in (contender.fixed or ()):
        return False
    arguments = _arguments(contender.spelled_out().optimizer)
    return "lr" in arguments or any(argument.kind is argument.VAR_KEYWORD for argument in arguments.values())


def code_digest(contender: Contender) -> str:
    return fingerprint((contender.spelled_out().optimizer, contender.groups))


def enter(contender: Contender, code: str, options: Options, repeat: Repeat, repeatable: bool) -> Entrant:
    """Try the contender out. `code` is its `code_digest`, taken before anything ran."""
    spelled = contender.spelled_out()
    factory: Any = spelled.optimizer
    space = dict(spelled.space or {}) if options.trials else {}
    fixed = dict(spelled.fixed or {})
    if tunes_rate(contender, options) and options.lr is not None:
        space["lr"] = spaces.RateRange(*map(float, options.lr))
    needs_pilot = tunes_rate(contender, options) and "lr" not in space
    declared_rate = getattr(_arguments(factory).get("lr"), "default", None)
    if options.trials == 0 and isinstance(declared_rate, Real):
        fixed.setdefault("lr", declared_rate)  # so that reports can show it
    setting = fixed | spaces.centre(space)
    schedule = contender.schedule or options.schedule
    if contender.schedule is None and schedule != "constant" and "ScheduleFree" in _class_of(factory).__name__:
        schedule = "warmup"  # its averaging stands in for decay
    recipe = Recipe(
        factory, contender.groups or (WHOLE if issubclass(_class_of(factory), optim.Muon) else PLAIN), schedule
    )
    with blame(f"A trial step with {contender.name}"):
        defaults = _defaults(recipe, repeat, setting, needs_pilot)
        decays = defaults.get("weight_decay") or "weight_decay" in space
        if recipe.parameters == PLAIN and decays and any(defaults.get(flag) for flag in _DECOUPLED):
            recipe = replace(recipe, parameters=SPARED)
        if needs_pilot:
            setting["lr"] = float(defaults.get("lr") or USUAL_RATE)
        model = repeat.new_model()
        for extreme in spaces.extremes(space):  # such as SciPy's uniform(0.9, 0.99), which reaches 1.89
            recipe.build(model, setting | extreme)
        if contender.groups is not None and (others := space.keys() - {"lr"}):  # the rate has a trial of its own
            check_groups(contender.name, contender.groups(model), sorted(others))
        called: list[CodeType] = []
        if isinstance(contender.optimizer, str) and contender.groups is None:
            training, probe = trial(recipe, setting, repeat)
        else:
            recipe = replace(recipe, keeps_graph=needs_graph(recipe, setting, repeat))
            with watching() as called:
                training, probe = trial(recipe, setting, repeat)
            check_names(contender.name, factory, training.learners[0].optimizer, setting)
            check_obedience(contender.name, recipe, setting, repeat, probe, tuned="lr" in space or needs_pilot)
        step_seconds = _time_steps(training) if probe else None
    learner = training.learners[0]
    facts = ContenderFacts(
        name=contender.name,
        factory=code_name(factory) or "your_optimizer",
        parameters=recipe.parameters if isinstance(recipe.parameters, str) else "groups(model)",
        schedule=recipe.schedule,
        trials=options.trials if space or needs_pilot else 1,
        space={name: spaces.describe(values) for name, values in space.items()},
        fixed=spaces.as_json(fixed),
        has_modes=learner.has_modes,
        step_seconds=step_seconds,
        state_bytes=_state_bytes(learner.optimizer),
    )
    identity = Identity(
        fingerprint((code, called if repeatable else None, facts.parameters, recipe.schedule)),
        probe if repeatable else [],
    )
    return Entrant(recipe, space, fixed, setting["lr"] if needs_pilot else None, learner.ordinary, identity, facts)


def _arguments(factory: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(factory).parameters


def _class_of(factory: Any) -> type:
    inner = getattr(factory, "func", factory)  # through functools.partial
    return inner if isinstance(inner, type) else object


def _defaults(recipe: Recipe, repeat: Repeat, setting: dict[str, Any], may_add_rate: bool) -> dict[str, Any]:
    """The settings that the optimizer ends up with."""
    try:
        optimizer = recipe.build(repeat.new_model(), setting)
    except TypeError:
        if not may_add_rate:
            raise
        optimizer = recipe.build(repeat.new_model(), setting | {"lr": USUAL_RATE})
    if not (hasattr(optimizer, "param_groups") and hasattr(optimizer, "step")):
        raise SteepestError(f"An optimizer needs step() and param_groups, which a {type(optimizer).__name__} lacks.")
    return {**optimizer.param_groups[0], **getattr(optimizer, "defaults", {})}


def _time_steps(training: Training) -> float:
    """The seconds that one step of the optimizer takes."""
    learner, device = training.learners[0], training.repeat.device
    batches = [next(training.batches)]

    def backward() -> Tensor:
        return training.engine.backward(batches, 0, learner.needs_graph)[0]

    loss, times = backward(), list[float]()
    deadline = time.perf_counter() + TIMING_SECONDS
    while len(times) < 3 * TIMED_STEPS and (len(times) < 2 or time.perf_counter() < deadline):
        if not learner.ordinary:
            loss = backward()
        wait_for(device)
        started = time.perf_counter()
        learner.step(PROBE_STEPS + len(times), loss, backward)
        wait_for(device)
        times.append(time.perf_counter() - started)
    # The best stretch: other work on the machine only ever adds time.
    stretch = min(TIMED_STEPS, len(times))
    return min(fmean(times[first : first + stretch]) for first in range(len(times) - stretch + 1))


def _state_bytes(optimizer: Any) -> int:
    state = list(getattr(optimizer, "state", {}).values())
    return sum(part.nbytes for part in leaves(state) if isinstance(part, Tensor) and not part.is_sparse)
