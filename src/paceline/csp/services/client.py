"""`call`. A process has one connection to each service, which all its threads share."""

import itertools
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

from paceline.csp.channels.messages import pack
from paceline.csp.services import protocol
from paceline.csp.services.protocol import SERVICE, Answer, Closing, Failure, Request, incoming, remote_error
from paceline.errors import PeerError, WaitTimeout
from paceline.wire.address import Address, parsed_address
from paceline.wire.connection import BadFrame, Connection
from paceline.wire.dial import dial
from paceline.wire.driver import DrivenWork, Driver, check_timeout
from paceline.wire.loop import Loop


def call(address: str, value: Any, timeout: float | None = None) -> Any:
    """What the service at `address` answers to `value`. Nothing is ever sent twice.

    Raises `RemoteError` if its handler raised, and `PeerError` if it is gone. After that or a `TimeoutError`,
    the message says whether the handler may have run.
    """
    check_timeout(timeout)
    where, phone = parsed_address(address), _phone()
    phone.driver.progress.refuse_nesting()
    own = _Call(phone.driver, value)
    try:
        phone.post(where, own)
        phone.driver.wait(own, timeout)
    finally:
        if not own.done:
            with phone.loop.lock:
                if not own.done and where in phone.lines:
                    phone.lines[where].abandon(own)
        for void in () if own.is_sent else own.tickets:  # Else its channels would be kept for ever.
            void()
    if not own.done:
        raise WaitTimeout(f"The service at {where} did not answer within {timeout:g} s. {own.fate()}")
    own.wait()
    return own.answer and own.answer()


class _Call(DrivenWork):
    def __init__(self, driver: Driver, value: Any) -> None:
        super().__init__(driver)
        packed = pack(value)
        self.header, self.parts, self.tickets = packed.header, packed.parts, packed.tickets
        self.size, self.is_sent = len(self.header) + sum(map(len, self.parts)), False
        self.answer: Callable[[], Any] | None = None

    def fate(self) -> str:
        return "It may have acted on the request." if self.is_sent else "The request was not sent."


class _Phone:
    def __init__(self) -> None:
        self.loop, self.lines = Loop(), dict[Address, _Line]()
        self.driver = Driver(self.loop, "paceline-calls")

    def post(self, where: Address, own: _Call) -> None:
        with self.loop.lock:
            if not (line := self.lines.get(where)):
                line = self.lines[where] = _Line(where, self)
            line.post(own)
            if line.connection and line.connection.outbox:
                self.loop.kick()


class _Line:
    """Use it under the loop's lock. One request at most is partly written; the others wait, uncopied."""

    def __init__(self, address: Address, phone: _Phone) -> None:
        self.connection: Connection | None = None
        self._address, self._phone, self._numbers = address, phone, itertools.count()
        self._waiting: OrderedDict[_Call, None] = OrderedDict()
        self._unanswered: dict[int, _Call] = {}
        self._held = 0
        threading.Thread(target=self._dial, name="paceline-dialler", daemon=True).start()

    def post(self, own: _Call) -> None:
        self._waiting[own] = None
        self.drained()

    def abandon(self, own: _Call) -> None:
        """Stop borrowing its memory. A request that was sent keeps its room until it is answered."""
        self._waiting.pop(own, None)
        if own.is_sent and self.connection:
            self.connection.keep()

    def drained(self) -> None:
        connection = self.connection
        while self._waiting and connection and connection.is_open and not connection.outbox:
            if len(self._unanswered) >= protocol.MAX_CALLS or self._held >= protocol.WINDOW:
                return
            try:
                number, own = next(self._numbers), next(iter(self._waiting))
                self._unanswered[number], own.is_sent = own, True
                del self._waiting[own]
                self._held += own.size
                connection.send(Request(number, own.header), own.parts)
                own.parts = []
            except BaseException as interruption:  # The books may no longer agree with the stream.
                self.lost(interruption)
                raise

    def receive(self, message: Answer | Failure | Closing, lengths: list[int]) -> Iterator[memoryview]:
        if (own := self._unanswered.get(message.number)) is None:
            raise BadFrame(f"it answered request {message.number}, which is not open")
        failure: Exception | None = None
        if isinstance(message, Answer):
            own.answer = yield from incoming(message.header, lengths)
        elif lengths:
            raise BadFrame("it sent parts where none belong")
        elif isinstance(message, Failure):
            text = f"The service at {self._address} failed with {message.summary}\n\n{message.trace}"
            failure = remote_error(message.kind, text)
        else:
            failure = PeerError(f"The service at {self._address} is closing, and did not take the request.")
        self._held -= own.size
        own.complete(failure)
        del self._unanswered[message.number]
        self.drained()

    def lost(self, cause: BaseException) -> None:
        self._end(f"Lost the service at {self._address} ({str(cause) or repr(cause)}).")

    def _dial(self) -> None:
        loop = self._phone.loop
        try:
            stream = dial(self._address, SERVICE)
        except Exception as error:  # The callers must hear of it, whatever it is.
            with loop.lock:
                is_absent = isinstance(error, OSError)
                self._end(f"No service answers at {self._address} ({error})." if is_absent else str(error))
        else:
            with loop.lock:
                self.connection = Connection(stream, loop, self, Answer | Failure | Closing)
                self.drained()
        loop.kick()

    def _end(self, reason: str) -> None:
        if self._phone.lines.get(self._address) is self:
            del self._phone.lines[self._address]
            if self.connection:
                self.connection.close()
            for own in {*self._unanswered.values(), *self._waiting}:
                own.complete(PeerError(f"{reason} {own.fate()}"))
            self._phone.loop.kick()


_phones: dict[int, _Phone] = {}  # By process: a forked child makes its own.


def _phone() -> _Phone:
    if (phone := _phones.get(os.getpid())) is None:
        made = _Phone()
        if (phone := _phones.setdefault(os.getpid(), made)) is not made:
            made.driver.stop()
            made.loop.close()
    return phone
