"""Takes the script's steps in one of a study's runs, and tells the driver what happens."""

import hashlib
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer, lr_scheduler

from steepest.contenders.decay import decay_form
from steepest.optim.base import eager
from steepest.origins import code_name
from steepest.runners.command.inside.eval_mode import EvalMode
from steepest.runners.command.inside.patching import wrap
from steepest.runners.command.inside.probe import Probe, local_shard
from steepest.runners.command.inside.process_monitor import ProcessMonitor
from steepest.runners.command.inside.protocol import RESUMES, ChildConfig, Journal, Swap
from steepest.runners.command.inside.schedule import CompressedSchedule, ScheduleRecorder, is_in_fixed_loops
from steepest.runners.command.inside.step_hook import ScriptOptimizer, StepHook, has_trained
from steepest.runners.command.inside.step_log import process_rank
from steepest.runners.command.inside.steps import CHECKPOINT_KEY, is_skipped, parameters_of

_COUNTED_SCHEDULERS = {"StepLR": "planned", "MultiStepLR": "planned", "ReduceLROnPlateau": "reactive"}


class StudyHook(StepHook):
    """Takes the steps of a whole run, a short run or a probe run, as `config` says.

    The untouched script's run also has its schedule recorded. A probe run tries the contenders on its first gradients,
    checks on the next few that replacing works, and is then ended.
    """

    def __init__(self, config: ChildConfig, journal: Journal, monitor: ProcessMonitor) -> None:
        super().__init__(journal.refuse)
        self.swap, self.probe_steps = config.swap or Swap(), config.probe_steps
        self.journal, self.monitor = journal, monitor
        self.recorders: list[ScheduleRecorder] = []
        self.has_noted_gradients = self.has_fixed_loops = False
        self.scheduler_steps: Counter[str] = Counter()
        for name, kind in _COUNTED_SCHEDULERS.items():
            wrap(getattr(lr_scheduler, name), "step", partial(self._count_scheduler_step, kind))
        monitor.at_exit = self.report

    def prepare(self, member: ScriptOptimizer) -> None:
        event = "optimizer" if member.index == 0 else "further_optimizer"
        start = _digest(parameters_of(member.optimizer))
        self.journal.note(event, rank=process_rank(), start=start, **_describe(member))
        step = self.start(member, self.swap)
        if self.probe_steps is not None:
            member.probe = Probe(member.optimizer, member.rate)
        if (short := self.swap.short) and member.index < len(short.schedules):
            schedule, pace = short.schedules[member.index], short.whole_steps / short.steps
            member.step = CompressedSchedule(member.optimizer, step, schedule, lambda: (self.steps - 1) * pace).step
        if self.swap == Swap():
            self.recorders.append(ScheduleRecorder(member.optimizer))
            self.has_fixed_loops = is_in_fixed_loops()
            self.eval_mode = self.eval_mode or EvalMode(self.optimizers, swaps_weights=False)

    def on_first_gradients(self, member: ScriptOptimizer, probe: Probe) -> None:
        found = {name: probe.try_out(swap) for name, swap in (self.probe_steps or {}).items()}
        self.journal.note("probe", index=member.index, found=found)

    def before_load(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        # Accelerate has a new optimizer load its own state, which is no resuming.
        is_trained = has_trained(saved.get("state", {}).values(), if_uncounted=not optimizer.state)
        if not self.members and (is_trained or CHECKPOINT_KEY in saved):
            self.refuse(RESUMES.format("it loaded the state of an optimizer that had already trained"))

    def before_step(self) -> None:
        if self.probe_steps is not None and not any(member.probe for member in self.members):
            self._halt()
        self.monitor.before_step(self.steps, self.optimizers)
        if self.swap.short and self.steps >= self.swap.short.steps:
            self.journal.note("shortened", steps=self.steps)
            self.monitor.before_halt()
            self._halt()

    def after_step(self, member: ScriptOptimizer) -> None:
        if self.recorders or not self.has_noted_gradients:
            self._record(member)

    @eager
    def _record(self, member: ScriptOptimizer) -> None:
        if self.recorders:
            self.recorders[member.index].record(self.steps - 1)
        if not self.has_noted_gradients and not is_skipped(member.optimizer):
            self.has_noted_gradients = True
            params = parameters_of(member.optimizer)
            gradients = [param.grad for param in params if param.grad is not None]
            self.journal.note("sketch", sketch=_digest(params + gradients))

    def report(self) -> None:
        """Note what the whole run showed."""
        self.journal.note(
            "progress",
            steps=self.steps,
            schedules=[recorder.summary() for recorder in self.recorders],
            scheduler_steps=self.scheduler_steps,
            has_fixed_loops=self.has_fixed_loops,
            evaluations=self.eval_mode and self.eval_mode.evaluations,
            steps_while_evaluating=self.eval_mode and self.eval_mode.steps_while_evaluating,
        )

    def _halt(self) -> NoReturn:
        """End the run. The first process does so, lest another cut short what it has yet to write."""
        if process_rank() == 0:
            self.journal.halt()
        self.journal.wait()

    def _count_scheduler_step(self, kind: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.steps:  # A scheduler's constructor steps it too.
            self.scheduler_steps[kind] += 1
        return original(*args, **kwargs)


def _describe(member: ScriptOptimizer) -> dict[str, Any]:
    """Return an optimizer's class, line, learning rate, weight decay and momentum, as JSON values."""
    optimizer, first = member.optimizer, member.optimizer.param_groups[0]
    decayed = max(optimizer.param_groups, key=lambda group: float(group.get("weight_decay") or 0))
    momenta: dict[str, Any] = {}
    if first.get("betas") is not None:
        momenta["betas"] = list(map(float, first["betas"]))
    if first.get("momentum") is not None:
        momenta["momentum"] = float(first["momentum"])
    return {
        "factory": code_name(type(optimizer)) or "your_optimizer",
        "place": member.place,
        "builder": member.builder,
        "rate": member.rate,
        "decay": float(decayed.get("weight_decay") or 0),
        "decay_form": decay_form(optimizer, decayed),
        "momenta": momenta,
        "parameters": sum(param.numel() for param in parameters_of(optimizer) if param.requires_grad),
    }


def _digest(tensors: list[torch.Tensor]) -> str:
    """Return a hash that differs for other weights or gradients."""
    shards = (local_shard(tensor.detach()) for tensor in tensors if not torch.nn.parameter.is_lazy(tensor))
    sums = [float(shard.abs().sum(dtype=torch.float32)) for shard in shards]
    return hashlib.sha256(repr(sums).encode()).hexdigest()
