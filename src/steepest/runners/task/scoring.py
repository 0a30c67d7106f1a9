"""Scores models on held-out data, and undoes whatever that changes, so that training sees nothing of it."""

import inspect
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from steepest.errors import SteepestError
from steepest.isolation.snapshot import StateSnapshot
from steepest.records import Status
from steepest.runners.scores import as_number
from steepest.runners.task.accuracy import count_hits
from steepest.runners.task.engine import Engine
from steepest.runners.task.precision import widened
from steepest.runners.task.workload import Repeat, batch_length
from steepest.tasks.sources import join, map_leaves
from steepest.torch_internals import BatchNorm

BATCH_NORM_BATCHES = 50


class Score(NamedTuple):
    """A model's metric and mean loss on one split."""

    metric: float
    loss: float

    @property
    def status(self) -> Status:
        """The status of a run that ends with this score."""
        return "diverged" if not math.isfinite(self.loss) else "ok" if math.isfinite(self.metric) else "undefined"


@torch.no_grad()
def score(engine: Engine, split: str) -> list[Score]:
    """Return a score for each row. The user's metric is never shown a model whose loss is not finite."""
    repeat, task = engine.repeat, engine.repeat.task
    with engine.pause() as before:
        losses, measured, targets = _measure_split(engine, split, before)
    hits = _table(measured, "hits").sum(0).tolist() if task.is_accuracy else []

    def metric(row: int, loss: float) -> Any:
        if task.evaluate is not None:
            with engine.member(row), before if engine.size == 1 else engine.snapshot(), repeat.precision():
                engine.model.eval()
                return as_number(task.evaluate(engine.model, repeat.held_out_batches(split)), "The metric")
        if callable(task.metric):
            outputs = [map_leaves(lambda leaf: leaf[row], part["outputs"]) for part in measured]
            pair = _whole(outputs, "outputs"), _whole(targets, "targets")
            with of_metric:
                return as_number(
                    task.metric(*(pair[::-1] if _takes_targets_first(task.metric) else pair)), "The metric"
                )
        return (hits[row][0] / hits[row][1] if hits[row][1] else math.nan) if task.is_accuracy else loss

    of_metric = StateSnapshot(task.metric, brief=True)
    return [Score(metric(row, loss) if math.isfinite(loss) else math.nan, loss) for row, loss in enumerate(losses)]


def further_metrics(engine: Engine) -> dict[str, list[float | None]]:
    """Return each of the task's further `metrics` for each row, on the test data."""
    repeat, task, found = engine.repeat, engine.repeat.task, {}
    try:
        for name, metric in task.metrics.items():
            scorer = {"metric": metric, "evaluate": None} if task.loss is not None else {"evaluate": metric}
            repeat.task = replace(task, **scorer, higher_is_better=True if callable(metric) else None, metrics={})
            found[name] = [row.metric if row.status == "ok" else None for row in score(engine, "test")]
    finally:
        repeat.task = task
    return found


@torch.no_grad()
def redo_batch_norm(engine: Engine, row: int) -> None:
    """Compute one run's BatchNorm statistics anew, for weights other than those that it trained on."""
    repeat = Repeat(engine.repeat.workload, engine.repeat.seed, engine.repeat.device)
    with engine.member(row):
        if not (layers := [layer for layer in engine.model.modules() if isinstance(layer, BatchNorm)]):
            return
        with engine.snapshot():  # These passes are no training steps, so they must advance no counter or queue.
            repeat.forward(engine.model, next(repeat.training_batches()))  # The model may freeze layers as it runs.
            layers = [layer for layer in layers if layer.training]
            for layer in layers:
                layer.reset_running_stats()
                layer.momentum = None  # This gives a plain mean over the batches.
            batches = min(BATCH_NORM_BATCHES, repeat.splits["train"].batch_count or BATCH_NORM_BATCHES)
            for batch in islice(repeat.training_batches(), batches if layers else 0):
                repeat.forward(engine.model, batch)
            statistics = [(buffer, buffer.clone()) for layer in layers for buffer in layer.buffers()]
        for buffer, value in statistics:
            buffer.copy_(value)


def _measure_split(
    engine: Engine, split: str, before: StateSnapshot
) -> tuple[list[float], list[dict[str, Any]], list[Any]]:
    """Return each row's mean loss, what was measured on each batch, and the targets if the metric needs them."""
    repeat, task = engine.repeat, engine.repeat.task
    measured, lengths, targets = [], [], []
    engine.eval()
    for batch in repeat.held_out_batches(split):
        counted = repeat.counted(batch) if repeat.workload.labels.is_mean else None
        lengths.append(batch_length(batch) if counted is None else _set_aside(counted.sum()))
        if callable(task.metric):
            targets.append(map_leaves(Tensor.cpu, batch[-1]))
        part = engine.apply(partial(_measure, repeat), batch)
        measured.append({name: value if name == "outputs" else _set_aside(value) for name, value in part.items()})
        if task.batch_loss is not None:  # It is a training step, which may have learnt the batch's labels.
            before.restore(quick=True)
            engine.eval()
    if not measured:
        raise SteepestError(f"{split} gave no batches. Its function must start afresh each time it is called.")
    shares = list(map(int, lengths))  # They are read only now, as reading a number makes a GPU wait.
    table = _table(measured, "loss").flatten(1)
    # A batch with no labels has no share, and a loss of NaN.
    losses = sum((row * n for row, n in zip(table, shares, strict=True) if n), torch.zeros_like(table[0])) / sum(shares)
    if (penalty := task.penalty) is not None:
        losses = losses + engine.apply(lambda model, _: torch.as_tensor(penalty(model)), None).cpu().reshape(-1)
    return losses.tolist(), measured, targets


def _set_aside(tensor: Tensor) -> Any:
    """Small tensors that are kept pin the heap between the batches' activations, which then pile up."""
    return tensor.tolist() if tensor.is_cpu else tensor


def _table(measured: list[dict[str, Any]], name: str) -> Tensor:
    rows = [part[name] for part in measured]
    return torch.stack(rows).cpu().double() if isinstance(rows[0], Tensor) else torch.tensor(rows, dtype=torch.float64)


def _takes_targets_first(metric: Callable[..., Any]) -> bool:
    """The metrics of scikit-learn take the targets first."""
    with suppress(ValueError):  # A built-in function may have no signature.
        return list(inspect.signature(metric).parameters)[:1] == ["y_true"]
    return False


def _measure(repeat: Repeat, model: nn.Module, batch: Any) -> dict[str, Any]:
    if repeat.task.is_accuracy:
        return dict(zip(("loss", "hits"), count_hits(repeat, model, batch), strict=True))
    loss, outputs = repeat.forward(model, batch)
    if callable(repeat.task.metric):  # NumPy, which most metrics use, has no bf16.
        return {"loss": loss, "outputs": map_leaves(lambda leaf: widened(leaf).cpu(), outputs)}
    return {"loss": loss.clone()}  # It may be a tensor of the model's, which is about to be restored.


def _whole(batches: list[Any], what: str) -> Any:
    try:
        return join(batches)
    except RuntimeError as error:
        raise SteepestError(
            f"The batches' {what} differ in shape, so metric cannot see them whole: use evaluate."
        ) from error
