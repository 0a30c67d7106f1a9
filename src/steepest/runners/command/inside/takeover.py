"""Diverts the `step` of the optimizers that the script builds."""

import functools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import MethodType
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from steepest.optim.base import eager
from steepest.runners.command.inside.describing import ScriptOptimizer, parameters_of
from steepest.runners.command.inside.modes import Modes
from steepest.runners.command.inside.patching import wrap
from steepest.runners.command.inside.places import find_place
from steepest.runners.command.inside.protocol import BY_HAND
from steepest.runners.command.inside.swapping import stand_in_of

CANNOT_FOLLOW = (
    "No optimizer can step in place of the script's {}: a second instance of its own class, stepped as a contender "
    "would be, did not follow it. Something moves parameters or groups in and out of it, as DeepSpeed's ZeRO does."
)
_SEVERAL = "The script steps several optimizers, {} and {}, which"


class Takeover(ABC):
    """Every optimizer that is built is marked. Those that step, and wrap no other, are the script's.

    Several count as one if they share no parameter and step together, with no backward pass between them.
    """

    def __init__(self) -> None:
        self.members: list[ScriptOptimizer] = []
        self.optimizers: list[Optimizer] = []  # those of `members`
        self.steps = 0  # those of the first optimizer, with the one under way and those that a GradScaler skipped
        self.modes: Modes | None = None
        self._origins: weakref.WeakKeyDictionary[Optimizer, tuple[str, str, float]] = weakref.WeakKeyDictionary()
        self._is_stepping = False  # What a contender builds is its own affair.
        self._calls, self._has_new_gradients = 0, False
        wrap(torch.autograd, "backward", self._backward)
        wrap(torch.amp.GradScaler, "step", self._scaled_step)

    @abstractmethod
    def refuse(self, reason: str) -> NoReturn:
        """End the script, and say why."""

    @abstractmethod
    def join(self, member: ScriptOptimizer) -> None:
        """Give an optimizer that is about to take its first step the rule that takes its steps."""

    @abstractmethod
    def before_load(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any] | None:
        """See a checkpoint that an optimizer is about to load, as a hook of torch's does."""

    @abstractmethod
    def before_round(self) -> None:
        """See that the first optimizer is about to step. `steps` does not count that step yet."""

    @abstractmethod
    def step(self, member: ScriptOptimizer, *args: Any, **kwargs: Any) -> Any:
        """Take one step of this optimizer, with the script's arguments."""

    def mark(self, optimizer: Optimizer) -> None:
        """Send the steps of an optimizer that has just been built through this object."""
        if self._is_stepping or "step" in vars(optimizer):
            return
        rate = max(float(group.get("lr") or 0) for group in optimizer.param_groups)
        self._origins[optimizer] = (*find_place(optimizer), rate)

        @functools.wraps(type(optimizer).step)
        def step(stepped: Optimizer, *args: Any, **kwargs: Any) -> Any:
            member = self._arrive(stepped, callable(args[0] if args else kwargs.get("closure")))
            if member is None:
                return type(stepped).step(stepped, *args, **kwargs)
            self._is_stepping = True
            try:
                loss = self.step(member, *args, **kwargs)
                if member.index and self.steps == 1:  # Its closure may have made a backward pass of its own.
                    self._refuse_turns(member)
                return loss
            finally:
                self._is_stepping = self._has_new_gradients = False

        # It goes on the instance, as torch's schedulers do it, so libraries that wrap optimizers allow for it.
        optimizer.step = MethodType(step, optimizer)  # type: ignore[method-assign]
        optimizer.register_load_state_dict_pre_hook(self.before_load)

    def follow_modes(self, member: ScriptOptimizer) -> None:
        """Have `model.eval()` put a schedule-free contender's averaged weights in the model."""

        def switch(is_training: bool) -> None:
            for stand_in in filter(None, (stand_in_of(each.rule) for each in self.members)):
                stand_in.contender.train() if is_training else stand_in.contender.eval()

        if self.modes is None and (stand_in := stand_in_of(member.rule)) and stand_in.has_modes:
            self.modes = Modes(self.optimizers, switch)

    @eager
    def _arrive(self, optimizer: Optimizer, has_closure: bool = False) -> ScriptOptimizer | None:
        self._calls += 1
        member = next((member for member in self.members if member.optimizer is optimizer), None)
        if member is None:
            if optimizer not in self._origins or _wraps_another(optimizer):
                return None
            member = self._admit(optimizer)
        if member.index == 0:
            self.before_round()
            self.steps += 1
            if self.modes is not None:
                self.modes.stepped(has_closure)
        return member

    def _admit(self, optimizer: Optimizer) -> ScriptOptimizer:
        member = ScriptOptimizer(optimizer, *self._origins[optimizer], index=len(self.members))
        if self.members:
            if not set(parameters_of(optimizer)).isdisjoint(parameters_of(*self.optimizers)):
                several = _SEVERAL.format(self.members[0], member)
                self.refuse(f"{several} share parameters. Have it train one model once. {BY_HAND}")
            self._refuse_turns(member)
        if any(_chooses_own_size(group) for group in optimizer.param_groups):
            self.refuse(
                f"The script's {member} chooses its own step size, so it has no schedule or decay for a contender to "
                f"follow. Give the script an optimizer with a learning rate. {BY_HAND}"
            )
        self.members.append(member)
        self.optimizers.append(optimizer)
        self._is_stepping = True
        try:
            self.join(member)
        finally:
            self._is_stepping = self._has_new_gradients = False
        return member

    def _refuse_turns(self, member: ScriptOptimizer) -> None:
        if self.steps > 1 or self._has_new_gradients:
            self.refuse(
                f"{_SEVERAL.format(self.members[0], member)} take turns, as in a GAN. Only optimizers that step "
                f"together, after the same backward pass, can be replaced. {BY_HAND}"
            )

    def _backward(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._has_new_gradients = True
        original(*args, **kwargs)

    def _scaled_step(self, original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """A step that is skipped for its infinite gradients counts too, or runs would score at different steps."""
        calls = self._calls
        result = original(scaler, optimizer, *args, **kwargs)
        if self._calls == calls:
            self._arrive(optimizer)
        return result


def _chooses_own_size(group: dict[str, Any]) -> bool:
    return group.get("lr") is None or ("d" in group and bool(group.get("weight_decay")))


def _wraps_another(optimizer: Optimizer) -> bool:
    """Lookahead, SAM and ZeroRedundancyOptimizer do. They go on working around the contender."""
    parts = (
        part for value in vars(optimizer).values() for part in (value if type(value) in (list, tuple) else [value])
    )
    return any(isinstance(part, Optimizer) and part is not optimizer for part in parts)
