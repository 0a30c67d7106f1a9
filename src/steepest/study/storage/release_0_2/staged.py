"""The verdict on scores that arrive seed by seed, while those that are beaten drop out.

Each optimizer has a share of the error rate, fixed before the first score. It beats a rival once its lead passes a
boundary that chance reaches, at any look, with at most that share. The true best is lost, a winner is wrong, or the
regret is understated only if some optimizer passes its boundary against the true best by chance. The shares add up to
the error rate, so each promise holds however the seeds are handed out and whenever the study stops.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import special

from steepest.stats.intervals import ERROR_RATE, Interval, mean_and_spread
from steepest.stats.verdict import MOST_FORECAST_REPEATS, Lead, Verdict, differences, too_small_to_matter
from steepest.study.storage.release_0_2.boundaries import RESERVE, Boundaries


class StagedTest:
    """The optimizers' `shares` add up to 1 at most. Nearly all the error rate is spent by `horizon` seeds."""

    def __init__(
        self, shares: Mapping[str, float], horizon: int, higher_is_better: bool, baseline: str | None = None
    ) -> None:
        self._names, self._horizon, self._baseline = list(shares), horizon, baseline
        self._sign = 1 if higher_is_better else -1
        self._levels = ERROR_RATE * np.array(list(shares.values()))
        # The gaps have an error rate of their own. Half follows the shares, so the likely leader's interval is narrow.
        rivals = sum(level for name, level in zip(shares, self._levels, strict=True) if name != baseline) or 1.0
        two_sided = ERROR_RATE * (self._levels / rivals + 1 / max(len(shares) - 1, 1)) / 2
        self._boundaries = Boundaries([*self._levels, *np.minimum(two_sided, ERROR_RATE) / 2], horizon)

    def judge(self, scores: Mapping[str, Sequence[float]], resolution: float = 0.0) -> Verdict:
        """Judge three or more scores of each, paired by position. Some may have more than others."""
        names, counts = list(scores), np.array([len(row) for row in scores.values()])
        table = np.zeros((len(names), counts.max()))
        for row, values in zip(table, scores.values(), strict=True):
            row[: len(values)] = self._sign * np.asarray(values)
        rows = np.array([self._names.index(name) for name in names])
        factors = self._boundaries.factors(table.shape[1])
        shared = np.minimum.outer(counts, counts)
        leads, spreads = _running(table, shared, resolution)
        margins = _margins(spreads, factors[rows, None])
        least = np.where(np.arange(table.shape[1]) < shared[..., None], leads - margins, -np.inf).max(axis=2)
        lead, spread = (np.take_along_axis(array, shared[..., None] - 1, 2)[..., 0] for array in (leads, spreads))

        unbeaten = ~(least > 0).any(axis=0)
        leader = int(np.lexsort((-_paired_means(table, counts), ~unbeaten))[0])
        rivals = [int(i) for i in np.argsort(lead[leader], kind="stable") if i != leader]
        # A winner must beat every rival itself: equals could otherwise each fall to a third.
        doubtful = [i for i in rivals if unbeaten[i]] or [i for i in rivals if least[leader, i] <= 0]
        challenger = min(doubtful, key=lambda i: least[leader, i], default=None)
        regret = 0.0 if challenger is None else max(-float(least[leader, challenger]), 0.0)
        own = [mean_and_spread(table[i, : counts[i]]) for i in (leader, *doubtful)]
        negligible = too_small_to_matter(float(own[0][0]), [float(sd) for _, sd in own], resolution)

        def seeds_for(rival: int, slack: float) -> int:
            pair = leader, rival
            return self.seeds_to_show(names[leader], lead[pair] + slack, spread[pair], shared[pair])

        needed = max((seeds_for(i, negligible) for i in doubtful if -least[leader, i] > negligible), default=0)
        reachable = needed <= counts.max() + MOST_FORECAST_REPEATS
        totals = {leader: needed} | {i: min(needed, seeds_for(i, 0)) for i in doubtful if needed}
        more_runs = sum(max(seeds - int(counts[i]), 0) for i, seeds in totals.items())

        gaps = {}
        if self._baseline in names:
            base = names.index(self._baseline)
            widths = _margins(spread[:, base], factors[len(self._names) + rows, shared[:, base] - 1])
            for i in [i for i in (leader, *rivals) if i != base]:
                gap = self._sign * float(lead[i, base])
                gaps[names[i]] = Interval(gap, gap - float(widths[i]), gap + float(widths[i]))
        return Verdict(
            leader=names[leader],
            regret=regret,
            challenger=names[challenger] if challenger is not None and regret > 0 else None,
            winner=names[leader] if rivals and not doubtful else None,
            shortlist=[names[i] for i in (leader, *doubtful)],
            gaps=gaps,
            negligible=negligible,
            more_repeats=max(needed - int(counts[leader]), min(more_runs, 1)) if reachable else None,
            repeats=int(counts.max()),
            sequential=True,
            more_runs=more_runs if reachable else None,
            leads={
                names[i]: Lead(float(lead[leader, i]), float(least[leader, i]), float(spread[leader, i]))
                for i in rivals
            },
        )

    def seeds_to_show(self, name: str, gap: float, spread: float, seeds: int) -> int:
        """Return about how many seeds, more than `seeds`, would narrow the margin of the lead of `name` to `gap`."""
        level = self._levels[self._names.index(name)]
        counts = seeds + np.unique(np.geomspace(1, 2 * MOST_FORECAST_REPEATS, 48).astype(int))
        # The level of a single test whose critical value is about the boundary's.
        single = level * np.where(counts <= self._horizon, 0.45 * counts / self._horizon, RESERVE / 4)
        enough = gap > spread * -special.stdtrit(counts - 1, single) / np.sqrt(counts)
        return int(counts[enough.argmax() if enough.any() else -1])


def _running(table: np.ndarray, shared: np.ndarray, resolution: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and standard deviation of a row's score minus a column's, after each number of seeds."""
    seeds = np.arange(1, table.shape[1] + 1)
    gaps = np.where(seeds <= shared[..., None], differences(table[:, None], table), 0)
    _, exponents = np.frexp(np.abs(gaps[..., :3]).max(axis=2, keepdims=True))  # Squares may overflow or vanish.
    scaled = np.clip(np.ldexp(gaps, -exponents), -1e150, 1e150)
    offsets = scaled - scaled[..., :1]
    sums = offsets.cumsum(axis=2)
    variances = np.maximum((offsets**2).cumsum(axis=2) - sums**2 / seeds, 0) / np.maximum(seeds - 1, 1)
    spreads = np.ldexp(np.sqrt(variances), exponents)
    return np.ldexp(scaled[..., :1] + sums / seeds, exponents), np.maximum(spreads, resolution)


def _margins(spreads: np.ndarray, factors: np.ndarray) -> np.ndarray:
    return np.where(np.isinf(factors), np.inf, spreads * np.where(np.isinf(factors), 0, factors))


def _paired_means(table: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return means with each seed's luck taken out, as those that have every seed show it."""
    luck = np.median(table[counts == counts.max()], axis=0)
    return np.array([(row - luck)[:count].mean() for row, count in zip(table, counts, strict=True)])
