"""Max pooling of NCHW tensors, which ATen does an element at a time. Here each lane takes one map."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.jit.pointers import at
from paceline.jit.target import LANES
from paceline.jit.team import parallel
from paceline.jit.vectors import load, splat, store, where_less, where_nan
from paceline.kernels.fast.conv.blocked_layout import PIXEL, Axis, read_maps, write_maps
from paceline.kernels.fast.matmul.packing import copy_routine
from paceline.kernels.fast.tensors import THREAD_ELEMENTS, addresses, empty, large
from paceline.kernels.overrides import Kernel

_MAX_AREA = 1 << 20  # Of a map. Positions are counted in float32, and a thread copies LANES maps.


@parallel
def _forward(
    start: int, stop: int, work: int, copy: int, maps: int, down: Axis, across: Axis, *tensors: int
) -> None:
    x, y, indices = tensors
    height, out_height, window_height, row_stride, top_padding = down
    width, out_width, window_width, column_stride, left_padding = across
    area, out_area = height * width, out_height * out_width
    maxima = work + area * PIXEL
    positions = maxima + out_area * PIXEL
    for first in range(start * LANES, min(stop * LANES, maps), LANES):
        count = min(LANES, maps - first)
        read_maps(copy, work, x, first, count, area)
        for out_row in range(out_height):
            top = out_row * row_stride - top_padding
            rows = range(max(top, 0), min(top + window_height, height))
            for out_column in range(out_width):
                left = out_column * column_stride - left_padding
                columns = range(max(left, 0), min(left + window_width, width))
                best, position = splat(-np.inf), splat(rows.start * width + columns.start)
                for row in rows:
                    for column in columns:
                        pixel = row * width + column
                        value = load(work + pixel * PIXEL, LANES)
                        position = where_nan(value, pixel, where_less(best, value, pixel, position))
                        best = where_nan(value, value, where_less(best, value, value, best))
                offset = (out_row * out_width + out_column) * PIXEL
                store(maxima + offset, best, LANES)
                store(positions + offset, position, LANES)
        write_maps(copy, y, maxima, first, count, out_area)
        write_maps(copy, maxima, positions, 0, count, out_area)
        found, written = at(maxima, np.float32), at(indices + 8 * first * out_area, np.int64)
        for i in range(count * out_area):
            written[i] = np.int32(found[i])


def _axes(
    x: Tensor,
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> list[Axis] | None:
    """The two axes of the pooling, if the call is valid and covered."""
    if x.dim() != 4 or not large(x) or x.is_contiguous(memory_format=torch.channels_last):
        return None
    settings = window, stride or window, padding
    if any(len(values) not in (1, 2) for values in (*settings, dilation)) or set(dilation) != {1}:
        return None
    axes = []
    for axis, size in zip((0, -1), x.shape[2:], strict=True):
        side, step, margin = (values[axis] for values in settings)
        if step < 1 or not 0 <= 2 * margin <= side or not 0 < side <= size + 2 * margin:
            return None
        outputs = (size + 2 * margin - side + (step - 1) * ceil_mode) // step + 1
        if (outputs - 1) * step >= size + margin:  # The last window must start before the padding.
            outputs -= 1
        axes.append(Axis(size, outputs, side, step, margin))
    return axes if x.shape[2] * x.shape[3] <= _MAX_AREA else None


def _pool(original: Kernel, x: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    axes = _axes(x, *settings)
    if axes is None:
        return original(x, *settings)
    (height, out_height, *_), (width, out_width, *_) = axes
    y = empty(*x.shape[:2], out_height, out_width)
    indices = torch.empty_like(y, dtype=torch.int64)
    maps = x.shape[0] * x.shape[1]
    grain = 1 + THREAD_ELEMENTS // (LANES * height * width)
    workspace = (height * width + 2 * out_height * out_width) * PIXEL
    _forward(-(-maps // LANES), grain, workspace, copy_routine(), maps, *axes, *addresses(x, y, indices))
    return y, indices


KERNELS: dict[str, Kernel] = {"max_pool2d_with_indices": _pool}
