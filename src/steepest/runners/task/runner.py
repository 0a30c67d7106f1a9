"""Turns a round's runs into jobs, with whichever speed-ups pay and pass their audit."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

from steepest.contenders.contender import Contender
from steepest.contenders.tuning import Tuning
from steepest.errors import SteepestError
from steepest.execution.jobs import Ended, Job
from steepest.execution.site import Site
from steepest.isolation.overlap import keep_writes_of
from steepest.records import UNTRAINED, Outcome, Planned
from steepest.runners.base import Extent, Finish, StudyContext
from steepest.runners.task.checks.preflight import Preflight
from steepest.runners.task.loop import WEIGHTS
from steepest.runners.task.speedups.choice import FEWEST_RUNS, LANES, MIN_STACK, READ_ONCE, STACKS, TOGETHER_COST
from steepest.runners.worker_pool import PLAIN, AuditFailed, WorkerPool, Workplan
from steepest.tasks.task import Task

logger = logging.getLogger(__name__)

LEAST_PATIENCE = 20.0  # A worker counts as hung after so many seconds without a step.
SLOW_STEPS = 100  # The wait is also this many of the slowest probe steps, and a tenth as many scorings.
_TOO_FEW_RUNS = "its audit would cost more than it saves in so few runs"


class TaskRunner:
    """Checks a `Task`, and trains its runs."""

    def __init__(
        self, task: Task, contenders: Sequence[Contender], tuning: Tuning, site: Site, context: StudyContext
    ) -> None:
        began = time.monotonic()
        self.site, self.checks = site, Preflight(task, contenders, tuning, site)
        # A worker must import, compile and fill caches too, which was done before the probe steps were timed.
        self.least_patience = max(LEAST_PATIENCE, 2 * (time.monotonic() - began))
        self.subject, self.fit, self.here = self.checks.subject, self.checks.fit, self.checks.assignment
        keep_writes_of(context.callbacks, self.here.start)
        self.pool = WorkerPool(site, self.subject.facts.ways, task.reads)
        self.has_trained = False

        # These two give the reason why a speed-up is not used: in the whole study, and in this round.
        self.refused = {name: why if site.fast else PLAIN for name, why in self.fit.obstacles.items()}
        self.refused = {name: why for name, why in self.refused.items() if why}
        self.unauditable: dict[str, str] = {}
        self.passed: dict[frozenset[str], float] = {}  # Each combination has passed its audit on a run this long.
        self.try_stack = cache(partial(self.here.try_stack, site.device))

        # What workers are sent depends on whether the data is read once.
        self.for_workers = {reads_once: partial(self.here.for_workers, reads_once) for reads_once in (False, True)}
        if not site.can_train_here:
            self.for_workers = dict.fromkeys(self.for_workers, partial(self.here.for_workers, None))

    @property
    def workers(self) -> int:
        """How many jobs would train at once."""
        if not self.has_trained:  # Later the workers hold memory themselves, which would seem to leave no room.
            self.site.size_for(self.fit.job_bytes)
        return self.pool.workers

    def seconds(self, runs: Sequence[Planned]) -> float:
        """Estimate the time that one worker needs for a round."""
        speedups = frozenset(self.fit.obstacles.keys() - self.refused.keys())
        if self._stacked_runs(runs) < FEWEST_RUNS[STACKS]:
            speedups -= {STACKS}
        return sum(self._seconds(run, job.speedups) for job in self._jobs(runs, speedups) for run in job.runs)

    def train(self, runs: Sequence[Planned], due: Collection[Planned], extent: Extent, finish: Finish) -> None:
        """Train the runs of a round that are `due`, and pass their outcomes to `finish`."""
        if not self.has_trained:
            self.site.size_for(self.fit.job_bytes)
            self.here, self.has_trained = self.here.resident_on(self.site.device), True

        def note_speedups(ended: Sequence[Planned], outcomes: Sequence[Outcome]) -> None:
            self.subject.facts.ways.update({speedup: "" for outcome in outcomes for speedup in outcome.ways})
            finish(ended, outcomes)

        self.unauditable = {}
        self.pool.train_round(due, partial(self._plan, runs, extent), note_speedups)

    def weights(self, run: Planned) -> bytes:
        """Train a run once more, with no speed-up, and return the saved `state_dict`."""
        (outcome,) = self.pool.do_one(self.here, self.for_workers[False], Job((run,), keeps_weights=True)).outcomes
        if outcome.status != "ok":
            raise SteepestError(
                f"Training {run.name} again for its weights ended as {outcome.status}. {outcome.error or ''}"
            )
        return outcome.artifacts[WEIGHTS]

    def _plan(self, runs: Sequence[Planned], extent: Extent, waiting: list[Planned]) -> Workplan:
        speedups, due = self._choose_speedups(runs, extent), set(waiting)
        # Stacks are cut from the whole round, so an interruption cannot change which runs train together.
        jobs = [replace(job, runs=tuple(run for run in job.runs if run in due)) for job in self._jobs(runs, speedups)]
        jobs = [job for job in jobs if job.runs]
        sample = self.pool.sample(waiting, self.subject.optimizers)
        return Workplan(
            self.here,
            self.for_workers[READ_ONCE in speedups],
            jobs,
            extent.left,
            sum(self._seconds(run, job.speedups) for job in jobs for run in job.runs) / sum(run.length for run in due),
            Job((sample,), is_audited=True, patience=self._patience(sample)) if sample else None,
            partial(self._audit_jobs, jobs, sample) if any(map(self._needs_audit, jobs)) else None,
        )

    def _choose_speedups(self, runs: Sequence[Planned], extent: Extent) -> frozenset[str]:
        """Return the speed-ups that should earn back their audit, and note why the others are not used."""
        served = dict.fromkeys(self.fit.obstacles, extent.total)
        served[STACKS] = self._stacked_runs(runs)  # Only a wide round fills stacks, however many runs the study has.
        why_not = {speedup: _TOO_FEW_RUNS for speedup, count in served.items() if count < FEWEST_RUNS[speedup]}
        if served[STACKS] == 0:
            why_not[STACKS] = f"under {MIN_STACK} runs of torch's or steepest's optimizers share a seed"
        why_not |= self.unauditable | self.refused

        # Reading the data once may need an audit of its own. It changes no number, so the clock can decide.
        needs_own_audit = served.keys() - why_not.keys() == {READ_ONCE} and READ_ONCE not in set().union(*self.passed)
        if needs_own_audit and extent.total * self.checks.reading_share < FEWEST_RUNS[READ_ONCE]:
            why_not[READ_ONCE] = _TOO_FEW_RUNS

        for speedup, why in why_not.items():
            if self.subject.facts.ways.get(speedup) not in ("", why):
                logger.info("Not using %s: %s.", speedup, why)
                self.subject.facts.ways[speedup] = why
        return frozenset(served.keys() - why_not.keys())

    def _stacked_runs(self, runs: Sequence[Planned]) -> int:
        """Count the runs that stacks would take. One stacked step is tried before a forecast counts on them."""
        if STACKS in self.refused:
            return 0
        count = sum(len(job.runs) for job in self._jobs(runs, frozenset({STACKS})) if STACKS in job.speedups)
        if count >= FEWEST_RUNS[STACKS] and self.site.can_train_here and (objection := self.try_stack()):
            self.refused[STACKS] = objection
            return 0
        return count

    def _jobs(self, runs: Sequence[Planned], speedups: frozenset[str]) -> Iterator[Job]:
        """Group the runs by seed, in stacks or lanes of even size. A repeat's untrained model is scored first."""
        for_single_runs = speedups - {STACKS, LANES}
        by_seed = defaultdict(list)
        for run in runs:
            by_seed[run.seed, run.is_tested, run.length, self.here.workload.steps_of(run)].append(run)
        for alike in by_seed.values():
            yield from (Job((run,), speedups & {READ_ONCE}) for run in alike if run.name == UNTRAINED)
            left = [run for run in alike if run.name != UNTRAINED]
            for speedup, fewest, most in (STACKS, MIN_STACK, self.fit.stack), (LANES, 1, self.fit.lanes):
                together = [run for run in left if run.name in self.checks.optimizers_for[speedup]]
                if speedup in speedups and len(together) >= fewest:
                    left = [run for run in left if run.name not in self.checks.optimizers_for[speedup]]
                    count = math.ceil(len(together) / most)
                    for index in range(count):
                        group = together[len(together) * index // count : len(together) * (index + 1) // count]
                        yield Job(tuple(group), for_single_runs | {speedup}, patience=self._patience(*group))
            yield from (Job((run,), for_single_runs, patience=self._patience(run)) for run in left)

    def _seconds(self, run: Planned, speedups: Collection[str] = ()) -> float:
        if run.name == UNTRAINED:
            return self.checks.longest_pause
        share = min((TOGETHER_COST.get(speedup, 1) for speedup in speedups), default=1)
        optimizer_step = self.subject.optimizers[run.name].facts.step_seconds or 0
        return self.here.workload.steps_of(run) * (optimizer_step + share * self.checks.step_seconds)

    def _patience(self, *runs: Planned) -> float:
        step = self.checks.step_seconds + max(self.checks.slowest_steps[run.name] for run in runs)
        pause = self.checks.longest_pause
        return max(self.least_patience, SLOW_STEPS * step, SLOW_STEPS / 10 * pause, *map(self._seconds, runs))

    def _needs_audit(self, job: Job) -> bool:
        """Code may change its behaviour late in a run, so the audit of a short run vouches for no longer one."""
        vouched = (length for speedups, length in self.passed.items() if job.speedups <= speedups)
        return bool(job.speedups) and job.runs[0].length > max(vouched, default=0)

    def _audit_jobs(self, jobs: Sequence[Job], workers_sample: Planned | None) -> Ended | None:
        """Audit each combination of speed-ups, the largest first. Return the plain run that workers are to repeat."""
        plain_run = None
        for job in sorted(jobs, key=lambda job: -len(job.speedups)):
            if self._needs_audit(job):
                runs = [run for other in jobs if other.speedups == job.speedups for run in other.runs]
                sample = workers_sample if workers_sample in runs else self.pool.sample(runs, self.subject.optimizers)
                if sample is None:
                    self.unauditable |= dict.fromkeys(job.speedups, "no run trained soundly to its end, for an audit")
                    raise AuditFailed
                ended = self._audit(sample, job.speedups)
                if sample is workers_sample and ended.trace:
                    plain_run = ended
        return plain_run

    def _audit(self, sample: Planned, speedups: frozenset[str]) -> Ended:
        """Return the plain run if the speed-ups agree with it. Otherwise raise AuditFailed."""
        size = 2 if STACKS in speedups or (LANES in speedups and self.fit.lanes > 1) else 1
        ended = self.pool.do_one(self.here, self.for_workers[False], Job((sample,) * size, speedups, is_audited=True))
        if ended.objection is not None:
            if len(speedups) > 1:  # If one of them fails by itself too, only that one is refused.
                for speedup in sorted(speedups):
                    self._audit(sample, frozenset({speedup}))
            self.refused |= dict.fromkeys(speedups, ended.objection)
            raise AuditFailed
        if ended.outcomes[0].status not in ("ok", "undefined"):
            self.pool.unsound.append(sample)
            raise AuditFailed
        self.passed[speedups] = sample.length
        return ended
