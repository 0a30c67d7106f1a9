"""CPU kernels for a convolution that is followed by a 2×2 max-pool and a ReLU. All arrays are channels-last float32.

Pooling passes a gradient to one position in four, and the ReLU stops about half of those. A dense backward pass
multiplies all the zeros; these kernels list the survivors and visit only their patches.
"""

from contextlib import suppress
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 32  # a patch is read in segments of this many numbers,
GROUP = 3  # and this many segments are summed at once: few enough to stay in registers
STOPPED = 4  # in place of a position in the 2×2 window, where the ReLU gave zero
TILE_WINDOWS = 48  # small images are taken several at a time, to make the lists worth their set-up

_intrinsic: Any = intrinsic  # its callers leave out the first argument, which its annotations do not know


def _kernel(function: Any) -> Any:
    kernel = njit(nogil=True, error_model="numpy")(function)
    with suppress(RuntimeError):  # a read-only install and home folder leave nowhere to cache it
        kernel.enable_caching()
    return kernel


@_intrinsic
def _add_weighted(
    typing: Any, target: Any, places: Any, source: Any, origins: Any, offsets: Any, weights: Any, count: Any
) -> Any:
    """For each segment s of a group: target[places[s]:] += Σ weights[j] · source[origins[s] + offsets[j]:], j < count.

    Written in LLVM's vector type, as the vectoriser will not keep such sums in registers by itself.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def data(position: int) -> Any:
            return context.make_array(signature.args[position])(context, builder, arguments[position]).data

        vector = ir.VectorType(ir.FloatType(), LANES)

        def segment(start: Any, offset: Any) -> Any:
            return builder.bitcast(builder.gep(start, [offset]), vector.as_pointer())

        starts = [builder.gep(data(2), [builder.extract_value(arguments[3], s)]) for s in range(GROUP)]
        sums = [cgutils.alloca_once_value(builder, ir.Constant(vector, None)) for _ in range(GROUP)]
        with cgutils.for_range(builder, arguments[6]) as loop:
            offset, weight = (builder.load(builder.gep(data(position), [loop.index])) for position in (4, 5))
            first = builder.insert_element(ir.Constant(vector, None), weight, ir.IntType(32)(0))
            spread = builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(ir.IntType(32), LANES), None))
            for start, total in zip(starts, sums, strict=True):
                product = builder.fmul(spread, builder.load(segment(start, offset), align=4), flags=["contract"])
                builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        for s, total in enumerate(sums):
            place = segment(data(0), builder.extract_value(arguments[1], s))
            builder.store(builder.fadd(builder.load(place, align=4), builder.load(total)), place, align=4)
        return context.get_dummy_value()

    return types.none(target, places, source, origins, offsets, weights, count), generate


@_kernel
def pool(images: np.ndarray, pooled: np.ndarray, chosen: np.ndarray) -> None:
    """ReLU of each window's maximum, and which of its positions that was. Like torch: the first of equals, or a NaN."""
    count, height, width, channels = pooled.shape
    for n in range(count):
        for y in range(height):
            for x in range(width):
                a, b = images[n, 2 * y, 2 * x], images[n, 2 * y, 2 * x + 1]
                c, d = images[n, 2 * y + 1, 2 * x], images[n, 2 * y + 1, 2 * x + 1]
                values, positions = pooled[n, y, x], chosen[n, y, x]
                for k in range(channels):
                    best, position = np.float32(0), np.uint8(STOPPED)
                    for candidate, value in enumerate((a[k], b[k], c[k], d[k])):
                        better = (value > best) | (value != value)
                        best = value if better else best
                        position = np.uint8(candidate) if better else position
                    values[k], positions[k] = best, position


@_kernel
def backward(
    images: np.ndarray,
    padding: int,
    segments: np.ndarray,
    filters: np.ndarray,
    chosen: np.ndarray,
    gradient: np.ndarray,
    filter_gradient: np.ndarray,
    image_gradient: np.ndarray,
    bias_gradient: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Add to `filter_gradient` and `bias_gradient`, and fill `image_gradient` unless it is empty.

    A filter is a row of segments; `segments` says where each lies in a padded image, from the patch's corner.
    `scratch` is two zeroed rows, each with room for a tile of padded images and one more segment.
    """
    count, height, width, channels = images.shape
    _, rows, columns, outputs = chosen.shape
    line = (width + 2 * padding) * channels
    size = (height + 2 * padding) * line
    tile = (scratch.shape[1] - LANES) // size
    padded, padded_gradient = scratch[0], scratch[1]
    flat_filters, flat_gradient, length = filters.reshape(-1), filter_gradient.reshape(-1), filters.shape[1]
    shifts = np.array([0, channels, line, line + channels, 0])
    corners = np.array(
        [n * size + 2 * y * line + 2 * x * channels for n in range(tile) for y in range(rows) for x in range(columns)]
    )
    offsets = np.empty((STOPPED + 1, max(outputs, len(corners))), np.int64)
    weights = np.empty(offsets.shape, np.float32)
    counts = np.zeros(STOPPED + 1, np.int64)
    for first in range(0, count, tile):
        last = min(first + tile, count)
        for n in range(first, last):
            for y in range(height):
                start = (n - first) * size + (y + padding) * line + padding * channels
                _copy(images[n, y].reshape(-1), padded[start : start + width * channels])
        positions, values = chosen[first:last].reshape(-1, outputs), gradient[first:last].reshape(-1, outputs)
        for window in range(len(positions)):
            for output in range(outputs):
                bias_gradient[output] += (
                    values[window, output] if positions[window, output] != STOPPED else np.float32(0)
                )
        for output in range(outputs):
            found = 0
            for window in range(len(positions)):  # no branch: a stopped entry is written, then overwritten
                position = positions[window, output]
                offsets[0, found], weights[0, found] = corners[window] + shifts[position], values[window, output]
                found += position != STOPPED
            for s in range(0, len(segments), GROUP):
                at = output * length + s * LANES
                origins = segments[s], segments[s + 1], segments[s + 2]
                _add_weighted(flat_gradient, (at, at + LANES, at + 2 * LANES), padded, origins, offsets, weights, found)
        if image_gradient.size == 0:
            continue
        padded_gradient[:] = 0
        for window in range(len(positions)):
            counts[:] = 0
            for output in range(outputs):
                position = positions[window, output]
                offsets[position, counts[position]] = output * length
                weights[position, counts[position]] = values[window, output]
                counts[position] += 1
            for position in range(STOPPED):
                corner = corners[window] + shifts[position]
                listed, weighted = offsets[position], weights[position]
                for s in range(0, len(segments) if counts[position] else 0, GROUP):
                    places = corner + segments[s], corner + segments[s + 1], corner + segments[s + 2]
                    origins = s * LANES, (s + 1) * LANES, (s + 2) * LANES
                    _add_weighted(padded_gradient, places, flat_filters, origins, listed, weighted, counts[position])
        for n in range(first, last):
            for y in range(height):
                start = (n - first) * size + (y + padding) * line + padding * channels
                _copy(padded_gradient[start : start + width * channels], image_gradient[n, y].reshape(-1))


@_kernel
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    for i in range(len(source)):  # a slice assignment would check for overlap and divide for each element
        target[i] = source[i]
