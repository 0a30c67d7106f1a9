"""Records the schedule of the untouched script, and plays it back faster in a short run."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch.optim import Optimizer

from steepest.contenders.rescaling import ScaledSchedule
from steepest.optim.base import Group
from steepest.runners.command.inside.protocol import RecordedSchedule

MOST_POINTS = 1024  # A longer schedule is thinned evenly.
MOST_DROPS = 100  # A learning rate that falls more often is not waiting for scores.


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
        """Return what was noted, as JSON values. The schedule is None if the optimizer's groups changed."""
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
        self,
        optimizer: Optimizer,
        step: Callable[..., Any],
        schedule: RecordedSchedule,
        whole_step: Callable[[], float],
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
