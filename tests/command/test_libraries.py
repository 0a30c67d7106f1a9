"""The examples, with the real libraries. Importing those is slow, so most run in this process."""

import importlib
import io
import json
import os
import re
import runpy
import socket
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

import pytest
import torch

from steepest import Contender, optim
from steepest.runners.command.inside import call_site, schedule, start
from steepest.runners.command.inside.process_monitor import ProcessMonitor
from steepest.runners.command.inside.protocol import JOURNAL, ChildConfig, Journal
from steepest.runners.command.inside.study_hook import StudyHook
from steepest.runners.command.replacement import make_swap

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def run_example(project):
    """Run an example here, alone or as a study's run with a `swap`. Return what it printed, and its last event."""

    def run(script, swap=None):
        name, *arguments = script.split()
        config, journal = ChildConfig(0, 0, swap, home=str(project)), Journal(str(project))
        monitor = ProcessMonitor(config, journal)
        (project / "output.txt").touch()
        with pytest.MonkeyPatch.context() as patch, redirect_stdout(io.StringIO()) as output:
            patch.setattr(sys, "argv", [name, *arguments])
            patch.setenv("PL_GLOBAL_SEED", "7")  # Lightning would leave its seed behind.
            patch.setattr(journal, "refuse", pytest.fail)
            patch.setattr(start, "watch_trainers", lambda: None)
            for owner, names in PATCHED:
                for method in names.split():
                    patch.setattr(owner, method, getattr(owner, method))
            if swap:
                start._hook_optimizers(partial(StudyHook, config, journal, monitor), pytest.fail)
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
            monitor.at_exit()
        return output.getvalue(), swap and json.loads((project / JOURNAL).read_text().splitlines()[-1])

    return run


PATCHED = [
    (torch.optim.Optimizer, "__init__ __setstate__"),
    (torch.autograd, "backward"),
    (torch.amp.GradScaler, "step"),
    (torch.nn.Module, "train state_dict load_state_dict"),
    *((getattr(torch.optim.lr_scheduler, name), "step") for name in ("StepLR", "MultiStepLR", "ReduceLROnPlateau")),
]


def test_yours_prints_what_the_script_prints_alone(run_example, launch):
    yours = launch("python", EXAMPLES / "gpt.py", "--iters", 5, own_rate=3e-3, lr=3e-3)
    assert yours.output.decode() == run_example("gpt.py --iters 5")[0]
    assert yours.all("progress")[-1]["has_fixed_loops"]


@pytest.mark.parametrize(
    ("script", "needs", "rate", "contender", "steps"),
    [
        ("lightning_trainer.py --epochs 1", "lightning", 0.01, "schedulefree", 32),
        ("huggingface_lora.py --steps 3", "peft", 2e-3, "soap", 3),
    ],
)
def test_a_trainer_is_left_as_it_is_or_steps_with_the_contender(script, needs, rate, contender, steps, run_example):
    pytest.importorskip(needs)
    swaps = [make_swap(Contender("yours", "adamw"), {"lr": rate}, rate)]
    swaps += [make_swap(Contender(contender, contender), {"lr": 3 * rate}, rate)]
    outputs, (_, untouched, replaced) = zip(*(run_example(script, swap) for swap in (None, *swaps)), strict=True)
    alone, yours, contenders = (re.findall(r"val_loss\W+([\d.]+)", output) for output in outputs)
    assert alone == yours != contenders
    assert float(contenders[-1]) < 1.1 * float(alone[-1])
    assert untouched["has_fixed_loops"]
    assert untouched["evaluations"] > 0
    assert untouched["steps"] == replaced["steps"] == steps


def test_the_place_of_a_trainers_optimizer_is_where_the_trainer_is_made(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr(transformers.Trainer, "__init__", transformers.Trainer.__init__)
    call_site.watch_trainers()

    class Own(transformers.Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)

    class Located(torch.optim.SGD):
        def __init__(self, params):
            super().__init__(params)
            self.place = call_site.find_call_site(self)

    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to="none")
    trainer = Own(torch.nn.Linear(1, 1), arguments, optimizer_cls_and_kwargs=(Located, {}))
    line = sys._getframe().f_lineno - 1
    assert trainer.create_optimizer().place == (f"{os.path.relpath(__file__)}, line {line}", "transformers")


def test_under_torchrun_every_rank_steps_with_the_contender(launch, write):
    write(
        "train.py",
        """
        import torch
        torch.distributed.init_process_group("gloo")
        rank = torch.distributed.get_rank()
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
        torch.nn.init.zeros_(model.module.weight)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0)
        for step in range(3):
            optimizer.zero_grad()
            model(torch.tensor([1.0 + 2 * rank])).sum().backward()
            optimizer.step()
        print(f"{isinstance(optimizer, torch.optim.AdamW)} weight {model.module.weight.item()}")
        torch.distributed.barrier()
        """,
    )
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = Path(sys.executable).with_name("torchrun")
    command = torchrun, "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", "train.py"
    finished = launch(*command, own_rate=0.01, factory=optim.SGD, lr=0.5, variables={"GLOO_SOCKET_IFNAME": "lo"})
    assert finished.output.count(b"True weight -3.0\n") == 2, finished.output  # three steps down a mean gradient of 2
    assert sorted(event["rank"] for event in finished.all("optimizer")) == [0, 1]


def test_a_trainer_with_a_callback_that_may_stop_it_has_no_fixed_length():
    lightning, found = pytest.importorskip("lightning"), []

    class Module(importlib.import_module("lightning.pytorch.demos.boring_classes").BoringModel):
        def on_before_optimizer_step(self, optimizer):
            self.log("loss", 1.0)
            found.append(schedule.is_in_fixed_loops())

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "limit_val_batches": 0}
    for callbacks in (
        [],
        [lightning.pytorch.callbacks.EarlyStopping("loss")],
        [type("Own", (lightning.Callback,), {})()],
    ):
        lightning.Trainer(accelerator="cpu", max_steps=1, callbacks=callbacks, **quiet).fit(Module())
    assert found == [True, False, False]


def test_the_callback_has_lightning_validate_save_and_keep_the_averaged_weights(tmp_path):
    lightning, schedulefree = pytest.importorskip("lightning"), pytest.importorskip("schedulefree")
    from steepest.lightning import ScheduleFree

    batches = list(torch.randn(4, 8, 3, generator=torch.Generator().manual_seed(0)))
    validated = []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(3))

        def training_step(self, batch):
            return (batch @ self.weight).square().mean()

        def validation_step(self, batch):
            validated.append(self.weight.detach().clone())

        def configure_optimizers(self):
            return optim.ScheduleFreeAdamW(self.parameters(), lr=0.1)

    plain, averages = Module(), []
    oracle = schedulefree.AdamWScheduleFree(plain.parameters(), lr=0.1)
    for batch in batches * 2:
        oracle.train()
        oracle.zero_grad()
        plain.training_step(batch).backward()
        oracle.step()
        oracle.eval()
        averages.append(plain.weight.detach().clone())

    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, callbacks=[ScheduleFree(), saver], **quiet)
    loader = partial(torch.utils.data.DataLoader, batch_size=None)
    trainer.fit(module := Module(), loader(batches), loader(batches[:1]))
    torch.testing.assert_close([*validated, module.weight], [averages[3], averages[7], averages[7]])
    torch.testing.assert_close(torch.load(tmp_path / "step=3.ckpt")["state_dict"]["weight"], averages[2])
