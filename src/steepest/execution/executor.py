"""The dispatcher, which keeps local workers or a Dask cluster busy."""

import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any

from steepest.execution.jobs import Ended, Job, StudyAssignment
from steepest.records import Outcome

POLL_SECONDS = 1.0  # A cluster may have grown, and on Windows only a wait that ends lets Ctrl-C through.


class WorkerLostError(Exception):
    """The process that had a job died before finishing it."""


class HungError(WorkerLostError):
    """The process that had a job was ended for making no step."""


class Executor(ABC):
    """Other processes that do jobs."""

    environment: dict[str, str]  # The versions and hardware where the runs train.
    jobs_per_worker = 1  # How many jobs are under way for each worker.
    _sent: "weakref.ref[StudyAssignment] | None" = None  # A strong reference would keep a finished task's data.

    def run(
        self,
        assignment: StudyAssignment,
        jobs: deque[Job],
        finish: Callable[[Job, Ended], None],
        meanwhile: Callable[[], None] | None = None,
    ) -> None:
        """Do the jobs in order. A job whose worker dies is tried again, and then in its simplest form.

        Args:
            assignment: The study that the jobs belong to. The same object is sent to the workers only once.
            jobs: The queue, to which `finish` may add.
            finish: Takes each job as it ends, with its result.
            meanwhile: Is called once in this process, when the first jobs are under way. More jobs are handed out
                while it runs, but `finish` is called only after it.
        """
        if self._sent is None or self._sent() is not assignment:
            self._sent = None
            self._send(assignment)
            self._sent = weakref.ref(assignment)
        running: dict[Future[Ended], Job] = {}
        lost_once: set[Job] = set()
        try:
            while jobs or running:
                self._fill(running, jobs)
                if meanwhile is not None:
                    for job, ended in self._keep_busy(running, jobs, meanwhile):
                        finish(job, ended)
                    meanwhile = None
                    continue
                for future in wait(running, POLL_SECONDS, FIRST_COMPLETED).done:
                    job = running.pop(future)
                    try:
                        ended = self._result(future)
                    except WorkerLostError as error:
                        if replacements := _replacements(job, isinstance(error, HungError), lost_once):
                            jobs.extendleft(replacements)
                            continue
                        ended = Ended([Outcome("failed", error=_cause(job, error))], is_lost=True)
                    finish(job, ended)
        finally:
            for future in running:
                self._abandon(future)

    def _fill(self, running: dict[Future[Ended], Job], jobs: deque[Job]) -> None:
        while jobs and len(running) < self.jobs_per_worker * self.workers:
            job = jobs.popleft()
            running[self._submit(job)] = job

    def _keep_busy(
        self, running: dict[Future[Ended], Job], jobs: deque[Job], meanwhile: Callable[[], None]
    ) -> list[tuple[Job, Ended]]:
        """Call `meanwhile` while a thread gives each worker its next job. Return the jobs that ended."""
        ended = []
        stop: Future[Any] = Future()

        def refill() -> None:
            # Failures wait, because replacing a worker reads files, which a run here would record as its inputs.
            failed: set[Future[Ended]] = set()
            while stop not in (done := wait({stop, *running} - failed, return_when=FIRST_COMPLETED).done):
                for future in done:
                    if future.cancelled() or future.exception():
                        failed.add(future)
                    else:
                        ended.append((running.pop(future), self._result(future)))
                self._fill(running, jobs)

        with ThreadPoolExecutor(1) as thread:
            refilling = thread.submit(refill)
            try:
                meanwhile()
            finally:
                stop.set_result(None)
        refilling.result()
        return ended

    @property
    @abstractmethod
    def workers(self) -> int:
        """How many jobs make progress at once."""

    @abstractmethod
    def close(self) -> None:
        """Stop at once."""

    @abstractmethod
    def _send(self, assignment: StudyAssignment) -> None: ...

    @abstractmethod
    def _submit(self, job: Job) -> Future[Ended]: ...

    @abstractmethod
    def _result(self, future: Future[Ended]) -> Ended:
        """Return the result of a future that is done, or raise WorkerLostError."""

    @abstractmethod
    def _abandon(self, future: Future[Ended]) -> None: ...


def _replacements(job: Job, has_hung: bool, lost_once: set[Job]) -> list[Job]:
    """Return the jobs to try in place of one that was lost, or none to give it up."""
    if job not in lost_once and not has_hung:
        lost_once.add(job)  # Only the same stack again gives the same numbers.
        return [job]
    if len(job.runs) > 1:
        return [replace(job, runs=(run,)) for run in job.runs]
    if job.speedups and not job.is_audited and not has_hung:
        return [replace(job, speedups=frozenset())]
    return []


def _cause(job: Job, error: WorkerLostError) -> str:
    if isinstance(error, HungError):
        return (
            f"The run hung: it made no step for {job.patience:,.0f} s, so its worker was ended. If it is only slow, "
            f"give workers=0. It was at:\n{error}"
        )
    return f"Two workers died on this run: a crash in native code, too little memory, or a hang.\n{error}"
