"""Prodigy, Adam that estimates its own step size."""

import functools
import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from steepest.optim.arguments import (
    BELOW_ONE,
    POSITIVE,
    Group,
    Options,
    Params,
    Range,
    Unpack,
    check_value,
    defaults_from,
)
from steepest.optim.base import BaseOptimizer, plain_arithmetic, with_gradients
from steepest.optim.ops import Value, maximum, minimum, sqrt, where
from steepest.optim.rules.adam import update_moments

_ESTIMATE = ("d", "d_max", "d_numerator")


class Prodigy(BaseOptimizer):
    """Prodigy (Mishchenko and Defazio, 2024). Leave `lr` at 1, and under a warm-up set `safeguard_warmup`.

        m and v are Adam's uncorrected moments of dg
        r ← β₃r + ηd²⟨g, θ₀ − θ⟩,  s ← β₃s + ηd²g,  over all parameters
        d ← max(d, d_coef·r/‖s‖₁), from d₀
        θ ← (1 − ηdλ)θ − ηd·m/(√v + dε)

    β₃ defaults to √β₂. The estimate d is shared by all groups, and is each one's `"d"`. On a GPU that is a tensor,
    since reading it would wait for the device.

    Args:
        params: The parameters, or parameter groups.
        lr, betas, beta3, eps, weight_decay, d0: The learning rate η, (β₁, β₂), β₃, ε, the weight decay λ and d₀.
        d_coef: As in the equations.
        use_bias_correction: Whether to correct m and v as Adam does.
        safeguard_warmup: Whether to leave η out of s.
        growth_rate: The most that d is multiplied by in one step.
        **options: Such as `maximize` and `foreach`; see `BaseOptimizer`.
    """

    always_decouples = True
    shared_options = ("d0", "d_coef", "growth_rate")
    allowed_values: ClassVar = {"d0": POSITIVE, "d_coef": POSITIVE, "growth_rate": Range(1)}

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, defaults_from(locals()) | {"d": d0, "d_max": d0, "d_numerator": 0.0}, **options)

    def check_group(self, group: Group) -> None:
        super().check_group(group)
        check_value("beta3", _beta3(group), BELOW_ONE)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        first, new = self.param_groups[0], self.param_groups[-1]
        if new is first:
            first["d"] = first["d_max"] = first["d0"]
        new.update({key: first[key] for key in _ESTIMATE})

    def state_dict(self) -> dict[str, Any]:
        """Save the state. The estimate is saved as plain numbers on any device, so that a loader knows its form."""
        saved = super().state_dict()
        return saved | {"param_groups": list(map(_with_plain_estimate, saved["param_groups"]))}

    def complete_group(self, saved: Group) -> Group:
        if saved.get("slice_p", 1) != 1 or not saved.get("decouple", True):  # These are options of prodigyopt.
            raise ValueError("this checkpoint has slice_p or decouple=False, which Prodigy does not support")
        return super().complete_group(_with_plain_estimate(saved))

    def complete_state(self, param: Tensor, state: dict[str, Any], group: Group) -> dict[str, Any]:
        state = super().complete_state(param, state, group)
        if "slice_p" in group and state["s"].numel() == param.numel():  # prodigyopt's are flat, and p0 may be 0.
            s = state["s"]
            state = state | {"s": s.reshape(param.shape), "p0": state["p0"].expand_as(s).reshape(param.shape)}
        return state

    def initial_state(self, name: str, param: Tensor, group: Group) -> float | Tensor:
        return param if name == "p0" else 0.0

    def step_groups(self, loss: Any) -> None:
        shared = self.param_groups[0]
        with plain_arithmetic():
            members = [
                (bundle, group | {"d0": shared["d0"], "beta3": _beta3(group)})
                for index, group in enumerate(self.param_groups)
                for bundle in self.bundles(index, with_gradients(group))
            ]
            gain = size = 0
            for bundle, group in members:
                bundle.fill("d", shared["d"])
                bundle.run(_accumulate, group)
                if group["lr"]:  # A frozen group must not sway the estimate.
                    gain = gain + _total(bundle.number("gain"), shared["params"][0])
                    size = size + _total(bundle.number("length"), shared["params"][0])
            estimate = _estimate(shared, gain, size)
            for group in self.param_groups:
                group.update(estimate)
            for bundle, group in members:
                bundle.fill("new_d", shared["d"])
                bundle.descend(_descend, group)


def _with_plain_estimate(group: Group) -> Group:
    return group | {key: float(group[key]) for key in _ESTIMATE if key in group}


def _total(numbers: Tensor, home: Tensor) -> Value:
    total = numbers.sum().to(home.device)
    return total.item() if total.is_cpu else total


def _estimate(group: Group, gain: Value, size: Value) -> dict[str, Value]:
    """Give the new d and what it is made from, on numbers or on a device's tensors. Without gradients they stay."""
    # They take the sums' own form also after a checkpoint is loaded, so that a resumed run rounds alike.
    form = functools.partial(torch.as_tensor, dtype=size.dtype, device=size.device) if torch.is_tensor(size) else float
    group = group | {key: form(group[key]) for key in _ESTIMATE}
    d, idle = group["d"], size == 0
    numerator = _beta3(group) * group["d_numerator"] + gain
    estimate = group["d_coef"] * numerator / (size + idle)
    d_max = maximum(group["d_max"], estimate)
    # The first growth is not limited: d₀ is only a placeholder.
    d = minimum(d_max, where(d == group["d0"], maximum(d, estimate), d) * group["growth_rate"])
    return {key: where(idle, group[key], value) for key, value in zip(_ESTIMATE, (d, d_max, numerator), strict=True)}


def _beta3(group: Group) -> float:
    return math.sqrt(group["betas"][1]) if group["beta3"] is None else group["beta3"]


def _rate(s: Any, h: Any) -> Value:
    correction = sqrt(1 - h.betas[1] ** s.step) / (1 - h.betas[0] ** s.step) if h.use_bias_correction else 1
    return s["d"] * (h.lr * correction)


def _accumulate(p: Value, g: Value, s: Any, h: Any) -> None:
    moved = s.p0 - p
    if h.lr == 0:
        s.s = s.s  # This still makes the state, which torch.distributed.checkpoint needs of such a step.
        return
    d, rate = s["d"], _rate(s, h)
    update_moments(d * g, s, h.betas)
    # r and s are both kept divided by d₀, away from underflow.
    s.s = h.beta3 * s.s + d / h.d0 * (d if h.safeguard_warmup else rate) * g
    s["gain"], s["length"] = d / h.d0 * rate * (g * moved), abs(s.s)


def _descend(p: Value, g: Value, s: Any, h: Any) -> Value:
    rate = _rate(s, h)
    return p * (1 - rate * h.weight_decay) - rate * s.exp_avg / (sqrt(s.exp_avg_sq) + s["new_d"] * h.eps)
