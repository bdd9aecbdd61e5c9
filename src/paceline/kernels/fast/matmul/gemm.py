"""The blocked matrix product on one thread, which the other kernels build on. It always sums in float32.

It follows Goto's scheme: a block of `b` is packed into panels of `TILE_COLUMNS`, and a micro-kernel keeps a
tile of the result in registers while it runs down one panel. Unlike oneDNN's product it generates no code for
a new shape, and compiled code can call it. Strides are in bytes: `a_row` is the stride between the rows of
`a`, and `a_column` that between its columns.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from paceline.jit.compile import helper, routine
from paceline.jit.emitter import FLOATS, Emitter, vector_intrinsic
from paceline.jit.pointers import call
from paceline.jit.target import CACHE_LINE, LANES
from paceline.kernels.fast.matmul.blocking import BLOCK_K, BLOCK_M, BLOCK_N, TILE_COLUMNS, TILE_ROWS
from paceline.kernels.fast.matmul.packing import copy_routine, rounding_routine

# The workspace holds a packed block of `b`, then one of `a`, then for 16-bit results their float32 sums.
_PACKED_B_BYTES = 4 * BLOCK_K * BLOCK_N
_PACKED_A_STRIDE = 4 * BLOCK_K + CACHE_LINE
_SUMS_STRIDE = 4 * BLOCK_N + CACHE_LINE
WORKSPACE = _PACKED_B_BYTES + BLOCK_M * _PACKED_A_STRIDE

Matrix = tuple[int, int, int]  # The address, and the strides between rows and between columns.
RowMajor = tuple[int, int]  # The address, and the stride between contiguous rows.
Routines = tuple[int, int, int]  # The addresses of the product, the packing and the rounding.
GemmContext = tuple[Routines, int]  # `gemm_routines(dtype)`, and the address of `workspace(dtype, m)` bytes.


@functools.cache
def gemm_routines(dtype: torch.dtype = torch.float32) -> Routines:
    """The routines that `gemm` calls. By address, they compile once, and not again for each of its users."""
    rounding = 0 if dtype is torch.float32 else rounding_routine(dtype)
    return _gemm_routine(), copy_routine(dtype), rounding


def workspace(dtype: torch.dtype, m: int) -> int:
    """The bytes of scratch memory that a product needs for a result of `m` rows."""
    return WORKSPACE if dtype is torch.float32 else WORKSPACE + m * _SUMS_STRIDE


@helper
def gemm(
    context: GemmContext,
    c: RowMajor,
    a: Matrix,
    b: Matrix,
    m: int,
    n: int,
    k: int,
    alpha: float,
    addend: RowMajor,
) -> None:
    """Compute `c = alpha * a @ b + addend` from compiled code, where `a` is m x k, `b` is k x n, and k > 0.

    `addend` is float32. It may be `c` itself, one row with the stride 0, or absent, with the address 0.
    """
    (product, pack, round_rows), work = context
    alpha_bits = np.float32(alpha).view(np.int32)  # A routine takes only integers.
    call(product, (pack, round_rows, work, *c, *addend, *a, *b, m, n, k, alpha_bits))


def _gemm(
    pack: int, round_rows: int, work: int,
    c: int, c_row: int,
    addend: int, addend_row: int,
    a: int, a_row: int, a_column: int,
    b: int, b_row: int, b_column: int,
    m: int, n: int, k: int, alpha_bits: int,
) -> None:  # fmt: skip
    """The loops around the micro-kernel. `round_rows` is 0 for float32; any other dtype has 16 bits."""
    alpha = np.int32(alpha_bits).view(np.float32)
    packed_a = work + _PACKED_B_BYTES
    itemsize = 2 if round_rows else 4
    block_n = _balanced_block(n, BLOCK_N, TILE_COLUMNS)
    block_k = _balanced_block(k, BLOCK_K, 16)
    for j in range(0, n, block_n):
        width = min(block_n, n - j)
        for p in range(0, k, block_k):
            depth = min(block_k, k - p)
            b_block = b + p * b_row + j * b_column
            is_last = p + depth == k

            for q in range(0, width, TILE_COLUMNS):
                panel = work + 4 * q * depth
                columns = min(TILE_COLUMNS, width - q)
                if columns % LANES:
                    _clear_last_vectors(panel + 4 * (columns - columns % LANES), depth)
                call(pack, (panel, 4 * TILE_COLUMNS, b_block + q * b_column, b_row, b_column, depth, columns))

            # Each tile prefetches `depth` cache lines. The first tiles fetch the next block of `a`, and every
            # second one of the last tiles fetches the next block of `b`.
            next_b_block = b + (j + width) * b_column if is_last else b_block + depth * b_row
            b_lines = 0 if is_last and j + width == n else (itemsize * width + CACHE_LINE - 1) // CACHE_LINE
            tiles_left = (m + TILE_ROWS - 1) // TILE_ROWS * ((width + TILE_COLUMNS - 1) // TILE_COLUMNS)

            for top in range(0, m, BLOCK_M):
                height = min(BLOCK_M, m - top)
                a_lines = 0
                # `left` is the block of `a` as the tiles read it. Rows of float32 need no packing.
                left = a + top * a_row + p * a_column
                left_row = a_row
                left_column = a_column
                next_a_block = left + BLOCK_M * a_row if top + BLOCK_M < m else a + (p + depth) * a_column
                if a_column != itemsize:
                    call(pack, (packed_a, 4 * BLOCK_M, left, a_column, a_row, depth, height))
                    left = packed_a
                    left_row = 4
                    left_column = 4 * BLOCK_M
                    a_lines = itemsize * BLOCK_M // CACHE_LINE + 1
                elif round_rows:
                    call(pack, (packed_a, _PACKED_A_STRIDE, left, a_row, a_column, height, depth))
                    left = packed_a
                    left_row = _PACKED_A_STRIDE
                    left_column = 4

                # The tiles write `sums`, and add `initial` to them: the addend, or the earlier blocks' sums.
                result = c + top * c_row + itemsize * j
                sums = result
                sums_row = c_row
                if round_rows:
                    sums = work + WORKSPACE + (top * _SUMS_STRIDE if k > depth else 0)
                    sums_row = _SUMS_STRIDE
                initial = addend + top * addend_row + 4 * j if addend else 0
                initial_row = addend_row
                if p:
                    initial = sums
                    initial_row = sums_row

                for i in range(0, height, TILE_ROWS):
                    rows = left + i * left_row
                    for q in range(0, width, TILE_COLUMNS):
                        tiles_left -= 1
                        if a_lines:
                            a_lines -= 1
                            ahead = next_a_block + CACHE_LINE * a_lines
                            ahead_step = a_column
                        elif tiles_left < 2 * b_lines and tiles_left % 2:
                            ahead = next_b_block + CACHE_LINE * (b_lines - 1 - tiles_left // 2)
                            ahead_step = max(b_row, b_column)
                        else:  # One of the rows of `a` that are needed next.
                            distance = BLOCK_M if round_rows else TILE_ROWS
                            row_ahead = top + i + distance + q // TILE_COLUMNS % TILE_ROWS
                            ahead = a + row_ahead * a_row + p * a_column
                            ahead_step = itemsize
                        _micro_kernel(
                            sums + i * sums_row + 4 * q, sums_row,
                            initial + i * initial_row + 4 * q if initial else 0, initial_row,
                            rows, left_row, left_column,
                            work + 4 * q * depth,
                            ahead, ahead_step,
                            min(TILE_ROWS, height - i), min(TILE_COLUMNS, width - q), depth, alpha,
                        )  # fmt: skip
                if round_rows and is_last:
                    call(round_rows, (result, c_row, sums, sums_row, height, width))


_gemm_routine = functools.cache(functools.partial(routine, _gemm))


@helper
def _balanced_block(length: int, limit: int, unit: int) -> int:
    """The multiple of `unit` that cuts `length` into the fewest nearly equal blocks of at most `limit`."""
    blocks = (length + limit - 1) // limit
    return (length + blocks * unit - 1) // (blocks * unit) * unit


@vector_intrinsic(types.void, types.int64, types.int64)
def _clear_last_vectors(emit: Emitter, address: ir.Value, depth: ir.Value) -> None:
    """Zero one vector in each row of a panel: stale lanes past the last column could be slow denormals."""
    builder = emit.builder
    with cgutils.for_range(builder, depth) as loop:
        emit.store(builder.add(address, builder.mul(loop.index, depth.type(4 * TILE_COLUMNS))), FLOATS(None))


class _Tile(NamedTuple):
    """The micro-kernel's arguments, for `c = alpha * a @ panel + addend` of `rows` x `columns`.

    At each of its `depth` steps it prefetches one cache line, from `ahead` on and `ahead_step` bytes apart.
    """

    c: ir.Value
    c_row: ir.Value
    addend: ir.Value
    addend_row: ir.Value
    a: ir.Value
    a_row: ir.Value
    a_column: ir.Value
    panel: ir.Value
    ahead: ir.Value
    ahead_step: ir.Value
    rows: ir.Value
    columns: ir.Value
    depth: ir.Value
    alpha: ir.Value


@vector_intrinsic(types.void, *[types.int64] * (len(_Tile._fields) - 1), types.float32)
def _micro_kernel(emit: Emitter, *arguments: ir.Value) -> None:
    """Compute one `_Tile`. There is an unrolled copy of the code for each number of vectors in a row."""
    tile = _Tile(*arguments)
    builder = emit.builder
    int64 = tile.columns.type
    needed = builder.udiv(builder.add(tile.columns, int64(LANES - 1)), int64(LANES))
    for vectors in range(1, TILE_COLUMNS // LANES + 1):
        with builder.if_then(builder.icmp_signed("==", needed, int64(vectors))):
            _TileEmitter(emit, tile, vectors).emit_tile()


class _TileEmitter:
    """Emits the micro-kernel for rows of `vectors` vectors. Its Python loops are unrolled in the result."""

    def __init__(self, emit: Emitter, tile: _Tile, vectors: int) -> None:
        self._emit = emit
        self._builder = builder = emit.builder
        self._tile = tile
        self._vectors = vectors
        self._int64 = int64 = tile.rows.type
        # The lanes in use in each vector of a row. Only the last may be partial.
        self._counts = [None] * (vectors - 1) + [builder.sub(tile.columns, int64(LANES * (vectors - 1)))]
        # A tile with fewer rows computes its last row again, which needs no branch.
        self._rows = [emit.minimum(int64(row), builder.sub(tile.rows, int64(1))) for row in range(TILE_ROWS)]
        self._accumulators = [
            [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(vectors)] for _ in self._rows
        ]

    def emit_tile(self) -> None:
        """Emit the whole micro-kernel."""
        builder = self._builder
        self._prefetch_result()
        with cgutils.for_range(builder, self._tile.depth) as loop:
            self._add_outer_product(loop.index)
        has_addend = builder.icmp_signed("!=", self._tile.addend, self._int64(0))
        with builder.if_else(has_addend) as (with_addend, without_addend):
            with with_addend:
                self._store_result(has_addend=True)
            with without_addend:
                self._store_result(has_addend=False)

    def _prefetch_result(self) -> None:
        vectors_per_line = CACHE_LINE // (4 * LANES)
        for row in self._rows:
            for address in self._row_vectors(self._tile.c, self._tile.c_row, row)[::vectors_per_line]:
                self._emit.prefetch(self._emit.pointer(address))

    def _add_outer_product(self, step: ir.Value) -> None:
        """Add column `step` of `a` times row `step` of the panel to the accumulators."""
        emit = self._emit
        builder = self._builder
        tile = self._tile
        panel_row = list(map(emit.load, self._row_vectors(tile.panel, self._int64(4 * TILE_COLUMNS), step)))
        emit.prefetch(emit.pointer(self._offset(tile.ahead, tile.ahead_step, step)))
        for row, accumulators in zip(self._rows, self._accumulators, strict=True):
            element = self._offset(self._offset(tile.a, tile.a_row, row), tile.a_column, step)
            left = emit.splat(builder.load(emit.pointer(element, ir.FloatType())))
            for right, accumulator in zip(panel_row, accumulators, strict=True):
                builder.store(emit.fma(left, right, builder.load(accumulator)), accumulator)

    def _store_result(self, has_addend: bool) -> None:
        emit = self._emit
        builder = self._builder
        tile = self._tile
        for number, accumulators in enumerate(self._accumulators):
            row = self._int64(number)
            with builder.if_then(builder.icmp_signed("<", row, tile.rows), likely=True):
                sources = self._row_vectors(tile.addend, tile.addend_row, row)
                targets = self._row_vectors(tile.c, tile.c_row, row)
                for index, count in enumerate(self._counts):
                    addend = emit.load(sources[index], count) if has_addend else FLOATS(None)
                    value = emit.fma(builder.load(accumulators[index]), emit.splat(tile.alpha), addend)
                    emit.store(targets[index], value, count)

    def _row_vectors(self, matrix: ir.Value, stride: ir.Value, row: ir.Value) -> list[ir.Value]:
        """The address of each vector in one row of a matrix."""
        start = self._offset(matrix, stride, row)
        return [self._builder.add(start, self._int64(4 * LANES * index)) for index in range(self._vectors)]

    def _offset(self, address: ir.Value, stride: ir.Value, count: ir.Value) -> ir.Value:
        return self._builder.add(address, self._builder.mul(stride, count))
