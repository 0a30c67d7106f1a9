"""From what one start of the script showed to a run's outcome."""

import math
import os
import re
import signal
from bisect import bisect_left
from pathlib import Path

from steepest.errors import SteepestError
from steepest.identity.readings import read_now
from steepest.records import Curves, Outcome, Reading
from steepest.runners.command.launching import Finished
from steepest.runners.command.scores import Printed, ending, find_scores
from steepest.runners.scores import as_outcome

MOST_POINTS = 200  # of a curve
_SHELL_VARIABLE = re.compile(rb"\$\{?([A-Z][A-Z0-9_]*)")
_VOLATILE = {"PWD", "OLDPWD", "SHLVL"}


def outcome_of(finished: Finished, label: str) -> Outcome:
    scores = find_scores(finished.output, label)
    began, ended = finished.leading("optimizer"), finished.leading("weights")
    if (began and ended and ended[-1]["not_finite"] > began[0]["not_finite"]) or (
        scores and not math.isfinite(scores[-1].value)
    ):
        outcome = Outcome("diverged")  # even if the script then gave up
    elif finished.status != 0 or not scores:
        cause = f"It printed no {label!r}." if finished.status == 0 else None
        outcome = Outcome("failed", error=account(finished, cause))
    else:
        outcome = as_outcome(scores[-1].value)
    outcome.curves = _curves(finished, scores)
    outcome.seconds = outcome.worker_seconds = finished.seconds
    return outcome


def account(finished: Finished, cause: str | None = None) -> str:
    """What went wrong, and the end of the output. The last line is the one that reports quote."""
    status = finished.status or 0
    exit = f"was ended by a signal ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
    if finished.status is None:
        exit = "hung: it printed nothing for far longer than its whole first run took, and was ended"
    if not (end := ending(finished.output)):
        return f"{cause or f'The script {exit}.'} It printed nothing."
    place = f" (all of it is in {finished.file})" if finished.file.exists() else ""
    return f"{cause or f'The script {exit}.'} Its output ends{place}:\n\n{end}"


def _curves(finished: Finished, scores: list[Printed]) -> Curves:
    """A score's step is how many the optimizer had taken when it was printed; where that is unknown, its number."""
    marks = finished.leading("progress")
    sizes = [mark["printed"] for mark in marks]
    points: dict[int, tuple[float, float | None]] = {}
    for number, (value, offset) in enumerate(scores, 1):
        if not math.isfinite(value):
            break
        if (index := bisect_left(sizes, offset)) < len(marks):
            points[marks[index]["steps"]] = value, marks[index]["seconds"]
        else:
            points[marks[-1]["steps"] + 1 if marks else number] = value, None
    steps = list(points)[:: -math.ceil(len(points) / MOST_POINTS) or -1][::-1]
    seconds = [time for step in steps if (time := points[step][1]) is not None]
    values = [points[step][0] for step in steps]
    return Curves(held_out_steps=steps, held_out_metric=values, held_out_seconds=seconds * (len(seconds) == len(steps)))


def reading_of(finished: Finished, arguments: list[str], folder: Path, outputs: Path) -> Reading:
    """What the run read, as it is outside the run. What it made for itself elsewhere does not count."""
    named = [path for word in arguments if os.path.isfile(path := folder / word.rpartition("=")[2])]
    reads = {*finished.reads, *(("file", os.path.normpath(path)) for path in named if _is_input(path, arguments))}
    for path in named:
        if path.suffix == ".sh":
            variables = set(map(bytes.decode, _SHELL_VARIABLE.findall(path.read_bytes()))) - _VOLATILE
            reads |= {("variable", name) for name in variables}
    names = []
    for kind, name in reads:
        is_elsewhere = kind != "variable" and not Path(name).is_relative_to(folder)
        if not (Path(name).is_relative_to(outputs) or (is_elsewhere and changed_since(name, finished.began))):
            names.append(f"{kind}:{name}")
    return read_now(names)


def _is_input(path: Path, arguments: list[str]) -> bool:
    """All but the program itself, unless that is a script."""
    if str(path) != arguments[0]:
        return True
    with path.open("rb") as file:
        return file.read(2) == b"#!"


def changed_since(path: str, moment: int) -> bool:
    try:
        return os.stat(path).st_ctime_ns >= moment
    except OSError:
        return False


def check_unedited(reading: Reading, folder: Path, began: int) -> None:
    """Runs before and after an edit must not be compared."""
    for kind, _, name in (each.partition(":") for each in reading.names):
        if kind == "file" and Path(name).is_relative_to(folder) and changed_since(name, began):
            raise SteepestError(f"{name} changed while the study ran. Start the study again: it will make new runs.")
