"""Turns a round's runs into jobs, in whichever fast ways pass their audit."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from steepest.contenders.contender import Contender
from steepest.contenders.entrants import Tuning
from steepest.execution.jobs import Ended, Job
from steepest.execution.site import Site
from steepest.records import UNTRAINED, Outcome, Planned
from steepest.runners.base import Extent, Finish
from steepest.runners.crew import PLAIN, Crew, Reconsider, Round
from steepest.runners.task.checks.preflight import preflight
from steepest.runners.task.fast.ways import FEWEST_RUNS, MIN_STACK, READ_ONCE, STACKED_COST, STACKS
from steepest.tasks.task import Task

LEAST_PATIENCE = 20.0  # seconds
SLOW_STEPS = 100  # times the slowest probe step, and a tenth as many scorings


class TaskRunner:
    def __init__(self, task: Task, contenders: Sequence[Contender], tuning: Tuning, site: Site) -> None:
        self.site, self.checked = site, preflight(task, contenders, tuning, site)
        self.subject, self.here = self.checked.subject, self.checked.assignment
        self.ways = self.subject.facts.ways
        self.refused = {way: why for way, why in self.checked.fit.obstacles.items() if why}
        if not site.fast or not site.can_train_here:
            why = "this machine lacks the workers' device to audit it on" if site.fast else PLAIN
            self.refused = dict.fromkeys(self.checked.fit.obstacles, why)
        self.passed: frozenset[str] = frozenset()
        self.crew = Crew(site, self.ways)
        self.parcels = {flag: partial(self.here.for_workers, flag) for flag in (False, True)}
        self.is_resident = False

    @property
    def workers(self) -> int:
        self.site.size_for(self.checked.job_bytes)
        return self.crew.workers

    def seconds(self, runs: Sequence[Planned]) -> float:
        ways = frozenset({STACKS}.difference(self.refused))
        return sum(self._seconds(run, job) for job in self._jobs(runs, ways) for run in job.runs)

    def _seconds(self, run: Planned, job: Job) -> float:
        if run.name == UNTRAINED:
            return self.checked.scoring_seconds
        steps = self.here.workload.steps * (self.subject.entrants[run.name].facts.step_seconds or 0)
        return steps + self.checked.model_seconds * (STACKED_COST if STACKS in job.ways else 1)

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

    def _round(self, runs: Sequence[Planned], due: set[Planned], extent: Extent) -> Round:
        ways = self._worthwhile(runs, extent)
        # Stacks are cut from the whole round, so an interruption cannot change who trains with whom.
        cut = (replace(job, runs=tuple(filter(due.__contains__, job.runs))) for job in self._jobs(runs, ways))
        jobs = [job for job in cut if job.runs]
        needed = frozenset().union(*(job.ways for job in jobs))
        candidates = [run for job in jobs if job.ways == needed for run in job.runs]
        sample = self.crew.sample(candidates, self.subject.entrants)
        if sample is None and not needed <= self.passed:
            self._refuse(needed - self.passed, "no run trained soundly to its end, so it could not be audited")
        seconds = sum(self._seconds(run, job) for job in jobs for run in job.runs) / len(due)
        return Round(
            self.here,
            self.parcels[READ_ONCE in ways],
            jobs,
            extent.left,
            seconds,
            Job((sample,), is_audited=True, patience=self._patience(sample)) if sample else None,
            None if sample is None or needed <= self.passed else partial(self._audit, sample, needed),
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
            by_seed[run.seed, run.is_tested].append(run)
        for shared in by_seed.values():
            together = [run for run in shared if run.name in self.checked.stackable and STACKS in ways]
            together = together if len(together) >= MIN_STACK else []
            count, stacked = math.ceil(len(together) / max(1, self.checked.fit.stack)), set(together)
            yield from (Job((run,), ways & {READ_ONCE}) for run in shared if run.name == UNTRAINED)
            for index in range(count):
                stack = together[len(together) * index // count : len(together) * (index + 1) // count]
                yield Job(tuple(stack), ways, patience=self._patience(*stack))
            for run in shared:
                if run not in stacked and run.name != UNTRAINED:
                    yield Job((run,), ways - {STACKS}, patience=self._patience(run))

    def _patience(self, *runs: Planned) -> float:
        slowest = max(self.checked.slowest_steps[run.name] for run in runs)
        whole = max(self._seconds(run, Job(())) for run in runs)
        return max(LEAST_PATIENCE, SLOW_STEPS * slowest, SLOW_STEPS / 10 * self.checked.scoring_seconds, whole)

    def _audit(self, sample: Planned, ways: frozenset[str]) -> Ended | None:
        finding, plain = self.here.audit(sample, ways, self.site.device)
        if finding.objection is not None:
            alone = {
                way: self.here.audit(sample, frozenset({way}), self.site.device)[0] for way in ways if len(ways) > 1
            }
            blamed = {way: each.objection for way, each in alone.items() if each.objection}
            self.refused |= blamed or dict.fromkeys(ways - self.passed, finding.objection)
            raise Reconsider
        if finding.outcome is None or finding.outcome.status not in ("ok", "undefined"):
            self.crew.unsound.append(sample)
            raise Reconsider
        self.passed |= ways
        return plain

    def _refuse(self, ways: frozenset[str], reason: str) -> None:
        self.refused |= dict.fromkeys(ways, reason)
        raise Reconsider
