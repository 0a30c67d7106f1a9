"""Trial steps that show whether someone's optimizer heeds the rate, the schedule and the settings that it is given.

One that does not would still train, and be reported as tuned and scheduled like the rest.
"""

import inspect
from collections.abc import Iterable
from dataclasses import replace
from numbers import Real
from typing import Any

import torch

from steepest.contenders.recipe import Recipe
from steepest.errors import SteepestError, unknown
from steepest.training.learner import has_blown_up
from steepest.training.loop import Training
from steepest.training.workload import Repeat

PROBE_STEPS = 3
_SAME = 1e-6


def trial(recipe: Recipe, setting: dict[str, Any], repeat: Repeat, factor: float = 1) -> tuple[Training, list[float]]:
    """A few steps with the groups' rates times `factor`, and numbers that end with how far the weights moved.

    There are no numbers if the steps blow up: then only this rate is wrong, which is for the study to find.
    """
    training = Training(repeat, [(replace(recipe, schedule="constant"), setting)])
    learner = training.learners[0]
    learner.rates = [None if rate is None else rate * factor for rate in learner.rates]
    start = [parameter.detach().clone() for parameter in learner.model.parameters()]
    try:
        probe = [float(training.step(step)) for step in range(PROBE_STEPS)]
        moves = [now.detach() - then for now, then in zip(learner.model.parameters(), start, strict=True)]
        probe += [sum(float(torch.linalg.vector_norm(move, order)) for move in moves) for order in (1, 2)]
        if recipe.schedule != "constant":
            learner.require_given_rates()
        with training.scoring_weights():
            training.artifacts(learner)
    except Exception:
        if not has_blown_up(learner.model):
            raise
        probe = []
    learner.model.train()
    return training, probe


def needs_graph(recipe: Recipe, setting: dict[str, Any], repeat: Repeat) -> bool:
    """Whether it differentiates the gradients, which second-order optimizers do without saying so."""
    try:
        trial(recipe, setting, repeat)
    except RuntimeError as error:
        if "does not require grad" not in str(error) and "create_graph" not in str(error):
            raise
        return True
    return False


def check_names(name: str, factory: Any, optimizer: Any, setting: dict[str, Any]) -> None:
    """Many optimizers swallow any keyword, a misspelt one too."""
    signatures = map(inspect.signature, [factory, *(kind.__init__ for kind in type(optimizer).__mro__)])  # type: ignore[misc]
    known = {"lr", *optimizer.param_groups[0], *vars(optimizer)}.union(*(each.parameters for each in signatures))
    for key in setting.keys() - known:
        raise unknown(f"hyperparameter of {name},", key, sorted(known))


def check_groups(name: str, groups: Any, tuned: Iterable[str]) -> None:
    groups = list(groups)
    for key in tuned:
        if groups and all(isinstance(group, dict) and key in group for group in groups):
            raise SteepestError(
                f"Every group of {name} sets its own {key}, so that cannot be tuned. Leave one without."
            )


def check_obedience(
    name: str, recipe: Recipe, setting: dict[str, Any], repeat: Repeat, probe: list[float], tuned: bool
) -> None:
    def makes_no_difference(setting: dict[str, Any], factor: float) -> bool:
        other = trial(recipe, setting, repeat, factor)[1]
        return bool(probe and other) and abs(other[-1] - probe[-1]) < _SAME * probe[-1]

    if tuned and isinstance(setting["lr"], Real) and makes_no_difference(setting | {"lr": setting["lr"] / 2}, 1):
        raise SteepestError(
            f"{name} takes the same steps whatever its lr, so that cannot be tuned. If its groups set their own rates, "
            "leave one without; if it chooses its own, put any lr in fixed."
        )
    if recipe.schedule != "constant" and makes_no_difference(setting, 0.5):
        raise SteepestError(
            f"{name} does not read group['lr'] at each step, so it would escape the schedule that the others follow. "
            "Make it do so, or give it Contender(..., schedule='constant')."
        )
