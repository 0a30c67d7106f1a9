"""The working folder is guarded, by an overlay or by a copy, and a run's processes end with it."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from steepest.runners.command.inside.orders import Orders
from steepest.runners.command.launching import Launcher
from steepest.runners.command.outcomes import outcome_of

VANDAL = """
    import os, shutil, subprocess
    here = os.path.dirname(os.path.abspath(__file__))
    print(sorted(os.listdir()), open("best.pt").read(), open("link").read(), open("../data.txt").read())
    open(os.path.join(here, "best.pt"), "w").write("overwritten")
    open("link", "a").write(" through a link")
    subprocess.run("echo appended >> logs/old.log; mv notes.txt moved.txt", shell=True, check=True)
    shutil.rmtree("logs")
    open("leftover.pt", "w").close()
    print(sorted(os.listdir()))
"""


@pytest.fixture(params=["overlay", "copy"])
def guard(request, launcher, launch):
    launcher.has_overlay = None if request.param == "overlay" else False
    launch("true")
    if request.param == "overlay" and not launcher.has_overlay:
        pytest.skip("this system allows no overlay")
    return request.param


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and "study" not in path.parts}


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_no_file_is_lost_and_no_leftover_reaches_the_next_run(guard, launch, project, write):
    for name in "best.pt", "notes.txt", "logs/old.log", "../data.txt":
        write(name, f"<{name}>")
    (project / "link").symlink_to(project / "notes.txt")
    script = write("train.py", VANDAL)
    before = contents(project)
    first, second = launch("python", script), launch("python", "train.py")
    assert (first.status, contents(project)) == (0, before), first.output
    assert b"<best.pt> <notes.txt> <../data.txt>" in first.output
    assert b"leftover.pt" in first.output.splitlines()[1]
    assert second.output == first.output
    assert ("file", str(project / "best.pt")) in second.reads


def test_a_full_path_does_not_get_round_the_guard(guard, launch, project, write):
    best = write("best.pt", "precious")
    write("train.py", f"open({str(best)!r}, 'w').write('overwritten')")
    finished = launch("python", "train.py")
    assert best.read_text() == "precious"
    assert bool(finished.all("refusal")) == (guard == "copy")


@pytest.mark.filterwarnings("ignore:.*changed during a run")
def test_what_native_code_overwrites_by_a_full_path_is_not_lost(guard, launch, launcher, write):
    best = write("best.pt", "precious")
    write("run.sh", f"echo overwritten > {best}")
    launch("sh", "run.sh")
    assert (best if guard == "overlay" else launcher.outputs / "rescued" / "best.pt").read_text() == "precious"


def test_out_is_kept_and_hidden_from_other_runs(guard, launch, launcher):
    kept = launcher.outputs / "1" / "out" / "model.pt"
    launch("touch", kept)
    assert kept.exists()
    assert launch("find", ".", "-name", "model.pt").output == b""


def test_data_is_not_copied_for_each_run(guard, launch, launcher, write):
    write("data.bin", "x")
    assert len({launch("stat", "-c", "%i %z", "data.bin").output for _ in range(2)}) == 1
    launcher.tidy()
    assert not list(launcher.outputs.rglob("data.bin"))


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_the_scripts_processes_end_with_the_driver(guard, how, launcher, project, write):
    best, started = write("best.pt", "precious"), project.parent / "started"
    write(
        "run.sh", f"echo lost > best.pt; (setsid sh -c 'echo $$ > {started}; trap \"\" INT; exec sleep 60' &); sleep 60"
    )
    driver = subprocess.Popen(
        [
            sys.executable,
            "-c",
            "import pathlib, signal; from steepest.runners.command.launching import Launcher, Orders\n"
            "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
            "here = pathlib.Path.cwd(); launcher = Launcher(here, here / 'study')\n"
            f"launcher.has_overlay = {launcher.has_overlay}\n"
            "launcher.launch(['sh', 'run.sh'], {}, Orders(0, 0, None), here / 'study' / 'run')",
        ],
        stderr=subprocess.DEVNULL,
    )
    try:
        wait_until(lambda: started.exists() and started.read_text())
        family = [*psutil.Process(driver.pid).children(recursive=True), psutil.Process(int(started.read_text()))]
        os.kill(driver.pid, how)
        driver.wait()
        wait_until(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in family))
    finally:
        driver.kill()
    assert best.read_text() == "precious"


def test_a_linked_folder_of_checkpoints_is_under_the_overlay_too(project, write):
    best = write("../scratch/best.pt", "precious")
    (project / "checkpoints").symlink_to(best.parent)
    launcher = Launcher(project, project / "study")
    command = ["sh", "-c", "cat checkpoints/best.pt; rm checkpoints/best.pt"]
    finished = launcher.launch(command, {}, Orders(0, 0, None), project / "study" / "run")
    if not launcher.has_overlay:
        pytest.skip("this system allows no overlay")
    assert (finished.status, finished.output, best.read_text()) == (0, b"precious", "precious")


def test_a_silent_run_is_ended_and_failed(launcher):
    finished = launcher.launch(["sleep", "60"], {}, Orders(0, 0, None, patience=0.5), launcher.outputs / "run")
    assert "hung" in outcome_of(finished, "loss").error
