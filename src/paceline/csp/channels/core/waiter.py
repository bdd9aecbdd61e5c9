"""A blocked call, and its entries in the wait queues of the channels that may end its wait."""

import select
import socket
from array import array
from queue import Empty, SimpleQueue
from typing import Any, Protocol

from paceline.shm import notification
from paceline.shm.wait import AWAKE_NS
from paceline.wire.stream import close_on_fork

CHECK_SECONDS = 0.1  # How often a blocked call looks for holders that have died.
_MAX_CHECK_SECONDS = 5.0
_FULL_RATE_SLEEPERS = 4  # More threads than this each check less often, so that together they cost no more.
_MAX_SLEEP_SECONDS = 3600.0

_sleepers: set[int] = set()  # The waiters that are asleep on a socket.


class WaitQueues(Protocol):
    """A channel's wait queues, one for each role in `states`."""

    def enqueue(self, entry: "WaitQueueEntry", /) -> None:
        """Add an entry at the end of its role's queue."""

    def dequeue(self, entry: "WaitQueueEntry", /) -> bool:
        """Remove an entry. Returns whether it was an offer that had been accepted."""

    def poll(self, role: int, waiter: "Waiter | None", entry: "WaitQueueEntry | None" = None, /) -> int:
        """The state of a call in `role`. An offer gives its `entry`. A waiter is not its own partner."""


class WaitQueueEntry:
    """One waiter's place in one channel's wait queue.

    Attributes:
        item: What an offer would send.
        is_accepted: Whether a local channel has accepted the offer.
        record: The offset of its copy in a shared channel's memory, or 0. The rest are set with it.
        counter: A view that starts at that record's notification counter.
        counter_address: The counter's address.
        seen: The counter's value when the waiter last woke.
    """

    __slots__ = (
        "counter",
        "counter_address",
        "is_accepted",
        "item",
        "queues",
        "record",
        "role",
        "seen",
        "waiter",
    )
    counter: memoryview
    counter_address: int

    def __init__(self, waiter: "Waiter", queues: WaitQueues, role: int, item: Any = None) -> None:
        self.waiter = waiter
        self.queues = queues
        self.role = role
        self.item = item
        self.record = self.seen = 0
        self.is_accepted = False


class Waiter:
    """What one blocked call sleeps on.

    Among threads it sleeps on `wakeups`. With entries in shared memory it spins on their notification
    counters, and then sleeps on a socket.
    """

    __slots__ = ("_is_idle", "_notification", "_socket", "_socket_name", "entries", "is_cancelled", "wakeups")

    def __init__(self) -> None:
        self.entries: list[WaitQueueEntry] = []
        self.wakeups: SimpleQueue[None] = SimpleQueue()
        self.is_cancelled = False
        self._is_idle = False  # The last sleep timed out, so the next does not spin first.
        self._notification: array | None = None  # Its own, by which `wake` ends a sleep on the socket.
        self._socket: socket.socket | None = None

    def enqueue(self, queues: WaitQueues, role: int, item: Any = None) -> WaitQueueEntry:
        """Start to wait on a channel."""
        entry = WaitQueueEntry(self, queues, role, item)
        self.entries.append(entry)  # First, so that `close` finds it after an interruption.
        queues.enqueue(entry)
        return entry

    def dequeue(self, entry: WaitQueueEntry) -> bool:
        """Stop waiting on a channel. Returns whether the entry was an offer that had been accepted."""
        is_accepted = entry.queues.dequeue(entry)
        self.entries.remove(entry)
        return is_accepted

    def close(self) -> None:
        """Leave every queue, and close the socket. The waiter can be used again."""
        while self.entries:
            self.dequeue(self.entries[-1])
        if self._socket:
            self._socket.close()
            self._socket = None

    def wake(self) -> None:
        """End the current or the next `sleep`, from any thread of this process."""
        self.wakeups.put(None)
        if self._notification:
            notification.kernels().notify(self._notification.buffer_info()[0])

    def cancel(self) -> None:
        """Make the call give up, as if its time had run out."""
        self.is_cancelled = True
        self.wake()

    def sleep(self, seconds: float) -> None:
        """Wait until something has changed since the last return, at most `seconds`. It may return early."""
        for entry in self.entries:
            if entry.record:
                self._watch_shared_memory(seconds)
                break
        else:
            try:
                self.wakeups.get(True, min(seconds, _MAX_SLEEP_SECONDS))
            except Empty:
                return
        while not self.wakeups.empty():
            self.wakeups.get()

    def _watch_shared_memory(self, seconds: float) -> None:
        entries = [entry for entry in self.entries if entry.record]
        own = self._notification = self._notification or array("q", (0, 0))
        conditions = array("q", (own.buffer_info()[0], own[0] + 1))
        for entry in entries:
            conditions.extend((entry.counter_address, entry.seen + 1))
        address, _ = conditions.buffer_info()
        count = len(entries) + 1

        watch = notification.kernels().watch
        spin_ns = 0 if self._is_idle else int(min(AWAKE_NS, 1e9 * seconds))
        self._is_idle = False
        if self.wakeups.empty() and not watch(address, count, spin_ns, 0) and 1e9 * seconds > spin_ns + 1:
            sleeper = self._socket or self._open_socket()
            if not watch(address, count, 0, self._socket_name):
                self._is_idle = not self._sleep_on(sleeper, seconds)
        for entry in entries:
            entry.seen = entry.counter[0]

    def _open_socket(self) -> socket.socket:
        self._socket = close_on_fork(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        self._socket_name = notification.bind(self._socket)
        return self._socket

    def _sleep_on(self, sleeper: socket.socket, seconds: float) -> bool:
        """Whether a datagram came. It returns early, because a holder that dies sends none."""
        try:
            _sleepers.add(id(self))
            interval = min(CHECK_SECONDS * max(1, len(_sleepers) / _FULL_RATE_SLEEPERS), _MAX_CHECK_SECONDS)
            poll = select.poll()
            poll.register(sleeper, select.POLLIN)
            return bool(poll.poll(1000 * min(seconds, interval)) and sleeper.recv(1))
        finally:
            _sleepers.discard(id(self))
