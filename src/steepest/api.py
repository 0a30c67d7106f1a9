"""`compare`: from tasks and optimizers to results."""

import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from time import monotonic
from typing import Any

import torch

from steepest.contenders import spaces
from steepest.contenders.contender import Contender, gather
from steepest.errors import SteepestError
from steepest.files import DEFAULT_FOLDER, STUDY_FILE, SUITE_FILE, safe_name
from steepest.reopen import Builder, load_suite, suite_class
from steepest.results import EXPORTS, Results, Suite
from steepest.study import folders, resources
from steepest.study.costs import Costs
from steepest.study.driver import Driver
from steepest.study.entrants import code_digest
from steepest.study.executors import Executor, InProcess, LocalWorkers
from steepest.study.options import DEFAULT_REPEATS, TIMED_REPEATS, Options, parse_time
from steepest.study.preparation import Prepared, prepare
from steepest.study.progress import Display
from steepest.study.store import check_store, open_store
from steepest.study.task_names import find_task
from steepest.tasks.task import Task
from steepest.training.fingerprint import fingerprint

TaskLike = Task | str | os.PathLike[str] | Callable[[], Task]


def compare(
    task: TaskLike | Mapping[str, TaskLike] | Sequence[TaskLike] = "digits",
    optimizers: Any = None,
    *,
    repeats: int | None = None,
    trials: int = 8,
    lr: tuple[float, float] | None = None,
    epochs: int | None = None,
    time: str | float | None = None,
    seed: int = 0,
    model: str | None = None,
    baseline: str | None = None,
    schedule: str = "cosine",
    dry_run: bool = False,
    out: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    threads: int = 1,
    device: str | torch.device | Sequence[str | torch.device] | None = None,
    precision: str = "fp32",
    cluster: Any = None,
    progress: bool = True,
    _picks: Collection[str] | None = None,  # for `reproduce`, whose runs add up in a folder: see `Driver`
) -> Any:
    """Tune each optimizer on the task, over and over, and judge which is best.

    Every finished run is stored, so the same call again resumes, and a larger one reuses what is there.

    Args:
        task: A `Task`, a built-in name, "file.py:name" or a folder of images. A dict or list of them is a suite.
        optimizers: Names, "papers", "all", "file.py:name", optimizer classes and `Contender`s. By default, the
            papers' eleven, "adamw" and "muon".
        repeats: Independent attempts at tuning: 10, or with `time` as many as fit, up to 100.
        trials: Runs in each attempt. With 0, each optimizer keeps its defaults.
        lr: The range of learning rates to search, in place of a pilot for each optimizer.
        epochs: In place of the task's own length.
        time: A budget such as "20m". No repeat starts that is not expected to end within it.
        seed: Decides splits, initial weights, batches and trials.
        model: The model for a folder of images, such as "cnn1".
        baseline: The optimizer that the report measures the others against.
        schedule: "cosine", "linear", "warmup" or "constant".
        dry_run: Check everything with a few trial steps, print the cost, and write nothing.
        out: The folder for the results; by default `steepest-runs/<task name>`.
        workers: Worker processes; by default as many as cores and memory allow. With 0, train in this process.
        threads: CPU threads of each worker.
        device: One device, or several of one kind to share the runs; by default CUDA if present.
        precision: "fp32", or "bf16" for autocast.
        cluster: A Dask scheduler's address, or a client, in place of local workers.
        progress: Whether to show progress on standard error.

    Returns:
        `Results` for one task and a `Suite` for several. A dry run gives a `Cost`, or `Costs` by task.

    Raises:
        SteepestError: For anything that the caller can put right, as early as it can be found.
    """
    started = monotonic()
    budget = math.inf if time is None else parse_time(time)
    if repeats is None:
        repeats = DEFAULT_REPEATS if time is None else TIMED_REPEATS
    options = Options(repeats, trials, lr, seed, baseline, schedule, workers, threads, precision)
    contenders = gather(optimizers)
    options = options.checked_against([contender.name for contender in contenders])
    display = Display(progress)
    with ExitStack() as stack:
        executor, trial_device = _executor(options, device, cluster)
        stack.enter_context(closing(executor))
        found = find_task(task, model, epochs)
        is_suite = not isinstance(found, Task)
        tasks = {found.name: found} if isinstance(found, Task) else found
        folder = Path(out).expanduser() if out else DEFAULT_FOLDER / safe_name("+".join(tasks))
        places = {name: folder / safe_name(name) if is_suite else folder for name in tasks}
        if is_suite:
            folders.check_free(folder, SUITE_FILE, EXPORTS)
            if _picks is None and suite_class(folder) is not Suite:
                raise SteepestError(f"{folder} holds the reproduction of a paper. Choose another folder.")
        for place in places.values():
            folders.check_free(place, STUDY_FILE, EXPORTS)
            check_store(place)
        command = fingerprint((sorted(map(_digest, contenders)), trials, lr, epochs, seed, model, schedule, precision))
        session = _Session(contenders, options, executor, trial_device, display, command, _picks)
        if dry_run:
            costs = {name: session.cost(each, budget / len(tasks)) for name, each in tasks.items()}
            return Costs(costs) if is_suite else costs.popitem()[1]
        executor.warm()
        # A task given as a function is built when its turn comes, so that a suite holds one such task's data at a time.
        ready = {name: session.prepare(each) for name, each in tasks.items() if isinstance(each, Task)}
        results: dict[str, Results] = {}
        if is_suite:
            stack.enter_context(folders.claim(folder))
        try:
            for position, (name, each) in enumerate(tasks.items()):
                prepared = ready.pop(name) if name in ready else session.prepare(each)
                if is_suite:
                    folders.set_suite_tasks(folder, tasks if _picks is None else [*folders.suite_tasks(folder), name])
                deadline = monotonic() + (started + budget - monotonic()) / (len(tasks) - position)
                trained = session.run(prepared, places[name], deadline, results)
                if trained and position < len(tasks) - 1:  # so that a job that is killed leaves an overview
                    load_suite(folder, results).save()
        finally:
            if is_suite and results:
                suite = load_suite(folder, results)
                suite.save()
        return suite if is_suite else results.popitem()[1]


def _digest(contender: Contender) -> str:
    space = {name: spaces.describe(values).description for name, values in (contender.space or {}).items()}
    return fingerprint((contender.name, code_digest(contender), space, contender.fixed, contender.schedule))


def _executor(options: Options, device: Any, cluster: Any) -> tuple[Executor, torch.device]:
    """Where the runs happen, and the device for trial steps in this process."""
    devices = resources.parse_devices(device or resources.best_device())
    if cluster is not None:
        if options.workers is not None or len(devices) > 1:
            raise SteepestError("A cluster has its own workers and devices: give no workers, and at most one device.")
        if find_spec("distributed") is None:
            raise SteepestError("Clusters need Dask: install steepest with its `cluster` extra.")
        from steepest.study.cluster import Cluster

        here = devices[0] if resources.is_present(devices[0]) else torch.device("cpu")
        return Cluster(cluster, devices[0] if device else None), here
    for each in devices:
        if not resources.is_present(each):
            raise SteepestError(f"This machine has no {each} device that torch can use.")
    if options.workers is not None and max(1, options.workers) < len(devices):
        raise SteepestError(f"{len(devices)} devices need at least as many workers.")
    if options.workers == 0:
        return InProcess(devices[0]), devices[0]
    return LocalWorkers(devices, options.threads, options.workers), devices[0]


@dataclass(frozen=True)
class _Session:
    """What the studies of one call share."""

    contenders: list[Contender]
    options: Options
    executor: Executor
    device: torch.device
    display: Display
    command: str
    picks: Collection[str] | None

    def prepare(self, task: Task | Callable[[], Task]) -> Prepared:
        task = task if isinstance(task, Task) else task()
        with self.display.activity(f"Checking {task.name}"):
            return prepare(task, self.contenders, self.options, self.device)

    def cost(self, task: Task | Callable[[], Task], seconds: float) -> Any:
        prepared = self.prepare(task)
        if self.picks is not None:
            prepared = replace(prepared, entrants={name: prepared.entrants[name] for name in self.picks})
        self.executor.size_for(prepared.task.job_bytes)
        cost = prepared.whole_cost(self.executor.workers, seconds)
        self.display.announce(cost)
        return cost

    def run(self, prepared: Prepared, folder: Path, deadline: float, results: dict[str, Results]) -> bool:
        """Run one study, add its results even if it is interrupted, and say whether anything was trained."""
        with folders.claim(folder), open_store(folder, write=True) as store:
            driver = Driver(prepared, store, self.executor, self.display, self.command, self.picks)

            def report() -> Results:
                study, ahead = store.read()
                store.note_look(by_pairs=self.picks is not None)
                results[study.task.name] = Results(study, folder, Builder(prepared.entrants), ahead)
                results[study.task.name].save()
                return results[study.task.name]

            try:
                with self.display.activity("Starting"):
                    driver.run(deadline)
            except KeyboardInterrupt:
                self.executor.close()
                if driver.published:
                    self.display.say(f"{report()}\n\nInterrupted. The same command resumes the study.")
                raise
            report()
            return driver.assigned
