"""The script's own optimizer, at the settings of a run."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from steepest.contenders.decay import decay_form, shrink
from steepest.contenders.rescaling import ScaledSchedule
from steepest.optim.base import Group, eager
from steepest.runners.command.inside.decay import decayed_groups


class Rescaled(ScaledSchedule):
    """Steps at `settings`, in which `lr` stands for the script's `own_rate`. Weights shrink as much as they did."""

    def __init__(self, optimizer: Optimizer, settings: dict[str, Any], own_rate: float) -> None:
        self.others = dict(settings)
        super().__init__(optimizer, self.others.pop("lr", own_rate) / own_rate)
        self.given_decay = self.others.pop("weight_decay", None)
        self.forms: dict[int, str] = {}
        self.to_shrink: list[bool] = []

    @eager
    def step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        if self.given_decay and not vars(self.optimizer).get("found_inf"):
            self.to_shrink = decayed_groups(self.optimizer.param_groups)
        return super().step(closure, *args, **kwargs)

    def values(self, index: int, group: Group) -> Group:
        values = super().values(index, group) | self.others
        if index not in self.forms:
            self.forms[index] = decay_form(self.optimizer, group)
        if group.get("weight_decay") and self.given_decay is not None:
            values["weight_decay"] = 0.0
        elif group.get("weight_decay") and self.forms[index] != "penalty":
            values["weight_decay"] = group["weight_decay"] / self.factor
        return values

    def before_update(self) -> None:
        """A decay that the study sets is decoupled, whatever the script's own is. It acts once in a step."""
        for group, decays in zip(self.optimizer.param_groups, self.to_shrink, strict=False):
            if decays:
                shrink(group["params"], float(group["lr"]) * self.given_decay)
        self.to_shrink = []
