"""How often the verdict breaks its promises, by simulation. Prints the tables of docs/method.md.

python benchmarks/verdict.py
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from steepest.stats import StagedTest, Verdict, judge, judge_ranks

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

    def draw(self, random: np.random.Generator, repeats: int) -> np.ndarray:
        own = self.noise(random, (len(self.means), repeats)) * np.c_[self.spreads]
        return np.c_[self.means] + own + random.normal(0, 3, repeats)

    def broken(self, verdict: Verdict) -> set[str]:
        """The promises that a verdict breaks, where optimizers are named by number and 0 is the baseline."""
        means, best = self.means, int(np.argmax(self.means))
        is_alone = sum(mean == means[best] for mean in means) == 1
        faults = {
            "regret": means[best] - means[int(verdict.leader)] > verdict.regret,
            "winner": verdict.winner is not None and not (is_alone and int(verdict.winner) == best),
            "shortlist": str(best) not in verdict.shortlist,
            "gaps": any(not gap.low <= means[int(name)] - means[0] <= gap.high for name, gap in verdict.gaps.items()),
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


def staged_error_rates(world: World, favourite: int, studies: int) -> dict[str, float]:
    """The same for the budgeted design's test, judged after every seed up to 12 while the beaten drop out.

    It was planned for 6 seeds, and the optimizer at the place `favourite` has 80% of the error rate besides its share.
    """
    names, random = [str(index) for index in range(len(world.means))], np.random.default_rng(0)
    shares = {name: 0.2 / len(names) + 0.8 * (name == names[favourite]) for name in names}
    test, counts = StagedTest(shares, 6, True, "0"), Counter[str]()
    for _ in range(studies):
        scores, seeds, broken = world.draw(random, 12), dict.fromkeys(names, 3), set()
        for look in range(4, 14):
            verdict = test.judge({name: scores[int(name), :n] for name, n in seeds.items()}, world.resolution)
            broken |= world.broken(verdict)
            if verdict.winner:
                break
            seeds |= dict.fromkeys(verdict.shortlist, look)
        counts.update(broken)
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


def main() -> None:
    print("The promise that is broken most often, in 2,000 studies of the grid and 1,000 of the budgeted design\n")
    rows = {}
    for name, world in (WORLDS | HARD_WORLDS).items():
        rates = [error_rates(world, {repeats: False}, 2000) for repeats in (3, 10)]
        rates.append(staged_error_rates(world, 1, 1000))
        rows[name] = [max(each[promise] for promise in PROMISES) for each in rates]
    show(["optimizers", "grid, 3 repeats", "grid, 10 repeats", "budgeted"], rows)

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
    main()
