"""Where and how a call's runs train."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch

from steepest.errors import SteepestError, require_count, unknown
from steepest.execution import devices
from steepest.execution.executor import Executor
from steepest.execution.torch_settings import EXACT
from steepest.execution.workers import LocalWorkers

if TYPE_CHECKING:
    from steepest.execution.slurm import SlurmQueue

PRECISIONS = ("fp32", "tf32", "bf16", "fp16")
_DECISIVE = "steepest", "torch", "device", "precision"


@dataclass(frozen=True)
class Site:
    """The device, precision and workers of a call. Get one from `open_site`, and close it."""

    device: torch.device  # What is trained in this process goes there.
    threads: int
    precision: str
    fast: bool
    executor: Executor | None
    is_asked_for: bool  # The user wants the executor, whether or not it would save time.
    environment: dict[str, str]  # The versions and hardware where the runs train.
    has_default_threads: bool
    has_default_device: bool
    has_default_precision: bool
    compile: bool
    slurm: "SlurmQueue | None" = None  # It takes every run of a Command, in place of an executor.

    @property
    def identity(self) -> list[str]:
        """What of the environment decides a run's result."""
        # The default threads follow the workers and the machine, which do not count. They change only the rounding.
        keys = _DECISIVE if self.has_default_threads else (*_DECISIVE, "threads")
        return [self.environment[key] for key in keys] + (["compiled"] if self.compile else [])

    @property
    def can_train_here(self) -> bool:
        """False on a cluster's login node, which lacks the workers' kind of device."""
        return self.slurm is None and self.environment["device"] == self.device.type

    @property
    def could_take_tf32(self) -> bool:
        """Whether the runs are on a GPU in full fp32, only because nobody has chosen a precision."""
        is_exact = torch.backends.cuda.matmul.fp32_precision != "tf32"
        return self.has_default_precision and self.environment["device"] == "cuda" and is_exact

    def in_tf32(self) -> "Site":
        """Return the same site with tf32 for matrix products."""
        return replace(self, precision="tf32", environment=self.environment | {"precision": "tf32"})

    def one_at_a_time(self) -> "Site":
        """Return the site for a runner that uses workers only if asked. A lone run gets all of torch's threads."""
        is_alone = not self.is_asked_for or (isinstance(self.executor, LocalWorkers) and self.executor.workers == 1)
        if not (is_alone and self.has_default_threads):
            return self
        threads = torch.get_num_threads()
        return replace(self, threads=threads, environment=self.environment | {"threads": str(threads)})

    def warm(self, module: str) -> None:
        """Start local workers that are likely to be used, and have them import a module."""
        if isinstance(self.executor, LocalWorkers) and (self.is_asked_for or self.executor.workers > 1):
            self.executor.warm(module)

    def size_for(self, job_bytes: int) -> None:
        """Set the default number of local workers for jobs that need so much memory."""
        if isinstance(self.executor, LocalWorkers):
            self.executor.size_for(job_bytes)

    def close(self) -> None:
        """Stop the workers at once."""
        if self.executor is not None:
            self.executor.close()


def open_site(
    workers: int | None = None,
    threads: int | None = None,
    device: Any = None,
    precision: str | None = None,
    cluster: Any = None,
    fast: bool = True,
    compile: bool = False,
    slurm: Mapping[str, Any] | None = None,
) -> Site:
    """Check `compare`'s options of these names, and connect to the cluster if there is one."""
    if slurm and cluster != "slurm":
        raise SteepestError('Slurm\'s options are for its jobs: add --cluster slurm, or in Python cluster="slurm".')
    has_default_threads, threads = threads is None, 1 if threads is None else threads
    require_count("threads", threads)
    if workers is not None:
        require_count("workers", workers, 0)
    has_default_precision, precision = precision is None, precision or "fp32"
    if precision not in PRECISIONS:
        raise unknown("precision", precision, PRECISIONS)
    chosen = devices.parse_devices(device or devices.best_device())
    here, is_asked_for = chosen[0], bool(workers) or cluster is not None or len(chosen) > 1
    executor: Executor | None = None
    queue = None
    if cluster is not None:
        if workers is not None or len(chosen) > 1:
            raise SteepestError("A cluster has its own workers and devices: give no workers, and at most one device.")
        if not fast:
            raise SteepestError("fast=False trains every run in this process, so it cannot use a cluster.")
    if cluster == "slurm":
        from steepest.execution.slurm import SlurmQueue

        queue = SlurmQueue(slurm or {})
        kind = here.type if device else "cuda" if queue.asks_for_gpus else "cpu"
        here = torch.device("cpu")
        environment = devices.environment(here) | {"device": kind, "hardware": "a Slurm cluster"}
    elif cluster is not None:
        if find_spec("distributed") is None:
            raise SteepestError("Clusters need Dask: install steepest with its `cluster` extra.")
        from steepest.execution.cluster import Cluster

        executor = Cluster(cluster, here if device else None)
        here = executor.device if devices.is_present(executor.device) else torch.device("cpu")
        environment = executor.environment
    else:
        if absent := [device for device in chosen if not devices.is_present(device)]:
            raise SteepestError(f"This machine has no {absent[0]} device that torch can use.")
        if workers is not None and max(1, workers) < len(chosen):
            raise SteepestError(f"{len(chosen)} devices need at least as many workers.")
        if workers != 0 and fast:
            executor = LocalWorkers(chosen, threads, workers)
        environment = executor.environment if executor else devices.environment(here)
    if precision == "tf32" and environment["device"] != "cuda":  # Only CUDA has it. The report says what was used.
        precision = "fp32"
    environment |= {"precision": precision, "threads": str(int(threads))} | ({"compiled": "yes"} if compile else {})
    return Site(
        here,
        int(threads),
        EXACT if precision == "fp32" and not has_default_precision else precision,
        fast,
        executor,
        is_asked_for,
        environment,
        has_default_threads,
        not device and cluster is None,
        has_default_precision,
        bool(compile),
        queue,
    )
