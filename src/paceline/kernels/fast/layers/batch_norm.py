"""Training-mode batch normalisation, one channel at a time, so that its later passes find it in the cache."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.jit.compile import helper
from paceline.jit.pointers import at
from paceline.jit.prefetch import prefetch
from paceline.jit.target import LANES
from paceline.jit.team import parallel
from paceline.jit.vectors import first_lanes, load, reduce_sum, splat, store
from paceline.kernels.fast.tensors import THREAD_ELEMENTS, addresses, empty, floats, large
from paceline.kernels.overrides import Kernel

Sizes = tuple[int, int, int]  # Images, channels, and the elements of one image's channel.
_MIN_FOR_BACKWARD = 1 << 19  # Elements. While the tensors fit the cache, the original is as fast.


@helper
def _maps(sizes: Sizes, channel: int) -> range:
    count, channels, area = sizes
    return range(4 * channel * area, 4 * count * channels * area, 4 * channels * area)


@helper
def _means(
    sizes: Sizes, channel: int, a: int, a_centre: float, b: int, b_centre: float
) -> tuple[float, float]:
    """The means of a and of a * b over a channel, each tensor less its centre."""
    area, following, plain, product = sizes[2], 4 * sizes[1] * sizes[2], 0.0, 0.0
    for offset in _maps(sizes, channel):
        plains = products = splat(0)
        for i in range(0, area, LANES):
            prefetch(a + offset + following + 4 * i)
            prefetch(b + offset + following + 4 * i)
            value = first_lanes(area - i, load(a + offset + 4 * i, area - i) - a_centre, 0)
            plains += value
            products += value * (load(b + offset + 4 * i, area - i) - b_centre)
        plain, product = plain + reduce_sum(plains), product + reduce_sum(products)
    return plain / (sizes[0] * area), product / (sizes[0] * area)


@helper
def _read(vector: int, channel: int, otherwise: float) -> float:
    return at(vector, np.float32)[channel] if vector else otherwise


@helper
def _moments(sizes: Sizes, channel: int, x: int) -> tuple[float, float]:
    centre = float(np.float32(_means(sizes, channel, x, 0.0, x, 0.0)[0]))
    error, square = _means(sizes, channel, x, centre, x, centre)
    return centre + error if np.isfinite(error) else centre, abs(square - error * error)


@helper
def _apply(sizes: Sizes, channel: int, y: int, x: int, mean: float, factor: float, shift: float) -> None:
    area = sizes[2]
    for offset in _maps(sizes, channel):
        for i in range(0, area, LANES):
            prefetch(x + offset + 4 * (area + i))
            store(y + offset + 4 * i, (load(x + offset + 4 * i, area - i) - mean) * factor + shift, area - i)


@helper
def _unexplained(
    sizes: Sizes,
    channel: int,
    d_x: int,
    d_y: int,
    x: int,
    mean: float,
    slope: float,
    plain: float,
    factor: float,
) -> None:
    area = sizes[2]
    for offset in _maps(sizes, channel):
        for i in range(0, area, LANES):
            prefetch(x + offset + 4 * (area + i))
            prefetch(d_y + offset + 4 * (area + i))
            explained = (load(x + offset + 4 * i, area - i) - mean) * slope + plain
            store(d_x + offset + 4 * i, (load(d_y + offset + 4 * i, area - i) - explained) * factor, area - i)


@parallel
def _forward(
    start: int, stop: int, _work: int, sizes: Sizes, momentum: float, epsilon: float, *tensors: int
) -> None:
    x, weight, bias, running_mean, running_variance, y, means, scales = tensors
    elements = sizes[0] * sizes[2]
    for channel in range(start, stop):
        mean, variance = _moments(sizes, channel, x)
        scale = 1 / np.sqrt(variance + epsilon) if variance or epsilon else 0.0
        at(means, np.float32)[channel], at(scales, np.float32)[channel] = mean, scale
        unbiased = variance * elements / (elements - 1)
        for running, value in ((running_mean, mean), (running_variance, unbiased)):
            if running:
                kept = (1 - momentum) * _read(running, channel, 0.0)
                at(running, np.float32)[channel] = momentum * value + kept
        _apply(sizes, channel, y, x, mean, scale * _read(weight, channel, 1.0), _read(bias, channel, 0.0))


@parallel
def _backward(start: int, stop: int, _work: int, sizes: Sizes, *tensors: int) -> None:
    """With no `d_x`, only the gradients of weight and bias."""
    d_y, x, weight, means, scales, d_x, d_weight, d_bias = tensors
    elements = sizes[0] * sizes[2]
    for channel in range(start, stop):
        mean, scale = _read(means, channel, 0.0), _read(scales, channel, 0.0)
        plain, product = _means(sizes, channel, d_y, 0.0, x, mean)
        at(d_weight, np.float32)[channel] = product * scale * elements
        at(d_bias, np.float32)[channel] = plain * elements
        if d_x:
            factor = scale * _read(weight, channel, 1.0)
            _unexplained(sizes, channel, d_x, d_y, x, mean, product * scale * scale, plain, factor)


@parallel
def _measure(start: int, stop: int, _work: int, sizes: Sizes, x: int, means: int, variances: int) -> None:
    for channel in range(start, stop):
        at(means, np.float32)[channel], at(variances, np.float32)[channel] = _moments(sizes, channel, x)


@parallel
def _forward_from_moments(
    start: int, stop: int, _work: int, sizes: Sizes, epsilon: float, *tensors: int
) -> None:
    y, x, weight, bias, means, variances = tensors
    for channel in range(start, stop):
        factor = _read(weight, channel, 1.0) / np.sqrt(_read(variances, channel, 0.0) + epsilon)
        _apply(sizes, channel, y, x, _read(means, channel, 0.0), factor, _read(bias, channel, 0.0))


@parallel
def _backward_from_means(start: int, stop: int, _work: int, sizes: Sizes, *tensors: int) -> None:
    d_x, d_y, x, means, slopes, plains, factors = tensors
    for channel in range(start, stop):
        slope, plain = _read(slopes, channel, 0.0), _read(plains, channel, 0.0)
        _unexplained(
            sizes,
            channel,
            d_x,
            d_y,
            x,
            _read(means, channel, 0.0),
            slope,
            plain,
            _read(factors, channel, 0.0),
        )


def _sizes(x: Tensor, *vectors: Tensor | None) -> Sizes | None:
    if not large(x) or x.dim() < 3 or not floats(*vectors) or not x.is_cpu:
        return None
    count, channels = x.shape[:2]
    area = x.numel() // (count * channels)
    fit = all(
        vector is None or (vector.shape == (channels,) and vector.is_contiguous()) for vector in vectors
    )
    return (count, channels, area) if fit and area >= LANES and channels > 1 else None


def _run(function: Kernel, sizes: Sizes, numbers: tuple[float, ...], *tensors: Tensor | None) -> None:
    function(sizes[1], 1 + THREAD_ELEMENTS // (sizes[0] * sizes[2]), 0, sizes, *numbers, *addresses(*tensors))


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
        x.numel() >= _MIN_FOR_BACKWARD
        and training
        and means is not None
        and scales is not None
        and d_y.shape == x.shape
    )
    sizes = _sizes(x, weight, means, scales) if covered and large(d_y) else None
    if sizes is None:
        return original(*arguments)
    results = empty(*x.shape) if wanted[0] else None, empty(sizes[1]), empty(sizes[1])
    _run(_backward, sizes, (), d_y, x, weight, means, scales, *results)
    return tuple(result if want else None for result, want in zip(results, wanted, strict=True))


def moments(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each channel's mean and biased variance, for a normalisation whose statistics are exchanged."""
    results = x.new_zeros(x.shape[1], dtype=dtype), x.new_zeros(x.shape[1], dtype=dtype)
    if (sizes := _sizes(x, *results)) is None:
        return torch.batch_norm_update_stats(x, *results, 0.0)
    _run(_measure, sizes, (), x, *results)
    return results


def normalise(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, epsilon: float
) -> Tensor:
    """Batch normalisation with the given statistics."""
    if (sizes := _sizes(x, weight, bias, mean, variance)) is None:
        return torch.native_batch_norm(x, weight, bias, mean, variance, False, 0.0, epsilon)[0]
    y = empty(*x.shape)
    _run(_forward_from_moments, sizes, (epsilon,), y, x, weight, bias, mean, variance)
    return y


def input_gradient(
    d_y: Tensor, x: Tensor, mean: Tensor, slope: Tensor, plain: Tensor, factor: Tensor
) -> Tensor:
    """(d_y - plain - slope * (x - mean)) * factor, where the last four have a value for each channel."""
    if (sizes := _sizes(x, mean, slope, plain, factor)) is None or not large(d_y):
        d_x = torch.native_batch_norm(
            x, -slope * factor, -plain * factor, mean, torch.ones_like(mean), False, 0.0, 0.0
        )[0]
        return d_x.addcmul_(d_y, factor.view(-1, *[1] * (x.dim() - 2)))
    d_x = empty(*x.shape)
    _run(_backward_from_means, sizes, (), d_x, d_y, x, mean, slope, plain, factor)
    return d_x


KERNELS = {"native_batch_norm": _normalise, "native_batch_norm_backward": _differentiate}
