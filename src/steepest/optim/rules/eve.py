"""Eve, Adam with a learning rate that follows the loss."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from steepest.optim.arguments import Closure, Group, Options, Params, Range, Unpack, defaults_from
from steepest.optim.base import average_over_processes, eager, is_blank_step, world_size
from steepest.optim.elementwise import ElementwiseOptimizer
from steepest.optim.ops import Value, average
from steepest.optim.rules.adam import adam_step, update_moments


class Eve(ElementwiseOptimizer):
    """Eve (Hayashi, Koushik and Neubig, 2018): Adam, slowed when the loss f jumps about and sped up when it is calm.

        d ← β₃d + (1 − β₃)·clip(|f − f′|/(min(f, f′) − f*), 1/c, c), from d = 1
        θ ← θ − (η/d)·m̂/(√v̂ + ε)

    f′ is the previous loss and f* is `lowest_loss`; with `maximize`, f is minus the objective. Give `step` a closure
    that returns the loss, or `loss=`. Under torch.distributed the loss is averaged over all processes, which keeps
    replicas equal; pass `synchronize=False` if they train separate models.

    Args:
        params: The parameters, or parameter groups.
        lr, betas, eps, weight_decay, beta3: The learning rate η, (β₁, β₂), ε, the weight decay λ and β₃.
        c: As in the equations.
        lowest_loss: A lower bound of the loss.
        synchronize: Whether the processes of torch.distributed train one model.
        decoupled_weight_decay: True shrinks the weights as AdamW does. False adds λθ to the gradient.
        **options: Such as `maximize` and `foreach`; see `BaseOptimizer`.
    """

    shared_options = ("synchronize",)
    allowed_values: ClassVar = {"beta3": Range(0, 1), "c": Range(1)}

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        beta3: float = 0.999,
        c: float = 10.0,
        lowest_loss: float = 0.0,
        synchronize: bool = True,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, defaults_from(locals()) | {"d": 1.0, "last_loss": None}, **options)

    def check_group(self, group: Group) -> None:
        super().check_group(group)
        if group.get("capturable"):
            raise ValueError("Eve reads the loss at each step, so it does not support capturable=True")

    @eager
    def step(self, closure: Closure | None = None, *, loss: float | Tensor | None = None) -> Any:
        """Update the parameters, and return the loss.

        Args:
            closure: A function that computes the gradients and returns the loss.
            loss: The loss, in place of a closure.
        """
        return super().step(closure if loss is None else lambda: loss)

    def step_groups(self, loss: Any) -> None:
        if loss is None and is_blank_step(self):
            super().step_groups(loss)
            return
        if loss is None:
            raise ValueError(
                "Eve needs the loss: call step(loss=loss), or step(closure) with a closure that returns it"
            )
        first = self.param_groups[0]
        loss = loss.detach() if isinstance(loss, Tensor) else loss
        if first["synchronize"] and world_size() > 1:
            loss = average_over_processes(torch.as_tensor(loss, device=first["params"][0].device))
        for group in self.param_groups:
            _follow_loss(group, -float(loss) if group["maximize"] else float(loss))
        super().step_groups(loss)

    @staticmethod
    def update(p: Value, g: Value, s: Any, h: Any) -> Value:
        update_moments(g, s, h.betas)
        return p - adam_step(h.lr / h.d, s.exp_avg, s.exp_avg_sq, s.step, h)


def _follow_loss(group: Group, loss: float) -> None:
    if not math.isfinite(loss):
        return
    if loss < group["lowest_loss"]:
        raise ValueError(
            f"Eve got a loss of {loss}, below lowest_loss={group['lowest_loss']}: set that to a true bound"
        )
    last, c = group["last_loss"], group["c"]
    if last is not None:
        gap = min(loss, last) - group["lowest_loss"]
        change = abs(loss - last) / gap if gap > 0 else c * (loss != last)
        group["d"] = average(group["d"], min(max(change, 1 / c), c), group["beta3"])
    group["last_loss"] = loss
