"""Waiting for counters in shared memory: spin while nobody else wants the core, then sleep on a futex.

A *condition* is a pair of 64-bit words: the address of a counter that only grows, and the value that it must
reach. A *futex* here is two words: how many wake-ups it has had, and how many waiters sleep on it. Whoever
advances a counter wakes the futex afterwards, which costs one load while nobody sleeps.

The collectives use `wait`. Two other waits share `spin`, but cannot sleep on a futex: the event loop in
`wire` must watch sockets too, and a `select` on channels must watch several counters with no common futex.
"""

import numpy as np

from paceline.jit.compile import helper
from paceline.jit.pointers import address_of, at, scratch
from paceline.shm.atomics import SYS_FUTEX, SYS_SCHED_YIELD, add, load, nanoseconds, pause, syscall

AWAKE_NS = 500_000  # How long to spin before sleeping. Waking from a futex costs 50 us and more.
_YIELD_AFTER_NS = 4_000  # From then on, a spinning thread gives the core to any other runnable thread.
_MAX_SLEEP_NS = 100_000_000  # Then Python gets to look for signals, dead peers and deadlines.

_SLEEPERS = 8  # The offset of a futex's second word.
_FUTEX_WAIT = 0
_FUTEX_WAKE = 1
_ALL_WAITERS = 2**31 - 1


@helper
def _any_holds(conditions: int, count: int) -> bool:
    pairs = at(conditions, np.int64)
    holds = False
    for index in range(count):
        holds |= load(pairs[2 * index]) >= pairs[2 * index + 1]
    return holds


@helper
def spin(conditions: int, count: int, limit_ns: int) -> bool:
    """Spin until one of `count` conditions holds. False if none does within `limit_ns`."""
    if _any_holds(conditions, count):
        return True
    start = nanoseconds()
    waited = 0
    while waited < limit_ns:
        for _ in range(16):
            pause()
            if _any_holds(conditions, count):
                return True
        waited = nanoseconds() - start
        if waited > _YIELD_AFTER_NS:
            syscall(SYS_SCHED_YIELD, 0, 0, 0, 0)
    return False


@helper
def wait(conditions: int, count: int, futex: int) -> bool:
    """Spin, and then sleep once on `futex`, for 0.1 s at most. Whether one of `count` conditions holds."""
    if spin(conditions, count, AWAKE_NS):
        return True
    timespec = scratch(2, np.int64)
    timespec[0] = 0
    timespec[1] = _MAX_SLEEP_NS
    add(futex + _SLEEPERS, 1)
    wakeups = load(futex) & 0xFFFFFFFF  # The system call compares 32 bits.
    if not _any_holds(conditions, count):
        syscall(SYS_FUTEX, futex, _FUTEX_WAIT, wakeups, address_of(timespec))
    add(futex + _SLEEPERS, -1)
    return _any_holds(conditions, count)


@helper
def wake(futex: int) -> None:
    """Wake all who sleep on `futex`."""
    if load(futex + _SLEEPERS):
        add(futex, 1)
        syscall(SYS_FUTEX, futex, _FUTEX_WAKE, _ALL_WAITERS, 0)
