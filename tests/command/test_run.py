"""A study and then `steepest run`, of a script whose environment has only torch and NumPy."""

import importlib.util
import multiprocessing
import os
import signal
import sys
import venv
from pathlib import Path

import pytest

import steepest
from steepest import Command, cli
from steepest.runners.command.inside.protocol import ShortRun, Swap

BARE = "torch torchgen functorch numpy sympy mpmath networkx jinja2 markupsafe filelock fsspec typing_extensions nvidia"
# Its optimizer is steepest's only because torch's take another second to import.
SCRIPT = """
import importlib.util, os, signal, steepest, torch
from steepest.optim import AdamW
assert not any(map(importlib.util.find_spec, ["llvmlite", "scipy", "cloudpickle"]))
torch.manual_seed(0)
model, inputs = torch.nn.Linear(4, 2), torch.randn(32, 4)
optimizer = AdamW(model.parameters(), lr=0.001, weight_decay=0.1)
for step in range(6):
    optimizer.param_groups[0]["lr"] = 0.001 * (1 - step / 6)
    optimizer.zero_grad()
    (loss := model(inputs).square().mean()).backward()
    optimizer.step()
print("val loss", loss.item(), flush=True)
open("model.txt", "w").close()
if "DIE" in os.environ:
    for build in steepest.optim.SOAP, steepest.decoupled(steepest.optim.LAMB):  # These do without llvmlite too.
        weight = torch.ones(2, 2)
        other, weight.grad = build([weight], weight_decay=0.1), torch.ones(2, 2)
        type(other).step(other), type(other).step(other)
        assert (weight < 1).all()
    os.kill(os.getpid(), signal.SIGTERM)
"""
RIVAL = """
import steepest.optim
def heavy_ball(params, lr=0.1):
    return steepest.optim.SGD(params, lr, momentum=0.5)
"""


@pytest.fixture
def bare_python(tmp_path):
    venv.create(home := tmp_path / "bare", symlinks=True)
    (site,) = home.glob("lib/python*/site-packages")
    for spec in filter(None, map(importlib.util.find_spec, BARE.split())):
        path = Path(next(iter(spec.submodule_search_locations or ()), spec.origin))
        for entry in filter(Path.exists, [path, path.with_suffix(".libs")]):
            (site / entry.name).symlink_to(entry)
    return home / "bin" / "python"


@pytest.fixture
def steepest_run(capfd):
    """Call `steepest run` in a fork, which need not import torch again. Return its exit status, output and errors."""

    def become(words, variables):
        os.environ.update(variables)
        os.chdir("..")  # The study knows its script's folder.
        sys.argv = ["steepest", "run", *map(str, words)]
        cli.main()

    def run(*words, **variables):
        capfd.readouterr()
        (process := multiprocessing.get_context("fork").Process(target=become, args=(words, variables))).start()
        process.join()
        return process.exitcode, *capfd.readouterr()

    return run


def test_the_advice_is_applied_with_the_scripts_own_files_and_ending(bare_python, write, project, study, steepest_run):
    write("train.py", SCRIPT)
    write("rival.py", RIVAL)
    command = Command([bare_python, "train.py"], score="val loss", higher_is_better=False)
    results = study(command, ["rival.py:heavy_ball"], trials=0)
    scores = {run.optimizer: run.outcome.test for run in results.study.runs}
    assert scores["heavy_ball"] < scores["yours"]
    assert not (project / "model.txt").exists()

    status, output, errors = steepest_run(results.folder, DIE="")
    assert (output, status) == (f"val loss {scores['heavy_ball']}\n", -signal.SIGTERM), errors
    assert "heavy_ball steps in place of AdamW (train.py, line 7), at lr=0.1 where the script has 0.001" in errors
    assert (project / "model.txt").exists()

    assert steepest_run(results.folder, "-o", "yours", "--", "echo {seed}")[1].strip().isdigit()
    assert "Unknown optimizer of this study" in steepest_run(results.folder, "-o", "muon")[2]


def test_a_script_that_is_told_its_optimizer_is_told_the_best(write, study, steepest_run):
    write("train.py", "import sys; print('loss', len(sys.argv[1]) + float(sys.argv[2]) + int(sys.argv[3]) / 2**40)")
    command = Command("python train.py {optimizer} {lr} {seed}", score="loss", higher_is_better=False)
    results = study(command, ["adamw", "sgd"], trials=0)
    best = min(run.outcome.test for run in results.study.runs)
    assert steepest_run(results.folder)[:2] == (0, f"loss {best}\n")


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("", "Give a study's folder"),
        ("-o muon", "Give a study's folder"),
        ("-- python train.py", "Give a study's folder"),
        ("-o moun -- python train.py", "Did you mean muon"),
        ("-o all -- python train.py", "one optimizer"),
        ("-o muon -- no-such-program", "cannot be started"),
        ("tabular", "not a study of a script"),
    ],
)
def test_bad_input_is_refused(words, complaint, project, monkeypatch, capsys):
    if words == "tabular":
        told = steepest.Study(["adam", "sgd"], repeats=1, trials=0, higher_is_better=True, out=words)
        for run in told.ask():
            told.tell(run, 1.0)
    monkeypatch.setattr(sys, "argv", ["steepest", "run", *words.split()])
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with pytest.raises(SystemExit, match="1"):
        cli.main()
    assert complaint in capsys.readouterr().err


def test_a_spawned_process_is_seeded_by_the_run(launch, write):
    write(
        "train.py",
        """
        import multiprocessing, random
        def train(rank):
            print(rank, random.random())
        if __name__ == "__main__":
            for rank in 0, 1:
                multiprocessing.get_context("spawn").Process(target=train, args=[rank]).start()
        """,
    )
    first, again, other = (sorted(launch("python", "train.py", seed=seed).output.splitlines()) for seed in (7, 7, 8))
    assert first == again
    assert len({line.split()[1] for line in first + other}) == 4


def test_a_forked_trainer_reports_its_steps_and_a_short_run_keeps_its_buffered_scores(launch, write):
    write(
        "train.py",
        """
        import multiprocessing, torch
        from steepest.optim import SGD
        def train(steps):
            weight, table = torch.nn.Parameter(torch.ones(1)), None
            optimizer, weight.grad = SGD([weight], lr=0.25), torch.ones(1)
            print("loss", file=open("scores.csv", "w"))
            for _ in range(steps):
                optimizer.step()
                table = table or open("scores.csv", "a")
                print(weight.item(), file=table)
        (process := multiprocessing.get_context("fork").Process(target=train, args=[1])).start()
        process.join()
        train(10)
        """,
    )
    finished = launch("python", "train.py", swap=Swap(short=ShortRun(2, 10, [])))
    assert [event["steps"] for event in finished.all("progress") + finished.all("shortened")] == [1, 2]
    assert finished.table("scores.csv").decode().split() == ["loss", "0.75", "0.5"]
    assert [mark["steps"] for mark in finished.marks if mark["lines"] == 2][-1] == 1
