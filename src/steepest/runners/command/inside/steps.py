"""The two ways to take a step of the script's optimizer: with a contender, or with itself at other settings.

The script keeps the object that it built, so its class, groups and schedulers are all as it expects.
"""

import importlib.util
import math
import pickle
import sys
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch.optim import Optimizer

from steepest.contenders.decay import DecayForm, apply_decay, decay_form, shrink
from steepest.contenders.recipe import has_modes
from steepest.contenders.rescaling import ScaledSchedule
from steepest.errors import SteepestError
from steepest.optim.base import Group, eager
from steepest.runners.command.inside.protocol import Swap
from steepest.user_files import load_reference

CHECKPOINT_KEY = "steepest"  # The contender's state is kept under this key in the script's checkpoints.
_PASSED_ON = "param_names", "use_muon", "matrix_rule"


def build_step(swap: Swap, optimizer: Optimizer, index: int = 0, **changed: Any) -> Callable[..., Any]:
    """Return what takes the steps of the script's optimizer number `index`. `changed` overrules the swap's settings."""
    settings = settings_of(swap) | changed
    if swap.factory is not None:
        own_rate = swap.own_rate / swap.scale(index)
        return ContenderStep(optimizer, _load_factory(swap), settings, own_rate, swap.has_own_decay)
    if is_own_setting(settings, swap.own_rate):
        return MethodType(type(optimizer).step, optimizer)
    return RescaledStep(optimizer, settings, swap.own_rate).step


def is_own_setting(settings: dict[str, Any], own_rate: float) -> bool:
    """Tell whether these settings leave the script's optimizer as it is, rounding apart."""
    return settings.keys() <= {"lr"} and math.isclose(settings.get("lr", own_rate), own_rate)


def settings_of(swap: Swap) -> dict[str, Any]:
    """Return the swap's hyperparameters."""
    return {} if swap.settings is None else _unpickle(swap.settings)


def _load_factory(swap: Swap) -> Any:
    if swap.python is None or (swap.python == sys.version_info[:2] and importlib.util.find_spec("cloudpickle")):
        return _unpickle(swap.factory or b"")
    if swap.source is None:
        raise SteepestError("the script has another Python environment, so give this optimizer as file.py:name")
    return load_reference(swap.source)


def _unpickle(packed: bytes) -> Any:
    first, arrays = pickle.loads(packed)
    return pickle.loads(first, buffers=map(bytearray, arrays))


class RescaledStep(ScaledSchedule):
    """Steps the script's own optimizer at `settings`, whose `lr` stands for the script's `own_rate`.

    Weights shrink as much as they did, unless the settings have a `weight_decay`, which is then a decoupled one.
    """

    def __init__(self, optimizer: Optimizer, settings: dict[str, Any], own_rate: float) -> None:
        self.settings = dict(settings)
        super().__init__(optimizer, self.settings.pop("lr", own_rate) / own_rate)
        self.given_decay = self.settings.pop("weight_decay", None)
        self.decay_forms: dict[int, DecayForm] = {}
        self.to_shrink: list[bool] = []

    @eager
    def step(self, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        if self.given_decay and not is_skipped(self.optimizer):
            self.to_shrink = _decayed_groups(self.optimizer)
        return super().step(closure, *args, **kwargs)

    def values(self, index: int, group: Group) -> Group:
        values = super().values(index, group) | self.settings
        if index not in self.decay_forms:
            self.decay_forms[index] = decay_form(self.optimizer, group)
        if group.get("weight_decay") and self.given_decay is not None:
            values["weight_decay"] = 0.0
        elif group.get("weight_decay") and self.decay_forms[index] != "penalty":
            values["weight_decay"] = group["weight_decay"] / self.factor
        return values

    def before_update(self) -> None:
        for group, decays in zip(self.optimizer.param_groups, self.to_shrink, strict=False):
            if decays:
                shrink(group["params"], float(group["lr"]) * self.given_decay)
        self.to_shrink = []  # The decay acts once, however often the optimizer calls its closure.


class ContenderStep:
    """Steps a contender, which first reads from the script's groups what the script wants.

    Args:
        optimizer: The script's optimizer.
        factory: `factory(groups, **settings)` builds the contender.
        settings: The contender's hyperparameters.
        own_rate: The script's learning rate that `settings["lr"]` stands for.
        has_own_decay: Whether the contender applies `settings["weight_decay"]` in its own way.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        factory: Callable[..., Any],
        settings: dict[str, Any],
        own_rate: float,
        has_own_decay: bool = False,
    ) -> None:
        self.optimizer, self.factory, self.settings, self.own_rate = optimizer, factory, dict(settings), own_rate
        self.has_own_decay = has_own_decay
        self.given_decay = None if has_own_decay else self.settings.pop("weight_decay", None)
        self.loading: dict[str, Any] = {}
        self._build()
        self.follows_momentum = not self.has_modes and not {"betas", "momentum"} & settings.keys()
        optimizer.register_state_dict_post_hook(self._save)
        optimizer.register_load_state_dict_pre_hook(self._set_aside)
        optimizer.register_load_state_dict_post_hook(lambda _: self.load(self.loading))

    def _build(self) -> None:
        groups = [_bare_group(group) for group in self.optimizer.param_groups if group["params"]]
        self.contender = self.factory(groups, **self.settings)
        self.has_modes = has_modes(self.contender)
        # Each of the contender's groups follows the script's group of this index, at this multiple of its rate.
        self.links: list[tuple[int, float]] = []
        self.decay_forms: list[DecayForm] = []
        self.velocities: list[float] = []  # How far each of the script's groups has built up SGD's decay.
        self._link_new_groups()
        self.optimizer.state = self.contender.state
        if self.has_modes:
            self.contender.train()

    def _link_new_groups(self) -> None:
        groups, decayed = self.optimizer.param_groups, _decayed_groups(self.optimizer)
        self.sizes = [len(group["params"]) for group in groups]
        for group in groups[len(self.decay_forms) :]:
            self.decay_forms.append(decay_form(self.optimizer, group))
            self.velocities.append(0.0)
        index_of = {param: index for index, group in enumerate(groups) for param in group["params"]}
        for group in self.contender.param_groups[len(self.links) :]:
            if len(sources := {index_of.get(param, -1) for param in group["params"]}) > 1 or -1 in sources:
                raise SteepestError("it does not keep the script's parameter groups apart")
            self.links.append((source := min(sources, default=0), float(group.get("lr") or 0) / self.own_rate))
            if not (self.has_own_decay and decayed[source]):
                group["weight_decay"] = 0.0

    def _add_new_parameters(self) -> None:
        """Follow a change of the script's groups, as when fine-tuning thaws another layer."""
        known = set(parameters_of(self.contender))
        for group in self.optimizer.param_groups:
            if new := [param for param in group["params"] if param not in known]:
                is_new_group = len(new) == len(group["params"])
                self.contender.add_param_group(_bare_group(group) if is_new_group else {"params": new})
        if not known.issubset(parameters_of(self.optimizer)):
            self._build()
        self._link_new_groups()

    @eager
    def __call__(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        if self.optimizer._optimizer_step_pre_hooks or self.optimizer._optimizer_step_post_hooks:
            return Optimizer.profile_hook_step(lambda _, *args: self._step(*args))(self.optimizer, closure)
        return self._step(closure)

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        if self.has_modes:
            self.contender.train()
        loss, arguments = call_early(closure)
        if is_skipped(self.optimizer):
            return loss
        if (scale := vars(self.optimizer).get("grad_scale")) is not None:  # A GradScaler leaves this to `fused=True`.
            for param in parameters_of(self.optimizer):
                if param.grad is not None:
                    param.grad.div_(scale.to(param.device))
        if self.sizes != [len(group["params"]) for group in self.optimizer.param_groups]:
            self._add_new_parameters()
        if self.optimizer.state is not self.contender.state:  # The script has reset it.
            self.contender.state = self.optimizer.state
        self._copy_options()
        self.contender.step(*arguments)
        return loss

    def _copy_options(self) -> None:
        """Give the contender this step's learning rates, decay and, where a schedule cycles it, momentum."""
        sources = self.optimizer.param_groups
        if self.given_decay is not None or self.has_own_decay:
            decays = [(self.given_decay or 0.0) if decayed else 0.0 for decayed in _decayed_groups(self.optimizer)]
        else:
            decays = [self._scripts_decay(index, group) for index, group in enumerate(sources)]
        for (index, factor), group in zip(self.links, self.contender.param_groups, strict=True):
            source = sources[index]
            rate = float(source["lr"]) * (factor or 1.0)  # The factor is 0 if the contender has no learning rate.
            if factor:
                group["lr"] = rate
            if not self.has_own_decay:
                divisor = factor if factor and self.given_decay is None else 1.0
                apply_decay(self.contender, group, decays[index] / divisor, rate)
            if "max_momentum" in source and self.follows_momentum:
                momentum = source["betas"][0] if "betas" in source else source["momentum"]
                if "betas" in group:
                    group["betas"] = (momentum, *group["betas"][1:])
                elif group.get("momentum"):
                    group["momentum"] = momentum

    def _scripts_decay(self, index: int, group: Group) -> float:
        """Return the decoupled decay that shrinks as the group's does in this step. A penalty joins the gradients."""
        decay, form = float(group.get("weight_decay") or 0), self.decay_forms[index]
        if form == "penalty" and decay:
            with torch.no_grad():
                for param in group["params"]:
                    if param.grad is not None:
                        param.grad.add_(param, alpha=-decay if group.get("maximize") else decay)
            return 0.0
        if form != "momentum" or not (momentum := float(group.get("momentum") or 0)):
            return decay
        velocity = self.velocities[index]
        velocity = self.velocities[index] = momentum * velocity + (1 - group.get("dampening", 0) if velocity else 1)
        return decay * (1 + momentum * velocity if group.get("nesterov") else velocity)

    def _save(self, _: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        state = self.contender.state_dict()
        for group in state["param_groups"]:
            if "train_mode" in group:  # The weights that the script saves are the averaged ones.
                group["train_mode"] = False
        return saved | {CHECKPOINT_KEY: {"contender": state, "velocities": list(self.velocities)}}

    def _set_aside(self, _: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        self.loading = saved
        return without_state(saved)

    def load(self, saved: dict[str, Any]) -> None:
        """Take the contender's state from a checkpoint of the script's optimizer."""
        self.loading = {}
        if CHECKPOINT_KEY in saved:
            self.contender.load_state_dict(saved[CHECKPOINT_KEY]["contender"])
            self.velocities = list(saved[CHECKPOINT_KEY]["velocities"])
        else:  # The checkpoint is from before the first step, or was put together by hand.
            self._build()
            self.contender.load_state_dict(self.contender.state_dict() | {"state": saved["state"]})
        self.optimizer.state = self.contender.state


def parameters_of(*optimizers: Optimizer) -> list[torch.Tensor]:
    """Return the parameters of all groups of these optimizers."""
    return [param for optimizer in optimizers for group in optimizer.param_groups for param in group["params"]]


def is_skipped(optimizer: Optimizer) -> bool:
    """Tell whether a GradScaler has asked an optimizer with `fused=True` to skip the coming step."""
    return bool(vars(optimizer).get("found_inf"))


def without_state(saved: dict[str, Any]) -> dict[str, Any]:
    """Return what the script's class may load of a checkpoint. It must not be shown another optimizer's state."""
    return {"state": {}, "param_groups": saved["param_groups"]}


def call_early(closure: Callable[[], Any] | None) -> tuple[Any, tuple[Callable[[], Any], ...]]:
    """Compute the gradients now. Return the loss, and arguments for a `step` that do not compute them again."""
    if closure is None:
        return None, ()
    with torch.enable_grad():
        losses = [closure()]
    return losses[0], (lambda: losses.pop() if losses else closure(),)


def _bare_group(group: Group) -> Group:
    passed = {name: group[name] for name in _PASSED_ON if name in group}
    return {"params": list(group["params"]), **passed, **({"maximize": True} if group.get("maximize") else {})}


def _decayed_groups(optimizer: Optimizer) -> list[bool]:
    """Tell which groups take a decay that the study sets: those that the script decays, or else all."""
    decayed = [bool(group.get("weight_decay")) for group in optimizer.param_groups]
    return decayed if any(decayed) else [True for _ in decayed]
