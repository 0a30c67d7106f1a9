"""Trains in the user's own loop, which is a function of a run."""

import gc
import logging
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from numbers import Real
from typing import Any

import torch

from steepest.contenders.contender import Contender
from steepest.contenders.recipe import Recipe
from steepest.contenders.resolved import resolve_for_own_loop
from steepest.contenders.tuning import Tuning
from steepest.errors import SteepestError, describe, require_count
from steepest.execution.generators import reseed
from steepest.execution.jobs import Ended, Job
from steepest.execution.site import Site
from steepest.execution.torch_settings import Arithmetic, torch_settings
from steepest.files import existing_paths
from steepest.identity.fingerprint import Survey, fingerprint, survey
from steepest.identity.readings import digest_paths
from steepest.identity.recorder import Recorder
from steepest.isolation.overlap import keep_writes_of
from steepest.isolation.snapshot import StateSnapshot
from steepest.records import SHORT_LENGTH, Outcome, Planned, TaskFacts
from steepest.runners.base import Extent, Finish, StudyContext, Subject, Trainable
from steepest.runners.own_schedule import PROBE_LR, ScheduleWatch, StopRun
from steepest.runners.run import FunctionRun, RunMonitor
from steepest.runners.scores import as_outcome
from steepest.runners.worker_pool import WorkerPool, Workplan
from steepest.torch_internals import process_hooks

logger = logging.getLogger(__name__)

COLLECTED_SECONDS = 1.0  # The garbage of a quicker run is not worth the tenth of a second that collecting takes.


@dataclass(frozen=True, eq=False)
class Function(Trainable):
    """Compare optimizers in your own training loop, with your own schedule, precision and data.

    Args:
        train: A function that trains one model. It is given a `FunctionRun`, builds its optimizer with
            `run.optimizer(model)`, and returns its score, or `{"val": …, "test": …}`. A score of NaN means that the
            run diverged. The global random generators are seeded before it is called.
        higher_is_better: True for a score such as accuracy; False for a loss or an error.
        metric: What reports call the score.
        steps: The length of a whole run. If `train` fits its loop and schedule to `run.steps`, the study can tune on
            shorter runs.
        name: What reports and the default folder call the study; by default the function's name.
        reads: Files and folders that native code reads, as h5py does. An edit to them makes new runs.
        version: Any text or number. Change it to make new runs, when something has changed that cannot be seen.

    Example:
        ```
        def train(run):
            model = make_model()
            optimizer = run.optimizer(model)
            for step in range(run.steps):
                ...
            return validation_loss(model)

        steepest.compare(steepest.Function(train, higher_is_better=False, steps=2000), ["adamw", "muon"], runs=12)
        ```
    """

    train: Callable[[FunctionRun], Any]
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


@dataclass
class _FunctionAssignment:
    """All that it takes to call the function, here or in a worker."""

    function: Function
    recipes: Mapping[str, Recipe]
    threads: int
    arithmetic: Arithmetic
    code: Survey
    start: StateSnapshot
    # The peak of the loop's own schedule, or None if it has none, by the optimizer and the steps if it depends on them.
    own_peaks: dict[tuple[str | None, int | None], float | None] = field(default_factory=dict)
    # The learning rate of the first run in which an optimizer had these rates that cannot be scaled.
    first_lrs: dict[tuple[str, int, float], Any] = field(default_factory=dict)

    def arrive(self, device: torch.device) -> "_FunctionAssignment":
        self.arithmetic.adopt()
        return replace(self, start=StateSnapshot(self.function.train, self.recipes))

    def do(self, job: Job, device: torch.device) -> Ended:
        (planned,) = job.runs
        watch = ScheduleWatch(self._factor(planned))
        ended, _ = self._call(planned, device, watch)
        if watch.needs_probe:
            return self._probe(planned, device) or self.do(job, device)
        lr, (step, total) = planned.settings.get("lr"), watch.unscaled or (0, 0.0)
        if total and self.first_lrs.setdefault((planned.name, step, total), lr) != lr:
            raise SteepestError(
                f"From step {step} on, the function sets the same learning rate whatever the run's is, "
                'so that cannot be tuned. Make its learning rates multiples of run.settings["lr"].'
            )
        return ended

    def _steps(self, planned: Planned) -> int | None:
        return planned.steps or (self.function.steps and max(1, round(planned.length * self.function.steps)))

    def _factor(self, planned: Planned) -> float | None:
        """Return what the loop's own learning rates are multiplied by, or None if only a probe can tell."""
        if not isinstance(lr := planned.settings.get("lr"), Real) or not lr:
            return 1.0
        for (name, steps), peak in self.own_peaks.items():
            if name in (None, planned.name) and steps in (None, self._steps(planned)):
                return float(lr) / peak if peak else 1.0
        return None

    def _probe(self, planned: Planned, device: torch.device) -> Ended | None:
        """Find the peak of the loop's own schedule. If the probe fails, so does the run, which is returned."""
        watch = ScheduleWatch(1.0, is_probe=True)
        ended, used = self._call(replace(planned, settings=planned.settings | {"lr": PROBE_LR}), device, watch)
        if (outcome := ended.outcomes[0]).status == "failed":
            outcome.error = f"In a probe of its schedule, with lr={PROBE_LR:g} and no updates:\n{outcome.error}"
            return ended
        key = planned.name if "name" in used else None, self._steps(planned) if used & {"steps", "length"} else None
        self.own_peaks[key] = watch.own_peak
        if watch.own_peak:
            logger.info("The function's own learning rates peak at %g, and are scaled to each run's.", watch.own_peak)
        return None

    def _call(self, planned: Planned, device: torch.device, watch: ScheduleWatch) -> tuple[Ended, set[str]]:
        """Call the function once, and put back what it changed. Also returns what it read of its run."""
        monitor = RunMonitor(watch)
        run = FunctionRun(planned, self.recipes[planned.name], self._steps(planned), device, monitor)
        with (
            monitor.step_hook,
            torch_settings(device, self.threads),
            self.start,
            Recorder(self.code.files, monitor.note_load, self.code.reads_argv) as recorder,
        ):
            reseed(planned.seed, device)
            outcome = self._outcome(run, planned, monitor)
            outcome.seconds = outcome.worker_seconds = monitor.seconds
        outcome.curves, outcome.reading = monitor.curves, recorder.inputs.reading
        monitor.optimizers.clear()
        monitor.weights.clear()
        if outcome.worker_seconds > COLLECTED_SECONDS:
            gc.collect()  # Reference cycles would keep this model and its optimizer's state beside the next.
        trace = [*outcome.curves.train_loss, *outcome.curves.held_out_metric]
        return Ended([outcome], trace, inputs=recorder.inputs), monitor.used

    def _outcome(self, run: FunctionRun, planned: Planned, monitor: RunMonitor) -> Outcome:
        try:
            score = self.function.train(run)
        except StopRun:
            return Outcome("diverged")  # Or it was stopped for its schedule's sake, and this outcome is not used.
        except (SteepestError, torch.AcceleratorError):
            raise
        except Exception as error:
            monitor.check_weights(raised=True)
            return Outcome("diverged") if monitor.has_diverged else Outcome("failed", error=describe(error))
        monitor.refuse_resuming()
        monitor.check_weights()
        outcome = Outcome("diverged") if monitor.has_diverged else as_outcome(score)
        return monitor.checked(outcome, planned, self.recipes[planned.name]) if outcome.status == "ok" else outcome


class FunctionRunner:
    """Trains the runs of a `Function`, one at a time unless the user asks for workers."""

    def __init__(
        self, function: Function, contenders: Sequence[Contender], tuning: Tuning, site: Site, context: StudyContext
    ) -> None:
        site = site.one_at_a_time()
        code = survey((function.train, process_hooks()))
        start = StateSnapshot(function.train, contenders, process_hooks(), *code.modules)
        decisive = code.digest, function.steps, function.version, digest_paths(function.reads)
        key = fingerprint((*decisive, *Arithmetic.current(), site.identity))
        with start:
            optimizers = {contender.name: resolve_for_own_loop(contender, tuning) for contender in contenders}
        facts = TaskFacts.of_own_loop(function.name, function.metric, function.higher_is_better, function.steps)
        self.subject = Subject(facts, key, optimizers, site.environment, short_length=SHORT_LENGTH)
        if function.steps is None:
            why_whole = "The function takes no length. Give it steps, and have it train for run.steps."
            self.subject = replace(self.subject, short_length=None, why_whole=why_whole)
        self.pool = WorkerPool(site, facts.ways, function.reads, only_if_asked=True)
        keep_writes_of(context.callbacks, start)
        recipes = {name: optimizer.recipe for name, optimizer in optimizers.items()}
        code = code._replace(modules=[])  # The snapshot has them now, and workers need not be sent them.
        self.here = _FunctionAssignment(function, recipes, site.threads, Arithmetic.current(), code, start)
        self.for_workers = lambda: replace(self.here, start=StateSnapshot())

    @property
    def workers(self) -> int:
        """How many runs would train at once."""
        return self.pool.workers

    def seconds(self, runs: Sequence[Planned]) -> None:
        """Only a run can tell how long the function takes."""

    def train(self, runs: Sequence[Planned], due: Collection[Planned], extent: Extent, finish: Finish) -> None:
        """Train the runs of a round that are `due`, and pass their outcomes to `finish`."""

        def plan(waiting: list[Planned]) -> Workplan:
            sample = self.pool.sample(waiting, self.subject.optimizers)
            audited = Job((sample,), is_audited=True) if sample else None
            return Workplan(self.here, self.for_workers, [Job((run,)) for run in waiting], extent.left, None, audited)

        self.pool.train_round(due, plan, finish)
