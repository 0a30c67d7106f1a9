"""Schedule-Free AdamW, which averages its iterates in place of decaying the learning rate."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from steepest.optim.arguments import NOT_NEGATIVE, POSITIVE, Group, Options, Params, Unpack, check_value, defaults_from
from steepest.optim.elementwise import ElementwiseOptimizer
from steepest.optim.engine import layout
from steepest.optim.ops import Value, average
from steepest.optim.rules.adam import corrected_root
from steepest.optim.wholetensor import keep_remainder, with_remainder

_RUNNING_STATE = {"train_mode": True, "k": 0, "lr_max": 0.0, "weight_sum": 0.0, "share": 0.0}


class ScheduleFreeAdamW(ElementwiseOptimizer):
    """Schedule-Free AdamW (Defazio et al., 2024). Use it with a warm-up at most, and no decay of the learning rate.

        z ← z − η(g/(√v̂ + ε) + λy),  with g taken at y = (1 − β₁)z + β₁x
        x = the mean of all z so far, weighted by tʳ·η^weight_lr_power

    The parameters hold y while training. Call `eval()` before you evaluate or save the model, which puts x in
    them, and `train()` before you go on. BatchNorm's statistics are those of y: refresh them at x with a few batches.

    Args:
        params: The parameters, or parameter groups.
        lr, betas, eps, weight_decay: The learning rate η, (β₁, β₂), ε and the weight decay λ.
        r, weight_lr_power: As in the equations.
        warmup_steps: The length of the warm-up.
        **options: Such as `maximize` and `foreach`; see `BaseOptimizer`.
    """

    recordable = False
    always_decouples = True
    checkpoint_defaults: ClassVar = {"r": 0.0, "weight_lr_power": 2.0}
    allowed_values: ClassVar = {"warmup_steps": NOT_NEGATIVE}

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 2.5e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, defaults_from(locals()) | _RUNNING_STATE, **options)

    def check_group(self, group: Group) -> None:
        super().check_group(group)
        check_value("beta parameter at index 0", group["betas"][0], POSITIVE)

    def has_momentum(self, group: Group) -> bool:
        return False

    def complete_group(self, saved: Group) -> Group:
        if "scheduled_lr" in saved:  # It is the schedulefree package's, where `foreach` is on by default.
            saved = {"share": 0.0} | {key: saved[key] for key in saved if key not in ("foreach", "scheduled_lr")}
        return super().complete_group(saved)

    def train(self) -> None:
        """Put the training point y in the parameters."""
        self._switch(train_mode=True)

    def eval(self) -> None:
        """Put the averaged point x in the parameters."""
        self._switch(train_mode=False)

    def _switch(self, train_mode: bool) -> None:
        for group in self.param_groups:
            if group["train_mode"] != train_mode:
                started = [param for param in group["params"] if "z" in self.state.get(param, ())]
                beta1 = float(group["betas"][0])
                for param in started:
                    _move_towards_z(param, self.state[param], 1 - beta1 if train_mode else 1 - 1 / beta1)
                group["train_mode"] = train_mode

    def step_group(self, index: int, params: list[Tensor], group: Group) -> None:
        if not group["train_mode"]:
            raise RuntimeError("ScheduleFreeAdamW is in eval mode: call its train() before step()")
        if not params:
            return
        group["k"] += 1
        rate = float(group["lr"]) * min(1, group["k"] / max(1, group["warmup_steps"]))
        group["lr_max"] = max(group["lr_max"], rate)
        weight = group["k"] ** group["r"] * group["lr_max"] ** group["weight_lr_power"]
        group["weight_sum"] += weight
        group["share"] = weight / group["weight_sum"] if group["weight_sum"] else 0.0
        super().step_group(index, params, group | {"lr": rate})

    def initial_state(self, name: str, param: Tensor, group: Group) -> float | Tensor:
        return param if name == "z" else 0.0

    @staticmethod
    def decay(p: Value, g: Value, h: Any) -> tuple[Value, Value]:
        return p, g  # `update` has its own form of weight decay.

    @staticmethod
    def update(p: Value, g: Value, s: Any, h: Any) -> Value:
        beta1, beta2 = h.betas
        s.exp_avg_sq = average(s.exp_avg_sq, g * g, beta2)
        direction = g / (corrected_root(s.exp_avg_sq, beta2, s.step) + h.eps)
        if h.weight_decay != 0:
            direction = direction + h.weight_decay * p
        y = p + h.share * (s.z - p) - h.lr * (1 - beta1 * (1 - h.share)) * direction
        s.z = s.z - h.lr * direction
        return y


@torch.no_grad()
def _move_towards_z(param: Tensor, state: dict[str, Any], weight: float) -> None:
    z = layout.conform("z", state["z"], param)
    if not layout.is_sixteen_bit(param):
        param.lerp_(z, weight)
        return
    exact = with_remainder(param, state).lerp_(z, weight)
    keep_remainder(exact, param.copy_(exact), state)
