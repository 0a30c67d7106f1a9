"""On made-up runs whose truth is known: how often a speed-up's interval holds it, and what a warm start costs.

python benchmarks/evidence.py [studies for each case]
"""

import sys
from dataclasses import replace
from math import log10

import numpy as np

from steepest.analysis.trend import best_lr
from steepest.contenders.contender import gather
from steepest.contenders.resolved import resolve_for_own_loop
from steepest.contenders.tuning import Tuning
from steepest.records import Curves, Outcome, TaskFacts
from steepest.runners.base import Subject
from steepest.runners.scores import as_outcome
from steepest.study.designs.choice import Plan
from steepest.study.loading import read_results
from steepest.study.state import StudyState
from steepest.study.storage.store import Store

STEPS = np.arange(50, 1001, 50)
NAMES = ["adamw", "muon", "soap"]


def losses(speed, random, shared, noise):
    """A seed moves all its curves alike, and each run has an offset and a jitter of its own."""
    return 1 + 10 / np.sqrt(speed * STEPS) + shared + noise * (random.normal() + 0.3 * random.normal(size=len(STEPS)))


def true_speedup(speed, noise, lost, target):
    """From 40,000 runs of each. A lost run stays at about the worst first point of a study."""
    random = np.random.default_rng(0)
    base, own = (np.array([losses(pace, random, 0, noise) for _ in range(40_000)]) for pace in (1, speed))
    own[: int(lost * len(own))] = base[:, 0].mean() + 0.03
    goal = base[:, -1].mean() if target is None else target
    bests = (np.minimum.accumulate(runs, axis=1).mean(axis=0) for runs in (base, own))
    theirs, ours = (np.exp(np.interp(-goal, -best, np.log(STEPS), right=np.inf)) for best in bests)
    return min(theirs, STEPS[-1]) / ours


def subject_of(names, **tuning):
    optimizers = {entry.name: resolve_for_own_loop(entry, Tuning(**tuning)) for entry in gather(names)}
    return Subject(TaskFacts.of_own_loop("made up", "loss", False), "", optimizers, {})


def finished(subject, plan, train):
    """`Study` takes neither a target nor a neighbour's settings, so this works on the state beneath it."""
    state = StudyState(subject, plan, store := Store(None, write=True))
    while runs := state.ask()[1]:
        state.tell(runs, [as_outcome(train(run)) for run in runs])
    state.publish()
    return read_results(store, None, {}).analysis


def coverage(studies, plan, speed, noise=0.01, lost=0.0):
    subject = subject_of(NAMES[:2], tune=[])
    truth, held, factors = true_speedup(speed, noise, lost, plan.target), 0, []
    for seed in range(studies):
        random = np.random.default_rng(seed)

        def train(run, random=random):
            if run.name == "muon" and random.random() < lost:
                return Outcome("diverged")
            shared = 0.02 * np.random.default_rng(run.seed).normal()
            curve = losses(speed if run.name == "muon" else 1, random, shared, noise).tolist()
            return Outcome("ok", curve[-1], curve[-1], curves=Curves([], [], STEPS.tolist(), curve))

        speedups = finished(subject, replace(plan, seed=seed, baseline="adamw"), train).speedups
        found = speedups.by_name["muon"].steps if speedups and "muon" in speedups.by_name else None
        held += found is None or found.low <= truth <= found.high
        factors.append(found.high / found.low if found and found.low else np.inf)
    width = f"bounded in {np.isfinite(factors).mean():.0%}, median high/low {np.median(factors):.2f}"
    return f"truth {truth:.2f}, held in {held / studies:.1%}, {width}"


def tuning(studies, shift):
    """The best rates lie `shift` decades from the last point's, and each a little off that."""
    subject = subject_of(NAMES)
    rows = {"cold": [], "warm": []}
    for seed in range(studies):
        random = np.random.default_rng(seed)
        before = dict(zip(NAMES, random.normal(-2.3, 0.3, 3), strict=True))
        best = {name: log_lr + shift + random.normal(0, 0.15) for name, log_lr in before.items()}

        def train(run, random=random, best=best):
            off = log10(run.settings["lr"]) - best[run.name]
            return 1 + 0.3 * off**2 * (2 if off > 0 else 1) + random.normal(0, 0.01) if off < 1.5 else np.nan

        for kind, start in ("cold", {}), ("warm", {name: {"lr": 10**log_lr} for name, log_lr in before.items()}):
            analysis = finished(subject, Plan(seed=seed, axis="width", start=start), train)
            for standing in analysis.ranked:
                rate, low, high = (log10(lr) if lr else -np.inf for lr in best_lr(standing))
                spent = sum(run.stage == "tune" for run in standing.runs)
                rows[kind].append([spent, abs(rate - best[standing.name]), low <= best[standing.name] <= high])
    means = {kind: np.mean(own, axis=0) for kind, own in rows.items()}
    return "; ".join(f"{kind}: {a:.1f} runs, off by {10**b:.2f}x, held in {c:.0%}" for kind, (a, b, c) in means.items())


if __name__ == "__main__":
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    plans = {"3 seeds": Plan(repeats=3, trials=0), "10 seeds": Plan(repeats=10, trials=0), "budget": Plan(runs=16)}
    for name, plan in plans.items():
        for speed in 1.1, 1.5, 3:
            print(f"{name}, speed {speed}: {coverage(count, plan, speed)}", flush=True)
        print(f"{name}, a target: {coverage(count, replace(plan, target=1.5), 1.5)}", flush=True)
        print(f"{name}, a tenth diverge: {coverage(count, plan, 4, lost=0.1)}", flush=True)
    for shift in 0, 0.3, -0.3, 0.7, -0.7:
        print(f"rates moved by {10**shift:.1f}x: {tuning(count // 25, shift)}", flush=True)
