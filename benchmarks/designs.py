"""How good each design's advice is for its runs, on recorded sweeps whose truth is known. For docs/method.md.

python benchmarks/designs.py FOLDER    # with sweeps.csv.gz, and the replay.py that turns a run into a lookup
"""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from runpy import run_path
from typing import Any

import numpy as np

import steepest

FIELDS = (
    ["adam", "muon"],
    ["adam", "muon", "momentum", "soap"],
    ["adam", "muon", "momentum", "soap", "lion", "nadam", "rmsprop", "schedulefree"],
)
PROMISES = ("regret", "winner", "shortlist", "tuned winner")
RUNS_EACH = 10


def load(folder: Path) -> dict[str, Any]:
    return run_path(str(folder / "replay.py"))["load"](folder / "sweeps.csv.gz")


def regret(sweep: Any, names: Sequence[str], name: str, rate: float) -> float:
    """In standard deviations between seeds."""
    return (max(map(sweep.best, names)) - sweep.true_mean(name, rate)) / sweep.sd


def study(sweep: Any, names: Sequence[str], seed: int, **size: int) -> dict[str, float]:
    """Its runs, its regret, whether it names a winner, and which promises about the settings found it breaks."""
    told = steepest.Study(names, seed=seed, **size)
    while runs := told.ask():
        for run in runs:
            told.tell(run, sweep.run(run.name, run.settings["lr"], run.seed))
    results = told.results()
    verdict, rates = results.verdict, {name: settings["lr"] for name, settings in results.recommended.items()}
    truth = {name: sweep.true_mean(name, rate) for name, rate in rates.items()}
    best, won = max(truth, key=truth.__getitem__), verdict.winner is not None
    return {
        "runs": told.told,
        "mean regret": regret(sweep, names, verdict.leader, rates[verdict.leader]),
        "named": won,
        "regret": truth[best] - truth[verdict.leader] > verdict.regret,
        "winner": won and verdict.winner != best,
        "shortlist": best not in verdict.shortlist,
        "tuned winner": won and max(map(sweep.best, names)) - sweep.best(verdict.winner) > sweep.sd / 2,
    }


def budgeted(sweep: Any, names: Sequence[str], seed: int) -> dict[str, float]:
    return study(sweep, names, seed, runs=RUNS_EACH * len(names))


def grid(sweep: Any, names: Sequence[str], seed: int) -> dict[str, float]:
    found = study(sweep, names, seed, repeats=10, trials=8)
    return {key: found[key] for key in ("runs", "mean regret", "named")}  # its promises are about another question


def tpe(sweep: Any, names: Sequence[str], seed: int, runs_each: int = RUNS_EACH) -> dict[str, float]:
    """Optuna's default sampler, over the optimizer and each one's own rate, with a fresh seed for each trial."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)

    def objective(trial: Any) -> float:
        name = trial.suggest_categorical("optimizer", names)
        return sweep.run(name, trial.suggest_float(name, 1e-5, 1, log=True), 1000 * seed + trial.number)["val"]

    search = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=seed))
    search.optimize(objective, n_trials=runs_each * len(names))
    name = search.best_params["optimizer"]
    return {"runs": len(search.trials), "mean regret": regret(sweep, names, name, search.best_params[name])}


def measure(
    design: Callable[..., dict[str, float]], sweeps: dict[str, Any], names: Sequence[str], studies: int, decades: float
) -> dict[str, float]:
    """Means over so many studies of each task, with all rates moved by up to `decades` either way."""
    found = []
    for sweep in sweeps.values():
        for seed, sweep.shift in enumerate(np.linspace(-decades, decades, studies)):
            found.append(design(sweep, names, seed))
    return {key: float(np.mean([each[key] for each in found])) for key in found[0]}


def main(folder: Path) -> None:
    sweeps = load(folder)
    designs = {
        "budgeted, 10 runs each": (budgeted, 80, 0),
        "the same, rates moved by up to 2 decades": (budgeted, 48, 2),
        "grid, 10 repeats × 8 trials": (grid, 24, 0),
        "Optuna's TPE, 10 runs each": (tpe, 16, 0),
        "the same, 20 runs each": (lambda *arguments: tpe(*arguments, 2 * RUNS_EACH), 8, 0),
    }
    print("Runs / mean regret / a winner is named / the promise most often broken\n")
    print("| design | studies | 2 optimizers | 4 | 8 |\n|---|--:|---|---|---|")
    for title, (design, studies, decades) in designs.items():
        cells = []
        for names in FIELDS:
            means = measure(design, sweeps, names, studies, decades)
            parts = [f"{means['runs']:.0f}", f"{means['mean regret']:.2f}"]
            parts += [f"{means['named']:.0%}"] if "named" in means else []
            parts += [f"{max(means[each] for each in PROMISES):.1%}"] if "winner" in means else []
            cells.append(" / ".join(parts))
        print(f"| {title} | {studies * len(sweeps)} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
