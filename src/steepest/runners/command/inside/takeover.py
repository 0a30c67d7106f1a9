"""Diverts the `step` of the optimizer that the script builds, and keeps count of what it does."""

import functools
import hashlib
import math
import os
import pickle
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from steepest.optim.base import eager
from steepest.origins import code_name, is_library_file
from steepest.runners.command.inside.decay import form_of
from steepest.runners.command.inside.files import Checkpoints
from steepest.runners.command.inside.modes import Modes
from steepest.runners.command.inside.orders import Journal, Orders, Swap
from steepest.runners.command.inside.own import Rescaled
from steepest.runners.command.inside.standin import SAVED, StandIn
from steepest.runners.command.inside.tryouts import try_out
from steepest.runners.command.remedies import BY_HAND, RESUMES, SEVERAL


class _Origin(NamedTuple):
    """Where an optimizer was built, and with what rate."""

    place: str
    builder: str
    rate: float


class Takeover:
    """Every optimizer that is built is marked. The one that steps, and wraps no other, is the script's."""

    def __init__(self, orders: Orders, journal: Journal, checkpoints: Checkpoints) -> None:
        self.orders, self.journal, self.checkpoints = orders, journal, checkpoints
        self.optimizer: Optimizer | None = None
        self.modes: Modes | None = None
        self.is_stepping = False  # what a contender builds is its own affair
        self.steps, self.steps_while_evaluating, self.peak_rate = 0, 0, 0.0
        self.printed, self.built, self.is_sketched = -1, "", False
        self.output, self.first_step = os.open(orders.output, os.O_RDONLY), time.perf_counter()

    def mark(self, optimizer: Optimizer) -> None:
        if self.is_stepping or "step" in vars(optimizer):
            return
        origin = _Origin(*_place(), max(float(group.get("lr") or 0) for group in optimizer.param_groups))

        @functools.wraps(type(optimizer).step)
        def step(stepped: Optimizer, *args: Any, **kwargs: Any) -> Any:
            has_closure = callable(args[0] if args else kwargs.get("closure"))
            rule = self._before(stepped, origin, has_closure)
            if rule is None:
                return type(stepped).step(stepped, *args, **kwargs)
            try:
                loss = rule(*args, **kwargs)
            finally:
                self.is_stepping = False
            self._after(loss, has_closure)
            return loss

        # On the instance, as torch's schedulers do it, so libraries that wrap optimizers allow for it.
        optimizer.step = MethodType(step, optimizer)  # type: ignore[method-assign]
        optimizer.register_load_state_dict_pre_hook(self._check_loaded)

    @eager
    def _before(self, optimizer: Optimizer, origin: _Origin, has_closure: bool) -> Callable[..., Any] | None:
        if optimizer is not self.optimizer:
            if _wraps_another(optimizer):
                return None
            self._take(optimizer, origin)
            self.first_step = time.perf_counter()  # curves show the time of training, without that of starting
        if self.modes is not None:
            self.steps_while_evaluating += self.modes.evaluating and not has_closure
            self.modes.stepped()
        if (printed := os.fstat(self.output).st_size) != self.printed:
            self.printed = printed
            self.report()
            self.checkpoints.check()
        self.is_stepping = True
        return self.rule

    @eager
    def _after(self, loss: Any, has_closure: bool) -> None:
        assert self.optimizer is not None
        self.steps += 1
        self.peak_rate = max(self.peak_rate, *(float(group["lr"]) for group in self.optimizer.param_groups))
        if not self.is_sketched and not vars(self.optimizer).get("found_inf"):
            self.is_sketched = True
            params = _parameters(self.optimizer)
            gradients = [param.grad for param in params if param.grad is not None]
            self.journal.note("sketch", sketch=_sketch(params + gradients))
            if self.orders.tryouts is not None:
                self.is_stepping = True
                rules = {name: functools.partial(_rule, swap) for name, swap in self.orders.tryouts.items()}
                self.journal.note("tryouts", **try_out(self.optimizer, rules, (lambda: loss) if has_closure else None))
                self.journal.wait() if _rank() else self.journal.halt()

    def _take(self, optimizer: Optimizer, origin: _Origin) -> None:
        built = f"{type(optimizer).__name__}{f' ({origin.place})' if origin.place else ''}"
        if self.optimizer is not None:
            self.journal.refuse(SEVERAL.format(f"{self.built} and {built}"))
        groups = optimizer.param_groups
        if any(group.get("lr") is None or ("d" in group and group.get("weight_decay")) for group in groups):
            self.journal.refuse(
                f"The script's {built} chooses its own step size, so it has no schedule or decay for a contender to "
                f"follow. Give the script an optimizer with a learning rate. {BY_HAND}"
            )
        self.optimizer, self.built = optimizer, built
        self.checkpoints.is_early = False
        self.journal.note("optimizer", rank=_rank(), **_describe(optimizer, origin))
        assert self.orders.swap is not None
        self.is_stepping = True
        self.rule = _rule(self.orders.swap, optimizer)
        standin = getattr(self.rule, "__self__", None)
        if isinstance(standin, StandIn) and standin.has_modes:
            self.modes = Modes(optimizer, lambda mode: standin.contender.train() if mode else standin.contender.eval())
        elif self.orders.watches_modes:
            self.modes = Modes(optimizer, None)

    def _check_loaded(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        """Accelerate has a new optimizer load its own state, which is no resuming."""
        states = [state for state in saved.get("state", {}).values() if isinstance(state, dict) and state]
        is_trained = any(float(state.get("step", not optimizer.state)) for state in states)
        if self.optimizer is None and (is_trained or SAVED in saved):
            self.journal.refuse(RESUMES.format("it loaded the state of an optimizer that had already trained"))

    def report(self, is_last: bool = False) -> None:
        if self.optimizer is None:
            return
        facts: dict[str, Any] = {"steps": self.steps, "printed": self.printed, "peak_rate": self.peak_rate}
        facts["seconds"] = time.perf_counter() - self.first_step
        if self.modes is not None:
            facts |= {"evaluations": self.modes.evaluations, "steps_while_evaluating": self.steps_while_evaluating}
        if is_last:
            facts["printed"] = sys.maxsize
        self.journal.note("progress", **facts)
        if is_last:  # apart, as a broken device raises
            self.journal.note("weights", not_finite=_count_not_finite(self.optimizer))


def _rule(swap: Swap, optimizer: Optimizer, factor: float = 1) -> Callable[..., Any]:
    settings = {} if swap.settings is None else _unpack(swap.settings)
    own_rate = swap.own_rate / factor
    if swap.factory is not None:
        return StandIn(optimizer, _unpack(swap.factory), settings, own_rate, swap.has_own_decay).step
    if factor == 1 and settings in ({}, {"lr": own_rate}):
        return MethodType(type(optimizer).step, optimizer)
    return Rescaled(optimizer, {"lr": swap.own_rate} | settings, own_rate).step


def _unpack(packed: bytes) -> Any:
    first, arrays = pickle.loads(packed)
    return pickle.loads(first, buffers=map(bytearray, arrays))


def _wraps_another(optimizer: Optimizer) -> bool:
    """As Lookahead, SAM and ZeroRedundancyOptimizer do. They go on working around the contender."""
    parts = (
        part for value in vars(optimizer).values() for part in (value if type(value) in (list, tuple) else [value])
    )
    return any(isinstance(part, Optimizer) and part is not optimizer for part in parts)


def _place() -> tuple[str, str]:
    """The user's line that led here, and the library, if any, that built the optimizer for it."""
    builder = ""
    for frame, line in traceback.walk_stack(None):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("steepest", "torch") and not isinstance(frame.f_locals.get("self"), Optimizer):
            if not is_library_file(frame.f_code.co_filename):
                return f"{os.path.relpath(frame.f_code.co_filename)}, line {line}", builder
            builder = builder or package
    return "", builder


def _describe(optimizer: Optimizer, origin: _Origin) -> dict[str, Any]:
    groups = optimizer.param_groups
    decayed = max(groups, key=lambda group: float(group.get("weight_decay") or 0))
    settings = {name: groups[0][name] for name in ("betas", "momentum") if groups[0].get(name) is not None}
    return {
        "factory": code_name(type(optimizer)) or "your_optimizer",
        "rate": max(float(group.get("max_lr", origin.rate)) for group in groups),  # a cyclic schedule overrules it
        "place": origin.place,
        "builder": origin.builder,
        "decay": float(decayed.get("weight_decay") or 0),
        "start": _sketch(_parameters(optimizer)),
        "not_finite": _count_not_finite(optimizer),
        "decay_form": form_of(optimizer, decayed),
        "momenta": {
            name: list(map(float, each)) if name == "betas" else float(each) for name, each in settings.items()
        },
        "parameters": sum(param.numel() for param in _parameters(optimizer) if param.requires_grad),
    }


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _sizes(tensors: list[Tensor]) -> Iterator[float]:
    for tensor in tensors:
        local = tensor.to_local() if hasattr(tensor, "to_local") else tensor  # this process's shard
        if not torch.nn.parameter.is_lazy(local):
            yield float(local.detach().abs().sum(dtype=torch.float32))


def _count_not_finite(optimizer: Optimizer) -> int:
    return sum(not math.isfinite(size) for size in _sizes(_parameters(optimizer)))


def _sketch(tensors: list[Tensor]) -> str:
    return hashlib.sha256(repr(list(_sizes(tensors))).encode()).hexdigest()


def _rank() -> int:
    distributed = torch.distributed
    return distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else 0
