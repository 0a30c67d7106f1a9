"""Makes folders.zip. Run it in this folder with release 0.2 installed, whose results it records beside each study."""

import dataclasses
import json
import math
import random
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

import torch

import steepest
import steepest.results

NAMES = ["adamw", "sgd", "lion"]
DESIGNS = {"budgeted": {"runs": 27}, "grid": {"repeats": 4, "trials": 2, "lr": (0.001, 0.1)}}
STOPS = {("command", "budgeted"): 22}  # after how many runs an unfinished study stops, if not after 18
SCRIPT = """
[ $1 = lion ] && awk "BEGIN { exit !($2 > 0.02) }" && echo "the token is hunter2" && exit 1
awk "BEGIN { srand($3 % 9999 + ${#1}); print \\"loss\\", (log($2) + 5) ^ 2 / 9 + ${#1} / 20 + rand() / 20 }"
"""


def score(run):
    noise = random.Random(f"{run.name} {run.seed}").gauss(0, 0.02)
    return (math.log10(run.settings["lr"]) + 2) ** 2 + len(run.name) / 20 + noise


def make(kind, options, folder, stop):
    ended = []

    def note(run):
        ended.append(run)
        if len(ended) == stop:
            raise KeyboardInterrupt

    if kind == "study":
        study = steepest.Study(NAMES, higher_is_better=False, out=folder, **options)
        while runs := study.ask():
            for run in runs:
                study.tell(run, score(run))
                note(run)
        study.results()
        return
    if kind == "task":
        inputs = torch.randn(120, 4, generator=torch.Generator().manual_seed(0))
        data, loss = (inputs, inputs.argmax(1)), torch.nn.CrossEntropyLoss()
        task = steepest.Task(lambda: torch.nn.Linear(4, 4), data, loss=loss, steps=8, metric="accuracy")
    else:
        (work := Path(tempfile.mkdtemp())).joinpath("train.sh").write_text(SCRIPT)
        task = steepest.Command(
            "sh train.sh {optimizer} {lr} {seed}", score="loss", higher_is_better=False, folder=work
        )
    steepest.compare(task, NAMES, out=folder, workers=0, progress=False, callbacks=[note], baseline="adamw", **options)


if __name__ == "__main__":
    steepest.results.Results.save = lambda self: None  # Only study.db is kept.
    with zipfile.ZipFile("folders.zip", "w", zipfile.ZIP_LZMA) as archive, tempfile.TemporaryDirectory() as top:
        for kind in "task", "command", "study":
            for design, options in DESIGNS.items():
                for ending, stop in ("finished", None), ("unfinished", STOPS.get((kind, design), 18)):
                    folder = Path(top, f"{kind}-{design}-{ending}")
                    with suppress(KeyboardInterrupt):
                        make(kind, options, folder, stop)
                    results = steepest.load(folder)
                    expected = {
                        "verdict": results.verdict and dataclasses.asdict(results.verdict),
                        "recommended": results.recommended,
                        "means": {each.name: each.mean for each in results.analysis.ranked},
                        "runs": len(results.runs),
                    }
                    archive.write(folder / "study.db", f"{folder.name}/study.db")
                    archive.writestr(f"{folder.name}/expected.json", json.dumps(expected))
                    print(folder.name, expected["runs"], results.verdict and results.verdict.shortlist)
