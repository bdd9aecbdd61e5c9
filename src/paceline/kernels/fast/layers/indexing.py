"""Looking up and adding whole rows by index, which ATen's general indexing does an element at a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.jit.pointers import at
from paceline.jit.prefetch import prefetch
from paceline.jit.target import LANES
from paceline.jit.team import parallel
from paceline.kernels.fast.placement import add_later, claim
from paceline.kernels.fast.tensors import MIN_ELEMENTS, THREAD_ELEMENTS, apart, layout
from paceline.kernels.overrides import Kernel

_ROWS_AHEAD = 16


def _row_ids(table: Tensor, indices: Sequence[Tensor | None]) -> Tensor | None:
    """The one index of `table[ids]`, if it picks many whole rows, all counted from the start."""
    ids = indices[0] if len(indices) == 1 else None
    if ids is None or ids.dtype is not torch.int64 or ids.dim() != 1 or table.dim() != 2:
        return None
    height, width = table.shape
    if width < 32 or len(ids) * width < MIN_ELEMENTS or table.dtype is not torch.float32:
        return None
    least, most = map(int, ids.aminmax())
    return ids if table.is_contiguous() and least >= 0 and most < height else None


def _index(original: Kernel, table: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    ids = _row_ids(table, indices)
    return original(table, indices) if ids is None else table.index_select(0, ids)


def _index_put(
    original: Kernel, table: Tensor, indices: Sequence[Tensor | None], rows: Tensor, *flags: Any
) -> Tensor:
    ids = _row_ids(table, indices) if flags and flags[0] and rows.dtype is table.dtype else None
    if (
        ids is None
        or rows.shape != (len(ids), table.shape[1])
        or rows.stride(1) != 1
        or not apart(table, rows)
    ):
        return original(table, indices, rows, *flags)
    _add_rows(
        table.shape[0],
        1 + THREAD_ELEMENTS * table.shape[0] // rows.numel(),
        0,
        table.data_ptr(),
        (ids.data_ptr(), 8 * ids.stride(0)),
        layout(rows),
        *rows.shape,
    )
    return table


@parallel
def _add_rows(
    start: int,
    stop: int,
    _work: int,
    table: int,
    ids: tuple[int, int],
    rows: tuple[int, ...],
    count: int,
    width: int,
) -> None:
    """Each thread adds to its own part of the table, so the order of the sums is always the same."""
    for i in range(count):
        row = at(ids[0] + i * ids[1], np.int64)[0]
        if start <= row < stop:
            target, source = at(table + 4 * row * width, np.float32), rows[0] + i * rows[1]
            for j in range(0, width, LANES):
                prefetch(source + _ROWS_AHEAD * rows[1] + 4 * j)
            for j in range(width):
                target[j] += at(source, np.float32)[j]


def _embedding_gradient(
    original: Kernel, d_y: Tensor, ids: Tensor, height: int, padding: int, by_frequency: bool
) -> Tensor | None:
    """Adds its few rows to the weight's own gradient where it can, and makes no second one of that size."""
    shape = height, d_y.shape[-1]

    def add_rows(gradient: Tensor) -> Tensor:
        flat_ids, rows = ids.flatten(), d_y.reshape(ids.numel(), shape[1])
        if padding >= 0:
            is_kept = flat_ids != padding
            flat_ids, rows = flat_ids[is_kept], rows[is_kept]
        return gradient.index_add_(0, flat_ids, rows)

    if not by_frequency:
        if (slot := claim(shape, d_y.dtype)) is not None:
            return add_rows(slot.zero_())
        if add_later(shape, d_y.dtype, add_rows):
            return None
    return original(d_y, ids, height, padding, by_frequency)


KERNELS: dict[str, Kernel] = {
    "index.Tensor": _index,
    "_index_put_impl_": _index_put,
    "embedding_dense_backward": _embedding_gradient,
}
