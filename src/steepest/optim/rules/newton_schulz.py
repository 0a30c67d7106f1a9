"""Moves a matrix's singular values towards 1, by matrix products alone."""

import torch
from torch import Tensor

from steepest.optim.engine.torch_versions import cpu_has_bf16, matmul_precision

QUINTIC = (3.4445, -4.775, 2.0315)
# Rows from which a CPU's bf16 products repay the conversions.
_BF16_ROWS = 128
# Steps taken on one Gram matrix. Its rounding errors grow twelvefold with each.
_GRAM_STEPS = 5


def orthogonalise(
    stack: Tensor, coefficients: tuple[float, ...] = QUINTIC, steps: int = 5, eps: float = 1e-7, scale: float = 1
) -> None:
    """In place, normalise each X of a stack, repeat X ← (a + bA + cA²)X, where A = XXᵀ, and multiply by `scale`.

    X is a matrix of its first axis and the rest.
    """
    matrices = stack.flatten(2)
    narrow = _prefers_bf16(matrices)
    # A CPU's batched products in bf16 are slower than its single ones.
    for source, target in zip(matrices, stack, strict=True) if narrow and stack.is_cpu else [(matrices, stack)]:
        x = source.div_(torch.linalg.vector_norm(source, dim=(-2, -1), keepdim=True).clamp_(min=eps))
        x = _iterate(x.bfloat16() if narrow else x, coefficients, steps)
        target.copy_(x.reshape(target.shape))
        if scale != 1:
            target.mul_(scale)


def _iterate(x: Tensor, coefficients: tuple[float, ...], steps: int) -> Tensor:
    short, long = sorted(x.shape[-2:])
    # An oblong matrix takes several steps on its small Gram matrix alone, which needs more precision than bf16 has.
    stride = _GRAM_STEPS if long >= 2 * short and _multiplies_precisely(x) else 1
    for done in range(0, steps, stride):
        x = _advance(x, coefficients, min(stride, steps - done))
    return x


def _advance(x: Tensor, coefficients: tuple[float, ...], steps: int) -> Tensor:
    a, b, c = coefficients
    addmm, tall = torch.addmm if x.ndim == 2 else torch.baddbmm, x.shape[-2] > x.shape[-1]
    gram = x.mT @ x if tall else x @ x.mT
    factor = addmm(gram, gram, gram, beta=b, alpha=c)
    if steps == 1:
        return addmm(x, x, factor, beta=a) if tall else addmm(x, factor, x, beta=a)
    shift = torch.eye(gram.shape[-1], dtype=x.dtype, device=x.device).mul_(a)
    product = factor.add_(shift)
    for _ in range(steps - 1):
        gram = factor @ gram @ factor
        factor = addmm(gram, gram, gram, beta=b, alpha=c).add_(shift)
        product = factor @ product
    return x @ product.mT if tall else product @ x


def _multiplies_precisely(x: Tensor) -> bool:
    """Accelerators, and CPUs after `torch.set_float32_matmul_precision`, may multiply fp32 with fewer bits."""
    if x.dtype == torch.float32 and x.is_cpu:
        return matmul_precision("mkldnn") == "ieee"
    return x.dtype == torch.float64


def _prefers_bf16(x: Tensor) -> bool:
    if x.dtype != torch.float32:
        return False
    if x.is_cuda:
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return x.is_cpu and min(x.shape[1:]) >= _BF16_ROWS and cpu_has_bf16()
