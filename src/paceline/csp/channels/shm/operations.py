"""The state machine of a shared channel. Each operation is one compiled call, under the channel's mutex.

So Ctrl-C, which only Python code sees, never finds the mutex held. Every record belongs to a *holder*, which
is a process, and to a *token*, which is one of its calls. So `RECLAIM` can clean up after either.

This mirrors `channels/local.py`, the same state machine in Python, which says why they are apart. A change to
`_accept`, `_settle` or `_poll` belongs in both.
"""

import numpy as np

from paceline.csp.channels.core.states import (
    ACCEPTED,
    HAS_PARTNER,
    IDLE,
    OFFER,
    READY,
    RECEIVER,
    REFUSED,
    SENDER,
)
from paceline.csp.channels.shm.heap import (
    CANNOT_GROW,
    CAPACITY,
    COUNT,
    DEAD_PROCESS,
    FILE_SIZE,
    GREW,
    HOLDER,
    HOLDERS,
    IN_USE,
    IS_CLOSED,
    LIST_STEP,
    MESSAGE,
    NEEDS_REPAIR,
    NEXT,
    NOTIFICATION,
    OFFERS,
    QUEUE,
    RECEIVERS,
    SENDER_CPU,
    SENDERS,
    STATE,
    TOKEN,
    WAITER,
    allocate,
    commit,
    free,
    link,
    roll_back,
    store,
    unlink,
)
from paceline.jit.compile import helper, kernel
from paceline.jit.pointers import address_of, at, scratch
from paceline.shm.atomics import SYS_SCHED_YIELD, load, nanoseconds, swap, syscall
from paceline.shm.libc import OWNER_DIED, libc, lock_mutex
from paceline.shm.notification import notify
from paceline.shm.wait import spin

# The opcodes, each with its arguments `a`, `b` and `c`, and its result. One kernel runs them all, so that
# there is one function to compile and one place that locks and repairs.
ALLOCATE = 0  # (payload bytes, list, waiter) -> a new record
PUBLISH = 1  # (message, whether to put it back at the front) -> ACCEPTED, REFUSED, or IDLE without room
MAKE_OFFER = 2  # (wait queue entry, message)
TAKE = 3  # (nanoseconds to spin first) -> a message, 0 or DRAINED
FREE = 4  # (record)
RETAIN = 5  # (message): it now belongs to no call, only to its holder.
POLL = 6  # (role, waiter, wait queue entry) -> a state
RECLAIM = 7  # (whether to put back a taken message) -> ACCEPTED if it was put back, or an offer was accepted
CLOSE = 8
NOTIFY_ALL = 9
SET_HOLDER = 10  # (holder's record, process id, descriptor server)
LIST_HOLDERS = 11  # (address of the rows, room for rows) -> the number of holders

NO_TOKEN = 0

# Results of any opcode, and of TAKE.
AGAIN = -1  # Nothing was done: map the file anew if it has grown, and repeat the call.
NO_MEMORY = -2
DRAINED = -3

# A holder's record uses two words in its own way.
_PROCESS = WAITER  # 0 once its end would be no death.
_FD_SERVER = MESSAGE

_TAKEN = -1  # The STATE of a message that a receiver is reading.
_NO_YIELD_NS = 30_000


@helper
def _count(base: int, head: int) -> int:
    return load(base + head + COUNT)


@helper
def _move(base: int, record: int, head: int, to_front: bool) -> None:
    unlink(base, record)
    link(base, record, head, load(base + head + NEXT) if to_front else head)


@helper
def _accept(base: int) -> None:
    """Move the oldest offer's message into the buffer."""
    entry = load(base + OFFERS + NEXT)
    _move(base, load(base + entry + MESSAGE), QUEUE, False)
    _move(base, entry, IN_USE, False)
    store(base, entry + STATE, ACCEPTED)
    notify(base + entry + NOTIFICATION)


@helper
def _notify_queue(base: int, head: int) -> None:
    entry = load(base + head + NEXT)
    while entry != head:
        notify(base + entry + NOTIFICATION)
        entry = load(base + entry + NEXT)


@helper
def _belongs_to(base: int, entry: int, holder: int, waiter: int) -> bool:
    return load(base + entry + HOLDER) == holder and load(base + entry + WAITER) == waiter


@helper
def _has_other(base: int, head: int, holder: int, waiter: int) -> bool:
    """Whether a wait queue has an entry of some other waiter."""
    entry = load(base + head + NEXT)
    while entry != head and _belongs_to(base, entry, holder, waiter):
        entry = load(base + entry + NEXT)
    return entry != head


@helper
def _settle(base: int) -> None:
    """Accept the offers that have room, and wake a receiver for each value, longest waiting first."""
    while _count(base, OFFERS) and _count(base, QUEUE) < load(base + CAPACITY) and not load(base + IS_CLOSED):
        _accept(base)
        commit(base)
    values = _count(base, QUEUE) + _count(base, OFFERS)
    offer = load(base + OFFERS + NEXT)
    entry = load(base + RECEIVERS + NEXT)
    while values and entry != RECEIVERS:
        notify(base + entry + NOTIFICATION)
        is_own_offer = offer != OFFERS and _belongs_to(
            base, entry, load(base + offer + HOLDER), load(base + offer + WAITER)
        )
        if not is_own_offer:  # A select cannot take its own.
            values -= 1
        entry = load(base + entry + NEXT)
    _notify_queue(base, SENDERS)


@helper
def _poll(base: int, holder: int, role: int, waiter: int, entry: int) -> int:
    if role == OFFER and load(base + entry + STATE) == ACCEPTED:
        return ACCEPTED
    if load(base + IS_CLOSED):
        return REFUSED if role == OFFER else READY
    if role == RECEIVER:
        if _count(base, QUEUE) or _has_other(base, OFFERS, holder, waiter):
            return READY
        return HAS_PARTNER if _has_other(base, SENDERS, holder, waiter) else IDLE
    if role == SENDER and _count(base, QUEUE) < load(base + CAPACITY):
        return READY
    return HAS_PARTNER if _has_other(base, RECEIVERS, holder, waiter) else IDLE


@helper
def _allocate(
    base: int, descriptor: int, holder: int, token: int, nbytes: int, head: int, waiter: int
) -> int:
    record = allocate(base, descriptor, nbytes)
    if record == GREW:
        return AGAIN
    if record == CANNOT_GROW:
        return NO_MEMORY
    words = at(base + record, np.int64)  # These need no undo log: a roll-back frees the record.
    words[HOLDER // 8] = holder
    words[TOKEN // 8] = token
    words[WAITER // 8] = waiter
    link(base, record, head, head)
    return record


@helper
def _publish(base: int, message: int, puts_back: bool) -> int:
    if not puts_back:
        if load(base + IS_CLOSED):
            return REFUSED
        if _count(base, QUEUE) >= load(base + CAPACITY):
            return IDLE
    _move(base, message, QUEUE, puts_back)
    return ACCEPTED


@helper
def _take(base: int, holder: int, token: int) -> int:
    if not _count(base, QUEUE):
        if load(base + IS_CLOSED):
            return DRAINED
        if not _count(base, OFFERS):
            return 0
        _accept(base)
    message = load(base + QUEUE + NEXT)
    _move(base, message, IN_USE, False)
    store(base, message + HOLDER, holder)
    store(base, message + TOKEN, token)
    store(base, message + STATE, _TAKEN)
    return message


@helper
def _reclaim(base: int, holder: int, token: int, puts_back: int) -> int:
    """Free a call's records, or with no token all of a holder's.

    The lists are in such an order that an offer goes before its message, and a holder's own record last.
    """
    result = IDLE
    last_list = IN_USE if token else HOLDERS
    for head in range(RECEIVERS, last_list + 1, LIST_STEP):
        record = load(base + head + NEXT)
        while record != head:
            following = load(base + record + NEXT)
            if load(base + record + HOLDER) == holder and (not token or load(base + record + TOKEN) == token):
                state = load(base + record + STATE)
                if state == _TAKEN and puts_back:
                    _move(base, record, QUEUE, True)
                    commit(base)
                    result = ACCEPTED
                else:
                    if head == HOLDERS and load(base + record + _PROCESS):
                        store(base, DEAD_PROCESS, load(base + record + _PROCESS))
                    free(base, record)
                    if state == ACCEPTED:
                        result = ACCEPTED
            record = following
    return result


@helper
def _list_holders(base: int, address: int, room: int) -> int:
    """Write a row of two words for each holder: its id, and its descriptor server."""
    rows = at(address, np.int64)
    record = load(base + HOLDERS + NEXT)
    for row in range(min(room, _count(base, HOLDERS))):
        rows[2 * row] = load(base + record + HOLDER)
        rows[2 * row + 1] = load(base + record + _FD_SERVER)
        record = load(base + record + NEXT)
    return _count(base, HOLDERS)


@helper
def _dispatch(
    base: int, descriptor: int, holder: int, opcode: int, token: int, a: int, b: int, c: int
) -> int:
    if opcode == ALLOCATE:
        return _allocate(base, descriptor, holder, token, a, b, c)
    if opcode == PUBLISH:
        return _publish(base, a, b != 0)
    if opcode == TAKE:
        return _take(base, holder, token)
    if opcode == POLL:
        return _poll(base, holder, a, b, c)
    if opcode == RECLAIM:
        return _reclaim(base, holder, token, a)
    if opcode == LIST_HOLDERS:
        return _list_holders(base, a, b)
    if opcode == MAKE_OFFER:
        store(base, a + MESSAGE, b)
        _move(base, a, OFFERS, False)
    elif opcode == FREE:
        free(base, a)
    elif opcode == RETAIN:
        store(base, a + TOKEN, NO_TOKEN)
    elif opcode == SET_HOLDER:
        store(base, a + _PROCESS, b)
        store(base, a + _FD_SERVER, c)
    else:  # CLOSE or NOTIFY_ALL.
        if opcode == CLOSE:
            swap(base + IS_CLOSED, 1)
        for head in range(RECEIVERS, OFFERS + 1, LIST_STEP):
            _notify_queue(base, head)
    return 0


@helper
def _spin_for_value(base: int, limit_ns: int) -> None:
    """Spin until a message is buffered or offered, or the channel is closed.

    A sender on another core is worth a short wait without yielding. One on this core needs it at once.
    """
    pairs = scratch(6, np.int64)
    pairs[0] = base + QUEUE + COUNT
    pairs[2] = base + OFFERS + COUNT
    pairs[4] = base + IS_CLOSED
    pairs[1] = pairs[3] = pairs[5] = 1
    conditions = address_of(pairs)
    if spin(conditions, 3, 0):
        return
    if libc("sched_getcpu", (0,)) == load(base + SENDER_CPU):
        syscall(SYS_SCHED_YIELD, 0, 0, 0, 0)
    else:
        deadline = nanoseconds() + _NO_YIELD_NS
        while nanoseconds() < deadline and not spin(conditions, 3, 1):
            pass
    spin(conditions, 3, limit_ns)


@kernel
def operate(
    base: int, mapped: int, descriptor: int, holder: int, opcode: int, token: int, a: int, b: int, c: int
) -> int:
    """Run one opcode as a transaction, and wake the calls that it lets go on.

    Args:
        base: Where this process has mapped the first `mapped` bytes of the file `descriptor`.
        holder: With `token`, the owner of the records that the operation makes, takes or reclaims.
    """
    if opcode == TAKE and a:
        _spin_for_value(base, a)
    elif opcode in (PUBLISH, MAKE_OFFER):
        at(base + SENDER_CPU, np.int64)[0] = libc("sched_getcpu", (0,))

    error = lock_mutex(base)
    if error == OWNER_DIED:
        swap(base + NEEDS_REPAIR, 1)
        libc("pthread_mutex_consistent", (base,))
    elif error:
        return AGAIN

    result = AGAIN
    if load(base + FILE_SIZE) <= mapped:  # The log may name any record, so a repair too needs the whole file.
        if load(base + NEEDS_REPAIR):
            roll_back(base)
            swap(base + NEEDS_REPAIR, 0)
            _settle(base)
        result = _dispatch(base, descriptor, holder, opcode, token, a, b, c)
        commit(base)
        affects_nobody = (
            opcode in (POLL, LIST_HOLDERS, FREE, RETAIN)
            or (opcode == ALLOCATE and b == IN_USE)
            or (opcode == TAKE and result <= 0)
        )
        if not affects_nobody:
            _settle(base)
    libc("pthread_mutex_unlock", (base,))
    return result
