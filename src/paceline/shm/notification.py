"""Counters in shared memory through which any process can wake a thread that waits for several of them.

A notification is two words: a counter, and the name of the datagram socket on which its waiter sleeps, or 0
while it is awake. A futex would do for one counter, but before Linux 5.16 not for several.
"""

import functools
import secrets
import socket
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from paceline.jit.compile import entry, helper, kernel
from paceline.jit.pointers import address_of, at, scratch
from paceline.shm.atomics import add, swap
from paceline.shm.libc import libc
from paceline.shm.wait import spin

_SLEEPER = 8  # The offset of a notification's second word.

# A socket's address is two words, so that compiled code can build it: the family and a prefix, then a name.
_PREFIX = b"\0pace-"
_ADDRESS_BYTES = 16
_AF_UNIX = int(socket.AF_UNIX)
_ADDRESS_HEAD = int.from_bytes(_AF_UNIX.to_bytes(2, "little") + _PREFIX, "little")
_SOCKET_TYPE = int(socket.SOCK_DGRAM) | 0o2004000  # With Linux's SOCK_CLOEXEC and SOCK_NONBLOCK.


def bind(sleeper: socket.socket) -> int:
    """Bind a Unix datagram socket to a new name, which is returned for `watch`."""
    name = secrets.randbits(62) + 1
    sleeper.bind(_PREFIX + name.to_bytes(8, "little"))
    return name


@helper
def notify(notification: int) -> None:
    """Advance a notification's counter, and send a datagram to its waiter if that sleeps."""
    add(notification, 1)
    name = swap(notification + _SLEEPER, 0)
    if name:
        address = scratch(2, np.int64)
        address[0] = _ADDRESS_HEAD
        address[1] = name
        sender = libc("socket", (_AF_UNIX, _SOCKET_TYPE, 0))
        # The datagram's one byte means nothing, so it is read from the address too.
        libc("sendto", (sender, address_of(address), 1, 0, address_of(address), _ADDRESS_BYTES))
        libc("close", (sender,))


@kernel
def _notify(notification: int) -> None:
    notify(notification)


@kernel
def _watch(conditions: int, count: int, limit_ns: int, sleeper: int) -> bool:
    """`spin` on notifications. The next `notify` of any will wake the socket `sleeper`, if given."""
    if sleeper:
        for index in range(count):
            swap(at(conditions, np.int64)[2 * index] + _SLEEPER, sleeper)
    return spin(conditions, count, limit_ns)


class NotificationKernels(NamedTuple):
    """The compiled functions that Python calls."""

    notify: Callable[[int], None]
    watch: Callable[[int, int, int, int], bool]


@functools.cache
def kernels() -> NotificationKernels:
    """Compile the kernels, or load them from the cache."""
    return NotificationKernels(notify=entry(_notify), watch=entry(_watch))
