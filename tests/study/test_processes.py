"""Studies across real processes: workers, kills, edits between runs, and a Dask cluster on the loopback address."""

import json
import os
import re
import signal
import sqlite3
import sys
import threading
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import steepest
from steepest import Contender, SteepestError
from steepest.execution import devices, shipping
from steepest.execution.executor import Executor, WorkerLostError
from steepest.execution.jobs import Ended, Job
from steepest.records import Outcome

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

# No `__main__` guard, a lambda, and a neighbour whose global the script changes.
TASK = """
import torch, steepest
import network
network.WIDTH = 8
inputs = torch.randn(300, 6, generator=torch.Generator().manual_seed(0))
task = steepest.Task(lambda: network.build(), (inputs, inputs.argmax(1)), loss=network.loss, epochs=2)
optimizers, options = ["sgd", "adam", network.Mine], {"repeats": 6, "trials": 3, "lr": (0.01, 1), "device": "cpu"}
"""
# With two workers it waits to be killed. With one, it kills that worker, and later presses Ctrl-C.
DRIVER = """
import psutil, signal, sys, time
import steepest.report.study as pages
pages.full_page = pages.terminal_page  # Charts are slow to draw, and have their own tests.
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job starts with it ignored.
workers, ended = int(sys.argv[1]), []

def disturb(run):
    ended.append(run)
    if workers == 2 and len(ended) == 20:
        print("waiting", flush=True)
        time.sleep(600)
    if workers == 1 and len(ended) == 2:
        [worker] = [child for child in psutil.Process().children() if "popen_loky" in " ".join(child.cmdline())]
        worker.kill()
    if workers == 1 and len(ended) == 15:
        signal.raise_signal(signal.SIGINT)

steepest.compare(task, optimizers, out="study", workers=workers, callbacks=[disturb], **options)
"""
NETWORK = """
import torch
from steepest.optim import SGD
WIDTH = 1

class Net(torch.nn.Sequential):
    def forward(self, x):
        return super().forward(x)

class Mine(SGD):
    def step(self, closure=None):
        self.count = getattr(self, "count", 0) + 1
        return super().step(closure) if self.count < 1000 else None

def build():
    return Net(torch.nn.Linear(6, WIDTH), torch.nn.Dropout(0.1), torch.nn.Linear(WIDTH, 6))

def loss(outputs, targets):
    return torch.nn.functional.cross_entropy(outputs, targets, label_smoothing=0.1 if "a" in {"a", "b", "c"} else 0)
"""


def stored(folder):
    """Each stored run's row, which holds its seconds and so changes if the run is redone."""
    with closing(sqlite3.connect(folder / "study.db")) as database:
        return dict(database.execute("SELECT key, outcome FROM outcomes"))


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@posix
def test_a_study_survives_kills_and_interruptions_and_redoes_only_what_an_edit_touches(
    python, study, numbers, tmp_path, monkeypatch
):
    def in_this_process(network, **changes):
        (tmp_path / "network.py").write_text(network)
        monkeypatch.delitem(sys.modules, "network", raising=False)
        exec(compile(TASK, tmp_path / "script.py", "exec"), script := {"__name__": "__main__"})
        return study(script["task"], script["optimizers"], **script["options"] | changes)

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "network.py").write_text(NETWORK)
    folder = tmp_path / "study"

    driver = python(TASK + DRIVER, 2)
    assert driver.stdout.readline() == "waiting\n", driver.communicate()[1]
    running = steepest.load(folder).study
    assert len(running.runs) == 9 * len(running.untrained) > 0
    workers = psutil.Process(driver.pid).children(recursive=True)
    driver.kill()
    wait_until(lambda: all(map(has_ended, workers)), seconds=30)
    kept = stored(folder)
    assert len(workers) >= 2
    assert 20 <= len(kept) < 40

    assert "The same command resumes" in python(TASK + DRIVER, 1).communicate(timeout=240)[1]
    assert 0 < len(json.loads((folder / "results.json").read_text())["runs"]) < 54

    assert numbers(in_this_process(NETWORK)) == numbers(in_this_process(NETWORK, out=tmp_path / "smooth"))
    assert len(stored(folder)) == 60
    # The optimizer's edit shows only after a thousand steps; the comment and the new function change nothing.
    in_this_process("# A comment\ndef unused(): pass\n" + NETWORK.replace("< 1000", "< 2000"))
    assert len(stored(folder)) == 60 + 18
    assert kept.items() <= stored(folder).items()


class Crashes(torch.optim.SGD):
    """In a worker, dies as native code does, hangs, or runs out of memory."""

    def __init__(self, params, lr=0.1, driver=0, how="crash"):
        super().__init__(params, lr)
        self.driver, self.how = driver, how

    def step(self, closure=None):
        self.steps = getattr(self, "steps", 0) + 1
        if os.getpid() != self.driver and self.steps > 4:  # after the probe steps
            while self.how == "hang":
                time.sleep(0.1)
            if self.how == "crash":
                os.kill(os.getpid(), signal.SIGSEGV)
            torch.empty(2**60, dtype=torch.uint8)
        return super().step(closure)


@posix
def test_the_study_outlives_a_worker_that_crashes_or_hangs(study, small_task, blobs, monkeypatch):
    monkeypatch.setattr(
        "steepest.runners.task.runner.TaskRunner._patience", lambda _, run: 2 if run.name == "hang" else 99
    )
    monkeypatch.setattr("steepest.study.retries.ATTEMPTS", 1)  # Each attempt would start new workers.
    faults = "hang", "crash"  # The hang meets a worker that is warm, and so is not taken for a slow import.
    broken = [Contender(how, Crashes, fixed={"driver": os.getpid(), "how": how}) for how in faults]
    # A loader with workers of its own, inside a worker.
    loader = DataLoader(TensorDataset(*blobs()), 25, num_workers=1, persistent_workers=True)
    task = small_task(train=loader, test=blobs(seed=1), epochs=1)
    runs = study(task, ["adam", "sgd", *broken], trials=0, workers=1).study.runs
    _, sound, hang, crash = (run.outcome for run in runs)
    assert (sound.status, sound.ways) == ("ok", ["workers"])
    assert (crash.status, hang.status) == ("failed", "failed")
    assert "SIGSEGV" in crash.error
    assert re.search(r"no step for 2 s.*line \d+ in step", hang.error, re.DOTALL)


class Threads(Executor):
    """Two threads as workers. The assignment is the function that does a job."""

    workers = 2
    _result, _abandon = staticmethod(Future.result), staticmethod(Future.cancel)

    def _send(self, assignment):
        self.pool = ThreadPoolExecutor(self.workers)
        self.do = assignment

    def _submit(self, job):
        return self.pool.submit(self.do, job)

    def close(self):
        self.pool.shutdown()


@pytest.mark.parametrize("lost", [None, 1])
def test_workers_get_more_jobs_while_the_audit_runs(lost):
    events, last_has_begun = [], threading.Event()

    def do(job):
        if job.runs == (lost,) and "audited" not in events:
            raise WorkerLostError
        if job.runs == (9,):
            last_has_begun.set()
        return Ended([Outcome("ok")])

    def audit():
        assert last_has_begun.wait(60)
        events.append("audited")

    with closing(Threads()) as threads:
        threads.run(do, deque(Job((n,)) for n in range(10)), lambda job, _: events.extend(job.runs), audit)
    assert (events[0], sorted(events[1:])) == ("audited", list(range(10)))


def test_a_run_that_kills_workers_with_a_speedup_is_tried_without_it():
    def do(job):
        if job.speedups:
            raise WorkerLostError
        return Ended([Outcome("ok")])

    ended = []
    with closing(Threads()) as threads:
        threads.run(do, deque([Job(("a", "b"), frozenset({"lanes"}))]), lambda job, _: ended.extend(job.runs))
    assert sorted(ended) == ["a", "b"]


def test_a_start_that_is_slow_once_in_each_process_is_no_hang(study, small_task, monkeypatch):
    def penalty(_):
        if vars(sys).get("warmed_up") != "for this test":  # as a library compiles its kernels
            sys.warmed_up = "for this test"
            time.sleep(2)
        return 0

    monkeypatch.setattr(sys, "warmed_up", None, raising=False)
    for name in "LEAST_PATIENCE", "SLOW_STEPS":
        monkeypatch.setattr(f"steepest.runners.task.runner.{name}", 1)
    assert study(small_task(penalty=penalty), ["sgd", "adam"], trials=0, workers=1).study.task.ways["workers"] == ""


def test_what_a_worker_would_get_wrong_trains_here(study, small_task, numbers, monkeypatch, tmp_path):
    """The tasks are one suite, so that they share the start of one worker."""

    def late(self, x):
        self.calls = getattr(self, "calls", 0) + self.training
        return x.tanh() * (1 + (self.calls > 25) / 100)

    class Wrapper:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):  # This never ends while pickle has yet to give it `inner`.
            return getattr(self.inner, name)

    monkeypatch.setattr(nn.Tanh, "forward", late)
    monkeypatch.setenv("MKL_NUM_THREADS", "01")
    lock, scale = threading.Lock(), Wrapper(torch.zeros(1))
    by_reason = {
        "numbers differ in a worker": small_task(model=lambda: nn.Sequential(nn.Linear(6, 3), nn.Tanh()), steps=30),
        "cannot be sent": small_task(penalty=lambda _: float(lock.locked())),
        "RecursionError": small_task(penalty=lambda _: scale.sum()),
        "other files or variables": small_task(penalty=lambda _: 0 * int(os.environ["MKL_NUM_THREADS"])),
    }
    greedy = Contender("greedy", Crashes, fixed={"driver": os.getpid(), "how": "memory"})
    study = partial(study, by_reason | {"sound": small_task()}, ["adam", "sgd", greedy], trials=0)
    suite, plain = study(workers=1), study(fast=False, out=tmp_path / "plain")
    for reason in by_reason:
        assert reason in suite[reason].study.task.ways["workers"]
        assert numbers(suite[reason]) == numbers(plain[reason])
        assert {run.outcome.status for run in suite[reason].study.runs} == {"ok"}
    out_of_memory = suite["sound"].study.runs[-1].outcome
    assert (out_of_memory.status, out_of_memory.ways, out_of_memory.attempts) == ("ok", [], 2)
    study(callbacks=[pytest.fail])  # Every run can be reused.


def test_what_cannot_be_pickled_is_named():
    with pytest.raises(SteepestError, match="lock"):
        shipping.pack(threading.Lock())


def test_workers_map_one_copy_of_the_data_and_cannot_change_it(tmp_path):
    table = torch.arange(100_000.0).to(torch.bfloat16)
    parts = shipping.pack({"table": table, "view": table[::2], "array": torch.ones(50_000).numpy()})
    assert sum(part.nbytes for part in parts) < 410_000
    spans = shipping.write(parts, tmp_path / "parcel")
    first, second = (shipping.unpack(shipping.read(tmp_path / "parcel", spans)) for _ in range(2))
    first["table"].zero_()
    assert not first["view"].any()
    assert second["view"].equal(table[::2])
    assert not second["array"].flags.owndata


def test_the_default_worker_count_respects_a_containers_memory(tmp_path, monkeypatch):
    for name, text in {
        "memory.max": 5 * 2**29,
        "memory.current": 2**30,
        "memory.stat": f"inactive_file {2**29}",
    }.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr("steepest.memory._cgroup_folders", lambda: [tmp_path])
    monkeypatch.setattr("loky.cpu_count", lambda: 64)
    count = partial(devices.default_workers, [torch.device("cpu")])
    assert [count(1), count(32), count(1, 2**29), count(1, 2**40)] == [4, 2, 2, 1]


class Fatal(torch.optim.SGD):
    """Kills the first worker that it meets, once."""

    def __init__(self, params, lr=0.1, driver=0, mark=""):
        super().__init__(params, lr)
        if driver and os.getpid() != driver:
            with suppress(FileExistsError):
                Path(mark).touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)


@posix
def test_a_cluster_that_loses_a_worker_gives_the_local_numbers(study, small_task, numbers, tmp_path):
    distributed = pytest.importorskip("distributed")
    fatal = Contender("fatal", Fatal, fixed={"driver": os.getpid(), "mark": str(tmp_path / "killed")})
    study = partial(study, small_task(steps=30), ["adam", fatal, "sgd"], repeats=2, trials=4, lr=(0.01, 1))
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, silence_logs=50, **settings) as cluster:
        remote = study(cluster=cluster.scheduler_address, workers=None, out=tmp_path / "remote")
        assert not any(name.startswith("steepest") for name in cluster.scheduler.worker_plugins)
    assert (tmp_path / "killed").exists()
    assert numbers(remote) == numbers(study())
