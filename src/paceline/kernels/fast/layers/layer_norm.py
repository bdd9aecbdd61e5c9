"""The gradient of layer normalisation, which skips the rows whose own gradient is zero."""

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
from paceline.kernels.fast.tensors import GRAIN_ELEMENTS, addresses, all_float32, empty, is_large
from paceline.kernels.overrides import Kernel

_CHUNK_ROWS = 64  # The parameters' gradients are summed by chunks, so threads do not change their bits.
_MAX_LENGTH = 1 << 14  # A longer row would need a cascade of sums to keep PyTorch's precision.
_is_zero, _is_finite = row_tests(torch.float32)


def _layer_norm_backward(original: Kernel, *arguments: Any) -> tuple[Tensor | None, ...]:
    d_y, x, shape, means, inverse_stds, weight, bias, (needs_d_x, needs_d_weight, needs_d_bias) = arguments
    statistics = means, inverse_stds
    length = _row_length(x, shape, weight, bias)
    if (
        length is None
        or d_y.shape != x.shape
        or not (is_large(d_y) and all_float32(*statistics))
        or not all(each.is_contiguous() and each.numel() * length == x.numel() for each in statistics)
        or not has_many_zero_rows(d_y, length)
    ):
        return original(*arguments)
    rows = means.numel()
    chunks = -(-rows // _CHUNK_ROWS)
    d_x = empty(*x.shape)
    d_weights, d_biases = x.new_zeros(2, chunks, *shape)
    grain = 1 + GRAIN_ELEMENTS // (_CHUNK_ROWS * length)
    tensors = addresses(d_y, x, means, inverse_stds, weight, d_x, d_weights, d_biases)
    _backward(chunks, grain, 0, rows, length, *tensors)
    return (
        d_x if needs_d_x else None,
        d_weights.sum(0) if needs_d_weight else None,
        d_biases.sum(0) if needs_d_bias else None,
    )


def _row_length(x: Tensor, shape: Sequence[int], *parameters: Tensor | None) -> int | None:
    """The number of elements that are normalised together, if the call is valid and we take its form."""
    shape = tuple(shape)
    if not (is_large(x) and shape and x.shape[-len(shape) :] == shape and all_float32(*parameters)):
        return None
    if not all(each is None or (each.shape == shape and each.is_contiguous()) for each in parameters):
        return None
    length = math.prod(shape)
    return length if LANES <= length <= _MAX_LENGTH else None


@helper
def _load_weight(weight: int, i: int, length: int) -> Any:
    return load(weight + 4 * i, length - i) if weight else splat(1)


@parallel
def _backward(start: int, stop: int, _work: int, rows: int, length: int, *tensors: int) -> None:
    """Each iteration takes a chunk of rows, and adds to its own row of `d_weights` and of `d_biases`."""
    d_outputs, inputs, means, inverse_stds, weight, d_inputs, d_weights, d_biases = tensors
    may_skip = not weight or _is_finite(weight, length)
    for row in range(start * _CHUNK_ROWS, min(stop * _CHUNK_ROWS, rows)):
        offset = 4 * row * length
        chunk_offset = 4 * (row // _CHUNK_ROWS) * length
        d_y = d_outputs + offset
        x = inputs + offset
        d_x = d_inputs + offset
        mean = at(means, np.float32)[row]
        inverse_std = at(inverse_stds, np.float32)[row]
        if may_skip and np.isfinite(mean + inverse_std) and _is_zero(d_y, length):
            for i in range(0, length, LANES):
                store(d_x + 4 * i, 0, length - i)
            continue
        gradient_sums = product_sums = splat(0)
        for i in range(0, length, LANES):
            count = length - i
            d_weight = d_weights + chunk_offset + 4 * i
            d_bias = d_biases + chunk_offset + 4 * i
            gradient = load(d_y + 4 * i, count)
            normalised = (load(x + 4 * i, count) - mean) * inverse_std
            store(d_weight, load(d_weight, count) + gradient * normalised, count)
            store(d_bias, load(d_bias, count) + gradient, count)
            gradient *= _load_weight(weight, i, length)
            gradient_sums += gradient
            product_sums += gradient * normalised
        mean_gradient = reduce_sum(gradient_sums) / length
        mean_product = reduce_sum(product_sums) / length
        for i in range(0, length, LANES):
            gradient = load(d_y + 4 * i, length - i) * _load_weight(weight, i, length)
            normalised = (load(x + 4 * i, length - i) - mean) * inverse_std
            result = (gradient - mean_gradient - normalised * mean_product) * inverse_std
            store(d_x + 4 * i, result, length - i)


KERNELS: dict[str, Kernel] = {"native_layer_norm_backward": _layer_norm_backward}
