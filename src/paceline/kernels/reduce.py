"""Elementwise reduction of several arrays into several others, in one pass over memory."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from paceline.jit.compile import helper, kernel, routine, variant
from paceline.jit.pointers import at, call, scratch
from paceline.kernels.dtypes import FORMATS, dtype_name

_BLOCK = 512  # Elements that are reduced at a time, on the stack.

_OPERATIONS = {
    "sum": lambda a, b: a + b,
    "avg": lambda a, b: a + b,
    "product": lambda a, b: a * b,
    "min": lambda a, b: a if (a < b) | (a != a) else b,  # A NaN on either side is the result.
    "max": lambda a, b: a if (a > b) | (a != a) else b,
    "band": lambda a, b: a & b,
    "bor": lambda a, b: a | b,
    "bxor": lambda a, b: a ^ b,
}


def fold(target: torch.Tensor, sources: Sequence[torch.Tensor], dtype: torch.dtype, op: str) -> None:
    """Reduce `sources` into `target`. All are contiguous and of one size, and their bytes are `dtype`."""
    fold_at(target.data_ptr(), [source.data_ptr() for source in sources], target.nbytes, dtype, op)


def fold_at(target: int, sources: Sequence[int], nbytes: int, dtype: torch.dtype, op: str) -> None:
    """Reduce the `nbytes` at each address in `sources` into those at the address `target`."""
    addresses = np.array([target, *sources], np.int64)
    _fold(fold_routine(dtype, op), addresses.ctypes.data, len(sources), nbytes)


@kernel
def _fold(routine: int, addresses: int, source_count: int, nbytes: int) -> None:
    """`addresses` points to an int64 array: the target's address, and then those of the sources."""
    call(routine, (addresses, 1, addresses + 8, source_count, nbytes))


@functools.cache
def fold_routine(dtype: torch.dtype, op: str) -> int:
    """The address of the compiled reduction `fold(targets, target_count, sources, source_count, nbytes)`.

    `targets` and `sources` point to arrays of addresses. Each target gets the whole result, and may also be a
    source. Sources are combined in their order and rounded once, so they give the same bits on any rank.

    Args:
        dtype: That of the elements.
        op: The name of a `ReduceOp` in lower case, such as "sum".
    """
    stored, wide, widen, narrow = FORMATS[dtype]
    itemsize = dtype.itemsize
    averages = op == "avg"
    is_float = dtype.is_floating_point
    if averages and not is_float:
        wide = np.int64 if dtype.is_signed else np.uint64
    combine = helper(variant(_OPERATIONS[op], op))

    def fold(targets: int, target_count: int, sources: int, source_count: int, nbytes: int) -> None:
        inputs = at(sources, np.int64)
        outputs = at(targets, np.int64)
        if (
            source_count == target_count == 2
            and inputs[0] == outputs[0]
            and inputs[1] == outputs[1]
            and not averages
        ):  # An in-place all-reduce of two ranks needs no block.
            one = at(inputs[0], stored)
            other = at(inputs[1], stored)
            for i in range(nbytes // itemsize):
                one[i] = other[i] = narrow(wide(combine(wide(widen(one[i])), wide(widen(other[i])))))
            return
        # A block on the stack aliases nothing, so that every loop vectorises although targets are sources.
        total: Any = scratch(_BLOCK, wide)
        for offset in range(0, nbytes, _BLOCK * itemsize):
            count = min(_BLOCK, (nbytes - offset) // itemsize)
            first = at(inputs[0] + offset, stored)
            if source_count == 1:
                for i in range(count):
                    total[i] = widen(first[i])
            else:
                second = at(inputs[1] + offset, stored)
                for i in range(count):
                    total[i] = combine(wide(widen(first[i])), wide(widen(second[i])))
            for index in range(2, source_count):
                source = at(inputs[index] + offset, stored)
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
                target = at(outputs[index] + offset, stored)
                for i in range(count):
                    target[i] = narrow(total[i])

    return routine(variant(fold, dtype_name(dtype), op))
