"""One call's studies: of one task, or of a suite's in turn."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

from steepest.comparison.axis import Axis
from steepest.comparison.conduct import Callback, Conductor
from steepest.comparison.costs import Cost, Costs
from steepest.comparison.progress import Display
from steepest.comparison.task_names import Trained
from steepest.comparison.weights import keep_weights
from steepest.contenders import spaces
from steepest.contenders.contender import Contender, gather
from steepest.contenders.entrants import Entrant, code_digest
from steepest.contenders.knobs import Tuning
from steepest.errors import SteepestError
from steepest.execution.devices import unusable_gpu
from steepest.execution.site import Site
from steepest.files import STUDY_FILE, SUITE_FILE, safe_name
from steepest.identity.fingerprint import fingerprint
from steepest.records import TaskFacts
from steepest.results import EXPORTS, Results, Suite
from steepest.runners.base import Runner, StudyContext, Subject, Trainable
from steepest.runners.task.runner import TaskRunner
from steepest.study.designs.choice import Plan
from steepest.study.loading import SuiteMaker, load_suite, of_latest_command
from steepest.study.storage import folders
from steepest.study.storage.store import Store, check_store
from steepest.study.study import Opener, Study
from steepest.tasks.task import Task

Lazy = Trained | Callable[[], Trained]


@dataclass
class Session:
    optimizers: Any
    tuning: Tuning
    plan: Plan
    site: Site
    display: Display
    seconds: float = math.inf
    callbacks: Sequence[Callback] = ()
    opener: Opener = Study.over
    started: float = field(default_factory=monotonic)
    keeps_weights: bool = False
    options: Any = None  # whatever else makes one command's studies differ from another's
    axis: Axis | None = None  # if the tasks are the points of one
    arguments: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.command = ""
        self.callbacks = [self.callbacks] if callable(self.callbacks) else list(self.callbacks)
        if not all(map(callable, self.callbacks)):
            raise SteepestError("callbacks must be functions of a run.")
        if self.site.environment["device"] == "cpu" and self.site.has_default_device and (warning := unusable_gpu()):
            self.display.say(warning)

    def cost(self, task: Lazy, share: float = 1, point: str = "") -> Cost:
        """From scratch. Nothing is written."""
        allowed = self.seconds * share
        deadline = (self.started if share == 1 else monotonic()) + allowed
        runner = self._runner(task)
        is_first = self.axis is None or point == next(iter(self.axis.values))
        usual = {name: spaces.as_json(each.usual_settings) for name, each in runner.subject.entrants.items()}
        self._move_to(point, {} if is_first else usual)
        conductor = self._conductor(runner, allowed, deadline)
        with self.display.activity("Starting"), closing(conductor.open(None)) as study:
            cost = conductor.cost(study)
        self.display.say(str(cost))
        return cost

    def costs(self, tasks: dict[str, Lazy]) -> Costs:
        return Costs({name: self.cost(task, 1 / len(tasks), name) for name, task in tasks.items()})

    def study(self, task: Trained, folder: Path) -> Results:
        results: dict[str, Results] = {}
        self._warm([task])
        self._run(task.name, self._runner(task, folder), folder, self.seconds, self.started + self.seconds, results)
        return results[task.name]

    def suite(
        self, tasks: dict[str, Lazy], folder: Path, make: SuiteMaker = of_latest_command, adds_up: bool = False
    ) -> Suite:
        """If it `adds_up`, the folder's earlier tasks stay in it."""
        self._warm(list(tasks.values()))
        places = {name: folder / safe_name(name) for name in tasks}
        # A task given as a function is built when its turn comes, so that a suite holds one such task's data at a time.
        ready = {name: self._runner(each, places[name]) for name, each in tasks.items() if isinstance(each, Trained)}
        results: dict[str, Results] = {}
        with folders.claim(folder):
            try:
                for position, (name, each) in enumerate(tasks.items()):
                    runner = ready.pop(name) if name in ready else self._runner(each, places[name])
                    folders.set_suite_tasks(folder, [*folders.suite_tasks(folder), name] if adds_up else tasks)
                    deadline = monotonic() + (self.started + self.seconds - monotonic()) / (len(tasks) - position)
                    self._move_to(name, list(results.values())[-1].recommended if results and self.axis else {})
                    trained = self._run(name, runner, places[name], self.seconds / len(tasks), deadline, results)
                    if trained and position < len(tasks) - 1:  # so that a job that is killed leaves an overview
                        load_suite(folder, make, results).save()
            finally:
                if results:
                    suite = load_suite(folder, make, results)
                    suite.save()
        return suite

    def _move_to(self, point: str, start: Mapping[str, Mapping[str, Any]]) -> None:
        if self.axis is not None:
            self.plan = replace(self.plan, axis=self.axis.name, value=self.axis.values[point], start=start)

    def _warm(self, tasks: list[Lazy]) -> None:
        if self.site.is_asked_for or any(isinstance(task, Task) or callable(task) for task in tasks):
            self.site.warm("steepest.runners.task.assignment")

    def _runner(self, task: Lazy, folder: Path | None = None) -> Runner:
        task = task if isinstance(task, Trained) else task()
        contenders = gather(self.optimizers if isinstance(task, Task) else task.field(self.optimizers))
        self.plan.check([contender.name for contender in contenders])
        plan = self.plan
        options = self.tuning, plan.is_grid, plan.trials, plan.seed, plan.baseline, plan.target, self.options
        self.command = self.command or fingerprint((sorted(map(_digest, contenders)), *options))
        with self.display.activity(f"Checking {task.name}"):
            if isinstance(task, Task):
                return TaskRunner(task, contenders, self.tuning, self._site_for(task))
            self._check_own_loop(task)
            if folder is not None:
                folder.mkdir(parents=True, exist_ok=True)
            store = Store(folder, write=True)
            recall, remember = partial(store.recall, "runner"), partial(store.remember, "runner")
            context = StudyContext(
                folder, self.plan.seed, self.display.say, self._check_budget, recall, remember, self.arguments
            )
            return task.runner(contenders, self.tuning, self.site, context)

    def _check_own_loop(self, task: Trainable) -> None:
        """Refuse the options that only our loop can follow."""
        given = {
            "schedule": self.tuning.schedule != Tuning.schedule,
            "precision": self.site.precision != "fp32",
            "compile": self.site.compile,
            "keep_weights": self.keeps_weights,
        }
        if option := next(filter(given.get, given), None):
            raise SteepestError(f"{option} is for a Task. {task.name} has its own loop, so see to that there.")
        if self.plan.equal == "time" and task.steps is None:
            raise SteepestError(
                f"Equal time sets each run's length, and {task.name} takes none. Give it steps, and use run.steps in a "
                "function or {steps} in a command."
            )

    def _check_budget(self, entrants: Mapping[str, Entrant]) -> None:
        self.opener(Subject(TaskFacts.of_own_loop("", "", True), "", entrants, {}), self.plan, None, "").close()

    def _site_for(self, task: Task) -> Site:
        if not self.site.could_take_tf32:
            return self.site
        if getattr(getattr(task.model, "func", task.model), "__module__", "").startswith("steepest."):
            return self.site.in_tf32()
        self.display.say('Matrix products are in full fp32. On recent GPUs precision="tf32" can be twice as fast.')
        return self.site

    def _conductor(self, runner: Runner, allowed: float, deadline: float) -> Conductor:
        return Conductor(runner, self.plan, self.opener, self.command, self.display, self.callbacks, allowed, deadline)

    def _run(
        self, name: str, runner: Runner, folder: Path, allowed: float, deadline: float, results: dict[str, Results]
    ) -> bool:
        """Run one study, add its results even if it is interrupted, and say whether anything was trained."""
        conductor = self._conductor(runner, allowed, deadline)
        if allowed == math.inf:
            conductor.open(None).close()  # a budget that is too small leaves no folder behind
        with ExitStack() as stack:
            stack.enter_context(folders.claim(folder))
            with self.display.activity("Starting"):
                study = stack.enter_context(closing(conductor.open(folder)))
                cost = conductor.cost(study)
            if study.has_other_runs:
                self.display.say(
                    "The runs already in the folder are of other code, data or settings, so none is reused."
                )
            self.display.say(str(cost))

            def report() -> Results:
                made = results[name] = study.results()
                made.save()
                return made

            try:
                with self.display.activity("Starting"):
                    conductor.conduct(study)
            except KeyboardInterrupt:
                self.site.close()
                self.display.say(f"{report()}\n\nInterrupted. The same command resumes the study.")
                raise
            made = report()
            if self.keeps_weights and isinstance(runner, TaskRunner):
                with self.display.activity("Training the leader for its weights"):
                    made.weights = keep_weights(made, study, runner)
            return study.told > 0


def check_folders(folder: Path, names: Sequence[str] | None) -> None:
    """Refuse a folder that holds something else, or is damaged. `names` are a suite's tasks."""
    if names is not None:
        folders.check_free(folder, SUITE_FILE, EXPORTS)
    for place in [folder] if names is None else [folder / safe_name(name) for name in names]:
        folders.check_free(place, STUDY_FILE, EXPORTS)
        check_store(place)


def _digest(contender: Contender) -> str:
    space = spaces.descriptions(contender.space or {})
    return fingerprint((contender.name, code_digest(contender), space, contender.fixed, contender.schedule))
