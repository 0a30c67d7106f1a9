"""Turns a round's runs into jobs, in whichever fast ways pass their audit."""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from steepest.contenders.contender import Contender
from steepest.contenders.knobs import Tuning
from steepest.errors import SteepestError
from steepest.execution.jobs import Ended, Job
from steepest.execution.site import Site
from steepest.records import UNTRAINED, Outcome, Planned
from steepest.runners.base import Extent, Finish
from steepest.runners.crew import PLAIN, Crew, Reconsider, Round
from steepest.runners.task.checks.preflight import preflight
from steepest.runners.task.fast.ways import FEWEST_RUNS, LANES, MIN_STACK, READ_ONCE, STACKS, TOGETHER_COST
from steepest.runners.task.loop import WEIGHTS
from steepest.tasks.task import Task

LEAST_PATIENCE = 20.0  # seconds
SLOW_STEPS = 100  # times the slowest probe step, and a tenth as many scorings


class TaskRunner:
    def __init__(self, task: Task, contenders: Sequence[Contender], tuning: Tuning, site: Site) -> None:
        began = time.monotonic()
        self.site, self.checked = site, preflight(task, contenders, tuning, site)
        # A worker too must once import, compile and fill caches, which the timed probe steps found done.
        self.least_patience = max(LEAST_PATIENCE, 2 * (time.monotonic() - began))
        self.subject, self.here = self.checked.subject, self.checked.assignment
        self.ways = self.subject.facts.ways
        self.refused = {way: why for way, why in self.checked.fit.obstacles.items() if why}
        if not site.fast:
            self.refused = dict.fromkeys(self.checked.fit.obstacles, PLAIN)
        self.passed: frozenset[str] = frozenset()
        self.crew = Crew(site, self.ways)
        self.parcels = {flag: partial(self.here.for_workers, flag) for flag in (False, True)}
        if not site.can_train_here:
            self.parcels = dict.fromkeys(self.parcels, partial(self.here.for_workers, None))
        self.is_resident = False

    @property
    def workers(self) -> int:
        self.site.size_for(self.checked.job_bytes)
        return self.crew.workers

    def seconds(self, runs: Sequence[Planned]) -> float:
        ways = frozenset(self.checked.fit.obstacles.keys() - self.refused.keys())
        return sum(self._seconds(run, job) for job in self._jobs(runs, ways) for run in job.runs)

    def _seconds(self, run: Planned, job: Job) -> float:
        if run.name == UNTRAINED:
            return self.checked.scoring_seconds
        steps = self.here.workload.steps * (self.subject.entrants[run.name].facts.step_seconds or 0)
        whole = steps + self.checked.model_seconds * min(TOGETHER_COST.get(way, 1) for way in (*job.ways, ""))
        return whole * (run.steps / self.here.workload.steps if run.steps else 1)

    def train(self, runs: Sequence[Planned], due: Collection[Planned], extent: Extent, finish: Finish) -> None:
        self.site.size_for(self.checked.job_bytes)
        if not self.is_resident:
            self.here, self.is_resident = self.here.resident_on(self.site.device), True
        waiting = set(due)

        def note(ended: Sequence[Planned], outcomes: Sequence[Outcome]) -> None:
            waiting.difference_update(ended)
            self.ways.update({way: "" for outcome in outcomes for way in outcome.ways})
            finish(ended, outcomes)

        while waiting:
            with suppress(Reconsider):
                self.crew.train(self._round(runs, waiting, extent), note)

    def weights(self, run: Planned) -> bytes:
        """Train it once more, plainly, for the file of its `state_dict`."""
        (outcome,) = self.crew.do_one(self.here, self.parcels[False], Job((run,), keeps_weights=True)).outcomes
        if outcome.status != "ok":
            raise SteepestError(
                f"Training {run.name} again for its weights ended as {outcome.status}. {outcome.error or ''}"
            )
        return outcome.artifacts[WEIGHTS]

    def _round(self, runs: Sequence[Planned], due: set[Planned], extent: Extent) -> Round:
        ways, entrants = self._worthwhile(runs, extent), self.subject.entrants
        # Stacks are cut from the whole round, so an interruption cannot change who trains with whom.
        cut = (replace(job, runs=tuple(filter(due.__contains__, job.runs))) for job in self._jobs(runs, ways))
        jobs = [job for job in cut if job.runs]
        unaudited = {job.ways for job in jobs if not job.ways <= self.passed}
        samples = {}
        for each in sorted((each for each in unaudited if not any(each < other for other in unaudited)), key=sorted):
            candidates = [run for job in jobs if job.ways == each for run in job.runs]
            if (chosen := self.crew.sample(candidates, entrants)) is None:
                reason = "no run trained soundly to its end, so it could not be audited"
                self.refused |= dict.fromkeys(each - self.passed, reason)
                raise Reconsider
            samples[each] = chosen
        sample = next(iter(samples.values()), None) or self.crew.sample(
            [run for job in jobs for run in job.runs], entrants
        )
        seconds = sum(self._seconds(run, job) for job in jobs for run in job.runs) / len(due)
        return Round(
            self.here,
            self.parcels[READ_ONCE in ways],
            jobs,
            extent.left,
            seconds,
            Job((sample,), is_audited=True, patience=self._patience(sample)) if sample else None,
            partial(self._audit_all, samples) if samples else None,
        )

    def _worthwhile(self, runs: Sequence[Planned], extent: Extent) -> frozenset[str]:
        why_not = {}
        for way in self.checked.fit.obstacles:
            too_few = "its audit would cost more than it saves in so few runs" * (extent.total < FEWEST_RUNS[way])
            why_not[way] = self.refused.get(way, too_few)
        if not why_not[STACKS] and not any(STACKS in job.ways for job in self._jobs(runs, frozenset({STACKS}))):
            why_not[STACKS] = f"under {MIN_STACK} runs of torch's or steepest's optimizers share a seed"
        for way, why in why_not.items():
            if why and self.ways.get(way) != "":
                self.ways[way] = why
        return frozenset(way for way, why in why_not.items() if not why)

    def _jobs(self, runs: Sequence[Planned], ways: frozenset[str]) -> Iterator[Job]:
        """By seed, in stacks of even size. The untrained model goes first, as no repeat is complete without it."""
        by_seed = defaultdict(list)
        for run in runs:
            by_seed[run.seed, run.is_tested, run.steps or self.here.workload.steps].append(run)
        for shared in by_seed.values():
            yield from (Job((run,), ways & {READ_ONCE}) for run in shared if run.name == UNTRAINED)
            left = [run for run in shared if run.name != UNTRAINED]
            for way, fewest, most in (STACKS, MIN_STACK, self.checked.fit.stack), (LANES, 1, self.checked.fit.lanes):
                together = [run for run in left if run.name in self.checked.fitting[way]]
                if way in ways and len(together) >= fewest:
                    count, left = (
                        math.ceil(len(together) / most),
                        [run for run in left if run.name not in self.checked.fitting[way]],
                    )
                    for index in range(count):
                        group = together[len(together) * index // count : len(together) * (index + 1) // count]
                        yield Job(tuple(group), ways - {STACKS, LANES} | {way}, patience=self._patience(*group))
            yield from (Job((run,), ways - {STACKS, LANES}, patience=self._patience(run)) for run in left)

    def _patience(self, *runs: Planned) -> float:
        slowest = max(self.checked.slowest_steps[run.name] for run in runs)
        whole = max(self._seconds(run, Job(())) for run in runs)
        return max(self.least_patience, SLOW_STEPS * slowest, SLOW_STEPS / 10 * self.checked.scoring_seconds, whole)

    def _audit_all(self, samples: Mapping[frozenset[str], Planned]) -> Ended | None:
        """Gives the plain run of the first, to which the workers are held."""
        first, *_ = [self._audit(sample, ways) for ways, sample in samples.items()]
        return first

    def _audit(self, sample: Planned, ways: frozenset[str]) -> Ended | None:
        def audited(ways: frozenset[str]) -> Ended:
            size = 2 if STACKS in ways or (LANES in ways and self.checked.fit.lanes > 1) else 1
            return self.crew.do_one(self.here, self.parcels[False], Job((sample,) * size, ways, is_audited=True))

        if (ended := audited(ways)).objection is not None:
            alone = {way: audited(frozenset({way})).objection for way in ways if len(ways) > 1}
            self.refused |= {way: why for way, why in alone.items() if why} or dict.fromkeys(
                ways - self.passed or ways, ended.objection
            )
            raise Reconsider
        if ended.outcomes[0].status not in ("ok", "undefined"):
            self.crew.unsound.append(sample)
            raise Reconsider
        self.passed |= ways
        return ended if ended.trace else None
