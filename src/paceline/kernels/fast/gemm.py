"""The float32 matrix product that the other kernels build on, for CPUs with 32 registers of 512 bits.

Unlike oneDNN's it generates no code for a new shape, and compiled code can call it. Strides are in bytes.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from paceline.jit.compile import helper, kernel
from paceline.jit.pointers import at
from paceline.jit.vectors import FLOATS, LANES, Emitter, load, operation, store, transpose

# A tile of the result is held in registers, and a block of each factor in the second-level cache.
ROWS, COLUMNS = 6, 64
_HEIGHT, _DEPTH, _WIDTH = 48, 256, 256
WORKSPACE = 4 * _DEPTH * (_WIDTH + _HEIGHT)

Matrix = tuple[int, int, int]  # The address, and the strides between rows and between columns.
Rows = tuple[int, int]  # The address and the stride of contiguous rows.


def _emit_tile(emit: Emitter, vectors: int, *arguments: Any) -> None:
    c, c_row, start, start_row, a, a_row, a_step, b, ahead, ahead_step, rows, columns, depth, alpha = (
        arguments
    )
    builder, index = emit.builder, rows.type

    def offset(address: Any, step: Any, count: Any) -> Any:
        return builder.add(address, builder.mul(step, count))

    def parts(address: Any) -> list[Any]:
        return [builder.gep(emit.pointer(address), [index(part)]) for part in range(vectors)]

    masks = [None] * (vectors - 1) + [emit.mask(builder.sub(columns, index(LANES * (vectors - 1))))]
    lines = [emit.least(index(row), builder.sub(rows, index(1))) for row in range(ROWS)]
    sums = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in masks] for _ in lines]
    for line in lines:
        for pointer in parts(offset(c, c_row, line)):
            emit.prefetch(pointer)
    with cgutils.for_range(builder, depth) as loop:
        right = list(map(emit.load, parts(offset(b, index(4 * COLUMNS), loop.index)), masks))
        emit.prefetch(emit.pointer(offset(ahead, ahead_step, loop.index)))
        for line, cells in zip(lines, sums, strict=True):
            element = emit.pointer(offset(offset(a, a_row, line), a_step, loop.index), ir.FloatType())
            left = emit.splat(builder.load(element))
            for value, cell in zip(right, cells, strict=True):
                builder.store(emit.fma(left, value, builder.load(cell)), cell)
    with builder.if_else(builder.icmp_signed("!=", start, index(0))) as branches:
        for branch, adds in zip(branches, (True, False), strict=True):
            with branch:
                for row, cells in enumerate(sums):
                    with builder.if_then(builder.icmp_signed("<", index(row), rows), likely=True):
                        sources = parts(offset(start, start_row, index(row)))
                        targets = parts(offset(c, c_row, index(row)))
                        for cell, source, target, mask in zip(cells, sources, targets, masks, strict=True):
                            old = emit.load(source, mask) if adds else FLOATS(None)
                            emit.store(target, emit.fma(builder.load(cell), emit.splat(alpha), old), mask)


@operation(types.void, *[types.int64] * 13, types.float32)
def _tile(emit: Emitter, *arguments: Any) -> None:
    """Multiply up to ROWS rows by a packed panel, and meanwhile fetch the memory at `ahead`."""
    builder, columns = emit.builder, arguments[11]
    needed = builder.udiv(builder.add(columns, columns.type(LANES - 1)), columns.type(LANES))
    for vectors in range(1, COLUMNS // LANES + 1):
        with builder.if_then(builder.icmp_signed("==", needed, needed.type(vectors))):
            _emit_tile(emit, vectors, *arguments)


@helper
def pitch_of(columns: int) -> int:
    """A stride for rows of scratch memory: an odd number of cache lines spreads a column over all sets."""
    return 4 * LANES * ((columns + LANES - 1) // LANES | 1)


@helper
def _copy_rows(target: Rows, source: Matrix, m: int, n: int) -> None:
    for i in range(m):
        for j in range(0, n, LANES):
            store(target[0] + i * target[1] + 4 * j, load(source[0] + i * source[1] + 4 * j, n - j), n - j)


@kernel
def copy_matrix(target: Rows, source: Matrix, m: int, n: int) -> None:
    """Copy an m by n matrix. The usual sizes are spelled out, so that their code needs no masks."""
    (to, to_row), (origin, row, column) = target, source
    if column == 4 and n == COLUMNS:
        _copy_rows(target, source, m, COLUMNS)
    elif column == 4 and n == _HEIGHT:
        _copy_rows(target, source, m, _HEIGHT)
    elif column == 4:
        _copy_rows(target, source, m, n)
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


@kernel
def gemm(work: int, c: Rows, a: Matrix, b: Matrix, m: int, n: int, k: int, alpha: float, start: Rows) -> None:
    """c = alpha * a @ b + start, for k > 0. `start` may be null, or c itself, or one row with stride 0."""
    packed_a = work + 4 * _DEPTH * _WIDTH
    for j in range(0, n, _WIDTH):
        width = min(_WIDTH, n - j)
        for p in range(0, k, _DEPTH):
            depth = min(_DEPTH, k - p)
            right = b[0] + p * b[1] + j * b[2]
            for q in range(0, width, COLUMNS):
                copy_matrix(
                    (work + 4 * q * depth, 4 * COLUMNS),
                    (right + q * b[2], b[1], b[2]),
                    depth,
                    min(COLUMNS, width - q),
                )
            next_right = right + _DEPTH * b[1] if p + _DEPTH < k else b[0] + (j + _WIDTH) * b[2]
            more = p + _DEPTH < k or j + _WIDTH < n
            lines = _WIDTH // LANES if more else 0
            tiles_left = (m + ROWS - 1) // ROWS * ((width + COLUMNS - 1) // COLUMNS)
            begin, begin_row = c if p else start
            for top in range(0, m, _HEIGHT):
                height = min(_HEIGHT, m - top)
                left, row, step = a[0] + top * a[1] + p * a[2], a[1], a[2]
                next_left = left + _HEIGHT * row if top + _HEIGHT < m else a[0] + (p + _DEPTH) * a[2]
                left_lines = 0
                if step != 4:
                    copy_matrix((packed_a, 4 * _HEIGHT), (left, step, row), depth, height)
                    left, row, step, left_lines = packed_a, 4, 4 * _HEIGHT, _HEIGHT // LANES + 1
                for i in range(top, top + height, ROWS):
                    rows = left + (i - top) * row
                    for q in range(0, width, COLUMNS):
                        tiles_left -= 1
                        if left_lines:
                            left_lines -= 1
                            ahead, ahead_step = next_left + 64 * left_lines, a[2]
                        elif tiles_left < 2 * lines and tiles_left % 2:
                            ahead, ahead_step = (
                                next_right + 64 * (lines - 1 - tiles_left // 2),
                                max(b[1], b[2]),
                            )
                        else:
                            ahead, ahead_step = rows + (ROWS + q // COLUMNS % ROWS) * row, 4
                        _tile(
                            c[0] + i * c[1] + 4 * (j + q), c[1],
                            begin + i * begin_row + 4 * (j + q) if begin else 0, begin_row,
                            rows, row, step, work + 4 * q * depth, ahead, ahead_step,
                            min(ROWS, m - i), min(COLUMNS, width - q), depth, alpha,
                        )  # fmt: skip
