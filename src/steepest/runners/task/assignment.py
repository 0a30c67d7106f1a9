"""All that it takes to do a task's jobs, in this process or in a worker."""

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
from steepest.records import UNTRAINED, Outcome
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
    gathered: Mapping[str, Source]  # The data sets that can be read once, as tensors.
    shared: Sequence[Any]  # The objects that both the task's code and those data sets can reach.
    probes: Mapping[str, dict[str, Any]]  # Usual settings for each optimizer that is the user's own code.
    threads: int
    is_large: bool
    start: StateSnapshot
    arithmetic: Arithmetic = field(default_factory=Arithmetic.current)

    def for_workers(self, reads_once: bool | None) -> "TaskAssignment":
        """Return a copy to send, with the data in one form. With None it has both, for an audit in a worker."""
        workload = self._workload({READ_ONCE} if reads_once else ())
        gathered = self.gathered if reads_once is None else {}
        return replace(self, workload=workload, gathered=gathered, start=StateSnapshot())

    def arrive(self, device: torch.device) -> "TaskAssignment":
        """Return the assignment as it is used in a worker that has just unpickled it."""
        self.arithmetic.adopt()
        return replace(self, start=StateSnapshot(*self.workload.state, self.recipes)).resident_on(device)

    def resident_on(self, device: torch.device) -> "TaskAssignment":
        """Return a copy whose tensors of data are on the GPU, if they take under a quarter of its free memory."""

        def moved(source: Source) -> Source:
            if device.type != "cuda" or not (isinstance(source, Examples) and isinstance(source.store, TensorColumns)):
                return source
            columns = leaves(source.store)
            if self.start.arrays.holds_any(columns):  # The user's code may change them as it trains.
                return source
            fits = sum(column.nbytes for column in columns) < torch.cuda.mem_get_info(device)[0] / 4
            return replace(source, store=map_leaves(lambda column: column.to(device), source.store)) if fits else source

        sources = {split: moved(source) for split, source in self.workload.sources.items()}
        gathered = {split: moved(source) for split, source in self.gathered.items()}
        return replace(self, workload=replace(self.workload, sources=sources), gathered=gathered)

    def do(self, job: Job, device: torch.device) -> Ended:
        """Train a job's runs, or audit its speed-ups, and put the user's objects back afterwards."""
        knew_of_changes = self.start.data_changes
        with self._isolated(device) as recorder:
            ended = self._audit(job, device) if job.is_audited and job.speedups else self._train(job, device)
        if self.start.data_changes and not knew_of_changes:  # Scoring may have changed what its snapshots skipped.
            return self.do(job, device)
        if READ_ONCE in job.speedups and self.start.has_put_back(self.shared):
            failures = [Outcome("failed", error=f"SteepestError: {DATA_CHANGED}") for _ in job.runs]
            ended = Ended(failures, objection=DATA_CHANGED)
        ended.inputs, reading = recorder.inputs, recorder.inputs.reading
        for outcome in ended.outcomes:
            outcome.ways, outcome.reading = sorted(job.speedups), reading
        if ended.trace:  # The audited run has one optimizer, and the others too may need what a worker lacks.
            for name, settings in self.probes.items():
                with self._isolated(device):
                    ended.trace[:0] = probe(self.recipes[name], settings, Repeat(self.workload, PROBE_SEED, device))[1]
        return ended

    def try_stack(self, device: torch.device) -> str:
        """Take one stacked step. Return what stands in the way of stacks, or ""."""
        with self._isolated(device):
            return try_stack(Repeat(self.workload, PROBE_SEED, device))

    def _train(self, job: Job, device: torch.device) -> Ended:
        first, losses = job.runs[0], list[float]()
        repeat = Repeat(self._workload(job.speedups).for_run(first), first.seed, device)
        if first.name == UNTRAINED:
            return Ended([loop.untrained(repeat)])
        settings = [(self.recipes[run.name], run.settings) for run in job.runs]
        trace = losses if job.is_audited else None
        return Ended(loop.train(repeat, settings, first.is_tested, job.speedups, trace, job.keeps_weights), losses)

    def _audit(self, job: Job, device: torch.device) -> Ended:
        """Audit the job's run. Return its plain outcome, with its losses if a worker can repeat them."""
        run, precision = job.runs[0], self.workload.precision
        # Lanes run the plain loop's own kernels, so they are audited in the precision that trains. The others use
        # other kernels, whose rounding in half precision would hide what they do to the user's code.
        if precision in HALVES and LANES not in job.speedups:
            precision = "fp32"

        def training(speedups: Collection[str], size: int) -> loop.Training:
            repeat = Repeat(replace(self._workload(speedups).for_run(run), precision=precision), run.seed, device)
            return loop.Training(repeat, [(self.recipes[run.name], run.settings)] * size, speedups)

        plain, fast = partial(training, (), 1), partial(training, job.speedups, len(job.runs))
        ended = audit(plain, fast, tolerance_for(job.speedups, precision), self.start, run.is_tested)
        is_repeatable = ended.outcomes[0].status == "ok" and precision == self.workload.precision
        return ended if is_repeatable else replace(ended, trace=[])

    def _workload(self, speedups: Collection[str]) -> Workload:
        if READ_ONCE in speedups and self.gathered:
            return replace(self.workload, sources={**self.workload.sources, **self.gathered})
        return self.workload

    @contextmanager
    def _isolated(self, device: torch.device) -> Iterator[Recorder]:
        with torch_settings(device, self.threads, self.workload.precision), self.start, Recorder() as recorder:
            yield recorder
        release_memory(device, self.is_large)


def release_memory(device: torch.device, is_large: bool) -> None:
    """Free the last model, which optimizers and CUDA graphs hold in reference cycles, unless it is small."""
    if is_large or device.type == "cuda":
        gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()  # Each CUDA graph had a memory pool of its own.
