"""Calls into the C library from compiled code, and its robust mutex, which survives a killed owner."""

import errno
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from paceline.jit.compile import helper
from paceline.jit.pointers import address_of, scratch
from paceline.shm.atomics import pause

OWNER_DIED = getattr(errno, "EOWNERDEAD", 130)
_BUSY = errno.EBUSY
_PTHREAD_PROCESS_SHARED = 1
_PTHREAD_MUTEX_ROBUST = 1
_LOCK_SPINS = 100
_LOCK_SECONDS = 2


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
        function = cgutils.get_or_insert_function(builder.module, kind, name.literal_value)
        return builder.sext(builder.call(function, values), ir.IntType(64))

    return types.int64(name, integers), generate


@helper
def init_mutex(mutex: int) -> None:
    """Make a robust mutex that processes can share, at the address `mutex`."""
    attributes = address_of(scratch(2, np.int64))
    libc("pthread_mutexattr_init", (attributes,))
    libc("pthread_mutexattr_setpshared", (attributes, _PTHREAD_PROCESS_SHARED))
    libc("pthread_mutexattr_setrobust", (attributes, _PTHREAD_MUTEX_ROBUST))
    libc("pthread_mutex_init", (mutex, attributes))


@helper
def lock_mutex(mutex: int) -> int:
    """Take a mutex. Returns 0 or `OWNER_DIED` with it, and any other error number without it.

    It gives up after a second or two, so that Python can see Ctrl-C.
    """
    for _ in range(_LOCK_SPINS):
        error = libc("pthread_mutex_trylock", (mutex,))
        if error != _BUSY:
            return error
        pause()
    deadline = scratch(2, np.int64)  # A `timespec`.
    deadline[0] = libc("time", (0,)) % (1 << 32) + _LOCK_SECONDS  # `libc` gives a signed 32-bit result.
    deadline[1] = 0
    return libc("pthread_mutex_timedlock", (mutex, address_of(deadline)))
