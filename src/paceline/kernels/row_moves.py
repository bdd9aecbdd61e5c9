"""Gathering and summing rows. Indices are contiguous int64 arrays that the caller has checked."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.jit.compile import helper, kernel, variant
from paceline.jit.pointers import at, copy
from paceline.jit.team import parallel
from paceline.jit.vectors import prefetch
from paceline.kernels.ids import unique
from paceline.kernels.numbers import dtype_name

AHEAD = 12  # Rows are fetched this many entries early.
GRAIN = 4096


@helper
def fetch_row(address: int, nbytes: int) -> None:
    for line in range(0, min(nbytes, 512), 64):
        prefetch(address + line)


def take_rows(target: int, source: int, stride: int, nbytes: int, indices: np.ndarray) -> None:
    """Copy `nbytes` from `source + index * stride` for each index, one after another, to `target`."""
    _take(len(indices), GRAIN, 0, target, source, stride, nbytes, indices.ctypes.data)


@parallel
def _take(
    start: int, stop: int, _work: int, target: int, source: int, stride: int, nbytes: int, indices: int
) -> None:
    index = at(indices, np.int64)
    for i in range(start, stop):
        fetch_row(source + index[min(i + AHEAD, stop - 1)] * stride, nbytes)
        copy(target + i * nbytes, source + index[i] * stride, nbytes)


def merge_repeats(ids: np.ndarray, rows: Tensor) -> tuple[np.ndarray, Tensor]:
    """Distinct ids, with the sum of each one's contiguous rows."""
    distinct, places = unique(ids)
    return (ids, rows) if len(distinct) == len(ids) else (distinct, sum_rows(rows, places, len(distinct)))


def sum_rows(
    rows: Tensor,
    targets: np.ndarray,
    count: int,
    sources: np.ndarray | None = None,
    scales: Tensor | None = None,
) -> Tensor:
    """`count` rows, of which row `targets[i]` has had `scales[i] * rows[sources[i]]` added, in order."""
    if rows.dtype not in (torch.float32, torch.float64):
        if rows.is_floating_point():
            return sum_rows(rows.float(), targets, count, sources, scales).to(rows.dtype)
        return rows.new_zeros(count, *rows.shape[1:]).index_add_(0, torch.from_numpy(targets), rows)
    sums, is_begun = rows.new_empty(count, *rows.shape[1:]), np.zeros(count, np.bool_)
    extras = 0 if sources is None else sources.ctypes.data, 0 if scales is None else scales.data_ptr()
    _summer(rows.dtype)(sums.data_ptr(), rows.data_ptr(), rows.shape[1:].numel(), targets, is_begun, *extras)
    return sums


@functools.cache
def _summer(dtype: torch.dtype) -> Callable[..., None]:
    real, itemsize = getattr(np, dtype_name(dtype)), dtype.itemsize

    def add(sums: int, rows: int, width: int, targets: Any, is_begun: Any, sources: int, scales: int) -> None:
        nbytes, last = width * itemsize, len(targets) - 1
        for i in range(len(targets)):
            ahead = min(i + AHEAD, last)
            fetch_row(sums + targets[ahead] * nbytes, nbytes)
            if sources:
                fetch_row(rows + at(sources, np.int64)[ahead] * nbytes, nbytes)
            row = at(rows + (at(sources, np.int64)[i] if sources else i) * nbytes, real)
            total, scale = at(sums + targets[i] * nbytes, real), at(scales, real)[i] if scales else real(1)
            if is_begun[targets[i]]:
                for k in range(width):
                    total[k] += scale * row[k]
            else:
                is_begun[targets[i]] = True
                for k in range(width):
                    total[k] = scale * row[k]
        for target in range(len(is_begun)):
            for k in range(0 if is_begun[target] else width):
                at(sums + target * nbytes, real)[k] = 0

    return kernel(variant(add, dtype_name(dtype)))
