"""Probe steps with an optimizer: what it costs, and whether it heeds its learning rate, schedule and settings.

An optimizer that ignores them would still train, and be reported as tuned and scheduled like the rest.
"""

import inspect
import time
from collections.abc import Callable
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

PROBE_STEPS = 3
WATCHED_WEIGHTS = 2**14  # So many weights of each tensor show how far a probe has moved it.
TIMED_STEPS = 20  # These are enough to include the work that some optimizers do only now and then.
TIMING_SECONDS = 0.3


def probe(recipe: Recipe, settings: dict[str, Any], repeat: Repeat, factor: float = 1) -> tuple[Training, list[float]]:
    """Take a few steps, with each group's learning rate multiplied by `factor`.

    Returns:
        The training, and its losses followed by how far the weights moved. There are no numbers if the steps blow up,
        because then only this learning rate is wrong, which is for the study to find.
    """
    training = Training(repeat, [(replace(recipe, schedule="constant"), settings)])
    learner = training.learners[0]
    learner.peak_lrs = [None if lr is None else lr * factor for lr in learner.peak_lrs]

    def watched() -> Tensor:
        parts = (tensor.detach().flatten()[:: 1 + tensor.numel() // WATCHED_WEIGHTS] for tensor in learner.parameters)
        return torch.cat([part.cpu() for part in parts])

    start = watched()
    try:
        with training.lightning_counters():
            numbers = [float(training.step()) for _ in range(PROBE_STEPS)]
            numbers.append(float((watched() - start).norm()))
            if recipe.schedule != "constant":
                learner.refuse_own_schedule()
            if repeat.task.artifacts is not None:
                with training.scoring_weights():
                    training.artifacts(0)
    except Exception:
        if not has_diverged(learner.watched, raised=True):
            raise
        numbers = []
    return training, numbers


def check_users_optimizer(
    name: str, optimizer: ResolvedOptimizer, fresh: Callable[[], AbstractContextManager[Repeat]]
) -> ResolvedOptimizer:
    """Refuse an optimizer that ignores its settings. Return it, with `keeps_graph` if it needs that."""
    recipe, settings = optimizer.recipe, optimizer.usual_settings

    def distance(settings: dict[str, Any], factor: float = 1) -> float | None:
        with fresh() as repeat:
            training, numbers = probe(recipe, settings, repeat, factor)
            _check_names(name, recipe.factory, training.learners[0].optimizer, recipe.arguments(settings))
        return numbers[-1] if numbers else None

    def is_usual(other: float | None) -> bool:
        return usual is not None and other is not None and abs(other - usual) < 1e-6 * usual

    if callable(recipe.parameters) and (tuned := optimizer.space.keys() - {"lr"}):  # lr has a probe of its own.
        with fresh() as repeat:
            groups = list(recipe.parameters(repeat.new_model()))
        for key in sorted(tuned):
            if groups and all(isinstance(group, dict) and key in group for group in groups):
                raise SteepestError(
                    f"Every group of {name} sets its own {key}, so that cannot be tuned. Leave one without."
                )
    try:
        usual = distance(settings)
    except RuntimeError as error:
        if "does not require grad" not in str(error) and "create_graph" not in str(error):
            raise
        recipe = replace(recipe, keeps_graph=True)
        usual = distance(settings)
    is_tuned = "lr" in optimizer.space or optimizer.start_rate is not None
    if is_tuned and isinstance(settings["lr"], Real) and is_usual(distance(settings | {"lr": settings["lr"] / 2})):
        raise SteepestError(
            f"{name} takes the same steps whatever its lr, so that cannot be tuned. If its groups set their own "
            "learning rates, leave one without; if it chooses its own, put any lr in fixed."
        )
    if recipe.schedule != "constant" and is_usual(distance(settings, 0.5)):
        raise SteepestError(
            f"{name} does not read group['lr'] at each step, so it would escape the schedule that the others follow. "
            "Make it do so, or give it Contender(..., schedule='constant')."
        )
    return replace(optimizer, recipe=recipe)


def _check_names(name: str, factory: Any, optimizer: Any, settings: dict[str, Any]) -> None:
    """Many optimizers swallow any keyword, even a misspelt one."""
    known = {"lr", *optimizer.param_groups[0], *vars(optimizer)}
    for function in factory, *(kind.__init__ for kind in type(optimizer).__mro__):  # type: ignore[misc]
        known.update(inspect.signature(function).parameters)
    for key in settings.keys() - known:
        raise unknown(f"hyperparameter of {name},", key, sorted(known))


def time_steps(training: Training) -> tuple[float, float]:
    """Return the seconds that one step of the optimizer usually takes, and the most that one took."""
    learner, device = training.learners[0], training.repeat.device
    batches = [next(training.batches)]

    def backward() -> Tensor:
        return training.engine.backward(batches, 0, learner.needs_graph)[0]

    loss, times = backward(), list[float]()
    deadline = time.perf_counter() + TIMING_SECONDS
    while len(times) < 2 * TIMED_STEPS and (len(times) < 2 or time.perf_counter() < deadline):
        if not learner.is_ordinary:
            loss = backward()
        wait_for(device)
        started = time.perf_counter()
        learner.step(PROBE_STEPS + len(times), loss, backward)
        wait_for(device)
        times.append(time.perf_counter() - started)
    # The quickest stretch counts, because other work on the machine only ever adds time.
    stretch = min(TIMED_STEPS, len(times))
    return min(fmean(times[first : first + stretch]) for first in range(len(times) - stretch + 1)), max(times)


def state_bytes(optimizer: Any) -> int:
    """Return the size of the dense tensors in an optimizer's state."""
    state = list(getattr(optimizer, "state", {}).values())
    return sum(part.nbytes for part in leaves(state) if isinstance(part, Tensor) and not part.is_sparse)
