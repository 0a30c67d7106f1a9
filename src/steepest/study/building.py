"""Makes an optimizer as a study tuned it."""

from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from steepest.contenders.schedules import WARM_UP_SHARE, schedule
from steepest.contenders.spaces import as_json
from steepest.errors import SteepestError
from steepest.records import OWN_SCHEDULE, USERS_SCHEDULE, ContenderFacts

if TYPE_CHECKING:
    from steepest.contenders.resolved import ResolvedOptimizer


class Builder:
    """Makes an optimizer and its scheduler as tuned. The user's own code is at hand only straight after `compare`."""

    def __init__(self, entrants: Mapping[str, "ResolvedOptimizer"]) -> None:
        self.entrants = entrants

    def __call__(
        self, facts: ContenderFacts, recommended: dict[str, Any], model: Any, steps: int | None
    ) -> tuple[Any, Any]:
        hyperparameters = {name: tuple(v) if isinstance(v, list) else v for name, v in recommended.items()}
        if entrant := self.entrants.get(facts.name):
            for name, choices in entrant.space.items():  # the choices themselves, in place of their JSON
                if isinstance(choices, list):
                    plain = (each.item() if isinstance(each, np.generic) else each for each in choices)
                    matches = (choice for choice in plain if as_json(choice) == recommended[name])
                    hyperparameters[name] = next(matches, hyperparameters[name])
            optimizer = entrant.recipe.build(model, hyperparameters | entrant.fixed)
        else:
            optimizer = _stock_recipe(facts, hyperparameters).build(model, hyperparameters)
        if facts.has_modes:
            optimizer.train()
        if facts.schedule == OWN_SCHEDULE:
            return optimizer, None
        if steps is None:
            raise SteepestError("The study does not know the length of a run, so give steps=.")
        warmup = recommended["warmup"] if facts.tunes_warmup else WARM_UP_SHARE
        return optimizer, schedule(
            optimizer, entrant.recipe.schedule if entrant else facts.schedule, steps=steps, warmup=warmup
        )


def _stock_recipe(facts: ContenderFacts, hyperparameters: dict[str, Any]) -> Any:
    """Only these two modules' optimizers: a name in a file must not decide what gets imported or called."""
    import torch

    from steepest.contenders.decay import Decoupled
    from steepest.contenders.recipe import PARAMETERS, Recipe

    module, _, name = facts.factory.rpartition(".")
    literal = not any(isinstance(value, str) and value.startswith("<") for value in hyperparameters.values())
    literal &= facts.schedule != USERS_SCHEDULE
    if module in ("steepest.optim", "torch.optim") and facts.parameters in PARAMETERS and literal:
        factory = getattr(import_module(module), name, None)
        if isinstance(factory, type) and issubclass(factory, torch.optim.Optimizer):
            made = Decoupled(factory) if facts.decoupled else factory
            return Recipe(made, facts.parameters, facts.schedule, tunes_warmup=facts.tunes_warmup)
    raise SteepestError(
        f"{facts.name} needs your own code, which a folder does not hold. Call compare() again as before: it redoes "
        "no run, and its results can build it."
    )
