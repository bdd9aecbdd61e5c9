"""Training-mode batch normalisation, one channel at a time, so that its later passes find it in the cache.

`moments`, `normalise` and `input_gradient` are its parts, between which synchronised batch norm exchanges
statistics. They take any tensors, and use PyTorch's operators for those that our kernels do not take.
"""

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
from paceline.kernels.fast.tensors import GRAIN_ELEMENTS, addresses, all_float32, empty, is_large
from paceline.kernels.overrides import Kernel

Sizes = tuple[int, int, int]  # Images, channels, and the area of a map: one channel of one image.

_MIN_BACKWARD_ELEMENTS = 1 << 19  # While the tensors fit the cache, PyTorch's backward pass is as fast.


def moments(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The mean and the biased variance of each channel, in this dtype."""
    mean = x.new_zeros(x.shape[1], dtype=dtype)
    variance = x.new_zeros(x.shape[1], dtype=dtype)
    sizes = _sizes(x, mean, variance)
    if sizes is None:
        return torch.batch_norm_update_stats(x, mean, variance, 0.0)
    _launch(_moments_kernel, sizes, (), x, mean, variance)
    return mean, variance


def normalise(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, variance: Tensor, epsilon: float
) -> Tensor:
    """Batch normalisation with the given statistics."""
    sizes = _sizes(x, weight, bias, mean, variance)
    if sizes is None:
        y, _, _ = torch.native_batch_norm(x, weight, bias, mean, variance, False, 0.0, epsilon)
        return y
    y = empty(*x.shape)
    _launch(_normalise_kernel, sizes, (epsilon,), y, x, weight, bias, mean, variance)
    return y


def input_gradient(
    d_y: Tensor, x: Tensor, mean: Tensor, slope: Tensor, mean_d_y: Tensor, factor: Tensor
) -> Tensor:
    """The gradient of the input: `(d_y - mean_d_y - slope * (x - mean)) * factor`.

    The last four arguments have a value for each channel. `slope` is that of the regression of `d_y` on `x`,
    and `factor` is the weight divided by the standard deviation.
    """
    sizes = _sizes(x, mean, slope, mean_d_y, factor)
    if sizes is None or not is_large(d_y):
        # With a variance of 1, batch norm computes the terms without `d_y` in one pass.
        variance = torch.ones_like(mean)
        weight = -slope * factor
        bias = -mean_d_y * factor
        d_x, _, _ = torch.native_batch_norm(x, weight, bias, mean, variance, False, 0.0, 0.0)
        return d_x.addcmul_(d_y, factor.view(-1, *[1] * (x.dim() - 2)))
    d_x = empty(*x.shape)
    _launch(_input_gradient_kernel, sizes, (), d_x, d_y, x, mean, slope, mean_d_y, factor)
    return d_x


def _batch_norm(original: Kernel, *arguments: Any) -> tuple[Tensor, ...]:
    x, weight, bias, running_mean, running_variance, training, momentum, epsilon = arguments
    vectors = weight, bias, running_mean, running_variance
    is_supported = training and (running_mean is None) == (running_variance is None)
    sizes = _sizes(x, *vectors) if is_supported else None
    if sizes is None:
        return original(*arguments)
    _, channels, _ = sizes
    y = empty(*x.shape)
    means = empty(channels)
    inverse_stds = empty(channels)
    _launch(_forward, sizes, (momentum, epsilon), x, *vectors, y, means, inverse_stds)
    return y, means, inverse_stds


def _batch_norm_backward(original: Kernel, *arguments: Any) -> tuple[Tensor | None, ...]:
    d_y, x, weight, _running_mean, _running_variance, means, inverse_stds, training, _eps, needs = arguments
    is_supported = (
        x.numel() >= _MIN_BACKWARD_ELEMENTS
        and training
        and means is not None
        and inverse_stds is not None
        and d_y.shape == x.shape
        and is_large(d_y)
    )
    sizes = _sizes(x, weight, means, inverse_stds) if is_supported else None
    if sizes is None:
        return original(*arguments)
    _, channels, _ = sizes
    needs_d_x, needs_d_weight, needs_d_bias = needs
    d_x = empty(*x.shape) if needs_d_x else None
    d_weight = empty(channels)
    d_bias = empty(channels)
    _launch(_backward, sizes, (), d_y, x, weight, means, inverse_stds, d_x, d_weight, d_bias)
    return d_x, d_weight if needs_d_weight else None, d_bias if needs_d_bias else None


def _sizes(x: Tensor, *vectors: Tensor | None) -> Sizes | None:
    """The sizes of `x`, if our kernels take it and these tensors of a value for each channel."""
    if not is_large(x) or x.dim() < 3 or not all_float32(*vectors) or not x.is_cpu:
        return None
    images, channels = x.shape[:2]
    area = x.numel() // (images * channels)
    if not all(each is None or (each.shape == (channels,) and each.is_contiguous()) for each in vectors):
        return None
    return (images, channels, area) if area >= LANES and channels > 1 else None


def _launch(kernel: Kernel, sizes: Sizes, numbers: tuple[float, ...], *tensors: Tensor | None) -> None:
    """Run a kernel over the channels."""
    images, channels, area = sizes
    kernel(channels, 1 + GRAIN_ELEMENTS // (images * area), 0, sizes, *numbers, *addresses(*tensors))


@helper
def _map_offsets(sizes: Sizes, channel: int) -> range:
    """The offset in bytes of each image's map of a channel."""
    images, channels, area = sizes
    return range(4 * channel * area, 4 * images * channels * area, 4 * channels * area)


@helper
def _value(vector: int, channel: int, default: float = 0.0) -> float:
    """One channel's element of a vector, or `default` if the vector's address is 0."""
    return at(vector, np.float32)[channel] if vector else default


@helper
def _centred_means(
    sizes: Sizes, channel: int, a: int, a_centre: float, b: int, b_centre: float
) -> tuple[float, float]:
    """The means over a channel of `a - a_centre`, and of its product with `b - b_centre`."""
    images, channels, area = sizes
    image_bytes = 4 * channels * area
    total = product_total = 0.0  # In float64.
    for offset in _map_offsets(sizes, channel):
        sums = product_sums = splat(0)
        for i in range(0, area, LANES):
            prefetch(a + offset + image_bytes + 4 * i)
            prefetch(b + offset + image_bytes + 4 * i)
            value = first_lanes(area - i, load(a + offset + 4 * i, area - i) - a_centre, 0)
            sums += value
            product_sums += value * (load(b + offset + 4 * i, area - i) - b_centre)
        total += reduce_sum(sums)
        product_total += reduce_sum(product_sums)
    return total / (images * area), product_total / (images * area)


@helper
def _channel_moments(sizes: Sizes, channel: int, x: int) -> tuple[float, float]:
    """A channel's mean and biased variance, by the corrected two-pass algorithm."""
    rough_mean, _ = _centred_means(sizes, channel, x, 0.0, x, 0.0)
    centre = float(np.float32(rough_mean))
    error, square = _centred_means(sizes, channel, x, centre, x, centre)
    mean = centre + error if np.isfinite(error) else centre
    return mean, abs(square - error * error)


@helper
def _write_output(
    sizes: Sizes, channel: int, y: int, x: int, mean: float, factor: float, shift: float
) -> None:
    """`y = (x - mean) * factor + shift` for one channel. It prefetches the next channel."""
    _, _, area = sizes
    for offset in _map_offsets(sizes, channel):
        for i in range(0, area, LANES):
            prefetch(x + offset + 4 * (area + i))
            store(y + offset + 4 * i, (load(x + offset + 4 * i, area - i) - mean) * factor + shift, area - i)


@helper
def _write_input_gradient(
    sizes: Sizes,
    channel: int,
    d_x: int,
    d_y: int,
    x: int,
    mean: float,
    slope: float,
    mean_d_y: float,
    factor: float,
) -> None:
    """The formula of `input_gradient` for one channel. It prefetches the next channel."""
    _, _, area = sizes
    for offset in _map_offsets(sizes, channel):
        for i in range(0, area, LANES):
            prefetch(x + offset + 4 * (area + i))
            prefetch(d_y + offset + 4 * (area + i))
            fitted = (load(x + offset + 4 * i, area - i) - mean) * slope + mean_d_y
            store(d_x + offset + 4 * i, (load(d_y + offset + 4 * i, area - i) - fitted) * factor, area - i)


@parallel
def _forward(
    start: int, stop: int, _work: int, sizes: Sizes, momentum: float, epsilon: float, *tensors: int
) -> None:
    x, weight, bias, running_mean, running_variance, y, means, inverse_stds = tensors
    images, _, area = sizes
    elements = images * area
    for channel in range(start, stop):
        mean, variance = _channel_moments(sizes, channel, x)
        inverse_std = 1 / np.sqrt(variance + epsilon) if variance or epsilon else 0.0
        at(means, np.float32)[channel] = mean
        at(inverse_stds, np.float32)[channel] = inverse_std
        unbiased = variance * elements / (elements - 1)
        for running, value in ((running_mean, mean), (running_variance, unbiased)):
            if running:
                kept = (1 - momentum) * _value(running, channel)
                at(running, np.float32)[channel] = momentum * value + kept
        factor = inverse_std * _value(weight, channel, 1.0)
        _write_output(sizes, channel, y, x, mean, factor, _value(bias, channel))


@parallel
def _backward(start: int, stop: int, _work: int, sizes: Sizes, *tensors: int) -> None:
    """If `d_x` is 0, it writes only the gradients of the weight and the bias."""
    d_y, x, weight, means, inverse_stds, d_x, d_weight, d_bias = tensors
    images, _, area = sizes
    elements = images * area
    for channel in range(start, stop):
        mean = _value(means, channel)
        inverse_std = _value(inverse_stds, channel)
        mean_d_y, covariance = _centred_means(sizes, channel, d_y, 0.0, x, mean)
        at(d_weight, np.float32)[channel] = covariance * inverse_std * elements
        at(d_bias, np.float32)[channel] = mean_d_y * elements
        if d_x:
            factor = inverse_std * _value(weight, channel, 1.0)
            slope = covariance * inverse_std * inverse_std
            _write_input_gradient(sizes, channel, d_x, d_y, x, mean, slope, mean_d_y, factor)


@parallel
def _moments_kernel(
    start: int, stop: int, _work: int, sizes: Sizes, x: int, means: int, variances: int
) -> None:
    for channel in range(start, stop):
        mean, variance = _channel_moments(sizes, channel, x)
        at(means, np.float32)[channel] = mean
        at(variances, np.float32)[channel] = variance


@parallel
def _normalise_kernel(start: int, stop: int, _work: int, sizes: Sizes, epsilon: float, *tensors: int) -> None:
    y, x, weight, bias, means, variances = tensors
    for channel in range(start, stop):
        factor = _value(weight, channel, 1.0) / np.sqrt(_value(variances, channel) + epsilon)
        _write_output(sizes, channel, y, x, _value(means, channel), factor, _value(bias, channel))


@parallel
def _input_gradient_kernel(start: int, stop: int, _work: int, sizes: Sizes, *tensors: int) -> None:
    d_x, d_y, x, means, slopes, mean_d_ys, factors = tensors
    for channel in range(start, stop):
        slope = _value(slopes, channel)
        mean_d_y = _value(mean_d_ys, channel)
        mean = _value(means, channel)
        factor = _value(factors, channel)
        _write_input_gradient(sizes, channel, d_x, d_y, x, mean, slope, mean_d_y, factor)


KERNELS: dict[str, Kernel] = {
    "native_batch_norm": _batch_norm,
    "native_batch_norm_backward": _batch_norm_backward,
}
