"""The convolutions that we do faster than oneDNN: 1x1, 3x3 and depthwise."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from paceline.kernels.fast.conv import depthwise
from paceline.kernels.fast.conv.blocked_layout import Axis
from paceline.kernels.fast.conv.im2col import Unfolding
from paceline.kernels.fast.conv.winograd import Winograd
from paceline.kernels.fast.matmul.multiply import multiply
from paceline.kernels.fast.placement import claim
from paceline.kernels.fast.tensors import floats, large
from paceline.kernels.overrides import Kernel

_MIN_MULTIPLICATIONS = 1 << 23
_MAX_IMAGE = 1 << 19  # Elements. The unfolded patches of a larger one leave the cache.
_MIN_FILTERS = 64  # Enough to repay unfolding the input.


class _Pointwise:
    """Multiplies each image as it lies, where oneDNN would reorder it."""

    def forward(self, x: Tensor, w: Tensor, y: Tensor) -> None:
        multiply(y.flatten(2), w.flatten(1), x.flatten(2))

    def backward(self, x: Tensor, w: Tensor, d_y: Tensor, d_x: Tensor | None, d_w: Tensor | None) -> None:
        if d_x is not None:
            multiply(d_x.flatten(2), w.flatten(1).mT, d_y.flatten(2))
        if d_w is not None:
            multiply(d_w.flatten(1), d_y.flatten(2), x.flatten(2).mT)


def _memory_format(x: Tensor, w: Tensor) -> torch.memory_format | None:
    """The layout that both operands have beyond doubt, and that the results therefore get."""
    if x.dim() != 4 or w.dim() != 4:
        return None
    if all(t.is_contiguous() and t.stride(3) == 1 and t.stride(1) >= t.stride(2) for t in (x, w)):
        return torch.contiguous_format
    if all(t.is_contiguous(memory_format=torch.channels_last) and not t.is_contiguous() for t in (x, w)):
        return torch.channels_last
    return None


def _empty(shape: tuple[int, ...], memory_format: torch.memory_format | None) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, memory_format=memory_format)


def _axes(x: Tensor, w: Tensor, *settings: Any) -> tuple[Axis, Axis] | None:
    """The two axes of the convolution, if the call is valid and of a form that we have kernels for."""
    *lists, transposed, output_padding, groups = settings
    if transposed or any(output_padding) or any(len(values) not in (1, 2) for values in lists):
        return None
    if not floats(x, w) or _memory_format(x, w) is None:
        return None
    stride, padding, dilation = ((values[0], values[-1]) for values in lists)
    size, sides = x.shape[2:], w.shape[2:]
    if w.shape[1] * groups != x.shape[1] or dilation != (1, 1):
        return None
    if min(*stride, *size, *sides) < 1 or min(padding) < 0:
        return None
    outputs = [(size[i] + 2 * padding[i] - sides[i]) // stride[i] + 1 for i in range(2)]
    down, across = map(Axis, size, outputs, sides, stride, padding)
    return (down, across) if min(outputs) > 0 else None


def _output_shape(x: Tensor, w: Tensor, axes: tuple[Axis, Axis]) -> tuple[int, ...]:
    return x.shape[0], w.shape[0], axes[0].out_size, axes[1].out_size


def _plan(x: Tensor, w: Tensor, axes: tuple[Axis, Axis]) -> _Pointwise | Unfolding | Winograd | None:
    """The way to convolve in one group, if one of ours is the faster."""
    size, (height, width), sides, stride, padding = zip(*axes, strict=True)
    (count, channels), (outputs, inputs), area = x.shape[:2], w.shape[:2], height * width
    if inputs != channels or min(inputs, outputs) < 16 or count * area * w.numel() < _MIN_MULTIPLICATIONS:
        return None
    is_fine = stride == (1, 1)
    if sides == (3, 3) and is_fine and min(inputs, outputs) >= 32:
        return Winograd(x.shape, _output_shape(x, w, axes), padding)
    if not x.is_contiguous():  # oneDNN needs no reordering of channels-last tensors.
        return None
    if sides == (1, 1) and is_fine and padding == (0, 0) and (area >= 192 or area % 64 == 0):
        return _Pointwise()
    is_unfolded = (sides == (1, 1) or not is_fine) and max(sides) <= 3 and outputs >= _MIN_FILTERS
    if is_unfolded and area * max(inputs, outputs) <= _MAX_IMAGE:
        return Unfolding(count, size, sides, stride, padding)
    return None


def _backward_plan(x: Tensor, w: Tensor, axes: tuple[Axis, Axis]) -> Callable[..., None] | None:
    if w.shape[:2] == (x.shape[1], 1) and x.shape[1] >= 16:
        return partial(depthwise.backward, *axes) if large(x) and depthwise.gains(*axes) else None
    plan = _plan(x, w, axes)
    return plan.backward if plan else None


def _convolve(original: Kernel, x: Tensor, w: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    axes = _axes(x, w, *settings)
    is_bias_valid = bias is None or (floats(bias) and bias.shape == w.shape[:1])
    if axes is None or not is_bias_valid or (plan := _plan(x, w, axes)) is None:
        return original(x, w, bias, *settings)
    y = _empty(_output_shape(x, w, axes), _memory_format(x, w))
    plan.forward(x, w, y)
    return y if bias is None else y.add_(bias[:, None, None])


def _differentiate(original: Kernel, *arguments: Any) -> tuple[Tensor | None, ...]:
    d_y, x, w, _, *settings, wanted = arguments
    axes = _axes(x, w, *settings)
    if axes is None or d_y.shape != _output_shape(x, w, axes) or not floats(d_y):
        return original(*arguments)
    if (backward := _backward_plan(x, w, axes)) is None:
        return original(*arguments)
    memory_format: Any = _memory_format(x, w)
    d_x = _empty(x.shape, memory_format) if wanted[0] else None
    d_w = claim(w.shape, w.dtype) if wanted[1] else None
    if wanted[1] and d_w is None:
        d_w = _empty(w.shape, memory_format)
    backward(x, w, d_y.contiguous(memory_format=memory_format), d_x, d_w)
    return d_x, d_w, d_y.sum((0, 2, 3)) if wanted[2] else None


KERNELS: dict[str, Kernel] = {"convolution": _convolve, "convolution_backward": _differentiate}
