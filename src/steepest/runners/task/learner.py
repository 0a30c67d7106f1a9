"""One run in progress: its weights, its optimizer, and what has become of it."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from steepest.contenders.recipe import Recipe, has_modes, is_ordinary
from steepest.errors import SteepestError, describe
from steepest.optim.pinned import PinnedStep, can_pin
from steepest.records import Outcome
from steepest.runners.divergence import has_diverged, weights_to_watch
from steepest.torch_internals import version

WATCHED_STEPS = 3


class Learner:
    """The optimizer of one run, with its learning-rate schedule and the run's outcome so far."""

    def __init__(self, model: nn.Module, recipe: Recipe, hyperparameters: dict[str, Any], steps: int) -> None:
        self.recipe, self.hyperparameters, self.schedule, self.steps = recipe, hyperparameters, recipe.schedule, steps
        self.optimizer = recipe.build(model, hyperparameters)
        self.parameters = list(model.parameters())
        self.watched = weights_to_watch(self.parameters)
        self.rates = self.given_rates = self._current_rates()
        taken = {parameter for group in self.optimizer.param_groups for parameter in group["params"]}
        if callable(recipe.parameters) and (foreign := taken.difference(self.parameters)):
            raise SteepestError(
                f"groups gives {len(foreign)} parameter(s) that are not the model's, so training would not follow the "
                "optimizer. Take them from the model that groups is given."
            )
        frozen = {parameter for parameter in self.parameters if not parameter.requires_grad}
        self.left_out = frozen - taken if isinstance(recipe.parameters, str) else set()
        self.keeps_graph = recipe.keeps_graph
        self.ordinary = is_ordinary(self.optimizer) and not self.keeps_graph
        self.has_modes = has_modes(self.optimizer)
        self.takes_closure = self.ordinary or bool(inspect.signature(self.optimizer.step).parameters)
        self.moves_first = False
        self.pinned: PinnedStep | None = None
        self.outcome = Outcome("ok")
        self.set_training(True)

    @property
    def alive(self) -> bool:
        return self.outcome.status == "ok"

    @property
    def needs_graph(self) -> bool:
        return bool(getattr(self.optimizer, "needs_graph", self.keeps_graph))

    def pin(self) -> None:
        """Promise that the model's weights and gradients stay where they are."""
        if can_pin(self.optimizer) and not self.has_modes:
            self.pinned = PinnedStep(self.optimizer)

    def set_training(self, training: bool) -> None:
        if self.has_modes:
            (self.optimizer.train if training else self.optimizer.eval)()

    def step(self, step: int, loss: Tensor, recompute: Callable[[], Tensor]) -> None:
        """Update the model, whose gradients are in place. `recompute` makes them anew and returns the loss."""
        if self.left_out and any(parameter.requires_grad for parameter in self.left_out):
            raise SteepestError(
                "A parameter that was frozen at the start has been unfrozen, but the optimizer was given only the "
                "trainable ones. Give it all of them: Contender(..., groups=lambda model: model.parameters())."
            )
        if self.schedule != "constant":
            self.require_given_rates()
        if self.schedule != "constant" or step == 0:
            self._give_rates(self.recipe.rate_factor(self.hyperparameters, self.steps, step))
        if self.pinned is not None:
            self.pinned()
        elif self.ordinary:
            self.optimizer.step(lambda: loss)
        elif self.takes_closure:
            self.optimizer.step(self._closure(step, loss, recompute))
        else:
            self.optimizer.step()

    def _current_rates(self) -> list[Any]:
        return [group.get("lr") for group in self.optimizer.param_groups]

    def _give_rates(self, factor: float) -> None:
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=False):
            if rate is not None:
                group["lr"] = rate * factor
        self.given_rates = self._current_rates()

    def require_given_rates(self) -> None:
        if not self.pinned and self._current_rates()[: len(self.given_rates)] != self.given_rates:
            raise SteepestError(
                "The optimizer sets its own group['lr'], which the study's schedule would overwrite. Give it "
                "Contender(..., schedule='constant')."
            )

    def _closure(self, step: int, loss: Tensor, recompute: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """A true closure, except that a first call at the point where the gradients were taken costs nothing."""
        parameters = [parameter for parameter in self.parameters if parameter.requires_grad]

        def stamp() -> list[tuple[int, int]]:
            return [(version(p), -1 if p.grad is None else version(p.grad)) for p in parameters]

        before = stamp()
        # Writes through `.data` leave no stamp, so the first steps compare the values too.
        values = [parameter.detach().clone() for parameter in parameters] if step < WATCHED_STEPS else []
        first = True

        def closure() -> Tensor:
            nonlocal first
            if first:
                first = False
                self.moves_first = self.moves_first or not all(map(torch.equal, values, parameters))
                if not self.moves_first and stamp() == before:
                    return loss
            with torch.enable_grad():
                return recompute()

        return closure

    def stop(self, error: Exception) -> None:
        """Many losses and optimizers raise on numbers out of range: that is divergence, not a fault in the code."""
        if has_diverged(self.watched, raised=True):
            self.outcome.status = "diverged"
        else:
            self.outcome.status, self.outcome.error = "failed", describe(error)
