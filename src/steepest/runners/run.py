"""The run that a `Function` is given, and what is learnt from how the function uses it."""

import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from steepest.contenders.recipe import WHOLE, Recipe, has_modes
from steepest.errors import SteepestError
from steepest.optim.base import eager
from steepest.records import Curves, Outcome, Planned
from steepest.runners.divergence import CHECK_EVERY_STEPS, has_diverged, is_diverged_score, weights_to_watch
from steepest.runners.own_schedule import ScheduleWatch, StopRun, WatchedSchedule
from steepest.runners.scores import as_number


@dataclass
class RunMonitor:
    """Follows one call of the function: what it asks for, what it logs, and whether it has diverged."""

    schedule: ScheduleWatch
    curves: Curves = field(default_factory=Curves)
    optimizers: list[WatchedSchedule] = field(default_factory=list)
    weights: list[Tensor] = field(default_factory=list)
    used: set[str] = field(default_factory=set)  # The properties of its run that the function has read.
    unswapped: set[int] = field(default_factory=set)  # Schedule-free optimizers that have stepped since `eval()`.
    loaded: dict[str, int] = field(default_factory=dict)  # The time of change of each older file that it loaded.
    has_diverged: bool = False
    began: float = field(default_factory=time.perf_counter)

    def __post_init__(self) -> None:
        # Until the function asks for the run's optimizer, it may be training with one that it has built by itself.
        self.step_hook = register_optimizer_step_pre_hook(self.schedule.note_own_optimizer)

    @property
    def seconds(self) -> float:
        """The time since the call began."""
        return time.perf_counter() - self.began

    def watch(self, optimizer: Any) -> None:
        """Take over the optimizer's `step`, on the instance as torch's schedulers do."""
        self.step_hook.remove()
        self.schedule.unscaled = None
        self.optimizers.append(schedule := WatchedSchedule(optimizer, self.schedule))
        self.weights += weights_to_watch(tensor for group in optimizer.param_groups for tensor in group["params"])
        update, is_modal = schedule.update, has_modes(optimizer)

        @wraps(type(optimizer).step)
        def step(_: Any, *args: Any, **kwargs: Any) -> Any:
            if is_modal:
                optimizer.train()  # A loop written for other optimizers need not call model.train() again.
                self.unswapped.add(id(optimizer))
            loss = update(*args, **kwargs)
            self._after_step(schedule)
            return loss

        optimizer.step = MethodType(step, optimizer)

    @eager
    def _after_step(self, schedule: WatchedSchedule) -> None:
        schedule.after_step()
        if schedule.steps % CHECK_EVERY_STEPS == 0:
            self.check_weights()
        if self.has_diverged:
            raise StopRun

    def check_weights(self, raised: bool = False) -> None:
        """Note whether the weights show that the run has diverged. `raised` says that it has ended in an error."""
        self.has_diverged = self.has_diverged or has_diverged(self.weights, raised)

    def note_load(self, path: str, is_own: bool) -> None:
        """`torch.load` is opening a file, whose weights might hide that the run has diverged."""
        if os.path.isfile(path):
            if os.path.getsize(path) >= sum(map(Tensor.numel, self.weights)):  # A smaller file is no checkpoint.
                self.check_weights()
            if not is_own:
                self.loaded.setdefault(path, os.stat(path).st_mtime_ns)

    def refuse_resuming(self) -> None:
        """Raise SteepestError if the function has saved over a checkpoint that it loaded."""
        for path, changed in self.loaded.items():
            if os.path.isfile(path) and os.stat(path).st_mtime_ns != changed:
                raise SteepestError(
                    f"The function loaded {path} and then saved over it, so each run would resume from the one before. "
                    "Turn resuming off, or give each run a temporary folder for its checkpoints."
                )

    def checked(self, outcome: Outcome, planned: Planned, recipe: Recipe) -> Outcome:
        """Refuse a loop that has ignored its run: it would still give scores, and they would be judged."""
        if not self.optimizers and self.used.isdisjoint({"name", "settings"}):
            raise SteepestError("The function never called run.optimizer(model), so every contender would be the same.")
        if self.optimizers and not any(optimizer.steps for optimizer in self.optimizers):
            raise SteepestError("The function never called step() on the optimizer that run.optimizer() gave it.")
        if self.optimizers and recipe.tunes_warmup and "settings" not in self.used:
            raise SteepestError('To tune the warm-up, the function\'s own schedule must use run.settings["warmup"].')
        if planned.length == 1 and planned.steps is not None and "steps" not in self.used:
            raise SteepestError("The study sets each run's length, but the function never read run.steps.")
        if self.unswapped:
            return Outcome(
                "failed",
                error="The function did not call model.eval() or optimizer.eval() after its last step, and this "
                "optimizer keeps the weights to score apart until then.",
            )
        return replace(outcome, ignored_length=planned.length < 1 and self.used.isdisjoint({"steps", "length"}))


class FunctionRun:
    """The argument of a `Function`'s `train`: one training run, with one optimizer, its settings and a seed.

    Attributes:
        device: The `torch.device` to train on.

    Example:
        ```
        def train(run):
            model = make_model().to(run.device)
            optimizer = run.optimizer(model)
            for step in range(run.steps):
                ...
                run.log(step, train=loss)
            return validation_loss(model)
        ```
    """

    def __init__(
        self, planned: Planned, recipe: Recipe, steps: int | None, device: torch.device, monitor: RunMonitor
    ) -> None:
        self.device = device
        self._planned, self._recipe, self._steps, self._monitor = planned, recipe, steps, monitor

    @property
    def steps(self) -> int | None:
        """How many steps to train for, with the whole schedule fitted into them.

        It is the `Function`'s `steps`, or fewer in a short run, and None if the `Function` was given no `steps`.
        """
        self._monitor.used.add("steps")
        return self._steps

    @property
    def length(self) -> float:
        """The share of a whole run to train for: 1.0, or less in a short run. `steps` already allows for it."""
        self._monitor.used.add("length")
        return self._planned.length

    @property
    def name(self) -> str:
        """The name of this run's optimizer, such as "adamw"."""
        self._monitor.used.add("name")
        return self._planned.name

    @property
    def settings(self) -> dict[str, Any]:
        """The optimizer's hyperparameters in this run, both tuned and fixed, such as `{"lr": 0.001}`."""
        self._monitor.used.add("settings")
        return dict(self._planned.settings)

    @property
    def seed(self) -> int:
        """The seed that torch, NumPy and `random` were given for this run. Runs with one seed are compared in pairs."""
        self._monitor.used.add("seed")
        return self._planned.seed

    def optimizer(self, model: Any) -> Any:
        """Build this run's optimizer, with this run's settings. Call it once for each model, as for a GAN's two.

        Args:
            model: A `torch.nn.Module`, its parameters, or a list of parameter groups.

        Returns:
            The optimizer. If the loop sets learning rates of its own, as `OneCycleLR(max_lr=0.01)` does, they are
            scaled so that they peak at this run's.
        """
        recipe, monitor = self._recipe, self._monitor
        if torch.initial_seed() != self._planned.seed and "seed" not in monitor.used:
            raise SteepestError(
                "The function sets a seed of its own, so every repeat would be the same run. Seed with run.seed, or "
                "leave the seeding to steepest."
            )
        if not isinstance(model, nn.Module):
            if callable(recipe.parameters):
                raise SteepestError(f"{self._planned.name} makes its own groups, so run.optimizer() needs the model.")
            model, recipe = list(model), replace(recipe, parameters=WHOLE)
            if "settings" not in monitor.used and all(isinstance(group, dict) and "lr" in group for group in model):
                raise SteepestError(
                    "Every group sets its own lr, so the run's would have no effect. Make each a multiple of "
                    'run.settings["lr"], or leave one without.'
                )
        optimizer = recipe.build(model, self._planned.settings)
        monitor.watch(optimizer)
        if has_modes(optimizer):
            _follow_modes(optimizer, model, monitor)
        return optimizer

    def log(self, step: int, *, val: Any = None, train: Any = None) -> None:
        """Add a point to the learning curves that the report draws.

        Args:
            step: How many steps have been taken.
            val: The score on held-out data, as a number or a tensor of one.
            train: The training loss, likewise.
        """
        curves, seconds = self._monitor.curves, self._monitor.seconds
        loss = None if train is None else as_number(train, "A logged loss")
        score = None if val is None else as_number(val, "A logged score")
        if loss is not None and math.isfinite(loss):
            curves.train_steps.append(int(step))
            curves.train_loss.append(loss)
            curves.train_seconds.append(seconds)
        if score is not None and math.isfinite(score):
            curves.held_out_steps.append(int(step))
            curves.held_out_metric.append(score)
            curves.held_out_seconds.append(seconds)
        # One batch's loss may be NaN for want of labels, or in fp16, so the weights decide.
        if score is not None or (loss is not None and is_diverged_score(loss)):
            self._monitor.check_weights()

    def __repr__(self) -> str:
        return f"FunctionRun(name={self._planned.name!r}, settings={self._planned.settings}, seed={self._planned.seed})"


def _follow_modes(optimizer: Any, model: Any, monitor: RunMonitor) -> None:
    """A schedule-free optimizer's weights are the ones to score only in its evaluation mode."""
    swap = optimizer.eval

    def evaluate() -> None:
        swap()
        monitor.unswapped.discard(id(optimizer))

    optimizer.eval = evaluate
    optimizer.train()
    if isinstance(model, nn.Module):
        vars(model)["train"] = _ModeSwitch(model, model.train, optimizer)


@dataclass(eq=False)
class _ModeSwitch:
    """Stands in for a model's `train` method, and switches its optimizer's mode too."""

    model: nn.Module
    train: Callable[[bool], Any]
    optimizer: Any

    def __call__(self, mode: bool = True) -> Any:
        (self.optimizer.train if mode else self.optimizer.eval)()
        return self.train(mode)

    def __reduce__(self) -> Any:
        return partial, (type(self.model).train, self.model)  # A copy of the model must not switch the optimizer.
