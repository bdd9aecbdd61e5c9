"""The compiled side of send and recv: a stream of messages from one rank to another, in a ring of bytes.

A message is an envelope (tag, length, dtype) and its bytes, each padded to whole cache lines. A ring is given
by its first four arguments, which are the fields of `p2p._Ring`.
"""

import numpy as np

from paceline.jit.compile import helper, kernel
from paceline.jit.pointers import at
from paceline.shm.atomics import add, load, swap
from paceline.shm.ring import READ, WRITTEN, enter_condition, move_piece
from paceline.shm.wait import wait, wake

UNSENT = -1  # The progress of a message whose envelope is still to be written.
NO_MESSAGE = -1  # In place of a length.

_ENVELOPE_BYTES = 64
_TAG, _NBYTES, _DTYPE_CODE = range(3)  # The words of an envelope.


@helper
def _copy(control: int, data: int, capacity: int, futex: int, address: int, left: int, writes: bool) -> int:
    """Copy up to `left` bytes into or out of the ring, and return how many."""
    moved = 0
    while moved < left:
        nbytes = move_piece(control, data, capacity, address + moved, left - moved, writes, _ENVELOPE_BYTES)
        if nbytes == 0:
            break
        moved += nbytes
        wake(futex)
    return moved


@kernel
def write(
    control: int,
    data: int,
    capacity: int,
    futex: int,
    address: int,
    nbytes: int,
    done: int,
    tag: int,
    dtype_code: int,
) -> int:
    """Write what fits of the message at `address`, from byte `done` on, and return the new `done`."""
    if done == UNSENT:
        position = load(control + WRITTEN)
        if position - load(control + READ) == capacity:
            return UNSENT
        envelope = at(data + position % capacity, np.int64)
        envelope[_TAG] = tag
        envelope[_NBYTES] = nbytes
        envelope[_DTYPE_CODE] = dtype_code
        swap(control + WRITTEN, position + _ENVELOPE_BYTES)
        wake(futex)
        done = 0
    return done + _copy(control, data, capacity, futex, address + done, nbytes - done, True)


@kernel
def read_envelope(control: int, data: int, capacity: int, futex: int) -> tuple[int, int, int]:
    """Take the next envelope, and return its tag, length and dtype's code. The length may be NO_MESSAGE."""
    position = load(control + READ)
    if position == load(control + WRITTEN):
        return 0, NO_MESSAGE, 0
    envelope = at(data + position % capacity, np.int64)
    fields = (envelope[_TAG], envelope[_NBYTES], envelope[_DTYPE_CODE])
    swap(control + READ, position + _ENVELOPE_BYTES)
    wake(futex)
    return fields


@kernel
def read(control: int, data: int, capacity: int, futex: int, address: int, left: int) -> int:
    """Read up to `left` bytes of the current message to `address`, and return how many."""
    return _copy(control, data, capacity, futex, address, left, False)


@kernel
def watch(conditions: int, index: int, control: int, capacity: int, writes: bool) -> None:
    """Make `conditions[index]` hold once a ring has room for its writer, or data for its reader."""
    enter_condition(conditions, index, control, capacity, writes)


@kernel
def sleep(conditions: int, count: int, futex: int) -> bool:
    """Wait for one of `count` conditions, for 0.1 s at most, and return whether one holds."""
    return wait(conditions, count, futex)


@kernel
def notify(counter: int, futex: int) -> None:
    """Advance a counter, and wake whoever sleeps on it."""
    add(counter, 1)
    wake(futex)
