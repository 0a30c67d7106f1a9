"""What a `Function` is given, and what is learnt from its use of it."""

import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from steepest.contenders.recipe import WHOLE, Recipe, has_modes
from steepest.errors import SteepestError
from steepest.records import Curves, Outcome, Planned
from steepest.runners.scores import as_number
from steepest.torch_internals import takes_step_hooks


@dataclass
class Record:
    curves: Curves = field(default_factory=Curves)
    optimizers: list[Any] = field(default_factory=list)
    used: set[str] = field(default_factory=set)  # "name", "settings", "seed" and "steps"
    unstepped: set[int] = field(default_factory=set)
    unswapped: set[int] = field(default_factory=set)  # with modes, and not evaluated since their last step
    needs_warmup: bool = False
    needs_steps: bool = False
    loaded: dict[str, int] = field(default_factory=dict)  # files from before the run, with their times of change
    was_rescued: bool = False  # it blew up before it saved its "best" checkpoint, and so loaded an earlier run's
    began: float = field(default_factory=time.perf_counter)

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.began

    def _weights(self) -> list[torch.Tensor]:
        return [each for optimizer in self.optimizers for group in optimizer.param_groups for each in group["params"]]

    def has_blown_up(self) -> bool:
        return not all(each.detach().isfinite().all() for each in self._weights())

    def note_load(self, path: str) -> None:
        if os.path.isfile(path):
            self.loaded.setdefault(path, os.stat(path).st_mtime_ns)
            could_hold_weights = os.path.getsize(path) >= sum(each.numel() for each in self._weights())
            self.was_rescued |= could_hold_weights and self.has_blown_up()

    def refuse_resuming(self) -> None:
        for path, changed in self.loaded.items():
            if os.path.isfile(path) and os.stat(path).st_mtime_ns != changed:
                raise SteepestError(
                    f"The function loaded {path} and then saved over it, so each run would resume from the one before. "
                    "Turn resuming off, or give each run a temporary folder for its checkpoints."
                )

    def checked(self, outcome: Outcome) -> Outcome:
        """A loop that ignores its optimizer would still give scores, and they would be judged."""
        if not self.optimizers and self.used.isdisjoint({"name", "settings"}):
            raise SteepestError("The function never called run.optimizer(model), so every contender would be the same.")
        if self.optimizers and len(self.unstepped) == len(self.optimizers):
            raise SteepestError("The function never called step() on the optimizer that run.optimizer() gave it.")
        if self.needs_warmup and "settings" not in self.used:
            raise SteepestError('To tune the warm-up, the function\'s own schedule must use run.settings["warmup"].')
        if self.needs_steps and "steps" not in self.used:
            raise SteepestError("The study sets each run's length, but the function never read run.steps.")
        if self.unswapped:
            cause = (
                "It keeps the weights to score apart, and the function did not call model.eval() or optimizer.eval()"
            )
            return Outcome("failed", error=f"{cause} after its last step.")
        return outcome


class Run:
    """One run of a `Function`. `device` is where to train."""

    def __init__(
        self, planned: Planned, recipe: Recipe, steps: int | None, device: torch.device, record: Record
    ) -> None:
        self._steps, self.device = planned.steps or steps, device
        self._planned, self._recipe, self._record = planned, recipe, record
        record.needs_steps = planned.steps is not None

    @property
    def steps(self) -> int | None:
        """Its length, if the function has one."""
        self._record.used.add("steps")
        return self._steps

    @property
    def name(self) -> str:
        """The optimizer's."""
        self._record.used.add("name")
        return self._planned.name

    @property
    def settings(self) -> dict[str, Any]:
        """Its hyperparameters, tuned and fixed."""
        self._record.used.add("settings")
        return dict(self._planned.settings)

    @property
    def seed(self) -> int:
        """Runs with the same seed are compared with each other."""
        self._record.used.add("seed")
        return self._planned.seed

    def optimizer(self, model: Any) -> Any:
        """This run's optimizer for a model, its parameters or their groups. A GAN may ask for several."""
        recipe, record, settings = self._recipe, self._record, self._planned.settings
        if torch.initial_seed() != self._planned.seed and "seed" not in record.used:
            raise SteepestError(
                "The function sets a seed of its own, so every repeat would be the same run. Seed with run.seed, or "
                "leave the seeding to steepest."
            )
        record.needs_warmup = recipe.tunes_warmup
        if not isinstance(model, nn.Module):
            if callable(recipe.parameters):
                raise SteepestError(f"{self._planned.name} makes its own groups, so run.optimizer() needs the model.")
            model, recipe = list(model), replace(recipe, parameters=WHOLE)
            if "settings" not in record.used and all(isinstance(group, dict) and "lr" in group for group in model):
                raise SteepestError(
                    "Every group sets its own lr, so the run's would have no effect. Make each a multiple of "
                    'run.settings["lr"], or leave one without.'
                )
        optimizer = recipe.build(model, settings)
        record.optimizers.append(optimizer)
        if takes_step_hooks(optimizer):
            record.unstepped.add(id(optimizer))
            optimizer.register_step_pre_hook(partial(_note_step, record))
        if has_modes(optimizer):
            _follow_modes(optimizer, model, record)
        return optimizer

    def log(self, step: int, *, val: Any = None, train: Any = None) -> None:
        """Add a point to the curve of the held-out score, of the training loss, or to both."""
        curves, seconds = self._record.curves, self._record.seconds
        if train is not None and math.isfinite(loss := as_number(train, "A logged loss")):
            curves.train_steps.append(int(step))
            curves.train_loss.append(loss)
            curves.train_seconds.append(seconds)
        if val is not None and math.isfinite(score := as_number(val, "A logged score")):
            curves.held_out_steps.append(int(step))
            curves.held_out_metric.append(score)
            curves.held_out_seconds.append(seconds)

    def __repr__(self) -> str:
        return f"Run(name={self._planned.name!r}, settings={self._planned.settings}, seed={self._planned.seed})"


def _note_step(record: Record, optimizer: Any, *_: Any) -> None:
    record.unstepped.discard(id(optimizer))
    if has_modes(optimizer):
        optimizer.train()  # a loop written for other optimizers need not call model.train() again
        record.unswapped.add(id(optimizer))


def _follow_modes(optimizer: Any, model: Any, record: Record) -> None:
    """A schedule-free optimizer's weights are the ones to score only in its evaluation mode."""
    swap = optimizer.eval

    def evaluate() -> None:
        swap()
        record.unswapped.discard(id(optimizer))

    optimizer.eval = evaluate
    optimizer.train()
    if isinstance(model, nn.Module):
        vars(model)["train"] = _Switch(model, model.train, optimizer)


@dataclass(eq=False)
class _Switch:
    model: nn.Module
    train: Callable[[bool], Any]
    optimizer: Any

    def __call__(self, mode: bool = True) -> Any:
        (self.optimizer.train if mode else self.optimizer.eval)()
        return self.train(mode)

    def __reduce__(self) -> Any:
        return partial, (type(self.model).train, self.model)  # a copy of the model must not switch the optimizer
