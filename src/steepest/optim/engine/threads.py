"""Runs one native function on several threads.

The threads are those of torch's OpenMP runtime. They are awake after a backward pass and obey
`torch.set_num_threads`, whereas Numba's would load a second runtime and reset torch's thread count.
"""

import contextlib
import ctypes
import os
import threading
from array import array
from collections.abc import Callable
from typing import NamedTuple

import torch

from steepest.optim.engine.machine_code import NativeFunction

# For so many elements it pays to wake an OpenMP thread, or to start a Python one.
_OPENMP_GRAIN, _PYTHON_GRAIN = 1 << 15, 1 << 20


class _OpenMP(NamedTuple):
    parallel: Callable[[int, int, int, int], None]
    queries: list[int]  # The functions at these addresses give a thread its number and its team's size.


def _find_openmp() -> _OpenMP | None:
    # A library's handle also finds the symbols of those it depends on, except on Windows.
    library = ctypes.CDLL(torch._C.__file__)
    if not hasattr(library, "GOMP_parallel"):
        return None
    parallel = library.GOMP_parallel
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    queries = (library.omp_get_thread_num, library.omp_get_num_threads)
    return _OpenMP(parallel, [ctypes.cast(query, ctypes.c_void_p).value or 0 for query in queries])


_openmp = _find_openmp()


def _forget_openmp() -> None:
    global _openmp
    _openmp = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_openmp)  # A child would wait for threads that it did not inherit.


def run(function: NativeFunction, work: list[int], elements: int) -> None:
    """Call `function(job)` on as many threads as the elements merit, and wait for all.

    The job is `work` after four numbers: OpenMP's two queries, or two zeros and their answers.
    """
    team = torch.get_num_threads()
    threads = min(team, elements // (_OPENMP_GRAIN if _openmp else _PYTHON_GRAIN))
    if threads < 2:
        job = array("q", [0, 0, 0, 1, *work])
        function.call(job.buffer_info()[0])
    elif _openmp:
        job = array("q", [*_openmp.queries, 0, 0, *work])
        # torch's whole team takes part, as one of another size would make the runtime end and restart threads.
        _openmp.parallel(function.address, job.buffer_info()[0], team, 0)
    else:
        _run_on_python_threads(function, work, threads)


def _run_on_python_threads(function: NativeFunction, work: list[int], team: int) -> None:
    # A ThreadPoolExecutor would refuse work once the main thread has ended.
    jobs = [array("q", [0, 0, member, team, *work]) for member in range(team)]
    locks = [threading.Lock() for _ in range(team)]

    def serve(lock: threading.Lock) -> None:
        with lock, contextlib.suppress(IndexError):
            while job := jobs.pop():
                function.call(job.buffer_info()[0])

    try:
        with contextlib.suppress(RuntimeError):  # The share of a thread that cannot start falls to the others.
            for lock in locks[1:]:
                threading.Thread(target=serve, args=[lock]).start()
        serve(locks[0])
    finally:
        jobs.clear()
        _wait_for(locks)


def _wait_for(locks: list[threading.Lock]) -> None:
    """Wait even after Ctrl-C, as the threads write to memory that the caller may free once it gets the exception."""
    try:
        for lock in locks:
            with lock:
                pass
    except BaseException:
        _wait_for(locks)
        raise
