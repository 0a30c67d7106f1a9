"""What the script's weight decay does to the weights in a step."""

import re
from typing import Any, Literal

import torch
from torch.optim import Optimizer

# "penalty": it joins the gradient of an adaptive rule, so it is part of the loss, and shrinks by no fixed share.
Form = Literal["decoupled", "momentum", "penalty"]
_SWITCHES = "decoupled_weight_decay", "weight_decouple", "decoupled_decay", "decouple"
_PENALISING = re.compile(r"(Adam(ax)?|AdaGrad|AdaDelta|RMSprop(TF)?|Yogi)(\d+bit)?$", re.IGNORECASE)


def form_of(optimizer: Optimizer, group: dict[str, Any]) -> Form:
    """As its switches say, or else as is the custom for a rule of its name."""
    names = [kind.__name__ for kind in type(optimizer).__mro__]
    settings = {"decouple": getattr(optimizer, "adam_w_mode", None)} | group  # Apex's and DeepSpeed's switch
    switch = next((settings[name] for name in _SWITCHES if settings.get(name) is not None), None)
    if switch or (switch is None and any(re.search("(Adam|SGD)W", name) for name in names)):
        return "decoupled"
    if any("SGD" in name for name in names):
        return "momentum"
    return "penalty" if switch is not None or any(map(_PENALISING.search, names)) else "decoupled"


class Decay:
    """Follows the decay of one of the script's groups."""

    def __init__(self, form: Form) -> None:
        self.form, self.velocity = form, 0.0

    def advance(self, group: dict[str, Any]) -> float:
        """The decoupled decay that shrinks as much in this step. SGD's builds up in its momentum."""
        decay = 0.0 if self.form == "penalty" else float(group.get("weight_decay") or 0)
        if self.form != "momentum" or not (momentum := float(group.get("momentum") or 0)):
            return decay
        self.velocity = momentum * self.velocity + (1 - group.get("dampening", 0) if self.velocity else 1)
        return decay * (1 + momentum * self.velocity if group.get("nesterov") else self.velocity)


def decayed_groups(groups: list[dict[str, Any]]) -> list[bool]:
    """Which take a decay that the study sets: those that the script decays, or all if it decays none."""
    own = [bool(group.get("weight_decay")) for group in groups]
    return own if any(own) else [True] * len(groups)


@torch.no_grad()
def penalise(group: dict[str, Any]) -> None:
    if decay := float(group.get("weight_decay") or 0):
        for param in group["params"]:
            if param.grad is not None:
                param.grad.add_(param, alpha=-decay if group.get("maximize") else decay)
