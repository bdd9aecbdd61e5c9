"""The float32 matrix product that the other kernels build on, for CPUs with 32 registers of 512 bits.

Unlike oneDNN's it generates no code for a new shape, and compiled code can call it. Strides are in bytes.
"""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from paceline.jit.compile import helper, routine
from paceline.jit.pointers import call
from paceline.jit.vectors import FLOATS, LANES, Emitter, operation
from paceline.kernels.fast.matrix_copy import copy_routine

# A tile of the result is held in registers, and a block of each factor in the second-level cache.
ROWS, COLUMNS = 6, 64
_HEIGHT, _DEPTH, _WIDTH = 48, 256, 256
WORKSPACE = 4 * _DEPTH * (_WIDTH + _HEIGHT)

Matrix = tuple[int, int, int]  # The address, and the strides between rows and between columns.
Rows = tuple[int, int]  # The address and the stride of contiguous rows.
Engine = tuple[tuple[int, int], int]  # `gemm_routines()`, and the address of WORKSPACE bytes.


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


def _gemm(
    copy: int, work: int, c: int, c_row: int, start: int, start_row: int,
    a: int, a_row: int, a_column: int, b: int, b_row: int, b_column: int,
    m: int, n: int, k: int, alpha_bits: int,
) -> None:  # fmt: skip
    alpha, packed_a = np.int32(alpha_bits).view(np.float32), work + 4 * _DEPTH * _WIDTH
    for j in range(0, n, _WIDTH):
        width = min(_WIDTH, n - j)
        for p in range(0, k, _DEPTH):
            depth, right = min(_DEPTH, k - p), b + p * b_row + j * b_column
            for q in range(0, width, COLUMNS):
                panel, columns = work + 4 * q * depth, min(COLUMNS, width - q)
                call(copy, (panel, 4 * COLUMNS, right + q * b_column, b_row, b_column, depth, columns))
            # Each tile fetches a column of cache lines: the first ones of a's next block, the last of b's.
            next_right = right + _DEPTH * b_row if p + _DEPTH < k else b + (j + _WIDTH) * b_column
            right_lines = _WIDTH // LANES if p + _DEPTH < k or j + _WIDTH < n else 0
            tiles_left = (m + ROWS - 1) // ROWS * ((width + COLUMNS - 1) // COLUMNS)
            begin, begin_row = (c, c_row) if p else (start, start_row)
            for top in range(0, m, _HEIGHT):
                height, left_lines = min(_HEIGHT, m - top), 0
                left, row, step = a + top * a_row + p * a_column, a_row, a_column
                next_left = left + _HEIGHT * row if top + _HEIGHT < m else a + (p + _DEPTH) * step
                if step != 4:
                    call(copy, (packed_a, 4 * _HEIGHT, left, step, row, depth, height))
                    left, row, step, left_lines = packed_a, 4, 4 * _HEIGHT, _HEIGHT // LANES + 1
                for i in range(top, top + height, ROWS):
                    rows = left + (i - top) * row
                    for q in range(0, width, COLUMNS):
                        tiles_left -= 1
                        if left_lines:
                            left_lines -= 1
                            ahead, ahead_step = next_left + 64 * left_lines, a_column
                        elif tiles_left < 2 * right_lines and tiles_left % 2:
                            ahead = next_right + 64 * (right_lines - 1 - tiles_left // 2)
                            ahead_step = max(b_row, b_column)
                        else:
                            ahead, ahead_step = rows + (ROWS + q // COLUMNS % ROWS) * row, 4
                        _tile(
                            c + i * c_row + 4 * (j + q), c_row,
                            begin + i * begin_row + 4 * (j + q) if begin else 0, begin_row,
                            rows, row, step, work + 4 * q * depth, ahead, ahead_step,
                            min(ROWS, m - i), min(COLUMNS, width - q), depth, alpha,
                        )  # fmt: skip


@functools.cache
def gemm_routines() -> tuple[int, int]:
    """Called by address, the product is compiled once, and not again for each kernel that uses it."""
    return routine(_gemm), copy_routine()


@helper
def gemm(
    engine: Engine, c: Rows, a: Matrix, b: Matrix, m: int, n: int, k: int, alpha: float, start: Rows
) -> None:
    """c = alpha * a @ b + start, for k > 0. `start` may be null, or c itself, or one row with stride 0."""
    (product, copy), work = engine
    call(product, (copy, work, *c, *start, *a, *b, m, n, k, np.float32(alpha).view(np.int32)))
