"""Runs side by side on one GPU, each with its own model, stream, random state and CUDA graph.

A graph holds the forward and backward passes. The optimizers step outside it, so any schedule works. A graph runs no
Python, so a counter in the model stands still: only the audit finds that.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from steepest.errors import SteepestError
from steepest.execution.generators import reseed_step
from steepest.isolation.snapshot import StateSnapshot
from steepest.optim.engine.graphs import capture
from steepest.runners.task.engine import Engine, Measure, clip
from steepest.runners.task.workload import Repeat, changing_weights, weights
from steepest.tasks.sources import join, leaves, map_leaves
from steepest.torch_internals import foreach_add_, foreach_copy_

MOST_GRAPHS = 2  # A lane captures so many graphs. Batches of further shapes go through the model itself.
_PLAIN_VALUES = type(None), bool, int, float, str


class LaneEngine(Engine):
    """Gives each batch to several models. Without a GPU there is no graph to capture, and they take turns."""

    def __init__(self, repeat: Repeat, size: int) -> None:
        super().__init__(repeat, size)
        self.models += [repeat.new_model() for _ in range(size - 1)]
        changing = [tensor.data_ptr() for model in self.models for tensor in changing_weights(model)]
        if size > 1 and set(changing[: len(changing) // size]) & set(changing[len(changing) // size :]) - {0}:
            raise SteepestError("the model function gives each run some of the same weights")
        self.lanes = [
            (_CapturedLane if repeat.device.type == "cuda" else _Lane)(repeat, model) for model in self.models
        ]

    @contextmanager
    def member(self, row: int, apart: bool = False) -> Iterator[None]:
        outer, self.model = self.model, self.models[row]
        try:
            yield
        finally:
            self.model = outer

    def apply(self, measure: Measure, batch: Any) -> Any:
        def one(model: nn.Module) -> Any:
            reseed_step(seed, self.repeat.device)  # A plain run's generators would stand here.
            return map_leaves(lambda leaf: leaf[None], measure(model, map_leaves(_cloned, batch)))

        seed = torch.initial_seed()
        return join([one(model) for model in self.models])

    def _differentiate(self, batch: Any, share: float, first: bool, create_graph: bool) -> Tensor:
        seed = torch.initial_seed()
        # The audit's lanes are alike, so they would not show each other's writes to a tensor of the task's.
        shared = StateSnapshot(*self.repeat.workload.state, brief=True) if self.is_inspected and self.size > 1 else None
        try:
            losses = [lane.differentiate(batch, share, first, seed) for lane in self.lanes]
        finally:
            for lane in self.lanes:
                lane.rejoin()
        if shared is not None and shared.arrays.restore(quick=False):
            raise SteepestError("a step writes to a tensor that all runs share")
        return torch.cat(losses)

    def _clip(self, limit: float) -> None:
        for lane in self.lanes:
            clip(lane.gradients, limit)


class _Lane:
    def __init__(self, repeat: Repeat, model: nn.Module) -> None:
        self.repeat, self.model = repeat, model
        self.trainable: list[Tensor] = []
        self.gradients: list[Tensor] = []

    def differentiate(self, batch: Any, share: float, first: bool, seed: int) -> Tensor:
        reseed_step(seed, self.repeat.device)
        return self._refill(map_leaves(_cloned, batch), share, first)

    def rejoin(self) -> None:
        """Make what follows on the current stream wait for this lane."""

    def _refill(self, batch: Any, share: float, first: bool) -> Tensor:
        """The gradients stay where they are, for the optimizer's sake and the graph's."""
        loss = self.repeat.loss(self.model, batch) * share
        trainable = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        found = torch.autograd.grad(loss, trainable, allow_unused=True)
        used = [(parameter, grad) for parameter, grad in zip(trainable, found, strict=True) if grad is not None]
        if not self.trainable:
            self.trainable = [parameter for parameter, _ in used]
            self.gradients = [torch.zeros_like(parameter) for parameter in self.trainable]
        if [id(parameter) for parameter, _ in used] != list(map(id, self.trainable)):
            raise SteepestError("the parameters that have gradients change from step to step")
        (foreach_copy_ if first else foreach_add_)(self.gradients, [grad for _, grad in used])
        self._attach()
        return loss.detach().reshape(1)

    def _attach(self) -> None:
        for parameter, gradient in zip(self.trainable, self.gradients, strict=True):
            if parameter.grad is not gradient:
                parameter.grad = gradient


class _CapturedLane(_Lane):
    def __init__(self, repeat: Repeat, model: nn.Module) -> None:
        super().__init__(repeat, model)
        self.stream = torch.cuda.Stream()
        self.generator = torch.cuda.default_generators[torch.cuda.current_device()]
        # A replay reads its seed from tensors that belong to the generator's state, so lanes must not share one.
        self.random = self.generator.clone_state()
        self.graphs: dict[Any, Callable[[Any, int], Tensor]] = {}

    def differentiate(self, batch: Any, share: float, first: bool, seed: int) -> Tensor:
        form = _form(batch)
        key = share, first, form
        with self._entered():
            if form is not None and key not in self.graphs and len(self.graphs) < MOST_GRAPHS:
                self.graphs[key] = self._capture(batch, share, first)
            if key in self.graphs:
                return self.graphs[key](batch, seed)
            return super().differentiate(batch, share, first, seed)

    def rejoin(self) -> None:
        torch.cuda.current_stream().wait_stream(self.stream)

    @contextmanager
    def _entered(self) -> Iterator[None]:
        outer = self.generator.graphsafe_get_state()
        self.generator.graphsafe_set_state(self.random)
        self.stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            self.generator.graphsafe_set_state(outer)

    def _capture(self, batch: Any, share: float, first: bool) -> Callable[[Any, int], Tensor]:
        slots = map_leaves(_cloned, batch)
        kept = [*weights(self.model), *self.gradients]
        before = StateSnapshot(*self.model.modules(), *self.repeat.workload.state, brief=True, weights=kept)
        with torch.autocast("cuda", enabled=False, cache_enabled=False):
            with before:  # cuBLAS and cuDNN set themselves up on this stream, which a capture forbids.
                self._refill(map_leaves(_cloned, batch), share, first)
                with _refusing_waits():
                    self._refill(map_leaves(_cloned, batch), share, first)
            try:
                with before:
                    graph, loss = capture(lambda: self._refill(slots, share, first), self.stream)
            except torch.AcceleratorError as error:  # The device is still usable after this error.
                raise SteepestError(f"the step cannot be captured in a CUDA graph ({error})") from error
        tensors = [*weights(self.model)]
        addresses = [tensor.data_ptr() for tensor in tensors]

        def replay(batch: Any, seed: int) -> Tensor:
            if [tensor.data_ptr() for tensor in tensors] != addresses:
                raise SteepestError("its weights have moved from where its CUDA graph reads them")
            for slot, part in zip(leaves(slots), leaves(batch), strict=True):
                if isinstance(slot, Tensor):
                    slot.copy_(part)
            self.random.manual_seed(seed)
            graph.replay()
            self._attach()
            return loss

        return replay


def _form(batch: Any) -> tuple[Any, ...] | None:
    """Return what batches must share for one graph to serve them, or None if this batch cannot be replayed."""
    form: list[Any] = []
    for leaf in leaves(batch):
        if type(leaf) is Tensor and leaf.layout == torch.strided and not leaf.is_nested:
            form.append((leaf.shape, leaf.dtype))
        elif type(leaf) in _PLAIN_VALUES:
            form.append(repr(leaf))
        else:  # An object may hold tensors, and the graph would go on reading those of the first batch.
            return None
    return tuple(form)


@contextmanager
def _refusing_waits() -> Iterator[None]:
    """A step that reads a tensor's value cannot be a graph."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


def _cloned(leaf: Any) -> Any:
    """A model may change its input in place."""
    return leaf.clone() if isinstance(leaf, Tensor) else leaf
