"""An endpoint's sending side: its connection to one address, and the values that wait for it."""

import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import Any

from paceline.errors import PacelineError, PeerError
from paceline.values import codec
from paceline.wire.address import Address
from paceline.wire.connection import BadFrame, Connection
from paceline.wire.dial import dial
from paceline.wire.driver import DrivenWork, Driver
from paceline.wire.keyed import SERVICE, WINDOW, Credit, Goodbye, Hello, Key, Value, cost_of, repay
from paceline.wire.loop import Loop


class Send(DrivenWork):
    """It ends when its value's memory is no longer needed."""

    def __init__(self, driver: Driver, key: Key, value: Any, blocks: bool) -> None:
        super().__init__(driver)
        self.key, self.blocks = key, blocks
        self.header, self.parts = codec.encode(value)

    def complete(self, failure: BaseException | None = None) -> None:
        self.parts = []
        super().complete(failure)


class Outlet:
    """Use it under the loop's lock. Keys with credit take turns, and one value at most is partly written."""

    def __init__(
        self,
        address: Address,
        hello: Hello,
        loop: Loop,
        on_greeting: Callable[["Outlet"], None],
        on_end: Callable[["Outlet", str | None], None],
    ) -> None:
        self.address, self.peer = address, str(address)
        self.connection: Connection | None = None
        self._loop, self._on_greeting, self._on_end = loop, on_greeting, on_end
        self._waiting: dict[Key, deque[Send]] = {}
        self._ready: OrderedDict[Key, None] = OrderedDict()  # The keys of `_waiting` that have credit.
        self._outstanding: dict[Key, int] = {}
        self._writing: Send | None = None
        self._goodbye: Goodbye | None = None
        self._has_ended = False
        threading.Thread(target=self._dial, args=(hello,), name="paceline-dialler", daemon=True).start()

    def post(self, send: Send) -> None:
        self._waiting.setdefault(send.key, deque()).append(send)
        self._review(send.key)
        self._advance()

    def let_go(self, send: Send) -> bool:
        """Stop borrowing an unfinished send's memory. True if it will be sent whole, false if not at all."""
        if send is self._writing and self.connection:
            self.connection.keep()
            self._writing = None
            return True
        if send in self._waiting.get(send.key, ()):
            self._waiting[send.key].remove(send)
            self._review(send.key)
        return False

    def leave(self, goodbye: Goodbye, refusal: PacelineError) -> None:
        """Refuse blocked senders, send all else, and say goodbye. The peer hangs up when it has read that."""
        for send in [send for sends in self._waiting.values() for send in sends if send.blocks]:
            self.let_go(send)
            send.complete(refusal)
        self._goodbye = goodbye
        self._advance()

    def backlog(self) -> tuple[int, int]:
        """The values that wait, and the bytes of the one under way."""
        unwritten = sum(map(len, self.connection.outbox)) if self.connection else 0
        return sum(map(len, self._waiting.values())), unwritten

    def end(self, reason: str, failure: str | None = None) -> None:
        self._fail(PeerError(f"Cannot send to {self.address}: {reason}."), failure)

    def receive(self, message: Hello | Credit | Goodbye, lengths: list[int]) -> Iterator[memoryview]:
        if lengths:
            raise BadFrame("it sent parts where none belong")
        if isinstance(message, Credit):
            for key, cost in message.costs:
                repay(self._outstanding, key, cost)
                self._review(key)
            self._advance()
        elif isinstance(message, Hello):
            self.peer = message.address
            self._on_greeting(self)
        else:
            self.end(message.failure or "it was closed", message.failure)
        return iter(())

    def drained(self) -> None:
        if send := self._writing:
            self._writing = None
            send.complete()
        self._advance()

    def lost(self, cause: BaseException) -> None:
        self.end(f"the connection was lost ({cause!r})", str(cause) or repr(cause))

    def _dial(self, hello: Hello) -> None:
        try:
            stream = dial(self.address, SERVICE)
        except Exception as error:  # The senders must hear of it, whatever it is.
            with self._loop.lock:
                if isinstance(error, OSError):
                    self.end(f"no endpoint answers there ({error})")
                else:
                    self._fail(error, None)
        else:
            with self._loop.lock:
                if self._has_ended:
                    return stream.close()
                self.connection = Connection(stream, self._loop, self, Hello | Credit | Goodbye)
                self.connection.send(hello)
                self._on_greeting(self)
                self._advance()
        self._loop.kick()
        return None

    def _review(self, key: Key) -> None:
        if not self._waiting.get(key):
            self._waiting.pop(key, None)
            self._ready.pop(key, None)
        elif self._outstanding.get(key, 0) < WINDOW:
            self._ready[key] = None

    def _advance(self) -> None:
        connection = self.connection
        while connection and connection.is_open and not connection.outbox:
            if not self._ready:
                if self._goodbye and not self._waiting:
                    connection.send(self._goodbye)
                    self._goodbye = None
                return
            try:
                self._start(connection, self._ready.popitem(last=False)[0])
            except BaseException as interruption:  # The books may no longer agree with the stream.
                self.lost(interruption)
                raise

    def _start(self, connection: Connection, key: Key) -> None:
        send = self._writing = self._waiting[key][0]
        del self._waiting[key][0]
        self._outstanding[key] = self._outstanding.get(key, 0) + cost_of(send.header, map(len, send.parts))
        self._review(key)
        connection.send(Value(key, send.header), send.parts)
        if not connection.outbox and not send.done:
            send.complete()
            self._writing = None

    def _fail(self, error: Exception, failure: str | None) -> None:
        if self._has_ended:
            return
        self._has_ended = True
        if self.connection:
            self.connection.close()
        sends = [self._writing, *(send for sends in self._waiting.values() for send in sends)]
        self._writing, self._waiting = None, {}
        self._on_end(self, failure)
        for send in filter(None, sends):
            send.complete(error)
