"""Whole studies, from process start to the last file written, beside a plain PyTorch loop doing the same runs.

    python benchmarks/studies.py [CASE]...

The baseline is one process on all cores or one process for each core, whichever takes a sample of steps faster.
It draws no curves, stores nothing and writes no report.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import loky

HERE = Path(__file__).parent
CORES = loky.cpu_count()
ELEVEN = "sgd,momentum,nesterov,adagrad,adadelta,rmsprop,adam,adamax,nadam,amsgrad,aadam"


class Case(NamedTuple):
    task: str
    optimizers: str = "adam,rmsprop"
    repeats: int = max(3, CORES)
    trials: int = 4
    interface: str = "command line"


CASES = {
    "digits": Case("digits", ELEVEN, 20, 8),
    "user-mlp": Case("user_mlp", ELEVEN, 10, 8, "compare()"),
    "cae1": Case("cae1"),
    "cae2": Case("cae2"),
    "cnn1": Case("cnn1"),
    "user-cnn": Case("user_cnn", interface="compare()"),
    "cnn3": Case("cnn3"),
    "transformer": Case("transformer"),
}


def together(commands):
    """The seconds until all have ended, and what each printed."""
    started = time.perf_counter()
    processes = [
        subprocess.Popen([sys.executable, *map(str, each)], cwd=HERE, stdout=subprocess.PIPE) for each in commands
    ]
    outputs = [process.communicate()[0] for process in processes]
    if any(process.returncode for process in processes):
        raise SystemExit(f"{commands} failed")
    return time.perf_counter() - started, outputs


def plain(case):
    def commands(processes, *mode):
        start = "plain_loop.py", case.task, case.optimizers, case.repeats, case.trials, CORES // processes
        return [[*start, shard, processes, *mode] for shard in range(processes)]

    def steps_per_second(processes):
        return sum(1 / float(output) for output in together(commands(processes, "sample"))[1])

    processes = max({1, CORES}, key=steps_per_second)
    return together(commands(processes))[0], processes


def ours(case):
    names = case.optimizers.split(",")
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "repeats": case.repeats,
            "trials": case.trials,
            "device": "cpu",
            "out": folder,
        }
        rates = (1e-4, 1e-2)  # no pilot, so that both sides do the same runs
        if case.interface == "compare()":
            call = f"steepest.compare(study_tasks.{case.task}(), {names}, lr={rates}, **{options})"
            return together([["-c", f"import steepest, study_tasks; print({call})"]])[0]
        flags = [f"--{name}={value}" for name, value in options.items()] + [f"--optimizer={name}" for name in names]
        flags += ["--lr", *rates]
        return together([["-m", "steepest", "compare", f"study_tasks.py:{case.task}", *flags]])[0]


if __name__ == "__main__":
    print("| case | through | runs | plain loop | its processes | steepest | ratio |\n|---|---|--:|--:|--:|--:|--:|")
    for name in sys.argv[1:] or CASES:
        case = CASES[name]
        baseline, processes = plain(case)
        runs, seconds = len(case.optimizers.split(",")) * case.repeats * case.trials, ours(case)
        cells = name, case.interface, f"{runs:,}", f"{baseline:.1f} s", processes, f"{seconds:.1f} s"
        print("|", " | ".join(map(str, cells)), f"| {baseline / seconds:.2f}× |", flush=True)
