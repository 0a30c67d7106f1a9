"""The first stage: find each optimizer's settings, with the same number of runs and the same seed for all."""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from steepest.analysis.tuning import tuning_score
from steepest.contenders import spaces
from steepest.records import Outcome, Planned
from steepest.seeds import derive
from steepest.study.designs.base import Search
from steepest.study.designs.budgeted import rates
from steepest.study.designs.budgeted.budget import Division
from steepest.study.designs.budgeted.settings import SettingSearch

_RUNS_FOR_THE_RATE = 4  # at least, before other settings are varied
_NEAR = 4  # the steps by which the rate may move along with other settings
_LEASH = 3  # the steps by which the rate may lie from the best of the few runs after a warm start
_MOST_REFUSALS = 3
_MOST_EXTRA_ROUNDS = 3  # if the best rates are not found in the usual number
_DRAWS = 2000


@dataclass
class _Trial:
    place: int | None  # of its rate, if that is searched on a scale
    point: np.ndarray | None  # of its other settings, if they have left their centre
    score: float | None = None
    failed: bool = False


@dataclass
class Tuned:
    """One optimizer's search."""

    search: Search
    runs: int
    origin: float | None  # the rate at place 0, if its rate is searched on a scale
    bounds: tuple[float, float]
    others: SettingSearch | None = None
    trials: list[_Trial] = field(default_factory=list)
    peak: rates.Peak | None = None
    place: int | None = None  # the best, once the rate is settled
    settings: dict[str, Any] | None = None  # once all are

    @classmethod
    def of(cls, search: Search, runs: int) -> "Tuned":
        given = search.space.get("lr")
        if given is None:
            return cls(search, runs, search.start_rate, (0.0, math.inf))
        bounds = spaces.rate_bounds(given)
        origin = (search.start_rate or math.sqrt(bounds[0] * bounds[1])) if bounds else None
        return cls(search, runs, origin, bounds or (0.0, math.inf))

    @property
    def rest(self) -> dict[str, Any]:
        """The space, but for a rate that is searched on a scale."""
        return {name: each for name, each in self.search.space.items() if name != "lr" or self.origin is None}

    @property
    def ends(self) -> tuple[int, int]:
        """The lowest place and the highest."""
        if not (self.origin and self.bounds[0]):
            return -rates.REACH, rates.REACH
        decades = math.log10(self.origin / self.bounds[0]), math.log10(self.bounds[1] / self.origin)
        below, above = (math.ceil(min(each * rates.STEPS_PER_DECADE - 1e-9, rates.REACH)) for each in decades)
        return -below, above

    @property
    def allowed(self) -> np.ndarray:
        """The places within its range, and below any that it refused."""
        low, high = self.ends
        refused = min((trial.place or 0 for trial in self.trials if trial.failed), default=high + 1)
        return np.arange(low, max(refused, low + 1))

    @property
    def rate_runs(self) -> int:
        """How many of its runs vary the rate alone."""
        return min(max(_RUNS_FOR_THE_RATE, self.runs // 3), self.runs - 1) if self.rest else self.runs

    @property
    def broken(self) -> bool:
        """Whether it failed, other than by refusing its highest rates."""
        failed = [trial for trial in self.trials if trial.failed]
        sound = [trial.place or 0 for trial in self.trials if not trial.failed]
        if any(trial.place is None or trial.point is not None for trial in failed):
            return True
        if not sound:
            return len(failed) >= min(_MOST_REFUSALS, self.runs or 1)
        return any((trial.place or 0) <= max(sound) for trial in failed)

    def rate(self, place: int) -> float:
        rate = float(f"{(self.origin or 1.0) * 10 ** (place / rates.STEPS_PER_DECADE):.3g}")
        return min(max(rate, self.bounds[0]), self.bounds[1])

    def spelled_out(self, place: int | None, point: np.ndarray | None) -> dict[str, Any]:
        rate = {} if place is None else {"lr": self.rate(place)}
        start = {name: spaces.value(self.rest[name], at) for name, at in (self.search.centre or {}).items()}
        others = spaces.centre(self.rest) | start if point is None or not self.others else self.others.settings(point)
        return rate | others | dict(self.search.fixed)


class Tuning:
    def __init__(self, searches: Sequence[Search], division: Division, higher_is_better: bool, seed: int) -> None:
        self.tuned = {search.name: Tuned.of(search, division.tuning[search.name]) for search in searches}
        self.spent = 0
        self._spare, self._sign, self._seed = division.spare, 1 if higher_is_better else -1, seed
        self._repeat = self._extra_rounds = 0
        self._is_warm = any(search.centre is not None for search in searches)

    def rounds(self) -> Generator[list[Planned], list[Outcome], None]:
        """A run of each optimizer in each round. Afterwards, all that are not broken have their settings."""
        while trials := self._next_trials():
            seed = derive(self._seed, "tune", self._repeat)
            outcomes = yield [
                Planned(name, each.spelled_out(trial.place, trial.point), seed, "tune", self._repeat, len(each.trials))
                for name, trial in trials.items()
                for each in [self.tuned[name]]
            ]
            self.spent += len(trials)
            for (name, trial), outcome in zip(trials.items(), outcomes, strict=True):
                trial.score, trial.failed = tuning_score(outcome), outcome.status == "failed"
                self.tuned[name].trials.append(trial)
            if all(outcome.status == "undefined" for outcome in outcomes) and not self._scores():
                self._repeat += 1  # this seed's split may be the cause
        for each in self.tuned.values():
            if not each.broken:
                self._settle(each)

    def chances(self) -> dict[str, float]:
        """How likely each is to be the best, going by its tuning runs. One that had none has an even chance."""
        alive = {name: each for name, each in self.tuned.items() if not each.broken}
        chances = dict.fromkeys(alive, 1 / max(len(alive), 1))
        guesses = {name: each.peak.expected(each.place or 0) for name, each in alive.items() if each.peak}
        if len(guesses) > 1:
            means, noises = np.array(list(guesses.values())).T
            luck = np.random.default_rng(0).standard_t(4, (_DRAWS, len(guesses)))
            wins = np.bincount((means + 0.7 * noises * luck).argmax(axis=1), minlength=len(guesses))
            chances |= zip(guesses, (wins / _DRAWS * len(guesses) / len(alive)).tolist(), strict=True)
        return chances

    def _scores(self) -> list[float]:
        return [trial.score for each in self.tuned.values() for trial in each.trials if trial.score is not None]

    def _merits(self, trials: Sequence[_Trial]) -> list[float]:
        """Higher is better. A loss can span decades, so it is taken by its logarithm."""
        is_loss = max((self._sign * score for score in self._scores()), default=0) < 0
        merits = (-math.inf if trial.score is None else self._sign * trial.score for trial in trials)
        return [-math.log(-merit) if is_loss else merit for merit in merits]

    def _next_trials(self) -> dict[str, _Trial]:
        alive = [each for each in self.tuned.values() if not each.broken]
        scaled = [each for each in alive if each.origin is not None]
        places = self._next_places(scaled) if any(each.place is None for each in scaled) else {}
        trials = {}
        for each in alive:
            if each.search.name in places:
                trials[each.search.name] = _Trial(places[each.search.name], None)
            elif each.rest and len(each.trials) < each.runs and (trial := self._vary_others(each)):
                trials[each.search.name] = trial
        return trials

    def _next_places(self, scaled: list[Tuned]) -> dict[str, int]:
        """The next rate of each whose rate is still open. The others are given their best."""
        if not any(each.trials for each in scaled):
            if self._is_warm:
                return {each.search.name: 0 for each in scaled}
            rules = sorted({each.search.rule or each.search.name for each in scaled})  # whatever their order
            first = dict(zip(rules, rates.openings(len(rules)), strict=True))
            return {
                each.search.name: int(np.clip(first[each.search.rule or each.search.name], -half, half))
                for each in scaled
                for half in [each.ends[1] // 2]
            }
        tried = []
        for each in scaled:
            trials = [trial for trial in each.trials if trial.point is None]
            tried.append({trial.place or 0: merit for trial, merit in zip(trials, self._merits(trials), strict=True)})
        peaks, places = rates.locate(tried, self._is_warm), {}
        bests = [max(runs, key=runs.__getitem__) for runs in tried]
        rising = all(len(runs) > 1 and best == max(runs) for best, runs in zip(bests, tried, strict=True))
        unsure = [
            (peak.is_in_doubt, best in (min(runs), max(runs)))
            for each, runs, peak, best in zip(scaled, tried, peaks, bests, strict=True)
            if peak.best(each.allowed) not in each.ends
        ]
        lost = (rising and bool(unsure)) or any(map(all, unsure)) or 2 * sum(doubt for doubt, _ in unsure) > len(scaled)
        if lost and not self._is_warm and all(len(each.trials) >= each.runs for each in scaled):
            self._add_round()
        for each, runs, peak, best, (low, high) in zip(
            scaled, tried, peaks, bests, rates.between_falls(tried), strict=True
        ):
            if each.place is not None:
                continue
            each.peak, place, allowed = peak, None, each.allowed
            allowed = allowed[(low < allowed) & (allowed < high)]
            if len(each.trials) < (each.runs if lost else each.rate_runs):
                untried = np.setdiff1d(allowed if len(allowed) > 3 else each.allowed, list(runs))
                place = peak.next_place(untried, best if rising and best == max(bests) else None)
            if place is None:
                if self._is_warm and runs[best] > -math.inf:  # the others' curves must not pull it far from its own
                    allowed = allowed[abs(allowed - best) <= _LEASH]
                each.place = peak.best(allowed)
            else:
                places[each.search.name] = place
        return places

    def _add_round(self) -> None:
        """For everyone, so that the effort stays the same."""
        searching = [each for each in self.tuned.values() if each.runs and not each.broken]
        if self._extra_rounds < _MOST_EXTRA_ROUNDS and len(searching) <= self._spare:
            self._extra_rounds, self._spare = self._extra_rounds + 1, self._spare - len(searching)
            for each in searching:
                each.runs += 1

    def _vary_others(self, each: Tuned) -> _Trial | None:
        if each.others is None:
            near = {}
            if each.place is not None:
                places = range(max(each.place - _NEAR, each.ends[0]), min(each.place + _NEAR, each.ends[1]) + 1)
                near = {"lr": [each.rate(place) for place in places]}
            each.others = SettingSearch(each.rest | near, derive(self._seed, "settings"), each.search.centre or {})
        point = each.others.propose(*self._points(each, each.others))
        return None if point is None else _Trial(None, point)

    def _points(self, each: Tuned, others: SettingSearch) -> tuple[list[np.ndarray], list[float]]:
        """The runs that varied other settings, after the best of those that did not, as if it had the best rate."""
        varied = [trial for trial in each.trials if trial.point is not None]
        points, merits = [trial.point for trial in varied if trial.point is not None], self._merits(varied)
        if each.place is None:
            return points, merits
        start = max(self._merits([trial for trial in each.trials if trial.point is None]))
        return [others.point_at("lr", each.rate(each.place)), *points], [start, *merits]

    def _settle(self, each: Tuned) -> None:
        point = None if each.others is None else each.others.best(*self._points(each, each.others))
        each.settings = each.spelled_out(each.place, point)
