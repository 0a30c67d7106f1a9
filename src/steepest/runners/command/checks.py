"""What runs must show before their scores are believed."""

import re
from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

from steepest.errors import SteepestError
from steepest.records import Outcome
from steepest.runners.command.finished import Finished
from steepest.runners.command.inside.protocol import BY_HAND
from steepest.runners.command.outcomes import account, why_unfinished
from steepest.runners.command.printed import ending
from steepest.runners.command.scores import agreed_series, counted_values, find_series, why_no_score
from steepest.runners.command.scoring import Scoring

NO_SEED = (
    "The seed has no effect on the script, so its repeats would all be the same run. Let a seed decide its initial "
    "weights or its batches; if it takes one as an argument, pass {seed}, and check that it is used."
)
_NO_EFFECT = {
    "lr": "The script printed the same scores at different learning rates. Check that it uses {lr}.",
    "name": "The script printed the same scores for two optimizers. Check that it uses what {optimizer} gives it.",
    "seed": NO_SEED,
}


def check_any_run(finished: Finished, replaces: bool, arguments: Sequence[str]) -> None:
    """Stop the study if a run shows a fault of the script, and not of that run's settings.

    Args:
        finished: What the run showed.
        replaces: Whether the study replaces the script's optimizer.
        arguments: The command.
    """
    if refusals := finished.all("refusal"):
        raise SteepestError(refusals[0]["reason"])
    optimizers = finished.all("optimizer")
    if len(optimizers) > len({event["rank"] for event in optimizers}):
        places = " and ".join(f"{event['factory']} ({event['place']})" for event in optimizers[:2])
        raise SteepestError(
            f"The script steps several optimizers, {places}, in separate processes, and only one can be replaced. "
            f"Have it train one model once, with one optimizer. {BY_HAND}"
        )
    if finished.status != 0 or optimizers or why_unfinished(finished):
        return
    used = *arguments, *(access.name for access in finished.accesses)
    if not finished.all("began") and (replaces or any(name.endswith(".py") for name in used)):
        cause = (
            "steepest did not reach the script, as the command started no Python 3.10 or later that kept its "
            "environment. Drop Python's -E, -I or -S, and have a launcher add to PYTHONPATH: PYTHONPATH=.:$PYTHONPATH."
        )
        raise SteepestError(account(finished, f"{cause} {BY_HAND}" if replaces else cause))
    if replaces:
        cause = (
            "The script ended without a step of any torch.optim.Optimizer, so nothing was replaced. If it found an "
            "earlier run's checkpoint, give it {out} as its folder for those. If a launcher sets PYTHONPATH, have it "
            "keep what is there: PYTHONPATH=.:$PYTHONPATH."
        )
        raise SteepestError(account(finished, f"{cause} {BY_HAND}"))


def check_first_run(finished: Finished, outcome: Outcome, scoring: Scoring, left_out: Sequence[str] = ()) -> str:
    """Return a sentence that shows where the first run's score was read, or "" if it diverged.

    Raises:
        SteepestError: If the run failed, perhaps for want of one of the `left_out` files, or gave no usable score.
    """
    if outcome.status == "diverged":
        return ""
    if cause := why_unfinished(finished):
        complaints = " ".join(re.findall(r"(?i).*(?:no such file|not ?found).*", ending(finished.output)))
        if name := next((name for name in left_out if name in complaints), None):
            cause += f" Runs do not see {name}, as it looks like a log or a study. If it is needed, add --reads {name}."
        raise SteepestError(account(finished, f"The first run failed. {cause}"))
    if not (found := find_series(finished, scoring)):
        raise SteepestError(account(finished, why_no_score(finished, scoring)))
    series = agreed_series(found, scoring)
    count = len(counted_values(series, scoring))
    if series.values[-1].step == 0:
        raise SteepestError(f"The script gives {scoring.name!r} only before its first step. Have it do so at its end.")
    # A JSON file that is written anew each time holds only the last value, which must not pass for the best.
    if count < scoring.values_needed or (scoring.score_at == "best" and len(series.values) == 1):
        raise SteepestError(f"score_at is {scoring.score_at}, but the run has left too few values: {count}.")
    part = {"end": "last", "best": "best"}.get(scoring.score_at, f"mean of the last {scoring.values_needed}")
    how = f", the {part} of {count} values. The last is" if count > 1 else ","
    return f"The first run's score is {outcome.val:g}{how} read from: {series.where}"


class PlaceholderRun(NamedTuple):
    """A run of a command that names its optimizer and learning rate. Only its scores can show that it used them."""

    name: str
    lr: float | None
    seed: int
    rest: str  # These are its other settings.
    scores: Sequence[float]  # A run that diverged has none.


def proven_effects(runs: Sequence[PlaceholderRun]) -> set[str]:
    """Return which of "name", "lr" and "seed" have been seen to change the scores.

    Raises:
        SteepestError: If one of them has been seen to have no effect.
    """
    proven = set()
    for factor, complaint in _NO_EFFECT.items():
        alike: dict[tuple[Any, ...], list[PlaceholderRun]] = {}
        for run in runs:
            others = tuple(getattr(run, key) for key in ("name", "lr", "seed", "rest") if key != factor)
            alike.setdefault(others, []).append(run)
        pairs = [
            (first.scores, second.scores)
            for group in alike.values()
            for first, second in combinations(group, 2)
            if getattr(first, factor) != getattr(second, factor)
        ]
        if any(first != second for first, second in pairs):
            proven.add(factor)
        elif ties := [scores for scores, _ in pairs if scores]:
            # The more digits the scores have, the fewer ties can be chance.
            digits = sum(len(f"{score:e}".partition("e")[0].strip("-0").replace(".", "")) for score in {*ties[0]})
            if len(ties) >= (1 if digits >= 8 else 2 if digits >= 4 else 4):
                raise SteepestError(complaint)
    return proven
