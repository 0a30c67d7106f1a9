"""From runs to one setting for each optimizer, and its score on each seed."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import count, islice
from statistics import fmean
from typing import Any

from steepest.analysis.scores import worse_than_all
from steepest.imported.lengths import Row
from steepest.stats import FEWEST_REPEATS
from steepest.summary import Needed

Settings = tuple[Any, ...]
BySeed = dict[Hashable, list[Row]]  # several rows are the same run, made again


@dataclass(frozen=True)
class Unseeded:
    """Stands for the seed of a run that gives none. It pairs with no other."""

    position: int


@dataclass
class Choice:
    """An optimizer's best setting: of those with enough seeds, if it has any."""

    settings: Settings
    runs: BySeed
    among: int  # the settings that competed on these very seeds
    spent_seeds: int  # on picking what to run again, and so left out
    rival: Settings | None  # one with too few seeds, whose runs are better than all of these

    @property
    def is_replicated(self) -> bool:
        return len(self.runs) >= FEWEST_REPEATS

    @property
    def rows(self) -> list[Row]:
        return [row for rows in self.runs.values() for row in rows]

    @property
    def diverged_seeds(self) -> list[Hashable]:
        return [seed for seed, same in self.runs.items() if any(row.score is None for row in same)]

    def scores(self, floor: float) -> dict[Hashable, float]:
        return _scores(self.runs, floor)

    def lenient_scores(self, sign: int) -> dict[Hashable, float]:
        """As if each run that diverged had done as well as the worst that did not."""
        return self.scores(sign * min(sign * row.score for row in self.rows if row.score is not None))


def by_setting(rows: Iterable[Row]) -> dict[str, dict[Settings, BySeed]]:
    """The runs that ended, by optimizer, setting and seed."""
    groups: dict[str, dict[Settings, BySeed]] = defaultdict(lambda: defaultdict(dict))
    for row in rows:
        if row.ending in ("finished", "diverged"):
            seed = Unseeded(row.position) if row.seed is None else row.seed
            groups[row.optimizer][row.settings].setdefault(seed, []).append(row)
    for settings in groups.values():
        for runs in settings.values():
            _merge_copies(runs)
    return groups


def _merge_copies(runs: BySeed) -> None:
    """With no seeds to go by, a score that never changes comes from a script that fixes its own."""
    first = next(iter(runs))
    if len(runs) > 1 and all(isinstance(seed, Unseeded) for seed in runs):
        rows = [row for same in runs.values() for row in same]
        if rows[0].score is not None and all(row.score == rows[0].score for row in rows):
            runs.clear()
            runs[first] = rows


def floor_of(rows: Iterable[Row], higher_is_better: bool) -> float:
    """What a diverged run counts as, beside these."""
    scores = [row.score for row in rows if row.ending == "finished" and row.score is not None]
    return worse_than_all(scores, higher_is_better) or 0.0


def choose_all(
    rows: list[Row], groups: dict[str, dict[Settings, BySeed]], floor: float, sign: int
) -> dict[str, Choice]:
    begun = Counter(name for name, _ in {(row.optimizer, row.settings) for row in rows})  # Pruned ones competed too.
    replicating = Counter(
        seed
        for tried in groups.values()
        for seed in {seed for runs in tried.values() if len(runs) >= FEWEST_REPEATS for seed in runs}
    )
    common = {seed for seed, optimizers in replicating.items() if optimizers > 1}
    return {name: _choose(tried, begun[name], common, floor, sign) for name, tried in groups.items()}


def _fresh(candidates: dict[Settings, BySeed], few: list[BySeed], common: set[Hashable]) -> dict[Settings, BySeed]:
    """The candidates' runs that cannot be from the sweep which picked them over the settings with `few` seeds."""
    swept = {seed for runs in few for seed in runs}
    is_fixed = len(few) > 1 and all(runs.keys() == swept for runs in few)
    fresh = {}
    for settings, runs in candidates.items():
        # A sweep whose seeds vary gave the candidate one of its own, which no other optimizer was run again on.
        is_known = is_fixed or swept <= runs.keys()
        fresh[settings] = {
            seed: same for seed, same in runs.items() if seed not in swept and (is_known or seed in common)
        }
    return fresh


def _choose(tried: dict[Settings, BySeed], among: int, common: set[Hashable], floor: float, sign: int) -> Choice:
    """Seeds that picked the settings to run again have flattered them, so they are left out if enough others remain.

    If not, every setting counts among those that the choice was made from.
    """
    candidates = {settings: runs for settings, runs in tried.items() if len(runs) >= FEWEST_REPEATS}
    few = {settings: runs for settings, runs in tried.items() if settings not in candidates}
    fresh = _fresh(candidates, list(few.values()), common)
    if few and fresh and min(map(len, fresh.values())) >= FEWEST_REPEATS:
        candidates, among = fresh, len(fresh)

    def best_of(group: dict[Settings, BySeed]) -> tuple[Settings, float]:
        merits = {settings: sign * fmean(_scores(runs, floor).values()) for settings, runs in group.items()}
        return max(merits.items(), key=lambda pair: pair[1])

    settings, _ = best_of(candidates or few)
    rival = None
    if candidates and few:
        other, merit = best_of(few)
        rival = other if merit > max(sign * score for score in _scores(tried[settings], floor).values()) else None
    runs = (candidates or few)[settings]
    return Choice(settings, runs, among, len(tried[settings]) - len(runs), rival)


def _scores(runs: BySeed, floor: float) -> dict[Hashable, float]:
    """Runs of the same seed are not independent, so they make one score."""
    return {seed: fmean([floor if row.score is None else row.score for row in same]) for seed, same in runs.items()}


def needed_runs(
    choices: dict[str, Choice], groups: dict[str, dict[Settings, BySeed]], names: list[str]
) -> list[Needed]:
    """On seeds that pair with the others' where possible, and never on one that had a part in choosing."""
    used = {name: {seed for runs in tried.values() for seed in runs} for name, tried in groups.items()}
    everyones = set().union(*used.values())
    common = Counter(seed for choice in choices.values() if choice.is_replicated for seed in choice.runs)
    pool = [seed for seed, _ in common.most_common() if not isinstance(seed, Unseeded)]
    pool += islice((seed for seed in count(1) if seed not in everyones), FEWEST_REPEATS)
    needed = []
    for name, choice in choices.items():
        if (settings := choice.rival if choice.is_replicated else choice.settings) is not None:
            more = FEWEST_REPEATS - (len(choice.runs) if len(groups[name]) == 1 else 0)
            seeds = [seed for seed in pool if seed not in used[name]][:more]
            needed.append(Needed(name, named(names, settings), seeds))
    return needed


def named(names: list[str], settings: Settings) -> dict[str, Any]:
    return {name: value for name, value in zip(names, settings, strict=True) if value is not None}
