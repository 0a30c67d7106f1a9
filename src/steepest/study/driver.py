"""Runs a prepared study: the pilot, then the repeats in order, skipping whatever the store already has."""

import math
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, count

from steepest.contenders import spaces
from steepest.errors import SteepestError
from steepest.records import Outcome, StudyRecord
from steepest.study.costs import Tally, Work, affordable, format_time
from steepest.study.dispatch import dispatch
from steepest.study.executors import Executor
from steepest.study.jobs import UNTRAINED, Job, Planned
from steepest.study.plan import Planner, search_range
from steepest.study.preparation import Prepared
from steepest.study.progress import Display
from steepest.study.store import Store
from steepest.training.fingerprint import fingerprint

CPU_TOLERANCE = 1e-7
ACCELERATOR_TOLERANCE = 1e-3
_DECISIVE = "steepest", "torch", "device", "precision", "threads"


class Driver:
    """With `picks`, only those optimizers are trained, and the study also takes in every run that has ended."""

    def __init__(
        self,
        prepared: Prepared,
        store: Store,
        executor: Executor,
        display: Display,
        command: str,
        picks: Collection[str] | None,
    ) -> None:
        self.prepared, self.store, self.executor, self.display = prepared, store, executor, display
        self.options, self.entrants, self.command, self.picks = prepared.options, prepared.entrants, command, picks
        self.environment = executor.environment | {
            "precision": self.options.precision,
            "threads": str(self.options.threads),
        }
        self.finished, self.ended = store.finished(), store.ended()
        tolerance = CPU_TOLERANCE if self.environment["device"] == "cpu" else ACCELERATOR_TOLERANCE
        task = prepared.task.identity
        digest = fingerprint((task.digest, [self.environment[key] for key in _DECISIVE]))
        task_key = store.identify(digest, task.probe, tolerance)
        keys = {
            name: store.identify(task_key + entrant.identity.digest, entrant.identity.probe, tolerance)
            for name, entrant in self.entrants.items()
        }
        self.planner = Planner(self.options.seed, task_key, self.entrants, keys, prepared.task.workload.shortcuts.stack)
        self.searched = {name: entrant.space for name, entrant in self.entrants.items()}
        self.tally = Tally()
        self.assigned = self.published = self.reused = False
        self.pilot = self.planner.pilot()
        self.plan: list[list[Planned]] = []

    def run(self, deadline: float) -> None:
        """Do the study, or as many whole repeats as can end by `deadline` on the monotonic clock."""
        self.executor.size_for(self.prepared.task.job_bytes)
        self.store.note_cut_short()
        if pilot_jobs := self._to_do(self.pilot):
            self._announce(self._work(pilot_jobs), [self.prepared.repeat_work()] * self.options.repeats, deadline)
            self._publish()
            self._dispatch(pilot_jobs)
        self._read_pilot(self.pilot)
        self.plan = self._plan(self.options.repeats)
        jobs = [self._to_do(runs) for runs in self.plan]
        work = [self._work(each) for each in jobs]
        if not pilot_jobs:
            self._announce(Work(), work, deadline)
        self._publish()

        def in_time() -> Iterator[Job]:
            for repeat in range(len(jobs)):
                if repeat == 0 or deadline < math.inf:
                    fitting, self.tally.ahead = affordable(Work(), work[repeat:], self._allowance(deadline))
                    if fitting == 0 and repeat > 0:
                        self.plan = self._plan(min(repeat, self.options.repeats))
                        self._publish()
                        return
                    self.tally.ahead = max(self.tally.ahead, work[repeat])
                yield from jobs[repeat]

        self._dispatch(in_time())

    def _plan(self, repeats: int) -> list[list[Planned]]:
        if self.picks is None:
            return [self.planner.repeat(repeat, self.searched) for repeat in range(repeats)]
        plan = []
        for repeat in count():
            runs = self.planner.repeat(repeat, self.searched)
            if not (names := self._ended(runs).union(self.picks if repeat < repeats else ())):
                break
            plan.append([run for run in runs if run.optimizer in {*names, UNTRAINED}])
        return plan

    def _ended(self, runs: Iterable[Planned]) -> set[str]:
        """The optimizers that have an outcome among these runs."""
        return {run.optimizer for run in runs if run.key in self.ended} - {UNTRAINED}

    def _allowance(self, deadline: float) -> float:
        """How much more estimated work can be started."""
        workers = self.executor.workers
        return ((deadline - time.monotonic()) * workers - self.tally.seconds_owed(workers)) / self.tally.slowness

    def _announce(self, first: Work, repeats: list[Work], deadline: float) -> None:
        fitting, self.tally.ahead = affordable(first, repeats, self._allowance(deadline))
        if fitting == 0:
            least = self.prepared.cost(self.executor.workers, first + repeats[0], 1).seconds
            raise SteepestError(
                f"The time allowed is too short: even one repeat needs about {format_time(least)} more. Allow more, "
                "or take fewer optimizers, trials or epochs."
            )
        if self.finished and not self.reused:
            self.display.say("The runs already in the folder are of other code, data or settings, so none is reused.")
        cost = self.prepared.cost(self.executor.workers, self.tally.ahead, min(fitting, self.options.repeats))
        self.display.announce(replace(cost, optimizers=len(self.picks or self.entrants)))

    def _read_pilot(self, pilot: Sequence[Planned]) -> None:
        outcomes = [(run, self.store.outcome(run.key)) for run in pilot]
        piloted = {run.optimizer for run in pilot}
        if piloted == set(self.entrants) and all(outcome.status == "failed" for _, outcome in outcomes):
            raise SteepestError(f"Every run of the pilot failed. The last:\n{outcomes[-1][1].error}")
        for name, entrant in self.entrants.items():
            if entrant.pilot_rate is not None:
                tried = [(run.hyperparameters["lr"], outcome) for run, outcome in outcomes if run.optimizer == name]
                rates = search_range(tried, entrant.pilot_rate, self.prepared.task.facts.higher_is_better)
                self.searched[name] = {"lr": rates, **entrant.space}

    def _to_do(self, runs: Sequence[Planned]) -> list[Job]:
        """Stacks are formed from the whole plan, so an interruption cannot change who trains with whom."""
        self.reused |= any(run.key in self.finished for run in runs)
        if self.picks is None:
            jobs = self.planner.jobs(runs)
        else:  # the untrained model goes first, as no cell can be judged without it
            asked = [run for run in runs if run.optimizer in self.picks and run.repeat < self.options.repeats]
            jobs = self.planner.jobs([run for run in runs if run.optimizer == UNTRAINED]) + self.planner.jobs(asked)
        unfinished = (Job(job.seed, tuple(r for r in job.runs if r.key not in self.finished)) for job in jobs)
        return [job for job in unfinished if job.runs]

    def _work(self, jobs: Iterable[Job]) -> Work:
        return self.prepared.work(run.optimizer for job in jobs for run in job.runs if run.optimizer != UNTRAINED)

    def _publish(self) -> None:
        """A pick joins the study with its first result. Until then, what the folder shows stays on show."""
        shown = set(self.entrants) if self.picks is None else self._ended(self.plan[0] if self.plan else ())
        if not shown and self.finished:
            return
        shown = shown or set(self.picks or ())
        plan = [
            [run for run in runs if run.optimizer in shown or run.optimizer == UNTRAINED]
            for runs in self.plan
            if any(run.optimizer in shown for run in runs)
        ]
        contenders = [
            replace(entrant.facts, space={key: spaces.describe(values) for key, values in self.searched[name].items()})
            for name, entrant in self.entrants.items()
            if name in shown
        ]
        options = self.options
        facts, repeats = self.prepared.task.facts, len(plan) or options.repeats
        study = StudyRecord(
            facts, contenders, repeats, options.trials, options.seed, options.baseline, self.environment
        )
        study.command = self.command
        self.store.set_plan(f"{self.planner.task_key} {options.seed}", study, chain(self.pilot, *plan))
        self.published = True

    def _dispatch(self, jobs: Iterable[Job]) -> None:
        def started() -> Iterator[Job]:
            for job in jobs:
                if not self.assigned:  # a study with nothing left to do sends nothing
                    self.executor.assign(self.prepared.assignment)
                    self.assigned = True
                self.tally.start(job.runs[0].key, self._work([job]))
                self.display.show(self.tally, job.runs[0].repeat, self.executor.workers)
                yield job

        def finish(job: Job, outcomes: list[Outcome]) -> None:
            self.store.add(job, outcomes)
            if self.picks is not None and job.runs[0].repeat == 0:
                self.ended.update(run.key for run in job.runs)
                self._publish()
            seconds, workers = sum(outcome.seconds or 0 for outcome in outcomes), self.executor.workers
            self.tally.finish(job.runs[0].key, self._work([job]), seconds, workers)
            self.display.show(self.tally, None, workers)

        dispatch(started(), self.executor, finish)
