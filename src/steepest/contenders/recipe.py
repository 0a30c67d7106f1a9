"""How to make an optimizer for a model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from steepest import optim
from steepest.contenders.schedules import WARM_UP_SHARE, Schedule, rate_factor
from steepest.optim.matrix import MatrixOptimizer

PLAIN = "model.parameters()"
SPARED = "steepest.optim.parameter_groups(model)"
WHOLE = "model"

# What an optimizer is given, under the code that reports print for it.
PARAMETERS: dict[str, Callable[[nn.Module], Any]] = {
    PLAIN: lambda model: list(model.parameters()),  # frozen ones too, as they may thaw
    SPARED: lambda model: optim.parameter_groups(model),
    WHOLE: lambda model: model,
}


@dataclass(frozen=True)
class Recipe:
    """An optimizer with everything settled but its hyperparameters."""

    factory: Callable[..., Any]
    parameters: str | Callable[[nn.Module], Any]  # a key of PARAMETERS, or the user's `groups`
    schedule: Schedule
    keeps_graph: bool = False  # whether gradients must be differentiable
    tunes_warmup: bool = False  # whether the setting `warmup` belongs to the schedule

    def build(self, model: nn.Module, hyperparameters: dict[str, Any]) -> Any:
        select = PARAMETERS[self.parameters] if isinstance(self.parameters, str) else self.parameters
        return self.factory(select(model), **self.arguments(hyperparameters))

    def arguments(self, hyperparameters: dict[str, Any]) -> dict[str, Any]:
        """Those that are the optimizer's."""
        return {name: value for name, value in hyperparameters.items() if name != "warmup" or not self.tunes_warmup}

    def rate_factor(self, hyperparameters: dict[str, Any], steps: int, step: int) -> float:
        """What the schedule multiplies the rate by."""
        warmup = hyperparameters["warmup"] if self.tunes_warmup else WARM_UP_SHARE
        return rate_factor(self.schedule, steps, step, warmup)


def is_ordinary(optimizer: Any) -> bool:
    """Whether it is known to take one plain gradient per step, and to update weights where they are."""
    kind = type(optimizer)
    if hasattr(optimizer, "needs_graph") or kind.__name__ == "LBFGS":
        return False
    return kind.step.__module__.startswith(("steepest.optim.", "torch.optim."))


def is_only_adamw(optimizer: Any) -> bool:
    """Whether it is a matrix rule that finds no hidden matrix in its model."""
    return isinstance(optimizer, MatrixOptimizer) and {each.rule for each in optimizer.choice().tensors} == {"AdamW"}


def has_modes(optimizer: Any) -> bool:
    return callable(getattr(optimizer, "train", None)) and callable(getattr(optimizer, "eval", None))
