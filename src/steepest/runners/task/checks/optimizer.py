"""Probe steps with an optimizer: what it costs, and whether it heeds the rate, schedule and settings that it is given.

One that does not would still train, and be reported as tuned and scheduled like the rest.
"""

import inspect
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import replace
from numbers import Real
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from steepest.contenders.recipe import Recipe
from steepest.contenders.resolved import ResolvedOptimizer
from steepest.errors import SteepestError, unknown
from steepest.execution.torch_settings import wait_for
from steepest.runners.divergence import has_diverged
from steepest.runners.task.loop import Training
from steepest.runners.task.workload import Repeat
from steepest.tasks.sources import leaves

Fresh = Callable[[], AbstractContextManager[Repeat]]  # the task as it was handed over, and put back afterwards

PROBE_STEPS = 3
WATCHED_WEIGHTS = 2**14  # of each tensor
TIMED_STEPS = 20  # enough to include the work that some rules do only now and then
TIMING_SECONDS = 0.3
_SAME = 1e-6


def probe(recipe: Recipe, settings: dict[str, Any], repeat: Repeat, factor: float = 1) -> tuple[Training, list[float]]:
    """A few steps with the groups' rates times `factor`, and numbers that end with how far the weights moved.

    There are no numbers if the steps blow up: then only this rate is wrong, which is for the study to find.
    """
    training = Training(repeat, [(replace(recipe, schedule="constant"), settings)])
    learner = training.learners[0]
    learner.rates = [None if rate is None else rate * factor for rate in learner.rates]

    def watched() -> Tensor:
        parts = (each.detach().flatten()[:: 1 + each.numel() // WATCHED_WEIGHTS] for each in learner.parameters)
        return torch.cat([part.cpu() for part in parts])

    start = watched()
    try:
        with training.clock():
            numbers = [float(training.step()) for _ in range(PROBE_STEPS)]
            numbers.append(float((watched() - start).norm()))
            if recipe.schedule != "constant":
                learner.require_given_rates()
            if repeat.task.artifacts is not None:
                with training.scoring_weights():
                    training.artifacts(0)
    except Exception:
        if not has_diverged(learner.watched, raised=True):
            raise
        numbers = []
    return training, numbers


def check_users_optimizer(name: str, entrant: ResolvedOptimizer, fresh: Fresh) -> ResolvedOptimizer:
    """Returns it with a recipe that keeps the graph, if it differentiates the gradients without saying so."""
    recipe, settings = entrant.recipe, entrant.usual_settings

    def moved(settings: dict[str, Any], factor: float = 1) -> float | None:
        with fresh() as repeat:
            training, numbers = probe(recipe, settings, repeat, factor)
            _check_names(name, recipe.factory, training.learners[0].optimizer, recipe.arguments(settings))
        return numbers[-1] if numbers else None

    if callable(recipe.parameters) and (others := entrant.space.keys() - {"lr"}):  # the rate has a probe of its own
        with fresh() as repeat:
            _check_groups(name, recipe.parameters(repeat.new_model()), sorted(others))
    try:
        usual = moved(settings)
    except RuntimeError as error:
        if "does not require grad" not in str(error) and "create_graph" not in str(error):
            raise
        recipe = replace(recipe, keeps_graph=True)
        usual = moved(settings)

    def is_usual(other: float | None) -> bool:
        return usual is not None and other is not None and abs(other - usual) < _SAME * usual

    is_tuned = "lr" in entrant.space or entrant.start_rate is not None
    if is_tuned and isinstance(settings["lr"], Real) and is_usual(moved(settings | {"lr": settings["lr"] / 2})):
        raise SteepestError(
            f"{name} takes the same steps whatever its lr, so that cannot be tuned. If its groups set their own "
            "learning rates, leave one without; if it chooses its own, put any lr in fixed."
        )
    if recipe.schedule != "constant" and is_usual(moved(settings, 0.5)):
        raise SteepestError(
            f"{name} does not read group['lr'] at each step, so it would escape the schedule that the others follow. "
            "Make it do so, or give it Contender(..., schedule='constant')."
        )
    return replace(entrant, recipe=recipe)


def _check_names(name: str, factory: Any, optimizer: Any, settings: dict[str, Any]) -> None:
    """Many optimizers swallow any keyword, a misspelt one too."""
    signatures = map(inspect.signature, [factory, *(kind.__init__ for kind in type(optimizer).__mro__)])  # type: ignore[misc]
    known = {"lr", *optimizer.param_groups[0], *vars(optimizer)}.union(*(each.parameters for each in signatures))
    for key in settings.keys() - known:
        raise unknown(f"hyperparameter of {name},", key, sorted(known))


def _check_groups(name: str, groups: Any, tuned: Iterable[str]) -> None:
    groups = list(groups)
    for key in tuned:
        if groups and all(isinstance(group, dict) and key in group for group in groups):
            raise SteepestError(
                f"Every group of {name} sets its own {key}, so that cannot be tuned. Leave one without."
            )


def time_steps(training: Training) -> tuple[float, float]:
    """The seconds that one step of the optimizer usually takes, and the most that one took."""
    learner, device = training.learners[0], training.repeat.device
    batches = [next(training.batches)]

    def backward() -> Tensor:
        return training.engine.backward(batches, 0, learner.needs_graph)[0]

    loss, times = backward(), list[float]()
    deadline = time.perf_counter() + TIMING_SECONDS
    while len(times) < 2 * TIMED_STEPS and (len(times) < 2 or time.perf_counter() < deadline):
        if not learner.ordinary:
            loss = backward()
        wait_for(device)
        started = time.perf_counter()
        learner.step(PROBE_STEPS + len(times), loss, backward)
        wait_for(device)
        times.append(time.perf_counter() - started)
    # The best stretch: other work on the machine only ever adds time.
    stretch = min(TIMED_STEPS, len(times))
    return min(fmean(times[first : first + stretch]) for first in range(len(times) - stretch + 1)), max(times)


def state_bytes(optimizer: Any) -> int:
    state = list(getattr(optimizer, "state", {}).values())
    return sum(part.nbytes for part in leaves(state) if isinstance(part, Tensor) and not part.is_sparse)
