"""Holds the options that all studies of one `compare` or `reproduce` call share, and makes each task's runner."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from steepest.comparison.progress import Display
from steepest.comparison.task_names import Trained
from steepest.contenders import spaces
from steepest.contenders.contender import Contender, code_digest, gather
from steepest.contenders.tuning import Tuning
from steepest.errors import SteepestError
from steepest.execution.devices import unusable_gpu
from steepest.execution.site import Site
from steepest.identity.fingerprint import fingerprint
from steepest.records import Run
from steepest.runners.base import Runner, StudyContext, Trainable
from steepest.runners.command.command import Command
from steepest.runners.command.runner import runner_for
from steepest.runners.function import Function, FunctionRunner
from steepest.runners.task.runner import TaskRunner
from steepest.study.designs.choice import Plan
from steepest.tasks.task import Task

Callback = Callable[[Run], object]


@dataclass
class CallOptions:
    """The options of one call, as `compare` describes them."""

    optimizers: Any
    tuning: Tuning  # This says which hyperparameters are searched, and which are set in every optimizer.
    plan: Plan  # This holds the budget of runs and the seed.
    site: Site  # This holds the device, precision and workers.
    display: Display
    seconds: float  # The time for all the studies together, which may be infinite.
    callbacks: Sequence[Callback] = ()
    dry_run: bool = False
    keep_weights: bool = False
    started: float = field(default_factory=monotonic)
    variant: Any = None  # Further options that change results, such as epochs. They only go into the hash `command`.
    arguments: Mapping[str, Any] = field(default_factory=dict)  # These are stored as given, for `steepest resume`.
    command: str = ""  # This is a hash, not a shell command. Stored studies that share it are loaded as one suite.

    def __post_init__(self) -> None:
        self.callbacks = [self.callbacks] if callable(self.callbacks) else list(self.callbacks)
        if not all(map(callable, self.callbacks)):
            raise SteepestError("callbacks must be functions of a run.")
        if self.site.environment["device"] == "cpu" and self.site.has_default_device and (warning := unusable_gpu()):
            self.display.say(warning)

    def make_runner(self, task: Trained, context: StudyContext) -> Runner:
        """Check the task and the optimizers, and return their runner. For a script, the check is its first run."""
        contenders, plan = gather(self.optimizers if isinstance(task, Task) else task.field(self.optimizers)), self.plan
        plan.check([contender.name for contender in contenders])
        if self.site.slurm and not isinstance(task, Command):
            raise SteepestError(
                'cluster="slurm" submits a job for each run of a Command. For a Task or a Function, start Dask '
                "workers on Slurm: see docs/clusters.md."
            )
        if not self.command:
            decisive = self.tuning, plan.is_grid, plan.trials, plan.seed, plan.baseline, plan.target, self.variant
            self.command = fingerprint((sorted(map(_digest, contenders)), *decisive))
        if isinstance(task, Task):
            return TaskRunner(task, contenders, self.tuning, self._site_for(task), context)
        self._check_own_loop(task)
        if isinstance(task, Command):
            return runner_for(task, contenders, self.tuning, self.site, context)
        assert isinstance(task, Function)
        return FunctionRunner(task, contenders, self.tuning, self.site, context)

    def _check_own_loop(self, task: Trainable) -> None:
        """Refuse the options that a script or function cannot follow, since it has its own training loop."""
        given = {
            "schedule": self.tuning.schedule != Tuning.schedule,
            "precision": self.site.precision != "fp32",
            "compile": self.site.compile,
            "keep_weights": self.keep_weights,
        }
        if option := next(filter(given.get, given), None):
            raise SteepestError(f"{option} is for a Task. {task.name} has its own loop, so see to that there.")
        if self.plan.equal == "time" and task.steps is None:
            raise SteepestError(
                f"Equal time sets each run's length, and {task.name} takes none. Give it steps, and use run.steps in "
                "a function or {steps} in a command."
            )

    def _site_for(self, task: Task) -> Site:
        """Switch a built-in task to tf32 on a GPU. For the user's own task, only suggest that speed-up."""
        if self.site.could_take_tf32:
            if getattr(getattr(task.model, "func", task.model), "__module__", "").startswith("steepest."):
                return self.site.in_tf32()
            self.display.say('Matrix products are in full fp32. On recent GPUs precision="tf32" can be twice as fast.')
        return self.site


def _digest(contender: Contender) -> str:
    space = spaces.descriptions(contender.space or {})
    return fingerprint((contender.name, code_digest(contender), space, contender.fixed, contender.schedule))
