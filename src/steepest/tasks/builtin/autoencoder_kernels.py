"""CPU kernels for the papers' autoencoder, whose layers have too few channels to fill torch's vector kernels.

They work on sixteen images at once. One array, `maps`, has a row for each activation of the network and a column for
each image. Every convolution joins a patch of a narrow map to one pixel of a wide map, so its forward pass and both
its gradients are the same sum of products, over different tables of row numbers.
"""

from typing import NamedTuple

import numpy as np

from steepest.tasks.builtin.contraction import IMAGES, contract
from steepest.tasks.builtin.pooling_kernels import STOPPED, kernel

CHUNK = 48  # A wide map stays in cache for this many pixels.


class Layer(NamedTuple):
    """A convolution: `weight[weight_rows[t] + c]` joins the rows `corners[p] + taps[t]` and `pixels[p] + c`."""

    corners: np.ndarray
    taps: np.ndarray
    pixels: np.ndarray
    channels: np.ndarray
    weight_rows: np.ndarray


class Activation(NamedTuple):
    """The maximum over a `window`, a bias and a ReLU, from the pixels at `sources` to those at `targets`."""

    sources: np.ndarray
    window: tuple[int, ...]
    targets: np.ndarray
    biases: np.ndarray


class Network(NamedTuple):
    """The layers in their order. `padded` counts the rows of the narrow maps, which come first and start at zero."""

    inputs: np.ndarray
    first: tuple[Layer, Activation]
    second: tuple[Layer, Activation]
    decoder: tuple[tuple[Layer, Activation], ...]
    last: Layer
    outputs: np.ndarray
    neighbours: tuple[int, int]
    padded: int


@kernel
def _widen(layer: Layer, weights: np.ndarray, maps: np.ndarray, part: slice) -> None:
    pixels, taps = (layer.pixels[part], layer.corners[part]), (layer.weight_rows, layer.taps)
    contract(maps, weights, maps, (layer.channels, layer.channels), pixels, taps, False)


@kernel
def _narrow(layer: Layer, weights: np.ndarray, maps: np.ndarray, part: slice) -> None:
    pixels, taps = (layer.corners[part], layer.pixels[part]), (layer.taps, layer.weight_rows)
    contract(maps, maps, weights, pixels, taps, (layer.channels, layer.channels), True)


@kernel
def _correlate(layer: Layer, sums: np.ndarray, narrow: np.ndarray, wide: np.ndarray, part: slice) -> None:
    pixels, taps = (layer.pixels[part], layer.corners[part]), (layer.weight_rows, layer.taps)
    contract(sums, wide, narrow, (layer.channels, layer.channels), taps, pixels, True)


@kernel
def _at(row: int, offset: int) -> np.uint64:
    return np.uint64(row * IMAGES + offset)  # A signed index might be negative, which stops the vectoriser.


@kernel
def _activate(layer: Activation, weights: np.ndarray, maps: np.ndarray, chosen: np.ndarray, part: slice) -> None:
    numbers, window, bias = maps.reshape(-1), layer.window, np.repeat(weights[layer.biases], IMAGES)
    for source, target in zip(layer.sources[part], layer.targets[part]):  # noqa: B905
        for k in range(len(bias)):
            best, position = np.float32(0), np.int32(STOPPED)
            for candidate in range(len(window)):
                value = numbers[_at(source + window[candidate], k)] + bias[k]
                better = (value > best) | (value != value)
                best = value if better else best
                position = np.int32(candidate) if better else position
            numbers[_at(target, k)], chosen[_at(target, k)] = best, position


@kernel
def _route_back(layer: Activation, sums: np.ndarray, gradients: np.ndarray, chosen: np.ndarray, part: slice) -> None:
    numbers, window, bias = gradients.reshape(-1), layer.window, np.zeros(len(layer.biases) * IMAGES, np.float32)
    for source, target in zip(layer.sources[part], layer.targets[part]):  # noqa: B905
        for k in range(len(bias)):
            position = chosen[_at(target, k)]
            value = numbers[_at(target, k)] * np.float32(position != STOPPED)
            bias[k] += value
            for candidate in range(len(window)):
                numbers[_at(source + window[candidate], k)] = value if position == candidate else np.float32(0)
    for k in range(len(bias)):
        sums[layer.biases[k // IMAGES], k % IMAGES] += bias[k]


@kernel
def _add_neighbours(network: Network, maps: np.ndarray) -> None:
    """Sum each 2×2 block of the output's map. Doubling an image is spreading its pixels apart and then doing this."""
    numbers = maps[: network.outputs[-1] + sum(network.neighbours) + 1].reshape(-1)
    for shift in network.neighbours:
        neighbours = numbers[shift * IMAGES :].copy()
        for k in range(len(neighbours)):
            numbers[k] += neighbours[k]


@kernel
def _spread(images: np.ndarray, rows: np.ndarray, maps: np.ndarray) -> None:
    for i in range(len(rows)):
        for image in range(len(images)):
            maps[np.uint64(rows[i]), image] = images[image, i]


@kernel
def _stage(stage: tuple[Layer, Activation], weights: np.ndarray, maps: np.ndarray, chosen: np.ndarray) -> None:
    (layer, activation), pooled = stage, len(stage[1].window)
    for start in range(0, len(layer.pixels), CHUNK):
        _widen(layer, weights, maps, slice(start, start + CHUNK))
        _activate(activation, weights, maps, chosen, slice(start // pooled, (start + CHUNK) // pooled))


@kernel
def _stage_back(stage: tuple[Layer, Activation], arrays: tuple[np.ndarray, ...], passes_on: bool) -> None:
    (layer, activation), pooled = stage, len(stage[1].window)
    weights, sums, maps, gradients, chosen = arrays
    for start in range(0, len(layer.pixels), CHUNK):
        _route_back(activation, sums, gradients, chosen, slice(start // pooled, (start + CHUNK) // pooled))
        _correlate(layer, sums, maps, gradients, slice(start, start + CHUNK))
        if passes_on:
            _narrow(layer, weights, gradients, slice(start, start + CHUNK))


@kernel
def _narrowing_back(layer: Layer, arrays: tuple[np.ndarray, ...]) -> None:
    weights, sums, maps, gradients, _ = arrays
    for start in range(0, len(layer.pixels), CHUNK):
        _correlate(layer, sums, gradients, maps, slice(start, start + CHUNK))
        _widen(layer, weights, gradients, slice(start, start + CHUNK))


@kernel
def forward(
    network: Network, weights: np.ndarray, images: np.ndarray, outputs: np.ndarray, kept: np.ndarray, chosen: np.ndarray
) -> None:
    """Fill `outputs`, short of the last bias and the tanh. Each block of images takes the next `kept` and `chosen`."""
    for block, start in enumerate(range(0, len(images), IMAGES)):
        maps, choices, results = kept[block % len(kept)], chosen[block % len(kept)], outputs[start : start + IMAGES]
        maps[: network.padded].fill(0)
        _spread(images[start : start + IMAGES], network.inputs, maps)
        _stage(network.first, weights, maps, choices)
        _narrow(network.second[0], weights, maps, slice(None))
        _activate(network.second[1], weights, maps, choices, slice(None))
        for stage in network.decoder:
            _stage(stage, weights, maps, choices)
        _narrow(network.last, weights, maps, slice(None))
        _add_neighbours(network, maps)
        for i in range(len(network.outputs)):
            for image in range(len(results)):
                results[image, i] = maps[np.uint64(network.outputs[i]), image]


@kernel
def backward(
    network: Network,
    weights: np.ndarray,
    incoming: np.ndarray,
    kept: np.ndarray,
    chosen: np.ndarray,
    gradients: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add the gradients of `weights` to `sums`, given `incoming`, the gradient of the outputs."""
    for block, start in enumerate(range(0, len(incoming), IMAGES)):
        arrays = weights, sums, kept[block], gradients, chosen[block]
        gradients[: network.padded].fill(0)
        _spread(incoming[start : start + IMAGES], network.outputs, gradients[sum(network.neighbours) :])
        _add_neighbours(network, gradients)
        _narrowing_back(network.last, arrays)
        for stage in network.decoder[::-1]:
            _stage_back(stage, arrays, True)
        _route_back(network.second[1], sums, gradients, chosen[block], slice(None))
        _narrowing_back(network.second[0], arrays)
        _stage_back(network.first, arrays, False)
