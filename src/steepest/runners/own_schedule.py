"""Makes a loop that sets its own learning rates follow the learning rate of its run.

Most loops scale the rate that their optimizer was built with, and need no help. One with `OneCycleLR(max_lr=0.01)`,
or that writes constants to `group["lr"]`, would train alike at every rate. Its schedule is scaled, as a script's is, so
that it peaks at the run's rate. A probe tells the two kinds apart: a loop that changes its rate is started with a
huge learning rate and no updates, and either that rate comes through, or the probe sees the loop's own peak.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from steepest.contenders.rescaling import ScaledSchedule
from steepest.optim.base import Group, eager

PROBE_LR = 1e12
LARGEST_OWN_LR = 1e3  # A larger learning rate in a probe comes from PROBE_LR.
EARLY_STEPS = 2  # A loop may set its first learning rate before its first step, or just after.


class StopRun(BaseException):
    """Ends the user's function from inside its optimizer's step. Its `except Exception` does not catch this."""


@dataclass
class ScheduleWatch:
    """What one call of the function has done to its learning rates."""

    factor: float | None  # Its own learning rates are multiplied by this. None means that it is not known yet.
    is_probe: bool = False
    needs_probe: bool = False
    peak: float = 0.0  # In a probe, this is the largest learning rate that it has set.
    # Learning rates that cannot be scaled, as the step at which they began and their sum.
    unscaled: tuple[int, float] | None = None

    @eager
    def note_own_optimizer(self, optimizer: Any, *_: Any) -> None:
        """Add up the learning rates of each step of an optimizer that the function has built by itself."""
        self.unscaled = 1, sum(map(_lr, optimizer.param_groups), self.unscaled[1] if self.unscaled else 0.0)

    @property
    def own_peak(self) -> float | None:
        """After a probe, the peak of the loop's own schedule; None if the loop follows the run's learning rate."""
        return self.peak if 0 < self.peak <= LARGEST_OWN_LR else None


class WatchedSchedule(ScaledSchedule):
    """Steps one optimizer of a run. It scales only the groups whose rates the loop has overwritten."""

    def __init__(self, optimizer: Any, watch: ScheduleWatch) -> None:
        super().__init__(optimizer, watch.factor or 1.0, optimizer.step)
        self.watch, self.steps, self.latest = watch, 0, 0.0
        self.built = [_lr(group) for group in optimizer.param_groups]
        self.overwritten: set[int] = set()

    def values(self, index: int, group: Group) -> Group:
        self._note(index, group)
        return super().values(index, group) if index in self.overwritten else {}

    @property
    def update(self) -> Callable[..., Any]:
        """What takes a step. A probe changes no weight, but evaluates a closure, which may set the rate."""
        if self.watch.is_probe:
            return lambda closure=None, *_, **__: closure() if callable(closure) else None
        return self._step if self.factor == 1 else self.step

    def after_step(self) -> None:
        """Raises StopRun if the run needs a probe first, or if it is a probe that has seen enough."""
        self.steps += 1
        if self.overwritten and not self.watch.is_probe:
            return
        groups, watch = self.optimizer.param_groups, self.watch
        for index, group in enumerate(groups):
            self._note(index, group)
        if not self.overwritten:
            return
        rates = [float(groups[index].get("max_lr", groups[index]["lr"])) for index in self.overwritten]
        if watch.is_probe:
            watch.peak = max(watch.peak, *rates)
            is_past_peak = max(rates) < self.latest or "max_lr" in groups[0]
            self.latest = max(rates)
            if is_past_peak or watch.peak > LARGEST_OWN_LR:
                raise StopRun
        elif self.steps > EARLY_STEPS:
            watch.unscaled = watch.unscaled or (self.steps, sum(rates))
        elif watch.factor is None:
            watch.needs_probe = True
            raise StopRun

    def _note(self, index: int, group: Group) -> None:
        if index >= len(self.built):  # The loop has added this group, at a learning rate of its own choice.
            if self.overwritten:
                self.overwritten.add(index)
        elif "max_lr" in group or _lr(group) != self.built[index]:
            # A scheduler is no proof that the run's rate counts: a warm-up by hand may replace the rate that it scales.
            self.overwritten.add(index)


def _lr(group: Group) -> float:
    return float(group.get("lr") or 0)
