"""The backend of a channel that only this process can reach: a deque and a lock.

This mirrors `shm/operations.py`, the same state machine in Numba. They are apart on purpose, since threads
need neither encoding nor a compiler. A change to `_accept`, `_settle` or `poll` belongs in both.
"""

import threading
from collections import deque
from queue import Empty
from typing import Any

from paceline.csp.channels.core.backend import ITEM, HolderStatus, HostBackend, RecvSlot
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
from paceline.csp.channels.core.waiter import Waiter, WaitQueueEntry
from paceline.csp.channels.messages import CLOSED, duplicate, send_refused

_ALONE = HolderStatus(is_alone=True, dead=None)


class LocalBackend:
    """A `HostBackend` among threads.

    Once it has moved into shared memory, it forwards the calls that still come to its `successor`.
    """

    address = None
    to_item = staticmethod(duplicate)

    def __init__(self, capacity: int) -> None:
        self.successor: HostBackend | None = None
        self._capacity = capacity
        self._is_closed = False
        self._can_wait_fast = True  # Until something happens that `wait_fast` does not look for.
        self._lock = threading.RLock()
        self._buffer: deque[Any] = deque()
        self._queues: tuple[list[WaitQueueEntry], ...] = [], [], []  # By role.
        self._receivers, self._senders, self._offers = self._queues

    def try_send(self, item: Any) -> bool:
        """Buffer an item if there is room."""
        with self._lock:
            if self.successor:
                return self.successor.try_send(item)
            if self._is_closed:
                raise send_refused()
            count = len(self._buffer)
            if count >= self._capacity:
                return False
            if self._receivers and count < len(self._receivers):  # Those before it have been woken.
                self._receivers[count].waiter.wake()
            self._buffer.append(item)
            return True

    def try_recv(self, slot: RecvSlot, spins: bool = False) -> bool:
        """Fill `slot` with the next buffered or offered item, or with `CLOSED`."""
        with self._lock:
            if self.successor:
                return self.successor.try_recv(slot)
            buffer = self._buffer
            if not buffer:
                if self._is_closed:
                    slot += CLOSED, self
                    return True
                if not self._offers:
                    return False
                self._accept()
            slot += buffer[0], self  # No call, and so no signal handler, comes between these two lines.
            del buffer[0]
            if self._offers or self._senders:
                self._settle()
            return True

    def put_back(self, slot: RecvSlot) -> None:
        """Return an item to the front of the buffer."""
        with self._lock:
            if self.successor:
                self.successor.put_back(slot)
                return
            self._buffer.appendleft(slot[ITEM])
            self._settle()

    def close(self) -> None:
        """Close the channel, and wake every blocked call."""
        with self._lock:
            if self.successor:
                self.successor.close()
                return
            try:
                self._is_closed = True
            finally:
                self.notify_all()

    def enqueue(self, entry: WaitQueueEntry) -> None:
        """Add an entry to its role's wait queue."""
        with self._lock:
            if self.successor:
                self.successor.enqueue(entry)
                return
            self._queues[entry.role].append(entry)
            self._settle()

    def dequeue(self, entry: WaitQueueEntry) -> bool:
        """Remove an entry. Returns whether it was an offer that had been accepted."""
        with self._lock:
            if entry.is_accepted:
                return True
            if self.successor:
                return self.successor.dequeue(entry)
            queue = self._queues[entry.role]
            if entry in queue:
                queue.remove(entry)
            self._settle()
            return False

    def poll(self, role: int, waiter: Waiter | None, entry: WaitQueueEntry | None = None) -> int:
        """The state of a call in `role`."""
        with self._lock:
            if entry and entry.is_accepted:
                return ACCEPTED
            if self.successor:
                return self.successor.poll(role, waiter, entry)
            if self._is_closed:
                return REFUSED if role == OFFER else READY
            if role == RECEIVER:
                if self._buffer or (self._offers and _has_other(self._offers, waiter)):
                    return READY
                return HAS_PARTNER if self._senders and _has_other(self._senders, waiter) else IDLE
            if role == SENDER and len(self._buffer) < self._capacity:
                return READY
            return HAS_PARTNER if _has_other(self._receivers, waiter) else IDLE

    def wait_fast(self, entry: WaitQueueEntry, slot: RecvSlot, seconds: float | None) -> bool:
        """Block for one receive or offer, sleeping once: the usual wait between threads, cut to the least.

        Returns:
            Whether the call is done. If not, the general algorithm takes over, and the entry may keep its
            place in the queue.
        """
        waiter = entry.waiter
        receives = entry.role == RECEIVER
        with self._lock:
            if not self._can_wait_fast or (receives and (self._buffer or self._offers)):
                return False
            waiter.entries.append(entry)
            self._queues[entry.role].append(entry)
            if self._senders or not receives:
                self._settle()
        try:
            waiter.wakeups.get(True, seconds)
        except Empty:
            return False
        if receives:
            with self._lock:
                if not (self._can_wait_fast and self.try_recv(slot)):
                    return False
                self._receivers.remove(entry)
                if self._receivers and (self._buffer or self._offers):
                    self._settle()
        elif not entry.is_accepted:
            return False
        waiter.entries.clear()
        return True

    def notify_all(self) -> None:
        """Make every blocked call poll again, and later ones use the general algorithm."""
        with self._lock:
            self._can_wait_fast = False
            for queue in self._queues:
                for entry in queue:
                    entry.waiter.wake()

    def check_holders(self, force: bool = False) -> HolderStatus:
        """The successor's answer. Until there is one, no other process shares this channel's memory."""
        return self.successor.check_holders(force) if self.successor else _ALONE

    def move_into(self, successor: HostBackend) -> None:
        """Hand over the buffered items and the blocked calls, in their order. On failure they stay here."""
        with self._lock:
            entries = [entry for queue in self._queues for entry in queue]
            try:
                self.successor = successor  # First, because an item may hold this very channel.
                for item in reversed(self._buffer):
                    successor.put_back([item])
                if self._is_closed:
                    successor.close()
                for entry in entries:
                    successor.enqueue(entry)
            except BaseException:
                self.successor = None
                for entry in entries:
                    entry.record = entry.seen = 0
                raise
            finally:
                self.notify_all()
            self._buffer.clear()
            for queue in self._queues:
                queue.clear()

    def _accept(self) -> None:
        """Move the oldest offer's item into the buffer."""
        entry = self._offers[0]
        entry.waiter.wake()  # It cannot poll until the lock is free.
        # No call, and so no signal handler, comes between these three lines.
        self._buffer += (entry.item,)
        entry.is_accepted = True
        del self._offers[0]

    def _settle(self) -> None:
        """Accept the offers that have room, and wake a receiver for each value, longest waiting first."""
        offers = self._offers
        while offers and len(self._buffer) < self._capacity and not self._is_closed:
            self._accept()
        values = len(self._buffer) + len(offers)
        if values:
            for entry in self._receivers:
                entry.waiter.wake()
                if offers and offers[0].waiter is entry.waiter:  # A select cannot take its own offer.
                    continue
                values -= 1
                if not values:
                    break
        for entry in self._senders:
            entry.waiter.wake()


def _has_other(queue: list[WaitQueueEntry], waiter: Waiter | None) -> bool:
    return any(entry.waiter is not waiter for entry in queue)
