"""One call's studies: of one task, or of a suite's tasks in turn."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from steepest.comparison.axis import Axis
from steepest.comparison.costs import Cost, Costs
from steepest.comparison.driver import Driver, open_driver
from steepest.comparison.options import CallOptions
from steepest.comparison.task_names import Trained
from steepest.contenders.spaces import as_json
from steepest.errors import SteepestError
from steepest.files import STUDY_FILE, SUITE_FILE, safe_name
from steepest.results import EXPORTS, Results, Suite
from steepest.study.designs.choice import Plan
from steepest.study.loading import SuiteMaker, load_suite, of_latest_command
from steepest.study.storage import folders
from steepest.study.storage.store import NotBegunError, Store
from steepest.tasks.task import Task

Lazy = Trained | Callable[[], Trained]


def run_study(task: Trained, folder: Path, options: CallOptions) -> Results | Cost:
    """Run one task's study in its folder. A dry run returns what is left of it."""
    _prepare([task], [folder], options)
    with open_driver(task, folder, options) as driver:
        cost = driver.start(options.plan, options.seconds, options.started + options.seconds)
        return cost if options.dry_run else driver.run()


def run_suite(
    tasks: Mapping[str, Lazy],
    folder: Path,
    options: CallOptions,
    axis: Axis | None = None,
    make: SuiteMaker = of_latest_command,
) -> Suite | Costs:
    """Run each task's study in a folder of its own. A dry run returns what is left of each.

    Args:
        tasks: The tasks by name. A function is called in its turn, so that only one such task's data is held at a time.
        folder: The suite's folder. A paper's earlier columns stay in it.
        options: The options of the call.
        axis: What is varied, if the tasks are its points.
        make: Makes the suite from the studies' results.
    """
    folders.check_free(folder, SUITE_FILE, EXPORTS)
    _prepare(tasks.values(), [folder / safe_name(name) for name in tasks], options)
    if options.dry_run:
        return _estimate_suite(tasks, folder, options, axis)
    results: dict[str, Results] = {}
    with folders.claim(folder), ExitStack() as stack:
        scopes = {name: stack.enter_context(ExitStack()) for name in tasks}

        def open_one(name: str) -> Driver:
            return scopes[name].enter_context(open_driver(_built(tasks[name]), folder / safe_name(name), options))

        # The tasks that are at hand are all checked before any trains.
        ready = {name: open_one(name) for name, task in tasks.items() if isinstance(task, Trained)}
        try:
            for position, name in enumerate(tasks):
                driver = ready.pop(name) if name in ready else open_one(name)
                folders.set_suite_tasks(folder, [*folders.suite_tasks(folder), name] if options.plan.picks else tasks)
                now = time.monotonic()
                deadline = now + (options.started + options.seconds - now) / (len(tasks) - position)
                start = list(results.values())[-1].recommended if results and axis else {}
                try:
                    driver.start(_at_point(options.plan, axis, name, start), options.seconds / len(tasks), deadline)
                    driver.run()
                finally:
                    if driver.results is not None:
                        results[name] = driver.results
                if driver.has_trained and position < len(tasks) - 1:  # A job that is killed then leaves an overview.
                    load_suite(folder, make, results).save()
                scopes[name].close()
                del driver
        finally:
            if results:
                suite = load_suite(folder, make, results)
                suite.save()
    return suite


def _estimate_suite(tasks: Mapping[str, Lazy], folder: Path, options: CallOptions, axis: Axis | None) -> Costs:
    """Along an axis, usual settings stand in for those that the point before will find."""
    costs, allowed = Costs(), options.seconds / len(tasks)
    for name, task in tasks.items():
        deadline = time.monotonic() + allowed
        with open_driver(_built(task), folder / safe_name(name), options) as driver:
            usual = {key: as_json(own.usual_settings) for key, own in driver.runner.subject.optimizers.items()}
            costs[name] = driver.start(_at_point(options.plan, axis, name, usual if costs else {}), allowed, deadline)
        del driver
    return costs


def _built(task: Lazy) -> Trained:
    return task if isinstance(task, Trained) else task()


def _at_point(plan: Plan, axis: Axis | None, point: str, start: Mapping[str, Mapping[str, Any]]) -> Plan:
    plan = replace(plan, in_suite=True)
    return plan if axis is None else replace(plan, axis=axis.name, value=axis.values[point], start=start)


def _prepare(tasks: Collection[Lazy], study_folders: Iterable[Path], options: CallOptions) -> None:
    """Refuse a folder that is taken, damaged or among the inputs. Then start workers, which import torch meanwhile."""
    inputs = [Path(path).resolve() for task in tasks for path in getattr(task, "reads", ())]
    for folder in study_folders:
        if outer := next(filter(folder.resolve().is_relative_to, inputs), None):
            raise SteepestError(f"reads has {outer}, which holds the study's own folder. Name only the inputs in it.")
        folders.check_free(folder, STUDY_FILE, EXPORTS)
        with closing(Store(folder)) as store, suppress(NotBegunError):
            store.outcomes()
            store.load_plan()
    may_use_workers = options.site.is_asked_for or any(isinstance(task, Task) or callable(task) for task in tasks)
    if may_use_workers and not options.dry_run:
        options.site.warm("steepest.runners.task.assignment")
