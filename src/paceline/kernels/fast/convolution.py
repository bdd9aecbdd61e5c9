"""The convolutions of NCHW tensors that we do faster than oneDNN: 1x1 and 3x3."""

from typing import Any

from torch import Tensor

from paceline.kernels.fast.multiply import multiply
from paceline.kernels.fast.placement import claim
from paceline.kernels.fast.tensors import empty, floats
from paceline.kernels.fast.unfolding import Unfolding
from paceline.kernels.fast.winograd import Winograd
from paceline.kernels.overrides import Kernel

_LEAST_MULTIPLICATIONS = 1 << 23
_LARGEST_IMAGE = 1 << 19  # Elements. Winograd's planes of a larger one leave the cache.
_LEAST_FILTERS = 64  # Enough to repay unfolding the input.


class _Pointwise:
    """Multiplies each image as it lies, where oneDNN would reorder it."""

    def forward(self, x: Tensor, w: Tensor, y: Tensor) -> None:
        multiply(y.flatten(2), w.flatten(1), x.flatten(2))

    def backward(self, x: Tensor, w: Tensor, d_y: Tensor, d_x: Tensor | None, d_w: Tensor | None) -> None:
        if d_x is not None:
            multiply(d_x.flatten(2), w.flatten(1).mT, d_y.flatten(2))
        if d_w is not None:
            multiply(d_w.flatten(1), d_y.flatten(2), x.flatten(2).mT)


def _plan(
    x: Tensor, w: Tensor, *settings: Any
) -> tuple[_Pointwise | Winograd | Unfolding, tuple[int, ...]] | None:
    """The way to convolve and the output's shape, if the call is valid and one of ours is the faster."""
    *lists, transposed, output_padding, groups = settings
    if groups != 1 or transposed or any(output_padding) or any(len(values) not in (1, 2) for values in lists):
        return None
    if not floats(x, w) or not all(t.dim() == 4 and t.is_contiguous() and t.stride(3) == 1 for t in (x, w)):
        return None
    stride, padding, dilation = ((values[0], values[-1]) for values in lists)
    (count, channels, *size), (outputs, inputs, *sides) = x.shape, w.shape
    if inputs != channels or min(inputs, outputs) < 16 or dilation != (1, 1) or min(*stride, *size) < 1:
        return None
    height, width = (max(0, (size[i] + 2 * padding[i] - sides[i]) // stride[i] + 1) for i in range(2))
    shape, area = (count, outputs, height, width), height * width
    if count * area * w.numel() < _LEAST_MULTIPLICATIONS:
        return None
    is_fine = stride == (1, 1)
    if sides == [1, 1] and is_fine and padding == (0, 0) and (area >= 192 or area % 64 == 0):
        return _Pointwise(), shape
    if min(padding) < 0 or area * max(inputs, outputs) > _LARGEST_IMAGE:
        return None
    if sides == [3, 3] and is_fine and min(inputs, outputs) >= 32:
        return Winograd(shape, padding), shape
    if (sides == [1, 1] or not is_fine) and max(sides) <= 3 and outputs >= _LEAST_FILTERS:
        return Unfolding(count, (size[0], size[1]), (sides[0], sides[1]), stride, padding), shape
    return None


def _convolve(original: Kernel, x: Tensor, w: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    planned = _plan(x, w, *settings)
    if planned is None or not (bias is None or (floats(bias) and bias.shape == w.shape[:1])):
        return original(x, w, bias, *settings)
    plan, shape = planned
    y = empty(*shape)
    plan.forward(x, w, y)
    return y if bias is None else y.add_(bias[:, None, None])


def _differentiate(original: Kernel, *arguments: Any) -> tuple[Tensor | None, ...]:
    d_y, x, w, _, *settings, wanted = arguments
    planned = _plan(x, w, *settings)
    if planned is None or d_y.shape != planned[1] or not floats(d_y):
        return original(*arguments)
    d_x = empty(*x.shape) if wanted[0] else None
    d_w = claim(w.shape, w.dtype) if wanted[1] else None
    if wanted[1] and d_w is None:
        d_w = empty(*w.shape)
    planned[0].backward(x, w, d_y.contiguous(), d_x, d_w)
    return d_x, d_w, d_y.sum((0, 2, 3)) if wanted[2] else None


KERNELS = {"convolution": _convolve, "convolution_backward": _differentiate}
