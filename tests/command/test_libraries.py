"""The examples, with the real libraries."""

import importlib.util
import os
import re
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from steepest import optim
from steepest.runners.command.inside import loops, places
from steepest.runners.command.outcomes import outcome_of
from steepest.runners.command.scoring import Scoring

EXAMPLES = Path(__file__).parents[2] / "examples"
TIMINGS = re.compile(rb"'\w+_(runtime|per_second)': '[^']*'|\r[^\n]*")


@pytest.mark.parametrize(
    ("script", "needs", "label", "rate", "contender", "steps"),
    [
        ("gpt.py --iters 10", "torch", "val loss", 3e-3, optim.Muon, [2, 4, 6, 8, 10]),
        ("lightning_trainer.py --epochs 2", "lightning", "val_loss", 0.01, optim.ScheduleFreeAdamW, [32, 64]),
        ("huggingface_lora.py --steps 3", "peft", "eval_loss", 2e-3, optim.SOAP, [3]),
    ],
)
def test_yours_prints_what_the_script_prints_alone(script, needs, label, rate, contender, steps, launch, tmp_path):
    if not importlib.util.find_spec(needs):
        pytest.skip(f"needs {needs}")
    name, *arguments = script.split()
    command = [sys.executable, "-u", EXAMPLES / name, *arguments]
    variables = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "PYTHONWARNINGS": "ignore"}
    variables["COLUMNS"] = "80"  # A run has a terminal, whose width would show in Lightning's table.
    alone = subprocess.check_output(command, cwd=tmp_path, env=os.environ | variables, stderr=subprocess.STDOUT)
    yours = launch(*command, own_rate=rate, lr=rate, variables=variables)
    assert TIMINGS.sub(b"", yours.output) == TIMINGS.sub(b"", alone)
    assert yours.all("progress")[-1]["has_fixed_loops"]

    scoring, swapped = Scoring(label, False), {"factory": contender, "lr": 3 * rate}
    replaced = outcome_of(launch(*command, own_rate=rate, variables=variables, **swapped), scoring)
    assert (replaced.status, replaced.curves.held_out_steps) == ("ok", steps), replaced.error
    assert replaced.test != outcome_of(yours, scoring).test
    assert not list(Path().glob("[lm]*"))  # lightning_logs and minilm-lora


def test_the_place_of_a_trainers_optimizer_is_where_the_trainer_is_made(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr(transformers.Trainer, "__init__", transformers.Trainer.__init__)
    places.watch_trainers()

    class Own(transformers.Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)

    class Located(torch.optim.SGD):
        def __init__(self, params):
            super().__init__(params)
            self.place = places.find_place(self)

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
    assert sorted(each["rank"] for each in finished.all("optimizer")) == [0, 1]


@pytest.mark.filterwarnings("ignore")
def test_a_trainer_with_a_callback_that_may_stop_it_has_no_fixed_length():
    lightning, found = pytest.importorskip("lightning"), []

    class Module(importlib.import_module("lightning.pytorch.demos.boring_classes").BoringModel):
        def on_before_optimizer_step(self, optimizer):
            self.log("loss", 1.0)
            found.append(loops.is_in_fixed_loops())

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "limit_val_batches": 0}
    for callbacks in (
        [],
        [lightning.pytorch.callbacks.EarlyStopping("loss")],
        [type("Own", (lightning.Callback,), {})()],
    ):
        lightning.Trainer(accelerator="cpu", max_steps=1, callbacks=callbacks, **quiet).fit(Module())
    assert found == [True, False, False]


@pytest.mark.filterwarnings("ignore")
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
