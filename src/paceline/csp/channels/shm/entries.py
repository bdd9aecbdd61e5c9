"""The compiled functions that Python calls for shared channels."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from paceline.csp.channels.core.states import ACCEPTED, OFFER
from paceline.csp.channels.shm.heap import BELL, CAPACITY, HELD, POKES, RECORD, lay_out
from paceline.csp.channels.shm.operations import ALLOCATE, FREE, LOOK, PROPOSE, PUBLISH, operate
from paceline.jit.compile import entry, kernel
from paceline.jit.pointers import address_of, at, copy, scratch, start_of
from paceline.shm.atomics import swap
from paceline.shm.libc import make_lock, poke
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
    """Write a message of one part at most, and PUBLISH it or offer it for a moment. If not, SWEEP `token`."""
    none: Any = np.int64(0)  # Not a literal, for which `operate` would be compiled again.
    record = operate(base, mapped, file, holder, none + ALLOCATE, token, stop, none + HELD, none)
    if record < 0:
        return False
    copy(base + record + RECORD, start_of(head), len(head))
    copy(base + record + RECORD + start, source, stop - start)
    if not offers:
        return operate(base, mapped, file, holder, none + PUBLISH, none, record, none, none) == ACCEPTED
    seat = operate(base, mapped, file, holder, none + ALLOCATE, token, none, none + HELD, token)
    if seat < 0 or operate(base, mapped, file, holder, none + PROPOSE, none, seat, record, none):
        return False
    watched = scratch(2, np.int64)
    watched[0], watched[1] = base + seat + POKES, 1
    spin(address_of(watched), 1, _OFFER_NS)
    if operate(base, mapped, file, holder, none + LOOK, none, none + OFFER, token, seat) != ACCEPTED:
        return False
    return operate(base, mapped, file, holder, none + FREE, none, seat, none, none) == 0


@kernel
def _receive(base: int, mapped: int, file: int, record: int, start: int, stop: int, target: int) -> int:
    """Copy out a taken message's one part, and FREE it."""
    none: Any = np.int64(0)
    copy(target, base + record + RECORD + start, stop - start)
    return operate(base, mapped, file, none, none + FREE, none, record, none, none)


@kernel
def _create(base: int, capacity: int) -> None:
    make_lock(base)
    lay_out(base)
    swap(base + CAPACITY, capacity)


@kernel
def _watch(pairs: int, count: int, nanoseconds: int, bell: int) -> bool:
    """Spin on seats' counters. With a `bell`, have the next poke of any ring it."""
    if bell:
        for index in range(count):
            swap(at(pairs, np.int64)[2 * index] + BELL - POKES, bell)
    return spin(pairs, count, nanoseconds)


@kernel
def _poke(words: int) -> None:
    poke(words)


@kernel
def _copy(target: memoryview, source: memoryview) -> None:
    copy(start_of(target), start_of(source), len(source))


class Kernels(NamedTuple):
    operate: Callable[..., int]
    send: Callable[..., bool]
    receive: Callable[..., int]
    create: Callable[[int, int], None]
    watch: Callable[[int, int, int, int], bool]
    poke: Callable[[int], None]
    copy: Callable[[memoryview, memoryview], None]


@functools.cache
def kernels() -> Kernels:
    return Kernels(*map(entry, (operate, _send, _receive, _create, _watch, _poke, _copy)))
