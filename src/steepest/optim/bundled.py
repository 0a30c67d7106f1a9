"""The base class of built-in optimizers that need sums over each tensor, such as its norm."""

from typing import ClassVar

from torch import Tensor

from steepest.optim.base import BaseOptimizer, Group, plain_arithmetic
from steepest.optim.engine.bundles import Bundle


class BundledOptimizer(BaseOptimizer):
    """An optimizer whose step is a few fused passes over many tensors at once."""

    always_decouples: ClassVar[bool] = True

    def step_bundle(self, bundle: Bundle, group: Group) -> None:
        """Update the tensors in `bundle`, with the hyperparameters of `group`. Subclasses define this."""
        raise NotImplementedError

    def has_momentum(self, group: Group) -> bool:
        return "betas" in group

    def step_group(self, index: int, params: list[Tensor], group: Group) -> None:
        with plain_arithmetic():
            for bundle in self.bundles(index, params):
                self.step_bundle(bundle, group)
