"""The compiled functions that Python calls for shared channels.

`send` and `receive` join several operations and a copy, so that a small message costs one call from Python.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from paceline.csp.channels.core.states import ACCEPTED, OFFER
from paceline.csp.channels.shm.heap import CAPACITY, IN_USE, NOTIFICATION, PAYLOAD, init_heap
from paceline.csp.channels.shm.operations import ALLOCATE, FREE, MAKE_OFFER, POLL, PUBLISH, operate
from paceline.jit.compile import entry, kernel
from paceline.jit.pointers import address_of, copy, scratch, start_of
from paceline.shm import notification
from paceline.shm.atomics import swap
from paceline.shm.libc import init_mutex
from paceline.shm.wait import spin

_OFFER_NS = 100_000


@kernel
def _send(
    base: int,
    mapped: int,
    file: int,
    holder: int,
    token: int,
    head: memoryview,
    start: int,
    stop: int,
    source: int,
    offers: int,
) -> bool:
    """Write a message of one part at most, and publish it, or with `offers` offer it for a moment.

    The part is copied from the address `source` to between `start` and `stop` of the payload. After False
    the caller must RECLAIM `token`, which also tells whether an offer was accepted late.
    """
    # Numba would compile `operate` anew for each literal argument. Adding this makes a plain int64.
    zero: Any = np.int64(0)
    message = operate(base, mapped, file, holder, zero + ALLOCATE, token, stop, zero + IN_USE, zero)
    if message < 0:
        return False
    copy(base + message + PAYLOAD, start_of(head), len(head))
    copy(base + message + PAYLOAD + start, source, stop - start)
    if not offers:
        return operate(base, mapped, file, holder, zero + PUBLISH, zero, message, zero, zero) == ACCEPTED

    offer = operate(base, mapped, file, holder, zero + ALLOCATE, token, zero, zero + IN_USE, token)
    if offer < 0 or operate(base, mapped, file, holder, zero + MAKE_OFFER, zero, offer, message, zero):
        return False
    condition = scratch(2, np.int64)
    condition[0] = base + offer + NOTIFICATION
    condition[1] = 1
    spin(address_of(condition), 1, _OFFER_NS)
    if operate(base, mapped, file, holder, zero + POLL, zero, zero + OFFER, token, offer) != ACCEPTED:
        return False
    return operate(base, mapped, file, holder, zero + FREE, zero, offer, zero, zero) == 0


@kernel
def _receive(base: int, mapped: int, file: int, message: int, start: int, stop: int, target: int) -> int:
    """Copy a taken message's one part to `target`, and free the message. Not 0 if that is still to do."""
    zero: Any = np.int64(0)
    copy(target, base + message + PAYLOAD + start, stop - start)
    return operate(base, mapped, file, zero, zero + FREE, zero, message, zero, zero)


@kernel
def _create(base: int, capacity: int) -> None:
    init_mutex(base)
    init_heap(base)
    swap(base + CAPACITY, capacity)


@kernel
def _copy(target: memoryview, source: memoryview) -> None:
    copy(start_of(target), start_of(source), len(source))


class ChannelKernels(NamedTuple):
    """The compiled functions. None of them holds the GIL."""

    operate: Callable[..., int]
    send: Callable[..., bool]
    receive: Callable[..., int]
    create: Callable[[int, int], None]
    copy: Callable[[memoryview, memoryview], None]


@functools.cache
def kernels() -> ChannelKernels:
    """Compile the kernels, or load them from the cache."""
    notification.kernels()  # Now, so that no wait spends its timeout on this.
    return ChannelKernels(
        operate=entry(operate),
        send=entry(_send),
        receive=entry(_receive),
        create=entry(_create),
        copy=entry(_copy),
    )
