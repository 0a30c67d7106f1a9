"""What a script finds in its process."""

import ast
import runpy
import sys

SEEDED = """
    import random, sys
    import numpy as np
    import torch
    random.seed(1); np.random.seed(seed=2**32 - 1); torch.manual_seed(1)
    state = np.random.RandomState(1)
    assert isinstance(state, np.random.RandomState) and isinstance(np.random.mtrand._rand, np.random.RandomState)
    generator = torch.Generator().manual_seed(1)
    own = [random.Random(1).random(), np.random.default_rng(1).random(), state.rand()]
    own.append(torch.rand(1, generator=generator).item())
    print([random.random(), np.random.rand(), torch.rand(1).item(), *own])
"""


def test_every_seed_is_shifted(launch, write, capsys):
    script = write("train.py", SEEDED)
    runpy.run_path(str(script))
    alone = ast.literal_eval(capsys.readouterr().out)
    shifted = ast.literal_eval(launch("python", script, shift=77).output.decode())
    assert all(first != second for first, second in zip(alone, shifted, strict=True))


def test_unseeded_processes_are_repeatable_and_differ_from_each_other(launch, write):
    write("draw.py", "import random; print(random.random())")
    write("run.sh", f"{sys.executable} draw.py; {sys.executable} -m draw")
    first, again, other = (launch("sh", "run.sh", seed=seed).output.split() for seed in (1, 1, 2))
    assert first == again
    assert len({*first, *other}) == 4


def test_the_users_sitecustomize_and_path_are_as_they_are_alone(launch, write):
    write("lib/sitecustomize.py", "GREETING = 'hello'; print('once')")
    write("train.py", "import os, sys, sitecustomize as own; print(own.GREETING, *map(os.path.relpath, sys.path[:2]))")
    finished = launch("python", "train.py", variables={"PYTHONPATH": "lib"})
    assert finished.output.decode() == "once\nhello . lib\n"


def test_the_input_is_a_terminal_that_answers_nothing(launch):
    assert launch("sh", "-c", "stty size; read answer || echo none").output == b"50 160\nnone\n"
