"""What counts as a change to a script's study, and what `steepest resume` makes of it."""

import shutil
import stat
import sys
from functools import partial

import pytest

import steepest
from steepest import Command, SteepestError, cli
from steepest.runners.command.inputs import Inputs
from steepest.runners.command.snapshot import LARGE_BYTES

READER = """
    import glob, os, sys
    sys.path.insert(0, "..")
    import helper, model, zoo
    everything = dict(os.environ)
    os.environ.get("DATA" + "SET"), everything.get("COPIED"), os.environ.get("SLURM_JOB_ID")
    [open(name).read() for name in glob.glob("data/*.csv")], glob.glob("*.csv")
    try:
        open("optional.txt")
    except FileNotFoundError:
        pass
    open(".git/HEAD").read(), open("../.git/HEAD").read()
    open("scratch/count", "a+").write("1"), open("scratch/count").read()
    open("best.pt", "w").write("mine"), open("best.pt").read(), open("results.json", "w")
"""
CHANGES = {
    "helper.py": "helper.py has changed",
    "../model.py": "model.py has changed",
    "settings/env.sh": "settings/env.sh has changed",
    "data/a.csv": "data/a.csv has changed",
    "data/b.csv": "data/b.csv is new",
    "optional.txt": "optional.txt is new",
    "override.yaml": "override.yaml is new",
    "native.dat": "native.dat has changed",
    "large.bin": "large.bin has changed",
}
NO_CHANGES = "README.md plot.py new.py job.sh best.pt results.json slurm-2.out data/notes.txt wandb/config.yaml"
SCRIPT = """
    import math, os, random, sys
    name, lr = sys.argv[1], float(sys.argv[2])
    print(*sys.argv, os.environ.get("API_KEY"), file=open({starts!r}, "a"))
    print(sys.argv, os.environ.get("API_KEY"))
    open(sys.argv[3] + "/weights", "w").write("{level}")
    print(sys.argv, file=open("train.log", "w"))
    assert name != "broken", sys.argv
    noise = random.random() / 100 + float(os.environ["BIAS"]) + float(open({outside!r}).read())
    for epoch in 2, 1, 3:
        print("val loss", {level} + epoch + len(name) + math.log10(lr / 0.01) ** 2 / 10 + noise)
"""


def test_only_what_could_alter_a_run_is_a_change(launch, launcher, project, write, monkeypatch):
    for name in *(name for name, said in CHANGES.items() if "changed" in said), *NO_CHANGES.split()[:2], "best.pt":
        write(name, "# old")
    heads = write(".git/HEAD", "main"), write("../.git/HEAD", "main")
    write("results.json", "{}"), write("job.sh", "steepest compare --runs $RUNS"), write("train.py", READER)
    write("run.sh", f". settings/env.sh; echo $FROM_SHELL $SLURM_JOB_ID; {sys.executable} train.py")
    (project / "large.bin").write_bytes(bytes(LARGE_BYTES))
    site = write("../site-packages/zoo.py", "").parent
    write("../site-packages/zoo-1.0.dist-info/RECORD", "zoo.py,,")
    monkeypatch.setenv("PYTHONPATH", str(site))
    (project / "scratch").symlink_to(write("../scratch/count", "").parent)
    frozen = launcher()
    inputs = Inputs.start(frozen.snapshot, [project / "run.sh"], reads=[project / "native.dat"])
    for _ in range(2):
        finished = launch("sh", "run.sh", on=frozen)
        assert (finished.status, inputs.add(finished.accesses, finished.began)) == (0, []), finished.output
        inputs.is_settled = True

    def changes():
        return [change.removeprefix(f"{project.parent}/") for change in inputs.changes(project / "study")]

    for name in *NO_CHANGES.split(), *heads:
        write(name, "steepest compare")
    write("../site-packages/other-1.0.dist-info/RECORD", "other.py,,")
    for name in "SLURM_JOB_ID", "TERM", "CUDA_VISIBLE_DEVICES", "UNUSED", "RUNS":
        monkeypatch.setenv(name, "another")
    assert changes() == []
    for name in "DATASET", "COPIED", "FROM_SHELL":
        with monkeypatch.context() as patch:
            patch.setenv(name, "another")
            assert changes() == [f"the variable {name} has changed"]
    for name, said in CHANGES.items():
        assert changes() == []  # The last edit has been undone.
        write(name, "# new")
        assert changes() == [said]
        write(name, "# old") if "changed" in said else (project / name).unlink()
    (site / "zoo-1.0.dist-info").rename(site / "zoo-2.0.dist-info")
    assert inputs.live_changes() == ["large.bin has changed", "zoo-1.0 is now zoo-2.0"]


@pytest.mark.parametrize("place", ["shards", "../shards", "linked"])
def test_each_file_of_a_data_set_counts_though_few_are_noted(place, launch, launcher, project, write):
    (project / "linked").symlink_to(write("../disk/notes.txt", "").parent)
    files = [write(f"{place}/{number}.npy", "old") for number in range(30)]
    reading = f"""
        for number in range(30):
            open(f"{place}/{{number}}.npy").read()
        for number in range(30):
            open(f"{place}/{{number}}.cache", "w").write("mine"), open(f"{place}/{{number}}.cache").read()
    """
    script = write("train.py", reading)
    frozen = launcher()
    inputs = Inputs.start(frozen.snapshot, [], [])
    for _ in range(2):
        finished = launch("python", script, on=frozen)
        assert (finished.status, inputs.add(finished.accesses, finished.began)) == (0, []), finished.output
        inputs.is_settled = True
    assert len([access for access in finished.accesses if access.name.endswith(".npy")]) < 15
    write(f"{place}/notes.txt", "new")
    assert inputs.changes(project / "study") == []
    files[-1].write_text("new")
    inputs.save()
    (change,) = Inputs.load(frozen.snapshot).changes(project / "study")[:1]
    assert change.endswith(("shards/29.npy has changed", "/*.npy has changed"))


@pytest.mark.parametrize(
    ("place", "path"),
    [("images", "images"), ("../images", "../images"), ("images", "link"), ("images", "~/project/images")],
)
def test_a_new_file_or_class_in_a_listed_folder_counts(place, path, launch, launcher, project, write):
    write(f"{place}/cats/1.jpg", "cat")
    (project / "link").symlink_to("images")
    frozen = launcher()
    inputs = Inputs.start(frozen.snapshot, [], [])
    reading = f"import glob, os; [open(name) for name in glob.glob(os.path.expanduser('{path}/*/*.jpg'))]"
    finished = launch("python", "-c", reading, on=frozen, variables={"HOME": str(project.parent)})
    inputs.add(finished.accesses, finished.began)
    inputs.is_settled = True
    write(f"{place}/cats/notes.txt", "new")
    assert inputs.changes(project / "study") == []
    for count, name in enumerate(["cats/2.jpg", "dogs/1.jpg"], 1):
        write(f"{place}/{name}", "new")
        assert len(inputs.changes(project / "study")) == count


class Project:
    """A script that is told its optimizer, and needs no torch."""

    def __init__(self, write, folder):
        self.write, self.folder, self.outside = write, folder / "study", write("../disk/offset.json", "0")
        self.log = write("../disk/starts", "")
        self.edit(level=0)

    def edit(self, level):
        self.write("train.py", SCRIPT.format(starts=str(self.log), outside=str(self.outside), level=level))

    @property
    def starts(self):
        return len(self.log.read_text().splitlines())

    def compare(self, optimizers=("a", "bb"), **options):
        words = [sys.executable, "train.py", "{optimizer}", "{lr}", "{out}", "--token=hf_MADEUP"]
        command = Command(words, score="val loss", higher_is_better=False)
        options = ({} if "runs" in options else {"repeats": 1, "trials": 0}) | options
        return steepest.compare(command, list(optimizers), out=self.folder, device="cpu", **options)


@pytest.fixture
def told(write, project, monkeypatch):
    monkeypatch.setenv("BIAS", "0")
    return Project(write, project)


@pytest.fixture
def no_pages(monkeypatch):
    monkeypatch.setattr("steepest.results.Results.save", lambda self: None)


def scores(results):
    return [run.outcome.val for run in results.study.runs]


def test_an_edit_starts_anew_and_undoing_it_brings_the_old_runs_back(told, no_pages, capsys):
    first = scores(told.compare(callbacks=[lambda run: told.edit(level=100)]))
    assert max(first) < 100
    assert scores(told.compare()) == pytest.approx([score + 100 for score in first])
    assert "starts anew, as train.py has changed" in " ".join(capsys.readouterr().err.split())
    starts = told.starts
    told.edit(level=0)
    assert scores(told.compare()) == first
    assert scores(told.compare(score_at="best")) == pytest.approx([score - 2 for score in first])
    assert told.starts == starts
    assert sorted(file.read_text() for file in told.folder.rglob("weights")) == ["0"] * 3 + ["100"] * 3


def test_a_change_outside_the_snapshot_stops_the_study_and_its_run_does_not_count(told, no_pages):
    with pytest.raises(SteepestError, match=r"offset\.json has changed"):
        told.compare(callbacks=[lambda run: told.outside.write_text("100")])
    told.outside.write_text("0")
    assert max(scores(told.compare())) < 100


def test_resume_carries_on_from_the_snapshot_wherever_it_is_called(told, no_pages, monkeypatch, tmp_path):
    told.compare(runs=8)
    done = told.log.read_text().splitlines()
    told.edit(level=100)
    monkeypatch.delenv("BIAS")
    monkeypatch.chdir(tmp_path)
    cli.app(["resume", "project/study", "--runs", "12", "-o", "ccc"], standalone_mode=False)
    runs = steepest.load(told.folder).study.runs
    assert {run.optimizer for run in runs} == {"a", "bb", "ccc"}
    assert max(run.outcome.val for run in runs) < 100
    assert not {*done} & {*told.log.read_text().splitlines()[len(done) :]}


def test_one_study_of_several_can_be_resumed(project, write, no_pages, monkeypatch):
    monkeypatch.setattr("steepest.results.Suite.save", lambda self: None)
    write("train.py", "import random, sys; print('loss', int(sys.argv[2]) + random.random())")
    command = Command([sys.executable, "train.py", "{optimizer}", "{width}"], score="loss", higher_is_better=False)
    steepest.compare(command, ["a"], vary={"width": [10, 20]}, repeats=1, trials=0, out="study")
    (point,) = project.glob("study/width-20*")
    cli.app(["resume", str(point), "-o", "bb"], standalone_mode=False)
    assert [int(score) for score in scores(steepest.load(point))] == [20, 20]
    with pytest.raises(SteepestError, match="give the folder of one"):
        cli.app(["resume", "study"], standalone_mode=False)


def test_a_study_follows_its_renamed_folder(told, no_pages, project, monkeypatch):
    told.compare()
    starts, renamed = told.starts, project.rename(project.with_name("renamed"))
    monkeypatch.chdir(renamed.parent)
    cli.app(["resume", "renamed/study", "-o", "ccc"], standalone_mode=False)
    assert told.starts == starts + 1
    monkeypatch.chdir(renamed)
    told.folder = renamed / "study"
    assert [run.outcome.status for run in told.compare(["a", "bb", "ccc"]).study.runs] == ["ok"] * 3
    assert (told.starts, project.exists()) == (starts + 1, False)


def test_secrets_are_only_in_files_that_no_one_else_can_read(told, write, monkeypatch):
    monkeypatch.setattr("steepest.study.retries.ATTEMPTS", 1)
    monkeypatch.setenv("API_KEY", "key_MADEUP")
    write(".env", "PASSWORD=env_MADEUP")
    results = told.compare(["a", "bb", "broken"])
    (failure,) = {run.outcome.error for run in results.study.runs} - {None}
    assert b"hf_MADEUP" in (told.folder / failure.split()[-1].rstrip(".")).read_bytes()
    secret = [file for file in told.folder.rglob("*") if file.is_file() and b"_MADEUP" in file.read_bytes()]
    assert {"output.txt", "snapshot.json", ".env"} <= {file.name for file in secret}
    assert not [file for file in secret if file.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)]
    assert (told.folder / "report.html").exists()


def test_a_dry_run_knows_its_studys_runs_and_may_save_over_what_they_made(told, no_pages, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    told.compare()
    starts = told.starts
    assert told.compare(["a", "bb", "ccc"], dry_run=True).runs == 1
    assert told.starts == starts + 1


def test_a_script_that_failed_is_not_held_to_its_snapshot(project, study, write):
    write("train.py", "import os, random; assert os.path.exists('data'); print('loss', random.random())")
    command = Command([sys.executable, "train.py", "{optimizer}"], score="loss", higher_is_better=False)
    with pytest.raises(SteepestError, match="first run failed"):
        study(command, ["a"], trials=0)
    write("data", "")
    results = study(command, ["a"], trials=0)
    assert [run.outcome.status for run in results.study.runs] == ["ok"]
    assert len(list(results.folder.glob("snapshots/*/files"))) == 1


def test_data_that_is_named_like_a_log_is_pointed_out_and_then_kept_by_reads(project, study, write):
    data = write("data/train.out", "7")
    write("train.py", "import random; print('loss', int(open('data/train.out').read()) + random.random())")
    command = partial(Command, [sys.executable, "train.py", "{optimizer}"], score="loss", higher_is_better=False)
    with pytest.raises(SteepestError, match=r"add --reads data.train\.out"):
        study(command(), ["a"], trials=0)
    folder = study(command(reads="data"), ["a"], trials=0).folder
    shutil.rmtree(data.parent)
    cli.app(["resume", str(folder), "-o", "b"], standalone_mode=False)
    assert [int(score) for score in scores(steepest.load(folder))] == [7, 7]
