"""State that is one number for each parameter, such as `step`. As in torch.optim, it is tensors, changed in place."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def counter_dtype() -> torch.dtype:
    return torch.float64 if torch.get_default_dtype() == torch.float64 else torch.float32


def _is_plain_cpu_scalar(value: Any) -> bool:
    return type(value) is Tensor and value.is_cpu and not (value.ndim or value.requires_grad or value.is_inference())


class Counters:
    """Counts that all parameters of a batch agree on.

    Their tensors become views of one array, so that reading and advancing them all costs no more than one.
    """

    def __init__(self, names: tuple[str, ...], values: Sequence[float], states: list[dict[str, Any]]) -> None:
        self._names = names
        dtype = np.float64 if counter_dtype() == torch.float64 else np.float32
        self._array = np.empty((len(states), len(names)), dtype)
        self._first = self._array[0]
        self.write(values)
        for row, state in enumerate(states):
            for column, name in enumerate(names):
                view = torch.from_numpy(self._array[row, column, ...])
                if _is_plain_cpu_scalar(state.get(name)) and _is_plain_cpu_scalar(view):
                    state[name].data = view  # whoever else holds the tensor goes on seeing the count
                else:
                    state[name] = view
        self._addresses = self._locate(states)

    def _locate(self, states: list[dict[str, Any]]) -> list[int]:
        return [Tensor.data_ptr(state[name]) for name in self._names for state in states]

    def read(self, states: list[dict[str, Any]]) -> list[float] | None:
        """The values, or None if someone else has replaced or changed any."""
        if self._locate(states) != self._addresses or self._array.tobytes() != self._written:
            return None
        return self.values()

    def values(self) -> list[float]:
        """The values in the order of `names`, without the check that `read` makes."""
        return self._first.tolist()

    def write(self, values: Sequence[float]) -> None:
        self._array[:] = values
        self._written = self._array.tobytes()


def are_shared(names: tuple[str, ...], state: dict[str, Any]) -> bool:
    """Whether these counters are in memory that other processes share, as in Hogwild training."""
    values = [state.get(name) for name in names]
    return bool(values) and all(isinstance(value, Tensor) and value.is_cpu and value.is_shared() for value in values)


class SharedCounters:
    """One parameter's counts, left in the shared memory where other processes advance them too."""

    def __init__(self, names: tuple[str, ...], state: dict[str, Any]) -> None:
        self._tensors = {name: state[name] for name in names}

    def read(self, states: list[dict[str, Any]]) -> list[float] | None:
        if any(states[0][name] is not tensor for name, tensor in self._tensors.items()):
            return None
        return list(map(float, self._tensors.values()))

    def write(self, values: Sequence[float]) -> None:
        for tensor, value in zip(self._tensors.values(), values, strict=True):
            tensor.fill_(value)
