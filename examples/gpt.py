"""A small GPT that learns the characters of Python's own documentation. It knows nothing of steepest.

steepest compare --command "python examples/gpt.py --iters 2000" --score "val loss" --minimize -o muon --runs 14
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional as F

parser = argparse.ArgumentParser()
parser.add_argument("--text", type=Path, help="a text file to learn instead")
parser.add_argument("--iters", type=int, default=200)
parser.add_argument("--lr", type=float, default=3e-3)
parser.add_argument("--width", type=int, default=48)
parser.add_argument("--layers", type=int, default=2)
parser.add_argument("--context", type=int, default=32)
parser.add_argument("--batch-size", type=int, default=16)
parser.add_argument("--checkpoint", type=Path, help="where to save the best model")
args = parser.parse_args()

torch.manual_seed(1337)
device = "cuda" if torch.cuda.is_available() else "cpu"

text = args.text.read_text("utf-8") if args.text else "".join(topics.values())
codes = {character: code for code, character in enumerate(sorted(set(text)))}
tokens = torch.tensor([codes[character] for character in text], device=device)
train, val = (part.unfold(0, args.context + 1, 1) for part in tokens.tensor_split([len(tokens) * 9 // 10]))
val = val[:: max(1, len(val) // 256)]


class Block(nn.Module):
    def __init__(self, width, heads=4):
        super().__init__()
        self.heads = heads
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        queries, keys, values = self.attend(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.wte, self.wpe = nn.Embedding(len(codes), width), nn.Embedding(args.context, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(args.layers)), nn.LayerNorm(width))
        self.lm_head = nn.Linear(width, len(codes), bias=False)
        self.lm_head.weight = self.wte.weight
        for table in self.wte, self.wpe:
            nn.init.normal_(table.weight, std=0.05)

    def forward(self, windows):
        logits = self.lm_head(self.blocks(self.wte(windows[:, :-1]) + self.wpe.weight))
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def rate_at(step):
    """A warm-up, and then half a cosine down to a tenth."""
    warm_up = max(1, args.iters // 10)
    if step < warm_up:
        return args.lr * (step + 1) / warm_up
    return args.lr * (0.55 + 0.45 * math.cos(math.pi * (step - warm_up) / (args.iters - warm_up)))


@torch.no_grad()
def validate():
    model.eval()
    loss = model(val).item()
    model.train()
    return loss


model = GPT(args.width).to(device)
groups = [
    {"params": [param for param in model.parameters() if param.ndim >= 2], "weight_decay": 0.1},
    {"params": [param for param in model.parameters() if param.ndim < 2], "weight_decay": 0.0},
]
optimizer = torch.optim.AdamW(groups, lr=args.lr, betas=(0.9, 0.95), fused=True)

best = math.inf
for step in range(1, args.iters + 1):
    for group in optimizer.param_groups:
        group["lr"] = rate_at(step - 1)
    loss = model(train[torch.randint(len(train), (args.batch_size,))])
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    if step % max(1, args.iters // 5) == 0 or step == args.iters:
        val_loss = validate()
        print(f"step {step}: train loss {loss.item():.4f}, val loss {val_loss:.4f}")
        if args.checkpoint and val_loss < best:
            best = val_loss
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, args.checkpoint)
