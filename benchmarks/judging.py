"""How often the verdict on imported runs breaks its promises, by simulation, and how long `steepest judge` takes.

python benchmarks/judging.py [STUDIES]    # 0 for the timings alone
"""

import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from steepest.imported.assessment import assess
from steepest.imported.runs import JudgeOptions, Row
from steepest.stats import judge

PROMISES = ("regret", "winner", "shortlist", "gaps")
AHEAD = 1e-6  # a true best that is barely ahead is the hardest to keep


@dataclass(frozen=True)
class World:
    """Optimizers with a true mean for each of their settings. Runs on the same seed share its luck."""

    means: Sequence[Sequence[float]]
    seeds: Sequence[int]  # of each optimizer
    spreads: Sequence[float] = (1.0,)
    paired: bool = True
    first: int = 0  # if set, only the best setting on so many seeds gets the rest
    missing: float = 0.0  # the share of runs that crash
    luck: float = 1.0

    def draw(self, random: np.random.Generator) -> list[Row]:
        rows, unused, lucks = [], count(1000), random.normal(0, self.luck, max(self.seeds))

        def run(optimizer: int, setting: int, seed: int) -> float:
            luck = lucks[seed] if self.paired else random.normal(0, self.luck)
            score = (
                self.means[optimizer][setting] + luck + random.normal() * self.spreads[optimizer % len(self.spreads)]
            )
            if random.random() >= self.missing:
                name = seed if self.paired else next(unused)
                rows.append(Row(str(optimizer), (("x", setting),), name, "finished", float(score)))
            return score

        for optimizer, seeds in enumerate(self.seeds):
            first, settings = self.first or seeds, range(len(self.means[optimizer]))
            best = int(np.argmax([sum(run(optimizer, x, seed) for seed in range(first)) for x in settings]))
            for seed in range(first, seeds):
                run(optimizer, best, seed)
        return rows


def broken(verdict, means: dict[str, float]) -> set[str]:
    best = max(means, key=means.get)
    is_alone = list(means.values()).count(means[best]) == 1
    faults = {
        "regret": means[best] - means[verdict.leader] > verdict.regret,
        "winner": verdict.winner is not None and not (is_alone and verdict.winner == best),
        "shortlist": best not in verdict.shortlist,
        "gaps": any(not gap.low <= means[name] - means["0"] <= gap.high for name, gap in verdict.gaps.items()),
    }
    return {promise for promise, fault in faults.items() if fault}


FLAT, PEAK = [0.0] * 12, [-3, -1, -0.3, 0, -0.3, -1, -3]
WORLDS = {
    "12 settings against 1": World([[AHEAD], FLAT], [5, 5]),
    "12 against 1, 3 seeds": World([[0], FLAT], [3, 3]),
    "12 against 1, unpaired": World([[AHEAD], FLAT], [5, 5], paired=False),
    "12 noisy settings against 1 steady": World([[AHEAD], FLAT], [8, 8], [1, 5], luck=0),
    "4 optimizers with peaks": World([[mean + AHEAD for mean in PEAK], PEAK, PEAK, PEAK], [4] * 4),
    "a fifth of the runs crash": World([[AHEAD] * 3, FLAT[:6], FLAT[:3]], [7] * 3, missing=0.2),
    "sweep on one seed, then 3 more": World([[AHEAD] * 2, FLAT], [4, 4], first=1),
    "sweep on one seed, then 2 more": World([[AHEAD] * 2, FLAT], [3, 3], first=1),
    "sweep on any seeds, then 5 more": World([[AHEAD] * 2, FLAT], [6, 6], first=1, paired=False),
    "sweep on 3 seeds, then 7 more": World([[AHEAD] * 2, FLAT], [10, 10], first=3),
    "3, 6 and 20 shared seeds": World([[AHEAD], [0], [0]], [3, 6, 20], luck=3),
    "unpaired, 3 noisy against 20 steady": World([[0], [0]], [3, 20], [5, 1], paired=False, luck=0),
    "unpaired, 6 optimizers, uneven": World([[AHEAD]] + [[0]] * 5, [3, 4, 5, 8, 12, 20], [3, 1], paired=False),
    "one ahead by 3 SD, with peaks": World([PEAK, [mean + 3 for mean in PEAK], PEAK], [8] * 3),
    "one ahead by 3 SD, unpaired": World([[0], [3], [0]], [5, 8, 6], paired=False, luck=0),
}


def error_rates(world: World, studies: int) -> dict[str, float]:
    """The share of studies that break each promise, for the settings shown or for each optimizer's truly best.

    "found" is the share that name the true best, and "naive" the share that break a promise if the best settings'
    scores are simply given to the plain test.
    """
    random, counts = np.random.default_rng(0), Counter[str]()
    for _ in range(studies):
        assessment = assess(world.draw(random), JudgeOptions(True, baseline="0", resolution=0.0))
        if (verdict := assessment.verdict) is None:
            continue
        names = sorted([verdict.leader, *verdict.leads])
        shown = {name: world.means[int(name)][assessment.choices[name].settings[0][1]] for name in names}
        peaks = {name: max(world.means[int(name)]) for name in names}
        counts.update(broken(verdict, shown) | broken(verdict, peaks))
        counts["found"] += verdict.winner == max(peaks, key=peaks.get)
        runs = {name: list(choice.tried[choice.settings].values()) for name, choice in assessment.choices.items()}
        runs = {name: runs[name] for name in names}
        fewest = min(map(len, runs.values()))
        naive = judge({name: scores[:fewest] for name, scores in runs.items()}, resolution=0)
        counts["naive"] += bool(broken(naive, shown))
    return {key: counts[key] / studies for key in (*PROMISES, "found", "naive")}


def seconds(settings: int, seeds: int) -> str:
    """Until the command has printed its verdict on four optimizers, and until it has saved its report."""
    random, rates = np.random.default_rng(0), np.geomspace(1e-4, 1e-1, settings)
    runs = [(name, rate, seed) for name in "abcd" for rate in rates for seed in range(seeds)]
    lines = [f"run-{row},finished,{','.join(map(str, run))},{random.random()}" for row, run in enumerate(runs)]
    with TemporaryDirectory() as folder:
        Path(folder, "runs.csv").write_text("\n".join(["Name,State,optimizer,lr,seed,val_loss", *lines]))
        command = [sys.executable, "-m", "steepest", "judge", "runs.csv", "--score", "val_loss", "--minimize"]
        start = time.perf_counter()
        with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            printed = time.perf_counter() - start
            process.stdout.read()
        assert process.returncode == 0
        return f"the verdict in {printed:.2f} s, and the report in {time.perf_counter() - start:.2f} s"


if __name__ == "__main__":
    print(f"20 rows: {seconds(1, 5)}\n100,000 rows: {seconds(25, 1000)}")
    studies = int(sys.argv[1]) if sys.argv[1:] else 4000
    print(f"{'':38}", *(f"{key:>9}" for key in (*PROMISES, "found", "naive")))
    for title, world in WORLDS.items() if studies else ():
        rates = error_rates(world, studies)
        print(f"{title:38}", *(f"{rate:9.1%}" for rate in rates.values()), flush=True)
