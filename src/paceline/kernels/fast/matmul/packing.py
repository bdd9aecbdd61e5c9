"""Copies of a matrix to one whose rows are contiguous, to and from float32. Strides are in bytes."""

import functools

import torch

from paceline.jit.compile import helper, routine, variant
from paceline.jit.target import CACHE_LINE, LANES
from paceline.jit.vectors import load, loader, store, storer
from paceline.kernels.dtypes import dtype_name
from paceline.kernels.fast.matmul.blocking import BLOCK_M, TILE_COLUMNS
from paceline.kernels.fast.matmul.transpose import transposer


@helper
def padded_stride(columns: int) -> int:
    """A stride for scratch rows of float32. An odd number of cache lines spreads a column over all sets."""
    return CACHE_LINE * ((4 * columns + CACHE_LINE - 1) // CACHE_LINE | 1)


@functools.cache
def copy_routine(dtype: torch.dtype = torch.float32) -> int:
    """The address of a routine that copies an m x n matrix of this dtype, with any strides, to float32.

    It is `copy(target, target_stride, source, row_stride, column_stride, m, n)`.
    """
    name = dtype_name(dtype)
    itemsize = dtype.itemsize
    read = loader(name)
    transpose = transposer(name)

    def rows(target: int, target_stride: int, source: int, row_stride: int, m: int, n: int) -> None:
        for i in range(m):
            for j in range(0, n, LANES):
                value = read(source + i * row_stride + itemsize * j, n - j)
                store(target + i * target_stride + 4 * j, value, n - j)

    copy_rows = helper(variant(rows, name))

    def copy(
        target: int, target_stride: int, source: int, row_stride: int, column_stride: int, m: int, n: int
    ) -> None:
        # The sizes that products pack have branches of their own, whose constant counts need no masks.
        if column_stride == itemsize and n == TILE_COLUMNS:
            copy_rows(target, target_stride, source, row_stride, m, TILE_COLUMNS)
        elif column_stride == itemsize and n == BLOCK_M:
            copy_rows(target, target_stride, source, row_stride, m, BLOCK_M)
        elif column_stride == itemsize:
            copy_rows(target, target_stride, source, row_stride, m, n)
        elif row_stride == itemsize:
            for outer in range(0, min(m, n), LANES):
                for inner in range(0, max(m, n), LANES):  # Along the longer side.
                    i, j = (inner, outer) if m >= n else (outer, inner)
                    target_square = target + i * target_stride + 4 * j
                    source_square = source + itemsize * i + j * column_stride
                    if min(n - j, m - i) >= LANES:
                        transpose(target_square, target_stride, source_square, column_stride, LANES, LANES)
                    else:
                        transpose(target_square, target_stride, source_square, column_stride, n - j, m - i)
        else:
            for i in range(m):
                for j in range(n):
                    value = read(source + i * row_stride + j * column_stride, 1)
                    store(target + i * target_stride + 4 * j, value, 1)

    return routine(variant(copy, name))


@functools.cache
def rounding_routine(dtype: torch.dtype) -> int:
    """The address of a routine that rounds m contiguous rows of n float32 values to this dtype.

    It is `round_rows(target, target_stride, source, source_stride, m, n)`.
    """
    name = dtype_name(dtype)
    itemsize = dtype.itemsize
    write = storer(name)

    def round_rows(target: int, target_stride: int, source: int, source_stride: int, m: int, n: int) -> None:
        whole = n - n % LANES  # The columns that fill whole vectors.
        for i in range(m):
            target_row = target + i * target_stride
            source_row = source + i * source_stride
            for j in range(0, whole, LANES):
                write(target_row + itemsize * j, load(source_row + 4 * j, LANES), LANES)
            if whole < n:
                write(target_row + itemsize * whole, load(source_row + 4 * whole, n - whole), n - whole)

    return routine(variant(round_rows, name))
