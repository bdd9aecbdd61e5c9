"""Copies a float32 matrix of any strides to one whose rows are contiguous. Strides are in bytes."""

import functools

import numpy as np

from paceline.jit.compile import helper, routine
from paceline.jit.pointers import at
from paceline.jit.vectors import LANES, load, store, transpose


@helper
def pitch_of(columns: int) -> int:
    """A stride for rows of scratch memory: an odd number of cache lines spreads a column over all sets."""
    return 4 * LANES * ((columns + LANES - 1) // LANES | 1)


@helper
def _copy_rows(to: int, to_row: int, origin: int, row: int, m: int, n: int) -> None:
    for i in range(m):
        for j in range(0, n, LANES):
            store(to + i * to_row + 4 * j, load(origin + i * row + 4 * j, n - j), n - j)


def _copy(to: int, to_row: int, origin: int, row: int, column: int, m: int, n: int) -> None:
    """The sizes that products pack are spelled out, so that their code needs no masks."""
    if column == 4 and n == 64:
        _copy_rows(to, to_row, origin, row, m, 64)
    elif column == 4 and n == 48:
        _copy_rows(to, to_row, origin, row, m, 48)
    elif column == 4:
        _copy_rows(to, to_row, origin, row, m, n)
    elif row == 4:
        for outer in range(0, min(m, n), LANES):
            for inner in range(0, max(m, n), LANES):
                i, j = (inner, outer) if m >= n else (outer, inner)
                corner, origin_corner = to + i * to_row + 4 * j, origin + 4 * i + j * column
                if min(n - j, m - i) >= LANES:
                    transpose(corner, to_row, origin_corner, column, LANES, LANES)
                else:
                    transpose(corner, to_row, origin_corner, column, n - j, m - i)
    else:
        for i in range(m):
            for j in range(n):
                at(to + i * to_row, np.float32)[j] = at(origin + i * row + j * column, np.float32)[0]


@functools.cache
def copy_routine() -> int:
    """For `call(address, (target, target's row stride, source, its row stride, its column stride, m, n))`."""
    return routine(_copy)
