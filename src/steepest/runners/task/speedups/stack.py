"""Many runs of a small model under `vmap`, which pays PyTorch's cost per operation once for all of them."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from steepest.errors import SteepestError
from steepest.runners.task.engine import Engine, Measure, clipping_factor
from steepest.runners.task.workload import Repeat, weights
from steepest.torch_internals import is_under_vmap, tensor_tables


class StackedEngine(Engine):
    """Trains a stack. There is one model, whose Python code runs once in a step, and only its tensors have rows.

    A member's weights and gradients are rows of the stacked tensors, so it takes any optimizer that updates in place.
    No operation mixes rows: a member that fills with NaN leaves the others alone.
    """

    def __init__(self, repeat: Repeat, size: int) -> None:
        super().__init__(repeat, size)
        frozen = {parameter for parameter in self.parameters if not parameter.requires_grad}
        self.own = [tensor for tensor in weights(self.model) if tensor not in frozen]
        index = {tensor: place for place, tensor in enumerate(self.own)}
        tables = [table for layer in self.model.modules() for table in tensor_tables(layer)]
        self.slots = [(table, name, index[own]) for table in tables for name, own in table.items() if own in index]
        self.stacked = [torch.stack([own.detach()] * size).requires_grad_(own.requires_grad) for own in self.own]
        self.trainable = [tensor for tensor in self.stacked if tensor.requires_grad]
        self.gradients = [torch.zeros_like(tensor) for tensor in self.trainable]
        self.members = [self._tensors_of(row) for row in range(size)]

    def _tensors_of(self, row: int) -> list[Tensor]:
        tensors, gradients = [], iter(self.gradients)
        for own, stacked in zip(self.own, self.stacked, strict=True):
            tensors.append(_like(own, stacked.data[row]))
            if own.requires_grad:
                tensors[-1].grad = next(gradients).data[row]
        return tensors

    def member(self, row: int, apart: bool = False) -> Any:
        tensors = self.members[row]
        return self._holding([_like(tensor, tensor.detach().clone()) for tensor in tensors] if apart else tensors)

    @contextmanager
    def _holding(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        for table, name, index in self.slots:
            table[name] = tensors[index]
        try:
            yield
            if any(table.get(name) is not tensors[index] for table, name, index in self.slots):
                raise SteepestError("the model replaces one of its tensors as it trains")
        finally:
            for table, name, index in self.slots:
                table[name] = self.own[index]

    def apply(self, measure: Measure, batch: Any) -> Any:
        def one(*row: Tensor) -> Any:
            with self._holding(row), _RefuseMisledCode(self.own) if self.is_audited else nullcontext():
                return measure(self.model, batch)

        return torch.vmap(one, randomness="same")(*self.stacked)

    def _differentiate(self, batch: Any, share: float, first: bool, create_graph: bool) -> Tensor:
        with _without_loops() if self.is_inspected or self.is_audited else nullcontext():
            losses = self.apply(self.repeat.loss, batch).reshape(-1)
        losses = losses if share == 1 else losses * share
        for total, gradient in zip(self.gradients, torch.autograd.grad(losses.sum(), self.trainable), strict=True):
            (total.copy_ if first else total.add_)(gradient)
        return losses.detach()

    def _clip(self, limit: float) -> None:
        rows = [gradient.view(self.size, -1) for gradient in self.gradients]
        norms = torch.stack([row.norm(dim=1) for row in rows]).norm(dim=0)
        for row in rows:
            row.mul_(clipping_factor(norms, limit)[:, None])


class _RefuseMisledCode(TorchFunctionMode):
    """Objects to code that a stack silently misleads, which may not show at the audit's learning rate."""

    def __init__(self, unstacked: list[Tensor]) -> None:
        super().__init__()
        self.unstacked = set(map(id, unstacked))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        attribute = func.__self__.__name__ if getattr(func, "__name__", "") == "__get__" else None
        if attribute in ("requires_grad", "grad", "grad_fn", "is_leaf"):  # vmap answers as if there were no autograd.
            asker = sys._getframe(1).f_globals.get("__name__", "")
            if is_under_vmap(args[0]) and not asker.startswith("torch."):
                raise SteepestError(f"the task reads a tensor's {attribute}, which a stack hides")
        elif attribute in (None, "data", "T", "mT"):
            given = (arg if isinstance(arg, list | tuple) else [arg] for arg in (*args, *(kwargs or {}).values()))
            if any(id(part) in self.unstacked for parts in given for part in parts):
                raise SteepestError("the task keeps one of the model's tensors in a variable of its own")
        return func(*args, **(kwargs or {}))


@contextmanager
def _without_loops() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "There is a performance drop")  # vmap would loop over the members.
        yield


def _like(own: Tensor, values: Tensor) -> Tensor:
    tensor = nn.Parameter(values, own.requires_grad) if isinstance(own, nn.Parameter) else values
    vars(tensor).update(vars(own))  # These are tags such as `_no_weight_decay`.
    return tensor
