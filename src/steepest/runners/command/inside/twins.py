"""Second instances of the script's optimizer, whose steps leave no trace on the script."""

import copy
import random
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from steepest.optim.base import Group
from steepest.runners.command.inside.describing import parameters_of

SAMPLE_FROM = 2**24  # In a group with more weights, one tensor stands for all those of its shape.
_NOT_COPIED = "step", "state", "param_groups", "grad_scale", "found_inf"


def sample_groups(optimizer: Optimizer, lr: float) -> list[Group]:
    """Return copies of the optimizer's groups, at this learning rate, with few enough tensors to be cheap to step."""
    groups = []
    for group in optimizer.param_groups:
        params, by_shape = group["params"], defaultdict(list)
        places = [place for place, param in enumerate(params) if not nn.parameter.is_lazy(param)]
        if sum(params[place].numel() for place in places) > SAMPLE_FROM:
            for place in places:
                by_shape[params[place].shape, params[place].requires_grad].append(place)
            places = sorted(alike[len(alike) // 2] for alike in by_shape.values())
        names = [name for name in ("params", "param_names", "roles") if len(group.get(name, ())) == len(params)]
        groups.append(group | {"lr": lr} | {name: [group[name][place] for place in places] for name in names})
    return groups


def make_twin(optimizer: Optimizer, groups: list[Group]) -> Optimizer:
    """Return an instance of the optimizer's class for these groups, with copies of its state and none of its hooks."""
    twin = object.__new__(type(optimizer))
    shared: dict[int, Any] = {id(param): param for param in parameters_of(optimizer)} | {id(optimizer): twin}
    for name, value in vars(optimizer).items():
        if name.endswith("_hooks"):
            vars(twin)[name] = OrderedDict()
        elif name not in _NOT_COPIED:
            vars(twin)[name] = value
            with suppress(Exception):  # What cannot be copied, such as a process group, is shared.
                vars(twin)[name] = value if isinstance(value, nn.Module) else copy.deepcopy(value, shared)
    twin.param_groups = groups
    own = set(parameters_of(twin))
    state = {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor) or key in own}
    twin.state = defaultdict(dict, copy.deepcopy(state, shared))
    return twin


@contextmanager
def trial(optimizer: Optimizer, groups: list[Group]) -> Iterator[dict[Tensor, Tensor]]:
    """Let these groups be stepped, and then put back their weights, their gradients and the random generators.

    Inside, the gradients are free of a GradScaler's factor. Yields the first weights of those that have gradients.
    """
    params = [param for group in groups for param in group["params"]]
    weights = {param: param.detach().clone() for param in params}
    gradients = {param: param.grad for param in params if param.grad is not None}
    scale = vars(optimizer).get("grad_scale")
    for param, gradient in gradients.items():
        param.grad = gradient.detach().clone() if scale is None else gradient.detach() / scale.to(param.device)
    pythons, numpys = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng({param.device for param in params if param.is_cuda}):
            yield {param: weights[param] for param in gradients}
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
        with torch.no_grad():
            for param, weight in weights.items():
                param.copy_(weight)
                param.grad = gradients.get(param)


def length(tensor: Tensor) -> float:
    """Return a tensor's Euclidean norm, over all its shards."""
    norm = torch.linalg.vector_norm(tensor.detach().abs().float())
    return float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)
