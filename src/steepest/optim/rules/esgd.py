"""Equilibrated SGD, which scales each element by the norm of its row of the Hessian."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from steepest.optim.arguments import NOT_NEGATIVE, Group, Options, Params, Range, Unpack, defaults_from
from steepest.optim.base import average_over_processes, is_blank_step, with_gradients, world_size
from steepest.optim.elementwise import ElementwiseOptimizer
from steepest.optim.engine import layout
from steepest.optim.ops import Value, maximum, sqrt, where
from steepest.optim.wholetensor import buffer


class ESGD(ElementwiseOptimizer):
    """Equilibrated SGD (Dauphin, de Vries and Bengio, 2015).

        on the first step and every `probe_every` after:  z ~ N(0, I),  D ← D + (Hz)²,  k ← k + 1
        θ ← θ − ηg/(√(D/k) + damping)

    The Hessian-vector product needs gradients that can be differentiated again:

        loss.backward(create_graph=optimizer.needs_graph)

    z comes from `seed`, by default `torch.initial_seed()`, and never from the global random stream. A parameter whose
    first gradient comes between probes waits one step, for a probe of its own.

    DistributedDataParallel cannot reduce such gradients. When `needs_graph` is true, run the forward and backward
    passes under its `no_sync()`: that step averages the gradients and the product over all processes itself. Pass
    `synchronize=False` if the processes train separate models.

    Args:
        params: The parameters, or parameter groups.
        lr, weight_decay: The learning rate η and the weight decay λ.
        damping: As in the equations.
        probe_every: The steps between Hessian-vector products.
        seed: The seed of the noise.
        synchronize: Whether the processes of torch.distributed train one model.
        decoupled_weight_decay: True shrinks the weights as AdamW does. False adds λθ to the gradient.
        **options: Such as `maximize` and `foreach`; see `BaseOptimizer`.
    """

    counters: ClassVar = {"step": 0.0, "probes": 0.0}
    recordable = False
    shared_options = ("probe_every", "seed", "synchronize")
    # GradScaler then leaves the gradients scaled and tells us the scale, which the product has too.
    _step_supports_amp_scaling = True
    allowed_values: ClassVar = {"damping": NOT_NEGATIVE, "probe_every": Range(1)}

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1e-2,
        damping: float = 1e-4,
        weight_decay: float = 0,
        *,
        probe_every: int = 20,
        seed: int | None = None,
        synchronize: bool = True,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        seed = torch.initial_seed() if seed is None else seed
        super().__init__(params, defaults_from(locals()) | {"until_probe": 0}, **options)

    @property
    def needs_graph(self) -> bool:
        """Whether the coming step needs gradients from `backward(create_graph=True)`."""
        return self.param_groups[0]["until_probe"] <= 0

    @staticmethod
    def update(p: Value, g: Value, s: Any, h: Any) -> Value:
        rate = where(s.probes > 0, h.lr, 0)
        return p - rate * g / (sqrt(s.curvature / maximum(s.probes, 1)) + h.damping)

    def step_groups(self, loss: Any) -> None:
        first = self.param_groups[0]
        members = [(param, group) for group in self.param_groups for param in with_gradients(group)]
        if not members:
            return
        if is_blank_step(self) and not any(layout.dense_gradient(param).requires_grad for param, _ in members):
            super().step_groups(loss)
            return
        shared = self.needs_graph and first["synchronize"] and world_size() > 1
        found_inf = getattr(self, "found_inf", None)
        if found_inf is not None and (average_over_processes(found_inf) if shared else found_inf):
            return
        scale = getattr(self, "grad_scale", None)
        if self.needs_graph:
            if found_inf is not None and scale is None:
                raise RuntimeError("ESGD must know the loss scale: do not call GradScaler.unscale_ before its step")
            self._probe(members, 1.0 if scale is None else float(scale), shared)
            first["until_probe"] = first["probe_every"]
        if scale is not None or shared:
            for param, _ in members:
                grad = layout.dense_gradient(param).detach() / (1 if scale is None else scale)
                param.grad = average_over_processes(grad) if shared else grad
        super().step_groups(loss)
        unprobed = any(not self.state[param]["probes"] for param, _ in members)
        first["until_probe"] = 0 if unprobed else first["until_probe"] - 1

    def _probe(self, members: list[tuple[Tensor, Group]], scale: float, shared: bool) -> None:
        first = self.param_groups[0]
        params = [param for param, _ in members]
        # Scrambled, or z would repeat the numbers that initialised the model under the same seed.
        generator = torch.Generator().manual_seed(first["seed"] ^ 0x5E5D_9E37)
        directions = [_normal_like(param, generator) for param in params]
        if shared:
            for direction in directions:
                torch.distributed.broadcast(direction, 0)
        products = _hessian_products(params, directions)
        for (param, group), direction, product in zip(members, directions, products, strict=True):
            product = product.to(layout.state_dtype(param)) / (-scale if group["maximize"] else scale)
            if shared:
                product = average_over_processes(product)
            if not group["decoupled_weight_decay"]:
                product.add_(direction, alpha=float(group["weight_decay"]))
            state = self.state[param]
            layout.as_real(buffer(state, "curvature", product)).add_(layout.as_real(product).square())
            state["probes"] = state.get("probes", 0) + 1
        # The next seed is drawn too, so that a checkpoint holds all of the generator's state in one number.
        first["seed"] = int(torch.randint(2**62, (), generator=generator, device="cpu"))


def _normal_like(param: Tensor, generator: torch.Generator) -> Tensor:
    direction = torch.empty(param.shape, dtype=param.dtype, device="cpu")
    layout.as_real(direction).normal_(generator=generator)
    return direction.to(param.device)


def _hessian_products(params: list[Tensor], directions: list[Tensor]) -> list[Tensor]:
    with torch.enable_grad():
        pairs = [
            (grad, z)
            for grad, z in zip(map(layout.dense_gradient, params), directions, strict=True)
            if grad.requires_grad
        ]
    if not pairs:
        raise RuntimeError("ESGD needs a graph for this step: call loss.backward(create_graph=optimizer.needs_graph)")
    grads, vectors = zip(*pairs, strict=True)
    products = torch.autograd.grad(grads, params, vectors, materialize_grads=True)
    return [product.detach().to_dense() for product in products]
