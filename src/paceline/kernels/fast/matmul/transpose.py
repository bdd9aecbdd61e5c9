"""Transposing a square of `LANES` by `LANES` elements in vector registers."""

import functools
from typing import Any

from llvmlite import ir
from numba import types

from paceline.jit.emitter import Emitter, vector_intrinsic
from paceline.jit.target import LANES
from paceline.jit.vectors import LANE_BITS


@functools.cache
def transposer(dtype: str) -> Any:
    """Make `transpose(target, target_stride, source, source_stride, rows, columns)` for compiled code.

    It reads up to `LANES` rows of up to `LANES` elements of the named dtype, and writes their columns as rows
    of float32. Strides are in bytes, from row to row.
    """

    @vector_intrinsic(types.void, *[types.int64] * 6)
    def transpose(emit: Emitter, *arguments: ir.Value) -> None:
        target, target_stride, source, source_stride, rows, columns = arguments
        builder = emit.builder

        def row_address(start: ir.Value, stride: ir.Value, index: int, count: ir.Value) -> ir.Value:
            """A row past the end is given the last row's address, which saves a branch."""
            clamped = emit.minimum(count.type(index), builder.sub(count, count.type(1)))
            return builder.add(start, builder.mul(stride, clamped))

        vectors = [
            emit.load(row_address(source, source_stride, row, rows), columns, dtype) for row in range(LANES)
        ]
        vectors = _emit_transpose(emit, vectors)
        for column in reversed(range(LANES)):  # Backwards, so that the true last row is written last.
            emit.store(row_address(target, target_stride, column, columns), vectors[column], rows)

    return transpose


def _emit_transpose(emit: Emitter, rows: list[ir.Value]) -> list[ir.Value]:
    """The columns of `LANES` vectors. The first two rounds shuffle within 128 bits, which is cheaper."""
    groups = range(0, LANES, 4)

    def within_groups(first: ir.Value, second: ir.Value, *picks: int) -> ir.Value:
        """Shuffle each group of four lanes alike. Picks 0 to 3 are of `first`, and 4 to 7 of `second`."""
        lanes = [group + pick % 4 + pick // 4 * LANES for group in groups for pick in picks]
        return emit.shuffle(first, second, lanes)

    columns = []
    for group in groups:  # Transpose each block of 4 by 4.
        a, b, c, d = rows[group : group + 4]
        for picks in ((0, 4, 1, 5), (2, 6, 3, 7)):
            upper = within_groups(a, b, *picks)
            lower = within_groups(c, d, *picks)
            columns += [within_groups(upper, lower, 0, 1, 4, 5), within_groups(upper, lower, 2, 3, 6, 7)]
    for bit in LANE_BITS[2:]:  # Swap ever larger blocks across the diagonal.
        low = [lane + LANES - bit if lane & bit else lane for lane in range(LANES)]
        columns = [
            emit.shuffle(columns[row & ~bit], columns[row | bit], [lane + (row & bit) for lane in low])
            for row in range(LANES)
        ]
    return columns
