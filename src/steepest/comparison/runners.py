"""From a task to the runner that trains it, with the options that do not suit the task refused."""

from steepest.comparison.options import CallOptions
from steepest.comparison.task_names import Trained
from steepest.contenders import spaces
from steepest.contenders.contender import Contender, gather
from steepest.contenders.traits import code_digest
from steepest.contenders.tuning import Tuning
from steepest.errors import SteepestError
from steepest.execution.site import Site
from steepest.identity.fingerprint import fingerprint
from steepest.runners.base import Runner, StudyContext, Trainable
from steepest.runners.command.command import Command
from steepest.runners.command.runner import runner_for
from steepest.runners.function import Function, FunctionRunner
from steepest.runners.task.runner import TaskRunner
from steepest.tasks.task import Task


def make_runner(task: Trained, options: CallOptions, context: StudyContext) -> Runner:
    """Check the task and the optimizers. For a script, that takes its first run."""
    contenders = gather(options.optimizers if isinstance(task, Task) else task.field(options.optimizers))
    plan = options.plan
    plan.check([contender.name for contender in contenders])
    if options.site.slurm and not isinstance(task, Command):
        raise SteepestError(
            'cluster="slurm" submits a job for each run of a Command. For a Task or a Function, start Dask workers on '
            "Slurm: see docs/clusters.md."
        )
    if not options.command:
        decisive = options.tuning, plan.is_grid, plan.trials, plan.seed, plan.baseline, plan.target, options.variant
        options.command = fingerprint((sorted(map(_digest, contenders)), *decisive))
    if isinstance(task, Task):
        return TaskRunner(task, contenders, options.tuning, _site_for(task, options), context)
    _check_own_loop(task, options)
    if isinstance(task, Command):
        return runner_for(task, contenders, options.tuning, options.site, context)
    assert isinstance(task, Function)
    return FunctionRunner(task, contenders, options.tuning, options.site, context)


def _check_own_loop(task: Trainable, options: CallOptions) -> None:
    """Refuse the options that only our loop can follow."""
    given = {
        "schedule": options.tuning.schedule != Tuning.schedule,
        "precision": options.site.precision != "fp32",
        "compile": options.site.compile,
        "keep_weights": options.keeps_weights,
    }
    if option := next(filter(given.get, given), None):
        raise SteepestError(f"{option} is for a Task. {task.name} has its own loop, so see to that there.")
    if options.plan.equal == "time" and task.steps is None:
        raise SteepestError(
            f"Equal time sets each run's length, and {task.name} takes none. Give it steps, and use run.steps in a "
            "function or {steps} in a command."
        )


def _site_for(task: Task, options: CallOptions) -> Site:
    if not options.site.could_take_tf32:
        return options.site
    if getattr(getattr(task.model, "func", task.model), "__module__", "").startswith("steepest."):
        return options.site.in_tf32()
    options.display.say('Matrix products are in full fp32. On recent GPUs precision="tf32" can be twice as fast.')
    return options.site


def _digest(contender: Contender) -> str:
    space = spaces.descriptions(contender.space or {})
    return fingerprint((contender.name, code_digest(contender), space, contender.fixed, contender.schedule))
