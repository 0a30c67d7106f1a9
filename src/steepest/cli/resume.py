"""`steepest resume`."""

from contextlib import chdir
from pathlib import Path
from typing import Annotated

import typer

from steepest.cli.options import Devices, Slurm, Verbose, Workers, option, show, slurm_options


def resume(
    folder: Annotated[Path, typer.Argument(help="The folder of a script's study.", metavar="FOLDER")],
    optimizer: Annotated[
        list[str] | None, option("A further optimizer, by name or as file.py:name. Repeat it.", "--optimizer", "-o")
    ] = None,
    runs: Annotated[int | None, option("A new budget, which includes the runs that are done.")] = None,
    workers: Workers = None,
    device: Devices = None,
    slurm: Slurm = None,
    verbose: Verbose = False,
) -> None:
    """Carry on with a script's study from its snapshot, whatever has been edited since."""
    from steepest import api
    from steepest.runners.command.resuming import stored_study

    folder = folder.expanduser().resolve()
    command, arguments = stored_study(folder)
    given = {"runs": runs, "workers": workers, "device": device or None}
    arguments |= {name: value for name, value in given.items() if value is not None}
    if runs is not None:
        arguments["time"] = None
    if slurm:
        arguments["slurm"] = (arguments["slurm"] or {}) | slurm_options(slurm)
    if optimizer:
        earlier = arguments["optimizers"] or "default"
        earlier = list(earlier) if isinstance(earlier, list | tuple) else [earlier]
        arguments["optimizers"] = earlier + [name for name in optimizer if name not in earlier]
    with chdir(command.folder):  # An optimizer's file was named from there.
        show(api.compare(command, **arguments, out=folder))
