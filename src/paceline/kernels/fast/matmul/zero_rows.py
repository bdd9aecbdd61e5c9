"""Finds the rows of a matrix that are zero, and leaves them out of a product.

In a backward pass, the gradient's rows for padding and for ignored labels are exactly zero. The result is
that of the whole product also where such a row meets an infinity or a NaN.
"""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from paceline.jit.compile import helper, kernel, variant
from paceline.jit.pointers import at, copy
from paceline.jit.target import LANES
from paceline.jit.vectors import any_nonzero, loader
from paceline.kernels.dtypes import dtype_name
from paceline.kernels.embedding.row_moves import take_rows
from paceline.kernels.fast.tensors import GRAIN_ELEMENTS

Multiply = Callable[[Tensor, Tensor, Tensor], Tensor]  # `multiply(out, a, b)` writes `a @ b` to `out`.
RowTest = Callable[[int, int], bool]  # A compiled test of the row at `(address, length)`.
SizedRows = tuple[int, int, int]  # The address, the stride in bytes, and the length of contiguous rows.

_MIN_MULTIPLICATIONS = 1 << 23  # Below this, looking for zeros would be a cost worth noticing.
_SAMPLED_ROWS = 64
_COPY_COST = 3 * LANES  # The multiplications that take as long as copying one element.
_NO_ROWS = 0, 0, 0


def may_skip_rows(a: Tensor, b: Tensor) -> bool:
    """Whether a product is large enough to be searched for rows of zeros."""
    return a.numel() * b.shape[1] >= _MIN_MULTIPLICATIONS


def multiply_nonzero(multiply: Multiply, out: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Write `a @ b` to a contiguous `out`, without the zero rows of `a`, or else those of `a.T` and `b`."""
    if not may_skip_rows(a, b):
        return multiply(out, a, b)
    m, k = a.shape
    n = b.shape[1]
    # As in the gradient of a linear layer's input: each zero row of `a` gives the same row of the result.
    if a.stride(1) == 1 and (rows := _rows_worth_selecting(a, None, (k, n))) is not None:
        count = len(rows)
        multiply(out[: count + 1], _select_rows(a, rows, zero_rows=1), b)
        result_of_zeros = out[count].clone()  # It has NaNs where `b` is not finite.
        row_bytes = result_of_zeros.nbytes
        _scatter_in_place(out.data_ptr(), m, row_bytes, rows.ctypes.data, count, result_of_zeros.data_ptr())
        return out
    # As in the gradient of its weight: the product is a sum of outer products, of which some are zero.
    if a.stride(0) == b.stride(1) == 1 and (rows := _rows_worth_selecting(a.T, b, (m, n))) is not None:
        return multiply(out, _select_rows(a.T, rows).T, _select_rows(b, rows)) if len(rows) else out.zero_()
    return multiply(out, a, b)


def has_many_zero_rows(tensor: Tensor, length: int) -> bool:
    """Whether about a quarter of a contiguous tensor's rows of this length are zero, or more.

    From there on, a kernel that skips them beats PyTorch's own on softmax and layer norm.
    """
    return _zero_fraction(tensor.view(-1, length), None) >= 0.25


@functools.cache
def row_tests(dtype: torch.dtype) -> tuple[RowTest, RowTest]:
    """Make `is_zero(address, length)` and `is_finite(address, length)` for compiled code."""
    name = dtype_name(dtype)
    itemsize = dtype.itemsize
    load = loader(name)

    def is_zero(address: int, length: int) -> bool:
        i = 0
        while i < length and not any_nonzero(load(address + itemsize * i, length - i)):
            i += LANES
        return i >= length

    def is_finite(address: int, length: int) -> bool:
        i = 0
        while i < length and not any_nonzero(load(address + itemsize * i, length - i) * 0):
            i += LANES
        return i >= length

    return helper(variant(is_zero, name)), helper(variant(is_finite, name))


def _rows_worth_selecting(left: Tensor, right: Tensor | None, lengths: tuple[int, int]) -> np.ndarray | None:
    """The rows that matter, if leaving out the others repays copying rows of these two lengths."""
    if not _zero_fraction(left, right):
        return None
    indices = _nonzero_rows(left, right, step=1)
    one_length, other_length = lengths
    saved = (left.shape[0] - len(indices) - 1) * one_length * other_length
    cost = _COPY_COST * len(indices) * (one_length + other_length)
    return indices if saved > cost else None


def _zero_fraction(left: Tensor, right: Tensor | None) -> float:
    """An estimate from a few rows, since the scan of a tall matrix misses the cache at every row."""
    step = left.shape[0] // _SAMPLED_ROWS | 1
    sampled = -(-left.shape[0] // step)
    return 1 - len(_nonzero_rows(left, right, step)) / sampled


def _nonzero_rows(left: Tensor, right: Tensor | None, step: int) -> np.ndarray:
    """Among every `step`-th row, the numbers of those whose outer product with `right`'s is not all zero."""
    indices = np.empty(-(-left.shape[0] // step), np.int64)
    right_rows = _NO_ROWS if right is None else _sized_rows(right, step)
    return indices[: _nonzero_rows_kernel(left.dtype)(indices, _sized_rows(left, step), right_rows)]


@functools.cache
def _nonzero_rows_kernel(dtype: torch.dtype) -> Callable[[np.ndarray, SizedRows, SizedRows], int]:
    is_zero, is_finite = row_tests(dtype)

    def find_nonzero(indices: np.ndarray, left: SizedRows, right: SizedRows) -> int:
        left_start, left_stride, left_length = left
        right_start, right_stride, right_length = right
        found = 0
        for row in range(len(indices)):
            left_row = left_start + row * left_stride
            right_row = right_start + row * right_stride
            if is_zero(left_row, left_length) and is_finite(right_row, right_length):
                continue
            if right_length and is_zero(right_row, right_length) and is_finite(left_row, left_length):
                continue
            indices[found] = row
            found += 1
        return found

    return kernel(variant(find_nonzero, dtype_name(dtype)))


def _sized_rows(matrix: Tensor, step: int = 1) -> SizedRows:
    return matrix.data_ptr(), step * matrix.stride(0) * matrix.itemsize, matrix.shape[1]


def _select_rows(matrix: Tensor, indices: np.ndarray, zero_rows: int = 0) -> Tensor:
    """A copy of these rows of a matrix, followed by so many rows of zeros."""
    address, stride, length = _sized_rows(matrix)
    count = len(indices)
    selected = matrix.new_empty(count + zero_rows, length)
    grain = 1 + GRAIN_ELEMENTS // length
    take_rows(selected.data_ptr(), address, stride, length * matrix.itemsize, indices, grain)
    if zero_rows:
        selected[count:].zero_()
    return selected


@kernel
def _scatter_in_place(matrix: int, rows: int, nbytes: int, indices: int, count: int, default: int) -> None:
    """Move the first `count` rows down to their sorted `indices`. The other rows get the one at `default`."""
    for row in range(rows - 1, -1, -1):
        if count == row + 1:  # The rest are in place already.
            return
        source = default
        if count and at(indices, np.int64)[count - 1] == row:
            count -= 1
            source = matrix + count * nbytes
        copy(matrix + row * nbytes, source, nbytes)
