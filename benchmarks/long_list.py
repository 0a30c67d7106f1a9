"""The time before the first step, for a list of 200,000 pairs of tensors and for the same data as two tensors.

python benchmarks/long_list.py
"""

import time

import torch
from torch import nn

import steepest

EXAMPLES = 200_000


def seconds_to_check(train):
    task = steepest.Task(lambda: nn.Linear(8, 3), train, loss=nn.CrossEntropyLoss(), steps=20)
    started = time.perf_counter()
    steepest.compare(task, ["adam", "sgd"], workers=0, dry_run=True, progress=False)
    return time.perf_counter() - started


if __name__ == "__main__":
    inputs, labels = torch.randn(EXAMPLES, 8), torch.randint(3, (EXAMPLES,))
    pairs = [(row.clone(), label.clone()) for row, label in zip(inputs, labels, strict=True)]
    seconds_to_check((inputs[:100], labels[:100]))  # imports and kernels
    print(f"two tensors: {seconds_to_check((inputs, labels)):.1f} s")
    print(f"a list of pairs: {seconds_to_check(pairs):.1f} s")
