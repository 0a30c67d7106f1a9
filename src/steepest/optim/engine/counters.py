"""State that is one number for each parameter, such as `step`. As in torch.optim, it is tensors, changed in place."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

State = dict[str, Any]  # This is one parameter's entry in `optimizer.state`.


def counter_dtype() -> torch.dtype:
    """Give the dtype in which torch.optim counts steps."""
    return torch.float64 if torch.get_default_dtype() == torch.float64 else torch.float32


def read_counters(counters: Mapping[str, float], state: State) -> tuple[float, ...]:
    """Read a parameter's counts. `counters` has each one's name and first value."""
    return tuple(float(state.get(name, start)) for name, start in counters.items())


def counter_tensors(counters: Mapping[str, float], state: State, device: torch.device) -> list[Tensor]:
    """Give a parameter's counts as tensors on the device, and put those in its state."""
    for name, start in counters.items():
        value = state.get(name, start)
        if not isinstance(value, Tensor) or value.device != device:
            state[name] = torch.full((), float(value), dtype=counter_dtype(), device=device)
    return [state[name] for name in counters]


def are_shared(counters: Mapping[str, float], state: State) -> bool:
    """Tell whether a parameter's counts are in memory that other processes share, as in Hogwild training."""
    values = [state.get(name) for name in counters]
    return bool(values) and all(isinstance(value, Tensor) and value.is_cpu and value.is_shared() for value in values)


class Counters:
    """The counts that all parameters of a batch agree on.

    Their tensors become views of one array, so that reading and advancing them all costs no more than one.
    """

    def __init__(self, counters: Mapping[str, float], states: list[State]) -> None:
        self.names = tuple(counters)
        dtype = np.float64 if counter_dtype() == torch.float64 else np.float32
        self._array = np.empty((len(states), len(counters)), dtype)
        self._first = self._array[0]
        self.write(read_counters(counters, states[0]))
        for row, state in enumerate(states):
            for column, name in enumerate(counters):
                view = torch.from_numpy(self._array[row, column, ...])
                if _is_plain_cpu_scalar(state.get(name)) and _is_plain_cpu_scalar(view):
                    state[name].data = view  # Whoever else holds the tensor goes on seeing the count.
                else:
                    state[name] = view
        self._addresses = self._locate(states)

    def _locate(self, states: list[State]) -> list[int]:
        return [Tensor.data_ptr(state[name]) for name in self.names for state in states]

    def are_intact(self, states: list[State]) -> bool:
        """Tell whether nobody else has replaced or changed a count."""
        return self._locate(states) == self._addresses and self._array.tobytes() == self._written

    def read(self) -> list[float]:
        """Give the counts in the order of `names`."""
        return self._first.tolist()

    def write(self, values: Sequence[float]) -> None:
        """Set every parameter's counts."""
        self._array[:] = values
        self._written = self._array.tobytes()


class SharedCounters(Counters):
    """One parameter's counts, left in the shared memory where other processes advance them too."""

    def __init__(self, counters: Mapping[str, float], states: list[State]) -> None:
        self.names = tuple(counters)
        self._tensors = [states[0][name] for name in counters]

    def are_intact(self, states: list[State]) -> bool:
        return all(states[0][name] is tensor for name, tensor in zip(self.names, self._tensors, strict=True))

    def read(self) -> list[float]:
        return list(map(float, self._tensors))

    def write(self, values: Sequence[float]) -> None:
        for tensor, value in zip(self._tensors, values, strict=True):
            tensor.fill_(value)


def _is_plain_cpu_scalar(value: Any) -> bool:
    return type(value) is Tensor and value.is_cpu and not (value.ndim or value.requires_grad or value.is_inference())
