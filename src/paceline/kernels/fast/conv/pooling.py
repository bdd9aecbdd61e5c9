"""Max pooling of NCHW tensors, which ATen does an element at a time. Here each vector lane takes one map."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.jit.pointers import at
from paceline.jit.target import LANES
from paceline.jit.team import parallel
from paceline.jit.vectors import load, splat, store, where_less, where_nan
from paceline.kernels.fast.conv.blocked_layout import PIXEL_BYTES, WindowAxis, read_maps, write_maps
from paceline.kernels.fast.matmul.packing import copy_routine
from paceline.kernels.fast.tensors import GRAIN_ELEMENTS, addresses, empty, is_large
from paceline.kernels.overrides import Kernel

_MAX_AREA = 1 << 20  # Pixels in a map. Positions are counted in float32, and a thread copies `LANES` maps.


def _max_pool2d(original: Kernel, x: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    axes = _window_axes(x, *settings)
    if axes is None:
        return original(x, *settings)
    vertical, horizontal = axes
    images, channels, height, width = x.shape
    y = empty(images, channels, vertical.out_size, horizontal.out_size)
    indices = torch.empty_like(y, dtype=torch.int64)
    maps = images * channels
    grain = 1 + GRAIN_ELEMENTS // (LANES * height * width)
    workspace = (height * width + 2 * vertical.out_size * horizontal.out_size) * PIXEL_BYTES
    _forward(-(-maps // LANES), grain, workspace, copy_routine(), maps, *axes, *addresses(x, y, indices))
    return y, indices


def _window_axes(
    x: Tensor,
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> list[WindowAxis] | None:
    """The two axes of the pooling, if the call is valid and of a form that we take.

    Each sequence has a value for each axis, or one for both.
    """
    if x.dim() != 4 or not is_large(x) or x.is_contiguous(memory_format=torch.channels_last):
        return None
    stride = stride or window
    if any(len(values) not in (1, 2) for values in (window, stride, padding, dilation)):
        return None
    height, width = x.shape[2:]
    if set(dilation) != {1} or height * width > _MAX_AREA:
        return None
    vertical = _window_axis(height, window[0], stride[0], padding[0], ceil_mode)
    horizontal = _window_axis(width, window[-1], stride[-1], padding[-1], ceil_mode)
    return [vertical, horizontal] if vertical and horizontal else None


def _window_axis(size: int, window: int, stride: int, padding: int, ceil_mode: bool) -> WindowAxis | None:
    if stride < 1 or not 0 <= 2 * padding <= window or not 0 < window <= size + 2 * padding:
        return None
    out_size = (size + 2 * padding - window + (stride - 1) * ceil_mode) // stride + 1
    if (out_size - 1) * stride >= size + padding:  # The last window must start before the padding.
        out_size -= 1
    return WindowAxis(size, out_size, window, stride, padding)


@parallel
def _forward(
    start: int,
    stop: int,
    work: int,
    copy: int,
    maps: int,
    vertical: WindowAxis,
    horizontal: WindowAxis,
    *tensors: int,
) -> None:
    """Each iteration takes `LANES` maps. As in ATen, the first maximum wins, and so does the last NaN."""
    x, y, indices = tensors
    height, out_height, window_height, row_stride, top_padding = vertical
    width, out_width, window_width, column_stride, left_padding = horizontal
    area = height * width
    out_area = out_height * out_width
    maxima = work + area * PIXEL_BYTES
    positions = maxima + out_area * PIXEL_BYTES
    for first in range(start * LANES, min(stop * LANES, maps), LANES):
        count = min(LANES, maps - first)
        read_maps(copy, work, x, first, count, area)
        for out_row in range(out_height):
            top = out_row * row_stride - top_padding
            rows = range(max(top, 0), min(top + window_height, height))
            for out_column in range(out_width):
                left = out_column * column_stride - left_padding
                columns = range(max(left, 0), min(left + window_width, width))
                best = splat(-np.inf)
                position = splat(rows.start * width + columns.start)
                for row in rows:
                    for column in columns:
                        pixel = row * width + column
                        value = load(work + pixel * PIXEL_BYTES, LANES)
                        position = where_nan(value, pixel, where_less(best, value, pixel, position))
                        best = where_nan(value, value, where_less(best, value, value, best))
                offset = (out_row * out_width + out_column) * PIXEL_BYTES
                store(maxima + offset, best, LANES)
                store(positions + offset, position, LANES)
        write_maps(copy, y, maxima, first, count, out_area)
        # The memory of the maxima is free now, and takes the positions on their way from float32 to int64.
        write_maps(copy, maxima, positions, 0, count, out_area)
        as_floats = at(maxima, np.float32)
        as_integers = at(indices + 8 * first * out_area, np.int64)
        for i in range(count * out_area):
            as_integers[i] = np.int32(as_floats[i])


KERNELS: dict[str, Kernel] = {"max_pool2d_with_indices": _max_pool2d}
