"""`steepest compare`."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from steepest.cli import options as shared
from steepest.cli.options import SCRIPT, WHERE, option, show, slurm_options
from steepest.errors import SteepestError

_SCRIPT_OPTIONS = "score", "score_from", "score_pattern", "steps", "reads"


def compare(
    tasks: Annotated[
        list[str] | None,
        typer.Argument(
            help="A built-in name, file.py:name, or a folder of images. Several make a suite.",
            metavar="[TASK]...",
            show_default="the offline demo",
        ),
    ] = None,
    optimizer: Annotated[
        list[str] | None,
        option(
            "A name, file.py:name, papers or all. Repeat it.",
            "--optimizer",
            "-o",
            show_default="adamw, nesterov, nadam, schedulefree, muon, soap",
        ),
    ] = None,
    command: Annotated[
        str | None, option("Your training script, unedited, in place of a task: 'python train.py'.", panel=SCRIPT)
    ] = None,
    score: Annotated[str | None, option("The text that it prints before its score.", panel=SCRIPT)] = None,
    score_from: Annotated[
        str | None,
        option("A CSV or JSON file that it writes, tensorboard or wandb.", panel=SCRIPT, show_default="its output"),
    ] = None,
    score_pattern: Annotated[
        str | None, option("A regular expression whose one group is the score.", panel=SCRIPT, metavar="REGEX")
    ] = None,
    maximize: Annotated[
        bool | None, option("Which way is better.", "--maximize/--minimize", panel=SCRIPT, show_default=False)
    ] = None,
    steps: Annotated[int | None, option("What {steps} in the command is filled with.", panel=SCRIPT)] = None,
    reads: Annotated[
        list[Path] | None, option("A file or folder that native code reads. Repeat it.", panel=SCRIPT, metavar="PATH")
    ] = None,
    runs: Annotated[
        int | None, option("The budget, in whole runs.", show_default="by the number of optimizers")
    ] = None,
    shorten: Annotated[
        bool | None,
        option("Find settings on short runs.", "--shorten/--no-shorten", show_default="from 1,000 steps a run"),
    ] = None,
    time: Annotated[str | None, option("A budget of time, such as 8h.")] = None,
    repeats: Annotated[int | None, option("For the grid: independent attempts at tuning.")] = None,
    trials: Annotated[int | None, option("For the grid: runs in each attempt; 0 keeps the defaults.")] = None,
    lr: Annotated[
        tuple[float, float] | None, option("The range of learning rates to search.", metavar="LOW HIGH")
    ] = None,
    tune: Annotated[
        list[str] | None, option("lr, weight_decay, momentum or warmup. Repeat it.", show_default="lr")
    ] = None,
    weight_decay: Annotated[float | None, option("The decoupled decay of every optimizer.", show_default="0")] = None,
    epochs: Annotated[int | None, option("Train for so many epochs, in place of the task's own length.")] = None,
    seed: Annotated[int, option("Decides splits, weights, batches and trials.")] = 0,
    model: Annotated[str | None, option("The model for a folder of images, such as cnn1.")] = None,
    baseline: Annotated[str | None, option("The optimizer to measure the others against.")] = None,
    target: Annotated[
        float | None, option("The score that speed-ups are measured to.", show_default="the baseline's last")
    ] = None,
    equal: Annotated[str, option("steps, or time: each gets the steps that fit in the baseline's run.")] = "steps",
    vary: Annotated[str | None, option("A study at each value: steps=100,400 or width=64,256.")] = None,
    scale: Annotated[str, option("linear, or log for scores that span decades.")] = "linear",
    schedule: Annotated[str, option("cosine, linear, wsd, warmup, constant or file.py:function.")] = "cosine",
    score_at: Annotated[str | None, option("end, best, or for a script mean:N, of its last N scores.")] = None,
    keep_weights: Annotated[bool, option("Save the leader's weights.", "--keep-weights")] = False,
    compile: Annotated[bool, option("torch.compile the model.", "--compile", panel=WHERE)] = False,
    dry_run: shared.DryRun = False,
    out: shared.Out = None,
    workers: shared.Workers = None,
    threads: shared.Threads = None,
    device: shared.Devices = None,
    precision: shared.Precision = None,
    cluster: shared.Cluster = None,
    slurm: shared.Slurm = None,
    plain: shared.Plain = False,
    verbose: shared.Verbose = False,
) -> None:
    """Tune each optimizer on a task, confirm it, and say which to use. The same command again resumes."""
    options = dict(locals())
    script: dict[str, Any] = {name: value for name in _SCRIPT_OPTIONS if (value := options.pop(name)) is not None}
    for name in "tasks", "optimizer", "plain", "command", "maximize", "verbose":
        del options[name]
    if command is None and (script or maximize is not None):
        given = next(iter(script), "maximize" if maximize else "minimize")
        raise SteepestError(f"--{given.replace('_', '-')} goes with --command.")
    if command is not None and tasks:
        raise SteepestError(f"Give a task or --command, not both. Is {tasks[0]} outside the command's quotes?")
    if command is not None and ((score is None and score_pattern is None) or maximize is None):
        raise SteepestError("--command needs --score, the text printed before the score, and --minimize or --maximize.")
    options["slurm"] = slurm_options(slurm) if slurm else None
    from steepest import Command, api

    if vary is not None:
        axis, _, values = vary.partition("=")
        options["vary"] = {axis.strip(): [_number_or_text(word.strip()) for word in values.split(",") if word.strip()]}
        if "steps" in options["vary"] and "{steps}" in (command or ""):
            script.setdefault("steps", 1)  # Each value of the axis replaces it.
    named: Any = tasks[0] if tasks and len(tasks) == 1 else tasks or None
    if command is not None:
        script.setdefault("score", "")
        named = Command(command, higher_is_better=bool(maximize), **script)
    results = api.compare(named, optimizer or None, fast=not plain, progress=not dry_run, **options)
    (print if dry_run else show)(results)


def _number_or_text(word: str) -> Any:
    for kind in int, float:
        with suppress(ValueError):
            return kind(word)
    return word
