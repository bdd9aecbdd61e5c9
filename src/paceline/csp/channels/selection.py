"""How a call blocks: `send`, `recv` and `select` all end here, on any backend.

A blocked call has an entry in the wait queue of each of its channels on this host, which only watches.
Besides those it has at most one *pending operation*, which a peer can complete: an offer on one channel, or a
request to another host. It withdraws that, and learns whether it was too late, before it tries any other
case. So exactly one case happens, with no lock that spans channels.
"""

import math
import random
import time
from itertools import groupby
from typing import Any, Protocol

from paceline.csp.channels.core.backend import RecvSlot
from paceline.csp.channels.core.refs import ChannelRef, SelectCase
from paceline.csp.channels.core.states import ACCEPTED, HAS_PARTNER, OFFER, READY, RECEIVER, REFUSED, SENDER
from paceline.csp.channels.core.waiter import CHECK_SECONDS, Waiter, WaitQueueEntry
from paceline.csp.channels.local import LocalBackend
from paceline.csp.channels.messages import EncodedValue, detach, send_refused
from paceline.csp.channels.remote.backend import RemoteSelect
from paceline.csp.channels.remote.client import ChannelMoved
from paceline.csp.channels.shm.backend import ShmBackend
from paceline.errors import PeerError

GRACE_SECONDS = 0.5  # How long a call that is out of time waits for a partner that was there in time.
_GRACE_POLL_SECONDS = 0.001
_MIN_TIMEOUT_SECONDS = 1e-6  # What is left of a timeout must not be 0, which means not to block.
_MAX_FAST_WAIT_SECONDS = 86_400
_PARTNER_SECONDS = 0.1  # How long a select offers to one partner while others wait too.
_FIRST_BACKOFF_SECONDS = 50e-6
_MAX_DOUBLINGS = 9

rng = random.Random()  # Not the user's stream, which a select must neither follow nor advance.
_spare_entry: WaitQueueEntry | None = None  # Making one and its waiter is a tenth of a wait between threads.


def block_on(ref: ChannelRef, role: int, item: Any, slot: RecvSlot, timeout: float | None) -> bool:
    """Wait to do one send or receive that could not be done at once. False if its time ran out.

    It is `choose` with one case, after a fast path for each backend on this host.
    """
    global _spare_entry
    backend = ref.backend
    if type(backend) is ShmBackend and role == SENDER and timeout != 0 and backend.offer_briefly(item):
        return True
    is_long = timeout is None or CHECK_SECONDS < timeout < _MAX_FAST_WAIT_SECONDS
    if type(backend) is not LocalBackend or not is_long:
        waiter = Waiter()
        try:
            return choose([SelectCase(ref, role, item)], slot, timeout, waiter) is not None
        finally:
            if waiter.entries:  # An interruption may have cut short its own clean-up.
                waiter.close()

    entry, _spare_entry = _spare_entry, None  # One statement with no call, so that no other thread gets it.
    entry = entry or WaitQueueEntry(Waiter(), backend, role)
    waiter = entry.waiter
    is_recycled = False
    try:
        entry.queues = backend
        entry.role = RECEIVER if role == RECEIVER else OFFER
        entry.item = item
        if type(item) is EncodedValue:  # Its server has just left the channel to this process.
            detach(item)
        start = time.monotonic() if timeout else 0.0
        if backend.wait_fast(entry, slot, timeout):
            if waiter.wakeups.empty():
                del entry.queues, entry.item
                entry.is_accepted = False
                is_recycled = True
                _spare_entry = entry
            return True
        if timeout:
            timeout = max(timeout + start - time.monotonic(), _MIN_TIMEOUT_SECONDS)
        return choose([SelectCase(ref, role, item)], slot, timeout, waiter) is not None
    finally:
        if not is_recycled and waiter.entries:
            waiter.close()


def choose(
    cases: list[SelectCase], slot: RecvSlot, timeout: float | None, waiter: Waiter
) -> SelectCase | None:
    """Do the first of `cases` that is ready, or else the first that becomes so.

    Args:
        slot: Gets the item, if the case that is done receives.
        timeout: In seconds. With 0 it does only what is possible now, which includes meeting a blocked call.
        waiter: What the call sleeps on. Cancelling it ends the call.

    Returns:
        The case that was done, or None if the call timed out or was cancelled.
    """
    timer = _CallTimer(timeout, waiter)
    while True:
        try:
            if len(cases) == 1 and not cases[0].ref.backend.address:
                return _wait_for_one(cases[0], slot, timer)
            remote = [case for case in cases if case.ref.backend.address]
            if remote and len(remote) == len(cases):
                return _ask_server(remote, slot, max(timer.deadline - time.monotonic(), 0), waiter)
            chosen = _try_each(cases, slot, waiter)
            if chosen or timeout == 0:
                return chosen
            return _wait_for_any(cases, remote, slot, timer)
        except ChannelMoved:  # Nothing was done. Start again, on the backend that the channel now has.
            for case in cases:
                detach(case.item)


class _CallTimer:
    """Puts a call to sleep, and tells when it must end: by timeout, cancellation or the death of a peer."""

    __slots__ = ("_peer_error", "_start", "deadline", "may_block", "waiter")

    def __init__(self, timeout: float | None, waiter: Waiter) -> None:
        self._start = time.monotonic()
        self.deadline = math.inf if timeout is None else self._start + timeout
        self.may_block = self.deadline > self._start
        self.waiter = waiter
        self._peer_error: PeerError | None = None

    def sleep(self, cases: list[SelectCase], has_partner: bool, max_seconds: float = math.inf) -> bool:
        """Wait for a change on the channels of `cases`. False, at once, if the call must end."""
        if self._peer_error or self.waiter.is_cancelled:
            return False
        now = time.monotonic()
        is_late = now >= self.deadline
        if is_late or now >= self._start + CHECK_SECONDS:
            try:
                for case in cases:
                    case.ref.check_abandoned()
            except PeerError as error:
                self._peer_error = error
                return True  # For one more poll: the last holder may have acted just before it ended.
        if is_late and not (has_partner and now < self.deadline + GRACE_SECONDS):
            return False
        for case in cases:
            if case.ref.remote_death:
                max_seconds = min(max_seconds, CHECK_SECONDS)
        self.waiter.sleep(_GRACE_POLL_SECONDS if is_late else min(max_seconds, self.deadline - now))
        return True

    def conclude(self, chosen: SelectCase | None) -> SelectCase | None:
        """The result of a call that had to end, given what its withdrawn operation had done."""
        if not chosen and self._peer_error and self.may_block:
            raise self._peer_error
        return chosen


class _PendingOperation(Protocol):
    """What a peer can complete for a blocked select: a `_PendingOffer` or a `RemoteSelect`."""

    def start(self) -> None:
        """Let peers see it."""

    def is_done(self) -> bool:
        """Whether a peer has completed it."""

    def withdraw(self) -> None:
        """See to it that no peer completes it from now on. Calling this again does nothing."""

    def chosen(self) -> SelectCase | None:
        """After `withdraw`: the case that was done, if any."""


class _PendingOffer:
    """The offer of one send case on a channel of this host."""

    def __init__(self, case: SelectCase, waiter: Waiter) -> None:
        self._case = case
        self._waiter = waiter
        self._is_accepted = False

    def start(self) -> None:
        """Join the channel's queue of offers."""
        self._entry = self._waiter.enqueue(self._case.ref.host_backend, OFFER, self._case.item)

    def is_done(self) -> bool:
        """Whether the offer has been accepted."""
        return self._entry.queues.poll(OFFER, self._waiter, self._entry) == ACCEPTED

    def withdraw(self) -> None:
        """Leave the queue. The entry is looked up, since an interrupted `start` may not have stored it."""
        for entry in self._waiter.entries:
            if entry.role == OFFER:
                self._is_accepted = self._waiter.dequeue(entry)

    def chosen(self) -> SelectCase | None:
        """The case, if its offer was accepted."""
        return self._case if self._is_accepted else None


def _ask_server(cases: list[SelectCase], slot: RecvSlot, timeout: float, waiter: Waiter) -> SelectCase | None:
    """Choose among remote cases alone."""
    request = RemoteSelect(cases, slot, timeout, waiter)
    try:
        request.start()
        request.wait()
    finally:
        request.withdraw()
    return request.chosen()


def _try_each(cases: list[SelectCase], slot: RecvSlot, waiter: Waiter) -> SelectCase | None:
    """Do the first case that is possible now. Remote cases that are next to each other share a request."""
    for is_remote, run in groupby(cases, lambda case: case.ref.backend.address is not None):
        if is_remote:
            if chosen := _ask_server(list(run), slot, 0, waiter):
                return chosen
        else:
            for case in run:
                if case.attempt(slot) or _wait_for_one(case, slot, _CallTimer(0, waiter)):
                    return case
    return None


def _wait_for_one(case: SelectCase, slot: RecvSlot, timer: _CallTimer) -> SelectCase | None:
    """Block on one case of this host. A send makes its offer at once, since there is no other case."""
    backend = case.ref.host_backend
    if not (timer.may_block or backend.poll(case.role, None)):  # IDLE is 0.
        return None
    waiter = timer.waiter
    role = RECEIVER if case.role == RECEIVER else OFFER
    try:
        # `wait_fast` may have left an entry, which keeps its place in the queue.
        entry = waiter.entries[0] if waiter.entries else waiter.enqueue(backend, role, case.item)
        while True:
            state = entry.queues.poll(role, waiter, entry)
            if state == ACCEPTED or (state == READY and backend.try_recv(slot)):
                return case
            if state == REFUSED:
                raise send_refused()
            if state != READY and not timer.sleep([case], state == HAS_PARTNER):
                return timer.conclude(case if waiter.dequeue(entry) else None)
    finally:
        waiter.close()


def _wait_for_any(
    cases: list[SelectCase], remote: list[SelectCase], slot: RecvSlot, timer: _CallTimer
) -> SelectCase | None:
    """Block on several cases, of which `remote` are on another host.

    Each iteration polls the local channels, picks the *target* that the one pending operation should be for,
    and takes one step toward that. A target is a local send case, or the list of all remote cases.
    """
    waiter = timer.waiter
    local = [case for case in cases if case not in remote]
    # With no partner in sight, an offer keeps this select's place among the senders.
    first_send = next((case for case in local if case.role == SENDER), None)
    idle_target = remote or first_send
    pending: _PendingOperation | None = None
    target: SelectCase | list[SelectCase] | None = None  # That of `pending`, or of the last one.
    wanted: SelectCase | list[SelectCase] | None
    started_at = backoff = 0.0
    withdrawals = 0
    try:
        for case in local:
            waiter.enqueue(case.ref.host_backend, case.role)
        while True:
            states = [case.ref.host_backend.poll(case.role, waiter) for case in local]
            ready = local[states.index(READY)] if READY in states else None
            awaited_sends = [
                case
                for case, state in zip(local, states, strict=True)
                if state == HAS_PARTNER and case.role == SENDER
            ]
            now = time.monotonic()
            if ready:
                wanted = None
            elif not awaited_sends:
                wanted = idle_target
            elif target in awaited_sends and now < started_at + _PARTNER_SECONDS:
                wanted = target
            else:  # A partner that has been stopped must not hold up the others.
                wanted = rng.choice(awaited_sends)

            if pending:
                if pending.is_done() or (wanted is not target and now >= started_at + backoff):
                    pending.withdraw()
                    if chosen := pending.chosen():
                        return chosen
                    pending = None
                    # Without a random backoff, two selects that wait on each other could give way for ever.
                    withdrawals = min(withdrawals + 1, _MAX_DOUBLINGS)
                    backoff = rng.random() * _FIRST_BACKOFF_SECONDS * 2**withdrawals
                    continue
            elif ready:
                if ready.attempt(slot):
                    return ready
                continue
            elif wanted:
                if isinstance(wanted, SelectCase):
                    pending = _PendingOffer(wanted, waiter)
                else:
                    pending = RemoteSelect(remote, slot, math.inf, waiter)
                target = wanted
                started_at = now
                pending.start()

            if pending and wanted is not target:
                max_seconds = started_at + backoff - now
            else:
                max_seconds = _PARTNER_SECONDS if len(awaited_sends) > 1 else math.inf
            if not timer.sleep(local, bool(ready) or HAS_PARTNER in states, max_seconds):
                break
    finally:
        try:
            if pending:
                pending.withdraw()
        finally:
            waiter.close()
    return timer.conclude(pending.chosen() if pending else None)
