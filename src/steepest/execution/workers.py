"""Worker processes on this machine."""

import ctypes
import gc
import os
import platform
import shutil
import signal
import tempfile
import threading
import time
import traceback
from concurrent.futures import Future
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from pathlib import Path

import loky
import psutil
import torch

from steepest.execution import shipping, watchdog
from steepest.execution.devices import default_workers, environment
from steepest.execution.jobs import Ended, HungError, Job, StudyAssignment, WorkerLostError

WARM_WORKERS = 8  # started before it is known how many the memory allows


class LocalWorkers:
    """A pool for each worker: when a pool's process dies, all the pool's jobs are lost."""

    def __init__(self, devices: list[torch.device], threads: int, workers: int | None) -> None:
        self.devices, self.threads, self.requested = devices, threads, workers
        self.environment = environment(devices[0])
        self.size_for(0)
        self.pools: dict[int, loky.ProcessPoolExecutor] = {}
        self.busy: dict[Future[Ended], int] = {}
        self.scratch = tempfile.TemporaryDirectory(prefix="steepest-", ignore_cleanup_errors=True)
        self.studies = 0

    @property
    def workers(self) -> int:
        return self.count

    capacity = workers

    def size_for(self, job_bytes: int) -> None:
        self.count = self.requested or default_workers(self.devices, self.threads, job_bytes)

    def warm(self, module: str) -> None:
        """Start them, and have them import what the jobs will need."""
        for slot in range(min(self.count, WARM_WORKERS)):
            self._pool(slot).submit(_load, module)

    def assign(self, assignment: StudyAssignment) -> None:
        for earlier in Path(self.scratch.name).iterdir():
            with suppress(OSError):  # Windows keeps a file that is mapped
                earlier.unlink()
        self.studies += 1
        path = Path(self.scratch.name) / str(self.studies)
        self.parcel = path, tuple(shipping.write(shipping.pack(assignment), path))

    def submit(self, job: Job) -> Future[Ended]:
        slot = min(set(range(self.count)) - set(self.busy.values()))
        try:
            device = self.devices[slot % len(self.devices)]
            future = self._pool(slot).submit(_do, *self.parcel, job, device, self._last_words(slot))
        except loky.BrokenProcessPool as error:  # it died while idle
            future = Future()
            future.set_exception(error)
        self.busy[future] = slot
        return future

    def result(self, future: Future[Ended]) -> Ended:
        slot = self.busy.pop(future)
        try:
            return future.result()
        except loky.BrokenProcessPool as error:
            self.pools.pop(slot).shutdown(kill_workers=True)
            if (file := self._last_words(slot)).exists() and (place := file.read_text("utf-8")):
                file.unlink()
                raise HungError(place.strip().split("\n\n")[-1].partition("first):\n")[2]) from error
            raise WorkerLostError(str(error)) from error

    def abandon(self, future: Future[Ended]) -> None:
        slot = self.busy.pop(future)
        if not future.done() or future.exception():
            self.pools.pop(slot).shutdown(kill_workers=True)

    def _last_words(self, slot: int) -> Path:
        return Path(self.scratch.name) / f"hang-{slot}"

    def close(self) -> None:
        for pool in self.pools.values():
            pool.shutdown(kill_workers=True)
        self.scratch.cleanup()

    def _pool(self, slot: int) -> loky.ProcessPoolExecutor:
        if slot not in self.pools:
            threads = thread_variables(self.threads)
            # loky takes a worker that has grown by 300 MB to be leaking; a second, larger model is enough for that.
            variables = threads | {"LOKY_MAX_MEMORY_LEAK_SIZE": str(psutil.virtual_memory().total // 4)}
            self.pools[slot] = loky.ProcessPoolExecutor(
                1, initializer=_start_worker, initargs=(os.getpid(), self.scratch.name), env=variables
            )
        return self.pools[slot]


def thread_variables(threads: int) -> dict[str, str]:
    """The environment that holds a new process to so many threads."""
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))


def _load(module: str) -> None:
    import_module(module)
    gc.freeze()  # or every full collection walks all the objects that importing torch made


def _start_worker(driver: int, scratch: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the driver's to handle
    threading.Thread(target=_outlive_nobody, args=(driver, scratch), daemon=True).start()
    keep_freed_memory()


def do_in_worker(assignment: StudyAssignment, job: Job, device: torch.device) -> Ended:
    try:
        return assignment.do(job, device)
    except torch.AcceleratorError:  # every later call to the device would fail too, so a new worker must take over
        traceback.print_exc()
        os._exit(1)


def keep_freed_memory() -> None:
    """Stop glibc from returning each large activation to the system, only to fault its pages back in next step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def _outlive_nobody(driver: int, scratch: str) -> None:
    """End this worker, and tidy up, if the driver is killed."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(driver)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    shutil.rmtree(scratch, ignore_errors=True)
    for child in psutil.Process().children(recursive=True):
        child.kill()
    os._exit(1)


@lru_cache(maxsize=1)
def _assignment(path: Path, spans: tuple[tuple[int, int], ...], device: torch.device) -> StudyAssignment:
    assignment: StudyAssignment = shipping.unpack(shipping.read(path, spans))
    return assignment.arrive(device)


def _do(path: Path, spans: tuple[tuple[int, int], ...], job: Job, device: torch.device, last_words: Path) -> Ended:
    assignment = _assignment(path, spans, device)
    with last_words.open("wb") as file, watchdog.watched(job.patience, file):
        return do_in_worker(assignment, job, device)
