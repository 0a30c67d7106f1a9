"""`ok` means that the run finished."""

import os
import sys

import pytest
import torch

from steepest.runners.command.finished import Finished
from steepest.runners.command.outcomes import account, outcome_of
from steepest.runners.command.scoring import Scoring
from steepest.runners.divergence import has_diverged, weights_to_watch

SCORING = Scoring("val loss", False)
TEE = "{python} train.py | tee log"
PREEMPTED = "signal.signal(signal.SIGTERM, lambda *_: sys.exit()); os.kill(os.getpid(), signal.SIGTERM)"

# Its optimizer is steepest's only because torch's take another second to import.
TRAINING = """
import sys, torch
from steepest.optim import SGD
model = torch.nn.Linear(1, 1)
optimizer = SGD(model.parameters(), lr=0.1)
for step in range(int(sys.argv[1])):
    optimizer.zero_grad()
    (model(torch.ones(1)).square() * float(sys.argv[2])).backward()
    optimizer.step()
model.load_state_dict(torch.load("best.pt")["model"])
print("val loss 0.1")
"""


@pytest.fixture
def run(launch, write):
    def run(shell, ending):
        write("train.py", f"import os, signal, sys\nprint('val loss 1', flush=True)\n{ending}")
        write("other.py", "raise KeyError")
        write("run.sh", shell.format(python=sys.executable))
        return launch("bash", "run.sh")

    return run


@pytest.mark.parametrize(
    ("shell", "ending", "cause"),
    [
        (TEE, "raise MemoryError", "crashed with MemoryError"),
        (TEE, "sys.excepthook = lambda *_: None; 1 / 0", "crashed with ZeroDivisionError"),
        (TEE, "sys.exit('no data')", "exited with status 1"),
        (TEE, "raise SystemExit(2)", "exited with status 2"),
        (TEE, "os._exit(3)", "exited with status 3"),
        (TEE, "os.kill(os.getpid(), signal.SIGKILL)", "was killed"),
        ("{python} train.py", PREEMPTED, "signal SIGTERM"),
        ("{python} other.py; {python} train.py", "", "crashed with KeyError"),
    ],
)
def test_a_run_that_was_cut_short_has_failed(run, shell, ending, cause):
    outcome = outcome_of(run(shell, ending), SCORING)
    assert (outcome.status, outcome.val) == ("failed", None)
    assert cause in outcome.error


@pytest.mark.parametrize(
    ("shell", "ending"),
    [
        (TEE, "print('early stopping'); sys.exit(0)"),
        (TEE, "os._exit(0)"),
        (TEE, "try: sys.exit(1)\nexcept SystemExit: pass"),
        (TEE, "if os.fork() == 0:\n    raise SystemExit(1)\nos.wait()"),
        (TEE, "os.mkdir('wandb'); sys.path[1:] = []; import wandb"),
        ("{python} -c 'import absent' || {python} train.py", ""),
        (TEE, "import subprocess; subprocess.run([sys.executable, 'other.py'])"),
        (TEE, "signal.signal(signal.SIGALRM, print); signal.raise_signal(signal.SIGALRM)"),
        (TEE, f"if os.fork() == 0:\n    {PREEMPTED}\nos.wait()"),
    ],
)
def test_a_script_may_end_as_it_chooses_and_its_helpers_may_fail(run, shell, ending):
    assert outcome_of(run(shell, ending), SCORING).val == 1


def test_a_run_whose_worker_was_lost_has_failed(tmp_path):
    outcome = outcome_of(Finished(tmp_path, -9, lost="Two workers died on this run."), SCORING)
    assert outcome.status == "failed"
    assert outcome.error.startswith("Two workers died")


def test_only_the_terminal_is_shown_the_output(run):
    finished = run("{python} train.py --token hf_SECRET", "raise ValueError(sys.argv)")
    error = outcome_of(finished, SCORING).error
    assert "SECRET" not in error
    assert error.endswith(f"{finished.home.name}{os.sep}output.txt.")
    assert "hf_SECRET" in account(finished)


@pytest.mark.parametrize(
    ("steps", "scale", "status"), [(3, "nan", "diverged"), (10**9, "1e6", "diverged"), (3, "1", "failed")]
)
def test_an_old_checkpoint_is_never_scored_and_a_run_that_blew_up_is_stopped(launch, write, steps, scale, status):
    write("train.py", TRAINING)
    torch.save({"model": torch.nn.Linear(1, 1).state_dict()}, "best.pt")
    outcome = outcome_of(launch("python", "train.py", steps, scale), SCORING)
    assert outcome.status == status
    assert status == "diverged" or "checkpoint from before the run" in outcome.error


def test_huge_weights_count_as_diverged_only_when_they_explain_an_error():
    mask, weight = torch.nn.Parameter(torch.tensor([-torch.inf, 0])), torch.nn.Parameter(torch.tensor([2e6]))
    watched = weights_to_watch([mask, weight, torch.nn.Parameter(torch.empty(0))])
    assert (has_diverged(watched), has_diverged(watched, raised=True)) == (False, True)
    weight.data[0] = torch.nan
    assert has_diverged(watched)
