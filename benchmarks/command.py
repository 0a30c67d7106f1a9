"""What a study adds to a script: python benchmarks/command.py [files | steps]

files: the time of a snapshot of 10,000 small files, and of a run that imports torch and reads 25,000 files.
steps: what is added to a run of the example GPT, and to each of its steps. The contender is AdamW, like the script's
optimizer, so what differs is the replacing. For a step's cost, the script alternates between the two.
"""

import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from steepest import Contender
from steepest.runners.command.inputs import Inputs
from steepest.runners.command.inside.protocol import ChildConfig, Swap
from steepest.runners.command.launching import Launcher, Start
from steepest.runners.command.replacement import make_swap
from steepest.runners.command.snapshot import Snapshot
from steepest.runners.command.supervisor import Limits
from steepest.runners.command.workspace import Workspace

GPT = Path(__file__).resolve().parents[1] / "examples" / "gpt.py"
RATE, TRIES = 3e-3, 2
SWAPS = {
    "untouched": Swap(),
    "a contender": make_swap(Contender("fused", partial(torch.optim.AdamW, fused=True)), {"lr": 2 * RATE}, RATE),
}
READING = """
import pathlib, sys, torch
torch.optim.AdamW([torch.zeros(1)])
print(sum(len(file.read_bytes()) for file in pathlib.Path(sys.argv[1]).glob("*/*.txt")))
"""
ALTERNATING = f"""
import runpy, statistics, sys, time, torch
sys.argv = ["gpt.py", "--iters=1"]
script = runpy.run_path({str(GPT)!r})
model, optimizer, train = script["model"], script["optimizer"], script["train"]
plain = torch.optim.AdamW([dict(group) for group in optimizer.param_groups], fused=True)
steps = optimizer.step, lambda: torch.optim.AdamW.step(plain)
whole, stepping = ([], []), ([], [])
for index in range(600):
    began = time.process_time()
    optimizer.zero_grad()
    model(train[torch.randint(len(train), (16,))]).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    before = time.process_time()
    steps[index % 2]()
    stepping[index % 2].append(time.process_time() - before)
    whole[index % 2].append(time.process_time() - began)
print(statistics.median(stepping[0]) - statistics.median(stepping[1]), statistics.median(whole[1]))
"""


def best_seconds(run, tries: int = TRIES) -> tuple[float, float]:
    """Of the clock, and of the processor."""

    def now() -> tuple[float, float]:
        return time.perf_counter(), time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    spans = []
    for _ in range(tries):
        began = now()
        run()
        spans.append([end - start for start, end in zip(began, now(), strict=True)])
    return tuple(map(min, zip(*spans, strict=True)))


def take_snapshot(folder: Path) -> Inputs:
    """Include the first working copy of it."""
    snapshot = Snapshot.take(folder, folder / "study", {})
    with Workspace.claim(snapshot, "benchmark", is_covered=True) as workspace:
        list(workspace.find_accesses(snapshot.taken))
        workspace.reset()
    return Inputs.start(snapshot, [], [])


def launch(inputs: Inputs, swap: Swap, *arguments: str) -> bytes:
    """Do all that a study does for one run."""
    study = inputs.snapshot.home.parents[1]
    launcher = Launcher(inputs.snapshot, [study / "ledgers"])
    options = {"variables": {}, "config": ChildConfig(1, 1, swap), "home": study / "run", "limits": Limits()}
    finished = launcher.launch(Start((), arguments=[sys.executable, *arguments], **options))
    assert finished.status == 0, finished.output
    assert not inputs.add(finished.accesses, finished.began) + inputs.live_changes()
    inputs.is_settled = True
    inputs.save()
    return finished.output


def write_files(folder: Path, count: int) -> None:
    for number in range(count):
        (folder / str(number % 100)).mkdir(parents=True, exist_ok=True)
        (folder / str(number % 100) / f"{number}.txt").write_bytes(bytes(1000))


def time_files(top: Path) -> None:
    write_files(top / "small", 10_000)
    clock, processor = best_seconds(partial(take_snapshot, top / "small"), tries=1)
    print(f"A snapshot of 10,000 files takes {clock:.2f} s ({processor:.2f} s of processor time).")
    write_files(data := top / "inside" / "data", 25_000)
    (top / "outside").mkdir()
    alone = best_seconds(partial(subprocess.check_output, [sys.executable, "-c", READING, data]))
    print(f"Alone, a run that reads 25,000 files takes {alone[0]:.2f} s ({alone[1]:.2f} s of processor time).")
    for place in "inside", "outside":
        run = partial(launch, take_snapshot(top / place), Swap(), "-c", READING, str(data))
        for title, (clock, processor) in ("first", best_seconds(run, tries=1)), ("later", best_seconds(run)):
            print(f"A {title} run, data {place} its folder: {clock / alone[0]:.2f} times ({processor / alone[1]:.2f}).")


def time_steps(folder: Path) -> None:
    run = partial(launch, take_snapshot(folder))
    alone = best_seconds(partial(subprocess.check_output, [sys.executable, GPT, "--iters=1"]))
    print(f"Alone, a run of one step takes {alone[0]:.2f} s ({alone[1]:.2f} s of processor time).\n")
    print("| | added to a run | of processor time | added to a step |\n|---|---|---|---|")
    for title, swap in SWAPS.items():
        clock, processor = best_seconds(partial(run, swap, str(GPT), "--iters=1"))
        added, step = map(float, run(swap, "-c", ALTERNATING).split()[-2:])
        share = f"{added * 1e6:.0f} µs, {added / step:.1%} of {step * 1e3:.1f} ms"
        print(f"| {title} | {clock - alone[0]:.2f} s | {processor - alone[1]:.2f} s | {share} |", flush=True)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["files", "steps"]:
        with tempfile.TemporaryDirectory() as name:
            {"files": time_files, "steps": time_steps}[part](Path(name).resolve())
