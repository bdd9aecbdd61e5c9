"""A channel that lives on another host. Its home runs each call, and one connection carries them all.

Only the link's own thread touches the connection, so Ctrl-C never lands inside a frame.
"""

import contextlib
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from paceline.csp.channels.core import refs
from paceline.csp.channels.core.leases import Lease, Lender
from paceline.csp.channels.core.refs import Case, Ticket
from paceline.csp.channels.core.states import RECEIVER
from paceline.csp.channels.core.waiter import Waiter
from paceline.csp.channels.local import LocalCore
from paceline.csp.channels.messages import CLOSED, Hand, Packed, pack, refusal
from paceline.csp.channels.remote.protocol import (
    SERVICE,
    Answer,
    Choose,
    Goodbye,
    Legacy,
    Order,
    Outcome,
    Verb,
    parts_of,
    room_for,
)
from paceline.errors import PeerError
from paceline.wire.address import Address
from paceline.wire.connection import BadFrame, Connection
from paceline.wire.dial import dial
from paceline.wire.loop import Loop
from paceline.wire.tcp import SILENT_SECONDS

_numbers = itertools.count(1)


class Moved(Exception):
    """The channel's home has left it to this process. The call had no effect, and can be made again."""


class Question:
    """A message that waits for its answer."""

    def __init__(self, link: "Link", waiter: Waiter) -> None:
        self.number, self.link, self.waiter = next(_numbers), link, waiter
        self.answer: Answer | None = None

    def hear(self, answer: Answer, _value: Packed | None = None) -> None:
        self.answer = answer
        self.waiter.wake()

    def wait_until(self, due: float, heeds_cancel: bool = False) -> None:
        """A home that lets an answer be long overdue is given up."""
        while not (self.answer or (heeds_cancel and self.waiter.is_cancelled)):
            left = max(due, self.link.busy_at) + SILENT_SECONDS - time.monotonic()
            if left <= 0:
                self.link.loop.soon(self.link.give_up)
            self.waiter.sleep(max(left, 1))

    def checked(self) -> Answer:
        assert self.answer
        if self.answer.outcome is Outcome.MOVED:
            raise Moved
        if self.answer.outcome is Outcome.FAILED:
            raise PeerError(self.answer.failure)
        return self.answer


class Link:
    """This process's connection to one home. All but `order`, `close` and `finish` runs on its thread."""

    def __init__(self, address: str) -> None:
        self.address, self.loop, self.is_open, self.busy_at = address, Loop(), True, 0.0
        self.joined: set[str] = set()
        self._connection: Connection | None = None
        self._questions: dict[int, Question] = {}
        self._legacies: dict[str, list[Packed]] = {}
        self._end = Answer(0, Outcome.MOVED)
        self._is_leased, self._is_running, self._is_reading = True, True, False
        self._thread = threading.Thread(target=self._run, name="paceline-channel-link", daemon=True)
        running.add(self)
        self._thread.start()

    def order(self, verb: Verb, ticket: Ticket | None = None, value: Packed | None = None) -> None:
        question = Question(self, Waiter())
        message = Order(question.number, verb, ticket, value.header if value else None)
        self.loop.soon(partial(self.ask, question, message, list(parts_of(value))))
        question.wait_until(time.monotonic())
        question.checked()

    def close(self) -> None:
        self._is_leased = False
        self.loop.soon(partial(setattr, self, "_is_running", False))

    def finish(self) -> None:
        """As the process ends well."""
        if not self._is_leased:
            return self._thread.join(SILENT_SECONDS)
        with contextlib.suppress(Moved, PeerError):
            return self.order(Verb.FAREWELL)

    def ask(self, question: Question, message: Order | Choose, parts: Sequence[memoryview]) -> None:
        if not (self._connection and self.is_open):
            return question.hear(self._end)
        self._questions[question.number] = question
        try:
            return self._connection.send(message, parts)
        except ValueError as error:
            return self._questions.pop(question.number).hear(Answer(0, Outcome.FAILED, failure=str(error)))

    def tell(self, verb: Verb, ticket: Ticket) -> None:
        if self._connection:
            self._connection.send(Order(0, verb, ticket))

    def cancel(self, question: Question) -> None:
        if self._connection and question.number in self._questions:
            self._connection.send(Order(question.number, Verb.CANCEL))
        elif not question.answer:
            question.hear(Answer(0, Outcome.NOTHING))

    def give_up(self) -> None:
        self.lost(TimeoutError(f"it did not answer for {SILENT_SECONDS:g} s"))

    def receive(self, message: Answer | Legacy | Goodbye, lengths: list[int]) -> Iterator[memoryview]:
        if isinstance(message, Goodbye):
            return self._inherit(message.closed)
        value, self._is_reading = room_for(message.header, lengths), True
        yield from parts_of(value)
        self._is_reading = False
        if isinstance(message, Legacy):
            self._legacies.setdefault(message.name, []).append(value)  # type: ignore[arg-type]
        elif question := self._questions.get(message.number):
            question.hear(message, value)
            del self._questions[message.number]
        return None

    def drained(self) -> None:
        pass

    def lost(self, cause: BaseException) -> None:
        self._fail(f"The connection to its home was lost ({cause}). A call under way may or may not count.")

    def _run(self) -> None:
        try:
            stream = dial(Address.parse(self.address), SERVICE)
        except Exception as error:  # The callers must hear of it, whatever it is.
            self._fail(f"Its home does not answer ({error}). Every process that held it may have ended.")
        else:
            self._connection = Connection(stream, self.loop, self, Answer | Legacy | Goodbye)
        while self._is_running:
            if self.loop.turn(None) and (self._is_reading or (self._connection and self._connection.outbox)):
                self.busy_at = time.monotonic()
        self.loop.close()
        running.discard(self)

    def _fail(self, reason: str) -> None:
        self._stop(Answer(0, Outcome.FAILED, failure=f"Cannot use the channel at {self.address}. {reason}"))

    def _stop(self, end: Answer) -> None:
        if self.is_open:
            self.is_open, self._end = False, end
            if self._connection:
                self._connection.close()
            while self._questions:
                self._questions.popitem()[1].hear(end)

    def _inherit(self, closed: list[str]) -> None:
        for hold in filter(None, map(refs.known.get, list(self.joined))):
            core = LocalCore(0)
            for value in reversed(self._legacies.pop(hold.name, [])):
                core.put_back([value])
            core.close() if hold.name in closed else core.stir()
            hold.core, hold.death = core, f"its home, the process at {self.address}, has ended"
        self._stop(self._end)


running: set[Link] = set()
_link_to = Lender(Link)


class RemoteCore:
    """Nothing happens here at once: `choice` makes a `Request`. It connects when it is first used."""

    def __init__(self, ticket: Ticket) -> None:
        self.ticket = Ticket(ticket.name, ticket.capacity, ticket.kinds, ticket.address, ticket.doors)
        self.address, self._process = ticket.address, os.getpid()
        self._lease: Lease[Link] | None = None

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and self._lease and self._process == os.getpid():
            link = self._lease.it
            link.joined.discard(self.ticket.name)
            link.loop.soon(partial(link.tell, Verb.LEAVE, self.ticket))

    @property
    def link(self) -> Link:
        if not self._lease:
            with refs.lock:
                lease = _link_to(self.address)
                lease.it.joined.add(self.ticket.name)
                lease.it.loop.soon(partial(lease.it.tell, Verb.JOIN, self.ticket))
                self._lease = lease
        return self._lease.it

    def wrap(self, value: Any, _move: bool) -> Packed:
        return pack(value)

    def put(self, _item: Any) -> bool:
        return False

    def take(self, _hand: Hand, _spins: bool = False) -> bool:
        return False

    def put_back(self, hand: Hand) -> None:
        with contextlib.suppress(PeerError):
            try:
                self.link.order(Verb.PUT_BACK, self.ticket, hand[0])
            except Moved:
                self._heir().put_back(hand)

    def close(self) -> None:
        try:
            self.link.order(Verb.CLOSE, self.ticket)
        except Moved:
            self._heir().close()

    def tell(self, verb: Verb, ticket: Ticket) -> None:
        """If the home is gone, the channel's next call says so."""
        with contextlib.suppress(Moved, PeerError):
            self.link.order(verb, ticket)

    def _heir(self) -> LocalCore:
        return refs.known[self.ticket.name].core


class Request(Question):
    """A choice among far channels. The first one's home makes it, and reaches the others for itself."""

    def __init__(self, cases: list[Case], hand: Hand, timeout: float, waiter: Waiter) -> None:
        self._cores = [case.hold.core for case in cases]
        if not all(core.address for core in self._cores):
            raise Moved
        super().__init__(self._cores[0].link, waiter)
        self._cases, self._hand, self._timeout = cases, hand, timeout

    def start(self) -> None:
        values = [None if case.role == RECEIVER else pack(case.item) for case in self._cases]
        cases: list[tuple[Ticket, bytes | None, int]] = [
            (core.ticket, value.header, len(value.parts)) if value else (core.ticket, None, 0)
            for core, value in zip(self._cores, values, strict=True)
        ]
        message = Choose(self.number, cases, self._timeout)
        self.link.loop.soon(partial(self.link.ask, self, message, list(parts_of(*values))))

    def wait(self) -> None:
        self.wait_until(time.monotonic() + self._timeout, heeds_cancel=True)

    def is_settled(self) -> bool:
        return self.answer is not None

    def withdraw(self) -> None:
        if not self.answer:
            self.link.loop.soon(partial(self.link.cancel, self))
            self.wait_until(time.monotonic())
            self.waiter.wake()  # In place of any wake that the wait took from the caller.

    def outcome(self) -> Case | None:
        answer = self.checked()
        if answer.outcome is Outcome.REFUSED:
            raise refusal()
        return None if answer.outcome is Outcome.NOTHING else self._cases[answer.index]

    def hear(self, answer: Answer, value: Packed | None = None) -> None:
        if not 0 <= answer.index < len(self._cases):
            raise BadFrame("it chose a case that was not offered")
        if value or answer.outcome is Outcome.DRAINED:
            self._hand += value or CLOSED, self._cores[answer.index]
        super().hear(answer)
