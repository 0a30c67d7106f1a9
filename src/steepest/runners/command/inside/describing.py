"""What the driver is told about the script's optimizers."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from steepest.contenders.decay import decay_form
from steepest.origins import code_name


@dataclass(eq=False)
class ScriptOptimizer:
    """One of the optimizers that the script steps."""

    optimizer: Optimizer
    place: str  # the user's line that led to it, such as "train.py, line 80"
    builder: str  # the library that built it, if the script itself did not
    built_rate: float  # the highest learning rate that it was built with
    index: int = 0  # its turn among those that step together
    rule: Callable[..., Any] | None = None  # what takes its steps

    @property
    def rate(self) -> float:
        """The learning rate that it was built with, unless a cyclic schedule overrules that."""
        return max(float(group.get("max_lr", self.built_rate)) for group in self.optimizer.param_groups)

    def __str__(self) -> str:
        name = type(self.optimizer).__name__
        return f"{name} ({self.place})" if self.place else name

    def describe(self) -> dict[str, Any]:
        """Return its class, place, learning rate, weight decay and momentum, as JSON values."""
        groups = self.optimizer.param_groups
        decayed = max(groups, key=lambda group: float(group.get("weight_decay") or 0))
        momenta: dict[str, Any] = {}
        if groups[0].get("betas") is not None:
            momenta["betas"] = list(map(float, groups[0]["betas"]))
        if groups[0].get("momentum") is not None:
            momenta["momentum"] = float(groups[0]["momentum"])
        return {
            "factory": code_name(type(self.optimizer)) or "your_optimizer",
            "place": self.place,
            "rate": self.rate,
            "decay": float(decayed.get("weight_decay") or 0),
            "decay_form": decay_form(self.optimizer, decayed),
            "momenta": momenta,
            "builder": self.builder,
            "parameters": sum(param.numel() for param in parameters_of(self.optimizer) if param.requires_grad),
        }


def parameters_of(*optimizers: Optimizer) -> list[Tensor]:
    """Return the parameters of all groups."""
    return [param for optimizer in optimizers for group in optimizer.param_groups for param in group["params"]]


def has_trained(states: Iterable[Any], if_uncounted: bool = True) -> bool:
    """Tell whether these parameters' states have seen a step. `if_uncounted` answers for a state with no count."""
    return any(isinstance(state, dict) and state and float(state.get("step", if_uncounted)) for state in states)


def local_part(tensor: Tensor) -> Tensor:
    """Return this process's shard of a tensor, or the whole of one that is not sharded."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def sketch(tensors: list[Tensor]) -> str:
    """Return a hash that differs for other weights or gradients."""
    known = (local_part(tensor.detach()) for tensor in tensors if not torch.nn.parameter.is_lazy(tensor))
    sizes = [float(tensor.abs().sum(dtype=torch.float32)) for tensor in known]
    return hashlib.sha256(repr(sizes).encode()).hexdigest()
