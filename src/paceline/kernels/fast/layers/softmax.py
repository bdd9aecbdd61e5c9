"""Softmax and log-softmax over the last dimension, and their gradients, which skip rows of zeros.

The rows of a large vocabulary leave the cache, so a pass that computes exponentials prefetches the next row.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline._torch.operators.aten_operators import (
    LOG_SOFTMAX,
    LOG_SOFTMAX_BACKWARD,
    SAFE_SOFTMAX,
    SOFTMAX_BACKWARD,
)
from paceline.jit.compile import helper, variant
from paceline.jit.prefetch import prefetch
from paceline.jit.target import LANES
from paceline.jit.team import parallel
from paceline.jit.vectors import (
    exp,
    first_lanes,
    load,
    loader,
    reduce_max,
    reduce_sum,
    splat,
    store,
    storer,
    where_less,
)
from paceline.kernels.dtypes import dtype_name
from paceline.kernels.fast.matmul.zero_rows import has_many_zero_rows, row_tests
from paceline.kernels.fast.tensors import (
    GRAIN_ELEMENTS,
    VECTOR_DTYPES,
    addresses,
    is_contiguous_like,
    is_large,
)
from paceline.kernels.overrides import Kernel

_PREFETCH_BYTES = 4096
# On fewer elements or shorter rows, PyTorch's log-softmax is as fast.
_MIN_LOG_ELEMENTS = 1 << 19
_MIN_LOG_LENGTH = 512


def _safe_softmax(original: Kernel, x: Tensor, dim: int, *dtype: torch.dtype) -> Tensor:
    """The softmax that attention with dropout calls, in which a row that is all -inf gives zeros."""
    if dtype or not is_large(x) or dim not in (-1, x.dim() - 1):
        return original(x, dim, *dtype)
    return _map_rows(_softmax_rows, x)


def _log_softmax(original: Kernel, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    if (
        half_to_float
        or not (is_large(x, VECTOR_DTYPES) and _has_long_rows(x))
        or dim not in (-1, x.dim() - 1)
    ):
        return original(x, dim, half_to_float)
    return _map_rows(_log_softmax_kernel(x.dtype), x)


def _softmax_backward(
    is_log: bool, original: Kernel, d_y: Tensor, y: Tensor, dim: int, x_dtype: torch.dtype
) -> Tensor:
    if (
        is_large(y, VECTOR_DTYPES)
        and is_contiguous_like(d_y, y)
        and dim in (-1, y.dim() - 1)
        and x_dtype is y.dtype
        and ((is_log and _has_long_rows(y)) or has_many_zero_rows(d_y, y.shape[-1]))
    ):
        return _map_rows(_backward_kernel(y.dtype, is_log), d_y, y)
    return original(d_y, y, dim, x_dtype)


def _has_long_rows(x: Tensor) -> bool:
    return x.numel() >= _MIN_LOG_ELEMENTS and x.shape[-1] >= _MIN_LOG_LENGTH


def _map_rows(kernel: Callable[..., None], first: Tensor, *others: Tensor) -> Tensor:
    """Run a kernel over the rows of contiguous tensors of one shape, and return its result."""
    result = first.new_empty(first.shape)
    length = first.shape[-1]
    grain = 1 + GRAIN_ELEMENTS // length
    kernel(first.numel() // length, grain, 0, length, *addresses(result, first, *others))
    return result


@functools.cache
def _row_maximum(dtype: torch.dtype) -> Callable[[int, int], Any]:
    """Make `maximum(address, length)` for compiled code. It ignores NaNs."""
    name = dtype_name(dtype)
    itemsize = dtype.itemsize
    read = loader(name)

    def maximum(address: int, length: int) -> Any:
        maxima = splat(-np.inf)
        for j in range(0, length, LANES):
            scores = first_lanes(length - j, read(address + itemsize * j, length - j), -np.inf)
            maxima = where_less(maxima, scores, scores, maxima)
        return reduce_max(maxima)

    return helper(variant(maximum, name))


_float32_maximum = _row_maximum(torch.float32)


@helper
def softmax_row(target: int, source: int, unmasked: int, length: int) -> float:
    """Turn the first `unmasked` of a row's float32 scores into probabilities, and the rest into zeros.

    Returns the log-sum-exp. If all those scores are -inf, the probabilities and the result are zero.
    """
    maximum = _float32_maximum(source, unmasked)
    maximum = maximum if maximum > -np.inf else np.float32(0)
    sums = splat(0)
    for j in range(0, length, LANES):
        weights = exp(first_lanes(unmasked - j, load(source + 4 * j, unmasked - j) - maximum, -np.inf))
        store(target + 4 * j, weights, length - j)
        sums += weights
    total = reduce_sum(sums)
    if total == 0:
        return 0.0
    for j in range(0, unmasked, LANES):
        store(target + 4 * j, load(target + 4 * j, unmasked - j) * (np.float32(1) / total), unmasked - j)
    return maximum + np.log(total)


@parallel
def _softmax_rows(start: int, stop: int, _work: int, length: int, outputs: int, inputs: int) -> None:
    for row in range(start, stop):
        softmax_row(outputs + 4 * row * length, inputs + 4 * row * length, length, length)


@functools.cache
def _log_softmax_kernel(dtype: torch.dtype) -> Callable[..., None]:
    name = dtype_name(dtype)
    itemsize = dtype.itemsize
    read = loader(name)
    write = storer(name)
    row_maximum = _row_maximum(dtype)

    def log_softmax(start: int, stop: int, _work: int, length: int, outputs: int, inputs: int) -> None:
        nbytes = itemsize * length
        for row in range(start, stop):
            x = inputs + row * nbytes
            y = outputs + row * nbytes
            maximum = row_maximum(x, length)
            sums = splat(0)
            for j in range(0, length, LANES):
                prefetch(x + nbytes + itemsize * j)
                prefetch(y + itemsize * j)
                sums += exp(first_lanes(length - j, read(x + itemsize * j, length - j) - maximum, -np.inf))
            log_sum = np.log(reduce_sum(sums))
            for j in range(0, length, LANES):
                write(y + itemsize * j, read(x + itemsize * j, length - j) - maximum - log_sum, length - j)

    return parallel(variant(log_softmax, name))


@functools.cache
def _backward_kernel(dtype: torch.dtype, is_log: bool) -> Callable[..., None]:
    name = dtype_name(dtype)
    itemsize = dtype.itemsize
    read = loader(name)
    write = storer(name)
    is_zero, is_finite = row_tests(dtype)

    def softmax_backward(start: int, stop: int, _work: int, length: int, *tensors: int) -> None:
        d_inputs, d_outputs, outputs = tensors
        for row in range(start, stop):
            offset = itemsize * row * length
            d_x = d_inputs + offset
            d_y = d_outputs + offset
            y = outputs + offset
            # A softmax with a NaN is NaN throughout, so its first element shows whether the row has one.
            if is_finite(y, 1) and is_zero(d_y, length):
                for j in range(0, length, LANES):
                    write(d_x + itemsize * j, 0, length - j)
                continue
            sums = splat(0)
            for j in range(0, length, LANES):
                gradient = read(d_y + itemsize * j, length - j)
                sums += gradient if is_log else gradient * read(y + itemsize * j, length - j)
            total = reduce_sum(sums)
            for j in range(0, length, LANES):
                prefetch(d_y + itemsize * (length + j))
                prefetch(y + itemsize * j + _PREFETCH_BYTES)
                prefetch(d_x + itemsize * j + _PREFETCH_BYTES)
                gradient = read(d_y + itemsize * j, length - j)
                output = read(y + itemsize * j, length - j)
                result = gradient - exp(output) * total if is_log else output * (gradient - total)
                write(d_x + itemsize * j, result, length - j)

    return parallel(variant(softmax_backward, name, is_log))


KERNELS: dict[str, Kernel] = {
    SAFE_SOFTMAX: _safe_softmax,
    LOG_SOFTMAX: _log_softmax,
    SOFTMAX_BACKWARD: functools.partial(_softmax_backward, False),
    LOG_SOFTMAX_BACKWARD: functools.partial(_softmax_backward, True),
}
