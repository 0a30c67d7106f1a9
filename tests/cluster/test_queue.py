"""Jobs on a real Slurm: each is done once, whatever happens to the driver or to the job."""

import os
import pickle
import signal
import sys
import time

import pytest

from steepest import SteepestError
from steepest.execution import slurm

# Each job notes its start, and waits for a file that lets it end.
DRIVER = """
import functools, os, pathlib, sys, time
from steepest.execution.slurm import SlurmQueue

def work(name, top=pathlib.Path.cwd()):
    with open(top / f"{name}.starts", "a") as starts:
        print(os.environ["SLURM_JOB_ID"], file=starts)
    while not (top / f"{name}.go").exists():
        time.sleep(0.05)
    return name.upper()

jobs = {pathlib.Path(name).absolute(): functools.partial(work, name) for name in sys.argv[1:]}
SlurmQueue({}).run(jobs, lambda folder, result: print("stored", folder.name, result))
"""


@pytest.fixture
def drive(cluster, tmp_path):
    return lambda *names: cluster.start(sys.executable, "-c", DRIVER, *names, cwd=tmp_path)


@pytest.fixture
def starts(tmp_path):
    """The job's id at each start of the work of that name."""
    return lambda name: file.read_text().split() if (file := tmp_path / f"{name}.starts").exists() else []


def test_a_new_driver_collects_what_has_ended_and_waits_for_the_rest(cluster, drive, starts, tmp_path):
    first = drive("a", "b", "c")
    cluster.wait_until(lambda: starts("a") and len(list(tmp_path.glob("*/*_submitted.pkl"))) == 3)
    first.kill()
    (tmp_path / "a.go").touch()
    cluster.wait_until(lambda: cluster.jobs("completed"))

    second = drive("a", "b", "c")
    cluster.wait_until(lambda: not (tmp_path / "a" / "result.pickle").exists())
    for name in "bc":
        (tmp_path / f"{name}.go").touch()
    assert sorted(second.communicate()[0].splitlines()) == ["stored a A", "stored b B", "stored c C"]
    assert [starts(name) for name in "abc"] == [[job] for job in cluster.jobs()]


def test_a_preempted_job_is_tried_again(cluster, drive, starts, tmp_path):
    driver = drive("a")
    (ended,) = cluster.wait_until(lambda: starts("a"))
    cluster.call("scancel", "--signal=TERM", ended)
    (requeued,) = cluster.wait_until(lambda: starts("a")[1:])
    cluster.call("scontrol", "requeue", requeued)
    cluster.wait_until(lambda: cluster.jobs("pending"))
    time.sleep(1.1)  # A job that starts again within the second of its requeue can fail at once.
    cluster.call("scontrol", "update", f"JobId={requeued}", "StartTime=now")  # Slurm would wait for two minutes.
    cluster.wait_until(lambda: starts("a")[2:])
    (tmp_path / "a.go").touch()
    assert driver.communicate()[0].splitlines()[-1] == "stored a A"
    assert (starts("a"), cluster.jobs()) == ([ended, requeued, requeued], [ended, requeued])


def test_ctrl_c_cancels_only_the_drivers_own_jobs(cluster, drive, starts, tmp_path):
    driver = drive("a", "b", "c")
    cluster.wait_until(lambda: starts("a") and len(cluster.jobs()) == 3)
    drive("other")
    *own, other = cluster.wait_until(lambda: len(jobs := cluster.jobs()) == 4 and jobs)
    driver.send_signal(signal.SIGINT)
    driver.wait()
    cluster.wait_until(lambda: cluster.jobs("cancelled") == own)
    assert cluster.jobs("pending,running") == [other]
    assert not list(tmp_path.glob("*/result.pickle"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"partition": "missing"}, "Invalid partition name specified"),
        ({"gres": "gpu:1"}, r"Invalid generic resource \(gres\)"),
        ({"colour": "red"}, "unrecognized option '--colour=red'"),
        ({"ntasks": 4}, "ntasks cannot be set"),
        ({"comment": "two\nlines"}, "one line"),
    ],
)
def test_a_rejected_job_shows_the_cause(cluster, tmp_path, options, message):
    with pytest.raises(SteepestError, match=message):
        slurm.SlurmQueue(options).run({tmp_path: os.getpid}, print)
    assert cluster.jobs() == []


def test_options_reach_slurm_and_beat_the_drivers_variables(cluster, tmp_path, monkeypatch):
    for name, value in {"SBATCH_TIMELIMIT": "7", "SQUEUE_NAMES": "other", "SLURM_MEM_PER_CPU": "99999"}.items():
        monkeypatch.setenv(name, value)
    queue, found = slurm.SlurmQueue({"time": 1, "cpus_per_task": "1", "exclusive": True, "comment": "a b"}), []
    show = "scontrol show job $SLURM_JOB_ID"
    queue.run({tmp_path / "a folder": lambda: os.popen(show).read()}, lambda _, text: found.append(text))
    monkeypatch.undo()
    assert all(part in found[0] for part in ("TimeLimit=00:01:00", "OverSubscribe=NO", "Comment=a b"))


def test_a_job_that_keeps_crashing_stops_the_study_after_the_others(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(slurm, "MOST_LOSSES", 2)
    stored = []
    with pytest.raises(SteepestError, match=r"(?s)ended 2 times without a result.*ZeroDivisionError"):
        slurm.SlurmQueue({}).run({tmp_path / "a": lambda: 1 / 0, tmp_path / "b": int}, lambda *job: stored.append(job))
    assert (stored, len(cluster.jobs())) == ([(tmp_path / "b", 0)], 3)


def test_the_second_timeout_asks_for_more_time(tmp_path):
    """Slurm looks for jobs that are over their limit only every 30 seconds, so this test does without it."""
    job = slurm._SlurmJob(tmp_path, int)
    assert [job.note_loss(state) for state in ("TIMEOUT", "PREEMPTED")] == [None, None]
    assert "--slurm time=" in job.note_loss("TIMEOUT")


def test_a_resumed_study_at_its_limit_of_jobs_waits_and_cancels_none(tmp_path, monkeypatch):
    """One job is running from before, and Slurm takes the other only once that has ended."""
    running, queue = slurm._SlurmJob(tmp_path / "a", int), {}
    queue[running.name] = slurm._QueueEntry(1, "RUNNING")

    def submit(_, job):
        if queue:
            raise slurm.FailedJobError("QOSMaxSubmitJobPerUserLimit")
        return end(job)

    def end(job):
        job.folder.mkdir(exist_ok=True)
        slurm.write_atomically(job.folder / slurm._RESULT, pickle.dumps(0))
        return 2

    def wait(_):
        if queue.pop(running.name, None):
            end(running)
        return queue

    monkeypatch.setattr("shutil.which", str)
    monkeypatch.setattr(slurm.SlurmQueue, "_submit", submit)
    monkeypatch.setattr(slurm, "_read_queue", lambda: queue)
    monkeypatch.setattr(slurm, "_await_queue", wait)
    monkeypatch.setattr(slurm, "_cancel", lambda _: pytest.fail("The running job was cancelled."))
    stored = []
    slurm.SlurmQueue({}).run({running.folder: int, tmp_path / "b": int}, lambda folder, _: stored.append(folder.name))
    assert stored == ["a", "b"]
