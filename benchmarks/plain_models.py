"""The built-in models in torch's own layers, as people write them: the baseline for timings.

    python benchmarks/plain_models.py

prints the CPU time of a training step on one thread, with the built-in layers and with torch's.
"""

import time
from dataclasses import replace
from functools import partial

import torch
from torch import nn

from steepest.tasks.builtin import layers
from steepest.tasks.catalog import builtin_task


def _torch_layers(layer):
    if not isinstance(layer, layers.Convolution):
        return [layer]
    plain = nn.Conv2d(layer.in_channels, layer.out_channels, layer.kernel_size, padding=layer.padding, device="meta")
    plain.weight, plain.bias = layer.weight, layer.bias
    if isinstance(layer, layers.PooledConvolution):
        return [plain, nn.ReLU(), nn.MaxPool2d(2)]
    return [nn.Upsample(scale_factor=2), plain] if isinstance(layer, layers.UpsampledConvolution) else [plain]


def plain_model(build):
    """What `build()` gives, with the same weights, in torch's layers. Other models stay as they are."""
    model = build()
    if type(model) is not nn.Sequential:
        return model
    return nn.Sequential(*(plain for layer in model for plain in _torch_layers(layer)))


def plain_task(task):
    return replace(task, model=partial(plain_model, task.model))


def step_seconds(task, steps=30):
    torch.manual_seed(0)
    model, seconds = task.model(), []
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    for rows in torch.randint(len(task.train[0]), (steps, task.batch_size)):
        inputs, targets = task.prepare([column[rows] for column in task.train])
        started = time.process_time()
        optimizer.zero_grad()
        task.loss(model(inputs), targets).backward()
        optimizer.step()
        seconds.append(time.process_time() - started)
    return sorted(seconds)[steps // 2]


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in "mnist-cnn1", "mnist-cnn3", "mnist-cae1", "cifar10-cae2", "mnist-tato":
        task = builtin_task(name)
        ours, plain = step_seconds(task), step_seconds(plain_task(task))
        print(f"{name}: {1000 * ours:.1f} ms, {1000 * plain:.1f} ms in torch's layers, {plain / ours:.1f}×")
