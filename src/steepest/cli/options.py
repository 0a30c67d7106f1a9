"""The options that several commands share, and how results are printed."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console


def option(help: str, *names: str, panel: str | None = None, **settings: Any) -> Any:
    """Declare an option with its help, its flags if they differ from its name, and its panel in the help."""
    return typer.Option(*names, help=help, rich_help_panel=panel, **settings)


def _log_decisions(verbose: bool) -> bool:
    if verbose:
        logger = logging.getLogger("steepest")
        logger.setLevel(logging.INFO)
        logger.addHandler(logging.StreamHandler())
    return verbose


WHERE, SCRIPT = "Where it runs", "Your own script"
Out = Annotated[Path | None, option("The folder for the results.", show_default="under steepest-runs/", metavar="DIR")]
Workers = Annotated[
    int | None, option("Worker processes; 0 trains in this one.", panel=WHERE, show_default="one for each core")
]
Threads = Annotated[int | None, option("CPU threads of each run.", panel=WHERE, show_default="1, or all for a script")]
Devices = Annotated[
    list[str] | None,
    option("cpu, cuda, cuda:1, mps. Repeat it to share the runs.", panel=WHERE, show_default="cuda if present"),
]
Precision = Annotated[
    str | None, option("fp32, tf32, bf16 or fp16.", panel=WHERE, show_default="tf32 for built-in tasks on a GPU")
]
DryRun = Annotated[bool, option("Check everything, print the cost of the runs that are left, and stop.", "--dry-run")]
Plain = Annotated[bool, option("Turn off every speed-up, workers included.", "--plain", panel=WHERE)]
Cluster = Annotated[str | None, option("A Dask scheduler's address, or slurm for a script.", panel=WHERE)]
Slurm = Annotated[
    list[str] | None,
    option("A resource of each job, such as gres=gpu:1. Repeat it.", panel=WHERE, metavar="KEY=VALUE"),
]
Verbose = Annotated[bool, option("Say what is decided, and why.", "--verbose", "-v", callback=_log_decisions)]


def slurm_options(texts: list[str]) -> dict[str, str | bool]:
    """Read each KEY=VALUE. A key alone is a flag, such as "exclusive"."""
    parts = (text.partition("=") for text in texts)
    return {key: value if equals else True for key, equals, value in parts}


def show(results: Any) -> None:
    """Print the results of a study or a suite, and where its report and weights are."""
    Console().print(results)
    print(f"\nReport: {results.folder / 'report.html'}")
    for study in results.values() if isinstance(results, Mapping) else [results]:
        if study.weights:
            print(f"Weights: {study.weights}")
