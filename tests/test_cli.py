import json
import logging
import sys

import pytest

import steepest
from steepest import cli


@pytest.fixture
def steepest_command(tmp_path, monkeypatch, capsys):
    """Run the command line in an empty folder; gives its exit code, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STEEPEST_DATA", str(tmp_path / "data"))
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(line):
        monkeypatch.setattr(sys, "argv", ["steepest", *line.split()])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code or 0, *capsys.readouterr()

    return run


def test_the_demo_from_start_to_report(steepest_command, tmp_path):
    (folder := tmp_path / "steepest-runs" / "digits").mkdir(parents=True)
    (folder / "notes.txt").write_text("mine")
    code, output, errors = steepest_command("compare -o sgd -o adam --repeats 3 --trials 2 --lr 0.01 0.3 --workers 0")
    assert (code, (folder / "notes.txt").read_text()) == (0, "mine")
    assert "12 runs of 96 steps to do: about" in errors
    assert "steepest.optim.Adam(model.parameters(), lr=" in output
    assert "report.html" in output
    results = json.loads((folder / "results.json").read_text())
    assert (results["format"], results["leader"], len(results["runs"])) == (1, "adam", 12)
    assert all(0.7 < optimizer["mean"] < 0.95 for optimizer in results["optimizers"])
    (folder / "report.html").unlink()
    assert steepest_command("report steepest-runs/digits")[:2] == (0, output)
    assert (folder / "report.html").exists()


def test_a_task_and_an_optimizer_from_files_with_neighbours(steepest_command, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "sizes_beside.py").write_text("FEATURES = 4")
    (tmp_path / "project" / "job.py").write_text(
        "import steepest, torch, sizes_beside\n"
        "x = torch.rand(50, sizes_beside.FEATURES)\n"
        "task = steepest.Task(lambda: torch.nn.Linear(4, 4), (x, x), loss=torch.nn.MSELoss(), steps=7)\n"
        "def mine(params, lr=0.1): return steepest.optim.SGD(params, lr)\n"
    )
    code, output, _ = steepest_command(
        "compare project/job.py:task digits -o project/job.py:mine --repeats 10 --dry-run"
    )
    assert code == 0
    assert "job-task: 1 optimizer, 10 repeats. 88 runs of 7 steps" in output
    assert "digits: 1 optimizer" in output
    assert "In all: 176 runs" in output
    assert not (tmp_path / "steepest-runs").exists()
    (tmp_path / "project" / "sizes_beside.py").write_text("FEATURES = 40")  # between two cells of a notebook
    assert "cannot be multiplied" in steepest_command("compare project/job.py:task --dry-run")[2]
    assert "Did you mean task" in steepest_command("compare project/job.py:tsk")[2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compare -o adm", "Did you mean adam"),
        ("compare digts", "Did you mean digits"),
        ("compare --repeats many", "--repeats"),
        ("compare --repeats 0", "at least 1"),
        ("compare --repeets 3", "--repeats"),
        ("compare --lr 1", "--lr"),
        ("compare --score-from metrics.csv", "--score-from goes with --command"),
        ("compare --repeats 3 --shorten", "only whole runs"),
        ("compare --time 20", "such as 90s"),
        ("compare missing.py:task", "no file missing.py"),
        ("compare missing.py", "missing.py:name"),
        ("compare photos/ --model cnn1", "no folder photos/"),
        ("compare .", "choose a model"),
        ("compare --cluster tcp://127.0.0.1:1 --workers 2", "its own workers"),
        ("reproduce soydaner", "Did you mean soydaner2020"),
        ("reproduce soydaner2020 --table 2", "2"),
        ("reproduce tato2018 --dry-run --repeats 0", "at least 1"),
        ("report nowhere", "no study in nowhere"),
        ("list optimisers", "Did you mean optimizers"),
        ("compre", "compre"),
    ],
)
def test_a_mistake_gets_one_line_and_a_failing_exit(steepest_command, line, message):
    code, output, errors = steepest_command(line)
    assert (code != 0, output, errors.count("\n")) == (True, "", 1)
    assert message in errors


def test_a_scripts_options_reach_the_study(steepest_command, monkeypatch, tmp_path):
    def compare(task, optimizers, **options):
        calls.append((task, options))
        logging.getLogger("steepest.study").info("a decision")

    calls, logger = [], logging.getLogger("steepest")
    monkeypatch.setattr("steepest.api.compare", compare)
    monkeypatch.setattr(logger, "handlers", [])
    (tmp_path / "data.h5").touch()
    line = (
        "compare --command ./train.sh --score-pattern =(.+) --minimize --reads data.h5 --score-at mean:3 --no-shorten"
    )
    code, _, errors = steepest_command(f"{line} --cluster slurm --slurm gres=gpu:1 --slurm exclusive --dry-run -v")
    logger.setLevel(logging.NOTSET)
    [(task, options)] = calls
    assert (code, errors, task.score_pattern, [path.name for path in task.reads]) == (
        0,
        "a decision\n",
        "=(.+)",
        ["data.h5"],
    )
    assert (options["score_at"], options["shorten"]) == ("mean:3", False)
    assert options["slurm"] == {"gres": "gpu:1", "exclusive": True}
    assert steepest_command("--version")[1] == f"steepest {steepest.__version__}\n"


def test_help_and_lists_import_nothing_heavy(python):
    script = """
        import contextlib, sys
        from steepest import cli
        for sys.argv[1:] in [], ["--help"], ["compare", "--help"], ["list"]:
            with contextlib.suppress(SystemExit):
                cli.main()
        print(sorted({"torch", "numpy", "pandas"} & sys.modules.keys()))
    """
    output, _ = python(script).communicate()
    assert all(word in output for word in ("reproduce", "--dry-run", "aadam-revised", "mnist-cnn1"))
    assert output.endswith("[]\n")
