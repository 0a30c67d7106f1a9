"""One run in progress: its optimizer, its learning-rate schedule, and its outcome so far."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from steepest.contenders.recipe import Recipe, has_modes, is_ordinary
from steepest.errors import SteepestError
from steepest.optim.pinned import PinnedStep, can_pin
from steepest.records import Outcome
from steepest.runners.divergence import weights_to_watch
from steepest.torch_internals import version

WATCHED_STEPS = 3


class Learner:
    """Builds one run's optimizer for a model, and steps it on a schedule of so many `steps`."""

    def __init__(self, model: nn.Module, recipe: Recipe, hyperparameters: dict[str, Any], steps: int) -> None:
        self.recipe, self.hyperparameters, self.steps = recipe, hyperparameters, steps
        self.optimizer = recipe.build(model, hyperparameters)
        self.parameters = list(model.parameters())
        self.watched = weights_to_watch(self.parameters)
        self.peak_lrs = self.scheduled_lrs = self._current_lrs()
        taken = {parameter for group in self.optimizer.param_groups for parameter in group["params"]}
        if callable(recipe.parameters) and (foreign := taken.difference(self.parameters)):
            raise SteepestError(
                f"groups gives {len(foreign)} parameter(s) that are not the model's, so training would not follow the "
                "optimizer. Take them from the model that groups is given."
            )
        frozen = {parameter for parameter in self.parameters if not parameter.requires_grad}
        self.left_out = frozen - taken if isinstance(recipe.parameters, str) else set()
        self.is_ordinary = is_ordinary(self.optimizer) and not recipe.keeps_graph
        self.has_modes = has_modes(self.optimizer)
        self.takes_closure = self.is_ordinary or bool(inspect.signature(self.optimizer.step).parameters)
        self.moves_before_closure = False
        self.pinned: PinnedStep | None = None
        self.outcome = Outcome("ok")
        if self.has_modes:
            self.optimizer.train()

    @property
    def is_alive(self) -> bool:
        """Whether the run has neither diverged nor failed."""
        return self.outcome.status == "ok"

    @property
    def needs_graph(self) -> bool:
        """Whether the optimizer will differentiate the gradients of the next step."""
        return bool(getattr(self.optimizer, "needs_graph", self.recipe.keeps_graph))

    def pin(self) -> None:
        """Promise that the model's weights and gradients stay where they are in memory, which makes steps cheaper."""
        if can_pin(self.optimizer) and not self.has_modes:
            self.pinned = PinnedStep(self.optimizer)

    def step(self, step: int, loss: Tensor, recompute: Callable[[], Tensor]) -> None:
        """Update the model, whose gradients are in place. `recompute` makes them anew and returns the loss."""
        if any(parameter.requires_grad for parameter in self.left_out):
            raise SteepestError(
                "A parameter that was frozen at the start has been unfrozen, but the optimizer was given only the "
                "trainable ones. Give it all of them: Contender(..., groups=lambda model: model.parameters())."
            )
        if self.recipe.schedule != "constant":
            self.refuse_own_schedule()
        if self.recipe.schedule != "constant" or step == 0:
            factor = self.recipe.rate_factor(self.hyperparameters, self.steps, step)
            for group, lr in zip(self.optimizer.param_groups, self.peak_lrs, strict=False):
                if lr is not None:
                    group["lr"] = lr * factor
            self.scheduled_lrs = self._current_lrs()
        if self.pinned is not None:
            self.pinned()
        elif self.is_ordinary:
            self.optimizer.step(lambda: loss)
        elif self.takes_closure:
            self.optimizer.step(self._closure(step, loss, recompute))
        else:
            self.optimizer.step()

    def refuse_own_schedule(self) -> None:
        """Raise SteepestError if the optimizer has changed a learning rate since the schedule set it."""
        if not self.pinned and self._current_lrs()[: len(self.scheduled_lrs)] != self.scheduled_lrs:
            raise SteepestError(
                "The optimizer sets its own group['lr'], which the study's schedule would overwrite. Give it "
                "Contender(..., schedule='constant')."
            )

    def _current_lrs(self) -> list[Any]:
        return [group.get("lr") for group in self.optimizer.param_groups]

    def _closure(self, step: int, loss: Tensor, recompute: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Return a true closure, whose first call costs nothing if the weights and gradients are still as they were."""
        parameters = [parameter for parameter in self.parameters if parameter.requires_grad]

        def versions() -> list[tuple[int, int]]:
            return [(version(tensor), -1 if tensor.grad is None else version(tensor.grad)) for tensor in parameters]

        before, is_first_call = versions(), True
        # Writes through `.data` do not change a tensor's version, so the first steps compare the values too.
        values = [parameter.detach().clone() for parameter in parameters] if step < WATCHED_STEPS else []

        def closure() -> Tensor:
            nonlocal is_first_call
            if is_first_call:
                is_first_call = False
                self.moves_before_closure |= not all(map(torch.equal, values, parameters))
                if not self.moves_before_closure and versions() == before:
                    return loss
            with torch.enable_grad():
                return recompute()

        return closure
