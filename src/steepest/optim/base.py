"""What every steepest optimizer shares: argument checks, the step's entry, and checkpoints."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._pytree import tree_map_only

from steepest.optim.arguments import (
    Closure,
    Group,
    Options,
    Params,
    Unpack,
    as_plain_value,
    check_common_values,
    check_value,
)
from steepest.optim.engine import layout
from steepest.optim.engine.bundles import Bundle
from steepest.optim.engine.counters import State
from steepest.optim.engine.planner import Planner
from steepest.optim.engine.torch_versions import may_be_compiling


class ModelGroups(list[Group]):
    """What `parameter_groups` gives. It knows the groups by which checkpoints of releases 0.1 and 0.2 were saved."""

    former: list[list[Tensor]]


def world_size() -> int:
    """Count the processes of torch.distributed. Without it there is one."""
    distributed = torch.distributed
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def average_over_processes(tensor: Tensor) -> Tensor:
    """Give the mean of a tensor over all processes of torch.distributed."""
    share = tensor.contiguous() / world_size()
    torch.distributed.all_reduce(share)
    return share


def eager(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep torch.compile out of a method, without importing its machinery (a second or more) for those who never do."""
    function = getattr(function, "__wrapped__", function)
    disabled = torch._disable_dynamo(function)

    @functools.wraps(function)
    def method(*args: Any, **kwargs: Any) -> Any:
        return (disabled if may_be_compiling() else function)(*args, **kwargs)

    return method


@contextlib.contextmanager
def plain_arithmetic() -> Iterator[None]:
    """Turn off autograd, and autocast, which would lower the precision of matrix products."""
    with torch.no_grad(), torch._C._DisableAutocast():
        yield


def has_hooks(optimizer: Optimizer) -> bool:
    """Tell whether any hook would run before or after the optimizer's step."""
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def _observable(step: Callable[..., Any]) -> Callable[..., Any]:
    """Run torch's wrapper for hooks and the profiler only when it has work: it costs as much as a small step."""
    observed_step = Optimizer.profile_hook_step(step)

    def method(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        observed = has_hooks(self) or torch.autograd._profiler_enabled()
        # A subclass with its own `step` has been given the wrapper by torch.
        return (observed_step if observed and type(self).step is wrapper else step)(self, *args, **kwargs)

    wrapper = functools.wraps(step)(eager(method))
    wrapper.hooked = True  # type: ignore[attr-defined]
    return wrapper


class BaseOptimizer(Optimizer):
    """A `torch.optim.Optimizer` whose subclasses say only how to update a group's parameters.

    Args:
        params: The parameters, or parameter groups.
        defaults: The hyperparameters of each group that does not set its own.
        maximize: Whether to climb the objective.
        foreach, fused: `foreach=True` or `fused=False` uses torch's tensor operations in place of fused kernels.
        capturable: Whether step counts stay on the device, so that you can capture the step in a CUDA graph.
        differentiable: Whether autograd records the step.
        cautious: Whether only the elements whose step goes down the gradient move, by that much more.
        graph: Whether a step's matrix products are replayed as a CUDA graph. This has not been tested on a GPU.
    """

    allowed_values: ClassVar[Mapping[str, Container[Any]]] = {}
    """A `Range` or a list of choices for hyperparameters. `lr`, `betas`, `eps` and `weight_decay` need none."""

    counters: ClassVar[Mapping[str, float]] = {"step": 0.0}
    """State that is one number for each parameter, with its first value. `step` is advanced before each update."""

    recordable: ClassVar[bool] = False
    """Whether the step can be captured in a CUDA graph, or differentiated."""

    always_decouples: ClassVar[bool] = False
    """Whether the optimizer has no form with L2 decay. Its groups then get `decoupled_weight_decay=True`."""

    shared_options: ClassVar[tuple[str, ...]] = ()
    """Options that have one value for all groups."""

    multiplies_matrices: ClassVar[bool] = False
    """Whether the step has matrix products, which `graph=True` replays as a CUDA graph."""

    checkpoint_defaults: ClassVar[Group] = {}
    """Hyperparameters that older checkpoints lack, with the values at which those runs go on as they were."""

    _former_groups: Sequence[list[Tensor]] = ()

    def __init__(self, params: Params, defaults: Group, **options: Unpack[Options]) -> None:
        if unknown := options.keys() - Options.__optional_keys__:
            raise TypeError(f"{type(self).__name__} got an unexpected keyword argument {min(unknown)!r}")
        defaults = {"weight_decay": 0.0, "maximize": False, **defaults, **options}
        if self.always_decouples:
            defaults.setdefault("decoupled_weight_decay", True)
        defaults = {key: as_plain_value(value) for key, value in defaults.items()}
        self.check_group(defaults)
        self._planners: dict[Hashable, Planner] = defaultdict(Planner)
        if isinstance(params, ModelGroups):
            self._former_groups = params.former
        super().__init__(params, defaults)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in (self.defaults, *self.param_groups):  # It may have been pickled by an older release.
            group.update(self.checkpoint_defaults | group)
        self._planners = defaultdict(Planner)

    def initial_state(self, name: str, param: Tensor, group: Group) -> float | Tensor:
        """Give what a buffer starts as: a number, or a tensor of the parameter's shape.

        Args:
            name: The buffer's key in the state.
            param: The parameter that it belongs to.
            group: That parameter's group.
        """
        return 0.0

    def has_momentum(self, group: Group) -> bool:
        """Tell whether a step can go against the gradient, so that `cautious` has something to mask.

        Args:
            group: The defaults, or a parameter group.
        """
        return "betas" in group or "beta1" in group or bool(group.get("momentum"))

    def check_group(self, group: Group) -> None:
        """Raise an error for bad hyperparameters. Extend this for checks that `allowed_values` cannot express.

        Args:
            group: The defaults, or a new parameter group with the defaults filled in.
        """
        check_common_values(group)
        for name, allowed in self.allowed_values.items():
            check_value(name, group[name], allowed)
        for other in ("foreach", "differentiable"):
            if group.get("fused") and group.get(other):
                raise RuntimeError(f"`fused` and `{other}` cannot be `True` together.")
        if not self.recordable and (group.get("capturable") or group.get("differentiable")):
            raise ValueError(f"{type(self).__name__} supports neither capturable=True nor differentiable=True")
        if self.always_decouples and not group.get("decoupled_weight_decay", True):
            raise ValueError(f"{type(self).__name__} does not support decoupled_weight_decay=False")
        if group.get("graph") and not self.multiplies_matrices:
            raise ValueError(f"graph=True replays matrix products, and {type(self).__name__} has none")
        if group.get("cautious") and not self.has_momentum(group):
            raise ValueError(f"cautious=True needs a momentum to mask, and this {type(self).__name__} has none")
        if group.get("cautious") and (group.get("capturable") or group.get("differentiable")):
            raise ValueError("cautious=True goes with neither capturable=True nor differentiable=True")

    def bundles(self, key: Hashable, params: list[Tensor]) -> Iterator[Bundle]:
        """Sort parameters into bundles for a step that needs whole tensors. Use it inside `plain_arithmetic()`.

        Args:
            key: What tells this list from the optimizer's others, such as its group's index.
            params: The parameters, which all have gradients.
        """
        return self._planners["bundles", key].bundles(self, params, [False] * len(params), self.counters)

    def step_group(self, index: int, params: list[Tensor], group: Group) -> None:
        """Update one group's parameters. Subclasses define this.

        Args:
            index: The group's position in `param_groups`.
            params: Those of its parameters that have gradients.
            group: Its hyperparameters.
        """
        raise NotImplementedError

    def step_groups(self, loss: Any) -> None:
        """Update all groups. Extend this to compute values for the whole model first.

        Args:
            loss: What the closure returned, or None if `step` got no closure.
        """
        for index, group in enumerate(self.param_groups):
            self.step_group(index, with_gradients(group), group)

    @_observable
    def step(self, closure: Closure | None = None) -> Any:
        """Update the parameters that have gradients, and return what `closure` returns.

        Args:
            closure: A function that computes the gradients and returns the loss.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self.step_groups(loss)
        return loss

    state_dict = eager(Optimizer.state_dict)
    _zero_grad = eager(Optimizer.zero_grad)
    _add_param_group = eager(Optimizer.add_param_group)
    _load_state_dict = eager(Optimizer.load_state_dict)

    def zero_grad(self, set_to_none: bool = True) -> None:
        if not set_to_none:
            self._zero_grad(set_to_none)
            return
        for group in self.param_groups:
            for param in group["params"]:
                param.grad = None

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict) and len(param_group) > 1:
            param_group.update({key: as_plain_value(param_group[key]) for key in self.defaults.keys() & param_group})
            self.check_group(self.defaults | param_group)
        for key in self.shared_options if self.param_groups and isinstance(param_group, dict) else ():
            if param_group.setdefault(key, first := self.param_groups[0][key]) != first:
                raise ValueError(f"{type(self).__name__} has one {key} for all groups: give it to the optimizer")
        self._add_param_group(param_group)

    def complete_state(self, param: Tensor, state: State, group: Group) -> State:
        """Give a parameter's saved state in this optimizer's form. Other packages count the steps in the group.

        Args:
            param: The parameter that is being loaded.
            state: Its state in the checkpoint, which must not be changed.
            group: Its group in the checkpoint.
        """
        count = group.get("step", group.get("k"))
        return state if count is None or "step" not in self.counters else {"step": count} | state

    def check_loaded(self, param: Tensor, state: State, group: Group) -> None:
        """Raise a ValueError if a parameter's saved state is not this optimizer's.

        Args:
            param: The parameter that is being loaded.
            state: What `complete_state` gave for it.
            group: Its group in the checkpoint.
        """

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of a checkpoint. If it is refused, the optimizer is as it was.

        Args:
            state_dict: What `state_dict()` gave, here or in torch.optim's class of the same name.
        """
        # torch would cast the state to each parameter's dtype, rounding that of 16-bit weights. So the state is
        # taken out after the user's hooks have seen it, and put in before they look again.
        states: dict[Tensor, State] = {}

        def take_state(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            rest = dict(saved["state"])
            groups = [self.complete_group(group) for group in saved["param_groups"]]
            sizes = [len(group["params"]) for group in groups]
            if sizes != self._group_sizes() and sizes == list(map(len, self._former_groups)):
                self.param_groups = [{"params": list(params)} for params in self._former_groups]
            if sizes == self._group_sizes():
                for group, own in zip(groups, self.param_groups, strict=True):
                    for key, param in zip(group["params"], own["params"], strict=True):
                        if state := rest.pop(key, None):
                            state = self.complete_state(param, state, group)
                            self.check_loaded(param, state, group)
                            states[param] = {name: self._adopt(param, name, value) for name, value in state.items()}
            return {**saved, "state": rest, "param_groups": groups}

        own_groups = self.param_groups
        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(states), prepend=True),
        ):
            try:
                self._load_state_dict(state_dict)
            except ValueError:
                self.param_groups = own_groups
                raise

    def _group_sizes(self) -> list[int]:
        return [len(group["params"]) for group in self.param_groups]

    def complete_group(self, saved: Group) -> Group:
        """Fill in the switches that older checkpoints lack. A missing number means that another optimizer wrote it.

        Args:
            saved: A parameter group in the checkpoint, which must not be changed.
        """
        saved = self.checkpoint_defaults | saved
        missing = {key: value for key, value in self.defaults.items() if key not in saved}
        if foreign := [key for key, value in missing.items() if not isinstance(value, bool | None)]:
            raise ValueError(f"this checkpoint is not {type(self).__name__}'s: it has no {', '.join(foreign)}")
        return saved | missing

    def _adopt(self, param: Tensor, name: str, value: Any) -> Any:
        if value is self.state.get(param, {}).get(name):
            return value
        if not isinstance(value, Tensor):
            return tree_map_only(Tensor, lambda part: self._adopt(param, name, part), value)
        if name in self.counters:
            return value.detach().clone()
        dtype = layout.STATE_DTYPES.get(param.dtype) if value.is_floating_point() else None
        return value.detach().to(device=param.device, dtype=dtype, copy=True)


def is_blank_step(optimizer: Optimizer) -> bool:
    """Tell whether all learning rates are 0, as in the step with which torch.distributed.checkpoint makes the state."""
    return not any(group["lr"] for group in optimizer.param_groups)


def with_gradients(group: Group) -> list[Tensor]:
    """List the group's parameters that have gradients."""
    return [param for param in group["params"] if param.grad is not None]
