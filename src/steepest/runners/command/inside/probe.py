"""Tries optimizers on the script's own weights and gradients, in steps that leave no trace on the script."""

import copy
import gc
import math
import random
import statistics
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from steepest.contenders.recipe import USUAL_RATE, is_only_adamw
from steepest.errors import SteepestError
from steepest.optim import MatrixOptimizer
from steepest.optim.base import Group
from steepest.optim.roles import models_holding
from steepest.runners.command.inside.protocol import Swap
from steepest.runners.command.inside.steps import ContenderStep, build_step, parameters_of

SETTLING_STEPS = 30  # A momentum of 0.9 has forgotten its start by then.
SHORT_MEMORY = 0.9  # It stands in for β₂, so that a rectified start, such as RAdam's, is over too.
AGREEING_UPDATES, MOST_CHECKS, TOLERANCE = 3, 50, 0.01
SAMPLE_FROM = 2**24  # In a group with more weights, one tensor stands for all those of its shape.
_NOT_COPIED = "step", "state", "param_groups", "grad_scale", "found_inf"


class Probe:
    """Makes trial steps with copies of one of the script's optimizers. They need finite gradients.

    Args:
        optimizer: The script's optimizer.
        rate: Its learning rate, which is 0 if its schedule starts there.
    """

    def __init__(self, optimizer: Optimizer, rate: float) -> None:
        self.optimizer, self.rate = optimizer, rate or USUAL_RATE
        self.arguments: tuple[Any, ...] = ()  # Those of a trial `step`: a closure that returns the loss, or none.
        self.checks = 0
        self._agreed: Counter[Tensor] = Counter()
        self._direct: Optimizer | None = None
        self._as_contender: ContenderStep | None = None

    def try_out(self, swap: Swap) -> dict[str, Any]:
        """Return what a contender does on this model, or the script's own optimizer if the swap has no factory.

        The keys are "unfit", with the reason, or else "ignores_rate", "is_only_adamw" and "multiplier". The last is the
        factor on the swap's `lr` for each unit of the script's learning rate, for updates of the same size.
        """
        try:
            groups = [dict(group) for group in self.optimizer.param_groups]
            contender = getattr(build_step(swap, _copy_optimizer(self.optimizer, groups)), "contender", None)
            if isinstance(contender, MatrixOptimizer) and _is_flattened(self.optimizer):
                return {"unfit": "it needs whole matrices, and the script gives its optimizer flattened weights"}
            sizes = self._update_sizes(swap, self.rate)
            is_rounded_away = not any(sizes.values()) and all(param.element_size() < 4 for param in sizes)
            ignores_rate = not is_rounded_away and sizes == self._update_sizes(swap, 3 * self.rate)
        except SteepestError as error:
            return {"unfit": str(error)}
        except Exception as error:  # Each optimizer refuses in its own way, and the reason is shown.
            return {"unfit": f"its step in this script raised {type(error).__name__}: {error}"}
        sets_own_size = contender is None or "d0" in contender.param_groups[0]  # Prodigy's `lr` is not a size.
        multiplier = None if sets_own_size else self._multiplier(sizes)
        return {"ignores_rate": ignores_rate, "is_only_adamw": is_only_adamw(contender), "multiplier": multiplier}

    @cached_property
    def own_sizes(self) -> dict[Tensor, float]:
        """How far the script's own optimizer moves each tensor in a step."""
        try:
            return self._update_sizes(Swap(), self.rate)
        except Exception:  # Not every class can be copied. The search then starts at a usual learning rate.
            return {}

    def _multiplier(self, sizes: dict[Tensor, float]) -> float | None:
        ratios = {param: own / sizes[param] for param, own in self.own_sizes.items() if sizes[param] > 0}
        ratios = {param: ratio for param, ratio in ratios.items() if 0 < ratio < math.inf}
        of_matrices = [ratio for param, ratio in ratios.items() if param.ndim > 1] or list(ratios.values())
        return statistics.median_low(of_matrices) / self.rate if ratios else None

    def _update_sizes(self, swap: Swap, rate: float) -> dict[Tensor, float]:
        """Return how far each tensor moves in a step once the optimizer has settled, where the script has `rate`.

        A first step misleads: Adam's is four times as long as its later ones, since training's gradients are mostly
        noise, which momentum averages away. So each step here gets the real gradients with random signs.
        """
        groups = [group | {"weight_decay": 0.0} for group in _sample_groups(self.optimizer, rate)]
        with _restoring(self.optimizer, groups) as weights:
            optimizer = _copy_optimizer(self.optimizer, groups)
            swap = Swap() if swap.factory is None else replace(swap, own_rate=self.rate, scales=())
            step = build_step(swap, optimizer)
            for group in getattr(step, "contender", optimizer).param_groups:
                if len(betas := list(group.get("betas") or ())) > 1:
                    group["betas"] = (betas[0], min(betas[1], SHORT_MEMORY), *betas[2:])
            gradients, generator = _first_gradients(list(weights)), torch.Generator()
            for _ in range(SETTLING_STEPS):
                before = {param: param.detach().clone() for param in weights}
                for param, gradient in gradients.items():
                    signs = 2 * torch.randint(2, gradient.shape, generator=generator, dtype=torch.int8) - 1
                    _gradient_values(param).copy_(gradient * signs.to(gradient.device))
                step(*self.arguments)
            return {param: _norm(param - weight) for param, weight in before.items()}

    @property
    def is_done(self) -> bool:
        """Whether `check_step` has seen enough steps."""
        return self.checks >= MOST_CHECKS or max(self._agreed.values(), default=0) >= AGREEING_UPDATES

    def check_step(self) -> bool:
        """Tell whether the script's own class takes this step alike when it is stepped as a contender is.

        It does not where a library moves parameters or groups in and out of the optimizer, as DeepSpeed's ZeRO does.
        """
        self.checks += 1
        try:
            expected = self._updates(self._step_directly)
        except Exception:  # Not every class can be copied, and that says nothing against replacing it.
            self.checks = MOST_CHECKS
            return True
        try:
            found = self._updates(self._step_as_contender)
        except Exception:
            return False
        self._agreed.update(param for param, update in expected.items() if _norm(update) > 0)
        return not any(_norm(found[param] - update) > TOLERANCE * _norm(update) for param, update in expected.items())

    def _updates(self, step: Callable[[list[Group]], None]) -> dict[Tensor, Tensor]:
        groups = _sample_groups(self.optimizer, self.rate)
        with _restoring(self.optimizer, groups) as weights:
            step(groups)
            return {param: param.detach() - weight for param, weight in weights.items()}

    def _step_directly(self, groups: list[Group]) -> None:
        if self._direct is None:
            self._direct = _copy_optimizer(self.optimizer, groups)
        self._direct.param_groups = groups
        type(self._direct).step(self._direct, *self.arguments)

    def _step_as_contender(self, groups: list[Group]) -> None:
        def own_class(bare_groups: list[Group]) -> Optimizer:
            filled = [group for group in _sample_groups(self.optimizer, self.rate) if group["params"]]
            return _copy_optimizer(unstepped, [group | bare for group, bare in zip(filled, bare_groups, strict=True)])

        if (step := self._as_contender) is None:
            unstepped, outer = _copy_optimizer(self.optimizer, groups), _copy_optimizer(self.optimizer, groups)
            step = self._as_contender = ContenderStep(outer, own_class, {}, self.rate, has_own_decay=True)
        step.optimizer.param_groups = groups
        # A contender keeps its own momentum and decay, but this one must have the script's.
        for (index, _), group in zip(step.links, step.contender.param_groups, strict=True):
            options = groups[index] | {"params": group["params"]}
            group.clear()
            group.update(options)
        step(*self.arguments)


def _sample_groups(optimizer: Optimizer, lr: float) -> list[Group]:
    """Return copies of the optimizer's groups, at this learning rate, with few enough tensors to be cheap to step."""
    groups = []
    for group in optimizer.param_groups:
        params, by_shape = group["params"], defaultdict(list)
        indices = [index for index, param in enumerate(params) if not nn.parameter.is_lazy(param)]
        if sum(params[index].numel() for index in indices) > SAMPLE_FROM:
            for index in indices:
                by_shape[params[index].shape, params[index].requires_grad].append(index)
            indices = sorted(alike[len(alike) // 2] for alike in by_shape.values())
        names = [name for name in ("params", "param_names", "roles") if len(group.get(name, ())) == len(params)]
        groups.append(group | {"lr": lr} | {name: [group[name][index] for index in indices] for name in names})
    return groups


def _copy_optimizer(optimizer: Optimizer, groups: list[Group]) -> Optimizer:
    """Return an instance of the optimizer's class for these groups, with copies of its state and none of its hooks."""
    clone = object.__new__(type(optimizer))
    shared: dict[int, Any] = {id(param): param for param in parameters_of(optimizer)} | {id(optimizer): clone}
    for name, value in vars(optimizer).items():
        if name.endswith("_hooks"):
            vars(clone)[name] = OrderedDict()
        elif name not in _NOT_COPIED:
            vars(clone)[name] = value
            with suppress(Exception):  # What cannot be copied, such as a process group, is shared.
                vars(clone)[name] = value if isinstance(value, nn.Module) else copy.deepcopy(value, shared)
    clone.param_groups = groups
    own = set(parameters_of(clone))
    state = {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor) or key in own}
    clone.state = defaultdict(dict, copy.deepcopy(state, shared))
    return clone


@contextmanager
def _restoring(optimizer: Optimizer, groups: list[Group]) -> Iterator[dict[Tensor, Tensor]]:
    """Let these groups be stepped, and then put back their weights, their gradients and the random generators.

    Inside, the gradients are free of a GradScaler's factor. Yields the first weights of those that have gradients.
    """
    params = [param for group in groups for param in group["params"]]
    weights = {param: param.detach().clone() for param in params}
    gradients = {param: param.grad for param in params if param.grad is not None}
    scale = vars(optimizer).get("grad_scale")
    for param, gradient in gradients.items():
        param.grad = gradient.detach().clone() if scale is None else gradient.detach() / scale.to(param.device)
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng({param.device for param in params if param.is_cuda}):
            yield {param: weights[param] for param in gradients}
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        with torch.no_grad():
            for param, weight in weights.items():
                param.copy_(weight)
                param.grad = gradients.get(param)


def two_digits(number: float) -> float:
    """Round a measured number, so that it reads well and is the same on every machine."""
    return float(f"{number:.2g}")


def local_shard(tensor: Tensor) -> Tensor:
    """Return this process's shard of a tensor, or the whole of one that is not sharded."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _norm(tensor: Tensor) -> float:
    """Return a tensor's Euclidean norm, over all its shards."""
    norm = torch.linalg.vector_norm(tensor.detach().abs().float())
    return float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)


def _gradient_values(param: Tensor) -> Tensor:
    """Return the numbers that this process holds of a parameter's gradient."""
    assert param.grad is not None
    return param.grad._values() if param.grad.is_sparse else local_shard(param.grad)


def _first_gradients(params: list[Tensor]) -> dict[Tensor, Tensor]:
    """Copy the gradients. A layer behind one that starts at zero has none yet, and is given one of the others' size."""
    gradients = {param: _gradient_values(param).clone() for param in params}
    sizes = [_norm(gradient) / math.sqrt(gradient.numel()) for gradient in gradients.values() if gradient.any()]
    usual = statistics.median(sizes or [1e-3])
    return {param: gradient if gradient.any() else gradient.fill_(usual) for param, gradient in gradients.items()}


def _is_flattened(optimizer: Optimizer) -> bool:
    """Tell whether the optimizer has only vectors that no module holds, though some module trains a matrix."""
    params = parameters_of(optimizer)
    if any(nn.parameter.is_lazy(param) or param.ndim > 1 for param in params) or models_holding(params):
        return False
    return any(type(item) is nn.Parameter and item.ndim > 1 and item.requires_grad for item in gc.get_objects())
