"""The verdict on scores that need not be paired or equally many, each the best of several settings.

Choosing an optimizer's best setting flatters it. A lead of its own is therefore tested at the error rate divided by
the number of settings that it was chosen from. A rival's flattered score only makes a lead harder to show.
"""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from steepest.stats.intervals import ERROR_RATE, FEWEST_REPEATS, margin_factor, mean_and_spread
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


def shared_seeds(some: Scores, others: Scores, diverged: Collection[Hashable] = ()) -> list[Hashable]:
    """The seeds on which two are compared pair by pair.

    There are none if that would leave out most of the fewer scores, or a seed on which either has `diverged`.
    """
    shared = [seed for seed in some if seed in others]
    are_enough = len(shared) >= max(FEWEST_REPEATS, min(len(some), len(others)) / 2)
    return shared if are_enough and set(diverged) <= set(shared) else []


def judge_uneven(
    scores: Mapping[str, Scores],
    choices: Mapping[str, int],
    higher_is_better: bool,
    step: float = 0.0,
    *,
    diverged: Mapping[str, Collection[Hashable]] | None = None,
    sequential: bool = False,
    baseline: str | None = None,
    resolution: float | None = None,
    negligible: float | None = None,
) -> Verdict:
    """Judge three or more scores of each. With the same seeds for all and one choice each, this is `judge`.

    `step` is the one between possible scores: `resolution` if that was given, and else as told from the scores.
    `diverged` gives each optimizer's seeds whose scores stand in for runs that diverged.
    """
    names, sign, size = list(scores), 1 if higher_is_better else -1, len(scores)
    means, spreads = np.transpose([mean_and_spread(np.array(list(each.values()))) for each in scores.values()])
    lead, parts, counts = np.zeros((size, size)), np.zeros((2, size, size)), np.full((2, size, size), FEWEST_REPEATS)
    for row, column in combinations(range(size), 2):
        some, others = scores[names[row]], scores[names[column]]
        failures = [seed for index in (row, column) for seed in (diverged or {}).get(names[index], ())]
        if seeds := shared_seeds(some, others, failures):
            gap, spread = mean_and_spread(differences(*(np.array([each[s] for s in seeds]) for each in (some, others))))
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
    lead, parts, counts = (each[..., order, :][..., order] for each in (lead, parts, counts))
    pairs = _UnevenPairs(lead, np.hypot(*parts), parts, counts, np.array([choices[name] for name in names]), most)
    own = means[order], spreads[order]
    verdict = conclude(pairs, names, own, most, sign, step, sequential, baseline, resolution, negligible)
    least = -pairs.most_ahead(most, sequential)
    leads = {names[i]: Lead(float(lead[0, i]), float(least[i]), float(pairs.spread[0, i])) for i in range(1, size)}
    return replace(verdict, leads=leads)
