"""These tests submit and cancel jobs, so they run only on a Slurm that was started for them, as `.ci/run` does."""

import os
import subprocess
import time

import pytest


class Cluster:
    """The test's view of Slurm, and of the jobs that were submitted since the test began."""

    def __init__(self):
        self.earlier, self.drivers = set(), []
        self.earlier = set(self.jobs())

    def call(self, *command):
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def jobs(self, states="all"):
        listed = self.call("squeue", "--noheader", f"--states={states}", "--format=%A").split()
        return sorted(set(listed) - self.earlier, key=int)

    def start(self, *command, **options):
        """Start a driver, whose SIGINT raises KeyboardInterrupt even if this process ignores that signal."""
        options |= {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        self.drivers.append(subprocess.Popen(["env", "--default-signal=INT", *map(str, command)], **options))
        return self.drivers[-1]

    def wait_until(self, condition):
        deadline = time.monotonic() + 300
        while not (found := condition()):
            assert time.monotonic() < deadline
            time.sleep(0.1)
        return found


@pytest.fixture
def cluster():
    if not os.environ.get("WITH_SLURM"):
        pytest.skip("needs a Slurm of its own")
    yield (cluster := Cluster())
    for driver in cluster.drivers:
        with driver:
            driver.kill()
    if left := cluster.jobs("pending,running"):
        cluster.call("scancel", "--full", "--signal=KILL", *left)
