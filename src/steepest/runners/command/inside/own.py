"""The script's own optimizer, at the settings of a run."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from steepest.contenders.decay import shrink
from steepest.optim.base import eager
from steepest.runners.command.inside.decay import decayed_groups, form_of


class Rescaled:
    """Its groups hold the run's values only while it steps, so that the script's schedule never sees them."""

    def __init__(self, optimizer: Optimizer, settings: dict[str, Any], own_rate: float) -> None:
        self.optimizer, self.others = optimizer, dict(settings)
        self.factor = self.others.pop("lr", own_rate) / own_rate
        self.decay = self.others.pop("weight_decay", None)
        self.forms: list[str] = []
        self.changes: list[tuple[dict[str, Any], dict[str, Any], dict[str, Any]]] = []

    @eager
    def step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        def unscaled() -> Any:  # Lightning's `training_step` runs in here, and may set the rate
            assert closure is not None
            self._take_back()
            loss = closure()
            self._put_in()
            self._shrink()
            return loss

        self._put_in()
        try:
            self.is_shrunk = False
            if not callable(closure):
                self._shrink()
            if closure is not None or args:
                args = (unscaled if callable(closure) else closure, *args)
            return type(self.optimizer).step(self.optimizer, *args, **kwargs)
        finally:
            self._take_back()

    def _put_in(self) -> None:
        groups = self.optimizer.param_groups
        self.forms += [form_of(self.optimizer, group) for group in groups[len(self.forms) :]]
        for group, form in zip(groups, self.forms, strict=False):
            values = {"lr": group["lr"] * self.factor, **self.others}
            if group.get("weight_decay") and self.decay is not None:
                values["weight_decay"] = 0.0
            elif group.get("weight_decay") and form != "penalty":
                values["weight_decay"] = group["weight_decay"] / self.factor
            self.changes.append((group, {name: group[name] for name in values}, values))
            group.update(values)

    def _take_back(self) -> None:
        while self.changes:
            group, own, values = self.changes.pop()
            if group["lr"] is not values["lr"]:  # the rule sets its own rate
                own["lr"] = group["lr"] / self.factor
            group.update(own)

    def _shrink(self) -> None:
        """A decay that the study sets is decoupled, whatever the script's own is."""
        if self.decay and not self.is_shrunk and not vars(self.optimizer).get("found_inf"):
            self.is_shrunk = True
            decayed = decayed_groups([own for _, own, _ in self.changes])
            for group, decays in zip(self.optimizer.param_groups, decayed, strict=True):
                if decays:
                    shrink(group["params"], float(group["lr"]) * self.decay)
