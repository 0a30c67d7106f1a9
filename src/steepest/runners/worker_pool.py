"""Decides whether jobs train in this process or in workers, and audits the workers against one plain run here."""

import logging
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from steepest.contenders.resolved import ResolvedOptimizer
from steepest.errors import SteepestError
from steepest.execution.devices import environment
from steepest.execution.dispatch import dispatch
from steepest.execution.jobs import Ended, Job, StudyAssignment
from steepest.execution.shipping import UnsendableError
from steepest.execution.site import Site
from steepest.identity.readings import file_states, files_in, still_holds
from steepest.identity.recorder import RunInputs
from steepest.records import UNTRAINED, Planned
from steepest.runners.base import Finish
from steepest.torch_internals import process_hooks

logger = logging.getLogger(__name__)

WORKERS = "workers"
PLAIN = "fast=False"
START_SECONDS = 1.0  # what a worker still needs to start when the checks are done
MOST_SAMPLES = 3  # runs on which an audit is tried
# On one processor a worker's numbers are this process's. Elsewhere rounding differs, and then grows by degrees.
EXACT, ROUNDED, GROWTH = 1e-6, 5e-3, 10


class AuditFailed(Exception):
    """An audit has failed, or must be tried on another run. What trained meanwhile is dropped, and planned again."""


@dataclass(frozen=True)
class Workplan:
    """The jobs of one round, with what it takes to train and audit them."""

    here: StudyAssignment
    for_workers: Callable[[], StudyAssignment]
    jobs: Sequence[Job]
    runs_left: int  # in the study, counted in whole runs
    run_seconds: float | None  # for a whole run, if that is known
    sample: Job | None = None  # one plain run, by which to audit the workers
    audit: Callable[[], Ended | None] | None = None  # audits the other speed-ups; it may give the sample's plain run

    @property
    def length(self) -> float:
        """The length of its longest run."""
        return max(run.length for job in self.jobs for run in job.runs)


class WorkerPool:
    """Trains a runner's jobs. It notes in `speedups` why workers were not used, or "" if they were."""

    def __init__(
        self,
        site: Site,
        speedups: dict[str, str],
        reads: Iterable[str | os.PathLike[str]] = (),
        only_if_asked: bool = False,
    ) -> None:
        self.declared = files_in(reads)
        self.inputs = RunInputs(file_states(self.declared))
        self.site, self.speedups = site, speedups
        # Code may change its behaviour late in a run, so the audit of a short run vouches for no whole run.
        self.audited_length = 0.0 if site.can_train_here else math.inf
        self.refusal: str | None = None
        self.unsound: list[Planned] = []  # samples that did not train to their end, and so proved little
        self.failed_in_worker: set[Planned] = set()
        self.assigned: object = None
        if site.executor is None:
            self.refusal = "workers=0" if site.fast else PLAIN
        elif only_if_asked and not site.is_asked_for:
            self.refusal = "runs go one at a time unless workers is given"
        elif not site.is_asked_for and site.executor.workers == 1:
            self.refusal = "there is room for only one"
        elif process_hooks() and site.can_train_here:
            self.refusal = "they would lack this process's global hooks"

    @property
    def workers(self) -> int:
        return 1 if self.refusal or self.site.executor is None else self.site.executor.workers

    def sample(self, runs: Sequence[Planned], entrants: Mapping[str, ResolvedOptimizer]) -> Planned | None:
        """Choose one of the longest runs for an audit: one that should move its weights well, and yet not diverge."""

        def oddness(run: Planned) -> float:
            lr, usual = run.settings.get("lr"), entrants[run.name].usual_settings.get("lr")
            if isinstance(lr, float) and isinstance(usual, float) and min(lr, usual) > 0:
                return abs(math.log10(lr / usual) - 0.4 + len(self.unsound))
            return 0.0

        longest = max(run.length for run in runs)
        untried = [run for run in runs if run.name != UNTRAINED and run.length == longest and run not in self.unsound]
        return min(untried, key=oddness) if untried and len(self.unsound) < MOST_SAMPLES else None

    def train(self, plan: Workplan, finish: Finish) -> None:
        """Train the jobs, and pass each one's outcomes to `finish`. Raises AuditFailed if they need a new plan."""
        why_not = self.refusal or (None if plan.length <= self.audited_length else self._why_not_audit(plan))
        if why_not is None:
            self._train_in_workers(plan, finish)
            return
        if self.refusal or self.speedups.get(WORKERS) != "":
            self.speedups[WORKERS] = why_not
        if plan.audit is not None:
            plan.audit()
        for job in plan.jobs:
            self._train_here(plan.here, job, finish)

    def do_one(self, here: StudyAssignment, for_workers: Callable[[], StudyAssignment], job: Job) -> Ended:
        """Do one job in this process, unless this machine lacks the device."""
        if self.site.can_train_here:
            return here.do(job, self.site.device)
        assert self.site.executor is not None
        self._assign(for_workers)
        results: list[Ended] = []

        def keep(_: Job, ended: Ended) -> None:
            results.append(ended)

        dispatch(deque([job]), self.site.executor, keep, keep)
        return results[0]

    def _assign(self, for_workers: Callable[[], StudyAssignment]) -> None:
        assert self.site.executor is not None
        try:
            if self.assigned is not for_workers:
                self.site.executor.assign(for_workers())
                self.assigned = for_workers
        except SteepestError as error:
            self._refuse(str(error))

    def _why_not_audit(self, plan: Workplan) -> str | None:
        """Why an audit of the workers would not pay now. This reads a clock, but workers change no result."""
        if plan.sample is None:
            return "no run trained soundly to its end, so they could not be audited"
        if self.site.is_asked_for:
            return None if plan.runs_left > 1 else "one run is left, which their audit would train"
        spared = plan.runs_left - math.ceil((plan.runs_left + 1) / self.workers)
        if spared < 1 or (plan.run_seconds is not None and spared * plan.run_seconds < START_SECONDS):
            return "starting and auditing them would take longer than they save"
        return None

    def _train_here(self, here: StudyAssignment, job: Job, finish: Finish) -> None:
        try:
            ended = here.do(job, self.site.device)
        except torch.AcceleratorError as error:
            raise SteepestError(
                f"A run of {job.runs[0].name} has left the device unusable in this process, as when a loss asserts "
                f"on a diverged model's outputs: {str(error).strip().splitlines()[0]}. The finished runs are stored. "
                "Start again with workers=1, so that such a run ends only its worker."
            ) from error
        if job.speedups and _has_failed(ended):
            self._note_fallback(job, ended)
            for run in job.runs:
                self._train_here(here, Job((run,)), finish)
        else:
            self._finish(job, ended, finish)

    def _finish(self, job: Job, ended: Ended, finish: Finish) -> None:
        """Hand over a job's outcomes, unless something that the study reads has been edited since it began."""
        self.inputs.add(ended.inputs)
        self.inputs.add(RunInputs(fetched=file_states(self.declared)))
        finish(job.runs, ended.outcomes)

    def _note_fallback(self, job: Job, ended: Ended) -> None:
        """A speed-up must not change a result, so its error is not the run's."""
        for speedup in job.speedups:
            logger.info("Training %d run(s) again without %s, after %s", len(job.runs), speedup, _last_line(ended))
            reason = f"they raised {_last_line(ended)}, and were trained again without"
            self.speedups[f"{speedup}, in some runs"] = reason

    def _train_in_workers(self, plan: Workplan, finish: Finish) -> None:
        executor, sample = self.site.executor, None if plan.length <= self.audited_length else plan.sample
        assert executor is not None
        # When the driver retries a run that failed in a worker, it trains here, in case the worker was at fault.
        local = [job for job in plan.jobs if self.failed_in_worker.issuperset(job.runs)]
        jobs = deque(job for job in plan.jobs if job not in local)
        # The audit's plain run counts as a run of the round, unless that run is to use a speed-up.
        twin = next(
            (job for job in jobs if sample and job.runs == sample.runs and not (job.speedups or plan.audit)), None
        )
        if twin is not None:
            jobs.remove(twin)
        if sample is not None:
            jobs.appendleft(sample)
        plain: list[Ended] = []
        unconfirmed: deque[tuple[Job, Ended]] = deque()

        def audit_here() -> None:
            ended = plan.audit() if plan.audit else None
            if sample is not None:
                plain.append(ended or plan.here.do(sample, self.site.device))
                if twin is not None:
                    self._finish(twin, plain[0], finish)

        def receive(job: Job, ended: Ended, is_lost: bool = False) -> None:
            if job is sample:
                self._compare(job.runs[0], plain[0], ended)
            elif is_lost:  # a run that kills its process must never train in this one
                unconfirmed.append((job, ended))
            elif job.speedups and _has_failed(ended):
                self._note_fallback(job, ended)
                alone = [replace(job, runs=(run,), speedups=frozenset()) for run in job.runs]
                # Workers may have been sent only the data that was read once, so they cannot train these plainly.
                (local if self.site.can_train_here else jobs).extend(alone)
            else:
                if _has_failed(ended) and self.site.can_train_here:
                    self.failed_in_worker.update(job.runs)
                for outcome in ended.outcomes:
                    outcome.ways.append(WORKERS)
                unconfirmed.append((job, ended))
            while unconfirmed and plan.length <= self.audited_length:
                self.speedups[WORKERS] = ""
                job, ended = unconfirmed.popleft()
                self._finish(job, ended, finish)

        if jobs:
            self._assign(plan.for_workers)
            try:
                dispatch(jobs, executor, receive, lambda job, ended: receive(job, ended, is_lost=True), [audit_here])
            except UnsendableError as error:
                self._refuse(str(error))
        for job in local:
            self._train_here(plan.here, Job(job.runs), finish)

    def _compare(self, sample: Planned, here: Ended, there: Ended) -> None:
        """Trust the workers if one has repeated the plain run. Otherwise raise AuditFailed."""
        if here.inputs.rereads:
            self._refuse("a run reads a file that it has written, which a run beside it would overwrite")
        if _has_failed(there) and not _has_failed(here):
            self._refuse(f"a run that trains here fails in a worker, with {_last_line(there)}")
        if not still_holds(there.outcomes[0].reading):  # its runs could never be reused
            self._refuse("a run finds other files or variables in a worker than in this process")
        device = self.site.device
        is_exact = device.type == "cpu" and environment(device).items() <= self.site.environment.items()
        if not _agree(here, there, is_exact):
            self._refuse("a run's numbers differ in a worker, which lacks something that the script has set up")
        if here.outcomes[0].status not in ("ok", "undefined"):
            self.unsound.append(sample)
            raise AuditFailed
        self.audited_length = sample.length

    def _refuse(self, reason: str) -> None:
        if not self.site.can_train_here:
            raise SteepestError(reason)
        self.refusal = reason.rstrip(".")
        logger.info("Training in this process, and not in workers: %s.", self.refusal)
        raise AuditFailed


def _has_failed(ended: Ended) -> bool:
    return any(outcome.status == "failed" for outcome in ended.outcomes)


def _last_line(ended: Ended) -> str:
    return next(outcome.error for outcome in ended.outcomes if outcome.error).strip().splitlines()[-1][:200]


def _agree(here: Ended, there: Ended, is_exact: bool) -> bool:
    ours, theirs = here.outcomes[0], there.outcomes[0]
    pairs = list(zip(here.trace, there.trace, strict=False))
    if is_exact:
        if (ours.status, len(here.trace)) != (theirs.status, len(there.trace)):
            return False
        pairs += [(ours.val or 0, theirs.val or 0), (ours.test or 0, theirs.test or 0)]
    drift = 0.0
    for a, b in pairs:
        gap = abs(a - b) / max(abs(a), abs(b)) if a != b and math.isfinite(a) else 0.0
        if not gap <= (EXACT if is_exact else ROUNDED + GROWTH * drift):
            return False
        drift = max(drift, gap)
    return True
