"""A channel that only this process can reach: a deque and a lock."""

import threading
from collections import deque
from queue import Empty
from typing import Any

from paceline.csp.channels.core.states import ACCEPTED, IDLE, LIKELY, OFFER, READY, RECEIVER, REFUSED, SENDER
from paceline.csp.channels.core.waiter import Seat, Waiter
from paceline.csp.channels.messages import CLOSED, Hand, duplicate, refusal
from paceline.csp.channels.shm.backend import SharedCore


class LocalCore:
    """Once it has a `successor` in shared memory, it passes on the calls that still come."""

    address = None
    wrap = staticmethod(duplicate)

    def __init__(self, capacity: int) -> None:
        self.successor: SharedCore | None = None
        self.is_closed = self._was_stirred = False
        self._capacity, self._lock = capacity, threading.RLock()
        self._buffer: deque[Any] = deque()
        self._seats: tuple[list[Seat], list[Seat], list[Seat]] = [], [], []
        self._receivers, self._senders, self._offers = self._seats

    def put(self, item: Any) -> bool:
        """Whether there was room."""
        with self._lock:
            if self.successor:
                return self.successor.put(item)
            if self.is_closed:
                raise refusal()
            if (count := len(self._buffer)) >= self._capacity:
                return False
            if self._receivers and count < len(self._receivers):  # Those before it have been woken.
                self._receivers[count].waiter.wake()
            self._buffer.append(item)
            return True

    def take(self, hand: Hand, spins: bool = False) -> bool:
        """Whether `hand` now has an item, or `CLOSED`."""
        with self._lock:
            if self.successor:
                return self.successor.take(hand)
            buffer = self._buffer
            if not buffer:
                if self.is_closed:
                    hand += CLOSED, self
                    return True
                if not self._offers:
                    return False
                self._accept()
            hand += buffer[0], self  # No call, and so no signal handler, comes between these two lines.
            del buffer[0]
            if self._offers or self._senders:
                self._settle()
            return True

    def put_back(self, hand: Hand) -> None:
        with self._lock:
            if self.successor:
                return self.successor.put_back(hand)
            self._buffer.appendleft(hand[0])
            return self._settle()

    def enter(self, seat: Seat) -> None:
        with self._lock:
            if self.successor:
                return self.successor.enter(seat)
            self._seats[seat.role].append(seat)
            return self._settle()

    def doze(self, seat: Seat, hand: Hand, seconds: float | None) -> bool:
        """The usual wait, cut to what it needs. If that is not enough, the waiter may keep its seat."""
        waiter, receives = seat.waiter, seat.role == RECEIVER
        with self._lock:
            if self._was_stirred or (receives and (self._buffer or self._offers)):
                return False
            waiter.seats.append(seat)
            self._seats[seat.role].append(seat)
            if self._senders or not receives:
                self._settle()
        try:
            waiter.gate.get(True, seconds)
        except Empty:
            return False
        if receives:
            with self._lock:
                if self._was_stirred or not self.take(hand):
                    return False
                self._receivers.remove(seat)
                if self._receivers and (self._buffer or self._offers):
                    self._settle()
        elif not seat.is_accepted:
            return False
        waiter.seats.clear()
        return True

    def look(self, role: int, waiter: Waiter | None, seat: Seat | None = None) -> int:
        with self._lock:
            if seat and seat.is_accepted:
                return ACCEPTED
            if self.successor:
                return self.successor.look(role, waiter, seat)
            if self.is_closed:
                return REFUSED if role == OFFER else READY
            if role == RECEIVER:
                if self._buffer or (self._offers and _has_other(self._offers, waiter)):
                    return READY
                return LIKELY if self._senders and _has_other(self._senders, waiter) else IDLE
            if role == SENDER and len(self._buffer) < self._capacity:
                return READY
            return LIKELY if _has_other(self._receivers, waiter) else IDLE

    def leave(self, seat: Seat) -> bool:
        with self._lock:
            if seat.is_accepted:
                return True
            if self.successor:
                return self.successor.leave(seat)
            if seat in (seats := self._seats[seat.role]):
                seats.remove(seat)
            self._settle()
            return False

    def close(self) -> None:
        with self._lock:
            if self.successor:
                return self.successor.close()
            try:
                self.is_closed = True
            finally:
                self.stir()
            return None

    def stir(self) -> None:
        """Have every waiting call look again, and later ones look carefully."""
        with self._lock:
            self._was_stirred = True
            for seats in self._seats:
                for seat in seats:
                    seat.waiter.wake()

    def survey(self, at_once: bool = False) -> tuple[bool, str | None]:
        """Whether no other process shares this memory, and who died sharing it."""
        return self.successor.survey(at_once) if self.successor else (True, None)

    def move_into(self, successor: SharedCore) -> None:
        """Hand over the values and the waiting calls, in their order."""
        with self._lock:
            seats = [seat for seats in self._seats for seat in seats]
            try:
                self.successor = successor  # First, because a value may hold this very channel.
                for item in reversed(self._buffer):
                    successor.put_back([item])
                if self.is_closed:
                    successor.close()
                for seat in seats:
                    successor.enter(seat)
            except BaseException:
                self.successor = None
                for seat in seats:
                    seat.record = seat.seen = 0
                raise
            finally:
                self.stir()
            for held in (self._buffer, *self._seats):
                held.clear()

    def _accept(self) -> None:
        seat = self._offers[0]
        seat.waiter.wake()  # It needs the lock to look.
        self._buffer += (seat.item,)
        seat.is_accepted = True
        del self._offers[0]

    def _settle(self) -> None:
        """Accept the offers that have room, and wake a receiver for each value, longest waiting first."""
        offers = self._offers
        while offers and len(self._buffer) < self._capacity and not self.is_closed:
            self._accept()
        if values := len(self._buffer) + len(offers):
            for seat in self._receivers:
                seat.waiter.wake()
                if not (offers and offers[0].waiter is seat.waiter) and not (values := values - 1):
                    break
        for seat in self._senders:
            seat.waiter.wake()


def _has_other(seats: list[Seat], waiter: Waiter | None) -> bool:
    return any(seat.waiter is not waiter for seat in seats)
