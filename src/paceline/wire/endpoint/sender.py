"""An endpoint's sending side: its connection to one address, and the values that wait for it."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from paceline.errors import PacelineError, PeerError
from paceline.values import codec
from paceline.wire.address import Address
from paceline.wire.connection import BadFrame, Connection
from paceline.wire.driver import DrivenWork, Driver
from paceline.wire.endpoint.protocol import (
    SERVICE,
    WINDOW,
    Credit,
    EndpointHello,
    Goodbye,
    KeyedValue,
    cost_of,
    repay,
)
from paceline.wire.keys import Key
from paceline.wire.loop import Loop
from paceline.wire.rpc.client import RpcClient
from paceline.wire.rpc.connector import Connector


class SendWork(DrivenWork):
    """One `send` or `isend`. It ends when its value's memory is no longer needed."""

    def __init__(self, driver: Driver, key: Key, value: Any, is_blocking: bool) -> None:
        super().__init__(driver)
        self.key = key
        self.is_blocking = is_blocking
        self.header, self.parts = codec.encode(value)

    def complete(self, failure: BaseException | None = None) -> None:
        """Release the value's memory, and end the work."""
        self.parts = []
        super().complete(failure)


class Backlog(NamedTuple):
    """What a sender has yet to deliver: whole values, and the bytes left of the one under way."""

    values: int
    nbytes: int


class Sender(RpcClient):
    """The connection to one endpoint, with a queue for each key. Use it under the loop's lock.

    Keys that have credit are served round robin, and at most one value is partly written.

    Args:
        address: The other endpoint's. The sender starts to connect at once.
        hello: This endpoint's greeting.
        loop: This endpoint's loop.
        on_greeting: Called when it has connected, and again when `peer` is known.
        on_end: Called once, with what went wrong with the peer, or None if the peer did not fail.

    Attributes:
        peer: The address that the other endpoint gives as its own.
    """

    def __init__(
        self,
        address: Address,
        hello: EndpointHello,
        loop: Loop,
        on_greeting: Callable[["Sender"], None],
        on_end: Callable[["Sender", str | None], None],
    ) -> None:
        super().__init__(loop, EndpointHello | Credit | Goodbye)
        self.address = address
        self.peer = str(address)
        self._hello = hello
        self._on_greeting = on_greeting
        self._on_end = on_end
        self._queues: dict[Key, deque[SendWork]] = {}
        self._ready: OrderedDict[Key, None] = OrderedDict()  # The keys of `_queues` that have credit.
        self._outstanding: dict[Key, int] = {}
        self._writing: SendWork | None = None
        self._goodbye: Goodbye | None = None  # To send once the queues are empty.
        self._peer_failure: str | None = None
        self.connect_in_background(Connector(address, SERVICE))

    def post(self, send: SendWork) -> None:
        """Queue a value, and send what can go now."""
        self._queues.setdefault(send.key, deque()).append(send)
        self._update_ready(send.key)
        if self._ready:
            self.flush()

    def withdraw(self, send: SendWork) -> bool:
        """Stop borrowing an unfinished send's memory. True if it will be sent whole, false if not at all."""
        if send is self._writing and self.connection:
            self.connection.keep()
            self._writing = None
            return True
        if send in self._queues.get(send.key, ()):
            self._queues[send.key].remove(send)
            self._update_ready(send.key)
        return False

    def say_goodbye(self, goodbye: Goodbye, closed_error: PacelineError) -> None:
        """Fail the blocked `send` calls, deliver the rest, and then send `goodbye`.

        The peer hangs up when it has read that, which ends this sender.
        """
        blocked = [send for queue in self._queues.values() for send in queue if send.is_blocking]
        for send in blocked:
            self.withdraw(send)
            send.complete(closed_error)
        self._goodbye = goodbye
        self.flush()

    def backlog(self) -> Backlog:
        """What is still to be delivered."""
        unwritten = sum(map(len, self.connection.outbox)) if self.connection else 0
        return Backlog(values=sum(map(len, self._queues.values())), nbytes=unwritten)

    def end(self, reason: str, peer_failure: str | None = None) -> None:
        """Close the connection, and fail the unfinished sends with a `PeerError` that gives `reason`."""
        self._peer_failure = peer_failure
        self.fail(PeerError(f"Cannot send to {self.address}: {reason}."))

    def connected(self) -> None:
        """Greet the peer."""
        assert self.connection
        self.connection.send(self._hello)
        self._on_greeting(self)

    def send_next(self, connection: Connection) -> bool:
        """Send the first value of the next key that has credit, or else the goodbye if it is due."""
        if not self._ready:
            if self._goodbye and not self._queues:
                connection.send(self._goodbye)
                self._goodbye = None
            return False
        key, _ = self._ready.popitem(last=False)
        # Recorded before it leaves its queue, so that Ctrl-C in between cannot lose it.
        send = self._writing = self._queues[key][0]
        del self._queues[key][0]
        self._outstanding[key] = self._outstanding.get(key, 0) + cost_of(send.header, map(len, send.parts))
        self._update_ready(key)
        connection.send(KeyedValue(key, send.header), send.parts)
        if not connection.outbox and not send.done:
            send.complete()
            self._writing = None
        return bool(self._ready) or self._goodbye is not None

    def receive(self, message: EndpointHello | Credit | Goodbye, lengths: list[int]) -> Iterator[memoryview]:
        """Act on the peer's greeting, credit or goodbye."""
        if lengths:
            raise BadFrame("it sent parts where none belong")
        if isinstance(message, Credit):
            for key, cost in message.costs:
                repay(self._outstanding, key, cost)
                self._update_ready(key)
            self.flush()
        elif isinstance(message, EndpointHello):
            self.peer = message.address
            self._on_greeting(self)
        else:
            self.end(message.failure or "it was closed", message.failure)
        return iter(())

    def drained(self) -> None:
        """Complete the send that was being written, and start the next."""
        if send := self._writing:
            self._writing = None
            send.complete()
        self.flush()

    def connect_failed(self, error: Exception) -> None:
        """Fail the queued sends."""
        if isinstance(error, OSError):
            self.end(f"no endpoint answers there ({error})")
        else:
            self.fail(error)

    def lost(self, cause: BaseException) -> None:
        """Fail the unfinished sends, and count the peer as dead."""
        self.end(f"the connection was lost ({cause!r})", str(cause) or repr(cause))

    def fail_pending(self, error: BaseException) -> None:
        """Tell the endpoint, and end every unfinished send with `error`."""
        sends = [send for queue in self._queues.values() for send in queue]
        if self._writing:
            sends.insert(0, self._writing)
        self._writing = None
        self._queues = {}
        self._on_end(self, self._peer_failure)
        for send in sends:
            send.complete(error)

    def _update_ready(self, key: Key) -> None:
        """After a change to a key's queue or credit: list it as ready, or forget it if nothing waits."""
        if not self._queues.get(key):
            self._queues.pop(key, None)
            self._ready.pop(key, None)
        elif self._outstanding.get(key, 0) < WINDOW:
            self._ready[key] = None
