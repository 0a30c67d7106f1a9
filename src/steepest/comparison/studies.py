"""One call's studies: of one task, or of a suite's tasks in turn."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from steepest.comparison.axis import Axis
from steepest.comparison.costs import Cost, Costs
from steepest.comparison.driver import Driver, open_driver
from steepest.comparison.options import CallOptions
from steepest.comparison.task_names import Trained
from steepest.contenders.spaces import as_json
from steepest.files import STUDY_FILE, SUITE_FILE, safe_name
from steepest.results import EXPORTS, Results, Suite
from steepest.study.designs.choice import Plan
from steepest.study.loading import SuiteMaker, load_suite, of_latest_command
from steepest.study.storage import folders
from steepest.study.storage.store import check_store
from steepest.tasks.task import Task

Lazy = Trained | Callable[[], Trained]


def run_study(task: Trained, folder: Path, options: CallOptions) -> Results:
    """Run one task's study in its folder."""
    _start_workers([task], options)
    with open_driver(task, folder, options) as driver:
        options.display.say(str(driver.start(options.plan, options.seconds, options.started + options.seconds)))
        return driver.run()


def run_suite(
    tasks: Mapping[str, Lazy],
    folder: Path,
    options: CallOptions,
    axis: Axis | None = None,
    make: SuiteMaker = of_latest_command,
) -> Suite:
    """Run each task's study in a folder of its own. A paper's earlier columns stay in its suite."""
    _start_workers(list(tasks.values()), options)
    results: dict[str, Results] = {}
    with folders.claim(folder), ExitStack() as stack:
        scopes = {name: stack.enter_context(ExitStack()) for name in tasks}

        def open_one(name: str) -> Driver:
            return scopes[name].enter_context(open_driver(_built(tasks[name]), folder / safe_name(name), options))

        # A task given as a function is built when its turn comes, so that a suite holds one such task's data at a time.
        ready = {name: open_one(name) for name, task in tasks.items() if isinstance(task, Trained)}
        try:
            for position, name in enumerate(tasks):
                driver = ready.pop(name) if name in ready else open_one(name)
                folders.set_suite_tasks(folder, [*folders.suite_tasks(folder), name] if options.plan.picks else tasks)
                now = time.monotonic()
                deadline = now + (options.started + options.seconds - now) / (len(tasks) - position)
                start = list(results.values())[-1].recommended if results and axis else {}
                plan = _at_point(options.plan, axis, name, start)
                try:
                    options.display.say(str(driver.start(plan, options.seconds / len(tasks), deadline)))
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


def estimate_study(
    task: Lazy, options: CallOptions, share: float = 1, axis: Axis | None = None, point: str = ""
) -> Cost:
    """What a study would cost from scratch, given this share of the call's time. Nothing is written."""
    allowed = options.seconds * share
    deadline = (options.started if share == 1 else time.monotonic()) + allowed
    with open_driver(_built(task), None, options) as driver:
        is_first = axis is None or point == next(iter(axis.values))
        usual = {name: as_json(each.usual_settings) for name, each in driver.runner.subject.entrants.items()}
        cost = driver.start(_at_point(options.plan, axis, point, {} if is_first else usual), allowed, deadline)
    options.display.say(str(cost))
    return cost


def estimate_suite(tasks: Mapping[str, Lazy], options: CallOptions, axis: Axis | None = None) -> Costs:
    """What each task's study would cost from scratch."""
    return Costs({name: estimate_study(task, options, 1 / len(tasks), axis, name) for name, task in tasks.items()})


def check_folders(folder: Path, names: Sequence[str] | None) -> None:
    """Refuse a folder that holds something else, or is damaged. `names` are a suite's tasks."""
    if names is not None:
        folders.check_free(folder, SUITE_FILE, EXPORTS)
    for each in [folder] if names is None else [folder / safe_name(name) for name in names]:
        folders.check_free(each, STUDY_FILE, EXPORTS)
        check_store(each)


def _built(task: Lazy) -> Trained:
    return task if isinstance(task, Trained) else task()


def _at_point(plan: Plan, axis: Axis | None, point: str, start: Mapping[str, Mapping[str, Any]]) -> Plan:
    return plan if axis is None else replace(plan, axis=axis.name, value=axis.values[point], start=start)


def _start_workers(tasks: Sequence[Lazy], options: CallOptions) -> None:
    """They import torch while the task is being checked."""
    if options.site.is_asked_for or any(isinstance(task, Task) or callable(task) for task in tasks):
        options.site.warm("steepest.runners.task.assignment")
