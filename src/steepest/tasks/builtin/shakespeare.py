"""A small transformer that predicts the next character of Andrej Karpathy's tinyshakespeare."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from steepest.errors import SteepestError
from steepest.tasks.builtin.downloads import Download, fetch, reading
from steepest.tasks.task import Task

TEXT = Download(
    "tinyshakespeare.txt",
    ["https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"],
    "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
)
CHARACTERS = 1_115_394
CONTEXT = 64


class Block(nn.Module):
    """Causal self-attention and then an MLP, each on a normalised copy of the residual stream."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.merge = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, stream: Tensor) -> Tensor:
        packed = self.query_key_value(self.norm(stream)).unflatten(-1, (3, self.heads, -1))
        query, key, value = packed.permute(2, 0, 3, 1, 4).unbind()
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        stream = stream + self.merge(attended.transpose(1, 2).flatten(2))
        return stream + self.mlp(stream)


class CharacterTransformer(nn.Module):
    """Character numbers (batch × position) to logits for the character after each."""

    def __init__(self, alphabet: int, width: int = 64, heads: int = 4, depth: int = 2) -> None:
        super().__init__()
        self.characters = nn.Embedding(alphabet, width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, alphabet))
        for embedding in self.characters, self.positions:
            nn.init.normal_(embedding.weight, std=0.02)

    def forward(self, text: Tensor) -> Tensor:
        return self.head(self.blocks(self.characters(text) + self.positions.weight[: text.shape[1]]))


def next_character_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def _windows(text: Tensor) -> tuple[Tensor, Tensor]:
    windows = text.unfold(0, CONTEXT + 1, CONTEXT)
    return windows[:, :-1].contiguous(), windows[:, 1:].contiguous()


def shakespeare_task() -> Task:
    path = fetch(TEXT)
    with reading(path):
        text = path.read_text(encoding="utf-8-sig")
    if len(text) <= 20 * (CONTEXT + 1):
        raise SteepestError(f"{path} has only {len(text):,} characters. Remove it to download it afresh.")
    alphabet, numbers = np.unique(list(text), return_inverse=True)
    # Whole stretches are held out: windows drawn at random would share their scenes with the training text.
    train, val, test = torch.from_numpy(numbers).tensor_split([len(text) * 18 // 20, len(text) * 19 // 20])
    altered = f"Altered data: {len(text):,} characters, where tinyshakespeare has {CHARACTERS:,}."
    return Task(
        partial(CharacterTransformer, len(alphabet)),
        _windows(train),
        _windows(val),
        _windows(test),
        loss=next_character_loss,
        epochs=1,
        batch_size=32,
        clip=1.0,
        name="shakespeare-transformer",
        notes=[] if len(text) == CHARACTERS else [altered],
    )
