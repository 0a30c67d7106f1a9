"""What this machine has: devices, cores and memory."""

import os
import platform
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import loky
import torch

from steepest.errors import SteepestError
from steepest.memory import free_memory
from steepest.version import __version__

WORKER_BYTES = 500 * 2**20  # Python, torch and the kernels take this before any model.


def best_device() -> str:
    """Return the default device. Apple's GPU is not one, as small runs would wait in its one queue."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def parse_devices(names: str | torch.device | Sequence[str | torch.device]) -> list[torch.device]:
    """Return the devices of these names, which must be of one kind."""
    devices = []
    for name in [names] if isinstance(names, str | torch.device) else names:
        try:
            devices.append(torch.device(name))
        except (RuntimeError, TypeError) as error:
            raise SteepestError(f"{name!r} is not a device. Give cpu, cuda, cuda:1, mps or the like.") from error
    if len({device.type for device in devices}) != 1:
        raise SteepestError("A study's devices must be of one kind, since results depend on it.")
    return devices


def is_present(device: torch.device) -> bool:
    """Tell whether torch can use the device on this machine."""
    if device.type == "cpu":
        return True
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return getattr(accelerator, "type", None) == device.type and (device.index or 0) < torch.accelerator.device_count()


def default_workers(devices: list[torch.device], threads: int, job_bytes: int = 0) -> int:
    """Return as many as cores and memory allow, or one for each GPU: processes that share one slow each other."""
    if devices[0].type != "cpu":
        return len(devices)
    return max(1, min(loky.cpu_count() // threads, free_memory() // (WORKER_BYTES + job_bytes)))


def unusable_gpu() -> str | None:
    """Return a warning if this machine has an NVIDIA card that torch cannot use."""
    if torch.cuda.is_available() or not shutil.which("nvidia-smi") or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return None
    if torch.version.cuda is None:
        cause = "this build of torch is for CPUs only. Install a CUDA build from pytorch.org"
    else:
        cause = f"torch's CUDA {torch.version.cuda} finds no GPU that it can use. Check nvidia-smi"
    return f"This machine has an NVIDIA driver, but {cause}. Training on the CPU."


def environment(device: torch.device) -> dict[str, str]:
    """Return the versions and the hardware that a study records."""
    found = {
        "steepest": __version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "device": device.type,
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else _processor_name(),
    }
    if device.type == "cuda":
        found["memory"] = f"{torch.cuda.get_device_properties(device).total_memory >> 20} MiB"
    return found


def device_bytes(environment: dict[str, str]) -> int:
    """Return the memory of the GPU where the runs train, which need not be this machine's."""
    return int(environment.get("memory", "0").split()[0]) << 20


def _processor_name() -> str:
    with suppress(OSError, IndexError):
        return Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t: ")
    return platform.processor() or platform.machine()
