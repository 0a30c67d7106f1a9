"""What runs must show before their scores are believed."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from steepest.errors import SteepestError
from steepest.records import Outcome
from steepest.runners.command.launching import Finished
from steepest.runners.command.outcomes import account
from steepest.runners.command.remedies import BY_HAND, SEVERAL
from steepest.runners.command.scores import likely_labels

NO_SEED = (
    "The seed has no effect on the script, so its repeats would all be the same run. Let a seed decide its initial "
    "weights or its batches; if it takes one as an argument, pass {seed}, and check that it is used."
)
_DEAF = {
    "lr": "The script printed the same scores at different rates. Check that it uses what {lr} gives it.",
    "name": "The script printed the same scores for two optimizers. Check that it uses what {optimizer} gives it.",
    "seed": NO_SEED,
}
FINE_DIGITS = 4  # scores with so many seldom tie by chance
TIES_IF_FINE, TIES_IF_COARSE = 2, 4


def check_any_run(finished: Finished, replaces: bool) -> None:
    """A fault of the script, and not of one run's settings, stops the study."""
    if refusals := finished.all("refusal"):
        raise SteepestError(refusals[0]["reason"])
    if len(ranks := [each["rank"] for each in finished.all("optimizer")]) > len(set(ranks)):
        places = [f"{each['factory']} ({each['place']})" for each in finished.all("optimizer")[:2]]
        raise SteepestError(SEVERAL.format(f"{' and '.join(places)}, in separate processes"))
    if replaces and finished.status == 0 and not ranks:
        if finished.all("python"):
            cause = (
                "The script ended without a step of any torch.optim.Optimizer, so nothing was replaced. If it found "
                "an earlier run's checkpoint, give it {out} as its folder for those. If a launcher sets PYTHONPATH, "
                "have it keep what is there: PYTHONPATH=.:$PYTHONPATH."
            )
        else:
            cause = (
                "Nothing was replaced, as the command started no Python 3.11 or later that kept its environment. Drop "
                "Python's -E, -I or -S, and have a launcher add to PYTHONPATH: PYTHONPATH=.:$PYTHONPATH."
            )
        raise SteepestError(account(finished, f"{cause} {BY_HAND}"))


def check_first_run(finished: Finished, outcome: Outcome, label: str) -> None:
    if outcome.status == "failed" and finished.status == 0:
        likely = " or ".join(map(repr, likely_labels(finished.output, label)))
        remedy = f"Did you mean {likely}?" if likely else "Give as the score the text that stands just before it."
        raise SteepestError(account(finished, f"The script printed no number after {label!r}. {remedy}"))
    if outcome.status == "failed":
        raise SteepestError(f"The first run failed. {outcome.error}")
    if outcome.status == "ok" and outcome.curves.held_out_steps == [0]:
        raise SteepestError(f"The script prints {label!r} only before its first step. Have it print that at its end.")


def why_no_modes(progress: Mapping[str, Any]) -> str | None:
    """Why a schedule-free optimizer's averaged weights could not be the ones that the script scores."""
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
    rest: str  # its other settings
    scores: Sequence[float]


def effects(runs: Sequence[Seen]) -> set[str]:
    """Which of "name", "lr" and "seed" have been seen to matter. Raises once one has been seen not to."""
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
        elif pairs := [pair for pair in pairs if pair[0].scores]:  # two that diverged prove nothing
            digits = sum(
                len(f"{score:e}".partition("e")[0].strip("-0").replace(".", "")) for score in {*pairs[0][0].scores}
            )
            is_fine = digits >= FINE_DIGITS
            if len(pairs) >= (1 if digits >= 2 * FINE_DIGITS else TIES_IF_FINE if is_fine else TIES_IF_COARSE):
                raise SteepestError(complaint)
    return shown
