"""tanh, and the approximation of GELU by it that GPT-2 and Gemma use."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from paceline.jit.compile import helper, variant
from paceline.jit.prefetch import prefetch
from paceline.jit.target import LANES
from paceline.jit.team import parallel
from paceline.jit.vectors import exp, loader, storer, where_less
from paceline.kernels.dtypes import dtype_name
from paceline.kernels.fast.tensors import (
    GRAIN_ELEMENTS,
    VECTOR_DTYPES,
    addresses,
    is_contiguous_like,
    is_large,
)
from paceline.kernels.overrides import Kernel

_PREFETCH_BYTES = 4096  # The long chain of arithmetic keeps the CPU from reading ahead by itself.
_NEAR_ZERO = 0.7
_GELU_SLOPE = math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715


def _tanh(original: Kernel, x: Tensor) -> Tensor:
    return _apply(_vector_tanh, x) if is_large(x, VECTOR_DTYPES) else original(x)


def _gelu(original: Kernel, x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh" and is_large(x, VECTOR_DTYPES):
        return _apply(_vector_gelu, x)
    return original(x, approximate=approximate)


def _gelu_backward(original: Kernel, d_y: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh" and is_large(x, VECTOR_DTYPES) and is_contiguous_like(d_y, x):
        return _apply(_vector_gelu_derivative, x, d_y)
    return original(d_y, x, approximate=approximate)


def _apply(function: Callable[[Any], Any], x: Tensor, factor: Tensor | None = None) -> Tensor:
    """`function(x)` for a compiled function of a vector, times `factor` if that is given."""
    result = x.new_empty(x.shape)
    _elementwise_kernel(function, x.dtype)(x.numel(), GRAIN_ELEMENTS, 0, *addresses(result, x, factor))
    return result


@functools.cache
def _elementwise_kernel(function: Callable[[Any], Any], dtype: torch.dtype) -> Callable[..., None]:
    name = dtype_name(dtype)
    itemsize = dtype.itemsize
    load = loader(name)
    store = storer(name)

    def apply(start: int, stop: int, _work: int, result: int, x: int, factor: int) -> None:
        for i in range(start, stop, LANES):
            offset = itemsize * i
            count = stop - i
            prefetch(x + offset + _PREFETCH_BYTES)
            value = function(load(x + offset, count))
            if factor:
                prefetch(factor + offset + _PREFETCH_BYTES)
                value *= load(factor + offset, count)
            store(result + offset, value, count)

    return parallel(variant(apply, function.__name__, name))


@helper
def _vector_tanh(x: Any) -> Any:
    """The exponential form. Near zero, where that cancels, five terms of Lambert's continued fraction."""
    magnitude = where_less(x, 0, 0 - x, x)
    square = x * x
    decay = exp(magnitude * -2)
    series_numerator = x * (945 + square * (105 + square))
    numerator = where_less(magnitude, _NEAR_ZERO, series_numerator, where_less(x, 0, decay - 1, 1 - decay))
    denominator = where_less(magnitude, _NEAR_ZERO, 945 + square * (420 + 15 * square), 1 + decay)
    return numerator / denominator


@helper
def _vector_gelu(x: Any) -> Any:
    return 0.5 * x * (1 + _vector_tanh(_GELU_SLOPE * x * (1 + _GELU_CUBIC * x * x)))


@helper
def _vector_gelu_derivative(x: Any) -> Any:
    tanh = _vector_tanh(_GELU_SLOPE * x * (1 + _GELU_CUBIC * x * x))
    slope = _GELU_SLOPE * (1 + 3 * _GELU_CUBIC * x * x)
    return 0.5 * (1 + tanh + x * (1 - tanh * tanh) * slope)


KERNELS: dict[str, Kernel] = {"tanh": _tanh}
GELU_KERNELS: dict[str, Kernel] = {"gelu": _gelu, "gelu_backward": _gelu_backward}  # These gain on more CPUs.
