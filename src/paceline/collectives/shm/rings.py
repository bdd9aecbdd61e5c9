"""The compiled side of send and recv: a stream of messages from one rank to another, in a ring of bytes.

A message is an envelope (tag, length, dtype) and its bytes, each padded to whole cache lines.
"""

import numpy as np

from paceline.jit.compile import helper, kernel
from paceline.jit.pointers import at
from paceline.shm.atomics import add, load, swap
from paceline.shm.ring import READ, WRITTEN, enter_condition, move_piece
from paceline.shm.wait import ring, wait

ENVELOPE = 64
UNSENT = -1  # The progress of a message whose envelope is still to be written.


@helper
def _stream(control: int, data: int, capacity: int, bell: int, address: int, left: int, writes: bool) -> int:
    """Copy up to `left` bytes into or out of the ring, and return how many."""
    moved = 0
    while moved < left:
        nbytes = move_piece(control, data, capacity, address + moved, left - moved, writes, ENVELOPE)
        if nbytes == 0:
            break
        moved += nbytes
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
    enter_condition(table, index, control, capacity, writes)


@kernel
def sleep(table: int, count: int, bell: int) -> bool:
    return wait(table, count, bell)


@kernel
def nudge(counter: int, bell: int) -> None:
    add(counter, 1)
    ring(bell)
