"""Which optimizer should I use for this model and data, and is the difference real?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from steepest.api import compare
    from steepest.contenders.contender import Contender
    from steepest.contenders.decay import decoupled
    from steepest.contenders.schedules import schedule
    from steepest.errors import SteepestError
    from steepest.imported.judging import judge
    from steepest.reopen import load
    from steepest.runners.command.command import Command
    from steepest.runners.function import Function
    from steepest.study.study import Study
    from steepest.tasks.task import Task

__version__ = "0.3.0"
__all__ = [
    "Command",
    "Contender",
    "Function",
    "SteepestError",
    "Study",
    "Task",
    "compare",
    "decoupled",
    "judge",
    "load",
    "schedule",
]

# Names are imported on first use: torch takes seconds to load, and `--help`, `judge` and `load` do without it.
_HOMES = {
    "Command": "runners.command.command",
    "Contender": "contenders.contender",
    "Function": "runners.function",
    "SteepestError": "errors",
    "Study": "study.study",
    "Task": "tasks.task",
    "compare": "api",
    "decoupled": "contenders.decay",
    "judge": "imported.judging",
    "load": "reopen",
    "schedule": "contenders.schedules",
}


def __getattr__(name: str) -> Any:
    if name == "optim":
        return import_module("steepest.optim")
    if name not in _HOMES:
        raise AttributeError(f"module 'steepest' has no attribute {name!r}")
    return getattr(import_module(f"steepest.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "optim"]
