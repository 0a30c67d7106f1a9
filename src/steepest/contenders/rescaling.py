"""Scales the learning rates that a user's own schedule sets, without that schedule ever seeing it."""

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch.optim import Optimizer

from steepest.optim.base import Group, eager


class ScaledSchedule:
    """Steps an optimizer at a multiple of the learning rates in its groups.

    The groups hold the scaled values only while the weights are updated. Schedulers, logging and the closure all see
    the user's own.

    Args:
        optimizer: The optimizer whose groups the user's schedule writes to.
        factor: What each learning rate is multiplied by.
        step: What takes the step; by default the `step` of the optimizer's class.
    """

    def __init__(self, optimizer: Optimizer, factor: float, step: Callable[..., Any] | None = None) -> None:
        self.optimizer, self.factor = optimizer, factor
        self._step = step or MethodType(type(optimizer).step, optimizer)
        self._changes: list[tuple[Group, Group, Group]] = []

    def values(self, index: int, group: Group) -> Group:
        """Return the options that the group at `index` holds during an update, in place of the user's."""
        return {"lr": group["lr"] * self.factor}

    def before_update(self) -> None:
        """Do what a subclass needs once the gradients are there and the groups hold the scaled values."""

    @eager
    def step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        """Take one step, with the arguments and the result of the optimizer's own `step`."""

        def unscaled_closure() -> Any:  # Lightning's `training_step` runs in here, and may set the learning rate.
            assert closure is not None
            self._restore_values()
            loss = closure()
            self._apply_values()
            self.before_update()
            return loss

        self._apply_values()
        try:
            if not callable(closure):
                self.before_update()
            if closure is not None or args:
                args = (unscaled_closure if callable(closure) else closure, *args)
            return self._step(*args, **kwargs)
        finally:
            self._restore_values()

    def _apply_values(self) -> None:
        for index, group in enumerate(self.optimizer.param_groups):
            values = self.values(index, group)
            self._changes.append((group, {name: group[name] for name in values}, values))
            group.update(values)

    def _restore_values(self) -> None:
        while self._changes:
            group, own, values = self._changes.pop()
            if "lr" in values and group["lr"] is not values["lr"]:  # The optimizer sets its own learning rate.
                own["lr"] = group["lr"] / self.factor
            group.update(own)
