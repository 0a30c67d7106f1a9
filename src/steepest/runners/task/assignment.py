"""All that it takes to do a task's jobs, here or in a worker."""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from steepest.contenders.recipe import Recipe
from steepest.execution.jobs import Ended, Job
from steepest.execution.torch_settings import Arithmetic, torch_settings
from steepest.identity.watcher import Watcher
from steepest.isolation.snapshot import Snapshot
from steepest.records import UNTRAINED, Outcome
from steepest.runners.task import loop
from steepest.runners.task.checks.optimizer import probe
from steepest.runners.task.fast.audit import audit
from steepest.runners.task.fast.ways import READ_ONCE
from steepest.runners.task.precision import HALVES
from steepest.runners.task.workload import PROBE_SEED, Repeat, Workload
from steepest.tasks.sources import Columns, Examples, Source, leaves, map_leaves

DATA_CHANGED = "training changes something that the data set reads"


@dataclass(frozen=True)
class Assignment:
    workload: Workload
    recipes: Mapping[str, Recipe]
    gathered: Mapping[str, Source]  # the data sets that can be read once, in tensors
    probes: Mapping[str, dict[str, Any]]  # settings for each optimizer that is the user's own code
    threads: int
    is_large: bool
    arithmetic: Arithmetic = field(default_factory=Arithmetic.current)
    start: Snapshot | None = None
    shared: Sequence[Any] = ()  # by the task's code and the data sets that can be read once

    def for_workers(self, reads_once: bool | None) -> "Assignment":
        """With None, they get the data in both forms, to audit the one against the other."""
        if reads_once is None:
            return replace(self, start=None)
        return replace(self, workload=self._workload({READ_ONCE} if reads_once else set()), gathered={}, start=None)

    def arrive(self, device: torch.device) -> "Assignment":
        self.arithmetic.adopt()
        return replace(self, start=Snapshot(*self.workload.state, self.recipes)).resident_on(device)

    def resident_on(self, device: torch.device) -> "Assignment":
        """With tensors of data moved to a GPU once, if they take under a quarter of what is free there."""
        if device.type != "cuda":
            return self
        start = self.start
        assert start is not None

        def moved(source: Source) -> Source:
            if not (isinstance(source, Examples) and isinstance(source.store, Columns)):
                return source
            columns = leaves(source.store)
            if any(map(start.arrays.holds, columns)):  # the user's code may change them as it trains
                return source
            fits = sum(column.nbytes for column in columns) < torch.cuda.mem_get_info(device)[0] / 4
            return replace(source, store=map_leaves(lambda column: column.to(device), source.store)) if fits else source

        sources, gathered = ({k: moved(v) for k, v in each.items()} for each in (self.workload.sources, self.gathered))
        return replace(self, workload=replace(self.workload, sources=sources), gathered=gathered)

    def do(self, job: Job, device: torch.device) -> Ended:
        assert self.start is not None
        if job.is_audited and job.ways:
            return self._audit(job, device)
        first, trace, was_known = job.runs[0], list[float](), self.start.data_changes
        with self._isolated(device) as watcher:
            repeat = Repeat(self._workload(job.ways, first.steps), first.seed, device)
            if first.name == UNTRAINED:
                outcomes = [loop.untrained(repeat)]
            else:
                settings = [(self.recipes[run.name], run.settings) for run in job.runs]
                outcomes = loop.train(
                    repeat, settings, first.is_tested, job.ways, trace if job.is_audited else None, job.keeps_weights
                )
        if self.start.data_changes and not was_known:  # scoring may have changed what its snapshots skipped
            return self.do(job, device)
        if READ_ONCE in job.ways and self.start.has_put_back(self.shared):
            outcomes = [Outcome("failed", error=f"SteepestError: {DATA_CHANGED}") for _ in outcomes]
        reading = watcher.reading
        for outcome in outcomes:
            outcome.ways, outcome.reading = sorted(job.ways), reading
        return Ended(outcomes, self._probe_numbers(device) + trace if job.is_audited else [], watcher.rereads)

    def _audit(self, job: Job, device: torch.device) -> Ended:
        """Its runs are all the same one. The outcome is the plain run's, and so is the trace if it can be trusted."""
        assert self.start is not None
        run, was_known, is_halved = job.runs[0], self.start.data_changes, self.workload.precision in HALVES
        setting = self.recipes[run.name], run.settings

        def training(ways: frozenset[str], size: int) -> loop.Training:
            # What a way does to the user's code shows best where there is least rounding.
            workload = self._workload(ways, run.steps)
            workload = replace(workload, precision="fp32") if is_halved else workload
            return loop.Training(Repeat(workload, run.seed, device), [setting] * size, ways)

        with self._isolated(device) as watcher:
            plain, fast = partial(training, frozenset(), 1), partial(training, job.ways, len(job.runs))
            finding = audit(plain, fast, job.ways, self.start, run.is_tested)
            if READ_ONCE in job.ways and self.start.has_put_back(self.shared):
                finding.objection = DATA_CHANGED
        if self.start.data_changes and not was_known:
            return self._audit(job, device)
        outcome = finding.outcome or Outcome("failed")
        trace = self._probe_numbers(device) + finding.trace if outcome.status == "ok" and not is_halved else []
        return Ended([outcome], trace, watcher.rereads, finding.objection)

    def _probe_numbers(self, device: torch.device) -> list[float]:
        """The audited run has one optimizer, and the others too may depend on something that a worker lacks."""
        numbers = []
        for name, settings in self.probes.items():
            with self._isolated(device):
                numbers += probe(self.recipes[name], settings, Repeat(self.workload, PROBE_SEED, device))[1]
        return numbers

    def _workload(self, ways: Any, steps: int | None = None) -> Workload:
        workload = self.workload if steps in (None, self.workload.steps) else replace(self.workload, steps=steps or 0)
        if READ_ONCE in ways and self.gathered:
            return replace(workload, sources={**workload.sources, **self.gathered})
        return workload

    @contextmanager
    def _isolated(self, device: torch.device) -> Iterator[Watcher]:
        assert self.start is not None
        with (
            torch_settings(device, self.threads, self.workload.precision),
            self.start,
            Watcher(self.start.add) as watcher,
        ):
            yield watcher
        release_memory(device, self.is_large)


def release_memory(device: torch.device, is_large: bool) -> None:
    if is_large or device.type == "cuda":
        gc.collect()  # optimizers and graphs hold the last model in cycles
    if device.type == "cuda":
        torch.cuda.empty_cache()  # each graph had a pool of its own
