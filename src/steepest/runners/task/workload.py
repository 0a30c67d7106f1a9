"""A task with every open question settled, and one repeat's view of it."""

from collections.abc import Callable, Iterator, Sized
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, count
from typing import Any, cast

import torch
from torch import Tensor, nn

from steepest.errors import SteepestError
from steepest.execution import watchdog
from steepest.execution.generators import reseed, reseed_step
from steepest.identity.recorder import paused
from steepest.records import Planned
from steepest.runners.task.precision import HALVES, autocast
from steepest.seeds import derive
from steepest.tasks.holdout import Holdout
from steepest.tasks.sources import Examples, Source, leaves, map_leaves, users_objects
from steepest.tasks.task import Task
from steepest.torch_internals import process_hook_tables

PROBE_SEED = 0  # for probe steps, whatever the study's seed


@dataclass(frozen=True)
class LabelUse:
    """How the loss hands the targets to torch's own cross-entropy, however that is wrapped."""

    ignored: int | None = None  # the class label that it skips, if it is known to take the targets as they are
    is_mean: bool = False  # the loss is nothing but a mean over the other labels
    are_changed: bool = False  # as in 1…K to 0…K−1


@dataclass(frozen=True)
class Workload:
    """All that a worker needs to know of a task. The data is in `sources`, not in `task`."""

    task: Task
    sources: dict[str, Source]
    holdout: Holdout | None
    steps: int = 0
    precision: str = "fp32"
    compile: bool = False
    held_out_points: int = 1
    narrow_floats: bool = True  # float64 data meets a model that is not float64
    labels: LabelUse = LabelUse()
    _rows: dict[int, dict[str, Tensor]] = field(default_factory=dict, init=False)  # of the latest seed

    @property
    def curve_split(self) -> str:
        return "val" if "val" in (*self.sources, *(self.holdout.splits if self.holdout else ())) else "test"

    @property
    def state(self) -> list[Any]:
        """The user's objects, from which all that a run can change is reached."""
        return [self.task, *map(users_objects, self.sources.values()), *process_hook_tables()]

    def steps_of(self, run: Planned) -> int:
        return run.steps or max(1, round(run.length * self.steps))

    def for_run(self, run: Planned) -> "Workload":
        """At this run's length, into which the whole schedule is compressed."""
        if run.length == 1 and self.steps_of(run) == self.steps:
            return self
        # A short run only finds settings, so it needs no curve, unless that picks its checkpoint.
        points = self.held_out_points if run.length == 1 or self.task.score_at == "best" else 1
        return replace(self, steps=self.steps_of(run), held_out_points=points)

    def splits(self, seed: int) -> dict[str, Source]:
        if self.holdout is None:
            return self.sources
        if seed not in self._rows:
            self._rows.clear()
            self._rows[seed] = self.holdout.rows(derive(seed, "split"))
        train = cast(Examples, self.sources["train"])
        return self.sources | {split: replace(train, rows=rows) for split, rows in self._rows[seed].items()}


@dataclass(frozen=True)
class HeldOut:
    """A split's batches. Evaluation code is written for a DataLoader, so this too has a length and a `dataset`."""

    source: Source
    batches: Callable[[], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.batches()

    def __len__(self) -> int:
        return self.source.batch_count or sum(1 for _ in self)

    @property
    def dataset(self) -> Sized:
        return self.source.rows if isinstance(self.source, Examples) else cast(Any, self.source.make(0)).dataset


class Repeat:
    """The split, initial weights, batches and dropout masks that all runs with one seed share."""

    def __init__(self, workload: Workload, seed: int, device: torch.device) -> None:
        self.workload, self.task, self.seed, self.device = workload, workload.task, seed, device
        self.splits = workload.splits(seed)
        self.epoch = 0  # of the latest training batch

    def built_model(self) -> nn.Module:
        """What the task's model function gives for this seed."""
        reseed(derive(self.seed, "model"), self.device)
        model = self.task.model if isinstance(self.task.model, nn.Module) else self.task.model()
        if not isinstance(model, nn.Module):
            raise SteepestError(f"The model function must return a torch.nn.Module, not a {type(model).__name__}.")
        return model

    def new_model(self) -> nn.Module:
        """Ready to train. It may be the user's own object, so the task must be restored afterwards."""
        model = self.built_model()
        model.to(self.device)
        if isinstance(self.task.loss, nn.Module):  # it may hold class weights
            self.task.loss.to(self.device, torch.float32 if self._has_wide_loss() else None)
        at_rest = list(_parts_at_rest(model))
        if any(map(nn.parameter.is_lazy, weights(model))):
            model.eval()
            with torch.no_grad():
                self.loss(model, next(self.training_batches()))
        model.train()
        for part in at_rest:
            part.eval()
        return model

    def _has_wide_loss(self) -> bool:
        tensors = weights(cast(nn.Module, self.task.loss))
        return self.workload.narrow_floats and any(tensor.dtype == torch.float64 for tensor in tensors)

    def training_batches(self) -> Iterator[Any]:
        """Pass after pass, without end. Seeding each batch keeps it the same whatever an optimizer has drawn."""
        generator = torch.Generator(self.device)
        for epoch in count():
            position = -1
            for position, batch in enumerate(self._seeded("train", derive(self.seed, "epoch", epoch), epoch)):
                if self.task.augment is not None:
                    generator.manual_seed(derive(self.seed, "augment", epoch, position))
                    batch = self.task.augment(batch, generator)
                self.epoch = epoch
                yield batch
            if position < 0:
                raise SteepestError("train gave no batches. Its function must start afresh each time it is called.")

    def held_out_batches(self, split: str) -> HeldOut:
        return HeldOut(self.splits[split], partial(self._seeded, split, derive(self.seed, split), None))

    def _seeded(self, split: str, seed: int, epoch: int | None) -> Iterator[Any]:
        source = self.splits[split]
        batches = source.batches(seed, shuffle=epoch is not None, epoch=epoch)
        draws = users_objects(source) is not None or self.task.prepare or self.task.augment or epoch is None
        for position in count():
            if draws:
                reseed_step(derive(seed, position), self.device)
            with nullcontext() if self.task.version is None else paused():
                batch = next(batches, None)
            if batch is None:
                return
            watchdog.beat()
            yield self.prepared(batch)

    def prepared(self, batch: Any) -> Any:
        batch = map_leaves(self._placed, batch)
        return batch if self.task.prepare is None else self.task.prepare(batch)

    def _placed(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            narrow = self.workload.narrow_floats and leaf.dtype == torch.float64
            return leaf.to(self.device, torch.float32 if narrow else None)
        return leaf.to(self.device) if hasattr(leaf, "to") else leaf

    def precision(self) -> AbstractContextManager[Any]:
        return autocast(self.device, self.workload.precision) if self.workload.precision in HALVES else nullcontext()

    def forward(self, model: Any, batch: Any) -> tuple[Tensor, Any]:
        """The batch's loss without the penalty, and the model's outputs where the task exposes them."""
        with self.precision():
            if self.task.loss is None:
                assert self.task.batch_loss is not None
                return self.task.batch_loss(model, batch), None
            outputs = model(*batch[:-1])
            return self.task.loss(outputs, batch[-1]), outputs

    def counted(self, batch: Any) -> Tensor | None:
        """Which of the batch's class labels the loss takes in, if it is known to take such labels."""
        ignored = self.workload.labels.ignored
        return None if ignored is None or batch[-1].is_floating_point() else batch[-1] != ignored

    def loss(self, model: Any, batch: Any) -> Tensor:
        """What training minimises."""
        loss, _ = self.forward(model, batch)
        return loss if self.task.penalty is None else loss + self.task.penalty(model)


def weights(model: nn.Module) -> Iterator[Tensor]:
    return chain(model.parameters(), model.buffers())


def changing_weights(model: nn.Module) -> list[Tensor]:
    """All that a step may change."""
    return [*(each for each in model.parameters() if each.requires_grad), *model.buffers()]


def _parts_at_rest(model: nn.Module) -> Iterator[nn.Module]:
    """Those that were put in evaluation mode to stay so: frozen ones, and single layers of a part that trains.

    Any other is just as its loader left it, which a loop's `model.train()` undoes.
    """
    for part in model.children():
        trains = [parameter.requires_grad for parameter in part.parameters()]
        is_frozen = bool(trains) and not any(trains)
        is_singled_out = model.training and (not trains or next(part.children(), None) is None)
        if not part.training and (is_frozen or is_singled_out):
            yield part
        else:
            yield from _parts_at_rest(part)


def batch_length(batch: Any) -> int:
    """A batch's weight in a mean over batches: the rows of its last tensor, which is usually the targets."""
    return next((len(leaf) for leaf in reversed(leaves(batch)) if isinstance(leaf, Tensor) and leaf.ndim), 1)
