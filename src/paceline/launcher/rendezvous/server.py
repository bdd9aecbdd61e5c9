"""Decides, in the launcher at the rendezvous endpoint, when an attempt starts and stops, and on which hosts.

Torchelastic's own rendezvous unpickles what it finds in a store that anyone can write.
"""

import ipaddress
import itertools
import math
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec import Struct, structs

from paceline.cluster.address import LOOPBACK
from paceline.errors import name_ranks
from paceline.launcher.rendezvous import messages
from paceline.launcher.rendezvous.messages import (
    LOST_HOST,
    Attempt,
    Failure,
    History,
    Host,
    Outcome,
    Terms,
    Verdict,
)
from paceline.wire.address import Address
from paceline.wire.connection import Connection
from paceline.wire.listener import Listener
from paceline.wire.loop import Loop
from paceline.wire.tcp import SocketStream, is_silence

SERVICE = "rendezvous"
LOOK_SECONDS = 0.25
_STOP_SECONDS = 45  # A launcher gives its workers 30 at most.
_FAREWELL_SECONDS = 5


class Deadlines(NamedTuple):
    """Seconds to wait for the least number of hosts; and then, before the first attempt, for more."""

    join_timeout: float = 600
    last_call_timeout: float = 30


class Join(Struct, tag="Join"):
    """`launcher` is a random name, by which one that comes back replaces itself."""

    launcher: str
    terms: Terms
    host: Host
    history: History


class Pool(Struct, tag="Pool"):
    """One host's servers, and in answer all hosts'. Each attempt begins with it."""

    servers: list[str]


class Stop(Struct, tag="Stop"):
    pass


class _Seat:
    """A launcher's connection, and its part in the current attempt."""

    def __init__(self, stream: SocketStream, loop: Loop) -> None:
        self.near, self.far = stream.line.getsockname()[0], stream.line.getpeername()[0]
        self.connection = Connection(stream, loop, self, Join | Pool | Outcome)
        self.join: Join | None = None
        self.attempt: Attempt | None = None
        self.servers: list[str] | None = None
        self.outcome: Outcome | None = None
        self.failed_at = math.inf

    def receive(self, message: Join | Pool | Outcome, lengths: list[int]) -> Iterator[memoryview]:
        if isinstance(message, Join):
            self.join = message
        elif isinstance(message, Pool):
            self.servers = message.servers
        elif self.servers is not None:  # Or it is late news of the attempt before.
            self._end(message)
        return iter(())

    def drained(self) -> None:
        pass

    def lost(self, cause: BaseException) -> None:
        self.drop("went down or was cut off" if is_silence(cause) else "lost its launcher")

    def drop(self, happened: str) -> None:
        self.connection.close()
        if self.attempt and not self.outcome:
            ranks = self.attempt.ranks
            text = f"host {self.attempt.host}, with {name_ranks(ranks)}, {happened}."
            self._end(Outcome(Failure(LOST_HOST, text, ranks[0]), is_finished=False))

    def _end(self, outcome: Outcome) -> None:
        self.outcome = outcome
        if outcome.failure:
            self.failed_at = time.monotonic() - outcome.failure.age


class Coordinator:
    """Has a thread of its own. Its own launcher joins like any other."""

    def __init__(self, bound: socket.socket, terms: Terms, deadlines: Deadlines) -> None:
        self._terms, self._deadlines, self._history = terms, deadlines, History()
        self._loop, self._is_open = Loop(), True
        self._callers: list[_Seat] = []
        self._seats: list[tuple[_Seat, Join]] = []
        self._working: list[_Seat] = []  # In the current attempt.
        self._former: dict[str, Host] = {}  # Of the last attempt, by launcher.
        self._store: Any = None
        self._waiting_since, self._enough_since, self._stopped_at = time.monotonic(), math.inf, math.inf
        self._has_pooled, self._is_growing, self._end = False, False, list[Verdict]()
        self._listener = Listener(Address("tcp", *bound.getsockname()[:2]), SERVICE, self._admit, bound)
        self._thread = threading.Thread(target=self._serve, name="paceline-coordinator", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._is_open = False
        self._loop.kick()
        self._thread.join()

    def _admit(self, stream: Any) -> None:
        def seat() -> None:
            try:
                self._callers.append(_Seat(stream, self._loop))
            except OSError:  # It has hung up already.
                stream.close()

        self._loop.soon(seat)

    def _serve(self) -> None:
        try:
            while self._is_open:
                self._loop.turn(LOOK_SECONDS)
                self._take_joins()
                if self._working:
                    self._follow()
                if not self._working and not self._end:
                    self._gather()
            deadline = time.monotonic() + _FAREWELL_SECONDS
            while any(each.outbox for each in self._loop.connections) and time.monotonic() < deadline:
                self._loop.turn(LOOK_SECONDS)
        finally:
            self._listener.close()
            self._loop.close()
            self._store = None

    def _take_joins(self) -> None:
        for seat in self._callers:
            if not (join := seat.join):
                continue
            for other, known in self._seats:
                if known.launcher == join.launcher:
                    other.drop("was cut off")
            if objection := self._objection(join):
                seat.connection.send(Verdict(Failure(messages.ERROR, objection), is_final=True))
            elif self._end:
                seat.connection.send(self._end[0])
            else:
                self._seats.append((seat, join))
        self._callers = [seat for seat in self._callers if seat.connection.is_open and not seat.join]
        self._seats = [(seat, join) for seat, join in self._seats if seat.connection.is_open]

    def _objection(self, join: Join) -> str | None:
        if join.terms != self._terms:
            return (
                f"This launcher has {join.terms}, but the one at the endpoint has {self._terms}. "
                "Give a job's launchers the same options, and each job an endpoint of its own."
            )
        for seat, other in self._seats if join.host.number is not None else ():
            if seat.connection.is_open and other.host.number == join.host.number:
                return f"The launcher on {other.host.name} has --node-rank {join.host.number} already."
        return None

    def _gather(self) -> None:
        now, count, deadlines = time.monotonic(), len(self._seats), self._deadlines
        self._enough_since = min(self._enough_since, now) if count >= self._terms.least else math.inf
        is_late = now >= self._waiting_since + deadlines.join_timeout
        was_last_call = is_late or now >= self._enough_since + deadlines.last_call_timeout
        if count >= self._terms.most or (count >= self._terms.least and (self._former or was_last_call)):
            self._start()
        elif is_late:
            self._announce(Verdict(Failure(LOST_HOST, self._absence()), is_final=True))

    def _absence(self) -> str:
        joins, least = [join for _, join in self._seats], self._terms.least
        present, numbers = {join.launcher for join in joins}, {join.host.number for join in joins}
        missing = ", ".join(str(host) for launcher, host in self._former.items() if launcher not in present)
        if not missing and None not in numbers:
            missing = f"node {name_ranks(set(range(self._terms.most)) - numbers)}"
        came = ", ".join(join.host.name for join in joins)
        return (
            f"The job needs {least} hosts, but after {self._deadlines.join_timeout:g} s it has "
            f"{len(joins)}: {came}.{f' Missing: {missing}.' if missing else ''}"
        )

    def _start(self) -> None:
        """Hosts go by `--node-rank`; without it, this one is first and the others keep their order."""

        def order(pair: tuple[_Seat, Join]) -> tuple[float, bool]:
            return math.inf if (number := pair[1].host.number) is None else number, not _is_here(pair[0])

        chosen = sorted(self._seats[: self._terms.most], key=order)
        # This host may know itself only as loopback, but each caller's connection shows an address of it.
        own = next((seat.near for seat, _ in chosen if not _is_here(seat)), LOOPBACK)
        hosts = [structs.replace(join.host, address=own if _is_here(s) else s.far) for s, join in chosen]
        if not self._former:  # If this coordinator replaces one, the others remember the job.
            self._history = max((join.history for _, join in chosen), key=lambda each: each.attempts)
        self._history.attempts += 1
        self._store = messages.open_store(own)
        self._working = [seat for seat, _ in chosen]
        self._has_pooled, self._is_growing, self._stopped_at = False, False, math.inf
        self._former = {join.launcher: host for (_, join), host in zip(chosen, hosts, strict=True)}
        for position, seat in enumerate(self._working):
            seat.attempt = Attempt(hosts, position, Address("tcp", own, self._store.port), self._history)
            seat.servers, seat.outcome, seat.failed_at = None, None, math.inf
            seat.connection.send(seat.attempt)

    def _follow(self) -> None:
        working, now = self._working, time.monotonic()
        outcomes = [seat.outcome for seat in working if seat.outcome]
        can_grow = not outcomes and len(working) < min(len(self._seats), self._terms.most)
        if len(outcomes) == len(working):
            self._conclude(outcomes)
        elif now > self._stopped_at + _STOP_SECONDS:
            for seat in (seat for seat in working if not seat.outcome):
                seat.drop("did not stop its workers")
        elif self._stopped_at < math.inf:
            return
        elif can_grow or any(outcome.failure for outcome in outcomes):
            self._stopped_at, self._is_growing = now, can_grow
            for seat in working:
                seat.connection.send(Stop())
        elif not self._has_pooled and all(seat.servers is not None for seat in working):
            self._has_pooled = True
            for seat in working:
                seat.connection.send(Pool([*itertools.chain(*(each.servers or () for each in working))]))

    def _conclude(self, outcomes: list[Outcome]) -> None:
        """Workers that are stopped for the job to grow may fail for want of each other."""
        failures = [
            (outcome.failure, seat.failed_at)
            for seat, outcome in zip(self._working, outcomes, strict=True)
            if outcome.failure and (outcome.failure.kind == LOST_HOST or not self._is_growing)
        ]
        first = min(failures, key=lambda pair: (pair[0].kind, pair[1]))[0] if failures else None
        is_stopped = not first and not all(outcome.is_finished for outcome in outcomes)
        verdict = Verdict(None, False) if is_stopped else messages.judge(first, self._terms, self._history)
        for seat in self._working:
            seat.attempt = None
        self._announce(verdict)
        self._working, self._store, self._waiting_since = [], None, time.monotonic()

    def _announce(self, verdict: Verdict) -> None:
        """Spare hosts hear only of the job's end."""
        self._end = [verdict] if verdict.is_final else []
        for seat in [seat for seat, _ in self._seats] if verdict.is_final else self._working:
            seat.connection.send(verdict)


def _is_here(seat: _Seat) -> bool:
    return seat.near == seat.far or ipaddress.ip_address(seat.far).is_loopback
