"""The forward and backward passes of a training step."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from steepest.errors import SteepestError
from steepest.execution.generators import reseed_step
from steepest.isolation.snapshot import StateSnapshot
from steepest.runners.task.precision import LossScale
from steepest.runners.task.workload import Repeat, batch_length, weights
from steepest.seeds import derive
from steepest.tasks.sources import map_leaves
from steepest.torch_internals import foreach_mul_, stored_values

Measure = Callable[[nn.Module, Any], Any]


class Engine:
    """Puts batches through one model. Results have a row for each run, because subclasses train `size` runs."""

    def __init__(self, repeat: Repeat, size: int = 1) -> None:
        self.repeat, self.size, self.model = repeat, size, repeat.new_model()
        self.models = [self.model]  # Lanes have a model for each row.
        self.stacked: list[Tensor] = []  # A stack has one model, and keeps the weights of its rows here.
        self.parameters = list(self.model.parameters())
        self.scale = LossScale() if repeat.workload.precision == "fp16" else None
        self.layout: Callable[[], AbstractContextManager[Any]] = nullcontext
        self.strays: set[nn.Parameter] = set()
        # Costly checks are made in the first two and last two steps, and some in every step of an audit.
        self.is_inspected = self.is_audited = False

    def member(self, row: int, apart: bool = False) -> AbstractContextManager[Any]:
        """Give `model` this row's weights for the length of a `with` block. With `apart`, they are copies."""
        return nullcontext()

    def apply(self, measure: Measure, batch: Any) -> Any:
        """Return `measure(model, batch)` for each row."""
        with self.layout():
            return map_leaves(lambda leaf: leaf[None], measure(self.model, batch))

    def eval(self) -> None:
        """Put every row's model in evaluation mode."""
        for model in self.models:
            model.eval()

    def snapshot(self, every_row: bool = False) -> StateSnapshot:
        """Save all that the user's code can change while training pauses."""
        models, stacked = (self.models, self.stacked) if every_row else ([self.model], [])
        layers = (layer for model in models for layer in model.modules())
        tensors = chain(stacked, *map(weights, models))
        return StateSnapshot(*layers, *self.repeat.workload.state, brief=True, weights=tensors)

    def pause(self) -> StateSnapshot:
        """Take a snapshot of every row. The gradients are freed to make room for it."""
        for parameter in self.parameters:
            parameter.grad = None
        return self.snapshot(every_row=True)

    def backward(self, batches: list[Any], step: int, create_graph: bool = False) -> Tensor:
        """Leave the gradients of one step in the model, and return the losses. A second call repeats the dropout."""
        lengths = [batch_length(batch) for batch in batches] if len(batches) > 1 else [1]
        losses, self.is_inspected = [], min(step, self.repeat.workload.steps - 1 - step) < 2
        for position, (batch, length) in enumerate(zip(batches, lengths, strict=True)):
            reseed_step(derive(self.repeat.seed, "forward", step, position), self.repeat.device)
            loss = self._differentiate(batch, length / sum(lengths), position == 0, create_graph)
            if (counted := self.repeat.counted(batch)) is not None:
                loss = loss.where(counted.any(), loss.nan_to_num())  # The mean over no labels is NaN.
            losses.append(loss)
        if self.scale is not None:
            with torch.no_grad():
                self.scale.unscale(self.gradient_values())
        if (limit := self.repeat.task.clip) is not None:
            self._clip(limit)
        return sum(losses[1:], losses[0])

    def _differentiate(self, batch: Any, share: float, first: bool, create_graph: bool) -> Tensor:
        """Put `share` of the loss's gradient in `.grad`, or add it unless `first`, and return the losses."""
        # A loss may call `backward` for its own ends, as an adversarial attack does. That is no part of the step.
        earlier = [None if first else parameter.grad for parameter in self.parameters]
        for parameter in self.parameters:
            parameter.grad = None
        with self.layout():
            loss = self.repeat.loss(self.model, batch)
        for parameter, gradient in zip(self.parameters, earlier, strict=True):
            parameter.grad = gradient
        if self.is_inspected:
            self._refuse_strays(loss)
        loss = loss if share == 1 else loss * share
        scaled = loss if self.scale is None else loss * self.scale.value
        if create_graph:  # `backward(create_graph=True)` would warn of a cycle, which the next step breaks.
            trainable = [parameter for parameter in self.parameters if parameter.requires_grad]
            gradients = torch.autograd.grad(scaled, trainable, create_graph=True, allow_unused=True)
            for parameter, gradient in zip(trainable, gradients, strict=True):
                if gradient is not None:
                    parameter.grad = gradient.clone() if parameter.grad is None else parameter.grad + gradient
        else:
            scaled.backward()
        return loss.detach().reshape(1)

    def _refuse_strays(self, loss: Tensor) -> None:
        """A parameter that no optimizer has would keep its first value, and nothing would show it."""
        waiting, nodes = [loss.grad_fn], set[Any]()
        while waiting:
            if (node := waiting.pop()) is not None and node not in nodes:
                nodes.add(node)
                waiting += [following for following, _ in node.next_functions]
        reached = (getattr(node, "variable", None) for node in nodes)
        found = {leaf for leaf in reached if isinstance(leaf, nn.Parameter)}.difference(self.parameters)
        if lasting := found & self.strays:  # Some models make a new parameter in each pass.
            shapes = ", ".join(map(str, sorted({tuple(parameter.shape) for parameter in lasting})[:3]))
            raise SteepestError(
                f"The loss depends on trainable parameters that are not the model's, with shapes such as {shapes}, and "
                "no optimizer would train them. Make them part of the model when it is built (a list of layers needs "
                "nn.ModuleList), or freeze them with requires_grad_(False)."
            )
        self.strays = found

    def gradient_values(self) -> list[Tensor]:
        """Return the model's gradients, or for a sparse one its stored values."""
        for parameter in self.parameters:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()
        return [stored_values(parameter.grad) for parameter in self.parameters if parameter.grad is not None]

    def _clip(self, limit: float) -> None:
        clip(self.gradient_values(), limit)


@torch.no_grad()
def clip(gradients: list[Tensor], limit: float) -> None:
    """Scale the gradients in place, so that their total norm is at most `limit`."""
    foreach_mul_(gradients, clipping_factor(nn.utils.get_total_norm(gradients), limit))


def clipping_factor(norm: Tensor, limit: float) -> Tensor:
    """Return the factor of `clip_grad_norm_`, which itself takes neither sparse nor stacked gradients."""
    return (limit / (norm + 1e-6)).clamp(max=1)
