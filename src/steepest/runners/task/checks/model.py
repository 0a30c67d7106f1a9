"""Checks that a task's model, loss and batches fit together."""

import math
import time
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from steepest.errors import SteepestError
from steepest.execution.generators import reseed
from steepest.execution.torch_settings import wait_for
from steepest.identity.fingerprint import fingerprint
from steepest.isolation.snapshot import StateSnapshot
from steepest.runners.task.accuracy import check_labels, label_use
from steepest.runners.task.engine import Engine
from steepest.runners.task.workload import PROBE_SEED, Repeat, Workload, weights
from steepest.tasks.sources import Examples, Source, TensorColumns, leaves


class BuiltModel(NamedTuple):
    """Hashes of a model that has just been built, and two facts about its parameters."""

    weights: str
    whole: str
    layers: str
    is_float64: bool
    is_lazy: bool


def build_model(repeat: Repeat) -> BuiltModel:
    """Build the task's model with this repeat's seed, and describe it."""
    model = repeat.built_model()
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise SteepestError("The model has no trainable parameters.")
    return BuiltModel(
        fingerprint(list(weights(model))),
        fingerprint(model),
        fingerprint(([type(layer) for layer in model.modules()], repr(model))),
        any(parameter.dtype == torch.float64 for parameter in model.parameters()),
        any(map(nn.parameter.is_lazy, weights(model))),
    )


def check_batches(repeat: Repeat, gathered: Mapping[str, Source]) -> Workload:
    """Check the loss on a batch and on the oddest rows. Return the workload, with how its loss uses the labels."""
    task, batch = repeat.task, next(repeat.training_batches())
    if task.loss is not None and not (isinstance(batch, tuple | list) and len(batch) >= 2):
        raise SteepestError(
            f"loss needs batches of the form (inputs, targets), but got a {type(batch).__name__}. For other batches "
            "pass batch_loss=lambda model, batch: ... instead."
        )
    model = repeat.new_model()
    with warnings.catch_warnings():
        # Broadcasting (n, 1) outputs against (n,) targets trains on nonsense, and torch only warns.
        warnings.filterwarnings("error", "Using a target size")
        _check_loss(repeat.loss(model, batch))
    if task.prepare is not None and task.version is None and _prepared(repeat, 0) != _prepared(repeat, 1):
        raise SteepestError("prepare is random, and it runs on held-out data too. Move that part into augment.")
    repeat.workload = replace(repeat.workload, labels=label_use(repeat, model, next(repeat.training_batches())))
    model.eval()
    with torch.no_grad():
        check_labels(repeat, model, batch)
        for split, source in {**repeat.workload.sources, **gathered}.items():
            if isinstance(source, Examples) and isinstance(source.store, TensorColumns):
                _check_odd_rows(repeat, model, split, source)
    return repeat.workload


def _check_loss(loss: Tensor) -> None:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        what = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise SteepestError(f"The loss must be a tensor of one number, not {what}.")
    if not loss.requires_grad:
        raise SteepestError("The loss does not depend on any trainable parameter.")


def _prepared(repeat: Repeat, seed: int) -> str:
    """Return a hash of the first test batch, as `prepare` makes it with this seed."""
    reseed(PROBE_SEED)
    batch = next(repeat.splits["test"].batches(PROBE_SEED, shuffle=False))
    reseed(seed, repeat.device)
    with StateSnapshot(repeat.task.prepare, brief=True):
        return fingerprint(leaves(repeat.prepared(batch)))


def _check_odd_rows(repeat: Repeat, model: nn.Module, split: str, source: Examples) -> None:
    """One NaN, or one label out of range, would end every run, unless the model or the loss deals with it."""

    def batch_with(rows: Tensor) -> Any:  # It has the usual size, which the user's code may count on.
        size = max(2, min(source.batch_size, len(source.rows)))
        return repeat.prepared(source.store.fetch(torch.cat([rows.cpu(), source.rows[:size]])[:size]))

    for column in leaves(source.store):
        table = column.reshape(len(column), -1)
        if column.dtype == torch.int64 and column.numel():
            extremes = torch.stack([table.amin(1).argmin(), table.amax(1).argmax()])
            repeat.loss(model, batch_with(extremes))
            check_labels(repeat, model, batch_with(extremes))
        elif column.is_floating_point() and not column.sum().isfinite():
            rows = (~table.isfinite()).any(1).nonzero().flatten()
            if len(rows) and not repeat.loss(model, batch_with(rows)).isfinite():
                raise SteepestError(
                    f"{split} has NaN or infinity in {len(rows)} of its examples, first in row {int(rows[0])}."
                )


def probe_gradients(engine: Engine, seconds: float = 0) -> tuple[list[float], float, float]:
    """Put two batches through the untrained model, forwards and backwards, or up to eight within `seconds`.

    Returns:
        Each batch's loss and the norm of its gradient; the seconds for a batch; and the part of those that reads it.
    """
    batches, numbers, totals, readings = engine.repeat.training_batches(), list[float](), list[float](), []
    while (step := len(totals)) < 2 or (step < 8 and sum(totals) < seconds):
        started = time.perf_counter()
        batch = next(batches)
        readings.append(time.perf_counter() - started)
        loss = engine.backward([batch], step)
        wait_for(engine.repeat.device)
        totals.append(time.perf_counter() - started)
        numbers += float(loss), math.hypot(*(float(gradient.norm()) for gradient in engine.gradient_values()))
    if not math.isfinite(numbers[0]):
        raise SteepestError("The untrained model's loss is not finite. Look for NaN in the data, model or loss.")
    return numbers, min(totals), min(readings)
