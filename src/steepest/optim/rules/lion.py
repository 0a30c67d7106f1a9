"""Lion, which steps by the sign of a momentum."""

from typing import Any

from torch import Tensor

from steepest.optim.arguments import Options, Params, Unpack, defaults_from
from steepest.optim.elementwise import ElementwiseOptimizer
from steepest.optim.ops import Value, average, sign


class Lion(ElementwiseOptimizer):
    """Lion (Chen et al., 2023). Use a learning rate 3 to 10 times below AdamW's, and as much more weight decay.

        θ ← θ − η·sign(β₁m + (1 − β₁)g)
        m ← β₂m + (1 − β₂)g

    Args:
        params: The parameters, or parameter groups.
        lr, betas, weight_decay: The learning rate η, (β₁, β₂) and the weight decay λ.
        decoupled_weight_decay: True shrinks the weights as AdamW does. False adds λθ to the gradient.
        **options: Such as `maximize` and `foreach`; see `BaseOptimizer`.
    """

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0,
        *,
        decoupled_weight_decay: bool = True,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, defaults_from(locals()), **options)

    @staticmethod
    def update(p: Value, g: Value, s: Any, h: Any) -> Value:
        direction = sign(average(s.exp_avg, g, h.betas[0]))
        s.exp_avg = average(s.exp_avg, g, h.betas[1])
        return p - h.lr * direction
