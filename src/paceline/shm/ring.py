"""A single-producer, single-consumer ring buffer of bytes in shared memory.

Its control block holds two counters that only grow, on separate cache lines: bytes written, and bytes read.
"""

import numpy as np

from paceline.jit.compile import helper
from paceline.jit.pointers import at, copy
from paceline.shm.atomics import load, swap
from paceline.shm.segment import LINE

# Offsets in the control block, and its size.
WRITTEN = 0
READ = LINE
CONTROL_BYTES = 2 * LINE

_MAX_PIECE_BYTES = 32 << 10  # The counter advances after each piece, so that both ends copy at once.


@helper
def move_piece(
    control: int, data: int, capacity: int, address: int, left: int, writes: bool, quantum: int
) -> int:
    """Copy one piece into or out of the ring, without waiting. Returns its size, which may be 0.

    Args:
        control: The address of the ring's control block.
        data: The address of the ring's `capacity` bytes.
        address: The caller's memory, of which `left` bytes remain to be copied.
        writes: Whether this is the producer.
        quantum: In the ring, a piece is padded to a multiple of this.
    """
    counter = control + (WRITTEN if writes else READ)
    position = load(counter)
    ready = capacity - (position - load(control + READ)) if writes else load(control + WRITTEN) - position
    offset = position % capacity
    nbytes = min(left, ready, capacity - offset, _MAX_PIECE_BYTES)
    if nbytes <= 0:
        return 0
    if writes:
        copy(data + offset, address, nbytes)
    else:
        copy(address, data + offset, nbytes)
    swap(counter, position + (nbytes + quantum - 1) // quantum * quantum)
    return nbytes


@helper
def enter_condition(conditions: int, index: int, control: int, capacity: int, writes: bool) -> None:
    """Store as `conditions[index]` what this end of a ring must `wait` for: some room, or some data."""
    pairs = at(conditions, np.int64)
    if writes:
        pairs[2 * index] = control + READ
        pairs[2 * index + 1] = load(control + WRITTEN) - capacity + 1
    else:
        pairs[2 * index] = control + WRITTEN
        pairs[2 * index + 1] = load(control + READ) + 1
