"""`compare`: from tasks and optimizers to results."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from time import monotonic
from typing import Any

import torch

from steepest.comparison.axis import Axis
from steepest.comparison.costs import parse_time
from steepest.comparison.options import Callback, CallOptions
from steepest.comparison.progress import Display
from steepest.comparison.studies import run_study, run_suite
from steepest.comparison.task_names import Trained, find_task
from steepest.contenders.schedules import Schedule
from steepest.contenders.tuning import Tuning
from steepest.errors import SteepestError
from steepest.execution.site import open_site
from steepest.files import DEFAULT_FOLDER, safe_name
from steepest.papers import reproduction_class
from steepest.study.designs.choice import Plan
from steepest.study.storage.folders import suite_tasks
from steepest.user_files import is_reference, load_reference

TaskLike = Trained | str | os.PathLike[str] | Callable[[], Trained]

DEMO = "digits"


def compare(
    task: TaskLike | Mapping[str, TaskLike] | Sequence[TaskLike] | None = None,
    optimizers: Any = None,
    *,
    runs: int | None = None,
    time: str | float | None = None,
    shorten: bool | None = None,
    repeats: int | None = None,
    trials: int | None = None,
    lr: tuple[float, float] | None = None,
    tune: Sequence[str] | None = None,
    weight_decay: float | None = None,
    epochs: int | None = None,
    seed: int = 0,
    model: str | None = None,
    baseline: str | None = None,
    target: float | None = None,
    equal: str = "steps",
    vary: Mapping[str, Sequence[Any]] | None = None,
    scale: str = "linear",
    schedule: Schedule = "cosine",
    score_at: str | None = None,
    keep_weights: bool = False,
    dry_run: bool = False,
    out: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    threads: int | None = None,
    device: str | torch.device | Sequence[str | torch.device] | None = None,
    precision: str | None = None,
    compile: bool = False,
    cluster: Any = None,
    slurm: Mapping[str, Any] | None = None,
    fast: bool = True,
    callbacks: Sequence[Callback] = (),
    progress: bool = True,
) -> Any:
    """Tune each optimizer on the task, confirm its settings on fresh seeds, and judge which is best.

    Every finished run is stored, so the same call again resumes, and a larger one reuses what is there.

    Args:
        task: A `Task`, `Function` or `Command`, a built-in name, "file.py:name" or a folder of images. A dict or list
            of them is a suite. By default, the demo.
        optimizers: Names, "papers", "all", "file.py:name", optimizer classes and `Contender`s. By default "adamw",
            "nesterov", "nadam", "schedulefree", "muon" and "soap".
        runs: The budget, in whole runs, for tuning and confirming together. By default it depends on the number of
            optimizers.
        time: A budget such as "8h". No round of runs starts that is not expected to end within it.
        shorten: Whether to find settings on short runs, which count as their share of a whole run. Only whole runs
            rank. By default runs of 1,000 steps or more are shortened, where that is possible.
        repeats: Asks for the grid, with this many independent attempts at tuning: 10, or under `time` up to 100.
        trials: Asks for the grid, with this many runs in each attempt: 8. With 0, each optimizer keeps its defaults.
        lr: The range of learning rates to search. By default the study finds one for each optimizer.
        tune: What is searched, for every contender alike: any of "lr", "weight_decay", "momentum" and "warmup". By
            default only "lr".
        weight_decay: The decoupled decay of every contender that has none of its own. By default 0.
        epochs: In place of a `Task`'s own length.
        seed: Decides splits, initial weights, batches and trials.
        model: The model for a folder of images, such as "cnn1".
        baseline: The optimizer that the report measures the others against. Where the next three need one, it is by
            default "adamw", or else the first.
        target: The held-out score that speed-ups are measured to; by default the one that the baseline ends at.
        equal: With "time", each optimizer gets the steps that fit in the time of one of the baseline's runs.
        vary: One axis, such as `{"steps": [100, 400]}`, with a study at each value: "steps", "epochs", "batch_size",
            an argument of the model function or `Function`, or a placeholder of a `Command`.
        scale: "log" judges the logarithms of scores that span decades.
        schedule: For a `Task`: "cosine", "linear", "wsd", "warmup", "constant", or a function `(step, steps)` that
            gives the learning rate's factor.
        score_at: In place of a `Task`'s own: "end", or "best" for the checkpoint that was best on validation data. For
            a `Command`: "end", "best", or "mean:10" for the mean of its last ten scores.
        keep_weights: For a `Task`: train the leader's best run once more, and save its `state_dict` as
            `results.weights`.
        dry_run: Check everything with a few probe steps, print the cost of the runs that are left, and write nothing.
            With `time`, your own loop trains once or twice, to be timed.
        out: The folder for the results; by default `steepest-runs/<task name>`.
        workers: Worker processes. By default a `Task` gets as many as cores and memory allow, and a GPU or your own
            loop one run at a time. With 0, train in this process.
        threads: CPU threads of each run; by default 1, or all for your own loop.
        device: One device, or several of one kind to share the runs; by default CUDA if present.
        precision: For a `Task`: "fp32", "tf32" on a GPU, "bf16", or "fp16" with loss scaling. By default "tf32" for
            a built-in task on a GPU, and otherwise what your script has set.
        compile: For a `Task`: `torch.compile` the model, once for all runs.
        cluster: A Dask scheduler's address, or a client, in place of local workers. With "slurm", each run of a
            `Command` is a job in the queue.
        slurm: The resources of each Slurm job, by sbatch's names, such as `{"partition": "gpu", "gres": "gpu:1"}`.
        fast: False turns off every speed-up, workers included.
        callbacks: Functions that are given each run as it ends: its `optimizer`, `hyperparameters`, `stage`, `repeat`,
            `trial`, `length` and `outcome`.
        progress: Whether to show progress on standard error.

    Returns:
        `Results` for one task and a `Suite` for several, or for an axis. A dry run gives a `Cost`, or `Costs` by task.

    Raises:
        SteepestError: For anything that the caller can put right, as early as it can be found.

    Example:
        results = steepest.compare("digits", ["adamw", "muon"], runs=12)
        print(results.verdict.leader, results.recommended)
    """
    arguments = {name: value for name, value in locals().items() if name != "task"}
    started, seconds = monotonic(), parse_time(time)
    plan = Plan(runs, repeats, trials, seed, baseline, target=target, equal=equal, scale=scale, shorten=shorten)
    axis = None if vary is None else Axis.of(vary)
    if isinstance(schedule, str) and is_reference(schedule):
        schedule = load_reference(schedule)
    tuning = Tuning(trials != 0, lr, schedule, tune, weight_decay)
    if task is None:
        task, optimizers = DEMO, ["default", "papers"] if optimizers is None else optimizers
    variant = epochs, model, precision, score_at, compile, equal, scale, axis and axis.name
    with closing(open_site(workers, threads, device, precision, cluster, fast, compile, slurm)) as site:
        options = CallOptions(
            optimizers,
            tuning,
            plan,
            site,
            Display(progress),
            seconds,
            callbacks,
            dry_run,
            keep_weights,
            started,
            variant,
            arguments,
        )
        found = find_task(task, model, epochs, score_at)
        title = found.name if isinstance(found, Trained) else task if isinstance(task, str) else "+".join(found)
        if axis is not None:
            found, title = axis.tasks(found, epochs), f"{title}-by-{axis.name}"
        folder = Path(out).expanduser() if out else DEFAULT_FOLDER / safe_name(title)
        if isinstance(found, Trained):
            return run_study(found, folder, options)
        if reproduction_class(suite_tasks(folder)):
            raise SteepestError(f"{folder} holds the reproduction of a paper. Choose another folder.")
        return run_suite(found, folder, options, axis)
