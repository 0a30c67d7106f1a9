"""A script's study through `steepest compare --cluster slurm` and `steepest resume`."""

import csv
import shlex
import sys

# It needs no torch. Its fourth start waits to be pre-empted, and then exits as though it were done, as Lightning does.
SCRIPT = """
import math, os, random, signal, sys, time
name, lr, seed, starts = sys.argv[1], float(sys.argv[2]), sys.argv[3], sys.argv[4]
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
print("val loss 99", flush=True)
with open(starts, "a+") as file:
    print(os.environ["SLURM_JOB_ID"], name, lr, seed, file=file, flush=True)
    file.seek(0)
    if [line.split()[0] for line in file].index(os.environ["SLURM_JOB_ID"]) == 3:
        time.sleep(600)
print("val loss", 1 + (name == "b") + (math.log10(lr) + 3) ** 2 / 10 + random.Random(seed).random() / 100)
"""


def test_a_study_survives_a_killed_driver_and_a_preempted_job(cluster, tmp_path):
    (work := tmp_path / "work").mkdir()
    (work / "train.py").write_text(SCRIPT)
    (work / "run.sh").write_text(f'srun {shlex.quote(sys.executable)} train.py "$@"\n')
    record, out, steepest = tmp_path / "starts", tmp_path / "study", (sys.executable, "-m", "steepest")

    def starts():
        return [line.split() for line in record.read_text().splitlines()] if record.exists() else []

    # The driver has no GPU, though its jobs are said to.
    where = "--cluster", "slurm", "--slurm", "time=10", "--device", "cuda", "--out", out
    command = "--command", f"bash run.sh {{optimizer}} {{lr}} {{seed}} {record}", "--score", "val loss", "--minimize"
    driver = cluster.start(*steepest, "compare", *command, "-o", "a", "-o", "b", "--runs", 8, *where, cwd=work)
    cluster.wait_until(lambda: starts()[3:] or driver.poll() is not None)
    driver.kill()
    job, *preempted = starts()[3]
    cluster.call("scancel", "--signal=TERM", job)
    (work / "train.py").write_text("raise SystemExit('edited meanwhile')")

    driver = cluster.start(*steepest, "resume", out, cwd=tmp_path)
    printed = driver.communicate()[0]
    assert driver.returncode == 0, printed
    runs = list(csv.DictReader((out / "runs.csv").read_text().splitlines()))
    assert len(runs) >= 6
    assert all(run["status"] == "ok" and float(run["val"] or run["test"]) < 9 for run in runs)
    assert "Use a" in printed
    # Every start was a job of its own, and only the pre-empted run was started twice.
    assert sorted((job for job, *_ in starts()), key=int) == cluster.jobs()
    trained = [run for _, *run in starts()]
    assert [run for run in trained if trained.count(run) > 1] == [preempted, preempted]
