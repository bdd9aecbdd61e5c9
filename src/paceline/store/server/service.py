"""Puts a `ServerState` on the network: receives requests, and sends the replies in frames."""

import logging
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from paceline.jit.buffers import allocate
from paceline.store import protocol
from paceline.store.layout import BLOCK_BYTES
from paceline.store.server.groups import WorkerState
from paceline.store.server.state import ServerState
from paceline.util.threads import start_daemon
from paceline.values.memory import NOTHING
from paceline.wire.address import Address
from paceline.wire.connection import BadFrame
from paceline.wire.loop import Loop
from paceline.wire.rpc.server import RpcServer, RpcSession
from paceline.wire.stream import Stream

logger = logging.getLogger(__name__)

# How long a worker may stay disconnected before it is given up:
RECONNECT_SECONDS = 2.0  # after a lost connection,
RESTART_SECONDS = 30.0  # after the server's restart,
UNNEEDED_SECONDS = 3600.0  # and in either case, if no other worker can be waiting for it.
_CHECK_SECONDS = 0.1
_MAX_BUFFER_BYTES = 2 * BLOCK_BYTES + (64 << 10)  # A frame ends with the request that fills a block.


class StoreService:
    """Accepts a server's connections, and gives up the workers that stay disconnected for too long.

    Replies are held until the owner calls `flush`, so that a durable server can sync its journal first.
    Everything runs under the loop's lock.

    Args:
        loop: The loop that serves the connections. The owner drives it and closes it.
        state: What the requests go to. Workers that it already has, from a journal, are awaited.
        address: Where to listen.
        on_replies: Is called when `flush` has something to send.
        bound: A socket that is already bound to `address`.
    """

    def __init__(
        self,
        loop: Loop,
        state: ServerState,
        address: Address,
        on_replies: Callable[[], object],
        bound: socket.socket | None = None,
    ) -> None:
        self.loop = loop
        self.state = state
        self._on_replies = on_replies
        self._sessions_to_flush: dict[RemoteSession, None] = {}
        self._reconnect_deadlines: dict[WorkerState, float] = {}
        self._is_check_scheduled = False
        self._server = RpcServer(protocol.SERVICE, partial(RemoteSession, self), loop)
        with loop.lock:
            self._server.listen(address, bound)
            self.address = str(self._server.address)
            for worker in list(state.membership.workers.values()):
                self.await_reconnection(worker, RESTART_SECONDS)

    def flush(self) -> None:
        """Send the replies that are ready, as far as their connections take them."""
        sessions = self._sessions_to_flush
        self._sessions_to_flush = {}
        for session in sessions:
            session.flush()

    def schedule_flush(self, session: "RemoteSession") -> None:
        """Note that a session has replies for the next `flush`."""
        if not self._sessions_to_flush:
            self._on_replies()
        self._sessions_to_flush[session] = None

    def await_reconnection(self, worker: WorkerState, seconds: float) -> None:
        """Give a disconnected worker up unless it is back within `seconds`, or longer if nobody needs it."""
        if worker.has_left:
            return
        if worker.group.size == 1 and not worker.uncommitted_keys():
            seconds = UNNEEDED_SECONDS
        logger.info("Waiting %g s for rank %d to reconnect.", seconds, worker.rank)
        self._reconnect_deadlines[worker] = time.monotonic() + seconds
        self._schedule_check()

    def close(self) -> None:
        """Stop accepting connections. Those that exist end with the loop."""
        self._server.close()

    def _schedule_check(self) -> None:
        if not self._reconnect_deadlines or not self._server.is_accepting or self._is_check_scheduled:
            return
        self._is_check_scheduled = True
        try:
            start_daemon(self._check_after_delay, "reconnect-timer")
        except RuntimeError:  # Python is exiting. No thread could start to accept the workers either.
            self._reconnect_deadlines = dict.fromkeys(self._reconnect_deadlines, 0.0)
            self.loop.call_soon(self._check_deadlines)

    def _check_after_delay(self) -> None:
        time.sleep(_CHECK_SECONDS)
        self.loop.call_soon(self._check_deadlines)

    def _check_deadlines(self) -> None:
        self._is_check_scheduled = False
        for worker, deadline in list(self._reconnect_deadlines.items()):
            if worker.session or worker.has_left:
                del self._reconnect_deadlines[worker]
            elif time.monotonic() > deadline:
                logger.info("Giving up rank %d, which has not reconnected.", worker.rank)
                self.state.give_up(worker)
                self._on_replies()  # Even with none, so that the change is committed.
        self._schedule_check()


class RemoteSession(RpcSession):
    """The `WorkerSession` of one network connection.

    A reply's data is read only when it can be sent, so replies that wait hold no memory.
    """

    def __init__(self, service: StoreService, stream: Stream) -> None:
        self.worker: WorkerState | None = None
        self._service = service
        self._metrics = service.state.metrics
        self._handle = service.state.handle
        self._replies: deque[tuple[int, Any]] = deque()
        self._buffer = NOTHING  # Reused for each frame, so that it stays in the cache.
        super().__init__(stream, service.loop, protocol.RequestFrame, backpressure=True)

    def receive(self, message: protocol.RequestFrame, lengths: list[int]) -> Iterator[memoryview]:
        """Yield memory for a frame's parts, and then hand each of its requests to the state machine."""
        total = sum(lengths)
        if len(lengths) != 2 * len(message) or total > protocol.MAX_FRAME_BYTES:
            raise BadFrame(f"it sent {len(lengths)} parts of {total} bytes for {len(message)} requests")
        buffer = self._buffer
        if total > len(buffer):
            buffer = allocate(max(total, min(2 * total, _MAX_BUFFER_BYTES)))
            if total <= _MAX_BUFFER_BYTES:
                self._buffer = buffer
        yield buffer[:total]

        self._metrics.bytes_in += total
        start = 0
        in_pairs = iter(lengths)
        for (number, request), ids_bytes, data_bytes in zip(message, in_pairs, in_pairs, strict=True):
            middle = start + ids_bytes
            stop = middle + data_bytes
            self._handle(self, number, request, buffer[start:middle], buffer[middle:stop])
            start = stop

    def reply(self, number: int, outcome: Any) -> None:
        """Queue an exception, a result or a `LazyReply` for the next `flush`."""
        if self.connection.is_open:
            if not self._replies:
                self._service.schedule_flush(self)
            self._replies.append((number, outcome))

    def flush(self) -> None:
        """Send queued replies, about a block to a frame, until the connection is busy."""
        replies = self._replies
        connection = self.connection
        while replies and connection.is_open and not connection.outbox:
            message: protocol.ReplyFrame = []
            parts = []
            total = 0
            while replies and total < BLOCK_BYTES and len(message) < protocol.MAX_REQUESTS:
                number, outcome = replies.popleft()
                data = NOTHING
                if callable(outcome):
                    result, data = outcome(None)
                    message.append((number, None, result))
                elif isinstance(outcome, BaseException):
                    message.append((number, protocol.EncodedError.of(outcome), None))
                else:
                    message.append((number, None, outcome))
                parts.append(data)
                total += len(data)
            self._metrics.bytes_out += total
            connection.send(message, parts)
            connection.keep()  # The parts view the shards, which the next push changes.

    def drained(self) -> None:
        """Go on with the queued replies, now that the connection is free."""
        if self._replies:
            self._service.schedule_flush(self)

    def disconnect(self) -> None:
        """Close the connection, and drop its replies."""
        self.connection.close()
        self._replies.clear()

    def lost(self, cause: BaseException) -> None:
        """Drop the replies, and wait for the worker to reconnect and ask again."""
        self._replies.clear()
        if self.worker and self.worker.session is self:
            self.worker.session = None
            self._service.await_reconnection(self.worker, RECONNECT_SECONDS)
