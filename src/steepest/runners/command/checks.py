"""What runs must show before their scores are believed."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from steepest.errors import SteepestError
from steepest.records import Outcome
from steepest.runners.command.launching import Finished
from steepest.runners.command.outcomes import account, why_unfinished
from steepest.runners.command.remedies import BY_HAND, SEVERAL
from steepest.runners.command.scores import agreed_series, check_roles, counted_values, find_series, why_no_score
from steepest.runners.command.scoring import Scoring

NO_SEED = (
    "The seed has no effect on the script, so its repeats would all be the same run. Let a seed decide its initial "
    "weights or its batches; if it takes one as an argument, pass {seed}, and check that it is used."
)
_DEAF = {
    "lr": "The script printed the same scores at different learning rates. Check that it uses {lr}.",
    "name": "The script printed the same scores for two optimizers. Check that it uses what {optimizer} gives it.",
    "seed": NO_SEED,
}
FINE_DIGITS = 4  # Scores with so many digits seldom tie by chance.
TIES_IF_FINE, TIES_IF_COARSE = 2, 4


def check_any_run(finished: Finished, replaces: bool) -> None:
    """Stop the study if a run shows a fault of the script, and not of that run's settings."""
    if refusals := finished.all("refusal"):
        raise SteepestError(refusals[0]["reason"])
    if len(ranks := [each["rank"] for each in finished.all("optimizer")]) > len(set(ranks)):
        places = [f"{each['factory']} ({each['place']})" for each in finished.all("optimizer")[:2]]
        raise SteepestError(SEVERAL.format(f"{' and '.join(places)}, in separate processes"))
    if replaces and finished.status == 0 and not ranks and not why_unfinished(finished):
        if finished.all("python"):
            cause = (
                "The script ended without a step of any torch.optim.Optimizer, so nothing was replaced. If it found "
                "an earlier run's checkpoint, give it {out} as its folder for those. If a launcher sets PYTHONPATH, "
                "have it keep what is there: PYTHONPATH=.:$PYTHONPATH."
            )
        else:
            cause = (
                "Nothing was replaced, as the command started no Python 3.10 or later that kept its environment. Drop "
                "Python's -E, -I or -S, and have a launcher add to PYTHONPATH: PYTHONPATH=.:$PYTHONPATH."
            )
        raise SteepestError(account(finished, f"{cause} {BY_HAND}"))


def check_first_run(finished: Finished, outcome: Outcome, scoring: Scoring) -> str:
    """Return a sentence that shows where the first run's score was read, or "" if it diverged.

    Raises:
        SteepestError: If the run failed, or gave no score that the options can use.
    """
    if outcome.status == "diverged":
        return ""
    if cause := why_unfinished(finished):
        raise SteepestError(account(finished, f"The first run failed. {cause}"))
    if not (found := find_series(finished, scoring)):
        raise SteepestError(account(finished, why_no_score(finished, scoring)))
    check_roles(found, scoring)
    series = agreed_series(found, scoring)
    count = len(counted_values(series, scoring))
    if series.values[-1].step == 0:
        raise SteepestError(f"The script gives {scoring.name!r} only before its first step. Have it do so at its end.")
    if count < scoring.values_needed:
        raise SteepestError(
            f"score_at is {scoring.score_at}, but the script gives {scoring.name!r} only {count} times."
        )
    part = {"end": "last", "best": "best"}.get(scoring.score_at, f"mean of the last {scoring.values_needed}")
    how = f", the {part} of {count} values. The last is" if count > 1 else ","
    return f"The first run's score is {outcome.val:g}{how} read from: {series.where}"


def why_no_modes(progress: Mapping[str, Any]) -> str | None:
    """Return why a schedule-free optimizer's averaged weights could not be the ones that the script scores."""
    if not progress.get("evaluations"):
        return "the script never calls model.eval() on the model that it trains, so it would score the wrong weights"
    if 2 * progress["steps_while_evaluating"] > progress["steps"]:
        return "the script calls model.eval() before most steps, so it would train at the wrong weights"
    return None


class Seen(NamedTuple):
    """A run of a command that is told its optimizer and rate. Nothing but its scores can show that it listened."""

    name: str
    lr: float | None
    seed: int
    rest: str  # Its other settings.
    scores: Sequence[float]


def effects(runs: Sequence[Seen]) -> set[str]:
    """Return which of "name", "lr" and "seed" have been seen to matter. Raise once one has been seen not to."""
    shown = set()
    for factor, complaint in _DEAF.items():
        alike: dict[Seen, list[Seen]] = {}
        for run in runs:
            alike.setdefault(run._replace(**{factor: None, "scores": ()}), []).append(run)  # type: ignore[arg-type]
        pairs = [
            (first, second)
            for group in alike.values()
            for first, second in combinations(group, 2)
            if getattr(first, factor) != getattr(second, factor)
        ]
        if any(first.scores != second.scores for first, second in pairs):
            shown.add(factor)
        elif pairs := [pair for pair in pairs if pair[0].scores]:  # Two that diverged prove nothing.
            digits = sum(
                len(f"{score:e}".partition("e")[0].strip("-0").replace(".", "")) for score in {*pairs[0][0].scores}
            )
            is_fine = digits >= FINE_DIGITS
            if len(pairs) >= (1 if digits >= 2 * FINE_DIGITS else TIES_IF_FINE if is_fine else TIES_IF_COARSE):
                raise SteepestError(complaint)
    return shown
