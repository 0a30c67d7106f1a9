"""The grid tunes each optimizer over and over, so that the luck of tuning is part of its scores."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from steepest.contenders import spaces
from steepest.records import PILOT, UNTRAINED, Planned, StudyRecord
from steepest.seeds import derive
from steepest.study.designs.base import History, Search

PILOT_EXPONENTS = range(-4, 4)
SEARCH_FACTOR = 10  # The repeats search this far on either side of the pilot's best learning rate.


@dataclass
class Grid:
    """A pilot finds a range of learning rates, and then each repeat tunes afresh with so many trials."""

    searches: Sequence[Search]
    repeats: int
    trials: int
    higher_is_better: bool
    seed: int
    untrained: bool  # Whether each repeat also scores the initial model.
    round_runs: float = math.inf  # A round ends with the repeat that makes it this large.
    # For a paper's table, the optimizers to train. The history holds the others' runs too, so that cells add up.
    picks: Collection[str] = ()

    def __post_init__(self) -> None:
        self._trials = {
            search.name: self.trials if search.space or search.start_rate else 1 for search in self.searches
        }
        self._entered = [search for search in self.searches if not self.picks or search.name in self.picks]
        self.runs_in_repeat = sum(self._trials[search.name] for search in self._entered)
        pilots = sum(len(PILOT_EXPONENTS) for search in self._entered if search.start_rate)
        self.size = pilots + self.repeats * self.runs_in_repeat

    def next_round(self, history: History) -> list[Planned]:
        """Return the pilot, or else the next repeats. There are none if every run of the pilot failed."""
        if not history and (pilot := self._pilot()):
            return pilot
        pilots = [(run, outcome) for run, outcome in history if run.stage == "pilot"]
        if all(search.start_rate for search in self.searches) and all(end.status == "failed" for _, end in pilots):
            return []
        names = [search.name for search in self._entered] + ([UNTRAINED] if self.untrained else [])
        ended = {(run.name, run.repeat) for run, _ in history}
        runs: list[Planned] = []
        for repeat in range(self.repeats):
            if missing := {name for name in names if (name, repeat) not in ended}:
                runs += [run for run in self.repeat(repeat, pilots) if run.name in missing]
            if len(runs) >= self.round_runs:
                break
        return runs

    def describe(self, record: StudyRecord, history: History) -> StudyRecord:
        """Return the record with what was searched for each optimizer."""
        searched, contenders = self._spaces(history), []
        # A pick joins a paper's table with its first result, so one that is stopped before that changes no verdict.
        joined = {run.name for run, _ in history if run.repeat == 0} - {UNTRAINED} or self.picks
        for facts in record.contenders:
            if not self.picks or facts.name in joined:
                space = {name: spaces.describe(values) for name, values in searched[facts.name].items()}
                contenders.append(replace(facts, trials=self._trials[facts.name], space=space))
        design = {"kind": "cells"} if self.picks else record.design
        return replace(record, contenders=contenders, planned_repeats=self.repeats, trials=self.trials, design=design)

    def repeat(self, repeat: int, history: History) -> list[Planned]:
        """Return the runs of one repeat, given a history that holds the pilot."""
        seed, searched = derive(self.seed, "repeat", repeat), self._spaces(history)
        # Neither more trials nor more hyperparameters move the points before.
        points = _sobol_points(max(self._trials.values()), derive(self.seed, "points", repeat))
        runs = [
            Planned(search.name, settings | dict(search.fixed), seed, "grid", repeat, trial)
            for search in self.searches
            for trial, settings in enumerate(_settings_at(points[: self._trials[search.name]], searched[search.name]))
        ]
        if self.untrained:
            runs.append(Planned(UNTRAINED, {}, seed, "grid", repeat, 0))
        return runs

    def _pilot(self) -> list[Planned]:
        seed = derive(self.seed, "repeat", PILOT)
        return [
            Planned(search.name, spaces.centre(search.space) | {"lr": lr, **search.fixed}, seed, "pilot", PILOT, trial)
            for search in self.searches
            if search.start_rate is not None
            for trial, lr in enumerate(spaces.rounded(search.start_rate * 10.0**power) for power in PILOT_EXPONENTS)
        ]

    def _spaces(self, history: History) -> dict[str, dict[str, Any]]:
        """Centre the learning rates on the pilot's best. A tie goes to the one nearest the optimizer's default."""
        sign = -1 if self.higher_is_better else 1
        pilot = [(run, outcome) for run, outcome in history if run.stage == "pilot"]
        searched = {search.name: dict(search.space) for search in self.searches}
        for search in self.searches:
            tried = [(run.settings["lr"], outcome.val) for run, outcome in pilot if run.name == search.name]
            if (start := search.start_rate) is not None and len(tried) == len(PILOT_EXPONENTS):
                ranked = sorted((sign * val, abs(math.log(lr / start)), lr) for lr, val in tried if val is not None)
                best = ranked[0][2] if ranked else tried[0][0]
                rates = spaces.RateRange(spaces.rounded(best / SEARCH_FACTOR), spaces.rounded(best * SEARCH_FACTOR))
                searched[search.name] = {"lr": rates, **search.space}
        return searched


def _settings_at(points: np.ndarray, space: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Give the settings at each point. No combination of choices comes up again until every one has been tried."""
    sizes = {name: len(values) for name, values in space.items() if spaces.is_choices(values)}
    tried: set[tuple[int, ...]] = set()
    for point in points:
        indices = tuple(spaces.point({name: range(sizes.get(name, 1)) for name in space}, point)[n] for n in sizes)
        if len(tried) == math.prod(sizes.values()):
            tried.clear()
        if indices in tried:
            rotated = (itertools.chain(range(at, n), range(at)) for at, n in zip(indices, sizes.values(), strict=True))
            indices = next(other for other in itertools.product(*rotated) if other not in tried)
        tried.add(indices)
        chosen = {
            name: spaces.value(space[name], (at + 0.5) / sizes[name]) for name, at in zip(sizes, indices, strict=True)
        }
        yield spaces.point(space, point) | chosen


def _sobol_points(count: int, seed: int) -> Any:
    from scipy.stats import qmc  # It is slow to import.

    engine = qmc.Sobol(spaces.MAX_DIMENSIONS, rng=seed)
    return engine.random_base2(math.ceil(math.log2(count)))[:count]
