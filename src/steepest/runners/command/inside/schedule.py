"""Records the schedule of the untouched script, and plays it back faster in a short run."""

import ast
import linecache
import re
import sys
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np
from torch.optim import Optimizer

from steepest.contenders.rescaling import ScaledSchedule
from steepest.optim.base import Group
from steepest.origins import is_library_file

MOST_POINTS = 1024  # A longer schedule is thinned evenly.
MOST_DROPS = 100  # A learning rate that falls more often is not waiting for scores.
_TRAINER_METHODS = {("transformers", "train"), ("lightning", "fit"), ("pytorch_lightning", "fit")}


class ScheduleRecorder:
    """Notes one optimizer's learning rates, momentum and weight decay, whatever it is that sets them."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer, self.stride = optimizer, 1
        self.points: list[tuple[int, list[dict[str, float]]]] = []
        self.rate = self.peak_rate = 0.0
        self.drops: list[int] = []

    def record(self, step: int) -> None:
        """Note the values of the step that has just been taken. The first step is 0."""
        groups = [_scheduled_options(group) for group in self.optimizer.param_groups]
        if len(self.points) > 1 and self.points[-1][0] // self.stride == self.points[-2][0] // self.stride:
            self.points.pop()  # It was kept only in case it was the last.
        self.points.append((step, groups))
        if len(self.points) > MOST_POINTS:
            self.points, self.stride = self.points[::2], 2 * self.stride
        rate = max(group["lr"] for group in groups)
        if rate < self.rate and len(self.drops) < MOST_DROPS:
            self.drops.append(step)
        self.rate, self.peak_rate = rate, max(self.peak_rate, rate)

    def summary(self) -> dict[str, Any]:
        """Return what was noted, as JSON values.

        The "schedule" has "steps", and for each of its "groups" the values of the options that change, at those steps.
        It is None if the optimizer gained or lost a group.
        """
        schedule = None
        if len({len(groups) for _, groups in self.points}) == 1:
            by_group = zip(*(groups for _, groups in self.points), strict=True)
            schedule = {"steps": [step for step, _ in self.points], "groups": list(map(_changing_options, by_group))}
        return {"schedule": schedule, "peak_rate": self.peak_rate, "last_rate": self.rate, "drops": self.drops}


def _scheduled_options(group: Group) -> dict[str, float]:
    options = {name: float(group[name]) for name in ("lr", "momentum", "weight_decay") if group.get(name) is not None}
    return options | ({"beta1": float(group["betas"][0])} if group.get("betas") is not None else {})


def _changing_options(points: tuple[dict[str, float], ...]) -> dict[str, list[float]]:
    series = {name: [point.get(name, first) for point in points] for name, first in points[0].items()}
    return {name: values for name, values in series.items() if len(set(values)) > 1}


class CompressedSchedule(ScaledSchedule):
    """Takes each step at the values that the whole run had at `whole_step()`, which may lie between two steps."""

    def __init__(
        self, optimizer: Optimizer, step: Callable[..., Any], schedule: dict[str, Any], whole_step: Callable[[], float]
    ) -> None:
        super().__init__(optimizer, 1.0, step)
        self.whole_step, self.steps = whole_step, np.array(schedule["steps"], dtype=float)
        self.groups = [{name: np.array(values) for name, values in group.items()} for group in schedule["groups"]]

    def values(self, index: int, group: Group) -> Group:
        series = self.groups[index] if index < len(self.groups) else {}
        values: Group = {name: float(np.interp(self.whole_step(), self.steps, series[name])) for name in series}
        if "beta1" in values:
            values["betas"] = (values.pop("beta1"), *group["betas"][1:])
        return values


def is_in_fixed_loops() -> bool:
    """Tell whether the loops that led to this call cannot stop early, which one run's scores do not show.

    The user's own cannot if they are `for` loops with no way out, and a `Trainer` cannot if no callback may stop it.
    """
    loops: list[ast.For | ast.While] = []
    for frame, line in traceback.walk_stack(sys._getframe()):
        package, code = frame.f_globals.get("__name__", "").partition(".")[0], frame.f_code
        if (package, code.co_name) in _TRAINER_METHODS:
            trainer = frame.f_locals.get("self")
            if (callbacks := getattr(getattr(trainer, "callback_handler", trainer), "callbacks", None)) is not None:
                names = [f"{type(callback).__module__}.{type(callback).__name__}" for callback in callbacks]
                return all(name.startswith(f"{package}.") and not re.search("Stop|Timer", name) for name in names)
        elif package != "steepest" and not is_library_file(code.co_filename):
            try:
                found = _loops_in(ast.parse("".join(linecache.getlines(code.co_filename))))
            except (SyntaxError, ValueError):  # The code was compiled from something else, such as a notebook.
                return False
            loops += reversed([loop for loop in found if loop.lineno <= (line or 0) <= (loop.end_lineno or 0)])
    # The innermost of several loops goes over the batches, and leaving it ends only an epoch.
    return bool(loops) and not any(map(_has_way_out, loops[1:] or loops))


def _has_way_out(loop: ast.For | ast.While) -> bool:
    inner = {node for nested in _loops_in(loop)[1:] for node in ast.walk(nested)}
    return isinstance(loop, ast.While) or any(
        isinstance(node, ast.Return | ast.Raise)
        or (isinstance(node, ast.Break) and node not in inner)
        or (isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("exit", "quit")))
        for node in ast.walk(loop)
    )


def _loops_in(tree: ast.AST) -> list[ast.For | ast.While]:
    return [node for node in ast.walk(tree) if isinstance(node, ast.For | ast.While)]
