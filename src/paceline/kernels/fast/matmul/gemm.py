"""The matrix product that the other kernels build on. It sums in float32, whatever the factors' dtype.

Unlike oneDNN's it generates no code for a new shape, and compiled code can call it. Strides are in bytes.
"""

import functools
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from paceline.jit.compile import helper, routine
from paceline.jit.emitter import FLOATS, Emitter, vector_intrinsic
from paceline.jit.pointers import call
from paceline.jit.target import CACHE_LINE, LANES
from paceline.kernels.fast.matmul.blocking import COLUMNS, DEPTH, HEIGHT, ROWS, WIDTH
from paceline.kernels.fast.matmul.packing import copy_routine, rounding_routine

_LEFT_PITCH = 4 * DEPTH + CACHE_LINE
_SUMS_PITCH = 4 * WIDTH + CACHE_LINE
WORKSPACE = 4 * DEPTH * WIDTH + HEIGHT * _LEFT_PITCH

Matrix = tuple[int, int, int]  # The address, and the strides between rows and between columns.
Rows = tuple[int, int]  # The address and the stride of contiguous rows.
Routines = tuple[int, int, int]
Engine = tuple[Routines, int]  # `gemm_routines(dtype)`, and the address of `workspace(dtype, m)` bytes.


def _emit_tile(emit: Emitter, vectors: int, *arguments: Any) -> None:
    c, c_row, start, start_row, a, a_row, a_step, b, ahead, ahead_step, rows, columns, depth, alpha = (
        arguments
    )
    builder, index = emit.builder, rows.type

    def offset(address: Any, step: Any, count: Any) -> Any:
        return builder.add(address, builder.mul(step, count))

    def parts(address: Any) -> list[Any]:
        return [builder.add(address, index(4 * LANES * part)) for part in range(vectors)]

    counts = [None] * (vectors - 1) + [builder.sub(columns, index(LANES * (vectors - 1)))]
    lines = [emit.minimum(index(row), builder.sub(rows, index(1))) for row in range(ROWS)]
    sums = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in counts] for _ in lines]
    for line in lines:
        for address in parts(offset(c, c_row, line))[:: CACHE_LINE // (4 * LANES)]:
            emit.prefetch(emit.pointer(address))
    with cgutils.for_range(builder, depth) as loop:
        right = list(map(emit.load, parts(offset(b, index(4 * COLUMNS), loop.index))))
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
                        for cell, source, target, count in zip(cells, sources, targets, counts, strict=True):
                            old = emit.load(source, count) if adds else FLOATS(None)
                            emit.store(target, emit.fma(builder.load(cell), emit.splat(alpha), old), count)


@vector_intrinsic(types.void, *[types.int64] * 13, types.float32)
def _tile(emit: Emitter, *arguments: Any) -> None:
    """Multiply up to ROWS rows by a packed panel, and meanwhile fetch the memory at `ahead`."""
    builder, columns = emit.builder, arguments[11]
    needed = builder.udiv(builder.add(columns, columns.type(LANES - 1)), columns.type(LANES))
    for vectors in range(1, COLUMNS // LANES + 1):
        with builder.if_then(builder.icmp_signed("==", needed, needed.type(vectors))):
            _emit_tile(emit, vectors, *arguments)


@vector_intrinsic(types.void, types.int64, types.int64)
def _clear_last_vectors(emit: Emitter, address: Any, depth: Any) -> None:
    """Zero one vector in each row of a panel: stale lanes past the last column could be slow denormals."""
    builder = emit.builder
    with cgutils.for_range(builder, depth) as loop:
        emit.store(builder.add(address, builder.mul(loop.index, depth.type(4 * COLUMNS))), FLOATS(None))


@helper
def _even_part(length: int, limit: int, unit: int) -> int:
    """The multiple of `unit` that cuts `length` into the fewest nearly equal parts of at most `limit`."""
    parts = (length + limit - 1) // limit
    return (length + parts * unit - 1) // (parts * unit) * unit


def _gemm(
    copy: int, round_rows: int, work: int, c: int, c_row: int, start: int, start_row: int,
    a: int, a_row: int, a_column: int, b: int, b_row: int, b_column: int,
    m: int, n: int, k: int, alpha_bits: int,
) -> None:  # fmt: skip
    alpha, packed_a = np.int32(alpha_bits).view(np.float32), work + 4 * DEPTH * WIDTH
    itemsize = 2 if round_rows else 4
    most_width, most_depth = _even_part(n, WIDTH, COLUMNS), _even_part(k, DEPTH, 16)
    for j in range(0, n, most_width):
        width = min(most_width, n - j)
        for p in range(0, k, most_depth):
            depth, right = min(most_depth, k - p), b + p * b_row + j * b_column
            is_last = p + depth == k
            for q in range(0, width, COLUMNS):
                panel, columns = work + 4 * q * depth, min(COLUMNS, width - q)
                if columns % LANES:
                    _clear_last_vectors(panel + 4 * (columns - columns % LANES), depth)
                call(copy, (panel, 4 * COLUMNS, right + q * b_column, b_row, b_column, depth, columns))
            # Each tile fetches `depth` cache lines: the first ones of a's next block, the last of b's.
            next_right = b + (j + width) * b_column if is_last else right + depth * b_row
            right_lines = (
                0 if is_last and j + width == n else (itemsize * width + CACHE_LINE - 1) // CACHE_LINE
            )
            tiles_left = (m + ROWS - 1) // ROWS * ((width + COLUMNS - 1) // COLUMNS)
            for top in range(0, m, HEIGHT):
                height, left_lines = min(HEIGHT, m - top), 0
                left, row, step = a + top * a_row + p * a_column, a_row, a_column
                next_left = left + HEIGHT * row if top + HEIGHT < m else a + (p + depth) * step
                if step != itemsize:
                    call(copy, (packed_a, 4 * HEIGHT, left, step, row, depth, height))
                    left, row, step, left_lines = packed_a, 4, 4 * HEIGHT, itemsize * HEIGHT // CACHE_LINE + 1
                elif round_rows:
                    call(copy, (packed_a, _LEFT_PITCH, left, row, step, height, depth))
                    left, row, step = packed_a, _LEFT_PITCH, 4
                result = c + top * c_row + itemsize * j
                sums, sums_row = result, c_row
                if round_rows:
                    sums, sums_row = work + WORKSPACE + (top * _SUMS_PITCH if k > depth else 0), _SUMS_PITCH
                begin, begin_row = (start + top * start_row + 4 * j if start else 0), start_row
                if p:
                    begin, begin_row = sums, sums_row
                for i in range(0, height, ROWS):
                    rows = left + i * row
                    for q in range(0, width, COLUMNS):
                        tiles_left -= 1
                        if left_lines:
                            left_lines -= 1
                            ahead, ahead_step = next_left + CACHE_LINE * left_lines, a_column
                        elif tiles_left < 2 * right_lines and tiles_left % 2:
                            ahead = next_right + CACHE_LINE * (right_lines - 1 - tiles_left // 2)
                            ahead_step = max(b_row, b_column)
                        else:
                            following = top + i + (HEIGHT if round_rows else ROWS) + q // COLUMNS % ROWS
                            ahead, ahead_step = a + following * a_row + p * a_column, itemsize
                        _tile(
                            sums + i * sums_row + 4 * q, sums_row,
                            begin + i * begin_row + 4 * q if begin else 0, begin_row,
                            rows, row, step, work + 4 * q * depth, ahead, ahead_step,
                            min(ROWS, height - i), min(COLUMNS, width - q), depth, alpha,
                        )  # fmt: skip
                if round_rows and is_last:
                    call(round_rows, (result, c_row, sums, sums_row, height, width))


_gemm_routine = functools.cache(functools.partial(routine, _gemm))


@functools.cache
def gemm_routines(dtype: torch.dtype = torch.float32) -> Routines:
    """Called by address, the product is compiled once, and not again for each kernel that uses it."""
    return _gemm_routine(), copy_routine(dtype), 0 if dtype is torch.float32 else rounding_routine(dtype)


def workspace(dtype: torch.dtype, m: int) -> int:
    """The bytes of scratch memory for a result of `m` rows. Half-width results are summed there."""
    return WORKSPACE if dtype is torch.float32 else WORKSPACE + m * _SUMS_PITCH


@helper
def gemm(
    engine: Engine, c: Rows, a: Matrix, b: Matrix, m: int, n: int, k: int, alpha: float, start: Rows
) -> None:
    """c = alpha * a @ b + start, for k > 0. `start` is float32: null, c itself, or one row with stride 0."""
    (product, copy, round_rows), work = engine
    call(product, (copy, round_rows, work, *c, *start, *a, *b, m, n, k, np.float32(alpha).view(np.int32)))
