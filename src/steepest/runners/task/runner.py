"""Turns a round's runs into jobs, with whichever speed-ups pay and pass their audit."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from steepest.contenders.contender import Contender
from steepest.contenders.tuning import Tuning
from steepest.errors import SteepestError
from steepest.execution.jobs import Ended, Job
from steepest.execution.site import Site
from steepest.isolation.overlap import keep_writes_of
from steepest.records import UNTRAINED, Outcome, Planned
from steepest.runners.base import Extent, Finish, StudyContext
from steepest.runners.task.checks.preflight import preflight
from steepest.runners.task.loop import WEIGHTS
from steepest.runners.task.speedups.choice import FEWEST_RUNS, LANES, MIN_STACK, READ_ONCE, STACKS, TOGETHER_COST
from steepest.runners.worker_pool import PLAIN, AuditFailed, WorkerPool, Workplan
from steepest.tasks.task import Task

logger = logging.getLogger(__name__)

LEAST_PATIENCE = 20.0  # seconds without a step, after which a worker counts as hung
SLOW_STEPS = 100  # the patience is also this many of the slowest probe steps, and a tenth as many scorings


class TaskRunner:
    """Trains the runs of a `Task`."""

    def __init__(
        self,
        task: Task,
        contenders: Sequence[Contender],
        tuning: Tuning,
        site: Site,
        context: StudyContext,
    ) -> None:
        began = time.monotonic()
        self.site, self.checked = site, preflight(task, contenders, tuning, site)
        # A worker too must once import, compile and fill caches, which the timed probe steps found done.
        self.least_patience = max(LEAST_PATIENCE, 2 * (time.monotonic() - began))
        self.subject, self.here = self.checked.subject, self.checked.assignment
        assert self.here.start is not None
        keep_writes_of(context.callbacks, self.here.start)
        self.speedups = self.subject.facts.ways
        self.refused = {speedup: why for speedup, why in self.checked.fit.obstacles.items() if why}
        if not site.fast:
            self.refused = dict.fromkeys(self.checked.fit.obstacles, PLAIN)
        self.audited_length: dict[str, float] = defaultdict(float)  # of the longest run that each has passed on
        self.pool = WorkerPool(site, self.speedups, task.reads)
        # What workers are sent, by whether the data is read once.
        self.parcels = {reads_once: partial(self.here.for_workers, reads_once) for reads_once in (False, True)}
        if not site.can_train_here:
            self.parcels = dict.fromkeys(self.parcels, partial(self.here.for_workers, None))
        self.has_trained = self.has_tried_stack = False

    @property
    def workers(self) -> int:
        if not self.has_trained:  # later the workers themselves hold memory, which would seem to leave no room
            self.site.size_for(self.checked.job_bytes)
        return self.pool.workers

    def seconds(self, runs: Sequence[Planned]) -> float:
        speedups = frozenset(self.checked.fit.obstacles.keys() - self.refused.keys())
        if self._stacked_runs(runs) < FEWEST_RUNS[STACKS]:
            speedups -= {STACKS}
        return sum(self._seconds(run, job) for job in self._jobs(runs, speedups) for run in job.runs)

    def _seconds(self, run: Planned, job: Job) -> float:
        if run.name == UNTRAINED:
            return self.checked.rehearsal.longest_pause
        workload = self.here.workload
        stepping = workload.steps * (self.subject.entrants[run.name].facts.step_seconds or 0)
        share = min(TOGETHER_COST.get(each, 1) for each in (*job.speedups, ""))
        whole = stepping + share * self.checked.rehearsal.run_seconds
        return whole * workload.steps_of(run) / workload.steps

    def train(self, runs: Sequence[Planned], due: Collection[Planned], extent: Extent, finish: Finish) -> None:
        if not self.has_trained:
            self.site.size_for(self.checked.job_bytes)
            self.here, self.has_trained = self.here.resident_on(self.site.device), True
        waiting = set(due)

        def note(ended: Sequence[Planned], outcomes: Sequence[Outcome]) -> None:
            waiting.difference_update(ended)
            self.speedups.update({speedup: "" for outcome in outcomes for speedup in outcome.ways})
            finish(ended, outcomes)

        while waiting:
            with suppress(AuditFailed):
                self.pool.train(self._plan(runs, waiting, extent), note)

    def weights(self, run: Planned) -> bytes:
        """Train a run once more, with no speed-up, and return the saved `state_dict`."""
        (outcome,) = self.pool.do_one(self.here, self.parcels[False], Job((run,), keeps_weights=True)).outcomes
        if outcome.status != "ok":
            raise SteepestError(
                f"Training {run.name} again for its weights ended as {outcome.status}. {outcome.error or ''}"
            )
        return outcome.artifacts[WEIGHTS]

    def _plan(self, runs: Sequence[Planned], due: set[Planned], extent: Extent) -> Workplan:
        speedups = self._worthwhile(runs, extent)
        while True:
            # Stacks are cut from the whole round, so an interruption cannot change who trains with whom.
            cut = (replace(job, runs=tuple(filter(due.__contains__, job.runs))) for job in self._jobs(runs, speedups))
            jobs = [job for job in cut if job.runs]
            found = self._samples(jobs)
            if not (unauditable := [each for each, sample in found.items() if sample is None]):
                break
            self._note_unused(dict.fromkeys(unauditable[0], "no run trained soundly to its end, for an audit"))
            speedups -= unauditable[0]
        samples = {each: sample for each, sample in found.items() if sample is not None}
        sample = self.pool.sample([run for job in jobs for run in job.runs], self.subject.entrants)
        first = next(iter(samples.values()), None)
        shares_sample = first is not None and sample is not None and first.length == sample.length
        sample = first if shares_sample else sample
        return Workplan(
            self.here,
            self.parcels[READ_ONCE in speedups],
            jobs,
            extent.left,
            sum(self._seconds(run, job) for job in jobs for run in job.runs) / sum(run.length for run in due),
            Job((sample,), is_audited=True, patience=self._patience(sample)) if sample else None,
            partial(self._audit_all, samples, shares_sample) if samples else None,
        )

    def _samples(self, jobs: Sequence[Job]) -> dict[frozenset[str], Planned | None]:
        """A run to audit for each combination of speed-ups that has not passed on runs as long as these."""
        unaudited = defaultdict[frozenset[str], list[Planned]](list)
        for job in jobs:
            if any(self.audited_length[speedup] < job.runs[0].length for speedup in job.speedups):
                unaudited[job.speedups] += job.runs
        lengths = {speedups: max(run.length for run in runs) for speedups, runs in unaudited.items()}
        return {
            speedups: self.pool.sample(unaudited[speedups], self.subject.entrants)
            for speedups in sorted(unaudited, key=sorted)
            if not any(speedups < other and lengths[speedups] <= lengths[other] for other in unaudited)
        }

    def _worthwhile(self, runs: Sequence[Planned], extent: Extent) -> frozenset[str]:
        """The speed-ups that should earn back their audit. Only reading the data once is chosen by the clock."""
        served: dict[str, float] = dict.fromkeys(self.checked.fit.obstacles, extent.total)
        served[STACKS] = self._stacked_runs(runs)  # only a wide round fills stacks, however many runs the study has
        paying = {each for each in served.keys() - self.refused.keys() if served[each] >= FEWEST_RUNS[each]}
        if paying == {READ_ONCE} and not self.audited_length[READ_ONCE]:  # it has no other's audit to share
            rehearsal = self.checked.rehearsal
            if extent.total * rehearsal.reading_seconds / rehearsal.run_seconds < FEWEST_RUNS[READ_ONCE]:
                paying = set()
        why_not = dict.fromkeys(served, "its audit would cost more than it saves in so few runs")
        if served[STACKS] == 0:
            why_not[STACKS] = f"under {MIN_STACK} runs of torch's or steepest's optimizers share a seed"
        why_not = {each: self.refused.get(each, why) for each, why in why_not.items() if each not in paying}
        self._note_unused(why_not)
        return frozenset(paying)

    def _note_unused(self, reasons: Mapping[str, str]) -> None:
        for speedup, why in reasons.items():
            if self.speedups.get(speedup) not in ("", why):
                logger.info("Not using %s: %s.", speedup, why)
                self.speedups[speedup] = why

    def _stacked_runs(self, runs: Sequence[Planned]) -> int:
        """How many of these runs stacks would take. One stacked step is tried before anything counts on them."""
        if STACKS in self.refused:
            return 0
        count = sum(len(job.runs) for job in self._jobs(runs, frozenset({STACKS})) if STACKS in job.speedups)
        if count >= FEWEST_RUNS[STACKS] and self.site.can_train_here and not self.has_tried_stack:
            self.has_tried_stack = True
            if objection := self.here.try_stack(self.site.device):
                self.refused[STACKS] = objection
                return 0
        return count

    def _jobs(self, runs: Sequence[Planned], speedups: frozenset[str]) -> Iterator[Job]:
        """By seed, in stacks of even size. The untrained model goes first, as no repeat is complete without it."""
        fit, fitting, alone = self.checked.fit, self.checked.fitting, speedups - {STACKS, LANES}
        by_seed = defaultdict(list)
        for run in runs:
            by_seed[run.seed, run.is_tested, run.length, self.here.workload.steps_of(run)].append(run)
        for shared in by_seed.values():
            yield from (Job((run,), speedups & {READ_ONCE}) for run in shared if run.name == UNTRAINED)
            left = [run for run in shared if run.name != UNTRAINED]
            for speedup, fewest, most in (STACKS, MIN_STACK, fit.stack), (LANES, 1, fit.lanes):
                together = [run for run in left if run.name in fitting[speedup]]
                if speedup in speedups and len(together) >= fewest:
                    left = [run for run in left if run.name not in fitting[speedup]]
                    count = math.ceil(len(together) / most)
                    for index in range(count):
                        group = together[len(together) * index // count : len(together) * (index + 1) // count]
                        yield Job(tuple(group), alone | {speedup}, patience=self._patience(*group))
            yield from (Job((run,), alone, patience=self._patience(run)) for run in left)

    def _patience(self, *runs: Planned) -> float:
        slowest = max(self.checked.slowest_steps[run.name] for run in runs)
        whole = max(self._seconds(run, Job(())) for run in runs)
        return max(
            self.least_patience, SLOW_STEPS * slowest, SLOW_STEPS / 10 * self.checked.rehearsal.longest_pause, whole
        )

    def _audit_all(self, samples: Mapping[frozenset[str], Planned], shares_sample: bool) -> Ended | None:
        """Returns the first audit's plain run, if the workers are to repeat that same run."""
        first, *_ = [self._audit(sample, speedups) for speedups, sample in samples.items()]
        return first if shares_sample and first.trace else None

    def _audit(self, sample: Planned, speedups: frozenset[str]) -> Ended:
        def audited(speedups: frozenset[str]) -> Ended:
            size = 2 if STACKS in speedups or (LANES in speedups and self.checked.fit.lanes > 1) else 1
            return self.pool.do_one(self.here, self.parcels[False], Job((sample,) * size, speedups, is_audited=True))

        ended = audited(speedups)
        if ended.objection is not None:
            # Blame those that also fail alone, or else those that have not passed before.
            objections = {each: audited(frozenset({each})).objection for each in speedups if len(speedups) > 1}
            guilty = {each: why for each, why in objections.items() if why}
            new = [each for each in speedups if self.audited_length[each] < sample.length]
            self.refused |= guilty or dict.fromkeys(new or speedups, ended.objection)
            raise AuditFailed
        if ended.outcomes[0].status not in ("ok", "undefined"):
            self.pool.unsound.append(sample)
            raise AuditFailed
        for speedup in speedups:
            self.audited_length[speedup] = max(self.audited_length[speedup], sample.length)
        return ended
