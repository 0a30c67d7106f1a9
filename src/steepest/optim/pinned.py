"""A step without its checks, for a training loop that owns the tensors and never replaces one."""

from typing import Any

from torch import Tensor

from steepest.optim.base import has_hooks, with_gradients
from steepest.optim.elementwise import ElementwiseOptimizer
from steepest.optim.rules.sgd import SGD

_STEP_METHODS = "step", "step_groups", "step_group"


def can_pin(optimizer: Any) -> bool:
    """Tell whether the optimizer's step is its kernel and nothing else."""
    plain = SGD if isinstance(optimizer, SGD) else ElementwiseOptimizer  # SGD's own code is for the first step only.
    return (
        isinstance(optimizer, ElementwiseOptimizer)
        and not has_hooks(optimizer)
        and all(
            name not in vars(optimizer) and getattr(type(optimizer), name) is getattr(plain, name)
            for name in _STEP_METHODS
        )
    )


class PinnedStep:
    """Launches the kernels of the last full step again with new coefficients, which halves a tiny model's step.

    Args:
        optimizer: An optimizer that `can_pin` accepts.
    """

    def __init__(self, optimizer: ElementwiseOptimizer) -> None:
        self._optimizer = optimizer
        self._kernels: list[Any] = []
        self._held: list[Tensor] = []  # These keep the memory valid, whatever the caller does.

    def __call__(self) -> None:
        steps = [program.evaluate(group, counters.read(), float) for (program, _), counters, group in self._kernels]
        if not steps or None in steps:  # This is the first step, or the update now branches another way.
            self._optimizer.step()
            self._pin()
            return
        for ((_, launch), counters, _), (coefficients, counts) in zip(self._kernels, steps, strict=True):
            launch(coefficients)
            counters.write(counts)

    def _pin(self) -> None:
        groups, planners, state = self._optimizer.param_groups, self._optimizer._planners, self._optimizer.state
        batches = [(batch, group) for index, group in enumerate(groups) for batch in planners[index].batches]
        params = [param for group in groups for param in with_gradients(group)]
        kernels = [(batch.last_kernel(), batch.counters, group) for batch, group in batches]
        covers_all = sum(len(batch.params) for batch, _ in batches) == len(params)
        self._kernels = kernels if covers_all and all(kernel for kernel, _, _ in kernels) else []
        tensors = [tensor for param in params for tensor in (param, param.grad, *state.get(param, {}).values())]
        self._held = [tensor.detach() for tensor in tensors if self._kernels and isinstance(tensor, Tensor)]
