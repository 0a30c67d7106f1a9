"""Whole studies of small scripts, and the ways in which a script could give a wrong answer."""

import re
import shlex
import socket
import sys
from pathlib import Path

import pytest
import torch

import steepest
from steepest import Command, Contender, SteepestError, cli
from steepest.report.code import recommended_code

ROOT = Path(__file__).parents[2]
LEAST_RUNS = 11  # The default design needs so many for three optimizers.

# Its optimizer is steepest's only because torch's take another second to import.
SCRIPT = """
import os, sys, torch
from steepest.optim import AdamW
torch.manual_seed(0)
model, inputs = torch.nn.Linear(4, 2), torch.randn(32, 4)
optimizer = AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
{before}
for step in range(6):
    optimizer.param_groups[0]["lr"] = 0.01 * (1 - step / 6)
    optimizer.zero_grad()
    (loss := model(inputs).square().mean()).backward()
    optimizer.step()
    if step % 3 == 2:
        print("val loss", loss.item())
{after}
"""
TOLD = """
import math, random, sys
name, lr, seed = sys.argv[1], float(sys.argv[2]), int(sys.argv[3])
{before}
loss = len(name) + math.log(lr / 0.01) ** 2 + random.Random(seed).random() + float(open("bias").read())
for epoch in 2, 1:
    print("val loss", epoch + loss)
"""


@pytest.fixture
def script(write, study):
    def compare(optimizers, before="", after="", score="val loss", **options):
        write("train.py", SCRIPT.format(before=before, after=after))
        command = Command([sys.executable, "train.py", "--token=hf_MADEUP"], score=score, higher_is_better=False)
        return study(command, optimizers, **{"trials": 0} | options)

    return compare


@pytest.fixture
def told(write, study):
    write("bias", "0")

    def compare(before="", steps=None, **options):
        write("train.py", TOLD.format(before=before))
        words = [sys.executable, "train.py", "{optimizer}", "{lr}", "{seed}", *(["{steps}"] if steps else [])]
        command = Command(words, score="val loss", higher_is_better=False, steps=steps)
        return study(command, ["adam", "optax.lion"], **{"lr": (1e-5, 0.1)} | options)

    return compare


def test_a_study_of_an_unedited_script(script, write, capsys):
    best = write("best.pt", "precious")
    saving = "torch.save(model.state_dict(), 'best.pt')"
    rival = Contender("rival", lambda params, lr: steepest.optim.AdamW(params, lr), fixed={"lr": 0.04})
    options = {"optimizers": [rival, "schedulefree", "eve"], "after": saving, "repeats": 2}
    results = script(**options)
    assert best.read_text() == "precious"
    assert not [file for file in results.folder.glob("*.*") if b"MADEUP" in file.read_bytes()]
    assert results.study.baseline == "yours"
    assert [note.split(":")[0] for note in results.study.task.notes] == [
        "schedulefree was left out",
        "eve was left out",
    ]
    assert "never calls model.eval()" in results.study.task.notes[0]
    runs = {(run.optimizer, run.repeat): run.outcome for run in results.study.runs}
    assert runs["yours", 0].curves != runs["yours", 1].curves
    assert runs["yours", 0].curves.held_out_steps == [3, 6]

    def alone(text):
        with torch.random.fork_rng():
            exec(text.format(before="", after=""), {})
        return float(capsys.readouterr().out.split()[-1])

    assert runs["yours", 0].test == alone(SCRIPT)
    facts = {facts.name: facts for facts in results.study.contenders}
    changes = recommended_code(facts["rival"], {"lr": 0.04}, 6)
    assert all(part in changes for part in ("train.py, line 6", "0.01 becomes 0.04", "0.1 becomes 0.025"))
    assert runs["rival", 0].test == pytest.approx(alone(SCRIPT.replace("0.01", "0.04").replace("0.1)", "0.025)")))

    outputs = {file: file.stat().st_mtime_ns for file in results.folder.rglob("output.txt")}
    assert len(outputs) == 5  # One is the probe's.
    assert script(**options).study.runs == results.study.runs
    assert {file: file.stat().st_mtime_ns for file in outputs} == outputs

    class Deaf(torch.optim.Optimizer):
        def __init__(self, params, lr=0.1):
            super().__init__(params, {"lr": lr})

        def step(self):
            self.param_groups[0]["params"][0].data += 0.1

    with pytest.raises(SteepestError, match="Deaf takes the same steps"):
        script([Deaf], after=saving, dry_run=True)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"before": "torch.nn.init.ones_(model.weight); model.bias.data[:] = inputs[:] = 1"}, "seed has no effect"),
        ({"before": "model.load_state_dict(torch.load('old.pt'))", "after": "torch.save(0, 'old.pt')"}, "saved over"),
        ({"before": "optimizer.load_state_dict(torch.load('state.pt'))"}, "had already trained"),
    ],
)
def test_a_script_that_would_mislead_is_stopped(script, options, complaint):
    model = torch.nn.Linear(4, 2)
    model(torch.ones(4)).sum().backward()
    (optimizer := steepest.optim.AdamW(model.parameters())).step()
    torch.save(model.state_dict(), "old.pt")
    torch.save(optimizer.state_dict(), "state.pt")
    with pytest.raises(SteepestError, match=complaint):
        script(["sgd"], **options)


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("python -I -c 'print(\"loss 1\")'", "could not reach the script"),
        ("python -c 'raise ValueError(\"no data\")'", r"(?s)first run failed.*ValueError: no data"),
        ("python -c 'print(\"loss 1\")'", "without a step of any"),
        ("echo loss 1", "did not reach the script"),
        ("no-such-program", "cannot be started"),
        ("python train.py | tee log", "No shell"),
        ("python train.py {lr}", "needs {optimizer} too"),
        ("python train.py {steps}", "both that and steps"),
        ("A=1", "empty"),
    ],
)
def test_a_bad_command_is_refused(command, complaint, project, study):
    with pytest.raises(SteepestError, match=complaint):
        study(Command(command, score="loss", higher_is_better=False), ["sgd"])


def test_only_known_placeholders_are_filled():
    text = "SEED={seed} python t.py --json '{\"a\": {b}}' x=${seed} --lr={lr} {optimizer}"
    arguments, variables = Command(text, score="x", higher_is_better=True).filled({"seed": 3, "lr": 1e-5})
    assert (arguments[2:6], variables) == (["--json", '{"a": {b}}', "x=${seed}", "--lr=0.00001"], {"SEED": "3"})


def test_on_windows_a_path_keeps_its_backslashes(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    words = Command(r'.venv\Scripts\python "my code\train.py"', score="x", higher_is_better=True).arguments
    assert words == (r".venv\Scripts\python", r"my code\train.py")


@pytest.mark.parametrize(
    ("before", "complaint"),
    [("lr = 0.1", "different learning rates"), ("name = ''", "two optimizers"), ("seed = 0", "seed has no effect")],
)
def test_a_told_script_that_does_not_listen_is_stopped_every_time(told, before, complaint):
    for _ in range(2):
        with pytest.raises(SteepestError, match=complaint):
            told(before)


def test_a_crash_is_failed_and_nan_is_diverged(told, monkeypatch):
    monkeypatch.setattr("steepest.study.retries.ATTEMPTS", 1)
    before = "if name != 'adam': sys.exit('out of memory') if lr > 1e-3 else sys.exit(print('val loss nan'))"
    seen = []
    told(before, callbacks=[seen.append])
    outcomes = {run.outcome.status: run.outcome for run in seen}
    assert outcomes.keys() == {"ok", "failed", "diverged"}
    assert outcomes["failed"].error.startswith("The script exited with status 1.")


def test_a_hang_in_the_first_round_is_ended_and_its_retry_starts_clean(told, project, monkeypatch):
    monkeypatch.setattr("steepest.runners.command.runner.LEAST_PATIENCE", 2)
    monkeypatch.setattr("steepest.runners.command.runner.PATIENCE", 5)
    hanging = f"""
import os, time
assert not os.path.exists("last.pt")
open("last.pt", "w").close()
if name != "adam" and not os.path.exists("{project.parent}/hung"):
    open("{project.parent}/hung", "w").close()
    time.sleep(600)
"""
    assert [run.outcome.status for run in told(hanging, trials=0, lr=None).study.runs] == ["ok", "ok"]
    assert (project.parent / "hung").exists()


@pytest.mark.parametrize("uses_steps", [True, False])
def test_a_command_with_steps_has_short_runs_unless_it_ignores_them(told, uses_steps):
    before = "seed += int(sys.argv[4])" if uses_steps else ""
    seen = []
    told(before, steps=1000, runs=8, repeats=None, trials=None, lr=None, callbacks=[seen.append])
    assert {run.length for run in seen[1:]} == ({0.2, 1.0} if uses_steps else {1.0})


def test_runs_side_by_side_have_their_own_ports_or_take_turns(told, project, monkeypatch):
    monkeypatch.setattr("steepest.study.retries.ATTEMPTS", 1)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serving = f"""
import os, socket, time
servers = [socket.create_server(("127.0.0.1", port)) for port in (int(os.environ["MASTER_PORT"]), {port})]
time.sleep(0.5)
"""
    assert {run.outcome.status for run in told(serving, workers=2).study.runs} == {"ok"}


def test_a_dry_run_ends_a_long_script_and_says_what_it_could_not_check(script, project, monkeypatch):
    monkeypatch.setattr("steepest.runners.command.runner.DRY_RUN_SECONDS", 0.5)
    cost = script(["sgd"], after="import time; time.sleep(600)", dry_run=True)
    assert re.search(r"1,000 steps take about .* Only a whole run can check .* val loss", " ".join(str(cost).split()))
    assert [file.name for file in project.iterdir()] == ["train.py"]


def test_the_readmes_command_runs_to_a_verdict(write, monkeypatch, capsys):
    """The example is smaller and the budget the least. torch's AdamW would double the time that a start takes."""
    example = (ROOT / "examples" / "gpt.py").read_text("utf-8").replace("torch.optim.", "steepest.optim.")
    write("examples/gpt.py", example.replace("import torch\n", "import steepest.optim, torch\n"))
    line = re.search(r"^steepest compare --command .*", (ROOT / "README.md").read_text("utf-8"), re.M)[0]
    line = re.sub(r'gpt\.py[^"]*', "gpt.py --iters 10 --width 16 --layers 1", line)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    cli.app(shlex.split(re.sub(r"--runs \d+", f"--runs {LEAST_RUNS}", line))[1:], standalone_mode=False)
    study = steepest.load("steepest-runs/gpt").study
    assert {run.outcome.status for run in study.runs} == {"ok"}
    assert {run.optimizer for run in study.runs} == {"yours", "muon", "soap"}
    assert sum(run.length for run in study.runs) <= LEAST_RUNS
    assert "steepest run steepest-runs/gpt" in capsys.readouterr().out


def test_a_cluster_gives_the_same_scores(told, tmp_path):
    distributed = pytest.importorskip("distributed")
    options = {"processes": False, "n_workers": 2, "dashboard_address": None, "host": "127.0.0.1"}
    options |= {"protocol": "tcp://", "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with distributed.Client(**options) as client:
        there = told(cluster=client, workers=None, out=tmp_path / "there")
    assert [run.outcome.test for run in there.study.runs] == [run.outcome.test for run in told().study.runs]


def test_resuming_from_outside_the_folder_is_stopped(script):
    before = "if os.path.exists('../bias'): model.bias.data[:] = float(open('../bias').read())"
    with pytest.raises(SteepestError, match="bias, and then began with other weights"):
        script(
            ["sgd"], before.replace("..", str(Path.cwd().parent)), f"open('{Path.cwd().parent}/bias', 'w').write('1')"
        )


def test_the_command_line_shows_the_end_of_the_output_as_it_was(project, monkeypatch, capsys):
    command = "python -c 'print(\"one\\n  two\"); exit(3)'"
    monkeypatch.setattr(sys, "argv", ["steepest", "compare", "--command", command, "--score", "loss", "--minimize"])
    monkeypatch.setattr("gc.freeze", lambda: None)
    with pytest.raises(SystemExit):
        cli.main()
    assert capsys.readouterr().err.endswith("\n\none\n  two\n")
