"""Muon, which orthogonalises the momentum of hidden matrices and leaves the rest to AdamW."""

import math
import re
from typing import Any, ClassVar

from torch import Tensor, nn

from steepest.optim.arguments import Group, Params, Unpack, defaults_from
from steepest.optim.engine.bundles import Bundle
from steepest.optim.engine.stacks import Stack
from steepest.optim.groups import split_groups
from steepest.optim.matrix import MatrixOptimizer, MatrixOptions
from steepest.optim.ops import Value, average
from steepest.optim.rules.newton_schulz import QUINTIC, orthogonalise

_SECOND_GROUP = re.compile(r"(embed\w*|(\b|_)(emb|token)|\b(wte|wpe|head|lm_head|classifier))(\.weight)?$", re.I)
_LR_SCALES = {
    None: lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}
_LR_SCALES["original"] = _LR_SCALES[None]


class Muon(MatrixOptimizer):
    """Muon (Jordan et al., 2024) for a whole model. On matrices it has `torch.optim.Muon`'s arguments and defaults.

        b ← μb + (1 − μ)g,  U = (1 − μ)g + μb made nearly orthogonal by Newton–Schulz steps
        θ ← (1 − ηλ)θ − η·scale·U

    The scale is √max(1, rows/columns). With `adjust_lr_fn="spectral_unclamped"` it is √(rows/columns), and with
    `"match_rms_adamw"` 0.2·√max(rows, columns), which makes the step as long as AdamW's. A convolution's kernel
    counts as a matrix of (outputs, the rest).

    Embeddings, output layers and vectors take AdamW's step, and a group's own `betas` and `eps` reach that part.
    For example, `Muon(model, lr=1e-3, adjust_lr_fn="match_rms_adamw")`; its `choice()` shows which tensors get which.

    Args:
        params: A model, or parameters or groups as for torch.optim.
        lr, weight_decay, eps: The learning rate η, the weight decay λ and a floor under each matrix's norm.
        momentum: The momentum μ.
        nesterov: Whether the momentum is Nesterov's.
        ns_coefficients: The coefficients of the Newton–Schulz polynomial.
        ns_steps: The number of Newton–Schulz steps.
        adjust_lr_fn: How the step is scaled with a matrix's shape, as above.
        adamw_lr_ratio, adamw_betas, adamw_eps: The AdamW part's learning rate as a multiple of `lr`, and its betas and
            eps.
        **options: `model`, `roles` and `graph`, as in `MatrixOptimizer`, and those of `BaseOptimizer`.
    """

    matrix_counters: ClassVar = {}
    matrix_state = "momentum_buffer"
    allowed_values: ClassVar = {"adjust_lr_fn": list(_LR_SCALES)}

    def __init__(
        self,
        params: Params | nn.Module,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = QUINTIC,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        adamw_lr_ratio: float = 1.0,
        adamw_betas: tuple[float, float] = (0.9, 0.95),
        adamw_eps: float = 1e-8,
        **options: Unpack[MatrixOptions],
    ) -> None:
        super().__init__(params, defaults_from(locals()) | {"use_muon": None}, **options)

    @staticmethod
    def groups_of(model: nn.Module) -> list[Group]:
        """The weights are split as in release 0.1, whose checkpoints go by position. The split decides no rule."""
        layers = [module for module in model.modules() if isinstance(module, nn.Linear | nn.modules.conv._ConvNd)]
        tables = [module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
        second = {param for module in tables + layers[-1:] for param in module.parameters()}
        second |= {param for name, param in model.named_parameters() if _SECOND_GROUP.search(name)}
        return split_groups(model, lambda weights: [[p for p in weights if (p in second) == x] for x in (False, True)])

    def step_matrices(self, bundle: Bundle, group: Group) -> None:
        bundle.run(take_momentum, group)
        iteration = (tuple(map(float, group["ns_coefficients"])), group["ns_steps"], float(group["eps"]))
        bundle.on_stacks(group, _orthogonalise, iteration, group["adjust_lr_fn"])
        self.descend_along_work(bundle, group, group["lr"])

    def complete_group(self, saved: Group) -> Group:
        # torch.optim.Muon's checkpoints have no AdamW part.
        ours = {key: value for key, value in self.defaults.items() if key.startswith("adamw_")}
        return super().complete_group(ours | saved)


def take_momentum(p: Value, g: Value, s: Any, h: Any) -> None:
    """Update the momentum, and put it or its Nesterov form in `s.work`. This is a pass for `Bundle.run`."""
    s.momentum_buffer = average(s.momentum_buffer, g, h.momentum)
    s.work = average(s.momentum_buffer, g, h.momentum) if h.get("nesterov") else s.momentum_buffer


def _orthogonalise(stack: Stack, iteration: tuple[Any, int, float], scaling: str | None) -> None:
    orthogonalise(stack.work, *iteration, scale=_LR_SCALES[scaling](stack.shape[0], stack.shape[1:].numel()))
