"""From whatever names a task, or several, to the tasks themselves."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

from steepest.errors import SteepestError, blame
from steepest.runners.base import Trainable
from steepest.tasks import catalog
from steepest.tasks.task import Task
from steepest.user_files import is_reference, load_reference

Trained = Task | Trainable
Found = Trained | dict[str, Trained | Callable[[], Trained]]


def find_task(named: Any, model: str | None, epochs: int | None, score_at: str | None = None) -> Found:
    """Return one task, or a suite's by name. The arguments are `task` and the options of these names in `compare`.

    In a dict, a function that builds a task is left to be called later.
    """
    finder = _TaskFinder(model, epochs, score_at)
    found = finder.find(named)
    if model is not None and not finder.model_used:
        raise SteepestError("model chooses the model for a folder of images, but no task here is such a folder.")
    return found


class _TaskFinder:
    def __init__(self, model: str | None, epochs: int | None, score_at: str | None) -> None:
        self.model, self.epochs, self.score_at, self.model_used = model, epochs, score_at, False

    def find(self, named: Any) -> Any:
        if isinstance(named, Task):
            named = named if self.score_at is None else replace(named, score_at=self.score_at)
            return named if self.epochs is None else replace(named, epochs=self.epochs, steps=None)
        if isinstance(named, Trainable):
            if self.epochs is not None:
                raise SteepestError(f"epochs sets the length of a Task, and {named.name} has its own loop.")
            if self.score_at is not None and hasattr(named, "score_at"):
                return replace(named, score_at=self.score_at)  # type: ignore[type-var]
            if self.score_at not in (None, "end"):
                raise SteepestError(
                    f"score_at is for a Task or Command. Have {named.name} return the score of its best checkpoint."
                )
            return named
        if isinstance(named, str | os.PathLike):
            return self.find(self._by_name(os.fspath(named)))
        if isinstance(named, Mapping | list | tuple):
            return self._suite(named)
        if callable(named):
            with blame("Building the task"):
                built = named()
            return self.find(built)
        raise SteepestError(f"Expected a Task, or the name of one, but got a {type(named).__name__}.")

    def _by_name(self, name: str) -> Any:
        if is_reference(name):
            found = self.find(load_reference(name))
            file, _, variable = name.rpartition(":")
            unnamed = isinstance(found, Task) and found.name == Task.name
            return replace(found, name=f"{Path(file).stem}-{variable}") if unnamed else found
        path = Path(name).expanduser()
        if name in catalog.TASKS and not (path.is_dir() and self.model):
            return catalog.builtin_task(name)
        if path.is_dir():
            if self.model is None:
                raise SteepestError(f"For the folder {name}, choose a model: {', '.join(catalog.MODELS)}.")
            self.model_used = True
            return catalog.folder_task(path, self.model)
        if self.model or len(path.parts) > 1 or name.endswith(("/", os.sep)):
            raise SteepestError(f"There is no folder {name}.")
        return catalog.builtin_task(name)  # Its error names the nearest matches.

    def _suite(self, members: Any) -> dict[str, Any]:
        tasks: dict[str, Any] = {}
        for name, member in members.items() if isinstance(members, Mapping) else zip(repeat(None), members):
            if name is not None and not isinstance(name, str):
                raise SteepestError(f"A suite's task names must be text, not {name!r}.")
            task = partial(self._member, name, member) if name and callable(member) else self._member(name, member)
            name = task.name if isinstance(task, Trained) else str(name)
            if name in tasks:
                raise SteepestError(f"Two tasks are called {name!r}. Give each its own name.")
            tasks[name] = task
        if not tasks:
            raise SteepestError("There are no tasks to compare on.")
        return tasks

    def _member(self, name: str | None, member: Any) -> Any:
        task = self.find(member)
        if not isinstance(task, Trained):
            raise SteepestError("A suite cannot hold another suite.")
        return task if name is None else replace(task, name=name)  # type: ignore[type-var]
