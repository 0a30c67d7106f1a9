"""How a study's time and memory grow with its runs, its optimizers and its data.

    python benchmarks/scale.py [CASE]...

Each study runs twice in a process of its own; the second time it only resumes and reports.
"""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

# optimizers, repeats, trials, examples of 1,000 bytes, steps in a run
CASES = {
    "usual": (10, 10, 8, 5_000, 4),
    "optimizers": (100, 10, 8, 5_000, 4),
    "5k-runs": (10, 10, 50, 500, 2),
    "50k-runs": (10, 100, 50, 500, 2),
    "100MB": (2, 3, 2, 100_000, 200),
    "1GB": (2, 3, 2, 1_000_000, 2000),
}
STUDY = """
import sys, torch, steepest
optimizers, repeats, trials, examples, steps = map(int, sys.argv[2:])
inputs = torch.rand(examples, 250, generator=torch.Generator().manual_seed(0))
task = steepest.Task(lambda: torch.nn.Linear(250, 1), (inputs, inputs[:, :1] * 2), loss=torch.nn.MSELoss(), steps=steps)
contenders = [steepest.Contender(f"adam-{i}", "adam", fixed={"eps": 1e-8 * (i + 1)}) for i in range(optimizers)]
steepest.compare(task, contenders, repeats=repeats, trials=trials, lr=(1e-4, 1e-2), out=sys.argv[1], progress=False)
"""


def measure(folder, sizes):
    """Seconds, and the peak bytes of the driver and its workers, with shared pages counted once."""
    started, peak = time.perf_counter(), 0
    driver = psutil.Popen([sys.executable, "-c", STUDY, folder, *map(str, sizes)])
    while driver.poll() is None:
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(process.memory_full_info().pss for process in [driver, *driver.children()]))
        with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
            driver.wait(0.5)
    if driver.returncode:
        raise SystemExit("the study failed")
    return time.perf_counter() - started, peak


if __name__ == "__main__":
    print("| case | runs | time | resuming | peak memory | study.db | report.html |\n|---|--:|--:|--:|--:|--:|--:|")
    for name in sys.argv[1:] or CASES:
        sizes = CASES[name]
        with tempfile.TemporaryDirectory() as folder:
            (seconds, peak), (again, _) = (measure(folder, sizes) for _ in range(2))
            files = [f"{Path(folder, file).stat().st_size / 1e6:.1f} MB" for file in ("study.db", "report.html")]
        cells = (
            name,
            f"{sizes[0] * sizes[1] * sizes[2]:,}",
            f"{seconds:.0f} s",
            f"{again:.0f} s",
            f"{peak / 1e9:.1f} GB",
        )
        print("|", " | ".join([*cells, *files]), "|", flush=True)
