"""The compiled side of send and recv: a stream of messages from one rank to another, in a ring of bytes.

A ring's control block holds two counters that only grow, a line apart: bytes written, and bytes read. A
message is an envelope (tag, length, dtype) and its bytes, each padded to whole cache lines.
"""

import numpy as np

from paceline.jit.compile import helper, kernel
from paceline.jit.pointers import at, copy
from paceline.shm.atomics import add, load, swap
from paceline.shm.segment import LINE
from paceline.shm.wait import ring, wait

WRITTEN, READ, CONTROL_BYTES = 0, LINE, 2 * LINE
ENVELOPE = 64
UNSENT = -1  # The progress of a message whose envelope is still to be written.
_PIECE = 32 << 10  # The other end hears after each, so that both copy at once.


@helper
def _stream(control: int, data: int, capacity: int, bell: int, address: int, left: int, writes: bool) -> int:
    """Copy up to `left` bytes into or out of the ring, and return how many."""
    own, moved = control + (WRITTEN if writes else READ), 0
    while moved < left:
        position = load(own)
        ready = capacity - (position - load(control + READ)) if writes else load(control + WRITTEN) - position
        offset = position % capacity
        nbytes = min(left - moved, ready, capacity - offset, _PIECE)
        if nbytes == 0:
            break
        if writes:
            copy(data + offset, address + moved, nbytes)
        else:
            copy(address + moved, data + offset, nbytes)
        moved += nbytes
        swap(own, position + (nbytes + ENVELOPE - 1) // ENVELOPE * ENVELOPE)
        ring(bell)
    return moved


@kernel
def write(
    control: int,
    data: int,
    capacity: int,
    bell: int,
    address: int,
    nbytes: int,
    done: int,
    tag: int,
    kind: int,
) -> int:
    """Write what fits of a message, from byte `done` on, and return the new `done`."""
    if done == UNSENT:
        position = load(control + WRITTEN)
        if position - load(control + READ) == capacity:
            return UNSENT
        envelope = at(data + position % capacity, np.int64)
        envelope[0], envelope[1], envelope[2] = tag, nbytes, kind
        swap(control + WRITTEN, position + ENVELOPE)
        ring(bell)
        done = 0
    return done + _stream(control, data, capacity, bell, address + done, nbytes - done, True)


@kernel
def open_next(control: int, data: int, capacity: int, bell: int) -> tuple[int, int, int]:
    """Take the next envelope: its tag, length and dtype. The length is -1 if there is none."""
    position = load(control + READ)
    if position == load(control + WRITTEN):
        return 0, -1, 0
    envelope = at(data + position % capacity, np.int64)
    tag, nbytes, kind = envelope[0], envelope[1], envelope[2]
    swap(control + READ, position + ENVELOPE)
    ring(bell)
    return tag, nbytes, kind


@kernel
def read(control: int, data: int, capacity: int, bell: int, address: int, left: int) -> int:
    return _stream(control, data, capacity, bell, address, left, False)


@kernel
def watch(table: int, index: int, control: int, capacity: int, writes: bool) -> None:
    """Enter into `wait`'s table the condition under which this end of a ring can go on."""
    pairs = at(table, np.int64)
    if writes:
        pairs[2 * index], pairs[2 * index + 1] = control + READ, load(control + WRITTEN) - capacity + 1
    else:
        pairs[2 * index], pairs[2 * index + 1] = control + WRITTEN, load(control + READ) + 1


@kernel
def sleep(table: int, count: int, bell: int) -> bool:
    return wait(table, count, bell)


@kernel
def nudge(counter: int, bell: int) -> None:
    add(counter, 1)
    ring(bell)
