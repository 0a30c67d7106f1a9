"""No run changes a file of the user's, and a run's processes end with it."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from steepest import Command, SteepestError
from steepest.runners.command import snapshot
from steepest.runners.command.launchers import check_launcher, uses_srun
from steepest.runners.command.outcomes import outcome_of, why_unfinished
from steepest.runners.command.scoring import Scoring
from steepest.runners.command.supervisor import Limits

VANDAL = """
    import os, shutil, subprocess
    print(sorted(os.listdir()), open("best.pt").read(), open("link").read(), open("../data.txt").read())
    open("{project}/best.pt", "w").write("overwritten by its full path")
    open("link", "a").write(" through a link")
    open("../data.txt", "w").write("overwritten")
    subprocess.run("echo appended >> outputs/old.csv; mv notes.txt moved.txt", shell=True, check=True)
    os.rename("outputs", "archive")
    shutil.rmtree("archive")
    open("leftover.pt", "w").close()
    print(sorted(os.listdir()))
"""


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and "study" not in path.parts}


def refusal(finished):
    return "".join(event["reason"] for event in finished.all("refusal"))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_no_file_is_lost_and_no_leftover_reaches_the_next_run(launch, launcher, project, write):
    for name in "best.pt", "notes.txt", "outputs/old.csv", "../data.txt":
        write(name, f"<{name}>")
    (project / "link").symlink_to(project / "notes.txt")
    script = write("train.py", VANDAL.format(project=project))
    before, frozen = contents(project.parent), launcher()
    first, second = launch("python", script, on=frozen), launch("python", "train.py", on=frozen)
    assert (first.status, contents(project.parent)) == (0, before), first.output
    assert b"<best.pt> <notes.txt> <../data.txt>" in first.output
    assert b"leftover.pt" in first.output.splitlines()[1]
    assert second.output == first.output


@pytest.mark.parametrize(
    "action",
    [
        "open('../disk/best.pt', 'w')",
        "open('linked/best.pt', 'a')",
        "open(DISK + '/best.pt', 'r+')",
        "open('new', 'w').close(); os.replace('new', DISK + '/best.pt')",
        "os.remove('linked/best.pt')",
        "os.truncate(DISK + '/best.pt', 0)",
        "os.rename(DISK, DISK + '.old')",
        "shutil.rmtree('linked')",
    ],
)
def test_a_write_to_an_old_file_elsewhere_is_stopped_first(action, launch, project, write, monkeypatch):
    best = write("../disk/best.pt", "precious")
    (project / "linked").symlink_to(best.parent)
    monkeypatch.setenv("HF_HOME", str(best.parent))  # That does not make the whole disk a cache.
    finished = launch("python", "-c", f"import os, shutil; DISK = {str(best.parent)!r}\ntry: {action}\nexcept: pass")
    assert best.read_text() == "precious"
    assert f"about to change {best}" in refusal(finished)


def test_torch_and_safetensors_are_guarded_though_they_write_natively(launch, project, write):
    pytest.importorskip("safetensors")
    best = write("../disk/best.pt", "precious")
    (large := project / "large.bin").write_bytes(bytes(snapshot.LARGE_BYTES))
    saving = f"""
        import torch
        from safetensors.torch import load_file, save_file
        save_file({{}}, "../base.safetensors"), load_file("../base.safetensors")
        torch.save(1, "large.bin")
        print(torch.load("large.bin"))
        save_file({{"a": torch.ones(1)}}, {str(best)!r})
    """
    finished = launch("python", write("train.py", saving))
    assert (finished.output, large.stat().st_size, best.read_text()) == (b"1\n", snapshot.LARGE_BYTES, "precious")
    assert str(best) in refusal(finished)
    assert ("read", str(project.parent / "base.safetensors")) in {(read.kind, read.name) for read in finished.accesses}


def test_new_files_elsewhere_are_the_studys_until_the_user_writes_them(launch, launcher, project, write):
    cached, new = write("../cache/index", "old"), project.parent / "disk" / "last.pt"
    script = f"""
        import os
        os.makedirs({str(new.parent)!r}, exist_ok=True)
        for path in {str(new)!r}, {str(cached)!r}, "../beside":
            print("run", file=open(path, "a"))
    """
    command, options = ("python", write("train.py", script)), {"variables": {"HF_HOME": str(cached.parent)}}
    assert [launch(*command, **options).status for _ in range(2)] == [0, 0]
    assert new.read_text() == (project.parent / "beside").read_text() == "run\nrun\n"
    time.sleep(0.02)  # A file system's clock is coarse.
    new.write_text("trained for real")
    assert str(new) in refusal(launch(*command, **options))
    assert new.read_text() == "trained for real"


def test_a_checkpoint_that_another_job_saves_during_the_run_is_the_users(launch, project, write):
    best = write("../disk/best.pt", "old")
    saving = f"import os; os.system('echo theirs > {best}'); open({str(best)!r}, 'w')"  # The shell stands for that job.
    assert str(best) in refusal(launch("python", "-c", saving))
    assert best.read_text() == "theirs\n"
    one_rank = f"open({str(best.with_name('new.pt'))!r}, 'w').write('1')"
    assert launch("sh", "-c", f'for rank in 0 1; do {sys.executable} -c "{one_rank}"; done').status == 0


@pytest.mark.parametrize("is_covered", [True, False])
def test_native_code_loses_no_large_file(is_covered, launch, launcher, project, write, monkeypatch):
    monkeypatch.setattr(snapshot, "MOST_BYTES", 6 * snapshot.BYTES_FOR_EACH_FILE)
    for name in "data.bin", "features.h5", "frozen.bin":
        (project / name).write_bytes(b"x" * snapshot.LARGE_BYTES)
    (project / "frozen.bin").chmod(0o444)
    for number in range(10):
        write(f"images/cats/{number}.png", "cat")
    lines = "cat features.h5 images/cats/* | wc -c", "echo lost > features.h5", "rm images/cats/*", "cat features.h5"
    write("run.sh", "\n".join([*lines, "readlink data.bin frozen.bin"]))
    before, frozen = contents(project), replace(launcher(), is_parent=is_covered)
    if frozen.is_covered != is_covered:
        pytest.skip("This machine allows no overlay.")
    linked = [str(project / name) for name in (["data.bin", "frozen.bin"] if is_covered else ["frozen.bin"])]
    for _ in range(2):
        output = launch("sh", "run.sh", on=frozen).output.decode()
        assert output.split() == [str(snapshot.LARGE_BYTES + 30), "lost", *linked]
    assert contents(project) == before
    kept = sum(path.lstat().st_size for path in (project / "study").rglob("*"))
    assert kept // snapshot.LARGE_BYTES == (0 if is_covered else 1)


def test_an_overlay_guards_the_real_folder_and_keeps_its_tables(launch, launcher, project, write):
    notes = write("notes.txt", "precious")
    if not launcher().is_covered:
        pytest.skip("This machine allows no overlay.")
    script = """
        import os
        os.chdir(os.environ["ABOVE"] + "/project")
        os.system("echo lost > notes.txt")
        open("new.csv", "w").write("loss")
    """
    finished = launch("python", write("train.py", script), variables={"ABOVE": str(project.parent)})
    assert (notes.read_text(), [*map(finished.table, finished.tables)]) == ("precious", [b"loss"])


def test_data_that_can_be_neither_covered_nor_copied_is_refused(launch, launcher, project, monkeypatch):
    monkeypatch.setattr("steepest.runners.command.workspace.MOST_LARGE_BYTES", snapshot.LARGE_BYTES - 1)
    (project / "data.bin").write_bytes(bytes(snapshot.LARGE_BYTES))
    with pytest.raises(SteepestError, match=r"such as data\.bin.*read-only"):
        launch("true", on=replace(launcher(), is_parent=False))


def test_what_a_snapshot_copies_links_and_leaves_out(project, write, monkeypatch):
    monkeypatch.setattr(snapshot, "MOST_BYTES", 6 * snapshot.BYTES_FOR_EACH_FILE)
    names = "train.py lib/model.py small/a.txt train.log words.log wandb/x old/study.db .git/HEAD env/pyvenv.cfg"
    for name in *names.split(), *(f"images/{number}.png" for number in range(10)):
        write(name, "text")
    found = snapshot.survey(project, project / "study", wanted=[project / "words.log"])
    assert {kind: sorted(name for name in found if found[name].kind == kind) for kind in snapshot.EntryKind} == {
        "copied": ["lib/model.py", "small/a.txt", "train.py", "words.log"],
        "folder": ["lib", "small"],
        "left_out": ["old", "train.log", "wandb"],
        "linked": ["images"],
        "shared": [".git", "env"],
        "alias": [],
    }


def test_out_and_tables_are_kept_and_hidden_from_other_runs(launch, project, write):
    write("metrics.csv", "old\n")
    kept = project / "study" / "run-outputs" / "yours" / "0" / "out" / "model.pt"
    finished = launch("python", "-c", f"open({str(kept)!r}, 'w'); open('metrics.csv', 'a').write('new')")
    assert kept.exists()
    assert (finished.table("metrics.csv"), finished.appended_at) == (b"old\nnew", {"metrics.csv": 4})
    assert launch("find", ".", "-name", "model.pt").output == b""


@pytest.mark.parametrize(
    ("command", "old_bytes"),
    [
        (["sh", "-c", "echo 5 >> m.csv"], 7),
        (["python", "-c", "old = open('m.csv').read(); open('m.csv', 'w').write(old + '5')"], 7),
        (["python", "-c", "open('m.csv', 'w').write('loss\\n1\\n5')"], 0),  # It repeats an earlier, shorter run.
        (["sh", "-c", "(echo loss; echo 1) > m.csv"], 0),
    ],
)
def test_rows_from_before_the_run_are_known_however_they_were_kept(command, old_bytes, launch, write):
    os.utime(write("m.csv", "loss\n1\n"), (0, 0))
    assert launch(*command).appended_at == {"m.csv": old_bytes}


def test_a_score_file_may_lie_beside_the_working_folder(launch):
    finished = launch("python", "-c", "open('../m.csv', 'w').write('loss\\n5')")
    assert outcome_of(finished, Scoring("loss", False, score_from="../m.csv")).val == 5


def test_an_editable_install_of_the_folder_is_imported_from_the_snapshot(launch, launcher, project, write):
    write("src/package.py", "print('frozen')")
    site = write("../home/lib/python{}.{}/site-packages/own.pth".format(*sys.version_info), str(project / "src"))
    frozen = launcher()
    write("src/package.py", "print('edited')")
    python, variables = Path(sys.base_prefix, "bin", "python3"), {"PYTHONUSERBASE": str(site.parents[3])}
    assert launch(python, "-c", "import package", on=frozen, variables=variables).output == b"frozen\n"


def test_libraries_may_be_found_through_pythonpath_alone(launch, monkeypatch):
    monkeypatch.setattr(sys, "executable", str(Path(sys.base_prefix, "bin", "python3")))
    monkeypatch.setenv("PYTHONPATH", str(Path(psutil.__file__).parents[1]))
    assert launch("echo", "started").output == b"started\n"


def test_no_symbolic_link_is_needed(launch, project, write, monkeypatch):
    def refuse(*_):
        raise OSError(22, "A required privilege is not held by the client")

    monkeypatch.setattr(Path, "symlink_to", refuse)
    (large := project / "data.bin").write_bytes(b"x" * snapshot.LARGE_BYTES)
    finished = launch("python", "-c", "print(len(open('data.bin').read())); open('data.bin', 'w')")
    assert int(finished.output) == large.stat().st_size == snapshot.LARGE_BYTES


@pytest.mark.parametrize(
    ("line", "is_refused"),
    [
        ("docker run --gpus all -v $PWD:/w image python train.py", True),
        ("ssh node python train.py", True),
        ("sbatch --wait job.sh", True),
        ("PYTHONPATH=. python train.py", True),
        ("python -u -I train.py", True),
        ("srun --export=NONE python train.py", True),
        ("srun --gres=gpu:1 python -u train.py -I --docker run", False),
        ("PYTHONPATH=.:$PYTHONPATH torchrun train.py  # or: docker run", False),
        ("echo 'Start this with sbatch run.sh'", False),
    ],
)
def test_a_launcher_that_the_guard_does_not_reach_is_refused(line, is_refused, write):
    write("run.sh", line)
    command = Command("bash run.sh", score="loss", higher_is_better=False)
    if is_refused:
        with pytest.raises(SteepestError, match=r"could not reach the script.* run\.sh has"):
            check_launcher(command.arguments, command.named_paths)
    else:
        check_launcher(command.arguments, command.named_paths)
    assert uses_srun(command.arguments, command.named_paths) == line.startswith("srun")


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_the_scripts_processes_end_with_the_driver(how, project, write):
    started = project.parent / "started"
    write("run.sh", f"(setsid sh -c 'echo $$ > {started}; trap \"\" INT; exec sleep 60' &); sleep 60")
    driving = """
        import pathlib, signal
        from steepest.runners.command.launching import ChildConfig, Launcher, Limits, Snapshot, Start
        signal.signal(signal.SIGINT, signal.default_int_handler)
        study = pathlib.Path("study").resolve()
        launcher = Launcher(Snapshot.take(study.parent, study, {}), [study / "ledgers"])
        options = {"variables": {}, "config": ChildConfig(0, 0, None), "home": study / "run", "limits": Limits()}
        launcher.launch(Start((), arguments=["sh", "run.sh"], **options))
    """
    driver = subprocess.Popen([sys.executable, write("../drive.py", driving)], stderr=subprocess.DEVNULL)
    try:
        wait_until(lambda: started.exists() and started.read_text())
        family = [*psutil.Process(driver.pid).children(recursive=True), psutil.Process(int(started.read_text()))]
        os.kill(driver.pid, how)
        driver.wait()
        wait_until(lambda: not any(one.is_running() and one.status() != psutil.STATUS_ZOMBIE for one in family))
    finally:
        driver.kill()


def test_a_silent_run_is_ended_and_failed(launch):
    assert "hung" in why_unfinished(launch("sleep", "60", limits=Limits(silence=0.3)))
