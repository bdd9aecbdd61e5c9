"""An endpoint's receiving side: its callers' connections, and the values and receivers that wait, by key."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from paceline.errors import PacelineError, PeerError
from paceline.values import codec
from paceline.wire.connection import BadFrame, Connection
from paceline.wire.driver import DrivenWork, Driver
from paceline.wire.keyed import WINDOW, Credit, Goodbye, Hello, Key, Peers, Value, cost_of, repay
from paceline.wire.loop import Loop
from paceline.wire.stream import Stream

_CREDIT_BATCH = WINDOW // 4
Item = TypeVar("Item")


class Arrival(NamedTuple):
    finish: Callable[[], Any]
    inlet: "Inlet | None"  # Who is owed its cost.
    cost: int


class Receive(DrivenWork):
    """The value is built by whoever asks for it: a registered type's code never runs in the loop."""

    finish: Callable[[], Any] | None = None
    _value: Any = None

    def __init__(self, driver: Driver, key: Key) -> None:
        super().__init__(driver)
        self.key = key

    def result(self) -> Any:
        self.wait()
        if self.finish:
            self._value, self.finish = self.finish(), None
        return self._value


class Inbox:
    """Use it under the loop's lock."""

    def __init__(self) -> None:
        self.peers = Peers()
        self._arrivals: dict[Key, deque[Arrival]] = {}
        self._receives: dict[Key, deque[Receive]] = {}

    def post(self, receive: Receive) -> None:
        if receive.key in self._arrivals:
            _hand(_pop(self._arrivals, receive.key), receive)
        else:
            self._receives.setdefault(receive.key, deque()).append(receive)
            self.mourn()

    def withdraw(self, receive: Receive) -> None:
        """As if it had never been posted."""
        if receive.finish:
            self.put(receive.key, Arrival(receive.finish, None, 0), is_first=True)
        elif receive in (receives := self._receives.get(receive.key, deque())):
            receives.remove(receive)
            if not receives:
                del self._receives[receive.key]

    def put(self, key: Key, arrival: Arrival, is_first: bool = False) -> None:
        if key in self._receives:
            _hand(arrival, _pop(self._receives, key))
        else:
            arrivals = self._arrivals.setdefault(key, deque())
            arrivals.appendleft(arrival) if is_first else arrivals.append(arrival)

    def left(self, link: object, address: str, failure: str | None) -> None:
        self.peers.left(link, address, failure)
        self.mourn()

    def mourn(self) -> None:
        if self._receives and (obituary := self.peers.obituary()):
            self._fail(lambda key: PeerError(f"No peer is left to send key {key!r}: {obituary}."))

    def close(self, refusal: PacelineError) -> None:
        self._arrivals.clear()
        self._fail(lambda _: refusal)

    def _fail(self, error: Callable[[Key], Exception]) -> None:
        waiting, self._receives = self._receives, {}
        for key, receives in waiting.items():
            for receive in receives:
                receive.complete(error(key))


def _pop(queues: dict[Key, deque[Item]], key: Key) -> Item:
    return (queues[key] if len(queues[key]) > 1 else queues.pop(key)).popleft()


def _hand(arrival: Arrival, receive: Receive) -> None:
    receive.finish = arrival.finish
    receive.complete()
    if arrival.inlet:
        arrival.inlet.owe(receive.key, arrival.cost)


class Inlet:
    """One caller's connection. It counts as a peer from its `Hello` on."""

    def __init__(self, stream: Stream, loop: Loop, inbox: Inbox, hello: Hello) -> None:
        self._loop, self._inbox, self._peer = loop, inbox, ""
        self._outstanding: dict[Key, int] = {}
        self._owed: list[tuple[Key, int]] = []
        self._owed_cost = 0
        self._connection = Connection(stream, loop, self, Hello | Value | Goodbye)
        self._connection.send(hello)

    def receive(self, message: Hello | Value | Goodbye, lengths: list[int]) -> Iterator[memoryview]:
        if isinstance(message, Value) and self._peer:
            key, outstanding = message.key, self._outstanding
            if outstanding.get(key, 0) >= WINDOW:
                raise BadFrame(f"it sent key {key!r} without credit")
            try:
                parts, finish = codec.prepare(message.header, lengths)
            except codec.CodecError as error:
                raise BadFrame(str(error).rstrip(".")) from None
            yield from parts
            cost = cost_of(message.header, lengths)
            outstanding[key] = outstanding.get(key, 0) + cost
            self._inbox.put(key, Arrival(finish, self, cost))
            self._settle(key)
        elif isinstance(message, Hello) and not (lengths or self._peer):
            self._peer = message.address
            self._inbox.peers.inlets.add(self)
            self._inbox.peers.greeted(self._peer)
        elif isinstance(message, Goodbye):
            self._connection.close()
            self._inbox.left(self, self._peer, message.failure)
        else:
            raise BadFrame(f"it sent a {type(message).__name__} out of turn")

    def owe(self, key: Key, cost: int) -> None:
        self._owed.append((key, cost))
        self._owed_cost += cost
        self._settle(key)

    def drained(self) -> None:
        pass

    def lost(self, cause: BaseException) -> None:
        self._inbox.left(self, self._peer, str(cause) or repr(cause))

    def _settle(self, key: Key) -> None:
        """Credit goes back in batches, but at once to a sender that may be blocked."""
        if self._owed_cost >= _CREDIT_BATCH or (self._owed and self._outstanding.get(key, 0) >= WINDOW):
            owed, self._owed, self._owed_cost = self._owed, [], 0
            for each, cost in owed:
                repay(self._outstanding, each, cost)
            self._connection.send(Credit(owed))
            if self._connection.outbox:
                self._loop.kick()
