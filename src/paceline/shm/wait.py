"""The one wait: spin while nobody else wants the core, then sleep on a futex.

A waiter watches counters that only grow, and sleeps on a bell. A bell is two words: how often it rang, and
how many sleep on it. Whoever advances a counter rings the bell afterwards, which is free while nobody sleeps.

`wait` gives up after a short nap, so that Python can look for signals, dead peers and deadlines.
"""

import numpy as np

from paceline.jit.compile import helper
from paceline.jit.pointers import address_of, at, scratch
from paceline.shm.atomics import SYS_FUTEX, SYS_SCHED_YIELD, add, load, nanoseconds, pause, syscall

_SPIN_NS = 4_000  # From then on, any other runnable thread gets the core.
AWAKE_NS = 500_000  # Waking from a futex costs 50 us and more, so short waits stay awake.
_NAP_NS = 100_000_000
_FUTEX_WAIT, _FUTEX_WAKE, _EVERYONE = 0, 1, 2**31 - 1


@helper
def _any_reached(watched: int, count: int) -> bool:
    pairs = at(watched, np.int64)
    reached = False
    for index in range(count):
        reached |= load(pairs[2 * index]) >= pairs[2 * index + 1]
    return reached


@helper
def spin(watched: int, count: int, limit: int) -> bool:
    """The waking part of `wait`, for `limit` nanoseconds."""
    if _any_reached(watched, count):
        return True
    start, waited = nanoseconds(), 0
    while waited < limit:
        for _ in range(16):
            pause()
            if _any_reached(watched, count):
                return True
        waited = nanoseconds() - start
        if waited > _SPIN_NS:
            syscall(SYS_SCHED_YIELD, 0, 0, 0, 0)
    return False


@helper
def wait(watched: int, count: int, bell: int) -> bool:
    """Whether one of `count` (address, value) pairs came to hold its value or more within one nap."""
    if spin(watched, count, AWAKE_NS):
        return True
    nap = scratch(2, np.int64)
    nap[0], nap[1] = 0, _NAP_NS
    add(bell + 8, 1)
    rings = load(bell) & 0xFFFFFFFF
    if not _any_reached(watched, count):
        syscall(SYS_FUTEX, bell, _FUTEX_WAIT, rings, address_of(nap))
    add(bell + 8, -1)
    return _any_reached(watched, count)


@helper
def ring(bell: int) -> None:
    if load(bell + 8):
        add(bell, 1)
        syscall(SYS_FUTEX, bell, _FUTEX_WAKE, _EVERYONE, 0)
