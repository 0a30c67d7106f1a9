"""A task whose length and splits are settled, and the models and batches that it gives for one seed."""

from collections.abc import Callable, Iterator, Sized
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, count
from typing import Any, Literal, cast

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

PROBE_SEED = 0  # The checks use this seed, whatever the study's is.


@dataclass(frozen=True)
class LabelUse:
    """How the loss hands the targets to torch's own cross-entropy, however that is wrapped."""

    ignored: int | None = None  # The label that it skips, if it is known to take the targets as they are.
    is_mean: bool = False  # The loss is nothing but a mean over the other labels.
    are_changed: bool = False  # It changes the labels first, as from 1…K to 0…K−1.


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
    narrow_floats: bool = True  # float64 data becomes float32, unless the model is float64.
    labels: LabelUse = LabelUse()
    _rows: dict[int, dict[str, Tensor]] = field(default_factory=dict, init=False)  # The latest seed's splits.

    @property
    def curve_split(self) -> Literal["val", "test"]:
        """The split on which learning curves are scored."""
        return "val" if "val" in (*self.sources, *(self.holdout.splits if self.holdout else ())) else "test"

    @property
    def state(self) -> list[Any]:
        """The user's objects, from which all that a run can change is reached."""
        return [self.task, *map(users_objects, self.sources.values()), *process_hook_tables()]

    def steps_of(self, run: Planned) -> int:
        """Return the number of steps in a run, which may be a short one."""
        return run.steps or max(1, round(run.length * self.steps))

    def for_run(self, run: Planned) -> "Workload":
        """Return the workload at this run's length, into which the whole schedule is compressed."""
        if run.length == 1 and self.steps_of(run) == self.steps:
            return self
        # A short run only finds settings, so it needs no curve, unless that picks its checkpoint.
        points = self.held_out_points if run.length == 1 or self.task.score_at == "best" else 1
        return replace(self, steps=self.steps_of(run), held_out_points=points)

    def splits(self, seed: int) -> dict[str, Source]:
        """Return the data of each split. Those that the user did not give are drawn with this seed."""
        if self.holdout is None:
            return self.sources
        if seed not in self._rows:
            self._rows.clear()
            self._rows[seed] = self.holdout.rows(derive(seed, "split"))
        train = cast(Examples, self.sources["train"])
        return self.sources | {split: replace(train, rows=rows) for split, rows in self._rows[seed].items()}


@dataclass(frozen=True)
class HeldOutBatches:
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
        self.epoch = 0  # The latest training batch came from this epoch.

    def built_model(self) -> nn.Module:
        """Return what the task's model function gives for this seed."""
        reseed(derive(self.seed, "model"), self.device)
        model = self.task.model if isinstance(self.task.model, nn.Module) else self.task.model()
        if not isinstance(model, nn.Module):
            raise SteepestError(f"The model function must return a torch.nn.Module, not a {type(model).__name__}.")
        return model

    def new_model(self) -> nn.Module:
        """Return a model that is ready to train. It may be the user's own object, so restore the task afterwards."""
        model = self.built_model()
        model.to(self.device)
        if isinstance(loss := self.task.loss, nn.Module):  # It may hold class weights.
            is_wide = self.workload.narrow_floats and any(tensor.dtype == torch.float64 for tensor in weights(loss))
            loss.to(self.device, torch.float32 if is_wide else None)
        kept_in_eval = list(_parts_kept_in_eval(model))
        if any(map(nn.parameter.is_lazy, weights(model))):
            model.eval()
            with torch.no_grad():
                self.loss(model, next(self.training_batches()))
        model.train()
        for part in kept_in_eval:
            part.eval()
        return model

    def training_batches(self) -> Iterator[Any]:
        """Yield batches without end. Each is seeded, so random numbers that an optimizer draws do not change it."""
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

    def held_out_batches(self, split: str) -> HeldOutBatches:
        """Return the batches of "val" or "test", which can be read any number of times."""
        return HeldOutBatches(self.splits[split], partial(self._seeded, split, derive(self.seed, split), None))

    def _seeded(self, split: str, seed: int, epoch: int | None) -> Iterator[Any]:
        source = self.splits[split]
        batches = source.batches(seed, shuffle=epoch is not None, epoch=epoch)
        may_be_random = users_objects(source) is not None or self.task.prepare or self.task.augment or epoch is None
        for position in count():
            if may_be_random:
                reseed_step(derive(seed, position), self.device)
            with nullcontext() if self.task.version is None else paused():
                batch = next(batches, None)
            if batch is None:
                return
            watchdog.beat()
            yield self.prepared(batch)

    def prepared(self, batch: Any) -> Any:
        """Move a batch to the device, and apply the task's `prepare`."""
        batch = map_leaves(self._placed, batch)
        return batch if self.task.prepare is None else self.task.prepare(batch)

    def _placed(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            narrow = self.workload.narrow_floats and leaf.dtype == torch.float64
            return leaf.to(self.device, torch.float32 if narrow else None)
        return leaf.to(self.device) if hasattr(leaf, "to") else leaf

    def precision(self) -> AbstractContextManager[Any]:
        """Return the context in which forward passes run."""
        return autocast(self.device, self.workload.precision) if self.workload.precision in HALVES else nullcontext()

    def forward(self, model: Any, batch: Any) -> tuple[Tensor, Any]:
        """Return the batch's loss without the penalty, and the model's outputs where the task exposes them."""
        with self.precision():
            if self.task.loss is None:
                assert self.task.batch_loss is not None
                return self.task.batch_loss(model, batch), None
            outputs = model(*batch[:-1])
            return self.task.loss(outputs, batch[-1]), outputs

    def counted(self, batch: Any) -> Tensor | None:
        """Return a mask of the class labels that the loss counts, if it is known to take such labels."""
        ignored = self.workload.labels.ignored
        return None if ignored is None or batch[-1].is_floating_point() else batch[-1] != ignored

    def loss(self, model: Any, batch: Any) -> Tensor:
        """Return what training minimises: the batch's loss plus any penalty."""
        loss, _ = self.forward(model, batch)
        return loss if self.task.penalty is None else loss + self.task.penalty(model)


def weights(model: nn.Module) -> Iterator[Tensor]:
    """Return the model's parameters and buffers."""
    return chain(model.parameters(), model.buffers())


def changing_weights(model: nn.Module) -> list[Tensor]:
    """Return the tensors that a step may change: the trainable parameters and the buffers."""
    return [*(tensor for tensor in model.parameters() if tensor.requires_grad), *model.buffers()]


def _parts_kept_in_eval(model: nn.Module) -> Iterator[nn.Module]:
    """Yield the parts that were put in evaluation mode to stay so: frozen ones, and single layers of one that trains.

    Any other part is just as its loader left it, which a loop's `model.train()` undoes.
    """
    for part in model.children():
        trains = [parameter.requires_grad for parameter in part.parameters()]
        is_frozen = bool(trains) and not any(trains)
        is_singled_out = model.training and (not trains or next(part.children(), None) is None)
        if not part.training and (is_frozen or is_singled_out):
            yield part
        else:
            yield from _parts_kept_in_eval(part)


def batch_length(batch: Any) -> int:
    """Return a batch's weight in a mean over batches: the rows of its last tensor, which is usually the targets."""
    return next((len(leaf) for leaf in reversed(leaves(batch)) if isinstance(leaf, Tensor) and leaf.ndim), 1)
