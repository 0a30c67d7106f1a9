"""Trains in the user's own loop, which is a function of a run."""

import gc
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import torch

from steepest.contenders.contender import Contender
from steepest.contenders.entrants import enter_own_loop
from steepest.contenders.knobs import Tuning
from steepest.contenders.recipe import Recipe
from steepest.errors import SteepestError, describe, require_count
from steepest.execution.generators import reseed
from steepest.execution.jobs import Ended, Job
from steepest.execution.site import Site
from steepest.execution.torch_settings import Arithmetic, torch_settings
from steepest.files import existing_paths
from steepest.identity.fingerprint import fingerprint
from steepest.identity.readings import digest_paths
from steepest.identity.watcher import Watcher
from steepest.isolation.snapshot import Snapshot
from steepest.records import Outcome, Planned, TaskFacts
from steepest.runners.base import Extent, Finish, Occasion, Runner, Subject, Trainable
from steepest.runners.crew import Crew, Reconsider, Round
from steepest.runners.run import Record, Run
from steepest.runners.scores import as_outcome
from steepest.torch_internals import process_hooks

COLLECTED_SECONDS = 1.0  # a shorter run's garbage is not worth a tenth of a second


@dataclass(frozen=True, eq=False)
class Function(Trainable):
    """Your own training loop, with your own schedule, precision and data.

    Args:
        train: `train(run)` trains once with `run.optimizer(model)`, and returns its score or `{"val": …, "test": …}`.
            NaN means that it diverged. The global generators are seeded before it is called.
        higher_is_better: False for a loss or an error.
        metric: What reports call the score.
        steps: The length of a run, which `train` finds in `run.steps`.
        name: For reports and the default folder; by default the function's.
        reads: Files and folders that native code reads. An edit to them makes new runs.
        version: Change it to make new runs, when something has changed that cannot be seen.
    """

    train: Callable[[Run], Any]
    _: KW_ONLY
    higher_is_better: bool
    metric: str = "score"
    steps: int | None = None
    name: str = ""
    reads: Sequence[str | os.PathLike[str]] = ()
    version: str | int | None = None

    def __post_init__(self) -> None:
        if not callable(self.train):
            raise SteepestError(f"Function needs a function of a run, not {self.train!r}.")
        if self.steps is not None:
            require_count("steps", self.steps)
        own_name = getattr(self.train, "__name__", "")
        object.__setattr__(self, "name", self.name or (own_name if own_name.isidentifier() else "function"))
        object.__setattr__(self, "reads", existing_paths(self.reads))

    def runner(self, contenders: Sequence[Contender], tuning: Tuning, site: Site, occasion: Occasion) -> Runner:
        return FunctionRunner(self, contenders, tuning, site)


@dataclass
class _Assignment:
    function: Function
    recipes: Mapping[str, Recipe]
    threads: int
    arithmetic: Arithmetic
    start: Snapshot | None = None

    def arrive(self, device: torch.device) -> "_Assignment":
        self.arithmetic.adopt()
        return replace(self, start=Snapshot(self.function.train, self.recipes))

    def do(self, job: Job, device: torch.device) -> Ended:
        assert self.start is not None
        (planned,) = job.runs
        record = Record()
        with torch_settings(device, self.threads), self.start, Watcher(self.start.add, record.note_load) as watcher:
            reseed(planned.seed, device)
            run = Run(planned, self.recipes[planned.name], self.function.steps, device, record)
            outcome = self._outcome(run, record)
            outcome.seconds = outcome.worker_seconds = record.seconds
        outcome.curves, outcome.reading = record.curves, watcher.reading
        record.optimizers.clear()
        if outcome.worker_seconds > COLLECTED_SECONDS:
            gc.collect()  # cycles would keep this model and its optimizer's state beside the next
        trace = [*outcome.curves.train_loss, *outcome.curves.held_out_metric]
        return Ended([outcome], trace, watcher.rereads)

    def _outcome(self, run: Run, record: Record) -> Outcome:
        try:
            score = self.function.train(run)
        except (SteepestError, torch.AcceleratorError):
            raise
        except Exception as error:
            return Outcome("diverged") if record.has_blown_up() else Outcome("failed", error=describe(error))
        record.refuse_resuming()
        outcome = Outcome("diverged") if record.was_rescued else as_outcome(score)
        return record.checked(outcome) if outcome.status == "ok" else outcome


class FunctionRunner:
    def __init__(self, function: Function, contenders: Sequence[Contender], tuning: Tuning, site: Site) -> None:
        site = site.one_at_a_time()
        start = Snapshot(function.train, contenders, process_hooks())
        decisive = function.train, function.steps, function.version, digest_paths(function.reads), process_hooks()
        key = fingerprint((*decisive, *Arithmetic.current(), site.identity))
        with start:
            entrants = {each.name: enter_own_loop(each, tuning) for each in contenders}
        facts = TaskFacts.of_own_loop(function.name, function.metric, function.higher_is_better, function.steps)
        self.subject = Subject(facts, key, entrants, site.environment)
        self.crew = Crew(site, facts.ways, only_if_asked=True)
        recipes = {name: entrant.recipe for name, entrant in entrants.items()}
        self.here = _Assignment(function, recipes, site.threads, Arithmetic.current(), start)
        self.for_workers = lambda: replace(self.here, start=None)

    @property
    def workers(self) -> int:
        return self.crew.workers

    def seconds(self, runs: Sequence[Planned]) -> float | None:
        return None

    def train(self, runs: Sequence[Planned], due: Collection[Planned], extent: Extent, finish: Finish) -> None:
        waiting = dict.fromkeys(due)

        def note(ended: Sequence[Planned], outcomes: Sequence[Outcome]) -> None:
            del waiting[ended[0]]
            finish(ended, outcomes)

        while waiting:
            sample = self.crew.sample(list(waiting), self.subject.entrants)
            jobs = [Job((run,)) for run in waiting]
            audited = Job((sample,), is_audited=True) if sample else None
            with suppress(Reconsider):
                self.crew.train(Round(self.here, self.for_workers, jobs, extent.left, None, audited), note)
