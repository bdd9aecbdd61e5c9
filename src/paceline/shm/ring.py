"""A ring of bytes from one process to another.

Its control block holds two counters that only grow, a line apart: bytes written, and bytes read.
"""

import numpy as np

from paceline.jit.compile import helper
from paceline.jit.pointers import at, copy
from paceline.shm.atomics import load, swap
from paceline.shm.segment import LINE

WRITTEN, READ, CONTROL_BYTES = 0, LINE, 2 * LINE
_PIECE = 32 << 10  # The other end hears after each, so that both copy at once.


@helper
def move_piece(
    control: int, data: int, capacity: int, address: int, left: int, writes: bool, quantum: int
) -> int:
    """Copy some of `left` bytes into or out of the ring, padded there to `quantum`; return how many."""
    own = control + (WRITTEN if writes else READ)
    position = load(own)
    ready = capacity - (position - load(control + READ)) if writes else load(control + WRITTEN) - position
    offset = position % capacity
    nbytes = min(left, ready, capacity - offset, _PIECE)
    if nbytes <= 0:
        return 0
    if writes:
        copy(data + offset, address, nbytes)
    else:
        copy(address, data + offset, nbytes)
    swap(own, position + (nbytes + quantum - 1) // quantum * quantum)
    return nbytes


@helper
def enter_condition(table: int, index: int, control: int, capacity: int, writes: bool) -> None:
    """Enter into `wait`'s table the condition under which this end of a ring can go on."""
    pairs = at(table, np.int64)
    if writes:
        pairs[2 * index], pairs[2 * index + 1] = control + READ, load(control + WRITTEN) - capacity + 1
    else:
        pairs[2 * index], pairs[2 * index + 1] = control + WRITTEN, load(control + READ) + 1
