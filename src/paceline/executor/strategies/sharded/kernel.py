"""The kernel of the "reduce" strategy: sum a stretch of all ranks' gradients, update, write every replica.

Gradients, replicas and each plane of optimizer state share one layout, so one offset finds a value in all.
A block stays in the core's first cache from its sum to its last copy.
"""

import functools
from typing import Any

import numpy as np
import torch

from paceline.jit.compile import helper, kernel, routine, variant
from paceline.jit.pointers import address_of, at, call, copy, scratch
from paceline.jit.team import parallel
from paceline.kernels.dtypes import FORMATS, dtype_name

GRAIN = 256 << 10  # The least bytes worth a thread.
_BLOCK_BYTES = 8 << 10
_MAX_RANKS = 1024

# The words of the job: what holds for all parameters. Marks are bytes, a row of them for each rank.
# RANK and RANKS count within the host. With more hosts, a gradient has been summed before it gets here.
RANK, RANKS, MARK_ROWS, START, GRADIENTS, GRADIENT_SPACING, VALUES, VALUE_SPACING, STATE, PLANE = range(10)
MARKS, MARK_SPACING, ROWS, ROW_COUNT, JOB_WORDS = range(10, 15)

# The words of a parameter's row. SOURCE says whether its gradient has been summed already, or is void.
OFFSET, NBYTES, ITEMSIZE, MARK, FOLD, RULE, SETTINGS, HAS_STATE, STEP, SOURCE, SQUARES, ROW_WORDS = range(12)
ALL_RANKS, OWN, NONE = range(3)


@functools.cache
def squares_routine(dtype: torch.dtype) -> int:
    """The address of `add_squares(total, address, count)`, which adds to the float64 at `total`."""
    stored, _, widen, _ = FORMATS[dtype]

    def sum_squares(address: int, count: int) -> float:
        values, total = at(address, stored), 0.0
        for i in range(count):
            value = np.float64(widen(values[i]))
            total += value * value
        return total

    summed = helper(variant(sum_squares, dtype_name(dtype)), fastmath={"reassoc"})

    def add_squares(total: int, address: int, count: int) -> None:
        at(total, np.float64)[0] += summed(address, count)

    return routine(variant(add_squares, dtype_name(dtype)))


@helper
def _row(job: Any, index: int) -> Any:
    return at(job[ROWS] + 8 * ROW_WORDS * index, np.int64)


@helper
def _gave(job: Any, row: Any, rank: int) -> bool:
    return at(job[MARKS], np.uint8)[rank * job[MARK_SPACING] + row[MARK]] != 0


@kernel
def choose_sources(job_address: int, source: int) -> None:
    """Give `source` to the parameters that have a gradient on any rank."""
    job = at(job_address, np.int64)
    for index in range(job[ROW_COUNT]):
        row = _row(job, index)
        row[SOURCE] = NONE
        for rank in range(job[MARK_ROWS]):
            if _gave(job, row, rank):
                row[SOURCE] = source


@kernel
def count_steps(job_address: int, steps_address: int) -> int:
    """Add a step for each parameter whose state will change. Return how many have any steps."""
    job, steps, started = at(job_address, np.int64), at(steps_address, np.float32), 0
    for index in range(job[ROW_COUNT]):
        row = _row(job, index)
        steps[index] += row[HAS_STATE] and row[SOURCE] != NONE
        row[STEP] = steps[index]
        started += steps[index] > 0
    return started


@parallel
def run(first_line: int, last_line: int, _work: int, job_address: int, squares: int) -> None:
    """Work on these 64-byte lines of this rank's slice.

    With `squares`, only sum the gradients into this rank's own, and leave their sum of squares in the
    float64 there that belongs to this range: the first pass of clipping.
    """
    job = at(job_address, np.int64)
    start, stop = job[START] + 64 * first_line, job[START] + 64 * last_line
    own_gradients = job[GRADIENTS] + job[RANK] * job[GRADIENT_SPACING]
    own_values = job[VALUES] + job[RANK] * job[VALUE_SPACING]
    block, target = scratch(_BLOCK_BYTES, np.uint8), scratch(1, np.int64)
    bases, sources = scratch(_MAX_RANKS, np.int64), scratch(_MAX_RANKS, np.int64)
    total = scratch(1, np.float64)
    total[0] = 0
    for index in range(job[ROW_COUNT]):
        row = _row(job, index)
        begin, end = max(start, row[OFFSET]), min(stop, row[OFFSET] + row[NBYTES])
        if begin >= end or row[SOURCE] == NONE:
            continue
        givers = 0
        for rank in range(job[RANKS]):
            if rank == job[RANK] if row[SOURCE] == OWN else _gave(job, row, rank):
                bases[givers] = job[GRADIENTS] + rank * job[GRADIENT_SPACING]
                givers += 1
        for offset in range(begin, end, _BLOCK_BYTES):
            nbytes = min(_BLOCK_BYTES, end - offset)
            count, gradient = nbytes // row[ITEMSIZE], bases[0] + offset
            if givers > 1 or (squares and bases[0] != own_gradients):
                gradient = own_gradients + offset if squares else address_of(block)
                target[0] = gradient
                for giver in range(givers):
                    sources[giver] = bases[giver] + offset
                call(row[FOLD], (address_of(target), 1, address_of(sources), givers, nbytes))
            if squares:
                call(row[SQUARES], (address_of(total), gradient, count))
                continue
            values = own_values + offset
            call(
                row[RULE],
                (values, gradient, job[STATE] + offset, job[PLANE], count, row[SETTINGS], row[STEP]),
            )
            for rank in range(job[RANKS]):
                if rank != job[RANK]:
                    copy(job[VALUES] + rank * job[VALUE_SPACING] + offset, values, nbytes)
    if squares:
        at(squares, np.float64)[64 * first_line // GRAIN] = total[0]
