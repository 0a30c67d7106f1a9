"""Runs functions as Slurm jobs, which outlive the process that submitted them.

A job is known by its folder alone: its name in the queue is made from that path, and its result is a file there.
So a later process finds the job again, whenever the earlier one was killed.
"""

import hashlib
import logging
import os
import pickle
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import redirect_stderr
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

import submitit
from submitit.core.utils import FailedJobError

from steepest.errors import SteepestError
from steepest.files import write_atomically

logger = logging.getLogger(__name__)

MOST_TIMEOUTS = 2  # A second one shows that the time limit is too short.
MOST_LOSSES = 5  # A job that Slurm requeues by itself is not lost.
SHORTEST_PAUSE, LONGEST_PAUSE = 0.3, 30.0  # The pause grows with the wait, as all users share one controller.
DISK_LAG_SECONDS = 90.0  # A network disk may take a minute to show a file that another machine wrote.

_RESULT = "result.pickle"
_ENDED = "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED TIMEOUT"
_RESERVED = "array chdir clusters error job-name nodes ntasks ntasks-per-node output signal wait"
_SETUP = [
    "export SLURM_OVERLAP=1",  # The script may call srun itself.
    '[ -z "$SLURM_CPUS_PER_TASK" ] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK',  # Slurm 22.05 forgets this.
]


class _QueueEntry(NamedTuple):
    job_id: int
    state: str

    @property
    def is_active(self) -> bool:
        return self.state not in _ENDED.split()


@dataclass
class _SlurmJob:
    folder: Path
    function: Callable[[], Any]
    job_id: int | None = None  # It is None until this process has submitted the job, or has seen it in the queue.
    last_seen: float = 0.0
    timeouts: int = 0
    losses: int = 0

    @property
    def name(self) -> str:
        return f"steepest-{hashlib.sha256(bytes(self.folder.resolve())).hexdigest()[:12]}"

    def note_loss(self, state: str) -> str | None:
        """Count an end without a result. Returns the reason to give up, or None to submit the job again."""
        log = self.folder / f"{self.job_id}_0_log.out"
        text = log.read_text("utf-8", "replace") if log.exists() else ""
        self.losses += 1
        self.timeouts += state == "TIMEOUT"
        if self.timeouts >= MOST_TIMEOUTS:
            return (
                f"A run reached Slurm's time limit {self.timeouts} times, last as job {self.job_id}. "
                "Resume the study with a longer limit: --slurm time=MINUTES."
            )
        if self.losses >= MOST_LOSSES:
            last_lines = "\n".join(text.splitlines()[-10:])
            hint = f"{log} ends:\n\n{last_lines}" if text else f"It left no log. Can the nodes write to {self.folder}?"
            return (
                f"A run's job ended {self.losses} times without a result, last as job {self.job_id} ({state}). {hint}"
            )
        logger.warning("Slurm job %s ended without a result (%s), so it is submitted again.", self.job_id, state)
        self.job_id = None
        return None


class SlurmQueue:
    """The user's Slurm queue.

    Args:
        options: The long options of `sbatch` for each job, such as `{"partition": "gpu", "time": 480}`. An option
            that has no value, such as `exclusive`, takes True.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        if missing := [name for name in ("sbatch", "srun", "squeue", "scancel") if not shutil.which(name)]:
            raise SteepestError(f"This machine has no `{missing[0]}`. Start a study on Slurm from a login node.")
        self.options = {
            key.lstrip("-").replace("_", "-"): value
            for key, value in options.items()
            if value is not None and value is not False
        }
        for key, value in self.options.items():
            if key in _RESERVED.split():
                raise SteepestError(f"Slurm's option {key} cannot be set: each run is one task, in a job of its own.")
            if not f"{key}{value}".isprintable():
                raise SteepestError(f"Slurm's option {key!r} must be one line of text, not {value!r}.")

    @property
    def asks_for_gpus(self) -> bool:
        """Whether the options give each job a GPU."""
        return "gpu" in str(self.options.get("gres")) or any(key.startswith("gpus") for key in self.options)

    def run(self, functions: Mapping[Path, Callable[[], Any]], finish: Callable[[Path, Any], None]) -> None:
        """Call each function in a job of its own, and wait for all. On Ctrl-C or an error the jobs are cancelled.

        A job that an earlier process submitted is waited for or collected, and is not submitted again.

        Args:
            functions: A picklable function for each job's folder. The folder is on a disk that the nodes share, and
                holds nothing else. Every process must give the same work the same folder, and other work another.
            finish: Takes a job's folder and what its function returned, and stores that.
        """
        jobs = [_SlurmJob(folder, function) for folder, function in functions.items()]
        began, problems = time.monotonic(), list[str]()
        queue = _read_queue()
        try:
            while jobs:
                self._advance(jobs, queue, finish, problems)
                queue = _await_queue(began) if jobs else {}
        except BaseException:
            _cancel(jobs)
            raise
        if problems:  # The other jobs were left to finish first, so that their results are stored.
            raise SteepestError(problems[0])

    def _advance(
        self,
        jobs: list[_SlurmJob],
        queue: Mapping[str, _QueueEntry],
        finish: Callable[[Path, Any], None],
        problems: list[str],
    ) -> None:
        """Remove the jobs that are over, and submit those that are due. The queue was read before the folders are."""
        for job in list(jobs):
            entry = queue.get(job.name)
            state = entry.state if entry else "no longer listed"
            if entry and entry.is_active:
                job.job_id, job.last_seen = entry.job_id, time.monotonic()
            elif (job.folder / _RESULT).exists():
                jobs.remove(job)
                _collect(job.folder / _RESULT, finish)
            elif state == "COMPLETED" and time.monotonic() - job.last_seen < DISK_LAG_SECONDS and job.job_id:
                continue
            elif job.job_id and (problem := job.note_loss(state)):
                jobs.remove(job)
                problems.append(problem)

        for job in (job for job in jobs if job.job_id is None):
            try:
                job.job_id, job.last_seen = self._submit(job), time.monotonic()
            except FailedJobError as error:
                message = str(error).strip()
                if not any(other.job_id for other in jobs):
                    raise SteepestError(f"Slurm rejected the job.\n\n{message}") from error
                # This may be a limit on the number of the user's jobs, and an error would cancel those that run.
                logger.info("Slurm takes no more jobs for now: %s", message)
                break

    def _submit(self, job: _SlurmJob) -> int:
        executor = submitit.SlurmExecutor(job.folder, python=f"{shlex.quote(sys.executable)} -P")
        # These undo submitit's limit of five minutes, and its warning signal, which would kill the script.
        options = self.options | {"job-name": job.name, "chdir": job.folder, "ntasks": 1, "signal": "B:URG@0"}
        executor.update_parameters(
            time=None, wckey=None, job_name=None, stderr_to_stdout=True, setup=_SETUP, additional_parameters=options
        )
        # This process may be a job itself, whose resources must not pass to ours. A variable would also beat an option.
        overridden = {f"SBATCH_{key.upper().replace('-', '_').replace('TIME', 'TIMELIMIT')}" for key in options}
        kept = {name for name in os.environ if name.startswith(("SBATCH_", "SLURM_CONF", "SLURM_JWT"))} - overridden
        variables = {name: os.environ[name] for name in kept}
        with submitit.helpers.clean_env(), redirect_stderr(StringIO()):  # submitit prints what it also raises.
            os.environ.update(variables)
            job_id = int(executor.submit(_work, job.function, job.folder / _RESULT).job_id)
        logger.info("Submitted Slurm job %d. Its log is in %s.", job_id, job.folder)
        return job_id


def _work(function: Callable[[], Any], file: Path) -> None:
    """Be the job. One that Slurm ends leaves no result, even if the script then exits as though it were done."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        result = function()
    except SteepestError as error:
        result = error
    write_atomically(file, pickle.dumps(result))


def _collect(file: Path, finish: Callable[[Path, Any], None]) -> None:
    """Hand over a result and remove it, so that asking for the same work again makes a new job."""
    result = pickle.loads(file.read_bytes())
    try:
        if isinstance(result, SteepestError):
            raise result
        finish(file.parent, result)
    except SteepestError:  # The result was refused. After any other exception it has yet to be stored.
        file.unlink()
        raise
    file.unlink()


def _call(*command: str) -> str:
    # These variables are a user's own filters, which could hide our jobs.
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SteepestError(f"Slurm does not answer: {done.stderr.strip()}")
    return done.stdout


def _read_queue() -> dict[str, _QueueEntry]:
    """Return the user's latest job of each name. This needs no accounting database, which some clusters lack."""
    listing = _call("squeue", "--noheader", "--all", "--states=all", f"--user={os.getuid()}", "--format=%A %T %j")
    rows = (line.split(maxsplit=2) for line in listing.splitlines() if " steepest-" in line)
    entries = sorted((_QueueEntry(int(job_id), state), name) for job_id, state, name in rows)
    return {name: entry for entry, name in entries}


def _await_queue(began: float) -> dict[str, _QueueEntry]:
    """Pause, and read the queue. Jobs go on while the controller restarts, so that is waited out."""
    while True:
        time.sleep(min(SHORTEST_PAUSE + (time.monotonic() - began) / 50, LONGEST_PAUSE))
        try:
            return _read_queue()
        except SteepestError as error:
            logger.warning("%s. Still waiting.", error)


def _cancel(jobs: Iterable[_SlurmJob]) -> None:
    """The queue is read anew, as Ctrl-C may have come between a submission and its answer."""
    try:
        queue = _read_queue()
        entries = [queue[job.name] for job in jobs if job.name in queue]
        if job_ids := [str(entry.job_id) for entry in entries if entry.is_active]:
            _call("scancel", *job_ids)
            logger.info("Cancelled Slurm jobs %s.", ", ".join(job_ids))
    except SteepestError as error:
        logger.warning("The study's jobs could not be cancelled. %s", error)
