"""The gradient of layer normalisation, without the rows whose own gradient is zero."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.jit.compile import helper
from paceline.jit.pointers import at
from paceline.jit.target import LANES
from paceline.jit.team import parallel
from paceline.jit.vectors import load, reduce_sum, splat, store
from paceline.kernels.fast.matmul.zero_rows import has_many_zero_rows, row_tests
from paceline.kernels.fast.tensors import THREAD_ELEMENTS, addresses, empty, floats, large
from paceline.kernels.overrides import Kernel

_CHUNK_ROWS = 64  # The parameters' gradients are summed by chunks, so threads do not change their bits.
_MAX_LENGTH = 1 << 14  # A longer row would need a cascade of sums to keep PyTorch's precision.
_is_zero, _is_finite = row_tests(torch.float32)


@helper
def _load_weight(weight: int, i: int, length: int) -> Any:
    return load(weight + 4 * i, length - i) if weight else splat(1)


@parallel
def _backward(start: int, stop: int, _work: int, rows: int, length: int, *tensors: int) -> None:
    """Each chunk of rows adds to a row of `d_weights` and of `d_biases` of its own."""
    d_outputs, inputs, means, scales, weight, d_inputs, d_weights, d_biases = tensors
    may_skip = not weight or _is_finite(weight, length)
    for row in range(start * _CHUNK_ROWS, min(stop * _CHUNK_ROWS, rows)):
        offset, chunk_offset = 4 * row * length, 4 * (row // _CHUNK_ROWS) * length
        d_y, x, d_x = d_outputs + offset, inputs + offset, d_inputs + offset
        mean, scale = at(means, np.float32)[row], at(scales, np.float32)[row]
        if may_skip and np.isfinite(mean + scale) and _is_zero(d_y, length):
            for i in range(0, length, LANES):
                store(d_x + 4 * i, 0, length - i)
            continue
        plains = products = splat(0)
        for i in range(0, length, LANES):
            count, d_weight, d_bias = (
                length - i,
                d_weights + chunk_offset + 4 * i,
                d_biases + chunk_offset + 4 * i,
            )
            gradient, unit = load(d_y + 4 * i, count), (load(x + 4 * i, count) - mean) * scale
            store(d_weight, load(d_weight, count) + gradient * unit, count)
            store(d_bias, load(d_bias, count) + gradient, count)
            gradient *= _load_weight(weight, i, length)
            plains += gradient
            products += gradient * unit
        plain, product = reduce_sum(plains) / length, reduce_sum(products) / length
        for i in range(0, length, LANES):
            gradient = load(d_y + 4 * i, length - i) * _load_weight(weight, i, length)
            unit = (load(x + 4 * i, length - i) - mean) * scale
            store(d_x + 4 * i, (gradient - plain - unit * product) * scale, length - i)


def _row_length(x: Tensor, shape: Sequence[int], *parameters: Tensor | None) -> int | None:
    """The number of elements that are normalised together, if the call is valid and covered."""
    shape = tuple(shape)
    if not (large(x) and shape and x.shape[-len(shape) :] == shape and floats(*parameters)):
        return None
    if not all(each is None or (each.shape == shape and each.is_contiguous()) for each in parameters):
        return None
    return length if LANES <= (length := math.prod(shape)) <= _MAX_LENGTH else None


def _differentiate(original: Kernel, *arguments: Any) -> tuple[Tensor | None, ...]:
    d_y, x, shape, means, scales, weight, bias, wanted = arguments
    length = _row_length(x, shape, weight, bias)
    if (
        length is None
        or d_y.shape != x.shape
        or not (large(d_y) and floats(means, scales))
        or not all(each.is_contiguous() and each.numel() * length == x.numel() for each in (means, scales))
        or not has_many_zero_rows(d_y, length)
    ):
        return original(*arguments)
    rows = means.numel()
    chunks = -(-rows // _CHUNK_ROWS)
    d_x = empty(*x.shape)
    parts = x.new_zeros(2, chunks, *shape)
    grain = 1 + THREAD_ELEMENTS // (_CHUNK_ROWS * length)
    _backward(chunks, grain, 0, rows, length, *addresses(d_y, x, means, scales, weight, d_x, *parts))
    d_parameters = (part.sum(0) if want else None for part, want in zip(parts, wanted[1:], strict=True))
    return d_x if wanted[0] else None, *d_parameters


KERNELS: dict[str, Kernel] = {"native_layer_norm_backward": _differentiate}
