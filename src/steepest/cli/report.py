"""`steepest report`."""

from pathlib import Path
from typing import Annotated

import typer

from steepest.cli.options import show


def report(folder: Annotated[Path, typer.Argument(help="A study's or a suite's folder.", metavar="DIR")]) -> None:
    """Print a study's verdict and write its report again. While it runs, show what is running and the time left."""
    from steepest import reopen
    from steepest.results import Suite

    results = reopen.load(folder)
    if isinstance(results, Suite):
        for study in results.values():
            study.save()
    results.save()
    show(results)
