"""What every steepest optimizer shares: argument checks, the step's entry, and checkpoints."""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, TypeAlias, TypedDict

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._pytree import tree_map_only
from typing_extensions import Unpack

from steepest.optim.engine import layout
from steepest.optim.engine.bundler import Bundler
from steepest.optim.engine.bundles import Bundle
from steepest.optim.engine.program import is_sequence
from steepest.optim.engine.torch_versions import may_be_compiling

Params: TypeAlias = Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]]
Group: TypeAlias = dict[str, Any]
Closure: TypeAlias = Callable[[], Any]


class Options(TypedDict, total=False):
    """Keyword arguments that every optimizer takes."""

    maximize: bool
    foreach: bool | None
    fused: bool | None
    capturable: bool
    differentiable: bool
    cautious: bool
    graph: bool


class ModelGroups(list[Group]):
    """What `parameter_groups` gives. It knows the groups by which checkpoints of releases 0.1 and 0.2 were saved."""

    former: list[list[Tensor]]


_NOT_NEGATIVE = {
    "lr": "learning rate",
    "eps": "epsilon value",
    "weight_decay": "weight_decay value",
    "adamw_lr_ratio": "adamw_lr_ratio",
    "adamw_eps": "adamw_eps",
}


def check_range(name: str, value: Any, low: float = 0, high: float = math.inf, *, open_low: bool = False) -> None:
    """Refuse a hyperparameter outside [low, high], or (low, high] if `open_low`."""
    if isinstance(value, Tensor) and value.numel() != 1:
        raise ValueError(f"Invalid {name}: a tensor must have one element")
    if not low <= value <= high or (open_low and value == low):
        raise ValueError(f"Invalid {name}: {value} is outside {'(' if open_low else '['}{low}, {high}]")


def check_beta(name: str, value: Any) -> None:
    if not 0 <= value < 1:
        raise ValueError(f"Invalid {name}: {value} is outside [0, 1)")


def _plain(value: Any) -> Any:
    """A library's own kind of sequence as a tuple of Python numbers, which a `weights_only` load accepts."""
    if not is_sequence(value) or isinstance(value, tuple | list | Tensor):
        return value
    return tuple(value.tolist() if isinstance(value, np.ndarray) else value)


def world_size() -> int:
    distributed = torch.distributed
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def average_over_processes(tensor: Tensor) -> Tensor:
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
    """No autograd, and no autocast lowering the precision of matrix products."""
    with torch.no_grad(), torch._C._DisableAutocast():
        yield


def has_hooks(optimizer: Optimizer) -> bool:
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

    counters: ClassVar[dict[str, float]] = {"step": 0.0}
    """State that is one number for each parameter, with its first value. `step` is advanced before each update."""

    recordable: ClassVar[bool] = False
    """Whether the step can be captured in a CUDA graph, or differentiated."""

    always_decouples: ClassVar[bool] = False
    """Whether the rule has no form with L2 decay."""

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
        defaults = {key: _plain(value) for key, value in defaults.items()}
        self.check_group(defaults)
        self._bundlers: dict[Hashable, Bundler] = defaultdict(Bundler)
        if isinstance(params, ModelGroups):
            self._former_groups = params.former
        super().__init__(params, defaults)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in (self.defaults, *self.param_groups):  # It may have been pickled by an older release.
            group.update(self.checkpoint_defaults | group)
        self._bundlers = defaultdict(Bundler)

    def initial_state(self, name: str, param: Tensor, group: Group) -> float | Tensor:
        """What the buffer `name` starts as."""
        return 0.0

    def has_momentum(self, group: Group) -> bool:
        """Whether a step can go against the gradient, so that `cautious` has something to mask."""
        return False

    def check_group(self, group: Group) -> None:
        """Refuse bad hyperparameters, in the defaults or in any one group."""
        for key, name in _NOT_NEGATIVE.items():
            values: Any = group.get(key)
            for value in values if key == "eps" and is_sequence(values) else [values]:
                if value is not None:
                    check_range(name, value)
        for index, beta in enumerate(group.get("betas", ())):
            check_beta(f"beta parameter at index {index}", beta)
        for beta in group.get("adamw_betas", ()):
            check_beta("adamw_betas", beta)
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
        """Sort parameters into bundles for a whole-tensor step. `key` tells this list from the optimizer's others."""
        return self._bundlers[key].bundles(self, params, [False] * len(params), self.counters)

    def step_group(self, index: int, params: list[Tensor], group: Group) -> None:
        """Update `params`: those of `param_groups[index]` that have gradients."""
        raise NotImplementedError

    def step_groups(self, loss: Any) -> None:
        """Update all groups. `loss` is what the closure returned, if there was one."""
        for index, group in enumerate(self.param_groups):
            self.step_group(index, with_gradients(group), group)

    @_observable
    def step(self, closure: Closure | None = None) -> Any:
        """Update the parameters that have gradients, and return what `closure` returns."""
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
            param_group.update({key: _plain(param_group[key]) for key in self.defaults.keys() & param_group})
            self.check_group(self.defaults | param_group)
        for key in self.shared_options if self.param_groups and isinstance(param_group, dict) else ():
            if param_group.setdefault(key, first := self.param_groups[0][key]) != first:
                raise ValueError(f"{type(self).__name__} has one {key} for all groups: give it to the optimizer")
        self._add_param_group(param_group)

    def complete_state(self, param: Tensor, state: dict[str, Any], group: Group) -> dict[str, Any]:
        """A parameter's saved state in this rule's form. Other packages count the steps in the group."""
        count = group.get("step", group.get("k"))
        return state if count is None or "step" not in self.counters else {"step": count} | state

    def check_loaded(self, param: Tensor, state: dict[str, Any], group: Group) -> None:
        """Refuse a parameter's saved state if it is not this rule's."""

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of a checkpoint. If it is refused, the optimizer is as it was."""
        # torch would cast the state to each parameter's dtype, rounding that of 16-bit weights. So the state is
        # taken out after the user's hooks have seen it, and put in before they look again.
        states: dict[Tensor, dict[str, Any]] = {}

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
        """Fill in the switches that older checkpoints lack. A missing number means another optimizer wrote it."""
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
    return [param for param in group["params"] if param.grad is not None]
