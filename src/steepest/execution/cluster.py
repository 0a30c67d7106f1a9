"""Runs jobs on the workers of a Dask cluster."""

import sys
import threading
import uuid
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import Any

import torch
from distributed import Client, KilledWorker, WorkerPlugin, get_worker

from steepest.errors import SteepestError, blame
from steepest.execution import shipping, watchdog
from steepest.execution.devices import best_device, environment
from steepest.execution.executor import Executor, WorkerLostError
from steepest.execution.jobs import Ended, Job, StudyAssignment
from steepest.execution.workers import do_in_worker, keep_freed_memory

CONNECT_SECONDS = 10
MAX_PLUGIN_BYTES = 4 * 10**9  # Dask sends a plugin as one msgpack value, which holds under 4 GiB.
_OPENING = threading.Lock()


class _AssignmentPlugin(WorkerPlugin):
    """Carries the packed task and data. The scheduler hands a plugin to each worker once, even one that joins later."""

    def __init__(self, name: str, parts: list[memoryview]) -> None:
        self.name = name
        self.parts = [bytearray(part) for part in parts]
        self.assignment: StudyAssignment | None = None


def _run_job(plugin_name: str, job: Job, device: torch.device) -> Ended:
    plugin: Any = get_worker().plugins[plugin_name]
    with _OPENING:
        if plugin.assignment is None:
            keep_freed_memory()
            plugin.assignment = shipping.unpack(plugin.parts).arrive(device)
    can_restart = get_worker().nanny is not None  # Otherwise the process may be the user's own.
    with watchdog.watched(job.patience if can_restart else None, sys.__stderr__ or sys.stderr):
        return do_in_worker(plugin.assignment, job, device)


def _describe_worker(requested: torch.device | None) -> tuple[torch.device, dict[str, str]]:
    device = requested or torch.device(best_device())
    return device, environment(device)


class Cluster(Executor):
    """The workers of a Dask cluster.

    Args:
        cluster: A `Client`, or an address or a cluster to connect one to.
        device: Where the workers train. With None it is the best device of the worker that answers first.
    """

    jobs_per_worker = 2  # A queue hides the network, and tells an adaptive cluster to grow.

    def __init__(self, cluster: Any, device: torch.device | None) -> None:
        self._cleanup = ExitStack()
        self.plugin_name: str | None = None
        if not isinstance(cluster, Client):
            try:
                cluster = self._cleanup.enter_context(Client(cluster, timeout=CONNECT_SECONDS, set_as_default=False))
            except (OSError, TypeError, ValueError) as error:
                raise SteepestError(f"No Dask scheduler answers at {cluster!r}: {error}") from error
        self.client = cluster
        self.pool = self.client.get_executor(pure=False)
        self._cleanup.callback(self.pool.shutdown, wait=False)
        self._cleanup.callback(self._remove_plugin)
        try:
            with blame("Starting steepest on the cluster"):
                self.device, self.environment = self.pool.submit(_describe_worker, device).result()
        except BaseException:
            self.close()
            raise

    @property
    def workers(self) -> int:
        return max(1, len(self.client.nthreads()))

    def close(self) -> None:
        self._cleanup.close()

    def _send(self, assignment: StudyAssignment) -> None:
        self._remove_plugin()
        name = f"steepest-{uuid.uuid4().hex}"
        parts = shipping.pack(assignment)
        if (size := sum(part.nbytes for part in parts)) > MAX_PLUGIN_BYTES:
            raise shipping.UnsendableError(
                f"The task and its data take {size / 1e9:.1f} GB, and a cluster's workers can be sent at most "
                f"{MAX_PLUGIN_BYTES / 1e9:.0f} GB. Use a Dataset that reads from storage they can reach, with version=."
            )
        self.client.register_plugin(_AssignmentPlugin(name, parts))
        self.plugin_name = name

    def _submit(self, job: Job) -> Future[Ended]:
        future: Future[Ended] = self.pool.submit(_run_job, self.plugin_name, job, self.device)
        return future

    def _result(self, future: Future[Ended]) -> Ended:
        if future.cancelled():
            raise SteepestError("The connection to the cluster was lost. The same command resumes the study.")
        try:
            return future.result()
        except KilledWorker as error:
            raise WorkerLostError(str(error)) from error

    def _abandon(self, future: Future[Ended]) -> None:
        future.cancel()

    def _remove_plugin(self) -> None:
        if self.plugin_name is not None and self.client.status == "running":
            with suppress(OSError):
                self.client.unregister_worker_plugin(self.plugin_name)
        self.plugin_name = None
