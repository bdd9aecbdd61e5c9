"""The one way to wait on channels: `send`, `recv` and `select` all end here, at any reach.

A waiting call has a seat on each channel of this host, which only watches. Beside those it has at most one
stake that others can settle: an offer on one channel, or a request to another host. It withdraws the stake,
and learns whether that came too late, before it acts on anything else. So exactly one case happens.
"""

import math
import random
import time
from itertools import groupby
from typing import Any

from paceline.csp.channels.core.refs import Case, Hold
from paceline.csp.channels.core.states import ACCEPTED, LIKELY, OFFER, READY, RECEIVER, REFUSED, SENDER
from paceline.csp.channels.core.waiter import NAP_SECONDS, Seat, Waiter
from paceline.csp.channels.local import LocalCore
from paceline.csp.channels.messages import Hand, Packed, detach, refusal
from paceline.csp.channels.remote.client import Moved, Request
from paceline.csp.channels.shm.backend import SharedCore
from paceline.errors import PeerError

GRACE_SECONDS = 0.5  # How long a call that is out of time waits for a partner who was there in time.
_LAST_SECONDS, _GLANCE_SECONDS, _DAY_SECONDS = 1e-6, 0.001, 86_400
_FIRST_PAUSE_SECONDS, _MAX_DOUBLINGS = 50e-6, 9

dice = random.Random()  # Not the user's stream, which a select must neither follow nor advance.
_spare: Seat | None = None  # Making one is a tenth of a wait between threads.


def wait_for(hold: Hold, role: int, item: Any, hand: Hand, timeout: float | None) -> bool:
    """One send or receive that could not be done at once. False if its time ran out."""
    global _spare
    core = hold.core
    if type(core) is SharedCore and role == SENDER and timeout != 0 and core.offer_briefly(item):
        return True
    seat, _spare = _spare, None
    seat = seat or Seat(Waiter(), core, role)
    waiter: Any = seat.waiter
    try:
        if type(core) is LocalCore and (timeout is None or NAP_SECONDS < timeout < _DAY_SECONDS):
            seat.core, seat.role, seat.item = core, RECEIVER if role == RECEIVER else OFFER, item
            if type(item) is Packed:  # Its home has just left the channel to this process.
                detach(item)
            start = time.monotonic() if timeout else 0.0
            if core.doze(seat, hand, timeout):
                if waiter.gate.empty():
                    seat.core, seat.item, seat.is_accepted = None, None, False
                    _spare, waiter = seat, None
                return True
            timeout = timeout and max(timeout + start - time.monotonic(), _LAST_SECONDS)
        return choose([Case(hold, role, item)], hand, timeout, waiter) is not None
    finally:
        if waiter is not None and waiter.seats:
            waiter.close()


def choose(cases: list[Case], hand: Hand, timeout: float | None, waiter: Waiter) -> Case | None:
    """Do the first of `cases` that is ready, or else the first that comes to be. None if none does."""
    clock = _Clock(timeout, waiter)
    while True:
        try:
            if len(cases) == 1 and not cases[0].hold.core.address:
                return _wait_for_one(cases[0], hand, clock)
            far = [case for case in cases if case.hold.core.address]
            if far and len(far) == len(cases):
                return _ask(far, hand, max(clock.deadline - time.monotonic(), 0), waiter)
            if (chosen := _first_ready(cases, hand, waiter)) or timeout == 0:
                return chosen
            return _wait_for_any(cases, far, hand, clock)
        except Moved:
            for case in cases:
                detach(case.item)


class _Clock:
    """The time that one call has."""

    __slots__ = ("_desertion", "_start", "deadline", "waiter")

    def __init__(self, timeout: float | None, waiter: Waiter) -> None:
        self._start, self.waiter = time.monotonic(), waiter
        self.deadline = math.inf if timeout is None else self._start + timeout
        self._desertion: PeerError | None = None

    @property
    def waits(self) -> bool:
        return self.deadline > self._start

    def sleep(self, cases: list[Case], has_partner: bool, most: float = math.inf) -> bool:
        """Wait for a change. False, at once, if the call must end."""
        if self._desertion or self.waiter.is_cancelled:
            return False
        now = time.monotonic()
        is_late = now >= self.deadline
        if is_late or now >= self._start + NAP_SECONDS:
            try:
                for case in cases:
                    case.hold.check_company()
            except PeerError as desertion:
                self._desertion = desertion
                return True  # For one more look: the last holder may have acted just before it ended.
        if is_late and not (has_partner and now < self.deadline + GRACE_SECONDS):
            return False
        for case in cases:
            if case.hold.death:
                most = min(most, NAP_SECONDS)
        self.waiter.sleep(_GLANCE_SECONDS if is_late else min(most, self.deadline - now))
        return True

    def conclude(self, chosen: Case | None) -> Case | None:
        """The outcome of a call that had to end, once it has withdrawn its stake."""
        if not chosen and self._desertion and self.waits:
            raise self._desertion
        return chosen


class _Offer:
    """A stake on this host. `Request` is the other kind."""

    def __init__(self, case: Case, waiter: Waiter) -> None:
        self._case, self._waiter, self._is_accepted = case, waiter, False

    def start(self) -> None:
        self._seat = self._waiter.sit(self._case.hold.core, OFFER, self._case.item)

    def is_settled(self) -> bool:
        return self._seat.core.look(OFFER, self._waiter, self._seat) == ACCEPTED

    def withdraw(self) -> None:
        for seat in self._waiter.seats:
            if seat.role == OFFER:
                self._is_accepted = self._waiter.rise(seat)

    def outcome(self) -> Case | None:
        return self._case if self._is_accepted else None


def _ask(cases: list[Case], hand: Hand, timeout: float, waiter: Waiter) -> Case | None:
    request = Request(cases, hand, timeout, waiter)
    try:
        request.start()
        request.wait()
    finally:
        request.withdraw()
    return request.outcome()


def _first_ready(cases: list[Case], hand: Hand, waiter: Waiter) -> Case | None:
    for is_far, run in groupby(cases, lambda case: case.hold.core.address is not None):
        if is_far:
            if chosen := _ask(list(run), hand, 0, waiter):
                return chosen
        else:
            for case in run:
                if case.attempt(hand) or _wait_for_one(case, hand, _Clock(0, waiter)):
                    return case
    return None


def _wait_for_one(case: Case, hand: Hand, clock: _Clock) -> Case | None:
    core, waiter, role = case.hold.core, clock.waiter, RECEIVER if case.role == RECEIVER else OFFER
    if not (clock.waits or core.look(case.role, None)):
        return None
    try:
        seat = waiter.seats[0] if waiter.seats else waiter.sit(core, role, case.item)
        while True:
            state = seat.core.look(role, waiter, seat)
            if state == ACCEPTED or (state == READY and core.take(hand)):
                return case
            if state == REFUSED:
                raise refusal()
            if state != READY and not clock.sleep([case], state == LIKELY):
                return clock.conclude(case if waiter.rise(seat) else None)
    finally:
        waiter.close()


def _wait_for_any(cases: list[Case], far: list[Case], hand: Hand, clock: _Clock) -> Case | None:
    waiter, near = clock.waiter, [case for case in cases if case not in far]
    # With no partner in sight, an offer keeps this select's place among the senders.
    usual: object = far or next((case for case in near if case.role == SENDER), None)
    stake: _Offer | Request | None = None
    target, since, pause, changes = None, 0.0, 0.0, 0
    try:
        for case in near:
            waiter.sit(case.hold.core, case.role)
        while True:
            states = [case.hold.core.look(case.role, waiter) for case in near]
            ready = near[states.index(READY)] if READY in states else None
            likely = [
                c for c, state in zip(near, states, strict=True) if state == LIKELY and c.role == SENDER
            ]
            now = time.monotonic()
            if ready or not likely:
                wanted = None if ready else usual
            else:  # A partner that has been stopped must not hold up the others.
                wanted = target if target in likely and now < since + NAP_SECONDS else dice.choice(likely)
            if stake and (stake.is_settled() or (wanted is not target and now >= since + pause)):
                stake.withdraw()
                if chosen := stake.outcome():
                    return chosen
                # Two selects that face each other may give way to each other for ever, but for this.
                stake, changes = None, min(changes + 1, _MAX_DOUBLINGS)
                pause = dice.random() * _FIRST_PAUSE_SECONDS * 2**changes
                continue
            if ready and not stake:
                if ready.attempt(hand):
                    return ready
                continue
            if wanted and not stake:
                stake = (
                    _Offer(wanted, waiter) if type(wanted) is Case else Request(far, hand, math.inf, waiter)
                )
                target, since = wanted, now
                stake.start()
            is_changing = stake and wanted is not target
            most = since + pause - now if is_changing else NAP_SECONDS if len(likely) > 1 else math.inf
            if not clock.sleep(near, bool(ready) or LIKELY in states, most):
                break
    finally:
        try:
            if stake:
                stake.withdraw()
        finally:
            waiter.close()
    return clock.conclude(stake.outcome() if stake else None)
