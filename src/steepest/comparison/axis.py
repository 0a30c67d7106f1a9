"""One task at several lengths, batch sizes or values of an argument."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from steepest.comparison.task_names import Found, Trained
from steepest.errors import SteepestError
from steepest.records import LENGTHS
from steepest.runners.command.command import Command
from steepest.runners.function import Function
from steepest.tasks.task import Task

_FILLED_BY_THE_STUDY = "seed", "out", "optimizer", "lr"


@dataclass(frozen=True)
class Axis:
    """What `vary` changes from one study to the next."""

    name: str
    values: dict[str, Any]  # By the name of the point, such as "width=64". Numbers are in rising order.

    @classmethod
    def of(cls, vary: Any) -> "Axis":
        """Check and read the `vary` option of `compare`."""
        example = 'such as {"steps": [100, 400]}'
        if not isinstance(vary, Mapping) or len(vary) != 1:
            raise SteepestError(f"vary takes one axis and its values, {example}.")
        ((name, given),) = vary.items()
        listed = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        values: list[Any] = [value.item() if isinstance(value, np.generic) else value for value in listed]
        numbers = [value for value in values if not isinstance(value, str)]
        if not all(isinstance(number, int | float) and math.isfinite(number) for number in numbers):
            raise SteepestError(f"The values of {name} must be numbers or text, {example}.")
        if len(set(map(str, values))) != len(values) or len(set(values)) < max(len(values), 2):
            raise SteepestError(f"vary needs two or more values of {name}, all different, {example}.")
        values = sorted(values) if numbers == values else values
        return cls(str(name), {f"{name}={value}": value for value in values})

    def tasks(self, task: Found, epochs: int | None) -> dict[str, Any]:
        """Return the task at each point, by the point's name."""
        if not isinstance(task, Trained):
            raise SteepestError("vary takes one task, not a suite.")
        if epochs is not None and self.name in LENGTHS:
            raise SteepestError(f"Give either epochs or a list of {self.name} to vary.")
        return {
            point: replace(task, name=f"{task.name}, {point}", **self._changes(task, value))  # type: ignore[type-var]
            for point, value in self.values.items()
        }

    def _changes(self, task: Trained, value: Any) -> dict[str, Any]:
        name = self.name
        if isinstance(task, Task):
            if name in LENGTHS:
                return dict.fromkeys(LENGTHS) | {name: value}
            if name != "batch_size":
                return {"model": self._with_argument(task.model, value, "steps, epochs, batch_size", "model function")}
            if isinstance(task.train, DataLoader | IterableDataset) or callable(task.train):
                raise SteepestError("The task's data comes in batches, so batch_size has no effect. Give a Dataset.")
            return {name: value}
        if isinstance(task, Function):
            return (
                {name: value}
                if name == "steps"
                else {"train": self._with_argument(task.train, value, "steps", "function")}
            )
        assert isinstance(task, Command)
        if name in _FILLED_BY_THE_STUDY:
            raise SteepestError(f"The study fills {{{name}}} itself, so it cannot be varied.")
        if name not in task.placeholders:
            raise SteepestError(f"To vary {name}, the command needs {{{name}}} where its value goes.")
        return {name: value} if name == "steps" else {"arguments": task.with_values({name: value})}

    def _with_argument(self, function: Callable[..., Any], value: Any, others: str, what: str) -> Callable[..., Any]:
        """Only a named argument will do: `**options` would swallow a misspelt one, and all points would be alike."""
        arguments = {} if isinstance(function, nn.Module) else inspect.signature(function).parameters
        named = [key for key, own in arguments.items() if own.kind in (own.POSITIONAL_OR_KEYWORD, own.KEYWORD_ONLY)]
        if what == "function":
            named = named[1:]  # The first argument is the run.
        if self.name not in named:
            raise SteepestError(
                f"{self.name} cannot be varied. Choose {others} or an argument of your {what}, which has "
                f"{', '.join(named) or 'none'}."
            )
        return partial(function, **{self.name: value})
