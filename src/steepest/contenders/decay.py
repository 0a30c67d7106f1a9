"""Every decision about weight decay: what an optimizer's own does, and how to give it AdamW's kind.

A training script's process loads this module, and so does a `Study`, which has no torch.
"""

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from steepest.contenders.recipe import has_modes
from steepest.errors import SteepestError

if TYPE_CHECKING:
    from torch import Tensor

# What libraries call the argument that turns an L2 penalty into decoupled decay.
SWITCHES = "decoupled_weight_decay", "weight_decouple", "decoupled_decay", "decouple", "adam_w_mode"

# "decoupled" shrinks the weights by lr × weight_decay. "momentum" is SGD's, which builds up in its momentum.
# "penalty" joins the gradient of an adaptive optimizer, so it is part of the loss, and shrinks by no fixed share.
DecayForm = Literal["decoupled", "momentum", "penalty"]

_PENALISING = re.compile(r"(Adam(ax)?|AdaGrad|AdaDelta|RMSprop(TF)?|Yogi)(\d+bit)?$", re.IGNORECASE)
_GROUP_KEY = "steepest_weight_decay"
_RELEASE_0_2_GROUP_KEY = "decoupled_decay"


def read_switch(settings: Mapping[str, Any]) -> bool | None:
    """Tell whether the settings ask for decoupled decay. None means that they have no switch for it."""
    return next((bool(settings[name]) for name in SWITCHES if settings.get(name) is not None), None)


def decay_form(optimizer: Any, group: Mapping[str, Any]) -> DecayForm:
    """Tell what a group's `weight_decay` does: as its switch says, or else as is usual for a class of that name."""
    names = [kind.__name__ for kind in type(optimizer).__mro__]
    if any(kind.__module__.startswith("bitsandbytes.") and "Adam" in kind.__name__ for kind in type(optimizer).__mro__):
        return "decoupled"  # bitsandbytes has one Adam, which decays as AdamW does.
    switch = read_switch({**vars(optimizer), **group})  # Apex and DeepSpeed keep theirs on the optimizer.
    if switch or (switch is None and any(re.search("(Adam|SGD)W", name) for name in names)):
        return "decoupled"
    if any("SGD" in name for name in names):
        return "momentum"
    return "penalty" if switch is not None or any(map(_PENALISING.search, names)) else "decoupled"


def decoupling_switches(
    defaults: Mapping[str, Any], arguments: Collection[str], is_schedule_free: bool
) -> dict[str, bool] | None:
    """Find the arguments that make an optimizer's own decay decoupled. None means that it needs `decoupled`.

    `arguments` are those that may still be set.
    """
    if "weight_decay" not in arguments:
        return None
    # Schedule-free weights are a blend of two sequences, which only the optimizer itself can shrink.
    if read_switch(defaults) or is_schedule_free:
        return {}
    return {switch: True for switch in SWITCHES if switch in defaults and switch in arguments} or None


def decays_exactly(optimizer: Any) -> bool:
    """Tell whether its decoupled decay is known to shrink by lr × weight_decay, as LAMB's and Prodigy's do not."""
    from steepest.optim import ElementwiseOptimizer

    return isinstance(optimizer, ElementwiseOptimizer) or has_modes(optimizer)


def apply_decay(optimizer: Any, group: dict[str, Any], weight_decay: float, lr: float) -> None:
    """Make the group's weights shrink by lr × weight_decay in the coming step, whatever the optimizer is."""
    if decays_exactly(optimizer):
        group["weight_decay"], group["decoupled_weight_decay"] = weight_decay, True
    elif weight_decay:
        shrink(group["params"], lr * weight_decay)


def shrink(params: "list[Tensor]", share: float) -> None:
    """Take this share off each parameter that has a gradient."""
    for param in params:
        if param.grad is not None:
            param.detach().mul_(1 - share)


def decoupled(optimizer: Callable[..., Any]) -> Callable[..., Any]:
    """Give an optimizer AdamW's kind of `weight_decay` in place of its own: θ ← (1 − ηλ)θ before each step.

    For example, `decoupled(torch.optim.SGD)(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)`.

    Args:
        optimizer: An optimizer's class, or any callable `(params, **hyperparameters)`.

    Returns:
        A callable that takes the same arguments, and `weight_decay`.
    """
    return Decoupled(optimizer)


@dataclass(frozen=True)
class Decoupled:
    """What `decoupled` returns. Like a `functools.partial`, it can be pickled, and `func` is what it wraps."""

    func: Callable[..., Any]

    @property
    def __signature__(self) -> inspect.Signature:
        own = inspect.signature(self.func)
        others = [argument for argument in own.parameters.values() if argument.name != "weight_decay"]
        decay = inspect.Parameter("weight_decay", inspect.Parameter.KEYWORD_ONLY, default=0.0)
        return own.replace(parameters=sorted([*others, decay], key=lambda argument: argument.kind))

    def __call__(self, params: Any, *, weight_decay: float = 0.0, **settings: Any) -> Any:
        from torch import nn

        if not isinstance(params, nn.Module):
            params = [_move_decay(entry) if isinstance(entry, dict) else entry for entry in params]
        optimizer = self.func(params, **settings)
        try:
            optimizer.register_step_pre_hook(_shrink_groups)
        except AttributeError:  # Some wrappers never call torch's constructor.
            name = type(optimizer).__name__
            raise SteepestError(f"{name} takes no step hooks, so the study cannot give it a decay.") from None
        optimizer.register_load_state_dict_pre_hook(_upgrade_checkpoint)
        for group in optimizer.param_groups:
            group.setdefault(_GROUP_KEY, weight_decay)
            if "weight_decay" in group:
                group["weight_decay"] = 0.0
        return optimizer


def _move_decay(group: dict[str, Any]) -> dict[str, Any]:
    return {_GROUP_KEY if key == "weight_decay" else key: value for key, value in group.items()}


def _shrink_groups(optimizer: Any, *_: Any) -> None:
    for group in optimizer.param_groups:
        if decay := group.get(_GROUP_KEY):
            shrink(group["params"], group["lr"] * decay)


def _upgrade_checkpoint(optimizer: Any, saved: dict[str, Any]) -> dict[str, Any]:
    """Read a checkpoint of release 0.2, which kept the amount under a name that timm uses for a switch."""
    groups = [dict(group) for group in saved["param_groups"]]
    for group, own in zip(groups, optimizer.param_groups, strict=False):
        if not isinstance(group.get(_RELEASE_0_2_GROUP_KEY), bool | None):
            group[_GROUP_KEY] = group.pop(_RELEASE_0_2_GROUP_KEY)
        for key in own.keys() & {_GROUP_KEY, _RELEASE_0_2_GROUP_KEY}:
            group.setdefault(key, own[key])
    return saved | {"param_groups": groups}
