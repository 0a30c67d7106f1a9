"""Gives the script a schedule-free optimizer's averaged weights whenever it evaluates or saves its model."""

import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from steepest.runners.command.inside.describing import parameters_of
from steepest.runners.command.inside.patching import wrap


class Modes:
    """Follows `model.eval()` and `model.train()`. With no `switch`, it only counts.

    The model counts as evaluated once most of what is trained is, so a frozen BatchNorm switches nothing.
    """

    def __init__(self, optimizers: list[Optimizer], switch: Callable[[bool], None] | None) -> None:
        self.optimizers, self.switch = optimizers, switch
        self.resting: set[Tensor] = set()
        self.evaluating, self.evaluations, self.steps_while_evaluating = False, 0, 0
        self.busy = threading.local()
        self._around_outermost("train", self._train)
        if switch is not None:
            self._around_outermost("state_dict", self._state_dict)
            self._around_outermost("load_state_dict", self._load_state_dict)

    def stepped(self, has_closure: bool) -> None:
        """A step goes back to training by itself: Lightning restores modes without a call."""
        self.steps_while_evaluating += self.evaluating and not has_closure
        self.resting.clear()
        self.evaluating = False

    def _around_outermost(self, method: str, around: Callable[..., Any]) -> None:
        def call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if vars(self.busy):
                return original(*args, **kwargs)
            self.busy.within = method
            try:
                return around(original, *args, **kwargs)
            finally:
                del self.busy.within

        wrap(nn.Module, method, call)

    def _trained(self) -> set[Tensor]:
        return {param for param in parameters_of(*self.optimizers) if param.requires_grad}

    def _train(self, original: Callable[..., Any], module: nn.Module, mode: bool = True) -> Any:
        if not mode or self.resting:
            self._rest(module, not mode)
        return original(module, mode)

    def _rest(self, module: nn.Module, rests: bool) -> None:
        trained = self._trained()
        own = trained.intersection(module.parameters())
        self.resting = self.resting | own if rests else self.resting - own
        evaluating = 2 * sum(map(Tensor.numel, self.resting)) > sum(map(Tensor.numel, trained))
        if evaluating != self.evaluating:
            self.evaluating = evaluating
            self.evaluations += evaluating
            if self.switch is not None:
                self.switch(not evaluating)

    def _state_dict(self, original: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        assert self.switch is not None
        if self.evaluating or kwargs.get("keep_vars") or self._trained().isdisjoint(module.parameters()):
            return original(module, *args, **kwargs)
        self.switch(False)
        saved = original(module, *args, **kwargs)
        copies = {param.data_ptr(): param.detach().clone() for param in self._trained()}
        for name, value in saved.items():
            if isinstance(value, Tensor) and not value.is_sparse and value.data_ptr() in copies:
                saved[name] = copies[value.data_ptr()] if value.data_ptr() else value.clone()  # A shard has 0.
        self.switch(True)
        return saved

    def _load_state_dict(self, original: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """What was saved is averaged already, and must not be averaged again."""
        self._rest(module, True)
        return original(module, *args, **kwargs)
