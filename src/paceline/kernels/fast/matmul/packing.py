"""Copies of a matrix to one whose rows are contiguous, to and from float32. Strides are in bytes."""

import functools

import torch

from paceline.jit.compile import helper, routine, variant
from paceline.jit.target import CACHE_LINE, LANES
from paceline.jit.vectors import load, loader, store, storer
from paceline.kernels.dtypes import dtype_name
from paceline.kernels.fast.matmul.blocking import COLUMNS, HEIGHT
from paceline.kernels.fast.matmul.transpose import transposer


@helper
def pitch_of(columns: int) -> int:
    """A stride for rows of scratch memory: an odd number of cache lines spreads a column over all sets."""
    return CACHE_LINE * ((4 * columns + CACHE_LINE - 1) // CACHE_LINE | 1)


@functools.cache
def copy_routine(dtype: torch.dtype = torch.float32) -> int:
    """The routine that copies a matrix of this dtype and any strides to float32.

    Its arguments: target, the target's row stride, source, its row stride, its column stride, rows, columns.
    """
    name, itemsize = dtype_name(dtype), dtype.itemsize
    read, transpose = loader(name), transposer(name)

    def rows(to: int, to_row: int, origin: int, row: int, m: int, n: int) -> None:
        for i in range(m):
            for j in range(0, n, LANES):
                store(to + i * to_row + 4 * j, read(origin + i * row + itemsize * j, n - j), n - j)

    copy_rows = helper(variant(rows, name))

    def copy(to: int, to_row: int, origin: int, row: int, column: int, m: int, n: int) -> None:
        """The sizes that products pack are spelled out, so that their code needs no masks."""
        if column == itemsize and n == COLUMNS:
            copy_rows(to, to_row, origin, row, m, COLUMNS)
        elif column == itemsize and n == HEIGHT:
            copy_rows(to, to_row, origin, row, m, HEIGHT)
        elif column == itemsize:
            copy_rows(to, to_row, origin, row, m, n)
        elif row == itemsize:
            for outer in range(0, min(m, n), LANES):
                for inner in range(0, max(m, n), LANES):
                    i, j = (inner, outer) if m >= n else (outer, inner)
                    corner, origin_corner = to + i * to_row + 4 * j, origin + itemsize * i + j * column
                    if min(n - j, m - i) >= LANES:
                        transpose(corner, to_row, origin_corner, column, LANES, LANES)
                    else:
                        transpose(corner, to_row, origin_corner, column, n - j, m - i)
        else:
            for i in range(m):
                for j in range(n):
                    store(to + i * to_row + 4 * j, read(origin + i * row + j * column, 1), 1)

    return routine(variant(copy, name))


@functools.cache
def rounding_routine(dtype: torch.dtype) -> int:
    """The routine that rounds contiguous rows of float32 to this dtype.

    Its arguments: target, the target's row stride, source, its row stride, rows, columns.
    """
    name, itemsize = dtype_name(dtype), dtype.itemsize
    write = storer(name)

    def round_rows(to: int, to_row: int, origin: int, row: int, m: int, n: int) -> None:
        whole = n - n % LANES
        for i in range(m):
            target, source = to + i * to_row, origin + i * row
            for j in range(0, whole, LANES):
                write(target + itemsize * j, load(source + 4 * j, LANES), LANES)
            if whole < n:
                write(target + itemsize * whole, load(source + 4 * whole, n - whole), n - whole)

    return routine(variant(round_rows, name))
