"""A character model that is trained in the manner of modded-nanogpt. It knows nothing of steepest.

Muon steps the hidden matrices and Adam the rest, whose embedding has 175 times the learning rate of its head.

steepest compare --command "python examples/muon_and_adam.py" --score "val loss" --minimize -o soap --runs 8
"""

import argparse
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import LambdaLR

CONTEXT, WIDTH = 8, 64

parser = argparse.ArgumentParser()
parser.add_argument("--iters", type=int, default=300)
args = parser.parse_args()

torch.manual_seed(0)
windows = torch.tensor(list("".join(topics.values()).encode("ascii", "ignore"))).unfold(0, CONTEXT + 1, 1)
train, val = windows[:-40_000], windows[-40_000::20]

embedding, head = nn.Embedding(128, WIDTH // CONTEXT), nn.Linear(WIDTH, 128, bias=False)
blocks = nn.ModuleList(
    nn.Sequential(nn.Linear(WIDTH, 128, False), nn.GELU(), nn.Linear(128, WIDTH, False)) for _ in "ab"
)
model = nn.ModuleDict({"embedding": embedding, "blocks": blocks, "head": head})
for layer in head, *(block[-1] for block in blocks):
    nn.init.zeros_(layer.weight)


def loss_on(batch):
    x = F.rms_norm(embedding(batch[:, :-1]).flatten(1), [WIDTH])
    for block in blocks:
        x = x + block(F.rms_norm(x, [WIDTH]))
    return F.cross_entropy(head(F.rms_norm(x, [WIDTH])), batch[:, -1])


groups = [{"params": embedding.parameters(), "lr": 0.7}, {"params": head.parameters(), "lr": 0.004}]
adam = torch.optim.Adam(groups, betas=(0.8, 0.95))
muon = torch.optim.Muon(blocks.parameters(), lr=0.025, weight_decay=0)
schedulers = [LambdaLR(optimizer, lambda step: min(1, 2 - 2 * step / args.iters)) for optimizer in (adam, muon)]

for step in range(1, args.iters + 1):
    loss_on(train[torch.randint(len(train), (128,))]).backward()
    muon.param_groups[0]["momentum"] = 0.85 + 0.1 * min(1, 10 * step / args.iters)
    for stepped in adam, muon, *schedulers:
        stepped.step()
    model.zero_grad()
    if step % max(1, args.iters // 10) == 0:
        with torch.no_grad():
            print(f"step {step}: val loss {loss_on(val):.4f}")
