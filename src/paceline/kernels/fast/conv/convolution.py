"""The replacements of `convolution` and its gradient, which choose an algorithm that beats oneDNN's."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from paceline.kernels.fast.conv import depthwise
from paceline.kernels.fast.conv.blocked_layout import WindowAxis
from paceline.kernels.fast.conv.im2col import Im2col
from paceline.kernels.fast.conv.winograd import Winograd
from paceline.kernels.fast.matmul.multiply import multiply
from paceline.kernels.fast.placement import claim_slot
from paceline.kernels.fast.tensors import all_float32, empty, is_large
from paceline.kernels.overrides import Kernel

_MIN_MULTIPLICATIONS = 1 << 23
_MIN_CHANNELS = 16
_MIN_WINOGRAD_CHANNELS = 32
_MIN_IM2COL_FILTERS = 64  # Enough to repay unfolding the input.
_MAX_IM2COL_IMAGE = 1 << 19  # Elements. The unfolded patches of a larger image leave the cache.


class ConvAlgorithm(Protocol):
    """A way to compute a convolution of one group, without its bias, into tensors that the caller made."""

    def forward(self, x: Tensor, w: Tensor, y: Tensor) -> None:
        """Write the output to `y`."""

    def backward(self, x: Tensor, w: Tensor, d_y: Tensor, d_x: Tensor | None, d_w: Tensor | None) -> None:
        """Write the gradients to those of `d_x` and `d_w` that are given."""


class _Pointwise:
    """A 1x1 convolution as a product with each NCHW image as it lies, where oneDNN would reorder it."""

    def forward(self, x: Tensor, w: Tensor, y: Tensor) -> None:
        """Write the output to `y`."""
        multiply(y.flatten(2), w.flatten(1), x.flatten(2))

    def backward(self, x: Tensor, w: Tensor, d_y: Tensor, d_x: Tensor | None, d_w: Tensor | None) -> None:
        """Write the gradients to those of `d_x` and `d_w` that are given."""
        if d_x is not None:
            multiply(d_x.flatten(2), w.flatten(1).mT, d_y.flatten(2))
        if d_w is not None:
            multiply(d_w.flatten(1), d_y.flatten(2), x.flatten(2).mT)


class _Geometry(NamedTuple):
    """The shape of a valid convolution, and the memory format of its operands and results."""

    vertical: WindowAxis
    horizontal: WindowAxis
    output_shape: tuple[int, int, int, int]
    memory_format: torch.memory_format


def _convolution(original: Kernel, x: Tensor, w: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    geometry = _geometry(x, w, *settings)
    is_bias_valid = bias is None or (all_float32(bias) and bias.shape == w.shape[:1])
    if geometry is None or not is_bias_valid or (algorithm := _choose_algorithm(x, w, geometry)) is None:
        return original(x, w, bias, *settings)
    y = empty(*geometry.output_shape, memory_format=geometry.memory_format)
    algorithm.forward(x, w, y)
    return y if bias is None else y.add_(bias[:, None, None])


def _convolution_backward(original: Kernel, *arguments: Any) -> tuple[Tensor | None, ...]:
    d_y, x, w, _bias_shape, *settings, (needs_d_x, needs_d_w, needs_d_bias) = arguments
    geometry = _geometry(x, w, *settings)
    if geometry is None or d_y.shape != geometry.output_shape or not all_float32(d_y):
        return original(*arguments)
    backward = _choose_backward(x, w, geometry)
    if backward is None:
        return original(*arguments)
    memory_format = geometry.memory_format
    d_x = empty(*x.shape, memory_format=memory_format) if needs_d_x else None
    d_w = claim_slot(w.shape, w.dtype) if needs_d_w else None
    if needs_d_w and d_w is None:
        d_w = empty(*w.shape, memory_format=memory_format)
    backward(x, w, d_y.contiguous(memory_format=memory_format), d_x, d_w)
    d_bias = d_y.sum((0, 2, 3)) if needs_d_bias else None
    return d_x, d_w, d_bias


def _geometry(
    x: Tensor,
    w: Tensor,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> _Geometry | None:
    """The geometry of a call, if it is valid and of a form that we have kernels for.

    Each list has a value for each axis, or one for both.
    """
    if transposed or any(output_padding) or not {len(stride), len(padding), len(dilation)} <= {1, 2}:
        return None
    if not all_float32(x, w) or (memory_format := _memory_format(x, w)) is None:
        return None
    images, channels, height, width = x.shape
    filters, group_channels, window_height, window_width = w.shape
    if group_channels * groups != channels or set(dilation) != {1}:
        return None
    if min(*stride, height, width, window_height, window_width) < 1 or min(padding) < 0:
        return None
    out_height = (height + 2 * padding[0] - window_height) // stride[0] + 1
    out_width = (width + 2 * padding[-1] - window_width) // stride[-1] + 1
    if out_height < 1 or out_width < 1:
        return None
    vertical = WindowAxis(height, out_height, window_height, stride[0], padding[0])
    horizontal = WindowAxis(width, out_width, window_width, stride[-1], padding[-1])
    return _Geometry(vertical, horizontal, (images, filters, out_height, out_width), memory_format)


def _memory_format(x: Tensor, w: Tensor) -> torch.memory_format | None:
    """The memory format that both operands have beyond doubt, and that the results therefore get."""
    if x.dim() != 4 or w.dim() != 4:
        return None
    if all(t.is_contiguous() and t.stride(3) == 1 and t.stride(1) >= t.stride(2) for t in (x, w)):
        return torch.contiguous_format
    if all(t.is_contiguous(memory_format=torch.channels_last) and not t.is_contiguous() for t in (x, w)):
        return torch.channels_last
    return None


def _choose_algorithm(x: Tensor, w: Tensor, geometry: _Geometry) -> ConvAlgorithm | None:
    """Our algorithm for a convolution of one group, if one of ours is the faster."""
    images, filters, out_height, out_width = geometry.output_shape
    channels = x.shape[1]
    area = out_height * out_width
    if (
        w.shape[1] != channels
        or min(channels, filters) < _MIN_CHANNELS
        or images * area * w.numel() < _MIN_MULTIPLICATIONS
    ):
        return None
    size, _, window, stride, padding = zip(geometry.vertical, geometry.horizontal, strict=True)
    is_strided = stride != (1, 1)
    if window == (3, 3) and not is_strided and min(channels, filters) >= _MIN_WINOGRAD_CHANNELS:
        return Winograd(x.shape, geometry.output_shape, padding)
    if not x.is_contiguous():  # oneDNN needs no reordering of channels-last tensors.
        return None
    # The pixels of one image are the columns of a product: they must be many, or fill its tiles.
    if window == (1, 1) and not is_strided and padding == (0, 0) and (area >= 192 or area % 64 == 0):
        return _Pointwise()
    if (
        (window == (1, 1) or is_strided)
        and max(window) <= 3
        and filters >= _MIN_IM2COL_FILTERS
        and area * max(channels, filters) <= _MAX_IM2COL_IMAGE
    ):
        return Im2col(images, size, window, stride, padding)
    return None


def _choose_backward(x: Tensor, w: Tensor, geometry: _Geometry) -> Callable[..., None] | None:
    """A function like `ConvAlgorithm.backward`, if one of ours is the faster."""
    channels = x.shape[1]
    if w.shape[:2] == (channels, 1) and channels >= _MIN_CHANNELS:
        axes = geometry.vertical, geometry.horizontal
        return partial(depthwise.backward, *axes) if is_large(x) and depthwise.is_faster(*axes) else None
    algorithm = _choose_algorithm(x, w, geometry)
    return algorithm.backward if algorithm else None


KERNELS: dict[str, Kernel] = {"convolution": _convolution, "convolution_backward": _convolution_backward}
