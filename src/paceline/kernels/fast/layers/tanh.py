"""tanh, and the GELU that is made of it, which GPT-2 and Gemma use."""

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
from paceline.kernels.fast.tensors import THREAD_ELEMENTS, addresses, alike
from paceline.kernels.overrides import Kernel

_AHEAD = 4096  # Bytes. The long chain of arithmetic keeps the processor from reading ahead by itself.
_GELU_SLOPE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


@helper
def _tanh(x: Any) -> Any:
    """Near zero, where the exponential form cancels, five terms of Lambert's continued fraction."""
    size, square = where_less(x, 0, 0 - x, x), x * x
    decay = exp(size * -2)
    above = where_less(size, 0.7, x * (945 + square * (105 + square)), where_less(x, 0, decay - 1, 1 - decay))
    below = where_less(size, 0.7, 945 + square * (420 + 15 * square), 1 + decay)
    return above / below


@helper
def _gelu(x: Any) -> Any:
    return 0.5 * x * (1 + _tanh(_GELU_SLOPE * x * (1 + _GELU_CUBIC * x * x)))


@helper
def _gelu_derivative(x: Any) -> Any:
    tanh = _tanh(_GELU_SLOPE * x * (1 + _GELU_CUBIC * x * x))
    slope = _GELU_SLOPE * (1 + 3 * _GELU_CUBIC * x * x)
    return 0.5 * (1 + tanh + x * (1 - tanh * tanh) * slope)


@functools.cache
def _elementwise(function: Any, dtype: torch.dtype) -> Callable[..., None]:
    name, itemsize = dtype_name(dtype), dtype.itemsize
    load, store = loader(name), storer(name)

    def apply(start: int, stop: int, _work: int, result: int, x: int, gradient: int) -> None:
        for i in range(start, stop, LANES):
            offset, count = itemsize * i, stop - i
            prefetch(x + offset + _AHEAD)
            value = function(load(x + offset, count))
            if gradient:
                prefetch(gradient + offset + _AHEAD)
                value *= load(gradient + offset, count)
            store(result + offset, value, count)

    return parallel(variant(apply, function.__name__, name))


def _apply(function: Any, x: Tensor, gradient: Tensor | None = None) -> Tensor:
    """function(x), times the gradient if one is given."""
    result = x.new_empty(x.shape)
    _elementwise(function, x.dtype)(x.numel(), THREAD_ELEMENTS, 0, *addresses(result, x, gradient))
    return result


def _tanh_kernel(original: Kernel, x: Tensor) -> Tensor:
    return _apply(_tanh, x) if alike(x) else original(x)


def _gelu_kernel(original: Kernel, x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh" and alike(x):
        return _apply(_gelu, x)
    return original(x, approximate=approximate)


def _gelu_backward(original: Kernel, d_y: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    if approximate == "tanh" and alike(x, d_y):
        return _apply(_gelu_derivative, x, d_y)
    return original(d_y, x, approximate=approximate)


KERNELS: dict[str, Kernel] = {"tanh": _tanh_kernel}
GELU_KERNELS: dict[str, Kernel] = {"gelu": _gelu_kernel, "gelu_backward": _gelu_backward}
