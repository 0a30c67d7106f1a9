"""Which runs a study consists of, and which of them train together. A pure function of its settings and its pilot."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.quasirandom import SobolEngine

from steepest.contenders import spaces
from steepest.records import Outcome
from steepest.study.entrants import Entrant
from steepest.study.jobs import PILOT, UNTRAINED, Job, Planned
from steepest.training.fingerprint import fingerprint
from steepest.training.seeds import derive
from steepest.training.shortcuts import MIN_STACK

PILOT_EXPONENTS = range(-4, 4)
SEARCH_FACTOR = 10  # the repeats search this far either side of the pilot's best rate


@dataclass(frozen=True)
class Planner:
    seed: int
    task_key: str
    entrants: Mapping[str, Entrant]
    keys: Mapping[str, str]  # each entrant's identity
    stack: int

    def pilot(self) -> list[Planned]:
        return [
            self._run(name, PILOT, trial, spaces.centre(entrant.space) | {"lr": spaces.rounded(rate * 10.0**exponent)})
            for name, entrant in self.entrants.items()
            if (rate := entrant.pilot_rate) is not None
            for trial, exponent in enumerate(PILOT_EXPONENTS)
        ]

    def repeat(self, repeat: int, searched: Mapping[str, Mapping[str, Any]]) -> list[Planned]:
        trials = {name: entrant.facts.trials for name, entrant in self.entrants.items()}
        # Always in all dimensions, so that neither more trials nor more hyperparameters move the points before.
        sobol = SobolEngine(spaces.MAX_DIMENSIONS, scramble=True, seed=derive(self.seed, "points", repeat))
        points = sobol.draw(max(trials.values()), dtype=torch.float64).numpy()
        runs = [
            self._run(name, repeat, trial, spaces.point(searched[name], points[trial]))
            for name in self.entrants
            for trial in range(trials[name])
        ]
        return [*runs, Planned(UNTRAINED, repeat, 0, {}, fingerprint((self.task_key, self._seed(repeat))))]

    def jobs(self, runs: Sequence[Planned]) -> list[Job]:
        """One repeat's runs, or the pilot's, in stacks of even size."""
        if not runs:
            return []
        distinct = list({run.key: run for run in runs}.values())  # a list of choices can come up twice
        stackable = {name for name, entrant in self.entrants.items() if entrant.stackable}
        together = [run for run in distinct if run.optimizer in stackable]
        count = math.ceil(len(together) / self.stack) if len(together) >= MIN_STACK else len(together)
        groups = [together[len(together) * i // count : len(together) * (i + 1) // count] for i in range(count)]
        groups += [[run] for run in distinct if run.optimizer not in stackable]
        return [Job(self._seed(runs[0].repeat), tuple(group)) for group in groups]

    def _seed(self, repeat: int) -> int:
        return derive(self.seed, "repeat", repeat)

    def _run(self, name: str, repeat: int, trial: int, tuned: dict[str, Any]) -> Planned:
        hyperparameters = tuned | self.entrants[name].fixed
        identity = self.task_key, self.keys[name], self._seed(repeat), sorted(hyperparameters.items())
        return Planned(name, repeat, trial, hyperparameters, fingerprint(identity))


def search_range(pilot: Sequence[tuple[float, Outcome]], default_rate: float, maximize: bool) -> spaces.RateRange:
    """The rates around the pilot's best. A tie goes to the rate nearest the default; no result, to the smallest."""
    sign = -1 if maximize else 1
    ranked = sorted(
        (sign * outcome.val, abs(math.log(rate / default_rate)), rate)
        for rate, outcome in pilot
        if outcome.val is not None
    )
    best = ranked[0][2] if ranked else min(rate for rate, _ in pilot)
    return spaces.RateRange(spaces.rounded(best / SEARCH_FACTOR), spaces.rounded(best * SEARCH_FACTOR))
