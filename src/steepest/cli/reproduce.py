"""`steepest reproduce`."""

from typing import Annotated, Any

import typer

from steepest.cli import options as shared
from steepest.cli.options import option, show


def reproduce(
    paper: Annotated[str, typer.Argument(help="soydaner2020 or tato2018.")],
    table: Annotated[list[int] | None, option("A table of Soydaner's, 3 to 10. Repeat it.")] = None,
    model: Annotated[list[str] | None, option("cnn1, cnn2, cnn3, cae1 or cae2. Repeat it.")] = None,
    kind: Annotated[list[str] | None, option("classification, reconstruction or denoising. Repeat it.")] = None,
    optimizer: Annotated[list[str] | None, option("One of the paper's. Repeat it.", "--optimizer", "-o")] = None,
    repeats: Annotated[int, option("Three or more add a verdict.")] = 1,
    dry_run: shared.DryRun = False,
    out: shared.Out = None,
    workers: shared.Workers = None,
    threads: shared.Threads = None,
    device: shared.Devices = None,
    precision: shared.Precision = None,
    cluster: shared.Cluster = None,
    plain: shared.Plain = False,
    verbose: shared.Verbose = False,
) -> None:
    """Run a paper's experiments, or some of them, and set the results beside the published ones."""
    ours = "table", "model", "kind", "optimizer", "plain", "verbose", "ours"
    options = {name: value for name, value in locals().items() if name not in ours}
    from steepest import papers

    picks: dict[str, Any] = {"tables": table, "models": model, "kinds": kind, "optimizers": optimizer}
    (print if dry_run else show)(papers.reproduce(fast=not plain, progress=not dry_run, **picks, **options))
