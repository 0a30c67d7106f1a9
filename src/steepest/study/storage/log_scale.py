"""Scores as their logarithms. What is stored stays as it was measured, so either scale can reuse it."""

import math
from collections.abc import Iterable
from dataclasses import replace

from steepest.errors import SteepestError
from steepest.records import Outcome

PREFIX = "log10 "  # It goes before the metric's name.


def check_positive(outcomes: Iterable[Outcome]) -> None:
    """Refuse scores that have no logarithm."""
    if (least := min(map(_least, outcomes), default=1)) <= 0:
        raise SteepestError(
            f"A log scale needs scores above 0, and a run scored {least:g}. The runs are kept: judge them without it."
        )


def logged(outcome: Outcome, metric: str) -> Outcome:
    """Return the outcome with its scores' logarithms. The score as measured becomes a further metric."""
    if _least(outcome) <= 0:
        return replace(outcome, status="undefined", val=None, test=None)
    val, test = (None if score is None else math.log10(score) for score in (outcome.val, outcome.test))
    curve = [math.log10(score) if score > 0 else math.nan for score in outcome.curves.held_out_metric]
    metrics = {} if outcome.test is None else {metric.removeprefix(PREFIX): outcome.test}
    curves = replace(outcome.curves, held_out_metric=curve)
    return replace(outcome, val=val, test=test, curves=curves, metrics=metrics | outcome.metrics)


def _least(outcome: Outcome) -> float:
    return min((score for score in (outcome.val, outcome.test) if score is not None), default=1.0)
