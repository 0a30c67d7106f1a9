"""`steepest judge`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from steepest.cli.options import Out, option
from steepest.errors import SteepestError


def _column(help: str) -> Any:
    return option(help, metavar="COLUMN", show_default="found in the table")


def judge(
    file: Annotated[
        Path, typer.Argument(help="CSV from W&B, MLflow, Optuna, Ray Tune or a spreadsheet.", metavar="FILE")
    ],
    score: Annotated[str | None, option("The column of scores.", metavar="COLUMN")] = None,
    minimize: Annotated[bool, option("Lower scores are better.", "--minimize")] = False,
    maximize: Annotated[bool, option("Higher scores are better.", "--maximize")] = False,
    optimizer: Annotated[str | None, _column("The column of optimizers.")] = None,
    seed: Annotated[str | None, _column("The column of seeds.")] = None,
    setting: Annotated[list[str] | None, _column("A column of hyperparameters, or none. Repeat it.")] = None,
    where: Annotated[list[str] | None, option("Only these rows. Repeat it.", metavar="COLUMN=VALUE")] = None,
    blank: Annotated[str | None, option("What an empty score means: diverged or skip.")] = None,
    failed: Annotated[str | None, option("What a failed or crashed run counts as: diverged or skip.")] = None,
    shorter: Annotated[str | None, option("Runs that were stopped, or made fewer steps: keep or skip.")] = None,
    baseline: Annotated[str | None, option("The optimizer to measure the others against.")] = None,
    sequential: Annotated[bool, option("For a table that grows until it has a winner.", "--sequential")] = False,
    out: Out = None,
) -> None:
    """Give the verdict and the report for runs that were made elsewhere."""
    from steepest.imported.results import judge_table
    from steepest.imported.runs import JudgeOptions

    if maximize == minimize:
        raise SteepestError("Say which way is better, with one of --minimize and --maximize.")
    if unclear := [condition for condition in where or () if "=" not in condition]:
        raise SteepestError(f"--where takes COLUMN=VALUE, not {unclear[0]!r}.")
    options = JudgeOptions(
        maximize,
        sequential,
        baseline,
        score=score,
        optimizer=optimizer,
        seed=seed,
        settings=[] if setting == ["none"] else setting or None,
        where=dict(condition.split("=", 1) for condition in where or ()),
        blank=blank,
        failed=failed,
        shorter=shorter,
    )
    results = judge_table(file, options, out)
    Console().print(results)  # The verdict comes first, as drawing the report takes longer than all the rest.
    results.save()
    print(f"\nReport: {results.folder / 'report.html'}")
