"""How near each contender's first learning rate is to its best, on the example GPT: python benchmarks/first_rates.py

The first rate is the one that gives updates of the size of the script's AdamW. Each row has the final validation loss
at multiples of it, on the script's own seed. Name optimizers as arguments to try others.
"""

import contextlib
import io
import sys
from pathlib import Path

import torch

from steepest import Contender
from steepest.contenders.tuning import Tuning
from steepest.runners.command.inside.probe import Probe
from steepest.runners.command.inside.steps import build_step
from steepest.runners.command.optimizers import resolve_replacement
from steepest.runners.command.replacement import make_swap

SET_UP, LOOP = (Path(__file__).parents[1] / "examples" / "gpt.py").read_text("utf-8").split("best = math.inf")
OWN_RATE, MULTIPLES = 3e-3, (0.5, 1, 2, 4, 8)


def set_up() -> dict:
    script = {"__name__": "__main__", "best": 0.0}
    exec(SET_UP, script)
    return script


def first_rate(contender: Contender, settings: dict) -> float:
    script = set_up()
    script["model"](script["train"][torch.randint(len(script["train"]), (16,))]).backward()
    torch.nn.utils.clip_grad_norm_(script["model"].parameters(), 1.0)
    probe = Probe(script["optimizer"], OWN_RATE)
    return settings["lr"] * probe.try_out(make_swap(contender, settings, OWN_RATE))["multiplier"] * OWN_RATE


def final_loss(contender: Contender, settings: dict) -> float:
    script = set_up()
    script["optimizer"].step = build_step(make_swap(contender, settings, OWN_RATE), script["optimizer"])
    with contextlib.redirect_stdout(io.StringIO()):
        exec(LOOP, script)
    return script["val_loss"]


def main() -> None:
    names, sys.argv = sys.argv[1:] or ["adamw", "muon", "soap", "lion", "sgd"], ["gpt.py"]
    print("| | first rate |", " | ".join(f"× {multiple}" for multiple in MULTIPLES), "|")
    print("|---" * (2 + len(MULTIPLES)) + "|")
    for name in names:
        contender = Contender(name, name)
        settings = resolve_replacement(contender, Tuning()).usual_settings
        rate = first_rate(contender, settings)
        losses = [final_loss(contender, settings | {"lr": rate * multiple}) for multiple in MULTIPLES]
        print(f"| {name} | {rate:.2g} |", " | ".join(f"{loss:.3f}" for loss in losses), "|", flush=True)


if __name__ == "__main__":
    main()
