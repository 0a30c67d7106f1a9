"""Tune each optimizer over and over, so that the luck of tuning is part of its scores."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from steepest.contenders import spaces
from steepest.records import PILOT, UNTRAINED, Planned, StudyRecord
from steepest.seeds import derive
from steepest.study.designs.base import History, Search

PILOT_EXPONENTS = range(-4, 4)
SEARCH_FACTOR = 10  # the repeats search this far either side of the pilot's best learning rate


@dataclass
class Grid:
    """A pilot finds a range of learning rates, and then each repeat tunes afresh with so many trials."""

    searches: Sequence[Search]
    repeats: int
    trials: int
    higher_is_better: bool
    seed: int
    untrained: bool  # whether each repeat also scores the initial model
    round_runs: float = math.inf  # a round ends with the repeat that makes it this large

    def __post_init__(self) -> None:
        self.tries = {each.name: self.trials if each.space or each.start_rate else 1 for each in self.searches}

    @property
    def expected(self) -> dict[str, int]:
        pilots = {each.name: len(PILOT_EXPONENTS) if each.start_rate else 0 for each in self.searches}
        return {name: pilots[name] + self.repeats * tries for name, tries in self.tries.items()}

    def next_round(self, history: History) -> list[Planned]:
        if not history and (pilot := self._pilot()):
            return pilot
        pilots = [(run, outcome) for run, outcome in history if run.stage == "pilot"]
        if all(each.start_rate for each in self.searches) and all(outcome.status == "failed" for _, outcome in pilots):
            return []
        runs: list[Planned] = []
        for repeat in range(history[-1][0].repeat + 1 if history else 0, self.repeats):
            runs += self.repeat(repeat, pilots)
            if len(runs) >= self.round_runs:
                break
        return runs

    def describe(self, record: StudyRecord, history: History) -> StudyRecord:
        searched = self._spaces(history)
        contenders = [
            replace(
                facts,
                trials=self.tries[facts.name],
                space={name: spaces.describe(values) for name, values in searched[facts.name].items()},
            )
            for facts in record.contenders
        ]
        return replace(record, contenders=contenders, planned_repeats=self.repeats, trials=self.trials)

    def repeat(self, repeat: int, history: History) -> list[Planned]:
        """The runs of one repeat, given a history that holds the pilot."""
        seed, searched = derive(self.seed, "repeat", repeat), self._spaces(history)
        # Neither more trials nor more hyperparameters move the points before.
        points = _sobol_points(max(self.tries.values()), derive(self.seed, "points", repeat))
        runs = [
            Planned(each.name, settings | dict(each.fixed), seed, "grid", repeat, trial)
            for each in self.searches
            for trial, settings in enumerate(_trials(searched[each.name], points[: self.tries[each.name]]))
        ]
        if self.untrained:
            runs.append(Planned(UNTRAINED, {}, seed, "grid", repeat, 0))
        return runs

    def _pilot(self) -> list[Planned]:
        seed = derive(self.seed, "repeat", PILOT)
        return [
            Planned(each.name, spaces.centre(each.space) | {"lr": rate} | dict(each.fixed), seed, "pilot", PILOT, trial)
            for each in self.searches
            if each.start_rate is not None
            for trial, rate in enumerate(spaces.rounded(each.start_rate * 10.0**power) for power in PILOT_EXPONENTS)
        ]

    def _spaces(self, history: History) -> dict[str, dict[str, Any]]:
        """Learning rates lie around the pilot's best. A tie goes to the one nearest the optimizer's default."""
        sign = -1 if self.higher_is_better else 1
        pilot = [(run, outcome) for run, outcome in history if run.stage == "pilot"]
        searched = {each.name: dict(each.space) for each in self.searches}
        for each in self.searches:
            tried = [(run.settings["lr"], outcome.val) for run, outcome in pilot if run.name == each.name]
            if (start := each.start_rate) is not None and len(tried) == len(PILOT_EXPONENTS):
                ranked = sorted(
                    (sign * val, abs(math.log(rate / start)), rate) for rate, val in tried if val is not None
                )
                best = ranked[0][2] if ranked else tried[0][0]
                rates = spaces.RateRange(spaces.rounded(best / SEARCH_FACTOR), spaces.rounded(best * SEARCH_FACTOR))
                searched[each.name] = {"lr": rates, **each.space}
        return searched


def _trials(space: Mapping[str, Any], points: np.ndarray) -> Iterator[dict[str, Any]]:
    """The settings at each point. No combination of choices comes up again until every one has been tried."""
    sizes = {name: len(values) for name, values in space.items() if spaces.is_choices(values)}
    tried: set[tuple[int, ...]] = set()
    for point in points:
        indices = tuple(spaces.point({name: range(sizes.get(name, 1)) for name in space}, point)[n] for n in sizes)
        if len(tried) == math.prod(sizes.values()):
            tried.clear()
        if indices in tried:
            rotated = (itertools.chain(range(at, n), range(at)) for at, n in zip(indices, sizes.values(), strict=True))
            indices = next(each for each in itertools.product(*rotated) if each not in tried)
        tried.add(indices)
        chosen = {
            name: spaces.value(space[name], (at + 0.5) / sizes[name]) for name, at in zip(sizes, indices, strict=True)
        }
        yield spaces.point(space, point) | chosen


def _sobol_points(count: int, seed: int) -> Any:
    from scipy.stats import qmc  # It is slow to import.

    engine = qmc.Sobol(spaces.MAX_DIMENSIONS, rng=seed)
    return engine.random_base2(math.ceil(math.log2(count)))[:count]
