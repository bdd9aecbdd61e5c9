"""The gradients of a depthwise convolution of NCHW tensors. PyTorch's forward pass is as fast as ours."""

from torch import Tensor

from paceline.jit.compile import helper
from paceline.jit.target import LANES
from paceline.jit.team import parallel
from paceline.jit.vectors import load, splat, store
from paceline.kernels.fast.conv.blocked_layout import PIXEL, Axis, clear, read_maps, write_maps
from paceline.kernels.fast.matmul.packing import copy_routine
from paceline.kernels.fast.tensors import THREAD_ELEMENTS, addresses

_MAX_AREA = 1 << 18  # Of a map. A thread copies LANES maps.
_MIN_SMALL_WINDOW_AREA, _MAX_SMALL_WINDOW_AREA = 1 << 9, 1 << 14


@helper
def _outputs(axis: Axis, tap: int) -> range:
    """The outputs for which this position in the window lies inside the input."""
    size, out_size, _, stride, padding = axis
    first = max(0, (padding - tap + stride - 1) // stride)
    return range(first, max(first, min(out_size, (size + padding - tap + stride - 1) // stride)))


@helper
def _origin(down: Axis, across: Axis, out_row: int, tap_row: int, tap_column: int) -> int:
    """The offset of the input pixel that a tap joins with the first output of a row."""
    return (
        (out_row * down.stride - down.padding + tap_row) * across.size + tap_column - across.padding
    ) * PIXEL


@parallel
def _backward(
    start: int,
    stop: int,
    work: int,
    copy: int,
    shape: tuple[int, int],
    down: Axis,
    across: Axis,
    *tensors: int,
) -> None:
    """`d_x` and `d_w` may be null."""
    x, w, d_y, d_x, d_w = tensors
    images, channels = shape
    area, out_area, taps = (
        down.size * across.size,
        down.out_size * across.out_size,
        down.window * across.window,
    )
    weights, d_weights, inputs = work, work + taps * PIXEL, work + 2 * taps * PIXEL
    d_outputs = inputs + area * PIXEL
    for channel in range(start * LANES, min(stop * LANES, channels), LANES):
        count = min(LANES, channels - channel)
        read_maps(copy, weights, w, channel, count, taps)
        clear(d_weights, taps)
        for first in range(channel, images * channels, channels):
            read_maps(copy, d_outputs, d_y, first, count, out_area)
            if d_w:
                read_maps(copy, inputs, x, first, count, area)
                _add_weight_gradient(d_weights, inputs, d_outputs, down, across)
            if d_x:
                clear(inputs, area)
                _add_input_gradient(inputs, weights, d_outputs, down, across)
                write_maps(copy, d_x, inputs, first, count, area)
        if d_w:
            write_maps(copy, d_w, d_weights, channel, count, taps)


@helper
def _add_weight_gradient(d_weights: int, inputs: int, d_outputs: int, down: Axis, across: Axis) -> None:
    for tap in range(down.window * across.window):
        tap_row, tap_column = divmod(tap, across.window)
        columns, whole = _outputs(across, tap_column), splat(0)
        for row in _outputs(down, tap_row):
            source, sums = inputs + _origin(down, across, row, tap_row, tap_column), splat(0)
            for column in columns:
                gradient = load(d_outputs + (row * across.out_size + column) * PIXEL, LANES)
                sums += gradient * load(source + column * across.stride * PIXEL, LANES)
            whole += sums
        store(d_weights + tap * PIXEL, load(d_weights + tap * PIXEL, LANES) + whole, LANES)


@helper
def _add_input_gradient(d_inputs: int, weights: int, d_outputs: int, down: Axis, across: Axis) -> None:
    for tap in range(down.window * across.window):
        tap_row, tap_column = divmod(tap, across.window)
        weight, columns = load(weights + tap * PIXEL, LANES), _outputs(across, tap_column)
        for row in _outputs(down, tap_row):
            origin = d_inputs + _origin(down, across, row, tap_row, tap_column)
            for column in columns:
                gradient = load(d_outputs + (row * across.out_size + column) * PIXEL, LANES)
                target = origin + column * across.stride * PIXEL
                store(target, load(target, LANES) + weight * gradient, LANES)


def gains(down: Axis, across: Axis) -> bool:
    """Whether ours is the faster. oneDNN's kernel for windows up to 3x3 is good on small maps."""
    area = down.size * across.size
    if max(down.window, across.window) > 3:
        return area <= _MAX_AREA
    return _MIN_SMALL_WINDOW_AREA <= area <= _MAX_SMALL_WINDOW_AREA


def backward(
    down: Axis, across: Axis, x: Tensor, w: Tensor, d_y: Tensor, d_x: Tensor | None, d_w: Tensor | None
) -> None:
    images, channels = x.shape[:2]
    area, out_area, taps = down.size * across.size, down.out_size * across.out_size, w[0].numel()
    grain = 1 + THREAD_ELEMENTS // (LANES * images * area)
    workspace = (area + out_area + 2 * taps) * PIXEL
    arguments = (images, channels), down, across, *addresses(x, w, d_y, d_x, d_w)
    _backward(-(-channels // LANES), grain, workspace, copy_routine(), *arguments)
