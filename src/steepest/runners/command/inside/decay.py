"""What the script's weight decay does to the weights in a step."""

from typing import Any

import torch

from steepest.contenders.decay import DecayForm


class Decay:
    """Follows the decay of one of the script's groups."""

    def __init__(self, form: DecayForm) -> None:
        self.form, self.velocity = form, 0.0

    def advance(self, group: dict[str, Any]) -> float:
        """Return the decoupled decay that shrinks as much in this step. SGD's builds up in its momentum."""
        decay = 0.0 if self.form == "penalty" else float(group.get("weight_decay") or 0)
        if self.form != "momentum" or not (momentum := float(group.get("momentum") or 0)):
            return decay
        self.velocity = momentum * self.velocity + (1 - group.get("dampening", 0) if self.velocity else 1)
        return decay * (1 + momentum * self.velocity if group.get("nesterov") else self.velocity)


def decayed_groups(groups: list[dict[str, Any]]) -> list[bool]:
    """Tell which groups take a decay that the study sets: those that the script decays, or else all."""
    own = [bool(group.get("weight_decay")) for group in groups]
    return own if any(own) else [True] * len(groups)


@torch.no_grad()
def penalise(group: dict[str, Any]) -> None:
    """Add the group's L2 penalty to its gradients."""
    if decay := float(group.get("weight_decay") or 0):
        for param in group["params"]:
            if param.grad is not None:
                param.grad.add_(param, alpha=-decay if group.get("maximize") else decay)
