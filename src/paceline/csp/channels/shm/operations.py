"""What can be done to a shared channel. Each is one compiled call, so Ctrl-C never finds the lock held.

A record belongs to a holder, which is a process, and to a token, which is one of its calls.
"""

import numpy as np

from paceline.csp.channels.core.states import ACCEPTED, IDLE, LIKELY, OFFER, READY, RECEIVER, REFUSED, SENDER
from paceline.csp.channels.shm.heap import (
    CAPACITY,
    COUNT,
    DEAD,
    HELD,
    HOLDER,
    HOLDERS,
    IS_CLOSED,
    LIST_STEP,
    MESSAGE,
    NEEDS_REPAIR,
    NEXT,
    OFFERS,
    POKES,
    QUEUE,
    RECEIVERS,
    SENDER_CORE,
    SENDERS,
    SIZE,
    STATE,
    TOKEN,
    WAITER,
    allocate,
    commit,
    free,
    link,
    put,
    roll_back,
    unlink,
)
from paceline.jit.compile import helper, kernel
from paceline.jit.pointers import address_of, at, scratch
from paceline.shm.atomics import SYS_SCHED_YIELD, load, nanoseconds, swap, syscall
from paceline.shm.libc import OWNER_DIED, acquire, libc, poke
from paceline.shm.wait import spin

# With the three arguments that each takes.
(
    ALLOCATE,  # bytes, list, waiter: the record
    PUBLISH,  # message, whether at the front and regardless of room: ACCEPTED, REFUSED or IDLE
    PROPOSE,  # seat, message: makes the seat an offer
    TAKE,  # nanoseconds to spin first: a message, 0, or DRAINED
    FREE,  # record
    KEEP,  # message: it now belongs to no call, only to its holder
    LOOK,  # role, waiter, seat: how it stands
    SWEEP,  # whether to put back what was taken: ACCEPTED if that was done, or an offer was accepted
    CLOSE,
    STIR,
    DESCRIBE,  # holder's record, process, door
    LIST,  # address, room: the number of holders
) = range(12)
AGAIN, NO_MEMORY, DRAINED = -1, -2, -3  # AGAIN: map the file if it has grown, and repeat the call.
PROCESS, DOOR = WAITER, MESSAGE  # Of a holder. Its process is 0 once it has said farewell.
_TAKEN = -1
_UNYIELDING_NS = 30_000


@helper
def _count(base: int, head: int) -> int:
    return load(base + head + COUNT)


@helper
def _move(base: int, record: int, head: int, to_front: bool) -> None:
    unlink(base, record)
    link(base, record, head, load(base + head + NEXT) if to_front else head)


@helper
def _accept(base: int) -> None:
    seat = load(base + OFFERS + NEXT)
    _move(base, load(base + seat + MESSAGE), QUEUE, False)
    _move(base, seat, HELD, False)
    put(base, seat + STATE, ACCEPTED)
    poke(base + seat + POKES)


@helper
def _poke_all(base: int, head: int) -> None:
    seat = load(base + head + NEXT)
    while seat != head:
        poke(base + seat + POKES)
        seat = load(base + seat + NEXT)


@helper
def _is_of(base: int, seat: int, holder: int, waiter: int) -> bool:
    return load(base + seat + HOLDER) == holder and load(base + seat + WAITER) == waiter


@helper
def _has_other(base: int, head: int, holder: int, waiter: int) -> bool:
    seat = load(base + head + NEXT)
    while seat != head and _is_of(base, seat, holder, waiter):
        seat = load(base + seat + NEXT)
    return seat != head


@helper
def _settle(base: int) -> None:
    """Accept the offers that have room, and wake a receiver for each value, longest waiting first."""
    while _count(base, OFFERS) and _count(base, QUEUE) < load(base + CAPACITY) and not load(base + IS_CLOSED):
        _accept(base)
        commit(base)
    values, offer = _count(base, QUEUE) + _count(base, OFFERS), load(base + OFFERS + NEXT)
    seat = load(base + RECEIVERS + NEXT)
    while values and seat != RECEIVERS:
        poke(base + seat + POKES)
        if offer == OFFERS or not _is_of(
            base, seat, load(base + offer + HOLDER), load(base + offer + WAITER)
        ):
            values -= 1
        seat = load(base + seat + NEXT)
    _poke_all(base, SENDERS)


@helper
def _look(base: int, holder: int, role: int, waiter: int, seat: int) -> int:
    if role == OFFER and load(base + seat + STATE) == ACCEPTED:
        return ACCEPTED
    if load(base + IS_CLOSED):
        return REFUSED if role == OFFER else READY
    if role == RECEIVER:
        if _count(base, QUEUE) or _has_other(base, OFFERS, holder, waiter):
            return READY
        return LIKELY if _has_other(base, SENDERS, holder, waiter) else IDLE
    if role == SENDER and _count(base, QUEUE) < load(base + CAPACITY):
        return READY
    return LIKELY if _has_other(base, RECEIVERS, holder, waiter) else IDLE


@helper
def _take(base: int, holder: int, token: int) -> int:
    if not _count(base, QUEUE):
        if load(base + IS_CLOSED):
            return DRAINED
        if not _count(base, OFFERS):
            return 0
        _accept(base)
    message = load(base + QUEUE + NEXT)
    _move(base, message, HELD, False)
    put(base, message + HOLDER, holder)
    put(base, message + TOKEN, token)
    put(base, message + STATE, _TAKEN)
    return message


@helper
def _sweep(base: int, holder: int, token: int, puts_back: int) -> int:
    """Remove a call's records, or with no token a holder's. An offer goes before its message."""
    outcome = IDLE
    for head in range(RECEIVERS, (HELD if token else HOLDERS) + 1, LIST_STEP):
        record = load(base + head + NEXT)
        while record != head:
            following, state = load(base + record + NEXT), load(base + record + STATE)
            if load(base + record + HOLDER) == holder and (not token or load(base + record + TOKEN) == token):
                if state == _TAKEN and puts_back:
                    _move(base, record, QUEUE, True)
                    commit(base)
                    outcome = ACCEPTED
                else:
                    if head == HOLDERS and load(base + record + PROCESS):
                        put(base, DEAD, load(base + record + PROCESS))
                    free(base, record)
                    outcome = ACCEPTED if state == ACCEPTED else outcome
            record = following
    return outcome


@helper
def _list_holders(base: int, address: int, room: int) -> int:
    record, rows = load(base + HOLDERS + NEXT), at(address, np.int64)
    for row in range(min(room, _count(base, HOLDERS))):
        rows[2 * row], rows[2 * row + 1] = load(base + record + HOLDER), load(base + record + DOOR)
        record = load(base + record + NEXT)
    return _count(base, HOLDERS)


@helper
def _apply(base: int, descriptor: int, holder: int, verb: int, token: int, a: int, b: int, c: int) -> int:
    if verb == ALLOCATE:
        record = allocate(base, descriptor, a)
        if record <= 0:
            return NO_MEMORY if record else AGAIN
        words = at(base + record, np.int64)
        words[HOLDER // 8], words[TOKEN // 8], words[WAITER // 8] = holder, token, c
        link(base, record, b, b)
        return record
    if verb == PUBLISH:
        if not b and load(base + IS_CLOSED):
            return REFUSED
        if not b and _count(base, QUEUE) >= load(base + CAPACITY):
            return IDLE
        _move(base, a, QUEUE, b != 0)
        return ACCEPTED
    if verb == TAKE:
        return _take(base, holder, token)
    if verb == LOOK:
        return _look(base, holder, a, b, c)
    if verb == SWEEP:
        return _sweep(base, holder, token, a)
    if verb == LIST:
        return _list_holders(base, a, b)
    if verb == PROPOSE:
        put(base, a + MESSAGE, b)
        _move(base, a, OFFERS, False)
    elif verb == FREE:
        free(base, a)
    elif verb == KEEP:
        put(base, a + TOKEN, 0)
    elif verb == DESCRIBE:
        put(base, a + PROCESS, b)
        put(base, a + DOOR, c)
    else:
        if verb == CLOSE:
            swap(base + IS_CLOSED, 1)
        for head in range(RECEIVERS, OFFERS + 1, LIST_STEP):
            _poke_all(base, head)
    return 0


@helper
def _await_value(base: int, limit: int) -> None:
    """A sender on another core is worth a short wait without yielding. One on this core needs it at once."""
    watched = scratch(6, np.int64)
    watched[0], watched[2], watched[4] = base + QUEUE + COUNT, base + OFFERS + COUNT, base + IS_CLOSED
    watched[1] = watched[3] = watched[5] = 1
    if spin(address_of(watched), 3, 0):
        return
    if libc("sched_getcpu", (0,)) == load(base + SENDER_CORE):
        syscall(SYS_SCHED_YIELD, 0, 0, 0, 0)
    else:
        until = nanoseconds() + _UNYIELDING_NS
        while nanoseconds() < until and not spin(address_of(watched), 3, 1):
            pass
    spin(address_of(watched), 3, limit)


@kernel
def operate(
    base: int, mapped: int, descriptor: int, holder: int, verb: int, token: int, a: int, b: int, c: int
) -> int:
    if verb == TAKE and a:
        _await_value(base, a)
    elif verb in (PUBLISH, PROPOSE):
        at(base + SENDER_CORE, np.int64)[0] = libc("sched_getcpu", (0,))
    inherited = acquire(base)
    if inherited == OWNER_DIED:
        swap(base + NEEDS_REPAIR, 1)
        libc("pthread_mutex_consistent", (base,))
    elif inherited:
        return AGAIN
    outcome = AGAIN
    if load(base + SIZE) <= mapped:  # The log may name any record, so a repair too waits for the whole file.
        for is_repair in (True, False):
            if is_repair:
                if not load(base + NEEDS_REPAIR):
                    continue
                roll_back(base)
                swap(base + NEEDS_REPAIR, 0)
            else:
                outcome = _apply(base, descriptor, holder, verb, token, a, b, c)
                commit(base)
                is_quiet = verb in (LOOK, LIST, FREE, KEEP) or (verb == ALLOCATE and b == HELD)
                if is_quiet or (verb == TAKE and outcome <= 0):
                    break
            _settle(base)
    libc("pthread_mutex_unlock", (base,))
    return outcome
