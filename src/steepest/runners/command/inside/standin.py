"""A contender that steps in place of the script's optimizer.

The script keeps the object that it built, so its class, groups and schedulers are all as it expects. Before each step,
the contender reads from those groups what the script wants.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from steepest.contenders.decay import apply_decay, decay_form
from steepest.contenders.recipe import has_modes
from steepest.errors import SteepestError
from steepest.optim.base import Group, eager
from steepest.runners.command.inside.decay import Decay, decayed_groups, penalise

SAVED = "steepest"  # the contender's key in the script's checkpoints
_PASSED_ON = "param_names", "use_muon", "matrix_rule"


@dataclass
class _Link:
    """How one of the contender's groups follows the script's."""

    source: int
    factor: float


class StandIn:
    """Steps `factory(groups, **settings)` for `optimizer`. The setting `lr` stands for the script's `own_rate`."""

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
        self.follows_momentum = not {"betas", "momentum"} & settings.keys()
        self.saved: dict[str, Any] = {}
        self._build()
        optimizer.register_state_dict_post_hook(self._save)
        optimizer.register_load_state_dict_pre_hook(self._set_aside)
        optimizer.register_load_state_dict_post_hook(lambda _: self.load(self.saved))

    def _build(self) -> None:
        groups = self.optimizer.param_groups
        self.contender = self.factory([_bare(group) for group in groups if group["params"]], **self.settings)
        self.has_modes = has_modes(self.contender)
        self.links: list[_Link] = []
        self.decays: list[Decay] = []
        self._link()
        self.optimizer.state = self.contender.state
        if self.has_modes:
            self.contender.train()

    def _link(self) -> None:
        groups = self.optimizer.param_groups
        self.sizes = [len(group["params"]) for group in groups]
        self.decays += [Decay(decay_form(self.optimizer, group)) for group in groups[len(self.decays) :]]
        homes = {param: index for index, group in enumerate(groups) for param in group["params"]}
        decayed = decayed_groups(groups)
        for group in self.contender.param_groups[len(self.links) :]:
            if len(sources := {homes.get(param, -1) for param in group["params"]}) > 1 or -1 in sources:
                raise SteepestError("it does not keep the script's parameter groups apart")
            self.links.append(_Link(min(sources, default=0), float(group.get("lr") or 0) / self.own_rate))
            if not (self.has_own_decay and decayed[self.links[-1].source]):
                group["weight_decay"] = 0.0

    def _take_new_parameters(self) -> None:
        """Follow a change of the script's groups, as when fine-tuning thaws another layer."""
        known = {param for group in self.contender.param_groups for param in group["params"]}
        for group in self.optimizer.param_groups:
            if new := [param for param in group["params"] if param not in known]:
                self.contender.add_param_group(_bare(group) if len(new) == len(group["params"]) else {"params": new})
        if known - {param for group in self.optimizer.param_groups for param in group["params"]}:
            self._build()
        self._link()

    @eager
    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        if self.optimizer._optimizer_step_pre_hooks or self.optimizer._optimizer_step_post_hooks:
            return Optimizer.profile_hook_step(lambda _, *args: self._step(*args))(self.optimizer, closure)
        return self._step(closure)

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        if self.has_modes:
            self.contender.train()
        loss, arguments = call_early(closure)
        if not self._unscale():
            return loss
        if self.sizes != [len(group["params"]) for group in self.optimizer.param_groups]:
            self._take_new_parameters()
        if self.optimizer.state is not self.contender.state:  # The script has reset it.
            self.contender.state = self.optimizer.state
        self._follow()
        self.contender.step(*arguments)
        return loss

    @torch.no_grad()
    def _unscale(self) -> bool:
        """Do what a GradScaler leaves to an optimizer with `fused=True`. Return False to skip the step."""
        own = vars(self.optimizer)
        if own.get("found_inf"):
            return False
        if (scale := own.get("grad_scale")) is not None:
            for group in self.optimizer.param_groups:
                for param in group["params"]:
                    if param.grad is not None:
                        param.grad.div_(scale.to(param.device))
        return True

    def _follow(self) -> None:
        """Give the contender this step's rates, decay and, where a schedule cycles it, momentum."""
        sources, decays = self.optimizer.param_groups, self._decays()
        for link, group in zip(self.links, self.contender.param_groups, strict=True):
            source, factor = sources[link.source], link.factor or 1.0  # It may have no learning rate.
            rate = float(source["lr"]) * factor
            if link.factor:
                group["lr"] = rate
            if not self.has_own_decay:
                decay = decays[link.source] / (factor if self.given_decay is None else 1)
                apply_decay(self.contender, group, decay, rate)
            if "max_momentum" in source and self.follows_momentum and not self.has_modes:
                _set_momentum(group, source["betas"][0] if "betas" in source else source["momentum"])

    def _decays(self) -> list[float]:
        """Return the decoupled decay of each of the script's groups. A penalty joins the gradients instead."""
        sources = self.optimizer.param_groups
        if self.given_decay is not None or self.has_own_decay:
            return [(self.given_decay or 0.0) * decayed for decayed in decayed_groups(sources)]
        for own, group in zip(self.decays, sources, strict=False):
            if own.form == "penalty":
                penalise(group)
        return [own.advance(group) for own, group in zip(self.decays, sources, strict=False)]

    def _save(self, _: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        state = self.contender.state_dict()
        for group in state["param_groups"]:
            if "train_mode" in group:  # The weights that the script saves are the averaged ones.
                group["train_mode"] = False
        return saved | {SAVED: {"contender": state, "velocities": [decay.velocity for decay in self.decays]}}

    def _set_aside(self, _: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        self.saved = saved
        return without_state(saved)

    def load(self, saved: dict[str, Any]) -> None:
        """Take the contender's state from a checkpoint of the script's optimizer."""
        self.saved = {}
        if SAVED in saved:
            self.contender.load_state_dict(saved[SAVED]["contender"])
            for decay, velocity in zip(self.decays, saved[SAVED]["velocities"], strict=True):
                decay.velocity = velocity
        else:  # It is from before the first step, or was put together by hand.
            self._build()
            self.contender.load_state_dict(self.contender.state_dict() | {"state": saved["state"]})
        self.optimizer.state = self.contender.state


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


def _bare(group: Group) -> Group:
    passed = {name: group[name] for name in _PASSED_ON if name in group}
    return {"params": list(group["params"]), **passed, **({"maximize": True} if group.get("maximize") else {})}


def _set_momentum(group: Group, momentum: float) -> None:
    if "betas" in group:
        group["betas"] = (momentum, *group["betas"][1:])
    elif group.get("momentum"):
        group["momentum"] = momentum
