"""Looking up and adding whole rows by index, which ATen's general indexing does an element at a time."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from paceline._torch.operators.aten_operators import INDEX_PUT
from paceline.jit.pointers import at
from paceline.jit.prefetch import prefetch
from paceline.jit.target import LANES
from paceline.jit.team import parallel
from paceline.kernels.fast.placement import claim_slot, defer_addition
from paceline.kernels.fast.tensors import GRAIN_ELEMENTS, MIN_ELEMENTS, has_own_storage
from paceline.kernels.overrides import Kernel

Strided = tuple[int, int]  # An address, and the stride in bytes of the first dimension.

_MIN_WIDTH = 32
_ROWS_AHEAD = 16  # A row is prefetched this many iterations early.


def _index(original: Kernel, matrix: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    ids = _row_ids(matrix, indices)
    return original(matrix, indices) if ids is None else matrix.index_select(0, ids)


def _index_put(
    original: Kernel,
    matrix: Tensor,
    indices: Sequence[Tensor | None],
    rows: Tensor,
    accumulate: bool = False,
    unsafe: bool = False,
) -> Tensor:
    """With `accumulate`, this is the gradient of `_index`."""
    ids = _row_ids(matrix, indices) if accumulate and rows.dtype is matrix.dtype else None
    if (
        ids is None
        or rows.shape != (len(ids), matrix.shape[1])
        or rows.stride(1) != 1
        or not has_own_storage(matrix, rows)
    ):
        return original(matrix, indices, rows, accumulate, unsafe)
    height = matrix.shape[0]
    grain = 1 + GRAIN_ELEMENTS * height // rows.numel()
    strided_ids = ids.data_ptr(), 8 * ids.stride(0)
    strided_rows = rows.data_ptr(), 4 * rows.stride(0)
    _add_rows(height, grain, 0, matrix.data_ptr(), strided_ids, strided_rows, *rows.shape)
    return matrix


def _embedding_backward(
    original: Kernel, d_y: Tensor, ids: Tensor, height: int, padding_id: int, scale_by_frequency: bool
) -> Tensor | None:
    """Adds its few rows to the weight's own gradient where it can, and makes no second one of that size."""
    width = d_y.shape[-1]

    def add_rows(gradient: Tensor) -> Tensor:
        flat_ids = ids.flatten()
        rows = d_y.reshape(ids.numel(), width)
        if padding_id >= 0:
            is_kept = flat_ids != padding_id
            flat_ids = flat_ids[is_kept]
            rows = rows[is_kept]
        return gradient.index_add_(0, flat_ids, rows)

    if not scale_by_frequency:
        slot = claim_slot((height, width), d_y.dtype)
        if slot is not None:
            return add_rows(slot.zero_())
        if defer_addition((height, width), d_y.dtype, add_rows):
            return None
    return original(d_y, ids, height, padding_id, scale_by_frequency)


def _row_ids(matrix: Tensor, indices: Sequence[Tensor | None]) -> Tensor | None:
    """The `ids` of `matrix[ids]`, if they pick many whole rows, and none is negative or out of range."""
    ids = indices[0] if len(indices) == 1 else None
    if ids is None or ids.dtype is not torch.int64 or ids.dim() != 1 or matrix.dim() != 2:
        return None
    height, width = matrix.shape
    if width < _MIN_WIDTH or len(ids) * width < MIN_ELEMENTS or matrix.dtype is not torch.float32:
        return None
    lowest, highest = map(int, ids.aminmax())
    return ids if matrix.is_contiguous() and lowest >= 0 and highest < height else None


@parallel
def _add_rows(
    start: int, stop: int, _work: int, matrix: int, ids: Strided, rows: Strided, count: int, width: int
) -> None:
    """Each thread adds to its own range of the matrix's rows, so the order of the sums is always the same."""
    first_id, id_stride = ids
    first_row, row_stride = rows
    for i in range(count):
        row = at(first_id + i * id_stride, np.int64)[0]
        if start <= row < stop:
            target = at(matrix + 4 * row * width, np.float32)
            source = first_row + i * row_stride
            for j in range(0, width, LANES):
                prefetch(source + _ROWS_AHEAD * row_stride + 4 * j)
            for j in range(width):
                target[j] += at(source, np.float32)[j]


KERNELS: dict[str, Kernel] = {
    "index.Tensor": _index,
    INDEX_PUT: _index_put,
    "embedding_dense_backward": _embedding_backward,
}
