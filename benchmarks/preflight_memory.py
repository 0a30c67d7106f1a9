"""The peak memory of a study's checks, beside that of one plain run, on a model of 30 million parameters.

python benchmarks/preflight_memory.py
"""

import resource
import subprocess
import sys

import torch
from torch import nn

import steepest


def model():
    layers = [layer for _ in range(13) for layer in (nn.Linear(1500, 1500), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(1500, 10))


def peak_of(what):
    inputs, labels = torch.randn(320, 1500), torch.arange(320) % 10
    if what == "checks":
        task = steepest.Task(model, (inputs, labels), loss=nn.CrossEntropyLoss(), steps=20, batch_size=32)
        steepest.compare(task, ["adamw", "nadam", torch.optim.Adam], dry_run=True, device="cpu", progress=False)
    else:
        network = model()
        optimizer = torch.optim.AdamW(network.parameters())
        for rows in torch.arange(320).split(32):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(inputs[rows]), labels[rows]).backward()
            optimizer.step()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


if __name__ == "__main__":
    if sys.argv[1:]:
        print(peak_of(sys.argv[1]))
    else:
        run, checks = (float(subprocess.check_output([sys.executable, __file__, each])) for each in ("run", "checks"))
        print(f"a plain run: {run:.0f} MB; the checks: {checks:.0f} MB, {checks / run:.2f}×")
