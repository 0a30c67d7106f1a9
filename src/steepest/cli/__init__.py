"""The `steepest` command: arguments in, one library call each. Nothing slow is imported until a command runs."""

import gc
import sys
from io import TextIOWrapper
from typing import Annotated

import typer

import steepest
from steepest.cli import compare, judge, names, report, reproduce, resume, run
from steepest.cli.options import option
from steepest.errors import SteepestError

app = typer.Typer(
    help="Which optimizer should I use for this model and data, and is the difference real?",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_asked_for: bool) -> None:
    if is_asked_for:
        print("steepest", steepest.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, option("Show the version.", "--version", callback=_print_version, is_eager=True)] = False,
) -> None:
    pass


app.command()(compare.compare)
app.command()(resume.resume)
app.command(cls=run.WithCommand)(run.run)
app.command()(reproduce.reproduce)
app.command()(judge.judge)
app.command()(report.report)
app.command("list")(names.list_names)


def main() -> None:
    """Run the command line. An error that the user can put right is printed with no traceback."""
    if isinstance(sys.stdout, TextIOWrapper):  # Names come from users, and a pipe may take only ASCII.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code = app(sys.argv[1:] or ["--help"], prog_name="steepest", standalone_mode=False)
    except Exception as error:
        if not (isinstance(error, SteepestError | OSError | MemoryError) or hasattr(error, "format_message")):
            raise
        message = error.format_message() if hasattr(error, "format_message") else str(error) or "Out of memory."
        cause, gap, quoted = message.partition("\n\n")  # A quoted traceback keeps its lines.
        print("Error:", " ".join(cause.split()) + gap + quoted, file=sys.stderr)
        code = getattr(error, "exit_code", 1)
    if "triton" not in sys.modules:  # Triton would report its objects as leaks.
        gc.freeze()  # This spares the exit a last walk over all of torch's objects.
    sys.exit(code)
