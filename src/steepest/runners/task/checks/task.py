"""Probe steps on the task. Each check builds its own model, so no two are in memory at once."""

import math
import time
import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from steepest.errors import SteepestError
from steepest.execution.generators import reseed
from steepest.execution.site import Site
from steepest.execution.torch_settings import wait_for
from steepest.identity.fingerprint import fingerprint
from steepest.isolation.snapshot import StateSnapshot
from steepest.runners.task.accuracy import check_labels, label_use
from steepest.runners.task.engine import Engine
from steepest.runners.task.scoring import further_metrics, score
from steepest.runners.task.speedups import choice, layout
from steepest.runners.task.workload import PROBE_SEED, Repeat, Workload, weights
from steepest.tasks.sources import Examples, TensorColumns, leaves
from steepest.torch_internals import stored_values

CURVE_COST = 0.04  # the share of training that held-out curves may add
CURVE_POINTS = 4, 50


class BuiltModel(NamedTuple):
    """Hashes of a model that has just been built."""

    weights: str
    whole: str
    layers: str
    is_float64: bool
    is_lazy: bool


def build(repeat: Repeat) -> BuiltModel:
    model = repeat.built_model()
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise SteepestError("The model has no trainable parameters.")
    is_lazy = any(map(nn.parameter.is_lazy, weights(model)))
    return BuiltModel(
        fingerprint(list(weights(model))),
        fingerprint(model),
        fingerprint(([type(layer) for layer in model.modules()], repr(model))),
        any(parameter.dtype == torch.float64 for parameter in model.parameters()),
        is_lazy,
    )


def check_batches(repeat: Repeat, gathered: dict[str, Examples]) -> Workload:
    """Returns the workload, with how its loss uses the labels."""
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
    if task.prepare is not None and task.version is None and len({_prepared(repeat, seed) for seed in range(2)}) > 1:
        raise SteepestError("prepare is random, and it runs on held-out data too. Move that part into augment.")
    repeat.workload = replace(repeat.workload, labels=label_use(repeat, model, next(repeat.training_batches())))
    model.eval()
    with torch.no_grad():
        if task.is_accuracy:
            check_labels(repeat, model, batch)
        for split, source in (repeat.workload.sources | gathered).items():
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
    reseed(PROBE_SEED)
    raw = next(repeat.splits["test"].batches(PROBE_SEED, shuffle=False))
    reseed(seed, repeat.device)
    with StateSnapshot(repeat.task.prepare, brief=True):
        return fingerprint(leaves(repeat.prepared(raw)))


def _check_odd_rows(repeat: Repeat, model: nn.Module, split: str, source: Examples) -> None:
    """One NaN, or one label out of range, would end every run, unless the model or the loss deals with it."""

    def batch_with(rows: Tensor) -> Any:  # of the usual size, which the user's code may count on
        size = max(2, min(source.batch_size, len(source.rows)))
        return repeat.prepared(source.store.fetch(torch.cat([rows.cpu(), source.rows[:size]])[:size]))

    for column in leaves(source.store):
        table = column.reshape(len(column), -1)
        if column.dtype == torch.int64 and column.numel():
            extremes = torch.stack([table.amin(1).argmin(), table.amax(1).argmax()])
            repeat.loss(model, batch_with(extremes))
            if repeat.task.is_accuracy:
                check_labels(repeat, model, batch_with(extremes))
        elif column.is_floating_point() and not column.sum().isfinite():
            rows = (~table.isfinite()).any(1).nonzero().flatten()
            if len(rows) and not repeat.loss(model, batch_with(rows)).isfinite():
                raise SteepestError(
                    f"{split} has NaN or infinity in {len(rows)} of its examples, first in row {int(rows[0])}."
                )


def first_numbers(repeat: Repeat) -> list[float]:
    """The loss and the size of the gradient, on two batches."""
    engine, batches, numbers = Engine(repeat), repeat.training_batches(), []
    for step in range(2):
        numbers.append(float(engine.backward([next(batches)], step)))
        gradients = (stored_values(each.grad) for each in engine.parameters if each.grad is not None)
        numbers.append(math.hypot(*(float(gradient.norm()) for gradient in gradients)))
    if not math.isfinite(numbers[0]):
        raise SteepestError("The untrained model's loss is not finite. Look for NaN in the data, model or loss.")
    return numbers


def size_up(repeat: Repeat, site: Site, can_gather: bool) -> tuple[choice.SpeedupFit, choice.Footprint, int]:
    """The speed-ups that fit, the model's memory, and its trainable parameters."""
    model, batch = repeat.new_model(), next(repeat.training_batches())
    dense = [tensor for tensor in weights(model) if tensor.layout == torch.strided]
    own, saved, pools = {tensor.data_ptr() for tensor in dense}, dict[int, int](), layout.PoolFinder()

    def note(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided and tensor.data_ptr() not in own:
            saved[tensor.data_ptr()] = max(tensor.nbytes, saved.get(tensor.data_ptr(), 0))
        return tensor.detach()

    try:
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), pools:
            repeat.loss(model, batch)
    except RuntimeError as error:
        if "saved tensor hooks" not in str(error):  # which torch.func's transforms refuse
            raise
    footprint = choice.Footprint(sum(tensor.nbytes for tensor in dense), sum(saved.values()), pools.found)
    fit = choice.fit(model, footprint, site, model is repeat.task.model, can_gather)
    return fit, footprint, sum(each.numel() for each in model.parameters() if each.requires_grad)


def held_out_points(repeat: Repeat) -> int:
    workload, (least, most) = repeat.workload, CURVE_POINTS
    if repeat.task.score_at == "best" and (repeat.task.epochs or 0) >= least - 1:  # people keep a checkpoint for each
        return min(repeat.task.epochs or 0, workload.steps)
    # A training batch costs about three held-out ones.
    budget = CURVE_COST * 3 * workload.steps * repeat.task.accumulate
    affordable = int(budget / (repeat.splits[workload.curve_split].batch_count or math.inf))
    return min(max(least, affordable), most, workload.steps)


class RunRehearsal(NamedTuple):
    """The untrained model's scores, and what the parts of a run cost."""

    scores: list[float]
    run_seconds: float  # of a whole run, without its optimizer
    reading_seconds: float  # the part of that which fetches training batches
    longest_pause: float  # the seconds of building or scoring the model


def rehearse(repeat: Repeat) -> RunRehearsal:
    started, workload = time.perf_counter(), repeat.workload
    engine, scores, undefined = Engine(repeat), list[float](), list[str]()
    longest = seconds = time.perf_counter() - started
    for split in dict.fromkeys((workload.curve_split, "test")):
        started = time.perf_counter()
        scores += score(engine, split)[0]
        if math.isnan(scores[-1]):
            undefined.append(split)
        longest = max(longest, taken := time.perf_counter() - started)
        seconds += taken * (workload.held_out_points if split == workload.curve_split else 1)
    further_metrics(engine)
    batches, times, readings = repeat.training_batches(), list[float](), list[float]()
    while len(times) < 2 or (len(times) < 8 and sum(times) < 0.5):
        started = time.perf_counter()
        batch = next(batches)
        readings.append(time.perf_counter() - started)
        engine.backward([batch], 0)
        wait_for(repeat.device)
        times.append(time.perf_counter() - started)
    if engine.snapshot().bookmarks.marks:  # a generator that has started cannot be put back, which is best said now
        score(engine, workload.curve_split)
    for split in undefined:  # again, as a running normaliser has no values before its first training batch
        if math.isnan(score(engine, split)[0].loss):
            raise SteepestError(
                f"The untrained model's loss on the {split} data is NaN, so every run would count as diverged. Look "
                "for NaN in that data, or a batch with no label that the loss counts."
            )
    count = workload.steps * repeat.task.accumulate
    return RunRehearsal(scores, seconds + count * min(times), count * min(readings), longest)
