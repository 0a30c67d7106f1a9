"""Made folders.zip, with the first code that wrote format 3. Run it in an empty folder."""

import json
import os
import struct
import zipfile
from dataclasses import asdict, replace
from math import log10
from pathlib import Path
from random import Random

import steepest
from steepest import papers
from steepest.papers import training
from steepest.results import Results, Suite


def findings(results):
    """Return what must stay the same when a folder is opened."""
    if isinstance(results, Suite):
        return {name: findings(study) for name, study in results.items()}
    scores = [
        [run.optimizer, run.repeat, run.length, run.outcome.test] for run in (*results.study.runs, *results.ahead)
    ]
    verdict = results.verdict and {key: asdict(results.verdict)[key] for key in ("winner", "shortlist", "regret")}
    return {"verdict": verdict, "recommended": results.recommended, "scores": scores}


def loss(run):
    noise = Random(f"{run.name} {run.seed}").gauss(0, 0.002)
    return 1 + 0.3 * log10(run.settings["lr"] / 0.004) ** 2 - 0.1 * (run.name == "lion") + noise + 100 / run.steps


def make_reproduction():
    """Make two columns on twelve tiny images, with more repeats of some cells than of others."""
    (data := Path("data", "mnist")).mkdir(parents=True)
    for split, size in ("train", 8), ("t10k", 4):
        pixels = Random(size).randbytes(size * 64)
        (data / f"{split}-images-idx3-ubyte").write_bytes(struct.pack(">4I", 0x803, size, 8, 8) + pixels)
        (data / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, size) + bytes(range(size)))
    os.environ["STEEPEST_DATA"], whole = "data", training.image_task
    training.image_task = lambda *given: replace(whole(*given), epochs=2)
    options = {"tables": [3, 7], "models": ["cnn1", "cae1"], "kinds": ["classification", "reconstruction"]}
    for optimizers, repeats in (["sgd", "adam"], 3), (["adam"], 4):
        papers.reproduce("soydaner2020", optimizers=optimizers, repeats=repeats, out="paper", workers=0, **options)


if __name__ == "__main__":
    Results.save = lambda self: None
    papers.reproduction_class(["table3-mnist-cnn1"]).func.save = lambda self: None
    task = steepest.Function(loss, higher_is_better=False, steps=1000)
    steepest.compare(task, ["adamw", "lion"], runs=10, baseline="adamw", out="default")
    make_reproduction()
    with zipfile.ZipFile("folders.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in "default", "paper":
            archive.writestr(f"{name}.json", json.dumps(findings(steepest.load(name))))
            for file in (*Path(name).rglob("study.db"), *Path(name).glob("suite.json")):
                archive.write(file)
