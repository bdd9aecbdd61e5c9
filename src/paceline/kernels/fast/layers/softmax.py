"""Softmax and log-softmax over rows, and their gradients, which leave out rows of zeros.

The rows of a large vocabulary leave the cache, so a pass that computes exponentials fetches the next row.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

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
from paceline.kernels.fast.tensors import THREAD_ELEMENTS, addresses, alike, empty, large
from paceline.kernels.overrides import Kernel

_AHEAD = 4096  # Bytes.
_MIN_LOG_ELEMENTS, _MIN_LOG_LENGTH = 1 << 19, 512  # On less, PyTorch's log-softmax is as fast.


@helper
def softmax(target: int, source: int, seen: int, length: int) -> float:
    """Turn the first `seen` scores into probabilities and the rest into zeros. Returns the log-sum-exp."""
    tops = splat(-np.inf)
    for j in range(0, seen, LANES):
        scores = first_lanes(seen - j, load(source + 4 * j, seen - j), -np.inf)
        tops = where_less(tops, scores, scores, tops)
    top = reduce_max(tops)
    top = top if top > -np.inf else np.float32(0)
    sums = splat(0)
    for j in range(0, length, LANES):
        weights = exp(first_lanes(seen - j, load(source + 4 * j, seen - j) - top, -np.inf))
        store(target + 4 * j, weights, length - j)
        sums += weights
    whole = reduce_sum(sums)
    if whole == 0:
        return 0.0
    for j in range(0, seen, LANES):
        store(target + 4 * j, load(target + 4 * j, seen - j) * (np.float32(1) / whole), seen - j)
    return top + np.log(whole)


@parallel
def _rows(start: int, stop: int, _work: int, target: int, source: int, length: int) -> None:
    for row in range(start, stop):
        softmax(target + 4 * row * length, source + 4 * row * length, length, length)


def _safe_softmax(original: Kernel, x: Tensor, dim: int, *dtype: Any) -> Tensor:
    """What attention with dropout calls: a row that is all -inf gives zeros."""
    if dtype or not large(x) or dim not in (-1, x.dim() - 1):
        return original(x, dim, *dtype)
    y, length = empty(*x.shape), x.shape[-1]
    _rows(x.numel() // length, 1 + THREAD_ELEMENTS // length, 0, y.data_ptr(), x.data_ptr(), length)
    return y


@functools.cache
def _log_rows(dtype: torch.dtype) -> Callable[..., None]:
    name, itemsize = dtype_name(dtype), dtype.itemsize
    read, write = loader(name), storer(name)

    def log_rows(start: int, stop: int, _work: int, length: int, outputs: int, inputs: int) -> None:
        nbytes = itemsize * length
        for row in range(start, stop):
            x, y = inputs + row * nbytes, outputs + row * nbytes
            tops = splat(-np.inf)
            for j in range(0, length, LANES):
                scores = first_lanes(length - j, read(x + itemsize * j, length - j), -np.inf)
                tops = where_less(tops, scores, scores, tops)
            top = reduce_max(tops)
            sums = splat(0)
            for j in range(0, length, LANES):
                prefetch(x + nbytes + itemsize * j)
                prefetch(y + itemsize * j)
                sums += exp(first_lanes(length - j, read(x + itemsize * j, length - j) - top, -np.inf))
            log_sum = np.log(reduce_sum(sums))
            for j in range(0, length, LANES):
                write(y + itemsize * j, read(x + itemsize * j, length - j) - top - log_sum, length - j)

    return parallel(variant(log_rows, name))


def _has_long_rows(x: Tensor) -> bool:
    return x.numel() >= _MIN_LOG_ELEMENTS and x.shape[-1] >= _MIN_LOG_LENGTH


def _log_softmax(original: Kernel, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    if half_to_float or not (alike(x) and _has_long_rows(x)) or dim not in (-1, x.dim() - 1):
        return original(x, dim, half_to_float)
    y, length = x.new_empty(x.shape), x.shape[-1]
    _log_rows(x.dtype)(x.numel() // length, 1 + THREAD_ELEMENTS // length, 0, length, *addresses(y, x))
    return y


@functools.cache
def _gradient_rows(dtype: torch.dtype, is_log: bool) -> Callable[..., None]:
    name, itemsize = dtype_name(dtype), dtype.itemsize
    read, write = loader(name), storer(name)
    is_zero, is_finite = row_tests(dtype)

    def gradient_rows(start: int, stop: int, _work: int, length: int, *tensors: int) -> None:
        for row in range(start, stop):
            offset = itemsize * row * length
            d_x, d_y, y = tensors[0] + offset, tensors[1] + offset, tensors[2] + offset
            # A softmax with a NaN is NaN throughout, so its first element speaks for the row.
            if is_finite(y, 1) and is_zero(d_y, length):
                for j in range(0, length, LANES):
                    write(d_x + itemsize * j, 0, length - j)
                continue
            sums = splat(0)
            for j in range(0, length, LANES):
                gradient = read(d_y + itemsize * j, length - j)
                sums += gradient if is_log else gradient * read(y + itemsize * j, length - j)
            whole = reduce_sum(sums)
            for j in range(0, length, LANES):
                prefetch(d_y + itemsize * (length + j))
                prefetch(y + itemsize * j + _AHEAD)
                prefetch(d_x + itemsize * j + _AHEAD)
                gradient, value = read(d_y + itemsize * j, length - j), read(y + itemsize * j, length - j)
                result = gradient - exp(value) * whole if is_log else value * (gradient - whole)
                write(d_x + itemsize * j, result, length - j)

    return parallel(variant(gradient_rows, name, is_log))


def _differentiate(is_log: bool, original: Kernel, d_y: Tensor, y: Tensor, dim: int, dtype: Any) -> Tensor:
    is_covered = alike(y, d_y) and dim in (-1, y.dim() - 1) and dtype is y.dtype
    if not (is_covered and ((is_log and _has_long_rows(y)) or has_many_zero_rows(d_y, y.shape[-1]))):
        return original(d_y, y, dim, dtype)
    d_x, length = y.new_empty(y.shape), y.shape[-1]
    run = _gradient_rows(y.dtype, is_log)
    run(y.numel() // length, 1 + THREAD_ELEMENTS // length, 0, length, *addresses(d_x, d_y, y))
    return d_x


KERNELS: dict[str, Kernel] = {
    "_safe_softmax": _safe_softmax,
    "_log_softmax": _log_softmax,
    "_softmax_backward_data": functools.partial(_differentiate, False),
    "_log_softmax_backward_data": functools.partial(_differentiate, True),
}
