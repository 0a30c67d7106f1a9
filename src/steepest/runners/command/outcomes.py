"""Decides whether a run finished, and turns what it left into its outcome."""

import json
import math
import signal
from pathlib import Path

from steepest.records import UNTOUCHED, Curves, Outcome, Planned
from steepest.runners.command.finished import Finished
from steepest.runners.command.inside.step_log import OUTPUT
from steepest.runners.command.inside.trackers import RunLabel
from steepest.runners.command.optimizers import YOURS
from steepest.runners.command.printed import ending
from steepest.runners.command.scores import agreed_series, find_series, score_of
from steepest.runners.command.scoring import Scoring
from steepest.runners.command.series import Series
from steepest.runners.divergence import is_diverged_score
from steepest.runners.scores import as_outcome

MOST_POINTS = 200  # A curve is thinned to so many.


def label_of(run: Planned, group: str, replaces: bool) -> RunLabel:
    """Return what trackers are told about a run.

    Args:
        run: The run.
        group: The name that the runs of its study share.
        replaces: Whether the study replaces the script's optimizer, rather than naming one on its command line.
    """
    seed = run.seed % 2**31  # This is what `{seed}` is filled with.
    shown = [
        f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}" for key, value in run.settings.items()
    ]
    length = [f"length={run.length:.2g}"] if run.length < 1 else []
    name = " ".join([run.name, *shown, *length, f"seed={seed}"])
    facts = {"seed": seed, "stage": run.stage, "repeat": run.repeat, "length": run.length}
    is_replaced = replaces and run.name not in (YOURS, UNTOUCHED)
    settings = json.loads(json.dumps(run.settings, default=str))  # The script's Python may lack their classes.
    return RunLabel(run.name, settings, is_replaced, group, name, facts)


def outcome_of(finished: Finished, scoring: Scoring) -> Outcome:
    """Return a run's outcome. Its `error` quotes nothing of the script's, as people share a study's results.

    Raises:
        SteepestError: If the score can be read in more than one way.
    """
    found = find_series(finished, scoring)
    if finished.all("diverged") or (found and is_diverged_score(found[0].values[-1].number)):
        outcome = Outcome("diverged")  # This holds even if the script then gave up.
    elif (cause := why_unfinished(finished)) or not found:
        log = Path(*finished.home.parts[-3:], OUTPUT)
        outcome = Outcome("failed", error=f"{cause or 'The script gave no score.'} Its output is in {log}.")
    else:
        outcome = as_outcome(score_of(agreed_series(found, scoring), scoring).number)
    outcome.curves = _curves(found[0]) if found else Curves()
    outcome.seconds = outcome.worker_seconds = finished.seconds
    return outcome


def why_unfinished(finished: Finished) -> str | None:
    """Return why a run did not reach its end, whatever the score options are; or None if it did, or diverged."""
    if finished.all("diverged") or finished.all("shortened"):
        return None
    if finished.lost:
        return finished.lost
    if finished.status is None:
        return "The script hung: it printed nothing for far longer than the first run ever did, and was ended."
    if cause := _hidden_ending(finished):
        return cause
    if finished.status < 0:
        return f"The script was ended by a signal ({signal.strsignal(-finished.status)})."
    if finished.status > 0:
        return f"The script exited with status {finished.status}."
    if any(event["has_old_weights"] for event in finished.all("ended")):
        return "After training, the script loaded a checkpoint from before the run, so its score is not this run's."
    return None


def _hidden_ending(finished: Finished) -> str | None:
    """Return how the script's own Python ended, if badly. A pipe or a signal handler hides that from the status.

    The processes that count are those that trained and their launchers, or else the last that the command started.
    Its other scripts count only if they crashed, since a shell may well test for something, or leave a server running.
    """
    began = {event["process"]: event for event in finished.all("began")}
    endings = {event["process"]: event for event in finished.all("ended")}
    outermost = [process for process, event in began.items() if event["parent"] not in began]
    main = [event[key] for event in finished.all("training") for key in ("process", "parent")] or outermost[-1:]
    scripts = [process for process in outermost if not began[process]["is_one_liner"]]
    if errors := [error for process in (*main, *scripts) if (error := endings.get(process, {}).get("error"))]:
        return f"The script crashed with {errors[0]}."
    for process in main:
        ended = endings.get(process)
        if ended and ended["signals"]:
            return f"The script was cut short by the signal {ended['signals'][0]}, as a pre-empted job is."
        if ended and ended["status"]:
            return f"The script exited with status {ended['status']}."
        if not ended and process in outermost and finished.status == 0:  # A parent may end its workers on purpose.
            return "The script was killed before its end, as happens when memory runs out."
    return None


def account(finished: Finished, cause: str | None = None) -> str:
    """Return what went wrong, and the end of the output. It may hold secrets, so it is only for the user's terminal."""
    cause = cause or why_unfinished(finished) or "The script ended."
    if not (end := ending(finished.output)):
        return f"{cause} It printed nothing."
    place = f" (all of it is in {log})" if (log := finished.home / OUTPUT).exists() else ""
    gap = "\n\n" if "\n" in cause else " "
    return f"{cause}{gap}Its output ends{place}:\n\n{end}"


def _curves(series: Series) -> Curves:
    """A score's step is how many the optimizer had taken when it was given; where that is unknown, its number."""
    finite = [value for value in series.values if math.isfinite(value.number)]
    points = {number if value.step is None else value.step: value for number, value in enumerate(finite, 1)}
    stride = max(1, math.ceil(len(points) / MOST_POINTS))
    steps = list(points)[::-stride][::-1]  # Thinning from the end keeps the last score.
    seconds = [time for step in steps if (time := points[step].seconds) is not None]
    return Curves(
        held_out_steps=steps,
        held_out_metric=[points[step].number for step in steps],
        held_out_seconds=seconds if len(seconds) == len(steps) else [],
    )
