"""The papers' autoencoder as one operation: the tables that its kernels follow, and their link to autograd."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from steepest.tasks.builtin import autoencoder_kernels as kernels
from steepest.tasks.builtin.autoencoder_kernels import CHUNK, Activation, Layer, Network
from steepest.tasks.builtin.contraction import IMAGES

WIDE = 32  # The wide maps have this many channels.
PITCH = WIDE + 2  # Pixels that lie a power of two apart would compete for the same lines of the cache.
FORWARDS, BACKWARDS = (0, 1, 2), (2, 1, 0)
# Beside a doubled image's even and odd pixels, a kernel's three taps fall on these pixels of the image itself.
EVEN, ODD = (0, 1, 1), (1, 1, 2)


class Layout:
    """Where each activation and each weight lies, for images of one shape.

    A weight that the kernels read at `places[i]` is the sum of the parameters' numbers at all such `origins[i]`.
    """

    def __init__(self, image: torch.Size, shapes: Sequence[torch.Size]) -> None:
        (channels, height, width), code = image, shapes[2][0]
        self.rows = self.weight_count = 0
        self.links: list[np.ndarray] = []
        ends = np.cumsum([shape.numel() for shape in shapes])
        numbers = [np.arange(end - shape.numel(), end).reshape(shape) for end, shape in zip(ends, shapes, strict=True)]
        (first, second, third, fourth, last), biases = numbers[::2], [self._bias(bias) for bias in numbers[1::2]]

        output, image_map = (self._map(height + 2, width + 2, channels) for _ in range(2))
        unpooled = self._map(height // 2 + 2, width // 2 + 2, code)
        encoded, mixed = (self._map(height // 4 + 2, width // 4 + 2, code) for _ in range(2))
        padded = self.rows
        pooled, doubled = (self._map(height // 2, width // 2, PITCH) for _ in range(2))
        scratch = np.resize(self._map(1, CHUNK, PITCH), height * width)

        def stage(layer: Layer, targets: np.ndarray, bias: np.ndarray) -> tuple[Layer, Activation]:
            window = tuple(range(0, PITCH * len(layer.corners) // targets.size, PITCH))
            return layer, Activation(layer.pixels[:: len(window)].copy(), window, targets.ravel(), bias)

        decoder = [stage(self._layer(third, encoded, encoded[:-2, :-2], scratch), mixed[1:-1, 1:-1], biases[2])]
        for y, x in np.ndindex(2, 2):
            layer = self._layer(fourth, mixed, mixed[:-2, :-2], scratch, (EVEN, ODD)[y], (EVEN, ODD)[x])
            decoder.append(stage(layer, doubled[y::2, x::2], biases[3]))
        by_window = image_map[:-2, :-2].reshape(height // 2, 2, width // 2, 2).swapaxes(1, 2)
        window = tuple((unpooled[:2, :2] - unpooled[0, 0]).ravel().tolist())
        self.network = Network(
            np.add.outer(np.arange(channels), image_map[1:-1, 1:-1]).ravel(),
            stage(self._layer(first, image_map, by_window, scratch), pooled, biases[0]),
            (
                self._layer(second.swapaxes(0, 1), unpooled, unpooled[:-2, :-2], pooled, BACKWARDS, BACKWARDS),
                Activation(unpooled[1:-1:2, 1:-1:2].ravel(), window, encoded[1:-1, 1:-1].ravel(), biases[1]),
            ),
            tuple(decoder),
            self._layer(last.swapaxes(0, 1), output, output[:-2:2, :-2:2], doubled, BACKWARDS, BACKWARDS),
            np.add.outer(np.arange(channels), output[:-2, :-2]).ravel(),
            (int(output[0, 1]), int(output[1, 0])),
            padded,
        )
        self.places, self.origins = np.concatenate(self.links, axis=1)

    def _map(self, height: int, width: int, channels: int) -> np.ndarray:
        """Set rows aside for a map, and return the first row of each pixel."""
        start, self.rows = self.rows, self.rows + height * width * channels
        return np.arange(start, self.rows, channels).reshape(height, width)

    def _bias(self, origins: np.ndarray) -> np.ndarray:
        places = self.weight_count + np.arange(len(origins))
        self.weight_count += len(origins)
        self.links.append(np.stack([places, origins]))
        return places

    def _layer(
        self,
        origins: np.ndarray,
        narrow: np.ndarray,
        corners: np.ndarray,
        pixels: np.ndarray,
        down: Sequence[int] = FORWARDS,
        across: Sequence[int] = FORWARDS,
    ) -> Layer:
        """Lay out a 3×3 kernel, whose shape begins with the wide map's channels. Taps on one pixel are merged."""
        offsets = np.add.outer(np.arange(origins.shape[1]), narrow[np.ix_(down, across)] - narrow[0, 0])
        taps, merged = np.unique(offsets.ravel(), return_inverse=True)
        channels = np.arange(len(origins))
        weight_rows = self.weight_count + np.arange(len(taps)) * len(channels)
        self.weight_count += len(taps) * len(channels)
        self.links.append(np.stack([np.add.outer(channels, weight_rows[merged]).ravel(), origins.ravel()]))
        return Layer(corners.ravel(), taps, pixels.ravel()[: corners.size], channels, weight_rows)


_layout = lru_cache(maxsize=8)(Layout)


class FusedAutoencoder(torch.autograd.Function):
    """All but the tanh. `reference` computes the same layer by layer, for second derivatives."""

    @staticmethod
    def forward(ctx: Any, reference: nn.Module, trains: bool, images: Tensor, *parameters: Tensor) -> Tensor:
        layout = _layout(images.shape[1:], tuple(parameter.shape for parameter in parameters))
        numbers = torch.cat([parameter.flatten() for parameter in parameters]).numpy()
        weights = np.bincount(layout.places, numbers[layout.origins]).astype(np.float32)
        maps = images.new_empty(-(-len(images) // IMAGES) if trains else 1, layout.rows, IMAGES)
        chosen, outputs = torch.empty_like(maps, dtype=torch.uint8).flatten(1), images.new_empty(images.shape)
        arrays = images.flatten(1).contiguous(), outputs.flatten(1), maps, chosen
        kernels.forward(layout.network, weights, *(array.numpy() for array in arrays))
        ctx.save_for_backward(images, maps, chosen, *parameters)
        ctx.layout, ctx.weights, ctx.reference = layout, weights, reference
        return outputs.add_(parameters[-1][:, None, None])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (images, maps, chosen, *parameters), layout = ctx.saved_tensors, ctx.layout
        if torch.is_grad_enabled():
            inputs = [parameter for parameter in parameters if parameter.requires_grad]
            found = iter(torch.autograd.grad(ctx.reference(images), inputs, gradient, create_graph=True))
            return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)
        sums = maps.new_zeros(layout.weight_count, IMAGES)
        arrays = gradient.flatten(1).contiguous(), maps, chosen, torch.empty_like(maps[0]), sums
        kernels.backward(layout.network, ctx.weights, *(array.numpy() for array in arrays))
        numbers = torch.from_numpy(np.bincount(layout.origins, sums.sum(1).numpy()[layout.places])).float()
        parts = numbers.split([parameter.numel() for parameter in parameters])
        return None, None, None, *map(Tensor.view_as, parts[:-1], parameters), gradient.sum((0, 2, 3))
