"""How to make an optimizer for a model. A training script's process loads this module, and so does a `Study`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from steepest.contenders.schedules import WARM_UP_SHARE, Schedule, rate_factor

if TYPE_CHECKING:
    from torch.nn import Module

USUAL_RATE = 1e-3  # The learning rate of an optimizer that has no default.

# What an optimizer can be given as its first argument, spelled as the code that reports print.
PLAIN = "model.parameters()"
SPARED = "steepest.optim.parameter_groups(model)"  # Biases and norms are spared from weight decay.
WHOLE = "model"
PARAMETERS = PLAIN, SPARED, WHOLE


@dataclass(frozen=True)
class Recipe:
    """All that a worker needs to build an optimizer and its schedule, apart from the run's hyperparameters."""

    factory: Callable[..., Any]
    parameters: "str | Callable[[Module], Any]"  # One of PARAMETERS, or the user's `groups`.
    schedule: Schedule
    keeps_graph: bool = False  # Whether gradients must be differentiable.
    tunes_warmup: bool = False  # Whether the setting `warmup` belongs to the schedule.

    def build(self, model: "Module", hyperparameters: dict[str, Any]) -> Any:
        """Make the optimizer for this model."""
        return self.factory(self._select(model), **self.arguments(hyperparameters))

    def arguments(self, hyperparameters: dict[str, Any]) -> dict[str, Any]:
        """Pick the hyperparameters that go to the optimizer, and not to the schedule."""
        return {name: value for name, value in hyperparameters.items() if name != "warmup" or not self.tunes_warmup}

    def rate_factor(self, hyperparameters: dict[str, Any], steps: int, step: int) -> float:
        """Compute what the schedule multiplies the learning rate by at `step` of `steps`."""
        warmup = hyperparameters["warmup"] if self.tunes_warmup else WARM_UP_SHARE
        return rate_factor(self.schedule, steps, step, warmup)

    def _select(self, model: "Module") -> Any:
        from steepest.optim import parameter_groups

        if callable(self.parameters):
            return self.parameters(model)
        if self.parameters == PLAIN:
            return list(model.parameters())  # Frozen ones are included, as they may thaw.
        return parameter_groups(model) if self.parameters == SPARED else model


def is_ordinary(optimizer: Any) -> bool:
    """Tell whether an optimizer is known to take one plain gradient per step, and to update weights in place."""
    kind = type(optimizer)
    if hasattr(optimizer, "needs_graph") or kind.__name__ == "LBFGS":
        return False
    return kind.step.__module__.startswith(("steepest.optim.", "torch.optim."))


def is_only_adamw(optimizer: Any) -> bool:
    """Tell whether it is a matrix optimizer that finds no hidden matrix in its model, and so only runs AdamW."""
    from steepest.optim import MatrixOptimizer

    return isinstance(optimizer, MatrixOptimizer) and {row.rule for row in optimizer.choice().tensors} == {"AdamW"}


def has_modes(optimizer: Any) -> bool:
    """Tell whether an optimizer needs `train()` and `eval()` calls, as schedule-free ones do."""
    return callable(getattr(optimizer, "train", None)) and callable(getattr(optimizer, "eval", None))
