"""A keeper's face on the network: it takes requests from connections, and sends the answers in frames."""

import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from paceline.jit.buffers import allocate
from paceline.store import protocol
from paceline.store.layout import BLOCK_BYTES
from paceline.store.server.groups import Member
from paceline.store.server.state import Keeper
from paceline.store.threads import started
from paceline.values.memory import NOTHING
from paceline.wire.address import Address
from paceline.wire.connection import BadFrame, Connection
from paceline.wire.listener import Listener
from paceline.wire.loop import Loop
from paceline.wire.stream import Stream

# How long a client may stay away: after a lost connection if others may be waiting for it, after the server's
# restart, and if nobody depends on it.
RETURN_SECONDS, RESTART_SECONDS, ALONE_SECONDS = 2.0, 30.0, 3600.0
_TICK_SECONDS = 0.1
_BUFFER_BYTES = 2 * BLOCK_BYTES + (64 << 10)  # A frame ends with the request that fills a block.


class Service:
    """`has_answers` is called when `flush` has something to send. All runs under the loop's lock."""

    def __init__(
        self,
        loop: Loop,
        keeper: Keeper,
        address: Address,
        has_answers: Callable[[], object],
        bound: socket.socket | None = None,
    ) -> None:
        self.loop, self.keeper, self._has_answers = loop, keeper, has_answers
        self._due: dict[Session, None] = {}
        self._absent: dict[Member, float] = {}
        self._is_open, self._is_ticking = True, False
        with loop.lock:
            self._listener = Listener(address, protocol.SERVICE, self._admit, bound)
            self.address = str(self._listener.address)
            for member in list(keeper.roster.members.values()):
                self.miss(member, RESTART_SECONDS)

    def flush(self) -> None:
        due, self._due = self._due, {}
        for session in due:
            session.flush()

    def note(self, session: "Session") -> None:
        if not self._due:
            self._has_answers()
        self._due[session] = None

    def miss(self, member: Member, seconds: float) -> None:
        """Give a client up unless it returns in time."""
        if member.is_gone:
            return
        shards = member.crew.space.shards.values()
        is_needed = member.crew.size > 1 or any(shard.filler is member for shard in shards)
        self._absent[member] = time.monotonic() + (seconds if is_needed else ALONE_SECONDS)
        self._tick_later()

    def close(self) -> None:
        self._is_open = False
        self._listener.close()

    def _admit(self, stream: Stream) -> None:
        with self.loop.lock:
            Session(self, stream) if self._is_open else stream.close()
        self.loop.kick()

    def _tick_later(self) -> None:
        if self._absent and self._is_open and not self._is_ticking:
            self._is_ticking = True
            if not started(threading.Timer(_TICK_SECONDS, self.loop.soon, [self._tick])):
                self._absent = dict.fromkeys(self._absent, 0.0)  # Nor could one start to greet them.
                self.loop.soon(self._tick)

    def _tick(self) -> None:
        self._is_ticking = False
        for member, deadline in list(self._absent.items()):
            if member.caller or member.is_gone:
                del self._absent[member]
            elif time.monotonic() > deadline:
                self.keeper.give_up(member)
                self._has_answers()
        self._tick_later()


class Session:
    """One client's connection. An answer's data is read when it can be sent, so waiting ones hold none."""

    def __init__(self, service: Service, stream: Stream) -> None:
        self.member: Member | None = None
        self._service, self._figures, self._handle = service, service.keeper.figures, service.keeper.handle
        self._answers: deque[tuple[int, Any]] = deque()
        self._buffer = NOTHING
        self._connection = Connection(stream, service.loop, self, protocol.Requests, pushes_back=True)

    def receive(self, message: Any, lengths: list[int]) -> Iterator[memoryview]:
        total = sum(lengths)
        if len(lengths) != 2 * len(message) or total > protocol.MAX_FRAME_BYTES:
            raise BadFrame(f"it sent {len(lengths)} parts of {total} bytes for {len(message)} requests")
        buffer = self._buffer
        if total > len(buffer):
            buffer = allocate(max(total, min(2 * total, _BUFFER_BYTES)))
            self._buffer = buffer if total <= _BUFFER_BYTES else self._buffer
        yield buffer[:total]
        self._figures.bytes_in += total
        stop, parts = 0, iter(lengths)
        for (number, request), ids, data in zip(message, parts, parts, strict=True):
            start, middle = stop, stop + ids
            stop = middle + data
            self._handle(self, number, request, buffer[start:middle], buffer[middle:stop])

    def answer(self, number: int, outcome: Any) -> None:
        if self._connection.is_open:
            if not self._answers:
                self._service.note(self)
            self._answers.append((number, outcome))

    def flush(self) -> None:
        answers, connection = self._answers, self._connection
        while answers and connection.is_open and not connection.outbox:
            message: protocol.Answers = []
            parts, total = [], 0
            while answers and total < BLOCK_BYTES and len(message) < protocol.MAX_REQUESTS:
                (number, result), failure, data = answers.popleft(), None, NOTHING
                if callable(result):
                    result, data = result(None)
                elif isinstance(result, BaseException):
                    failure, result = protocol.Failure.of(result), None
                message.append((number, failure, result))
                parts.append(data)
                total += len(data)
            self._figures.bytes_out += total
            connection.send(message, parts)
            connection.keep()

    def drained(self) -> None:
        if self._answers:
            self._service.note(self)

    def hang_up(self) -> None:
        self._connection.close()
        self._answers.clear()

    def lost(self, cause: BaseException) -> None:
        self._answers.clear()
        if self.member and self.member.caller is self:
            self.member.caller = None
            self._service.miss(self.member, RETURN_SECONDS)
