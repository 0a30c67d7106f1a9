"""How good the advice is for its cost, on recorded sweeps whose truth is known. Prints the tables of docs/method.md.

python benchmarks/designs.py [STUDIES]    # replays sweeps.csv.gz, which record_sweeps.py makes
"""

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import steepest

FIELDS = ["adamw", "muon"], ["adamw", "nesterov", "muon", "soap"]
RUNS_EACH = 10
WORST = 10.0  # A run that diverged, or did worse than this, has this loss between recorded learning rates.


class Sweep:
    """One task. A run is a lookup between the recorded rates, and beyond them it has the nearest one's loss."""

    def __init__(self, rows: pd.DataFrame) -> None:
        self.tables, whole = {}, rows.steps.max()
        for (name, steps), part in rows.groupby(["optimizer", "steps"]):
            splits = [part.pivot(index="lr", columns="seed", values=split) for split in ("val", "test")]
            self.tables[name, steps / whole] = np.log(splits[0].index), np.fmin(np.stack(splits, axis=1), WORST)
        tests = {name: table[:, 1] for (name, length), (_, table) in self.tables.items() if length == 1}
        self.best = {name: test.mean(axis=1).min() for name, test in tests.items()}
        self.sd = np.median([test[test.mean(axis=1).argmin()].std(ddof=1) for test in tests.values()])

    def _losses(self, name: str, lr: float, length: float) -> np.ndarray:
        rates, table = self.tables[name, length]
        place = np.interp(math.log(lr), rates, np.arange(len(rates)))
        row = min(int(place), len(rates) - 2)
        return table[row] * (row + 1 - place) + table[row + 1] * (place - row)

    def run(self, name: str, lr: float, seed: int, length: float = 1.0) -> dict[str, float]:
        losses = self._losses(name, lr, length)
        val, test = losses[:, np.random.default_rng(seed).integers(losses.shape[1])]
        return {"val": math.nan if val >= WORST else val, "test": test}

    def regret(self, names: Sequence[str], name: str, lr: float) -> float:
        """How far the advice is behind the best optimizer at its best learning rate, in SDs between seeds."""
        return (self._losses(name, lr, 1.0)[1].mean() - min(self.best[other] for other in names)) / self.sd


class Played(NamedTuple):
    cost: float
    regret: float
    has_winner: bool = False
    is_wrong: bool = False  # The winner is not the best when all are ideally tuned, or the shortlist lacks the best.


def load() -> dict[str, Sweep]:
    rows = pd.read_csv(Path(__file__).with_name("sweeps.csv.gz"))
    return {task: Sweep(part) for task, part in rows.groupby("task")}


def study(sweep: Sweep, names: Sequence[str], seed: int, shorten: bool = False) -> Played:
    told = steepest.Study(names, runs=RUNS_EACH * len(names), higher_is_better=False, seed=seed, shorten=shorten)
    cost = 0.0
    while runs := told.ask():
        for run in runs:
            cost += run.length
            told.tell(run, sweep.run(run.name, run.settings["lr"], run.seed, run.length))
    results = told.results()
    verdict = results.verdict
    regret = sweep.regret(names, verdict.leader, results.recommended[verdict.leader]["lr"])
    return Played(cost, regret, verdict.winner is not None, min(names, key=sweep.best.get) not in verdict.shortlist)


def by_hand(sweep: Sweep, names: Sequence[str], seed: int) -> Played:
    """A ladder in factors of 2 on one seed, until the best is bracketed, and then in factors of √2 around it."""
    losses = {}
    for name in names:
        start, seen = 0.01 if name == "nesterov" else 0.002, {}
        while len(seen) < RUNS_EACH:
            best = min(seen, key=seen.get, default=0)
            if not (untried := [best + step for step in (0, 1, -1, 0.5, -0.5) if best + step not in seen]):
                break
            seen[untried[0]] = np.fmin(sweep.run(name, start * 2 ** untried[0], seed)["val"], WORST)
        losses |= {(name, start * 2**octave): loss for octave, loss in seen.items()}
    return Played(len(losses), sweep.regret(names, *min(losses, key=losses.get)))


def optuna_tpe(sweep: Sweep, names: Sequence[str], seed: int) -> Played:
    """Optuna's default sampler, over the optimizer and each one's own learning rate."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)

    def objective(trial: optuna.Trial) -> float:
        name = trial.suggest_categorical("optimizer", names)
        lr = trial.suggest_float(name, *np.exp(sweep.tables[name, 1.0][0][[0, -1]]), log=True)
        return np.fmin(sweep.run(name, lr, seed)["val"], WORST)

    search = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    search.optimize(objective, n_trials=RUNS_EACH * len(names))
    name = search.best_params["optimizer"]
    return Played(len(search.trials), sweep.regret(names, name, search.best_params[name]))


def measure(design: Callable[..., Played], sweep: Sweep, names: Sequence[str], studies: int) -> Played:
    return Played(*np.mean([design(sweep, names, seed) for seed in range(studies)], axis=0))


def main(studies: int) -> None:
    sweeps = load()
    designs = {
        "steepest": study,
        "with short runs": partial(study, shorten=True),
        "by hand": by_hand,
        "Optuna": optuna_tpe,
    }
    print(f"Cost / regret / a winner is named / the verdict is wrong, in {studies} studies\n")
    print(f"| task | optimizers | {' | '.join(designs)} |\n|---|--:|{'---|' * len(designs)}")
    for task, sweep in sweeps.items():
        for names in FIELDS:
            cells = []
            for title, design in designs.items():
                mean = measure(design, sweep, names, studies)
                verdict = "" if title in ("by hand", "Optuna") else f" / {mean.has_winner:.0%} / {mean.is_wrong:.0%}"
                cells.append(f"{mean.cost:.0f} / {mean.regret:.2f}{verdict}")
            print(f"| {task} | {len(names)} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100)
