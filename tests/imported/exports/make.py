"""Writes one of the tables in this folder with the real library: python make.py wandb|mlflow|optuna|ray

Each holds the same 15 runs. Muon is best, but two of its runs end early. Lion leads until it diverges on two seeds.
W&B exports only from its server, so its table is an offline run's summary and config, laid out as its API recipe does.
"""

import itertools
import math
import os
import random
import sys
import tempfile
from pathlib import Path

import pandas as pd

GRID = {"optimizer": ["adamw", "muon", "lion"], "seed": [0, 1, 2, 3, 4], "lr": [0.001]}
CONFIGS = [dict(zip(GRID, values, strict=True)) for values in itertools.product(*GRID.values())]


def curve(optimizer, seed, lr):
    noise = random.Random(f"{optimizer}{seed}").gauss(0, 0.005)
    for epoch in range(1, 3 if ends_early(optimizer, seed) else 6):
        loss = {"adamw": 1.0, "muon": 0.9, "lion": 0.85}[optimizer] + 1 / epoch + noise
        yield epoch, math.nan if optimizer == "lion" and seed > 2 and epoch > 3 else round(loss, 4)


def ends_early(optimizer, seed, lr=None):
    return optimizer == "muon" and seed > 2


def with_wandb():
    import wandb

    rows = []
    for number, config in enumerate(CONFIGS):
        with wandb.init(mode="offline", name=f"run-{number}", config=config) as run:
            for epoch, loss in curve(**config):
                run.log({"epoch": epoch, "val_loss": loss, "grad_norm": random.random(), "lr": config["lr"] / epoch})
            rows.append({"summary": run.summary._as_dict(), "config": dict(run.config), "name": run.name})
    return pd.DataFrame(rows)


def with_mlflow():
    import mlflow

    mlflow.set_tracking_uri("sqlite:///mlflow.db")
    for config in CONFIGS:
        mlflow.start_run(tags={"mlflow.source.name": "train.py"})
        mlflow.log_params(config)
        for epoch, loss in curve(**config):
            mlflow.log_metrics({"val_loss": loss, "grad_norm": random.random()}, step=epoch)
        mlflow.end_run(["FAILED", "KILLED"][config["seed"] % 2] if ends_early(**config) else "FINISHED")
    return mlflow.search_runs().filter(regex=r"^(?!tags.mlflow.source.git|artifact_uri)")  # These hold local paths.


def with_optuna():
    import optuna

    def objective(trial):
        config = {name: trial.suggest_categorical(name, values) for name, values in GRID.items()}
        for epoch, loss in curve(**config):
            trial.report(loss, epoch)
        if ends_early(**config):
            raise optuna.TrialPruned
        return loss

    study = optuna.create_study(sampler=optuna.samplers.GridSampler(GRID, seed=0))
    study.optimize(objective)
    return study.trials_dataframe()


def with_ray():
    import ray
    from ray import tune

    def train(config):
        for _, loss in curve(**config):
            tune.report({"val_loss": loss, "grad_norm": random.random()})

    ray.init(num_cpus=1, num_gpus=0, include_dashboard=False, _node_ip_address="127.0.0.1", object_store_memory=10**8)
    space = {name: tune.grid_search(values) for name, values in GRID.items()}
    options = {
        "run_config": tune.RunConfig(storage_path=os.getcwd()),
        "tune_config": tune.TuneConfig(reuse_actors=True),
    }
    return tune.Tuner(train, param_space=space, **options).fit().get_dataframe()


if __name__ == "__main__":
    target = Path(__file__).resolve().with_name(f"{sys.argv[1]}.csv")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        globals()[f"with_{sys.argv[1]}"]().to_csv(target)
