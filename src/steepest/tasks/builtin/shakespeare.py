"""A small transformer that predicts the next character of Andrej Karpathy's tinyshakespeare."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from steepest.errors import SteepestError
from steepest.tasks.builtin.downloads import Download, fetch, reading
from steepest.tasks.builtin.transformer import CharacterTransformer
from steepest.tasks.task import Task

TEXT = Download(
    "tinyshakespeare.txt",
    ["https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"],
    "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
)
CHARACTERS = 1_115_394


def next_character_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the mean cross-entropy over all positions of all windows."""
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def read_plays() -> tuple[str, list[str]]:
    """Return the text, and a note for the report if it is not the published one."""
    path = fetch(TEXT)
    with reading(path):
        text = path.read_text(encoding="utf-8-sig")
    altered = f"Altered data: {len(text):,} characters, where tinyshakespeare has {CHARACTERS:,}."
    return text, [] if len(text) == CHARACTERS else [altered]


def _windows(text: Tensor, context: int) -> tuple[Tensor, Tensor]:
    windows = text.unfold(0, context + 1, context)
    return windows[:, :-1].contiguous(), windows[:, 1:].contiguous()


def shakespeare_task(context: int = 64, **shape: int) -> Task:
    """Build the task, on windows of `context` characters. `shape` is the transformer's width, heads and depth."""
    text, notes = read_plays()
    if len(text) <= 20 * (context + 1):
        raise SteepestError(f"{fetch(TEXT)} has only {len(text):,} characters. Remove it to download it afresh.")
    alphabet, numbers = np.unique(list(text), return_inverse=True)
    # Whole stretches are held out: windows drawn at random would share their scenes with the training text.
    train, val, test = torch.from_numpy(numbers).tensor_split([len(text) * 18 // 20, len(text) * 19 // 20])
    return Task(
        partial(CharacterTransformer, len(alphabet), context=context, **shape),
        _windows(train, context),
        _windows(val, context),
        _windows(test, context),
        loss=next_character_loss,
        epochs=1,
        batch_size=32,
        clip=1.0,
        name="shakespeare-transformer",
        notes=notes,
    )
