"""How often the verdict breaks its promises, by simulation. Prints the tables of docs/method.md.

python benchmarks/verdict.py [STUDIES]    # the default of 500 takes about half an hour
"""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

import steepest
from steepest.stats import Verdict, judge, judge_ranks

PROMISES = ("regret", "winner", "shortlist", "gaps")
AHEAD = 1e-6  # a true best that is barely ahead is the hardest to keep


def normal(random: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    return random.normal(size=shape)


def heavy_tailed(random: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    return random.standard_t(3, shape)


def skewed(random: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    return 1 - random.exponential(size=shape)


def coarse(random: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    return random.integers(0, 2, shape) - 0.5


def first_collapses(random: np.random.Generator, shape: tuple[int, int]) -> np.ndarray:
    """The first optimizer loses 50 in one repeat of ten, and makes up for it in the rest."""
    noise = random.normal(size=shape)
    noise[0] += np.where(random.random(shape[1]) < 0.1, -45, 5)
    return noise


@dataclass(frozen=True)
class World:
    """Optimizers with known true means, whose scores also share each repeat's luck."""

    means: Sequence[float]
    spreads: Sequence[float] = (1.0,)
    noise: Callable[[np.random.Generator, tuple[int, int]], np.ndarray] = normal
    resolution: float = 0.0

    def draw(self, random: np.random.Generator, repeats: int, luck: float = 3) -> np.ndarray:
        own = self.noise(random, (len(self.means), repeats)) * np.c_[self.spreads]
        return np.c_[self.means] + own + random.normal(0, luck, repeats)

    def broken(self, verdict: Verdict, at_advice: Sequence[float] | None = None) -> set[str]:
        """The promises that a verdict breaks, where optimizers are named by number and 0 is the baseline."""
        means, best = self.means, int(np.argmax(self.means))
        found = at_advice or means
        is_alone = sum(mean == means[best] for mean in means) == 1
        faults = {
            "regret": means[best] - means[int(verdict.leader)] > verdict.regret,
            "winner": verdict.winner is not None and not (is_alone and int(verdict.winner) == best),
            "shortlist": str(best) not in verdict.shortlist,
            "gaps": any(not gap.low <= found[int(name)] - found[0] <= gap.high for name, gap in verdict.gaps.items()),
        }
        return {promise for promise, fault in faults.items() if fault}


WORLDS = {
    "2 equal": World([0, 0]),
    "2, one ahead by half an SD": World([0.5, 0]),
    "3, one barely ahead": World([AHEAD, 0, 0]),
    "13, one barely ahead": World([AHEAD] + [0] * 12),
    "13, one ahead by 1 SD": World([1] + [0] * 12),
    "13, the best 5 times as noisy": World([AHEAD] + [0] * 12, [5] + [1] * 12),
    "13, the best 5 times as steady": World([AHEAD] + [0] * 12, [1] + [5] * 12),
    "13, SD 0.2 for the best, 10 for one rival": World([AHEAD] + [0] * 12, [0.2, 10] + [1] * 11),
    "5, heavy tails": World([AHEAD] + [0] * 4, noise=heavy_tailed),
    "5, all skewed": World([AHEAD] + [0] * 4, noise=skewed),
    "2 equal, two possible scores": World([0, 0], noise=coarse, resolution=1),
}
# The promises do not hold in these, as the repeats seldom show enough of the bad tail.
HARD_WORLDS = {
    "2, one skewed and 5 times as noisy": World([0, AHEAD], [5, 1], noise=skewed),
    "2, one collapses in 10% of repeats": World([0, AHEAD], noise=first_collapses),
}


def error_rates(world: World, looks: dict[int, bool], studies: int) -> dict[str, float]:
    """The share of studies that break each promise at any look, and that name the true best as winner at the last.

    `looks` has the numbers of repeats at which a study is judged, and whether sequentially.
    """
    random = np.random.default_rng(0)
    counts: Counter[str] = Counter()
    for _ in range(studies):
        scores, broken = world.draw(random, max(looks)), set()
        for repeats, sequential in looks.items():
            named = {str(index): row[:repeats] for index, row in enumerate(scores)}
            verdict = judge(named, sequential=sequential, baseline="0", resolution=world.resolution)
            broken |= world.broken(verdict)
        counts.update(broken)
        counts["found"] += verdict.winner == str(np.argmax(world.means))
    return {key: counts[key] / studies for key in (*PROMISES, "found")}


def study_error_rates(world: World, studies: int, is_tuned: bool = False) -> dict[str, float]:
    """The same through `Study`, with ten runs for each optimizer. Half of the studies have no shared luck.

    If it `is_tuned`, an optimizer loses 4 SDs at one octave from its best learning rate, which it has to find.
    """
    names, counts = [str(index) for index in range(len(world.means))], Counter[str]()
    contenders = [steepest.Contender(name, "adamw") for name in names]
    for seed in range(studies):
        best_octaves = np.random.default_rng(seed).normal(size=len(names))

        def mistuning(name: str, settings: dict[str, float], best_octaves: np.ndarray = best_octaves) -> float:
            return 4 * (np.log2(settings["lr"] / 1e-3) - best_octaves[int(name)]) ** 2 if is_tuned else 0.0

        options = {"runs": 10 * len(names), "seed": seed, "baseline": "0", "tune": ["lr"] if is_tuned else []}
        study = steepest.Study(contenders, higher_is_better=True, **options)
        while runs := study.ask():
            for run in runs:
                scores = world.draw(np.random.default_rng(run.seed), 1, luck=0 if world.resolution else 3 * (seed % 2))
                study.tell(run, scores[int(run.name), 0] - mistuning(run.name, run.settings))
        results = study.results()
        at_advice = [world.means[int(name)] - mistuning(name, results.recommended[name]) for name in names]
        counts.update(world.broken(results.verdict, at_advice))
    return {promise: counts[promise] / studies for promise in PROMISES}


def false_overall_winners(tasks: int, optimizers: int, repeats: int, shared: float, studies: int) -> float:
    """How often a suite of equal optimizers has a winner, when its tasks have a `shared` part of their noise."""
    random = np.random.default_rng(0)
    names, winners = [str(index) for index in range(optimizers)], 0
    for _ in range(studies):
        own, common = random.normal(size=(tasks, optimizers, repeats)), random.normal(size=(optimizers, repeats))
        winners += judge_ranks(names, (1 - shared) ** 0.5 * own + shared**0.5 * common).winner is not None
    return winners / studies


def show(heading: Sequence[str], rows: dict[str, Sequence[float]]) -> None:
    print(f"| {' | '.join(heading)} |\n|---{'|--:' * (len(heading) - 1)}|")
    for name, rates in rows.items():
        print(f"| {name} | {' | '.join(f'{rate:.1%}' for rate in rates)} |")
    print(flush=True)


def main(studies: int) -> None:
    print(f"The promise that is broken most often, in 2,000 studies of the grid and {studies} through Study\n")
    rows = {}
    for name, world in (WORLDS | HARD_WORLDS).items():
        rates = [error_rates(world, {repeats: False}, 2000) for repeats in (3, 10)]
        rates += [study_error_rates(world, studies, is_tuned) for is_tuned in (False, True)]
        rows[name] = [max(design[promise] for promise in PROMISES) for design in rates]
    show(["optimizers", "grid, 3 repeats", "grid, 10 repeats", "default, no tuning", "default"], rows)

    print("False overall winners in a suite: the worst of 2 or 5 optimizers and 3 or 10 repeats, 2,000 suites each\n")
    cases = [(optimizers, repeats) for optimizers in (2, 5) for repeats in (3, 10)]
    show(
        ["tasks", "independent noise", "half shared"],
        {
            str(tasks): [
                max(false_overall_winners(tasks, *case, shared, 2000) for case in cases) for shared in (0, 0.5)
            ]
            for tasks in (2, 8)
        },
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 500)
