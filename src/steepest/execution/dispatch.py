"""Keeps an executor's workers busy."""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace

from steepest.execution.jobs import Ended, Executor, HungError, Job, WorkerLostError
from steepest.records import Outcome

POLL_SECONDS = 1.0  # a cluster may have grown, and on Windows only a wait that ends lets Ctrl-C through


def dispatch(
    jobs: deque[Job],
    executor: Executor,
    finish: Callable[[Job, Ended], None],
    lose: Callable[[Job, Ended], None],
    meanwhile: Iterable[Callable[[], None]] = (),
) -> None:
    """Do the jobs in order; `finish` may add more. `meanwhile` is done here once the first are under way."""
    running: dict[Future[Ended], Job] = {}
    unlucky: set[Job] = set()
    chores = list(meanwhile)
    try:
        while jobs or running:
            while jobs and len(running) < executor.capacity:
                running[executor.submit(jobs[0])] = jobs[0]
                jobs.popleft()
            while chores:
                chores.pop(0)()
            for future in wait(running, POLL_SECONDS, FIRST_COMPLETED).done:
                job = running.pop(future)
                try:
                    ended = executor.result(future)
                except WorkerLostError as error:
                    if job not in unlucky and not isinstance(error, HungError):
                        unlucky.add(job)  # the same stack again gives the same numbers
                        jobs.appendleft(job)
                    elif len(job.runs) > 1:
                        jobs.extendleft(replace(job, runs=(run,)) for run in job.runs)
                    elif job.speedups and not job.is_audited and not isinstance(error, HungError):
                        jobs.appendleft(replace(job, speedups=frozenset()))
                    else:
                        lose(job, Ended([Outcome("failed", error=_cause(job, error))]))
                else:
                    finish(job, ended)
    finally:
        for future in running:
            executor.abandon(future)


def _cause(job: Job, error: WorkerLostError) -> str:
    if isinstance(error, HungError):
        return (
            f"It hung: it made no step for {job.patience:,.0f} s, so its worker was ended. If it is only slow, give "
            f"workers=0. It was at:\n{error}"
        )
    return f"Two workers died on this run: a crash in native code, too little memory, or a hang.\n{error}"
