"""Gathering and summing rows. Indices are contiguous int64 arrays that the caller has checked."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.jit.buffers import address
from paceline.jit.compile import kernel, variant
from paceline.jit.pointers import at, copy
from paceline.jit.prefetch import ROWS_AHEAD, prefetch_row
from paceline.jit.team import parallel
from paceline.kernels.dtypes import FORMATS, dtype_name
from paceline.kernels.embedding.ids import unique
from paceline.values.memory import new_tensor

ROWS_GRAIN = 4096  # Rows that are worth a thread.

Part = tuple[np.ndarray, memoryview]  # One sender's sparse gradient: ids, and a contiguous row for each.


def take_rows(
    target: int, source: int, stride: int, nbytes: int, indices: np.ndarray, grain: int = ROWS_GRAIN
) -> None:
    """Gather rows: copy `nbytes` from `source + index * stride` for each index, back to back at `target`."""
    _take_rows(len(indices), grain, 0, target, source, stride, nbytes, indices.ctypes.data)


@parallel
def _take_rows(
    start: int, stop: int, _work: int, target: int, source: int, stride: int, nbytes: int, indices: int
) -> None:
    index = at(indices, np.int64)
    for i in range(start, stop):
        prefetch_row(source + index[min(i + ROWS_AHEAD, stop - 1)] * stride, nbytes)
        copy(target + i * nbytes, source + index[i] * stride, nbytes)


class MergedRows(NamedTuple):
    """A sparse gradient without repeated ids. Only the rows of ids that were repeated have been copied.

    Attributes:
        ids: The distinct ids.
        addresses: The address of each id's row: where it was given, or in `sums` if the id was repeated.
        sums: The memory of the summed rows. Keep it alive while `addresses` is in use.
    """

    ids: np.ndarray
    addresses: np.ndarray
    sums: Tensor | None


def merge_parts(
    parts: Sequence[Part], width: int, dtype: torch.dtype, may_repeat: bool = False
) -> MergedRows:
    """Sum the rows of each id over several sparse gradients, in order. The result points into `parts`.

    Args:
        parts: The gradients. There is at least one.
        width: The number of values in a row.
        dtype: float32 or float64.
        may_repeat: Whether an id may occur twice within one part.
    """
    row_bytes = width * dtype.itemsize
    addresses_by_part = []
    for ids, rows in parts:
        start = address(rows)
        addresses_by_part.append(np.arange(start, start + len(ids) * row_bytes, row_bytes))
    if len(parts) > 1:
        ids = np.concatenate([part_ids for part_ids, _ in parts])
        addresses = np.concatenate(addresses_by_part)
    else:
        (addresses,) = addresses_by_part
        if not may_repeat:
            return MergedRows(ids, addresses, None)
    distinct, inverse = unique(ids)
    repeats = len(ids) - len(distinct)
    if not repeats:
        return MergedRows(distinct, addresses, None)
    sums = new_tensor((min(len(distinct), repeats), width), dtype)
    merged = np.zeros(len(distinct), np.int64)
    _merge_kernel(dtype)(merged, inverse, addresses, width, sums.data_ptr())
    return MergedRows(distinct, merged, sums)


@functools.cache
def _merge_kernel(dtype: torch.dtype) -> Callable[..., None]:
    real = FORMATS[dtype].stored
    itemsize = dtype.itemsize

    def merge(merged: Any, inverse: Any, addresses: Any, width: int, sums: int) -> None:
        """Fill `merged` with the address of each distinct id's sum. Overwrites `inverse` and `addresses`."""
        nbytes = width * itemsize
        repeats = 0
        unused = sums
        # Note each id's first row, and list the later ones at the front of the two arrays, without a branch.
        for i in range(len(inverse)):
            index = inverse[i]
            row_address = addresses[i]
            is_repeat = merged[index] != 0
            merged[index] += row_address * (not is_repeat)
            inverse[repeats] = index
            addresses[repeats] = row_address
            repeats += is_repeat
        for i in range(repeats):
            ahead = min(i + ROWS_AHEAD, repeats - 1)
            so_far = merged[inverse[i]]
            row = at(addresses[i], real)
            prefetch_row(addresses[ahead], nbytes)
            prefetch_row(merged[inverse[ahead]], nbytes)
            if sums <= so_far < unused:
                for k in range(width):
                    at(so_far, real)[k] += row[k]
            else:  # The id's first repeat. Its first row is the caller's, so the sum gets a new one.
                for k in range(width):
                    at(unused, real)[k] = at(so_far, real)[k] + row[k]
                merged[inverse[i]] = unused
                unused += nbytes

    return kernel(variant(merge, dtype_name(dtype)))


def merge_repeats(ids: np.ndarray, rows: Tensor) -> tuple[np.ndarray, Tensor]:
    """Coalesce a sparse gradient: its distinct ids, and the sum of each one's contiguous rows."""
    distinct, inverse = unique(ids)
    if len(distinct) == len(ids):
        return ids, rows
    return distinct, sum_rows(rows, inverse, len(distinct))


def sum_rows(
    rows: Tensor,
    targets: np.ndarray,
    count: int,
    sources: np.ndarray | None = None,
    scales: Tensor | None = None,
) -> Tensor:
    """Scatter-add rows into zeros: `result[targets[i]] += scales[i] * rows[sources[i]]` for each i in order.

    Args:
        rows: Each row is contiguous, and there may be gaps between them.
        targets: For each term, the row of the result that it is added to.
        count: The number of rows in the result.
        sources: For each term, its row in `rows`. By default i. Only for floating-point rows.
        scales: For each term, a factor of the rows' `working_dtype`. By default 1. Likewise.
    """
    if rows.dtype not in (torch.float32, torch.float64):
        if rows.is_floating_point():
            return sum_rows(rows.float(), targets, count, sources, scales).to(rows.dtype)
        return rows.new_zeros(count, *rows.shape[1:]).index_add_(0, torch.from_numpy(targets), rows)
    row_shape = rows.shape[1:]
    sums = new_tensor((count, *row_shape), rows.dtype)
    _sum_kernel(rows.dtype)(
        sums.data_ptr(),
        rows.data_ptr(),
        rows.stride(0) * rows.itemsize,
        row_shape.numel(),
        targets,
        np.zeros(count, np.bool_),
        0 if sources is None else sources.ctypes.data,
        0 if scales is None else scales.data_ptr(),
    )
    return sums


@functools.cache
def _sum_kernel(dtype: torch.dtype) -> Callable[..., None]:
    real = FORMATS[dtype].stored
    itemsize = dtype.itemsize

    def scatter_add(
        sums: int, rows: int, stride: int, width: int, targets: Any, has_term: Any, sources: int, scales: int
    ) -> None:
        """A row's first term is assigned, so only the rows that get none are ever zeroed."""
        nbytes = width * itemsize
        last = len(targets) - 1
        for i in range(len(targets)):
            ahead = min(i + ROWS_AHEAD, last)
            prefetch_row(sums + targets[ahead] * nbytes, nbytes)
            prefetch_row(rows + (at(sources, np.int64)[ahead] if sources else ahead) * stride, nbytes)
            row = at(rows + (at(sources, np.int64)[i] if sources else i) * stride, real)
            total = at(sums + targets[i] * nbytes, real)
            scale = at(scales, real)[i] if scales else real(1)
            if has_term[targets[i]]:
                for k in range(width):
                    total[k] += scale * row[k]
            else:
                has_term[targets[i]] = True
                for k in range(width):
                    total[k] = scale * row[k]
        for target in range(len(has_term)):
            if not has_term[target]:
                for k in range(width):
                    at(sums + target * nbytes, real)[k] = 0

    return kernel(variant(scatter_add, dtype_name(dtype)))
