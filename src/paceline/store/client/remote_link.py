"""A link over the wire. After a lost connection it dials again, and repeats what was not answered."""

import math
import threading
import time
from collections import deque
from collections.abc import Iterator

import msgspec

from paceline.errors import PeerError
from paceline.store import protocol
from paceline.store.client.connection import Link
from paceline.store.client.operations import Order, PendingRequest
from paceline.store.threads import started
from paceline.values.memory import NOTHING
from paceline.values.recycling import fresh
from paceline.wire.address import Address
from paceline.wire.connection import BadFrame, Connection
from paceline.wire.dial import dial
from paceline.wire.handshake import Refused
from paceline.wire.loop import Loop
from paceline.wire.stream import Stream

# How long a server is dialled: one that should be there, and one that may be starting or reading its files.
BRIEF_SECONDS, PATIENT_SECONDS = 10.0, 300.0
# Bytes that wait in sockets fall out of the caches, which halves the speed. So only this many are left
# unanswered, or as many as a link of this rate carries in the shortest round trip seen.
_WINDOW_BYTES, _BYTES_A_SECOND = 2 << 20, 10e9
_GREETING = 0  # The number of the `Hello` that follows a lost connection.


def reach(address: Address, seconds: float, may_be_starting: bool) -> Stream:
    """Dial until it answers. Raises `OSError` or `Refused`."""
    deadline, pause = time.monotonic() + seconds, 0.005
    while True:
        try:
            return dial(address, protocol.SERVICE, min(seconds, BRIEF_SECONDS))
        except OSError as error:
            is_gone = isinstance(error, ConnectionRefusedError) and not may_be_starting
            if is_gone or time.monotonic() + pause > deadline:
                raise
        time.sleep(pause)
        pause = min(1.5 * pause, 0.5)


class RemoteLink(Link):
    """`rank` is that of the worker that hosts the server, if one does."""

    def __init__(
        self, address: Address, stream: Stream, rank: int | None, order: Order, loop: Loop, timeout: float
    ) -> None:
        name = f"the server at {address}" if rank is None else f"rank {rank}, which holds part of the store"
        super().__init__(name, order, loop.soon)
        self._address, self._rank, self._loop, self._timeout = address, rank, loop, timeout
        self._hello: protocol.Hello | None = None  # Once the server has accepted it.
        self._is_durable, self._acknowledged = False, 0
        self._flying, self._sent_at, self._round_trip = 0, 0.0, math.inf
        self._repeats: deque[tuple[int, PendingRequest]] = deque()
        self._filling: PendingRequest | None = None  # Whose answer is on its way in.
        self._connection = Connection(stream, loop, self, protocol.Answers)

    def fail(self, failure: BaseException) -> None:
        self._connection.close()
        super().fail(failure)

    def let_go(self) -> None:
        self._connection.keep()
        if self._filling and self._filling.into is None:
            self._connection.discard()

    def receive(self, message: protocol.Answers, lengths: list[int]) -> Iterator[memoryview]:
        if len(message) != len(lengths):
            raise BadFrame(f"it sent {len(lengths)} parts for {len(message)} answers")
        for (number, failure, result), length in zip(message, lengths, strict=True):
            if number == _GREETING:
                if failure:
                    return self._give_up(failure.message)
                self._is_durable = bool(result)
                continue
            if (own := self.unanswered.get(number)) is None:
                raise BadFrame(f"it answered request {number}, which is not open")
            if length or (own.into and not failure):
                if own.into is None and length <= protocol.MAX_FRAME_BYTES:
                    own.into = fresh(length)
                if own.into is None or len(own.into) != length:
                    raise BadFrame(f"it sent {length} bytes, which do not fit request {number}")
                self._filling = own
                yield own.into
                self._filling = None
            if not failure and isinstance(own.request, protocol.Change):
                if type(own.request) is protocol.Hello:
                    self._hello, self._is_durable = own.request, bool(result)
                elif number > self._acknowledged:
                    self._acknowledged = number
            self._flying -= len(own.data)
            self._settle(number, failure.error() if failure else None, result)
        self._round_trip = min(self._round_trip, time.monotonic() - self._sent_at)
        if self._queue:
            self._pump_soon()
        return None

    def drained(self) -> None:
        self._send()

    def lost(self, cause: BaseException) -> None:
        if isinstance(cause, BadFrame):
            self._give_up(str(cause))
        elif not self.failure and not started(threading.Thread(target=self._redial, name="paceline-redial")):
            self._give_up(f"the connection ended ({cause}), and no thread can start to dial again")

    def _send(self) -> None:
        connection = self._connection
        while connection.is_open and not connection.outbox:
            if not (frame := [self._repeats.popleft()] if self._repeats else self._next_frame()):
                return
            message, parts = [], list[memoryview]()
            for number, own in frame:
                message.append((number, own.request))
                parts += own.ids, own.data
            connection.send(message, parts)

    def _next_frame(self) -> list[tuple[int, PendingRequest]]:
        if self._flying >= max(_WINDOW_BYTES, self._round_trip * _BYTES_A_SECOND) and self._is_prompt():
            return []
        if not self.unanswered:
            self._sent_at = time.monotonic()
        frame = self._take()
        self._flying += sum([len(own.data) for _, own in frame])
        return frame

    def _is_prompt(self) -> bool:
        """Whether pushes are answered as they come, with no wait for other workers, a disk or gRPC."""
        hello = self._hello
        is_free = hello is not None and (hello.size == 1 or (not hello.is_sync and hello.staleness is None))
        return is_free and not self._is_durable and self._connection.stream.carrier == "tcp"

    def _redial(self) -> None:
        may_return = self._is_durable or not self._hello
        seconds = min(self._timeout, PATIENT_SECONDS if self._is_durable else BRIEF_SECONDS)
        try:
            stream = reach(self._address, seconds, may_return)
        except (OSError, Refused) as error:
            why = f"it did not return within {seconds:g} s" if may_return else "what it held is gone"
            with self._loop.lock:
                self._give_up(f"{why} ({error})")
        else:
            with self._loop.lock:
                stream.close() if self.failure else self._resume(stream)
        self._loop.kick()

    def _resume(self, stream: Stream) -> None:
        self._connection = Connection(stream, self._loop, self, protocol.Answers)
        self._repeats, self._filling = deque(self.unanswered.items()), None
        if self._hello:
            hello = msgspec.structs.replace(self._hello, acknowledged=self._acknowledged)
            self._connection.send([(_GREETING, hello)], [NOTHING, NOTHING])
        self._send()

    def _give_up(self, why: str) -> None:
        self.fail(PeerError(f"Lost {self.name}: {why}.", self._rank))
