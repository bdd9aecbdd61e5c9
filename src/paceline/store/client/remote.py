"""The stub of a server on the network.

After a lost connection it reconnects, says `Hello` again, and resends what was not answered. That is the
client's half of recovery: see [Note: Recovery] in server/recovery.py.
"""

import logging
import math
import time
from collections import deque
from collections.abc import Iterator

import msgspec

from paceline.errors import PeerError
from paceline.store import protocol
from paceline.store.client.operations import CallScheduler, PendingRequest
from paceline.store.client.stubs import Frame, ServerStub
from paceline.values.memory import NOTHING
from paceline.values.recycling import fresh
from paceline.wire.address import Address
from paceline.wire.connection import BadFrame
from paceline.wire.loop import Loop
from paceline.wire.rpc.client import RpcClient
from paceline.wire.rpc.connector import Connector

logger = logging.getLogger(__name__)

CONNECT_SECONDS = 10.0  # For a server that should be there.
STARTUP_SECONDS = 300.0  # For one that may be starting, or reading its journal.

# Bytes that wait in sockets fall out of the caches, which halves the speed. So only this many are left
# unanswered, or as many as a link of this rate carries in the shortest round trip seen.
_MIN_WINDOW_BYTES = 2 << 20
_LINK_BYTES_PER_SECOND = 10e9

_REJOIN_NUMBER = 0  # The sequence number of the `Hello` that follows a lost connection.


class RemoteStub(ServerStub, RpcClient):
    """Sends requests to one server over a connection, and keeps each until it is answered.

    Args:
        address: The server's.
        rank: That of the worker that has the server inside it, if one does.
        scheduler: The client's.
        loop: The client's.
        timeout: The store's, which also bounds the time to connect.
    """

    def __init__(
        self, address: Address, rank: int | None, scheduler: CallScheduler, loop: Loop, timeout: float
    ) -> None:
        name = f"the server at {address}" if rank is None else f"rank {rank}, which holds part of the store"
        ServerStub.__init__(self, name, scheduler, loop.call_soon)
        RpcClient.__init__(self, loop, protocol.ReplyFrame)
        self._address = address
        self._rank = rank
        self._timeout = timeout
        self._receiving: PendingRequest | None = None  # The request whose reply's data is on its way in.
        # For reconnecting:
        self._hello: protocol.Hello | None = None  # Once the server has accepted it.
        self._is_durable = False
        self._last_acknowledged = 0  # The number of the last change that was answered.
        self._to_resend: deque[tuple[int, PendingRequest]] = deque()
        # For the send window:
        self._bytes_in_flight = 0
        self._busy_since = 0.0
        self._min_round_trip = math.inf

    def open(self, seconds: float) -> None:
        """Make the first connection, without the lock. Raises `PeerError` if there is none in `seconds`."""
        seconds = min(seconds, self._timeout)
        try:
            self.connect(self._connector(seconds, may_be_starting=self._rank is None))
        except OSError as error:
            raise PeerError(
                f"No server answered at {self._address} within {seconds:g} s ({error}).", self._rank
            ) from None

    def fail(self, error: BaseException) -> None:
        """Close the connection, and end all requests, and all later ones, with this error."""
        RpcClient.fail(self, error)
        ServerStub.fail(self, error)

    def release_memory(self) -> None:
        """Copy what the connection has yet to write, and discard the rest of a detached request's reply."""
        assert self.connection
        self.connection.keep()
        if self._receiving and self._receiving.into is None:
            self.connection.discard()

    def flush(self) -> None:
        """Send frames, resent requests first, until the connection is busy or the window is full."""
        connection = self.connection
        while connection and connection.is_open and not connection.outbox:
            frame = [self._to_resend.popleft()] if self._to_resend else self._next_frame()
            if not frame:
                return
            message = []
            parts: list[memoryview] = []
            for number, pending in frame:
                message.append((number, pending.request))
                parts += pending.ids, pending.data
            connection.send(message, parts)

    def receive(self, message: protocol.ReplyFrame, lengths: list[int]) -> Iterator[memoryview]:
        """Yield the memory that each reply's data goes into, and end its request."""
        if len(message) != len(lengths):
            raise BadFrame(f"it sent {len(lengths)} parts for {len(message)} answers")
        for (number, failure, result), length in zip(message, lengths, strict=True):
            if number == _REJOIN_NUMBER:
                if failure:
                    self._give_up(failure.message)
                    return
                self._is_durable = bool(result)
                continue

            pending = self._unanswered[number]
            if length or (pending.into and not failure):
                if pending.into is None and length <= protocol.MAX_FRAME_BYTES:
                    pending.into = fresh(length)
                if pending.into is None or len(pending.into) != length:
                    raise BadFrame(f"it sent {length} bytes, which do not fit request {number}")
                self._receiving = pending
                yield pending.into
                self._receiving = None

            if not failure and isinstance(pending.request, protocol.Change):
                if type(pending.request) is protocol.Hello:
                    self._hello = pending.request
                    self._is_durable = bool(result)
                elif number > self._last_acknowledged:
                    self._last_acknowledged = number
            self._bytes_in_flight -= len(pending.data)
            self._complete(number, failure.error() if failure else None, result)

        self._min_round_trip = min(self._min_round_trip, time.monotonic() - self._busy_since)
        if self._queue:
            self._schedule_flush()

    def lost(self, cause: BaseException) -> None:
        """Begin to reconnect, unless the server broke the protocol."""
        if isinstance(cause, BadFrame):
            self._give_up(str(cause))
            return
        if self.failure:
            return
        logger.info("Lost the connection to %s (%r). Reconnecting.", self.name, cause)
        try:
            self.connect_in_background(self._connector(self._reconnect_seconds(), self._may_restart()))
        except RuntimeError:
            self._give_up(f"the connection ended ({cause}), and no thread can start to reconnect")

    def connected(self) -> None:
        """Rejoin the server if this is a reconnection, and queue the unanswered requests to be sent again."""
        assert self.connection
        self._receiving = None
        self._to_resend = deque(self._unanswered.items())
        if self._hello:
            logger.info("Reconnected to %s. Resending %d requests.", self.name, len(self._to_resend))
            hello = msgspec.structs.replace(self._hello, acknowledged=self._last_acknowledged)
            self.connection.send([(_REJOIN_NUMBER, hello)], [NOTHING, NOTHING])

    def connect_failed(self, error: Exception) -> None:
        """Give the server up, since it could not be reached again."""
        if self._may_restart():
            self._give_up(f"it did not return within {self._reconnect_seconds():g} s ({error})")
        else:
            self._give_up(f"what it held is gone ({error})")

    def _connector(self, seconds: float, may_be_starting: bool) -> Connector:
        return Connector(
            self._address,
            protocol.SERVICE,
            timeout=min(seconds, CONNECT_SECONDS),
            retry_seconds=seconds,
            retry_refused=may_be_starting,
        )

    def _may_restart(self) -> bool:
        """Whether a new process at the server's address could carry on: it has a journal, or nothing yet."""
        return self._is_durable or not self._hello

    def _reconnect_seconds(self) -> float:
        return min(self._timeout, STARTUP_SECONDS if self._is_durable else CONNECT_SECONDS)

    def _give_up(self, reason: str) -> None:
        self.fail(PeerError(f"Lost {self.name}: {reason}.", self._rank))

    def _next_frame(self) -> Frame:
        """The next requests from the queue, or none while the window is full."""
        window = max(_MIN_WINDOW_BYTES, self._min_round_trip * _LINK_BYTES_PER_SECOND)
        if self._bytes_in_flight >= window and self._uses_window():
            return []
        if not self._unanswered:
            self._busy_since = time.monotonic()
        frame = self._take_frame()
        self._bytes_in_flight += sum([len(pending.data) for _, pending in frame])
        return frame

    def _uses_window(self) -> bool:
        """Whether pushes are answered as they come, with no wait for other workers, a disk or gRPC."""
        hello = self._hello
        if hello is None or self._is_durable:
            return False
        waits_for_others = hello.size > 1 and (hello.is_sync or hello.staleness is not None)
        assert self.connection
        return not waits_for_others and self.connection.stream.transport == "tcp"
