"""Tries optimizers on the script's own weights and gradients: whether they can step, and how far they move."""

import gc
import math
import statistics
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from steepest.contenders.recipe import is_only_adamw
from steepest.errors import SteepestError
from steepest.optim import MatrixOptimizer
from steepest.optim.base import Group
from steepest.optim.roles import models_holding
from steepest.runners.command.inside.describing import ScriptOptimizer, local_part, parameters_of
from steepest.runners.command.inside.protocol import Swap
from steepest.runners.command.inside.standin import StandIn
from steepest.runners.command.inside.swapping import build_rule, stand_in_of
from steepest.runners.command.inside.twins import length, make_twin, sample_groups, trial

SETTLING_STEPS = 30  # A momentum of 0.9 has forgotten its start by then.
SHORT_MEMORY = 0.9  # It stands in for β₂, so that a rectified start, such as RAdam's, is over too.
AGREEING_UPDATES, MOST_CHECKS, TOLERANCE = 3, 50, 0.01
USUAL_RATE = 1e-3  # It stands for the script's learning rate if that starts at zero.


class Probe:
    """Trials for one of the script's optimizers. Each needs finite gradients, and changes nothing.

    `arguments` are those of the script's call of `step`: a closure that returns its loss, or none.
    """

    def __init__(self, own: ScriptOptimizer) -> None:
        self.optimizer, self.rate = own.optimizer, own.rate or USUAL_RATE
        self.own_sizes: dict[Tensor, float] | None = None
        self.direct: Optimizer | None = None
        self.stand_in: StandIn | None = None
        self.agreed: Counter[Tensor] = Counter()
        self.checks = 0

    def try_out(self, swap: Swap, arguments: tuple[Any, ...]) -> dict[str, Any]:
        """Return what a contender does on this model, or the script's own optimizer if the swap has no factory.

        The keys are "unfit", with the reason, or else "is_deaf", "is_only_adamw" and "multiplier". The last is the
        factor on the swap's `lr` for each unit of the script's learning rate, for updates of the same size.
        """
        try:
            contender = self._inspect(swap)
            sizes = self._sizes(swap, arguments)
            is_rounded_away = not any(sizes.values()) and all(param.element_size() < 4 for param in sizes)
            is_deaf = not is_rounded_away and sizes == self._sizes(swap, arguments, factor=3)
        except SteepestError as error:
            return {"unfit": str(error)}
        except Exception as error:  # Each optimizer refuses in its own way, and the reason is shown.
            return {"unfit": f"its step in this script raised {type(error).__name__}: {error}"}
        sets_own_size = contender is None or "d0" in contender.param_groups[0]  # Prodigy's `lr` is not a size.
        multiplier = None if sets_own_size else self._multiplier(sizes, arguments)
        return {"is_deaf": is_deaf, "is_only_adamw": is_only_adamw(contender), "multiplier": multiplier}

    def _inspect(self, swap: Swap) -> Any:
        """Build the contender for all the script's parameters, without stepping it."""
        groups = [dict(group) for group in self.optimizer.param_groups]
        stand_in = stand_in_of(build_rule(swap, make_twin(self.optimizer, groups)))
        if stand_in and isinstance(stand_in.contender, MatrixOptimizer) and _is_flattened(self.optimizer):
            raise SteepestError("it needs whole matrices, and the script gives its optimizer flattened weights")
        return stand_in and stand_in.contender

    def _multiplier(self, sizes: dict[Tensor, float], arguments: tuple[Any, ...]) -> float | None:
        if self.own_sizes is None:
            try:
                self.own_sizes = self._sizes(Swap(), arguments)
            except Exception:  # Not every class can be copied. The search then starts at a usual learning rate.
                self.own_sizes = {}
        ratios = {param: own / sizes[param] for param, own in self.own_sizes.items() if sizes[param] > 0}
        ratios = {param: ratio for param, ratio in ratios.items() if 0 < ratio < math.inf}
        of_matrices = [ratio for param, ratio in ratios.items() if param.ndim > 1] or list(ratios.values())
        return statistics.median_low(of_matrices) / self.rate if ratios else None

    def _sizes(self, swap: Swap, arguments: tuple[Any, ...], factor: float = 1.0) -> dict[Tensor, float]:
        """Return how far each tensor moves in a step once the optimizer has settled, at `factor` times its rate.

        A first step misleads: Adam's is four times as long as its later ones, since training's gradients are mostly
        noise, which momentum averages away. So each step here gets the real gradients with random signs.
        """
        groups = [group | {"weight_decay": 0.0} for group in sample_groups(self.optimizer, self.rate * factor)]
        with trial(self.optimizer, groups) as weights:
            twin = make_twin(self.optimizer, groups)
            swap = Swap() if swap.factory is None else replace(swap, own_rate=self.rate, scales=())
            rule = build_rule(swap, twin)
            for group in (stand_in.contender if (stand_in := stand_in_of(rule)) else twin).param_groups:
                _shorten_memory(group)
            gradients, generator = _first_gradients(list(weights)), torch.Generator()
            for _ in range(SETTLING_STEPS):
                before = {param: param.detach().clone() for param in weights}
                for param, gradient in gradients.items():
                    signs = 2 * torch.randint(2, gradient.shape, generator=generator, dtype=torch.int8) - 1
                    _values(param).copy_(gradient * signs.to(gradient.device))
                rule(*arguments)
            return {param: length(param - weight) for param, weight in before.items()}

    @property
    def is_checked(self) -> bool:
        """Whether `follows` has seen enough steps."""
        return self.checks >= MOST_CHECKS or max(self.agreed.values(), default=0) >= AGREEING_UPDATES

    def follows(self, arguments: tuple[Any, ...]) -> bool:
        """Tell whether the script's own class takes this step alike when it is stepped as a contender is.

        It does not where a library moves parameters or groups in and out of the optimizer, as DeepSpeed's ZeRO does.
        """
        self.checks += 1
        try:
            expected = self._update(self._step_directly, arguments)
        except Exception:  # Not every class can be copied, and that says nothing against replacing it.
            self.checks = MOST_CHECKS
            return True
        try:
            found = self._update(self._step_as_contender, arguments)
        except Exception:
            return False
        self.agreed.update(param for param, update in expected.items() if length(update) > 0)
        return not any(length(found[param] - update) > TOLERANCE * length(update) for param, update in expected.items())

    def _update(self, step: Callable[..., None], arguments: tuple[Any, ...]) -> dict[Tensor, Tensor]:
        groups = sample_groups(self.optimizer, self.rate)
        with trial(self.optimizer, groups) as weights:
            step(groups, arguments)
            return {param: param.detach() - weight for param, weight in weights.items()}

    def _step_directly(self, groups: list[Group], arguments: tuple[Any, ...]) -> None:
        if self.direct is None:
            self.direct = make_twin(self.optimizer, groups)
        self.direct.param_groups = groups
        type(self.direct).step(self.direct, *arguments)

    def _step_as_contender(self, groups: list[Group], arguments: tuple[Any, ...]) -> None:
        if self.stand_in is None:
            own_class = partial(self._own_class, make_twin(self.optimizer, groups))
            self.stand_in = StandIn(make_twin(self.optimizer, groups), own_class, {}, self.rate, has_own_decay=True)
        self.stand_in.optimizer.param_groups = groups
        # A contender keeps its own momentum and decay, but this one must have the script's.
        for link, group in zip(self.stand_in.links, self.stand_in.contender.param_groups, strict=True):
            options = groups[link.source] | {"params": group["params"]}
            group.clear()
            group.update(options)
        self.stand_in.step(*arguments)

    def _own_class(self, unstepped: Optimizer, bare_groups: list[Group]) -> Optimizer:
        groups = [group for group in sample_groups(self.optimizer, self.rate) if group["params"]]
        return make_twin(unstepped, [group | bare for group, bare in zip(groups, bare_groups, strict=True)])


def _values(param: Tensor) -> Tensor:
    """Return the numbers that this process holds of a parameter's gradient."""
    assert param.grad is not None
    return param.grad._values() if param.grad.is_sparse else local_part(param.grad)


def _first_gradients(params: list[Tensor]) -> dict[Tensor, Tensor]:
    """A layer behind one that starts at zero has no gradient yet, and is given one of the others' size."""
    gradients = {param: _values(param).clone() for param in params}
    sizes = [length(gradient) / math.sqrt(gradient.numel()) for gradient in gradients.values() if gradient.any()]
    usual = statistics.median(sizes or [USUAL_RATE])
    return {param: gradient if gradient.any() else gradient.fill_(usual) for param, gradient in gradients.items()}


def _shorten_memory(group: Group) -> None:
    if len(betas := list(group.get("betas") or ())) > 1:
        group["betas"] = (betas[0], min(betas[1], SHORT_MEMORY), *betas[2:])


def _is_flattened(optimizer: Optimizer) -> bool:
    """Tell whether the optimizer has only vectors that no module holds, though some module trains a matrix."""
    params = parameters_of(optimizer)
    if any(nn.parameter.is_lazy(param) or param.ndim > 1 for param in params) or models_holding(params):
        return False
    return any(type(item) is nn.Parameter and item.ndim > 1 and item.requires_grad for item in gc.get_objects())
