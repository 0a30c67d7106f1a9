"""What differs between the versions of torch. A training script's own may be as old as 2.4."""

import torch
from torch import Tensor

_get_frame_callback = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", None)
_MARKS_LISTS = torch.__version__ >= "2.5"


def may_be_compiling() -> bool:
    """Tell whether torch.compile may be watching this call. An old torch cannot rule that out."""
    return torch.compiler.is_dynamo_compiling() or _get_frame_callback is None or _get_frame_callback() is not None


def mark_written(tensors: list[Tensor]) -> None:
    """Let autograd notice that the tensors have changed, if it still needs their old values."""
    for some in [tensors] if _MARKS_LISTS else tensors:
        torch.autograd.graph.increment_version(some)


def matmul_precision(backend: str) -> str:
    """Name the precision of fp32 matrix products on "cuda" or "mkldnn". It is "ieee" if no bits are dropped."""
    precision = getattr(getattr(getattr(torch.backends, backend), "matmul", None), "fp32_precision", None)
    precision = precision or torch.get_float32_matmul_precision()
    return "ieee" if precision in ("none", "highest") else precision


def cpu_has_bf16() -> bool:
    """Tell whether the processor is known to have instructions for bf16 products."""
    return getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
