"""The `steepest` command: arguments in, one library call each. Nothing slow is imported until a command runs."""

import gc
import sys
from collections.abc import Mapping
from contextlib import suppress
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from steepest.errors import SteepestError, unknown

app = typer.Typer(
    help="Which optimizer should I use for this model and data, and is the difference real?",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _option(help: str, *names: str, panel: str | None = None, **settings: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, **settings)


def _column(help: str) -> Any:
    return _option(help, metavar="COLUMN", show_default="found in the table")


_WHERE, _SCRIPT = "Where it runs", "Your own script"
Out = Annotated[Path | None, _option("The folder for the results.", show_default="under steepest-runs/", metavar="DIR")]
Workers = Annotated[
    int | None, _option("Worker processes; 0 trains in this one.", panel=_WHERE, show_default="one for each core")
]
Threads = Annotated[
    int | None, _option("CPU threads of each run.", panel=_WHERE, show_default="1, or all for a script")
]
Devices = Annotated[
    list[str] | None,
    _option("cpu, cuda, cuda:1, mps. Repeat it to share the runs.", panel=_WHERE, show_default="cuda if present"),
]
Precision = Annotated[
    str | None, _option("fp32, tf32, bf16 or fp16.", panel=_WHERE, show_default="tf32 for built-in tasks on a GPU")
]
DryRun = Annotated[bool, _option("Check everything, print the cost from scratch, and stop.", "--dry-run")]
Plain = Annotated[bool, _option("Turn off every fast way, workers included.", "--plain", panel=_WHERE)]
Cluster = Annotated[str | None, _option("A Dask scheduler, in place of workers.", panel=_WHERE, metavar="ADDRESS")]


@app.command()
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
        _option(
            "A name, file.py:name, papers or all. Repeat it.",
            "--optimizer",
            "-o",
            show_default="adamw, nesterov, nadam, schedulefree, muon, soap",
        ),
    ] = None,
    command: Annotated[
        str | None, _option("Your training script, unedited, in place of a task: 'python train.py'.", panel=_SCRIPT)
    ] = None,
    score: Annotated[str | None, _option("The text that it prints before its score.", panel=_SCRIPT)] = None,
    maximize: Annotated[
        bool | None, _option("Which way is better.", "--maximize/--minimize", panel=_SCRIPT, show_default=False)
    ] = None,
    steps: Annotated[int | None, _option("What {steps} in the command is filled with.", panel=_SCRIPT)] = None,
    runs: Annotated[int | None, _option("The budget of runs.", show_default="15 for each optimizer")] = None,
    time: Annotated[str | None, _option("A budget of time, such as 8h.")] = None,
    repeats: Annotated[int | None, _option("For the grid: independent attempts at tuning.")] = None,
    trials: Annotated[int | None, _option("For the grid: runs in each attempt; 0 keeps the defaults.")] = None,
    lr: Annotated[
        tuple[float, float] | None, _option("The range of learning rates to search.", metavar="LOW HIGH")
    ] = None,
    tune: Annotated[
        list[str] | None, _option("lr, weight_decay, momentum or warmup. Repeat it.", show_default="lr")
    ] = None,
    weight_decay: Annotated[float | None, _option("Decoupled, for all alike.", show_default="0")] = None,
    epochs: Annotated[int | None, _option("In place of the task's own length.")] = None,
    seed: Annotated[int, _option("Decides splits, weights, batches and trials.")] = 0,
    model: Annotated[str | None, _option("The model for a folder of images, such as cnn1.")] = None,
    baseline: Annotated[str | None, _option("The optimizer to measure the others against.")] = None,
    target: Annotated[
        float | None, _option("The score that speed-ups are measured to.", show_default="the baseline's last")
    ] = None,
    equal: Annotated[str, _option("steps, or time: each gets the steps that fit in the baseline's run.")] = "steps",
    vary: Annotated[str | None, _option("A study at each value: steps=100,400 or width=64,256.")] = None,
    scale: Annotated[str, _option("linear, or log for scores that span decades.")] = "linear",
    schedule: Annotated[str, _option("cosine, linear, wsd, warmup, constant or file.py:function.")] = "cosine",
    score_at: Annotated[str | None, _option("end, or best: the best checkpoint on validation data.")] = None,
    keep_weights: Annotated[bool, _option("Save the leader's weights.", "--keep-weights")] = False,
    compile: Annotated[bool, _option("torch.compile the model.", "--compile", panel=_WHERE)] = False,
    dry_run: DryRun = False,
    out: Out = None,
    workers: Workers = None,
    threads: Threads = None,
    device: Devices = None,
    precision: Precision = None,
    cluster: Cluster = None,
    plain: Plain = False,
) -> None:
    """Tune each optimizer on a task, confirm it, and say which to use. The same command again resumes."""
    ours = "tasks", "optimizer", "plain", "command", "score", "maximize", "steps", "ours"
    options = {name: value for name, value in locals().items() if name not in ours}
    if command is None and (score, maximize, steps) != (None, None, None):
        raise SteepestError("--score, --minimize, --maximize and --steps go with --command.")
    if command is not None and tasks:
        raise SteepestError(f"Give a task or --command, not both. Is {tasks[0]} outside the command's quotes?")
    if command is not None and (score is None or maximize is None):
        raise SteepestError("--command needs --score, the text printed before the score, and --minimize or --maximize.")
    from steepest import Command, api

    if vary is not None:
        axis, _, values = vary.partition("=")
        options["vary"] = {axis.strip(): [_number_or_text(each.strip()) for each in values.split(",") if each.strip()]}
        steps = steps or (1 if "steps" in options["vary"] and "{steps}" in (command or "") else None)  # it is replaced
    named: Any = tasks[0] if tasks and len(tasks) == 1 else tasks or None
    if command is not None:
        named = Command(command, score=score or "", higher_is_better=bool(maximize), steps=steps)
    results = api.compare(named, optimizer or None, fast=not plain, progress=not dry_run, **options)
    (print if dry_run else _show)(results)


@app.command()
def reproduce(
    paper: Annotated[str, typer.Argument(help="soydaner2020 or tato2018.")],
    table: Annotated[list[int] | None, _option("A table of Soydaner's, 3 to 10. Repeat it.")] = None,
    model: Annotated[list[str] | None, _option("cnn1, cnn2, cnn3, cae1 or cae2. Repeat it.")] = None,
    kind: Annotated[list[str] | None, _option("classification, reconstruction or denoising. Repeat it.")] = None,
    optimizer: Annotated[list[str] | None, _option("One of the paper's. Repeat it.", "--optimizer", "-o")] = None,
    repeats: Annotated[int, _option("Three or more add a verdict.")] = 1,
    dry_run: DryRun = False,
    out: Out = None,
    workers: Workers = None,
    threads: Threads = None,
    device: Devices = None,
    precision: Precision = None,
    cluster: Cluster = None,
    plain: Plain = False,
) -> None:
    """Run a paper's experiments, or some of them, and set the results beside the published ones."""
    options = {
        name: value for name, value in locals().items() if name not in ("table", "model", "kind", "optimizer", "plain")
    }
    from steepest import papers

    picks: dict[str, Any] = {"tables": table, "models": model, "kinds": kind, "optimizers": optimizer}
    (print if dry_run else _show)(papers.reproduce(fast=not plain, progress=not dry_run, **picks, **options))


@app.command()
def judge(
    file: Annotated[Path, typer.Argument(help="CSV from W&B, MLflow, Optuna or a spreadsheet.", metavar="FILE")],
    score: Annotated[str | None, _option("The column of scores.", metavar="COLUMN")] = None,
    minimize: Annotated[bool, _option("Lower scores are better.", "--minimize")] = False,
    maximize: Annotated[bool, _option("Higher scores are better.", "--maximize")] = False,
    optimizer: Annotated[str | None, _column("The column of optimizers.")] = None,
    seed: Annotated[str | None, _column("The column of seeds.")] = None,
    setting: Annotated[list[str] | None, _column("A column of hyperparameters, or none. Repeat it.")] = None,
    where: Annotated[list[str] | None, _option("Only these rows. Repeat it.", metavar="COLUMN=VALUE")] = None,
    blank: Annotated[str | None, _option("What an empty score means: diverged or skip.")] = None,
    baseline: Annotated[str | None, _option("The optimizer to measure the others against.")] = None,
    sequential: Annotated[bool, _option("For a table that grows until it has a winner.", "--sequential")] = False,
    out: Out = None,
) -> None:
    """Give the verdict and the report for runs that were made elsewhere."""
    from steepest.imported.tables import judge_table

    if unclear := [each for each in where or () if "=" not in each]:
        raise SteepestError(f"--where takes COLUMN=VALUE, not {unclear[0]!r}.")
    results = judge_table(
        file,
        None if maximize == minimize else maximize,
        score=score,
        optimizer=optimizer,
        seed=seed,
        settings=[] if setting == ["none"] else setting or None,
        where=dict(each.split("=", 1) for each in where or ()),
        blank=blank,
        sequential=sequential,
        baseline=baseline,
        out=out,
    )
    if out is None:
        results.save()
    _show(results)


@app.command()
def report(folder: Annotated[Path, typer.Argument(help="A study's or a suite's folder.", metavar="DIR")]) -> None:
    """Write a folder's report afresh from its complete repeats, even while the study runs."""
    from steepest import reopen
    from steepest.results import Suite

    results = reopen.load(folder)
    if isinstance(results, Suite):
        for study in results.values():
            study.save()
    results.save()
    _show(results)


@app.command("list")
def list_names(
    what: Annotated[str | None, typer.Argument(help="optimizers or tasks; both by default.")] = None,
) -> None:
    """Show the built-in optimizers and tasks."""
    from steepest.contenders.catalog import GROUPS, OPTIMIZERS
    from steepest.tasks.catalog import TASKS

    groups = {name: "Every optimizer above" if name == "all" else " ".join(members) for name, members in GROUPS.items()}
    lists = {"optimizers": {name: each.description for name, each in OPTIMIZERS.items()} | groups, "tasks": TASKS}
    if what is not None and what not in lists:
        raise unknown("list", what, lists)
    for title in [what] if what else lists:
        print(f"{title.capitalize()}:")
        width = max(map(len, lists[title]))
        for name, description in lists[title].items():
            print(f"  {name:{width}}  {description}")


def _number_or_text(word: str) -> Any:
    for kind in int, float:
        with suppress(ValueError):
            return kind(word)
    return word


def _show(results: Any) -> None:
    Console().print(results)
    print(f"\nReport: {results.folder / 'report.html'}")
    for study in results.values() if isinstance(results, Mapping) else [results]:
        if study.weights:
            print(f"Weights: {study.weights}")


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):  # names come from users, and a pipe may take only ASCII
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code = app(sys.argv[1:] or ["--help"], prog_name="steepest", standalone_mode=False)
    except Exception as error:
        if not (isinstance(error, SteepestError | OSError | MemoryError) or hasattr(error, "format_message")):
            raise
        message = error.format_message() if hasattr(error, "format_message") else str(error) or "Out of memory."
        cause, gap, quoted = message.partition("\n\n")  # such as a script's output
        print("Error:", " ".join(cause.split()) + gap + quoted, file=sys.stderr)
        code = getattr(error, "exit_code", 1)
    if "triton" not in sys.modules:  # it would report its objects as leaks
        gc.freeze()  # spares the exit a last walk over all of torch's objects
    sys.exit(code)
