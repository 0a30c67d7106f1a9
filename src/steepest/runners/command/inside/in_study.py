"""Takes the script's steps in one of a study's runs, and tells the driver what happens."""

import gc
import io
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from steepest.optim.base import eager
from steepest.runners.command.inside.describing import ScriptOptimizer, has_trained, parameters_of, sketch
from steepest.runners.command.inside.files import Checkpoints
from steepest.runners.command.inside.loops import is_in_fixed_loops
from steepest.runners.command.inside.modes import Modes
from steepest.runners.command.inside.patching import wrap
from steepest.runners.command.inside.probing import Probe
from steepest.runners.command.inside.process_monitor import Witness
from steepest.runners.command.inside.protocol import BY_HAND, RESUMES, ChildConfig, Journal, Swap
from steepest.runners.command.inside.schedule import CompressedSchedule, ScheduleRecorder
from steepest.runners.command.inside.standin import SAVED, call_early
from steepest.runners.command.inside.step_log import process_rank
from steepest.runners.command.inside.swapping import build_rule
from steepest.runners.command.inside.takeover import CANNOT_FOLLOW, Takeover

CHECKPOINT_CHECK_STEPS = 100
STAIRCASES = torch.optim.lr_scheduler.StepLR, torch.optim.lr_scheduler.MultiStepLR


class StudyTakeover(Takeover):
    """An ordinary run, whole or short. The untouched script's run also has its schedule recorded."""

    def __init__(self, config: ChildConfig, journal: Journal, witness: Witness, checkpoints: Checkpoints) -> None:
        super().__init__()
        assert config.swap is not None
        self.config, self.swap = config, config.swap
        self.journal, self.witness, self.checkpoints = journal, witness, checkpoints
        self.steppers: list[Callable[..., Any]] = []
        self.recorders: list[ScheduleRecorder] = []
        self.is_sketched = self.has_plateau_scheduler = self.has_fixed_loops = False
        self.staircase_steps = self.last_staircase_step = 0
        wrap(torch.optim.lr_scheduler.LRScheduler, "step", self._note_staircase_scheduler)
        wrap(torch.optim.lr_scheduler.ReduceLROnPlateau, "step", self._note_plateau_scheduler)

    def refuse(self, reason: str) -> NoReturn:
        self.journal.refuse(reason)

    def join(self, member: ScriptOptimizer) -> None:
        self.checkpoints.is_early = False
        start = sketch(parameters_of(member.optimizer))
        event = "optimizer" if member.index == 0 else "further_optimizer"
        self.journal.note(event, rank=process_rank(), start=start, **member.describe())
        stepper = member.rule = build_rule(self.swap, member.optimizer, member.index)
        self.follow_modes(member)
        if (short := self.swap.short) and member.index < len(short.schedules):
            schedule, pace = short.schedules[member.index], short.whole_steps / short.steps
            stepper = CompressedSchedule(member.optimizer, stepper, schedule, lambda: (self.steps - 1) * pace).step
        self.steppers.append(stepper)
        if self.swap == Swap():
            self.recorders.append(ScheduleRecorder(member.optimizer))
            self.has_fixed_loops = is_in_fixed_loops()
            self.modes = self.modes or Modes(self.optimizers, None)

    def before_load(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        """Accelerate has a new optimizer load its own state, which is no resuming."""
        is_trained = has_trained(saved.get("state", {}).values(), if_uncounted=not optimizer.state)
        if not self.members and (is_trained or SAVED in saved):
            self.refuse(RESUMES.format("it loaded the state of an optimizer that had already trained"))

    def before_round(self) -> None:
        self.witness.before_step(self.steps, self.optimizers)
        if self.steps % CHECKPOINT_CHECK_STEPS == 0:
            self.checkpoints.check()
        if self.swap.short and self.steps >= self.swap.short.steps:
            self.journal.note("shortened", steps=self.steps)
            _flush_files()
            self.witness.end()
            self.halt()

    def step(self, member: ScriptOptimizer, *args: Any, **kwargs: Any) -> Any:
        loss = self.steppers[member.index](*args, **kwargs)
        if self.recorders or not self.is_sketched:
            self._after_step(member)
        return loss

    @eager
    def _after_step(self, member: ScriptOptimizer) -> None:
        if self.recorders:
            self.recorders[member.index].record(self.steps - 1)
        if not self.is_sketched and not vars(member.optimizer).get("found_inf"):
            self.is_sketched = True
            params = parameters_of(member.optimizer)
            gradients = [param.grad for param in params if param.grad is not None]
            self.journal.note("sketch", sketch=sketch(params + gradients))

    def halt(self) -> NoReturn:
        """End the run. The first process does so, lest another cut short what it has yet to write."""
        if process_rank() == 0:
            self.journal.halt()
        self.journal.wait()

    def report(self) -> None:
        """Note what the whole run showed."""
        facts: dict[str, Any] = {"steps": self.steps, "has_plateau_scheduler": self.has_plateau_scheduler}
        facts |= {"has_fixed_loops": self.has_fixed_loops, "staircase_steps": self.staircase_steps}
        if self.modes is not None:
            facts["evaluations"] = self.modes.evaluations
            facts["steps_while_evaluating"] = self.modes.steps_while_evaluating
        self.journal.note("progress", **facts, schedules=[recorder.summary() for recorder in self.recorders])

    def _note_staircase_scheduler(self, original: Callable[..., Any], scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        """Count the optimizer's steps after which a StepLR or a MultiStepLR was stepped."""
        if type(scheduler) in STAIRCASES and self.steps != self.last_staircase_step:
            self.staircase_steps, self.last_staircase_step = self.staircase_steps + 1, self.steps
        return original(scheduler, *args, **kwargs)

    def _note_plateau_scheduler(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.has_plateau_scheduler = True
        return original(*args, **kwargs)


class ProbeTakeover(StudyTakeover):
    """A run of a few steps. The contenders are tried on its first gradients, and replacing is checked on the next."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.probes: dict[int, Probe] = {}

    def before_round(self) -> None:
        if self.probes and all(probe.is_checked for probe in self.probes.values()):
            self.halt()

    @eager
    def step(self, member: ScriptOptimizer, closure: Callable[[], Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        loss, arguments = call_early(closure)
        trial_arguments = tuple(lambda: loss for _ in arguments)
        if not vars(member.optimizer).get("found_inf"):
            if (probe := self.probes.get(member.index)) is None:
                probe = self.probes[member.index] = Probe(member)
                swaps = self.config.probe_steps or {}
                found = {name: probe.try_out(swap, trial_arguments) for name, swap in swaps.items()}
                self.journal.note("probe", index=member.index, found=found)
            if not probe.follows(trial_arguments):
                self.refuse(f"{CANNOT_FOLLOW.format(member)} {BY_HAND}")
        return super().step(member, *arguments, *args, **kwargs)


def _flush_files() -> None:
    """The script is about to be ended, and its last score may still be in a file's buffer."""
    for item in gc.get_objects():
        if type(item) in (io.TextIOWrapper, io.BufferedWriter):
            with suppress(OSError, ValueError):
                item.flush()
