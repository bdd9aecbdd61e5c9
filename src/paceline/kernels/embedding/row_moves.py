"""Gathering and summing rows. Indices are contiguous int64 arrays that the caller has checked."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.jit.buffers import address
from paceline.jit.compile import helper, kernel, variant
from paceline.jit.pointers import at, copy
from paceline.jit.team import parallel
from paceline.jit.vectors import prefetch_near
from paceline.kernels.dtypes import dtype_name
from paceline.kernels.embedding.ids import unique
from paceline.values.memory import new_tensor

AHEAD = 24  # Rows are fetched this many entries early.
GRAIN = 4096

Part = tuple[np.ndarray, memoryview]  # Ids, and a row for each.


@helper
def fetch_row(start: int, nbytes: int) -> None:
    for line in range(start & -64, start + min(nbytes, 1024), 64):
        prefetch_near(line)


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


class Merged(NamedTuple):
    """Distinct ids and the address of each one's row: where it was given, or in `sums` if it was repeated."""

    ids: np.ndarray
    addresses: np.ndarray
    sums: Tensor | None


def merge_parts(parts: Sequence[Part], width: int, dtype: torch.dtype, may_repeat: bool = False) -> Merged:
    """Sum each id's rows, in order. It is in a part once, unless it `may_repeat`. The parts stay in use."""
    nbytes, (ids, _) = width * dtype.itemsize, parts[0]
    each = [np.arange(start := address(rows), start + len(own) * nbytes, nbytes) for own, rows in parts]
    if len(parts) > 1:
        ids, each = np.concatenate([own for own, _ in parts]), [np.concatenate(each)]
    elif not may_repeat:
        return Merged(ids, each[0], None)
    ids, places = unique(ids)
    if len(ids) == len(places):
        return Merged(ids, each[0], None)
    sums = new_tensor((min(len(ids), len(places) - len(ids)), width), dtype)
    _merger(dtype)(addresses := np.zeros(len(ids), np.int64), places, each[0], width, sums.data_ptr())
    return Merged(ids, addresses, sums)


@functools.cache
def _merger(dtype: torch.dtype) -> Callable[..., None]:
    real, itemsize = getattr(np, dtype_name(dtype)), dtype.itemsize

    def merge(addresses: Any, places: Any, given: Any, width: int, sums: int) -> None:
        """It spoils `places` and `given`, to list the repeats in them."""
        nbytes, count, free = width * itemsize, 0, sums
        for i in range(len(places)):
            place, row = places[i], given[i]
            is_repeat = addresses[place] != 0
            addresses[place] += row * (not is_repeat)
            places[count], given[count] = place, row
            count += is_repeat
        for i in range(count):
            ahead, earlier, row = min(i + AHEAD, count - 1), addresses[places[i]], at(given[i], real)
            fetch_row(given[ahead], nbytes)
            fetch_row(addresses[places[ahead]], nbytes)
            if sums <= earlier < free:
                for k in range(width):
                    at(earlier, real)[k] += row[k]
            else:
                for k in range(width):
                    at(free, real)[k] = at(earlier, real)[k] + row[k]
                addresses[places[i]] = free
                free += nbytes

    return kernel(variant(merge, dtype_name(dtype)))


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
    """`count` rows, of which row `targets[i]` has had `scales[i] * rows[sources[i]]` added, in order.

    Each row is contiguous, and there may be gaps between them.
    """
    if rows.dtype not in (torch.float32, torch.float64):
        if rows.is_floating_point():
            return sum_rows(rows.float(), targets, count, sources, scales).to(rows.dtype)
        return rows.new_zeros(count, *rows.shape[1:]).index_add_(0, torch.from_numpy(targets), rows)
    sums, is_begun = new_tensor((count, *rows.shape[1:]), rows.dtype), np.zeros(count, np.bool_)
    extras = 0 if sources is None else sources.ctypes.data, 0 if scales is None else scales.data_ptr()
    given = rows.data_ptr(), rows.stride(0) * rows.itemsize, rows.shape[1:].numel()
    _summer(rows.dtype)(sums.data_ptr(), *given, targets, is_begun, *extras)
    return sums


@functools.cache
def _summer(dtype: torch.dtype) -> Callable[..., None]:
    real, itemsize = getattr(np, dtype_name(dtype)), dtype.itemsize

    def add(sums: int, rows: int, stride: int, width: int, targets: Any, *rest: Any) -> None:
        is_begun, sources, scales = rest
        nbytes, last = width * itemsize, len(targets) - 1
        for i in range(len(targets)):
            ahead = min(i + AHEAD, last)
            fetch_row(sums + targets[ahead] * nbytes, nbytes)
            fetch_row(rows + (at(sources, np.int64)[ahead] if sources else ahead) * stride, nbytes)
            row = at(rows + (at(sources, np.int64)[i] if sources else i) * stride, real)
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
