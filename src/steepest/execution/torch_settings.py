"""The process-wide settings that decide a run's numbers, fixed while it trains."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch

from steepest.execution.generators import borrowed_generators

# Generators and thread counts belong to the process, so two threads must take turns.
_TURN = threading.RLock()
EXACT = "ieee"  # This is fp32 that was asked for. "fp32" follows whatever the user's script has set.


@contextmanager
def torch_settings(device: torch.device, threads: int, precision: str = "fp32") -> Iterator[None]:
    """Set what training needs, and afterwards put back what the caller had."""
    with _TURN, ExitStack() as undo:
        if device.type == "cuda":
            undo.enter_context(torch.cuda.device(device))
            for flag, value in ("benchmark", False), ("deterministic", True):  # `cudnn.flags` would reset the rest.
                undo.callback(setattr, torch.backends.cudnn, flag, getattr(torch.backends.cudnn, flag))
                setattr(torch.backends.cudnn, flag, value)
        undo.callback(Arithmetic.current().adopt)  # A run too may change the arithmetic.
        if precision == "tf32":
            torch.set_float32_matmul_precision("high")
            torch.backends.mkldnn.matmul.fp32_precision = "ieee"  # type: ignore[attr-defined]
        elif precision == EXACT:
            Arithmetic.current()._replace(precisions=(EXACT,) * len(_backends())).adopt()
        undo.enter_context(borrowed_generators(device))
        undo.enter_context(torch.enable_grad())
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads)
        # A badly tuned run fills up with subnormal numbers, which many processors handle 10 to 100 times slower.
        undo.callback(torch.set_flush_denormal, bool(torch.tensor(1e-40, dtype=torch.float32) * 1 == 0))
        torch.set_flush_denormal(True)
        yield


class Arithmetic(NamedTuple):
    """The user's global choices of number format, which workers must follow."""

    default_dtype: torch.dtype
    deterministic: bool
    warn_only: bool
    precisions: tuple[str, ...]

    @classmethod
    def current(cls) -> "Arithmetic":
        """Return the choices that hold in this process now."""
        precisions = tuple(backend.fp32_precision for backend in _backends())
        determinism = (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        return cls(torch.get_default_dtype(), *determinism, precisions)

    def adopt(self) -> None:
        """Make these the choices of this process."""
        if self == (present := Arithmetic.current()):
            return
        torch.set_default_dtype(self.default_dtype)
        if (self.deterministic, self.warn_only) != (present.deterministic, present.warn_only):
            torch.use_deterministic_algorithms(self.deterministic, warn_only=self.warn_only)
        # The older switches first: reading one raises unless it agrees with the newer ones.
        on_gpu, on_cpu, convolutions = self.precisions[:3]
        torch.set_float32_matmul_precision("medium" if on_cpu == "bf16" else "high" if on_gpu == "tf32" else "highest")
        torch.backends.cudnn.allow_tf32 = convolutions == "tf32"
        for backend, precision in zip(_backends(), self.precisions, strict=True):
            backend.fp32_precision = precision


def _backends() -> list[Any]:
    backends: Any = torch.backends
    return [backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn]


def wait_for(device: torch.device) -> None:
    """Return once the device has done all that it was asked to, so that a clock can be read."""
    torch.get_device_module(device).synchronize()
