"""The gradients of a depthwise convolution of NCHW tensors. PyTorch's forward pass is as fast as ours.

Each vector lane takes one channel. A *tap* is one position in the window.
"""

from torch import Tensor

from paceline.jit.compile import helper
from paceline.jit.target import LANES
from paceline.jit.team import parallel
from paceline.jit.vectors import load, splat, store
from paceline.kernels.fast.conv.blocked_layout import (
    PIXEL_BYTES,
    WindowAxis,
    read_maps,
    write_maps,
    zero_maps,
)
from paceline.kernels.fast.matmul.packing import copy_routine
from paceline.kernels.fast.tensors import GRAIN_ELEMENTS, addresses

_MAX_AREA = 1 << 18  # Pixels in a map. A thread copies `LANES` maps.
_MIN_SMALL_WINDOW_AREA = 1 << 9
_MAX_SMALL_WINDOW_AREA = 1 << 14


def is_faster(vertical: WindowAxis, horizontal: WindowAxis) -> bool:
    """Whether `backward` beats oneDNN, whose kernel for windows up to 3x3 is good on small maps."""
    area = vertical.size * horizontal.size
    if max(vertical.window, horizontal.window) > 3:
        return area <= _MAX_AREA
    return _MIN_SMALL_WINDOW_AREA <= area <= _MAX_SMALL_WINDOW_AREA


def backward(
    vertical: WindowAxis,
    horizontal: WindowAxis,
    x: Tensor,
    w: Tensor,
    d_y: Tensor,
    d_x: Tensor | None,
    d_w: Tensor | None,
) -> None:
    """Write the gradients to those of `d_x` and `d_w` that are given. All tensors are contiguous float32."""
    images, channels = x.shape[:2]
    area = vertical.size * horizontal.size
    out_area = vertical.out_size * horizontal.out_size
    taps = vertical.window * horizontal.window
    grain = 1 + GRAIN_ELEMENTS // (LANES * images * area)
    workspace = (area + out_area + 2 * taps) * PIXEL_BYTES
    arguments = (images, channels), vertical, horizontal, *addresses(x, w, d_y, d_x, d_w)
    _backward(-(-channels // LANES), grain, workspace, copy_routine(), *arguments)


@helper
def _outputs_of_tap(axis: WindowAxis, tap: int) -> range:
    """The outputs along an axis for which this position in the window lies inside the input."""
    size, out_size, _, stride, padding = axis
    first = max(0, (padding - tap + stride - 1) // stride)
    return range(first, max(first, min(out_size, (size + padding - tap + stride - 1) // stride)))


@helper
def _input_offset(
    vertical: WindowAxis, horizontal: WindowAxis, out_row: int, tap_row: int, tap_column: int
) -> int:
    """The offset in bytes of the input pixel that a tap reads for the first output of a row."""
    row = out_row * vertical.stride - vertical.padding + tap_row
    return (row * horizontal.size + tap_column - horizontal.padding) * PIXEL_BYTES


@parallel
def _backward(
    start: int,
    stop: int,
    work: int,
    copy: int,
    shape: tuple[int, int],
    vertical: WindowAxis,
    horizontal: WindowAxis,
    *tensors: int,
) -> None:
    """Each iteration takes `LANES` channels of all the images. `d_x` and `d_w` may be 0."""
    x, w, d_y, d_x, d_w = tensors
    images, channels = shape
    area = vertical.size * horizontal.size
    out_area = vertical.out_size * horizontal.out_size
    taps = vertical.window * horizontal.window
    weights = work
    d_weights = work + taps * PIXEL_BYTES
    inputs = work + 2 * taps * PIXEL_BYTES  # This also holds their gradient, once they have been used.
    d_outputs = inputs + area * PIXEL_BYTES
    for channel in range(start * LANES, min(stop * LANES, channels), LANES):
        count = min(LANES, channels - channel)
        read_maps(copy, weights, w, channel, count, taps)
        zero_maps(d_weights, taps)
        for first in range(channel, images * channels, channels):
            read_maps(copy, d_outputs, d_y, first, count, out_area)
            if d_w:
                read_maps(copy, inputs, x, first, count, area)
                _add_weight_gradient(d_weights, inputs, d_outputs, vertical, horizontal)
            if d_x:
                zero_maps(inputs, area)
                _add_input_gradient(inputs, weights, d_outputs, vertical, horizontal)
                write_maps(copy, d_x, inputs, first, count, area)
        if d_w:
            write_maps(copy, d_w, d_weights, channel, count, taps)


@helper
def _add_weight_gradient(
    d_weights: int, inputs: int, d_outputs: int, vertical: WindowAxis, horizontal: WindowAxis
) -> None:
    for tap in range(vertical.window * horizontal.window):
        tap_row, tap_column = divmod(tap, horizontal.window)
        columns = _outputs_of_tap(horizontal, tap_column)
        map_sum = splat(0)
        for row in _outputs_of_tap(vertical, tap_row):
            source = inputs + _input_offset(vertical, horizontal, row, tap_row, tap_column)
            row_sum = splat(0)
            for column in columns:
                gradient = load(d_outputs + (row * horizontal.out_size + column) * PIXEL_BYTES, LANES)
                row_sum += gradient * load(source + column * horizontal.stride * PIXEL_BYTES, LANES)
            map_sum += row_sum
        d_weight = d_weights + tap * PIXEL_BYTES
        store(d_weight, load(d_weight, LANES) + map_sum, LANES)


@helper
def _add_input_gradient(
    d_inputs: int, weights: int, d_outputs: int, vertical: WindowAxis, horizontal: WindowAxis
) -> None:
    for tap in range(vertical.window * horizontal.window):
        tap_row, tap_column = divmod(tap, horizontal.window)
        weight = load(weights + tap * PIXEL_BYTES, LANES)
        columns = _outputs_of_tap(horizontal, tap_column)
        for row in _outputs_of_tap(vertical, tap_row):
            first_target = d_inputs + _input_offset(vertical, horizontal, row, tap_row, tap_column)
            for column in columns:
                gradient = load(d_outputs + (row * horizontal.out_size + column) * PIXEL_BYTES, LANES)
                target = first_target + column * horizontal.stride * PIXEL_BYTES
                store(target, load(target, LANES) + weight * gradient, LANES)
