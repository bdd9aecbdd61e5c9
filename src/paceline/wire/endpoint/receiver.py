"""An endpoint's receiving side: its senders' connections, and the values and `recv` calls that wait."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from paceline.errors import PacelineError, PeerError
from paceline.values import codec
from paceline.wire.connection import BadFrame
from paceline.wire.driver import DrivenWork, Driver
from paceline.wire.endpoint.protocol import WINDOW, Credit, EndpointHello, Goodbye, KeyedValue, cost_of, repay
from paceline.wire.keys import Key
from paceline.wire.loop import Loop
from paceline.wire.rpc.server import RpcSession
from paceline.wire.stream import Stream

_CREDIT_BATCH = WINDOW // 4
_MAX_REPORTED_PEERS = 1024
_MAX_PEERS_IN_ERROR = 8

Item = TypeVar("Item")


class Arrival(NamedTuple):
    """A value whose bytes have come. `decode` builds it, and its `cost` is then owed through `receiver`."""

    decode: Callable[[], Any]
    receiver: "Receiver | None"
    cost: int


class RecvWork(DrivenWork):
    """One `recv` or `irecv`. Whoever asks for the value builds it, so no user's code runs in the loop."""

    decode: Callable[[], Any] | None = None
    _value: Any = None

    def __init__(self, driver: Driver, key: Key) -> None:
        super().__init__(driver)
        self.key = key

    def result(self) -> Any:
        """Wait for the value, and return it."""
        self.wait()
        if self.decode:
            self._value = self.decode()
            self.decode = None
        return self._value


class PeerTracker:
    """Which peers could still send to an endpoint, and which died. A peer is known by its own address.

    Attributes:
        inbound: The connections that peers have made to this endpoint.
        outbound: Those that it has made to peers, who might answer.
    """

    def __init__(self) -> None:
        self.inbound: set[object] = set()
        self.outbound: set[object] = set()
        self._dead: dict[str, str] = {}  # Why, by address. Not yet reported.
        self._lost_an_inbound = False
        # A peer has up to two connections to lose, and is reported for only one.
        self._reported: deque[str] = deque(maxlen=_MAX_REPORTED_PEERS)

    def note_alive(self, address: str) -> None:
        """Forget any earlier death at this address."""
        self._dead.pop(address, None)
        if address in self._reported:
            self._reported.remove(address)

    def remove(self, connection: object, address: str, failure: str | None) -> None:
        """Forget a connection that has ended. With a `failure`, its peer counts as dead."""
        is_known = connection in self.inbound or connection in self.outbound
        if failure and is_known and address not in self._reported:
            self._dead.setdefault(address, failure)
            self._lost_an_inbound |= connection in self.inbound
        self.inbound.discard(connection)
        self.outbound.discard(connection)

    def take_failure(self) -> str | None:
        """Which peers died, if that leaves none to hear from. Each death is returned once."""
        may_hear_more = self.inbound or (self.outbound and not self._lost_an_inbound)
        if not self._dead or may_hear_more:
            return None
        losses = [f"{address} was lost ({failure})" for address, failure in self._dead.items()]
        self._reported.extend(self._dead)
        self._dead = {}
        self._lost_an_inbound = False
        return "; ".join(losses[-_MAX_PEERS_IN_ERROR:])


class Inbox:
    """Matches the values that arrive to the receives that wait, by key. Use it under the loop's lock."""

    def __init__(self) -> None:
        self.peers = PeerTracker()
        self._arrivals: dict[Key, deque[Arrival]] = {}
        self._receives: dict[Key, deque[RecvWork]] = {}

    def post(self, receive: RecvWork) -> None:
        """Give a receive the next value of its key, or let it wait for one."""
        if receive.key in self._arrivals:
            _deliver(_pop_first(self._arrivals, receive.key), receive)
        else:
            self._receives.setdefault(receive.key, deque()).append(receive)
            self._fail_if_peers_died()

    def withdraw(self, receive: RecvWork) -> None:
        """Undo `post`. A value that the receive was given goes back to the head of its queue."""
        key = receive.key
        if receive.decode:
            self.put(key, Arrival(receive.decode, receiver=None, cost=0), at_head=True)
        elif receive in self._receives.get(key, ()):
            self._receives[key].remove(receive)
            if not self._receives[key]:
                del self._receives[key]

    def put(self, key: Key, arrival: Arrival, at_head: bool = False) -> None:
        """Give a value to the first receive that waits for its key, or queue it."""
        if key in self._receives:
            _deliver(arrival, _pop_first(self._receives, key))
        elif at_head:
            self._arrivals.setdefault(key, deque()).appendleft(arrival)
        else:
            self._arrivals.setdefault(key, deque()).append(arrival)

    def disconnected(self, connection: object, address: str, failure: str | None) -> None:
        """Note that a connection to or from a peer has ended. Receives fail if no peer is left."""
        self.peers.remove(connection, address, failure)
        self._fail_if_peers_died()

    def close(self, closed_error: PacelineError) -> None:
        """Drop the values, and fail the receives."""
        self._arrivals.clear()
        self._fail_pending(lambda _: closed_error)

    def _fail_if_peers_died(self) -> None:
        if self._receives and (failure := self.peers.take_failure()):
            self._fail_pending(lambda key: PeerError(f"No peer is left to send key {key!r}: {failure}."))

    def _fail_pending(self, error_for: Callable[[Key], Exception]) -> None:
        waiting = self._receives
        self._receives = {}
        for key, receives in waiting.items():
            for receive in receives:
                receive.complete(error_for(key))


def _pop_first(queues: dict[Key, deque[Item]], key: Key) -> Item:
    """The first item of a key's queue. An emptied queue is removed."""
    queue = queues[key] if len(queues[key]) > 1 else queues.pop(key)
    return queue.popleft()


def _deliver(arrival: Arrival, receive: RecvWork) -> None:
    receive.decode = arrival.decode
    receive.complete()
    if arrival.receiver:
        arrival.receiver.return_credit(receive.key, arrival.cost)


class Receiver(RpcSession):
    """The connection from one other endpoint. That counts as a peer once it has said hello."""

    def __init__(self, stream: Stream, loop: Loop, inbox: Inbox, hello: EndpointHello) -> None:
        super().__init__(stream, loop, EndpointHello | KeyedValue | Goodbye)
        self._loop = loop
        self._inbox = inbox
        self._peer = ""
        self._outstanding: dict[Key, int] = {}
        self._unsent_credit: list[tuple[Key, int]] = []
        self._unsent_credit_total = 0
        self.connection.send(hello)

    def receive(
        self, message: EndpointHello | KeyedValue | Goodbye, lengths: list[int]
    ) -> Iterator[memoryview]:
        """Read a value into the inbox, or act on the peer's greeting or goodbye."""
        if isinstance(message, KeyedValue) and self._peer:
            key = message.key
            outstanding = self._outstanding
            if outstanding.get(key, 0) >= WINDOW:
                raise BadFrame(f"it sent key {key!r} without credit")
            try:
                parts, decode = codec.prepare(message.header, lengths)
            except codec.CodecError as error:
                raise BadFrame(str(error).rstrip(".")) from None
            yield from parts
            cost = cost_of(message.header, lengths)
            outstanding[key] = outstanding.get(key, 0) + cost
            self._inbox.put(key, Arrival(decode, self, cost))
            self._send_credit_if_due(key)
        elif isinstance(message, EndpointHello) and not (lengths or self._peer):
            self._peer = message.address
            self._inbox.peers.inbound.add(self)
            self._inbox.peers.note_alive(self._peer)
        elif isinstance(message, Goodbye):
            self.connection.close()
            self._inbox.disconnected(self, self._peer, message.failure)
        else:
            raise BadFrame(f"it sent a {type(message).__name__} out of turn")

    def return_credit(self, key: Key, cost: int) -> None:
        """Give the sender back the cost of a value that has been taken."""
        self._unsent_credit.append((key, cost))
        self._unsent_credit_total += cost
        self._send_credit_if_due(key)

    def lost(self, cause: BaseException) -> None:
        """Count the peer as dead."""
        self._inbox.disconnected(self, self._peer, str(cause) or repr(cause))

    def _send_credit_if_due(self, key: Key) -> None:
        """Credit goes back in batches, but at once if the sender may be blocked on `key`."""
        costs = self._unsent_credit
        if self._unsent_credit_total >= _CREDIT_BATCH or (costs and self._outstanding.get(key, 0) >= WINDOW):
            self._unsent_credit = []
            self._unsent_credit_total = 0
            for repaid_key, cost in costs:
                repay(self._outstanding, repaid_key, cost)
            self.connection.send(Credit(costs))
            if self.connection.outbox:
                self._loop.wake()
