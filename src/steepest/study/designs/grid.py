"""Tune each optimizer over and over, so that the luck of tuning is part of its scores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from steepest.contenders import spaces
from steepest.errors import SteepestError
from steepest.records import PILOT, UNTRAINED, Outcome, Planned, StudyRecord
from steepest.seeds import derive
from steepest.study.designs.base import Rounds, Search

PILOT_EXPONENTS = range(-4, 4)
SEARCH_FACTOR = 10  # the repeats search this far either side of the pilot's best rate


@dataclass
class Grid:
    searches: Sequence[Search]
    repeats: int
    trials: int
    higher_is_better: bool
    seed: int
    untrained: bool
    round_runs: float = math.inf  # a round ends with the repeat that makes it this large

    def __post_init__(self) -> None:
        self.spaces: dict[str, dict[str, Any]] = {each.name: dict(each.space) for each in self.searches}
        self.tries = {each.name: self.trials if each.space or each.start_rate else 1 for each in self.searches}

    @property
    def expected(self) -> dict[str, int]:
        pilots = {each.name: len(PILOT_EXPONENTS) * bool(each.start_rate) for each in self.searches}
        return {name: pilots[name] + self.repeats * tries for name, tries in self.tries.items()}

    def rounds(self) -> Rounds:
        if pilot := self._pilot():
            self._set_ranges(pilot, (yield pilot))
        runs: list[Planned] = []
        for repeat in range(self.repeats):
            runs += self.repeat(repeat)
            if len(runs) >= self.round_runs or repeat == self.repeats - 1:
                yield runs
                runs = []

    def describe(self, record: StudyRecord) -> StudyRecord:
        contenders = [
            replace(
                facts,
                trials=self.tries[facts.name],
                space={name: spaces.describe(values) for name, values in self.spaces[facts.name].items()},
            )
            for facts in record.contenders
        ]
        return replace(record, contenders=contenders, planned_repeats=self.repeats, trials=self.trials)

    def repeat(self, repeat: int) -> list[Planned]:
        seed = derive(self.seed, "repeat", repeat)
        # Neither more trials nor more hyperparameters move the points before.
        points = _sobol_points(max(self.tries.values()), derive(self.seed, "points", repeat))
        runs = [
            Planned(
                each.name, spaces.point(self.spaces[each.name], point) | dict(each.fixed), seed, "grid", repeat, trial
            )
            for each in self.searches
            for trial, point in enumerate(points[: self.tries[each.name]])
        ]
        return runs + [Planned(UNTRAINED, {}, seed, "grid", repeat, 0)] * self.untrained

    def _pilot(self) -> list[Planned]:
        seed = derive(self.seed, "repeat", PILOT)
        return [
            Planned(each.name, spaces.centre(each.space) | {"lr": rate} | dict(each.fixed), seed, "pilot", PILOT, trial)
            for each in self.searches
            if each.start_rate is not None
            for trial, rate in enumerate(spaces.rounded(each.start_rate * 10.0**power) for power in PILOT_EXPONENTS)
        ]

    def _set_ranges(self, pilot: list[Planned], outcomes: list[Outcome]) -> None:
        """Around each one's best. A tie goes to the rate nearest its default; no result, to the smallest."""
        if all(each.start_rate for each in self.searches) and all(each.status == "failed" for each in outcomes):
            raise SteepestError(f"Every run of the pilot failed. The last:\n{outcomes[-1].error}")
        sign = -1 if self.higher_is_better else 1
        for each in self.searches:
            if (start := each.start_rate) is not None:
                tried = [
                    (run.settings["lr"], o.val) for run, o in zip(pilot, outcomes, strict=True) if run.name == each.name
                ]
                ranked = sorted(
                    (sign * val, abs(math.log(rate / start)), rate) for rate, val in tried if val is not None
                )
                best = ranked[0][2] if ranked else tried[0][0]
                rates = spaces.RateRange(spaces.rounded(best / SEARCH_FACTOR), spaces.rounded(best * SEARCH_FACTOR))
                self.spaces[each.name] = {"lr": rates, **each.space}


def _sobol_points(count: int, seed: int) -> Any:
    from scipy.stats import qmc  # slow to import

    engine = qmc.Sobol(spaces.MAX_DIMENSIONS, rng=seed)
    return engine.random_base2(math.ceil(math.log2(count)))[:count]
