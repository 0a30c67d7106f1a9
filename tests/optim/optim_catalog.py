"""Every rule, every path that can run it, and small problems to put them through."""

import contextlib
import functools
import importlib.util
import os
from unittest import mock

import pytest
import torch
from torch import nn

from steepest import optim
from steepest.optim import matrix
from steepest.optim.engine import batches, cuda

CLASSES = {
    name: value
    for name, value in vars(optim).items()
    if isinstance(value, type) and issubclass(value, optim.BaseOptimizer) and not name.endswith("Optimizer")
}
RULES = CLASSES | {
    "momentum": functools.partial(optim.SGD, momentum=0.9, dampening=0.1),
    "nesterov": functools.partial(optim.SGD, momentum=0.9, nesterov=True),
    "amsgrad": functools.partial(optim.Adam, amsgrad=True),
    "amsbound": functools.partial(optim.AdaBound, amsbound=True),
    "aadam-revised": functools.partial(optim.AAdam, variant="revised"),
    # Seeded, and damped enough for its steps to stay small where the curvature is.
    "ESGD": functools.partial(optim.ESGD, seed=0, probe_every=3, damping=0.1),
    "SOAP": functools.partial(optim.SOAP, precondition_frequency=2),
    "KLSOAP": functools.partial(optim.KLSOAP, precondition_frequency=2),
    "Shampoo": functools.partial(optim.Shampoo, precondition_frequency=2, damping=1e-3),
    "cautious": functools.partial(optim.NAdamW, cautious=True),
}
MATRIX = [name for name, value in CLASSES.items() if issubclass(value, optim.MatrixOptimizer)]


def without_a_model(build, *args, **kwargs):
    """Let shapes and names decide the roles, even where a test keeps its tensors in a module."""
    with mock.patch.object(matrix, "models_holding", return_value=[]):
        return build(*args, **kwargs)


RULES |= {name: functools.partial(without_a_model, RULES[name]) for name in MATRIX}
WHOLE_TENSOR = ["Adafactor", "LAMB", "Prodigy", "MARS", "cautious", *MATRIX]
ELEMENTWISE = [name for name in RULES if name not in WHOLE_TENSOR]

needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is not installed")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
PATHS = ["fused", "foreach", pytest.param("triton", marks=needs_triton), pytest.param("cuda", marks=needs_gpu)]
SHAPES = [(4, 4), (5,), (3, 2, 2, 2), ()]


@contextlib.contextmanager
def on_path(path):
    """Gives the options that select a path. "triton" runs the CUDA kernels on the CPU, in Triton's interpreter."""
    with contextlib.ExitStack() as stack:
        if path == "triton":
            import triton.language as tl

            stack.enter_context(mock.patch.dict(os.environ, TRITON_INTERPRET="1"))
            stack.enter_context(mock.patch.dict(batches.LAUNCHERS, cpu=cuda.TritonLauncher))
            # Triton chooses between compiling and interpreting as it decorates a function: its own when it is imported,
            # and ours when they are built, perhaps for a real GPU.
            stack.enter_context(
                mock.patch.object(tl, "sum", lambda x, axis: tl.reduce(x, axis, tl.standard._sum_combine))
            )
            forget_triton_kernels()
            stack.callback(forget_triton_kernels)
        if path == "cuda":
            stack.enter_context(torch.device("cuda"))
        yield {"foreach": True} if path == "foreach" else {}
    if path in ("triton", "cuda"):
        usable, cuda.TritonLauncher.usable = cuda.TritonLauncher.usable, True
        assert usable, "Triton failed, and the tensor path stood in for it"


def forget_triton_kernels():
    cuda.build_kernel.cache_clear()
    cuda._kernel.cache_clear()


def noise(shape, seed, dtype=None):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype, device="cpu")
    return values.to(torch.get_default_device())


def make_params(shapes=SHAPES, dtype=None):
    return [nn.Parameter(noise(shape, seed, dtype)) for seed, shape in enumerate(shapes, 1000)]


def loss_of(params, step):
    """A smooth, positive loss whose minimum moves at every step."""
    exact = [param.to(torch.promote_types(param.dtype, torch.float32)) for param in params]
    errors = [(x - noise(x.shape, 100 * step + i, x.dtype)).abs().square() for i, x in enumerate(exact)]
    return sum((error + 0.1 * error.square()).sum() for error in errors) / 2


def backward(optimizer, loss, params):
    grads = torch.autograd.grad(loss, params, create_graph=getattr(optimizer, "needs_graph", False))
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    return loss


def train(optimizer, params, steps, start=0):
    """Take the steps, and give the parameters' values."""
    for step in range(start, start + steps):
        loss = backward(optimizer, loss_of(params, step), params)
        optimizer.step(lambda loss=loss: loss)
    return values(params)


def trajectory(build, steps=6, shapes=SHAPES, dtype=None, **options):
    params = make_params(shapes, dtype)
    return train(build(params, **options), params, steps)


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def values(params):
    return [param.detach().clone() for param in params]


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def assert_close(actual, expected, tolerance=2e-6):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_device=False)
