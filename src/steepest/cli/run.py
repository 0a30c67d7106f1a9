"""`steepest run`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from steepest.cli.options import option
from steepest.errors import SteepestError


class WithCommand(TyperCommand):
    """Keeps what follows `--` apart, in `context.obj`, so that a command's first word is never taken for a folder."""

    def parse_args(self, context: Any, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        context.obj = args[end + 1 :]
        return super().parse_args(context, args[:end])


def run(
    context: typer.Context,
    folder: Annotated[
        Path | None, typer.Argument(help="The folder of a script's study.", metavar="[DIR] [-- COMMAND...]")
    ] = None,
    optimizer: Annotated[
        str | None,
        option(
            "One of the study's; with no study, a name or file.py:name.", "--optimizer", "-o", show_default="the best"
        ),
    ] = None,
) -> None:
    """Train your script for real with a study's advice, or try an optimizer with no study. It needs no edit."""
    if folder is None and not (optimizer and context.obj):
        raise SteepestError(
            "Give a study's folder, as in `steepest run steepest-runs/train`, or an optimizer and a command, as in "
            "`steepest run -o muon -- python train.py`."
        )
    from steepest import reopen
    from steepest.results import Results
    from steepest.runners.command import advising

    if folder is None:
        advising.run_with_optimizer(optimizer or "", context.obj)
    results = reopen.load(folder)
    if not isinstance(results, Results):
        raise SteepestError(f"{folder} holds several studies. Give the folder of one of them.")
    advising.run_with_advice(folder.expanduser(), results.study, results.recommended, optimizer, context.obj)
