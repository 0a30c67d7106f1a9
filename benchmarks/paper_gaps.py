"""What explains the places where our figures are far from the papers'? Each probe changes one inferred setting.

    python benchmarks/paper_gaps.py FOLDER [PROBE]...

The reproduction keeps its own settings whatever these show. Runs are stored in FOLDER, so the same command resumes.
"""

import argparse
import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
import torch

import steepest
from steepest.papers.protocols import SOYDANER, TATO
from steepest.papers.training import contenders
from steepest.tasks.builtin.datasets import FACE, LFW, load_images
from steepest.tasks.builtin.downloads import fetch_unpacked
from steepest.tasks.builtin.vision import image_task
from steepest.tasks.image_folder.images import read_images
from steepest.tasks.image_folder.layout import scan
from steepest.tasks.image_folder.reading import ImageSet

LFW_CROP = 83, 92, 166, 175  # the framing of Sanderson and Lovell's LFWcrop, which comes in the paper's 64×64
STUCK_CORRECTION = (1 - 0.999) ** 0.5 / (1 - 0.9)  # Adam's bias correction, if it never advances from the first step
PRINTED_LOSS = 3.019e-4  # Tato and Nkambou's, for Adam's last step


def faces(crop):
    """Split as scikit-learn's `train_test_split(random_state=42)` splits the photos in the order of their names."""
    people = [person.images for person in scan(fetch_unpacked(LFW, "lfw")).subfolders]
    people = sorted(sorted(photos) for photos in people if len(photos) >= 30)
    labels = torch.tensor([label for label, photos in enumerate(people) for _ in photos])
    pixels = torch.from_numpy(read_images([photo for photos in people for photo in photos], 64, crop))
    test, train = torch.from_numpy(np.random.RandomState(42).permutation(len(labels))).tensor_split([593])
    return ImageSet({"train": (pixels[train], labels[train]), "test": (pixels[test], labels[test])}, len(people))


def centred(batch):
    images, labels = batch
    return images / 255 - 0.5, labels


@torch.no_grad()
def live_units(model, batches):
    """How many of the dense layer's 128 units respond to any test image."""
    active = torch.cat([model[:-1](images) > 0 for images, _ in batches]).any(0)
    return {"live units": json.dumps(active.sum().item()).encode()}


@torch.no_grad()
def batch_losses(train, model, _):
    """What a single step's loss would be, at the final weights."""
    pairs = zip(*(part.split(250) for part in train), strict=True)
    losses = torch.stack([torch.nn.functional.cross_entropy(model(images / 255), labels) for images, labels in pairs])
    figures = {
        "median batch loss": losses.median(),
        "batches as low as printed": (losses <= PRINTED_LOSS).mean(dtype=float),
    }
    return {name: json.dumps(value.item()).encode() for name, value in figures.items()}


def lfw(names, crop, **changes):
    task = replace(image_task(faces(crop), "cnn1", "lfw"), artifacts=live_units, **changes)
    return task, contenders(SOYDANER, names)


def with_one_dropout(build):
    model = build()
    del model[next(place for place, layer in enumerate(model) if isinstance(layer, torch.nn.Dropout))]
    return model


def lfw_cnn2():
    task = image_task(load_images("lfw", labelled=True), "cnn2", "lfw")
    return replace(task, model=partial(with_one_dropout, task.model)), contenders(SOYDANER, ["adam"])


def tato(names, factor):
    images = load_images("mnist", labelled=True)
    task = replace(image_task(images, "tato", "tato"), artifacts=partial(batch_losses, images.splits["train"]))
    return task, [
        replace(entry, fixed=entry.fixed | {"lr": entry.fixed["lr"] * factor}) for entry in contenders(TATO, names)
    ]


PROBES = {
    "lfw-split": partial(lfw, ["sgd", "momentum", "adagrad", "adadelta", "adam"], FACE),
    "lfw-split-tight": partial(lfw, ["adagrad", "adam"], LFW_CROP),
    "lfw-split-centred": partial(lfw, ["sgd", "momentum", "adagrad", "adadelta", "adam"], FACE, prepare=centred),
    "lfw-cnn2-one-dropout": lfw_cnn2,
    "tato": partial(tato, ["adam"], 1),
    "tato-slow": partial(tato, ["adam", "aadam"], STUCK_CORRECTION),
}


def measures(outcome):
    return {
        "accuracy": 100 * outcome.test,
        "best accuracy": 100 * max(outcome.curves.held_out_metric),
        "loss": outcome.test_loss,
        "training loss": outcome.curves.train_loss[-1],
    } | {name: json.loads(content) for name, content in outcome.artifacts.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("probes", nargs="*", default=PROBES, help=", ".join(PROBES))
    arguments = parser.parse_args()
    for probe in arguments.probes:
        task, optimizers = PROBES[probe]()
        out = arguments.folder / probe
        study = steepest.compare(task, optimizers, repeats=3, trials=0, schedule="constant", out=out).study
        for optimizer in optimizers:
            runs = [measures(run.outcome) for run in study.runs if run.optimizer == optimizer.name]
            print(f"{probe}, {optimizer.name}")
            for name in runs[0]:
                values = [run[name] for run in runs]
                print(f"  {name}: {fmean(values):.4g} (s.d. {stdev(values):.2g})", flush=True)


if __name__ == "__main__":
    main()
