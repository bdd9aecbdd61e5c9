"""A blocked call, and its seats on the channels that may end its wait."""

import secrets
import select
import socket
from array import array
from queue import Empty, SimpleQueue
from typing import Any

from paceline.csp.channels.shm.entries import kernels
from paceline.shm.libc import BELL_PREFIX
from paceline.shm.wait import AWAKE_NS
from paceline.wire.stream import private

NAP_SECONDS = 0.1
_LONGEST_NAP_SECONDS, _LONGEST_SLEEP_SECONDS = 5.0, 3600.0
_nappers: set[int] = set()


class Seat:
    """On a shared channel it has a `record`, and the address and a view of that record's counter of pokes."""

    __slots__ = ("address", "core", "is_accepted", "item", "pokes", "record", "role", "seen", "waiter")
    address: int
    pokes: memoryview

    def __init__(self, waiter: "Waiter", core: Any, role: int, item: Any = None) -> None:
        self.waiter, self.core, self.role, self.item = waiter, core, role, item
        self.record = self.seen = 0
        self.is_accepted = False


class Waiter:
    """Among threads it sleeps on a lock. With seats in shared memory it spins, and then sleeps on a socket.

    A futex would do for one channel, but before Linux 5.16 not for several.
    """

    __slots__ = ("_bell", "_is_idle", "_name", "_words", "gate", "is_cancelled", "seats")

    def __init__(self) -> None:
        self.seats: list[Seat] = []
        self.is_cancelled = self._is_idle = False
        self.gate: SimpleQueue[None] = SimpleQueue()
        self._words: array | None = None
        self._bell: socket.socket | None = None

    def sit(self, core: Any, role: int, item: Any = None) -> Seat:
        self.seats.append(seat := Seat(self, core, role, item))
        core.enter(seat)
        return seat

    def rise(self, seat: Seat) -> bool:
        """Whether it was an offer that had been accepted."""
        is_accepted = seat.core.leave(seat)
        self.seats.remove(seat)
        return is_accepted

    def close(self) -> None:
        while self.seats:
            self.rise(self.seats[-1])
        if self._bell:
            self._bell.close()
            self._bell = None

    def wake(self) -> None:
        """From any thread of this process."""
        self.gate.put(None)
        if self._words:
            kernels().poke(self._words.buffer_info()[0])

    def cancel(self) -> None:
        self.is_cancelled = True
        self.wake()

    def sleep(self, seconds: float) -> None:
        """Until something has changed since the last return, at most `seconds`. It may return early."""
        for seat in self.seats:
            if seat.record:
                self._watch(seconds)
                break
        else:
            try:
                self.gate.get(True, min(seconds, _LONGEST_SLEEP_SECONDS))
            except Empty:
                return
        while not self.gate.empty():
            self.gate.get()

    def _watch(self, seconds: float) -> None:
        seats, watch = [seat for seat in self.seats if seat.record], kernels().watch
        words = self._words = self._words or array("q", (0, 0))
        pairs = array("q", (words.buffer_info()[0], words[0] + 1))
        for seat in seats:
            pairs.extend((seat.address, seat.seen + 1))
        table, awake = pairs.buffer_info()[0], 0 if self._is_idle else int(min(AWAKE_NS, 1e9 * seconds))
        self._is_idle = False
        if self.gate.empty() and not watch(table, len(seats) + 1, awake, 0) and 1e9 * seconds > awake + 1:
            bell = self._bell or self._hang_bell()
            if not watch(table, len(seats) + 1, 0, self._name):
                self._is_idle = not self._nap(bell, seconds)
        for seat in seats:
            seat.seen = seat.pokes[0]

    def _hang_bell(self) -> socket.socket:
        self._name = secrets.randbits(62) + 1
        self._bell = private(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        self._bell.bind(BELL_PREFIX + self._name.to_bytes(8, "little"))
        return self._bell

    def _nap(self, bell: socket.socket, seconds: float) -> bool:
        """Naps end so that dead processes are found. The more threads nap, the longer each does."""
        try:
            _nappers.add(id(self))
            nap = min(NAP_SECONDS * max(1, len(_nappers) / 4), _LONGEST_NAP_SECONDS)
            poll = select.poll()
            poll.register(bell, select.POLLIN)
            return bool(poll.poll(1000 * min(seconds, nap)) and bell.recv(1))
        finally:
            _nappers.discard(id(self))
