"""What a Command adds to a run of the example GPT, and to each of its steps: python benchmarks/command.py

Contenders are AdamW, like the script's, so what differs is the replacing. A run's cost is that of a run of one step,
the best of several. For a step's, the script alternates between the diverted step and its optimizer's own.
"""

import resource
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch

from steepest import optim
from steepest.execution.shipping import pack_whole
from steepest.runners.command.inside.orders import Orders, Swap
from steepest.runners.command.launching import Launcher

GPT = Path(__file__).resolve().parents[1] / "examples" / "gpt.py"
RATE, TRIES = 3e-3, 5
SWAPS = {
    "untouched": Swap(),
    "yours, at another rate": Swap(None, pack_whole({"lr": 2 * RATE}), RATE),
    "a contender": Swap(pack_whole(partial(torch.optim.AdamW, fused=True)), pack_whole({"lr": 2 * RATE}), RATE),
    "a contender of ours": Swap(pack_whole(optim.AdamW), pack_whole({"lr": 2 * RATE}), RATE),
}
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


def best_seconds(run) -> tuple[float, float]:
    """Of the clock, and of the processor."""

    def now() -> tuple[float, float]:
        return time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    spans = []
    for _ in range(TRIES):
        began = now()
        run()
        spans.append([end - start for start, end in zip(began, now(), strict=True)])
    return tuple(map(min, zip(*spans, strict=True)))


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        launcher = Launcher(folder, folder / "outputs")

        def launch(swap: Swap, *arguments: str) -> bytes:
            finished = launcher.launch([sys.executable, *arguments], {}, Orders(1, 1, swap), launcher.outputs / "run")
            assert finished.status == 0, finished.output
            return finished.output

        alone = best_seconds(partial(subprocess.check_output, [sys.executable, GPT, "--iters=1"]))
        print(f"Alone, a run of one step takes {alone[0]:.2f} s ({alone[1]:.2f} s of processor time).\n")
        print("| | added to a run | of processor time | added to a step |\n|---|---|---|---|")
        for title, swap in SWAPS.items():
            clock, processor = best_seconds(partial(launch, swap, str(GPT), "--iters=1"))
            added, step = map(float, launch(swap, "-c", ALTERNATING).split()[-2:])
            share = f"{added * 1e6:.0f} µs, {added / step:.1%} of {step * 1e3:.1f} ms"
            print(f"| {title} | {clock - alone[0]:.2f} s | {processor - alone[1]:.2f} s | {share} |", flush=True)


if __name__ == "__main__":
    main()
