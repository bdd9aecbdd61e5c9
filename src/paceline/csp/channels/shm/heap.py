"""A shared channel's memory: records in linked lists, changed in transactions.

Each store under the lock first notes the old word in a log, and one store, which empties the log, commits.
Whoever inherits the lock from a killed process undoes the log. All links are offsets from `base`.
"""

import numpy as np

from paceline.jit.compile import helper
from paceline.jit.pointers import at
from paceline.shm.atomics import load, swap
from paceline.shm.libc import libc

# The first page. The lock lies at 0.
SIZE, TOP, CAPACITY, IS_CLOSED, DEAD, NEEDS_REPAIR, _IDLE_BYTES, _LOGGED = range(64, 128, 8)
# Lists. The first three hold seats, by role. HELD has all else that belongs to a call under way.
RECEIVERS, SENDERS, OFFERS, HELD, HOLDERS, QUEUE = range(128, 320, 32)
LIST_STEP = 32
SENDER_CORE = 384  # Where the last sender ran. It is only a hint, and is not logged.
_FREE, _LOG, HEAP = 512, 1024, 4096
FIRST_BYTES = 64 << 10

# A record, which a message's bytes follow. A list's own head has NEXT, PREVIOUS and COUNT.
NEXT, _PREVIOUS, _LIST, _ORDER, _KEPT, HOLDER, TOKEN, WAITER, STATE, MESSAGE, POKES, BELL = range(0, 96, 8)
COUNT = _LIST
RECORD = 128

_MAX_IDLE_BYTES, _LARGE, _PAGE, _MADV_REMOVE = 256 << 20, 256 << 10, 64 << 10, 9


@helper
def put(base: int, offset: int, value: int) -> None:
    logged = load(base + _LOGGED)
    entry = at(base + _LOG + 16 * logged, np.int64)
    entry[0], entry[1] = offset, load(base + offset)
    swap(base + _LOGGED, logged + 1)
    swap(base + offset, value)


@helper
def commit(base: int) -> None:
    swap(base + _LOGGED, 0)


@helper
def roll_back(base: int) -> None:
    for logged in range(load(base + _LOGGED) - 1, -1, -1):
        entry = at(base + _LOG + 16 * logged, np.int64)
        swap(base + entry[0], entry[1])
        swap(base + _LOGGED, logged)


@helper
def lay_out(base: int) -> None:
    swap(base + SIZE, FIRST_BYTES)
    swap(base + TOP, HEAP)
    for head in range(RECEIVERS, QUEUE + 1, LIST_STEP):
        swap(base + head + NEXT, head)
        swap(base + head + _PREVIOUS, head)


@helper
def link(base: int, record: int, head: int, before: int) -> None:
    """Put `record` into the list at `head`. Before `head` itself is at the end."""
    previous = load(base + before + _PREVIOUS)
    put(base, record + NEXT, before)
    put(base, record + _PREVIOUS, previous)
    put(base, record + _LIST, head)
    put(base, previous + NEXT, record)
    put(base, before + _PREVIOUS, record)
    put(base, head + COUNT, load(base + head + COUNT) + 1)


@helper
def unlink(base: int, record: int) -> None:
    following, previous = load(base + record + NEXT), load(base + record + _PREVIOUS)
    count = load(base + record + _LIST) + COUNT
    put(base, previous + NEXT, following)
    put(base, following + _PREVIOUS, previous)
    put(base, count, load(base + count) - 1)


@helper
def allocate(base: int, descriptor: int, nbytes: int) -> int:
    """A record with `nbytes` after it. 0 if the file had to grow first, and -1 if it could not.

    Sizes are powers of two: pages that nobody touches cost nothing.
    """
    order = 7
    while 1 << order < RECORD + nbytes:
        order += 1
    record = load(base + _FREE + 8 * order)
    if record:
        put(base, _FREE + 8 * order, load(base + record + NEXT))
        put(base, _IDLE_BYTES, load(base + _IDLE_BYTES) - load(base + record + _KEPT))
    else:
        record = load(base + TOP)
        end = record + (1 << order)
        if end > load(base + SIZE):
            size = (2 * end + _PAGE - 1) // _PAGE * _PAGE
            if libc("ftruncate", (descriptor, size)):
                return -1
            swap(base + SIZE, size)
            return 0
        put(base, TOP, end)
        swap(base + record + _ORDER, order)
    for offset in range(HOLDER, BELL + 8, 8):
        at(base + record + offset, np.int64)[0] = 0
    return record


@helper
def free(base: int, record: int) -> None:
    """Unlink and free a record, and commit. Past a limit, large ones give their pages back."""
    unlink(base, record)
    order, idle = load(base + record + _ORDER), load(base + _IDLE_BYTES)
    is_large = 1 << order >= _LARGE
    kept = 1 << order if is_large and idle + (1 << order) <= _MAX_IDLE_BYTES else 0
    put(base, record + NEXT, load(base + _FREE + 8 * order))
    put(base, _FREE + 8 * order, record)
    put(base, record + _KEPT, kept)
    put(base, _IDLE_BYTES, idle + kept)
    commit(base)
    if is_large and not kept:
        start = (base + record + RECORD + _PAGE - 1) // _PAGE * _PAGE
        libc("madvise", (start, (base + record + (1 << order)) // _PAGE * _PAGE - start, _MADV_REMOVE))
