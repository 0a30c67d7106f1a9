"""`Task`: a model, a loss and data, to be trained in steepest's own loop."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from steepest.errors import SteepestError, require_count, unknown
from steepest.files import existing_paths

_FUNCTIONS = ("model", "loss", "batch_loss", "evaluate", "collate", "prepare", "augment", "penalty", "artifacts")


@dataclass(frozen=True, repr=False, eq=False)
class Task:
    """Compare optimizers on your model and data, in steepest's own training loop.

    Args:
        model: A function that builds the model, or a model that every run starts from.
        train: A pair of tensors or arrays `(inputs, targets)`, a map-style `Dataset` or list, a `DataLoader`, or a
            function `seed -> batches` that is called once for each pass.
        val: Like `train`; used to tune. If it is missing and needed, each repeat splits it off `train`.
        test: Like `train`; gives the scores. If it is missing, each repeat splits it off `train`.
        loss: `loss(model(inputs), targets)`, the mean over a batch `(inputs, targets)`.
        batch_loss: `batch_loss(model, batch)` in place of `loss`, for any other kind of batch.
        metric: "loss", "accuracy", or `metric(outputs, targets)` over a whole split.
        evaluate: `evaluate(model, batches)` in place of `metric`.
        higher_is_better: Required with `evaluate` or a `metric` function.
        metrics: Further test metrics by name, each like `metric`, or with `batch_loss` like `evaluate`. They are
            reported and not judged.
        score_at: "end", or "best" for the checkpoint that was best on validation data.
        epochs: Passes over the training data. Give this or `steps`.
        steps: Optimizer steps.
        batch_size: Examples in a batch. Ignored for data that comes in batches.
        collate: `collate(examples)` makes a batch from a `Dataset`'s or list's items.
        prepare: `prepare(batch)` runs on the device for every split, to turn bytes into floats, say. Not random.
        augment: `augment(batch, generator)`, on training batches only, after `prepare`.
        penalty: `penalty(model)`, added to the loss wherever that is minimised or reported.
        clip: The largest allowed gradient norm.
        accumulate: Batches whose gradients are averaged for each step.
        artifacts: `artifacts(model, test_batches)` gives `{name: bytes}` to keep with each finished run.
        name: For reports and the default folder.
        notes: Caveats that every report of this task shows.
        group_by: Keeps examples on one side of each split that is made: a value for each example of `train`, the
            name of one of its columns, or a function of an example. A frame's column is then no input.
        ordered: `train` is a series, so the splits that are made hold out its end.
        reads: Files and folders that native code reads, as h5py does. An edit to them makes new runs.
        version: Stands in for the hash of data that is huge or not repeatable. Change it when the data changes.

    Example:
        ```
        task = steepest.Task(make_model, (inputs, labels), loss=nn.CrossEntropyLoss(), metric="accuracy", epochs=10)
        steepest.compare(task, ["adamw", "muon"])
        ```
    """

    model: Callable[[], nn.Module] | nn.Module
    train: Any
    val: Any = None
    test: Any = None
    _: KW_ONLY
    loss: Callable[[Any, Any], Tensor] | None = None
    batch_loss: Callable[[Any, Any], Tensor] | None = None
    metric: str | Callable[[Any, Any], Any] = "loss"
    evaluate: Callable[[Any, Iterable[Any]], Any] | None = None
    higher_is_better: bool | None = None
    metrics: Any = field(default_factory=dict)
    score_at: str = "end"
    epochs: int | None = None
    steps: int | None = None
    batch_size: int = 128
    collate: Callable[[list[Any]], Any] | None = None
    prepare: Callable[[Any], Any] | None = None
    augment: Callable[[Any, torch.Generator], Any] | None = None
    penalty: Callable[[Any], Tensor] | None = None
    clip: float | None = None
    accumulate: int = 1
    artifacts: Callable[[Any, Iterable[Any]], Mapping[str, bytes]] | None = None
    name: str = "task"
    notes: Sequence[str] = ()
    group_by: Any = None
    ordered: bool = False
    reads: Sequence[str | os.PathLike[str]] = ()
    version: str | int | None = None

    def __post_init__(self) -> None:
        for option in _FUNCTIONS:
            value = getattr(self, option)
            if not callable(value) and (value is not None or option == "model"):
                raise SteepestError(f"Task's {option} must be a function, not {value!r}.")
        if isinstance(self.loss, type):
            raise SteepestError(f"loss is the class {self.loss.__name__}; pass {self.loss.__name__}() instead.")
        if self.train is None:
            raise SteepestError("Task needs training data: train is None.")
        for first, second in ("loss", "batch_loss"), ("epochs", "steps"):
            if (getattr(self, first) is None) == (getattr(self, second) is None):
                raise SteepestError(f"Task needs exactly one of {first} and {second}.")
        for option in "epochs" if self.steps is None else "steps", "batch_size", "accumulate":
            require_count(option, getattr(self, option))
        if self.clip is not None and not (isinstance(self.clip, Real) and self.clip > 0):
            raise SteepestError(f"clip must be a positive number, not {self.clip!r}.")
        if not isinstance(self.name, str) or not self.name.strip():
            raise SteepestError(f"Task's name must be some text, not {self.name!r}.")
        if isinstance(self.notes, str):
            raise SteepestError("notes must be a list of sentences, not one string.")
        object.__setattr__(self, "reads", existing_paths(self.reads))
        self._check_metric()
        self._name_metrics()
        if self.score_at not in ("end", "best"):
            raise unknown("score_at", self.score_at, ["end", "best"])

    def _name_metrics(self) -> None:
        given: Any = [self.metrics] if isinstance(self.metrics, str) else self.metrics
        if not hasattr(given, "items") and not isinstance(given, list | tuple):
            raise SteepestError(f"metrics must be a dict from names to metrics, not {given!r}.")
        pairs = given.items() if hasattr(given, "items") else zip(map(_name_of, given), given, strict=True)
        object.__setattr__(self, "metrics", named := {str(name): metric for name, metric in pairs})
        if len(named) < len(given):
            raise SteepestError("Two of metrics have one name. Give a dict.")
        for name, metric in named.items():
            if not callable(metric) and (self.loss is None or metric not in ("loss", "accuracy")):
                kinds = "a function (model, batches)" if self.loss is None else '"loss", "accuracy" or a function'
                raise SteepestError(f"metrics[{name!r}] must be {kinds}, not {metric!r}.")

    def _check_metric(self) -> None:
        if not callable(self.metric) and self.metric not in ("loss", "accuracy"):
            raise unknown("metric", self.metric, ["loss", "accuracy"])
        if not self._is("loss") and self.evaluate is not None:
            raise SteepestError("Give metric or evaluate, not both.")
        if not self._is("loss") and self.batch_loss is not None:
            raise SteepestError("With batch_loss there are no outputs for metric to read: give evaluate instead.")
        if self.evaluate is not None or callable(self.metric):
            if self.higher_is_better is None:
                raise SteepestError("Your own metric or evaluate function needs higher_is_better=True or False.")
        elif self.higher_is_better not in (None, self.is_accuracy):
            raise SteepestError(f"higher_is_better={self.higher_is_better} contradicts metric={self.metric!r}.")

    def _is(self, metric: str) -> bool:
        return isinstance(self.metric, str) and self.metric == metric  # torchmetrics gives `==` another meaning.

    @property
    def is_accuracy(self) -> bool:
        """Whether the metric is the built-in accuracy."""
        return self._is("accuracy")

    @property
    def maximizes(self) -> bool:
        """Whether a higher value of the metric is better."""
        return bool(self.higher_is_better) or self.is_accuracy

    @property
    def metric_name(self) -> str:
        """What reports call the metric."""
        scorer = self.metric if self.evaluate is None else self.evaluate
        if isinstance(scorer, str):
            return scorer
        name = _name_of(scorer)
        return "score" if name in ("<lambda>", "partial", "evaluate", "metric", "accuracy") else name

    def __repr__(self) -> str:
        length = f"steps={self.steps}" if self.epochs is None else f"epochs={self.epochs}"
        return f"Task(name={self.name!r}, metric={self.metric_name!r}, {length})"


def _name_of(metric: Any) -> str:
    return metric if isinstance(metric, str) else getattr(metric, "__name__", type(metric).__name__)
