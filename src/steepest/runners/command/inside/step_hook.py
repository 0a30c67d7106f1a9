"""Diverts the `step` of the optimizers that the script builds."""

import functools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import MethodType
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from steepest.optim.base import eager
from steepest.runners.command.inside.call_site import find_call_site
from steepest.runners.command.inside.eval_mode import EvalMode
from steepest.runners.command.inside.patching import wrap
from steepest.runners.command.inside.probe import Probe
from steepest.runners.command.inside.protocol import BY_HAND, Swap
from steepest.runners.command.inside.steps import ContenderStep, build_step, call_early, is_skipped, parameters_of


@dataclass(eq=False)
class ScriptOptimizer:
    """One of the optimizers that the script steps."""

    optimizer: Optimizer
    place: str  # The user's line that led to it, such as "train.py, line 80".
    builder: str  # The library that built it, if the script itself did not.
    built_rate: float  # The highest learning rate that it was built with.
    index: int  # Its turn among those that step together.
    step: Callable[..., Any] | None = None  # What takes its steps.
    probe: Probe | None = None  # While it has one, each step is first checked by it.

    @property
    def rate(self) -> float:
        """The learning rate that it was built with, unless a cyclic schedule overrules that."""
        return max(float(group.get("max_lr", self.built_rate)) for group in self.optimizer.param_groups)

    def __str__(self) -> str:
        name = type(self.optimizer).__name__
        return f"{name} ({self.place})" if self.place else name


class StepHook(ABC):
    """Takes the steps of the script's optimizers, which are those that step and wrap no other optimizer.

    Several count as one if they share no parameter and step together, with no backward pass between them.

    Args:
        refuse: Ends the script, and shows the reason that it is given.
    """

    def __init__(self, refuse: Callable[[str], NoReturn]) -> None:
        self.refuse = refuse
        self.members: list[ScriptOptimizer] = []
        self.optimizers: list[Optimizer] = []  # Those of `members`.
        self.steps = 0  # Those of the first optimizer, with the one under way and those that a GradScaler skipped.
        self.eval_mode: EvalMode | None = None
        self._origins: weakref.WeakKeyDictionary[Optimizer, tuple[str, str, float]] = weakref.WeakKeyDictionary()
        self._is_stepping = False  # Optimizers that are built meanwhile are contenders, and not the script's.
        self._calls, self._has_new_gradients = 0, False
        wrap(torch.autograd, "backward", self._backward)
        wrap(torch.amp.GradScaler, "step", self._scaled_step)

    @abstractmethod
    def prepare(self, member: ScriptOptimizer) -> None:
        """Call `start`, or give it a probe, for an optimizer that is about to take its first step."""

    @abstractmethod
    def on_first_gradients(self, member: ScriptOptimizer, probe: Probe) -> None:
        """Use an optimizer's probe, now that it has finite gradients. After this, `start` must have been called."""

    @abstractmethod
    def before_load(self, optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any] | None:
        """See a checkpoint that an optimizer is about to load, as a hook of torch's does."""

    def before_step(self) -> None:  # noqa: B027
        """See that the first optimizer is about to step. `steps` does not count that step yet."""

    def after_step(self, member: ScriptOptimizer) -> None:  # noqa: B027
        """See that an optimizer has stepped."""

    def register(self, optimizer: Optimizer) -> None:
        """Send the steps of an optimizer that has just been built through this hook."""
        if self._is_stepping or "step" in vars(optimizer):
            return
        rate = max(float(group.get("lr") or 0) for group in optimizer.param_groups)
        self._origins[optimizer] = (*find_call_site(optimizer), rate)

        @functools.wraps(type(optimizer).step)
        def step(stepped: Optimizer, *args: Any, **kwargs: Any) -> Any:
            member = self._count_step(stepped, callable(args[0] if args else kwargs.get("closure")))
            if member is None:
                return type(stepped).step(stepped, *args, **kwargs)
            self._is_stepping = True
            try:
                if member.step is not None and member.probe is None:
                    loss = member.step(*args, **kwargs)
                else:
                    loss = self._checked_step(member, *args, **kwargs)
                self.after_step(member)
                if member.index and self.steps == 1:  # Its closure may have made a backward pass of its own.
                    self._refuse_turns(member)
                return loss
            finally:
                self._is_stepping = self._has_new_gradients = False

        # It goes on the instance, as torch's schedulers do it, so libraries that wrap optimizers allow for it.
        optimizer.step = MethodType(step, optimizer)  # type: ignore[method-assign]
        optimizer.register_load_state_dict_pre_hook(self.before_load)

    def start(self, member: ScriptOptimizer, swap: Swap, **changed: Any) -> Callable[..., Any]:
        """Build and return what takes an optimizer's steps. `changed` overrules the swap's settings."""
        member.step = build_step(swap, member.optimizer, member.index, **changed)
        if isinstance(member.step, ContenderStep) and member.step.has_modes:
            self.eval_mode = self.eval_mode or EvalMode(self.optimizers, swaps_weights=True)
            self.eval_mode.contenders.append(member.step.contender)
        return member.step

    @eager
    def _checked_step(self, member: ScriptOptimizer, closure: Any = None, *args: Any, **kwargs: Any) -> Any:
        loss, arguments = call_early(closure)
        if (probe := member.probe) and not is_skipped(member.optimizer):
            probe.arguments = tuple(lambda: loss for _ in arguments)
            is_first = probe.checks == 0
            if not probe.check_step():
                self.refuse(
                    f"No optimizer can step in place of the script's {member}: a second instance of its own class, "
                    "stepped as a contender would be, did not follow it. Something moves parameters or groups in and "
                    f"out of it, as DeepSpeed's ZeRO does. {BY_HAND}"
                )
            if is_first:
                self.on_first_gradients(member, probe)
            if probe.is_done:
                member.probe = None
        return loss if member.step is None else member.step(*arguments, *args, **kwargs)

    @eager
    def _count_step(self, optimizer: Optimizer, has_closure: bool = False) -> ScriptOptimizer | None:
        """Count a step that is about to be taken. Return None if the optimizer is not one of the script's."""
        self._calls += 1
        member = next((member for member in self.members if member.optimizer is optimizer), None)
        if member is None:
            if optimizer not in self._origins or _wraps_another(optimizer):
                return None
            member = self._add_member(optimizer)
        if member.index == 0:
            self.before_step()
            self.steps += 1
            if self.eval_mode is not None:
                self.eval_mode.before_step(has_closure)
        return member

    def _add_member(self, optimizer: Optimizer) -> ScriptOptimizer:
        member = ScriptOptimizer(optimizer, *self._origins[optimizer], index=len(self.members))
        if self.members:
            if not set(parameters_of(optimizer)).isdisjoint(parameters_of(*self.optimizers)):
                self._refuse_several(member, "share parameters. Have it train one model once.")
            self._refuse_turns(member)
        if any(map(_chooses_own_step_size, optimizer.param_groups)):
            self.refuse(
                f"The script's {member} chooses its own step size, so it has no schedule or decay for a contender to "
                f"follow. Give the script an optimizer with a learning rate. {BY_HAND}"
            )
        self.members.append(member)
        self.optimizers.append(optimizer)
        self._is_stepping = True
        try:
            self.prepare(member)
        finally:
            self._is_stepping = self._has_new_gradients = False
        return member

    def _refuse_turns(self, member: ScriptOptimizer) -> None:
        if self.steps > 1 or self._has_new_gradients:
            rule = "Only optimizers that step together, after the same backward pass, can be replaced."
            self._refuse_several(member, f"take turns, as in a GAN. {rule}")

    def _refuse_several(self, member: ScriptOptimizer, fault: str) -> NoReturn:
        self.refuse(f"The script steps several optimizers, {self.members[0]} and {member}, which {fault} {BY_HAND}")

    def _backward(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._has_new_gradients = True
        original(*args, **kwargs)

    def _scaled_step(self, original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Count a step that is skipped for its infinite gradients too, or runs would score at different steps."""
        calls = self._calls
        result = original(scaler, optimizer, *args, **kwargs)
        if self._calls == calls:
            self._count_step(optimizer)
        return result


def has_trained(states: Iterable[Any], if_uncounted: bool = True) -> bool:
    """Tell whether these parameters' states have seen a step. `if_uncounted` answers for a state with no count."""
    return any(isinstance(state, dict) and state and float(state.get("step", if_uncounted)) for state in states)


def _chooses_own_step_size(group: dict[str, Any]) -> bool:
    return group.get("lr") is None or ("d" in group and bool(group.get("weight_decay")))


def _wraps_another(optimizer: Optimizer) -> bool:
    """Lookahead, SAM and ZeroRedundancyOptimizer do. They go on working around the contender."""
    values = vars(optimizer).values()
    parts = (part for value in values for part in (value if type(value) in (list, tuple) else [value]))
    return any(isinstance(part, Optimizer) and part is not optimizer for part in parts)
