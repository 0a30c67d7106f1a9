"""What each speed-up gains by itself, its audit included: a grid with that speed-up alone, against `fast=False`.

python benchmarks/speedups.py [SPEEDUP]...
"""

import math
import sys
import tempfile
import time
from dataclasses import replace
from unittest import mock

import study_tasks
from torch.utils.data import Dataset

import steepest
from steepest.runners.task.speedups.choice import CHANNELS_LAST, FEWEST_RUNS, READ_ONCE, STACKS


class Pixels(Dataset):
    """A data set as people write them, which makes each example when it is asked for."""

    def __init__(self, pixels, labels):
        self.bytes, self.labels = (255 * pixels).byte().numpy(), labels.tolist()

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, row):
        return self.bytes[row].astype("float32") / 255, self.labels[row]


def from_a_dataset():
    task = study_tasks.digits()
    return replace(task, train=Pixels(*task.train))


CASES = {
    STACKS: (study_tasks.user_mlp, 16),
    CHANNELS_LAST: (lambda: replace(study_tasks.user_cnn(), epochs=3), 8),
    READ_ONCE: (from_a_dataset, 8),
    "workers": (lambda: replace(study_tasks.user_cnn(), epochs=3), 8),
}


def seconds(task, trials, speedup):
    others = {each: math.inf for each in FEWEST_RUNS if each != speedup}
    options = {"repeats": 2, "trials": trials, "lr": (1e-4, 1e-2), "workers": None if speedup == "workers" else 0}
    with tempfile.TemporaryDirectory() as out, mock.patch.dict(FEWEST_RUNS, others):
        started = time.perf_counter()
        results = steepest.compare(task, ["adam", "momentum"], fast=bool(speedup), out=out, progress=False, **options)
        assert not speedup or results.study.task.ways[speedup] == "", results.study.task.ways
        return time.perf_counter() - started


if __name__ == "__main__":
    seconds(study_tasks.digits(), 1, None)  # imports and kernels
    print("| speed-up | runs | plain | with it | gain |\n|---|--:|--:|--:|--:|")
    for speedup in sys.argv[1:] or CASES:
        task, trials = CASES[speedup][0](), CASES[speedup][1]
        plain, fast = seconds(task, trials, None), seconds(task, trials, speedup)
        print(f"| {speedup} | {4 * trials} | {plain:.1f} s | {fast:.1f} s | {plain / fast:.2f}× |", flush=True)
