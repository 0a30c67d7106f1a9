"""BatchNorm statistics for weights other than those that were trained on."""

from itertools import islice

import torch

from steepest.runners.task.engine import Engine
from steepest.runners.task.workload import Repeat
from steepest.torch_internals import BatchNorm

MOST_BATCHES = 50


@torch.no_grad()
def redo_statistics(engine: Engine, row: int) -> None:
    repeat = Repeat(engine.repeat.workload, engine.repeat.seed, engine.repeat.device)
    with engine.member(row):
        if not (layers := [layer for layer in engine.model.modules() if isinstance(layer, BatchNorm)]):
            return
        with engine.snapshot():  # these passes are no training steps, so they must advance no counter or queue
            repeat.forward(engine.model, next(repeat.training_batches()))  # it may freeze some layers
            layers = [layer for layer in layers if layer.training]
            for layer in layers:
                layer.reset_running_stats()
                layer.momentum = None  # a plain mean over the batches
            batches = min(MOST_BATCHES, repeat.splits["train"].batch_count or MOST_BATCHES)
            for batch in islice(repeat.training_batches(), batches if layers else 0):
                repeat.forward(engine.model, batch)
            statistics = [(buffer, buffer.clone()) for layer in layers for buffer in layer.buffers()]
        for buffer, value in statistics:
            buffer.copy_(value)
