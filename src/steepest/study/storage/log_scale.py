"""Scores as their logarithms. What is stored stays as it was measured, so either scale can reuse it."""

import math
from dataclasses import replace

from steepest.errors import SteepestError
from steepest.records import Outcome

PREFIX = "log10 "  # of the metric's name


def check_positive(outcome: Outcome) -> None:
    if (least := _least(outcome)) <= 0:
        raise SteepestError(
            f"A log scale needs scores above 0, and a run scored {least:g}. The runs are kept: judge them without it."
        )


def logged(outcome: Outcome, metric: str) -> Outcome:
    """The score as measured becomes a further metric."""
    if _least(outcome) <= 0:
        return replace(outcome, status="undefined", val=None, test=None)
    val, test = (None if score is None else math.log10(score) for score in (outcome.val, outcome.test))
    curve = [math.log10(score) if score > 0 else math.nan for score in outcome.curves.held_out_metric]
    metrics = {} if outcome.test is None else {metric.removeprefix(PREFIX): outcome.test}
    curves = replace(outcome.curves, held_out_metric=curve)
    return replace(outcome, val=val, test=test, curves=curves, metrics=metrics | outcome.metrics)


def _least(outcome: Outcome) -> float:
    return min((score for score in (outcome.val, outcome.test) if score is not None), default=1.0)
