"""Training-mode batch normalisation, one channel at a time, so that its later passes find it in the cache."""

from typing import Any

import numpy as np
from torch import Tensor

from paceline.jit.compile import helper
from paceline.jit.pointers import at
from paceline.jit.team import parallel
from paceline.jit.vectors import LANES, first, load, prefetch, splat, store, total
from paceline.kernels.fast.tensors import THREAD_ELEMENTS, empty, floats, large
from paceline.kernels.overrides import Kernel

Sizes = tuple[int, int, int]  # Images, channels, and the elements of one image's channel.
_LEAST_FOR_BACKWARD = 1 << 19  # Elements. While the tensors fit the cache, the original is as fast.


@helper
def _maps(sizes: Sizes, channel: int) -> range:
    count, channels, area = sizes
    return range(4 * channel * area, 4 * count * channels * area, 4 * channels * area)


@helper
def _means(
    sizes: Sizes, channel: int, a: int, a_centre: float, b: int, b_centre: float
) -> tuple[float, float]:
    """The means of a and of a * b over a channel, each tensor less its centre."""
    area, plain, product = sizes[2], 0.0, 0.0
    for offset in _maps(sizes, channel):
        plains = products = splat(0)
        for i in range(0, area, LANES):
            value = first(area - i, load(a + offset + 4 * i, area - i) - a_centre, 0)
            plains += value
            products += value * (load(b + offset + 4 * i, area - i) - b_centre)
        plain, product = plain + total(plains), product + total(products)
    return plain / (sizes[0] * area), product / (sizes[0] * area)


@helper
def _read(vector: int, channel: int, otherwise: float) -> float:
    return at(vector, np.float32)[channel] if vector else otherwise


@parallel
def _forward(
    start: int, stop: int, _work: int, sizes: Sizes, momentum: float, epsilon: float, *addresses: int
) -> None:
    x, weight, bias, running_mean, running_variance, y, means, scales = addresses
    area, elements = sizes[2], sizes[0] * sizes[2]
    for channel in range(start, stop):
        centre = float(np.float32(_means(sizes, channel, x, 0.0, x, 0.0)[0]))
        error, square = _means(sizes, channel, x, centre, x, centre)
        mean, variance = centre + error if np.isfinite(error) else centre, abs(square - error * error)
        scale = 1 / np.sqrt(variance + epsilon) if variance or epsilon else 0.0
        at(means, np.float32)[channel], at(scales, np.float32)[channel] = mean, scale
        for running, value in (
            (running_mean, mean),
            (running_variance, variance * elements / (elements - 1)),
        ):
            if running:
                at(running, np.float32)[channel] = momentum * value + (1 - momentum) * _read(
                    running, channel, 0.0
                )
        factor, shift = scale * _read(weight, channel, 1.0), _read(bias, channel, 0.0)
        for offset in _maps(sizes, channel):
            for i in range(0, area, LANES):
                prefetch(x + offset + 4 * (area + i))
                store(
                    y + offset + 4 * i, (load(x + offset + 4 * i, area - i) - mean) * factor + shift, area - i
                )


@parallel
def _backward(start: int, stop: int, _work: int, sizes: Sizes, *addresses: int) -> None:
    d_y, x, weight, means, scales, d_x, d_weight, d_bias = addresses
    area, elements = sizes[2], sizes[0] * sizes[2]
    for channel in range(start, stop):
        mean, scale = _read(means, channel, 0.0), _read(scales, channel, 0.0)
        plain, product = _means(sizes, channel, d_y, 0.0, x, mean)
        at(d_weight, np.float32)[channel] = product * scale * elements
        at(d_bias, np.float32)[channel] = plain * elements
        slope, factor = product * scale * scale, scale * _read(weight, channel, 1.0)
        for offset in _maps(sizes, channel):
            for i in range(0, area, LANES):
                prefetch(x + offset + 4 * (area + i))
                prefetch(d_y + offset + 4 * (area + i))
                explained = (load(x + offset + 4 * i, area - i) - mean) * slope + plain
                store(
                    d_x + offset + 4 * i,
                    (load(d_y + offset + 4 * i, area - i) - explained) * factor,
                    area - i,
                )


def _sizes(x: Tensor, *vectors: Tensor | None) -> Sizes | None:
    if not large(x) or x.dim() < 3 or not floats(*vectors):
        return None
    count, channels = x.shape[:2]
    area = x.numel() // (count * channels)
    fit = all(
        vector is None or (vector.shape == (channels,) and vector.is_contiguous()) for vector in vectors
    )
    return (count, channels, area) if fit and area >= LANES and channels > 1 else None


def _run(function: Kernel, sizes: Sizes, numbers: tuple[float, ...], *tensors: Tensor | None) -> None:
    addresses = (0 if tensor is None else tensor.data_ptr() for tensor in tensors)
    function(sizes[1], 1 + THREAD_ELEMENTS // (sizes[0] * sizes[2]), 0, sizes, *numbers, *addresses)


def _normalise(original: Kernel, *arguments: Any) -> tuple[Tensor, ...]:
    x, *vectors, training, momentum, epsilon = arguments
    sizes = _sizes(x, *vectors) if training and (vectors[2] is None) == (vectors[3] is None) else None
    if sizes is None:
        return original(*arguments)
    results = empty(*x.shape), empty(sizes[1]), empty(sizes[1])
    _run(_forward, sizes, (momentum, epsilon), x, *vectors, *results)
    return results


def _differentiate(original: Kernel, *arguments: Any) -> tuple[Tensor | None, ...]:
    d_y, x, weight, _, _, means, scales, training, _, wanted = arguments
    covered = (
        x.numel() >= _LEAST_FOR_BACKWARD
        and training
        and wanted[0]
        and means is not None
        and scales is not None
        and d_y.shape == x.shape
    )
    sizes = _sizes(x, weight, means, scales) if covered and large(d_y) else None
    if sizes is None:
        return original(*arguments)
    results = empty(*x.shape), empty(sizes[1]), empty(sizes[1])
    _run(_backward, sizes, (), d_y, x, weight, means, scales, *results)
    return tuple(result if want else None for result, want in zip(results, wanted, strict=True))


KERNELS = {"native_batch_norm": _normalise, "native_batch_norm_backward": _differentiate}
