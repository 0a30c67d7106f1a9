"""W&B and TensorBoard, offline, with the real libraries."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest

from steepest.records import Planned
from steepest.runners.command.outcomes import label_of, outcome_of
from steepest.runners.command.scores import scoring_steps
from steepest.runners.command.scoring import Scoring

pytest.importorskip("wandb")
pytest.importorskip("tensorboard")

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_X_DISABLE_STATS": "true"}
LABEL = label_of(Planned("muon", {"lr": 0.02}, 7, "tune", 0, 1), "train-abc", replaces=True)

SCRIPT = """
import csv, json, torch, wandb
from torch.utils.tensorboard import SummaryWriter
from steepest.optim import SGD
with wandb.init(mode="disabled") as run:
    wandb.log({"while_disabled": 4})
config = {"optimizer": "adamw", "train": {"lr": 0.5}, "head": {"lr": 5}}
run = wandb.init(name="mine", id="precious", resume="must", config=config)
wandb.config.update({"learning_rate": 0.5, "batch": 8, "optim": {"_target_": "AdamW"}})
run.name = "renamed"
print("the script sees", wandb.config.train["lr"], wandb.config.learning_rate, wandb.config.optimizer)
writers = {split: SummaryWriter(f"runs/mine/{split}") for split in ("train", "val")}
table, history = csv.writer(open("metrics.csv", "w")), []
table.writerow(["step", "val_loss"])
weight = torch.nn.Parameter(torch.ones(1))
optimizer = SGD([weight], lr=0.5)
for step in range(1, 10):
    weight.grad = torch.ones(1)
    optimizer.step()
    writers["train"].add_scalar("loss", 100, step)
    if step % 3 == 0:
        history.append(loss := [0.5, 0.125, 0.25][len(history)])
        print("val_loss", loss)
        wandb.log({"val": {"loss": torch.tensor(loss)}, "text": "a"}, step=1000 * step)
        writers["val"].add_scalar("loss", loss, 1000 * step, new_style=step == 6)
        table.writerow([step, loss])
        with open("metrics.jsonl", "a") as file:
            print(json.dumps({"val_loss": loss}), file=file)
run.summary["final"] = 3
"""

LIBRARIES = """
import lightning, torch, transformers, wandb
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, WandbLogger

class Model(lightning.LightningModule):
    def __init__(self, lr=0.5):
        super().__init__()
        self.save_hyperparameters()
        self.weight = torch.nn.Parameter(torch.ones(1))
    def forward(self, x, labels=None):
        return {"loss": (self.weight * x).square().mean()}
    def training_step(self, batch):
        return self(batch["x"])
    def validation_step(self, batch):
        self.log("val_loss", self(batch["x"])["loss"])
    def test_step(self, batch):
        self.log("a_new_column", 1.0)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr / 10)

data = [{"x": torch.ones(1), "labels": 0}] * 2
loader = torch.utils.data.DataLoader(data)
loggers = [WandbLogger(name="mine", id="precious"), TensorBoardLogger("logs"), CSVLogger("tables")]
trainer = lightning.Trainer(max_epochs=3, logger=loggers, enable_checkpointing=False, accelerator="cpu")
trainer.fit(model := Model(), loader, loader)
trainer.test(model, loader)
wandb.finish()

arguments = transformers.TrainingArguments(
    "out", max_steps=2, eval_strategy="steps", eval_steps=1, report_to=["wandb", "tensorboard"], use_cpu=True,
    run_name="mine", save_strategy="no", learning_rate=0.5
)
transformers.Trainer(Model(), arguments, train_dataset=data, eval_dataset=data).train()
"""


def offline_runs(folder):
    """The id, name, group and config that `wandb sync` would upload for each run, read from its own log."""
    from wandb.proto.wandb_internal_pb2 import Record

    runs = []
    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        content, at, pending, config = file.read_bytes(), 7, b"", {}
        while at + 7 <= len(content):  # It is a LevelDB log: chunks with headers of 7 bytes, in blocks of 32 KiB.
            size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
            pending, at = pending + content[at + 7 : at + 7 + size], at + 7 + size
            at += -at % 32768 if -at % 32768 < 7 else 0
            if kind in (1, 4):
                record, pending = Record.FromString(pending), b""
                for item in *record.run.config.update, *record.config.update:
                    config[item.key or tuple(item.nested_key)] = json.loads(item.value_json)
                if record.HasField("run"):
                    run = record.run
        runs.append((run.run_id, run.display_name, run.run_group, config))
    return runs


def tensorboard_runs(folder):
    from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer

    runs = EventMultiplexer().AddRunsFromDirectory(str(folder)).Reload().Runs()
    return {name: tags["tensors"] for name, tags in runs.items()}


def test_every_source_gives_the_scores_and_their_steps_and_trackers_tell_the_truth(launch, write, project):
    write("train.py", SCRIPT)
    variables = OFFLINE | {"WANDB_RUN_ID": "precious", "WANDB_SWEEP_ID": "sweep"}
    finished = launch("python", "train.py", variables=variables, label=LABEL, own_rate=0.5, lr=0.02)
    assert b"the script sees 0.5 0.5 adamw" in finished.output, finished.output.decode()
    for source in None, "wandb", "tensorboard", "metrics.csv", "metrics.jsonl":
        scoring = Scoring("val_loss", False, "end", source)
        assert (outcome_of(finished, scoring).val, scoring_steps(finished, scoring)) == (0.25, [3, 6, 9]), source
        assert outcome_of(finished, Scoring("val_loss", False, "best", source)).val == 0.125
    assert outcome_of(finished, Scoring("final", False, "end", "wandb")).val == 3
    assert outcome_of(finished, Scoring("while_disabled", False, "end", "wandb")).val == 4

    ((run_id, name, group, config),) = offline_runs(finished.home)
    assert run_id != "precious"
    assert (name, group) == ("muon lr=0.02 seed=7", "train-abc")
    assert [config[key] for key in ("optimizer", "train", "learning_rate", "batch")] == ["muon", {"lr": 0.02}, 0.02, 8]
    assert (config["optim"], config["head"], config["lr"]) == ({"_target_": "muon"}, {"lr": 0.2}, 0.02)
    assert config["steepest"] == {"optimizer": "muon", "lr": 0.02, "seed": 7, "stage": "tune", "repeat": 0, "length": 1}
    assert tensorboard_runs(finished.home) == {f"tensorboard/{name}/{split}": ["loss"] for split in ("train", "val")}
    assert not (project / "wandb").exists()


def test_the_loggers_of_lightning_and_the_trainer_are_reached(launch, write):
    for library in "lightning", "transformers", "accelerate":
        if not importlib.util.find_spec(library):
            pytest.skip(f"needs {library}")
    write("train.py", LIBRARIES)
    finished = launch("python", "train.py", variables=OFFLINE, label=LABEL)
    assert finished.status == 0, finished.output.decode()
    expected = pytest.approx([0.9**4, 0.9**8, 0.9**12])  # The weight shrinks by a tenth in each of two steps an epoch.
    for source in "wandb", "tensorboard", "metrics.csv":
        curves = outcome_of(finished, Scoring("val_loss", False, "end", source)).curves
        assert (curves.held_out_steps, curves.held_out_metric) == ([2, 4, 6], expected), source
    for source in "wandb", "tensorboard":
        assert scoring_steps(finished, Scoring("eval_loss", False, "end", source)) == [7, 8]

    lightning, trainer = offline_runs(finished.home)
    assert lightning[0] != "precious"
    assert lightning[1:3] == trainer[1:3] == ("muon lr=0.02 seed=7", "train-abc")
    assert (lightning[3]["lr"], trainer[3]["learning_rate"], trainer[3]["optim"]) == (0.02, 0.02, "muon")


def test_a_users_own_run_keeps_its_name_and_gains_the_real_optimizer(project):
    script = """if True:
        from steepest.runners.command.inside.trackers import RunLabel, Trackers
        (trackers := Trackers(RunLabel("muon"))).install()
        import wandb
        wandb.init(name="mine", id="precious", config={"optimizer": "adamw", "lr": 0.5})
        trackers.relabel(RunLabel("muon", {"lr": 0.02}, replaces_optimizer=True))
        assert wandb.config.lr == 0.5
    """
    subprocess.run([sys.executable, "-c", script], env=os.environ | OFFLINE, check=True)
    ((run_id, name, group, config),) = offline_runs(project)
    assert (run_id, name, group, config["optimizer"], config["lr"]) == ("precious", "mine", "", "muon", 0.02)
