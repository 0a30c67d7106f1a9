"""The base class of optimizers that update each element by itself."""

from typing import Any

from torch import Tensor

from steepest.optim.arguments import Group
from steepest.optim.base import BaseOptimizer, plain_arithmetic
from steepest.optim.engine.counters import State, read_counters
from steepest.optim.engine.planner import step_without_plan
from steepest.optim.engine.program import Rule, program_for, works_on_tensors
from steepest.optim.ops import Value


class ElementwiseOptimizer(BaseOptimizer):
    """An optimizer defined by the static method `update`, from which its kernels and its tensor operations are made.

    Args:
        params: The parameters, or parameter groups.
        defaults: The hyperparameters of each group that does not set its own.
        **options: Such as `maximize` and `foreach`; see `BaseOptimizer`.

    Example:
        class SignSGD(ElementwiseOptimizer):
            update = staticmethod(lambda p, g, s, h: p - h.lr * steepest.optim.ops.sign(g))

        optimizer = SignSGD(model.parameters(), {"lr": 0.001})
    """

    recordable = True

    @staticmethod
    def update(p: Value, g: Value, s: Any, h: Any) -> Value:
        """Compute the new value of one weight. Subclasses define this.

        The function is traced, so it may use only arithmetic, comparisons, `abs` and `steepest.optim.ops`. It may
        branch on hyperparameters and counters, but not on elements.

        Args:
            p: The weight, after weight decay.
            g: Its gradient, after `maximize` and weight decay.
            s: The state. `s.step` counts from 1, and any other attribute is a buffer that starts at zero.
            h: The group's hyperparameters, as attributes.
        """
        raise NotImplementedError("an ElementwiseOptimizer needs a static method update(p, g, s, h)")

    @staticmethod
    def decay(p: Value, g: Value, h: Any) -> tuple[Value, Value]:
        """Apply weight decay, and give the `p` and `g` that `update` gets. It is not called if the decay is 0.

        Args:
            p: One weight.
            g: Its gradient, after `maximize`.
            h: The group's hyperparameters, as attributes.
        """
        if h.get("decoupled_weight_decay"):
            return p * (1 - h.lr * h.weight_decay), g
        return p, g + h.weight_decay * p

    def rests_without_gradient(self, group: Group) -> bool:
        """Tell whether a zero gradient changes nothing, so that a sparse one need touch only its own rows.

        Args:
            group: The parameter group that is about to step.
        """
        return False

    @property
    def rule(self) -> Rule:
        """The functions and counters that the kernels are compiled from."""
        return Rule(self.update, self.decay, tuple(self.counters))

    def step_group(self, index: int, params: list[Tensor], group: Group) -> None:
        if group.get("cautious"):  # Its mask is rescaled by a sum over each tensor.
            with plain_arithmetic():
                for bundle in self.bundles(index, params):
                    bundle.descend(self.update, group, self.decay)
        elif works_on_tensors(group):
            for param in params:
                step_without_plan(self, param, group)
        else:
            self._planners[index].step_elementwise(self, params, group)

    def check_loaded(self, param: Tensor, state: State, group: Group) -> None:
        counters = dict(zip(self.counters, read_counters(self.counters, state), strict=True))
        if not counters.get("step"):
            return
        # Only the last step's buffers are needed: an update that branches on the count may make others later.
        counters["step"] -= 1
        needed = (*self.counters, *program_for(self.rule, group, list(counters.values()), False).buffers)
        if missing := [name for name in needed if name not in state]:
            raise ValueError(f"this checkpoint is not {type(self).__name__}'s: its state has no {', '.join(missing)}")
