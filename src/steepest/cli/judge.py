"""`steepest judge`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from steepest.cli.options import Out, option, show
from steepest.errors import SteepestError


def _column(help: str) -> Any:
    return option(help, metavar="COLUMN", show_default="found in the table")


def judge(
    file: Annotated[Path, typer.Argument(help="CSV from W&B, MLflow, Optuna or a spreadsheet.", metavar="FILE")],
    score: Annotated[str | None, option("The column of scores.", metavar="COLUMN")] = None,
    minimize: Annotated[bool, option("Lower scores are better.", "--minimize")] = False,
    maximize: Annotated[bool, option("Higher scores are better.", "--maximize")] = False,
    optimizer: Annotated[str | None, _column("The column of optimizers.")] = None,
    seed: Annotated[str | None, _column("The column of seeds.")] = None,
    setting: Annotated[list[str] | None, _column("A column of hyperparameters, or none. Repeat it.")] = None,
    where: Annotated[list[str] | None, option("Only these rows. Repeat it.", metavar="COLUMN=VALUE")] = None,
    blank: Annotated[str | None, option("What an empty score means: diverged or skip.")] = None,
    baseline: Annotated[str | None, option("The optimizer to measure the others against.")] = None,
    sequential: Annotated[bool, option("For a table that grows until it has a winner.", "--sequential")] = False,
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
    show(results)
