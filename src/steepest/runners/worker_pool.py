"""Decides whether jobs train in this process or in workers, and audits the workers against one plain run here."""

import logging
import math
import os
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from operator import call
from typing import NoReturn

import torch

from steepest.contenders.resolved import ResolvedOptimizer
from steepest.errors import SteepestError
from steepest.execution.devices import environment
from steepest.execution.jobs import Ended, Job, StudyAssignment
from steepest.execution.shipping import UnsendableError
from steepest.execution.site import Site
from steepest.identity.readings import file_states, files_in, still_holds
from steepest.identity.recorder import RunInputs
from steepest.records import UNTRAINED, Outcome, Planned
from steepest.runners.base import Finish
from steepest.torch_internals import process_hooks

logger = logging.getLogger(__name__)

WORKERS = "workers"
PLAIN = "fast=False"
START_SECONDS = 1.0  # A worker still needs so long to start when the checks are done.
MOST_SAMPLES = 3  # An audit is tried on so many runs.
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
    runs_left: int  # The whole runs that the study has left.
    run_seconds: float | None  # The time of a whole run, if that is known.
    sample: Job | None = None  # One plain run, by which to audit the workers.
    audit: Callable[[], Ended | None] | None = None  # Audits the other speed-ups, and may give the sample's plain run.

    @property
    def length(self) -> float:
        """The length of the longest run."""
        return max(run.length for job in self.jobs for run in job.runs)


class WorkerPool:
    """Trains the jobs of a `Task` or a `Function`.

    Args:
        site: Where the runs may train.
        speedups: The pool notes here why workers were not used, or "" if they were.
        reads: Files and folders that runs read unseen. The study stops if one is edited.
        only_if_asked: Whether runs go one at a time unless the user asks for workers.
    """

    def __init__(
        self,
        site: Site,
        speedups: dict[str, str],
        reads: Iterable[str | os.PathLike[str]] = (),
        only_if_asked: bool = False,
    ) -> None:
        self.site, self.speedups = site, speedups
        self.unsound: list[Planned] = []  # These samples did not train to their end, and so proved little.
        self._declared = files_in(reads)
        self._inputs = RunInputs(file_states(self._declared))
        # Code may change its behaviour late in a run, so the audit of a short run vouches for no whole run.
        self._audited_length = 0.0 if site.can_train_here else math.inf
        self._failed_in_worker: set[Planned] = set()
        self._made_once = cache(call)  # Workers are sent an assignment again unless it is the same object.
        self._refusal: str | None = None
        if site.executor is None:
            self._refusal = "workers=0" if site.fast else PLAIN
        elif only_if_asked and not site.is_asked_for:
            self._refusal = "runs go one at a time unless workers is given"
        elif not site.is_asked_for and site.executor.workers == 1:
            self._refusal = "there is room for only one"
        elif process_hooks() and site.can_train_here:
            self._refusal = "they would lack this process's global hooks"

    @property
    def workers(self) -> int:
        """How many jobs would train at once."""
        return 1 if self._refusal or self.site.executor is None else self.site.executor.workers

    def sample(self, runs: Sequence[Planned], optimizers: Mapping[str, ResolvedOptimizer]) -> Planned | None:
        """Choose one of the longest runs for an audit: one that should move its weights well, and yet not diverge."""

        def distance_from_ideal(run: Planned) -> float:
            lr, usual = run.settings.get("lr"), optimizers[run.name].usual_settings.get("lr")
            if isinstance(lr, float) and isinstance(usual, float) and min(lr, usual) > 0:
                # The ideal is 2.5 times the usual learning rate, and a tenth of that after each sample that failed.
                return abs(math.log10(lr / usual) - 0.4 + len(self.unsound))
            return 0.0

        longest = max(run.length for run in runs)
        untried = [run for run in runs if run.name != UNTRAINED and run.length == longest and run not in self.unsound]
        return min(untried, key=distance_from_ideal) if untried and len(self.unsound) < MOST_SAMPLES else None

    def train_round(self, due: Iterable[Planned], plan: Callable[[list[Planned]], Workplan], finish: Finish) -> None:
        """Train the runs that are `due`, and pass each job's outcomes to `finish`.

        `plan` makes jobs of the runs that are left. It is called again after each audit that fails.
        """
        waiting = dict.fromkeys(due)

        def note(runs: Sequence[Planned], outcomes: Sequence[Outcome]) -> None:
            for run in runs:
                del waiting[run]
            finish(runs, outcomes)

        while waiting:
            with suppress(AuditFailed):
                self._train(plan(list(waiting)), note)

    def do_one(self, here: StudyAssignment, for_workers: Callable[[], StudyAssignment], job: Job) -> Ended:
        """Do one job in this process, unless this machine lacks the device."""
        if self.site.can_train_here or self.site.executor is None:
            return here.do(job, self.site.device)
        results: list[Ended] = []
        self.site.executor.run(self._made_once(for_workers), deque([job]), lambda _, ended: results.append(ended))
        return results[0]

    def _train(self, plan: Workplan, finish: Finish) -> None:
        jobs = plan.jobs
        if why_not := self._refusal or self._why_not_audit(plan):
            if self._refusal or self.speedups.get(WORKERS) != "":
                self.speedups[WORKERS] = why_not
            if plan.audit is not None:
                plan.audit()
        else:
            jobs = [Job((run,)) for run in self._train_in_workers(plan, finish)]
        for job in jobs:
            self._train_here(plan.here, job, finish)

    def _why_not_audit(self, plan: Workplan) -> str | None:
        """Return why the workers need an audit that would not pay. This reads a clock, but changes no result."""
        if plan.length <= self._audited_length:
            return None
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
        if self._needs_plain_runs(job, ended):
            for run in job.runs:
                self._train_here(here, Job((run,)), finish)
        else:
            self._finish(job, ended, finish)

    def _train_in_workers(self, plan: Workplan, finish: Finish) -> list[Planned]:
        """Train the jobs, while an audit that is due runs here. Return the runs that must be trained here instead."""
        length = plan.length
        sample = plan.sample if length > self._audited_length else None
        jobs: deque[Job] = deque([sample] if sample else [])
        left: list[Planned] = []
        twin = None  # This job of the round is served by the audit's plain run.
        for job in plan.jobs:
            if self._failed_in_worker.issuperset(job.runs):  # The worker may have been at fault.
                left += job.runs
            elif sample and job.runs == sample.runs and not (job.speedups or plan.audit):
                twin = job
            else:
                jobs.append(job)
        reference = Ended([])
        unconfirmed: deque[tuple[Job, Ended]] = deque()  # These wait until the workers have passed their audit.

        def audit_here() -> None:
            nonlocal reference
            audited = plan.audit() if plan.audit else None
            if sample is not None:
                reference = audited or plan.here.do(sample, self.site.device)
            if twin is not None:
                self._finish(twin, reference, finish)

        def receive(job: Job, ended: Ended) -> None:
            if job is sample:
                self._judge_audit(job.runs[0], reference, ended)
            elif ended.is_lost:  # A run that kills its process must never train in this one.
                unconfirmed.append((job, ended))
            elif not self._needs_plain_runs(job, ended):
                if _error(ended) and self.site.can_train_here:
                    self._failed_in_worker.update(job.runs)
                for outcome in ended.outcomes:
                    outcome.ways.append(WORKERS)
                unconfirmed.append((job, ended))
            elif self.site.can_train_here:  # Workers may have been sent only the data that was read once.
                left.extend(job.runs)
            else:
                jobs.extend(replace(job, runs=(run,), speedups=frozenset()) for run in job.runs)
            while unconfirmed and length <= self._audited_length:
                self.speedups[WORKERS] = ""
                self._finish(*unconfirmed.popleft(), finish)

        if jobs and self.site.executor is not None:
            try:
                self.site.executor.run(self._made_once(plan.for_workers), jobs, receive, audit_here)
            except UnsendableError as error:
                self._refuse(str(error))
        return left

    def _needs_plain_runs(self, job: Job, ended: Ended) -> bool:
        """Tell whether a job failed with speed-ups. They must not change a result, so their error is not the run's."""
        if not job.speedups or not (error := _error(ended)):
            return False
        for speedup in job.speedups:
            logger.info("Training %d run(s) again without %s, after %s", len(job.runs), speedup, error)
            self.speedups[f"{speedup}, in some runs"] = f"they raised {error}, and were trained again without"
        return True

    def _finish(self, job: Job, ended: Ended, finish: Finish) -> None:
        """Hand over a job's outcomes, unless something that the study reads has been edited since it began."""
        self._inputs.add(ended.inputs)
        self._inputs.add(RunInputs(fetched=file_states(self._declared)))
        finish(job.runs, ended.outcomes)

    def _judge_audit(self, sample: Planned, here: Ended, there: Ended) -> None:
        """Trust the workers if one has repeated the plain run. Otherwise raise AuditFailed."""
        if here.inputs.rereads:
            self._refuse("a run reads a file that it has written, which a run beside it would overwrite")
        if _error(there) and not _error(here):
            self._refuse(f"a run that trains here fails in a worker, with {_error(there)}")
        if not still_holds(there.outcomes[0].reading):  # Its runs could never be reused.
            self._refuse("a run finds other files or variables in a worker than in this process")
        device = self.site.device
        is_exact = device.type == "cpu" and environment(device).items() <= self.site.environment.items()
        if not _agree(here, there, is_exact):
            self._refuse("a run's numbers differ in a worker, which lacks something that the script has set up")
        if here.outcomes[0].status not in ("ok", "undefined"):
            self.unsound.append(sample)
            raise AuditFailed
        self._audited_length = sample.length

    def _refuse(self, reason: str) -> NoReturn:
        if not self.site.can_train_here:
            raise SteepestError(reason)
        self._refusal = reason.rstrip(".")
        logger.info("Training in this process, and not in workers: %s.", self._refusal)
        raise AuditFailed


def _error(ended: Ended) -> str | None:
    """Return the last line of a failed job's traceback, or None if no run failed."""
    errors = (outcome.error or "an error" for outcome in ended.outcomes if outcome.status == "failed")
    return next((error.strip().splitlines()[-1][:200] for error in errors), None)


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
