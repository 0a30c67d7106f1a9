"""Decides whether jobs train here or in workers, and holds the workers to one plain run in this process."""

import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from steepest.contenders.entrants import Entrant
from steepest.errors import SteepestError
from steepest.execution.devices import environment
from steepest.execution.dispatch import dispatch
from steepest.execution.jobs import Assignment, Ended, Job
from steepest.execution.shipping import UnsendableError
from steepest.execution.site import Site
from steepest.identity.readings import still_holds
from steepest.records import UNTRAINED, Planned
from steepest.runners.base import Finish
from steepest.torch_internals import process_hooks

WORKERS = "workers"
PLAIN = "fast=False"
START_SECONDS = 1.0  # what a worker still needs when the checks are done
MOST_SAMPLES = 3
# On one processor a worker's numbers are this process's. Elsewhere rounding differs, and then grows by degrees.
EXACT, ROUNDED, GROWTH = 1e-6, 5e-3, 10


class Reconsider(Exception):
    """An audit has failed, or must be tried on another run. What trained meanwhile is dropped."""


@dataclass(frozen=True)
class Round:
    here: Assignment
    for_workers: Callable[[], Assignment]
    jobs: Sequence[Job]
    left: int  # runs, in the whole study
    seconds: float | None  # for each
    sample: Job | None = None  # one plain run, by which to audit the workers; None if they need no audit
    audit: Callable[[], Ended | None] | None = None  # of other fast ways; it may give the sample's plain run


class Crew:
    def __init__(self, site: Site, ways: dict[str, str], only_if_asked: bool = False) -> None:
        self.site, self.ways = site, ways
        self.is_trusted = not site.can_train_here
        self.refusal: str | None = None
        self.unsound: list[Planned] = []  # samples that did not train to their end, and so proved little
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

    def sample(self, runs: Sequence[Planned], entrants: Mapping[str, Entrant]) -> Planned | None:
        """A run that should move its weights well, and yet stay sound."""

        def oddness(run: Planned) -> float:
            rate, usual = run.settings.get("lr"), entrants[run.name].usual_settings.get("lr")
            is_known = isinstance(rate, float) and isinstance(usual, float) and rate > 0 < usual
            return abs(math.log10(rate / usual) - 0.4 + len(self.unsound)) if is_known else 0.0  # type: ignore[operator]

        untried = [run for run in runs if run.name != UNTRAINED and run not in self.unsound]
        return min(untried, key=oddness) if untried and len(self.unsound) < MOST_SAMPLES else None

    def train(self, round: Round, finish: Finish) -> None:
        why_not = self.refusal or (None if self.is_trusted else self._waste(round))
        if why_not is None:
            self._train_there(round, finish)
            return
        if self.refusal or self.ways.get(WORKERS) != "":
            self.ways[WORKERS] = why_not
        if round.audit is not None:
            round.audit()
        for job in round.jobs:
            self._train_here(round.here, job, finish)

    def do_one(self, here: Assignment, for_workers: Callable[[], Assignment], job: Job) -> Ended:
        """In this process, unless it lacks the device."""
        if self.site.can_train_here:
            return here.do(job, self.site.device)
        assert self.site.executor is not None
        self._assign(for_workers)
        ended: list[Ended] = []
        dispatch(deque([job]), self.site.executor, *[lambda _, each: ended.append(each)] * 2)  # type: ignore[arg-type]
        return ended[0]

    def _assign(self, for_workers: Callable[[], Assignment]) -> None:
        assert self.site.executor is not None
        try:
            if self.assigned is not for_workers:
                self.site.executor.assign(for_workers())
                self.assigned = for_workers
        except SteepestError as error:
            self._refuse(str(error))

    def _waste(self, round: Round) -> str | None:
        """Why workers would lose time. This reads a clock, but they change no result."""
        if round.sample is None:
            return "no run trained soundly to its end, so they could not be audited"
        if self.site.is_asked_for:
            return None if round.left > 1 else "one run is left, which their audit would train"
        spared = round.left - math.ceil((round.left + 1) / self.workers)
        if spared < 1 or (round.seconds is not None and spared * round.seconds < START_SECONDS):
            return "starting and auditing them would take longer than they save"
        return None

    def _train_here(self, here: Assignment, job: Job, finish: Finish) -> None:
        try:
            ended = here.do(job, self.site.device)
        except torch.AcceleratorError as error:
            raise SteepestError(
                f"A run of {job.runs[0].name} has left the device unusable in this process, as when a loss asserts "
                f"on a diverged model's outputs: {str(error).strip().splitlines()[0]}. The finished runs are stored. "
                "Start again with workers=1, so that such a run ends only its worker."
            ) from error
        if job.ways and _has_failed(ended):
            for run in job.runs:
                self._train_here(here, Job((run,)), finish)
            self._note_redone(job, ended)
        else:
            finish(job.runs, ended.outcomes)

    def _note_redone(self, job: Job, ended: Ended) -> None:
        for way in job.ways:
            self.ways[f"{way}, in some runs"] = f"they raised {_last_line(ended)}, and were trained again without"

    def _train_there(self, round: Round, finish: Finish) -> None:
        executor, sample = self.site.executor, None if self.is_trusted else round.sample
        assert executor is not None
        jobs, held, plain = deque(round.jobs), list[tuple[Callable[[Job, Ended], None], Job, Ended]](), list[Ended]()
        own = next((job for job in jobs if sample and job.runs == sample.runs and not job.ways), None)
        own = None if round.audit else own
        if sample is not None:
            jobs.appendleft(sample)
        if own is not None:
            jobs.remove(own)

        def audit_here() -> None:
            ended = round.audit() if round.audit else None
            if sample is not None:
                plain.append(ended or round.here.do(sample, self.site.device))
                if own is not None:
                    finish(own.runs, plain[0].outcomes)

        def keep(job: Job, ended: Ended) -> None:
            if not _has_failed(ended) or not (self.site.can_train_here or job.ways):
                for outcome in ended.outcomes:
                    outcome.ways.append(WORKERS)
                finish(job.runs, ended.outcomes)
            elif len(job.runs) > 1:
                jobs.extendleft(replace(job, runs=(run,)) for run in reversed(job.runs))
                self._note_redone(job, ended)
            elif not self.site.can_train_here:
                jobs.appendleft(replace(job, ways=frozenset()))
            else:
                self._train_here(round.here, Job(job.runs), finish)

        def once_trusted(action: Callable[[Job, Ended], None]) -> Callable[[Job, Ended], None]:
            def act(job: Job, ended: Ended) -> None:
                if job is sample:
                    self._judge(job.runs[0], plain[0], ended)
                else:
                    held.append((action, job, ended))
                while held and (self.is_trusted or sample is None):
                    self.ways[WORKERS] = ""
                    step, *arguments = held.pop(0)
                    step(*arguments)  # type: ignore[arg-type]

            return act

        self._assign(round.for_workers)
        lose = once_trusted(lambda job, ended: finish(job.runs, ended.outcomes))
        try:
            dispatch(jobs, executor, once_trusted(keep), lose, [audit_here])
        except UnsendableError as error:
            self._refuse(str(error))

    def _judge(self, sample: Planned, here: Ended, there: Ended) -> None:
        if here.rereads:
            self._refuse("a run reads a file that it has written, which a run beside it would overwrite")
        if _has_failed(there) and not _has_failed(here):
            self._refuse(f"a run that trains here fails in a worker, with {_last_line(there)}")
        if not still_holds(there.outcomes[0].reading):  # its runs could never be reused
            self._refuse("a run finds other files or variables in a worker than in this process")
        is_exact = (
            self.site.device.type == "cpu" and environment(self.site.device).items() <= self.site.environment.items()
        )
        if not _agree(here, there, is_exact):
            self._refuse("a run's numbers differ in a worker, which lacks something that the script has set up")
        if here.outcomes[0].status not in ("ok", "undefined"):
            self.unsound.append(sample)
            raise Reconsider
        self.is_trusted = True

    def _refuse(self, reason: str) -> None:
        if not self.site.can_train_here:
            raise SteepestError(reason)
        self.refusal = reason.rstrip(".")
        raise Reconsider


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
