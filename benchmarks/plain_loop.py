"""The baseline for studies.py: the loop that people write, with torch.optim and float data already in memory.

    python plain_loop.py TASK OPTIMIZERS REPEATS TRIALS THREADS SHARD SHARDS [sample]

A process does every SHARDS-th tuning from SHARD on. `sample` only prints the seconds that a step takes.
"""

import math
import random
import sys
import time
from functools import partial

import study_tasks
import torch
from plain_models import plain_task

OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, fused=True),
    "momentum": partial(torch.optim.SGD, momentum=0.9, fused=True),
    "nesterov": partial(torch.optim.SGD, momentum=0.9, nesterov=True, fused=True),
    "adagrad": partial(torch.optim.Adagrad, fused=True),
    "adadelta": torch.optim.Adadelta,
    "rmsprop": torch.optim.RMSprop,
    "adam": partial(torch.optim.Adam, fused=True),
    "adamax": torch.optim.Adamax,
    "nadam": torch.optim.NAdam,
    "amsgrad": partial(torch.optim.Adam, amsgrad=True, fused=True),
    "aadam": partial(torch.optim.Adam, fused=True),  # torch has no AAdam, and this costs less
}
RATES = 1e-4, 1e-2


def splits(task):
    prepare = task.prepare or tuple
    inputs, targets = prepare(getattr(task.train, "tensors", task.train))
    if task.test is not None:
        return (inputs, targets), [prepare(task.val), prepare(task.test)]
    fifth = len(inputs) // 5
    *held_out, rest = torch.randperm(len(inputs)).tensor_split([fifth, 2 * fifth])
    return (inputs[rest], targets[rest]), [(inputs[rows], targets[rows]) for rows in held_out]


def run(task, data, name, rate, steps=None):
    (inputs, targets), held_out = data
    per_epoch = math.ceil(len(inputs) / task.batch_size)
    steps = steps or task.steps or task.epochs * per_epoch
    model = task.model()
    optimizer = OPTIMIZERS[name](model.parameters(), lr=rate)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in range(steps):
        if step % per_epoch == 0:
            batches = torch.randperm(len(inputs)).split(task.batch_size)
        rows = batches[step % per_epoch]
        optimizer.zero_grad()
        loss = task.loss(model(inputs[rows]), targets[rows])
        (loss + task.penalty(model) if task.penalty else loss).backward()
        if task.clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), task.clip)
        optimizer.step()
        scheduler.step()
    model.eval()
    with torch.no_grad():
        batched = [zip(x.split(task.batch_size), y.split(task.batch_size), strict=True) for x, y in held_out]
        return sum(task.loss(model(x), y).item() for split in batched for x, y in split)


def main(task_name, names, repeats, trials, threads, shard, shards, mode=None):
    torch.set_num_threads(int(threads))
    task, trials = plain_task(getattr(study_tasks, task_name)()), int(trials)
    data = splits(task)
    if mode == "sample":
        run(task, (data[0], []), "adam", 1e-3, steps=3)
        started, steps = time.perf_counter(), 0
        while time.perf_counter() - started < 1.5:
            run(task, (data[0], []), "adam", 1e-3, steps=20)
            steps += 20
        print((time.perf_counter() - started) / steps)
        return
    for name in (names.split(",") * int(repeats))[int(shard) :: int(shards)]:
        for _ in range(trials):
            run(task, data, name, math.exp(random.uniform(*map(math.log, RATES))))


if __name__ == "__main__":
    main(*sys.argv[1:])
