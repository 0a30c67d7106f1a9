"""Makes an optimizer as a study tuned it."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from steepest.contenders.recipe import PARAMETERS, Recipe
from steepest.contenders.resolved import ResolvedOptimizer
from steepest.contenders.schedules import WARM_UP_SHARE, schedule
from steepest.errors import SteepestError
from steepest.records import OWN_SCHEDULE, USERS_SCHEDULE, ContenderFacts
from steepest.study.rounds import restore_settings


def build_as_tuned(
    optimizers: Mapping[str, ResolvedOptimizer],
    facts: ContenderFacts,
    recommended: dict[str, Any],
    model: Any,
    steps: int | None,
) -> tuple[Any, Any]:
    """Build an optimizer with its recommended settings, and its scheduler unless the user's loop has its own.

    Args:
        optimizers: The study's optimizers with their code, which is at hand only straight after `compare`.
        facts: What the study stored of the optimizer to build.
        recommended: Its settings, as JSON values.
        model: The model to train.
        steps: The length of the schedule.
    """
    if known := optimizers.get(facts.name):
        recipe, settings = known.recipe, restore_settings(known.space, known.fixed, recommended) | known.fixed
    else:
        recipe, settings = _stock_recipe(facts, recommended), restore_settings({}, {}, recommended)
    optimizer = recipe.build(model, settings)
    if facts.has_modes:
        optimizer.train()
    if facts.schedule == OWN_SCHEDULE:
        return optimizer, None
    if steps is None:
        raise SteepestError("The study does not know the length of a run, so give steps=.")
    warmup = recommended["warmup"] if facts.tunes_warmup else WARM_UP_SHARE
    return optimizer, schedule(optimizer, recipe.schedule, steps=steps, warmup=warmup)


def _stock_recipe(facts: ContenderFacts, settings: dict[str, Any]) -> Recipe:
    """Allow only the optimizers of steepest and torch: a name in a file must not decide what is imported or called."""
    import torch

    from steepest.contenders.decay import Decoupled

    module, _, name = facts.factory.rpartition(".")
    names_code = any(isinstance(value, str) and value.startswith("<") for value in settings.values())
    needs_code = names_code or facts.schedule == USERS_SCHEDULE or facts.parameters not in PARAMETERS
    if module in ("steepest.optim", "torch.optim") and not needs_code:
        factory = getattr(import_module(module), name, None)
        if isinstance(factory, type) and issubclass(factory, torch.optim.Optimizer):
            wrapped = Decoupled(factory) if facts.decoupled else factory
            return Recipe(wrapped, facts.parameters, facts.schedule, tunes_warmup=facts.tunes_warmup)
    raise SteepestError(
        f"{facts.name} needs your own code, which a folder does not hold. Call compare() again as before: it redoes "
        "no run, and its results can build it."
    )
