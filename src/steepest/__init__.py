"""Which optimizer should I use for this model and data, and is the difference real?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from steepest.version import __version__ as __version__

if TYPE_CHECKING:
    from steepest.api import compare as compare
    from steepest.contenders.contender import Contender as Contender
    from steepest.contenders.decay import decoupled as decoupled
    from steepest.contenders.schedules import schedule as schedule
    from steepest.errors import SteepestError as SteepestError
    from steepest.imported.judging import judge as judge
    from steepest.reopen import load as load
    from steepest.runners.command.command import Command as Command
    from steepest.runners.function import Function as Function
    from steepest.study.study import Study as Study
    from steepest.tasks.task import Task as Task

# Names are imported on first use: torch takes seconds to load, and `--help`, `judge` and `load` do without it.
_MODULES = {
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
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name == "optim":
        return import_module("steepest.optim")
    if name not in _MODULES:
        raise AttributeError(f"module 'steepest' has no attribute {name!r}")
    return getattr(import_module(f"steepest.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "optim"]
