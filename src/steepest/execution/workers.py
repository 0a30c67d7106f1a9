"""Worker processes on this machine."""

import ctypes
import gc
import os
import platform
import secrets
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
from steepest.execution.executor import Executor, HungError, WorkerLostError
from steepest.execution.jobs import Ended, Job, StudyAssignment

WARM_WORKERS = 8  # So many are started before it is known how many the memory allows.


class LocalWorkers(Executor):
    """Processes of this machine. Each has a pool of its own, as a pool loses all its jobs when one process dies.

    Args:
        devices: The devices, which the workers take in turn.
        threads: The CPU threads of each worker.
        workers: How many to start, or None for as many as the cores and the memory allow.
    """

    def __init__(self, devices: list[torch.device], threads: int, workers: int | None) -> None:
        self.devices, self.threads, self.requested = devices, threads, workers
        self.environment = environment(devices[0])
        self.size_for(0)
        self._pools: dict[int, loky.ProcessPoolExecutor] = {}
        self._slots: dict[Future[Ended], int] = {}  # The pool that has each job.
        self._scratch = tempfile.TemporaryDirectory(prefix="steepest-", ignore_cleanup_errors=True)

    @property
    def workers(self) -> int:
        return self._count

    def size_for(self, job_bytes: int) -> None:
        """Set the default number of workers for jobs that need so much memory."""
        self._count = self.requested or default_workers(self.devices, self.threads, job_bytes)

    def warm(self, module: str) -> None:
        """Start the workers, and have them import the module that the jobs will need."""
        for slot in range(min(self.workers, WARM_WORKERS)):
            self._pool(slot).submit(_import, module)

    def close(self) -> None:
        for pool in self._pools.values():
            pool.shutdown(kill_workers=True)
        self._scratch.cleanup()

    def _send(self, assignment: StudyAssignment) -> None:
        for earlier in Path(self._scratch.name).iterdir():
            with suppress(OSError):  # Windows keeps a file that is mapped.
                earlier.unlink()
        self._file = Path(self._scratch.name, secrets.token_hex(8))
        self._spans = shipping.write(shipping.pack(assignment), self._file)

    def _submit(self, job: Job) -> Future[Ended]:
        slot = min(set(range(self.workers)) - set(self._slots.values()))
        device = self.devices[slot % len(self.devices)]
        try:
            future = self._pool(slot).submit(_do, self._file, self._spans, job, device, self._hang_file(slot))
        except loky.BrokenProcessPool as error:  # The worker died while it was idle.
            future = Future()
            future.set_exception(error)
        self._slots[future] = slot
        return future

    def _result(self, future: Future[Ended]) -> Ended:
        slot = self._slots.pop(future)
        try:
            return future.result()
        except loky.BrokenProcessPool as error:
            self._pools.pop(slot).shutdown(kill_workers=True)
            if (file := self._hang_file(slot)).exists() and (stacks := file.read_text("utf-8")):
                file.unlink()
                raise HungError(stacks.strip().split("\n\n")[-1].partition("first):\n")[2]) from error
            raise WorkerLostError(str(error)) from error

    def _abandon(self, future: Future[Ended]) -> None:
        slot = self._slots.pop(future)
        if not future.done() or future.exception():
            self._pools.pop(slot).shutdown(kill_workers=True)

    def _hang_file(self, slot: int) -> Path:
        """Return the file in which a worker's watchdog writes the stacks of its threads."""
        return Path(self._scratch.name, f"hang-{slot}")

    def _pool(self, slot: int) -> loky.ProcessPoolExecutor:
        if slot not in self._pools:
            # loky takes a worker that has grown by 300 MB to be leaking, and a second, larger model is enough for that.
            leak_size = {"LOKY_MAX_MEMORY_LEAK_SIZE": str(psutil.virtual_memory().total // 4)}
            variables = thread_variables(self.threads) | leak_size
            self._pools[slot] = loky.ProcessPoolExecutor(
                1, initializer=_start_worker, initargs=(os.getpid(), self._scratch.name), env=variables
            )
        return self._pools[slot]


def thread_variables(threads: int) -> dict[str, str]:
    """Return the environment variables that hold a new process to so many threads."""
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))


def do_in_worker(assignment: StudyAssignment, job: Job, device: torch.device) -> Ended:
    """Do a job. If it leaves the device unusable, end this process so that a new worker takes over."""
    try:
        return assignment.do(job, device)
    except torch.AcceleratorError:
        traceback.print_exc()
        os._exit(1)


def keep_freed_memory() -> None:
    """Stop glibc from returning each large activation to the system, only to fault its pages back in next step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def _import(module: str) -> None:
    import_module(module)
    gc.freeze()  # Otherwise every full collection walks all the objects that importing torch made.


def _start_worker(driver: int, scratch: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The driver handles Ctrl-C.
    threading.Thread(target=_exit_with_driver, args=(driver, scratch), daemon=True).start()
    keep_freed_memory()


def _exit_with_driver(driver: int, scratch: str) -> None:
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
def _load_assignment(file: Path, spans: shipping.Spans, device: torch.device) -> StudyAssignment:
    assignment: StudyAssignment = shipping.unpack(shipping.read(file, spans))
    return assignment.arrive(device)


def _do(file: Path, spans: shipping.Spans, job: Job, device: torch.device, hang_file: Path) -> Ended:
    assignment = _load_assignment(file, spans, device)
    with hang_file.open("wb") as stacks, watchdog.watched(job.patience, stacks):
        return do_in_worker(assignment, job, device)
