"""Finds the rows of a matrix that are zero, and leaves them out of a product.

In a backward pass, the gradient's rows for padding and for ignored labels are exactly zero. The result is
that of the whole product also where such a row meets an infinity or a NaN.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.jit.compile import helper, kernel, variant
from paceline.jit.pointers import at, copy
from paceline.jit.target import LANES
from paceline.jit.team import parallel
from paceline.jit.vectors import any_nonzero, loader
from paceline.kernels.dtypes import dtype_name
from paceline.kernels.fast.tensors import THREAD_ELEMENTS

Multiply = Callable[[Tensor, Tensor, Tensor], Tensor]  # Writes the product of the last two to the first.
SizedRows = tuple[int, int, int]  # The address, the stride in bytes, and the length of contiguous rows.

_MIN_MULTIPLICATIONS = 1 << 23  # Below this, looking for zeros would be a cost worth noticing.
_SAMPLED_ROWS = 64
_COPY_COST = 3 * LANES  # The multiplications that take as long as copying one element.


@functools.cache
def row_tests(dtype: torch.dtype) -> tuple[Any, Any]:
    """`is_zero(address, length)` and `is_finite(address, length)` for compiled code."""
    name, itemsize = dtype_name(dtype), dtype.itemsize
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


@functools.cache
def _finder(dtype: torch.dtype) -> Callable[[np.ndarray, SizedRows, SizedRows], int]:
    is_zero, is_finite = row_tests(dtype)

    def find_needed(indices: np.ndarray, left: SizedRows, right: SizedRows) -> int:
        """List the rows whose outer product is not all zero, and return how many. `right` may be empty."""
        found = 0
        for row in range(len(indices)):
            one, other = (left[0] + row * left[1], left[2]), (right[0] + row * right[1], right[2])
            if is_zero(*one) and is_finite(*other):
                continue
            if right[2] and is_zero(*other) and is_finite(*one):
                continue
            indices[found] = row
            found += 1
        return found

    return kernel(variant(find_needed, dtype_name(dtype)))


@parallel
def _copy_rows(
    start: int, stop: int, _work: int, target: int, source: int, stride: int, nbytes: int, indices: int
) -> None:
    for row in range(start, stop):
        copy(target + row * nbytes, source + at(indices, np.int64)[row] * stride, nbytes)


@kernel
def _spread(matrix: int, rows: int, nbytes: int, indices: int, count: int, blank: int) -> None:
    """Move the first `count` rows down to their `indices`, and give the other rows the one at `blank`."""
    for row in range(rows - 1, -1, -1):
        if count == row + 1:
            return
        source = blank
        if count and at(indices, np.int64)[count - 1] == row:
            count -= 1
            source = matrix + count * nbytes
        copy(matrix + row * nbytes, source, nbytes)


def _rows(matrix: Tensor, step: int = 1) -> SizedRows:
    return matrix.data_ptr(), step * matrix.stride(0) * matrix.itemsize, matrix.shape[1]


def _select(matrix: Tensor, indices: np.ndarray, spare: int = 0) -> Tensor:
    """These rows of a matrix, and then `spare` rows of zeros."""
    address, stride, length = _rows(matrix)
    count = len(indices)
    selected = matrix.new_empty(count + spare, length)
    arguments = selected.data_ptr(), address, stride, length * matrix.itemsize, indices.ctypes.data
    _copy_rows(count, 1 + THREAD_ELEMENTS // length, 0, *arguments)
    if spare:
        selected[count:].zero_()
    return selected


def _find(left: Tensor, right: Tensor | None, step: int) -> np.ndarray:
    """Among every `step`-th row, the numbers of those whose outer product is not all zero."""
    indices = np.empty(-(-left.shape[0] // step), np.int64)
    others = (0, 0, 0) if right is None else _rows(right, step)
    return indices[: _finder(left.dtype)(indices, _rows(left, step), others)]


def _zero_fraction(left: Tensor, right: Tensor | None) -> float:
    """An estimate from a few rows, since the scan of a tall matrix misses the cache at every row."""
    step = left.shape[0] // _SAMPLED_ROWS | 1
    return 1 - len(_find(left, right, step)) / -(-left.shape[0] // step)


def _needed(left: Tensor, right: Tensor | None, lengths: tuple[int, int]) -> np.ndarray | None:
    """The rows that matter, if leaving out the others repays copying rows of these two lengths."""
    if not _zero_fraction(left, right):
        return None
    indices = _find(left, right, 1)
    saved = (left.shape[0] - len(indices) - 1) * lengths[0] * lengths[1]
    return indices if saved > _COPY_COST * len(indices) * sum(lengths) else None


def has_many_zero_rows(tensor: Tensor, length: int) -> bool:
    """Whether about a quarter of a contiguous tensor's rows of this length are zero, or more.

    From there on, a kernel that passes over them beats PyTorch's own on softmax and layer norm.
    """
    return _zero_fraction(tensor.view(-1, length), None) >= 0.25


def may_skip_rows(a: Tensor, b: Tensor) -> bool:
    """Whether a product is large enough to be searched for rows of zeros."""
    return a.numel() * b.shape[1] >= _MIN_MULTIPLICATIONS


def multiply_nonzero(multiply: Multiply, out: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Write a @ b to a contiguous `out`. The zero rows may be those of `a`, of `a.T` or of `b`."""
    if not may_skip_rows(a, b):
        return multiply(out, a, b)
    (m, k), n = a.shape, b.shape[1]
    if a.stride(1) == 1 and (rows := _needed(a, None, (k, n))) is not None:
        # One row of zeros stays, and gives the result of them all.
        count = len(rows)
        multiply(out[: count + 1], _select(a, rows, spare=1), b)
        blank = out[count].clone()
        _spread(out.data_ptr(), m, blank.nbytes, rows.ctypes.data, count, blank.data_ptr())
        return out
    if a.stride(0) == b.stride(1) == 1 and (rows := _needed(a.T, b, (m, n))) is not None:
        return multiply(out, _select(a.T, rows).T, _select(b, rows)) if len(rows) else out.zero_()
    return multiply(out, a, b)
