"""All that it takes to do a task's jobs, here or in a worker."""

import gc
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from steepest.contenders.recipe import Recipe
from steepest.execution.jobs import Ended, Job
from steepest.execution.torch_settings import Arithmetic, torch_settings
from steepest.identity.recorder import Recorder
from steepest.isolation.snapshot import StateSnapshot
from steepest.records import UNTRAINED, Outcome, Planned
from steepest.runners.task import loop
from steepest.runners.task.checks.optimizer import probe
from steepest.runners.task.precision import HALVES
from steepest.runners.task.speedups.audit import audit, tolerance_for, try_stack
from steepest.runners.task.speedups.choice import LANES, READ_ONCE
from steepest.runners.task.workload import PROBE_SEED, Repeat, Workload
from steepest.tasks.sources import Examples, Source, TensorColumns, leaves, map_leaves

DATA_CHANGED = "training changes something that the data set reads"


@dataclass(frozen=True)
class TaskAssignment:
    """A task, its optimizers, and the state that each run starts from."""

    workload: Workload
    recipes: Mapping[str, Recipe]
    gathered: Mapping[str, Source]  # the data sets that can be read once, in tensors
    probes: Mapping[str, dict[str, Any]]  # settings for each optimizer that is the user's own code
    threads: int
    is_large: bool
    arithmetic: Arithmetic = field(default_factory=Arithmetic.current)
    start: StateSnapshot | None = None
    shared: Sequence[Any] = ()  # by the task's code and the data sets that can be read once

    def for_workers(self, reads_once: bool | None) -> "TaskAssignment":
        """With None, they get the data in both forms, to audit the one against the other."""
        if reads_once is None:
            return replace(self, start=None)
        return replace(self, workload=self._workload({READ_ONCE} if reads_once else set()), gathered={}, start=None)

    def arrive(self, device: torch.device) -> "TaskAssignment":
        self.arithmetic.adopt()
        return replace(self, start=StateSnapshot(*self.workload.state, self.recipes)).resident_on(device)

    def resident_on(self, device: torch.device) -> "TaskAssignment":
        """With tensors of data moved to a GPU once, if they take under a quarter of what is free there."""
        if device.type != "cuda":
            return self
        start = self.start
        assert start is not None

        def moved(source: Source) -> Source:
            if not (isinstance(source, Examples) and isinstance(source.store, TensorColumns)):
                return source
            columns = leaves(source.store)
            if start.arrays.holds_any(columns):  # the user's code may change them as it trains
                return source
            fits = sum(column.nbytes for column in columns) < torch.cuda.mem_get_info(device)[0] / 4
            return replace(source, store=map_leaves(lambda column: column.to(device), source.store)) if fits else source

        sources, gathered = ({k: moved(v) for k, v in each.items()} for each in (self.workload.sources, self.gathered))
        return replace(self, workload=replace(self.workload, sources=sources), gathered=gathered)

    def do(self, job: Job, device: torch.device) -> Ended:
        assert self.start is not None
        if job.is_audited and job.speedups:
            return self._audit(job, device)
        first, trace, was_known = job.runs[0], list[float](), self.start.data_changes
        with self._isolated(device) as recorder:
            repeat = Repeat(self._workload(job.speedups, first), first.seed, device)
            if first.name == UNTRAINED:
                outcomes = [loop.untrained(repeat)]
            else:
                settings = [(self.recipes[run.name], run.settings) for run in job.runs]
                losses = trace if job.is_audited else None
                outcomes = loop.train(repeat, settings, first.is_tested, job.speedups, losses, job.keeps_weights)
        if self.start.data_changes and not was_known:  # scoring may have changed what its snapshots skipped
            return self.do(job, device)
        if READ_ONCE in job.speedups and self.start.has_put_back(self.shared):
            outcomes = [Outcome("failed", error=f"SteepestError: {DATA_CHANGED}") for _ in outcomes]
        reading = recorder.inputs.reading
        for outcome in outcomes:
            outcome.ways, outcome.reading = sorted(job.speedups), reading
        return Ended(outcomes, self._probe_numbers(device) + trace if job.is_audited else [], recorder.inputs)

    def try_stack(self, device: torch.device) -> str:
        """Return what one stacked step shows to stand in the way of stacks, or ""."""
        with self._isolated(device):
            return try_stack(Repeat(self.workload, PROBE_SEED, device))

    def _audit(self, job: Job, device: torch.device) -> Ended:
        """Its runs are all the same one. The outcome is the plain run's, and so is the trace if it can be trusted."""
        assert self.start is not None
        run, was_known, precision = job.runs[0], self.start.data_changes, self.workload.precision
        setting = self.recipes[run.name], run.settings
        # Lanes run the plain loop's own kernels, so they are audited in the precision that trains. The others use
        # other kernels, whose rounding in half precision would hide what they do to the user's code.
        if precision in HALVES and LANES not in job.speedups:
            precision = "fp32"

        def training(speedups: frozenset[str], size: int) -> loop.Training:
            workload = replace(self._workload(speedups, run), precision=precision)
            return loop.Training(Repeat(workload, run.seed, device), [setting] * size, speedups)

        with self._isolated(device) as recorder:
            plain, fast = partial(training, frozenset(), 1), partial(training, job.speedups, len(job.runs))
            audited = audit(plain, fast, tolerance_for(job.speedups, precision), self.start, run.is_tested)
            if READ_ONCE in job.speedups and self.start.has_put_back(self.shared):
                audited.objection = DATA_CHANGED
        if self.start.data_changes and not was_known:
            return self._audit(job, device)
        outcome = audited.outcomes[0] if audited.outcomes else Outcome("failed")
        is_true_run = outcome.status == "ok" and precision == self.workload.precision
        trace = self._probe_numbers(device) + audited.trace if is_true_run else []
        return Ended([outcome], trace, recorder.inputs, audited.objection)

    def _probe_numbers(self, device: torch.device) -> list[float]:
        """The audited run has one optimizer, and the others too may depend on something that a worker lacks."""
        numbers = []
        for name, settings in self.probes.items():
            with self._isolated(device):
                numbers += probe(self.recipes[name], settings, Repeat(self.workload, PROBE_SEED, device))[1]
        return numbers

    def _workload(self, speedups: Collection[str], run: Planned | None = None) -> Workload:
        workload = self.workload if run is None else self.workload.for_run(run)
        if READ_ONCE in speedups and self.gathered:
            return replace(workload, sources={**workload.sources, **self.gathered})
        return workload

    @contextmanager
    def _isolated(self, device: torch.device) -> Iterator[Recorder]:
        assert self.start is not None
        with (
            torch_settings(device, self.threads, self.workload.precision),
            self.start,
            Recorder() as recorder,
        ):
            yield recorder
        release_memory(device, self.is_large)


def release_memory(device: torch.device, is_large: bool) -> None:
    if is_large or device.type == "cuda":
        gc.collect()  # optimizers and graphs hold the last model in cycles
    if device.type == "cuda":
        torch.cuda.empty_cache()  # each graph had a pool of its own
