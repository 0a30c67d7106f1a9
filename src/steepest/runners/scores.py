"""Turns what a user's loop returns into an outcome."""

import math
from collections.abc import Mapping
from typing import Any

from steepest.errors import SteepestError
from steepest.records import Outcome
from steepest.runners.divergence import is_diverged_score


def as_number(value: Any, what: str) -> float:
    """Return a number or a one-element tensor as a float. An error calls it `what`."""
    try:
        if not isinstance(value, str | bytes):
            return float(value.detach() if hasattr(value, "detach") else value)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise SteepestError(f"{what} must be one number, not {value!r:.80}.")


def as_outcome(score: Any) -> Outcome:
    """Return the outcome of a score: a number, or a dict with "val", "test" or both, and any further metrics."""
    if isinstance(score, Outcome):
        return score
    given = dict(score) if isinstance(score, Mapping) else {"val": score}
    if "val" not in given and "test" not in given:
        raise SteepestError(f'A run\'s scores need the key "val" or "test", and these have {list(given)}.')
    numbers = {str(name): as_number(value, "A run's score") for name, value in given.items()}
    judged = [numbers.pop(split) for split in ("val", "test") if split in numbers]
    if any(map(is_diverged_score, judged)):
        return Outcome("diverged")
    further = {name: value if math.isfinite(value) else None for name, value in numbers.items()}
    return Outcome("ok", judged[0], judged[-1], metrics=further)
