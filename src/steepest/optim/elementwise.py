"""The base class of rules that update each element by itself."""

from collections import defaultdict
from typing import Any, ClassVar

from torch import Tensor

from steepest.optim.base import BaseOptimizer, Group, Options, Params, Unpack, plain_arithmetic
from steepest.optim.engine.planner import Planner, read_counters
from steepest.optim.engine.program import Rule, program_for
from steepest.optim.ops import Value


class ElementwiseOptimizer(BaseOptimizer):
    """An optimizer defined by `update`, from which its CPU kernel, CUDA kernel and tensor path are all made.

    A subclass passes `(params, defaults, **options)` on as to `BaseOptimizer`, and defines the static method `update`.
    """

    recordable: ClassVar[bool] = True

    def __init__(self, params: Params, defaults: Group, **options: Unpack[Options]) -> None:
        self._planners: dict[int, Planner] = defaultdict(Planner)
        super().__init__(params, defaults, **options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._planners = defaultdict(Planner)

    @staticmethod
    def update(p: Value, g: Value, s: Any, h: Any) -> Value:
        """The new value of one element `p`, whose gradient is `g`.

        `s` is the state: `s.step` counts from 1, and any other attribute is a buffer that starts at zero.
        `h` has the group's hyperparameters. The function is traced, so it may use only arithmetic, comparisons,
        `abs` and `steepest.optim.ops`. It may branch on hyperparameters and counters, but not on elements.
        """
        raise NotImplementedError("an ElementwiseOptimizer needs a static method update(p, g, s, h)")

    @staticmethod
    def decay(p: Value, g: Value, h: Any) -> tuple[Value, Value]:
        """The `p` and `g` that `update` gets when there is weight decay."""
        if h.get("decoupled_weight_decay"):
            return p * (1 - h.lr * h.weight_decay), g
        return p, g + h.weight_decay * p

    def has_momentum(self, group: Group) -> bool:
        return "betas" in group or "beta1" in group or bool(group.get("momentum"))

    def rests_without_gradient(self, group: Group) -> bool:
        """Whether a zero gradient changes nothing, so that a sparse one need touch only its own rows."""
        return False

    @property
    def rule(self) -> Rule:
        """The functions and counters that the kernels are compiled from."""
        return Rule(self.update, self.decay, tuple(self.counters))

    def step_group(self, index: int, params: list[Tensor], group: Group) -> None:
        if not group.get("cautious"):
            self._planners[index].step(self, params, group)
            return
        with plain_arithmetic():  # the mask's share of a tensor is no elementwise matter
            for bundle in self.bundles(index, params):
                bundle.descend(self.update, group, self.decay)

    def check_loaded(self, param: Tensor, state: dict[str, Any], group: Group) -> None:
        counters = dict(zip(self.counters, read_counters(self.counters, state), strict=True))
        if not counters.get("step"):
            return
        # The buffers of the step last taken: a rule that branches on the count may make others later.
        last = [value - (name == "step") for name, value in counters.items()]
        needed = (*self.counters, *program_for(self.rule, group, last, False).buffers)
        if missing := [name for name in needed if name not in state]:
            raise ValueError(f"this checkpoint is not {type(self).__name__}'s: its state has no {', '.join(missing)}")
