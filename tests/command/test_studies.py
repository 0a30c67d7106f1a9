"""Whole studies of small scripts, and the ways in which a script could give a wrong answer."""

import sys
from pathlib import Path

import pytest
import torch

import steepest
from steepest import Command, Contender, SteepestError, cli
from steepest.report.code import recommended_code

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
with open("../starts", "a") as starts:
    print(*sys.argv, file=starts)
{before}
loss = len(name) + math.log(lr / 0.01) ** 2 + random.Random(seed).random() + float(open("bias").read())
for epoch in 2, 1:
    print("val loss", epoch + loss)
"""


@pytest.fixture
def script(write, study):
    def compare(optimizers, before="", after="", score="val loss", **options):
        write("train.py", SCRIPT.format(before=before, after=after))
        command = Command([sys.executable, "train.py"], score=score, higher_is_better=False)
        return study(command, optimizers, **{"trials": 0} | options)

    return compare


@pytest.fixture
def told(write, study):
    write("bias", "0")
    write("../starts", "")

    def compare(before="", **options):
        write("train.py", TOLD.format(before=before))
        command = Command("python train.py {optimizer} {lr} {seed}", score="val loss", higher_is_better=False)
        return study(command, ["adam", "optax.lion"], **{"lr": (1e-5, 0.1)} | options)

    return compare


def test_a_study_of_an_unedited_script(script, write, capsys):
    best = write("best.pt", "precious")
    saving = "torch.save(model.state_dict(), 'best.pt')"
    rival = Contender("rival", lambda params, lr: steepest.optim.AdamW(params, lr), fixed={"lr": 0.04})
    options = {"optimizers": [rival, "schedulefree", "eve"], "after": saving, "repeats": 2}
    results = script(**options)
    assert best.read_text() == "precious"
    assert results.study.baseline == "yours"
    assert [note.split(":")[0] for note in results.study.task.notes] == [
        "schedulefree was left out",
        "eve was left out",
    ]
    assert "never calls model.eval()" in results.study.task.notes[0]
    runs = {(run.optimizer, run.repeat): run.outcome for run in results.study.runs}
    assert runs["yours", 0].curves == runs["untouched", 0].curves != runs["yours", 1].curves
    assert runs["yours", 0].curves.held_out_steps == [3, 6]

    def alone(text):
        with torch.random.fork_rng():
            exec(text.format(before="", after=""), {})
        return float(capsys.readouterr().out.split()[-1])

    assert runs["yours", 0].test == alone(SCRIPT)
    facts = {each.name: each for each in results.study.contenders}
    changes = recommended_code(facts["rival"], {"lr": 0.04}, 6)
    assert all(part in changes for part in ("train.py, line 6", "0.01 becomes 0.04", "0.1 becomes 0.025"))
    assert runs["rival", 0].test == pytest.approx(alone(SCRIPT.replace("0.01", "0.04").replace("0.1)", "0.025)")))

    outputs = {file: file.stat().st_mtime_ns for file in results.folder.rglob("output.txt")}
    assert len(outputs) == 7  # with the probe's
    assert script(**options).study.runs == results.study.runs
    assert {file: file.stat().st_mtime_ns for file in outputs} == outputs


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"before": "optimizer.step = lambda: None"}, "without a step of any"),
        ({"after": "AdamW(model.parameters()).step()"}, r"several optimizers, AdamW \(train.py, line 6\) and"),
        ({"before": "torch.nn.init.ones_(model.weight); model.bias.data[:] = inputs[:] = 1"}, "seed has no effect"),
        ({"score": "val_loss"}, "Did you mean 'val loss'"),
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


def test_a_contender_that_ignores_its_rate_is_stopped(script):
    class Deaf(torch.optim.Optimizer):
        def __init__(self, params, lr=0.1):
            super().__init__(params, {"lr": lr})

        def step(self):
            self.param_groups[0]["params"][0].data += 0.1

    with pytest.raises(SteepestError, match="Deaf takes the same steps"):
        script([Deaf], dry_run=True)


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("python -I -c 'print(\"loss 1\")'", "started no Python"),
        ("python -c 'raise ValueError(\"no data\")'", r"(?s)status 1.*ValueError: no data"),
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


def test_a_told_script_is_run_again_only_when_what_it_read_has_changed(told, write, project):
    def starts():
        return len((project.parent / "starts").read_text().splitlines())

    first = told().study.runs
    assert {run.optimizer for run in first} == {"adam", "optax.lion"}
    assert [run.outcome.curves.held_out_steps for run in first] == [[1, 2]] * 4
    assert starts() == 5  # with one that shows that the seed matters
    write("unread", "")
    assert (told().study.runs, starts()) == (first, 5)
    write("bias", "10")
    assert [run.outcome.test for run in told().study.runs] == pytest.approx([run.outcome.test + 10 for run in first])


@pytest.mark.parametrize(
    ("before", "complaint"),
    [("lr = 0.1", "different rates"), ("name = ''", "two optimizers"), ("seed = 0", "seed has no effect")],
)
def test_a_told_script_that_does_not_listen_is_stopped_every_time(told, before, complaint):
    for _ in range(2):
        with pytest.raises(SteepestError, match=complaint):
            told(before)


def test_a_crash_is_failed_and_nan_is_diverged(told):
    before = "if name != 'adam': sys.exit('out of memory') if lr > 1e-3 else sys.exit(print('val loss nan'))"
    seen = []
    told(before, callbacks=[seen.append])
    outcomes = {run.outcome.status: run.outcome for run in seen}
    assert outcomes.keys() == {"ok", "failed", "diverged"}
    assert outcomes["failed"].error.endswith("out of memory")


def test_an_edit_during_the_study_stops_it(told, write):
    with pytest.raises(SteepestError, match="bias changed while the study ran"):
        told(callbacks=[lambda run: write("bias", "1")])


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
        script([], before.replace("..", str(Path.cwd().parent)), f"open('{Path.cwd().parent}/bias', 'w').write('1')")


def test_the_command_line_shows_the_end_of_the_output_as_it_was(project, monkeypatch, capsys):
    command = "python -c 'print(\"one\\n  two\"); exit(3)'"
    monkeypatch.setattr(sys, "argv", ["steepest", "compare", "--command", command, "--score", "loss", "--minimize"])
    monkeypatch.setattr("gc.freeze", lambda: None)
    with pytest.raises(SystemExit):
        cli.main()
    assert capsys.readouterr().err.endswith("\n\none\n  two\n")
