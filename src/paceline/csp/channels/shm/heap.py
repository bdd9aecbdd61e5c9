"""A shared channel's memory: records in doubly linked lists, changed in transactions.

Each `store` under the mutex first notes the old word in an undo log, and `commit` empties the log with one
write. Whoever inherits the mutex from a killed process rolls the log back. Processes map the memory at
different addresses, so all links are byte offsets from its `base`.
"""

import numpy as np

from paceline.jit.compile import helper
from paceline.jit.pointers import at
from paceline.shm.atomics import load, swap
from paceline.shm.libc import libc

INITIAL_BYTES = 64 << 10

# The first page. The mutex lies at offset 0.
FILE_SIZE = 64
TOP = 72  # The end of the last record.
CAPACITY = 80
IS_CLOSED = 88
DEAD_PROCESS = 96  # The id of the last holder that died.
NEEDS_REPAIR = 104
_IDLE_BYTES = 112  # In the large free records that still have their pages.
_LOG_LENGTH = 120

# The heads of the lists. The first three are the wait queues, in the order of their roles.
RECEIVERS = 128
SENDERS = 160
OFFERS = 192
IN_USE = 224  # All else that belongs to a call under way, or to a value that a receiver keeps.
HOLDERS = 256
QUEUE = 288  # The buffered messages.
LIST_STEP = 32

SENDER_CPU = 384  # Where the last sender ran. It is only a hint, and is not logged.
_FREE_LISTS = 512  # A singly linked list for each order of size.
_LOG = 1024
_LOG_ENTRY_BYTES = 16  # An offset, and the word that was there.
FIRST_RECORD = 4096

# A record's words. A list's head has only the first three, with its COUNT as the third.
NEXT = 0
_PREVIOUS = 8
_LIST = COUNT = 16
_ORDER = 24  # The base-2 logarithm of its size.
_RESIDENT = 32  # While it is free: its part of _IDLE_BYTES.
HOLDER = 40  # The process that owns it.
TOKEN = 48  # The call that owns it, within that process.
WAITER = 56
STATE = 64
MESSAGE = 72  # Of an offer.
NOTIFICATION = 80  # Two words: see `shm/notification.py`.
_FIELDS_END = 96
PAYLOAD = 128  # Where a message's bytes start.

# What `allocate` returns in place of a record.
GREW = 0
CANNOT_GROW = -1

_MIN_ORDER = 7
_LARGE_BYTES = 256 << 10
_MAX_IDLE_BYTES = 256 << 20
_PAGE = 64 << 10  # The largest that any platform has.
_MADV_REMOVE = 9


@helper
def store(base: int, offset: int, value: int) -> None:
    """Write a word as part of the current transaction."""
    length = load(base + _LOG_LENGTH)
    undo = at(base + _LOG + _LOG_ENTRY_BYTES * length, np.int64)
    undo[0] = offset
    undo[1] = load(base + offset)
    swap(base + _LOG_LENGTH, length + 1)
    swap(base + offset, value)


@helper
def commit(base: int) -> None:
    """End the current transaction."""
    swap(base + _LOG_LENGTH, 0)


@helper
def roll_back(base: int) -> None:
    """Undo a transaction that was not committed. This may itself be cut short, and run again."""
    for index in range(load(base + _LOG_LENGTH) - 1, -1, -1):
        undo = at(base + _LOG + _LOG_ENTRY_BYTES * index, np.int64)
        swap(base + undo[0], undo[1])
        swap(base + _LOG_LENGTH, index)


@helper
def init_heap(base: int) -> None:
    """Make an empty heap in zeroed memory."""
    swap(base + FILE_SIZE, INITIAL_BYTES)
    swap(base + TOP, FIRST_RECORD)
    for head in range(RECEIVERS, QUEUE + 1, LIST_STEP):
        swap(base + head + NEXT, head)
        swap(base + head + _PREVIOUS, head)


@helper
def link(base: int, record: int, head: int, before: int) -> None:
    """Insert `record` into the list at `head`. Before `head` itself is at the end."""
    previous = load(base + before + _PREVIOUS)
    store(base, record + NEXT, before)
    store(base, record + _PREVIOUS, previous)
    store(base, record + _LIST, head)
    store(base, previous + NEXT, record)
    store(base, before + _PREVIOUS, record)
    store(base, head + COUNT, load(base + head + COUNT) + 1)


@helper
def unlink(base: int, record: int) -> None:
    """Remove `record` from its list."""
    following = load(base + record + NEXT)
    previous = load(base + record + _PREVIOUS)
    head = load(base + record + _LIST)
    store(base, previous + NEXT, following)
    store(base, following + _PREVIOUS, previous)
    store(base, head + COUNT, load(base + head + COUNT) - 1)


@helper
def allocate(base: int, descriptor: int, nbytes: int) -> int:
    """A record with a payload of `nbytes`; or `GREW` if the file had to grow first, or `CANNOT_GROW`.

    Sizes are powers of two: pages that nobody touches cost nothing.
    """
    order = _MIN_ORDER
    while 1 << order < PAYLOAD + nbytes:
        order += 1
    record = load(base + _FREE_LISTS + 8 * order)
    if record:
        store(base, _FREE_LISTS + 8 * order, load(base + record + NEXT))
        store(base, _IDLE_BYTES, load(base + _IDLE_BYTES) - load(base + record + _RESIDENT))
    else:
        record = load(base + TOP)
        end = record + (1 << order)
        if end > load(base + FILE_SIZE):
            size = (2 * end + _PAGE - 1) // _PAGE * _PAGE
            if libc("ftruncate", (descriptor, size)):
                return CANNOT_GROW
            swap(base + FILE_SIZE, size)
            return GREW
        store(base, TOP, end)
        swap(base + record + _ORDER, order)
    for offset in range(HOLDER, _FIELDS_END, 8):
        at(base + record + offset, np.int64)[0] = 0
    return record


@helper
def free(base: int, record: int) -> None:
    """Unlink and free a record, and commit. Past `_MAX_IDLE_BYTES`, large ones give their pages back."""
    unlink(base, record)
    order = load(base + record + _ORDER)
    size = 1 << order
    idle = load(base + _IDLE_BYTES)
    is_large = size >= _LARGE_BYTES
    resident = size if is_large and idle + size <= _MAX_IDLE_BYTES else 0
    store(base, record + NEXT, load(base + _FREE_LISTS + 8 * order))
    store(base, _FREE_LISTS + 8 * order, record)
    store(base, record + _RESIDENT, resident)
    store(base, _IDLE_BYTES, idle + resident)
    commit(base)
    if is_large and not resident:
        start = (base + record + PAYLOAD + _PAGE - 1) // _PAGE * _PAGE
        stop = (base + record + size) // _PAGE * _PAGE
        libc("madvise", (start, stop - start, _MADV_REMOVE))
