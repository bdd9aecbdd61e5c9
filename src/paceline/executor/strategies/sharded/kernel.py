"""The fused update's compiled loop: sum a block of all ranks' gradients, update it, write every replica.

Gradients, replicas and each buffer of optimizer state share one layout, so one offset finds a value in all.
A block stays in the core's L1 cache from its sum to its last copy.

The loop reads two int64 arrays, which `update.FusedUpdate` fills: a header, and a row for each parameter.
"""

import functools
from typing import Any

import numpy as np
import torch

from paceline.jit.compile import helper, kernel, routine, variant
from paceline.jit.pointers import address_of, at, call, copy, scratch
from paceline.jit.team import parallel
from paceline.kernels.dtypes import FORMATS, dtype_name

CACHE_LINE = 64
GRAIN = 256 << 10  # The least bytes worth a thread.
_BLOCK_BYTES = 8 << 10
_MAX_RANKS = 1024

# The words of the header. Each stride is the distance in bytes from one rank's part, or buffer, to the next.
LOCAL_RANK = 0  # Within the host. With more hosts, a gradient has been summed before it gets here.
LOCAL_SIZE = 1
GROUP_SIZE = 2
START = 3  # The offset of the slice to work on.
GRADIENTS = 4  # The address of the first local rank's buckets.
GRADIENT_STRIDE = 5
REPLICAS = 6
REPLICA_STRIDE = 7
STATE = 8
STATE_STRIDE = 9
FLAGS = 10  # The address of `StepMetadata.flags`.
FLAG_STRIDE = 11
ROWS = 12
ROW_COUNT = 13
HEADER_WORDS = 14

# The words of a parameter's row.
OFFSET = 0
NBYTES = 1
ITEMSIZE = 2
INDEX = 3  # In the layout, and so in each rank's flags.
SUM_ROUTINE = 4
UPDATE_ROUTINE = 5
SQUARES_ROUTINE = 6
SETTINGS = 7  # The address of its group's hyperparameters.
HAS_STATE = 8
STEP = 9
SOURCE = 10  # Where its joint gradient comes from: one of the next three.
ROW_WORDS = 11

ALL_RANKS = 0
OWN_SLOT = 1
NO_GRADIENT = 2


@functools.cache
def squares_routine(dtype: torch.dtype) -> int:
    """The address of `add_squares(total, address, count)`, which adds to the float64 at `total`."""
    stored, _, widen, _ = FORMATS[dtype]

    def sum_squares(address: int, count: int) -> float:
        values = at(address, stored)
        total = 0.0
        for i in range(count):
            value = np.float64(widen(values[i]))
            total += value * value
        return total

    summed = helper(variant(sum_squares, dtype_name(dtype)), fastmath={"reassoc"})

    def add_squares(total: int, address: int, count: int) -> None:
        at(total, np.float64)[0] += summed(address, count)

    return routine(variant(add_squares, dtype_name(dtype)))


@helper
def _row(header: Any, index: int) -> Any:
    return at(header[ROWS] + 8 * ROW_WORDS * index, np.int64)


@helper
def _has_gradient(header: Any, row: Any, rank: int) -> bool:
    return at(header[FLAGS], np.uint8)[rank * header[FLAG_STRIDE] + row[INDEX]] != 0


@helper
def _contributes(header: Any, row: Any, rank: int) -> bool:
    if row[SOURCE] == OWN_SLOT:
        return rank == header[LOCAL_RANK]
    return _has_gradient(header, row, rank)


@kernel
def choose_sources(header_address: int, source: int) -> None:
    """Give `source` to the parameters that have a gradient on any rank."""
    header = at(header_address, np.int64)
    for index in range(header[ROW_COUNT]):
        row = _row(header, index)
        row[SOURCE] = NO_GRADIENT
        for rank in range(header[GROUP_SIZE]):
            if _has_gradient(header, row, rank):
                row[SOURCE] = source


@kernel
def count_steps(header_address: int, steps_address: int) -> int:
    """Add a step for each parameter whose state will change. Return how many have any steps."""
    header = at(header_address, np.int64)
    steps = at(steps_address, np.float32)
    with_state = 0
    for index in range(header[ROW_COUNT]):
        row = _row(header, index)
        steps[index] += row[HAS_STATE] and row[SOURCE] != NO_GRADIENT
        row[STEP] = steps[index]
        with_state += steps[index] > 0
    return with_state


@parallel
def run(first_line: int, last_line: int, _work: int, header_address: int, squares: int) -> None:
    """Work on these cache lines of this rank's slice.

    With `squares`, only sum the gradients into this rank's own, and leave their sum of squares in the
    float64 there that belongs to this range: the first pass of clipping.
    """
    header = at(header_address, np.int64)
    start = header[START] + CACHE_LINE * first_line
    stop = header[START] + CACHE_LINE * last_line
    own_gradients = header[GRADIENTS] + header[LOCAL_RANK] * header[GRADIENT_STRIDE]
    own_replica = header[REPLICAS] + header[LOCAL_RANK] * header[REPLICA_STRIDE]
    block = scratch(_BLOCK_BYTES, np.uint8)
    target = scratch(1, np.int64)
    bases = scratch(_MAX_RANKS, np.int64)  # The buckets of each rank that contributes to a parameter.
    sources = scratch(_MAX_RANKS, np.int64)
    total = scratch(1, np.float64)
    total[0] = 0
    for index in range(header[ROW_COUNT]):
        row = _row(header, index)
        begin = max(start, row[OFFSET])
        end = min(stop, row[OFFSET] + row[NBYTES])
        if begin >= end or row[SOURCE] == NO_GRADIENT:
            continue
        contributors = 0
        for rank in range(header[LOCAL_SIZE]):
            if _contributes(header, row, rank):
                bases[contributors] = header[GRADIENTS] + rank * header[GRADIENT_STRIDE]
                contributors += 1
        for offset in range(begin, end, _BLOCK_BYTES):
            nbytes = min(_BLOCK_BYTES, end - offset)
            count = nbytes // row[ITEMSIZE]
            gradient = bases[0] + offset
            if contributors > 1 or (squares and bases[0] != own_gradients):
                gradient = own_gradients + offset if squares else address_of(block)
                target[0] = gradient
                for contributor in range(contributors):
                    sources[contributor] = bases[contributor] + offset
                call(row[SUM_ROUTINE], (address_of(target), 1, address_of(sources), contributors, nbytes))
            if squares:
                call(row[SQUARES_ROUTINE], (address_of(total), gradient, count))
                continue
            values = own_replica + offset
            state = header[STATE] + offset
            arguments = (values, gradient, state, header[STATE_STRIDE], count, row[SETTINGS], row[STEP])
            call(row[UPDATE_ROUTINE], arguments)
            for rank in range(header[LOCAL_SIZE]):
                if rank != header[LOCAL_RANK]:
                    copy(header[REPLICAS] + rank * header[REPLICA_STRIDE] + offset, values, nbytes)
    if squares:
        at(squares, np.float64)[CACHE_LINE * first_line // GRAIN] = total[0]
