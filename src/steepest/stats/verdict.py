"""Which of several optimizers is best, from their paired scores. docs/method.md states the promises."""

from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from math import isfinite
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from steepest.errors import SteepestError, unknown
from steepest.stats.intervals import ERROR_RATE, FEWEST_REPEATS, Interval, margin_factor, mean_and_spread
from steepest.stats.resolution import resolution_of

MOST_FORECAST_REPEATS = 1000
_ROUNDING = 1e-13  # scores closer than this, relatively, differ by arithmetic alone


class Lead(NamedTuple):
    """How far the leader is ahead of a rival, on the seeds that both have. Above 0 is better, whatever the metric."""

    mean: float
    least: float  # the test's lower bound: the leader has beaten the rival if this is above 0
    spread: float


@dataclass(frozen=True)
class Verdict:
    """What the scores show. `regret`, `winner`, `shortlist` and `gaps` are each right in 95% of studies."""

    leader: str  # has the best mean
    regret: float  # the leader is at most this far behind the true best
    challenger: str | None  # the rival that sets that bound
    winner: str | None  # set only when one is shown to be the best
    shortlist: list[str]  # holds the true best; best mean first
    gaps: dict[str, Interval]  # each one's score minus the baseline's; the intervals hold all at once
    negligible: float  # a regret up to this is too small to matter
    more_repeats: int | None  # about how many would settle a tie: 0 if it is settled, None if repeats cannot
    repeats: int
    sequential: bool
    more_runs: int | None = None  # in a study with a budget, the runs that `more_repeats` would take
    leads: dict[str, Lead] = field(default_factory=dict)  # where counts are uneven, over each rival, the closest first

    def __str__(self) -> str:
        gaps = [f"{name}: {gap.mean:+.3g} ({gap.low:+.3g} to {gap.high:+.3g})" for name, gap in self.gaps.items()]
        gaps = [f"Gaps to the baseline, with 95% intervals: {'; '.join(gaps)}."] if gaps else []
        return "\n".join([*self._sentences(), *gaps])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))  # what a notebook shows

    def _sentences(self) -> Iterator[str]:
        if self.winner is not None:
            yield f"{self.winner} is the winner: with 95% confidence it beats every rival."
            return
        if self.challenger is None:
            yield f"{self.leader} leads, and with 95% confidence no other is better."
            return
        shortlist = ", ".join(map(str, self.shortlist))
        yield f"{self.leader} leads, but there is no clear winner. The shortlist: {shortlist}."
        if not isfinite(self.regret):
            yield "The runs so far set no bound on how far it may be behind."
            return
        yield f"With 95% confidence no other beats {self.leader} by more than {self.regret:.3g}."
        if self.more_repeats == 0:
            yield "That is too small to matter."
        elif self.more_repeats is None:
            yield "More repeats alone are unlikely to settle it."
        else:
            yield f"About {self.more_repeats} more {'repeats' if self.more_repeats > 1 else 'repeat'} would settle it."


@dataclass(frozen=True)
class Pairs:
    """The mean and the standard deviation of row's score minus column's. Higher is better, and 0 is the leader."""

    lead: np.ndarray
    spread: np.ndarray

    def margins(self, repeats: int, error_rate: float, sequential: bool) -> np.ndarray:
        """By how much chance lifts each lead, at that error rate."""
        return self.spread * margin_factor(repeats, error_rate, sequential)

    def leader_wins(self, repeats: int, sequential: bool) -> bool:
        """Whether the leader beats every rival."""
        beats = self.lead[0] > self.margins(repeats, ERROR_RATE / 2, sequential)[0]
        return 0 < beats.sum() == len(beats) - 1

    def most_ahead(self, repeats: int, sequential: bool) -> np.ndarray:
        """How far each one may truly be ahead of the leader."""
        return self.lead[:, 0] + self.margins(repeats, ERROR_RATE / len(self.lead), sequential)[0]

    def unbeaten(self, repeats: int, sequential: bool) -> np.ndarray:
        """List those that no other beats. A wrong winner uses up half of the error rate, so this has the rest."""
        margins = self.margins(repeats, ERROR_RATE / 2 / max(len(self.lead) - 1, 1), sequential)
        return np.flatnonzero(~(self.lead > margins).any(axis=0))


def judge(
    scores: Mapping[str, ArrayLike],
    higher_is_better: bool = True,
    *,
    sequential: bool = False,
    baseline: str | None = None,
    resolution: float | None = None,
    negligible: float | None = None,
) -> Verdict:
    """Judge scores that are paired by position and independent from one position to the next.

    Args:
        scores: Three or more scores for each name.
        higher_is_better: False for a loss or an error.
        sequential: Keep the promises however often the scores are judged as more arrive.
        baseline: The name that `gaps` are measured from.
        resolution: The step between possible scores, such as 1/500 for accuracy on 500 examples. By default it is
            told from the scores. With 0, coarse scores that differ by the same amount each time look like certainty.
        negligible: The largest gap that does not matter. By default it is half the standard deviation of the
            steadiest shortlisted scores or 1% of the leader's mean, whichever is less, and at least `resolution`.

    >>> judge({"a": [0.941, 0.952, 0.933, 0.94], "b": [0.912, 0.93, 0.904, 0.918]}).winner
    'a'
    """
    table = _as_table(scores)
    check_options(scores, baseline, resolution, negligible)
    step = resolution_of(table) if resolution is None else resolution
    sign = 1 if higher_is_better else -1
    means, spreads = mean_and_spread(table)
    order = np.argsort(-sign * means, kind="stable")
    given = list(scores)
    names = [given[index] for index in order]
    pairs, own = _compare(sign * table[order], step), (means[order], spreads[order])
    return conclude(pairs, names, own, table.shape[1], sign, step, sequential, baseline, resolution, negligible)


def check_options(
    names: Collection[str], baseline: str | None, resolution: float | None, negligible: float | None
) -> None:
    """Refuse a baseline that is not among the `names`, and a `resolution` or `negligible` that is no distance."""
    if baseline is not None and baseline not in names:
        raise unknown("baseline", baseline, map(str, names))
    for name, value in (("resolution", resolution or 0.0), ("negligible", negligible or 0.0)):
        if not (isfinite(value) and value >= 0):
            raise SteepestError(f"{name} must be a finite number of at least 0, not {value!r}.")


def conclude(
    pairs: Pairs,
    names: list[str],
    own: tuple[np.ndarray, np.ndarray],
    repeats: int,
    sign: int,
    step: float,
    sequential: bool,
    baseline: str | None,
    resolution: float | None,
    negligible: float | None,
) -> Verdict:
    """Give the verdict on `pairs`. The `names`, and their `own` means and standard deviations, are in that order."""
    won = pairs.leader_wins(repeats, sequential)
    shortlist = np.array([0]) if won else pairs.unbeaten(repeats, sequential)
    most_ahead = pairs.most_ahead(repeats, sequential)
    regret = float(most_ahead.max())
    if negligible is None:
        # A step told from a few scores may be too large: that is safe in a test, but not in calling a gap small.
        least = resolution or min(step, abs(own[0][0]) / 100)
        negligible = too_small_to_matter(own[0][0], own[1][shortlist], least)
    return Verdict(
        leader=names[0],
        regret=regret,
        challenger=names[most_ahead.argmax()] if regret > 0 else None,
        winner=names[0] if won else None,
        shortlist=[names[index] for index in shortlist],
        gaps={} if baseline is None else _gaps(pairs, names, names.index(baseline), sign, repeats, sequential),
        negligible=negligible,
        more_repeats=0 if won or regret <= negligible else _forecast(pairs, repeats, negligible),
        repeats=repeats,
        sequential=sequential,
    )


def too_small_to_matter(best: float, spreads: Iterable[float], resolution: float) -> float:
    """Return the largest gap that does not matter by default, given the best mean and the standard deviations."""
    return float(max(resolution, min(min(spreads) / 2, abs(best) / 100)))


def differences(some: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Subtract `others` from `some`, with exactly 0 where they differ by rounding errors alone."""
    return np.where(np.abs(some - others) > _ROUNDING * np.abs(some), some - others, 0)


def _as_table(scores: Mapping[str, ArrayLike]) -> np.ndarray:
    """Check the scores, and return them with a row for each name and a column for each repeat."""
    if not hasattr(scores, "items") or len(scores) == 0:
        raise SteepestError('judge needs scores by name, such as {"adam": [0.94, 0.95, 0.93], "sgd": [...]}.')
    rows: list[np.ndarray] = []
    for name, values in scores.items():
        try:
            row = np.asarray(values, dtype=float)
        except (TypeError, ValueError) as error:
            raise SteepestError(f"The scores of {name!r} must be a list of numbers: {error}") from error
        if row.ndim != 1:
            raise SteepestError(f"The scores of {name!r} must be a list of numbers, one for each repeat.")
        if not np.isfinite(row).all():
            raise SteepestError(f"The scores of {name!r} must be finite, and one is {row[~np.isfinite(row)][0]}.")
        if rows and len(row) != len(rows[0]):
            first = next(iter(scores))
            raise SteepestError(f"Scores must be paired, but {first!r} has {len(rows[0])} and {name!r} has {len(row)}.")
        rows.append(row)
    if len(rows[0]) < FEWEST_REPEATS:
        raise SteepestError(f"A verdict needs at least {FEWEST_REPEATS} repeats, and there are {len(rows[0])}.")
    return np.stack(rows)


def _compare(table: np.ndarray, resolution: float) -> Pairs:
    leads, spreads = zip(*(mean_and_spread(differences(row, table)) for row in table), strict=True)
    spread = np.maximum(np.stack(spreads), resolution)
    np.fill_diagonal(spread, 0)
    return Pairs(np.stack(leads), spread)


def _gaps(
    pairs: Pairs, names: list[str], baseline: int, sign: int, repeats: int, sequential: bool
) -> dict[str, Interval]:
    gaps, margins = {}, pairs.margins(repeats, ERROR_RATE / 2 / max(len(names) - 1, 1), sequential)
    for index, name in enumerate(names):
        if index != baseline:
            lead = pairs.lead[index, baseline]
            limits = sign * (lead - margins[index, baseline]), sign * (lead + margins[baseline, index])
            gaps[name] = Interval(float(sign * lead), float(min(limits)), float(max(limits)))
    return gaps


def _forecast(pairs: Pairs, repeats: int, negligible: float) -> int | None:
    """The further repeats that would give a winner or a negligible regret, if means and spreads stayed as they are."""

    def settles(more: int) -> bool:  # a study that is extended is judged sequentially
        return pairs.leader_wins(repeats + more, True) or pairs.most_ahead(repeats + more, True).max() <= negligible

    more = bisect_left(range(MOST_FORECAST_REPEATS + 1), True, lo=1, key=settles)
    return more if more <= MOST_FORECAST_REPEATS else None
