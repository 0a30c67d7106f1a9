"""Puts batches through a model, in the ordinary way."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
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
from steepest.torch_internals import multiply_each, stored_values

Measure = Callable[[nn.Module, Any], Any]


class Engine:
    """Does one model's passes. Results have a leading axis, as subclasses have a row for each run."""

    size = 1

    def __init__(self, repeat: Repeat) -> None:
        self.repeat, self.model = repeat, repeat.new_model()
        self.models = [self.model]  # one for each row, or one for all
        self.scale = LossScale() if repeat.workload.precision == "fp16" else None
        self.layout: Callable[[], AbstractContextManager[Any]] = nullcontext
        self.strays: set[nn.Parameter] = set()
        self.parameters = list(self.model.parameters())

    def member(self, row: int, apart: bool = False) -> AbstractContextManager[Any]:
        """While it is entered, `model` has this row's weights; if `apart`, in memory of their own."""
        return nullcontext()

    def apply(self, measure: Measure, batch: Any) -> Any:
        """`measure(model, batch)` for each row."""
        with self.layout():
            return map_leaves(lambda leaf: leaf[None], measure(self.model, batch))

    def evaluate(self) -> None:
        for model in self.models:
            model.eval()

    def snapshot(self, tensors: Iterable[Tensor] | None = None) -> StateSnapshot:
        """Save all that the user's code can change while training pauses."""
        kept = weights(self.model) if tensors is None else tensors
        return StateSnapshot(*self.model.modules(), *self.repeat.workload.state, brief=True, weights=kept)

    def pause(self) -> StateSnapshot:
        """Like `snapshot`, but of every row. The gradients are freed to make room for it."""
        for parameter in self.parameters:
            parameter.grad = None
        return self.snapshot()

    def backward(self, batches: list[Any], step: int, create_graph: bool = False) -> Tensor:
        """Leave the gradients of one step in the model, and return the losses. A second call repeats the masks."""
        lengths = [batch_length(batch) for batch in batches] if len(batches) > 1 else [1]
        losses = []
        for position, (batch, length) in enumerate(zip(batches, lengths, strict=True)):
            reseed_step(derive(self.repeat.seed, "forward", step, position), self.repeat.device)
            is_inspected = min(step, self.repeat.workload.steps - 1 - step) < 2
            loss = self._differentiate(batch, length / sum(lengths), position == 0, create_graph, is_inspected)
            if (counted := self.repeat.counted(batch)) is not None:
                loss = loss.where(counted.any(), loss.nan_to_num())  # a mean of no labels is NaN, but no divergence
            losses.append(loss)
        if self.scale is not None:
            with torch.no_grad():
                self.scale.unscale(self._gradients())
        if (limit := self.repeat.task.clip) is not None:
            self._clip(limit)
        return sum(losses[1:], losses[0])

    def _differentiate(self, batch: Any, share: float, first: bool, create_graph: bool, is_inspected: bool) -> Tensor:
        """Put `share` of the loss's gradient in `.grad`, or add it unless `first`, and return the losses."""
        # A loss may call `backward` for its own ends, as an adversarial attack does. That is no part of the step.
        earlier = [None if first else parameter.grad for parameter in self.parameters]
        for parameter in self.parameters:
            parameter.grad = None
        with self.layout():
            loss = self.repeat.loss(self.model, batch)
        for parameter, gradient in zip(self.parameters, earlier, strict=True):
            parameter.grad = gradient
        if is_inspected:
            self._refuse_strays(loss)
        loss = loss if share == 1 else loss * share
        scaled = loss if self.scale is None else loss * self.scale.value
        if create_graph:  # `backward(create_graph=True)` would warn of a cycle, which the next step breaks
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
        if lasting := found & self.strays:  # some models make one afresh in each pass
            shapes = ", ".join(map(str, sorted({tuple(parameter.shape) for parameter in lasting})[:3]))
            raise SteepestError(
                f"The loss depends on trainable parameters that are not the model's, with shapes such as {shapes}, and "
                "no optimizer would train them. Make them part of the model when it is built (a list of layers needs "
                "nn.ModuleList), or freeze them with requires_grad_(False)."
            )
        self.strays = found

    def _gradients(self) -> list[Tensor]:
        for parameter in self.parameters:
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.coalesce()
        return [stored_values(parameter.grad) for parameter in self.parameters if parameter.grad is not None]

    def _clip(self, limit: float) -> None:
        clip(self._gradients(), limit)


@torch.no_grad()
def clip(gradients: list[Tensor], limit: float) -> None:
    multiply_each(gradients, clipping_factor(nn.utils.get_total_norm(gradients), limit))


def clipping_factor(norm: Tensor, limit: float) -> Tensor:
    """As in `clip_grad_norm_`, which takes neither sparse nor stacked gradients."""
    return (limit / (norm + 1e-6)).clamp(max=1)
