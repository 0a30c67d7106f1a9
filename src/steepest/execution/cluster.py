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
from steepest.execution import watchdog, shipping
from steepest.execution.devices import best_device, environment
from steepest.execution.jobs import StudyAssignment, Ended, Job, WorkerLostError
from steepest.execution.workers import do_in_worker, keep_freed_memory

CONNECT_SECONDS = 10
MAX_PARCEL_BYTES = 4 * 10**9  # Dask sends a plugin as one msgpack value, which holds under 4 GiB
_OPENING = threading.Lock()


class _Parcel(WorkerPlugin):
    """The scheduler hands a plugin to each worker once, including those that join later."""

    def __init__(self, name: str, parts: list[memoryview]) -> None:
        self.name = name
        self.parts = [bytearray(part) for part in parts]
        self.assignment: StudyAssignment | None = None


def _do(parcel_name: str, job: Job, device: torch.device) -> Ended:
    parcel: Any = get_worker().plugins[parcel_name]
    with _OPENING:
        if parcel.assignment is None:
            keep_freed_memory()
            parcel.assignment = shipping.unpack(parcel.parts).arrive(device)
    can_restart = get_worker().nanny is not None  # otherwise the process may be the user's own
    with watchdog.watched(job.patience if can_restart else None, sys.__stderr__ or sys.stderr):
        return do_in_worker(parcel.assignment, job, device)


def _survey(requested: torch.device | None) -> tuple[torch.device, dict[str, str]]:
    device = requested or torch.device(best_device())
    return device, environment(device)


class Cluster:
    def __init__(self, cluster: Any, device: torch.device | None) -> None:
        self.undo = ExitStack()
        self.parcel_name: str | None = None
        if isinstance(cluster, Client):
            self.client = cluster
        else:
            try:
                self.client = self.undo.enter_context(Client(cluster, timeout=CONNECT_SECONDS, set_as_default=False))
            except (OSError, TypeError, ValueError) as error:
                raise SteepestError(f"No Dask scheduler answers at {cluster!r}: {error}") from error
        self.pool = self.client.get_executor(pure=False)
        self.undo.callback(self.pool.shutdown, wait=False)
        self.undo.callback(self._withdraw)
        try:
            with blame("Starting steepest on the cluster"):
                self.device, self.environment = self.pool.submit(_survey, device).result()
        except BaseException:
            self.close()
            raise

    @property
    def workers(self) -> int:
        return max(1, len(self.client.nthreads()))

    @property
    def capacity(self) -> int:
        return 2 * self.workers  # a queue hides the network, and tells an adaptive cluster to grow

    def assign(self, assignment: StudyAssignment) -> None:
        self._withdraw()
        name = f"steepest-{uuid.uuid4().hex}"
        parts = shipping.pack(assignment)
        if (size := sum(part.nbytes for part in parts)) > MAX_PARCEL_BYTES:
            raise SteepestError(
                f"The task and its data take {size / 1e9:.1f} GB, and a cluster's workers can be sent at most "
                f"{MAX_PARCEL_BYTES / 1e9:.0f} GB. Use a Dataset that reads from storage they can reach, with version=."
            )
        self.client.register_plugin(_Parcel(name, parts))
        self.parcel_name = name

    def submit(self, job: Job) -> Future[Ended]:
        future: Future[Ended] = self.pool.submit(_do, self.parcel_name, job, self.device)
        return future

    def result(self, future: Future[Ended]) -> Ended:
        if future.cancelled():
            raise SteepestError("The connection to the cluster was lost. The same command resumes the study.")
        try:
            return future.result()
        except KilledWorker as error:
            raise WorkerLostError(str(error)) from error

    def abandon(self, future: Future[Ended]) -> None:
        future.cancel()

    def close(self) -> None:
        self.undo.close()

    def _withdraw(self) -> None:
        if self.parcel_name is not None and self.client.status == "running":
            with suppress(OSError):
                self.client.unregister_worker_plugin(self.parcel_name)
        self.parcel_name = None
