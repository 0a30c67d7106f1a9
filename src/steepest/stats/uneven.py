"""The verdict on scores that need not be paired or equally many, each the best of several settings.

Choosing an optimizer's best setting flatters it. A lead of its own is therefore tested at the error rate divided by
the number of settings that it was chosen from. A rival's flattered score only makes a lead harder to show.
"""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from steepest.stats.intervals import ERROR_RATE, FEWEST_REPEATS, Interval, margin_factor, mean_and_spread
from steepest.stats.resolution import resolution_of
from steepest.stats.verdict import Lead, Pairs, Verdict, conclude, differences

Scores = Mapping[Hashable, float]  # by seed


@dataclass(frozen=True)
class _UnevenPairs(Pairs):
    """Each lead's noise has two independent parts: row's and column's if unpaired, or else the differences' and 0."""

    parts: np.ndarray  # standard deviations, by (part, row, column)
    counts: np.ndarray  # of the values behind them
    choices: np.ndarray  # for each row
    most: int  # scores of any optimizer

    def margins(self, repeats: int, error_rate: float, sequential: bool) -> np.ndarray:
        """Banerjee's margins. Welch's are narrower, but err too often where the noisier side has few scores."""
        factors = np.vectorize(margin_factor, [float])(
            self.counts + repeats - self.most, error_rate / self.choices[:, None], sequential
        )
        return np.hypot(*(self.parts * factors))

    def unbeaten(self, repeats: int, sequential: bool) -> np.ndarray:
        """Leads on different seeds need not add up: the leader may be beaten, or alone unbeaten and yet no winner."""
        unbeaten = np.union1d([0], super().unbeaten(repeats, sequential))
        doubtful = np.flatnonzero(self.lead[0] <= self.margins(repeats, ERROR_RATE / 2, sequential)[0])
        return unbeaten if len(unbeaten) > 1 else doubtful


def _shared_seeds(some: Scores, others: Scores, diverged: Collection[Hashable]) -> list[Hashable]:
    """List the seeds on which two optimizers are compared pair by pair.

    There are none if that would leave out most of the fewer scores, or a seed on which either has `diverged`.
    """
    shared = [seed for seed in some if seed in others]
    are_enough = len(shared) >= max(FEWEST_REPEATS, min(len(some), len(others)) / 2)
    return shared if are_enough and set(diverged) <= set(shared) else []


def chosen_interval(scores: np.ndarray, choices: int, higher_is_better: bool, sequential: bool) -> Interval | None:
    """Return the mean of the best of several `choices`, with its 95% interval, or None if the scores are too few.

    The interval is wider on the worse side, by as much as choosing may have flattered the mean.
    """
    if len(scores) < FEWEST_REPEATS:
        return None
    mean, spread = map(float, mean_and_spread(scores))
    better, worse = (spread * margin_factor(len(scores), ERROR_RATE / 2 / n, sequential) for n in (1, choices))
    below, above = (worse, better) if higher_is_better else (better, worse)
    return Interval(mean, mean - below, mean + above)


def judge_uneven(
    scores: Mapping[str, Scores],
    choices: Mapping[str, int],
    higher_is_better: bool,
    *,
    diverged: Mapping[str, Collection[Hashable]] | None = None,
    sequential: bool = False,
    baseline: str | None = None,
    resolution: float | None = None,
    negligible: float | None = None,
) -> Verdict:
    """Judge three or more scores of each optimizer. With the same seeds for all and one choice each, this is `judge`.

    `choices` gives the number of settings that each optimizer's was chosen from, and `diverged` its seeds whose scores
    stand in for runs that diverged. `judge` describes the other arguments.
    """
    names, sign, size = list(scores), 1 if higher_is_better else -1, len(scores)
    lost = {name: set((diverged or {}).get(name, ())) for name in names}
    seen = [score for name in names for seed, score in scores[name].items() if seed not in lost[name]]
    step = resolution_of(seen) if resolution is None else resolution
    means, spreads = np.transpose([mean_and_spread(np.array(list(scores[name].values()))) for name in names])
    lead, parts, counts = np.zeros((size, size)), np.zeros((2, size, size)), np.full((2, size, size), FEWEST_REPEATS)
    for row, column in combinations(range(size), 2):
        some, others = scores[names[row]], scores[names[column]]
        if seeds := _shared_seeds(some, others, lost[names[row]] | lost[names[column]]):
            gap, spread = mean_and_spread(differences(*np.array([(some[seed], others[seed]) for seed in seeds]).T))
            noise, sizes = np.array([max(float(spread), step), 0]), (len(seeds), len(seeds))
        else:
            gap = differences(means[row], means[column])
            noise, sizes = np.maximum(spreads[[row, column]], step), (len(some), len(others))
        lead[row, column], lead[column, row] = sign * gap, -sign * gap
        parts[:, row, column] = parts[:, column, row] = noise
        counts[:, row, column] = counts[:, column, row] = sizes

    # Means over different seeds carry those seeds' luck, so the order is by the leads.
    worst = (lead + np.diag([np.inf] * size)).min(axis=1)
    leader = np.lexsort((-sign * means, -worst))[0]
    order = np.lexsort((lead[leader], np.arange(size) != leader))
    names, most = [names[index] for index in order], max(map(len, scores.values()))
    lead, parts, counts = (table[..., order, :][..., order] for table in (lead, parts, counts))
    pairs = _UnevenPairs(lead, np.hypot(*parts), parts, counts, np.array([choices[name] for name in names]), most)
    own = means[order], spreads[order]
    verdict = conclude(pairs, names, own, most, sign, step, sequential, baseline, resolution, negligible)
    least = -pairs.most_ahead(most, sequential)
    leads = {names[i]: Lead(float(lead[0, i]), float(least[i]), float(pairs.spread[0, i])) for i in range(1, size)}
    return replace(verdict, leads=leads)
