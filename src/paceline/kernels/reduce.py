"""Elementwise reduction of several arrays into several others, in one pass over memory."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from paceline.jit.compile import helper, kernel, routine, variant
from paceline.jit.pointers import at, call, scratch
from paceline.kernels.dtypes import FORMATS, dtype_name

_BLOCK = 512

_COMBINE = {
    "sum": lambda a, b: a + b,
    "avg": lambda a, b: a + b,
    "product": lambda a, b: a * b,
    "min": lambda a, b: a if (a < b) | (a != a) else b,
    "max": lambda a, b: a if (a > b) | (a != a) else b,
    "band": lambda a, b: a & b,
    "bor": lambda a, b: a | b,
    "bxor": lambda a, b: a ^ b,
}


def fold(target: torch.Tensor, sources: Sequence[torch.Tensor], dtype: torch.dtype, op: str) -> None:
    """Reduce contiguous tensors of the target's size, whose bytes are read as `dtype`."""
    fold_at(target.data_ptr(), [source.data_ptr() for source in sources], target.nbytes, dtype, op)


def fold_at(target: int, sources: Sequence[int], nbytes: int, dtype: torch.dtype, op: str) -> None:
    table = np.array([target, *sources], np.int64)
    _fold(fold_routine(dtype, op), table.ctypes.data, len(sources), nbytes)


@kernel
def _fold(routine: int, table: int, source_count: int, nbytes: int) -> None:
    call(routine, (table, 1, table + 8, source_count, nbytes))


@functools.cache
def fold_routine(dtype: torch.dtype, op: str) -> int:
    """The address of `fold(targets, target_count, sources, source_count, nbytes)`.

    `targets` and `sources` are tables of addresses, and a target may be a source. Sources are combined in
    their order and rounded once, so that the same sources give the same bits anywhere.
    """
    stored, wide, widen, narrow = FORMATS[dtype]
    itemsize, averages, is_float = dtype.itemsize, op == "avg", dtype.is_floating_point
    if averages and not is_float:
        wide = np.int64 if dtype.is_signed else np.uint64
    combine = helper(variant(_COMBINE[op], op))

    def fold(targets: int, target_count: int, sources: int, source_count: int, nbytes: int) -> None:
        given, wanted = at(sources, np.int64), at(targets, np.int64)
        if (
            source_count == target_count == 2
            and given[0] == wanted[0]
            and given[1] == wanted[1]
            and not averages
        ):
            one, other = at(given[0], stored), at(given[1], stored)
            for i in range(nbytes // itemsize):
                one[i] = other[i] = narrow(wide(combine(wide(widen(one[i])), wide(widen(other[i])))))
            return
        # A block on the stack aliases nothing, so that every loop vectorises although targets are sources.
        total: Any = scratch(_BLOCK, wide)
        for offset in range(0, nbytes, _BLOCK * itemsize):
            count = min(_BLOCK, (nbytes - offset) // itemsize)
            first = at(given[0] + offset, stored)
            if source_count == 1:
                for i in range(count):
                    total[i] = widen(first[i])
            else:
                second = at(given[1] + offset, stored)
                for i in range(count):
                    total[i] = combine(wide(widen(first[i])), wide(widen(second[i])))
            for index in range(2, source_count):
                source = at(given[index] + offset, stored)
                for i in range(count):
                    total[i] = combine(total[i], wide(widen(source[i])))
            if averages:
                divisor = wide(source_count)
                for i in range(count):
                    if is_float:
                        total[i] = total[i] / divisor
                    else:  # Towards zero, as in C.
                        total[i] = (total[i] + (divisor - wide(1)) * wide(total[i] < 0)) // divisor
            for index in range(target_count):
                target = at(wanted[index] + offset, stored)
                for i in range(count):
                    target[i] = narrow(total[i])

    return routine(variant(fold, dtype_name(dtype), op))
