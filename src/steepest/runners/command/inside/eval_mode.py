"""Gives the script a schedule-free optimizer's averaged weights whenever it evaluates or saves its model."""

import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from steepest.runners.command.inside.patching import wrap
from steepest.runners.command.inside.steps import parameters_of


class EvalMode:
    """Follows `model.eval()` and `model.train()`, and passes them on to its `contenders`.

    The model counts as evaluated once most of what is trained is, so a frozen BatchNorm switches nothing.

    Args:
        optimizers: The script's optimizers.
        swaps_weights: Whether there will be contenders. Without any, evaluations are only counted.
    """

    def __init__(self, optimizers: list[Optimizer], swaps_weights: bool) -> None:
        self.optimizers = optimizers
        self.contenders: list[Any] = []
        self.in_eval: set[Tensor] = set()  # The trained parameters whose modules are in evaluation mode.
        self.is_evaluating, self.evaluations, self.steps_while_evaluating = False, 0, 0
        self._thread = threading.local()
        self._wrap_outermost("train", self._train)
        if swaps_weights:
            self._wrap_outermost("state_dict", self._state_dict)
            self._wrap_outermost("load_state_dict", self._load_state_dict)

    def before_step(self, has_closure: bool) -> None:
        """Go back to training, as a step does by itself: Lightning restores its modules' modes without a call."""
        self.steps_while_evaluating += self.is_evaluating and not has_closure
        self.in_eval.clear()
        self.is_evaluating = False

    def _wrap_outermost(self, method: str, around: Callable[..., Any]) -> None:
        def call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if vars(self._thread):
                return original(*args, **kwargs)
            self._thread.method = method
            try:
                return around(original, *args, **kwargs)
            finally:
                del self._thread.method

        wrap(nn.Module, method, call)

    def _trained(self) -> set[Tensor]:
        return {param for param in parameters_of(*self.optimizers) if param.requires_grad}

    def _swap_weights(self, averaged: bool) -> None:
        for contender in self.contenders:
            contender.eval() if averaged else contender.train()

    def _note_mode(self, module: nn.Module, is_eval: bool) -> None:
        trained = self._trained()
        own = trained.intersection(module.parameters())
        self.in_eval = self.in_eval | own if is_eval else self.in_eval - own
        is_evaluating = 2 * sum(map(Tensor.numel, self.in_eval)) > sum(map(Tensor.numel, trained))
        if is_evaluating != self.is_evaluating:
            self.is_evaluating = is_evaluating
            self.evaluations += is_evaluating
            self._swap_weights(averaged=is_evaluating)

    def _train(self, original: Callable[..., Any], module: nn.Module, mode: bool = True) -> Any:
        if not mode or self.in_eval:
            self._note_mode(module, is_eval=not mode)
        return original(module, mode)

    def _state_dict(self, original: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self.is_evaluating or kwargs.get("keep_vars") or self._trained().isdisjoint(module.parameters()):
            return original(module, *args, **kwargs)
        self._swap_weights(averaged=True)
        saved = original(module, *args, **kwargs)
        copies = {param.data_ptr(): param.detach().clone() for param in self._trained()}
        for name, value in saved.items():
            if isinstance(value, Tensor) and not value.is_sparse and value.data_ptr() in copies:
                saved[name] = copies[value.data_ptr()] if value.data_ptr() else value.clone()  # A shard's address is 0.
        self._swap_weights(averaged=False)
        return saved

    def _load_state_dict(self, original: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        self._note_mode(module, is_eval=True)  # What was saved is averaged already, and must not be averaged again.
        return original(module, *args, **kwargs)
