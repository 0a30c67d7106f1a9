"""What `metric="accuracy"` means for a model's outputs, given how its loss uses them."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from steepest.errors import SteepestError
from steepest.runners.task.workload import LabelUse, Repeat


class _Call(NamedTuple):
    scores: Tensor
    labels: Tensor
    options: dict[str, Any]
    result: Tensor


class _CrossEntropies(TorchFunctionMode):
    """Notes each call to torch's losses on class labels."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (functional.cross_entropy, functional.nll_loss):
            self.calls.append(_Call(*args[:2], kwargs or {}, result))  # type: ignore[call-arg]
        return result


def label_use(repeat: Repeat, model: nn.Module, batch: Any) -> LabelUse:
    """Find out from one batch how the task's loss hands its targets to torch's cross-entropy."""
    if repeat.task.loss is None or not isinstance(targets := batch[-1], Tensor):
        return LabelUse()
    given = targets.flatten().long().clone()
    with repeat.precision():
        outputs = model(*batch[:-1])
        with _CrossEntropies() as seen:
            loss = repeat.task.loss(outputs, targets)
    as_given = [call for call in seen.calls if call.labels.flatten().equal(given)]
    ignored = {call.options.get("ignore_index") for call in as_given}
    if len(as_given) < len(seen.calls) or len(ignored) != 1:
        on_classes = bool(seen.calls) and not any(call.labels.is_floating_point() for call in seen.calls)
        return LabelUse(are_changed=on_classes and not as_given)
    is_mean = any(call.result is loss and call.options.get("reduction") == "mean" for call in as_given)
    return LabelUse(ignored.pop(), is_mean)


def count_hits(repeat: Repeat, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
    """Return the batch's loss, and a tensor of two numbers: how many predictions are right, and how many count."""
    use, criterion = repeat.workload.labels, repeat.workload.task.loss
    assert repeat.task.loss is not None
    with repeat.precision():
        outputs, targets = model(*batch[:-1]), batch[-1]
        with _CrossEntropies() if use.are_changed else nullcontext() as seen:
            loss = repeat.task.loss(outputs, targets)
    ignored = getattr(criterion, "ignore_index", None) if use.ignored is None else use.ignored
    if seen is not None and seen.calls:
        scores, targets, options, _ = seen.calls[0]
        predictions, ignored = scores.argmax(1), options.get("ignore_index")
    else:
        predictions, targets = _predictions(outputs, targets, criterion)
    counted = (targets.long() >= 0) & (targets.long() != (-1 if ignored is None else ignored))
    return loss, torch.stack([((predictions == targets) & counted).sum(), counted.sum()])


def check_labels(repeat: Repeat, model: nn.Module, batch: Any) -> None:
    """Refuse accuracy on labels that are not class numbers, where the loss does its own arithmetic on them."""
    if not repeat.task.is_accuracy or repeat.workload.labels.are_changed or repeat.workload.labels.ignored is not None:
        return
    if isinstance(outputs := model(*batch[:-1]), Tensor) and outputs.shape != (targets := batch[-1]).shape:
        classes, found = outputs.shape[_class_axis(outputs, targets)], set(targets.long().unique().tolist())
        if classes in found - {getattr(repeat.task.loss, "ignore_index", None)} or (classes, found) == (2, {-1, 1}):
            raise SteepestError(
                f"Accuracy needs labels from 0 to {classes - 1}, and these run from {min(found)} to {max(found)}. "
                "Number them from 0, or give a function as the metric, with higher_is_better=True."
            )


def _predictions(outputs: Tensor, targets: Tensor, loss: Any) -> tuple[Tensor, Tensor]:
    if not isinstance(outputs, Tensor):
        raise SteepestError(f"Accuracy needs the model to return a tensor, not a {type(outputs).__name__}.")
    if outputs.shape != targets.shape:
        return outputs.argmax(_class_axis(outputs, targets)), targets
    loss = loss.func if isinstance(loss, partial) else loss
    # Only the loss tells logits from probabilities, and one-hot rows from independent labels.
    if loss is functional.cross_entropy or isinstance(loss, nn.CrossEntropyLoss):
        return outputs.argmax(1), targets.argmax(1)
    if loss is functional.binary_cross_entropy_with_logits or isinstance(loss, nn.BCEWithLogitsLoss):
        return outputs > 0, targets > 0.5
    if loss is functional.binary_cross_entropy or isinstance(loss, nn.BCELoss):
        return outputs > 0.5, targets > 0.5
    raise _ambiguous(outputs, targets)


def _class_axis(outputs: Tensor, targets: Tensor) -> int:
    axes = {
        axis
        for axis in (1, outputs.ndim - 1)
        if 0 < axis < outputs.ndim
        and outputs.shape[axis] > 1
        and outputs.shape[:axis] + outputs.shape[axis + 1 :] == targets.shape
    }
    if len(axes) != 1:
        raise _ambiguous(outputs, targets)
    return axes.pop()


def _ambiguous(outputs: Tensor, targets: Tensor) -> SteepestError:
    return SteepestError(
        f"Accuracy is ambiguous for outputs of shape {tuple(outputs.shape)} and targets of shape "
        f"{tuple(targets.shape)}. Pass a function with higher_is_better=True; for binary logits, "
        "metric=lambda outputs, targets: ((outputs.flatten() > 0) == targets.flatten()).float().mean()."
    )
