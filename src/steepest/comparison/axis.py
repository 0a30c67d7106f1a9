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
    name: str
    values: dict[str, Any]  # by the name of the point, such as "width=64"; numbers in rising order

    @classmethod
    def of(cls, vary: Any) -> "Axis":
        example = 'such as {"steps": [100, 400]}'
        if not isinstance(vary, Mapping) or len(vary) != 1:
            raise SteepestError(f"vary takes one axis and its values, {example}.")
        ((name, given),) = vary.items()
        listed = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        values: list[Any] = [each.item() if isinstance(each, np.generic) else each for each in listed]
        if not all(isinstance(each, str) or (isinstance(each, int | float) and math.isfinite(each)) for each in values):
            raise SteepestError(f"The values of {name} must be numbers or text, {example}.")
        if len(set(map(str, values))) != len(values) or len(set(values)) < max(len(values), 2):
            raise SteepestError(f"vary needs two or more values of {name}, all different, {example}.")
        values = values if any(isinstance(each, str) for each in values) else sorted(values)
        return cls(str(name), {f"{name}={each}": each for each in values})

    def tasks(self, task: Found, epochs: int | None) -> dict[str, Any]:
        """The task at each point."""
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
                return {"model": self._given(task.model, value, "steps, epochs, batch_size", "model function")}
            if isinstance(task.train, DataLoader | IterableDataset) or callable(task.train):
                raise SteepestError("The task's data comes in batches, so batch_size has no effect. Give a Dataset.")
            return {name: value}
        if isinstance(task, Function):
            return {name: value} if name == "steps" else {"train": self._given(task.train, value, "steps", "function")}
        assert isinstance(task, Command)
        if name in _FILLED_BY_THE_STUDY:
            raise SteepestError(f"The study fills {{{name}}} itself, so it cannot be varied.")
        if name not in task.placeholders:
            raise SteepestError(f"To vary {name}, the command needs {{{name}}} where its value goes.")
        return {name: value} if name == "steps" else {"arguments": task.with_values({name: value})}

    def _given(self, function: Callable[..., Any], value: Any, others: str, what: str) -> Callable[..., Any]:
        """Only a named argument will do: `**options` would swallow a misspelt one, and all points would be alike."""
        arguments = {} if isinstance(function, nn.Module) else inspect.signature(function).parameters
        named = [key for key, each in arguments.items() if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        if self.name not in (named := named[what == "function" :]):
            raise SteepestError(
                f"{self.name} cannot be varied. Choose {others} or an argument of your {what}, which has "
                f"{', '.join(named) or 'none'}."
            )
        return partial(function, **{self.name: value})
