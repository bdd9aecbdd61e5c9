"""What shared channels need from the C library: a lock that outlives its owner, and a doorbell."""

import errno
import socket
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from paceline.jit.compile import helper
from paceline.jit.pointers import address_of, scratch
from paceline.shm.atomics import add, pause, swap

BELL_PREFIX = b"\0pace-"  # With the address family before it, one word.
OWNER_DIED = getattr(errno, "EOWNERDEAD", 130)
_BUSY = errno.EBUSY
_UNIX, _DATAGRAMS = int(socket.AF_UNIX), int(socket.SOCK_DGRAM) | 0o2004000  # Close on exec, never block.
_BELL_HEAD = int.from_bytes(_UNIX.to_bytes(2, "little") + BELL_PREFIX, "little")


@intrinsic(prefer_literal=True)
def libc(_typing: Any, name: Any, integers: Any) -> Any:
    """`libc("close", (descriptor,))` calls a C function of integers and pointers that returns an `int`."""
    if not isinstance(name, types.StringLiteral):
        return None

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        values = [
            context.cast(builder, value, kind, types.int64)
            for value, kind in zip(cgutils.unpack_tuple(builder, arguments[1]), integers, strict=True)
        ]
        kind = ir.FunctionType(ir.IntType(32), [value.type for value in values])
        result = builder.call(
            cgutils.get_or_insert_function(builder.module, kind, name.literal_value), values
        )
        return builder.sext(result, ir.IntType(64))

    return types.int64(name, integers), generate


@helper
def make_lock(lock: int) -> None:
    settings = address_of(scratch(2, np.int64))
    libc("pthread_mutexattr_init", (settings,))
    libc("pthread_mutexattr_setpshared", (settings, 1))
    libc("pthread_mutexattr_setrobust", (settings, 1))
    libc("pthread_mutex_init", (lock, settings))


@helper
def acquire(lock: int) -> int:
    """0 or `OWNER_DIED` with the lock. Without it after a second or two, so that Python can see Ctrl-C."""
    for _ in range(100):
        outcome = libc("pthread_mutex_trylock", (lock,))
        if outcome != _BUSY:
            return outcome
        pause()
    until = scratch(2, np.int64)
    until[0], until[1] = libc("time", (0,)) % (1 << 32) + 2, 0
    return libc("pthread_mutex_timedlock", (lock, address_of(until)))


@helper
def poke(words: int) -> None:
    """Advance a waiter's counter. The word after it names the socket on which it sleeps, if it does."""
    add(words, 1)
    bell = swap(words + 8, 0)
    if bell:
        name = scratch(2, np.int64)
        name[0], name[1] = _BELL_HEAD, bell
        line = libc("socket", (_UNIX, _DATAGRAMS, 0))
        libc("sendto", (line, address_of(name), 1, 0, address_of(name), 16))
        libc("close", (line,))
