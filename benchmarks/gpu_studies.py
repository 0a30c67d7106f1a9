"""The study rows of gpu.py: grids of 80 runs on random data, beside an eager loop at the same precision."""

import tempfile
import time
from functools import partial

import torch
from plain_models import plain_model
from torch import nn
from torch.nn import functional

import steepest
from steepest.tasks.builtin.models import cnn
from steepest.tasks.builtin.transformer import CharacterTransformer

RUNS = 80


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        first = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()
        self.body = nn.Sequential(*first, nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs))
        self.skip = nn.Identity() if stride == 1 else nn.Conv2d(inputs, outputs, 1, stride, bias=False)

    def forward(self, images):
        return (self.body(images) + self.skip(images)).relu()


def resnet18():
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    blocks = map(Residual, widths, widths[1:])
    return nn.Sequential(nn.Conv2d(3, 64, 3, 1, 1), *blocks, nn.AvgPool2d(4), nn.Flatten(), nn.Linear(512, 10))


class Reader(nn.Module):
    """Classifies text by the mean of an encoder's outputs."""

    def __init__(self, width, encoder):
        super().__init__()
        self.embedding, self.encoder, self.head = nn.Embedding(1000, width), encoder(), nn.Linear(width, 10)

    def forward(self, tokens):
        encoded = self.encoder(self.embedding(tokens))
        return self.head((encoded[0] if isinstance(encoded, tuple) else encoded).mean(1))


def bert_layers():
    layer = nn.TransformerEncoderLayer(384, 12, 1536, dropout=0, activation="gelu", batch_first=True)
    return nn.TransformerEncoder(layer, 6)


def images(count):
    return torch.randn(count, 3, 32, 32), torch.randint(10, (count,))


def texts(count):
    return torch.randint(1000, (count, 64)), torch.randint(10, (count,))


def characters(count):
    return tuple(torch.randint(65, (2, count, 256)))


def loss(outputs, targets):
    return functional.cross_entropy(outputs.flatten(0, -2), targets.flatten())


# The model, its data, the batch size and the steps of a run.
ROWS = {
    "CNN-1": (partial(plain_model, partial(cnn, 1, (3, 32, 32), 10)), images, 128, 500),
    "CNN-3": (partial(plain_model, partial(cnn, 3, (3, 32, 32), 10)), images, 128, 400),
    "ResNet-18": (resnet18, images, 64, 300),
    "LSTM": (partial(Reader, 256, partial(nn.LSTM, 256, 256, 2, batch_first=True)), texts, 64, 300),
    "BERT, 6 layers": (partial(Reader, 384, bert_layers), texts, 32, 80),
    "GPT, 10.8 M": (partial(CharacterTransformer, 65, context=256, width=384, heads=6, depth=6), characters, 64, 40),
}


def eager_seconds(model, data, batch_size, steps, device):
    """One run with fused AdamW, and the data on the device."""
    inputs, targets = (part.to(device) for part in data)
    started = time.perf_counter()
    network = model().to(device)
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)
    for rows in torch.randint(len(inputs), (steps, batch_size), device=device):
        optimizer.zero_grad()
        (last := loss(network(inputs[rows]), targets[rows])).backward()
        optimizer.step()
    last.item()
    return time.perf_counter() - started


def studies(device="cuda", rows=ROWS):
    """Seconds for 80 runs in TF32, checks and audit included, and for the eager loop: 80 times one warm run."""
    torch.set_float32_matmul_precision("high")
    for name, (model, make, batch_size, steps) in rows.items():
        train, val, test = make(16 * batch_size), make(batch_size), make(batch_size)
        eager_seconds(model, train, batch_size, min(5, steps), device)
        eager = RUNS * eager_seconds(model, train, batch_size, steps, device)
        task = steepest.Task(model, train, val, test, loss=loss, steps=steps, batch_size=batch_size)
        options = {"repeats": RUNS // 8, "trials": 8, "lr": (1e-4, 1e-3), "device": device, "progress": False}
        with tempfile.TemporaryDirectory() as out:
            started = time.perf_counter()
            results = steepest.compare(task, ["adamw"], out=out, **options)
            seconds = time.perf_counter() - started
        in_lanes = sum("lanes" in run.outcome.ways for run in results.study.runs)
        yield name, {"eager": eager, "steepest": seconds, "speed-up": eager / seconds, "runs in lanes": in_lanes}
        if why_not := results.study.task.ways.get("lanes"):
            print(f"  no lanes: {why_not}")
    torch.set_float32_matmul_precision("highest")
